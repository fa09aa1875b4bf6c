"""The config.yaml of one of rl_sar's policies, over the base.yaml of its robot."""

from pathlib import Path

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

_TERMS = {
    "lin_vel": ("base_lin_vel", "lin_vel_scale"),
    **dict.fromkeys(
        ("ang_vel", "ang_vel_body", "ang_vel_world"), ("base_ang_vel", "ang_vel_scale")
    ),
    "gravity_vec": ("projected_gravity", ""),
    "commands": ("velocity_commands", "commands_scale"),
    "dof_pos": ("joint_pos_rel", "dof_pos_scale"),
    "dof_vel": ("joint_vel", "dof_vel_scale"),
    "actions": ("last_action", ""),
    "whole_body_tracking/motion_command": ("motion_command", ""),
    "whole_body_tracking/motion_anchor_ori_b": ("motion_anchor_ori_b", ""),
    "RoboMimic_Deploy/phase": ("gait_phase", ""),
}
"""Each observation's term, and the key of its scale."""
_ORDERS = {
    ("time", True): "newest_frame_first",
    ("time", False): "by_frame",
    ("term", True): "by_term_newest_first",
    ("term", False): "by_term",
}
# The first two are for getting up, and its runner sends no torque that the limits could clip.
_NO_EFFECT = ("fixed_kp", "fixed_kd", "torque_limits", "model_name", "num_observations")


def read(file: Section, reading: Reading) -> Config:
    config = _over_its_base(file, reading)
    config.ignore(*_NO_EFFECT, *(scale for _, scale in _TERMS.values()), "framework")
    count = config.take("num_of_dofs", whole)
    each, motors = spread(count), _motors(config, reading)
    key = next((x for x in ("joint_mapping", "command_mapping") if x in config), "joint_mapping")
    mapping = config.take(key, list_of(whole, count), list(range(count)))
    if config.take("state_mapping", list_of(whole), mapping) != mapping:
        raise config.fault("state_mapping", "it reads other joints than those that are driven")
    if motors and max(mapping) >= len(motors):
        raise config.fault(key, f"there is no motor {max(mapping)} among {len(motors)}")
    if "rows" in config and config.values.get("framework") == "isaacsim":
        raise config.fault("rows", "its lists are transposed as they load. Use a `joint_mapping`.")
    config.ignore("rows", "cols")
    wheels = config.take("wheel_indices", list_of(whole), [])
    hips = config.take("hip_scale_reduction_indices", list_of(whole), [])
    less, scales = config.take("hip_scale_reduction", number, 1), config.take("action_scale", each)
    low, high = (config.take(f"clip_actions_{x}", limits, []) for x in ("lower", "upper"))
    facts = {
        "joints": motors and [motors[motor] for motor in mapping],
        "velocity_joints": wheels or None,
        "default_pose": config.take("default_dof_pos", each),
        "start_height": "floor",
        "stiffness": reading.stiffness(config, "rl_kp", config.take("rl_kp", each)),
        "damping": config.take("rl_kd", each),
        "action_scale": [x * (less if joint in hips else 1) for joint, x in enumerate(scales)],
        "action_clip": None,
        "control_dt": config.take("dt", number, 0) * config.take("decimation", whole, 0) or None,
    }
    if low and high:
        ends = (
            config.take(f"clip_actions_{x}", list_of(limits, count)) for x in ("lower", "upper")
        )
        facts["action_clip"] = list(map(list, zip(*ends, strict=True)))
    if not facts["control_dt"]:
        reading.missing["control_dt"] = "It is `dt` times `decimation` of the robot's base.yaml."
    if "motion_file" in config:
        facts["motion"] = _motion(config, reading, motors, facts["control_dt"])
    return facts | _observations(config, reading, [x not in wheels for x in range(count)])


def _over_its_base(file: Section, reading: Reading) -> Section:
    """Each file has one section, named after its folder."""
    own = next(x for x in file.sections().values() if "rl_kp" in x.values)
    if len(file.sections()) > 1:
        raise file.fault(next(iter(file.values)), "a config.yaml holds one policy, and not several")
    bases = [folder / "base.yaml" for folder in reading.path.parents[:4]]
    path = next(filter(Path.is_file, bases), bases[0])
    for base in reading.also(path).sections().values():
        own.values = base.values | own.values
    own.above = ""  # a key is the same key in the next release's folder
    return own


def _motors(config: Section, reading: Reading) -> list[str] | None:
    """Return the scene's joint for each motor. In MuJoCo, rl_sar goes by the actuators' order."""
    controllers = config.take("joint_controller_names", list_of(text), [])
    usual = [name.removesuffix("_controller") for name in controllers]
    names = config.take("joint_names", list_of(text), usual)
    spelt = [reading.spelt(x) or reading.spelt(x.replace("foot", "wheel")) for x in names]
    if names and all(spelt):
        return list(filter(None, spelt))
    actuators = reading.scene.joint_names()
    is_alike = len(actuators) == (len(names) or config.take("num_of_dofs", whole))
    agrees = all(name in (None, own) for name, own in zip(spelt, actuators, strict=False))
    if names and reading.scene.has_motors and is_alike and agrees:
        reading.assume(
            "joints",
            "the scene names its joints otherwise than `joint_names`, so `joint_mapping` numbers "
            "the scene's actuators, as in rl_sar's MuJoCo runner.",
        )
        return actuators
    if not names and (known := reading.unitree_motors()) and len(known) == max(known) + 1:
        return list(known.values())
    absent = names[spelt.index(None)] if names else ""
    reading.missing["joints"] = (
        f"The scene has no joint {absent}. " if absent else "No base.yaml names the joints. "
    ) + "List the scene's names in the policy's order: `joint_names`, picked by `joint_mapping`."
    return None


def _motion(
    config: Section, reading: Reading, motors: list[str] | None, control_dt: float | None
) -> Config:
    """It plays one row a decision, whatever rate the file was recorded at."""
    file = reading.path.parent / config.take("motion_file", text)
    motion = {"file": reading.motion_file(config, "motion_file", file), "joints": motors}
    waist, model = config.take("waist_joint_indices", list_of(whole), []), reading.scene.model
    if waist and motors:
        if waist[-1] >= len(motors):
            raise config.fault("waist_joint_indices", f"there is no motor {waist[-1]}")
        motion["anchor"] = model.body(model.joint(motors[waist[-1]]).bodyid[0]).name
    return motion | {"fps": control_dt and 1 / control_dt, "stretched": True}


def _observations(config: Section, reading: Reading, has_angle: list[bool]) -> Config:
    frames = config.take("observations_history", list_of(whole), []) or [0]
    is_newest_first = frames == list(range(len(frames)))
    priority = config.take("observations_history_priority", text, "time")
    if (priority, True) not in _ORDERS:
        raise config.fault("observations_history_priority", "expected `time` or `term`")
    is_regular = is_newest_first or frames[::-1] == list(range(len(frames)))
    if not is_regular or config.take("use_history", bool, False):
        reading.missing["observations"] = (
            "Its history is no run of frames that `observations_history` lists in order. Give "
            "each term its `history`, and set `env.history_order`."
        )
    clip, terms = config.take("clip_obs", limits, None), []
    names = config.take("observations", list_of(text), [])
    for name in names:
        if name not in _TERMS:
            reading.lacks_term(name)
            continue
        kind, key = _TERMS[name]
        term: Config = {"term": kind, "clip": clip, "history": len(frames)}
        if key:
            term["scale"] = config.take(key, spread(3) if name == "commands" else number)
        if name == "dof_pos" and not all(has_angle):
            term["scale"] = [term["scale"] * each for each in has_angle]
        if kind == "gait_phase" and "observations" not in reading.written:
            term["waves"] = ["phase"]
            reading.missing["gait_period"] = (
                "The length of the motion in seconds, which is `motion_length` in the robot's "
                "fsm_*.hpp. Set `env.seconds` to the same."
            )
        terms.append(term)
    return {
        "observations": terms or None,
        "clip_after_scale": True,
        "history_order": _ORDERS[priority, is_newest_first],
        "history_padding": "zeros",
    }
