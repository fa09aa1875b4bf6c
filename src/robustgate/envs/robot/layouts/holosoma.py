"""The metadata that holosoma writes into an exported ONNX file. Its runner sorts terms by name."""

import json
from collections.abc import Callable
from typing import Any

from robustgate.envs.robot.layouts.configs import Config, Section, list_of, spread, text
from robustgate.envs.robot.layouts.reading import Reading, commanded

_CONTROL_DT, _GAIT_PERIOD, _ACTION_CLIP = 0.02, 1.0, 100
_CLOCK = {"term": "gait_phase", "legs": [0, 0.5], "stops_below": 0.01, "stops_at": 0.5}
_WALKER = (
    *("last_action", "base_ang_vel"),
    {"term": "velocity_commands", "parts": ["turn"]},
    {"term": "velocity_commands", "parts": ["forward", "sideways"]},
    _CLOCK | {"waves": ["cos"], "restarts": True},
    *("joint_pos_rel", "joint_vel", "projected_gravity"),
    _CLOCK | {"waves": ["sin"], "restarts": True},
)
_TRACKER = (
    *("last_action", "base_ang_vel", "joint_pos_rel", "joint_vel"),
    *("motion_command", "motion_anchor_ori_b"),
)
_KEPT = "of this robot in holosoma_inference/config/config_values"


def _decoded(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: read(json.loads(value))


def read(config: Section, reading: Reading) -> Config:
    config.ignore("robot_urdf", "robot_urdf_path", "wandb_run_path", "iteration")
    config.ignore("experiment_config")  # a record of the training, which its runner never reads
    names = config.take("dof_names", _decoded(list_of(text)))
    each = _decoded(spread(len(names)))
    ranges = config.take("command_ranges", _decoded(lambda value: dict(value or {})), {})
    reading.missing["default_pose"] = f"The `default_dof_angles` {_KEPT}/robot.py."
    facts = {
        "joints": reading.named_joints(config, "dof_names", names),
        "control_dt": _CONTROL_DT,
        "start_height": "floor",
        "stiffness": reading.stiffness(config, "kp", config.take("kp", each)),
        "damping": config.take("kd", each),
        "action_clip": _ACTION_CLIP,
    }
    if _is_tracker(reading):
        reading.missing["motion"] = (
            f"Its `file` is this one, and its `anchor` the `body_name_ref` {_KEPT}/robot.py."
        )
        return facts | {
            "action_scale": config.take("action_scale", each, 1),
            "observations": list(_TRACKER),
            "motion": {"file": str(reading.path)},
        }
    reading.missing["observations"] = (
        f"The terms, sorted by name, with the `obs_scales` {_KEPT}/observation.py as the `scale` "
        "of base_ang_vel and joint_vel."
    )
    return facts | {
        **commanded(Section(ranges, "command_ranges."), "ang_vel_yaw"),
        "action_scale": config.take("action_scale", each, 0.25),
        "gait_period": _GAIT_PERIOD,
        "observations": list(_WALKER),
    }


def _is_tracker(reading: Reading) -> bool:
    import onnx

    graph = onnx.load(reading.path, load_external_data=False).graph
    return any(output.name == "joint_pos" for output in graph.output)
