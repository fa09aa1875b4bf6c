"""A history as a page, as a Markdown table, and in the comment on a pull request."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from robustgate.checks.details import limit_of
from robustgate.core.output import as_lines, sealed
from robustgate.report.ci import escaped, markdown_document, markdown_table, shortened
from robustgate.report.history import timeline
from robustgate.report.history.timeline import KINDS, WORSE, History, Series, Stored, figure, limits
from robustgate.report.html import page_templates
from robustgate.report.result import sentence
from robustgate.report.text import answer

MOST_COMMENT_BYTES = 64_000
"""GitHub takes 65,536 characters, and the workflow adds a line."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 356, 10, 108


def findings(history: History) -> Iterator[tuple[str, Series, str]]:
    """Yield what happened in the newest run, with the gravest first, and then earlier declines."""
    last = len(history.runs) - 1
    for kind in KINDS:
        for series in history.series:
            if text := series.events[last].get(kind):
                yield f"{kind} in {history.runs[last].label}", series, text
    for series in history.series:
        declines = [place for place in series.results if WORSE in series.events[place]]
        if declines and declines[-1] != last:
            label, text = history.runs[declines[-1]].label, series.events[declines[-1]][WORSE]
            yield f"{WORSE} in an earlier run", series, f"in {label}, {text}"


def _events(series: Series, place: int) -> list[tuple[str, str]]:
    return [(kind, series.events[place][kind]) for kind in KINDS if kind in series.events[place]]


def _cell(series: Series, place: int) -> str:
    parts = []
    if result := series.results.get(place):
        parts.append(escaped(f"{figure(result)} {result.verdict}"))
    parts += [f"**{kind}:** {escaped(text)}" for kind, text in _events(series, place)]
    if place in series.doubts:
        parts.append("The task may differ.")
    return "<br>".join(parts) or "-"


def _table(history: History) -> str:
    """Put the gravest rows first, so that a comment which is cut short still has them."""
    places = range(len(history.runs))

    def gravity(series: Series) -> int:
        return min(map(KINDS.index, series.events[places[-1]]), default=len(KINDS))

    runs = [
        "<br>".join(map(escaped, [stored.label, stored.date, stored.run.verdict]))
        for stored in history.runs
    ]
    rows = [
        [
            *map(escaped, [series.latest.victim, series.full_title, limits(series.latest)]),
            *(_cell(series, place) for place in places),
        ]
        for series in sorted(history.series, key=gravity)
    ]
    parts = [
        f"**{escaped(history.headline)}**",
        *(f"Note: {escaped(remark)}" for remark in history.remarks),
        markdown_table(["victim", "requirement", "threshold", *runs], rows),
    ]
    return "\n\n".join(parts) + "\n"


def history_markdown(history: History) -> str:
    return sealed(f"<!-- robustgate history -->\n## robustgate history\n\n{_table(history)}")


def _last_releases(runs: Sequence[Stored], victims: set[str]) -> list[Stored]:
    """Return the newest run, and each victim's newest whole run or else its newest run."""
    places = {len(runs) - 1}
    for victim in victims:
        having = [place for place, stored in enumerate(runs) if victim in stored.victims]
        places |= set(([place for place in having if runs[place].covers(victim)] or having)[-1:])
    return [runs[place] for place in sorted(places)]


def comment(folder: Path, earlier: Sequence[Path]) -> str:
    """Return a run's summary, and its figures beside those of the last release."""
    current = timeline.read_stored(folder, "this run")
    runs, remarks = timeline.read_runs(earlier)
    remarks += [f"{x.label} is this run, and is left out." for x in runs if x.run == current.run]
    runs = [stored for stored in runs if stored.run != current.run]
    if runs and current.run.results:
        releases = _last_releases(runs, current.victims)
        beside = _table(timeline.history_of([*releases, current], remarks))
    else:
        notes = [f"Note: {escaped(remark)}" for remark in remarks]
        beside = "\n\n".join([*notes, "There are no figures to compare.\n"])
    summary, beside = markdown_document(current.run), f"\n### Beside the last release\n\n{beside}"
    room = max(MOST_COMMENT_BYTES - len(beside.encode()), MOST_COMMENT_BYTES * 2 // 3)
    summary = shortened(summary, room)
    return summary + shortened(beside, MOST_COMMENT_BYTES - len(summary.encode()))


@dataclass(frozen=True)
class _Mark:
    """One figure of a chart, in the picture's coordinates."""

    x: float
    value: float
    low: float
    high: float
    limit: float | None


@dataclass(frozen=True)
class _Chart:
    columns: list[float]
    half: float
    """Half the width of a run's column."""
    marks: dict[int, _Mark]
    ticks: list[tuple[float, str]]


def _chart(series: Series, count: int) -> _Chart | None:
    def is_finite(number: float | None) -> bool:
        return number is not None and math.isfinite(number)

    results = {at: result for at, result in series.results.items() if is_finite(result.value)}
    if len(results) < 2:
        return None
    numbers = [(x.value, x.low, x.high, limit_of(x)) for x in results.values()]
    known = [number or 0.0 for row in numbers for number in row if is_finite(number)]
    least, most, half = min(known), max(known), (_RIGHT - _LEFT) / count / 2

    def height(number: float | None, otherwise: float = 0) -> float:
        if number is None or not is_finite(number):
            return otherwise
        return round(_BOTTOM - (_BOTTOM - _TOP) * (number - least) / ((most - least) or 1), 1)

    columns = [round(_LEFT + half * (2 * place + 1), 1) for place in range(count)]
    marks = {
        place: _Mark(
            columns[place],
            height(value),
            height(low, _BOTTOM + _TOP),
            height(high, 0),
            height(limit) if is_finite(limit) else None,
        )
        for place, (value, low, high, limit) in zip(results, numbers, strict=True)
    }
    ticks = [(height(end), timeline.amount(results[max(results)], end)) for end in (least, most)]
    return _Chart(columns, round(half, 1), marks, ticks)


def history_page(history: History) -> str:
    anchors = {id(series): f"r{number}" for number, series in enumerate(history.series, 1)}
    page = (
        page_templates()
        .get_template("history.html.jinja")
        .render(
            history=history,
            findings=list(findings(history)),
            timeline=timeline,
            answer=answer,
            sentence=sentence,
            events=_events,
            chart_of=lambda series: _chart(series, len(history.runs)),
            anchor=lambda series: anchors[id(series)],
        )
    )
    return as_lines(page) + "\n"
