"""Measures conditions on one victim, in fixed blocks of episodes."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, Protocol

import numpy as np

from robustgate.config.defense import Defense
from robustgate.config.sampling import Sampling
from robustgate.core.devices import describe
from robustgate.core.errors import GateError
from robustgate.core.isolation import isolated
from robustgate.core.noise import Noise
from robustgate.core.pace import Pace
from robustgate.core.project import Project
from robustgate.core.sources import users_files
from robustgate.defenses.chain import filters_of
from robustgate.envs.batch import episode_seed
from robustgate.envs.rest import rest_action
from robustgate.envs.traces import Trace, Tracer, identities
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.blocks import blocks_of, lanes_for, largest_block
from robustgate.evaluation.fingerprint import Fingerprint, code_digest, undeclared
from robustgate.evaluation.lab import RunnerLab
from robustgate.evaluation.open_loop import play
from robustgate.evaluation.openings import Openings
from robustgate.evaluation.records import CLEAN, Condition, EpisodeRecord, Records, Site
from robustgate.evaluation.rollout import StandIn, Step, Watcher, roll_out, roll_out_blind
from robustgate.evaluation.seeding import require_seeded
from robustgate.evaluation.store import Store
from robustgate.evaluation.surveys import Deviations, Stakes, Starts, StateSample
from robustgate.formats.load import LoadedVictim
from robustgate.policy.action_units import extreme_actions, middle_action
from robustgate.policy.controller import Controller, Timestep
from robustgate.threats.attacker import Attacker, hooks_of
from robustgate.threats.base import Context, Hooks, Prepared
from robustgate.threats.schedules import NEEDS_CLEAN_LENGTHS, Schedule

_SURVEYED_EPISODES = 16  # fixed, so that `episodes` does not change what `scale: std` means
_AUDITED_EPISODES, _AUDITED_STATES, _AUDITED_PIXEL_STATES = 2, 64, 16
_REPEATS_TO_BE_EXACT, _SEEDS_TO_SHOW_ONE_START = 12, 64


class _Diverged(BaseException):
    """Ends an episode that has shown enough. An `Exception` would be blamed on the victim."""


class Cluster(Protocol):
    @property
    def local_device(self) -> str: ...

    def site(self, runner: "Runner") -> Site: ...

    def job(self, runner: "Runner", condition: Condition, block: range) -> Callable[[], Any]:
        """Calling it measures the block elsewhere, and gives the records as plain data."""

    def fitting(
        self, runner: "Runner", condition: Condition, prepared: Prepared
    ) -> Callable[[], Prepared]:
        """Calling it runs the threat's `fit` elsewhere."""

    def finish(self, jobs: Sequence[Callable[[], object]]) -> Iterator[Any]:
        """Call them all at once, and yield as each one returns."""


class Runner:
    def __init__(
        self,
        loaded: LoadedVictim,
        sampling: Sampling,
        store: Store,
        announce: Callable[[str], None] = lambda _: None,
        cluster: Cluster | None = None,
        project: Project | None = None,
    ) -> None:
        if sampling.worst_return is None:
            known = loaded.environment.simulator.worst_return
            sampling = sampling.model_copy(update={"worst_return": known})
        self.loaded, self.sampling, self.project = loaded, sampling, project or Project()
        self._store, self.announce, self._cluster = store, announce, cluster
        self._code = cache(lambda settings: code_digest(users_files(settings)))
        self._witness = cache(lambda condition: identities([self._alone(condition, 0)]))
        self.prepared: dict[Condition, Prepared] = {}
        self._controllers: dict[tuple[Defense, ...], Controller] = {}
        self._states: dict[tuple[Defense, ...], Timestep] = {}
        self._openings, self._pace = Openings(), Pace(0)
        self.shipped = self._with_filters(loaded.controller, loaded.spec.defense)

    @cached_property
    def site(self) -> Site:
        if self._cluster:
            return self._cluster.site(self)
        return Site("", describe(self.shipped.device), largest_block(self.loaded))

    @cached_property
    def blocks(self) -> list[range]:
        return blocks_of(self.sampling.episodes.looks, self.site.largest_block)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        self.announce("the first episodes, which show what is being measured")
        return Fingerprint.take(self.loaded, self.shipped, self.project)

    @cached_property
    def notes(self) -> list[str]:
        """On the environment's seeding. Raises if it does not follow its seed."""
        verify = partial(require_seeded, self.loaded.environment, self.fingerprint.canary)
        key = f"{self.fingerprint.digest} {self._scope()} follows its seed"
        return self._store.fetch(key, verify)

    def _scope(self, settings: str = "") -> str:
        """Keeps what may rest on inputs that nobody declared from serving another run."""
        return self._store.scope if undeclared(self.loaded, self.fingerprint, settings) else ""

    @cached_property
    def _identity(self) -> str:
        _ = self.notes  # before anything is stored
        return f"{self.fingerprint.digest} {self.sampling.seed} {self.site.machine}"

    def resampled(self, **changes: object) -> "Runner":
        runner = self.on(self.loaded, self.sampling.model_copy(update=changes))
        runner.fingerprint = self.fingerprint
        return runner

    def on(self, loaded: LoadedVictim, sampling: Sampling) -> "Runner":
        """Another runner that shares this one's store."""
        return Runner(loaded, sampling, self._store, self.announce, self._cluster, self.project)

    def _with_filters(self, controller: Controller, chain: tuple[Defense, ...]) -> Controller:
        with isolated(0), Watchdog(self.loaded.spec.env.step_timeout, "the defense"):
            filters = filters_of(chain, controller.sensors, self.loaded.examples)
        return replace(controller, filters=(*filters, *controller.filters))

    def controller(self, defense: tuple[Defense, ...] = (), ignores: int = 0) -> Controller:
        """The one that ships behind `defense`, less its `ignores` outermost filters."""
        if defense not in self._controllers:
            self._controllers[defense] = self._with_filters(self.shipped, defense)
        whole = self._controllers[defense]
        return replace(whole, filters=whole.filters[ignores:]) if ignores else whole

    def records(self, conditions: Iterable[Condition], episodes: int) -> Records:
        """The first `episodes` episodes under each condition. The count must be a look."""
        conditions = list(dict.fromkeys(conditions))
        exact = {x: self._block(x, range(1)) * episodes for x in conditions if self.is_exact(x)}
        found = exact | self._sampled([x for x in conditions if x not in exact], episodes)
        return {condition: found[condition] for condition in conditions}

    def first_episodes(self, condition: Condition, count: int) -> list[EpisodeRecord]:
        """Return fewer episodes than a look has, which are played apart from it."""
        blocks = blocks_of([count], self.site.largest_block)
        return [record for block in blocks for record in self._block(condition, block)]

    def _sampled(self, conditions: list[Condition], episodes: int) -> Records:
        blocks = [block for block in self.blocks if block.stop <= episodes]
        jobs = [(condition, block) for block in blocks for condition in conditions]
        if self._cluster:
            remote = self.remote_jobs(conditions, episodes)
            for done_so_far, _ in enumerate(self._cluster.finish(remote), 1):
                self.announce(f"{done_so_far} of {len(remote)} blocks are back from the cluster")
        # First whatever no other worker has begun, and only then wait for the rest.
        done = {}
        with self._paced(sum(len(block) for _, block in jobs)) as pace:
            for condition, block in jobs:
                is_new = self._key("episodes", block, condition) not in self._store
                done[condition, block] = found = self._block(condition, block, wait=False)
                pace.advance(len(block), is_typical=bool(is_new and found and condition.threat))
        return {
            condition: [
                record
                for block in blocks
                for record in done[condition, block] or self._block(condition, block)
            ]
            for condition in conditions
        }

    @contextmanager
    def _paced(self, episodes: int) -> Iterator[Pace]:
        self._pace = Pace(episodes)
        try:
            yield self._pace
        finally:
            self._pace = Pace(0)

    def is_exact(self, condition: Condition) -> bool:
        """Whether a task that declares one start has only one episode under this condition."""
        if not self.loaded.spec.env.deterministic or condition.stand_in:
            return False
        if len(set(self._courses(condition, range(_SEEDS_TO_SHOW_ONE_START)))) > 1:
            raise GateError(
                f"env.deterministic is true, but {self.loaded.spec.env.id} gives other episodes "
                "on other seeds, so one of them proves nothing. Remove the key."
            )

        def measure() -> list[bool]:
            """One at a time, since the rows of a batch may round differently."""
            first = self._alone(condition, 0).checksum
            others = (self._alone(condition, index) for index in range(1, _REPEATS_TO_BE_EXACT))
            return [all(each.checksum == first for each in others)]

        return self.shared("is exact", range(0), measure, condition=condition)[0]

    def differ(self, first: Condition, second: Condition, index: int, *, as_seen: bool) -> bool:
        """Whether one episode goes otherwise under the two conditions, to the last bit.

        With `as_seen`, it is enough that the victim received something else.
        """
        block, what = range(index, index + 1), "course as seen" if as_seen else "course"

        def course(condition: Condition, other: Sequence[int] = ()) -> list[int]:
            checksums: list[int] = []

            def note(step: Step) -> None:
                seen = step.received if as_seen else step.timestep.clean
                outcome = repr((step.rewards, step.going, step.stats[0].totals)).encode()
                checksums.append(zlib.crc32(seen.cpu().numpy().tobytes() + outcome))
                if other and checksums[-1] != other[len(checksums) - 1]:
                    raise _Diverged

            with suppress(_Diverged):
                self.watch(condition, block, note)
            return checksums

        def measure() -> list[bool]:
            theirs = self.shared(what, block, partial(course, second), condition=second)
            return [course(first, theirs) != theirs]

        other = self._key(what, block, second)
        return self.shared(f"differs from {other}", block, measure, condition=first)[0]

    def _alone(self, condition: Condition, index: int) -> Trace:
        """Of what the victim received and did, and what the task paid."""
        tracer = Tracer(self.shipped.sensors, 1)

        def note(step: Step) -> None:
            tracer.add(
                step.timestep.episodes, step.received.cpu().numpy(), step.actions, step.rewards
            )

        return tracer.traces(self.watch(condition, range(index, index + 1), note))[0]

    def distinct(self, condition: Condition, records: Sequence[EpisodeRecord]) -> list[int]:
        """Of the first episodes, those that no earlier one repeats. Draws of the victim's or the
        attacker's own do not make the task's episode a new one.
        """
        starts = [record.start for record in records]
        if len(set(starts)) == len(starts) or self.loaded.spec.env.deterministic:
            return list(range(len(starts)))
        blocks = [block for block in self.blocks if block.stop <= len(starts)]
        courses = [each for block in blocks for each in self._courses(condition, block)]
        return sorted({key: index for index, key in reversed(list(enumerate(courses)))}.values())

    def _courses(self, condition: Condition, block: range) -> list[str]:
        """How each episode goes when all take the actions of one under this condition."""

        def measure() -> list[str]:
            script = self._alone(condition, 0).actions
            steps = 2 * max(len(script), *(len(each.actions) for each in self.fingerprint.canary))
            return identities(play(self.loaded.environment, self.seeds(block), steps, script))

        return self.shared("courses", block, measure, condition=condition)

    def require_runnable(self, condition: Condition) -> None:
        """Raise whatever can be found wrong with it before an episode runs."""
        self.controller(condition.defense)
        if condition.threat:
            noise = Noise.from_seeds([0], self.shipped.device)
            hooks_of(condition.threat.attack, self.context(condition, {}), noise)

    def remote_jobs(
        self, conditions: Sequence[Condition], episodes: int
    ) -> list[Callable[[], object]]:
        """One for each block that is not stored. They may be called from any thread."""
        assert self._cluster is not None
        jobs: list[Callable[[], Any]] = []
        for condition, block in product(conditions, self.blocks):
            key = self._key("episodes", block, condition)
            if block.stop <= episodes and key not in self._store:
                measure = self._cluster.job(self, condition, block)
                jobs.append(partial(self._store.fetch, key, measure))
        return jobs

    def seeds(self, block: range) -> list[int]:
        return [episode_seed(self.sampling.seed, index) for index in block]

    def watch(
        self, condition: Condition, block: range, *watchers: Watcher, with_states: bool = False
    ) -> list[EpisodeRecord]:
        """Run one block now, whether or not it is stored."""
        loaded, seeds = self.loaded, self.seeds(block)
        attackers = [self.attacker(condition, block) for _ in range(lanes_for(loaded, block))]
        starts = Starts(len(block))
        left = self._pace.time_left("this look is judged")
        self.announce(f"{condition.label}, episodes {block.start + 1} to {block.stop}{left}")
        with isolated(seeds[0]):
            handover = condition.handover[block.start : block.stop]
            environment, stand_in = loaded.environment, None
            if condition.stand_in:
                held = self._held_actions(condition.stand_in, seeds)
                stand_in = StandIn(environment.actions, seeds, held, handover)
            if stand_in and not (handover or condition.threat):
                episode_stats = roll_out_blind(environment, seeds, stand_in)
            else:
                episode_stats = roll_out(
                    environment,
                    self.controller(condition.defense),
                    seeds,
                    attackers,
                    [starts, *watchers],
                    with_states,
                    stand_in=stand_in,
                )
        lanes = [each for each in attackers if each]
        counts = sum((each.counts for each in lanes), np.zeros((1, len(block), 3), int))
        return [
            EpisodeRecord(
                **asdict(stats),
                scheduled_steps=due,
                changed_steps=changed,
                blind_steps=blind,
                changed_by_after=counts[:-1, row, 1].tolist(),
                onset=min((lane.onsets[row] for lane in lanes if row in lane.onsets), default=None),
                swayed=any(each.has_swayed for each in lanes),
                start=starts.checksums[row],
            )
            for row, (stats, (due, changed, blind)) in enumerate(
                zip(episode_stats, counts[-1].tolist(), strict=True)
            )
        ]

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

    def quietly(self) -> "Runner":
        quiet = copy.copy(self)
        quiet.announce = lambda _: None
        return quiet

    def prepare(self, condition: Condition) -> Prepared:
        if condition.threat and condition not in self.prepared:
            context, lab = self.context(condition, {}), RunnerLab(self, condition)
            self.prepared[condition] = condition.threat.attack.prepare(context, lab)
        return self.prepared.get(condition, {})

    def audit(self, condition: Condition) -> str | None:
        """The threat's own sign of having been weak, if it finds one."""
        assert condition.threat is not None
        context = self.context(condition, self.prepare(condition))
        return condition.threat.attack.audit(context, RunnerLab(self, condition))

    def why_untrained(self, condition: Condition) -> str | None:
        assert condition.threat is not None
        return condition.threat.attack.why_untrained(
            self.context(condition, self.prepare(condition))
        )

    def states(self, defense: tuple[Defense, ...]) -> Timestep:
        if defense not in self._states:
            has_pixels = self.loaded.environment.sensors.images
            sample = StateSample(_AUDITED_PIXEL_STATES if has_pixels else _AUDITED_STATES)
            self.watch(Condition(defense=defense), range(_AUDITED_EPISODES), sample)
            self._states[defense] = sample.result()
        return self._states[defense]

    def deviations(self) -> list[float]:
        """What `scale: std` stands for."""
        return self._survey(Deviations(), range(_SURVEYED_EPISODES))

    def shared(
        self,
        what: str,
        block: range,
        measure: Callable[[], object],
        wait: bool = True,
        condition: Condition = CLEAN,
    ) -> Any:
        return self._store.fetch(self._key(what, block, condition), measure, wait=wait)

    def _key(self, what: str, block: range, condition: Condition) -> str:
        """A function of the team's may depend on anything, so one episode with it is run again."""
        identity, settings = self._identity, condition.model_dump_json()
        # A threat that is still in training cannot be played.
        is_early = what != "episodes" and condition.threat and condition.threat.attack.is_trained
        played = Condition(defense=condition.defense) if is_early else condition
        own = (self._code(settings), self._witness(played)) if condition.runs_own_code else ()
        scope = self._scope(settings)
        return f"{identity} {scope} {what} {block} {self.project.relative(settings)} {own}"

    def has(self, condition: Condition) -> bool:
        """Whether all of the condition's episodes are stored."""
        return all(self._key("episodes", each, condition) in self._store for each in self.blocks)

    def _block(self, condition: Condition, block: range, wait: bool = True) -> list[EpisodeRecord]:
        def measure() -> list[dict[str, Any]]:
            return [asdict(record) for record in self.watch(condition, block)]

        stored = self.shared("episodes", block, measure, wait, condition)
        return [EpisodeRecord(**fields) for fields in stored or ()]

    def _survey(self, watcher: Deviations | Stakes, block: range, clean: Condition = CLEAN) -> Any:
        def measure() -> Any:
            self.watch(clean, block, watcher)
            return watcher.result()

        return self.shared(type(watcher).__name__, block, measure, condition=clean)

    def attacker(
        self, condition: Condition, block: range, stand_in: Hooks | None = None
    ) -> Attacker | None:
        """`stand_in` takes the place of the threat's own hooks, while those are being trained."""
        if condition.threat is None:
            return None
        temporal, clean = condition.threat.temporal, Condition(defense=condition.defense)
        controller = self.controller(condition.defense)
        schedule = Schedule(temporal, controller)
        if temporal.name in NEEDS_CLEAN_LENGTHS:
            lengths = np.array([record.steps for record in self._block(clean, block)])
            schedule = replace(schedule, clean_lengths=lengths)
        elif temporal.name == "strategic":
            stakes = self._survey(Stakes(controller, len(block)), block, clean)
            schedule = replace(schedule, clean_stakes=[np.array(x, np.float32) for x in stakes])
        attack, noise = (
            condition.threat.attack,
            Noise.from_seeds(self.seeds(block), controller.device),
        )

        def timetable() -> tuple[np.ndarray, list[np.ndarray]]:
            lengths = [record.steps for record in self._block(clean, block)]
            return np.array(lengths), [schedule.may_pick(*each) for each in enumerate(lengths)]

        def hooks(prepared: Prepared) -> list[Hooks]:
            context = replace(self.context(condition, prepared), timetable=timetable)
            return hooks_of(attack, context, noise)

        if stand_in is None:
            stages = hooks(self.prepare(condition))
            stages[-1] = self._openings.recalling(stages[-1], condition, block, controller)
        else:
            scales = {"deviations": self.deviations()} if attack.earlier else {}
            stages = [*hooks(scales)[:-1], stand_in]  # type: ignore[arg-type]
        return Attacker(stages, schedule, controller, len(block))
