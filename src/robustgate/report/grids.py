"""Results that differ only in the attack's objective and schedule, as one table."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from robustgate.checks.details import limit_of
from robustgate.checks.rates import event_text
from robustgate.checks.wording import circumstance, highest_severity, percent, score_name
from robustgate.report.margins import margin
from robustgate.report.result import Result, details_of
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.schedules import SCHEDULES

_AXES = {"objective", "temporal", *(key for keys in SCHEDULES.values() for key in keys)}
_MEASURES = {
    "retention": "the share of its clean {score} that it kept",
    "nauc": "the share of its clean {score} that it kept, averaged from no threat up to that one",
    "violation_rate": "the share of episodes in which {event}",
    "cvar": "its mean {score} in the worst {tail} of episodes",
    "success_rate": "the share of episodes in which it succeeded",
}
_FEWEST_CELLS = 3


def _place(result: Result) -> tuple[str, str]:
    params, schedule = result.params, str(result.params["temporal"])
    settings = [f"{key} {params.get(key)}" for key in SCHEDULES.get(schedule, ())]
    column = f"{schedule} ({', '.join(settings)})" if settings else schedule
    return str(params.get("objective") or params["attack"]).rpartition(":")[2], column


def _in_order(labels: set[str], known: Iterable[str]) -> list[str]:
    places = {name: place for place, name in enumerate(known)}
    return sorted(labels, key=lambda label: (places.get(label.split(" ")[0], math.inf), label))


@dataclass(frozen=True)
class Grid:
    cells: dict[tuple[str, str], Result]

    @property
    def rows(self) -> list[str]:
        return _in_order({row for row, _ in self.cells}, OBJECTIVES)

    @property
    def columns(self) -> list[str]:
        return _in_order({column for _, column in self.cells}, SCHEDULES)

    @property
    def results(self) -> list[Result]:
        return list(self.cells.values())

    @property
    def worst(self) -> Result:
        """The gravest cell, and among equals the one whose confidence bound is the worst."""
        return min(self.results, key=lambda result: (result.gravity, margin(result).share))

    @property
    def caption(self) -> str:
        result = self.worst
        params = {key: entry for key, entry in result.params.items() if key not in _AXES}
        details, rule = details_of(result), params.get("violation") or {}
        event = event_text(rule, getattr(details, "ending", "ended"), getattr(details, "unit", ""))
        tail = percent(params.get("alpha") or 0)
        measure = _MEASURES[result.check].format(score=score_name(params), event=event, tail=tail)
        side = "at most" if result.min is None else "at least"
        limit = details.quantity(result, limit_of(result) or 0.0, 6)
        return (
            f"{circumstance(params)}, the table gives {measure}"
            f"{' (nAUC)' if 'budgets' in params else ''}. Each must be {side} {limit}."
        )

    @property
    def finding(self) -> str:
        (row, column), worst = _place(self.worst), self.worst
        span = details_of(worst).span(worst, worst.low, worst.high)
        return f"The worst is {row}, {column}: {figure_of(worst)}{span and f' ({span})'}."

    def lines(self) -> Iterator[str]:
        """Yield the table as aligned text, with a star on the worst cell."""
        worst = self.worst

        def cell(result: Result | None) -> str:
            if result is None:
                return "-"
            said = figure_of(result) + ("" if result.passed else f" {result.verdict}")
            return f"{said} *" if result is worst else said

        table = [["", *self.columns]]
        table += [
            [row, *(cell(self.cells.get((row, x))) for x in self.columns)] for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            yield "  ".join(map(str.ljust, line, widths)).rstrip()
        yield f"* {self.finding}"


def figure_of(result: Result) -> str:
    if result.value is None:
        return "no value"
    return details_of(result).beside(result, result.value, limit_of(result))


def _family(result: Result) -> str | None:
    """Return what the cells of one grid share. A result that fits no grid has None."""
    params = result.params
    if not (result.check in _MEASURES and params.get("attack") and params.get("temporal")):
        return None
    if limit_of(result) is None or result.verdict == "error" or not highest_severity(params):
        return None
    rest = {key: entry for key, entry in params.items() if key not in _AXES}
    facts = [result.victim, result.name, result.check, result.min, result.max, rest]
    return json.dumps(facts, sort_keys=True, default=str)


def gridded(results: Sequence[Result]) -> list[Result | Grid]:
    """Return the results in their order, with each grid in the place of its first cell."""
    families: dict[str, dict[tuple[str, str], Result]] = {}
    for result in results:
        if family := _family(result):
            families.setdefault(family, {}).setdefault(_place(result), result)
    grids = [Grid(cells) for cells in families.values() if len(cells) >= _FEWEST_CELLS]
    grid_of = {id(result): grid for grid in grids for result in grid.results}
    entries = (grid_of.get(id(result), result) for result in results)
    return list({id(entry): entry for entry in entries}.values())
