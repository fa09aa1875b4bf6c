"""The policy's joints in a model, and the motors that drive them."""

import re
from dataclasses import dataclass
from typing import Self

import mujoco
import numpy as np

from robustgate.core.errors import GateError, unknown
from robustgate.envs.anatomy import (
    actuators_of,
    driven_joints,
    first_controls,
    first_outputs,
    is_servo,
)
from robustgate.envs.robot.description import Description, JointOrder, Joints, PerJoint
from robustgate.envs.robot.scene import Scene, index_of, spellings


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
    def of(cls, scene: Scene, listed: JointOrder | None) -> Self:
        model, names = scene.model, scene.joint_names()
        chosen = in_order(scene, listed, "joints")
        actuators = np.array(scene.motors)[chosen]
        if None in map(scene.joint_of, actuators):
            raise GateError("env.joints: each must have one actuator, which drives it alone")
        ids = model.actuator_trnid[actuators, 0]
        controls, outputs = first_controls(model)[actuators], first_outputs(model)[actuators]
        qpos, dofs = model.jnt_qposadr[ids], model.jnt_dofadr[ids]
        return cls([names[x] for x in chosen], ids, actuators, controls, outputs, qpos, dofs)


def in_order(scene: Scene, listed: JointOrder | None, key: str) -> np.ndarray:
    """Return the places of the listed joints among the scene's actuated ones."""
    names = scene.joint_names()
    entries = tuple(scene.joint_names(listed)) if isinstance(listed, str) else listed or ()
    numbers = sorted(entry for entry in entries if isinstance(entry, int))
    if len(set(numbers)) == len(entries) == len(names) and numbers[0] >= 0:
        # A robot's motors may be numbered with gaps, where its scene has no actuator.
        entries = tuple(map(numbers.index, entries))  # type: ignore[arg-type]
    found = places(entries, names, key)
    known = (names, scene.joint_names("breadth_first"))
    if numbers and not scene.has_motors and [names[place] for place in found] not in known:
        raise GateError(
            f"env.{key}: the joints are given as the numbers of motors, and the scene has no "
            f"actuators to number. Give the policy's order under `env.{key}`: the names, `bodies` "
            "for a policy from mjlab, or `breadth_first` for one from Isaac Lab."
        )
    return found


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


def matches(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, spelt) for spelt in spellings(name))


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
        if not any(matches(pattern, name) for name in names):
            raise GateError(f"env.{key}: {unknown('joint', pattern, names)}")
    values = []
    for name in names:
        matched = {each for pattern, each in given.items() if matches(pattern, name)}
        if len(matched) > 1 or (not matched and otherwise is None):
            raise GateError(f"env.{key} gives {name} {len(matched)} values, and it needs one")
        values.append(matched.pop() if matched else otherwise)
    return np.array(values, float)


def _sizes(given: PerJoint, joints: JointSet, key: str) -> np.ndarray:
    values = per_joint(given, joints.names, key)
    if (values < 0).any() or (key == "torque_limit" and not values.all()):
        raise GateError(f"env.{key} cannot be {values.min():g}")
    return values


def wheels_of(joints: JointSet, facts: Description) -> np.ndarray:
    """For each joint, whether its target is a speed."""
    is_wheel = np.zeros(len(joints.names), bool)
    if facts.velocity_joints:
        is_wheel[places(facts.velocity_joints, joints.names, "velocity_joints")] = True
    return is_wheel


def fit_motors(
    model: mujoco.MjModel, joints: JointSet, facts: Description, pose: np.ndarray
) -> None:
    """Make each actuator take a target, so that MuJoCo itself runs the PD law."""
    is_wheel = wheels_of(joints, facts)
    if facts.stiffness is not None and facts.damping is not None:
        stiffness = _sizes(facts.stiffness, joints, "stiffness")
        damping = _sizes(facts.damping, joints, "damping")
        if not (gains := np.where(is_wheel, damping, stiffness)).any():
            raise GateError("env.stiffness is 0 for every joint, so no action would move the robot")
        _make_servos(model, joints, stiffness, damping)
        model.actuator_gainprm[joints.actuators, 0] = gains
        model.actuator_biasprm[joints.actuators, 0] = stiffness * pose * is_wheel
    elif (facts.stiffness, facts.damping) != (None, None):
        raise GateError("give both `env.stiffness` and `env.damping`, or neither")
    elif not np.where(is_wheel, *_servo_kinds(model, joints.actuators)).all():
        raise GateError(
            "the scene has no position actuators, or no velocity actuators for the "
            "`velocity_joints`, so give `env.stiffness` and `env.damping`"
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


def _servo_kinds(model: mujoco.MjModel, motors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each actuator holds a speed, and whether it holds a position."""
    gain, bias = model.actuator_gainprm[motors, 0], model.actuator_biasprm[motors]
    return (bias[:, 1] == 0) & (bias[:, 2] == -gain), is_servo(model, motors)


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
    for other in np.setdiff1d(actuators_of(model), motors):
        is_biased = model.actuator_biasprm[other].any() and model.actuator_biastype[other]
        if is_biased and (shared := np.intersect1d(driven_joints(model, other), joints.ids)).size:
            raise GateError(
                f"a second actuator holds the joint {model.joint(shared[0]).name}, and its force "
                "would add to that of the PD gains. Leave one actuator on each joint."
            )
    # The joint's limit becomes the actuator's too: an implicit integrator heeds only that one.
    limits = limits_in_scene(model, joints)
    is_limited = np.isfinite(limits).all(1)
    model.actuator_forcelimited[motors] = is_limited
    model.actuator_forcerange[motors] = np.where(is_limited[:, None], limits, 0)
    model.actuator_ctrllimited[controls], model.actuator_gear[joints.outputs, 0] = False, 1
    model.actuator_biastype[motors] = mujoco.mjtBias.mjBIAS_AFFINE
    model.actuator_biasprm[motors, :3] = np.stack([0 * damping, -stiffness, -damping], 1)


def limits_in_scene(model: mujoco.MjModel, joints: JointSet) -> np.ndarray:
    """The torque limits before motors become servos, when a control's range is one too."""
    motors, controls = joints.actuators, joints.controls
    gear, gain = model.actuator_gear[joints.outputs, 0], model.actuator_gainprm[motors, 0]
    takes_a_target = np.logical_or(*_servo_kinds(model, motors))
    is_torque_limit = model.actuator_ctrllimited[controls] & ~takes_a_target
    return _narrower(
        torque_limits(model, joints),
        _limits(is_torque_limit, model.actuator_ctrlrange[controls], gear * gain),
    )


def torque_limits(model: mujoco.MjModel, joints: JointSet) -> np.ndarray:
    """The lowest and highest torque of each joint."""
    motors, gear = joints.actuators, model.actuator_gear[joints.outputs, 0]
    return _narrower(
        _limits(model.actuator_forcelimited[motors], model.actuator_forcerange[motors], gear),
        _limits(model.jnt_actfrclimited[joints.ids], model.jnt_actfrcrange[joints.ids], gear**0),
    )
