"""From a policy's action to the motors' controls, over one control period."""

import math
from collections.abc import Callable
from functools import partial

import mujoco
import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.anatomy import idle_controls
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.joints import JointSet, per_joint, places, wheels_of

Stepper = Callable[[mujoco.MjModel, mujoco.MjData, int], None]

_HEEDS_SATURATION = 350  # MuJoCo 3.5.0, as `mj_version` gives it
_UNCLIPPED = ((-math.inf, math.inf),)


class Drive:
    def __init__(
        self,
        model: mujoco.MjModel,
        joints: JointSet,
        facts: Description,
        pose: np.ndarray,
        start: np.ndarray,
    ) -> None:
        assert facts.action_scale is not None and facts.control_dt is not None
        self.driven = driven = places(facts.action_joints, joints.names, "action_joints")
        """The places among the joints of those that take an action."""
        self.names = names = [joints.names[joint] for joint in driven]
        for key in ("action_clip", "target_clip"):
            if len(getattr(facts, key) or ()) not in (0, 1, len(names)):
                raise GateError(f"env.{key} needs one range, or {len(names)}")
        self._action_clip = np.transpose(facts.action_clip or _UNCLIPPED)
        self._target_clip = np.transpose(facts.target_clip or _UNCLIPPED)
        is_wheel = wheels_of(joints, facts)
        self.is_position, rest = ~is_wheel[driven], pose * ~is_wheel
        self._scale = per_joint(facts.action_scale, names, "action_scale")
        self._offset = rest[driven]
        if facts.action_offset is not None:
            self._offset = per_joint(facts.action_offset, names, "action_offset")
        gap = rest[driven] - self._offset
        self.rest_action = np.divide(gap, self._scale, out=0 * gap, where=self._scale != 0)
        """The action whose targets are the default pose. It is zero unless actions are absolute."""
        gears = model.actuator_gear[joints.outputs, 0]
        self._gears, self._controls = gears[driven], joints.controls[driven]
        self.resting = idle_controls(model, start)
        """The controls of all actuators in the default pose."""
        self.resting[joints.controls] = rest * gears

        self.substeps = _whole(facts.control_dt, model, "the control period")
        self._step = _stepper_for(model, joints, facts)
        self._share, self._tick = 1.0, 1
        if smoothing := facts.target_filter:
            self._share = smoothing.share
            self._tick = _whole(
                smoothing.every or facts.control_dt, model, "env.target_filter.every"
            )
        limits = per_joint(facts.spring_limit or 0, joints.names, "spring_limit", otherwise=0)
        if limits.any() and facts.stiffness is None:
            raise GateError("env.spring_limit needs `env.stiffness` and `env.damping`")
        stiffness = model.actuator_gainprm[joints.actuators, 0]
        sprung = np.flatnonzero((limits > 0) & (stiffness > 0) & ~is_wheel)
        reaches = limits[sprung] / stiffness[sprung]
        columns = (joints.controls[sprung].tolist(), joints.qpos[sprung].tolist(), reaches.tolist())
        self._springs = list(zip(*columns, strict=True))

    def clipped(self, actions: np.ndarray) -> np.ndarray:
        return actions.clip(*self._action_clip)

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return (self._offset + self._scale * self.clipped(actions)).clip(*self._target_clip)

    def controls(self, targets: np.ndarray) -> np.ndarray:
        controls = np.tile(self.resting, (len(targets), 1))
        controls[:, self._controls] = targets * self._gears
        return controls

    def run(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        controls: tuple[np.ndarray, np.ndarray],
        late: int,
        filtered: np.ndarray,
        torques: np.ndarray,
    ) -> None:
        """Run one control period, whose first `late` physics steps still have the old controls.

        `filtered` is the filter's state. `torques` gets those as the new controls land, and those
        at the end.
        """
        if self._share == 1 and not self._springs:
            if late:
                data.ctrl = controls[0]
                self._step(model, data, late)
            data.ctrl = controls[1]
            self._step(model, data, 1)
            torques[0] = data.qfrc_actuator
            self._step(model, data, self.substeps - late - 1)
        else:
            ctrl, qpos = data.ctrl, data.qpos
            for substep in range(self.substeps):
                if (substep - late) % self._tick == 0:  # a filter and a delay can swap places
                    filtered += self._share * (controls[substep >= late] - filtered)
                ctrl[:] = filtered
                for control, joint, reach in self._springs:
                    if abs(gap := ctrl[control] - qpos[joint]) > reach:
                        ctrl[control] = qpos[joint] + math.copysign(reach, gap)
                self._step(model, data, 1)
                if substep == late:
                    torques[0] = data.qfrc_actuator
        torques[1] = data.qfrc_actuator


def _whole(seconds: float, model: mujoco.MjModel, what: str) -> int:
    count = seconds / model.opt.timestep
    if not math.isclose(count, round(count), rel_tol=1e-3):
        fitting = seconds / math.ceil(count)
        raise GateError(
            f"{what} of {seconds:g} s is no whole number of physics steps of "
            f"{model.opt.timestep:g} s. Set `env.physics_dt` to {fitting:.6g}, or leave it out."
        )
    return round(count)


def _stepper_for(model: mujoco.MjModel, joints: JointSet, facts: Description) -> Stepper:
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
