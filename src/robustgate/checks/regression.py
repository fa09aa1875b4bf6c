"""`no_regression`: a paired test that the candidate is no worse than a baseline, by a margin."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo, model_validator

from robustgate.checks.base import CHECKS, ClosedLoop, Finding, Requirement, Setup
from robustgate.checks.bracket import BracketDetails
from robustgate.checks.bracket_regression import against_bracket, bracket_of_baseline
from robustgate.checks.breaking_point import BreakingPoint
from robustgate.checks.caveats import hull
from robustgate.checks.closed_loop import closed_loop_checks
from robustgate.checks.details import (
    ByEpisode,
    Chart,
    Details,
    EpisodeDetails,
    Figure,
    Outcome,
    Stored,
)
from robustgate.checks.judge import measure, require_runnable
from robustgate.checks.looks import Judged, Look, take_looks
from robustgate.checks.signal import OPEN_END, ComparedSignal
from robustgate.config.base import FilePath, KeyFault, Positive
from robustgate.core.errors import GateError, shown, unknown
from robustgate.core.registry import canonical
from robustgate.stats.decision import Verdict, decide, episodes_needed
from robustgate.stats.influence import Influence, improvement, low_quantile, quantile_improvement
from robustgate.stats.intervals import Interval

if TYPE_CHECKING:
    from robustgate.checks.baselines import Baseline, LiveBaseline, StoredBaseline
    from robustgate.evaluation.runner import Runner


class Measured(Stored):
    check: str
    params: dict[str, object]


class _AsMeasured:
    """An outcome with some of its facts replaced."""

    def __init__(self, outcome: Outcome, **facts: object) -> None:
        self._outcome, self._facts = outcome, facts

    def __getattr__(self, name: str) -> Any:
        return self._facts[name] if name in self._facts else getattr(self._outcome, name)


class RegressionDetails(EpisodeDetails):
    """With the details of the check that was measured."""

    measured: Measured | None = None
    candidate: Figure = None
    baseline: Figure = None

    def _of_measured(self) -> Details:
        model = self.measured and CHECKS.get(self.measured.check)
        return (model.DETAILS if model else EpisodeDetails).model_validate(self.to_dict())

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        text = self._of_measured().quantity(outcome, value, digits)
        return text.replace("%", " points")

    def scores(self, outcome: Outcome) -> tuple[str, str]:
        """Of the baseline and of the candidate."""
        said = partial(self._of_measured().quantity, outcome)
        return said(self.baseline or 0.0), said(self.candidate or 0.0)

    def sentence(self, outcome: Outcome) -> str | None:
        if outcome.value is None or not self.measured or self.candidate is None:
            return super().sentence(outcome)
        side = (
            {"min": 0.0 if outcome.params["worse"] == "lower" else None}
            if "worse" in outcome.params
            else {}
        )
        own = _AsMeasured(outcome, check=self.measured.check, value=self.candidate, **side)
        baseline, candidate = self.scores(outcome)
        found, _ = self._of_measured().clauses(own, candidate)
        change = self.beside(outcome, abs(outcome.value), outcome.min and -outcome.min)
        way = "worse" if outcome.value < 0 else "better"
        said = f"{found}, which is {change} {way} than the baseline's {baseline}"
        if outcome.min is None:
            return f"{said}."
        return f"{said}; it may be at most {self.quantity(outcome, -outcome.min, 6)} worse."

    def lines(self, outcome: Outcome) -> Iterator[str]:
        return self._of_measured().lines(outcome)

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        return self._of_measured().charts(outcome)


_OWN_KEYS = ("check", "baseline", "baseline_victim", "margin", "min", "max")


def comparable_checks() -> dict[str, type[Requirement]]:
    return {**closed_loop_checks(), "signal": ComparedSignal, "breaking_point": BreakingPoint}


def _measured(data: Mapping[str, Any], info: ValidationInfo) -> Requirement:
    return comparable_checks()[data["check"]].model_validate(data, context=info.context)


class NoRegression(Requirement):
    """Its value is the candidate's improvement, which must not fall below minus the margin."""

    DETAILS: ClassVar[type[Details]] = RegressionDetails
    BOUND: ClassVar[str] = "margin"
    TAKES_ENV: ClassVar[bool] = True
    SEVERITIES: ClassVar[tuple[str, ...]] = ("budget", "budgets", "range", "levels")

    baseline: FilePath
    baseline_victim: str | None = None
    margin: Positive | None = None
    measured: Annotated[SerializeAsAny[Requirement], BeforeValidator(_measured)]

    @classmethod
    def expand(cls, data: Any) -> Any:
        """`metric` names a check, and the keys that are not ours are that check's."""
        inner = {key: value for key, value in data.items() if key not in _OWN_KEYS}
        name = canonical(str(inner.pop("metric", "nothing")))
        if name not in comparable_checks():
            raise KeyFault("metric", unknown("metric", name, comparable_checks()))
        if "score" in inner:
            inner["metric"] = inner.pop("score")
        own = {key: value for key, value in data.items() if key in _OWN_KEYS}
        return {**own, "measured": {**inner, "check": name}}

    @property
    def threshold(self) -> float | None:
        return None if self.margin is None else -self.margin

    @property
    def bounds(self) -> dict[str, float | None]:
        return {"min": self.threshold, "max": None}

    @model_validator(mode="after")
    def _bound_is_meaningful(self) -> Self:
        for key in sorted(self.model_fields_set & {"min", "max"}):
            raise KeyFault(key, "no_regression takes `margin`: how much worse is tolerable")
        if (self.margin or 0) >= (widest := _widest_change(self.measured)):
            raise KeyFault("margin", f"must be below {widest:.3g}, which total collapse meets")
        if not self.baseline.is_file():
            raise KeyFault("baseline", f"expected a victim file or results.json: {self.baseline}")
        return self

    def id_parts(self) -> list[str]:
        return [self.measured.check, *self.measured.id_parts()]

    def params(self) -> dict[str, Any]:
        inner = {"score" if k == "metric" else k: v for k, v in self.measured.params().items()}
        own = {"baseline": str(self.baseline), "margin": self.margin, "metric": self.measured.check}
        return own | inner

    @property
    def _is_stored(self) -> bool:
        return self.baseline.suffix.lower() == ".json"

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        """A baseline that is a victim is measured too."""
        return self.measured.parts(has_pixels) * (1 if self._is_stored else 2)

    def main_part(self) -> ClosedLoop | None:
        return self.measured.main_part()

    def evaluate(self, setup: Setup) -> Judged:
        runner = setup.runner()
        baseline = self._baseline(setup, runner)
        for part in baseline.measured.parts(bool(runner.shipped.sensors.images)):
            require_runnable(part, runner)
        if isinstance(baseline.measured, BreakingPoint):
            return _against_bracket(self, baseline.measured, setup, baseline)
        return _against(self, runner, baseline)

    def _baseline(self, setup: Setup, runner: Runner) -> LiveBaseline | StoredBaseline:
        from robustgate.checks.baselines import LiveBaseline, StoredBaseline, nearest

        if not self._is_stored:
            return LiveBaseline.beside(runner, self.measured, setup.runner_of(self.baseline))
        checks, file = setup.stored_results(self.baseline), shown(self.baseline)
        check = nearest(checks, self.measured, runner, file, self.baseline_victim, setup.name)
        return StoredBaseline.of(check, self.measured, runner, file)


def _widest_change(measured: Requirement) -> float:
    if isinstance(measured, BreakingPoint):
        return max(measured.range or measured.levels or ())
    return measured.widest_change() if isinstance(measured, ClosedLoop) else math.inf


def _against_bracket(
    requirement: NoRegression,
    check: BreakingPoint,
    setup: Setup,
    baseline: LiveBaseline | StoredBaseline,
) -> Judged:
    from robustgate.checks.baselines import StoredBaseline

    if isinstance(baseline, StoredBaseline):
        theirs = BracketDetails.model_validate(baseline.details.to_dict())
    else:
        assert isinstance(baseline.own, BreakingPoint)
        theirs = bracket_of_baseline(baseline.own, setup, baseline.runner, requirement.margin)
    own = against_bracket(check, setup, setup.runner(), theirs, requirement.margin)
    values = {"candidate": own.details.held or 0.0, "baseline": theirs.held or 0.0}
    note = (
        f"the candidate {own.details.bracket()}, and {shown(requirement.baseline)} "
        f"{theirs.bracket()}."
    )
    details = _details(requirement, baseline, own.details, values)
    notes = (note, *own.notes, *baseline.notes)
    return Finding(own.verdict, own.interval, own.episodes, details, notes, own.env_steps)


class _Statistic:
    """What a check makes of one number an episode, with higher as better."""

    def __init__(self, measured: ClosedLoop) -> None:
        self.sign = 1 if measured.BOUND == "min" else -1
        self._share = measured.quantile if isinstance(measured, ComparedSignal) else None

    def of(self, side: Influence) -> float:
        if self._share is None:
            return float(side.values.mean())
        return low_quantile(side, self._share, 0.5).value

    def oriented(
        self, by_episode: Mapping[str, ByEpisode], episodes: Sequence[int], rate: float = 1.0
    ) -> list[Influence]:
        """With the worst objective first."""
        return sorted(
            (self._one(side, episodes, rate) for side in by_episode.values()), key=self.of
        )

    def _one(self, side: ByEpisode, episodes: Sequence[int], rate: float) -> Influence:
        values = np.array(side.values)[list(episodes)]
        found = Influence(rate * values, rate * side.lowest, rate * side.highest)
        found = found if self.sign > 0 else -found
        if self._share is None:
            return found
        values = np.where(np.abs(values) < OPEN_END, found.values, -math.inf)  # those cut short
        is_exact = side.lowest == side.highest
        return Influence(values, *((values[0],) * 2 if is_exact else (-math.inf, math.inf)))

    def gain(self, ours: list[Influence], theirs: list[Influence], error: float) -> Interval:
        """Of the worst objective over the worst. Picking one after the fact splits the error."""
        compare = partial(quantile_improvement, self._share) if self._share else improvement
        low = min(compare(side, theirs[0], error / len(theirs)).low for side in ours)
        high = max(compare(ours[0], side, error / len(ours)).high for side in theirs)
        low, high = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
        return Interval(self.of(ours[0]) - self.of(theirs[0]), low, high)


def _against(
    requirement: NoRegression, runner: Runner, baseline: LiveBaseline | StoredBaseline
) -> Judged:
    looks = [count for count in runner.sampling.episodes.looks if count <= baseline.most_episodes]
    if not looks:
        raise GateError(
            f"the baseline holds only {baseline.most_episodes} episodes; lower `episodes`"
        )

    def attempt(look: Look) -> tuple[Judged, bool]:
        finding = _at_look(requirement, runner, baseline, look.episodes, look.error)
        return finding, finding.final

    return take_looks(looks, runner.sampling.confidence, requirement.threshold, attempt)


def _at_look(
    requirement: NoRegression,
    runner: Runner,
    baseline: LiveBaseline | StoredBaseline,
    episodes: int,
    error: float,
) -> Judged:
    measured, threshold = baseline.measured, requirement.threshold
    assert isinstance(measured, ClosedLoop)
    own, statistic = measure(measured, runner, episodes), _Statistic(measured)
    if not (found := own.details.by_episode):
        return own
    before = baseline.by_episode(episodes)
    # An objective that the candidate lacks must not count against the baseline alone.
    before = {name: side for name, side in before.items() if name in found} or before

    def sides(chosen: Sequence[int]) -> tuple[list[Influence], list[Influence]]:
        return statistic.oriented(found, chosen, baseline.rate), statistic.oriented(before, chosen)

    ours, theirs = sides(range(episodes))
    values = {
        name: statistic.sign * statistic.of(side[0])
        for name, side in (("candidate", ours), ("baseline", theirs))
    }
    if math.isinf(values["baseline"]):
        reason = (
            "too many of the baseline's episodes terminated for the signal to have a value, so "
            "any candidate would pass. Compare the `violation_rate`, or under a milder threat."
        )
        return replace(
            own, verdict=Verdict.INCONCLUSIVE, interval=None, notes=(reason,), final=False
        )
    gain = statistic.gain(ours, theirs, error)
    if len(own.distinct) < episodes:
        gain = hull(gain, statistic.gain(*sides(own.distinct), error))
    verdict = Verdict.INCONCLUSIVE if threshold is None else decide(gain, "min", threshold)
    if threshold is not None and verdict == Verdict.PASS and not own.obstructed:
        limit = (values["baseline"] + statistic.sign * threshold) / baseline.rate
        if isinstance(measured, ComparedSignal):  # the controls ask what breaks its rule
            measured = measured.model_copy(update={measured.BOUND: limit})
        own = measure(measured, runner, episodes, limit=limit)
    details = _details(requirement, baseline, own.details, values)
    finding = replace(own, interval=gain, details=details)
    if own.obstructed and verdict != Verdict.FAIL:
        return finding
    notes = [
        f"the candidate's {measured.check} is {values['candidate']:z.4g}, and that of "
        f"{shown(requirement.baseline)} is {values['baseline']:z.4g}."
    ]
    if all(np.allclose(a.values, b.values, atol=1e-9) for a, b in zip(ours, theirs, strict=False)):
        notes.append("the candidate and the baseline scored the same in every episode.")
    if (
        verdict == Verdict.INCONCLUSIVE
        and threshold
        and math.isfinite(gain.value)
        and (more := episodes_needed(gain, threshold, episodes))
    ):
        notes.append(f"About {more} episodes of both would decide it, if the value stays.")
    notes += [*baseline.notes, *(own.if_passed if verdict == Verdict.PASS else own.notes)]
    return replace(
        finding, verdict=verdict, final=verdict != Verdict.INCONCLUSIVE, notes=tuple(notes)
    )


def _details(
    requirement: NoRegression, baseline: Baseline, own: Details, values: Mapping[str, float]
) -> RegressionDetails:
    measured = requirement.measured
    described = {"measured": Measured(check=measured.check, params=measured.params())}
    found = own.to_dict() | dict(values) | _as_faced(measured, baseline)
    return RegressionDetails.model_validate(found | described)


def _as_faced(measured: Requirement, baseline: Baseline) -> dict[str, object]:
    """So that the next candidate can face the same attack."""
    asked, faced = (getattr(each, "attack", None) for each in (measured, baseline.measured))
    if not (asked and faced):
        return {}
    recast: dict[str, object] = {"gradient_free": True} if asked.name != faced.name else {}
    is_rescaled = getattr(asked, "scale", None) == "std" != getattr(faced, "scale", None)
    return recast | ({"deviations": faced.scale} if is_rescaled else {})
