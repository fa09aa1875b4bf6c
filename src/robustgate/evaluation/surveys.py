"""Watchers that gather what a threat needs to know of clean episodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from robustgate.core.noise import Noise
from robustgate.evaluation.rollout import Step
from robustgate.policy.controller import Controller, Timestep
from robustgate.policy.trees import join_rows, tensors_of
from robustgate.threats.schedules import stakes


class Deviations:
    """The standard deviation of each feature over all steps, for `scale: std`."""

    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._count, self._sum, self._squares = 0, np.zeros(1), np.zeros(1)

    def __call__(self, step: Step) -> None:
        rows = step.timestep.clean.double().cpu().numpy()
        if self._origin is None:
            self._origin = rows[0]  # sums about a real value do not cancel badly
        offsets = rows - self._origin
        self._count += len(rows)
        self._sum = self._sum + offsets.sum(0)
        self._squares = self._squares + (offsets**2).sum(0)

    @staticmethod
    def pooled(parts: Sequence[Deviations]) -> list[float]:
        shares = np.array([part._count for part in parts]) / sum(part._count for part in parts)
        offsets = np.array([part._sum / part._count for part in parts])
        within = np.array([part._squares / part._count for part in parts]) - offsets**2
        means = offsets + np.array([part._origin for part in parts])
        means -= means[0].copy()  # so that a constant feature gives exactly 0
        variance = shares @ (within + (means - shares @ means) ** 2)
        return np.sqrt(np.maximum(variance, 0)).tolist()


class Stakes:
    """How much the victim cares at each step of each episode, for `temporal: strategic`."""

    def __init__(self, controller: Controller, episodes: int) -> None:
        self._controller = controller
        self._stakes: list[list[float]] = [[] for _ in range(episodes)]

    def __call__(self, step: Step) -> None:
        values = stakes(step.timestep, self._controller).tolist()
        for episode, value in zip(step.timestep.episodes, values, strict=True):
            self._stakes[episode].append(value)

    def result(self) -> list[list[float]]:
        return self._stakes


class StateSample:
    """A few states, evenly spread, in memory that does not grow with the rollout."""

    def __init__(self, count: int, controller: Controller) -> None:
        self._count, self._controller, self._stride = count, controller, 1
        self._unread = 0
        self._timesteps: list[Timestep] = []

    def __call__(self, step: Step) -> None:
        timestep, reads = step.timestep, self._controller.responds(step.timestep)
        if not reads.any():
            self._unread += 1
        elif (timestep.step - self._unread) % self._stride == 0:
            self._timesteps.append(
                timestep if reads.all() else timestep.rows(np.flatnonzero(reads))
            )
        if len(self._timesteps) > self._count:
            self._timesteps, self._stride = self._timesteps[::2], 2 * self._stride

    def __len__(self) -> int:
        return len(self._timesteps)

    @cached_property
    def result(self) -> Timestep:
        """One batch. A buffer that is still filling has another shape, so its steps stay out."""
        alike: dict[str, list[Timestep]] = {}
        for timestep in self._timesteps:
            shapes = [
                tensor.shape[1:] for tensor in tensors_of((timestep.memory, timestep.clean_filters))
            ]
            alike.setdefault(str([len(timestep.clean_filters), *shapes]), []).append(timestep)
        timesteps = max(reversed(alike.values()), key=len)
        parts = [
            (timestep.clean, timestep.memory, timestep.clean_filters) for timestep in timesteps
        ]
        clean, memory, clean_filters = join_rows(parts)
        rows = np.arange(len(clean))
        joined = Timestep(
            0, rows, clean, memory, clean_filters, Noise.from_seeds(rows.tolist(), clean.device)
        )
        return joined.rows(np.unique(np.linspace(0, len(clean) - 1, self._count).astype(int)))
