"""All that training carries from one round to the next, as plain data."""

from pydantic import BaseModel, ConfigDict

from robustgate.threats.base import Context
from robustgate.threats.bounded import BoundedThreat

DISCOUNT, ROUNDS = 0.99, 10


class Point(BaseModel):
    """Of the training curve: the frozen director's validation episodes."""

    steps: int
    scores: list[float]
    """Those that the goal counts."""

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
    """How the observation is moved towards an aim."""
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
        """Of equals, the most trained."""
        return min(reversed(self.curve), key=lambda point: point.mean)


class Trainable(BoundedThreat):
    """What training and its audit need of the adversary."""

    def steps_for(self, context: Context) -> int:
        raise NotImplementedError
