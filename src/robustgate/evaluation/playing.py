"""Plays one block under a condition, with all that its threat must measure or train first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np

from robustgate.config.defense import Defense
from robustgate.core.errors import blame
from robustgate.core.isolation import isolated
from robustgate.core.noise import Noise
from robustgate.core.pace import Pace, Stage
from robustgate.core.project import digest
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.rest import rest_action
from robustgate.envs.settings import SuccessRule
from robustgate.evaluation import aiming
from robustgate.evaluation.aiming import Aim
from robustgate.evaluation.blocks import (
    SURVEYED_EPISODES,
    blocks_of,
    lanes_for,
    release_memory,
)
from robustgate.evaluation.measurements import Measurements
from robustgate.evaluation.records import CLEAN, RANDOM, Condition, EpisodeRecord
from robustgate.evaluation.rollout import StandIn, Step, Threaten, Watcher, roll_out
from robustgate.evaluation.scouting import Danger, Scout, Try, places_of
from robustgate.evaluation.surveys import Deviations, Stakes, StateSample
from robustgate.policy.action_units import extreme_actions, middle_action
from robustgate.policy.controller import Timestep
from robustgate.policy.player import Player
from robustgate.threats.base import Context, Feedback, Hooks, Prepared, Stored, Threat
from robustgate.threats.goal import Goal
from robustgate.threats.openings import Openings
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.threatened import Threatened, require_applicable

_AUDITED_EPISODES, _AUDITED_STATES, _AUDITED_PIXEL_STATES = 2, 64, 16
_TWINS, _MOST_TWINS = 30, 32  # if 30 reach the limit, under a tenth of all episodes end before it


class Playing(Measurements):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.prepared: dict[Condition, Prepared] = {}
        self._samples: dict[tuple[Defense, ...], StateSample] = {}
        self._surveys: dict[range, Deviations] = {}
        self._openings, self._pace = Openings(), Pace(0)

    def watch(
        self, condition: Condition, block: range, *watchers: Watcher, with_states: bool = False
    ) -> list[EpisodeRecord]:
        """Run one block now, whether or not it is stored."""
        environment, seeds = self.loaded.environment, self.seeds(block)
        threaten, stand_in = self.threatening(condition, block), None
        left = self._pace.time_left("this look is judged")
        self.announce(f"{condition.label}, episodes {block.start + 1} to {block.stop}{left}")
        release_memory(block)
        with isolated(seeds[0]):
            handover = condition.handover[block.start : block.stop]
            if condition.stand_in:
                held = self._held_actions(condition.stand_in, seeds)
                is_blind = not (watchers or condition.needs_victim)
                stand_in = StandIn(environment.actions, seeds, held, handover, is_blind=is_blind)
            return roll_out(
                environment,
                self.controller(condition.defense),
                seeds,
                threaten,
                watchers,
                lanes=lanes_for(self.loaded, block),
                with_states=with_states,
                stand_in=stand_in,
            )

    def threatening(
        self, condition: Condition, block: range, trainee: Hooks | None = None
    ) -> Threaten | None:
        """`trainee` takes the place of the threat's own hooks, while those are being trained."""
        if (threat := condition.threat) is None:
            return None
        controller, schedule = self.controller(condition.defense), self._schedule(condition, block)

        def outer(build: Callable[[], Hooks]) -> Hooks:
            if trainee or condition.runs_own_code:
                return trainee or build()
            setting = (condition.model_copy(update={"threat": None}), block)
            return self._openings.recalling(build(), threat, setting, controller)

        prepared = self.prepare(condition) if trainee is None else {}
        if trainee and threat.attack.earlier:
            prepared = {"deviations": list(self.deviations())}
        context = self.context(condition, prepared)

        aim = Aim.model_validate(prepared["aim"]) if "aim" in prepared else None

        def threaten(batch: EpisodeBatch, victim: Player, places: np.ndarray) -> Threatened:
            levels = np.tile(aim.levels, (len(places), 1)) if aim else threat.budget
            draws = [aim.draws] * len(places) if aim else None
            given = (batch, threat.attack, levels, schedule(places), victim)
            return Threatened(*given, draws=draws, context=context, outer=outer)

        return threaten

    def _schedule(self, condition: Condition, block: range) -> Callable[[np.ndarray], Schedule]:
        """Return what gives the threat's schedule for some places in the block."""
        assert condition.threat is not None
        clean, temporal = Condition(defense=condition.defense), condition.threat.temporal

        @cache
        def lengths() -> np.ndarray:
            if block.stop > _MOST_TWINS and (steps := self._usual_length(clean)):
                return np.full(len(block), steps)
            return np.array([record.steps for record in self._block(clean, block)])

        @cache
        def clean_stakes() -> list[np.ndarray]:
            return [np.array(episode, np.float32) for episode in self._stakes(clean, block)]

        Schedule(temporal, lengths, clean_stakes).prepare()
        return lambda places: Schedule(
            temporal, lambda: lengths()[places], lambda: [clean_stakes()[x] for x in places]
        )

    def _usual_length(self, clean: Condition) -> int | None:
        """Return the length of the first clean episodes, if they all have the same one.

        That is the task's step limit, and later episodes then need no clean twin to be timed by.
        """
        first = [block for block in self.blocks if block.stop <= _MOST_TWINS]
        if sum(map(len, first)) < _TWINS:  # otherwise the check has played them already
            first = blocks_of([_TWINS], self.site.largest_block)
        records = [record for block in first for record in self._block(clean, block)]
        lengths = {record.steps for record in records[:_TWINS]}
        return lengths.pop() if len(lengths) == 1 else None

    def scout(
        self, condition: Condition, block: range, prepared: Prepared, undisturbed: Try
    ) -> Scout:
        """For a search among the variants of this condition's threat, on episodes of its own."""
        threat, context = condition.threat, self.context(condition, prepared)
        assert threat is not None and threat.goal is not None
        usual = self._schedule(condition, block)

        def threaten(
            batch: EpisodeBatch,
            victim: Player,
            tries: Sequence[Try],
            lengths: Callable[[], np.ndarray],
        ) -> Threatened:
            levels = np.array([attempt.levels for attempt in tries])
            clean = usual(places_of(tries))
            # Once played, the scout's own first episodes stand in for clean ones.
            schedule = replace(
                clean, lengths=lambda: lengths() if len(lengths()) else clean.lengths()
            )
            draws = [attempt.draws for attempt in tries]
            return Threatened(
                batch, threat.attack, levels, schedule, victim, draws=draws, context=context
            )

        controller, environment = self.controller(condition.defense), self.loaded.environment
        return Scout(environment, controller, self.seeds(block), threat.goal, threaten, undisturbed)

    def sweep(
        self, condition: Condition, goal: Goal, block: range, tries: Sequence[Try]
    ) -> list[tuple[Danger, float]]:
        """Return the danger and the score of each variant of the condition's threat, cached."""
        assert condition.threat is not None
        threat = condition.threat.model_copy(update={"goal": goal})
        searching = condition.model_copy(update={"threat": threat})

        def measure(some: Sequence[Try]) -> list[list[float]]:
            clean = self.episodes_of(Condition(defense=condition.defense), block)
            scout = self.scout(searching, block, self.prepare(condition), some[0])
            self.announce(f"searching {len(some)} episodes around {condition.label}")
            with isolated(0), blame("the victim crashed"):
                return [[*danger, score] for danger, score in scout.sweep(some, clean)]

        found, size = [], self.site.largest_block
        for some in (tries[first : first + size] for first in range(0, len(tries), size)):
            what = f"sweep {digest(repr(some))}"
            found += self.shared(what, block, partial(measure, some), condition=searching)
        return [(Danger(failed, margin), score) for failed, margin, score in found]

    def episodes_of(self, condition: Condition, block: range) -> list[EpisodeRecord]:
        """Return episodes that belong to no look, such as those of a search."""
        size = self.site.largest_block
        parts = (block[first : first + size] for first in range(0, len(block), size))
        return [record for part in parts for record in self._block(condition, part)]

    def pinned(
        self, threat: Threat, at: Condition, block: range, draws: Mapping[str, Any]
    ) -> Threat:
        """Return a part of a condition's threat, with keys that fix these draws where they can."""
        rows = {name: np.array([value] * len(block)) for name, value in draws.items()}
        timetable = self._schedule(at, block)(np.arange(len(block))).timetable
        context, noise = self.context(at, {}), Noise.from_seeds(self.seeds(block))
        given = {**threat.drawn(context, noise), **rows}
        return threat.pinned(replace(context, draws=given, timetable=timetable), noise)

    def require_runnable(self, condition: Condition) -> None:
        """Raise whatever can be found wrong with it before an episode runs."""
        self.controller(condition.defense)
        if condition.threat:
            require_applicable(condition.threat.attack, self.context(condition, {}))

    def _held_actions(self, stand_in: str, seeds: Sequence[int]) -> np.ndarray | None:
        environment = self.loaded.environment
        if stand_in == "random":
            return None
        if stand_in == "reckless":
            return extreme_actions(environment.actions, Noise.from_seeds(seeds).fork("reckless"))
        if stand_in == "habit":
            played = np.concatenate([trace.actions for trace in self.fingerprint.canary[:2]])
            choices, counts = np.unique(played, axis=0, return_counts=True)
            return np.stack([choices[counts.argmax()]] * len(seeds))
        rest = rest_action(environment)
        return np.stack([middle_action(environment.actions) if rest is None else rest] * len(seeds))

    def _block(self, condition: Condition, block: range, wait: bool = True) -> list[EpisodeRecord]:
        def measure() -> list[dict[str, Any]]:
            is_surveyed = condition == CLEAN and block in self.survey_blocks
            records = self._surveying(block) if is_surveyed else self.watch(condition, block)
            return [asdict(record) for record in records]

        stored = self.shared("episodes", block, measure, wait, condition)
        return [EpisodeRecord(**fields) for fields in stored or ()]

    def context(self, condition: Condition, prepared: Prepared) -> Context:
        threat, known = condition.threat, self.controller(condition.defense, condition.ignores)
        assert threat is not None
        environment = self.loaded.environment
        return Context(threat.budget, threat.objective, known, prepared, threat.goal, environment)

    def fit(self, condition: Condition, prepared: Prepared) -> Prepared:
        assert condition.threat is not None
        if self._cluster:
            return self._cluster.fitting(self, condition, prepared)()
        context, lab = self.context(condition, prepared), RunnerLab(self, condition)
        return condition.threat.attack.fit(context, lab)

    def prepare(self, condition: Condition) -> Prepared:
        if (threat := condition.threat) and condition not in self.prepared:
            context, lab = self.context(condition, {}), RunnerLab(self, condition)
            prepared = dict(threat.attack.prepare(context, lab))
            if threat.is_aimed:
                prepared["aim"] = lab.once("aiming", lambda: self._aim(condition, prepared))
            self.prepared[condition] = prepared
        return self.prepared.get(condition, {})

    def _aim(self, condition: Condition, prepared: Prepared) -> dict[str, Any]:
        assert condition.threat is not None
        scouting = partial(self.scout, condition, aiming.SEARCHED, prepared)
        context = self.context(condition, prepared)
        return aiming.search(condition.threat, context, scouting, self.sampling.seed).model_dump()

    def audit(self, condition: Condition) -> str | None:
        """The threat's own sign of having been weak, if it finds one."""
        threat, prepared = condition.threat, self.prepare(condition)
        assert threat is not None
        context, lab = self.context(condition, prepared), RunnerLab(self, condition)

        def against_random_draws() -> list[str | None]:
            scouting = partial(self.scout, condition, aiming.AUDITED, prepared)
            return [aiming.weakness(threat, context, scouting, Aim.model_validate(prepared["aim"]))]

        sign = lab.once("the aim's audit", against_random_draws)[0] if threat.is_aimed else None
        return sign or threat.attack.audit(context, lab)

    def why_untrained(self, condition: Condition) -> str | None:
        assert condition.threat is not None
        return condition.threat.attack.why_untrained(
            self.context(condition, self.prepare(condition))
        )

    def states(self, defense: tuple[Defense, ...]) -> Timestep:
        if not self._samples.get(defense):
            sample = self._new_sample(defense)
            self.watch(Condition(defense=defense), range(_AUDITED_EPISODES), sample)
            self._samples[defense] = sample
        return self._samples[defense].result

    def _new_sample(self, defense: tuple[Defense, ...]) -> StateSample:
        count = _AUDITED_PIXEL_STATES if self.loaded.environment.sensors.images else _AUDITED_STATES
        return StateSample(count, self.controller(defense))

    def _beside_canary(self, seeds: range) -> Sequence[Watcher]:
        """Only where the states are those that `states` would find, to the last bit."""
        is_same = list(seeds) == self.seeds(range(_AUDITED_EPISODES))
        # Finding the steps at which a victim with a plan reads can cost more than its episodes.
        is_plain = self.shipped.capabilities.is_seedable and self.shipped.plan_length == 1
        if not (is_same and is_plain and lanes_for(self.loaded, seeds) == 1):
            return ()
        self._samples[()] = self._new_sample(())
        return [self._samples[()]]

    def deviations(self) -> list[float]:
        """What `scale: std` stands for."""

        def measure() -> list[float]:
            for block in self.survey_blocks if not self._cluster else ():
                self._block(CLEAN, block)  # for the checks too, unless they have played it
            blocks = self.survey_blocks or [range(SURVEYED_EPISODES)]
            for block in blocks:
                if block not in self._surveys:
                    self._surveying(block)
            return Deviations.pooled([self._surveys[block] for block in blocks])

        return self.shared("Deviations", range(SURVEYED_EPISODES), measure)

    def _surveying(self, block: range) -> list[EpisodeRecord]:
        survey = Deviations()
        records, self._surveys[block] = self.watch(CLEAN, block, survey), survey
        return records

    def _stakes(self, clean: Condition, block: range) -> list[list[float]]:
        def measure() -> list[list[float]]:
            watcher = Stakes(self.controller(clean.defense), len(block))
            self.watch(clean, block, watcher)
            return watcher.result()

        return self.shared("Stakes", block, measure, condition=clean)


@dataclass(frozen=True)
class RunnerLab:
    """What a threat is lent, to measure and train with before it is judged."""

    runner: Playing
    condition: Condition

    @property
    def seed(self) -> int:
        return self.runner.sampling.seed

    @property
    def success(self) -> SuccessRule:
        return self.runner.loaded.environment.spec.success

    @property
    def largest_block(self) -> int:
        return self.runner.site.largest_block

    def announce(self, activity: str) -> None:
        self.runner.announce(f"{self.condition.label}: {activity}")

    def context(self, prepared: Prepared) -> Context:
        return self.runner.context(self.condition, prepared)

    def deviations(self) -> list[float]:
        return self.runner.deviations()

    def states(self) -> Timestep:
        return self.runner.states(self.condition.defense)

    def as_known(self) -> Self:
        defense, ignores = self.condition.defense, self.condition.ignores
        known = {"defense": defense[ignores:], "ignores": max(ignores - len(defense), 0)}
        return replace(self, condition=self.condition.model_copy(update=known))

    def _with_threat(self, **changes: object) -> Condition:
        assert self.condition.threat is not None
        threat = self.condition.threat.model_copy(update=changes)
        return self.condition.model_copy(update={"threat": threat})

    def once(self, name: str, measure: Callable[[], Stored], *, scheduled: bool = True) -> Stored:
        condition = (
            self.condition if scheduled else self._with_threat(temporal=Temporal(name="full"))
        )
        return self._once(name, measure, condition, f"{self.condition.label}: {name}")

    def _once(
        self, name: str, measure: Callable[[], Stored], condition: Condition, activity: str
    ) -> Stored:
        def in_isolation() -> Stored:
            self.runner.announce(activity)
            with isolated(0), blame("the victim crashed"):
                return measure()

        return self.runner.shared(name, range(0), in_isolation, condition=condition)

    def fit(self, name: str, prepared: Prepared) -> Prepared:
        condition, stage = self.condition, Stage(f"{self.condition.label}: {name}")
        return self._once(name, lambda: self.runner.fit(condition, prepared), condition, stage)

    def _blocks(self, episodes: range) -> list[range]:
        size = self.largest_block
        return [episodes[first : first + size] for first in range(0, len(episodes), size)]

    def play(
        self,
        episodes: range,
        hooks: Hooks,
        watch: Callable[[Feedback], object] = lambda _: None,
        leaving: int = 0,
    ) -> list[EpisodeStats]:
        runner = self.runner
        environment = runner.loaded.environment
        controller = runner.controller(self.condition.defense)
        played: list[EpisodeStats] = []

        def tell(step: Step) -> None:
            watch(Feedback(step.timestep.episodes, step.rewards, step.going, step.stats))

        for block in self._blocks(episodes):
            is_idle, seeds = type(hooks) is Hooks, runner.seeds(block)
            threaten = None if is_idle else runner.threatening(self.condition, block, hooks)
            with isolated(seeds[0]):
                played += roll_out(
                    environment, controller, seeds, threaten, [tell], leaving=leaving
                )
        return played

    def play_at_random(self, episodes: range) -> list[EpisodeStats]:
        quiet = self.runner.quietly()
        return [stats for block in self._blocks(episodes) for stats in quiet.watch(RANDOM, block)]

    def worst_draws(self, rival: Threat) -> dict[str, float | list[float]]:
        prepared = self.runner.prepare(self._with_threat(attack=rival))
        return Aim.model_validate(prepared["aim"]).draws

    def play_against(
        self, episodes: range, rival: Threat, objective: str | None
    ) -> list[EpisodeStats]:
        condition = self._with_threat(attack=rival, objective=objective, goal=None)
        quiet = self.runner.quietly()
        return [x for block in self._blocks(episodes) for x in quiet.watch(condition, block)]
