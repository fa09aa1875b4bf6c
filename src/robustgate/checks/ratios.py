"""`retention` and `nauc`, and what any ratio to the clean score must show first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from pydantic import model_validator

from robustgate.checks.closed_loop import AtOneBudget, Attacked, Curve, Metric
from robustgate.checks.details import (
    Chart,
    Details,
    EpisodeDetails,
    Figure,
    Outcome,
    colour_of,
    score_of,
)
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Adversary, Obstacle, Plan, Reading, Trial
from robustgate.checks.returns import Spread
from robustgate.checks.wording import budget_text, circumstance, percent, score_name
from robustgate.core.errors import number
from robustgate.evaluation.records import CLEAN, RANDOM, Condition
from robustgate.stats.curves import running_argmin, sensitivity, trapezoid_weights
from robustgate.stats.decision import Verdict
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import Interval, Linear, clear_sign, ratio_interval
from robustgate.threats.model import AnyThreat

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from robustgate.policy.controller import Controller


def clean_above_floor(evidence: Evidence) -> Obstacle | None:
    """Without this, Pendulum falling from -144 to -1129 would score a retention of 7.8."""
    headroom = evidence.above_floor(evidence.score(CLEAN)).each(evidence.sample)
    sign = clear_sign(headroom, evidence.error)
    if sign > 0:
        return None
    clean = evidence.scores(CLEAN).mean()
    reason = (
        f"the ratio has no value: the clean {evidence.metric} ({clean:.4g}) is not clearly above "
        f"the floor ({clean - headroom.mean():.4g})."
    )
    if evidence.metric == "return" and evidence.sampling.floor != "random":
        reason += (
            " If returns this low are normal here, set `floor:` to the return that counts as "
            "total failure, or to `random`."
        )
    return Obstacle(Verdict.ERROR, reason, final=sign < 0)


def better_than_random(evidence: Evidence, clean: Condition = CLEAN) -> Obstacle | None:
    """A useless controller is perfectly robust."""
    lead = evidence.score(clean).minus(1.0, evidence.score(RANDOM))
    if lead.doubt(evidence.sample) <= evidence.error:
        return None
    own, random = evidence.scores(clean).mean(), evidence.scores(RANDOM).mean()
    reason = (
        f"the {'defended' if clean.defense else 'clean'} {evidence.metric} ({own:.4g}) is not "
        f"clearly better than that of random actions ({random:.4g}), so keeping it under "
        "attack shows nothing."
    )
    is_worse = clear_sign(lead.each(evidence.sample), evidence.error) < 0
    return Obstacle(Verdict.FAIL if is_worse else Verdict.INCONCLUSIVE, reason, final=is_worse)


def retained(evidence: Evidence, score: Linear) -> Interval:
    clean = evidence.above_floor(evidence.score(CLEAN))
    return ratio_interval(evidence.sample, evidence.above_floor(score), clean, evidence.error)


def _influence(evidence: Evidence, score: Linear) -> Influence:
    kept, clean = (evidence.above_floor(form) for form in (score, evidence.score(CLEAN)))
    return Influence.of_ratio(evidence.sample, kept, clean)


class Point(Spread):
    budget: float
    retention: Figure
    low: Figure
    high: Figure


class CurveDetails(EpisodeDetails):
    curve: list[Point] = []
    normalised_drop: Figure = None
    sensitivity: Figure = None
    """The slope of retention over budget."""
    running_minimum: Figure = None
    """The area under the lowest retention up to each budget."""

    @classmethod
    def of(cls, evidence: Evidence, adversary: Adversary, budgets: tuple[float, ...]) -> Self:
        def point(budget: float) -> Point:
            condition = adversary.at(budget)
            kept = retained(evidence, evidence.score(condition)) if budget else Interval(1, 1, 1)
            bounds = {"retention": kept.value, "low": kept.low, "high": kept.high}
            return Point.of(evidence.scores(condition), budget=budget, **bounds)

        curve = list(map(point, budgets))
        retention = np.array([each.retention for each in curve])
        slope = sensitivity(np.array(budgets), retention)
        return cls(curve=curve, normalised_drop=1 - retention[-1], sensitivity=slope)

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return percent(value, digits)

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        params = outcome.params
        kept = f"it kept {value} of its clean {score_name(params)}"
        mean = ", averaged from no threat up to that one (nAUC)" if "budgets" in params else ""
        return f"{circumstance(params)}, {kept}{mean}", "it must keep {}"

    def lines(self, outcome: Outcome) -> Iterator[str]:
        yield from super().lines(outcome)
        if points := [f"{number(x.mean)} at {budget_text(x.budget)}" for x in self.curve]:
            yield f"Mean {score_of(outcome)}: {', '.join(points)}"

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        yield from super().charts(outcome)
        if self.curve:
            yield Chart("Retention against budget", partial(self._draw, outcome))

    def _draw(self, outcome: Outcome, axes: Axes) -> None:
        rows = [(each.budget, each.retention, each.low, each.high) for each in self.curve]
        (budgets, retention, low, high), colour = np.array(rows, float).T, colour_of(outcome)
        axes.fill_between(budgets, low, high, alpha=0.15, color=colour, lw=0)
        axes.plot(budgets, retention, "o-", color=colour, markersize=3)
        if outcome.min and outcome.min > 0:  # that of `no_regression` is a margin
            label = "limit" if self.running_minimum is None else "limit on the average"
            axes.axhline(outcome.min, color="black", linestyle="--", linewidth=0.8, label=label)
            axes.legend(loc="lower left", frameon=False)
        axes.set(xlabel="budget", ylabel="retention", ylim=(min(0, *retention) - 0.05, None))
        ticks = budgets[np.diff(budgets, prepend=-np.inf) > budgets.max() / 8]
        axes.set_xticks(ticks, list(map(budget_text, ticks.tolist())))


def _read_retention(budget: float, adversary: Adversary, evidence: Evidence) -> Reading:
    score = evidence.score(adversary.at(budget))
    details = CurveDetails.of(evidence, adversary, (0, budget))
    interval, influence = retained(evidence, score), _influence(evidence, score)
    return Reading(interval, better_than_random(evidence), details, influence=influence)


def _read_nauc(budgets: tuple[float, ...], adversary: Adversary, evidence: Evidence) -> Reading:
    conditions, weights = [adversary.at(budget) for budget in budgets], trapezoid_weights(budgets)
    height = evidence.mix(zip(weights, conditions, strict=True))
    area, influence = retained(evidence, height), _influence(evidence, height)
    # An attacker may always spend less, so the curve's running minimum must clear the bound too.
    means = np.array([evidence.scores(condition).mean() for condition in conditions])
    cheapest = [conditions[index] for index in running_argmin(means)]
    least = retained(evidence, evidence.mix(zip(weights, cheapest, strict=True)))
    details = CurveDetails.of(evidence, adversary, budgets).having(running_minimum=least.value)
    note = ""
    if least.value < area.value - 0.005:
        note = (
            f"Retention rises with the budget in places. An attacker may spend less, so the area "
            f"under its running minimum, {least.value:.3g}, must clear the threshold too."
        )
    interval = replace(area, low=min(area.low, least.low))
    return Reading(interval, better_than_random(evidence), details, note, least, influence)


def refuse_retention(threshold: float) -> str | None:
    return "must be above 0, which total collapse meets" if threshold <= 0 else None


class _Kept(Attacked):
    DETAILS: ClassVar[type[Details]] = CurveDetails

    attack: AnyThreat


class Retention(_Kept, AtOneBudget):
    metric: Metric = "return"

    def refuse(self, threshold: float) -> str | None:
        return refuse_retention(threshold)

    def widest_change(self) -> float:
        return 1.0

    def plan(self, controller: Controller) -> Plan:
        (budget,) = self.strengths
        trials = tuple(
            Trial(
                adversary.name,
                (CLEAN, adversary.at(budget)),
                partial(_read_retention, budget, adversary),
            )
            for adversary in self.adversaries(controller)
        )
        return Plan(trials, self.metric, precheck=clean_above_floor)


class Nauc(_Kept):
    budgets: Curve
    metric: Metric = "return"

    @model_validator(mode="after")
    def _budgets_fit_the_attack(self) -> Self:
        for budget in self.budgets:
            self.attack.require_budget("budgets", budget)
        return self

    def refuse(self, threshold: float) -> str | None:
        collapse = trapezoid_weights(self.budgets)[0]
        if threshold > collapse + 1e-12:
            return None
        return (
            f"a controller that collapses at every budget above 0 scores {collapse:.3g} on these "
            "budgets and would pass; raise `min`, or add smaller budgets"
        )

    @property
    def strengths(self) -> list[float]:
        return list(self.budgets[1:])

    def widest_change(self) -> float:
        return 1 - trapezoid_weights(self.budgets)[0]

    def plan(self, controller: Controller) -> Plan:
        budgets = self.budgets
        trials = tuple(
            Trial(
                adversary.name,
                tuple(map(adversary.at, budgets)),
                partial(_read_nauc, budgets, adversary),
            )
            for adversary in self.adversaries(controller)
        )
        return Plan(trials, self.metric, precheck=clean_above_floor)
