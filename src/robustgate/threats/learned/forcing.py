"""Turns a director's aims into a horizontal force, and into a robot's command.

After Shi et al. (arXiv 2405.12424), whose adversary set both and was paid for instability.
"""

import math

import numpy as np

from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.mechanics import Mechanics, headings
from robustgate.envs.outcomes import ViolationRule
from robustgate.envs.physics import Physics
from robustgate.policy.controller import Timestep
from robustgate.threats.base import Context, Hooks
from robustgate.threats.goal import Goal
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.state import Gauge
from robustgate.threats.learned.steering import Pilot, Steering

_HOLD = 0.1  # seconds. A body shrugs off exploration that is any faster.
_COMMAND_GAIN = 2.0  # the harm is at the ends of a range, so they should be easy to reach


def _gauge_of(goal: Goal, ending: tuple[str, float] | None) -> Gauge | None:
    if (found := goal.gauge(ending)) is None or (rule := goal.violation) is None:
        return None
    limits = (rule.above, rule.below, ending[1] if ending else None)
    return Gauge(*found, next(limit for limit in limits if limit is not None))


class Forcing(Steering):
    """An aim has the force's direction, and then each part of the command that has a range."""

    def __init__(self, sample: Physics, body: int, context: Context) -> None:
        super().__init__(context.controller)
        environment, goal = context.environment, context.goal
        assert environment is not None and goal is not None
        self.body, self.newtons, self._headings = body, context.budget, headings(sample, body)
        self.control_dt = sample.control_dt
        self.step_seconds = sample.control_dt * environment.spec.action_repeat
        self.hold = max(round(_HOLD / self.step_seconds), 1)
        self.gauge = _gauge_of(goal, environment.simulator.ending_signal)
        self._first_direction = context.prepared.get("first_direction")
        self._base = sample.base if len(self._headings) == 2 else None
        self._first_frame = sample.data.xmat[self._base or 0].reshape(3, 3).copy()
        # Any other score depends on the command, and no robot could keep up with one that jumps.
        counts_falls = goal.violation == ViolationRule(terminated=True)
        commands = environment.simulator.commands
        self._ranges = commands.velocities() if counts_falls and commands else np.zeros((1, 2, 3))
        self.commanded = np.flatnonzero(np.ptp(self._ranges, axis=1).any(0))

    def axes(self, states: Timestep) -> int:
        return len(self._headings) + len(self.commanded)

    def first_guess(self, director: Director) -> None:
        """Start from the best constant force."""
        angle = np.radians(np.asarray(self._first_direction, float))
        way = np.array([np.cos(angle), np.sin(angle), 0])
        director.lean_towards([*self._headings @ way, *[0] * len(self.commanded)])

    def best_mover(self, states: Timestep, director: Director) -> str:
        return "force"

    def hooks(self, pilot: Pilot) -> Hooks:
        return _Forces(self, pilot)

    def direction(self, physics: Physics, aim: np.ndarray) -> np.ndarray:
        """Return a unit vector. An aim turns with the base, whose heading a robot does not see."""
        x, y, _ = aim[: len(self._headings)] @ self._headings
        angle = math.atan2(y, x)
        if self._base is not None:
            turn = physics.data.xmat[self._base].reshape(3, 3) @ self._first_frame.T
            angle += math.atan2(turn[1, 0] - turn[0, 1], turn[0, 0] + turn[1, 1])
        return np.array([math.cos(angle), math.sin(angle), 0])

    def command(self, entry: int, aim: np.ndarray) -> np.ndarray:
        """Return a velocity within the ranges of this entry of the task's schedule."""
        (low, high), shares = self._ranges[min(entry, len(self._ranges) - 1)], np.zeros(3)
        shares[self.commanded] = (_COMMAND_GAIN * aim[len(self._headings) :]).clip(-1, 1) / 2 + 0.5
        return (low + (high - low) * shares).clip(low, high)


class _Forces(Hooks):
    def __init__(self, forcing: Forcing, pilot: Pilot) -> None:
        self._forcing, self._pilot = forcing, pilot
        self._held_until: dict[int, int] = {}
        self._other_forces: dict[int, np.ndarray] = {}
        self._own_commands: dict[int, np.ndarray] = {}
        """Of each episode, the schedule that its task drew."""

    def physics(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> bool:
        forcing, pilot, step = self._forcing, self._pilot, timestep.step
        due = np.flatnonzero([self._held_until.get(x, 0) <= step for x in timestep.episodes])
        if not len(due):
            return True
        aims = pilot.aims(timestep.rows(due)).double().cpu().numpy()
        for row, episode, aim in zip(rows[due], timestep.episodes[due], aims, strict=True):
            (physics,) = Mechanics(batch, [row])
            applied = physics.data.xfrc_applied[forcing.body, :3]
            others = self._other_forces.setdefault(episode, applied.copy())
            applied[:] = others + pilot.boost * forcing.newtons * forcing.direction(physics, aim)
            self._held_until[episode] = step + forcing.hold
            self._command(batch, row, episode, step, aim)
        pilot.has_changed = True
        return True

    def release(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> None:
        for row, episode in zip(rows, timestep.episodes[rows], strict=True):
            if self._held_until.pop(episode, None) is not None:
                (physics,) = Mechanics(batch, [row])
                physics.data.xfrc_applied[self._forcing.body, :3] = self._other_forces.pop(episode)
                self._command(batch, row, episode, timestep.step, None)

    def _command(
        self, batch: EpisodeBatch, row: int, episode: int, step: int, aim: np.ndarray | None
    ) -> None:
        """Change it from the next observation on. With no aim, hand it back to the task."""
        forcing = self._forcing
        if not len(forcing.commanded) or (so_far := batch.schedule(row)) is None:
            return
        own = self._own_commands.setdefault(episode, so_far.copy())
        time = step * forcing.step_seconds + forcing.control_dt
        entry = int(own[:, 0].searchsorted(time, "right")) - 1
        value = own[entry, 1:] if aim is None else forcing.command(entry, aim)
        past = so_far[so_far[:, 0] < time]
        batch.command(row, np.vstack([past, [time, *value], own[entry + 1 :]]))
