"""What a check tells the judge: which episodes it needs, and how to read them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from robustgate.checks.details import EpisodeDetails
from robustgate.checks.evidence import Evidence
from robustgate.config.defense import Defense
from robustgate.envs.outcomes import ViolationRule
from robustgate.evaluation.records import Condition
from robustgate.stats.decision import Verdict
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import Interval
from robustgate.threats.base import Threat
from robustgate.threats.goal import Goal
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Temporal


@dataclass(frozen=True)
class Obstacle:
    """A reason why the evidence cannot give a pass, whatever the interval says."""

    verdict: Verdict
    reason: str
    final: bool = True
    """False if more episodes might remove it."""
    is_hollow: bool = False
    """True if the threat, or a part of it, did nothing."""


@dataclass(frozen=True)
class Reading:
    interval: Interval | None
    """None if the quantity has no value; an obstacle then says why."""
    obstacle: Obstacle | None = None
    details: EpisodeDetails = field(default_factory=EpisodeDetails)
    note: str = ""
    second: Interval | None = None
    """Another quantity that must reach `min` as well."""
    influence: Influence | None = None
    """The value as one number an episode, for `no_regression` and for a task with one start."""
    culprits: np.ndarray | None = None
    """For a rate, the episodes that count against the victim."""


@dataclass(frozen=True)
class Trial:
    """One quantity that must clear the threshold. Under `worst`, a check has several."""

    name: str | None
    conditions: tuple[Condition, ...]
    read: Callable[[Evidence], Reading]


@dataclass(frozen=True)
class Plan:
    trials: tuple[Trial, ...]
    metric: str = "return"
    needs_random: bool = True
    precheck: Callable[[Evidence], Obstacle | None] | None = None
    """Sees only clean and random episodes, and saves attacks that could not give a value."""
    rule: ViolationRule | None = None
    """What an episode must not do, if the check is about that."""

    @property
    def is_ratio(self) -> bool:
        """Whether its value is a share of the clean score above the floor."""
        return self.precheck is not None


@dataclass(frozen=True)
class Adversary:
    """An attack with one objective and schedule, at any budget."""

    attack: Threat | None
    objective: str | None
    temporal: Temporal
    defense: tuple[Defense, ...] = ()
    ignores: int = 0
    goal: Goal = field(default_factory=Goal)
    title: str | None = None
    """What tells it from the requirement's other attacks and objectives."""

    @property
    def is_oblivious(self) -> bool:
        """Whether it acts as it would if its defense were not there."""
        return not self.attack or self.ignores >= max(self.attack.ignorable(len(self.defense)))

    @property
    def name(self) -> str | None:
        name = self.title
        if self.goal.tail < 1:
            name = f"{name} on the tail"
        if not self.ignores:
            return name
        return (
            f"{name}, {'oblivious' if self.ignores == len(self.defense) else 'on the bare victim'}"
        )

    def at(self, budget: float | None) -> Condition:
        if self.attack is None or not budget:
            return Condition(defense=self.defense)
        threat = ThreatModel(
            attack=self.attack, objective=self.objective, temporal=self.temporal, budget=budget
        ).pursuing(self.goal)
        return Condition(threat=threat, defense=self.defense, ignores=self.ignores)
