"""The seam through which every threat enters: its settings, its hooks and its evidence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Protocol, Self, TypeVar

from pydantic import JsonValue

from robustgate.config.base import KeyFault, Named, one_of, without_percent
from robustgate.core.registry import Registry
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.envs.batch import Environment, EpisodeBatch
    from robustgate.envs.episode_stats import EpisodeStats
    from robustgate.envs.lens import Lens
    from robustgate.envs.physics import Start
    from robustgate.envs.settings import SuccessRule
    from robustgate.policy.controller import Controller, Timestep
    from robustgate.policy.player import Turn
    from robustgate.threats.goal import Goal

SIZE, SHARE, SWITCH = "a size", "a share up to 1", "1, which may be left out"
AIM_EPISODES, MOST_AIM_EPISODES = 16, 550
"""Those on which a search for the worst draws plays, and about how many it plays in all."""
PIXELS, STEPS = "in whole pixels", "in whole steps"

Prepared = Mapping[str, JsonValue]
Stored = TypeVar("Stored")


@dataclass(frozen=True)
class Context:
    budget: float
    objective: str | None
    controller: Controller
    """As the attacker believes it to be: less any defense that it does not know of."""
    prepared: Prepared = field(default_factory=dict)
    """What `prepare` returned. Empty while a threat is only being tried for its fit."""
    goal: Goal | None = None
    """What the check judges, for a threat that `is_trained`."""
    environment: Environment | None = None
    timetable: Callable[[], tuple[np.ndarray, list[np.ndarray]]] | None = None
    """Of the block's paired clean episodes: their lengths, and the steps that may be picked."""
    draws: Mapping[str, np.ndarray] | None = None
    """What `Threat.drawn` returns, where the draws were given or are being recorded."""


@dataclass(frozen=True)
class Draw:
    """A number, or `size` of them, drawn uniformly once for each episode."""

    low: float
    high: float
    size: int | None = None
    wraps: bool = False
    """Whether its two ends meet, as those of an angle do."""
    reach: tuple[float, float] | None = None
    """The range that a search covers, where that is wider."""


@dataclass(frozen=True)
class Feedback:
    """What one step brought the episodes that took it."""

    episodes: np.ndarray
    rewards: np.ndarray
    going: np.ndarray
    stats: Sequence[EpisodeStats]


class Lab(Protocol):
    """What a threat may measure before it is judged, or to audit itself.

    Its own episodes go by their index. Those that are judged have one under a million.
    """

    @property
    def seed(self) -> int: ...
    @property
    def success(self) -> SuccessRule: ...
    @property
    def largest_block(self) -> int: ...

    def deviations(self) -> list[float]:
        """Of each feature, over clean episodes."""

    def states(self) -> Timestep:
        """A batch of steps from clean episodes."""

    def once(self, name: str, measure: Callable[[], Stored], *, scheduled: bool = True) -> Stored:
        """Plain data, measured by one worker and then cached for this threat, budget and victim.

        Without `scheduled`, all schedules share it.
        """

    def announce(self, activity: str) -> None: ...

    def context(self, prepared: Prepared) -> Context: ...

    def as_known(self) -> Lab:
        """Without the requirement's defenses that the attacker does not know of."""

    def fit(self, name: str, prepared: Prepared) -> Prepared:
        """The threat's `fit`, as by `once`, and on the cluster if there is one."""

    def play(
        self,
        episodes: range,
        hooks: Hooks,
        watch: Callable[[Feedback], object] = ...,
        leaving: int = 0,
    ) -> list[EpisodeStats]:
        """With `hooks` in the threat's place, until no more than `leaving` episodes still run."""

    def play_at_random(self, episodes: range) -> list[EpisodeStats]: ...

    def worst_draws(self, rival: Threat) -> Mapping[str, float | list[float]]:
        """What the search finds for an aimed threat in this one's place."""

    def play_against(
        self, episodes: range, rival: Threat, objective: str | None
    ) -> list[EpisodeStats]:
        """With another threat in this one's place."""


class Hooks:
    """A threat at work on one block of episodes. It overrides any of these.

    `observation`, `lens`, `action` and `physics` get only the episodes that the schedule picks.
    """

    def observation(self, timestep: Timestep) -> Tensor:
        """What the victim receives in place of `timestep.clean`."""
        return timestep.clean

    def lens(self, lens: Lens, episode: int) -> Lens:
        """What the episode's picture is rendered through, before any `observation` sees it."""
        return lens

    def start(self, start: Start, episode: int) -> Start:
        """How the episode begins. It is asked once, before the first observation."""
        return start

    def action(self, timestep: Timestep, actions: np.ndarray) -> np.ndarray:
        """What the environment receives in place of the victim's actions, which are a copy."""
        return actions

    def dispatch(
        self, timestep: Timestep, turn: Turn | None, actions: np.ndarray, due: np.ndarray
    ) -> np.ndarray:
        """What leaves the victim's computer, before any `action` hook sees it.

        It gets all running episodes at every step, and `due` marks those that the schedule picks.
        `turn` is None if the victim was not asked.
        """
        return actions

    def paused(self, step: int, episodes: np.ndarray) -> np.ndarray | bool:
        """Of one that dispatches: the episodes in which the victim neither looks nor decides."""
        return False

    def physics(
        self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray
    ) -> np.ndarray | bool:
        """Change `batch.physics(row)` at these rows, and say which of them were changed."""
        return False

    def release(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> None:
        """Undo `physics` at these rows of the whole `timestep`, which the schedule left out."""

    def recall(self, timestep: Timestep, intended: np.ndarray, delivered: np.ndarray) -> None:
        """Called with the actions of all running episodes at every step, picked or not."""

    def remember(self, timestep: Timestep, delivered: Tensor) -> None:
        """Called with all running episodes at every step, picked or not."""

    def follow(self, timestep: Timestep, action: Tensor) -> None:
        """Called with what the victim decided for all running episodes, if there is a victim."""

    def is_idle(self, step: int) -> bool:
        """Whether it is sure to do nothing at this step, so that its hooks need not be called."""
        return False

    waits: bool = False
    """Whether it begins at a step of its own choice, and not at the first that is scheduled."""
    timing: Callable[[], tuple[np.ndarray, float]] | None = None
    """Of one that does nothing before one moment: each episode's step, and a step's seconds."""
    told: Mapping[int, str] = {}
    """Of one that rewrites the instruction: the first text that each episode got from it."""
    blind: Tensor | None = None
    """Of the last observations, those that the attack had no gradient for."""


@dataclass(frozen=True)
class Exposure:
    """What a threat did over all episodes of a look, in steps."""

    scheduled: int
    changed: int
    blind: int


class Threat(Named):
    """A subclass's fields are its YAML keys. The budget and the schedule are the requirement's."""

    UNIT: ClassVar[str] = SIZE
    """Of the budget."""
    DEFAULT_LEVEL: ClassVar[float | None] = None
    """Its budget, where a requirement gives none."""
    unit_name: ClassVar[str] = ""
    """What follows a severity in print, such as kg."""
    PHRASE: ClassVar[str] = "under {name} at {amount}"
    """How a report's sentence begins."""
    FAMILY: ClassVar[str] = "Other threats"
    """The heading under which a report lists it, if no requirement tried it."""
    NEEDS: ClassVar[tuple[Trait, ...]] = ()
    """A report does not list it as untested for a victim that lacks one of these."""
    IF_UNCHANGED: ClassVar[str] = "changed nothing. Its severity may round to nothing."
    IF_SPARED: ClassVar[str] = ""
    """Why it leaves some episodes alone, and what to do, if its timing is not the cause."""
    DRAWN: ClassVar[Mapping[str, str | None]] = {}
    """What a sentence calls each of its draws, with the key that fixes it."""
    IS_CLIMBED_BY_STEPS: ClassVar[bool] = False
    """Whether `breaking_point` judges every `severity_step` of a range in turn."""
    has_objective: ClassVar[bool] = False
    is_corruption: ClassVar[bool] = False
    is_fault: ClassVar[bool] = False
    moves_things: ClassVar[bool] = False
    """Such a fault may do the task for the victim, as a slope that rolls a ball to its goal."""
    rewrites_text: ClassVar[bool] = False
    """A sound victim may then decide just as before, so `language_controls` are its evidence."""
    adapts: ClassVar[bool] = False
    """Whether it makes use of the victim, and so of any defense that it knows of."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if not any(key in each.model_fields for each in THREATS.values()):
            return super().explain_unknown(key)
        name = next((name for name, model in THREATS.items() if model is cls), "your function")
        takes = ", ".join(each for each in cls.model_fields if each != "name") or "no settings"
        return f"does not apply to {name}, which takes {takes}"

    @property
    def has_whole_severity(self) -> bool:
        return self.UNIT in (PIXELS, STEPS, SWITCH)

    @classmethod
    def noun(cls) -> str:
        """Return what messages call it."""
        return "fault" if cls.is_fault else "corruption" if cls.is_corruption else "attack"

    @classmethod
    def level_noun(cls) -> str:
        return "budget" if cls.noun() == "attack" else "severity"

    @property
    def severity_step(self) -> float | None:
        """The distance between two severities that differ in effect, where the YAML tells it."""
        return 1 if self.has_whole_severity else None

    def with_severity_step(self, environment: Environment) -> Self:
        """Return it with a `severity_step` that only the environment can tell."""
        return self

    def rounded(self, level: float, digits: int, has_pixels: bool = False) -> float:
        """Return the nearest level that it can take, or else the level to so many digits."""
        return float(round(level) if self.has_whole_severity else f"{level:.{digits}g}")

    def objective_under(self, objective: str) -> str | None:
        """Return what it maximises under a requirement with this `objective`."""
        return objective if self.has_objective else None

    def ignorable(self, *counts: int) -> list[int]:
        """Return 0, and those of these counts of defenses that it would act otherwise without.

        An attacker who knows of a defense is free to ignore it, which can be the stronger attack.
        """
        return sorted({0, *counts}) if self.adapts else [0]

    @property
    def is_trained(self) -> bool:
        return False

    @property
    def is_aimed(self) -> bool:
        """Whether its draws are searched for the worst."""
        return False

    @property
    def has_aimed_part(self) -> bool:
        return self.is_aimed or any(part.is_aimed for part, _ in self.earlier)

    @property
    def has_goal(self) -> bool:
        """Whether it trains or searches to lower the score that a check judges."""
        return self.is_trained or self.has_aimed_part

    def goals_among(self, goals: Sequence[Goal]) -> Sequence[Goal]:
        """Return the goals that each need episodes of their own."""
        return goals if self.has_goal else goals[:1]

    def training_steps(self, has_pixels: bool) -> int:
        """Return the steps that it trains for, at one budget and for one goal."""
        return 0

    def without_gradients(self) -> Threat | None:
        """Return what takes its place on a victim with no gradients, if anything has to."""
        return None

    def require_adaptive(self) -> None:
        if not self.adapts:
            raise KeyFault("attack", f"{self.name} cannot adapt, so its gap is always 0")

    def require_budget(self, key: str, budget: float) -> None:
        is_over = self.UNIT in (SHARE, SWITCH) and budget > 1
        if is_over or (self.has_whole_severity and budget % 1):
            raise KeyFault(key, f"the severity of {self.name} is {self.UNIT}, not {budget:g}")

    def require_units(self, written: object) -> None:
        """Of its severities, as they were written."""
        if self.unit_name:
            without_percent(written, f"{self.unit_name} for {self.name}")

    @property
    def earlier(self) -> list[tuple[Threat, float]]:
        """Threats that act first, on the same steps, each with its budget."""
        return []

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        """All that a requirement which names this must hold against, each with its objective."""
        return [(alternative, None) for alternative in self.alternatives(controller)]

    def alternatives(self, controller: Controller | None = None) -> list[Self]:
        """Return the cases that are each judged alone, also where it stands under `after`."""
        return [self]

    @property
    def alternative_name(self) -> str:
        """What tells one of its `alternatives` from the others."""
        return self.name

    def draws(self, context: Context) -> Mapping[str, Draw | None]:
        """Declare what it draws for each episode. None stands for a draw that a key has fixed."""
        return {}

    def searched_draws(self, context: Context) -> dict[str, Draw]:
        """Return the draws that can vary, each with the range that a search covers."""
        return {
            name: replace(draw, low=draw.reach[0], high=draw.reach[1]) if draw.reach else draw
            for name, draw in self.draws(context).items()
            if draw and draw.low != draw.high
        }

    def drawn(self, context: Context, noise: Noise) -> Mapping[str, np.ndarray]:
        """Return each declared draw, with a row for each episode. No severity changes them."""
        import numpy as np

        if context.draws is not None:
            return context.draws
        declared, drawn, first = self.draws(context), {}, 0
        sizes = [(draw and draw.size) or 1 for draw in declared.values()]
        shares = np.zeros((len(noise), sum(sizes)))
        if any(draw and draw.low != draw.high for draw in declared.values()):  # or it is exact
            shares += self.uniform(noise.on_host().fork(self.short_name), sum(sizes))
        for (name, draw), size in zip(declared.items(), sizes, strict=True):
            if draw:
                own = shares[:, first : first + size] if draw.size else shares[:, first]
                drawn[name] = draw.low + (draw.high - draw.low) * own
            first += size
        return drawn

    def towards(self, context: Context, degrees: Sequence[float]) -> list[float] | None:
        """Of one that shoves a body: where these draws of `direction` do, in the world's frame."""
        return None

    def pinned(self, context: Context, noise: Noise) -> Self:
        """Return it with keys that fix `context.draws`, as far as it has such keys.

        Every episode's row of those draws is the same.
        """
        return self

    def uniform(self, noise: Noise, count: int) -> np.ndarray:
        return noise.uniform(count).numpy()

    def most_variants(self, objective: str) -> int:
        """Return how many `variants` there can be, before the victim is known."""
        return len(self.alternatives())

    def name_variant(self, variant: Threat, objective: str | None) -> str:
        if objective or variant.name == variant.alternative_name:
            return (objective or variant.name).rpartition(":")[2]
        return variant.alternative_name

    def prepare(self, context: Context, lab: Lab) -> Prepared:
        """Fit or measure what `reset` needs. Anything costly goes through `lab.once`."""
        return {}

    def fit(self, context: Context, lab: Lab) -> Prepared:
        """One costly stage of `prepare`, from what the last one gave."""
        raise NotImplementedError

    def without_trust_in_gradients(self) -> Self | None:
        """For an ensemble that has members to call on when its gradient attacks prove weak."""
        return None

    def reset(self, context: Context, noise: Noise) -> Hooks:
        """For a new block, with one random stream an episode. Raise here if it cannot apply."""
        raise NotImplementedError

    def language_controls(self) -> dict[str, Threat]:
        """Return wrong instructions, with which the victim must do worse for a pass to count."""
        return {}

    def mapped_wordings(self, controller: Controller) -> list[str]:
        """Return the texts that each reach only those episodes that draw their instruction."""
        return []

    def why_absent(self, label: str, exposure: Exposure) -> str | None:
        """Its evidence that it happened."""
        return None if exposure.changed else f"{label} {self.IF_UNCHANGED}"

    def why_blind(self, label: str, exposure: Exposure) -> str | None:
        """Its evidence, from the judged episodes, that it was strong."""
        return None

    def why_untrained(self, context: Context) -> str | None:
        """Its evidence, from what was prepared, that it can mean anything."""
        return None

    def audit(self, context: Context, lab: Lab) -> str | None:
        """Its evidence, from trials of its own, that it was strong: a sign of weakness, if any."""
        return None


class Aimable(Threat):
    """A fault or a corruption, whose draws `aim: worst` searches."""

    aim: Annotated[str, one_of("aim", ("worst",))] | None = None

    @property
    def is_aimed(self) -> bool:
        return self.aim == "worst"

    @property
    def applicable(self) -> tuple[str, ...]:
        """Stored results are matched by their settings, which name no `aim` unless it has one."""
        is_named = self.aim or "aim" in self.model_fields_set
        return tuple(key for key in super().applicable if key != "aim" or is_named)

    @property
    def nothing_to_aim(self) -> str:
        return (
            f"{self.short_name} draws nothing for an episode as it is given, so there is nothing "
            "to aim. Remove `aim`, or the keys that fix what it would draw."
        )


THREATS = Registry[type[Threat]]("attack")
OWN_KINDS = Registry[type[Threat]]("kind")
"""What an import path may stand for."""
