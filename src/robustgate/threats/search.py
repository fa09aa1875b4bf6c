"""Random search with no gradients, after Andriushchenko et al.'s Square Attack.

It keeps a direction, and proposes redrawing a part of it: a square of an image, or some features
of a vector. The parts shrink as the queries run out.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from robustgate.config.base import Count
from robustgate.threats.bounded import GreedyAttack
from robustgate.threats.descent import Descent, Found, Problem

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.envs.sensors import Sensor, Sensors

_FIRST_SHARE, _LAST_SHARE = 0.3, 0.01


class Square(GreedyAttack):
    uses_gradients: ClassVar[bool] = False
    EFFORT: ClassVar[str | None] = "queries"

    queries: Count = 100

    def search(self, problem: Problem, noise: Noise) -> Descent:
        ball, sensors = problem.ball, problem.sensors

        def tried(direction: Tensor) -> Found:
            point = ball.deliver(ball.project(ball.centre + ball.ascent(direction)))
            return Found(point, problem.loss(point))

        direction = ball.centre.clone()
        for part in sensors.parts:
            _start(direction, part, noise)
        best = tried(direction)
        for query in range(1, self.queries):
            share = _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** (query / self.queries)
            # The opposite corner comes first, as no small change leads there.
            proposal = -direction if query == 1 else _redrawn(direction, sensors, share, noise)
            found = tried(proposal)
            direction = direction.where((found.loss < best.loss)[:, None], proposal)
            best = best.or_better(found.point, found.loss)
        return Descent.without_gradients(best)


def _start(rows: Tensor, part: Sensor, noise: Noise) -> None:
    """Vertical stripes for an image, to which convolutions are known to be sensitive."""
    if part.is_image:
        planes = part.planes_of(rows)
        planes[:] = noise.normal(planes.shape[1], 1, planes.shape[3])
        rows[:, part.span] = part.flat(planes).clone()
    else:
        rows[:, part.span] = noise.normal(part.low.size)


def _redrawn(direction: Tensor, sensors: Sensors, share: float, noise: Noise) -> Tensor:
    proposal = direction.clone()
    # One part at a time, so that a gain in one is not hidden by a loss in another.
    parts = [part for part in sensors.parts if not part.is_discrete]
    turn = (noise.uniform(1) * len(parts)).floor() if len(parts) > 1 else None
    for index, part in enumerate(parts):
        (_redraw_square if part.is_image else _redraw_features)(proposal, part, share, noise)
        if turn is not None:
            proposal[:, part.span] = proposal[:, part.span].where(
                turn == index, direction[:, part.span]
            )
    return proposal


def _redraw_features(rows: Tensor, part: Sensor, share: float, noise: Noise) -> None:
    features, draws = rows[:, part.span], noise.uniform(part.low.size)
    chosen = draws <= draws.amin(1, keepdim=True).clamp(min=share)
    features[:] = noise.normal(part.low.size).where(chosen, features)


def _redraw_square(rows: Tensor, part: Sensor, share: float, noise: Noise) -> None:
    from robustgate.envs.images import square_mask

    planes = part.planes_of(rows)
    inside = square_mask(planes, math.sqrt(share), noise)
    planes[:] = noise.normal(planes.shape[1], 1, 1).where(inside, planes)
    rows[:, part.span] = part.flat(planes).clone()
