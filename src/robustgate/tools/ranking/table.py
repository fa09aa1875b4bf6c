"""A ranking as rows for a spreadsheet, and as text for the terminal."""

import math
from collections.abc import Iterator
from typing import Any

from robustgate.core.errors import number, shown
from robustgate.report.result import Result, Run
from robustgate.report.text import debts
from robustgate.tools.columns import aligned, printable
from robustgate.tools.ranking.entrant import Entrant, labels_of
from robustgate.tools.ranking.race import Ranking

BEST, TIED, WORSE, BROKEN = "best", "tied", "worse", "broken"
_UNJUDGED = "not judged"
_MEANING = (
    "A margin is how far a value lies on the safe side of its limit, as a share of that limit.\n"
    "The best checkpoint is the one whose narrowest margin is widest."
)


def place_of(entrant: Entrant, ranking: Ranking) -> str:
    if entrant.error:
        return BROKEN
    return BEST if entrant is ranking.best else WORSE if entrant.is_dropped else TIED


def verdict_of(entrant: Entrant) -> str:
    """Only the whole gate, on fresh episodes, can make it `pass`."""
    if entrant.confirmation:
        return Run(entrant.confirmation).verdict
    return "error" if entrant.error else str(entrant.standing.shown or _UNJUDGED)


def _note(entrant: Entrant) -> str:
    return entrant.error or entrant.standing.reason or "".join(entrant.standing.obstacles[:1])


def rows_of(ranking: Ranking) -> Iterator[dict[str, Any]]:
    for entrant in ranking.entrants:
        standing, narrowest = entrant.standing, entrant.standing.narrowest
        yield {
            "checkpoint": entrant.checkpoint.name,
            "step": entrant.checkpoint.step,
            "place": place_of(entrant, ranking),
            "verdict": verdict_of(entrant),
            "margin": narrowest and narrowest.value,
            "narrowest": narrowest and ranking.criteria[narrowest.requirement].label,
            "episodes": standing.episodes,
            **{f"value of {x.label}": standing.values.get(x.label) for x in ranking.criteria},
            "note": _note(entrant),
            "path": shown(entrant.checkpoint.path),
        }


def _percent(margin: float | None) -> str:
    return "-" if margin is None else f"{margin:+z.1%}" if math.isfinite(margin) else str(margin)


def _table(ranking: Ranking) -> Iterator[str]:
    keys = ("checkpoint", "step", "place", "verdict", "episodes", "margin", "narrowest")
    rows = [row | {"margin": _percent(row["margin"])} for row in rows_of(ranking)]
    return aligned(
        keys, [[row[key] for key in keys] for row in rows], ("step", "episodes", "margin")
    )


def _confirmation(entrant: Entrant, ranking: Ranking) -> Iterator[str]:
    def row(label: str, result: Result) -> list[object]:
        limit = f"at least {result.min:g}" if result.min is not None else ""
        limit = limit or (f"at most {result.max:g}" if result.max is not None else "")
        return [label, result.verdict, number(result.value), limit, result.episodes]

    labels, results = labels_of(ranking.thresholds.cases), entrant.confirmation
    yield ""
    yield f"The whole gate on {printable(entrant.checkpoint.name)}, on fresh episodes:"
    keys = ("requirement", "verdict", "value", "limit", "episodes")
    yield from aligned(keys, list(map(row, labels, results)), ("value", "episodes"))
    yield from dict.fromkeys(f"note: {note}" for result in results for note in result.notes)
    yield from debts(Run(results))


def _conclusion(ranking: Ranking) -> Iterator[str]:
    if (best := ranking.best) is None:
        yield "No checkpoint could be played."
        return
    name, episodes = printable(best.checkpoint.name), best.standing.episodes
    if ranking.is_green:
        yield f"{name} is the best, and it passes the gate on fresh episodes."
    else:
        yield f"{name} is the best, but its verdict is `{verdict_of(best)}`, so it may not ship."
    passing = [x.checkpoint.name for x in ranking.entrants[1:] if verdict_of(x) == "pass"]
    if passing:
        yield f"Of the others, these pass the gate: {printable(', '.join(passing))}."
    if names := [printable(each.checkpoint.name) for each in ranking.equals]:
        yield f"On {episodes} episodes, these cannot be told apart from it: {', '.join(names)}."
    if any(verdict_of(entrant) == _UNJUDGED for entrant in ranking.entrants):
        yield f"`{_UNJUDGED}` is neither a pass nor a failure. --confirm N gates the first N."


def lines_of(ranking: Ranking) -> Iterator[str]:
    yield from _table(ranking)
    yield _MEANING
    ordering = {each.label for each in ranking.criteria}
    if others := [x for x in labels_of(ranking.thresholds.cases) if x not in ordering]:
        yield f"These count in the whole gate, and not in the order: {', '.join(others)}."
    for entrant in ranking.entrants:
        if entrant.error or (entrant.standing.obstacles and not entrant.confirmation):
            yield f"{printable(entrant.checkpoint.name)}: {printable(_note(entrant))}"
    for entrant in ranking.entrants:
        yield from _confirmation(entrant, ranking) if entrant.confirmation else ()
    yield ""
    yield from _conclusion(ranking)
