"""Draws each checkpoint's margins against its training step."""

import math

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from robustgate.tools.columns import printable
from robustgate.tools.ranking.entrant import Entrant
from robustgate.tools.ranking.race import Ranking
from robustgate.tools.ranking.table import BEST, TIED, WORSE, place_of, verdict_of
from robustgate.tools.sweep.output import as_png

_MOST_LINES, _MOST_NAMES = 9, 40
_Points = list[tuple[float, Entrant]]


def _short(text: str) -> str:
    return printable(text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}")


def _height(entrant: Entrant, requirement: int | None = None) -> float:
    margins = [x.value for x in entrant.standing.margins if requirement in (None, x.requirement)]
    return min(margins) if margins and math.isfinite(min(margins)) else math.nan


def _plot(axes: Axes, ranking: Ranking, points: _Points, is_series: bool) -> None:
    places = [place for place, _ in points]
    for index, criterion in enumerate(ranking.criteria[:_MOST_LINES]):
        heights = [_height(each, index) for _, each in points]
        style = ".-" if is_series else "."
        axes.plot(places, heights, style, color=f"C{index}", lw=1, label=_short(criterion.label))
    verdict = verdict_of(ranking.entrants[0])
    marks = {
        BEST: ("*", 16, "black", f"best; its verdict: {verdict}"),
        TIED: ("o", 8, "black", "cannot be told apart from it"),
        WORSE: ("o", 8, "none", "clearly worse"),
    }
    for kind, (marker, size, face, label) in marks.items():
        own = [(place, _height(x)) for place, x in points if place_of(x, ranking) == kind]
        xs, ys = [x for x, _ in own], [y for _, y in own]
        axes.plot(xs, ys, marker, ms=size, mfc=face, mec="black", label=label)
    blank = [place for place, each in points if math.isnan(_height(each))]
    label = (
        "broken, or without a value" if any(map(math.isnan, map(_height, ranking.entrants))) else ""
    )
    axes.plot(blank, [0.03] * len(blank), "rx", transform=axes.get_xaxis_transform(), label=label)
    axes.axhline(0, color="black", linestyle="--", linewidth=0.8, label="the limit")


def draw(ranking: Ranking) -> bytes:
    """Checkpoints whose names tell no step stand in a panel of their own."""
    stepped: _Points = [
        (x.checkpoint.step, x) for x in ranking.entrants if x.checkpoint.step is not None
    ]
    stepped.sort(key=lambda each: each[0])
    named: _Points = list(enumerate(x for x in ranking.entrants if x.checkpoint.step is None))
    panels = [each for each in (stepped, named) if each]
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((9.5, 4.6), layout="constrained")
        widths = [len(each) + 1 for each in panels]
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
        for axes, points in zip(grid, panels, strict=True):
            is_series = points is stepped and len(dict(points)) == len(points)
            _plot(axes, ranking, points, is_series)
            _label_steps(axes) if points is stepped else _label_names(axes, points)
        _scale(grid[0], ranking)
        figure.suptitle(f"{_short(ranking.thresholds.name)}: each checkpoint's narrowest margin")
        figure.legend(
            *grid[0].get_legend_handles_labels(), loc="outside right center", frameon=False
        )
        return as_png(figure)


def _label_steps(axes: Axes) -> None:
    axes.set_xlabel("training step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _label_names(axes: Axes, points: _Points) -> None:
    names = [_short(each.checkpoint.name) for _, each in points[:_MOST_NAMES]]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_xlim(-0.6, len(points) - 0.4)


def _scale(axes: Axes, ranking: Ranking) -> None:
    """An untrained checkpoint may miss a limit tenfold, which would flatten all the others."""
    margins = [x.value for entrant in ranking.entrants for x in entrant.standing.margins]
    axes.set_ylabel("margin, as a share of the limit")
    if any(2 < abs(margin) < math.inf for margin in margins):
        axes.set_yscale("symlog", linthresh=1, linscale=2)
        axes.set_ylabel("margin, as a share of the limit (logarithmic past 100%)")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
