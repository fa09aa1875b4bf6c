"""A victim's records as tidy rows: one an episode, and one for each point of a curve."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Adversary
from robustgate.checks.ratios import clean_above_floor, retained
from robustgate.checks.returns import Spread
from robustgate.config.sampling import Sampling
from robustgate.core.errors import GateError
from robustgate.envs.outcomes import success_flag, successes, violations
from robustgate.envs.settings import SuccessRule
from robustgate.evaluation.records import CLEAN, RANDOM, STILL, Condition, EpisodeRecord, Records
from robustgate.stats.curves import sensitivity, trapezoid_weights
from robustgate.stats.intervals import Linear, clear_sign, cvar
from robustgate.tools.sweep.settings import Curve, Grid

Row = dict[str, Any]

_ERROR = 0.025  # each side of a 95% interval
_RATIOS = (
    *("retention", "normalised_drop", "nauc", "nauc_low", "nauc_high", "sensitivity"),
    *("defense_cost", "defense_recovery", "relative_gain", "adaptive_gap", "useless_retention"),
)


@dataclass
class Findings:
    """What has been measured of one victim so far."""

    name: str
    grid: Grid
    sampling: Sampling
    success: SuccessRule
    curves: list[Curve]
    by_seed: dict[int, Records] = field(default_factory=dict)
    doubts: dict[Curve, str] = field(default_factory=dict)
    """Why the gate would call a finished curve `unreliable`, or nothing."""

    def curves_ended_by(self, condition: Condition, measured: Records) -> Iterator[Curve]:
        for curve in self.curves:
            points = set(map(curve.adversary.at, self.grid.budgets))
            if condition in points and points <= measured.keys():
                yield curve

    def episode_rows(self) -> Iterator[Row]:
        for curve in self.curves:
            for budget in self.grid.budgets:
                for seed, records in self.by_seed.items():
                    rows = records.get(curve.adversary.at(budget), [])
                    at = {"victim": self.name, **curve.columns(), "budget": budget, "seed": seed}
                    for index, row in enumerate(self._episodes(rows)):
                        yield {**at, "episode": index, **row}

    def _episodes(self, records: list[EpisodeRecord]) -> Iterator[Row]:
        outcomes = self._outcomes(records) if records else {}
        for index, record in enumerate(records):
            yield {
                "reset_seed": record.seed,
                "return": record.total_reward,
                "steps": record.steps,
                "attacked_steps": record.changed_steps,
                "blind_steps": record.blind_steps,
                "terminated": record.terminated,
                **{
                    key: None if each is None else bool(each[index])
                    for key, each in outcomes.items()
                },
            }

    def _outcomes(self, records: list[EpisodeRecord]) -> dict[str, np.ndarray | None]:
        rule, succeeded = self.grid.violation, None
        with suppress(GateError):  # many tasks have no notion of success
            succeeded = successes(self.success, success_flag(self.success, records), records)
        return {"success": succeeded, "violation": violations(rule, records) if rule else None}

    def _pooled(self, conditions: list[Condition]) -> Records | None:
        runs = self.by_seed.values()
        if not all(condition in records for condition in conditions for records in runs):
            return None
        return {each: [row for records in runs for row in records[each]] for each in conditions}

    def summary_rows(self) -> Iterator[Row]:
        """Only of finished curves, with the seeds pooled."""
        for curve in self.curves:
            rivals = [curve.adversary, curve.undefended()]
            if curve.attacker == "adaptive":
                rivals.append(curve.oblivious())
            needed = [each.at(budget) for each in rivals for budget in self.grid.budgets]
            if records := self._pooled([*needed, RANDOM, STILL]):
                yield from self._points(curve, records)

    def _points(self, curve: Curve, records: Records) -> Iterator[Row]:
        own = [row.total_reward for each in records if not each.stand_in for row in records[each]]
        evidence = Evidence(records, self.sampling, self.success, "return", _ERROR, min(own))
        has_ratios = clean_above_floor(evidence) is None
        whole = self._of_whole_curve(curve, evidence) if has_ratios else {}
        for budget in self.grid.budgets:
            condition = curve.adversary.at(budget)
            rows, returns = records[condition], evidence.scores(condition)
            row = {"victim": self.name, **curve.columns(), "budget": budget, "episodes": len(rows)}
            row |= {**Spread.of(returns).to_dict(), "cvar": cvar(returns, self.grid.alpha)}
            for key, each in self._outcomes(rows).items():
                row[f"{key}_rate"] = None if each is None else each.mean()
            steps = sum(record.steps for record in rows)
            row["attacked_share"] = sum(record.changed_steps for record in rows) / steps
            row["blind_share"] = sum(record.blind_steps for record in rows) / steps
            row |= dict.fromkeys(_RATIOS) | whole
            if has_ratios:
                kept = _retention(evidence, evidence.score(condition))
                row |= {"retention": kept, "normalised_drop": 1 - kept}
                useless = (evidence.score(control) for control in (RANDOM, STILL))
                row["useless_retention"] = max(_retention(evidence, score) for score in useless)
            yield row | {"unreliable": self.doubts[curve]}

    def _of_whole_curve(self, curve: Curve, evidence: Evidence) -> Row:
        budgets, own = self.grid.budgets, curve.adversary

        def height(adversary: Adversary) -> Linear:
            conditions = map(adversary.at, budgets)
            return evidence.mix(zip(trapezoid_weights(budgets), conditions, strict=True))

        area = retained(evidence, height(own))
        points = [_retention(evidence, evidence.score(own.at(budget))) for budget in budgets]
        row: Row = {"nauc": area.value, "nauc_low": area.low, "nauc_high": area.high}
        row["sensitivity"] = sensitivity(np.array(budgets), np.array(points))
        if not own.defense:
            return row
        judged, bare = area.value, _retention(evidence, height(curve.undefended()))
        if curve.attacker == "adaptive":
            oblivious = _retention(evidence, height(curve.oblivious()))
            judged = min(judged, oblivious)
            row["adaptive_gap"] = oblivious - judged
        harm = evidence.score(CLEAN).minus(1.0, height(curve.undefended())).each(evidence.sample)
        if clear_sign(harm, _ERROR) > 0 and bare < 1:
            row["defense_recovery"] = (judged - bare) / (1 - bare)
        gain = judged / bare - 1 if bare > 0 else None
        return row | {"defense_cost": 1 - points[0], "relative_gain": gain}


def _retention(evidence: Evidence, score: Linear) -> float:
    kept, clean = (evidence.above_floor(form) for form in (score, evidence.score(CLEAN)))
    return kept.mean(evidence.sample) / clean.mean(evidence.sample)
