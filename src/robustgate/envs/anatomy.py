"""Finds the base of a MuJoCo model, and what each of its motors drives."""

import mujoco
import numpy as np

_Joint, _Target, _Wrap = mujoco.mjtJoint, mujoco.mjtTrn, mujoco.mjtWrap


def base_of(model: mujoco.MjModel) -> int | None:
    """The one body that travels and carries the motors. Objects and targets have none."""
    driven = {model.body_rootid[x] for each in range(model.nu) for x in _driven_bodies(model, each)}
    bases = [
        body
        for body in range(1, model.nbody)
        if travels(model, body) and (model.body_rootid[body] in driven or not model.nu)
    ]
    return bases[0] if len(bases) == 1 else None


def travels(model: mujoco.MjModel, body: int) -> bool:
    """Whether a free joint, or a planar root's slides, join it to the world."""
    kinds = model.jnt_type[model.jnt_bodyid == body]
    is_root = model.body_weldid[model.body_parentid[body]] == 0
    return bool(is_root and np.isin(kinds, [int(_Joint.mjJNT_FREE), int(_Joint.mjJNT_SLIDE)]).any())


def is_servo(model: mujoco.MjModel, motors: np.ndarray) -> np.ndarray:
    """Whether each actuator's control is the length that it should reach."""
    gain, bias = model.actuator_gainprm[motors, 0], model.actuator_biasprm[motors, 1]
    is_affine = model.actuator_biastype[motors] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    takes_a_speed = model.actuator_dyntype[motors] == int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
    return is_affine & (bias == -gain) & ~takes_a_speed


def idle_controls(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Return the controls under which position actuators hold this pose, and motors do nothing."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_fwdPosition(model, data)
    return data.actuator_length * is_servo(model, np.arange(model.nu))


def driven_joints(model: mujoco.MjModel, actuator: int) -> list[int]:
    kind, target = model.actuator_trntype[actuator], int(model.actuator_trnid[actuator, 0])
    if kind in (int(_Target.mjTRN_JOINT), int(_Target.mjTRN_JOINTINPARENT)):
        return [target]
    return _on_tendon(model, target, _Wrap.mjWRAP_JOINT) if kind == _Target.mjTRN_TENDON else []


def _driven_bodies(model: mujoco.MjModel, actuator: int) -> list[int]:
    kind, target = model.actuator_trntype[actuator], int(model.actuator_trnid[actuator, 0])
    if kind == _Target.mjTRN_BODY:
        return [target]
    if kind in (int(_Target.mjTRN_SITE), int(_Target.mjTRN_SLIDERCRANK)):
        return [model.site_bodyid[target]]
    sites = _on_tendon(model, target, _Wrap.mjWRAP_SITE) if kind == _Target.mjTRN_TENDON else []
    return [*model.jnt_bodyid[driven_joints(model, actuator)], *model.site_bodyid[sites]]


def _on_tendon(model: mujoco.MjModel, tendon: int, kind: mujoco.mjtWrap) -> list[int]:
    path = slice(model.tendon_adr[tendon], model.tendon_adr[tendon] + model.tendon_num[tendon])
    return model.wrap_objid[path][model.wrap_type[path] == int(kind)].tolist()
