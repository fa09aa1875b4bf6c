"""What `breaking_point` found, and how a report says it."""

from __future__ import annotations

from collections.abc import Iterator

from robustgate.checks.details import MUST_BE, Bounds, EpisodeDetails, Figure, Outcome
from robustgate.checks.rates import event_text
from robustgate.checks.wording import (
    budget_text,
    circumstance,
    figure,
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

    def condition(self, outcome: Outcome) -> str:
        """What was to hold at each level."""
        holds, limit = outcome.params["holds"], self.limit or 0.0
        side, score = "at least" if holds.get("max") is None else "at most", score_name(holds)
        if rule := holds.get("violation"):
            what = event_text(rule, self.ending, self.signal_unit)
            return f"{what} in at most {percent(limit)} of episodes"
        signal = f"its {holds.get('signal')} was {side} {in_unit(self.signal_unit)(limit, 6)}"
        return {
            "signal": signal,
            "success_rate": f"it succeeded in at least {percent(limit)} of episodes",
            "retention": f"it kept at least {percent(limit)} of its clean {score}",
        }.get(holds["check"], f"its {holds['check']} was {side} {figure(limit, 6)}")

    def sentence(self, outcome: Outcome) -> str | None:
        if not self.levels:
            return None
        params, condition = outcome.params, self.condition(outcome)
        if self.held:
            found = f"{circumstance(params, self.held)}, {condition}"
            if self.broke is not None:
                found += f", and at {severity_text(params, self.broke)} that no longer held"
            else:
                found += ", and nothing higher was " + (
                    "tried" if self.held_throughout else "decided"
                )
        else:
            first = next(level for level in self.levels if level.verdict != "pass")
            how = "broke" if first.verdict == "fail" else "was not shown to keep"
            found = f"{circumstance(params, first.severity)}, it {how} the rule that {condition}"
        if outcome.min is None:
            return f"{found}."
        return f"{found}; it must hold up to {severity_text(params, outcome.min)}."

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        """For `no_regression`."""
        found = f"{circumstance(outcome.params, self.held or 0.0)}, {self.condition(outcome)}"
        return found if self.held else "It was shown to hold at no severity", MUST_BE

    def amount(self, severity: float) -> str:
        return f"{budget_text(severity)} {self.unit}".strip()

    def where(self, severity: float) -> str:
        return f"at {self.amount(severity)}" if severity else "on clean episodes"

    def bracket(self) -> str:
        if self.held is None:
            return "fails on clean episodes" if self.broke == 0 else "not shown on clean episodes"
        held = self.amount(self.held)
        if self.held_throughout:
            return f"held throughout the range, up to {held}"
        if self.broke is not None:
            return f"breaks between {budget_text(self.held)} and {self.amount(self.broke)}"
        higher = [level.severity for level in self.levels if level.severity > self.held]
        return f"held up to {held}" + (f", not shown {self.where(higher[0])}" if higher else "")

    def basis(self, episodes: int) -> str:
        return f"{self.threat}: {self.bracket()}"

    def qualifier(self) -> str:
        return f" ({self.bracket()})"

    def lines(self, outcome: Outcome) -> Iterator[str]:
        for each in self.levels:
            yield (
                f"{self.holds} {self.where(each.severity)}: {number(each.value)} "
                f"[{number(each.low, '-inf')}, {number(each.high, 'inf')}], {each.verdict} "
                f"({each.episodes} episodes)"
            )
        yield from super().lines(outcome)
