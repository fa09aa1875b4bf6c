"""`breaking_point`: the highest severity up to which another check is shown to hold.

Levels are tested in rising order, and none counts after the first that is not shown. A false claim
therefore needs a false pass at the first level that is truly broken, and each level may spend the
whole error. The bracket's top comes from a second fixed order, which falls for as long as levels
fail. `placing` chooses both orders.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, SerializeAsAny, ValidationInfo

from robustgate.checks.base import ClosedLoop, Finding, Requirement, Setup
from robustgate.checks.bracket import BracketDetails, Level
from robustgate.checks.closed_loop import THREAT_KEYS, AtOneBudget, Attacked, held_check
from robustgate.checks.details import Details
from robustgate.checks.judge import judge, require_runnable
from robustgate.checks.looks import Judged
from robustgate.checks.placing import (
    PLAIN,
    SURE,
    Order,
    around_the_break,
    rising,
    rungs_of,
    scouting,
    spread,
    under_the_worst_aim,
)
from robustgate.checks.wording import unit_of
from robustgate.config.base import KeyFault, Listed, NonNegative
from robustgate.core.errors import GateError, at
from robustgate.stats.decision import Verdict, episodes_needed
from robustgate.stats.intervals import Interval
from robustgate.threats.bounded import WORST, Objective
from robustgate.threats.goal import Lead
from robustgate.threats.model import AnyThreat
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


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
    threat = {key: info.data[key] for key in THREAT_KEYS if key in info.data}
    threat["budget"] = max(info.data.get("range") or info.data.get("levels") or [0])
    return held_check(written, info, threat, "`range` or `levels`")


class BreakingPoint(Requirement):
    DETAILS: ClassVar[type[Details]] = BracketDetails
    TAKES_ENV: ClassVar[bool] = True
    AXES: ClassVar[tuple[str, ...]] = THREAT_KEYS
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
        """Whether each level trains an adversary of its own, or searches for an aim."""
        return self.attack.training_steps(has_pixels=False) > 0 or self.attack.has_aimed_part

    def _rungs(self, has_pixels: bool) -> list[float]:
        def rounded(level: float) -> float:
            if step := self.attack.severity_step:
                level = step * round(level / step)
            return self.attack.rounded(level, digits=6, has_pixels=has_pixels)

        low, high = self.range or (0, 0)
        return rungs_of(low, high, rounded)

    def _required_levels(self) -> list[float]:
        """A delay of an even number of steps may be harmless where an odd one is not."""
        if not ((step := self.attack.severity_step) and self.min and self.range):
            return rising([self.min])
        counts = range(math.ceil(self.range[0] / step), math.ceil(round(self.min / step, 9)))
        return rising([self.min, *(float(count * step) for count in counts)])

    @property
    def _every_step(self) -> float | None:
        return self.attack.severity_step if self.attack.IS_CLIMBED_BY_STEPS else None

    def severities(self, has_pixels: bool) -> list[float]:
        """Return the levels that need no scouting: above 0, in rising order."""
        if self.range is None:
            return rising([*(self.levels or ()), self.min])
        low, high = self.range
        if step := self._every_step:
            counts = range(math.ceil(round(low / step, 9)), math.ceil(round(high / step, 9)))
            return rising([low, self.min, high, *(round(count * step, 9) for count in counts)])
        levels = spread(low, high, self.min, self._rungs(has_pixels), is_costly=self.is_costly)
        return rising([*levels, *self._required_levels()])

    def order(self, runner: Runner) -> Order:
        """Scout for the break, unless the file names the levels or each of them is a training."""
        has_pixels = bool(runner.shipped.sensors.images)
        coarse, is_trained = self.severities(has_pixels), self.attack.training_steps(has_pixels)
        # A search covers the milder severities only of the part that it aims.
        is_unscouted = is_trained or self._every_step
        if self.range is None or is_unscouted or (self.is_costly and not self.attack.is_aimed):
            return Order(coarse)
        rungs, glance = self._rungs(has_pixels), scouting(self.holds, runner)
        if not self.is_costly:
            plain = scouting(self.holds, runner, PLAIN)
            return around_the_break(
                coarse,
                rungs,
                self.min,
                lambda severity: glance(self.at_level(severity)),
                lambda severity: plain(self.at_level(severity)),
            )
        look, required = scouting(self.holds, runner, SURE, times=2), self._required_levels()

        def search(severity: float, start: Lead | None) -> Lead:
            from robustgate.evaluation.aiming import Aim  # which loads torch

            trials = self.at_level(severity).following(start).plan(runner.shipped).trials
            aimed = next(x for trial in trials for x in trial.conditions if x.threat)
            with at(f"at the level {severity:.4g}"):
                return Aim.model_validate(runner.prepare(aimed)["aim"]).as_lead()

        return under_the_worst_aim(
            rising([*self.range, *rungs, *required]),
            required,
            search,
            lambda aim, severity: glance(self.struck(severity, aim)),
            lambda aim, severity: look(self.struck(severity, aim)),
        )

    def at_level(self, severity: float) -> AtOneBudget:
        threat = {"budget": severity} if severity else {"attack": None, "budget": None}
        return self.holds.model_copy(update=threat)

    def struck(self, severity: float, aim: Lead | None) -> AtOneBudget:
        """Return the level under this very aim, which can refute it and never show it."""
        return self.at_level(severity).following(aim and aim.model_copy(update={"is_final": True}))

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        return [self.at_level(severity) for severity in self.severities(has_pixels)]

    def main_part(self) -> ClosedLoop | None:
        return self.at_level(self.min) if self.min else None

    def id_parts(self) -> list[str]:
        return [self.holds.check, *self.holds.model_copy(update={"budget": None}).id_parts()]

    def params(self) -> dict[str, Any]:
        threat = Attacked(check=self.check, **{key: getattr(self, key) for key in THREAT_KEYS})
        holds = self.holds.model_dump(mode="json", exclude={*THREAT_KEYS, "budget", "reason"})
        own = self.model_dump(mode="json", include={"range", "levels"})
        return threat.params() | own | {"holds": holds}

    def evaluate(self, setup: Setup) -> Finding[BracketDetails]:
        runner = setup.runner()
        has_pixels = bool(runner.shipped.sensors.images)
        for part in self.parts(has_pixels):
            require_runnable(part, runner)
        stepped = {"attack": self.attack.with_severity_step(runner.loaded.environment)}
        check = self.model_copy(update=stepped | {"holds": self.holds.model_copy(update=stepped)})
        return _concluded(check, _Climb(check, runner).run())


@dataclass
class _Climb:
    check: BreakingPoint
    runner: Runner
    tested: dict[float, Judged] = field(default_factory=dict)

    def run(self) -> dict[float, Judged]:
        """Return the levels up to the first that is not shown, and those above it that fail."""
        check = self.check
        # A ratio to the clean score has nothing to say of clean episodes.
        has_clean = not type(check.holds).model_fields["attack"].is_required()
        coarse = check.severities(bool(self.runner.shipped.sensors.images))
        order = Order(coarse)
        if not has_clean or self._holds(check.at_level(0.0)):
            order = check.order(self.runner)
            self._ascend(order, coarse)
        last = max(self.tested, default=0.0)
        verdict = self.tested[last].verdict if self.tested else Verdict.PASS
        if (above := [x for x in order.downward if x > last]) and verdict != Verdict.FAIL:
            self._descend(above, order.felling)
        if verdict == Verdict.INCONCLUSIVE and not check.is_costly:
            if check.min and last < check.min:
                self._probe(check.min)
            elif not above and last < coarse[-1]:
                self._probe(next(x for x in coarse if x > last))
        return dict(sorted(self.tested.items()))

    def _ascend(self, order: Order, coarse: Sequence[float]) -> None:
        check = self.check
        for severity in order.upward:
            level = check.at_level(severity).following(order.starts.get(severity))
            if self._holds(
                level, self._is_hopeless if severity > (check.min or math.inf) else None
            ):
                continue
            if severity in coarse or check.is_costly or not self.tested[severity].is_hollow:
                return
            del self.tested[severity]  # a rung so fine that it rounds to nothing

    def _holds(self, level: AtOneBudget, gives_up: Callable[[Judged], bool] | None = None) -> bool:
        self.tested[level.budget or 0.0] = found = self._judged(level, gives_up)
        return found.verdict == Verdict.PASS

    def _is_hopeless(self, found: Judged) -> bool:
        """Whether the episodes that are left are unlikely to decide a level, either way."""
        interval, threshold = found.interval, self.check.holds.threshold
        if interval is None or threshold is None:
            return False
        needed = episodes_needed(interval, threshold, found.episodes)
        # A first look is noisy, so it must be further from a verdict than a later one.
        most = self.runner.sampling.episodes.max
        return (needed or math.inf) > most * most / found.episodes and math.isfinite(
            interval.high - interval.low
        )

    def _descend(self, severities: Sequence[float], aim: Lead | None) -> None:
        """A false break needs a false failure at the first of these that truly holds."""
        is_open = all(found.verdict == Verdict.PASS for found in self.tested.values())
        for severity in severities:
            found = self._judged(self.check.struck(severity, aim), self._is_hopeless)
            if found.verdict != Verdict.FAIL:
                if is_open:
                    self.tested[severity] = replace(found, verdict=Verdict.INCONCLUSIVE)
                return
            self.tested[severity] = found

    def _probe(self, severity: float) -> None:
        """One look tells a plain failure from a want of episodes."""
        if any(x <= severity and found.verdict == Verdict.FAIL for x, found in self.tested.items()):
            return
        found = self._judged(self.check.at_level(severity), lambda _: True)
        if found.verdict == Verdict.FAIL:
            self.tested[severity] = found

    def _judged(
        self, level: AtOneBudget, gives_up: Callable[[Judged], bool] | None = None
    ) -> Judged:
        with at(f"at the level {level.budget or 0:.4g}"):
            is_claimed = bool(level.budget) and level.budget == self.check.min
            finding = judge(level, self.runner, gives_up, has_controls=is_claimed)
            if finding.verdict == Verdict.ERROR:
                raise GateError(finding.notes[0])
        return finding


def _verdict(required: float | None, details: BracketDetails, first: Verdict) -> Verdict:
    """`first` is that of the first level that was not shown.

    With nothing required it only measures, unless the measurement means nothing.
    """
    if (held := details.held) is None:
        return first
    if required is None:
        return first if first == Verdict.UNRELIABLE and not held else Verdict.INCONCLUSIVE
    if held >= required:
        return Verdict.PASS
    if details.broke is not None and details.broke <= required:
        return Verdict.FAIL
    return first if first == Verdict.UNRELIABLE else Verdict.INCONCLUSIVE


def _concluded(check: BreakingPoint, tested: Mapping[float, Judged]) -> Finding[BracketDetails]:
    details = _details(check, tested)
    severity = min((x for x in tested if tested[x].verdict != Verdict.PASS), default=max(tested))
    first, held = tested[severity], details.held
    verdict = _verdict(check.min, details, first.verdict)
    if Verdict.PASS in (verdict, first.verdict):
        shown = (finding for finding in tested.values() if finding.verdict == Verdict.PASS)
        notes = [note for each in shown for note in each.notes]
        if not (check.attack.is_aimed or (check.range and check.attack.IS_CLIMBED_BY_STEPS)):
            notes.append("a breaking point says nothing of the severities between its levels.")
        if first.verdict == Verdict.UNRELIABLE:
            notes.append(f"a breaking point's climb ended early: {first.notes[0]}")
        if first.verdict == Verdict.INCONCLUSIVE and check.range and not details.is_closed:
            notes.append(
                f"the episodes were too few to decide {details.where(severity)}. "
                "A higher `episodes.max` narrows the bracket."
            )
    else:
        if verdict == Verdict.FAIL and details.broke is not None:
            severity, first = details.broke, tested[details.broke]
        found = "fails" if first.verdict == Verdict.FAIL else "is undecided"
        notes = [f"the check {details.holds} {found} {details.where(severity)}.", *first.notes]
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
    broke = next((level.severity for level in levels if level.verdict == Verdict.FAIL), None)
    last = tested[max(tested) if broke is None else broke].details
    highest = max(check.range or check.levels or ())
    return BracketDetails(
        threat=check.attack.short_name,
        unit=unit_of(type(check.attack)),
        ending=getattr(last, "ending", "terminated"),
        signal_unit=getattr(last, "unit", ""),
        holds=last.lead(check.holds.check),
        limit=check.holds.threshold,
        levels=levels,
        held=max(shown, default=None if 0 in tested else 0.0),
        broke=broke,
        held_throughout=highest in shown,
        training=[curve for finding in tested.values() for curve in finding.details.training],
        **last.model_dump(include={"worst_episode", "gradient_free", "aim"}, exclude_unset=True),
    )
