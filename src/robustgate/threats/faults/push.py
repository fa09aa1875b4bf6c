"""One shove in each episode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import StrictStr

from robustgate.config.base import NonNegative, in_units
from robustgate.threats.base import THREATS, Context, Draw, Hooks
from robustgate.threats.faults.base import Direction, direction_draw, directions, mechanics_of
from robustgate.threats.faults.physical import Shove

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.batch import EpisodeBatch
    from robustgate.envs.physics import Physics
    from robustgate.policy.controller import Timestep

_EARLIEST, _LATEST = 0.2, 0.6  # among the scheduled steps: under way, and with time left to fall
_SECONDS_TO_FALL, _SHARE_TO_FALL = 1.0, 0.1  # the shorter of them must follow a push that counts


class Push(Shove):
    PHRASE: ClassVar[str] = "shoved at {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"moment": "at", "direction": "direction"}
    UNIT: ClassVar[str] = "in m/s"
    unit_name: ClassVar[str] = "m/s"
    IF_UNCHANGED: ClassVar[str] = (
        "came after the episode's end, or left no time to fall. Give an earlier `at` or schedule."
    )

    at: Annotated[NonNegative, in_units("seconds")] | None = None
    direction: Direction = None
    body: StrictStr | None = None

    def draws(self, context: Context) -> Mapping[str, Draw | None]:
        moment = Draw(_EARLIEST, _LATEST, reach=(0, 1)) if self.at is None else None
        return {"moment": moment, "direction": direction_draw(self.direction)}

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import body_named, headings

        assert context.environment is not None
        body, drawn = body_named(sample, self.body), self.drawn(context, noise)
        vectors = directions(self.direction, headings(sample, body), drawn["direction"])
        seconds = sample.control_dt * context.environment.spec.action_repeat
        return _Pushing(context, body, vectors, seconds, self.at, drawn.get("moment", ()))

    def pinned(self, context: Context, noise: Noise) -> Self:
        pushing, pinned = self.reset(context, noise), super().pinned(context, noise)
        assert isinstance(pushing, _Pushing)
        return pinned.model_copy(update={"at": pushing.usual_time()}) if self.at is None else pinned


class _Pushing(Hooks):
    waits = True

    def __init__(
        self,
        context: Context,
        body: int,
        vectors: np.ndarray,
        step_seconds: float,
        at: float | None,
        moments: Iterable[float],
    ) -> None:
        self._context, self._body, self._vectors = context, body, vectors
        self._step_seconds, self._at, self._moments = step_seconds, at, moments
        self._is_done = np.zeros(len(vectors), bool)

    def timing(self) -> tuple[np.ndarray, float]:
        return self._steps[0].astype(int), self._step_seconds

    def is_idle(self, step: int) -> bool:
        return not (~self._is_done & (step >= self._steps[0])).any()

    def usual_time(self) -> float:
        """Return the median of its moments in seconds, or the last that suits every episode."""
        first, last = self._steps
        return round(max(int(min(np.median(first), last.min())), 0) * self._step_seconds, 6)

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each episode, the first at which it may come and the last at which it counts."""
        assert self._context.timetable is not None
        lengths, picked = self._context.timetable()
        to_fall = np.minimum(_SECONDS_TO_FALL / self._step_seconds, _SHARE_TO_FALL * lengths)
        last = lengths - np.ceil(to_fall.round(6))
        if self._at is not None:
            return np.full(len(lengths), np.round(self._at / self._step_seconds)), last
        useful = [steps[steps <= latest] for steps, latest in zip(picked, last, strict=True)]
        first = [
            steps[min(int(share * len(steps)), len(steps) - 1)] if len(steps) else 0
            for steps, share in zip(useful, self._moments, strict=True)
        ]
        return np.array(first), last

    def physics(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> np.ndarray:
        (first, last), episodes = self._steps, timestep.episodes
        is_pushed = ~self._is_done[episodes] & (timestep.step >= first[episodes])
        self._is_done[episodes[is_pushed]] = True
        is_pushed[is_pushed.copy()] = mechanics_of(batch, rows[is_pushed]).push(
            self._body, self._vectors[episodes[is_pushed]], self._context.budget
        )
        return is_pushed & (timestep.step <= last[episodes])


THREATS.update(push=Push)
