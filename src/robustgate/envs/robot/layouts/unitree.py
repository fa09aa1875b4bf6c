"""The deploy.yaml that the C++ runners of unitree_rl_lab and unitree_rl_mjlab read."""

from pathlib import Path
from typing import Any

from robustgate.core.errors import GateError
from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    limits,
    list_of,
    number,
    numbers,
    positive,
    spread,
    text,
    whole,
)
from robustgate.envs.robot.layouts.isaac_lab import (
    TERMS,
    function_of,
    joined_actions,
    policy_terms,
    stock_name,
)
from robustgate.envs.robot.layouts.mjlab import STANDS_BELOW, cells
from robustgate.envs.robot.layouts.reading import Reading, commanded

_NAMES = TERMS | {
    **dict.fromkeys(("velocity_commands", "keyboard_velocity_commands"), "velocity_commands"),
    **dict.fromkeys(("command", "commands", "generated_commands"), "velocity_commands"),
    **{"actions": "last_action", "motion_command": "motion_command", "gait_phase": "gait_phase"},
    **{"motion_joint_pos": "motion_joint_pos", "motion_joint_vel": "motion_joint_vel"},
}


def read(config: Section, reading: Reading) -> Config:
    motors = config.take("joint_ids_map", list_of(whole))
    trained = reading.also(reading.path.with_name("env.yaml"))
    joints = reading.joints_of_motors("joint_ids_map", motors)
    if "joints" in reading.missing and (export := reading.export()):
        joints = reading.named_joints(
            export[1], "joint_names", export[1].take("joint_names", cells)
        )
        del reading.missing["joints"]
    pose = config.take("default_joint_pos", spread(len(motors)))
    velocity = config.section("commands", optional=True).section("base_velocity", optional=True)
    facts = {
        "joints": joints,
        "control_dt": config.take("step_dt", number),
        "stiffness": _gains(config, reading, "stiffness", motors),
        "damping": _gains(config, reading, "damping", motors),
        "default_pose": pose,
        **commanded(velocity.section("ranges", optional=True)),
        **_actions(config.section("actions"), trained, reading, pose),
    }
    observations = config.section("observations")
    if "motion_" in " ".join(map(str, _group(observations).values)):
        facts |= {"motion": _motion(reading), "command": None, "command_ranges": None}
    if "observations" in reading.written:
        config.ignore("observations")
        return facts
    return facts | _observations(_group(observations), trained, reading, facts)


def _states(reading: Reading) -> tuple[Path, dict[str, Section]]:
    """Return the runner's folder and the states of its config/config.yaml, if that lies above."""
    for folder in reading.path.parents[:7]:
        if folder.name == "config" and (path := folder / "config.yaml").is_file():
            return folder.parent, reading.also(path).section("FSM", optional=True).sections()
    return reading.path.parent, {}


def _gains(config: Section, reading: Reading, key: str, motors: list[int]) -> list[float] | None:
    """Entry i goes to motor i. A motor past the list's end keeps its gain from standing up."""
    gains = config.take(key, list_of(number))
    if len(gains) < len(motors):
        raise config.fault(key, f"it has {len(gains)} gains for {len(motors)} joints")
    if len(gains) <= max(motors):
        standing = _states(reading)[1].get("FixStand", Section({}))
        why = f"`{key}` has {len(gains)} entries, and Unitree's runner gives entry i to motor i"
        gains += standing.take("kp" if key == "stiffness" else "kd", list_of(number), [])[
            len(gains) :
        ]
        if len(gains) <= max(motors):
            reading.missing[key] = (
                f"{why}, so motor {max(motors)} keeps the gain of the state before, FixStand in "
                "config/config.yaml. Give the gains that the robot runs with."
            )
            return None
        reading.assume(key, f"{why}. The later motors keep FixStand's gains, as on the robot.")
    chosen = [gains[motor] for motor in motors]
    return reading.stiffness(config, key, chosen) if key == "stiffness" else chosen


def _chosen(section: Section, count: int) -> list[int]:
    def read(ids: Any) -> list[int]:
        chosen = list(range(count))[ids] if isinstance(ids, slice) else list_of(whole)(ids)
        if max(chosen, default=0) >= count:
            raise ValueError(f"there is no joint {max(chosen)} among {count}")
        return chosen

    return section.take("joint_ids", read, None) or list(range(count))


def _actions(actions: Section, trained: Section, reading: Reading, pose: list[float]) -> Config:
    parts, known = [], trained.section("actions", optional=True).sections()
    for name, action in actions.sections().items():
        own = known.get(name, Section({}))
        kind = (function_of(own, "class_type") or name).lower()
        if not ("pos" in kind or "vel" in kind) or any(x in kind for x in ("relative", "limits")):
            raise actions.fault(name, "a robot takes joint positions, and speeds for its wheels")
        joints, is_speed = _chosen(action, len(pose)), "pos" not in kind
        # The exporter has resolved the names to `joint_ids`, unless someone has edited them since.
        patterns = action.values.get("joint_names")
        if isinstance(action.values.get("joint_ids"), list) or patterns in ([".*"], ".*"):
            action.ignore("joint_names")
        each = spread(len(joints))
        offset, default = action.take("offset", each, each(0)), [pose[joint] for joint in joints]
        # It writes the default pose as the offset only under this one name.
        if name != "JointPositionAction" and not (is_speed or any(offset)) and any(default):
            if "use_default_offset" not in own:
                reading.missing["action_offset"] = (
                    f"Unitree's exporter writes an offset of 0 for an action named `{name}`. Give "
                    "the default pose if the trainer has `use_default_offset`, and otherwise 0."
                )
            elif own.take("use_default_offset", bool):
                offset = default
                reading.assume(
                    "action_offset",
                    f"the action {name} is added to the default pose, as env.yaml has it, though "
                    "deploy.yaml gives it an offset of 0. Correct that before you deploy.",
                )
        clip = action.take("clip", list_of(limits), None) or [None]
        if len(clip) == 2 and not any(isinstance(x, list) for x in clip):
            clip = [clip]
        if len(clip) not in (1, len(joints)):
            raise action.fault("clip", f"expected one range, or {len(joints)}")
        clips = clip * (len(joints) // len(clip))
        parts.append((joints, is_speed, action.take("scale", each, each(1)), offset, clips))
    return joined_actions(parts)


def _group(observations: Section) -> Section:
    """The terms may stand under the name of the policy's input."""
    inner = observations.sections()
    values = next(iter(inner.values())).values.values() if inner else [None]
    if not (values and all(isinstance(value, dict | bool) for value in values)):
        return observations
    if not any(isinstance(x, dict) and "params" in x for x in values):
        return observations
    if len(inner) > 1:
        raise GateError(f"its policy has several inputs ({', '.join(inner)}), and not one")
    return inner.popitem()[1]


def _observations(group: Section, trained: Section, reading: Reading, facts: Config) -> Config:
    functions = {x: y for x, term in policy_terms(trained).items() if (y := stock_name(term))}
    terms, found = [], {}
    for name, term in group.sections().items():
        kind, params = _NAMES.get(name), term.section("params", optional=True)
        if kind != "motion_command":  # its function is that of any command
            kind = _NAMES.get(functions.get(name, ""), kind)
        if kind is None:
            reading.lacks_term(name)
            continue
        if name == "joint_pos":
            _explain_angles(kind, name in functions, group, reading)
        params.ignore("command_name")
        asset = params.section("asset_cfg", optional=True)
        joints = _chosen(asset, len(facts["default_pose"])) if kind.startswith("joint") else None
        params.ignore("asset_cfg")
        terms.append(
            {
                "term": kind,
                "scale": term.take("scale", numbers, 1),
                "clip": term.take("clip", limits, None),
                "history": term.take("history_length", whole, 1) or 1,
                "joints": joints if asset.values else None,
            }
        )
        if kind == "gait_phase":
            found["gait_period"] = params.take("period", positive)
            terms[-1] |= _clock(trained, reading, facts["joints"])
    return found | {
        "clip_after_scale": group.take("scale_first", bool, None),
        "history_order": "by_frame" if group.take("use_gym_history", bool, None) else None,
        "observations": terms or None,
    }


def _explain_angles(kind: str, is_known: bool, group: Section, reading: Reading) -> None:
    """The runner's `joint_pos` is absolute, and Isaac Lab's stock term of that name is relative."""
    if kind == "joint_pos_rel":
        reading.notes.append(
            "the term joint_pos is taken as joint_pos_rel, as env.yaml has it. Unitree's runner "
            "would give the absolute angles, so rename it before you deploy."
        )
    elif not is_known and ("actions" in group or "joint_vel" in group):
        reading.missing["observations"] = (
            "The terms have Isaac Lab's stock names, where `joint_pos` means joint_pos_rel, while "
            "Unitree's runner takes it as absolute. List the terms, or keep env.yaml beside it."
        )
    elif not is_known:
        reading.notes.append("the term joint_pos is the absolute angle, as in Unitree's runner.")


def _clock(trained: Section, reading: Reading, joints: list[str] | None) -> Config:
    """unitree_rl_mjlab stops the clock while the robot stands, and unitree_rl_lab does not."""
    if trained.values:
        is_mjlab = "entities" in trained.section("scene", optional=True)
    else:
        orders = [reading.scene.joint_names(order) for order in ("bodies", "breadth_first")]
        is_mjlab = joints != orders[1] and (joints == orders[0] or bool(reading.export()))
    reading.notes.append(
        f"the gait phase gives zeros under a command of {STANDS_BELOW}, as in unitree_rl_mjlab."
        if is_mjlab
        else "the gait phase runs on while the robot stands, as in unitree_rl_lab."
    )
    return {"stops_below": STANDS_BELOW} if is_mjlab else {}


def _motion(reading: Reading) -> Config:
    """The runner's own config names the file, and its code takes the torso as the anchor."""
    root, states = _states(reading)
    near = [path for kind in ("npz", "csv") for path in reading.path.parent.glob(f"*.{kind}")]
    motion: Config = {"file": str(near[0]) if len(near) == 1 else None}
    for state in states.values():
        if "motion_file" in state and root / state.take("policy_dir", text) in reading.path.parents:
            named = root / state.take("motion_file", text)
            places = named, reading.path.with_name(named.name)
            motion = {
                "file": reading.motion_file(state, "motion_file", *places),
                "fps": state.take("fps", number, None),
                "start": state.take("time_start", number, 0),
                "end": state.take("time_end", number, None),
            }
    given = reading.written.get("motion")
    is_csv = str(given.file if given else motion["file"]).lower().endswith(".csv")
    if not motion["file"] or (is_csv and not motion.get("fps")):
        reading.missing["motion"] = (
            "Give the motion's `file`, and for a CSV file its `fps`. The runner keeps them in "
            "config/config.yaml, under the state that plays this policy."
        )
    if is_csv:
        motion |= {"stretched": True, "joints": list(reading.unitree_motors().values()) or None}
    return motion | {"anchor": "torso_link" if reading.has("body", "torso_link") else None}
