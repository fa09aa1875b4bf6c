"""Plays many variants of one threat side by side, and says how near each came to a failure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.evaluation.rollout import advance
from robustgate.policy.controller import Controller
from robustgate.policy.player import Player
from robustgate.threats.goal import Goal
from robustgate.threats.threatened import Threatened

_SAVES = 24  # states that are kept of an episode
_WEIGHT_OF_THE_MEAN = 0.1  # it parts tries whose peak came before the threat had any effect


@dataclass(frozen=True)
class Try:
    levels: Sequence[float]
    """Of the threats under `after`, and then of the outer one."""
    draws: Mapping[str, Any] = field(default_factory=dict)
    """What is not given here is drawn as usual."""
    command: Sequence[Sequence[float]] | None = None
    """A robot's schedule, in place of the one that its episode draws. Only `sweep` takes it."""
    episode: int | None = None
    """Its place among the scout's episodes, for `sweep`."""


def places_of(tries: Sequence[Try]) -> np.ndarray:
    return np.array([place if x.episode is None else x.episode for place, x in enumerate(tries)])


class Danger(NamedTuple):
    """Higher is worse for the victim, by the first field and then by the second."""

    failed: float
    margin: float


def mean_danger(dangers: Sequence[Danger]) -> Danger:
    return Danger(*np.mean(dangers, 0).tolist())


def has_slope(dangers: Sequence[Danger]) -> bool:
    """Whether anything tells these apart, so that a search can be steered."""
    return bool(np.ptp(dangers, axis=0).max() > 1e-6 * max(abs(max(dangers).margin), 1e-3))


Threaten = Callable[[EpisodeBatch, Player, Sequence[Try], Callable[[], np.ndarray]], Threatened]
"""Puts each episode under its try. The last argument gives the undisturbed episodes' lengths."""


class Scout:
    """Each batch of tries is played on the same few episodes, one try on each.

    A threat that strikes at one moment is played from a state that was saved shortly before it.
    """

    def __init__(
        self,
        environment: Environment,
        controller: Controller,
        seeds: Sequence[int],
        goal: Goal,
        threaten: Threaten,
        undisturbed: Try,
    ) -> None:
        """`undisturbed` has the level 0 for the parts that the tries vary."""
        self._environment, self._controller, self._seeds = environment, controller, seeds
        self._goal, self._threaten, self._undisturbed = goal, threaten, undisturbed
        self._gauge = goal.gauge(environment.simulator.ending_signal)
        self._saved: dict[int, object] = {}
        self._lengths = np.zeros(0, int)
        self.steps = 0
        """Played so far, over all episodes."""
        self.step_seconds: float | None = None
        """Known once a blow has been tried."""

    def __enter__(self) -> Scout:
        self._batch, self._player, self._world = self._begun([self._undisturbed] * len(self._seeds))
        try:
            with torch.no_grad():
                self._scores = self._survey()
        except BaseException:
            self._batch.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._batch.__exit__()

    @property
    def is_in_the_dark(self) -> bool:
        """Whether it hunts failures by the return alone, which may lead away from them."""
        rule = self._goal.violation
        has_limit = rule is not None and (rule.signal or rule.reward_below) is not None
        return self._goal.is_rate and not (self._gauge or has_limit)

    @property
    def length(self) -> int:
        """Of the longest undisturbed episode."""
        return int(self._lengths.max())

    def _begun(self, tries: Sequence[Try]) -> tuple[EpisodeBatch, Player, Threatened]:
        seeds = [self._seeds[place] for place in places_of(tries)]
        batch, player = EpisodeBatch(self._environment, seeds), Player(self._controller, seeds)
        for row, attempt in enumerate(tries):
            if attempt.command is not None:
                batch.command(row, np.array(attempt.command))
        return (
            batch,
            player,
            self._threaten(batch, player, tries, lambda: self._lengths[: len(tries)]),
        )

    def _survey(self) -> list[float]:
        """Play the undisturbed episodes, and keep some of their states if they can be saved."""
        step, stride, can_save = 0, 1, True
        while len(self._world):
            if can_save and step % stride == 0:
                can_save = False
                with suppress(GateError):  # then every try is played from the start
                    self._saved[step], can_save = self._world.save(), True
            if len(self._saved) > _SAVES:
                stride *= 2
                self._saved = {at: state for at, state in self._saved.items() if at % stride == 0}
            advance(self._world, self._player)
            step += 1
        stats = self._batch.episode_stats
        self._lengths = np.array([episode.steps for episode in stats])
        self.steps += int(self._lengths.sum())
        return [self._goal.slack(episode) for episode in stats]

    @torch.no_grad()
    def play(self, tries: Sequence[Try], seconds: float) -> list[Danger]:
        """If a signal tells the danger, an episode ends `seconds` after a blow."""
        count = len(self._seeds)
        groups = (tries[first : first + count] for first in range(0, len(tries), count))
        return [danger for group in groups for danger in self._play_group(group, seconds)]

    @torch.no_grad()
    def sweep(
        self, tries: Sequence[Try], clean: Sequence[EpisodeStats]
    ) -> list[tuple[Danger, float]]:
        """Play any number of tries as one batch of whole episodes, and give their scores too.

        `clean` are the scout's episodes under no threat, so it need not have been entered.
        """
        self._scores = [self._goal.slack(clean[place]) for place in places_of(tries)]
        batch, player, world = self._begun(tries)
        with batch:
            dangers = self._finish(batch, player, world, np.zeros(len(tries), int), 0)
        success = self._environment.spec.success
        scores = [self._goal.score(stats, success) for stats in batch.episode_stats]
        return list(zip(dangers, scores, strict=True))

    def _play_group(self, tries: Sequence[Try], seconds: float) -> list[Danger]:
        padded = [*tries, *[tries[-1]] * (len(self._seeds) - len(tries))]
        varied = np.array([attempt.levels for attempt in padded]) * (
            np.array(self._undisturbed.levels) == 0
        )
        blow = self._world.blow(varied, [attempt.draws for attempt in padded])
        self.step_seconds = blow.step_seconds if blow else None
        if blow is None or not self._saved:
            batch, player, world = self._begun(tries)
            with batch:
                onsets = blow.onsets[: len(tries)] if blow else np.zeros(len(tries), int)
                return self._finish(batch, player, world, onsets, 0)
        start = max(step for step in self._saved if step <= blow.onsets.min())
        self._world.restore(self._saved[start])
        self._world.add(blow)
        window = round(seconds / blow.step_seconds) if self._gauge else None
        self._batch.deadlines = dict(enumerate(blow.onsets + window)) if window else {}
        return self._finish(self._batch, self._player, self._world, blow.onsets, start)[
            : len(tries)
        ]

    def _finish(
        self, batch: EpisodeBatch, player: Player, world: Threatened, onsets: np.ndarray, step: int
    ) -> list[Danger]:
        readings: list[list[float]] = [[] for _ in onsets]
        while rows := list(batch.rows):
            advance(world, player)
            self.steps += len(rows)
            for row in rows if self._gauge else ():
                signals = batch.episode_stats[row].signals
                if self._gauge and step >= onsets[row] and self._gauge[0] in signals:
                    readings[row].append(self._gauge[1] * signals[self._gauge[0]][2])
            step += 1
        return list(map(self._danger, batch.episode_stats, readings, self._scores))

    def _danger(self, stats: EpisodeStats, readings: list[float], undisturbed: float) -> Danger:
        failed = float(self._goal.has_failed(stats, self._environment.spec.success))
        if readings:
            return Danger(failed, float(max(readings) + _WEIGHT_OF_THE_MEAN * np.mean(readings)))
        # Episodes differ in what they can earn, so each is compared with itself.
        return Danger(failed, 0.0 if self._gauge else undisturbed - self._goal.slack(stats))
