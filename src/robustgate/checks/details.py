"""What a check found besides its value, and how a report says and draws that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, JsonValue

from robustgate.checks.wording import Params, apart, circumstance, figure, severity_text, whence
from robustgate.core.errors import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Figure = float | None
"""None where it is not finite, which JSON cannot hold."""


class Outcome(Protocol):
    """What a sentence or a chart may read of its result."""

    @property
    def id(self) -> str: ...
    @property
    def victim(self) -> str: ...
    @property
    def check(self) -> str: ...
    @property
    def params(self) -> Params: ...
    @property
    def value(self) -> Figure: ...
    @property
    def episodes(self) -> int: ...
    @property
    def min(self) -> Figure: ...
    @property
    def max(self) -> Figure: ...
    @property
    def passed(self) -> bool: ...


@dataclass(frozen=True)
class Chart:
    """A result's charts with one title are drawn on the same axes."""

    title: str
    draw: Callable[[Axes], None]
    is_polar: bool = False


MUST_BE = "it must be {}"


def limit_of(outcome: Outcome) -> Figure:
    return outcome.max if outcome.min is None else outcome.min


def colour_of(outcome: Outcome) -> str:
    return "#1a7f37" if outcome.passed else "#cf222e"


def score_of(outcome: Outcome) -> JsonValue:
    return outcome.params.get("score", outcome.params.get("metric"))


class Stored(BaseModel):
    """A part of `results.json`. A later release's keys are kept, and an earlier one lacks ours."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    def having(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class Bounds(Stored):
    value: Figure
    low: Figure
    high: Figure


class Details(Stored):
    def sentence(self, outcome: Outcome) -> str | None:
        """What was done, what came of it and what was required. None if nothing was measured."""
        if outcome.value is None:
            return None
        limit = limit_of(outcome)
        found, required = self.clauses(outcome, self.beside(outcome, outcome.value, limit))
        if limit is None:
            return f"{found}."
        side = "at most" if outcome.min is None else "at least"
        return f"{found}; {required.format(f'{side} {self.quantity(outcome, limit, 6)}')}."

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        """What was found, and what was required, with `{}` for such words as "at most 10%"."""
        return f"{circumstance(outcome.params)}, its {outcome.check} was {value}", MUST_BE

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        """The value, a bound or the limit, with its unit."""
        return figure(value, digits)

    def beside(self, outcome: Outcome, value: float, limit: Figure) -> str:
        return apart(value, limit, partial(self.quantity, outcome))

    def span(self, outcome: Outcome, low: Figure, high: Figure) -> str:
        """An interval in words. An exact figure or the worst of a sample has none."""
        if low == high:
            return ""
        ends = [x is not None and self.beside(outcome, x, limit_of(outcome)) for x in (low, high)]
        if all(ends):
            return f"from {ends[0]} to {ends[1]}"
        return f"{ends[0]} or more" if ends[0] else f"{ends[1]} or less" if ends[1] else ""

    def lead(self, check: str) -> str:
        """What stands before the value in a message."""
        return check

    def basis(self, episodes: int) -> str:
        """What the value rests on."""
        return f"{episodes} episodes"

    def qualifier(self) -> str:
        """What follows the verdict in a table."""
        return ""

    def lines(self, outcome: Outcome) -> Iterator[str]:
        """What a message says after its notes."""
        yield from ()

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        yield from ()


class ByEpisode(Stored):
    """One number an episode, whose mean is the value, and those of the two imaginary episodes."""

    values: list[float]
    lowest: float
    highest: float


class ByObjective(Bounds):
    verdict: str
    episodes: int


class TrainingCurve(Stored):
    """The mean score of the validation episodes, after each round of an adversary's training."""

    adversary: str
    score: str
    clean: float
    steps: list[int]
    scores: list[float]
    kept: int
    """The steps of the director that was judged."""
    mover: str
    stopped: str

    def draw(self, axes: Axes) -> None:
        (line,) = axes.plot(self.steps, self.scores, ".-", label=self.adversary)
        kept = self.scores[self.steps.index(self.kept)]
        axes.plot(self.kept, kept, "o", color=line.get_color(), markersize=9, fillstyle="none")
        axes.axhline(self.clean, color="black", linestyle=":", linewidth=0.8)
        axes.set(xlabel="steps (ring: the one judged; dots: clean)", ylabel=self.score)
        axes.legend(frameon=False, fontsize="x-small")
        axes.locator_params(nbins=5)


class AimFound(Stored):
    """Where `aim: worst` struck in every judged episode."""

    severities: dict[str, float]
    draws: dict[str, float | list[float]]
    seconds: float | None
    """When, for a fault that strikes at one moment."""
    tries: int
    towards: float | None = None
    """Where a shove drove the body, in degrees from the world's +x."""
    felled: dict[str, list[tuple[float, float]]] = {}
    """Of a shove's tries that failed an episode, the mildest each way: `towards` and severity."""

    def blow(self) -> str:
        """Say when and from where it came, as far as either is one thing."""
        when = "" if self.seconds is None else f" at {self.seconds:.2f} s"
        where = "" if self.towards is None else f" {whence(self.towards)}"
        return f"The worst push that the search found came{when}{where}." if when or where else ""

    def line(self) -> str:
        found = [
            f"{name} of {severity_text({'attack': name}, x)}" for name, x in self.severities.items()
        ]
        found += [] if self.seconds is None else [f"at {self.seconds:.2f} s"]
        for key, value in self.draws.items():
            name = key.rpartition(".")[2]
            if name == "direction" and self.towards is not None:  # a planar body has only two
                value = self.towards
            if isinstance(value, float) and name != "moment":
                found.append(
                    f"{name} {value:.3g}{' degrees' if name in ('direction', 'heading') else ''}"
                )
        return f"The worst of {self.tries} tries: {', '.join(found)}."


class EpisodeDetails(Details):
    """Of any check in closed loop. The judge fills these in."""

    worst_objective: str | None = None
    objectives: dict[str, ByObjective] = {}
    unmeasured: list[str] = []
    """The objectives that were not played, since another had failed."""
    attacked_share: float | None = None
    """Of steps, at which the threat changed something."""
    worst_return: Figure = None
    """What the bound assumed that an unseen episode could score."""
    gradient_free: bool = False
    exact: bool = False
    deviations: list[float] = []
    """What `scale: std` stood for."""
    worst_episode: dict[str, object] = {}
    """What `robustgate replay` needs."""
    by_episode: dict[str, ByEpisode] = {}
    """For each objective. A later `no_regression` pairs its episodes with these."""
    training: list[TrainingCurve] = []
    aim: AimFound | None = None

    def basis(self, episodes: int) -> str:
        how = "failed" if self.unmeasured else "worst"
        worst = f", {how} under {self.worst_objective}" if self.worst_objective else ""
        return super().basis(episodes) + worst

    def qualifier(self) -> str:
        worst = f" ({self.worst_objective})" if self.worst_objective else ""
        return f"{worst} without gradients" if self.gradient_free else worst

    def lines(self, outcome: Outcome) -> Iterator[str]:
        if values := [f"{name} {number(each.value)}" for name, each in self.objectives.items()]:
            values += [f"{name} not measured" for name in self.unmeasured]
            yield f"By objective: {', '.join(values)}"
        if self.aim:
            yield self.aim.line()
        for each in self.training:
            yield (
                f"Training {each.adversary} took the {each.score} from {each.clean:.4g} to "
                f"{min(each.scores):.4g}, and ended after {each.steps[-1]:,} steps: {each.stopped}."
            )

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        for each in self.training:
            yield Chart("Training the adversary", each.draw)
