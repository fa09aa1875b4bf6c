"""The facts that wire a policy to a robot, as a deploy config holds them or a user writes them."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    model_validator,
)

from robustgate.config.base import (
    Count,
    FilePath,
    KeyFault,
    Listed,
    NonNegative,
    Number,
    Positive,
    Share,
    Spec,
    as_list,
    in_units,
    is_import_path,
    name_or_import_path,
    one_of,
    parse_number,
)
from robustgate.core.registry import canonical
from robustgate.envs.robot.commands import Command, Velocity

GIVEN_TERMS = (
    *("velocity_commands", "last_action", "gait_phase", "constant"),
    *("motion_command", "motion_joint_pos", "motion_joint_vel", "motion_phase"),
)
"""The controller knows these without a sensor."""
JOINT_TERMS = ("joint_pos", "joint_pos_rel", "joint_vel", "joint_vel_rel")
_BASE_TERMS = ("base_lin_vel", "base_ang_vel", "projected_gravity", "base_quat")
_OTHER_NAMES = {
    "actions": "last_action",
    "command": "velocity_commands",
    "commands": "velocity_commands",
    "generated_commands": "velocity_commands",
    "keyboard_velocity_commands": "velocity_commands",
}
TERMS = (
    *(*_BASE_TERMS, "base_euler", "base_height", "height_scan", *JOINT_TERMS),
    *("motion_anchor_ori_b", "motion_anchor_pos_b", *GIVEN_TERMS, "sensor"),
)
_TAKERS = {
    "sensor": (*_BASE_TERMS, "sensor"),
    "site": ("projected_gravity",),
    "joints": (*JOINT_TERMS, "motion_command", "motion_joint_pos", "motion_joint_vel"),
    "value": ("constant",),
    **dict.fromkeys(("size", "resolution", "offset", "body", "y_first"), ("height_scan",)),
    **dict.fromkeys(("period", "legs", "waves", "by_leg", "from_zero"), ("gait_phase",)),
    **dict.fromkeys(("stops_below", "stops_at", "restarts"), ("gait_phase",)),
}
"""The terms to which each key applies."""
JOINT_ORDERS = ("actuators", "bodies", "breadth_first")
HISTORY_ORDERS = ("by_term", "by_frame", "newest_frame_first", "by_term_newest_first")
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


def _ordered(value: object) -> object:
    return canonical(value) if canonical(value) in JOINT_ORDERS else tuple(as_list(value))


def _height(value: object) -> object:
    return "floor" if canonical(value) == "floor" else parse_number(value)


PerJoint = Annotated[float | tuple[float, ...] | dict[str, float], BeforeValidator(_per_joint)]
Pose = Annotated[str | float | tuple[float, ...] | dict[str, float], BeforeValidator(_pose)]
Range = Annotated[tuple[float, float], BeforeValidator(_range)]
Ranges = Annotated[tuple[Range, ...], BeforeValidator(_ranges)]
Joints = Annotated[tuple[StrictInt | StrictStr, ...], Listed]
JointOrder = Annotated[tuple[StrictInt | StrictStr, ...] | str, BeforeValidator(_ordered)]
Wave = Annotated[str, one_of("wave", ("sin", "cos", "phase"))]


class Term(Spec):
    """One part of the observation."""

    term: Annotated[str, name_or_import_path("observation term", TERMS)]
    name: StrictStr | None = None
    scale: Annotated[tuple[Number, ...], Listed] = (1.0,)
    clip: Range | None = None
    history: Annotated[Count, Field(le=1000)] = 1
    parts: Annotated[tuple[StrictInt | StrictStr, ...], Listed] | None = None
    """Which of its numbers the policy gets, in order: places, or names such as `turn`."""
    sensor: str | None = None
    """One of the scene's, to read in place of the true value."""
    site: str | None = None
    joints: Joints | None = None
    value: Annotated[tuple[Number, ...], Listed] | None = None
    sensed: StrictBool | None = None
    """Of a team's own term: whether threats to the sensors reach it."""

    period: Positive | None = None
    legs: Annotated[tuple[Number, ...], Listed] | None = None
    """Each leg's phase, as a share of the period."""
    waves: Annotated[tuple[Wave, ...], Listed] | None = None
    by_leg: StrictBool | None = None
    from_zero: StrictBool | None = None
    """Whether the clock reads 0 at the first decision, and not one control period."""
    stops_below: Positive | None = None
    stops_at: Number | None = None
    """The phase of every leg while the clock stands. Without one, it gives zeros."""
    restarts: StrictBool | None = None

    size: tuple[NonNegative, NonNegative] | None = None
    resolution: Annotated[Number, Field(ge=0.01)] | None = None
    offset: Number | None = None
    body: str | None = None
    y_first: StrictBool | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        keys = dict(data) if isinstance(data, Mapping) else {"term": data}
        if is_import_path(name := str(keys.get("term", "sensor"))):
            return keys
        return keys | {"term": _OTHER_NAMES.get(canonical(name), canonical(name))}

    @property
    def is_own(self) -> bool:
        return is_import_path(self.term)

    @property
    def is_sensed(self) -> bool:
        return self.term not in GIVEN_TERMS if self.sensed is None else self.sensed

    @property
    def key(self) -> str:
        """By which `mask` and `scale` name it."""
        usual = self.sensor or "" if self.term == "sensor" else self.term.rpartition(":")[2]
        return self.name or usual

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.term == "sensor" and self.sensor is None:
            raise KeyFault("term", "name a `term`, or one of the scene's sensors under `sensor`")
        takers = _TAKERS | {"sensed": (self.term,) if self.is_own else ()}
        for key, terms in (takers | ({"site": ()} if self.sensor else {})).items():
            if getattr(self, key) is not None and self.term not in terms:
                raise KeyFault(key, f"does not apply to this {self.key}")
        for key in {"constant": ["value"], "height_scan": ["size", "resolution"]}.get(
            self.term, []
        ):
            if getattr(self, key) is None:
                raise KeyFault("term", f"{self.term} needs `{key}`")
        if self.stops_below is None and (self.stops_at is not None or self.restarts):
            raise KeyFault("term", "give `stops_below`, the command under which the clock stands")
        return self


def keys_of(terms: Sequence[Term]) -> list[str]:
    """Return each term's key, numbered where a term that needs no sensor comes again."""
    keys = [term.key for term in terms]
    counts = [keys[: place + 1].count(key) for place, key in enumerate(keys)]
    return [f"{key}_{count}" if count > 1 else key for key, count in zip(keys, counts, strict=True)]


class TargetFilter(Spec):
    """Every so often, the target that is sent moves a share of the way to the policy's."""

    share: Share
    every: Annotated[Positive, in_units("seconds")] | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        return data if isinstance(data, Mapping) else {"share": data}


class Motion(Spec):
    """The motion that a tracker follows."""

    file: FilePath
    fps: Positive | None = None
    """The rows that are played each second."""
    stretched: StrictBool = False
    """Whether its last row comes at n / fps seconds, as in rl_sar, and not a row earlier."""
    joints: JointOrder | None = None
    """The order of its columns."""
    anchor: str | None = None
    """The body whose pose is compared with the motion's. By default, the base."""
    start: Annotated[NonNegative, in_units("seconds")] = 0.0
    end: Annotated[Positive, in_units("seconds")] | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        return data if isinstance(data, Mapping) else {"file": data}


class FallRule(Spec):
    """What counts as a fall. Any one of the three ends the episode."""

    tilt: Annotated[Positive, Field(le=180), in_units("degrees")] = 60.0
    height: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    """Of the centre of mass above the ground, as a share of that when standing."""
    contacts: Annotated[tuple[str, ...], BeforeValidator(_patterns)] | None = None
    """The bodies or geoms that must touch nothing. By default, only feet may carry the robot."""


class Description(Spec):
    """A fact that is None is left to the deploy config, and then to the scene."""

    joints: JointOrder | None = None
    """In the policy's order: names, places among the scene's actuators, or an order's name."""
    action_joints: Joints | None = None
    """Those that the actions drive, if not all: names, or places among `joints`."""
    velocity_joints: Joints | None = None
    """Those whose target is a speed, such as wheels. Likewise names or places."""
    default_pose: Pose | None = None
    start: str | None = None
    """A keyframe, `default_pose`, `model` or `motion`."""
    start_height: Annotated[float | str, BeforeValidator(_height)] | None = None
    """Of the base's origin, or `floor` to set the robot on the ground."""
    stiffness: PerJoint | None = None
    damping: PerJoint | None = None
    torque_limit: PerJoint | None = None
    spring_limit: PerJoint | None = None
    """Of the stiffness's part of the torque alone. 0 is no limit."""
    armature: PerJoint | None = None
    control_dt: Positive | None = None
    physics_dt: Annotated[Number, Field(ge=1e-5)] | None = None
    action_scale: PerJoint | None = None
    action_offset: PerJoint | None = None
    action_clip: Ranges | None = None
    target_clip: Ranges | None = None
    target_filter: TargetFilter | None = None
    observations: Annotated[tuple[Term, ...], Listed] | None = None
    clip_after_scale: StrictBool | None = None
    history_order: Annotated[str, one_of("order", HISTORY_ORDERS)] | None = None
    history_padding: Annotated[str, one_of("padding", ("repeat", "zeros"))] | None = None
    gait_period: Positive | None = None
    command: Command | None = None
    command_ranges: Velocity | None = None
    """The commands that the policy was trained on."""
    command_ramp: Positive | None = None
    """The most by which the command that the policy is given changes in a second."""
    motion: Motion | None = None

    @model_validator(mode="after")
    def _terms_differ(self) -> Self:
        keys = [term.key for term in self.observations or () if term.is_sensed]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise KeyFault(
                "observations", f"lists {twice[0]} twice; give it a `history`, or each a `name`"
            )
        return self
