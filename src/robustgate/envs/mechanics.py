"""The edits that physical faults make to a MuJoCo model and its state."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import mujoco
import numpy as np

from robustgate.core.errors import unknown
from robustgate.envs.anatomy import (
    actuators_of,
    driven_joints,
    driven_tendon,
    gain_kind,
    is_fixed,
    lineage,
    travels,
)
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.model_fields import ModelFields
from robustgate.envs.physics import Misfit, Physics

_FOLLOW_MASS = (
    "body_subtreemass",
    "body_invweight0",
    "dof_invweight0",
    "dof_M0",
    "tendon_invweight0",
    "flexedge_invweight0",
)
"""`actuator_acc0` is left out, since a muscle with no stated force gets its strength from it."""
_TINY = 1e-6


class Mechanics:
    """The physics verbs, on some running episodes of a batch.

    Each amount is one number, or one for each of those episodes. A change lasts until the episode
    ends, and reaches no other episode.
    """

    def __init__(self, batch: EpisodeBatch, rows: Sequence[int] | np.ndarray) -> None:
        self._batch, self._rows = batch, rows

    def __iter__(self) -> Iterator[Physics]:
        """Episodes may take turns with one model, so finish with one before taking the next."""
        for row in self._rows:
            if (physics := self._batch.physics(row)) is None:
                raise Misfit(
                    "it has no MuJoCo model to change. Vary it with the requirement's `env:`, or "
                    "use `latency`, `action_noise` or `stuck_action`."
                )
            yield physics

    def _with(self, amounts: Any) -> Iterator[tuple[Physics, float]]:
        return zip(self, np.broadcast_to(amounts, len(self._rows)).tolist(), strict=True)

    def push(self, body: int, directions: np.ndarray, speeds: Any) -> np.ndarray:
        """Return whether each could move that way."""
        pushes = zip(self._with(speeds), directions, strict=True)
        return np.array([push(physics, body, way, speed) for (physics, speed), way in pushes], bool)

    def add_force(self, body: int, newtons: np.ndarray) -> None:
        """Add a vector in the world's frame for each episode, at the body's centre of mass."""
        for physics, force in zip(self, newtons, strict=True):
            physics.data.xfrc_applied[body, :3] += force

    def add_mass(self, body: int, kilograms: Any) -> None:
        for physics, mass in self._with(kilograms):
            add_mass(physics.model, body, mass)

    def scale_friction(self, factors: Any) -> None:
        for physics, factor in self._with(factors):
            scale_friction(physics.model, factor)

    def scale_motors(self, motors: list[int], factors: Any, *, with_mocap: bool = False) -> None:
        for physics, factor in self._with(factors):
            weaken_motors(physics.model, motors, factor)
            if with_mocap:
                weaken_mocap(physics.model, factor)

    def tilt_gravity(self, uphill: np.ndarray, radians: Any) -> None:
        for (physics, angle), way in zip(self._with(radians), uphill, strict=True):
            tilt_gravity(physics.model, way, angle)

    def delay(self, seconds: Any) -> None:
        """Set the time between an action and its effect, where the simulator keeps a queue."""
        for physics, lag in self._with(seconds):
            assert physics.delay is not None
            physics.delay(lag)


def body_named(physics: Physics, name: str | None) -> int:
    """The base, if there is no name."""
    model = physics.model
    names = [model.body(each).name for each in range(model.nbody)]
    fixed = is_fixed(model)
    moving = [name for body, name in enumerate(names) if name and not fixed[body]]
    if name is None and physics.base is None:
        raise Misfit(f"it has no base that moves freely, so name a `body`: {', '.join(moving)}")
    if name is not None and (not name or name not in names):
        raise Misfit(unknown("body", name, moving))
    body = int(physics.base or 0) if name is None else names.index(name)
    if fixed[body]:
        raise Misfit(f"the body {names[body]} is welded to the world, so it would feel nothing")
    return body


def require_weight_is_felt(physics: Physics, body: int) -> None:
    """Refuse a body that a constraint carries, since a constraint has no limit to its force."""
    model, is_on = physics.model, physics.data.eq_active.astype(bool)
    links = {link: ends for link, ends in _links(model).items() if is_on[link]}
    trees = model.body_rootid
    dragged = {trees[end] for link in _mocap_welds(model) for end in links.get(link, ())} - {0}
    for _ in links:  # A chain of links drags all that hangs on it.
        for ends in links.values():
            if dragged.intersection(trees[ends]):
                dragged.update(tree for tree in trees[ends] if tree)
    is_pinned = any(
        model.eq_type[link] == int(mujoco.mjtEq.mjEQ_WELD)
        and is_fixed(model)[ends].any()
        and model.body_weldid[body] in model.body_weldid[ends]
        for link, ends in links.items()
    )
    is_lock = is_on & (model.eq_type == int(mujoco.mjtEq.mjEQ_JOINT)) & (model.eq_obj2id < 0)
    joints = np.flatnonzero(np.isin(model.jnt_bodyid, lineage(model, body)))
    if trees[body] in dragged or is_pinned or np.isin(joints, model.eq_obj1id[is_lock]).all():
        raise Misfit(
            f"a weld or another equality constraint moves the body {model.body(body).name}, and "
            "that carries any load. Load a body that motors or contacts carry, such as an object "
            "that is picked up, or use `weak_motors`."
        )


def add_mass(model: mujoco.MjModel, body: int, mass: float) -> None:
    """Add it as a point at the body's centre of mass. Gravity compensation knows nothing of it."""
    fields = ModelFields(model)
    if mass:
        model.body_gravcomp[body] *= model.body_mass[body] / (model.body_mass[body] + mass)
    model.body_mass[body] += mass
    before = fields.read()
    mujoco.mj_setConst(model, mujoco.MjData(model))  # which overwrites the state that it is given
    # It would also move tracking cameras, and forget what the model's file says of its extent.
    fields.write({x: before[x] for x in fields.changed_since(before) if x not in _FOLLOW_MASS})
    # The solver's tolerance scales with these, which newer versions of `mj_setConst` leave alone.
    model.stat.meaninertia, model.stat.meanmass = model.dof_M0.mean(), model.body_mass[1:].mean()


def scale_friction(model: mujoco.MjModel, factor: float) -> None:
    """Everywhere, since a contact takes the larger side, the higher priority, or its pair's."""
    model.geom_friction[:, 0] *= factor
    model.flex_friction[:, 0] *= factor
    model.pair_friction[:, :2] *= factor
    model.opt.o_friction[:2] *= factor


def has_friction(physics: Physics) -> bool:
    contacts = physics.data.contact
    return bool(((contacts.dim > 1) & (contacts.efc_address >= 0)).any())


def tilt_gravity(model: mujoco.MjModel, uphill: np.ndarray, radians: float) -> None:
    turn = np.zeros(4)
    mujoco.mju_axisAngle2Quat(turn, np.cross([0, 0, 1], uphill), radians)
    mujoco.mju_rotVecQuat(model.opt.gravity, model.opt.gravity.copy(), turn)


def require_gravity(model: mujoco.MjModel) -> None:
    is_off = model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
    if is_off or not model.opt.gravity.any():
        raise Misfit("it has no gravity")


def motors_of(model: mujoco.MjModel, patterns: tuple[str, ...]) -> list[int]:
    """The actuators of the joints that match, or with no patterns all of them."""
    names = [model.joint(each).name for each in range(model.njnt)]
    actuators = actuators_of(model).tolist()
    driven = [[names[joint] for joint in driven_joints(model, motor)] for motor in actuators]
    motors = set[int]() if patterns else set(actuators)
    for pattern in patterns:
        joints = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not joints:
            hint = (
                " Patterns here are like *knee*, and no regular expressions."
                if ".*" in pattern
                else ""
            )
            raise Misfit(unknown("joint", pattern, list(filter(None, names))) + hint)
        if not (own := {motor for motor in actuators if joints.intersection(driven[motor])}):
            raise Misfit(f"no motor drives the joint {pattern}")
        motors |= own
    if not (motors or len(_mocap_welds(model))):
        raise Misfit("its model has no actuators")
    for motor in motors:
        if why := _why_unscalable(model, motor):
            raise Misfit(f"the force of actuator {model.actuator(motor).name or motor} {why}")
    compensating = set(np.flatnonzero(model.jnt_actgravcomp).tolist())
    weakened = set(_joints_of(model, sorted(motors)))
    if patterns and compensating & weakened and compensating - weakened:
        raise Misfit(
            "its motors compensate gravity (`actuatorgravcomp`), and MuJoCo cannot scale that for "
            "some joints alone. Leave out `joints`."
        )
    return sorted(motors)


def _why_unscalable(model: mujoco.MjModel, motor: int) -> str | None:
    kind = gain_kind(model, motor)
    has_own_bias = model.actuator_biastype[motor] == int(mujoco.mjtBias.mjBIAS_USER)
    if model.actuator_plugin[motor] >= 0 or kind == "USER" or has_own_bias:
        return "comes from a plugin or a callback"
    if kind not in ("FIXED", "AFFINE", "MUSCLE", "DCMOTOR", "PID", "SO3"):
        return f"is of the kind {kind}, which we cannot scale"
    if kind in ("DCMOTOR", "PID") and hasattr(mujoco, "mjtCtrlInput"):
        if model.actuator_ctrlspec[motor] & int(mujoco.mjtCtrlInput.mjINPUT_FF):
            return "has a feedforward input, which no parameter scales"
    elif kind == "DCMOTOR" and model.actuator_gainprm[motor, 4:].any():
        return "comes from a controller that we cannot scale in this version of MuJoCo"
    return None


def _joints_of(model: mujoco.MjModel, motors: list[int]) -> list[int]:
    return list({joint for motor in motors for joint in driven_joints(model, motor)})


def weaken_motors(model: mujoco.MjModel, motors: list[int], factor: float) -> None:
    """Scale both the force that each asks for and its limits, so that it is weaker at a limit."""
    for motor in motors:
        gains, kind = model.actuator_gainprm[motor], gain_kind(model, motor)
        if kind == "MUSCLE":
            gains[2:4] *= factor
        elif kind == "DCMOTOR":
            # More resistance passes less current at every speed. Its controller then needs
            # smaller gains to ask for the same voltage.
            gains[0] /= max(factor, _TINY)
            gains[4:7] *= factor
            model.actuator_dynprm[motor, 1] *= max(factor, _TINY)  # the current's rate limit
        else:
            gains[:3] *= factor
        if kind == "SO3" or model.actuator_biastype[motor] == int(mujoco.mjtBias.mjBIAS_AFFINE):
            model.actuator_biasprm[motor, :3] *= factor
    joints = _joints_of(model, motors)
    model.actuator_forcerange[motors] *= factor
    model.jnt_actfrcrange[joints] *= factor
    if hasattr(model, "tendon_actfrcrange"):
        tendons = {driven_tendon(model, motor) for motor in motors} - {None}
        model.tendon_actfrcrange[list(tendons)] *= factor
    compensated = model.jnt_bodyid[joints][model.jnt_actgravcomp[joints].astype(bool)]
    model.body_gravcomp[np.isin(model.body_rootid, model.body_rootid[compensated])] *= factor


def weaken_mocap(model: mujoco.MjModel, factor: float) -> None:
    """Meta-World's arm has no motors: a weld drags it. This scales that spring and its damper."""
    factor = max(factor, _TINY)
    for weld in _mocap_welds(model):
        is_direct = model.eq_solref[weld, 0] < 0
        model.eq_solref[weld] *= factor if is_direct else (1 / factor, factor**0.5)


def _links(model: mujoco.MjModel) -> dict[int, np.ndarray]:
    """Return the two bodies that each `weld` or `connect` constraint joins."""
    links, kinds = {}, [int(mujoco.mjtEq.mjEQ_WELD), int(mujoco.mjtEq.mjEQ_CONNECT)]
    for link in np.flatnonzero(np.isin(model.eq_type, kinds)).tolist():
        ends = np.array([model.eq_obj1id[link], model.eq_obj2id[link]])
        joins_sites = model.eq_objtype[link] == int(mujoco.mjtObj.mjOBJ_SITE)
        links[link] = model.site_bodyid[ends] if joins_sites else ends
    return links


def _is_mocap(model: mujoco.MjModel) -> np.ndarray:
    """For each body, whether it is a mocap body or is fixed to one."""
    return (model.body_mocapid[model.body_rootid] >= 0) & is_fixed(model)


def _mocap_welds(model: mujoco.MjModel) -> list[int]:
    return [link for link, ends in _links(model).items() if _is_mocap(model)[ends].any()]


def headings(physics: Physics, body: int | None = None) -> np.ndarray:
    """Unit rows that span the horizontal motion of a body, or of all: two, or one if planar."""
    model, posed = physics.model, _posed(physics)
    if body is None:
        motion = np.hstack([_jacobian(model, posed, each) for each in range(model.nbody)])
    else:
        motion = _motion(model, posed, body)
    axes, sizes, _ = np.linalg.svd(motion[:2], full_matrices=False)
    if not (sizes > _TINY).any():
        raise Misfit("nothing there can move horizontally")
    if (sizes > _TINY).sum() == 2:
        return np.eye(3)[:2]
    return np.array([[*axes[:, 0], 0]]) * np.sign(axes[np.abs(axes[:, 0]).argmax(), 0])


def push(physics: Physics, body: int, direction: np.ndarray, speed: float) -> bool:
    """A root takes all that it carries along. Any other body is struck at its centre of mass."""
    model, posed = physics.model, _posed(physics)
    motion = _motion(model, posed, body)
    if travels(model, body):
        change = np.linalg.pinv(motion) @ direction
    else:
        change = np.zeros(model.nv)
        mujoco.mj_solveM(model, posed, change[None], (direction @ motion)[None])
    gained = np.linalg.norm(motion @ change)
    if gained > _TINY**2:
        physics.data.qvel[:] += change * speed / gained
    return bool(gained > _TINY**2)


def velocity_of(physics: Physics, body: int, qvel: np.ndarray) -> np.ndarray:
    """Return the velocity in the world's frame that these joint speeds give a body's centre."""
    return _jacobian(physics.model, _posed(physics), body) @ qvel


def _posed(physics: Physics) -> mujoco.MjData:
    """A copy, since a task may read what its last step left in `data`."""
    data = mujoco.MjData(physics.model)
    for name in ("qpos", "mocap_pos", "mocap_quat"):
        getattr(data, name)[...] = getattr(physics.data, name)
    mujoco.mj_fwdPosition(physics.model, data)
    return data


def _jacobian(model: mujoco.MjModel, posed: mujoco.MjData, body: int) -> np.ndarray:
    jacobian = np.zeros((3, model.nv))
    mujoco.mj_jacBodyCom(model, posed, jacobian, None, body)
    return jacobian


def _motion(model: mujoco.MjModel, posed: mujoco.MjData, body: int) -> np.ndarray:
    """The body's velocity for each joint's. Of a root, only those that do not turn it."""
    linear, angular = np.zeros((2, 3, model.nv))
    mujoco.mj_jacBodyCom(model, posed, linear, angular, body)
    return linear * ~angular.any(0) if travels(model, body) else linear
