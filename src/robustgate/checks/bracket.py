"""What `breaking_point` found, and how a report says it."""

from __future__ import annotations

from collections.abc import Iterator

from robustgate.checks.details import MUST_BE, Bounds, EpisodeDetails, Figure, Outcome
from robustgate.checks.rates import event_text
from robustgate.checks.wording import (
    apart,
    budget_text,
    circumstance,
    in_unit,
    percent,
    score_name,
    severity_text,
)
from robustgate.core.errors import number


class Level(Bounds):
    """The finding of `holds` at one severity. At 0 the episodes are clean."""

    severity: float
    verdict: str
    episodes: int


class BracketDetails(EpisodeDetails):
    """With the worst episode of the level that broke, or else of the last that was tested."""

    threat: str = ""
    unit: str = ""
    holds: str = ""
    """The check at each level."""
    limit: Figure = None
    """Its threshold."""
    levels: list[Level] = []
    """Those that were tested, in rising order."""
    held: Figure = None
    """The highest level up to which all were shown. None if the clean episodes were not."""
    broke: Figure = None
    """The lowest level that was shown to fail, if any."""
    held_throughout: bool = False
    ending: str = "terminated"
    signal_unit: str = ""

    @property
    def is_closed(self) -> bool:
        """Whether the bracket is no wider than a tenth of its value."""
        return self.broke is not None and round(self.broke - 1.1 * (self.held or 0), 9) <= 0

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return severity_text(outcome.params, value)

    def _clauses_at(self, outcome: Outcome, level: Level) -> tuple[str, str]:
        """Return what was measured at a level, and what each level was required to show."""
        holds, limit, value = outcome.params["holds"], self.limit or 0.0, level.value
        side, check = "at least" if holds.get("max") is None else "at most", holds["check"]
        is_share = check in ("violation_rate", "success_rate", "retention")
        quantity = percent if is_share else in_unit(self.signal_unit)
        bound = f"{side} {quantity(limit, 6)}"
        said = "not measurable" if value is None else apart(value, limit, quantity)
        if check.endswith("_rate") and value is not None:
            rule, count = holds.get("violation"), value * level.episodes
            what = event_text(rule, self.ending, self.signal_unit) if rule else "it succeeded"
            often = f"{count:.0f} of {level.episodes}"
            often = often if abs(count - round(count)) < 1e-6 else f"{said} of"
            return f"{what} in {often} episodes", f"{bound} {'may' if rule else 'must'}"
        if check == "retention" and value is not None:
            return f"it kept {said} of its clean {score_name(holds)}", f"it must keep {bound}"
        subject = f"its {holds.get('signal') or check}"
        if value is None and check == "signal":
            return f"it {self.ending} too often for {subject} to count", f"that must be {bound}"
        return f"{subject} was {said}", MUST_BE.format(bound)

    def level_at(self, severity: Figure) -> Level | None:
        return next((level for level in self.levels if level.severity == severity), None)

    def sentence(self, outcome: Outcome) -> str | None:
        if not self.levels:
            return None
        params, broke = outcome.params, self.level_at(self.broke)
        first = self.level_at(self.held or None) or next(
            level for level in self.levels if level.verdict != "pass"
        )
        measured, required = self._clauses_at(outcome, first)
        found = f"{circumstance(params, first.severity)}, {measured}"
        if first.verdict not in ("pass", "fail"):
            found += f", which is {first.verdict}"
        if broke and broke is not first:
            amount = severity_text(params, broke.severity)
            found += f", but at {amount} {self._clauses_at(outcome, broke)[0]}"
        elif self.held:
            found += f", and nothing higher was {'tried' if self.held_throughout else 'decided'}"
        if outcome.min is None:
            return f"{found}; {required}."
        return f"{found}; up to {severity_text(params, outcome.min)}, {required}."

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        """For `no_regression`."""
        if (level := self.level_at(self.held or None)) is None:
            return "It passed at no severity", MUST_BE
        measured, _ = self._clauses_at(outcome, level)
        return f"{circumstance(outcome.params, level.severity)}, {measured}", MUST_BE

    def amount(self, severity: float) -> str:
        return f"{budget_text(severity)} {self.unit}".strip()

    def where(self, severity: float) -> str:
        return f"at {self.amount(severity)}" if severity else "on clean episodes"

    def bracket(self) -> str:
        if self.held is None:
            return "fails on clean episodes" if self.broke == 0 else "undecided on clean episodes"
        held = self.amount(self.held)
        if self.held_throughout:
            return f"held throughout the range, up to {held}"
        if self.broke is not None:
            return f"breaks between {budget_text(self.held)} and {self.amount(self.broke)}"
        higher = [level.severity for level in self.levels if level.severity > self.held]
        return f"held up to {held}" + (f", undecided {self.where(higher[0])}" if higher else "")

    def basis(self, episodes: int) -> str:
        return f"{self.threat}: {self.bracket()}"

    def qualifier(self) -> str:
        return f" ({self.bracket()})"

    def lines(self, outcome: Outcome) -> Iterator[str]:
        for level in self.levels:
            yield (
                f"{self.holds} {self.where(level.severity)}: {number(level.value)} "
                f"[{number(level.low, '-inf')}, {number(level.high, 'inf')}], {level.verdict} "
                f"({level.episodes} episodes)"
            )
        yield from super().lines(outcome)
