"""What the checks share that are one figure of closed-loop episodes. Each supplies a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from robustgate.checks.base import CASE_KEYS, CHECKS, ClosedLoop, Workload
from robustgate.checks.cases import ALIASES
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Adversary, Reading, Trial
from robustgate.config.base import (
    KeyFault,
    Listed,
    NonNegative,
    name_or_import_path,
    with_canonical_keys,
)
from robustgate.config.defense import Defense
from robustgate.core.errors import unknown
from robustgate.core.registry import canonical
from robustgate.evaluation.records import Condition
from robustgate.threats.base import MOST_AIM_EPISODES, Threat
from robustgate.threats.bounded import WORST, Objective
from robustgate.threats.goal import Goal, Lead
from robustgate.threats.model import AnyThreat, named_variants
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller

THREAT_KEYS = ("attack", "objective", "temporal")
Metric = Annotated[str, name_or_import_path("metric", ("return", "success"))]


def _curve(budgets: tuple[float, ...]) -> tuple[float, ...]:
    if not any(budgets):
        raise ValueError("give at least one budget above 0")
    return tuple(sorted({0.0, *budgets}))


Curve = Annotated[tuple[NonNegative, ...], Listed, AfterValidator(_curve)]


def closed_loop_checks() -> dict[str, type[ClosedLoop]]:
    return {name: model for name, model in CHECKS.items() if issubclass(model, ClosedLoop)}


class Attacked(ClosedLoop):
    attack: AnyThreat | None = None
    objective: Objective = WORST
    temporal: Temporal = Temporal(name="full")
    _lead: Lead | None = None

    def following(self, lead: Lead | None) -> Self:
        """Return it with an aim from elsewhere, for `aim: worst` to start from or strike with."""
        copy = self.model_copy()
        copy._lead = lead
        return copy

    def id_parts(self) -> list[str]:
        if self.attack is None:
            return []
        aim = self.attack.objective_under(self.objective)
        objective = [aim.rpartition(":")[2]] if aim else []
        return [self.attack.label, *objective, self.temporal.label]

    def params(self) -> dict[str, Any]:
        own = {key: value for key, value in super().params().items() if key not in THREAT_KEYS}
        if self.attack is None:
            return {"attack": None, **own}
        return {
            "attack": self.attack.name,
            "objective": self.attack.objective_under(self.objective),
            "temporal": self.temporal.name,
            **own,
            **self.attack.settings(),
            **self.temporal.settings(),
        }

    @property
    def goals(self) -> tuple[Goal, ...]:
        """What an adversary that plans is to lower. One is trained for each."""
        return (Goal(metric=getattr(self, "metric", "return")),)

    @property
    def strengths(self) -> list[float]:
        """Its budgets above 0."""
        raise NotImplementedError

    def threats(self, has_pixels: bool = False) -> list[tuple[Threat, float]]:
        return [(self.attack, budget) for budget in self.strengths if self.attack]

    def workload(self, has_pixels: bool) -> Workload:
        if self.attack is None:
            return Workload()
        variants = self.attack.most_variants(self.objective)
        variants *= math.prod(len(part.alternatives()) for part, _ in self.attack.earlier)
        steps = len(self.goals) * self.attack.training_steps(has_pixels)
        searched = len(self.goals) * variants * MOST_AIM_EPISODES * self.attack.has_aimed_part
        return Workload(*(len(self.strengths) * count for count in (variants, steps, searched)))

    def adversaries(
        self, controller: Controller, defense: tuple[Defense, ...] = ()
    ) -> list[Adversary]:
        """Everyone that it must hold against, with `defense` added to what ships."""
        if self.attack is None:
            return [Adversary(None, None, self.temporal, defense)]
        goals = tuple(goal.model_copy(update={"lead": self._lead}) for goal in self.goals)
        return [
            Adversary(variant, objective, self.temporal, defense, ignores, goal, name)
            for variant, objective, name in named_variants(self.attack, self.objective, controller)
            for ignores in variant.ignorable(len(defense), len(defense) + len(controller.filters))
            for goal in variant.goals_among(goals)
        ]


class AtOneBudget(Attacked):
    """Measured under one budget, or on clean episodes if it names no attack."""

    budget: NonNegative | None = None

    @model_validator(mode="after")
    def _attack_is_complete(self) -> Self:
        if self.attack and self.budget is None:
            vars(self)["budget"] = self.attack.DEFAULT_LEVEL  # the model is frozen
        if self.attack is None:
            for key in sorted(self.model_fields_set & {"budget", "objective", "temporal"}):
                raise KeyFault(key, "needs an `attack:`, a `corruption:` or a `fault:`")
        elif not self.budget:
            noun, level = self.attack.noun(), self.attack.level_noun()
            raise KeyFault("budget", f"the {noun} needs a {level} above 0")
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
        attacked = {
            adversary.name: adversary.at(self.budget) for adversary in self.adversaries(controller)
        }
        return tuple(Trial(name, (each,), partial(read, each)) for name, each in attacked.items())


def held_check(
    written: object, info: ValidationInfo, threat: Mapping[str, object], levels: str
) -> AtOneBudget:
    """Read `holds` under the threat of the check around it. `levels` names that check's keys."""
    data = with_canonical_keys(written)
    if not isinstance(data, Mapping) or "check" not in data:
        raise ValueError("expected a check with its bound, such as {check: retention, min: 0.7}")
    fitting = {name: x for name, x in closed_loop_checks().items() if issubclass(x, AtOneBudget)}
    if (model := fitting.get(canonical(str(data["check"])))) is None:
        raise KeyFault("check", unknown("check at one severity", data["check"], fitting))
    for key in data:
        if ALIASES.get(key, key) in (*THREAT_KEYS, *CASE_KEYS):
            raise KeyFault(key, "belongs beside `holds`, not inside it")
        if ALIASES.get(key, key) in ("budget", "budgets"):
            raise KeyFault(key, f"is set at each level: give {levels} beside `holds`")
    own = {**data, **threat, "check": canonical(data["check"])}
    holds = model.model_validate(own, context=info.context)
    if holds.threshold is None:
        raise ValueError(f"{holds.check} needs a bound: add `{holds.BOUND}:`")
    return holds
