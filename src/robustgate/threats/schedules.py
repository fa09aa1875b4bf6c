"""Which steps are attacked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import model_validator

from robustgate.config.base import Count, Index, KeyFault, Named, Share, one_of

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller, Timestep

_HALVES = ("first_half", "second_half")

SCHEDULES = {
    "full": (),
    "first_half": (),
    "second_half": (),
    "sparse": ("every",),
    "random": ("probability",),
    "window": ("start", "length"),
    "strategic": ("share",),
}


class Temporal(Named):
    SETTINGS: ClassVar[Mapping[str, tuple[str, ...]]] = SCHEDULES

    name: Annotated[str, one_of("temporal mode", SCHEDULES)]
    every: Count = 4
    probability: Share = 0.25
    start: Index = 0
    length: Count | None = None
    share: Share = 0.25

    @model_validator(mode="after")
    def _window_has_length(self) -> Self:
        if self.name == "window" and self.length is None:
            raise KeyFault("length", "a window needs one: {name: window, start: 100, length: 50}")
        return self

    @property
    def is_drawn(self) -> bool:
        """Whether chance picks the steps, so that a short episode may get none."""
        return self.name in ("random", "strategic")


@dataclass(frozen=True)
class Schedule:
    temporal: Temporal
    lengths: Callable[[], np.ndarray]
    """Gives the length of each paired clean episode. It is called only if that is needed."""
    stakes: Callable[[], list[np.ndarray]] | None = None
    """Gives `stakes` at every step of each paired clean episode, for `strategic`."""

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.asarray(self.lengths())

    @cached_property
    def _stakes(self) -> list[np.ndarray]:
        assert self.stakes is not None
        return self.stakes()

    def prepare(self) -> None:
        """Play any clean episodes that it needs now, and not in the middle of other episodes."""
        if self.temporal.name in _HALVES:
            _ = self._lengths
        elif self.temporal.name == "strategic":
            _ = self._stakes

    def timetable(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the clean episodes' lengths, and the steps that it could pick in each."""
        picks = [self._may_pick(episode, length) for episode, length in enumerate(self._lengths)]
        return self._lengths, picks

    def due(self, timestep: Timestep, controller: Controller | None = None) -> np.ndarray:
        temporal, step = self.temporal, timestep.step
        due: np.ndarray | bool
        if temporal.name in _HALVES:
            early = 2 * step < self._lengths[timestep.episodes]
            due = early if temporal.name == "first_half" else ~early
        elif temporal.name == "strategic":
            due = self._among_highest(timestep, self._stakes, controller)
        elif temporal.name == "random":
            due = _coin(timestep) < temporal.probability
        elif temporal.name == "sparse":
            due = step % temporal.every == 0
        elif temporal.name == "window":
            due = temporal.start <= step < temporal.start + (temporal.length or 0)
        else:
            due = True
        return np.broadcast_to(due, timestep.episodes.shape)

    def _may_pick(self, episode: int, length: int) -> np.ndarray:
        """The steps that it could pick if the episode went as the clean one, of this length."""
        temporal, steps = self.temporal, np.arange(length)
        if temporal.name in _HALVES:
            return steps[(2 * steps < length) == (temporal.name == "first_half")]
        if temporal.name == "strategic":
            past = self._stakes[episode]
            above = len(past) - np.searchsorted(np.sort(past), past, "right")
            return np.flatnonzero(above < temporal.share * len(past))
        if temporal.name == "window":
            return steps[temporal.start : temporal.start + (temporal.length or 0)]
        return steps[:: temporal.every] if temporal.name == "sparse" else steps

    def _among_highest(
        self, timestep: Timestep, clean_stakes: list[np.ndarray], controller: Controller | None
    ) -> np.ndarray:
        """Rank the step within its clean episode. Ties fall at random, which keeps the share."""
        assert controller is not None
        now = stakes(timestep, controller)
        clean = [clean_stakes[episode] for episode in timestep.episodes]
        above = np.array([(past > stake).mean() for past, stake in zip(clean, now, strict=True)])
        tied = np.array([(past == stake).mean() for past, stake in zip(clean, now, strict=True)])
        return above + tied * _coin(timestep) <= self.temporal.share


def _coin(timestep: Timestep) -> np.ndarray:
    return timestep.noise.fork("schedule").uniform().cpu().numpy()


def stakes(timestep: Timestep, controller: Controller) -> np.ndarray:
    """How much the victim cares about this step.

    With discrete actions, the gap between its best and worst score. Otherwise, how steeply its
    value falls with the observation, or failing that, how hard it is acting.
    """
    from robustgate.policy.choices import IMPOSSIBLE
    from robustgate.threats.losses import StepLoss

    noise = timestep.noise.fork("stakes").smoothed()
    perceived = controller.perceive(timestep.clean, timestep.memory, noise)
    if controller.planner:
        decision = controller.choose(perceived, noise)[0]
    else:
        decision = controller.plan(perceived, timestep.clean, noise)
    if decision.logits is not None:
        best = decision.logits.amax(-1, keepdim=True)
        gaps = (best - decision.logits).where(decision.logits != IMPOSSIBLE, 0).amax(-1)
        gap = gaps.reshape(len(gaps), -1).sum(1)
    elif hasattr(victim := controller.victim, "value"):
        value = StepLoss(
            lambda rows: victim.value(controller.perceive(rows, timestep.memory, noise).belief)
        )
        gap = value.with_gradient(timestep.clean)[1].norm(dim=1)
    else:
        gap = decision.action.float().reshape(len(timestep.clean), -1).norm(dim=1)
    return np.where(controller.responds(timestep), gap.nan_to_num().cpu().numpy(), np.float32(-1))
