"""One step's task for an attack, and the one loop behind every gradient attack."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.envs.sensors import Sensors
    from robustgate.threats.ball import Ball

_WIDE = 1024


class Loss(Protocol):
    """One loss for each row of flat observations."""

    def __call__(self, rows: Tensor) -> Tensor: ...

    def with_gradient(self, rows: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Problem:
    loss: Loss
    ball: Ball
    flat_at_centre: bool
    sensors: Sensors
    two_sided: bool = False
    """Whether the loss rises on both sides, as it does around a best continuous action."""
    budget: float = 0.0
    carried: Tensor | None = None
    """Each episode's last perturbation, and zeros where it has had none."""

    def probe(self, noise: Noise) -> Tensor | None:
        return self.ball.sample(noise) if self.flat_at_centre else None

    def mirrored(self, point: Tensor) -> Tensor:
        """Return the opposite perturbation, as the victim would receive it."""
        return self.ball.deliver(self.ball.project(2 * self.ball.centre - point))


@dataclass(frozen=True)
class Found:
    """The best point so far for each episode, as the victim would receive it."""

    point: Tensor
    loss: Tensor

    def or_better(self, point: Tensor, loss: Tensor) -> Found:
        # A tie goes to the later point, and so does a NaN, which the rollout must get to see.
        stays = loss < self.loss
        return Found(_by_row(stays, self.point, point), self.loss.where(stays, loss))


def _by_row(chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
    if not first.is_cpu or first.shape[1] < _WIDE:
        return first.where(chosen[:, None], second)
    # `where` is slow on wide rows, and most iterates improve on every row.
    rows = chosen.nonzero()[:, 0]
    return second.index_copy(0, rows, first[rows]) if len(rows) else second


@dataclass(frozen=True)
class Descent:
    found: Found
    last_gradient: Tensor
    blind: Tensor
    """The episodes for which the first gradient was zero or not finite."""

    @classmethod
    def without_gradients(cls, found: Found) -> Descent:
        return cls(found, found.point.new_zeros(()), found.loss.new_zeros(len(found.loss)).bool())

    def or_better(self, point: Tensor, loss: Tensor) -> Descent:
        return replace(self, found=self.found.or_better(point, loss))


def descend(
    loss: Loss,
    ball: Ball,
    move: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    start: Tensor,
    probe: Tensor | None = None,
) -> Descent:
    """Climb from `start`, keeping the best iterate. The first gradient is taken at `probe`.

    `move` goes from a point and the gradient to the next point, before projection.
    """
    point = start
    seen = ball.deliver(start if probe is None else probe)
    value, gradient = loss.with_gradient(seen)
    blind = ~(gradient.abs() @ ball.radius).nan_to_num_(0, 0).gt(0)
    found = Found(seen, value if probe is None else value.new_full(value.shape, -math.inf))
    for step in range(1, steps + 1):
        gradient = gradient.nan_to_num(0, 0, 0)  # not in place: a sum's gradient is a broadcast
        point = ball.project(move(point, gradient))
        seen = ball.deliver(point)
        if step < steps:
            value, gradient = loss.with_gradient(seen)
        else:
            value = loss(seen)
        found = found.or_better(seen, value)
    return Descent(found, gradient, blind)
