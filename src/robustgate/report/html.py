"""`index.html`: one file that needs no script and no network."""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from robustgate.checks.details import Chart
from robustgate.checks.regression import RegressionDetails
from robustgate.checks.wording import percent
from robustgate.core.output import as_lines
from robustgate.report import figures, gauges, text
from robustgate.report.coverage import untested
from robustgate.report.result import Result, Run
from robustgate.vlm.details import SceneDetails

_MOST_EPISODE_BYTES, _MOST_SCENE_BYTES = 5_000_000, 3_000_000
_ASIDES, _SAID_BY_VICTIM = ("note:", "device:", "cache:"), "checkpoint:"
_GRAVITY = ("fail", "error", "unreliable", "inconclusive")


@dataclass(frozen=True)
class _Change:
    """Against a baseline. It is better or worse only if its whole interval is."""

    way: str
    result: Result
    baseline: str
    candidate: str


def _change(result: Result) -> _Change | None:
    details = text.details_of(result)
    if not isinstance(details, RegressionDetails) or details.candidate is None:
        return None
    is_better, is_worse = (result.low or 0) > 0, (result.high or 0) < 0
    way = "worse" if is_worse else "better" if is_better else "no clear change"
    return _Change(way, result, *details.scores(result))


def _gravity(result: Result) -> int:
    return _GRAVITY.index(result.verdict) if result.verdict in _GRAVITY else 4 + result.passed


def _drawn(charts: Sequence[Chart]) -> dict[str, str]:
    try:
        return {"svg": base64.b64encode(figures.as_svg(charts)).decode()}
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
    shown = {key: each for key, each in provenance.items() if key != "fingerprint"}
    return json.dumps(shown, indent=1, default=str)


def html_document(run: Run) -> str:
    results, debts = sorted(run.results, key=_gravity), text.debts(run)
    *remarks, verdict = (line for line in text.closing(run) if line not in debts)
    details = [(each.title, text.details_of(each)) for each in results]
    victims = {each.subject: each.provenance for each in run.results if each.provenance}
    places = {id(each): place for place, each in enumerate(results, 1)}
    levels = [each.provenance.get("confidence") for each in results]
    pages = Environment(
        loader=PackageLoader("robustgate.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"checkpoint": text.checkpoint, "bar": gauges.bar, "change": _change}
    pages.globals |= {
        "text": text,
        "gauge": gauges.gauge,
        "untested": untested,
        "anchor": lambda result: f"r{places[id(result)]}",
        "drawn": _drawn,
        "episode_fits": _room_for(_MOST_EPISODE_BYTES),
        "scene_fits": _room_for(_MOST_SCENE_BYTES),
    }
    page = pages.get_template("index.html.jinja").render(
        run=run,
        answer=text.answer(run),
        verdict=verdict,
        confidences=sorted({percent(x) for x in levels if isinstance(x, float)}),
        remarks=[each for each in remarks if not each.startswith((*_ASIDES, _SAID_BY_VICTIM))],
        asides=[each for each in remarks if each.startswith(_ASIDES)],
        red=[each for each in results if not each.passed],
        closest=sorted((each for each in results if each.passed), key=gauges.room),
        victims=text.by_victim(results),
        scenes=[(name, each) for name, each in details if isinstance(each, SceneDetails)],
        sections=figures.sections(results),
        provenance=[
            (x, _inputs(each)) for x, each in [("The run", run.provenance), *victims.items()]
        ],
    )
    return as_lines(page) + "\n"
