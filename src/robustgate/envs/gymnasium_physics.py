"""How a MuJoCo task steps: for how long, whether it diverged, and with what latency.

A Gymnasium task counts as one if it keeps a `model` and `data`, as `MujocoEnv` does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self
from unittest.mock import patch

import gymnasium

from robustgate.core.errors import GateError
from robustgate.envs.physics import Physics

if TYPE_CHECKING:
    import mujoco
    import numpy as np

_STEP_SECONDS: dict[str, Callable[[Any], float]] = {
    "gymnasium.envs.classic_control.acrobot": attrgetter("dt"),
    "gymnasium.envs.classic_control.cartpole": attrgetter("tau"),
    "gymnasium.envs.classic_control.pendulum": attrgetter("dt"),
    "gymnasium.envs.box2d.bipedal_walker": lambda _: 1 / 50,
    "gymnasium.envs.box2d.lunar_lander": lambda _: 1 / 50,
    "gym_pusht.envs.pusht": lambda env: env.dt * int(1 / (env.dt * env.control_hz)),
}


def is_mujoco(env: gymnasium.Env) -> bool:
    mujoco = sys.modules.get("mujoco")
    model, data = (getattr(env.unwrapped, name, None) for name in ("model", "data"))
    return bool(mujoco and isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData))


def known_step(env: gymnasium.Env, step_once: Callable[[], object]) -> float | None:
    """Return the seconds that a step takes, for the tasks whose source we have read.

    In any other task, `dt` or `tau` may be a physics step or a time constant. Wrappers may skip
    frames, so the task's own steps are counted during `step_once`.
    """
    inner: Any = env.unwrapped
    if (seconds_of := _STEP_SECONDS.get(type(inner).__module__)) is None:
        return None
    reset = inner.reset

    def uncounted_reset(**options: object) -> object:
        started = reset(**options)
        step.reset_mock()  # Box2D's tasks take a step in order to reset
        return started

    with (
        patch.object(inner, "step", wraps=inner.step) as step,
        patch.object(inner, "reset", uncounted_reset),
    ):
        step_once()
    return float(seconds_of(inner)) * step.call_count or None


def mujoco_datas(env: object) -> list[Any]:
    """Return every `MjData` among a task's attributes, whatever its name."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        return []
    held = [*vars(env).values(), getattr(env, "data", None)]  # `data` may be a property
    return list({id(value): value for value in held if isinstance(value, mujoco.MjData)}.values())


def require_stable(datas: list[Any]) -> None:
    """MuJoCo resets a diverged simulation and goes on, which would look like a real episode."""
    for data in datas:
        if data.warning.number[_instability()].any():
            raise GateError(
                "the physics diverged. Check the task's gains and time step, the scale of the "
                "victim's actions, and the severity of any fault."
            )


@cache
def _instability() -> list[int]:
    kinds = sys.modules["mujoco"].mjtWarning
    return [int(getattr(kinds, f"mjWARN_BADQ{name}")) for name in ("POS", "VEL", "ACC")]


@dataclass(frozen=True)
class Stepping:
    """How a task runs its model. It is measured, since a wrapper may skip frames."""

    base: int | None
    seconds: float
    takes_a_delay_line: bool

    @classmethod
    def of(cls, make: Callable[[], gymnasium.Env], name: str) -> Self:
        from robustgate.envs.anatomy import base_of

        with make() as env, make() as other:
            env.reset(seed=0)
            other.reset(seed=0)
            inner: Any = env.unwrapped
            if inner.model is getattr(other.unwrapped, "model", None):
                raise GateError(
                    f"copies of {name} share one MuJoCo model, so a fault in one episode would "
                    "reach the others. Load or copy the model in each."
                )
            start, calls = inner.data.time, _counted_calls(inner)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
            if inner.data.time <= start:
                raise GateError(f"a step of {name} does not advance its MuJoCo `data`")
            is_plain = len(calls) == 1 and bool(inner.data.ctrl.any())
            base, seconds = base_of(inner.model), round(inner.data.time - start, 12)
        return cls(base, seconds, is_plain)

    def physics(self, env: gymnasium.Env) -> Physics:
        inner: Any = env.unwrapped
        line = None  # not in a `cache`, which a snapshot cannot read

        def delay(seconds: float) -> None:
            nonlocal line
            line = line or laid_in(inner)
            line(seconds)

        delays = delay if self.takes_a_delay_line else None
        return Physics(inner.model, inner.data, self.base, self.seconds, delays)


def _counted_calls(env: Any) -> list[object]:
    calls: list[object] = []
    if simulate := getattr(env, "_step_mujoco_simulation", None):
        env._step_mujoco_simulation = lambda *x, **named: calls.append(simulate(*x, **named))
    return calls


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
        return [control.copy() for control in self._controls]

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
