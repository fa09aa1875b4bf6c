"""Runs a recorded episode again beside its clean reference episode, and keeps what is drawn."""

from __future__ import annotations

import copy
import math
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from robustgate.envs.physics import Physics
from robustgate.envs.sensors import Sensors
from robustgate.evaluation.failures import blows_of
from robustgate.evaluation.records import Condition, EpisodeRecord
from robustgate.evaluation.rollout import Step
from robustgate.evaluation.runner import Runner

if TYPE_CHECKING:
    import mujoco

PANEL = (320, 240)
_MOST_SHOTS = 300
_LEVEL = 0.7  # a base whose x axis rises more steeply has no heading


@dataclass(frozen=True)
class Pose:
    qpos: np.ndarray
    mocap_pos: np.ndarray
    mocap_quat: np.ndarray
    forces: np.ndarray
    """The force that is applied to each body."""


@dataclass(frozen=True)
class Push:
    """The push or the force that an episode had."""

    fault: str
    severity: float
    towards: float
    """Where it drove the body, in degrees from the world's +x."""
    step: int
    body: str | None


@dataclass
class Footage:
    """Shots are taken up to the step `until`, and thinned out as the episode goes on."""

    signal: str | None
    until: int
    values: list[float] = field(default_factory=list)
    """Of the signal at each step, or else the return so far."""
    threatened: list[bool] = field(default_factory=list)
    terminated: bool = False
    shots: dict[int, Pose | Image.Image] = field(default_factory=dict)
    model: mujoco.MjModel | None = None
    base: int | None = None
    no_shots: str = ""
    step_seconds: float | None = None
    headings: dict[int, float] = field(default_factory=dict)
    """Of a robot, in degrees, at the steps of the shots."""
    push: Push | None = None
    _stride: int = 1
    _changes: int = 0

    def note(self, step: Step, row: int) -> None:
        stats, now = step.stats[row], len(self.values)
        seen = stats.signals.get(self.signal or "")
        self.values.append((seen[2] if seen else math.nan) if self.signal else stats.total_reward)
        if step.threatened is not None:
            changes = int(step.threatened.counts[-1, step.places[row], 1])
            self.threatened.append(changes > self._changes)
            self._changes = changes
        self.terminated = stats.terminated
        is_due = now % self._stride == 0 or not step.going[row]
        if is_due and now <= self.until and not self.no_shots:
            self._shoot(step, row, now)

    def _shoot(self, step: Step, row: int, now: int) -> None:
        if len(self.shots) >= _MOST_SHOTS:
            self._stride *= 2
            self.shots = {at: shot for at, shot in self.shots.items() if at % self._stride == 0}
        try:
            view = step.batch.view(step.places[row])
        except Exception as error:  # a simulator's drawing must not end the replay
            self.no_shots = f"{type(error).__name__}: {error}"
            return
        if isinstance(view, Physics):
            if self.model is None:
                self.model, self.base = copy.copy(view.model), view.base
            data, repeats = view.data, step.batch.environment.spec.action_repeat
            self.step_seconds = view.control_dt * repeats
            if view.walk and view.base is not None:
                x, y, up = data.xmat[view.base, ::3].tolist()
                self.headings |= {now: math.degrees(math.atan2(y, x))} if abs(up) < _LEVEL else {}
            fields = (data.qpos, data.mocap_pos, data.mocap_quat, data.xfrc_applied[:, :3])
            self.shots[now] = Pose(*(array.copy() for array in fields))
        elif isinstance(view, np.ndarray):
            picture = Image.fromarray(view.astype(np.uint8)).convert("RGB")
            self.shots[now] = ImageOps.pad(picture, PANEL, color="gray")
        else:
            self.no_shots = "this simulator draws no picture of itself"

    def time(self, steps: int) -> str:
        """Say when so many steps have passed: in seconds, if a step's length is known."""
        return f"{steps * self.step_seconds:.2f} s" if self.step_seconds else f"step {steps}"

    def latest(self, step: int) -> int:
        """The step of the last shot by then."""
        taken = list(self.shots)
        return taken[bisect_right(taken, step) - 1]


@dataclass
class Track:
    """One episode's steps, out of a block's."""

    row: int
    clean: list[np.ndarray] = field(default_factory=list)
    received: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    total: float = 0.0
    record: EpisodeRecord | None = None
    footage: Footage | None = None

    def __call__(self, step: Step) -> None:
        for row in np.flatnonzero(step.timestep.episodes == self.row):
            self.clean.append(step.timestep.clean[row].cpu().numpy().copy())
            self.received.append(step.received[row].cpu().numpy().copy())
            self.rewards.append(float(step.rewards[row]))
            if self.footage:
                self.footage.note(step, int(row))


@dataclass(frozen=True)
class Replay:
    clean: Track
    attacked: Track
    sensors: Sensors
    feature_names: Mapping[str | None, Sequence[str]]


def _push(runner: Runner, condition: Condition, record: EpisodeRecord) -> Push | None:
    (found,) = blows_of(runner, condition, [record.draws])
    if found is None or record.onset is None or condition.threat is None:
        return None
    attack = condition.threat.attack
    parts = [attack, *(part for part, _ in attack.earlier)]
    bodies = (getattr(part, "body", None) for part in parts if part.short_name == found["fault"])
    return Push(**found, step=record.onset, body=next(bodies, None))


def replay(
    runner: Runner, episode: Mapping[str, Any], *, filmed: bool = False, signal: str | None = None
) -> Replay:
    """`episode` is a result's `worst_episode`. Its whole block runs, as float sums depend on it.

    The clean episode is only drawn, so it runs alone.
    """
    condition, block = Condition.model_validate(episode["condition"]), range(*episode["block"])
    environment = runner.loaded.environment

    if "prepared" in episode:  # a trained adversary comes with its result
        runner.prepared[condition] = episode["prepared"]

    def played(under: Condition, block: range, until: int) -> Track:
        footage = Footage(signal, until) if filmed else None
        track = Track(episode["index"] - block.start, footage=footage)
        track.record = runner.watch(under, block, track)[track.row]
        track.total = track.record.total_reward
        if footage and not footage.step_seconds and (seconds := environment.simulator.control_dt):
            footage.step_seconds = seconds * environment.spec.action_repeat
        return track

    attacked = played(condition, block, sys.maxsize)
    if attacked.footage and attacked.record:
        attacked.footage.push = _push(runner, condition, attacked.record)
    # Enough to see the clean episode go on, without shrinking an early fall to a few frames.
    until = max(round(1.3 * len(attacked.rewards)), len(attacked.rewards) + 20)
    twin, alone = Condition(defense=condition.defense), block[attacked.row : attacked.row + 1]
    clean = played(twin, alone, until) if condition.threat else attacked
    return Replay(clean, attacked, runner.shipped.sensors, environment.simulator.feature_names)
