"""`clean_return` and `cvar`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from robustgate.checks.base import ClosedLoop
from robustgate.checks.closed_loop import AtOneBudget, Metric
from robustgate.checks.details import (
    MUST_BE,
    Details,
    EpisodeDetails,
    Figure,
    Outcome,
    Stored,
    score_of,
)
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Plan, Reading, Trial
from robustgate.checks.wording import circumstance, figure, percent, score_name
from robustgate.config.base import Share
from robustgate.config.sampling import Sampling
from robustgate.evaluation.records import CLEAN, Condition
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import cvar_interval, mean_interval
from robustgate.threats.goal import Goal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller


class Spread(Stored):
    mean: Figure = None
    median: Figure = None
    percentile_5: Figure = None
    lowest: Figure = None

    @classmethod
    def of(cls, scores: np.ndarray, **others: object) -> Self:
        spread = scores.mean(), np.median(scores), np.percentile(scores, 5), scores.min()
        return cls.model_validate(dict(zip(Spread.model_fields, spread, strict=True)) | others)


class ReturnDetails(EpisodeDetails, Spread):
    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return (percent if score_of(outcome) == "success" else figure)(value, digits)

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        params, score = outcome.params, score_name(outcome.params)
        tail = f" in the worst {percent(params['alpha'])} of episodes" if "alpha" in params else ""
        return f"{circumstance(params)}, its mean {score}{tail} was {value}", MUST_BE


def _bad_share(metric: str, tail: float, threshold: float, sampling: Sampling) -> float | None:
    """That breaks a bound on the mean of the lowest `tail` of scores."""
    if metric == "success":
        return tail * (1 - threshold) if threshold > 0 else None
    declared = sampling.floor if sampling.worst_return is None else sampling.worst_return
    worst = declared if metric == "return" else 0.0
    return tail if worst != "random" and threshold > worst else None


class CleanReturn(ClosedLoop):
    DETAILS: ClassVar[type[Details]] = ReturnDetails

    metric: Metric = "return"

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        return _bad_share(self.metric, 1.0, threshold, sampling)

    def plan(self, controller: Controller) -> Plan:
        def read(evidence: Evidence) -> Reading:
            sample, score = evidence.sample, evidence.score(CLEAN)
            return Reading(
                mean_interval(sample, score, evidence.error),
                details=ReturnDetails.of(evidence.scores(CLEAN)),
                influence=Influence.of_mean(sample, score),
            )

        return Plan((Trial(None, (CLEAN,), read),), self.metric)


class Cvar(AtOneBudget):
    DETAILS: ClassVar[type[Details]] = ReturnDetails

    alpha: Share = 0.1
    metric: Metric = "return"

    @property
    def goals(self) -> tuple[Goal, ...]:
        """What lowers the mean most may spare the tail, and the tail alone is a sparse teacher."""
        tails = dict.fromkeys([1.0, 1.0 if self.metric == "success" else self.alpha])
        return tuple(Goal(metric=self.metric, tail=each) for each in tails)

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        return _bad_share(self.metric, self.alpha, threshold, sampling)

    def plan(self, controller: Controller) -> Plan:
        def read(condition: Condition, evidence: Evidence) -> Reading:
            returns = evidence.scores(condition)
            return Reading(
                cvar_interval(returns, self.alpha, evidence.worst, evidence.error),
                details=ReturnDetails.of(returns),
                influence=Influence.of_cvar(returns, self.alpha, evidence.worst),
            )

        return Plan(self.trials(controller, read), self.metric)
