"""What a screen found, and its chart."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from robustgate.checks.details import Bounds, Chart, Details, Figure, Outcome, colour_of
from robustgate.checks.wording import apart, circumstance, percent
from robustgate.core.errors import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Separation(Bounds):
    min: float | None


class ScreenDetails(Details):
    ir: Bounds
    sr: Separation
    raw_ir: Figure
    reference_ir: Bounds | None = None
    score: Figure = None
    """The smaller of the two relative margins."""
    acpc_by_step: list[Figure]
    winner_certified: Figure
    elites_certified: Figure
    pairs: int
    histories: dict[str, object]

    def _separation(self) -> str:
        sr = self.sr
        against = f" against min {sr.min:g}" if sr.min else ""
        return f"SR {number(sr.value)} [{number(sr.low)}, {number(sr.high)}]{against}"

    def sentence(self, outcome: Outcome) -> str | None:
        if outcome.value is None:
            return None
        # The screen's own `horizon` hides the attack's.
        params = {key: each for key, each in outcome.params.items() if key != "horizon"}
        ir, sr = self.beside(outcome, outcome.value, outcome.max), self.sr
        relative = " times the reference's" if self.reference_ir else ""
        found = (
            f"{circumstance(params)}, its predictions moved by an IR of {ir}{relative}, and it "
            f"told {apart(sr.value or 0.0, sr.min, percent)} of different states apart (SR)"
        )
        if outcome.max is None or sr.min is None:
            return f"{found}."
        return f"{found}; IR must be at most {outcome.max:g}, and SR at least {percent(sr.min, 6)}."

    def lead(self, check: str) -> str:
        return f"{self._separation()}, IR"

    def qualifier(self) -> str:
        return f" ({self._separation()})"

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        yield Chart("IR against SR", partial(self._draw, outcome))

    def _draw(self, outcome: Outcome, axes: Axes) -> None:
        rows = [(x.value, x.low, x.value if x.high is None else x.high) for x in (self.ir, self.sr)]
        ((ir, *across), (sr, *up)), colour = np.array(rows, float), colour_of(outcome)
        axes.plot(across, [sr, sr], [ir, ir], up, color=colour, linewidth=0.8)
        axes.plot(ir, sr, "o", color=colour, markersize=3)
        axes.annotate(outcome.victim, (ir, sr), (4, -9), textcoords="offset points", fontsize=7)
        most, least = np.array([outcome.max, self.sr.min], float)
        axes.plot([0, most, most], [least, least, 1], "k--", linewidth=0.8)
        axes.set(xlabel="IR (passes inside the dashed corner)", ylabel="SR")
        axes.margins(x=0.25)
