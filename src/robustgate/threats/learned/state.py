"""All that training carries from one round to the next, as plain data."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from robustgate.envs.episode_stats import EpisodeStats

DISCOUNT, ROUNDS = 0.99, 10


class Gauge(NamedTuple):
    signal: str
    sign: int
    """Of the side on which the limit lies."""
    limit: float


class Margin(BaseModel):
    """What is left of a signal's way to its limit: 1 at its usual level, and 0 at the limit."""

    signal: str
    usual: float
    limit: float

    @classmethod
    def measured(cls, gauge: Gauge | None, clean: Sequence[EpisodeStats]) -> Self | None:
        """Return None unless the clean episodes usually keep clear of the limit."""
        if gauge is None or any(gauge.signal not in each.signals for each in clean):
            return None
        usual = fmean(each.summary(gauge.signal, "mean") for each in clean)
        is_clear = gauge.sign * (gauge.limit - usual) > 0
        return cls(signal=gauge.signal, usual=usual, limit=gauge.limit) if is_clear else None

    def _left(self, stats: EpisodeStats, over: str) -> float:
        level = stats.summary(self.signal, over) if self.signal in stats.signals else self.usual
        return max((self.limit - level) / (self.limit - self.usual), 0.0)

    def now(self, stats: EpisodeStats) -> float:
        return self._left(stats, "last")

    def least(self, stats: EpisodeStats) -> float:
        return self._left(stats, "max" if self.limit > self.usual else "min")


class Point(BaseModel):
    """Of the training curve: the frozen director's validation episodes."""

    steps: int
    scores: list[float]
    """Those that the goal counts."""
    margins: list[float] = []
    """The least of each episode, where training has a `Margin`."""

    @property
    def mean(self) -> float:
        return sum(self.scores) / len(self.scores)


class Training(BaseModel):
    model_config = ConfigDict(extra="allow")  # what `scale` was measured to be

    goal: str
    horizon: int
    """The longest clean episode."""
    length: float
    """The mean one."""
    pace: float
    """What a clean step pays, on average."""
    reward_size: float
    is_reward_flat: bool
    widths: list[int]
    """Of each part of the director's features."""
    axes: int
    mover: str = "gradient"
    """How an aim is followed."""
    margin: Margin | None = None
    clean: list[float] = []
    random: list[float] = []
    curve: list[Point] = []
    guide: str = ""
    boost: float = 1.0
    """How many times the budget the director is practising with."""
    may_boost: bool = True
    has_harmed: bool = False
    """Whether an episode of the last round has scored below every clean one."""
    recent: list[float] = []
    """The scores of the last training episodes, which place the tail."""
    has_signal: bool = False
    """Whether any reward or any change of the score has been seen."""
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    latest: str = ""
    director: str = ""
    """The best on the validation episodes."""
    stopped: str = ""
    """Why, once it has."""

    @property
    def best(self) -> Point:
        """Of equals, the one that left the least margin, and then the most trained."""
        return min(reversed(self.curve), key=lambda point: (point.mean, sum(point.margins)))
