"""The chart of the smallest push that failed an episode, by the side that it came from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from robustgate.checks.details import AimFound, Chart
from robustgate.checks.wording import severity_text
from robustgate.report.result import Result, details_of
from robustgate.stats.directions import mildest_by_direction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLE = "The smallest {} that made it fail, by direction"
_AT_ONE_SIZE = "The sides from which a {} made it fail"

Blows = Sequence[tuple[float, float]]
"""Where each drove the body, in degrees, and its severity."""


def aim_in(result: Result) -> AimFound | None:
    return getattr(details_of(result), "aim", None)


def felling_charts(result: Result) -> Iterator[Chart]:
    judged, aim = defaultdict(list), aim_in(result)
    for blow in filter(None, (row.get("blow") for row in result.failures)):
        judged[blow["fault"]].append((blow["towards"], blow["severity"]))
    tried = {fault: blows for fault, blows in aim.felled.items() if blows} if aim else {}
    is_one_size = not aim and all(map(result.params.get, ("attack", "budget")))
    for fault in dict.fromkeys([*judged, *tried]):
        draw = partial(_draw, fault, judged[fault], tried.get(fault, []), is_one_size)
        yield Chart((_AT_ONE_SIZE if is_one_size else _TITLE).format(fault), draw, is_polar=True)


def _draw(fault: str, judged: Blows, tried: Blows, is_one_size: bool, axes: Axes) -> None:
    from matplotlib.ticker import MaxNLocator

    mildest = mildest_by_direction([*tried, *judged])
    top = 1.15 * max(level for _, level in mildest)
    for blows, marker, label in (
        (judged, "o", "judged episode"),
        (tried, "x", "try of the search"),
    ):
        if own := [blow for blow in mildest if blow in blows]:
            origins, levels = [math.radians(way + 180) for way, _ in own], [x for _, x in own]
            axes.plot(origins, levels, marker, color="#cf222e", markersize=4, label=label)
    axes.set_position((0.03, 0.24, 0.6, 0.66))
    axes.set_ylim(0, top)
    axes.set_xticks([quarter * math.pi / 2 for quarter in range(4)], ["+x", "+y", "-x", "-y"])
    axes.tick_params(labelsize="small", pad=-2)
    axes.set_yticks([ring for ring in MaxNLocator(4).tick_values(0, top) if 0 < ring < top])
    axes.grid(linewidth=0.4)
    way, level = min(mildest, key=lambda blow: blow[1])
    amount = severity_text({"attack": fault}, level)
    axes.set_rlabel_position(way)  # type: ignore[attr-defined]  # opposite the smallest
    smallest = f"Smallest: {amount}\n(towards {round(way) % 360} degrees)"
    axes.figure.legend(
        loc="center right",
        title=f"Only {amount} was tried" if is_one_size else smallest,
        frameon=False,
        fontsize="small",
        alignment="left",
    )
    axes.figure.text(
        0.02,
        0.02,
        "Each mark lies on the side that the push came from, in the world's\n"
        "frame. Each is an upper bound: a smaller push may do it too,\n"
        "and a side with no mark may not be safe.",
        fontsize="small",
    )
