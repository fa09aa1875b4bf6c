"""CEM and MPPI over a world model, for a whole batch of episodes at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustgate.config.planner import PlannerSpec
from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.protocol import ScoresPlans
from robustgate.policy.trees import take_rows


class Plan(NamedTuple):
    """Both are shaped (episode, step, action), in [-1, 1]."""

    actions: Tensor
    mean: Tensor


@dataclass(frozen=True)
class Planner:
    spec: PlannerSpec
    model: Any
    units: ActionUnits

    @torch.no_grad()
    def plan(self, belief: Any, last_mean: Tensor | None, noise: Noise) -> Plan:
        spec, size = self.spec, len(self.units.centre)
        mean = self.units.centre.new_zeros(len(noise), spec.horizon, size)
        if spec.warm_start and last_mean is not None:
            mean[:, :-1] = last_mean[:, 1:]
        std = torch.full_like(mean, spec.std)
        suggested = self._suggestions(belief, noise.fork("policy"))
        score = self._scorer(belief, noise.fork("imagine"))
        for iteration in range(spec.iterations):
            draws = noise.fork(iteration).normal(
                spec.samples - spec.policy_samples, *mean.shape[1:]
            )
            sampled = (mean[:, None] + std[:, None] * draws).clamp(-1, 1)
            candidates = torch.cat([*suggested, sampled], 1)
            scores = score(candidates, iteration)
            # The best of NaN scores would be a valid action.
            if not torch.isfinite(scores).all():
                raise GateError("the victim gave NaN or infinity while planning")
            scores, best = scores.topk(spec.elites, dim=1)
            elites = candidates.take_along_dim(best[:, :, None, None], 1)
            weights = (scores * spec.temperature * (spec.name == "mppi")).softmax(1)
            mean = _weighted(weights, elites)
            spread = _weighted(weights, (elites - mean[:, None]).square()).sqrt()
            std = spread.clamp(spec.min_std, max(spec.std, spec.min_std))
        if spec.name == "cem":
            return Plan(mean, mean)
        return Plan(_weighted(noise.fork("pick").one_hot(weights), elites), mean)

    def _scorer(self, belief: Any, noise: Noise) -> Callable[[Tensor, int], Tensor]:
        """Return the function from a round's candidates and its number to their scores."""
        if isinstance(self.model, ScoresPlans):
            score_plans = self.model.score_plans
            return lambda candidates, number: score_plans(belief, candidates, noise.fork(number))
        copies = _copies(belief, noise, self.spec.samples)
        return lambda candidates, _: self._scores(*copies, candidates)

    def _scores(self, belief: Any, noise: Noise, candidates: Tensor) -> Tensor:
        """Minus the cost of the last imagined belief, or the discounted rewards and last value."""
        model, total, weight = self.model, 0.0, 1.0
        for step, action in enumerate(candidates.flatten(0, 1).unbind(1)):
            belief = model.predict(belief, self.units.to_environment(action), noise.fork(step))
            if not hasattr(model, "cost"):
                total, weight = total + weight * model.reward(belief), weight * model.discount
        if hasattr(model, "cost"):
            total = -model.cost(belief)
        elif hasattr(model, "value"):
            total = total + weight * model.value(belief)
        return torch.as_tensor(total).reshape(candidates.shape[:2])

    def _suggestions(self, belief: Any, noise: Noise) -> list[Tensor]:
        """Action sequences from the model's policy prior, which join every round's samples."""
        count, model = self.spec.policy_samples, self.model
        if not count:
            return []
        belief, streams = _copies(belief, noise, count)
        steps = []
        for step in range(self.spec.horizon):
            if hasattr(model, "explore"):
                draws = noise.fork(step).normal(count, len(self.units.centre))
                action = model.explore(belief, draws.flatten(0, 1))
            else:
                action = model.act(belief, streams.fork(step)).action
            steps.append(self.units.to_model(action))
            if len(steps) < self.spec.horizon:
                belief = model.predict(belief, action, streams.fork(step))
        return [torch.stack(steps, 1).unflatten(0, (-1, count))]


def _copies(belief: Any, noise: Noise, count: int) -> tuple[object, Noise]:
    """An episode's candidates share its random draws, so only their actions tell them apart."""
    rows = np.arange(len(noise)).repeat(count)
    return take_rows(belief, rows), noise.rows(rows)


def _weighted(weights: Tensor, sequences: Tensor) -> Tensor:
    return (weights[:, :, None, None] * sequences).sum(1)
