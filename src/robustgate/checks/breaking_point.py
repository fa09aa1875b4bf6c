"""`breaking_point`: the highest severity up to which another check is shown to hold.

Levels are tested in rising order, and none counts after the first that is not shown. A false claim
therefore needs a false pass at the first level that is truly broken, and each level may spend the
whole error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, SerializeAsAny, ValidationInfo

from robustgate.checks.base import CASE_KEYS, ClosedLoop, Finding, Requirement, Setup
from robustgate.checks.bracket import BracketDetails, Level
from robustgate.checks.cases import ALIASES
from robustgate.checks.closed_loop import AtOneBudget, Attacked, closed_loop_checks
from robustgate.checks.details import Details
from robustgate.checks.judge import Judged, judge, require_runnable
from robustgate.checks.wording import unit_of
from robustgate.config.base import KeyFault, Listed, NonNegative, with_canonical_keys
from robustgate.core.errors import GateError, at, unknown
from robustgate.core.registry import canonical
from robustgate.stats.decision import Verdict, episodes_needed
from robustgate.stats.intervals import Interval
from robustgate.threats.bounded import WORST, Objective
from robustgate.threats.model import AnyThreat
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_PARTS, _PARTS_IF_COSTLY = 5, 2


def rising(levels: Iterable[float | None]) -> list[float]:
    return sorted(set(filter(None, levels)))


def spread(
    low: float,
    high: float,
    required: float | None,
    rounded: Callable[[float], float],
    *,
    is_costly: bool,
) -> list[float]:
    """Evenly over a range, with both ends and the `required` level, and without 0.

    No episode has a say, so the choice spends no error.
    """
    parts = _PARTS_IF_COSTLY if is_costly else _PARTS
    step = (high - low) / parts
    given = rising([low, required, high])
    inner = [low + step * index for index in range(1, parts)]
    inner = [x for x in inner if required is None or abs(x - required) > step / 4]
    # Harm need not be monotone, so a pass should rest on more than the required level alone.
    if required and not (low or is_costly or any(each < required for each in inner)):
        inner.append(required / 2)
    return rising([*given, *(level for level in map(rounded, inner) if low < level < high)])


_THREAT_KEYS = ("attack", "objective", "temporal")


def _range(ends: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("expected the lowest and the highest severity, such as [0, 60]")
    return _levels(ends, info)


def _levels(levels: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if not any(levels):
        raise ValueError("give at least one level above 0")
    try:
        for level in rising(levels) if "attack" in info.data else ():
            info.data["attack"].require_budget("", level)
    except KeyFault as fault:
        raise ValueError(str(fault)) from None
    return levels


def _holds(written: object, info: ValidationInfo) -> AtOneBudget:
    """Under the requirement's threat, at its highest level."""
    data = with_canonical_keys(written)
    if not isinstance(data, Mapping) or "check" not in data:
        raise ValueError("expected a check with its bound, such as {check: retention, min: 0.7}")
    fitting = {name: x for name, x in closed_loop_checks().items() if issubclass(x, AtOneBudget)}
    if (model := fitting.get(canonical(str(data["check"])))) is None:
        raise KeyFault("check", unknown("check at one severity", data["check"], fitting))
    for key in data:
        if ALIASES.get(key, key) in (*_THREAT_KEYS, *CASE_KEYS):
            raise KeyFault(key, "belongs beside `holds`, not inside it")
        if ALIASES.get(key, key) in ("budget", "budgets"):
            raise KeyFault(key, "is set at each level: give `range` or `levels` beside `holds`")
    threat = {key: info.data[key] for key in _THREAT_KEYS if key in info.data}
    threat["budget"] = max(info.data.get("range") or info.data.get("levels") or [0])
    own = {**data, **threat, "check": canonical(data["check"])}
    holds = model.model_validate(own, context=info.context)
    if holds.threshold is None:
        raise ValueError(f"{holds.check} needs a bound: add `{holds.BOUND}:`")
    return holds


class BreakingPoint(Requirement):
    DETAILS: ClassVar[type[Details]] = BracketDetails
    TAKES_ENV: ClassVar[bool] = True
    AXES: ClassVar[tuple[str, ...]] = _THREAT_KEYS
    SEVERITIES: ClassVar[tuple[str, ...]] = ("range", "levels", "min")

    attack: AnyThreat
    objective: Objective = WORST
    temporal: Temporal = Temporal(name="full")
    range: Annotated[tuple[NonNegative, ...], Listed, AfterValidator(_range)] | None = None
    levels: Annotated[tuple[NonNegative, ...], Listed, AfterValidator(_levels)] | None = None
    holds: Annotated[SerializeAsAny[AtOneBudget], BeforeValidator(_holds)]

    @classmethod
    def expand(cls, data: Any) -> Any:
        for key in sorted(data.keys() & {"budget", "budgets"}):
            raise KeyFault(key, "breaking_point takes its severities as `range` or `levels`")
        if (data.get("range") is None) == (data.get("levels") is None):
            raise KeyFault("range", "give either a range such as [0, 60], or `levels`")
        return data

    def refuse(self, threshold: float) -> str | None:
        low, high = self.range or (0.0, max(self.levels or ()))
        if threshold <= 0:
            return "must be above 0, which a controller that breaks at the least severity meets"
        if not low <= threshold <= high:
            return f"{threshold:g} is outside the severities that are tested, {low:g} to {high:g}"
        self.attack.require_budget("min", threshold)
        return None

    @property
    def is_costly(self) -> bool:
        """Whether each level trains an adversary of its own."""
        return self.attack.training_steps(has_pixels=False) > 0

    def severities(self, has_pixels: bool) -> list[float]:
        """Above 0, in rising order."""
        if self.range is None:
            return rising([*(self.levels or ()), self.min])
        low, high = self.range
        rounded = partial(self.attack.rounded, digits=6, has_pixels=has_pixels)
        levels = spread(low, high, self.min, rounded, is_costly=self.is_costly)
        # A delay of an even number of steps may be harmless where an odd one is not.
        if not ((step := self.attack.severity_step) and self.min):
            return levels
        counts = range(math.ceil(low / step), int(self.min / step) + 1)
        return rising([*levels, *(float(count * step) for count in counts)])

    def at_level(self, severity: float) -> AtOneBudget:
        threat = {"budget": severity} if severity else {"attack": None, "budget": None}
        return self.holds.model_copy(update=threat)

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        return [self.at_level(severity) for severity in self.severities(has_pixels)]

    def main_part(self) -> ClosedLoop | None:
        return self.at_level(self.min) if self.min else None

    def id_parts(self) -> list[str]:
        return [self.holds.check, *self.holds.model_copy(update={"budget": None}).id_parts()]

    def params(self) -> dict[str, Any]:
        threat = Attacked(check=self.check, **{key: getattr(self, key) for key in _THREAT_KEYS})
        holds = self.holds.model_dump(mode="json", exclude={*_THREAT_KEYS, "budget", "reason"})
        own = self.model_dump(mode="json", include={"range", "levels"})
        return threat.params() | own | {"holds": holds}

    def evaluate(self, setup: Setup) -> Finding[BracketDetails]:
        runner = setup.runner()
        has_pixels = bool(runner.shipped.sensors.images)
        for part in self.parts(has_pixels):
            require_runnable(part, runner)
        # A ratio to the clean score has nothing to say of clean episodes.
        clean = [] if type(self.holds).model_fields["attack"].is_required() else [0.0]
        return _concluded(self, _climb(self, clean + self.severities(has_pixels), runner))


def _climb(check: BreakingPoint, severities: list[float], runner: Runner) -> dict[float, Judged]:
    """Up to the first level that is not shown, and perhaps one more that is shown to fail."""
    tested: dict[float, Judged] = {}
    required = check.min or math.inf
    unpromising = partial(_is_unpromising, check.holds, runner.sampling.episodes.max)
    for severity in severities:
        gives_up = unpromising if severity > required else None
        tested[severity] = _judged(check, severity, runner, gives_up)
        if tested[severity].verdict != Verdict.PASS:
            break
    higher = [level for level in severities if level > severity]
    if tested[severity].verdict == Verdict.INCONCLUSIVE and higher and not check.is_costly:
        # One look closes most brackets, and tells a plain failure from a want of episodes.
        probed = check.min if check.min and severity < check.min else higher[0]
        if (probe := _judged(check, probed, runner, lambda _: True)).verdict == Verdict.FAIL:
            tested[probed] = probe
    return tested


def _judged(
    check: BreakingPoint, severity: float, runner: Runner, gives_up: Callable[[Judged], bool] | None
) -> Judged:
    with at(f"at the level {severity:.4g}"):
        is_claimed = severity == check.min
        finding = judge(check.at_level(severity), runner, gives_up, has_controls=is_claimed)
        if finding.verdict == Verdict.ERROR:
            raise GateError(finding.notes[0])
    return finding


def _is_unpromising(holds: AtOneBudget, most_episodes: int, finding: Judged) -> bool:
    """Above `min` the verdict is settled, so a close call is not worth all the episodes."""
    interval, threshold = finding.interval, holds.threshold
    if interval is None or threshold is None:
        return False
    margin = (interval.value - threshold) * (1 if holds.BOUND == "min" else -1)
    needed = episodes_needed(interval, threshold, finding.episodes)
    return margin <= 0 or (needed or 0) > most_episodes


def _verdict(required: float | None, held: float | None, last: Verdict) -> Verdict:
    """With nothing required it only measures, unless the measurement means nothing."""
    if held is None:
        return last
    if required is None:
        return last if last == Verdict.UNRELIABLE and not held else Verdict.INCONCLUSIVE
    return Verdict.PASS if held >= required else last


def _concluded(check: BreakingPoint, tested: Mapping[float, Judged]) -> Finding[BracketDetails]:
    details, (severity, last) = _details(check, tested), max(tested.items())
    held, verdict = details.held, _verdict(check.min, details.held, last.verdict)
    if Verdict.PASS in (verdict, last.verdict):
        shown = (finding for finding in tested.values() if finding.verdict == Verdict.PASS)
        notes = [note for each in shown for note in each.notes]
        notes.append("a breaking point says nothing of the severities between its levels.")
        if last.verdict == Verdict.UNRELIABLE:
            notes.append(f"a breaking point's climb ended early: {last.notes[0]}")
    else:
        found = "fails" if last.verdict == Verdict.FAIL else "was not shown"
        notes = [f"{details.holds} {found} {details.where(severity)}.", *last.notes]
    interval = None if held is None else Interval(held, held, details.broke or math.inf)
    episodes = sum(finding.episodes for finding in tested.values())
    steps = sum(finding.env_steps for finding in tested.values())
    return Finding(verdict, interval, episodes, details, tuple(dict.fromkeys(notes)), steps)


def _details(check: BreakingPoint, tested: Mapping[float, Judged]) -> BracketDetails:
    levels = [
        Level(
            **(
                vars(finding.interval)
                if finding.interval
                else dict.fromkeys(("value", "low", "high"))
            ),
            severity=severity,
            verdict=str(finding.verdict),
            episodes=finding.episodes,
        )
        for severity, finding in tested.items()
    ]
    shown = [level.severity for level in levels if level.verdict == Verdict.PASS]
    last = tested[max(tested)].details
    return BracketDetails(
        threat=check.attack.short_name,
        unit=unit_of(type(check.attack)),
        ending=getattr(last, "ending", "terminated"),
        signal_unit=getattr(last, "unit", ""),
        holds=last.lead(check.holds.check),
        limit=check.holds.threshold,
        levels=levels,
        held=max(shown, default=None if 0 in tested else 0.0),
        broke=next((level.severity for level in levels if level.verdict == Verdict.FAIL), None),
        held_throughout=len(shown) == len(levels),
        training=[curve for finding in tested.values() for curve in finding.details.training],
        **last.model_dump(include={"worst_episode", "gradient_free"}, exclude_unset=True),
    )
