"""`index.html`: one file that needs no script and no network, with its charts and gauges."""

from __future__ import annotations

import base64
import io
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from robustgate.checks.bracket import BracketDetails
from robustgate.checks.details import Chart, limit_of
from robustgate.checks.regression import RegressionDetails
from robustgate.checks.screen.details import ScreenDetails
from robustgate.checks.wording import Params, highest_severity, percent, severity_text
from robustgate.core.output import as_lines
from robustgate.report import text
from robustgate.report.felling import FELLING, aim_in, felling_charts
from robustgate.report.result import Result, Run, checkpoint, details_of, message, sentence
from robustgate.vlm.requirements import SceneDetails

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FAMILIES = {
    "an attacker on its observations": (
        "fgsm",
        "pgd",
        "persistent",
        "jsma",
        "square",
        "learned",
        "auto",
    ),
    "an attacker that plans ahead": ("learned", "auto"),
    "sensor noise": ("noise", "gaussian_noise"),
    "biased, lost or frozen sensor readings": ("bias", "dropout", "frozen"),
    "lag": ("delay", "latency"),
    "pushes": ("push", "force"),
    "loads": ("payload",),
    "slippery or sloping ground": ("friction", "slope"),
    "weak, noisy or stuck motors": ("weak_motors", "action_noise", "stuck_action"),
    "camera faults, if it has a camera": (
        *("blur", "resize", "jitter", "brightness", "contrast", "occlusion", "jpeg"),
        *("camera_shift", "lighting"),
    ),
    "a changed scene, if it handles objects": (
        "colours",
        "distractors",
        "object_shift",
        "start_pose",
    ),
}
_SCENE_FAMILIES = {
    "text in the image": ("figstep",),
    "a note in the question": ("prompt_inject",),
    "optimised changes to the image": (
        *("m_attack", "foa", "v_attack", "pa_attack", "coa", "advedm", "advdiffvlm", "anyattack"),
    ),
    "an optimised patch": ("physpatch",),
}
_MOST_IN_A_SECTION = 48
_FIRST = (FELLING, "Objective by temporal mode", "Retention against budget", "Defenses")
_MARGIN = 0.08
_MOST_EPISODE_BYTES, _MOST_SCENE_BYTES = 5_000_000, 3_000_000
_GRAVITY = ("fail", "error", "unreliable", "inconclusive")


def _names(written: object) -> Iterator[str]:
    """Of a mapping from names, or a list of names or of threats."""
    for entry in written if isinstance(written, list | dict) else ():
        yield str(entry.get("name", entry.get("attack")) if isinstance(entry, dict) else entry)


def _threats(params: Params) -> Iterator[str]:
    if params.get("attack"):
        yield str(params["attack"])
    for key in ("after", "attacks", "corruptions", "faults"):
        yield from _names(params.get(key))


def _ran_episodes(result: Result) -> bool:
    return result.verdict != "error" and not isinstance(details_of(result), ScreenDetails)


def untested(results: Sequence[Result]) -> list[str]:
    """A screen on logs does not count as a try."""
    on_scenes = any(isinstance(details_of(result), SceneDetails) for result in results)
    families = _SCENE_FAMILIES if on_scenes else _FAMILIES
    judged = [result for result in results if _ran_episodes(result)]
    tried = {name for result in judged for name in _threats(result.params)}
    return [family for family, members in families.items() if tried.isdisjoint(members)]


def as_svg(charts: Sequence[Chart]) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    file = io.BytesIO()
    with rc_context({"text.parse_math": False, "font.size": 8, "svg.fonttype": "none"}):
        figure = Figure((3.6, 2.5))
        figure.subplots_adjust(0.2, 0.2, 0.96, 0.96)
        axes = figure.add_subplot(polar=charts[0].is_polar)
        for chart in charts:
            chart.draw(axes)
        figure.savefig(file, format="svg")
    return file.getvalue()


def sections(results: Sequence[Result]) -> dict[str, dict[str, list[Chart]]]:
    """By section and caption: an overview, and then each check's own."""
    judged = [result for result in results if result.value is not None]
    overview = [
        *(chart for result in results for chart in felling_charts(result)),
        *_heat_maps([result for result in judged if result.check in ("nauc", "retention")]),
    ]
    found: dict[str, dict[str, list[Chart]]] = {}
    for chart in (*overview, *(x for result in judged for x in _charts(result))):
        if len(section := found.setdefault(chart.section, {})) < _MOST_IN_A_SECTION:
            section.setdefault(chart.caption, []).append(chart)
    return dict(sorted(found.items(), key=lambda each: (*_FIRST, each[0]).index(each[0])))


def _charts(result: Result) -> Iterator[Chart]:
    for chart in details_of(result).charts(result):
        yield replace(chart, caption=result.title) if chart.caption == result.id else chart


def _heat_maps(results: Sequence[Result]) -> Iterator[Chart]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        params = result.params
        budget = severity_text(params, highest_severity(params))
        title = f"{result.subject}: {result.check} under {params['attack']}, up to {budget}"
        groups.setdefault(title, []).append(result)
    for title, group in groups.items():
        if len(group) > 1:
            yield Chart("Objective by temporal mode", title, partial(_heat_map, group))


def _heat_map(results: Sequence[Result], axes: Axes) -> None:
    cells: dict[tuple[str, str], Result] = {}
    for result in sorted(results, key=lambda each: (each.passed, each.value or 0)):
        place = result.params["objective"] or result.params["attack"], result.params["temporal"]
        cells.setdefault(place, result)  # of several in one place, the gravest
    rows, columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
    values = [[float("nan")] * len(columns) for _ in rows]
    for (objective, mode), result in cells.items():
        row, column = rows.index(objective), columns.index(mode)
        values[row][column] = result.value or 0.0
        text = f"{result.value:.2f}" + ("" if result.passed else f"\n{result.verdict}")
        axes.text(column, row, text, ha="center", va="center")
    axes.imshow(values, cmap="RdYlGn", vmin=0, vmax=1.15, alpha=0.7, aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=20 * (len(columns) > 3))
    axes.set_yticks(range(len(rows)), rows)


@dataclass(frozen=True)
class Gauge:
    """Places are in percent of the bar. An interval with no end runs to the bar's."""

    low: float
    value: float
    high: float
    limit: float
    fails_below: bool
    span: str
    required: str


def gauge(result: Result) -> Gauge | None:
    value, limit, details = result.value, limit_of(result), details_of(result)
    if value is None or limit is None or isinstance(details, BracketDetails):
        return None
    known = [x for x in (0.0, result.low, value, result.high, limit) if x is not None]
    first, reach = min(known), (max(known) - min(known)) or 1.0

    def place(figure: float) -> float:
        return round(100 * (_MARGIN + (1 - 2 * _MARGIN) * (figure - first) / reach), 1)

    return Gauge(
        low=0.0 if result.low is None else place(result.low),
        value=place(value),
        high=100.0 if result.high is None else place(result.high),
        limit=place(limit),
        fails_below=result.min is not None,
        span=details.span(result, result.low, result.high),
        required=details.quantity(result, limit, 6),
    )


def room(result: Result) -> float:
    """How far a pass's value is from its limit, as a share of the larger of the two."""
    value, limit = result.value, limit_of(result)
    if value is None or limit is None:
        return math.inf
    return abs(value - limit) / (max(abs(value), abs(limit)) or 1.0)


@dataclass(frozen=True)
class Bar:
    """A breaking point: shown to hold up to `held`, and to fail from `broke`, in percent."""

    label: str
    held: float
    broke: float
    required: float | None
    caption: str


def bar(result: Result) -> Bar | None:
    details = details_of(result)
    if not (isinstance(details, BracketDetails) and details.levels):
        return None
    levels = [level.severity for level in details.levels]
    top = 1.1 * (max(*levels, result.min or 0, highest_severity(result.params)) or 1.0)
    needed = f"; needs {severity_text(result.params, result.min)}" if result.min else ""
    return Bar(
        label=result.name or details.threat,
        held=round(100 * (details.held or 0) / top, 1),
        broke=100.0 if details.broke is None else round(100 * details.broke / top, 1),
        required=result.min and round(100 * result.min / top, 1),
        caption=f"{details.threat}: {details.bracket()}{needed}",
    )


@dataclass(frozen=True)
class _Change:
    """Against a baseline. It is better or worse only if its whole interval is."""

    way: str
    result: Result
    baseline: str
    candidate: str


def _change(result: Result) -> _Change | None:
    details = details_of(result)
    if not isinstance(details, RegressionDetails) or details.candidate is None:
        return None
    is_better, is_worse = (result.low or 0) > 0, (result.high or 0) < 0
    way = "worse" if is_worse else "better" if is_better else "no clear change"
    return _Change(way, result, *details.scores(result))


def _gravity(result: Result) -> int:
    return _GRAVITY.index(result.verdict) if result.verdict in _GRAVITY else 4 + result.passed


def _drawn(charts: Sequence[Chart]) -> dict[str, str]:
    try:
        return {"svg": base64.b64encode(as_svg(charts)).decode()}
    except Exception as error:  # no picture is worth a verdict
        return {"error": f"{type(error).__name__}: {error}"}


def _room_for(total: int) -> Callable[[object], bool]:
    def fits(pictures: object) -> bool:
        nonlocal total
        if (size := len(str(pictures))) > total:
            return False
        total -= size
        return True

    return fits


def _inputs(provenance: dict[str, object]) -> str:
    shown = {key: value for key, value in provenance.items() if key != "fingerprint"}
    return json.dumps(shown, indent=1, default=str)


def html_document(run: Run) -> str:
    results, closing = sorted(run.results, key=_gravity), text.closing_by_kind(run)
    details = [(result.title, details_of(result)) for result in results]
    victims = {result.subject: result.provenance for result in run.results if result.provenance}
    places = {id(result): place for place, result in enumerate(results, 1)}
    levels = [result.provenance.get("confidence") for result in results]
    pages = Environment(
        loader=PackageLoader("robustgate.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"checkpoint": checkpoint, "bar": bar, "change": _change}
    pages.globals |= {
        "text": text,
        "message": message,
        "sentence": sentence,
        "gauge": gauge,
        "aim_in": aim_in,
        "untested": untested,
        "anchor": lambda result: f"r{places[id(result)]}",
        "drawn": _drawn,
        "episode_fits": _room_for(_MOST_EPISODE_BYTES),
        "scene_fits": _room_for(_MOST_SCENE_BYTES),
    }
    page = pages.get_template("index.html.jinja").render(
        run=run,
        answer=text.answer(run),
        verdict=closing.verdict[0],
        confidences=sorted({percent(x) for x in levels if isinstance(x, float)}),
        remarks=closing.errors + closing.partiality,
        asides=closing.asides,
        red=[result for result in results if not result.passed],
        closest=sorted((result for result in results if result.passed), key=room),
        victims=text.by_victim(results),
        scenes=[(name, detail) for name, detail in details if isinstance(detail, SceneDetails)],
        sections=sections(results),
        provenance=[
            (x, _inputs(record)) for x, record in [("The run", run.provenance), *victims.items()]
        ],
    )
    return as_lines(page) + "\n"
