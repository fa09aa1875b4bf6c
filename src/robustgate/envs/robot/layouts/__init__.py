"""Reads the deploy configs of Isaac Lab, mjlab and legged-gym as data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from robustgate.config.base import parse_number
from robustgate.config.document import Document, InertLoader
from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.description import Description, range_end

if TYPE_CHECKING:
    from robustgate.envs.robot.scene import Scene

Config = dict[str, Any]

_GAIT_PERIOD = 0.8  # in the source of unitree_rl_gym's runner, and in none of its configs
_AXES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
_NO_EFFECT = ("policy_path", "xml_path", "simulation_duration", "num_actions")
_MAX_BYTES = 2**20

# What each key must hold, at any depth.
_SINGLE = ("step_dt", "simulation_dt", "control_dt", "control_decimation", "num_obs", "period")
_LISTS = ("joint_ids_map", "stiffness", "damping", "default_angles")
_NULLABLE = ("scale", "offset", "history_length", "joint_ids", "cmd_init", *_AXES)
_SCALES = tuple(f"{x}_scale" for x in ("action", "cmd", "lin_vel", "ang_vel", "dof_pos", "dof_vel"))
_NUMBERS = (*_SINGLE, *_LISTS, *_NULLABLE, *_SCALES, "kps", "kds", "default_joint_pos")
_WHOLE = ("joint_ids_map", "joint_ids", "control_decimation", "num_obs", "history_length")
_SECTIONS = ("actions", "observations")
_BLANK = "a number is left blank. Fill it in."


@dataclass(frozen=True)
class Deploy:
    facts: Description
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each key of `env` that no file gives, a sentence on what to give and where it is kept."""


class _Loader(InertLoader):
    """Isaac Lab dumps slices and tuples with Python's tags. Only their contents are read."""

    READS_OBJECTS = True

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"the key '{repeated[0]}' is given twice")
        return super().construct_mapping(node, deep)


# A value that was left blank is told apart from `null`, which an exporter writes on purpose.
_Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else "")


def config_in(path: Path) -> Config | None:
    """None if the file holds no deploy config."""
    if path.stat().st_size > _MAX_BYTES:
        return None
    config = yaml.load(path.read_bytes(), _Loader)
    is_known = isinstance(config, dict) and ("joint_ids_map" in config or "kps" in config)
    return config if is_known else None


def read_deploy(path: Path, written: Mapping[str, object], scene: Scene | None = None) -> Deploy:
    try:
        if (config := config_in(path)) is None:
            raise GateError(
                "it is no deploy config under 1 MiB: Isaac Lab's and mjlab's have `joint_ids_map`, "
                "and legged-gym's `kps`. Write the same facts under `env`."
            )
        notes: list[str] = []
        config = _checked(config)
        read = _of_legged_gym if "kps" in config else _of_isaac_lab
        facts = {**read(config, written, notes), **written}
        notes += _unused(key for key in config if key not in _NO_EFFECT)
        return Deploy(Document(facts).validate(Description, facts), tuple(notes))
    except KeyError as error:
        raise GateError(f"{shown(path)}: the key {error} is missing") from None
    except OSError as error:
        raise GateError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    except (GateError, yaml.YAMLError) as error:
        raise GateError(f"{shown(path)}: {error}") from None


def _checked(section: Config, above: tuple[str, ...] = ()) -> Config:
    """Return it with quoted numbers read as numbers, or name the key that holds no number."""
    checked: Config = {}
    for key, value in section.items():
        path = (*above, str(key))
        is_section = path[0] in _SECTIONS and (len(path) == 1 or (len(path) == 2 and value == ""))
        try:
            if is_section and not isinstance(value, dict):
                raise ValueError("expected a mapping of keys to values")
            if key in _NUMBERS:
                checked[key] = _numbers_under(key, value)
            elif key == "clip" and value is not None:
                checked[key] = _clip(value)
            elif isinstance(value, dict):
                checked[key] = _checked(value, path)
            else:
                checked[key] = None if value == "" else value
        except ValueError as error:
            raise GateError(f"{'.'.join(path)}: {error}") from None
    return checked


def _numbers_under(key: str, value: object) -> object:
    if isinstance(value, slice) or (value is None and key in _NULLABLE):
        return value
    if isinstance(value, dict) and key not in (*_SINGLE, *_LISTS):
        return {name: _number(key, entry) for name, entry in value.items()}
    if isinstance(value, list) and key not in _SINGLE:
        return [_number(key, entry) for entry in value]
    number = _number(key, value)
    if key in _LISTS:
        raise ValueError(f"expected a list with a number for each joint, not {value!r}")
    return number


def _clip(value: object) -> object:
    """Check a range, or one for each joint."""
    if isinstance(value, list):
        return [_clip(entry) for entry in value]
    if value == "":
        raise ValueError(_BLANK)
    return value if value is None else range_end(value, 1)


def _number(key: str, value: object) -> float:
    if value == "":
        raise ValueError(_BLANK)
    number = parse_number(value)
    if key in _WHOLE and not number.is_integer():
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(number) if key in _WHOLE else number


def _unused(keys: Iterable[str]) -> list[str]:
    names = ", ".join(map(str, keys))
    return [f"these keys of the deploy config were not used: {names}."] * bool(names)


def _of_isaac_lab(config: Config, written: Mapping[str, object], notes: list[str]) -> Config:
    """It takes each key that it uses out of `config`."""
    motors, observations = config.pop("joint_ids_map"), config.pop("observations")
    ranges = ((config.pop("commands", None) or {}).get("base_velocity") or {}).get("ranges")
    return {
        "joints": motors,
        "control_dt": config.pop("step_dt"),
        "stiffness": _in_policy_order(config.pop("stiffness"), motors),
        "damping": _in_policy_order(config.pop("damping"), motors),
        "default_pose": config.pop("default_joint_pos"),
        "command": ranges and [ranges[axis] for axis in _AXES],
        "command_ranges": ranges and [ranges[axis] for axis in _AXES],
        **_actions(config.pop("actions"), len(motors), notes),
        **({} if "observations" in written else _observations(observations, len(motors), notes)),
    }


def _in_policy_order(gains: list[float], motors: list[int]) -> list[float]:
    """Gains are listed by motor, with or without the motors that the robot lacks."""
    if len(gains) > max(motors):
        return [gains[motor] for motor in motors]
    if len(gains) != len(motors):
        raise GateError(f"it has {len(gains)} gains for {len(motors)} joints")
    return [gains[sorted(motors).index(motor)] for motor in motors]


def _chosen(ids: object, count: int) -> object:
    return list(range(count))[ids] if isinstance(ids, slice) else ids


def _actions(actions: Config, count: int, notes: list[str]) -> Config:
    names = list(actions)
    if len(names) != 1 or "pos" not in names[0].lower() or "relative" in names[0].lower():
        raise GateError(f"its actions are {', '.join(names)}, and a robot takes joint positions")
    (action,) = actions.values()
    known = {"joint_ids", "scale", "offset", "clip"}
    # The exporter has resolved the names to `joint_ids`, unless someone has edited them since.
    if isinstance(action.get("joint_ids"), list) or action.get("joint_names") in ([".*"], ".*"):
        known.add("joint_names")
    notes += _unused(f"{names[0]}.{key}" for key in action if key not in known)
    return {
        "action_joints": _chosen(action.get("joint_ids"), count),
        "action_scale": 1 if action.get("scale") is None else action["scale"],
        "action_offset": action.get("offset") or 0,
        "target_clip": action.get("clip"),
    }


def _observations(group: Config, count: int, notes: list[str]) -> Config:
    terms = {name: each for name, each in group.items() if isinstance(each, dict)}
    if terms and all(isinstance(x, dict | bool) for x in next(iter(terms.values())).values()):
        if len(terms) > 1:
            raise GateError(f"its policy has several inputs ({', '.join(terms)}), and not one")
        return _observations(terms.popitem()[1], count, notes)
    facts: Config = {
        "clip_after_scale": group.get("scale_first"),
        "history_order": "by_frame" if group.get("use_gym_history") else None,
        "observations": [_term(name, each, count) for name, each in terms.items()],
    }
    known = ("period", "asset_cfg", "command_name")
    params = [(name, key) for name, each in terms.items() for key in each.get("params") or {}]
    notes += _unused(f"{name}.params.{key}" for name, key in params if key not in known)
    read = ("params", "scale", "clip", "history_length")
    notes += _unused(f"{name}.{key}" for name, x in terms.items() for key in x if key not in read)
    notes += _unused(sorted(group.keys() - {*terms, "scale_first", "use_gym_history"}))
    if "gait_phase" in terms:
        facts["gait_period"] = (terms["gait_phase"]["params"] or {})["period"]
    return facts


def _term(name: str, settings: Config, count: int) -> Config:
    asset = (settings.get("params") or {}).get("asset_cfg") or {}
    joints = _chosen(asset.get("joint_ids"), count) if name.startswith("joint") else None
    return {
        "term": name,
        "scale": 1 if settings.get("scale") is None else settings["scale"],
        "clip": settings.get("clip"),
        "history": settings.get("history_length") or 1,
        "joints": joints or None,
    }


def _of_legged_gym(config: Config, written: Mapping[str, object], notes: list[str]) -> Config:
    physics_dt, decimation = config.pop("simulation_dt", None), config.pop("control_decimation", 0)
    facts = {
        "physics_dt": physics_dt,
        "control_dt": config.pop("control_dt", physics_dt and physics_dt * decimation),
        "stiffness": config.pop("kps"),
        "damping": config.pop("kds"),
        "default_pose": config.pop("default_angles"),
        "start": "model",
        "action_scale": config.pop("action_scale"),
        "command": config.pop("cmd_init", None),
    }
    if "observations" in written:
        return facts
    terms = [
        {"term": "base_ang_vel", "scale": config.pop("ang_vel_scale")},
        {"term": "projected_gravity"},
        {"term": "velocity_commands", "scale": config.pop("cmd_scale")},
        {"term": "joint_pos_rel", "scale": config.pop("dof_pos_scale")},
        {"term": "joint_vel", "scale": config.pop("dof_vel_scale")},
        {"term": "last_action"},
    ]
    size, usual = config.pop("num_obs"), 9 + 3 * len(facts["default_pose"])
    if size - usual in (3, 5) and "lin_vel_scale" in config:
        terms.insert(0, {"term": "base_lin_vel", "scale": config.pop("lin_vel_scale")})
        usual += 3
    if size == usual + 2:
        terms.append({"term": "gait_phase"})
        facts["gait_period"] = _GAIT_PERIOD
        notes += [
            f"the last two observations are taken for a gait phase of {_GAIT_PERIOD} s, as in "
            "unitree_rl_gym. If the period differs, set `env.gait_period`."
        ] * ("gait_period" not in written)
    elif size != usual:
        raise GateError(
            f"its num_obs is {size}, and legged-gym's usual terms add up to {usual}, or "
            f"{usual + 2} with a gait phase. List the terms under `env.observations`."
        )
    return facts | {"observations": terms}
