"""What the checks share that are one figure of closed-loop episodes. Each supplies a plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, StringConstraints, model_validator

from robustgate.checks.base import CHECKS, Finding, Requirement, Setup
from robustgate.checks.details import Details, EpisodeDetails
from robustgate.checks.evidence import Evidence
from robustgate.checks.judge import judge
from robustgate.checks.plan import Adversary, Plan, Reading, Trial
from robustgate.config.base import KeyFault, Listed, NonNegative, name_or_import_path
from robustgate.config.defense import Defense
from robustgate.evaluation.records import Condition
from robustgate.threats.bounded import OBJECTIVES, WORST, Objective
from robustgate.threats.goal import Goal
from robustgate.threats.learned import default_steps
from robustgate.threats.model import AnyThreat
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller

Metric = Annotated[str, name_or_import_path("metric", ("return", "success"))]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None
"""The team's words for why a pass means something, where the control experiments cannot tell."""


def _curve(budgets: tuple[float, ...]) -> tuple[float, ...]:
    if not any(budgets):
        raise ValueError("give at least one budget above 0")
    return tuple(sorted({0.0, *budgets}))


Curve = Annotated[tuple[NonNegative, ...], Listed, AfterValidator(_curve)]


class ClosedLoop(Requirement):
    DETAILS: ClassVar[type[Details]] = EpisodeDetails
    IS_PAIRED: ClassVar[bool] = True
    """Whether its readings have the `influence` that `no_regression` compares."""
    TAKES_ENV: ClassVar[bool] = True

    reason: Reason = None

    def plan(self, controller: Controller) -> Plan:
        raise NotImplementedError

    def evaluate(self, setup: Setup) -> Finding[EpisodeDetails]:
        return judge(self, setup.runner())

    def params(self) -> dict[str, Any]:
        """The `reason` changes nothing that is measured, so a baseline need not share it."""
        return {key: value for key, value in super().params().items() if key != "reason"}

    def widest_change(self) -> float:
        """That total collapse makes to the value, which a `no_regression` margin must be below."""
        return math.inf


def closed_loop_checks() -> dict[str, type[ClosedLoop]]:
    return {name: each for name, each in CHECKS.items() if issubclass(each, ClosedLoop)}


class Attacked(ClosedLoop):
    attack: AnyThreat | None = None
    objective: Objective = WORST
    temporal: Temporal = Temporal(name="full")

    def id_parts(self) -> list[str]:
        if self.attack is None:
            return []
        objective = [self.objective.rpartition(":")[2]] if self.attack.has_objective else []
        return [self.attack.label, *objective, self.temporal.label]

    def params(self) -> dict[str, Any]:
        threat_keys = ("attack", "objective", "temporal")
        own = {key: value for key, value in super().params().items() if key not in threat_keys}
        if self.attack is None:
            return {"attack": None, **own}
        return {
            "attack": self.attack.name,
            "objective": self.objective if self.attack.has_objective else None,
            "temporal": self.temporal.name,
            **own,
            **self.attack.settings(),
            **self.temporal.settings(),
        }

    @property
    def goals(self) -> tuple[Goal, ...]:
        """What an adversary that plans is to lower. One is trained for each."""
        return (Goal(metric=getattr(self, "metric", "return")),)

    def training_steps(self, has_pixels: bool) -> int:
        if not self.attack or not (self.attack.is_trained or self.attack.is_ensemble):
            return 0
        steps = getattr(self.attack, "train_steps", None) or default_steps(has_pixels)
        return len(self.strengths) * len(self.goals) * steps

    def most_conditions(self) -> int:
        if self.attack and self.attack.is_ensemble:
            return len(self.strengths) * (len(OBJECTIVES) + 2)
        is_worst = self.objective == WORST and self.attack and self.attack.has_objective
        return len(self.strengths) * (len(OBJECTIVES) + 1 if is_worst else 1)

    def adversaries(
        self, controller: Controller, defense: tuple[Defense, ...] = ()
    ) -> list[Adversary]:
        """Everyone that it must hold against, with `defense` added to what ships."""
        if self.attack is None:
            return [Adversary(None, None, self.temporal, defense)]
        # An attacker who knows of a defense is free to ignore it, which can be the stronger attack.
        unaware = sorted({0, len(defense), len(defense) + len(controller.filters)})
        return [
            Adversary(
                variant,
                objective,
                self.temporal,
                defense,
                ignores,
                goal,
                self.attack.is_ensemble,
            )
            for variant, objective in self.attack.variants(self.objective, controller)
            for ignores in (unaware if variant.adapts else [0])
            for goal in (self.goals if variant.is_trained else self.goals[:1])
        ]


class AtOneBudget(Attacked):
    """Measured under one budget, or on clean episodes if it names no attack."""

    budget: NonNegative | None = None

    @model_validator(mode="after")
    def _attack_is_complete(self) -> Self:
        if self.attack is None:
            for key in sorted(self.model_fields_set & {"budget", "objective", "temporal"}):
                raise KeyFault(key, "needs an `attack:`")
        elif not self.budget:
            raise KeyFault("budget", "an attack needs a budget above 0")
        else:
            self.attack.require_budget("budget", self.budget)
        return self

    def id_parts(self) -> list[str]:
        return super().id_parts() + ([f"{self.budget:.4g}"] if self.budget else [])

    @property
    def strengths(self) -> list[float]:
        return [self.budget] if self.budget else []

    def trials(
        self, controller: Controller, read: Callable[[Condition, Evidence], Reading]
    ) -> tuple[Trial, ...]:
        """One for each adversary, which reads the episodes under it."""
        attacked = {each.name: each.at(self.budget) for each in self.adversaries(controller)}
        return tuple(Trial(name, (each,), partial(read, each)) for name, each in attacked.items())
