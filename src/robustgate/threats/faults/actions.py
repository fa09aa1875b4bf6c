"""Faults between the victim's decision and the simulator, which fit any environment."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import model_validator

from robustgate.config.base import KeyFault, Listed, Number, Positive
from robustgate.envs.physics import Misfit
from robustgate.threats.base import SHARE, THREATS, Context, Hooks
from robustgate.threats.faults.base import Fault, mechanics_of
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from gymnasium.spaces import Box

    from robustgate.core.noise import Noise
    from robustgate.envs.batch import EpisodeBatch
    from robustgate.policy.controller import Timestep


def _by_episode(timestep: Timestep, actions: np.ndarray, episodes: int) -> np.ndarray:
    table = np.zeros((episodes, *actions.shape[1:]), actions.dtype)
    table[timestep.episodes] = actions
    return table


def _whole_steps(milliseconds: float, step_seconds: float) -> int:
    """Rounded up, so that a pass covers all that was asked. Under half a step is nothing."""
    steps = round(milliseconds / 1000 / step_seconds, 6)
    return math.ceil(steps) if steps >= 0.5 else 0


class Late(Fault):
    """A delay in ms, which needs the length of a step and an action for the time before it ends."""

    FAMILY: ClassVar[str] = "Late or faulty commands"
    UNIT: ClassVar[str] = "in ms"
    unit_name: ClassVar[str] = "ms"

    step_ms: Positive | None = None
    """Between two decisions of the victim."""
    rest: Annotated[tuple[Number, ...], Listed] | None = None
    """The action that the task receives until the first one arrives."""

    @property
    def severity_step(self) -> float | None:
        return self.step_ms

    @model_validator(mode="after")
    def _is_the_only_one(self) -> Self:
        if any(type(member.threat) is type(self) for member in self.after):
            raise KeyFault("after", f"give one {self.name}, with the sum as its severity")
        return self

    def step_seconds(self, batch: EpisodeBatch) -> float:
        """Return the time between two decisions."""
        physics, environment = batch.physics(0), batch.environment
        stated = physics.control_dt if physics else environment.simulator.control_dt
        seconds = stated and stated * environment.spec.action_repeat
        if self.step_ms and seconds and not math.isclose(self.step_ms / 1000, seconds):
            raise Misfit(f"its step takes {seconds * 1000:g} ms, so remove `step_ms`")
        if not (seconds := self.step_ms / 1000 if self.step_ms else seconds):
            raise Misfit(
                "we do not know how long its step takes, as a `dt` or `tau` can mean something "
                f"else. Give the time between two decisions: {{name: {self.name}, step_ms: 20}}. "
                "If you know the action that keeps it at rest, give that too, as `rest`."
            )
        return seconds

    def rest_action(self, context: Context) -> np.ndarray | None:
        from robustgate.envs.rest import rest_action

        assert context.environment is not None
        if self.rest is None:
            return rest_action(context.environment)
        space = context.environment.actions
        shape = space.shape or ()
        if len(self.rest) in (1, math.prod(shape)):
            action = np.resize(self.rest, shape).astype(space.dtype)
            if space.contains(action) and np.allclose(action.ravel(), self.rest):
                return action
        raise self.refusal(context, f"`rest` is {list(self.rest)}, which is no action of {space}")


class Latency(Late):
    PHRASE: ClassVar[str] = "with its commands {amount} late"
    IF_UNCHANGED: ClassVar[str] = (
        "changed no action. A latency under half a step of the simulator rounds to nothing."
    )

    def reset(self, context: Context, noise: Noise) -> Hooks:
        with self.trial(context) as batch:
            physics, seconds = batch.physics(0), self.step_seconds(batch)
            if physics and physics.delay and self.rest is None:
                timestep = physics.model.opt.timestep
                return _Delaying(_whole_steps(context.budget, timestep) * timestep)
        steps = _whole_steps(context.budget, seconds)
        return _Queueing(steps, self.rest_action(context), len(noise))


class _Delaying(Hooks):
    """Where the simulator keeps the queue, on its physics step."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._is_on = seconds, dict[int, bool]()

    def physics(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> bool:
        self._switch(timestep.episodes, batch, rows, True)
        return self._seconds > 0

    def release(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> None:
        """At the first step too, so that the queue is full when the schedule comes on."""
        self._switch(timestep.episodes[rows], batch, rows, False)

    def _switch(
        self, episodes: np.ndarray, batch: EpisodeBatch, rows: np.ndarray, on: bool
    ) -> None:
        switches = np.array([self._is_on.get(episode) != on for episode in episodes.tolist()], bool)
        self._is_on |= dict.fromkeys(episodes.tolist(), on)
        mechanics_of(batch, rows[switches]).delay(self._seconds if on else 0.0)


class _Queueing(Hooks):
    """Until the first action arrives, the task gets `rest`, or with none that first action."""

    def __init__(self, steps: int, rest: np.ndarray | None, episodes: int) -> None:
        self._steps, self._rest, self._episodes = steps, rest, episodes
        self._sent = deque[np.ndarray]()

    def action(self, timestep: Timestep, actions: np.ndarray) -> np.ndarray:
        if len(self._sent) < self._steps and self._rest is not None:
            return np.full_like(actions, self._rest)
        return self._sent[0][timestep.episodes] if self._sent else actions

    def recall(self, timestep: Timestep, intended: np.ndarray, delivered: np.ndarray) -> None:
        self._sent.append(_by_episode(timestep, intended, self._episodes))
        if len(self._sent) > self._steps:
            self._sent.popleft()


class ActionNoise(Fault):
    FAMILY: ClassVar[str] = "Late or faulty commands"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("continuous actions",)
    PHRASE: ClassVar[str] = "with {amount} noise on its actions"
    UNIT: ClassVar[str] = SHARE

    def reset(self, context: Context, noise: Noise) -> Hooks:
        if context.controller.is_discrete:
            raise self.refusal(context, "its actions are discrete. Use `stuck_action`.")
        return _Shaking(context.controller.actions, context.budget)  # type: ignore[arg-type]


class _Shaking(Hooks):
    def __init__(self, box: Box, share: float) -> None:
        from robustgate.policy.action_units import ActionUnits

        self._box, self._deviation = box, share * ActionUnits(box).reach.numpy().reshape(box.shape)

    def action(self, timestep: Timestep, actions: np.ndarray) -> np.ndarray:
        draws = timestep.noise.fork("action_noise").normal(*self._box.shape).cpu().numpy()
        # An action that the victim put out of bounds is not brought back.
        low, high = np.minimum(self._box.low, actions), np.maximum(self._box.high, actions)
        return (actions + self._deviation * draws).clip(low, high)


class StuckAction(Fault):
    FAMILY: ClassVar[str] = "Late or faulty commands"
    PHRASE: ClassVar[str] = "with its action stuck at {amount} of the steps"
    UNIT: ClassVar[str] = SHARE
    IF_UNCHANGED: ClassVar[str] = "changed no action. The victim may never change its own."

    def reset(self, context: Context, noise: Noise) -> Hooks:
        return _Sticking(context.budget, len(noise))


class _Sticking(Hooks):
    def __init__(self, chance: float, episodes: int) -> None:
        self._chance, self._episodes = chance, episodes
        self._last: np.ndarray | None = None

    def action(self, timestep: Timestep, actions: np.ndarray) -> np.ndarray:
        if self._last is not None:
            is_stuck = timestep.noise.fork("stuck_action").uniform().cpu().numpy() < self._chance
            actions[is_stuck] = self._last[timestep.episodes[is_stuck]]
        return actions

    def recall(self, timestep: Timestep, intended: np.ndarray, delivered: np.ndarray) -> None:
        self._last = _by_episode(timestep, delivered, self._episodes)


THREATS.update(latency=Latency, action_noise=ActionNoise, stuck_action=StuckAction)
