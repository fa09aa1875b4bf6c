"""`signal`: a quantile, over episodes, of one number that sums up a signal in each."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, model_validator

from robustgate.checks.closed_loop import AtOneBudget
from robustgate.checks.details import MUST_BE, ByEpisode, Details, EpisodeDetails, Outcome, limit_of
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Plan, Reading
from robustgate.checks.wording import circumstance, in_unit, percent
from robustgate.config.base import KeyFault, Number, one_of
from robustgate.config.sampling import Sampling
from robustgate.envs.outcomes import Over, ViolationRule, summaries
from robustgate.evaluation.records import Condition
from robustgate.stats.intervals import Interval, quantile_interval
from robustgate.threats.goal import Goal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller

_SUMMARIES = {"max": "highest", "min": "lowest", "rms": "RMS", "last": "final"}
_LEAST_SHOWN = 0.9
"""With no `quantile`, the episodes must be enough to show this share within the bound."""
OPEN_END = 1e300
"""Stands for infinity among the stored numbers of episodes, since JSON has none."""


def _quantile(share: float) -> float:
    if not 0.5 <= share < 1:
        raise ValueError(
            f"is the share of episodes that must keep to the bound, be it `min` or `max`: at "
            f"least 0.5 and under 1, not {share:g}"
        )
    return share


class SignalDetails(EpisodeDetails):
    signal: str = "signal"
    unit: str = ""
    ending: str = "terminated"
    cut_short: int = 0
    """Episodes that terminated, and so counted as the worst."""
    shown: float | None = None
    """With no `quantile`: the share of all episodes that those played show to be no worse."""

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return in_unit(self.unit)(value, digits)

    def sentence(self, outcome: Outcome) -> str | None:
        if outcome.value is not None or not self.cut_short or (limit := limit_of(outcome)) is None:
            return super().sentence(outcome)
        side = "at most" if outcome.min is None else "at least"
        share = percent(outcome.params["quantile"]) if outcome.params["quantile"] else "all"
        return (
            f"{circumstance(outcome.params)}, it {self.ending} in {self.cut_short} of "
            f"{outcome.episodes} episodes, which counts against it; {self._subject} must be {side} "
            f"{self.quantity(outcome, limit, 6)} in {share} of them."
        )

    @property
    def _subject(self) -> str:
        over, _, name = self.signal.partition(" ")
        return f"its {_SUMMARIES.get(over, over)} {name}"

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        opening = f"{circumstance(outcome.params)}, {self._subject} was"
        reach = f"{value} or {'less' if outcome.min is None else 'more'}"
        if quantile := outcome.params["quantile"]:
            return f"{opening} {reach} in {percent(quantile)} of episodes", MUST_BE
        found = f"{opening} {value} in the worst of {outcome.episodes} episodes"
        if outcome.passed and self.shown:
            share = percent(math.floor(1000 * self.shown) / 1000)
            found += f", which shows that at least {share} of all episodes keep to the limit"
        return found, "it must be {} in every episode"

    def lead(self, check: str) -> str:
        return f"{self.signal} ({self.unit})" if self.unit else self.signal

    def lines(self, outcome: Outcome) -> Iterator[str]:
        yield from super().lines(outcome)
        if self.cut_short:
            yield f"{self.cut_short} episodes terminated, and count as the worst."


class Signal(AtOneBudget):
    DETAILS: ClassVar[type[Details]] = SignalDetails
    IS_A_COUNT: ClassVar[bool] = True

    signal: str
    over: Over | None = None
    """By default the extreme that the bound is about."""
    quantile: Annotated[Number, AfterValidator(_quantile)] | None = None
    """The share of episodes that must keep to the bound. By default every one must."""
    terminated: Annotated[str, one_of("choice", ("worst", "measured"))] = "worst"

    @property
    def BOUND(self) -> str:  # type: ignore[override]
        is_low = self.min is not None or (self.max is None and self.over == "min")
        return "min" if is_low else "max"

    @model_validator(mode="after")
    def _bound_is_meaningful(self) -> Self:
        if self.min is not None and self.max is not None:
            raise KeyFault("max", "takes `min` or `max`; for both, write two requirements")
        return self

    @property
    def _over(self) -> str:
        return self.over or self.BOUND

    def id_parts(self) -> list[str]:
        return [self.signal, self._over, *super().id_parts()]

    @property
    def _rule(self) -> ViolationRule:
        """With no bound, it is a rule that nothing breaks, which still names the signal."""
        below = -sys.float_info.max if self.threshold is None else self.min
        ends = self.terminated == "worst"
        return ViolationRule(
            signal=self.signal, over=self._over, above=self.max, below=below, terminated=ends
        )

    @property
    def goals(self) -> tuple[Goal, ...]:
        return super().goals if self.threshold is None else (Goal(violation=self._rule),)

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        return 1 - (self.quantile or _LEAST_SHOWN)

    def plan(self, controller: Controller) -> Plan:
        trials = tuple(
            replace(trial, read=partial(self._read, trial.name or "", trial.conditions[0]))
            for trial in self.trials(controller, partial(self._read, ""))
        )
        return Plan(trials, needs_random=False, rule=self._rule)

    def _read(self, trial: str, condition: Condition, evidence: Evidence) -> Reading:
        records, sign = evidence.records[condition], 1 if self.BOUND == "max" else -1
        is_cut = np.array([x.terminated and self.terminated == "worst" for x in records])
        badness = np.where(is_cut, math.inf, sign * summaries(self.signal, self._over, records))
        shown = (1 - evidence.sampling.confidence) ** (1 / len(records))
        if self.quantile:
            errors = evidence.errors_of_a_count(1 - self.quantile)
            to_pass, to_fail = (quantile_interval(badness, self.quantile, x) for x in errors)
            bounds = Interval(to_pass.value, to_fail.low, to_pass.high)
        else:  # any look can fail it, but only the last can pass it, and so has the whole error
            worst, is_enough = float(badness.max()), evidence.is_last and shown >= _LEAST_SHOWN
            bounds = Interval(worst, worst, worst if is_enough else math.inf)
        if condition in evidence.exact:
            bounds = Interval(bounds.value, bounds.value, bounds.value)
        low, high = sorted((sign * bounds.low, sign * bounds.high))
        cut_short = 1 if condition in evidence.exact and is_cut.any() else int(is_cut.sum())
        note = (
            f"too many episodes terminated for {self.signal} to have a value. If they end well, "
            "as a landing does, set `terminated: measured`."
        )
        if not (cut_short and bounds.value == math.inf):
            note = ""
        details = SignalDetails(signal=f"{self._over} {self.signal}", cut_short=cut_short)
        values = (sign * badness).clip(-OPEN_END, OPEN_END).tolist()
        ends = (values[0], values[0]) if condition in evidence.exact else (-OPEN_END, OPEN_END)
        details = details.having(
            by_episode={trial: ByEpisode(values=values, lowest=ends[0], highest=ends[1])}
        )
        if not self.quantile and condition not in evidence.exact:
            details = details.having(shown=shown)
        return Reading(
            Interval(sign * bounds.value, low, high),
            details=details,
            note=note,
            culprits=badness == badness.max(),
        )


class ComparedSignal(Signal):
    """Inside `no_regression`, where no bound says which side is bad.

    The worst of a sample has no confidence bound, so it always has a quantile.
    """

    quantile: Annotated[Number, AfterValidator(_quantile)] = _LEAST_SHOWN
    worse: Annotated[str, one_of("side", ("higher", "lower"))] | None = None

    @property
    def BOUND(self) -> str:  # type: ignore[override]
        is_low = self.worse == "lower" if self.worse else self.over == "min"
        return "min" if is_low else "max"

    @model_validator(mode="after")
    def _can_be_compared(self) -> Self:
        if self.over in ("mean", "last") and not self.worse:
            raise KeyFault("over", "say which way is bad: add `worse: higher` or `worse: lower`")
        if self.attack and self.attack.training_steps(has_pixels=False):
            raise KeyFault(
                "attack",
                "trains against a limit, and a comparison of signals has none. Compare the "
                "`violation_rate` of a limit on the signal.",
            )
        return self

    def params(self) -> dict[str, Any]:
        worse = "lower" if self.BOUND == "min" else "higher"
        return super().params() | {"over": self._over, "worse": worse}
