"""`no_regression` of a `breaking_point`.

The baseline's point lies no higher than the level at which it was shown to fail, or else counts as
the highest that is tested. The candidate must be shown to hold up to that, less the margin.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from robustgate.checks.base import Finding, Setup
from robustgate.checks.bracket import BracketDetails
from robustgate.checks.breaking_point import BreakingPoint
from robustgate.core.errors import GateError
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import Interval

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_OF_THE_CANDIDATE, _OF_THE_BASELINE = 1 / 2, 1 / 6
"""Shares of the error. The baseline spends its share on a climb, its probe, and a descent."""
_MOST_PARTS = 12


class _On:
    """A setup whose victim is another, and which may spend only a share of the error."""

    def __init__(self, setup: Setup, runner: Runner, share: float) -> None:
        confidence = 1 - share * (1 - runner.sampling.confidence)
        sampling = runner.sampling.model_copy(update={"confidence": confidence})
        self._setup, self.sampling = setup, sampling
        self._runner = runner.on(runner.loaded, sampling)

    def runner(self, *, is_judged: bool = True) -> Runner:
        return self._runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setup, name)


def _climbed(check: BreakingPoint, setup: _On, **changes: object) -> Finding[BracketDetails]:
    return check.model_copy(update=changes).evaluate(cast(Setup, setup))


def _ceiling(check: BreakingPoint, found: BracketDetails) -> float:
    """The highest that the breaking point can be."""
    if found.broke is None:
        return max(check.range or check.levels or ())
    return max(found.broke - (check.attack.severity_step or 0), 0)


def bracket_of_baseline(
    check: BreakingPoint, setup: Setup, runner: Runner, margin: float | None
) -> BracketDetails:
    """After the climb, finer levels are tried from the top down, for as long as they fail.

    A false claim then needs a false failure at the first of them that truly holds.
    """
    on = _On(setup, runner, _OF_THE_BASELINE)
    found = _climbed(check, on).details
    if not (margin and check.range) or found.held is None or check.is_costly:
        return found
    low, high = max(found.held, check.range[0]), found.broke or check.range[1]
    parts = min(math.ceil((high - low) / (margin / 4)), _MOST_PARTS)
    has_pixels = bool(runner.shipped.sensors.images)
    levels = {
        check.attack.rounded(high - (high - low) * part / parts, digits=6, has_pixels=has_pixels)
        for part in range(parts)
    }
    for level in sorted(levels - {found.broke}, reverse=True):
        if level <= low or _climbed(check, on, range=None, levels=(level,)).details.broke != level:
            break
        found = found.having(broke=level)
    return found


def _up_to(check: BreakingPoint, setup: _On, severity: float) -> Finding[BracketDetails]:
    step = check.attack.severity_step
    severity = math.ceil(round(severity / step, 9)) * step if step else round(severity, 9)
    span = check.range and (min(check.range[0], severity), check.range[1])
    return _climbed(check, setup, min=severity, range=span)


def _gain(check: BreakingPoint, ours: BracketDetails, theirs: BracketDetails) -> Interval:
    held, before = ours.held or 0.0, theirs.held or 0.0
    low, high = held - _ceiling(check, theirs), _ceiling(check, ours) - before
    return Interval(*(round(x, 9) for x in (held - before, low, high)))


def against_bracket(
    check: BreakingPoint, setup: Setup, runner: Runner, theirs: BracketDetails, margin: float | None
) -> Finding[BracketDetails]:
    """Its interval is that of the candidate's breaking point less the baseline's."""
    on, ceiling = _On(setup, runner, _OF_THE_CANDIDATE), _ceiling(check, theirs)
    if margin is None:
        own = _climbed(check, on)
        return replace(own, interval=_gain(check, own.details, theirs))
    if round(ceiling - margin, 9) <= 0:
        raise GateError(
            f"the baseline's own breaking point is within the margin of 0 ({theirs.bracket()}), "
            "so any candidate would pass. Lower the `margin`, or loosen `holds`."
        )
    own = _up_to(check, on, ceiling - margin)
    if own.verdict in (Verdict.PASS, Verdict.UNRELIABLE):
        return replace(own, interval=_gain(check, own.details, theirs))
    tolerated = round((theirs.held or 0.0) - margin, 9)

    def is_worse(found: BracketDetails) -> bool:
        return found.broke is not None and found.broke <= tolerated and tolerated > 0

    if tolerated > 0 and not is_worse(own.details):
        lower = _up_to(check, on, tolerated)
        own = lower if is_worse(lower.details) else own
    gain = _gain(check, own.details, theirs)
    if is_worse(own.details):
        return replace(own, verdict=Verdict.FAIL, interval=gain)
    note = (
        f"the baseline may hold up to {theirs.amount(ceiling)}, and the candidate may not "
        "come within the margin of that. Closer levels or more episodes narrow both brackets."
    )
    return replace(own, verdict=Verdict.INCONCLUSIVE, interval=gain, notes=(note, *own.notes))
