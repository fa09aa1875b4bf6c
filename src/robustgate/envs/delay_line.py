"""Latency on the physics step, for a task that sets its controls and then takes several."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import mujoco
    import numpy as np


class DelayLine:
    """Until an action arrives, the controls stay as they were when the line was laid.

    A position actuator that was given no target yet holds its place, and is not sent to zero.
    """

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        from robustgate.envs.anatomy import idle_controls

        self._timestep, self._lag = model.opt.timestep, 0
        self._controls = (data.ctrl, data.mocap_pos, data.mocap_quat)
        self._sent = [self._read()]
        """One for each physics step."""
        if not data.ctrl.any():
            self._sent[0][0] = idle_controls(model, data.qpos)

    def __call__(self, seconds: float) -> None:
        self._lag = round(seconds / self._timestep)

    def run(self, steps: int, step: Callable[[], object]) -> None:
        sent = self._read()
        for _ in range(steps):
            self._sent.append(sent)
            self._write(self._sent[max(len(self._sent) - 1 - self._lag, 0)])
            step()
        self._write(sent)  # Meta-World adds its next action to the last one's target

    def _read(self) -> list[np.ndarray]:
        return [each.copy() for each in self._controls]

    def _write(self, values: list[np.ndarray]) -> None:
        for control, value in zip(self._controls, values, strict=True):
            control[...] = value


def laid_in(env: Any) -> DelayLine:
    """For Gymnasium's `MujocoEnv`, which Meta-World builds on."""
    line, simulate = DelayLine(env.model, env.data), env._step_mujoco_simulation

    def delayed(ctrl: np.ndarray, n_frames: int) -> None:
        env.data.ctrl[:] = ctrl
        line.run(n_frames, lambda: simulate(env.data.ctrl, 1))

    env._step_mujoco_simulation = delayed
    return line
