"""Threats that pick a point of a ball around each observation: at random, or by an objective."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from robustgate.config.base import Count, name_or_import_path, one_of
from robustgate.threats.base import THREATS, Context, Hooks, Lab, Threat
from robustgate.threats.observed import ScaledThreat

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.policy.controller import Controller, Timestep
    from robustgate.threats.ball import Limits
    from robustgate.threats.descent import Descent, Problem

OBJECTIVES = ("policy", "value", "critic", "latent", "dynamics", "rollout")
WORST, CONTROL = "worst", "noise"

Objective = Annotated[str, name_or_import_path("objective", (*OBJECTIVES, WORST))]
Norm = Annotated[str, one_of("norm", ("linf", "l2"))]


class BoundedThreat(ScaledThreat):
    FAMILY: ClassVar[str] = "Attacks on its observations"
    PHRASE: ClassVar[str] = "with its observations moved up to {amount} by {name}"
    norm: Norm = "linf"

    def limits(self, context: Context) -> Limits:
        from robustgate.threats.ball import Limits

        controller = context.controller
        return Limits.of(self.norm, self.radii(context), controller.sensors, controller.device)

    def rounded(self, level: float, digits: int, has_pixels: bool = False) -> float:
        if has_pixels and self.norm == "linf" and not self.scale:
            return round(level * 255) / 255
        return super().rounded(level, digits)

    def recast(self, name: str, **settings: object) -> Threat:
        """Another threat, with those of our settings that it shares with all of its kind."""
        keys = GreedyAttack.model_fields.keys() & THREATS[name].model_fields.keys()
        shared = {key: entry for key, entry in self if key in keys}
        return THREATS[name].model_validate(shared | settings | {"name": name})


class _Sampling(Hooks):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def observation(self, timestep: Timestep) -> Tensor:
        ball = self._limits.around(timestep.clean)
        return ball.deliver(ball.sample(timestep.noise.fork("search")))


class UniformNoise(BoundedThreat):
    """The control that every real attack must beat."""

    def reset(self, context: Context, noise: Noise) -> Hooks:
        return _Sampling(self.limits(context))


class GreedyAttack(BoundedThreat):
    """Maximises an objective at each step, with no thought for the next."""

    has_objective: ClassVar[bool] = True
    adapts: ClassVar[bool] = True
    is_own: ClassVar[bool] = False
    uses_gradients: ClassVar[bool] = True
    carries: ClassVar[bool] = False
    """Whether its search is given the episode's last perturbation."""
    EFFORT: ClassVar[str | None] = None
    """The setting that buys a stronger attack."""

    horizon: Count = 5
    """The imagined steps of the objective `rollout`."""
    eot: Count = 4
    """The draws of a random defense that each loss and gradient averages."""

    def search(self, problem: Problem, noise: Noise) -> Descent:
        raise NotImplementedError

    def optimise(self, problem: Problem, noise: Noise) -> Descent:
        result = self.search(problem, noise)
        if not problem.two_sided:
            return result
        # The start picked one side, and the other may be higher.
        mirror = problem.mirrored(result.found.point)
        return result.or_better(mirror, problem.loss(mirror))

    def with_effort(self, amount: int, *, same_stride: bool = False) -> Self:
        return self.model_copy(update={self.EFFORT: amount}) if self.EFFORT else self

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        from robustgate.threats.objectives import require_objective, supported_objectives

        if objective != WORST:
            require_objective(objective, controller)
            return [(self, objective)]
        control = self.recast(CONTROL)
        return [*((self, aim) for aim in supported_objectives(controller)), (control, None)]

    def most_variants(self, objective: str) -> int:
        return len(OBJECTIVES) + 1 if objective == WORST else 1

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.threats.losses import Optimising

        return Optimising(self, context)

    def audit(self, context: Context, lab: Lab) -> str | None:
        from robustgate.threats.audit import weakness

        def measure() -> list[str | None]:
            return [weakness(self, context, lab.states(), lab.largest_block)]

        return lab.once("audit", measure, scheduled=False)[0]
