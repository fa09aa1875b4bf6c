"""A robot's first episodes: what it is asked to do, and whether it does it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from robustgate.checks.cases import EnvOverride
from robustgate.config.document import Document
from robustgate.envs.outcomes import summaries
from robustgate.envs.robot.commands import Redrawn, changes_of, ends_of
from robustgate.envs.robot.simulator import Robot
from robustgate.evaluation.records import EpisodeRecord
from robustgate.evaluation.rollout import Step, roll_out
from robustgate.evaluation.runner import Runner
from robustgate.formats.load import load_completed

_MODEST = np.array([[-0.3, -0.5, -0.5], [0.5, 0.5, 0.5]])
_SLOWEST, _FASTEST = 0.1, 0.5  # m/s or rad/s
_OF_A_STATUE = 0.6
"""The share of the error of a robot that holds still, which one that does its task may have."""
_LEAST_SPEED_ERROR, _FACING_ERRORS = 0.1, (10.0, 30.0)


def under(runner: Runner, keys: Mapping[str, object]) -> Runner:
    """Return a runner of the same victim, with these keys in place of those of its `env`."""
    if not keys:
        return runner
    spec = EnvOverride(keys, Document(keys), ()).over(runner.loaded.spec)
    return runner.on(load_completed(spec, runner.shipped.device), runner.sampling)


@dataclass(frozen=True)
class Task:
    """What a robot is for, and the limits that tell it from a statue."""

    robot: Robot

    @property
    def is_tracker(self) -> bool:
        return self.robot.rig.reference is not None

    @property
    def reach(self) -> np.ndarray:
        """The lowest and the highest command to try, in two rows. It is 0 where none can be."""
        facts = self.robot.rig.facts
        ends = ends_of(*facts.command_ranges) if facts.command_ranges else _MODEST
        ends = np.stack([ends[0].clip(-_FASTEST, 0), ends[1].clip(0, _FASTEST)])
        ends[1, 0] = max(ends[1, 0], self._slowest_trained)
        ends[:, 1] *= self.can_stand  # a step sideways has no forward speed
        return np.where(np.abs(ends) >= _SLOWEST, ends, 0)

    @property
    def _slowest_trained(self) -> float:
        ranges = self.robot.rig.facts.command_ranges
        return float(ends_of(*ranges)[0, 0]) if ranges else 0.0

    @property
    def can_stand(self) -> bool:
        return self._slowest_trained <= _SLOWEST

    @property
    def _own_speed(self) -> float:
        """That of the victim file's command, if that is one which it keeps for a whole episode."""
        command = self.robot.rig.facts.command or (0.0, 0.0, 0.0)
        if isinstance(command, Redrawn) or len(changes_of(command)) > 1:
            return 0.0
        return float(np.hypot(*ends_of(*changes_of(command)[0].value).mean(0)[:2]))

    @property
    def walking(self) -> dict[str, Any]:
        """The keys of `env` under which it walks throughout, if the victim file's do not."""
        if self.is_tracker or self._own_speed >= _SLOWEST:
            return {}
        return {"command": [float(self.reach[1, 0] or _MODEST[1, 0]), 0, 0]}

    @property
    def limits(self) -> dict[str, float]:
        """The most that the mean of each of these signals may be in an episode."""
        rig = self.robot.rig
        if (reference := rig.reference) is None:
            speed = self.walking["command"][0] if self.walking else self._own_speed
            return {"speed_error": max(_OF_A_STATUE * speed, min(_LEAST_SPEED_ERROR, 0.8 * speed))}
        angles = reference.angles[: self.robot.steps + 1]
        held = np.abs(angles - rig.default_pose).mean()
        best_held = np.abs(angles - np.median(angles, 0)).mean()
        frames = reference.frames[: self.robot.steps + 1, reference.anchor]
        turned = np.arccos((((frames * frames[0]).sum((1, 2)) - 1) / 2).clip(-1, 1))
        return {
            "joint_error": float(min(_OF_A_STATUE * held, 0.9 * best_held)),
            "facing_error": float(
                np.clip(_OF_A_STATUE * np.degrees(turned).mean(), *_FACING_ERRORS)
            ),
        }


@dataclass(frozen=True)
class Walk:
    task: Task
    records: list[EpisodeRecord]
    spreads: dict[str, float]
    """The standard deviation of each term's numbers, as their root mean square."""

    @classmethod
    def take(cls, runner: Runner, episodes: int) -> Self:
        environment, readings = runner.loaded.environment, list[np.ndarray]()
        robot = cast(Robot, environment.simulator)

        def watch(step: Step) -> None:
            readings.append(step.timestep.clean.numpy(force=True))

        records = roll_out(
            environment, runner.shipped, runner.seeds(range(episodes)), None, [watch]
        )
        variances = np.concatenate(readings).var(0)
        terms = cast(Any, robot.observation_space).items()
        parts = np.split(variances, np.cumsum([space.shape[0] for _, space in terms]))
        spreads = {key: float(np.sqrt(x.mean())) for (key, _), x in zip(terms, parts, strict=False)}
        return cls(Task(robot), records, spreads)

    @property
    def falls(self) -> int:
        return sum(record.terminated for record in self.records)

    @property
    def mean_return(self) -> float:
        return float(np.mean([record.total_reward for record in self.records]))

    def _mean(self, signal: str, over: str = "mean") -> float:
        return float(summaries(signal, over, self.records).mean())

    @property
    def went_well(self) -> bool:
        is_close = all(self._mean(signal) <= most for signal, most in self.task.limits.items())
        return is_close and self.falls < len(self.records) / 4

    @property
    def told(self) -> str:
        seconds = np.mean([each.steps for each in self.records]) * self.task.robot.rig.control_dt
        if self.task.is_tracker:
            did = (
                f"followed its motion for {seconds:.1f} s on average, with its joints "
                f"{self._mean('joint_error'):.3f} rad and its facing "
                f"{self._mean('facing_error'):.1f} degrees off"
            )
        else:
            did = (
                f"walked {self._mean('distance', 'last'):.2f} m in {seconds:.1f} s on average, "
                f"{self._mean('speed_error'):.2f} m/s off its command"
            )
        return f"over {len(self.records)} episodes it {did}, and fell in {self.falls}"
