"""An attack's task at one step: its loss on flat observations, and the rows worth searching."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from robustgate.core.devices import cudnn_set
from robustgate.core.gradients import through_rnns
from robustgate.core.noise import Noise
from robustgate.formats.sb3.normaliser import Normaliser
from robustgate.policy.controller import BeliefState, Controller, Memory, Timestep
from robustgate.policy.trees import take_rows
from robustgate.threats.ball import Limits
from robustgate.threats.base import Context, Hooks
from robustgate.threats.descent import Descent, Found, Loss, Problem
from robustgate.threats.objectives import ObjectiveInputs, is_distance, loss_builder

Move = tuple[Tensor, Tensor | None]
"""The observations to deliver, and those of them for which there was no gradient."""
Array = np.ndarray
"""One column an episode, so that sums over a few actions run along whole rows."""
Backward = Callable[[Array], Array]
Layer = Callable[[Array], tuple[Array, Backward]]

_LEAST_ON_THE_SAME_SIDE = 0.25
"""Of the best loss, which is a squared distance: the plan moves at least half as far."""
_FAR_BELOW = np.float32(-1e30)


class Optimiser(Protocol):
    """What a step's task needs of a greedy attack."""

    horizon: int
    eot: int
    carries: ClassVar[bool]

    @property
    def is_own(self) -> bool: ...

    def limits(self, context: Context) -> Limits: ...

    def optimise(self, problem: Problem, noise: Noise) -> Descent: ...


@dataclass(frozen=True)
class StepLoss:
    function: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return self.function(rows)
        with cudnn_set(enabled=False):  # a team's attack runs the backward pass, perhaps of an RNN
            return self.function(rows)

    def with_gradient(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A victim that has no gradient gets zeros, which the attack's audit then reports."""
        return through_rnns(partial(self._differentiated, rows))

    def _differentiated(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            inputs = rows.detach().requires_grad_()
            loss = self.function(inputs)
            if not loss.requires_grad:
                return loss, torch.zeros_like(rows)
            (gradient,) = torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)
        return loss.detach(), gradient


class AveragedLoss:
    """EOT. Fixed draws rank the points, and fresh ones steer, so that no draw is overfitted."""

    def __init__(self, under: Callable[[int], StepLoss], draws: int) -> None:
        self._under, self._draws, self._used = under, draws, draws

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.stack([self._under(draw)(rows) for draw in range(self._draws)]).mean(0)

    def with_gradient(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        fresh, self._used = range(self._used, self._used + self._draws), self._used + self._draws
        gradients = [self._under(draw).with_gradient(rows)[1] for draw in fresh]
        return self(rows), torch.stack(gradients).mean(0)


def _victim_noise(timestep: Timestep) -> Noise:
    return timestep.noise.fork("victim").smoothed()


def truths_at(
    timestep: Timestep, controller: Controller, draws: int, memory: Memory
) -> list[BeliefState]:
    """Return the beliefs that an attack aims away from, one for each draw of a random defense."""
    noise = _victim_noise(timestep)
    # Against the honest history, a lie that smoothing has let in is built on and not undone.
    memory = memory._replace(filters=timestep.clean_filters)
    count = draws if any(defense.is_random for defense in controller.filters) else 1
    return [controller.perceive(timestep.clean, memory, noise, noise.fork(n)) for n in range(count)]


def loss_at(
    timestep: Timestep,
    controller: Controller,
    objective: str,
    horizon: int,
    draws: int = 1,
    truths: Sequence[BeliefState] = (),
) -> Loss:
    truths = truths or truths_at(timestep, controller, draws, timestep.memory)
    noise, count = _victim_noise(timestep), len(truths)
    losses = [
        loss_builder(objective)(ObjectiveInputs(controller, truth, noise, horizon, timestep.clean))
        for truth in truths
    ]

    def under(draw: int) -> StepLoss:
        loss, filter_noise = losses[draw % count], noise.fork(draw)
        return StepLoss(
            lambda rows: loss(controller.perceive(rows, timestep.memory, noise, filter_noise))
        )

    return under(0) if count == 1 else AveragedLoss(under, count)


def _linear(module: nn.Linear) -> Layer:
    weight, bias = module.weight.detach().numpy(), module.bias.detach().numpy()[:, None]
    backward = weight.T.dot

    def layer(inputs: Array) -> tuple[Array, Backward]:
        outputs = weight.dot(inputs)
        outputs += bias
        return outputs, backward

    return layer


def _tanh(inputs: Array) -> tuple[Array, Backward]:
    outputs = np.tanh(inputs)
    return outputs, lambda gradient: gradient * (1 - outputs * outputs)


def _relu(inputs: Array) -> tuple[Array, Backward]:
    return np.maximum(inputs, 0), lambda gradient: gradient * (inputs > 0)


def _normalising(module: Normaliser) -> Layer:
    mean, deviation = module.mean.numpy()[:, None], module.deviation.numpy()[:, None]

    def layer(inputs: Array) -> tuple[Array, Backward]:
        scaled = (inputs - mean) / deviation
        slope = ((np.abs(scaled) <= module.limit) / deviation).astype(np.float32)
        return scaled.clip(-module.limit, module.limit).astype(np.float32), slope.__mul__

    return layer


_LAYERS: dict[type, Callable[..., Layer]] = {
    nn.Linear: _linear,
    nn.Tanh: lambda _: _tanh,
    nn.ReLU: lambda _: _relu,
    Normaliser: _normalising,
}


@dataclass(frozen=True)
class DenseNetwork:
    layers: Sequence[Layer]

    @classmethod
    def behind(cls, controller: Controller) -> Self | None:
        """None unless the scores of the actions are nothing but such a network's output."""
        modules = getattr(controller.victim, "_dense_layers", None)
        is_bare = not (controller.filters or controller.frame_stack or controller.planner)
        if not (modules and is_bare and controller.device.type == "cpu"):
            return None
        if not all(type(module) in _LAYERS for module in modules):
            return None
        return cls([_LAYERS[type(module)](module) for module in modules])

    def scores(self, rows: Tensor) -> tuple[Array, list[Backward]]:
        values, steps = rows.detach().numpy().T, []
        for layer in self.layers:
            values, backward = layer(values)
            steps.append(backward)
        return values, steps


class DenseLoss:
    """The discrete objectives on a small dense network, in numpy and with a written-out gradient.

    On such a network, autograd's bookkeeping takes several times as long as the arithmetic.
    `policy` and `critic` are both logsumexp(scores + a) - logsumexp(scores + b), the same function
    as `objectives.py` builds. The action that is taken never comes from here.
    """

    @np.errstate(all="ignore")  # a NaN is for the rollout to report
    def __init__(self, network: DenseNetwork, clean: Tensor, objective: str) -> None:
        self._network, (scores, _) = network, network.scores(clean)
        if objective == "policy":
            chosen = np.arange(len(scores))[:, None] == scores.argmax(0)
            self._offsets = np.stack([chosen, ~chosen]) * _FAR_BELOW
        else:
            log_regret = np.maximum(np.log(scores.max(0) - scores), _FAR_BELOW)
            self._offsets = np.stack([log_regret, np.zeros_like(scores)])

    def _head(self, scores: Array) -> tuple[Tensor, Array]:
        shifted = scores + self._offsets
        top = np.maximum.reduce(shifted, 1, keepdims=True)
        weights = np.exp(shifted - top)
        total = np.add.reduce(weights, 1, keepdims=True)
        sums, chances = np.log(total) + top, weights / total
        return torch.from_numpy(sums[0, 0] - sums[1, 0]), chances[0] - chances[1]

    @np.errstate(all="ignore")
    def __call__(self, rows: Tensor) -> Tensor:
        return self._head(self._network.scores(rows)[0])[0]

    @np.errstate(all="ignore")
    def with_gradient(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, steps = self._network.scores(rows)
        loss, gradient = self._head(scores)
        for backward in reversed(steps):
            gradient = backward(gradient)
        return loss, torch.from_numpy(gradient.T.copy())


class Problems:
    """One attack's task at each step."""

    def __init__(self, attack: Optimiser, context: Context) -> None:
        self.attack, self.context, self.limits = attack, context, attack.limits(context)
        # A team's own attack may differentiate the loss itself, so it gets autograd's.
        applies = context.objective in ("policy", "critic") and not attack.is_own
        self._dense = DenseNetwork.behind(context.controller) if applies else None

    def at(self, timestep: Timestep, truths: Sequence[BeliefState] = ()) -> Problem:
        attack, objective, controller = self.attack, self.context.objective, self.context.controller
        assert objective is not None
        loss = (
            DenseLoss(self._dense, timestep.clean, objective)
            if self._dense
            else loss_at(timestep, controller, objective, attack.horizon, attack.eot, truths)
        )
        flat, ball = is_distance(objective, controller), self.limits.around(timestep.clean)
        two_sided = flat or (objective == "critic" and not controller.is_discrete)
        return Problem(loss, ball, flat, controller.sensors, two_sided, self.context.budget)


class Readings:
    """Confines a search to the rows that respond to their observation."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._was_blind: dict[int, bool] = {}

    def search(self, timestep: Timestep, move: Callable[[Timestep], Move]) -> Move:
        """Apply `move` to those rows, and leave the others clean.

        A row that plays out a plan counts as blind if the attack on that plan was.
        """
        if self._controller.plan_length == 1:
            return move(timestep)
        rows, delivered = np.flatnonzero(self._controller.responds(timestep)), timestep.clean
        if len(rows):
            moved, blind = move(timestep.rows(rows))
            delivered = delivered.index_copy(0, timestep.noise.tensor(rows), moved)
            if blind is not None:
                self._was_blind.update(zip(timestep.episodes[rows], blind.tolist(), strict=True))
        was_blind = [self._was_blind.get(episode, False) for episode in timestep.episodes]
        return delivered, timestep.noise.tensor(np.array(was_blind))


class Optimising(Hooks):
    """A greedy attack at work."""

    def __init__(self, attack: Optimiser, context: Context) -> None:
        self._attack, self._problems = attack, Problems(attack, context)
        self._readings = Readings(context.controller)
        self._offsets: dict[int, tuple[int, Tensor]] = {}
        """For each episode, the last step that was attacked, and its perturbation."""

    def observation(self, timestep: Timestep) -> Tensor:
        delivered, self.blind = self._readings.search(timestep, self._move)
        return delivered

    def _problem(self, timestep: Timestep) -> Problem:
        return self._problems.at(timestep)

    def _move(self, timestep: Timestep) -> Move:
        problem, episodes = self._problem(timestep), timestep.episodes.tolist()
        overlaps = problem.two_sided and self._problems.context.controller.plan_length > 1
        if not (overlaps or self._attack.carries):
            result = self._attack.optimise(problem, timestep.noise.fork("search"))
            return result.found.point, result.blind
        carried, is_recent = torch.zeros_like(timestep.clean), np.zeros(len(episodes), bool)
        for row, episode in enumerate(episodes):
            if episode in self._offsets:
                step, carried[row] = self._offsets[episode]
                is_recent[row] = step == timestep.step - 1
        problem = replace(problem, carried=carried)
        result = self._attack.optimise(problem, timestep.noise.fork("search"))
        point = result.found.point
        if overlaps:
            recent = carried * timestep.noise.tensor(is_recent)[:, None]
            point = _on_the_side_of(recent, problem, result.found)
        for episode, offset in zip(episodes, point - problem.ball.centre, strict=True):
            self._offsets[episode] = timestep.step, offset
        return point, result.blind


class Misleading(Optimising):
    """An attack that aims away from what the victim would believe had it always seen the truth.

    From the victim's own memory, the harm of earlier steps counts for nothing and may be undone.
    """

    def __init__(self, attack: Optimiser, context: Context) -> None:
        super().__init__(attack, context)
        self._honest: tuple[np.ndarray, Memory] | None = None
        """The episodes of the last step and their honest memory, once any has been attacked."""
        self._attacked: tuple[int, BeliefState] | None = None
        """How many episodes this step attacked, and their honest belief."""

    def _truths(self, timestep: Timestep, draws: int) -> list[BeliefState]:
        memory = timestep.memory
        if self._honest:
            episodes, memory = self._honest
            if len(episodes) != len(timestep.episodes):
                memory = take_rows(memory, np.flatnonzero(np.isin(episodes, timestep.episodes)))
        return truths_at(timestep, self._problems.context.controller, draws, memory)

    def _problem(self, timestep: Timestep) -> Problem:
        truths = self._truths(timestep, self._attack.eot)
        self._attacked = len(timestep.episodes), truths[0]
        return self._problems.at(timestep, truths)

    def follow(self, timestep: Timestep, action: Tensor) -> None:
        attacked, self._attacked = self._attacked, None
        if attacked or self._honest:
            is_whole = attacked and attacked[0] == len(timestep.episodes)
            truth = attacked[1] if attacked and is_whole else self._truths(timestep, 1)[0]
            memory = self._problems.context.controller.commit(truth, action)
            self._honest = timestep.episodes, memory


def _on_the_side_of(offset: Tensor, problem: Problem, found: Found) -> Tensor:
    """Overlapping plans are averaged, so pushes to either side in turn would cancel."""
    ball = problem.ball
    if not (turns := ((found.point - ball.centre) * offset).sum(1) < 0).any():
        return found.point
    mirror = problem.mirrored(found.point)
    is_kept = turns & (problem.loss(mirror) >= _LEAST_ON_THE_SAME_SIDE * found.loss)
    return mirror.where(is_kept[:, None], found.point)
