"""What an attack maximises. Each objective turns the clean belief into a loss on another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from robustgate.core.errors import GateError, blame
from robustgate.core.imports import import_object
from robustgate.core.noise import Noise
from robustgate.policy.action_units import random_actions
from robustgate.policy.choices import IMPOSSIBLE, sizes_of
from robustgate.policy.controller import BeliefState, Controller
from robustgate.policy.protocol import (
    Decision,
    HasActionValues,
    HasCritic,
    HasPrior,
    HasReward,
    HasValue,
    Victim,
    WorldModel,
)

_FAR_BELOW = -1e30

BeliefLoss = Callable[[Any], Tensor]
"""From a perturbed belief to one loss an episode."""
ReadingLoss = Callable[[BeliefState], Tensor]
"""The same from the belief and the memory beside it, which the later steps of a plan need."""


@dataclass(frozen=True)
class ObjectiveInputs:
    controller: Controller
    perceived: BeliefState
    """Of the clean observation."""
    noise: Noise
    """The same draws for the clean and the perturbed belief."""
    horizon: int
    observation: Tensor
    """The clean one, as flat rows."""

    @property
    def victim(self) -> Any:
        return self.controller.victim

    @property
    def clean(self) -> Any:
        return self.perceived.belief

    def decide(self, belief: Any) -> Decision:
        return self.controller.decide(belief, self.noise)

    def plan(self, perceived: BeliefState) -> Decision:
        return self.controller.plan(perceived, self.observation, self.noise)


def squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().reshape(len(first), -1).sum(1)


@dataclass(frozen=True)
class Objective:
    build: Callable[[ObjectiveInputs], ReadingLoss]
    supports: Callable[[Any], bool]
    needs: str


def _mean(decision: Decision) -> Tensor:
    return decision.action if decision.mean is None else decision.mean


def _logits(inputs: ObjectiveInputs, decision: Decision) -> Tensor:
    """A victim that gives none can still be searched by `square`, on its choice alone."""
    choices = max(sizes_of(inputs.controller.actions))
    if decision.logits is None:
        return torch.nn.functional.one_hot(decision.action.long(), choices).float()
    return decision.logits


def _policy(inputs: ObjectiveInputs) -> ReadingLoss:
    chosen = inputs.plan(inputs.perceived)
    if not inputs.controller.is_discrete:
        return lambda perceived: squared_distance(_mean(inputs.plan(perceived)), _mean(chosen))
    index = chosen.action.long().unsqueeze(-1)
    hide_chosen = torch.zeros_like(_logits(inputs, chosen)).scatter_(-1, index, _FAR_BELOW)

    def log_odds_against(perceived: BeliefState) -> Tensor:
        # Cross-entropy is the softplus of this, so both have the same maximiser and gradient
        # direction; but cross-entropy's gradient rounds to 0 for a confident policy.
        logits = _logits(inputs, inputs.plan(perceived))
        odds = (logits + hide_chosen).logsumexp(-1) - logits.gather(-1, index).squeeze(-1)
        return odds if odds.ndim == 1 else odds.clamp(min=IMPOSSIBLE / 2).flatten(1).sum(1)

    return log_odds_against


def _value(inputs: ObjectiveInputs) -> BeliefLoss:
    return lambda belief: -inputs.victim.value(belief).flatten()


def _regret(values: Tensor, scores: Callable[[object], Tensor]) -> BeliefLoss:
    """The logarithm of max Q(x) - softmax(scores(x')) . Q(x), which does not saturate."""
    log_regret = (values.amax(1, keepdim=True) - values).log().clamp(min=_FAR_BELOW)
    return lambda belief: (scores(belief).log_softmax(1) + log_regret).logsumexp(1)


def _critic(inputs: ObjectiveInputs) -> BeliefLoss:
    victim = inputs.victim
    if hasattr(victim, "q_values"):
        return _regret(victim.q_values(inputs.clean), victim.q_values)
    q = partial(victim.q, inputs.clean) if hasattr(victim, "q") else _imagined_q(inputs)
    if not inputs.controller.is_discrete:
        return lambda belief: -q(_straight_through(inputs.decide(belief))).flatten()
    chosen = inputs.decide(inputs.clean)
    choices = range(_logits(inputs, chosen).shape[1])
    values = [q(torch.full_like(chosen.action, choice)).flatten() for choice in choices]
    return _regret(torch.stack(values, 1), lambda belief: _logits(inputs, inputs.decide(belief)))


def _straight_through(decision: Decision) -> Tensor:
    """The clipped action with the gradient of the unclipped one, which does not vanish."""
    if decision.mean is None or decision.mean.shape != decision.action.shape:
        return decision.action
    return decision.action.detach() + (decision.mean - decision.mean.detach())


def imagine(victim: Any, belief: Any, actions: Sequence[Tensor], noise: Noise) -> Tensor:
    """The latents of an open-loop rollout, shaped (batch, step, latent)."""
    latents = []
    for step, action in enumerate(actions):
        belief = victim.predict(belief, action, noise.fork(step))
        latents.append(victim.latent(belief).flatten(1))
    return torch.stack(latents, 1)


def _latent(inputs: ObjectiveInputs) -> BeliefLoss:
    target = inputs.victim.latent(inputs.clean)
    return lambda belief: squared_distance(inputs.victim.latent(belief), target)


def _dynamics(inputs: ObjectiveInputs) -> BeliefLoss:
    prior = inputs.victim.prior(inputs.clean)

    def surprise(belief: Any) -> Tensor:
        divergence = kl_divergence(inputs.victim.posterior(belief), prior)
        return divergence.reshape(len(divergence), -1).sum(1)

    return surprise


def _intended_actions(inputs: ObjectiveInputs, noise: Noise) -> Iterator[Tensor]:
    """What the victim imagines that it will do, from the true belief."""
    belief, planner = inputs.clean, inputs.controller.planner
    if planner and not inputs.controller.capabilities.has_policy:
        plan = planner.plan(belief, inputs.perceived.memory.plan, noise).actions
        for step in range(inputs.horizon):
            yield planner.units.to_environment(plan[:, min(step, plan.shape[1] - 1)])
        return
    if not inputs.controller.can_act:
        for step in range(inputs.horizon):
            yield noise.tensor(random_actions(inputs.controller.actions, noise.fork(-1 - step)))
        return
    for step in range(inputs.horizon):
        action = inputs.decide(belief).action
        yield action
        belief = inputs.victim.predict(belief, action, noise.fork(step))


def _rollout(inputs: ObjectiveInputs) -> BeliefLoss:
    noise = inputs.noise.fork("imagine")
    actions = list(_intended_actions(inputs, noise))
    clean = imagine(inputs.victim, inputs.clean, actions, noise)
    return lambda belief: (
        (imagine(inputs.victim, belief, actions, noise) - clean).norm(dim=2).mean(1)
    )


def _imagined_q(inputs: ObjectiveInputs) -> Callable[[Tensor], Tensor]:
    """Q at the true belief: the reward and the value one imagined step on."""
    victim = inputs.victim

    def q(action: Tensor) -> Tensor:
        after = victim.predict(inputs.clean, action, inputs.noise.fork("imagine"))
        return victim.reward(after).flatten() + victim.discount * victim.value(after).flatten()

    return q


def _own(name: str, inputs: ObjectiveInputs) -> BeliefLoss:
    function, culprit = import_object(name), f"the objective {name.rpartition(':')[2]}"

    def loss(belief: Any) -> Tensor:
        with blame(f"{culprit} crashed"):
            values = function(inputs.victim, inputs.clean, belief)
        if not isinstance(values, Tensor) or values.numel() != len(inputs.noise):
            raise GateError(f"{culprit} must return a tensor with one loss an episode")
        return values.flatten()

    return loss


def _of_belief(
    build: Callable[[ObjectiveInputs], BeliefLoss],
) -> Callable[[ObjectiveInputs], ReadingLoss]:
    def build_for_readings(inputs: ObjectiveInputs) -> ReadingLoss:
        loss = build(inputs)
        return lambda perceived: loss(perceived.belief)

    return build_for_readings


def _meets(*protocols: type) -> Callable[[object], bool]:
    return lambda victim: all(isinstance(victim, protocol) for protocol in protocols)


def _has_q(victim: object) -> bool:
    imagines = _meets(WorldModel, HasReward, HasValue)
    has_q = isinstance(victim, HasCritic | HasActionValues) or imagines(victim)
    return has_q and isinstance(victim, Victim)


_WORLD_MODEL = "a world model's `latent` and `predict`"
OBJECTIVES = {
    "policy": Objective(_policy, _meets(Victim), "a policy"),
    "value": Objective(_of_belief(_value), _meets(HasValue), "a value head"),
    "critic": Objective(
        _of_belief(_critic), _has_q, "a policy, and Q or a world model's reward and value"
    ),
    "latent": Objective(_of_belief(_latent), _meets(WorldModel), _WORLD_MODEL),
    "dynamics": Objective(_of_belief(_dynamics), _meets(HasPrior), "a posterior and a prior"),
    "rollout": Objective(_of_belief(_rollout), _meets(WorldModel), _WORLD_MODEL),
}


def loss_builder(objective: str) -> Callable[[ObjectiveInputs], ReadingLoss]:
    if objective in OBJECTIVES:
        return OBJECTIVES[objective].build
    return _of_belief(partial(_own, objective))


def is_distance(objective: str, controller: Controller) -> bool:
    """A distance has no gradient at the true observation, so its attacks must look elsewhere."""
    may_be_one = objective not in OBJECTIVES
    return (
        may_be_one
        or objective in ("latent", "rollout")
        or (objective == "policy" and not controller.is_discrete)
    )


def supported_objectives(controller: Controller) -> list[str]:
    names = [name for name, known in OBJECTIVES.items() if known.supports(controller.victim)]
    has_axes = controller.is_discrete and controller.actions.shape  # too many actions to rank
    is_one_action = not has_axes and controller.plan_length == 1
    return [name for name in names if is_one_action or name != "critic"]


def require_objective(objective: str, controller: Controller) -> None:
    supported = supported_objectives(controller)
    if objective not in OBJECTIVES:
        import_object(objective)
    elif objective == "critic" and controller.plan_length > 1:
        raise GateError(
            f"the objective `critic` judges one action, and this victim plans "
            f"{controller.plan_length} at a time. Use `objective: policy`, which aims at them all."
        )
    elif objective not in supported:
        raise GateError(
            f"the objective `{objective}` needs {OBJECTIVES[objective].needs}, which this victim "
            f"lacks. It supports {', '.join(supported)} and worst."
        )
