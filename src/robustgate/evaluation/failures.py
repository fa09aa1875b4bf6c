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
from robustgate.envs.physics import Physics
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.blocks import lanes_for
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.records import Condition, EpisodeRecord
from robustgate.evaluation.rollout import roll_out
from robustgate.threats.goal import Goal
from robustgate.threats.members import Member
from robustgate.threats.model import spelt_for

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
        self.command: np.ndarray | None = None

    def note(self, readout: Readout | None, *, has_failed: bool, push: Row | None) -> None:
        """Of one step. A mean may cross its limit and come back, so the last crossing counts."""
        step = self.recent[-1][0]
        self.pushes += [push] if push else []
        if self.failed_step is None and (push or step == self._onset):
            self.before_blow = self.recent[-1]
        self.recent.append((step + 1, readout))
        if not has_failed:
            self.failed_step = None
        elif self.failed_step is None:
            self.failed_step, self.before_failure = step + 1, self.recent[0]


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
        seconds = _step_seconds(self)
        lead = round(_LEAD_SECONDS / seconds) if seconds else 0
        for place, seed in enumerate(seeds):
            if seed in onsets:
                start = self._episodes.readout(place)
                trails[seed] = self._trails[place] = _Trail(start, lead, onsets[seed])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pushes = {place: self._push(place) for place in self.rows if place in self._trails}
        rewards, going = super().step(actions)
        for place, push in pushes.items():
            stats, trail, is_over = self.episode_stats[place], self._trails[place], False
            if place not in self.rows:
                trail.command, is_over = self._episodes.schedule(place), True
            # Success may come at any step, so only the end can deny it.
            can_tell = is_over or self._goal.violation is not None
            has_failed = can_tell and self._goal.has_failed(stats, self._spec.success)
            trail.note(self._episodes.readout(place), has_failed=has_failed, push=push)
        if self._trails.keys().isdisjoint(self.rows):
            self.deadlines = {place: self.episode_stats[place].steps + 1 for place in self.rows}
        return rewards, going

    def _push(self, place: int) -> Row | None:
        """Return what any fault has added to the velocities since the last step."""
        step, before = self._trails[place].recent[-1]
        if before is None or (now := self._episodes.readout(place)) is None:
            return None
        if not (change := now["qvel"] - before["qvel"]).any():
            return None
        physics = self._episodes.physics(place)
        velocity = _of_the_base(physics, change) if physics else None
        return {"step": step, "velocity": velocity, "qvel": change.tolist()}


def _of_the_base(physics: Physics, qvel: np.ndarray) -> list[float] | None:
    """Return the base's linear velocity in the world's frame."""
    from robustgate.envs.mechanics import velocity_of

    return None if physics.base is None else velocity_of(physics, physics.base, qvel).tolist()


def _step_seconds(batch: EpisodeBatch) -> float | None:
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
        seconds, has_state = _step_seconds(sample), sample.physics(0) is not None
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
    return [_told(record, goal, found.get(place), seconds) for place, record in records.items()]


def untraced(failed: Failed) -> list[Row]:
    """Return what `traced` does, as far as the records alone tell it."""
    return [_told(record, failed.goal, None, None) for record in failed.records.values()]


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
    pushes, command = (trail.pushes, trail.command) if trail else ([], None)
    schedule = [] if command is None else command.tolist()
    return {
        "command": [{"at": at, "value": value} for at, *value in schedule] or None,
        "step_seconds": seconds,
        "onset_step": record.onset,
        "onset_seconds": timed(record.onset),
        "failed_step": failed,
        "failed_seconds": timed(failed),
        "pushes": [{"step": x["step"], "seconds": timed(x["step"])} | x for x in pushes],
        "state": trail and state(*(trail.before_blow or trail.before_failure)),
        "start": trail and state(0, trail.start),
    }


def threat_keys(runner: Playing, condition: Condition) -> Row:
    """Return the keys of a requirement that give this threat as it struck, with no search."""
    if (threat := condition.threat) is None:
        return {}
    parts = [part for part, _ in threat.parts]
    aim: Any = runner.prepare(condition).get("aim") if threat.is_aimed else None
    levels = aim["levels"] if aim else [level for _, level in threat.parts]
    *earlier, outer = (
        replace(member, threat=member.threat.model_copy(update={"aim": None}))
        if getattr(member.threat, "aim", None)
        else member
        for member in map(Member, parts, levels)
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
