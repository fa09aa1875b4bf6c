"""Splits a robot's settings into its controller, which a release may change, and its task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any, cast

from robustgate.core.project import digest, sha256
from robustgate.envs.robot.description import Description, FallRule, Motion

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment
    from robustgate.envs.robot.settings import RobotEnv
    from robustgate.envs.robot.simulator import Robot

CONTROLLER = frozenset(
    {
        *("joints", "action_joints", "velocity_joints", "default_pose", "control_dt"),
        *("stiffness", "damping", "spring_limit", "action_scale", "action_offset", "action_clip"),
        *("target_clip", "target_filter", "observations", "clip_after_scale", "history_order"),
        *("history_padding", "gait_period", "command_ranges", "command_ramp", "deploy"),
    }
)
"""Every other key is the task, be it new."""

_DROP = 0.1
"""In metres. A start that is nearer the ground only sets the default pose on its feet."""


@dataclass(frozen=True)
class Split:
    """As plain data, with what a deploy config said filled in, and joints by name."""

    task: dict[str, Any]
    controller: dict[str, Any]
    control_dt: float
    terms: list[list[Any]]
    """The key and size of each, in order, and whether it comes from a sensor."""
    joints: list[str]
    software: dict[str, str]
    unused: dict[str, str]
    """A digest of each key of its deploy config that is not modelled."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def keys(self) -> set[str]:
        return {key for key, _, _ in self.terms}

    @property
    def sensed(self) -> set[str]:
        return {key for key, _, is_sensed in self.terms if is_sensed}


def split_of(environment: Environment) -> Split | None:
    """None for anything but a robot."""
    if environment.spec.suite != "robot":
        return None
    spec, robot = cast("RobotEnv", environment.spec), cast("Robot", environment.simulator)
    rig = robot.rig
    keys = spec.model_dump(mode="json") | rig.facts.model_dump(mode="json")
    task = {key: value for key, value in keys.items() if key not in CONTROLLER}
    return Split(
        task | _as_they_act(spec, robot),
        {key: keys[key] for key in Description.model_fields if key in CONTROLLER},
        float(rig.control_dt),
        [[x.key, int(x.low.size), not x.is_given] for x in environment.sensors.parts],
        list(rig.joints.names),
        {name: _version(name) for name in ("mujoco", "robustgate")},
        dict(robot.unused),
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # it runs from a folder
        return "unknown"


def _as_they_act(spec: RobotEnv, robot: Robot) -> dict[str, Any]:
    """The task's keys that can be written in several ways, or in a controller's own terms."""
    from robustgate.envs.robot.joints import torque_limits

    rig, facts = robot.rig, robot.rig.facts

    def by_joint(texts: list[str]) -> dict[str, str]:
        return dict(zip(rig.joints.names, texts, strict=True))

    limits = torque_limits(rig.model, rig.joints)
    is_standing = facts.start in ("default_pose", "model", facts.default_pose)
    is_dropped = rig.clearance(rig.model, rig.start) > _DROP
    return {
        "scene": _short(sorted(map(sha256, set(robot.scene_files)))),
        "motion": facts.motion and _motion(facts.motion),
        "seconds": spec.seconds or round(robot.steps * rig.control_dt, 1),
        "max_steps": None,
        "fall": (spec.fall or FallRule()).model_dump(mode="json"),
        "start": None if is_standing else facts.start,
        "start_height": facts.start_height if is_dropped else None,
        "start_noise": robot.noise,
        "torque_limit": by_joint([f"[{low:.6g}, {high:.6g}]" for low, high in limits]),
        "armature": by_joint([f"{x:.6g}" for x in rig.model.dof_armature[rig.joints.dofs]]),
    }


def _motion(motion: Motion) -> dict[str, Any]:
    """By its frames, since a policy's own graph may be the file that holds them."""
    from robustgate.envs.robot.motion_files import read_recording

    recording = read_recording(motion.file)
    arrays = recording.positions, recording.orientations, recording.angles
    frames = _short([array.astype("float32").tobytes().hex() for array in arrays])
    return motion.model_dump(mode="json") | {"file": frames}


def _short(contents: list[str]) -> str:
    return f"the one with the digest {digest(contents)[:12]}"
