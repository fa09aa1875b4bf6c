"""The facts that wire a policy to a robot, as a deploy config holds them or a user writes them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, StrictStr, model_validator

from robustgate.config.base import (
    Count,
    KeyFault,
    Listed,
    Number,
    Positive,
    Spec,
    as_list,
    in_units,
    one_of,
    parse_number,
)
from robustgate.core.registry import canonical

GIVEN_TERMS = ("velocity_commands", "last_action", "gait_phase")
"""The controller knows these without a sensor."""
JOINT_TERMS = ("joint_pos", "joint_pos_rel", "joint_vel", "joint_vel_rel")
_BASE_TERMS = ("base_lin_vel", "base_ang_vel", "projected_gravity")
_OTHER_NAMES = {
    "actions": "last_action",
    "command": "velocity_commands",
    "commands": "velocity_commands",
    "generated_commands": "velocity_commands",
    "keyboard_velocity_commands": "velocity_commands",
}
TERMS = (*_BASE_TERMS, *JOINT_TERMS, *GIVEN_TERMS, "sensor")
_OPEN_END = 1e30


def _numbers(value: object) -> object:
    return tuple(map(parse_number, as_list(value)))


def _pattern(pattern: object) -> str:
    try:
        return re.compile(str(pattern)).pattern
    except re.error as error:
        raise ValueError(f"'{pattern}' is no regular expression: {error}") from None


def _patterns(value: object) -> object:
    return () if value in ([], ()) else tuple(map(_pattern, as_list(value)))


def _per_joint(value: object) -> object:
    if not isinstance(value, Mapping):
        return _numbers(value) if isinstance(value, list | tuple) else parse_number(value)
    return {_pattern(pattern): parse_number(number) for pattern, number in value.items()}


def _pose(value: object) -> object:
    return value if isinstance(value, str) else _per_joint(value)


def range_end(value: object, side: int) -> float:
    """Read one end of a range. An open end becomes a huge number, which JSON can hold."""
    if value is None:
        return side * _OPEN_END
    if infinite := re.fullmatch(r"([-+]?)\.?inf", str(value).strip().lower()):
        return -_OPEN_END if infinite[1] == "-" else _OPEN_END
    return parse_number(value)


def _range(value: object) -> object:
    """One number stands for itself either way."""
    ends = as_list(value)
    if len(ends) > 2:
        raise ValueError(f"expected [low, high], not {value!r}")
    high = range_end(ends[-1], 1)
    low = range_end(ends[0], -1) if len(ends) == 2 else -high
    if low >= high:
        raise ValueError(f"expected a number above 0, or [low, high], not {value!r}")
    return low, high


def _ranges(value: object) -> object:
    entries = as_list(value)
    return entries if any(isinstance(entry, list | tuple) for entry in entries) else [entries]


def _command(value: object) -> object:
    entries = [tuple(map(parse_number, as_list(each))) for each in as_list(value)]
    if len(entries) != 3 or any(len(each) > 2 or each[0] > each[-1] for each in entries):
        raise ValueError(
            "expected [forward, sideways, turn] in m/s and rad/s, each a number or [low, high], "
            f"not {value!r}"
        )
    return tuple(each if each[0] < each[-1] else each[0] for each in entries)


PerJoint = Annotated[float | tuple[float, ...] | dict[str, float], BeforeValidator(_per_joint)]
Pose = Annotated[str | float | tuple[float, ...] | dict[str, float], BeforeValidator(_pose)]
Range = Annotated[tuple[float, float], BeforeValidator(_range)]
Command = Annotated[tuple[float | tuple[float, float], ...], BeforeValidator(_command)]
Joints = Annotated[tuple[StrictInt | StrictStr, ...], Listed]


class Term(Spec):
    """One part of the observation."""

    term: Annotated[str, one_of("observation term", TERMS)]
    scale: Annotated[tuple[Number, ...], Listed] = (1.0,)
    clip: Range | None = None
    history: Annotated[Count, Field(le=1000)] = 1
    sensor: str | None = None
    """One of the scene's, to read in place of the true value."""
    site: str | None = None
    joints: Joints | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        keys = dict(data) if isinstance(data, Mapping) else {"term": data}
        name = str(canonical(keys.get("term", "sensor")))
        return keys | {"term": _OTHER_NAMES.get(name, name)}

    @property
    def key(self) -> str:
        """By which `mask` and `scale` name it."""
        return self.sensor or "" if self.term == "sensor" else self.term

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.term == "sensor" and self.sensor is None:
            raise KeyFault("term", "name a `term`, or one of the scene's sensors under `sensor`")
        takers = {
            "sensor": (*_BASE_TERMS, "sensor"),
            "site": ("projected_gravity",) * (self.sensor is None),
            "joints": JOINT_TERMS,
        }
        for key, terms in takers.items():
            if getattr(self, key) is not None and self.term not in terms:
                raise KeyFault(key, f"does not apply to this {self.term}")
        return self


class FallRule(Spec):
    """What counts as a fall. Any one of the three ends the episode."""

    tilt: Annotated[Positive, Field(le=180), in_units("degrees")] = 60.0
    height: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    """Of the centre of mass above the ground, as a share of that when standing."""
    contacts: Annotated[tuple[str, ...], BeforeValidator(_patterns)] | None = None
    """The bodies or geoms that must touch nothing. By default, only feet may carry the robot."""


class Description(Spec):
    """A fact that is None is left to the deploy config, and then to the scene."""

    joints: Joints | None = None
    """In the policy's order: names, or places among the scene's actuators."""
    action_joints: Joints | None = None
    """Those that the actions drive, if not all: names, or places among `joints`."""
    default_pose: Pose | None = None
    start: str | None = None
    """A keyframe, `default_pose` or `model`."""
    stiffness: PerJoint | None = None
    damping: PerJoint | None = None
    torque_limit: PerJoint | None = None
    armature: PerJoint | None = None
    control_dt: Positive | None = None
    physics_dt: Annotated[Number, Field(ge=1e-5)] | None = None
    action_scale: PerJoint | None = None
    action_offset: PerJoint | None = None
    action_clip: Range | None = None
    target_clip: Annotated[tuple[Range, ...], BeforeValidator(_ranges)] | None = None
    observations: Annotated[tuple[Term, ...], Listed] | None = None
    clip_after_scale: StrictBool | None = None
    history_order: (
        Annotated[str, one_of("order", ("by_term", "by_frame", "newest_frame_first"))] | None
    ) = None
    history_padding: Annotated[str, one_of("padding", ("repeat", "zeros"))] | None = None
    gait_period: Positive | None = None
    command: Command | None = None

    @model_validator(mode="after")
    def _terms_differ(self) -> Self:
        keys = [each.key for each in self.observations or ()]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise KeyFault("observations", f"lists {twice[0]} twice; give it a `history`")
        return self
