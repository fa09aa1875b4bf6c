"""A sweep's result for the terminal: a table for each victim, with a line for each curve."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from robustgate.core.errors import number
from robustgate.tools.columns import aligned, printable

_Row = Mapping[str, Any]
_CURVE = ("attack", "objective", "temporal", "defense", "attacker")
_MOST_CURVES = 40
_NEGLIGIBLE = 0.05
_MEANING = (
    "nAUC is the share of the clean return, above the floor, that is kept on average over the "
    "budgets.\nIt has no value unless the clean return is clearly above the floor."
)


def _nauc(row: _Row) -> str:
    if row["unreliable"]:
        return "unreliable"
    if row["nauc"] is None:
        return "-"
    return f"{number(row['nauc'])} ({number(row['nauc_low'])} to {number(row['nauc_high'])})"


def _table(rows: Sequence[_Row]) -> Iterator[str]:
    curves: dict[tuple[str, ...], dict[float, _Row]] = {}
    for row in rows:
        curves.setdefault(tuple(row[key] for key in _CURVE), {})[row["budget"]] = row
    budgets = sorted({row["budget"] for row in rows})
    keys = [key for key in _CURVE if any(row[key] not in ("", "none", "full") for row in rows)]
    headings, lines = [f"at {budget:.4g}" for budget in budgets], []
    for points in list(curves.values())[:_MOST_CURVES]:
        first = next(iter(points.values()))
        means = [number(points[each]["mean"] if each in points else None) for each in budgets]
        lines.append([*(first[key] or None for key in keys), *means, _nauc(first)])
    yield from aligned([*keys, *headings, "nAUC (95% interval)"], lines, headings)
    if len(curves) > _MOST_CURVES:
        yield f"and {len(curves) - _MOST_CURVES} more curves, in summary.csv"


def summary_lines(summary: Sequence[_Row]) -> Iterator[str]:
    """From the rows of `summary.json`."""
    for victim, group in groupby(summary, lambda row: row["victim"]):
        rows = list(group)
        episodes = rows[0]["episodes"]
        yield f"{printable(victim)}: mean return at each budget, over {episodes} episodes"
        yield from _table(rows)
        if (useless := rows[0]["useless_retention"]) and useless > _NEGLIGIBLE:
            yield (
                f"Holding still or acting at random keeps {useless:.0%} of the clean return, so a "
                "retention up to that shows nothing."
            )
        for reason in dict.fromkeys(row["unreliable"] for row in rows if row["unreliable"]):
            yield f"unreliable: {printable(reason)}"
        yield ""
    if summary:
        yield _MEANING
