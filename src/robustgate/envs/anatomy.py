"""Finds the base of a MuJoCo model, and what each of its motors drives."""

import mujoco
import numpy as np

_Joint, _Target, _Wrap = mujoco.mjtJoint, mujoco.mjtTrn, mujoco.mjtWrap


def base_of(model: mujoco.MjModel) -> int | None:
    """The one body that travels and carries the motors. Objects and targets have none."""
    motors = actuators_of(model).tolist()
    driven = {model.body_rootid[x] for motor in motors for x in driven_bodies(model, motor)}
    bases = [
        body
        for body in range(1, model.nbody)
        if travels(model, body) and (model.body_rootid[body] in driven or not motors)
    ]
    return bases[0] if len(bases) == 1 else None


def is_fixed(model: mujoco.MjModel) -> np.ndarray:
    """For each body, whether no force can move it: it is part of the world or of a mocap body."""
    return (model.body_weldid == 0) | (model.body_mocapid[model.body_weldid] >= 0)


def solid_geoms(model: mujoco.MjModel) -> np.ndarray:
    """For each geom, whether it collides with anything."""
    is_solid = (model.geom_contype | model.geom_conaffinity) != 0
    is_solid[[*model.pair_geom1, *model.pair_geom2]] = True
    return is_solid


def travels(model: mujoco.MjModel, body: int) -> bool:
    """Whether a free joint, or a planar root's slides, join it to the world."""
    kinds = model.jnt_type[model.jnt_bodyid == body]
    is_root = is_fixed(model)[model.body_parentid[body]]
    return bool(is_root and np.isin(kinds, [int(_Joint.mjJNT_FREE), int(_Joint.mjJNT_SLIDE)]).any())


def actuators_of(model: mujoco.MjModel) -> np.ndarray:
    """Return every actuator's id. From MuJoCo 3.11, `nu` counts their controls instead."""
    return np.arange(len(model.actuator_trntype))


def first_controls(model: mujoco.MjModel) -> np.ndarray:
    """Return each actuator's place in `ctrl` and in the arrays of control limits."""
    return getattr(model, "actuator_ctrladr", actuators_of(model))


def first_outputs(model: mujoco.MjModel) -> np.ndarray:
    """Return each actuator's place in the arrays of gears, lengths and forces."""
    return getattr(model, "actuator_outadr", actuators_of(model))


def gain_kind(model: mujoco.MjModel, motor: int) -> str:
    """Return a name such as MUSCLE or PID, which needs no enum that an older MuJoCo lacks."""
    return mujoco.mjtGain(int(model.actuator_gaintype[motor])).name.removeprefix("mjGAIN_")


def is_servo(model: mujoco.MjModel, motors: np.ndarray) -> np.ndarray:
    """Whether each actuator's first control is the length that it should reach."""
    gain, bias = model.actuator_gainprm[motors, 0], model.actuator_biasprm[motors, 1]
    is_affine = model.actuator_biastype[motors] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    takes_a_speed = model.actuator_dyntype[motors] == int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
    is_pid = [
        gain_kind(model, motor) == "PID"
        and model.actuator_ctrlspec[motor] & int(mujoco.mjtCtrlInput.mjINPUT_POS)
        for motor in motors
    ]
    return (is_affine & (bias == -gain) & ~takes_a_speed) | np.array(is_pid, bool)


def idle_controls(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Return the controls under which position actuators hold this pose, and motors do nothing."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_fwdPosition(model, data)
    servos, controls = np.flatnonzero(is_servo(model, actuators_of(model))), np.zeros(model.nu)
    controls[first_controls(model)[servos]] = data.actuator_length[first_outputs(model)[servos]]
    return controls


def lineage(model: mujoco.MjModel, body: int) -> list[int]:
    """Return the body and all that carry it, without the world."""
    return [body, *lineage(model, int(model.body_parentid[body]))] if body else []


def driven_tendon(model: mujoco.MjModel, actuator: int) -> int | None:
    is_tendon = model.actuator_trntype[actuator] == int(_Target.mjTRN_TENDON)
    return int(model.actuator_trnid[actuator, 0]) if is_tendon else None


def driven_joints(model: mujoco.MjModel, actuator: int) -> list[int]:
    kind = _Target(int(model.actuator_trntype[actuator]))
    if kind in (_Target.mjTRN_JOINT, _Target.mjTRN_JOINTINPARENT):
        return [int(model.actuator_trnid[actuator, 0])]
    return _on_tendon(model, driven_tendon(model, actuator), _Wrap.mjWRAP_JOINT)


def driven_bodies(model: mujoco.MjModel, actuator: int) -> list[int]:
    kind = _Target(int(model.actuator_trntype[actuator]))
    target = int(model.actuator_trnid[actuator, 0])
    if kind == _Target.mjTRN_BODY:
        return [target]
    if kind in (_Target.mjTRN_SITE, _Target.mjTRN_SLIDERCRANK):
        return [model.site_bodyid[target]]
    sites = _on_tendon(model, driven_tendon(model, actuator), _Wrap.mjWRAP_SITE)
    return [*model.jnt_bodyid[driven_joints(model, actuator)], *model.site_bodyid[sites]]


def _on_tendon(model: mujoco.MjModel, tendon: int | None, kind: mujoco.mjtWrap) -> list[int]:
    if tendon is None:
        return []
    path = slice(model.tendon_adr[tendon], model.tendon_adr[tendon] + model.tendon_num[tendon])
    return model.wrap_objid[path][model.wrap_type[path] == int(kind)].tolist()
