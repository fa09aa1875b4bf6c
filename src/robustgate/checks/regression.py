"""`no_regression`: a paired test that the candidate is no worse than a baseline, by a margin."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo, model_validator

from robustgate.checks.base import CHECKS, ClosedLoop, Requirement, Setup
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
from robustgate.checks.judge import Judged, Look, measure, require_runnable, take_looks
from robustgate.config.base import FilePath, KeyFault, Positive
from robustgate.core.errors import GateError, shown, unknown
from robustgate.core.registry import canonical
from robustgate.stats.decision import Verdict, decide, episodes_needed
from robustgate.stats.influence import Influence, improvement
from robustgate.stats.intervals import Interval

if TYPE_CHECKING:
    from robustgate.checks.baselines import Baseline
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
        own = _AsMeasured(outcome, check=self.measured.check, value=self.candidate)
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


def _measured(data: Mapping[str, Any], info: ValidationInfo) -> ClosedLoop:
    return closed_loop_checks()[data["check"]].model_validate(data, context=info.context)


class NoRegression(Requirement):
    """Its value is the candidate's improvement, which must not fall below minus the margin."""

    DETAILS: ClassVar[type[Details]] = RegressionDetails
    BOUND: ClassVar[str] = "margin"
    TAKES_ENV: ClassVar[bool] = True

    baseline: FilePath
    baseline_victim: str | None = None
    margin: Positive | None = None
    measured: Annotated[SerializeAsAny[ClosedLoop], BeforeValidator(_measured)]

    @classmethod
    def expand(cls, data: Any) -> Any:
        """`metric` names a check, and the keys that are not ours are that check's."""
        inner = {key: value for key, value in data.items() if key not in _OWN_KEYS}
        name = canonical(str(inner.pop("metric", "nothing")))
        if name not in closed_loop_checks():
            raise KeyFault("metric", unknown("metric", name, closed_loop_checks()))
        if not closed_loop_checks()[name].IS_PAIRED:
            raise KeyFault("metric", f"{name} cannot be compared in pairs; use a violation_rate")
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
        if (self.margin or 0) >= (widest := self.measured.widest_change()):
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
        return [self.measured] if self._is_stored else [self.measured, self.measured]

    def main_part(self) -> ClosedLoop:
        return self.measured

    def evaluate(self, setup: Setup) -> Judged:
        from robustgate.checks.baselines import LiveBaseline, StoredBaseline, nearest

        runner = setup.runner()
        require_runnable(self.measured, runner)
        if self._is_stored:
            checks, file = setup.stored_results(self.baseline), shown(self.baseline)
            check = nearest(checks, self.measured, runner, file, self.baseline_victim, setup.name)
            return _against(self, runner, StoredBaseline.of(check, self.measured, runner, file))
        other = setup.runner_of(self.baseline)
        return _against(self, runner, LiveBaseline.beside(runner, self.measured, other))


def _oriented(
    by_episode: Mapping[str, ByEpisode], episodes: Sequence[int], sign: int
) -> list[Influence]:
    """With higher as better, and the worst objective first."""
    influences = [
        Influence(np.array(side.values)[list(episodes)], side.lowest, side.highest)
        for side in by_episode.values()
    ]
    return sorted(
        (influence if sign > 0 else -influence for influence in influences),
        key=lambda x: x.values.mean(),
    )


def _gain(ours: list[Influence], theirs: list[Influence], error: float) -> Interval:
    """Of the worst objective over the worst. Picking one after the fact splits a bound's error."""
    low = min(improvement(influence, theirs[0], error / len(theirs)).low for influence in ours)
    high = max(improvement(ours[0], influence, error / len(ours)).high for influence in theirs)
    return Interval(float(ours[0].values.mean() - theirs[0].values.mean()), low, high)


def _against(requirement: NoRegression, runner: Runner, baseline: Baseline) -> Judged:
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
    requirement: NoRegression, runner: Runner, baseline: Baseline, episodes: int, error: float
) -> Judged:
    measured, threshold = requirement.measured, requirement.threshold
    own, sign = measure(baseline.measured, runner, episodes), 1 if measured.BOUND == "min" else -1
    if not own.details.by_episode:
        return own
    sides = own.details.by_episode, baseline.by_episode(episodes)
    # An objective that the candidate lacks must not count against the baseline alone.
    sides = sides[0], {x: each for x, each in sides[1].items() if x in sides[0]} or sides[1]
    ours, theirs = (_oriented(side, range(episodes), sign) for side in sides)
    gain = _gain(ours, theirs, error)
    if len(own.distinct) < episodes:
        once = [_oriented(side, own.distinct, sign) for side in sides]
        gain = hull(gain, _gain(once[0], once[1], error))
    verdict = Verdict.INCONCLUSIVE if threshold is None else decide(gain, "min", threshold)
    if threshold is not None and verdict == Verdict.PASS and not own.obstructed:
        worst_tolerated = sign * (theirs[0].values.mean() + threshold)
        own = measure(baseline.measured, runner, episodes, limit=float(worst_tolerated))
    values = {"candidate": sign * ours[0].values.mean(), "baseline": sign * theirs[0].values.mean()}
    described = Measured(check=measured.check, params=measured.params())
    found = own.details.to_dict() | values | _as_faced(measured, baseline)
    details = RegressionDetails.model_validate(found | {"measured": described})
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
        and (more := episodes_needed(gain, threshold, episodes))
    ):
        notes.append(f"About {more} episodes of both would decide it, if the value stays.")
    notes += [*baseline.notes, *(own.if_passed if verdict == Verdict.PASS else own.notes)]
    return replace(
        finding, verdict=verdict, final=verdict != Verdict.INCONCLUSIVE, notes=tuple(notes)
    )


def _as_faced(measured: ClosedLoop, baseline: Baseline) -> dict[str, object]:
    """So that the next candidate can face the same attack."""
    asked, faced = (getattr(each, "attack", None) for each in (measured, baseline.measured))
    if not (asked and faced):
        return {}
    recast: dict[str, object] = {"gradient_free": True} if asked.name != faced.name else {}
    is_rescaled = getattr(asked, "scale", None) != getattr(faced, "scale", None)
    return recast | ({"deviations": faced.scale} if is_rescaled else {})
