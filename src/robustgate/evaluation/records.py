"""What is measured, and what comes back: plain data that can be stored or sent to a worker."""

from dataclasses import dataclass, field
from typing import Literal

from robustgate.config.base import Spec, is_import_path
from robustgate.config.defense import Defense, chain_label
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.threats.model import ThreatModel

_CONDUCT = {
    "random": "acts at random",
    "still": "holds still",
    "habit": "always makes the victim's commonest choice",
    "reckless": "acts recklessly",
}


class Condition(Spec):
    """The circumstances of an episode. With no threat, the clean one."""

    threat: ThreatModel | None = None
    random_actions: bool = False
    held_actions: Literal["still", "habit", "reckless"] | None = None
    """One action for the whole episode in the victim's place: the one at rest, the victim's
    commonest, or an extreme."""
    handover: tuple[int, ...] = ()
    """For each episode, the step until which the victim acts in place of those actions."""
    defense: tuple[Defense, ...] = ()
    """In front of any that the victim ships with."""
    ignores: int = 0
    """How many of the outermost defenses the attacker does not know of."""

    @property
    def stand_in(self) -> str | None:
        """What acts in the victim's place, if anything does."""
        return "random" if self.random_actions else self.held_actions

    @property
    def conduct(self) -> str:
        return _CONDUCT[self.stand_in or ""]

    @property
    def budget(self) -> float:
        return self.threat.budget if self.threat else 0.0

    @property
    def runs_own_code(self) -> bool:
        """Whether it adds a function of the team's to the victim and its task."""
        names = [each.name for each in self.defense]
        names += [self.threat.attack.name, self.threat.objective or ""] if self.threat else []
        names += [each.name for each, _ in self.threat.attack.earlier] if self.threat else []
        names += [self.threat.goal.metric] if self.threat and self.threat.goal else []
        return any(map(is_import_path, names))

    @property
    def needs_victim(self) -> bool:
        """Whether its threat may depend on what the victim sees or thinks."""
        threat = self.threat
        if threat is None:
            return False
        is_aimed = threat.goal or threat.attack.adapts or threat.temporal.name == "strategic"
        return bool(is_aimed or self.runs_own_code or threat != threat.faults_alone())

    @property
    def label(self) -> str:
        if self.stand_in:
            return f"a controller that {self.conduct}"
        attack = self.threat.label if self.threat else "clean"
        behind = f" behind {chain_label(self.defense)}" if self.defense else ""
        return f"{attack}{behind}{', oblivious' if self.ignores else ''}"


CLEAN = Condition()
RANDOM = Condition(random_actions=True)
STILL = Condition(held_actions="still")
HABIT = Condition(held_actions="habit")
RECKLESS = Condition(held_actions="reckless")


@dataclass
class EpisodeRecord(EpisodeStats):
    """What a team's own metric is given."""

    scheduled_steps: int = 0
    changed_steps: int = 0
    """Steps at which the victim received something other than the truth."""
    blind_steps: int = 0
    """Scheduled steps at which the attack's gradient was zero or not finite."""
    changed_by_after: list[int] = field(default_factory=list)
    """`changed_steps` of each corruption or fault under `after`."""
    onset: int | None = None
    """The step by which the threat and all under its `after` had begun, if they did."""
    swayed: bool = False
    """Whether the threat changed what the victim decided, here or in another of the block."""
    draws: dict[str, float | list[float]] = field(default_factory=dict)
    """What the threat drew for this episode, under keys such as `push.direction`."""
    instruction: str | None = None
    """What the victim was first told, if a threat rewrote its instruction."""
    start: int = 0
    """A checksum of the first observation."""


Records = dict[Condition, list[EpisodeRecord]]


@dataclass(frozen=True)
class Site:
    """Where episodes run."""

    machine: str
    """For the cache's keys, if it is not this one."""
    device: str
    largest_block: int
