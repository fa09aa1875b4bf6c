"""The params/env.yaml that Isaac Lab dumps for a manager-based task."""

import re
from collections.abc import Sequence
from itertools import compress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.robot.joints import JointSet, limits_in_scene, matches
from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    limits,
    list_of,
    number,
    numbers,
    positive,
    text,
    whole,
)
from robustgate.envs.robot.layouts.mjlab import cells
from robustgate.envs.robot.layouts.reading import Reading, commanded

_SAME = ("base_lin_vel", "base_ang_vel", "projected_gravity", "last_action", "joint_pos")
TERMS = {
    **{name: name for name in (*_SAME, "joint_pos_rel", "joint_vel", "joint_vel_rel")},
    **dict.fromkeys(("motion_anchor_ori_b", "motion_ref_ori_b"), "motion_anchor_ori_b"),
    **dict.fromkeys(("motion_anchor_pos_b", "motion_ref_pos_b"), "motion_anchor_pos_b"),
    **{"base_pos_z": "base_height", "root_quat_w": "base_quat"},
}
"""The term that each of its functions computes."""
_ACTIONS = {"JointPositionAction": False, "JointVelocityAction": True}
_GAINS = ("stiffness", "damping")
_PLAIN_MOTORS = ("ImplicitActuator", "IdealPDActuator")
_NO_LIMIT = 1e9  # as Isaac Lab writes it
_TRACKING = r"(whole_body_tracking|unitree_rl_lab|robot_lab)\..*\b(tracking|mimic|beyondmimic)"
_STOCK = (
    r"(isaaclab|omni\.isaac\.(lab|orbit)|mjlab)\..+",
    rf"{_TRACKING}\.mdp\.observations\.motion_\w+",
    r"unitree_rl_lab\.tasks\.locomotion\.mdp\.observations\.gait_phase",
    r"robot_lab\..*\.velocity\.mdp\.observations\.(phase|joint_pos_rel_without_wheel)",
    r"robot_lab\..*\.velocity\.mdp\.commands\.UniformThresholdVelocityCommand",
)
"""Where the functions and classes that are known by name live. Teams add theirs to forks."""

Action = tuple[Sequence[Any], bool, Sequence[Any], Sequence[Any], Sequence[Any]]
"""Its joints, whether it sets their speeds, and the scale, offset and clip of each."""


def function_of(section: Section, key: str = "func") -> str:
    return re.split("[:.]", section.take(key, str, ""))[-1]


def stock_name(section: Section, key: str = "func") -> str:
    """Nothing for a team's own, which may compute anything under a stock name."""
    path = section.take(key, str, "").replace(":", ".")
    return function_of(section, key) if any(re.fullmatch(x, path) for x in _STOCK) else ""


def policy_terms(config: Section) -> dict[str, Section]:
    """mjlab's dump keeps them under `terms`, and may call the policy the actor."""
    groups = config.section("observations", optional=True)
    group = groups.section("actor" if "actor" in groups else "policy", optional=True)
    return (group.section("terms") if "terms" in group else group).sections()


def joined_actions(actions: Sequence[Action]) -> Config:
    if all(is_speed for _, is_speed, *_ in actions):
        raise GateError("actions: none sets a position, and a robot takes joint positions")
    clips = [clip for action in actions for clip in action[4]]
    return {
        "action_joints": [joint for action in actions for joint in action[0]],
        "velocity_joints": [joint for each in actions if each[1] for joint in each[0]] or None,
        "action_scale": [scale for action in actions for scale in action[2]],
        "action_offset": [offset for action in actions for offset in action[3]],
        "target_clip": [clip or [None, None] for clip in clips] if any(clips) else None,
    }


def read(config: Section, reading: Reading) -> Config:
    scene = config.section("scene")
    robot = scene.section("robot")
    motors = list(robot.section("actuators").sections().values())
    joints, start = _joints(motors, reading), robot.section("init_state")
    pose = _by_pattern(start, "joint_pos", numbers, joints, 0)
    commands = config.section("commands", optional=True).sections()
    agent = reading.also(reading.path.with_name("agent.yaml"))
    facts = {
        "joints": joints,
        "control_dt": config.section("sim").take("dt", number) * config.take("decimation", whole),
        "default_pose": pose,
        "start_height": start.take("pos", list_of(number, 3))[2],
        "action_clip": agent.take("clip_actions", number, None),
        **_motors(motors, joints, reading),
        **_actions(config.section("actions"), dict(zip(joints, pose, strict=True)), reading),
    }
    for name, command in commands.items():
        if "motion_file" in command:
            facts["motion"] = _motion(command, reading)
        elif _is_velocity(command):
            # A curriculum starts from `ranges`, and widens them as far as `limit_ranges`.
            key = "limit_ranges" if "limit_ranges" in command else "ranges"
            facts |= commanded(command.section(key))
            if "class_type" in command and not stock_name(command, "class_type"):
                reading.assume(
                    "observations",
                    f"the command {name} is a {command.take('class_type', str)}, which is taken "
                    "to give the forward speed, the sideways speed and the turn.",
                )
    if "observations" not in reading.written:
        facts |= _observations(config, joints, reading)
    # All else is about training: rewards, events, noise, terrain and the simulator's own settings.
    groups = config.section("observations", optional=True)
    for section, kept in ((scene, "robot"), (robot, "actuators"), (groups, "policy")):
        section.ignore(*section.values.keys() - {kept})
    read = {"scene", "actions", "observations"} - reading.written.keys()
    config.ignore(*config.values.keys() - read)
    return facts


def _is_velocity(command: Section) -> bool:
    is_so_named = "class_type" not in command or "Vel" in function_of(command, "class_type")
    return is_so_named and "lin_vel_x" in command.section("ranges", optional=True)


def _patterns(value: object) -> list[str]:
    patterns = list_of(text)(value if isinstance(value, list) else [value])
    try:
        return [re.compile(pattern).pattern for pattern in patterns]
    except re.error as error:
        raise ValueError(f"it holds no regular expression: {error}") from None


def _matched(section: Section, key: str, joints: list[str]) -> list[str]:
    """Return the joints that its patterns name, in the order that Isaac Lab gives them."""
    found = []
    for pattern in section.take(key, _patterns):
        if not (matched := [joint for joint in joints if matches(pattern, joint)]):
            raise section.fault(
                key, f"no joint of the scene matches '{pattern}'. Give the scene of this robot."
            )
        found += matched
    order = dict.fromkeys(found) if section.take("preserve_order", bool, False) else joints
    return [joint for joint in order if joint in found]


def _by_pattern(
    section: Section, key: str, read: Any, joints: list[str], otherwise: Any
) -> list[Any]:
    def read_each(written: object) -> list[Any]:
        if not isinstance(given := read(written), dict):
            return [given] * len(joints)
        patterns = _patterns(list(given))
        return [next((given[x] for x in patterns if matches(x, y)), otherwise) for y in joints]

    return section.take(key, read_each, [otherwise] * len(joints))


def _joints(motors: list[Section], reading: Reading) -> list[str]:
    if "joints" in reading.written:
        return reading.in_order(reading.written["joints"])
    if export := reading.export():
        return reading.named_joints(export[1], "joint_names", export[1].take("joint_names", cells))
    reading.notes.append(
        "env.yaml does not list the joints, so they are in Isaac Sim's order: level by level from "
        "the base. If the policy's order differs, set `env.joints`."
    )
    joints = reading.scene.joint_names("breadth_first")
    driven = {joint for motor in motors for joint in _matched(motor, "joint_names_expr", joints)}
    return [joint for joint in joints if joint in driven]


def _motors(motors: list[Section], joints: list[str], reading: Reading) -> Config:
    """The scene stands for the real robot, so its own armature comes first."""
    keys = (*_GAINS, "armature", "effort_limit", "effort_limit_sim")
    found: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for motor in motors:
        own = _matched(motor, "joint_names_expr", joints)
        if stock_name(motor, "class_type") not in _PLAIN_MOTORS:
            motor.leave("class_type")
        for key in keys:
            if not ("network_file" in motor and key in _GAINS):
                found[key] |= zip(own, _by_pattern(motor, key, numbers, own, None), strict=True)
    listed = {key: [values.get(joint) for joint in joints] for key, values in found.items()}
    efforts = np.array([listed.pop("effort_limit"), listed.pop("effort_limit_sim")], float)
    facts: Config = {key: values for key, values in listed.items() if None not in values}
    for key in sorted(set(_GAINS) - facts.keys()):
        reading.missing[key] = (
            f"env.yaml leaves that of {joints[listed[key].index(None)]} to the robot's USD file or "
            "to an actuator network. Give the gains that the robot runs with."
        )
    if "stiffness" in facts:
        reading.stiffness(motors[0], "stiffness", facts["stiffness"])
    model, chosen = reading.scene.model, JointSet.of(reading.scene, tuple(joints))
    if model.dof_armature[chosen.dofs].any():
        facts.pop("armature", None)
    return facts | _torque_limit(np.fmin.reduce(efforts, initial=_NO_LIMIT), chosen, reading)


def _torque_limit(allowed: np.ndarray, joints: JointSet, reading: Reading) -> Config:
    """A joint gets no more than the scene allows, and no more than the config does."""
    in_scene = np.abs(limits_in_scene(reading.scene.model, joints)).clip(max=_NO_LIMIT)
    if not (allowed < in_scene.max(1)).any():
        return {}
    lowest = np.minimum(allowed, in_scene.min(1))
    for are_named, what in (
        (
            (allowed < in_scene.max(1)) & (in_scene.max(1) < _NO_LIMIT),
            "env.yaml's lower effort limit, and not the scene's",
        ),
        (lowest == _NO_LIMIT, "no torque limit, unlike a real robot's"),
    ):
        if names := ", ".join(compress(joints.names, are_named)):
            reading.assume("torque_limit", f"these joints have {what}: {names}.")
    return {"torque_limit": lowest.tolist()}


def _actions(actions: Section, pose: dict[str, float], reading: Reading) -> Config:
    parts: list[Action] = []
    for name, action in actions.sections().items():
        if not (kind := stock_name(action, "class_type")):
            reading.missing["action_scale"] = (
                f"The action `{name}` is a {action.take('class_type', text)}, whose code is the "
                "team's own. If it sets joints' targets, give the radians for an action of 1, and "
                "any `action_joints`, `action_offset`, `velocity_joints`, `target_clip` and "
                "`target_filter`. Those then stand for all of the config's actions."
            )
            for each in actions.sections():
                actions.leave(each)
            return {}
        if kind not in _ACTIONS:
            raise actions.fault(
                name,
                f"it is a {kind}, and a robot takes {' or '.join(_ACTIONS)}. If its targets are a "
                "fixed offset plus a scale times the action, describe the robot under `env` with "
                "no `deploy`. Otherwise gate it in a Gymnasium environment of your own.",
            )
        action.ignore("asset_name", "debug_vis")
        joints = _matched(action, "joint_names", list(pose))
        offset = _by_pattern(action, "offset", numbers, joints, 0)
        if action.take("use_default_offset", bool, True):
            offset = [0 if _ACTIONS[kind] else pose[joint] for joint in joints]
        scale = _by_pattern(action, "scale", numbers, joints, 1)
        clip = _by_pattern(action, "clip", limits, joints, None)
        parts.append((joints, _ACTIONS[kind], scale, offset, clip))
    return joined_actions(parts)


def _motion(command: Section, reading: Reading) -> Config:
    """Its path is that on the machine that trained it, and BeyondMimic's export has a copy."""
    name = PurePosixPath(command.take("motion_file", text).replace("\\", "/")).name
    run, export = reading.path.parent.parent, reading.export()
    places = [folder / name for folder in (reading.path.parent, run, run / "exported")]
    if export and "body_names" in export[1]:
        places.append(export[0])
    return {
        "file": reading.motion_file(command, "motion_file", *places),
        "anchor": command.take(
            "anchor_body_name", text, command.take("reference_body", text, None)
        ),
    }


def _observations(config: Section, joints: list[str], reading: Reading) -> Config:
    group = config.section("observations").section("policy")
    shared = group.take("history_length", whole, None)
    terms: list[Config] = []
    is_flat = group.take("flatten_history_dim", bool, True)
    group.ignore("enable_corruption", "concatenate_terms", "concatenate_dim")
    for name, term in group.sections().items():
        if term.take("modifiers", bool, False):
            reading.lacks_term(name, "has modifiers")
            term.leave("modifiers")
        if shared is None and not term.take("flatten_history_dim", bool, True):
            is_flat = False
        keys = _term(stock_name(term), term.section("params", optional=True), config, joints)
        term.ignore("params", "noise", "history_length", "flatten_history_dim")
        if keys is None or ("body" in keys and not reading.has("body", keys["body"])):
            function = term.take("func", str, "no function")
            reading.lacks_term(name, f"is computed by {function} in a way that is unknown")
            group.leave(name)
            continue
        is_again = any(other["term"] == keys["term"] for other in terms)
        terms.append(
            keys
            | {
                "name": name if is_again else None,
                "scale": np.multiply(term.take("scale", numbers, 1), keys.get("scale", 1)).tolist(),
                "clip": term.take("clip", limits, None),
                "history": (term.take("history_length", whole, 0) if shared is None else shared)
                or 1,
            }
        )
    return {"observations": terms or None, "history_order": None if is_flat else "by_frame"}


def _term(function: str, params: Section, config: Section, joints: list[str]) -> Config | None:
    asset = params.section("asset_cfg", optional=True)
    if asset.take("name", text, "robot") != "robot":
        return None
    if "joint_names" in asset:
        joints = _matched(asset, "joint_names", joints)
    elif isinstance(asset.values.get("joint_ids"), list):
        return None
    if function == "generated_commands":
        command = config.section("commands").section(params.take("command_name", text))
        if "motion_file" in command:
            return {"term": "motion_command"}
        return {"term": "velocity_commands"} if _is_velocity(command) else None
    if function == "height_scan":
        sensor = config.section("scene").section(params.section("sensor_cfg").take("name", text))
        return _scan(sensor, params.take("offset", number, 0.5))
    if function == "joint_pos_rel_without_wheel":  # robot_lab's
        wheels = _matched(params.section("wheel_asset_cfg"), "joint_names", joints)
        scale = [float(joint not in wheels) for joint in joints]
        return {"term": "joint_pos_rel", "joints": joints, "scale": scale}
    if (function, *params.values) in (("gait_phase", "period"), ("phase", "cycle_time")):
        period = params.take(next(iter(params.values)), positive)  # Unitree's, and robot_lab's
        return {"term": "gait_phase", "period": period, "from_zero": True}
    if function not in TERMS or any(x not in ("asset_cfg", "command_name") for x in params.values):
        return None
    is_chosen = function.startswith("joint_") and "joint_names" in asset
    return {"term": TERMS[function], "joints": joints if is_chosen else None}


def _scan(sensor: Section, offset: float) -> Config | None:
    grid, shift = sensor.section("pattern_cfg"), sensor.section("offset", optional=True)
    is_level = sensor.take("attach_yaw_only", bool, None)
    if is_level is None:
        is_level = sensor.take("ray_alignment", text, "base") == "yaw"
    is_shifted = any(shift.take("pos", list_of(number, 3), [0])[:2])
    if stock_name(grid) != "grid_pattern" or is_shifted or not is_level:
        return None
    return {
        "term": "height_scan",
        "size": grid.take("size", list_of(number, 2)),
        "resolution": grid.take("resolution", number),
        "y_first": grid.take("ordering", text, "xy") == "yx",
        "offset": offset,
        "body": sensor.take("prim_path", text).rpartition("/")[2],
    }
