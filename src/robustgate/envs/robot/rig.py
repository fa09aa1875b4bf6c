"""A description fitted to its scene: the model to step, its base, and its start."""

import copy
import math
from functools import cached_property

import mujoco
import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.anatomy import driven_joints, is_fixed, is_servo, solid_geoms
from robustgate.envs.model_fields import SharedModel
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.drive import Drive
from robustgate.envs.robot.joints import JointSet, fit_motors, per_joint
from robustgate.envs.robot.reference import Reference
from robustgate.envs.robot.scene import Scene, named
from robustgate.envs.robot.terrain import Ground

_DEEPEST, _HIGHEST, _CLEARANCE = -0.03, 0.1, 0.01  # metres from the ground to the lowest foot
_MILLIMETRES, _MOST_LIFT = 3, 5.0  # decimals of a start on the floor, and metres
_TURNED = math.cos(math.radians(45))
_FILTERS = (int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT))
LIMP = "hang limp"


class Rig:
    def __init__(self, scene: Scene, facts: Description) -> None:
        """It changes the scene's model."""
        self.facts, self.model = facts, scene.model
        model, self.joints = scene.model, JointSet.of(scene, facts.joints)
        self.base = int(model.body_rootid[model.jnt_bodyid[self.joints.ids[0]]])
        root = model.body_jntadr[self.base]
        if root < 0 or model.jnt_type[root] != int(mujoco.mjtJoint.mjJNT_FREE):
            raise GateError(
                f"env.scene: the base, {model.body(self.base).name}, has no free joint, so the "
                "robot could neither walk nor fall. Give it a <freejoint/> in place of any others."
            )
        self.root_qpos, self.root_dof = int(model.jnt_qposadr[root]), int(model.jnt_dofadr[root])
        self.idle = _idle(scene, self.joints, self.base)
        """The actuated joints that the policy lacks, under what becomes of them."""
        self.default_pose = _default_pose(model, self.joints, facts)
        fit_motors(model, self.joints, facts, self.default_pose)
        self.notes = _set_physics_step(model, facts)
        self.ground, self.scratch = Ground(model), mujoco.MjData(model)
        self.own_geoms = np.flatnonzero(solid_geoms(model) & self.owns_geom[:-1])
        """Those of the robot that collide."""
        if not len(self.own_geoms):
            raise GateError("env.scene: no geom of the robot collides, so it has no feet")
        self.reference = None
        if facts.motion:
            self.reference = Reference(facts.motion, scene, self.joints, facts.control_dt or 0)
        self.start, keyframe = self._start()
        self.drive = Drive(model, self.joints, facts, self.default_pose, self.start)
        self.start_activations = self._activations(keyframe)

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

    def frame_at(self, qpos: np.ndarray) -> np.ndarray:
        frame, turn = np.zeros(9), qpos[self.root_qpos + 3 :][:4]
        mujoco.mju_quat2Mat(frame, turn / np.linalg.norm(turn))
        return frame.reshape(3, 3)

    @cached_property
    def upright(self) -> np.ndarray:
        """The robot's forward, left and up, as columns in the base's frame.

        A base from CAD may have another axis up, and the model and the start then both turn it.
        """
        drawn, start = self.frame_at(self.model.qpos0), self.frame_at(self.start)
        return drawn.T if max(drawn[2, 2], start[2, 2]) < _TURNED else np.eye(3)

    @property
    def control_dt(self) -> float:
        return self.drive.substeps * self.model.opt.timestep

    def _start(self) -> tuple[np.ndarray, int | None]:
        """Return its `qpos`, and the keyframe that it comes from."""
        model, facts, joints = self.model, self.facts, self.joints
        own = facts.default_pose if isinstance(facts.default_pose, str) else "default_pose"
        name, start, keyframe = facts.start or own, model.qpos0.copy(), None
        height = facts.start_height
        if name == "motion" and self.reference:
            start, height = self.reference.qpos[0].copy(), height or "floor"
            start[self.root_qpos :][:2] = model.qpos0[self.root_qpos :][:2]
        elif name in ("model", "default_pose"):
            (low, high), drawn = model.jnt_range[joints.ids].T, start[joints.qpos]
            # A quadruped's knees are past their limits in the pose that its model is drawn in.
            is_reachable = ((low <= drawn) & (drawn <= high)) | (low == high)
            if name == "default_pose" or not is_reachable.all():
                start[joints.qpos] = self.default_pose
        else:
            keyframe = named(model, "key", name, "start")
            start = model.key_qpos[keyframe].copy()
        if isinstance(height, float):
            start[self.root_qpos + 2] = height + (self.ground.floor or 0)
        gap = self.clearance(model, start)
        if height == "floor":
            start[self.root_qpos + 2] = round(start[self.root_qpos + 2] - gap, _MILLIMETRES)
        elif gap < _DEEPEST or (gap > _HIGHEST and height is None):
            start[self.root_qpos + 2] += _CLEARANCE - gap
        return start, keyframe

    def clearance(
        self, model: mujoco.MjModel, qpos: np.ndarray, like: mujoco.MjData | None = None
    ) -> float:
        """Return how far the robot is above what it would stand on, or minus how deep inside.

        `like` has the places of any terrain that was laid.
        """
        data = mujoco.MjData(model)
        data.qpos = qpos
        if like is not None:
            data.mocap_pos, data.mocap_quat = like.mocap_pos, like.mocap_quat

        def is_clear(lift: float) -> bool:
            data.qpos[self.root_qpos + 2] = qpos[self.root_qpos + 2] + lift
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            is_own = self.owns_geom[data.contact.geom.reshape(-1, 2)]
            return not ((is_own[:, 0] != is_own[:, 1]) & (data.contact.dist < 0)).any()

        step = -_CLEARANCE if is_clear(0) else _CLEARANCE
        lifts = np.arange(0, math.copysign(_MOST_LIFT, step), step).tolist()
        if (edge := next((x for x in lifts if is_clear(x) == (step > 0)), None)) is None:
            return 0.0  # there is nothing to stand on, and it will fall
        low, high = sorted((edge, edge - step))
        for _ in range(45):
            middle = (low + high) / 2
            low, high = (low, middle) if is_clear(middle) else (middle, high)
        return -high

    def _activations(self, keyframe: int | None) -> np.ndarray:
        """An actuator with a lag starts as its keyframe has it, or else settled."""
        model, activations = self.model, np.zeros(self.model.na)
        if keyframe is not None and model.key_act[keyframe].any():
            return model.key_act[keyframe].copy()
        is_lagged = np.isin(model.actuator_dyntype[self.joints.actuators], _FILTERS)
        places = model.actuator_actadr[self.joints.actuators[is_lagged]]
        activations[places] = self.drive.resting[self.joints.controls[is_lagged]]
        return activations


def down_in(model: mujoco.MjModel) -> np.ndarray:
    size = np.linalg.norm(model.opt.gravity)
    return model.opt.gravity / size if size else np.array([0.0, 0.0, -1.0])


def _idle(scene: Scene, joints: JointSet, base: int) -> dict[str, list[str]]:
    model, found = scene.model, dict[str, list[str]]()
    servos = is_servo(model, np.array(scene.motors))
    for motor, name, is_held in zip(scene.motors, scene.joint_names(), servos, strict=True):
        if motor not in joints.actuators:
            roots = model.body_rootid[model.jnt_bodyid[driven_joints(model, motor)]]
            state = "hold their start" if is_held else LIMP
            found.setdefault(state if base in roots else "move no joint of the robot", []).append(
                name
            )
    return found


def _set_physics_step(model: mujoco.MjModel, facts: Description) -> list[str]:
    """Unless one is given, shorten the scene's step until it divides the control period."""
    assert facts.control_dt is not None
    period = (facts.target_filter and facts.target_filter.every) or facts.control_dt
    if not math.isclose(count := facts.control_dt / period, round(count), rel_tol=1e-3):
        raise GateError(
            f"env.target_filter.every is {period:g} s, and must divide the control period of "
            f"{facts.control_dt:g} s"
        )
    model.opt.timestep = own = facts.physics_dt or model.opt.timestep
    if facts.physics_dt or math.isclose(period / own, round(period / own), rel_tol=1e-3):
        return []
    model.opt.timestep = period / math.ceil(period / own)
    return [
        f"the scene's physics step of {own:g} s does not divide {period:g} s, so it became "
        f"{model.opt.timestep:.3g} s."
    ]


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
