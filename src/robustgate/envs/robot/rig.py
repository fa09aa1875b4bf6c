"""A description fitted to its scene: the model to step, its start, and what an action means."""

import copy
import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import mujoco
import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.anatomy import idle_controls, is_fixed, solid_geoms
from robustgate.envs.model_fields import SharedModel
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.joints import JointSet, fit_motors, per_joint, places
from robustgate.envs.robot.scene import named

_DEEPEST, _HIGHEST, _CLEARANCE = -0.03, 0.1, 0.01  # metres from the floor to the lowest foot
_UNCLIPPED = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Rig:
    model: mujoco.MjModel
    facts: Description
    joints: JointSet
    driven: np.ndarray
    """The places among the joints of those that take an action."""
    base: int
    root_qpos: int
    root_dof: int
    default_pose: np.ndarray
    start: np.ndarray
    substeps: int
    scale: np.ndarray
    offset: np.ndarray
    resting: np.ndarray
    """The controls of all actuators, for those that no action drives."""

    @classmethod
    def of(cls, model: mujoco.MjModel, facts: Description) -> Self:
        """It changes the model."""
        joints = JointSet.of(model, facts.joints)
        fit_motors(model, joints, facts)
        model.opt.timestep = facts.physics_dt or model.opt.timestep
        base = int(model.body_rootid[model.jnt_bodyid[joints.ids[0]]])
        root = model.body_jntadr[base]
        if root < 0 or model.jnt_type[root] != int(mujoco.mjtJoint.mjJNT_FREE):
            raise GateError(
                f"env.scene: the base, {model.body(base).name}, has no free joint, so the robot "
                "could neither walk nor fall"
            )
        at, pose = int(model.jnt_qposadr[root]), _default_pose(model, joints, facts)
        start = _start(model, joints, facts, pose)
        start[at + 2] += _lift(model, base, start)
        driven = places(facts.action_joints, joints.names, "action_joints")
        names = [joints.names[each] for each in driven]
        if len(facts.target_clip or ()) not in (0, 1, len(names)):
            raise GateError(f"env.target_clip needs one range, or {len(names)}")
        assert facts.action_scale is not None
        scale, offset = per_joint(facts.action_scale, names, "action_scale"), pose[driven]
        if facts.action_offset is not None:
            offset = per_joint(facts.action_offset, names, "action_offset")
        resting = idle_controls(model, start)
        resting[joints.controls] = pose * model.actuator_gear[joints.outputs, 0]
        dof, substeps = int(model.jnt_dofadr[root]), _substeps(model, facts)
        return cls(
            model,
            facts,
            joints,
            driven,
            base,
            at,
            dof,
            pose,
            start,
            substeps,
            scale,
            offset,
            resting,
        )

    @cached_property
    def editable(self) -> tuple[mujoco.MjModel, SharedModel]:
        """One copy for all faulted episodes to take turns with: meshes can make it 150 MB."""
        model = copy.copy(self.model)
        return model, SharedModel(model)

    @cached_property
    def down(self) -> np.ndarray:
        """The direction of gravity without a slope."""
        return down_in(self.model)

    @cached_property
    def owns_geom(self) -> np.ndarray:
        """For each geom, whether it is the robot's. A contact with a flex reads the last entry."""
        return np.append(self.model.body_rootid[self.model.geom_bodyid] == self.base, False)

    @cached_property
    def is_fixed_geom(self) -> np.ndarray:
        """Likewise, whether no force can move it."""
        return np.append(is_fixed(self.model)[self.model.geom_bodyid], False)

    @cached_property
    def start_heading(self) -> float:
        w, x, y, z = self.start[self.root_qpos + 3 :][:4]
        return math.atan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)

    @property
    def control_dt(self) -> float:
        return self.substeps * self.model.opt.timestep

    @property
    def rest_action(self) -> np.ndarray:
        """The action whose targets are the default pose. It is zero unless actions are absolute."""
        gap = self.default_pose[self.driven] - self.offset
        return np.divide(gap, self.scale, out=np.zeros_like(gap), where=self.scale != 0)

    def clipped(self, actions: np.ndarray) -> np.ndarray:
        return actions.clip(*self.facts.action_clip or _UNCLIPPED)

    def targets(self, actions: np.ndarray) -> np.ndarray:
        targets = self.offset + self.scale * self.clipped(actions)
        return targets.clip(*np.transpose(self.facts.target_clip or _UNCLIPPED))

    def controls(self, targets: np.ndarray) -> np.ndarray:
        controls = np.tile(self.resting, (len(targets), 1))
        gears = self.model.actuator_gear[self.joints.outputs[self.driven], 0]
        controls[:, self.joints.controls[self.driven]] = targets * gears
        return controls


def down_in(model: mujoco.MjModel) -> np.ndarray:
    size = np.linalg.norm(model.opt.gravity)
    return model.opt.gravity / size if size else np.array([0.0, 0.0, -1.0])


def _substeps(model: mujoco.MjModel, facts: Description) -> int:
    assert facts.control_dt is not None
    count = facts.control_dt / model.opt.timestep
    if not math.isclose(count, round(count), rel_tol=1e-3):
        raise GateError(
            f"the control period of {facts.control_dt:g} s is no whole number of physics steps of "
            f"{model.opt.timestep:g} s. Set `env.physics_dt`."
        )
    return round(count)


def _default_pose(model: mujoco.MjModel, joints: JointSet, facts: Description) -> np.ndarray:
    if isinstance(facts.default_pose, str):
        return model.key_qpos[named(model, "key", facts.default_pose, "default_pose"), joints.qpos]
    if facts.default_pose is not None:
        return per_joint(facts.default_pose, joints.names, "default_pose", otherwise=0)
    if model.nkey:
        raise GateError(
            f"set `env.default_pose` to a keyframe, such as {model.key(0).name}, or to the angles"
        )
    return model.qpos0[joints.qpos]


def _start(
    model: mujoco.MjModel, joints: JointSet, facts: Description, pose: np.ndarray
) -> np.ndarray:
    own = facts.default_pose if isinstance(facts.default_pose, str) else "default_pose"
    name, start = facts.start or own, model.qpos0.copy()
    if name not in ("model", "default_pose"):
        return model.key_qpos[named(model, "key", name, "start")].copy()
    low, high = model.jnt_range[joints.ids].T
    # A quadruped's knees are past their limits in the pose that its model is drawn in.
    is_reachable = ((low <= start[joints.qpos]) & (start[joints.qpos] <= high)) | (low == high)
    if name == "default_pose" or not is_reachable.all():
        start[joints.qpos] = pose
    return start


def _lift(model: mujoco.MjModel, base: int, qpos: np.ndarray) -> float:
    """That sets a robot on a flat floor, if it would start well inside or above it."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    is_solid = solid_geoms(model)
    ground = np.flatnonzero(is_solid & (model.body_weldid[model.geom_bodyid] == 0))
    own = np.flatnonzero(is_solid & (model.body_rootid[model.geom_bodyid] == base))
    if len(ground) != 1 or model.geom_type[ground[0]] != int(mujoco.mjtGeom.mjGEOM_PLANE):
        return 0.0

    def gap_to(geoms: np.ndarray) -> float:
        pairs = itertools.product(geoms, own)
        gaps = (mujoco.mj_geomDistance(model, data, *pair, 100, None) for pair in pairs)
        return min(gaps, default=0.0)

    gap = gap_to(ground)
    if gap > _HIGHEST:  # It may stand on a loose object.
        gap = gap_to(np.setdiff1d(np.flatnonzero(is_solid), own))
        return 0.0 if gap <= _HIGHEST else _CLEARANCE - gap
    return 0.0 if _DEEPEST <= gap <= _HIGHEST else _CLEARANCE - gap
