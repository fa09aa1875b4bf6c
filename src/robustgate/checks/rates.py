"""`success_rate` and `violation_rate`, with exact binomial bounds."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from robustgate.checks.closed_loop import AtOneBudget
from robustgate.checks.details import Details, EpisodeDetails, Outcome
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Plan, Reading
from robustgate.checks.wording import Params, circumstance, in_unit, percent
from robustgate.config.sampling import Sampling
from robustgate.envs.outcomes import ViolationRule, violations
from robustgate.evaluation.records import Condition
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import Interval, rate_interval
from robustgate.threats.goal import Goal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller


class RateDetails(EpisodeDetails):
    events: int = 0
    ending: str = "terminated"
    """What the simulator calls a termination."""
    unit: str = ""
    """Of the signal in a violation rule."""

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return percent(value, digits)

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        rule, worst = (
            outcome.params.get("violation"),
            self.objectives.get(self.worst_objective or ""),
        )
        total = worst.episodes if worst else outcome.episodes
        is_count = total and abs(self.events / total - (outcome.value or 0)) < 1e-9
        often = (
            f"{self.events} of {total} episodes ({value})" if is_count else f"{value} of episodes"
        )
        what = event_text(rule, self.ending, self.unit) if rule else "it succeeded"
        return f"{circumstance(outcome.params)}, {what} in {often}", "{} may" if rule else "{} must"


def event_text(rule: Params, ending: str, unit: str) -> str:
    """What a violation is, as something that happened."""
    signal = f"its {rule.get('over') or ''} {rule.get('signal')}".replace("  ", " ")
    events = [
        f"{signal} went {side} {in_unit(unit)(rule[side], 6)}"
        for side in ("above", "below")
        if rule.get(side) is not None
    ]
    if rule.get("terminated"):
        events.append(f"it {ending}")
    if flag := rule.get("info"):
        events.append(f"it raised the flag {flag}")
    if rule.get("reward_below") is not None:
        events.append(f"a step's reward was under {rule['reward_below']:g}")
    return " or ".join(events)


class Rate(AtOneBudget):
    """The share of episodes in which something happens."""

    DETAILS: ClassVar[type[Details]] = RateDetails
    IS_A_COUNT: ClassVar[bool] = True
    METRIC: ClassVar[str] = "return"

    def events(self, evidence: Evidence, condition: Condition) -> np.ndarray:
        """For each episode, whether it happened."""
        raise NotImplementedError

    def refuse(self, threshold: float) -> str | None:
        if 0 < threshold < 1:
            return None
        return (
            f"must lie strictly between 0 and 1, not {threshold:g}: write a share such as 0.05 or "
            "5%. No number of episodes can show a rate of exactly 0 or 1"
        )

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (Goal(metric=self.METRIC),)

    def widest_change(self) -> float:
        return 1.0

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        return threshold if self.BOUND == "max" else 1 - threshold

    def _interval(self, events: int, episodes: int, evidence: Evidence) -> Interval:
        below = above = evidence.error
        if self.max is not None:
            above, below = evidence.errors_of_a_count(self.max)
        elif self.min is not None:
            below, above = evidence.errors_of_a_count(1 - self.min)
        high = rate_interval(events, episodes, above).high
        return replace(rate_interval(events, episodes, below), high=high)

    def plan(self, controller: Controller) -> Plan:
        def read(condition: Condition, evidence: Evidence) -> Reading:
            happened = self.events(evidence, condition)
            count = int(happened.sum())
            return Reading(
                self._interval(count, len(happened), evidence),
                details=RateDetails(events=count),
                influence=Influence(happened.astype(float), 0.0, 1.0),
                culprits=happened.astype(bool) == (self.BOUND == "max"),
            )

        return Plan(self.trials(controller, read), self.METRIC, needs_random=False)


class SuccessRate(Rate):
    METRIC: ClassVar[str] = "success"

    def events(self, evidence: Evidence, condition: Condition) -> np.ndarray:
        return evidence.scores(condition)


class ViolationRate(Rate):
    BOUND: ClassVar[str] = "max"

    violation: ViolationRule

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (Goal(violation=self.violation),)

    def plan(self, controller: Controller) -> Plan:
        return replace(super().plan(controller), rule=self.violation)

    def events(self, evidence: Evidence, condition: Condition) -> np.ndarray:
        return violations(self.violation, evidence.records[condition])
