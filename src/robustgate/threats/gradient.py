"""The gradient attacks, each a start and a move for the descent loop."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import Field, JsonValue, StrictBool, model_validator

from robustgate.config.base import Count, KeyFault, NonNegative, Positive
from robustgate.threats.base import Context, Exposure, Hooks, Lab, Threat
from robustgate.threats.bounded import GreedyAttack
from robustgate.threats.descent import Descent, Problem, descend
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.policy.controller import Controller

_BLIND_SHARE = 0.5
_GAIN_TO_CHANGE_SIDES = 3
"""Four times a squared distance: the action moves twice as far."""


def blindness(label: str, exposure: Exposure) -> str | None:
    if exposure.blind <= _BLIND_SHARE * exposure.scheduled:
        return None
    return (
        f"gradients were zero or not finite on {exposure.blind / exposure.scheduled:.0%} of "
        f"the steps of {label}, so the attack was blind. Look for rounding, detach() or "
        "saturation in the victim, or try `attack: square`, which needs none."
    )


class GradientAttack(GreedyAttack):
    NEEDS: ClassVar[tuple[Trait, ...]] = ("gradients",)

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        if controller.has_gradients:
            return super().variants(objective, controller)
        return self.without_gradients().variants(objective, controller)

    def without_gradients(self) -> Threat:
        return self.recast("square")

    def why_blind(self, label: str, exposure: Exposure) -> str | None:
        return blindness(label, exposure)


class Fgsm(GradientAttack):
    def search(self, problem: Problem, noise: Noise) -> Descent:
        ball, probe = problem.ball, problem.probe(noise)

        def move(point: Tensor, gradient: Tensor) -> Tensor:
            return point + ball.ascent(gradient)

        # With a probe, the start is no candidate: FGSM always takes its step.
        return descend(
            problem.loss, ball, move, 1, ball.centre, ball.centre if probe is None else probe
        )


class _Iterated(GradientAttack):
    EFFORT: ClassVar[str | None] = "steps"

    steps: Count = 10
    step_size: Positive | None = None
    """As a share of the budget."""

    @model_validator(mode="after")
    def _reaches_its_budget(self) -> Self:
        if self.step_size and self.steps * self.step_size < 1 - 1e-6:
            raise KeyFault(
                "step_size",
                f"is a share of the budget, so {self.steps} steps of {self.step_size:g} could "
                f"never spend it all; use at least {1 / self.steps:.3g}",
            )
        return self

    @property
    def stride(self) -> float:
        return self.step_size or 1.0

    def settings(self) -> dict[str, JsonValue]:
        return super().settings() | {"step_size": self.stride}

    def with_effort(self, amount: int, *, same_stride: bool = False) -> Self:
        return self.model_copy(
            update={"steps": amount, "step_size": self.stride if same_stride else None}
        )


class Pgd(_Iterated):
    momentum: Annotated[NonNegative, Field(le=1)] = 0.0
    restarts: Count = 1
    random_start: StrictBool = True

    @property
    def stride(self) -> float:
        return self.step_size or 2.5 / self.steps

    def search(self, problem: Problem, noise: Noise) -> Descent:
        best = self._once(problem, noise)
        for restart in range(1, self.restarts):
            again = self._once(problem, noise.fork(restart))
            best = best.or_better(again.found.point, again.found.loss)
            best = replace(best, blind=best.blind & again.blind)
        return best

    def _once(self, problem: Problem, noise: Noise) -> Descent:
        ball, stride, momentum = problem.ball, self.stride, self.momentum
        velocity: Tensor | float = 0.0

        def move(point: Tensor, gradient: Tensor) -> Tensor:
            nonlocal velocity
            if momentum:
                size = (gradient * ball.radius).abs().sum(1, keepdim=True).clamp(min=1e-30)
                gradient = velocity = momentum * velocity + gradient / size
            return point.add(ball.ascent(gradient), alpha=stride)

        start = ball.sample(noise) if self.random_start else ball.centre
        probe = None if self.random_start else problem.probe(noise)
        result = descend(problem.loss, ball, move, self.steps, start, probe)
        if self.norm == "linf":
            return result
        # On a sphere, short steps only approach the optimum. This point is it, for a linear loss.
        leap = ball.deliver(ball.project(ball.centre + ball.ascent(result.last_gradient)))
        return result.or_better(leap, problem.loss(leap))


class Persistent(_Iterated):
    """Starts from the last perturbation, so that memory and inertia cannot average it away."""

    carries: ClassVar[bool] = True
    steps: Count = 3

    @property
    def stride(self) -> float:
        return self.step_size or 2 / self.steps  # enough to cross the ball

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.threats.losses import Misleading

        controller = context.controller
        # A victim that acts in chunks remembers its plan, which the objective covers whole.
        remembers = controller.plan_length == 1 and (
            controller.is_recurrent or controller.frame_stack
        )
        # Between two sampled latents, most of the drift is chance and no harm.
        if remembers and context.objective in ("policy", "critic"):
            return Misleading(self, context)
        return super().reset(context, noise)

    def optimise(self, problem: Problem, noise: Noise) -> Descent:
        """Change sides only for a far higher loss, as on a victim that takes differences."""
        result, ball = self.search(problem, noise), problem.ball
        if not problem.two_sided:
            return result
        found = result.found
        mirror = problem.mirrored(found.point)
        rise = found.loss if problem.flat_at_centre else found.loss - problem.loss(ball.centre)
        other = problem.loss(mirror)
        is_far_higher = other > found.loss + _GAIN_TO_CHANGE_SIDES * rise.abs()
        return result.or_better(mirror, other.where(is_far_higher, -math.inf))

    def search(self, problem: Problem, noise: Noise) -> Descent:
        ball, carried = problem.ball, problem.carried
        start = ball.sample(noise) if carried is None else ball.project(ball.centre + carried)
        if carried is not None and not (has_begun := carried.any(1, keepdim=True)).all():
            start = start.where(has_begun, ball.sample(noise))

        def move(point: Tensor, gradient: Tensor) -> Tensor:
            return point.add(ball.ascent(gradient), alpha=self.stride)

        return descend(problem.loss, ball, move, self.steps, start)

    def audit(self, context: Context, lab: Lab) -> str | None:
        """Sampled states have no step before them, so `pgd` shows whether the gradients serve."""
        return self.recast("pgd").audit(context, lab)


class Jsma(_Iterated):
    top_k: Count = 2

    def search(self, problem: Problem, noise: Noise) -> Descent:
        ball = problem.ball

        def move(point: Tensor, gradient: Tensor) -> Tensor:
            unsaturated = (point < ball.highest).where(gradient > 0, point > ball.lowest)
            saliency = gradient.abs() * ball.radius * unsaturated
            top = saliency.topk(min(self.top_k, point.shape[1]), dim=1).indices
            chosen = unsaturated.new_zeros(point.shape).scatter_(1, top, True) & unsaturated
            return point.add(ball.ascent(gradient * chosen), alpha=self.stride)

        return descend(problem.loss, ball, move, self.steps, ball.centre, problem.probe(noise))
