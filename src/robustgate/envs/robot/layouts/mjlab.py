"""The metadata that mjlab and BeyondMimic write into an exported ONNX file."""

from collections.abc import Callable
from typing import Any

from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    limits,
    list_of,
    number,
    spread,
    text,
    whole,
)
from robustgate.envs.robot.layouts.reading import Reading

STANDS_BELOW = 0.1
"""The command under which unitree_rl_mjlab's clock gives zeros."""
_CONTROL_DT = 0.02
_TERMS = {
    **{name: name for name in ("base_lin_vel", "base_ang_vel", "projected_gravity", "joint_vel")},
    **{"joint_pos": "joint_pos_rel", "actions": "last_action", "phase": "gait_phase"},
    **dict.fromkeys(("motion_anchor_ori_b", "motion_ref_ori_b"), "motion_anchor_ori_b"),
    **dict.fromkeys(("motion_anchor_pos_b", "motion_ref_pos_b"), "motion_anchor_pos_b"),
}
"""The metadata has only the names of the terms. These are what the stock tasks mean by them."""
_SENSORS = {"base_lin_vel": "imu_lin_vel", "base_ang_vel": "imu_ang_vel"}


def cells(value: object) -> list[str]:
    return [cell.strip() for cell in text(value).split(",")]


def _listed(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A cell may hold several numbers, with semicolons between them."""
    return lambda value: read([x.split(";") if ";" in x else x for x in cells(value)])


def read(config: Section, reading: Reading) -> Config:
    config.ignore("run_path", "body_names")
    names = config.take("joint_names", cells)
    each = _listed(lambda values: spread(len(names))(values if values[1:] else values[0]))
    is_tracker = "motion" in config.take("command_names", str, "") or "anchor_body_name" in config
    anchor = config.take("anchor_body_name", text, None)
    reading.assume(
        "control_dt",
        f"the metadata has no control period, so it is the stock tasks' {_CONTROL_DT} s. If it "
        "differs, set `env.control_dt`.",
    )
    return {
        "joints": reading.named_joints(config, "joint_names", names),
        "control_dt": _CONTROL_DT,
        "default_pose": config.take("default_joint_pos", each),
        "start_height": "floor",
        "stiffness": reading.stiffness(
            config, "joint_stiffness", config.take("joint_stiffness", each)
        ),
        "damping": config.take("joint_damping", each),
        "action_scale": config.take("action_scale", each),
        "motion": {"file": str(reading.path), "anchor": anchor} if is_tracker else None,
        "observations": _observations(config, reading, is_tracker) or None,
    }


def _observations(config: Section, reading: Reading, is_tracker: bool) -> list[Config]:
    names = config.take("observation_names", cells)

    def column(key: str, read: Callable[[Any], Any], default: object) -> Any:
        return config.take(key, _listed(list_of(read, len(names))), [default] * len(names))

    key = "observation_history_lengths"  # BeyondMimic's
    histories = column(key if key in config else "observation_terms_history_length", whole, 1)
    scales = column("observation_terms_scale", lambda x: x if isinstance(x, list) else number(x), 1)
    clips = column("observation_terms_clip", limits, None)
    if not all(column("observation_terms_flatten_history_dim", _is_true, True)):
        reading.missing["history_order"] = "Its histories are not flattened term by term."
    kinds = _TERMS | {"command": "motion_command" if is_tracker else "velocity_commands"}
    terms = []
    for name, history, scale, clip in zip(names, histories, scales, clips, strict=True):
        if name not in kinds:
            reading.lacks_term(name, "has settings that are only in the task's Python")
            continue
        term = {"term": kinds[name], "history": history or 1, "scale": scale, "clip": clip}
        if name in _SENSORS and reading.has("sensor", _SENSORS[name]):
            term["sensor"] = _SENSORS[name]
        if name == "phase":
            term["stops_below"] = STANDS_BELOW
            if "observations" not in reading.written:
                reading.missing["gait_period"] = "The `period` of the task's `phase` term."
        terms.append(term)
    return terms


def _is_true(cell: str) -> bool:
    return cell.lower() == "true" or (cell.lower() != "false" and bool(number(cell)))
