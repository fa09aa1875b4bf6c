"""The failed episodes of a check, as the rows of `failures.jsonl`.

Judging keeps no state of any episode. Those that failed are played again, and that is cached.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from robustgate.core.isolation import isolated
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.outcomes import ViolationRule
from robustgate.envs.physics import Physics, Start
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.blocks import lanes_for
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.records import Condition, EpisodeRecord
from robustgate.evaluation.rollout import roll_out
from robustgate.threats.goal import Goal
from robustgate.threats.members import Member
from robustgate.threats.model import spelt_for
from robustgate.threats.threatened import Draws

_LEAD_SECONDS = 1.5  # between a row's state and a failure that no blow came before
_SAME_RETURN = 1e-3
_SWITCHED_ON = ("window", "second_half")

Row = dict[str, Any]
Readout = Mapping[str, Any]


class Failed(NamedTuple):
    """The episodes of one block that failed under one condition."""

    condition: Condition
    goal: Goal
    block: range
    records: Mapping[int, EpisodeRecord]
    """By their places in the block."""


def failure_goal(rule: ViolationRule | None, metric: str, environment: Environment) -> Goal | None:
    """Return what fails an episode. A low return does not, and a termination may be a landing."""
    if rule or metric == "success":
        return Goal(violation=rule) if rule else Goal(metric=metric)
    falls = environment.simulator.ending_signal
    return Goal.model_validate({"violation": "terminated"}) if falls else None


class _Trail:
    """What is kept of one episode while it is played again."""

    def __init__(self, start: Readout | None, lead: int, onset: int | None) -> None:
        self.start, self._onset = start, onset
        self.recent = deque([(0, start)], lead + 1)
        self.before_blow: tuple[int, Readout | None] | None = None
        self.before_failure = self.recent[0]
        self.failed_step: int | None = None
        self.pushes: list[Row] = []
        self.forces: list[Row] = []
        self.command: list[list[float]] = []
        self._applied, self._schedule = np.zeros((1, 6)), list[list[float]]()

    @property
    def step(self) -> int:
        return self.recent[-1][0]

    def note_faults(self, physics: Physics) -> None:
        """Keep what any fault has done to the velocities and forces since the last step."""
        before, data, is_pushed = self.recent[-1][1], physics.data, False
        if before and (is_pushed := (change := data.qvel - before["qvel"]).any()):
            velocity = _of_the_base(physics, change)
            self.pushes.append({"step": self.step, "velocity": velocity, "qvel": change.tolist()})
        for body in np.flatnonzero((data.xfrc_applied != self._applied).any(1)).tolist():
            wrench = data.xfrc_applied[body].tolist()
            self.forces.append({"step": self.step, "body": body, "xfrc_applied": wrench})
        self._applied = data.xfrc_applied.copy()
        if self.failed_step is None and (is_pushed or self.step == self._onset):
            self.before_blow = self.recent[-1]

    def note_schedule(self, schedule: list[list[float]], now: float) -> None:
        """An adversary may replace the commands, which changes none that is past."""
        if schedule != self._schedule:
            past = [change for change in self.command if change[0] < now]
            current = [[now, *value] for at, *value in schedule if at <= now][-1:]
            self.command = [*past, *current, *(x for x in schedule if x[0] > now)]
            self._schedule = schedule

    def note_step(self, readout: Readout | None, *, has_failed: bool) -> None:
        """A mean may cross its limit and come back, so the last crossing counts."""
        self.recent.append((self.step + 1, readout))
        if not has_failed:
            self.failed_step = None
        elif self.failed_step is None:
            self.failed_step, self.before_failure = self.step, self.recent[0]


class _TracedBatch(EpisodeBatch):
    """Follows some of its episodes, and ends when those have."""

    def __init__(
        self,
        goal: Goal,
        onsets: Mapping[int, int | None],
        trails: dict[int, _Trail],
        environment: Environment,
        seeds: Sequence[int],
        watchdog: Watchdog,
    ) -> None:
        """`onsets` has the seeds to follow. Each gets its entry in `trails`."""
        super().__init__(environment, seeds, watchdog)
        self._goal, self._trails = goal, dict[int, _Trail]()
        self._seconds = step_seconds(self) or 0.0
        lead = round(_LEAD_SECONDS / self._seconds) if self._seconds else 0
        for place, seed in enumerate(seeds):
            if seed in onsets:
                start = self._episodes.readout(place)
                trails[seed] = self._trails[place] = _Trail(start, lead, onsets[seed])

    def begin(self, row: int, start: Start) -> bool:
        has_moved = super().begin(row, start)
        if trail := self._trails.get(self.rows[row]):
            trail.start = self._episodes.readout(self.rows[row])
            trail.before_failure = trail.recent[0] = (0, trail.start)
        return has_moved

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        running = {place: self._trails[place] for place in self.rows if place in self._trails}
        for place, trail in running.items():
            if physics := self._episodes.physics(place):
                trail.note_faults(physics)
            if (schedule := self._episodes.schedule(place)) is not None:
                trail.note_schedule(schedule.tolist(), round(trail.step * self._seconds, 9))
        rewards, going = super().step(actions)
        for place, trail in running.items():
            # Success may come at any step, so only the end can deny it.
            can_tell = place not in self.rows or self._goal.violation is not None
            stats = self.episode_stats[place]
            has_failed = can_tell and self._goal.has_failed(stats, self._spec.success)
            trail.note_step(self._episodes.readout(place), has_failed=has_failed)
        if self._trails.keys().isdisjoint(self.rows):
            self.deadlines = {place: self.episode_stats[place].steps + 1 for place in self.rows}
        return rewards, going


def _of_the_base(physics: Physics, qvel: np.ndarray) -> list[float] | None:
    """Return the base's linear velocity in the world's frame."""
    from robustgate.envs.mechanics import velocity_of

    return None if physics.base is None else velocity_of(physics, physics.base, qvel).tolist()


def step_seconds(batch: EpisodeBatch) -> float | None:
    physics, environment = batch.physics(0), batch.environment
    seconds = physics.control_dt if physics else environment.simulator.control_dt
    return seconds and seconds * environment.spec.action_repeat


def traced(runner: Playing, failed: Failed) -> list[Row]:
    """Play a block's failed episodes again, and return what only that can tell of each.

    They play without the sound ones. Float sums depend on the batch, so if one then goes another
    way, it is played among its whole block.
    """
    condition, goal, block, records = failed
    environment, seeds = runner.loaded.environment, runner.seeds(block)
    with isolated(seeds[0]), EpisodeBatch(environment, seeds[:1]) as sample:
        seconds, has_state = step_seconds(sample), sample.physics(0) is not None
    found: dict[int, _Trail] = {}
    threaten = runner.threatening(condition, block)
    is_switched = condition.threat and condition.threat.temporal.name in _SWITCHED_ON

    def play(places: np.ndarray, wanted: Sequence[int]) -> None:
        onsets = {seeds[x]: records[x].onset if is_switched else None for x in wanted}
        trails: dict[int, _Trail] = {}
        with isolated(seeds[0]):
            played = roll_out(
                environment,
                runner.controller(condition.defense),
                [seeds[place] for place in places],
                threaten and (lambda batch, player, own: threaten(batch, player, places[own])),
                lanes=lanes_for(runner.loaded, range(len(places))),
                batch_of=partial(_TracedBatch, goal, onsets, trails),
            )
        for place, again in zip(places.tolist(), played, strict=True):
            trail = trails.get(again.seed)
            if trail and trail.failed_step and _is_same(again, records[place]):
                found[place] = trail

    if has_state or not _fails_at_the_end(goal):
        play(np.array(list(records)), list(records))
        strayed = [place for place in records if place not in found]
        if strayed and len(records) < len(block) and runner.shipped.capabilities.is_seedable:
            play(np.arange(len(block)), strayed)
    blows = blows_of(runner, condition, [record.draws for record in records.values()])
    return [
        {"blow": blow} | _told(record, goal, found.get(place), seconds)
        for (place, record), blow in zip(records.items(), blows, strict=True)
    ]


def untraced(failed: Failed) -> list[Row]:
    """Return what `traced` does, as far as the records alone tell it."""
    return [{"blow": None} | _told(x, failed.goal, None, None) for x in failed.records.values()]


def _fails_at_the_end(goal: Goal) -> bool:
    rule = goal.violation
    return rule is None or not (rule.signal or rule.info or rule.reward_below is not None)


def _is_same(again: EpisodeRecord, record: EpisodeRecord) -> bool:
    returns = (again.total_reward, record.total_reward)
    return again.steps == record.steps and math.isclose(*returns, rel_tol=_SAME_RETURN)


def _told(record: EpisodeRecord, goal: Goal, trail: _Trail | None, seconds: float | None) -> Row:
    def timed(step: int | None) -> float | None:
        return None if step is None or seconds is None else round(step * seconds, 9)

    def state(step: int, readout: Readout | None) -> Row | None:
        own = {name: np.asarray(values).tolist() for name, values in (readout or {}).items()}
        return {"step": step, "seconds": timed(step), **own} if own else None

    failed = trail.failed_step if trail else record.steps if _fails_at_the_end(goal) else None
    pushes, forces, schedule = (
        (trail.pushes, trail.forces, trail.command) if trail else ([], [], [])
    )
    return {
        "command": [{"at": at, "value": value} for at, *value in schedule] or None,
        "step_seconds": seconds,
        "onset_step": record.onset,
        "onset_seconds": timed(record.onset),
        "failed_step": failed,
        "failed_seconds": timed(failed),
        "pushes": pushes,
        "forces": forces,
        "state": trail and state(*(trail.before_blow or trail.before_failure)),
        "start": trail and state(0, trail.start),
    }


def _as_struck(runner: Playing, condition: Condition) -> list[Member]:
    """Return the parts of its threat with the outer one last, each at the level that it had."""
    if (threat := condition.threat) is None:
        return []
    aim: Any = runner.prepare(condition).get("aim") if threat.is_aimed else None
    levels = aim["levels"] if aim else [level for _, level in threat.parts]
    return list(map(Member, (part for part, _ in threat.parts), levels))


def blows_of(runner: Playing, condition: Condition, draws: Sequence[Draws]) -> list[Row | None]:
    """Return how hard and which way the threat shoved each episode, if a part of it did."""
    for part in reversed(_as_struck(runner, condition)):
        name = part.threat.short_name
        degrees: list[Any] = [own.get(f"{name}.direction") for own in draws]
        context = runner.context(condition, {})
        if None not in degrees and (ways := part.threat.towards(context, degrees)):
            return [{"fault": name, "severity": part.severity, "towards": way} for way in ways]
    return [None] * len(draws)


def threat_keys(runner: Playing, condition: Condition) -> Row:
    """Return the keys of a requirement that give this threat as it struck, with no search."""
    if (threat := condition.threat) is None:
        return {}
    *earlier, outer = (
        replace(member, threat=member.threat.model_copy(update={"aim": None}))
        if getattr(member.threat, "aim", None)
        else member
        for member in _as_struck(runner, condition)
    )
    attack = outer.threat.model_copy(update={"after": tuple(earlier)}) if earlier else outer.threat
    objective = {"objective": threat.objective} if threat.objective else {}
    keys = {"attack": attack.written(), "budget": outer.severity, **objective}
    return spelt_for(attack, keys | {"temporal": threat.temporal.written()})


def rows_of(runner: Playing, failed: Failed, details: Sequence[Row]) -> Iterator[Row]:
    """`details` is what `traced` returned."""
    threat, defense = threat_keys(runner, failed.condition), failed.condition.defense
    behind = {"defense": [layer.model_dump(mode="json") for layer in defense]} if defense else {}
    environment = runner.loaded.environment
    task = {"id": environment.spec.id, "action_names": list(environment.simulator.action_names)}
    for record, own in zip(failed.records.values(), details, strict=True):
        yield {
            "task": task,
            "seed": record.seed,
            "threat": threat,
            **behind,
            "draws": record.draws,
            "terminated": record.terminated,
            **own,
        }
