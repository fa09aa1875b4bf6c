"""Moves an observation, inside the budget, so that the victim's action follows an aim."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from robustgate.core.noise import Noise
from robustgate.policy.choices import IMPOSSIBLE
from robustgate.policy.controller import Controller, Timestep
from robustgate.threats.audit import step_by_differences
from robustgate.threats.ball import Limits
from robustgate.threats.base import Hooks
from robustgate.threats.bounded import GreedyAttack
from robustgate.threats.descent import Problem
from robustgate.threats.gradient import Pgd
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.steering import Pilot, Steering
from robustgate.threats.losses import AveragedLoss, Move, Readings, StepLoss
from robustgate.threats.search import Square

_EOT, _GOOD_ENOUGH, _MOST_GROUPS_FOR_DIFFERENCES = 4, 0.75, 64


def _one_step(problem: Problem, noise: Noise) -> Move:
    ball = problem.ball
    gradient = problem.loss.with_gradient(ball.centre)[1].nan_to_num(0, 0, 0)
    point = ball.deliver(ball.project(ball.centre + ball.ascent(gradient)))
    return point, gradient.abs() @ ball.radius == 0


def _by(attack: GreedyAttack) -> Callable[[Problem, Noise], Move]:
    def move(problem: Problem, noise: Noise) -> Move:
        result = attack.search(problem, noise)
        return result.found.point, result.blind

    return move


MOVERS: dict[str, Callable[[Problem, Noise], Move]] = {
    "gradient": _one_step,
    "gradients": _by(Pgd(name="pgd", steps=3, step_size=0.6, random_start=False)),
    "differences": lambda problem, _: (step_by_differences(problem, problem.ball.centre), None),
    "square": _by(Square(name="square", queries=24)),
}
"""Cheapest first."""


class Lying(Steering):
    def __init__(self, limits: Limits, controller: Controller) -> None:
        super().__init__(controller)
        self._limits = limits

    @property
    def aimed_choices(self) -> list[int]:
        return self.choices

    def axes(self, states: Timestep) -> int:
        return self.parts(states)[-1][0].shape[1]

    def hooks(self, pilot: Pilot) -> Hooks:
        return _Lies(self, pilot)

    def best_mover(self, states: Timestep, director: Director) -> str:
        """The cheapest that gets most of the way. Gradients may be absent, or hide the way."""
        controller, noise = self.controller, states.noise.fork("movers")
        draws = noise.normal(*director.shape)
        aims = (draws + director.padding).argmax(-1) if director.is_discrete else draws
        problem = self.problem(states, aims)
        is_narrow = (~controller.sensors.is_pixel).sum() <= _MOST_GROUPS_FOR_DIFFERENCES
        names = ["gradient", "gradients"] * controller.has_gradients
        names += ["differences"] * int(is_narrow) + ["square"]
        start = problem.loss(states.clean)
        losses = torch.stack([problem.loss(MOVERS[name](problem, noise)[0]) for name in names])
        rises = (losses - start).nan_to_num(0).clamp(min=0)
        shares = (rises / rises.amax(0)).nan_to_num(1).mean(1).tolist()
        enough = _GOOD_ENOUGH * max(shares)
        return next(name for name, share in zip(names, shares, strict=True) if share >= enough)

    def stretched(self, clean: Tensor, moved: Tensor, factor: float) -> Tensor:
        wider = replace(self._limits, radius=factor * self._limits.radius)
        return clean.lerp(moved, factor).clamp(*wider.box(clean))

    def problem(self, timestep: Timestep, aims: Tensor) -> Problem:
        controller, noise = self.controller, timestep.noise.fork("victim").smoothed()

        def progress(rows: Tensor, draw: int) -> Tensor:
            perceived = controller.perceive(rows, timestep.memory, noise, noise.fork(draw))
            response = self._response(perceived, timestep.clean, noise)
            if not self.choices:
                return (response * aims).sum(1)
            wanted = aims[..., None]
            others = response.scatter(-1, wanted, -math.inf).clamp(min=IMPOSSIBLE).logsumexp(-1)
            odds = response.gather(-1, wanted)[..., 0] - others
            return odds.clamp(IMPOSSIBLE / 2, -IMPOSSIBLE / 2).where(odds.abs() < 1e8, 0).sum(1)

        def under(draw: int) -> StepLoss:
            return StepLoss(lambda rows: progress(rows, draw))

        is_random = any(defense.is_random for defense in controller.filters)
        loss = AveragedLoss(under, _EOT) if is_random else under(0)
        return Problem(loss, self._limits.around(timestep.clean), False, controller.sensors)


class _Lies(Hooks):
    def __init__(self, lying: Lying, pilot: Pilot) -> None:
        self._lying, self._pilot, self._readings = lying, pilot, Readings(lying.controller)

    def _move(self, timestep: Timestep) -> Move:
        problem = self._lying.problem(timestep, self._pilot.aims(timestep))
        return MOVERS[self._pilot.training.mover](problem, timestep.noise.fork("search"))

    def observation(self, timestep: Timestep) -> Tensor:
        pilot, clean = self._pilot, timestep.clean
        moved, self.blind = self._readings.search(timestep, self._move)
        pilot.has_changed = (moved != clean).any() | pilot.has_changed
        return moved if pilot.boost == 1 else self._lying.stretched(clean, moved, pilot.boost)
