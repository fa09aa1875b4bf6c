"""What the director sees, and how an observation is moved towards its aim."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from robustgate.core.noise import Noise
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.choices import IMPOSSIBLE, sizes_of
from robustgate.policy.controller import BeliefState, Controller, Timestep
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import map_tensors, tensors_of
from robustgate.threats.audit import step_by_differences
from robustgate.threats.ball import Limits
from robustgate.threats.base import Context, Hooks
from robustgate.threats.bounded import GreedyAttack
from robustgate.threats.descent import Problem
from robustgate.threats.gradient import Pgd
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.state import DISCOUNT, Training
from robustgate.threats.losses import AveragedLoss, Move, Readings, StepLoss
from robustgate.threats.search import Square

WIDEST, _LATENT_AXES, _CELLS, _EOT = 128, 8, 6, 4
_UNCLIPPED_SHARE = 0.1  # a saturated action has no gradient of its own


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


def _folded(parts: Sequence[Tensor], width: int, like: Tensor) -> Tensor:
    """Any number of columns as `width`: padded, or summed in strides under fixed signs."""
    rows = torch.cat([like[:, :0], *(x.reshape(len(like), -1).float() for x in parts)], 1)
    if rows.shape[1] == width or not width:
        return rows[:, :width]
    padded = functional.pad(rows, (0, -rows.shape[1] % width if rows.shape[1] else width))
    signs = Noise.from_seeds([0], like.device).normal(padded.shape[1]).sign()
    return (padded * signs).unflatten(1, (-1, width)).sum(1)


class Steering:
    def __init__(self, limits: Limits, controller: Controller) -> None:
        self._limits, self.controller = limits, controller
        self._has_policy = controller.capabilities.has_policy
        self.choices = (
            sizes_of(controller.actions) * self._has_policy if controller.is_discrete else []
        )
        is_boxed = self._has_policy and not self.choices
        self._units = ActionUnits(controller.actions).to(controller.device) if is_boxed else None  # type: ignore[arg-type]

    def _response(self, perceived: BeliefState, clean: Tensor, noise: Noise) -> Tensor:
        """Return what an aim is about: scores of choices, an action, or a bare planner's latent.

        One aim serves all steps of a plan, so the response is their mean.
        """
        controller = self.controller
        if not self._has_policy:
            latent = controller.victim.latent(perceived.belief).flatten(1)
            return _folded([latent], min(_LATENT_AXES, latent.shape[1]), latent)
        plan = controller.plan(perceived, clean, noise)
        if controller.plan_length == 1:
            return self._of_decision(plan)
        steps = self._of_decision(map_tensors(lambda tensor: tensor.flatten(0, 1), plan))
        return steps.unflatten(0, (len(clean), -1)).mean(1)

    def _of_decision(self, decision: Decision) -> Tensor:
        count = len(decision.action)
        if self._units:
            action = self._units.to_model(decision.action.reshape(count, -1))
            mean = None if decision.mean is None else decision.mean.reshape(count, -1)
            fits = mean is not None and mean.shape == action.shape
            return action + _UNCLIPPED_SHARE * self._units.to_model(mean) if fits else action  # type: ignore[arg-type]
        scores = decision.logits
        if scores is None:
            scores = functional.one_hot(decision.action.long(), max(self.choices)).float()
        return scores.reshape(count, len(self.choices), -1)

    def parts(self, timestep: Timestep) -> list[list[Tensor]]:
        """The vectors, the pictures, the victim's mind, its earlier frames and what it would do."""
        controller, clean, memory = self.controller, timestep.clean, timestep.memory
        noise, sensors = timestep.noise.fork("victim").smoothed(), controller.sensors
        perceived = controller.perceive(clean, memory, noise)
        victim, belief = controller.victim, perceived.belief
        response = self._response(perceived, clean, noise)
        if self.choices:
            response = (response - response.amax(-1, keepdim=True)).where(response > IMPOSSIBLE, 0)

        def coarse(rows: Tensor) -> list[Tensor]:
            return [
                functional.adaptive_avg_pool2d(x.planes_of(rows), _CELLS) for x in sensors.images
            ]

        def vectors(rows: Tensor) -> list[Tensor]:
            return [
                rows[:, part.span] for part in sensors.parts if not (part.is_image or part.is_text)
            ]

        has_frames = memory.frames is not None and memory.frames.shape[1]
        earlier = memory.frames[:, -1] if has_frames else clean  # type: ignore[index]
        before = (
            vectors(clean - earlier) + coarse(clean - earlier) if controller.frame_stack else []
        )
        mind = tensors_of((memory.state, memory.filters))
        if hasattr(victim, "latent"):
            mind = [victim.latent(belief), *tensors_of(memory.filters)]
        elif sensors.images:
            mind += [x for x in tensors_of(belief) if x.ndim == 2]
        return [vectors(clean), coarse(clean), mind, before, [response]]

    def features(self, timestep: Timestep, training: Training) -> Tensor:
        clean, step, horizon = timestep.clean, timestep.step, training.horizon
        parts = zip(self.parts(timestep), training.widths, strict=True)
        time = clean.new_tensor([min(step / horizon, 1), DISCOUNT ** max(horizon - step, 0)])
        columns = [_folded(part, width, clean) for part, width in parts if width]
        return torch.cat([*columns, time.expand(len(clean), 2)], 1).nan_to_num(0, 0, 0)

    def director(self, training: Training, seed: int = 0) -> Director:
        features, device = sum(training.widths), self.controller.device
        with torch.random.fork_rng(devices=[]):  # layers draw weights that are then replaced
            made = Director(features, training.axes, self.choices, Noise.from_seeds([seed]))
        return made.to(device)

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


class Directed(Hooks):
    """The director's best aim at every step."""

    def __init__(self, steering: Steering, director: Director, training: Training) -> None:
        self.steering, self.director, self.training = steering, director, training
        self.has_changed: Tensor | bool = False
        self._readings = Readings(steering.controller)

    def aims(self, timestep: Timestep, features: Tensor) -> Tensor:
        return self.director.aim(features)

    def _move(self, timestep: Timestep) -> Move:
        aims = self.aims(timestep, self.steering.features(timestep, self.training))
        problem = self.steering.problem(timestep, aims)
        return MOVERS[self.training.mover](problem, timestep.noise.fork("search"))

    def observation(self, timestep: Timestep) -> Tensor:
        moved, self.blind = self._readings.search(timestep, self._move)
        self.has_changed = (moved != timestep.clean).any() | self.has_changed
        return moved


def frozen_hooks(limits: Limits, context: Context) -> Hooks:
    """Without a director they change nothing, and so can give no pass."""
    steering = Steering(limits, context.controller)
    if "director" not in context.prepared:
        return Hooks()
    training = Training.model_validate(context.prepared)
    director = steering.director(training)
    director.read(training.director, with_critic=False)
    return Directed(steering, director, training)
