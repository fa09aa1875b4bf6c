"""The policy's joints in a model, and the motors that drive them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import mujoco
import numpy as np

from robustgate.core.errors import GateError, unknown
from robustgate.envs.anatomy import first_controls, first_outputs, is_servo
from robustgate.envs.robot.description import Description, Joints, PerJoint
from robustgate.envs.robot.scene import index_of

Stepper = Callable[[mujoco.MjModel, mujoco.MjData, int], None]

_HEEDS_SATURATION = 350  # MuJoCo 3.5.0, as `mj_version` gives it


@dataclass(frozen=True, eq=False)
class JointSet:
    """In the policy's order."""

    names: list[str]
    ids: np.ndarray
    actuators: np.ndarray
    controls: np.ndarray
    """Their places in `ctrl`, where one actuator may have several."""
    outputs: np.ndarray
    """Their places among the gears and the forces."""
    qpos: np.ndarray
    dofs: np.ndarray

    @classmethod
    def of(cls, model: mujoco.MjModel, listed: Joints | None) -> Self:
        ids = model.actuator_trnid[:, 0]
        is_on_joint = model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT)
        names = [model.joint(x).name if on else "" for x, on in zip(ids, is_on_joint, strict=True)]
        entries = listed or tuple(range(len(names)))
        numbers = sorted(each for each in entries if isinstance(each, int))
        if len(set(numbers)) == len(entries) == len(names) and numbers[0] >= 0:
            # A robot's motors may be numbered with gaps, where its scene has no actuator.
            entries = tuple(map(numbers.index, entries))  # type: ignore[arg-type]
        actuators = places(entries, names, "joints")
        if not is_on_joint[actuators].all() or len(set(ids[actuators])) < len(actuators):
            raise GateError("env.joints: each must have one actuator, which drives it alone")
        ids = ids[actuators]
        own = [names[each] or f"actuator {each}" for each in actuators]
        controls, outputs = first_controls(model)[actuators], first_outputs(model)[actuators]
        qpos, dofs = model.jnt_qposadr[ids], model.jnt_dofadr[ids]
        return cls(own, ids, actuators, controls, outputs, qpos, dofs)


def places(listed: Joints | None, names: list[str], key: str) -> np.ndarray:
    """Of the listed joints among `names`. By default, all."""
    found = [
        index_of(each, "actuated joint", names, key) if isinstance(each, str) else each
        for each in listed or range(len(names))
    ]
    if outside := [each for each in found if not 0 <= each < len(names)]:
        raise GateError(
            f"env.{key}: there is no joint {outside[0]} among {len(names)}. Is the scene that of "
            "the robot that the policy was trained on?"
        )
    if twice := [each for each in found if found.count(each) > 1]:
        raise GateError(f"env.{key}: {names[twice[0]]} is listed twice")
    return np.array(found)


def per_joint(
    given: PerJoint, names: list[str], key: str, otherwise: float | None = None
) -> np.ndarray:
    """From one number for all, one for each, or a mapping from patterns of names."""
    if isinstance(given, tuple) and len(given) != len(names):
        raise GateError(
            f"env.{key} has {len(given)} numbers for {len(names)} joints. Check that the scene is "
            "that of this robot, or name the policy's joints under `env.joints`."
        )
    if not isinstance(given, dict):
        return np.full(len(names), given, float)
    for pattern in given:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise GateError(f"env.{key}: {unknown('joint', pattern, names)}")
    values = []
    for name in names:
        matched = {each for pattern, each in given.items() if re.fullmatch(pattern, name)}
        if len(matched) > 1 or (not matched and otherwise is None):
            raise GateError(f"env.{key} gives {name} {len(matched)} values, and it needs one")
        values.append(matched.pop() if matched else otherwise)
    return np.array(values, float)


def _sizes(given: PerJoint, joints: JointSet, key: str) -> np.ndarray:
    values = per_joint(given, joints.names, key)
    if (values < 0).any() or (key == "torque_limit" and not values.all()):
        raise GateError(f"env.{key} cannot be {values.min():g}")
    return values


def fit_motors(model: mujoco.MjModel, joints: JointSet, facts: Description) -> None:
    """Make each actuator take a target angle, so that MuJoCo itself runs the PD law."""
    if facts.stiffness is not None and facts.damping is not None:
        gains = _sizes(facts.stiffness, joints, "stiffness")
        _make_servos(model, joints, gains, _sizes(facts.damping, joints, "damping"))
    elif (facts.stiffness, facts.damping) != (None, None):
        raise GateError("give both `env.stiffness` and `env.damping`, or neither")
    elif not is_servo(model, joints.actuators).all():
        raise GateError(
            "the scene has no position actuators, so give `env.stiffness` and `env.damping`"
        )
    if facts.torque_limit is not None:
        limits = _sizes(facts.torque_limit, joints, "torque_limit")
        forces = limits / np.abs(model.actuator_gear[joints.outputs, 0])
        model.actuator_forcerange[joints.actuators] = np.outer(forces, (-1, 1))
        model.actuator_forcelimited[joints.actuators] = True
        model.jnt_actfrclimited[joints.ids] = False
    if facts.armature is not None:
        model.dof_armature[joints.dofs] = _sizes(facts.armature, joints, "armature")
        mujoco.mj_setConst(model, mujoco.MjData(model))


def _limits(is_limited: np.ndarray, ranges: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.where(is_limited[:, None], np.sort(ranges * factors[:, None]), (-np.inf, np.inf))


def _narrower(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.stack([np.maximum(one, other)[:, 0], np.minimum(one, other)[:, 1]], 1)


def _make_servos(
    model: mujoco.MjModel, joints: JointSet, stiffness: np.ndarray, damping: np.ndarray
) -> None:
    motors, controls = joints.actuators, joints.controls
    if model.actuator_dyntype[motors].any() or model.actuator_gaintype[motors].any():
        raise GateError("PD gains need plain motors, and the scene's have dynamics of their own")
    gear, gain = model.actuator_gear[joints.outputs, 0], model.actuator_gainprm[motors, 0]
    is_torque_limit = model.actuator_ctrllimited[controls] & ~is_servo(model, motors)
    # The joint's limit becomes the actuator's too: an implicit integrator heeds only that one.
    limits = _narrower(
        torque_limits(model, joints),
        _limits(is_torque_limit, model.actuator_ctrlrange[controls], gear * gain),
    )
    is_limited = np.isfinite(limits).all(1)
    model.actuator_forcelimited[motors] = is_limited
    model.actuator_forcerange[motors] = np.where(is_limited[:, None], limits, 0)
    model.actuator_ctrllimited[controls], model.actuator_gear[joints.outputs, 0] = False, 1
    model.actuator_biastype[motors] = mujoco.mjtBias.mjBIAS_AFFINE
    model.actuator_gainprm[motors, 0] = stiffness
    model.actuator_biasprm[motors, :3] = np.stack([0 * damping, -stiffness, -damping], 1)


def stepper_for(model: mujoco.MjModel, joints: JointSet, facts: Description) -> Stepper:
    """Return `mj_step`, or a stand-in where that would brake our PD motors at their limit."""
    implicit = [mujoco.mjtIntegrator.mjINT_IMPLICIT, mujoco.mjtIntegrator.mjINT_IMPLICITFAST]
    motors = joints.actuators[model.actuator_forcelimited[joints.actuators].astype(bool)]
    is_braked = mujoco.mj_version() < _HEEDS_SATURATION and model.opt.integrator in map(
        int, implicit
    )
    if is_braked and facts.stiffness is not None and len(motors):
        return partial(_step_saturating, motors)
    return mujoco.mj_step


def _step_saturating(
    motors: np.ndarray, model: mujoco.MjModel, data: mujoco.MjData, steps: int
) -> None:
    """Step as newer versions do. Older ones damp a saturated servo, whose force is constant."""
    (low, high), bias = model.actuator_forcerange[motors].T, model.actuator_biasprm
    for _ in range(steps):
        mujoco.mj_step1(model, data)
        mujoco.mj_fwdActuation(model, data)
        forces = data.actuator_force[motors]
        saturated = motors[(forces <= low) | (forces >= high)]
        if not len(saturated):
            mujoco.mj_step2(model, data)
            continue
        # The damping moves into the constant term, where the integrator takes no derivative.
        usual = bias[saturated]
        bias[saturated, 0] += usual[:, 2] * data.actuator_velocity[saturated]
        bias[saturated, 2] = 0
        mujoco.mj_step2(model, data)
        bias[saturated] = usual


def torque_limits(model: mujoco.MjModel, joints: JointSet) -> np.ndarray:
    """The lowest and highest torque of each joint."""
    motors, gear = joints.actuators, model.actuator_gear[joints.outputs, 0]
    return _narrower(
        _limits(model.actuator_forcelimited[motors], model.actuator_forcerange[motors], gear),
        _limits(model.jnt_actfrclimited[joints.ids], model.jnt_actfrcrange[joints.ids], gear**0),
    )
