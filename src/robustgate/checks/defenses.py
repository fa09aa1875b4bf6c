"""`defense_cost`, `defense_recovery` and `adaptive_gap`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from robustgate.checks.base import ClosedLoop, Workload
from robustgate.checks.closed_loop import Attacked, Curve, Metric
from robustgate.checks.details import Chart, Details, EpisodeDetails, Figure, Outcome, score_of
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Adversary, Obstacle, Plan, Reading, Trial
from robustgate.checks.ratios import better_than_random, clean_above_floor
from robustgate.checks.wording import Params, circumstance, percent, score_name
from robustgate.config.base import KeyFault, Positive, one_of
from robustgate.config.defense import ATTACKERS, Chain, chain_label, chain_params
from robustgate.core.errors import number
from robustgate.evaluation.records import CLEAN, Condition
from robustgate.stats.curves import trapezoid_weights
from robustgate.stats.decision import Verdict
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import Interval, Linear, clear_sign, ratio_interval
from robustgate.threats.model import AnyThreat

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from robustgate.policy.controller import Controller


def defense_clauses(check: str, params: Params, value: str, whole: str) -> tuple[str, str]:
    """For controllers and for scenes. `whole` is what the value is a share of."""
    defense = params["defense"]
    defense = f"the defense {defense['name'] if isinstance(defense, dict) else defense}"
    if check == "defense_cost":
        return f"{defense} cost {value} of {whole}", "it may cost {}"
    if check == "adaptive_gap":
        return (
            f"knowing of {defense} let the attacker take a further {value} of {whole}",
            "{} is allowed",
        )
    knows = "does not know" if params.get("attacker") == "oblivious" else "knows"
    found = f"{defense} won back {value} of the loss to an attacker who {knows} of it"
    return found, "it must win back {}"


class DefenseDetails(EpisodeDetails):
    means: dict[str, Figure] = {}
    """The score under each attacker that the value compares."""
    relative_gain: Figure = None

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return percent(value, digits)

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        params, whole = outcome.params, f"its clean {score_name(outcome.params)}"
        found, required = defense_clauses(outcome.check, params, value, whole)
        mean = ", averaged from no threat up to that one" if params.get("budgets") else ""
        return f"{circumstance(params)}, {found}{mean}", required

    def lines(self, outcome: Outcome) -> Iterator[str]:
        yield from super().lines(outcome)
        if values := [f"{name} {number(each)}" for name, each in self.means.items()]:
            yield f"Mean {score_of(outcome)}: {', '.join(values)}"

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        yield from super().charts(outcome)
        if self.means:
            yield Chart("With and without the defense", partial(self._draw, outcome))

    def _draw(self, outcome: Outcome, axes: Axes) -> None:
        known = {"clean": "#8c959f", "attacked": "#57606a", "oblivious": "#54aeff"}
        colours = [known.get(name, "#0550ae") for name in self.means]
        heights = np.array(list(self.means.values()), float)
        axes.bar_label(axes.bar(list(self.means), heights, color=colours), fmt="%.3g")
        axes.margins(y=0.12)
        axes.set_ylabel(f"mean {score_of(outcome)}")


@dataclass(frozen=True)
class _Curves:
    """Several attackers over the same budgets. R is the mean height of the lowest one's curve."""

    attackers: Sequence[Adversary]
    weights: dict[float, float]

    @property
    def conditions(self) -> list[Condition]:
        return [adversary.at(budget) for adversary in self.attackers for budget in self.weights]

    def heights(self, evidence: Evidence) -> dict[str | None, Linear]:
        """Lowest first."""
        forms = {
            adversary.name: evidence.mix(
                (weight, adversary.at(at)) for at, weight in self.weights.items()
            )
            for adversary in self.attackers
        }
        return dict(sorted(forms.items(), key=lambda item: item[1].mean(evidence.sample)))

    def lowest(self, evidence: Evidence) -> Linear:
        return next(iter(self.heights(evidence).values()))


def _headroom(evidence: Evidence) -> Linear:
    return evidence.above_floor(evidence.score(CLEAN))


def _means(evidence: Evidence, **forms: Linear) -> dict[str, float]:
    return {name: form.mean(evidence.sample) for name, form in forms.items()}


def _all_and_any(
    evidence: Evidence, grid: list[list[tuple[Linear, Linear]]]
) -> tuple[float, float]:
    """Bounds on the least over rows of the greatest over columns of a ratio.

    A claim about every row needs no correction. One that rests on a column, or a row, picked after
    seeing the data splits its error among those it could have picked.
    """
    rows, columns, sample = len(grid), len(grid[0]), evidence.sample

    def bounds(error: float) -> list[list[Interval]]:
        return [[ratio_interval(sample, *ratio, error) for ratio in row] for row in grid]

    low = min(max(interval.low for interval in row) for row in bounds(evidence.error / columns))
    return low, min(max(interval.high for interval in row) for row in bounds(evidence.error / rows))


def _read_recovery(bare: _Curves, defended: _Curves, evidence: Evidence) -> Reading:
    sample, clean = evidence.sample, evidence.score(CLEAN)
    attacked, saved = bare.lowest(evidence), defended.lowest(evidence)
    means = _means(evidence, clean=clean, attacked=attacked, defended=saved)
    harmful = [
        form
        for form in bare.heights(evidence).values()
        if clear_sign(clean.minus(1.0, form).each(sample), evidence.error / len(bare.attackers)) > 0
        and clean.minus(1.0, form).mean(sample) > 1e-6 * _headroom(evidence).mean(sample)
    ]
    if not harmful:
        threat = bare.attackers[0].attack
        assert threat is not None
        reason = (
            f"recovery has no value: the {threat.noun()} did no clear harm (clean "
            f"{means['clean']:.4g}, under it {means['attacked']:.4g}). Raise the "
            f"{threat.level_noun()}, or require `retention` instead."
        )
        return Reading(None, Obstacle(Verdict.ERROR, reason, final=False))
    grid = [
        [(kept.minus(1.0, hurt), clean.minus(1.0, hurt)) for hurt in harmful]
        for kept in defended.heights(evidence).values()
    ]
    value = (means["defended"] - means["attacked"]) / (means["clean"] - means["attacked"])
    left = evidence.above_floor(attacked).mean(sample)
    details = DefenseDetails(
        worst_objective=next(iter(defended.heights(evidence))),
        means=dict(means),
        relative_gain=(means["defended"] - means["attacked"]) / left if left > 0 else None,
    )
    interval = Interval(value, *_all_and_any(evidence, grid))
    influence = Influence.of_ratio(sample, saved.minus(1.0, attacked), clean.minus(1.0, attacked))
    return Reading(interval, better_than_random(evidence), details, influence=influence)


def _read_gap(oblivious: _Curves, everyone: _Curves, evidence: Evidence) -> Reading:
    unaware, headroom = oblivious.heights(evidence), _headroom(evidence)
    aware = [form for name, form in everyone.heights(evidence).items() if name not in unaware]
    # Minus the gap has the form that `_all_and_any` bounds.
    grid = [[(low.minus(1.0, high), headroom) for high in unaware.values()] for low in aware]
    low, high = _all_and_any(evidence, grid) if grid else (0.0, 0.0)
    means = _means(
        evidence,
        clean=evidence.score(CLEAN),
        oblivious=oblivious.lowest(evidence),
        adaptive=everyone.lowest(evidence),
    )
    value = (means["oblivious"] - means["adaptive"]) / headroom.mean(evidence.sample)
    worst = next(iter(everyone.heights(evidence)))
    details = DefenseDetails(worst_objective=worst, means=dict(means))
    # A defense that wrecks the controller leaves nothing to lose, and so has no gap.
    defended = oblivious.attackers[0].at(0)
    obstacle = better_than_random(evidence) or better_than_random(evidence, defended)
    gap = oblivious.lowest(evidence).minus(1.0, everyone.lowest(evidence))
    influence = Influence.of_ratio(evidence.sample, gap, headroom)
    interval = Interval(value, max(0.0, -high), max(0.0, -low))
    return Reading(interval, obstacle, details, influence=influence)


def _refuse_share(threshold: float, hollow: str) -> str | None:
    return None if 0 < threshold < 1 else f"must lie strictly between 0 and 1: {hollow}"


class DefenseCost(ClosedLoop):
    DETAILS: ClassVar[type[Details]] = DefenseDetails
    BOUND: ClassVar[str] = "max"

    defense: Chain
    metric: Metric = "return"

    def refuse(self, threshold: float) -> str | None:
        return "must be below 1, which total collapse meets" if threshold >= 1 else None

    def id_parts(self) -> list[str]:
        return [chain_label(self.defense)]

    def params(self) -> dict[str, Any]:
        return super().params() | chain_params(self.defense)

    def widest_change(self) -> float:
        return 1.0

    def plan(self, controller: Controller) -> Plan:
        def read(evidence: Evidence) -> Reading:
            clean, kept = evidence.score(CLEAN), evidence.score(defended)
            ratio = evidence.sample, clean.minus(1.0, kept), _headroom(evidence)
            return Reading(
                ratio_interval(*ratio, evidence.error),
                better_than_random(evidence),
                DefenseDetails(means=dict(_means(evidence, clean=clean, defended=kept))),
                influence=Influence.of_ratio(*ratio),
            )

        defended = Condition(defense=self.defense)
        trial = Trial(None, (CLEAN, defended), read)
        return Plan((trial,), self.metric, precheck=clean_above_floor)


class Defended(Attacked):
    DETAILS: ClassVar[type[Details]] = DefenseDetails

    attack: AnyThreat
    defense: Chain
    budget: Positive | None = None
    budgets: Curve | None = None
    metric: Metric = "return"

    @model_validator(mode="after")
    def _one_kind_of_budget(self) -> Self:
        if (self.budget is None) == (self.budgets is None):
            raise KeyFault("budget", f"{self.check} takes either `budget` or `budgets`")
        for budget in self.weights:
            self.attack.require_budget("budget" if self.budget else "budgets", budget)
        return self

    @property
    def weights(self) -> dict[float, float]:
        """Each budget's share of a return."""
        if self.budgets is None:
            return {self.budget or 0.0: 1.0}
        return dict(zip(self.budgets, trapezoid_weights(self.budgets), strict=True))

    def id_parts(self) -> list[str]:
        budget = [f"{self.budget:.4g}"] if self.budget else []
        return [chain_label(self.defense), *super().id_parts(), *budget]

    def params(self) -> dict[str, Any]:
        return super().params() | chain_params(self.defense)

    def widest_change(self) -> float:
        return 1.0

    @property
    def strengths(self) -> list[float]:
        return list(filter(None, self.weights))

    def workload(self, has_pixels: bool) -> Workload:
        """The attacker is bare, oblivious or adaptive, and the first two share their training."""
        bare = super().workload(has_pixels)
        return Workload(3 * bare.conditions, 2 * bare.training_steps)

    def curves(self, controller: Controller) -> tuple[_Curves, _Curves]:
        """Of the oblivious attackers, and of those together with the adaptive ones."""
        everyone = self.adversaries(controller, self.defense)
        oblivious = [adversary for adversary in everyone if adversary.is_oblivious]
        return _Curves(oblivious, self.weights), _Curves(everyone, self.weights)


class DefenseRecovery(Defended):
    attacker: Annotated[str, one_of("attacker", ATTACKERS)] = "adaptive"

    def refuse(self, threshold: float) -> str | None:
        return _refuse_share(threshold, "no defense at all recovers 0, and a perfect one 1")

    def id_parts(self) -> list[str]:
        return super().id_parts() + (["oblivious"] if self.attacker == "oblivious" else [])

    def plan(self, controller: Controller) -> Plan:
        bare = _Curves(self.adversaries(controller), self.weights)
        oblivious, everyone = self.curves(controller)
        defended = oblivious if self.attacker == "oblivious" else everyone
        conditions = (CLEAN, *bare.conditions, *defended.conditions)
        trial = Trial(None, conditions, partial(_read_recovery, bare, defended))
        return Plan((trial,), self.metric, precheck=clean_above_floor)


class AdaptiveGap(Defended):
    BOUND: ClassVar[str] = "max"

    @model_validator(mode="after")
    def _attacker_can_adapt(self) -> Self:
        self.attack.require_adaptive()
        return self

    def refuse(self, threshold: float) -> str | None:
        widest = 1 - self.weights.get(0.0, 0.0)
        if threshold >= widest:
            return f"must be below {widest:.3g}, the gap of protection that vanishes entirely"
        return _refuse_share(threshold, "no number of episodes can show a gap of exactly 0")

    def plan(self, controller: Controller) -> Plan:
        oblivious, everyone = self.curves(controller)
        conditions = (CLEAN, Condition(defense=self.defense), *everyone.conditions)
        trial = Trial(None, conditions, partial(_read_gap, oblivious, everyone))
        return Plan((trial,), self.metric, precheck=clean_above_floor)
