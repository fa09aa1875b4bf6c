"""`index.html`: one file that needs no script and no network."""

from __future__ import annotations

import base64
import io
import json
import re
import shlex
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from itertools import islice
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from robustgate.checks.details import Chart
from robustgate.checks.regression import RegressionDetails
from robustgate.checks.wording import capitalised, percent
from robustgate.core.output import as_lines
from robustgate.report import text
from robustgate.report.coverage import tried, untested
from robustgate.report.felling import aim_in, felling_charts
from robustgate.report.grids import Grid, figure_of, gridded
from robustgate.report.margins import bar, gauge, margin
from robustgate.report.result import (
    Result,
    Run,
    checkpoint,
    details_of,
    message,
    portable,
    replay_path,
    sentence,
)
from robustgate.threats.base import THREATS
from robustgate.vlm.requirements import SceneDetails

_MOST_CHARTED = 48
_MOST_EPISODE_BYTES, _MOST_SCENE_BYTES = 5_000_000, 3_000_000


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


def charts_of(result: Result) -> dict[str, list[Chart]]:
    """Return a result's charts under their titles. Those of one title share their axes."""
    own = details_of(result).charts(result) if result.value is not None else ()
    found: dict[str, list[Chart]] = {}
    for chart in (*felling_charts(result), *own):
        found.setdefault(chart.title, []).append(chart)
    return found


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


def _prose(sentence: str) -> Markup:
    """Escape a message, and set what it has between backticks as code."""
    return Markup(re.sub("`([^`\n]+)`", r"<code>\1</code>", str(escape(sentence))))


def _figures(result: Result) -> str:
    """Return a result's message, less its first line and its command, which stand elsewhere."""
    return message(replace(result, rerun="")).partition("\n")[2]


def _replay_command(result: Result, folder: Path, filmed: set[str]) -> str:
    """It writes a video of a victim that could be filmed, and otherwise a GIF."""
    if "condition" not in result.details.get("worst_episode", {}):
        return ""
    out = replay_path(folder, result.id, ".webm" if result.victim in filmed else ".gif")
    return shlex.join(["robustgate", "replay", result.id, f"--reports={folder}", f"--out={out}"])


def _rerun_command(result: Result, folder: Path) -> str:
    """It reports below the page's own folder, which a merged or stored result does not know."""
    try:
        words = [word for word in shlex.split(result.rerun) if "--robust-reports=" not in word]
    except ValueError:  # in a stored file, anything
        return ""
    return shlex.join([*words, f"--robust-reports={folder / 'rerun'}"]) if words else ""


@cache
def _meanings() -> dict[str, dict[str, str]]:
    return tomllib.loads((files("robustgate.report") / "page/words.toml").read_text("utf-8"))


def _words_in(body: str) -> dict[str, dict[str, str]]:
    """Return by kind the terms that the page uses. A threat with no entry has its own phrase."""
    shown, meanings = re.sub("<[^>]*>", " ", body), _meanings()
    phrases = {
        name: capitalised(re.sub(r"\{\w+\}", "X", threat.PHRASE.replace("{name}", name))) + "."
        for name, threat in THREATS.items()
    }
    kinds = meanings | {"Threats": phrases | meanings["Threats"]}

    def used_in(prose: str) -> dict[str, dict[str, str]]:
        words = f" {re.sub('[^a-z]+', ' ', prose.lower())} "
        return {
            kind: {
                term: terms[term]
                for term in sorted(terms, key=str.lower)
                if any(f" {term.lower().replace('_', ' ')}{end} " in words for end in ("", "s"))
            }
            for kind, terms in kinds.items()
        }

    # An explanation may use a term too.
    return used_in(" ".join([shown, *(" ".join(x.values()) for x in used_in(shown).values())]))


def page_templates() -> Environment:
    """Return the templates of every page, which escape all text that they are given."""
    return Environment(
        loader=PackageLoader("robustgate.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def html_document(run: Run, folder: Path = Path("reports")) -> str:
    """`folder` is where the page will lie, beside its `results.json`."""
    results = sorted(run.results, key=lambda result: result.gravity)
    closing, folder = text.closing_by_kind(run), Path(portable(str(folder)))
    loaded = {result.subject: result.provenance for result in run.results if result.provenance}
    places = {id(result): place for place, result in enumerate(results, 1)}
    levels = [result.provenance.get("confidence") for result in results]
    filmed = {x.victim for x in results if "video" in x.details.get("worst_episode", {})}
    charted = set(map(id, islice(filter(charts_of, results), _MOST_CHARTED)))  # the gravest
    pages = page_templates()
    pages.filters |= {"checkpoint": checkpoint, "bar": bar, "change": _change, "prose": _prose}
    pages.tests |= {
        "grid": lambda entry: isinstance(entry, Grid),
        "of_scenes": lambda details: isinstance(details, SceneDetails),
    }
    helpers = (aim_in, charts_of, details_of, figure_of, gauge, gridded, margin, sentence)
    pages.globals |= {helper.__name__: helper for helper in (*helpers, tried, untested)} | {
        "text": text,
        "figures": _figures,
        "anchor": lambda result: f"r{places[id(result)]}",
        "replay_command": partial(_replay_command, folder=folder, filmed=filmed),
        "rerun_command": partial(_rerun_command, folder=folder),
        "drawn": _drawn,
        "chart_fits": lambda result: id(result) in charted,
        "episode_fits": _room_for(_MOST_EPISODE_BYTES),
        "scene_fits": _room_for(_MOST_SCENE_BYTES),
        "words_in": _words_in,
    }
    page = pages.get_template("index.html.jinja").render(
        run=run,
        answer=text.answer(run),
        verdict=closing.verdict[0],
        confidences=sorted({percent(x) for x in levels if isinstance(x, float)}),
        remarks=closing.errors + closing.partiality,
        asides=closing.asides,
        red=[result for result in results if not result.passed],
        closest=sorted((result for result in results if result.passed), key=margin),
        victims=text.by_victim(results),
        provenance=[
            (name, _inputs(record))
            for name, record in [("The run", run.provenance), *loaded.items()]
        ],
    )
    return as_lines(page) + "\n"
