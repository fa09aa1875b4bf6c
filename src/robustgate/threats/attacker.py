"""Applies a threat's hooks on schedule to one block of episodes, and counts what they did."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.lens import Lens
from robustgate.policy.controller import Controller, Memory, Timestep
from robustgate.policy.protocol import Decision
from robustgate.threats.base import Context, Hooks, Threat
from robustgate.threats.schedules import Schedule
from robustgate.threats.sway import NEGLIGIBLE, CleanTwin


def hooks_of(threat: Threat, context: Context, noise: Noise) -> list[Hooks]:
    """In the order in which they act."""
    stages = [*threat.earlier, (threat, context.budget)]
    return [each.reset(replace(context, budget=budget), noise) for each, budget in stages]


def _uses(hooks: Hooks, name: str) -> bool:
    return getattr(type(hooks), name) is not getattr(Hooks, name)


def _checked(actions: np.ndarray, intended: np.ndarray) -> np.ndarray:
    if np.shape(actions) != intended.shape or not np.isfinite(actions).all():
        raise GateError(f"the threat's `action` must give finite actions of shape {intended.shape}")
    return actions


def _differing(actions: np.ndarray, intended: np.ndarray) -> np.ndarray:
    return (actions != intended).reshape(len(actions), -1).any(1)


def _matters(actions: np.ndarray, intended: np.ndarray) -> bool:
    return bool(
        np.abs(actions.astype(float) - intended).max() > NEGLIGIBLE * np.abs(intended).max()
    )


class Attacker:
    def __init__(
        self, stages: Sequence[Hooks], schedule: Schedule, controller: Controller, episodes: int
    ) -> None:
        self._stages, self._schedule, self._twin = stages, schedule, CleanTwin(controller)
        self._acts = any(_uses(each, name) for each in stages for name in ("action", "physics"))
        self._due, self._has_acted = np.arange(0), False
        self._began = np.full((len(stages), episodes), np.inf)
        # On the victim's device, so that counting reads nothing back.
        self._counts = torch.zeros(
            len(stages), episodes, 3, dtype=torch.int64, device=controller.device
        )
        # A picture is rendered before anything corrupts it.
        pairs = zip(stages, self._counts, strict=True)
        self._seeing = sorted(pairs, key=lambda pair: not _uses(pair[0], "lens"))

    @property
    def counts(self) -> np.ndarray:
        """By stage and episode: the steps that were scheduled, changed, and without a gradient."""
        return self._counts.cpu().numpy()

    @cached_property
    def onsets(self) -> dict[int, int]:
        """The step by which all stages had begun, for each episode in which they did."""
        latest = enumerate(self._began.max(0))
        return {episode: int(step) for episode, step in latest if np.isfinite(step)}

    @property
    def has_swayed(self) -> bool:
        """Whether it has changed a decision of the victim, or what became of one."""
        return self._has_acted or self._twin.has_parted

    def perturb(self, timestep: Timestep, batch: EpisodeBatch) -> Tensor:
        due = self._due = np.flatnonzero(self._schedule.due(timestep))
        lenses = [Lens()] * len(due)
        for stage, began in zip(self._stages, self._began, strict=True):
            if not stage.waits:
                np.minimum.at(began, timestep.episodes[due], timestep.step)
        for stage, counts in self._seeing:
            delivered = timestep.clean
            # The twin is spared the last stage alone, which an earlier one must not stand in for.
            if stage is self._stages[-1]:
                self._spared = delivered
            if len(due):
                targets = timestep if len(due) == len(timestep.episodes) else timestep.rows(due)
                if _uses(stage, "lens"):
                    lenses = list(map(stage.lens, lenses, targets.episodes))
                    perturbed = timestep.noise.tensor(batch.observe_through(due.tolist(), lenses))
                else:
                    perturbed = stage.observation(targets)
                changed = (perturbed != targets.clean).any(1)
                blind = torch.zeros_like(changed) if stage.blind is None else stage.blind
                seen = torch.stack([torch.ones_like(changed), changed, blind], 1).long()
                counts.index_add_(0, timestep.noise.tensor(targets.episodes), seen)
                is_whole = targets is timestep
                delivered = (
                    perturbed
                    if is_whole
                    else delivered.index_copy(0, timestep.noise.tensor(due), perturbed)
                )
            stage.remember(timestep, delivered)
            timestep = replace(timestep, clean=delivered)
        return timestep.clean

    def witness(self, received: Tensor, memory: Memory, decided: Decision, noise: Noise) -> None:
        self._twin.follow(self._spared, received, memory, decided, noise)

    def actuate(self, timestep: Timestep, actions: np.ndarray, batch: EpisodeBatch) -> np.ndarray:
        """The actions that the environment gets, after any change to its physics."""
        if not self._acts:
            return actions
        due, decided = self._due, actions
        targets = timestep if len(due) == len(actions) else timestep.rows(due)
        if targets is not timestep:
            left_out = np.setdiff1d(np.arange(len(actions)), due)
            for stage in reversed(self._stages):  # two may have changed the same thing
                stage.release(timestep, batch, left_out)
        for stage, counts, began in zip(self._stages, self._counts, self._began, strict=True):
            intended, actions = actions, actions.copy()
            if len(due):
                actions[due] = _checked(stage.action(targets, intended[due]), intended[due])
                is_moved = stage.physics(targets, batch, due)
                changed = _differing(actions, intended)[due] | is_moved
                counts[timestep.noise.tensor(targets.episodes[changed]), 1] += 1
                np.minimum.at(began, targets.episodes[changed], timestep.step)
                if stage is self._stages[-1] and not self._has_acted:
                    self._has_acted = bool(np.any(is_moved)) or _matters(
                        actions[due], intended[due]
                    )
            stage.recall(timestep, intended, actions)
        if (is_changed := _differing(actions, decided)).any():  # a stale choice may be masked now
            actions[is_changed] = batch.permitted(actions)[is_changed]
        return actions

    def keep(self, rows: np.ndarray) -> None:
        """Only these rows of the batch go on."""
        self._twin.keep(rows)
