"""The robot of a victim file as a Gymnasium `VectorEnv`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment
from robustgate.envs.physics import Physics
from robustgate.formats.base import VictimSpec
from robustgate.formats.load import completed_victim
from robustgate.formats.reading import read_any_victim

if TYPE_CHECKING:
    from robustgate.envs.robot.simulator import Robot, RobotEpisodes

Info = dict[str, Any]
Readings = dict[str, np.ndarray]


class Robots(VectorEnv):
    """Copies of a victim's `env: {id: robot}`, as the gate simulates it. No policy is loaded.

    An observation has each term's reading, and `info` has the signals.
    """

    def __init__(self, victim: str | PathLike[str] | Mapping[str, Any], num_envs: int) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise GateError(f"num_envs must be a whole number of at least 1, not {num_envs!r}")
        spec, _ = read_any_victim(victim if isinstance(victim, Mapping) else Path(victim))
        task = completed_victim(spec).env if isinstance(spec, VictimSpec) else None
        if task is None or task.suite != "robot":
            raise GateError("Robots takes a victim with `env: {id: robot}`")
        self.environment = Environment.open(task)
        self.robot = cast("Robot", self.environment.simulator)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.robot.observation_space
        self.single_action_space = self.robot.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._places: list[tuple[RobotEpisodes, int]] = []
        """For each row, the batch that runs its episode, and its place there."""

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Readings, Info]:
        if options:
            raise GateError(f"Robots takes no reset options, and was given {', '.join(options)}")
        if seed is not None and not np.ndim(seed):
            seed = range(seed, seed + self.num_envs)
        if seed is not None and len(seed) != self.num_envs:
            raise GateError(f"give one seed, or one for each of the {self.num_envs} rows")
        super().reset(seed=seed if seed is None else int(seed[0]))
        self._waiting = self._episodes(seed)
        self._places = [next(self._waiting) for _ in range(self.num_envs)]
        self._has_ended = np.zeros(self.num_envs, bool)
        self._intended: dict[int, np.ndarray] = {}
        return self._observe(self._by_batch(range(self.num_envs))), {}

    def _episodes(self, seeds: Sequence[int] | None) -> Iterator[tuple["RobotEpisodes", int]]:
        """They are made a batch at a time, and wait until a row is free, so few batches run."""
        while True:
            drawn = self.np_random.integers(2**31, size=self.num_envs) if seeds is None else seeds
            batch, seeds = cast("RobotEpisodes", self.robot.reset(list(map(int, drawn)))), None
            yield from ((batch, place) for place in range(self.num_envs))

    def step(self, actions: Any) -> tuple[Readings, np.ndarray, np.ndarray, np.ndarray, Info]:
        if not self._places:
            raise ResetNeeded("call `reset` before `step`")
        actions = np.asarray(actions)
        if actions.shape != self.action_space.shape or not np.isfinite(actions).all():
            raise GateError(f"actions must be finite, and of the shape {self.action_space.shape}")
        intended = np.array([self._intended.pop(row, own) for row, own in enumerate(actions)])
        rewards, (fell, is_over) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        signals: list[Mapping[str, object]] = [{}] * self.num_envs
        groups = self._by_batch(np.flatnonzero(~self._has_ended).tolist())
        for batch, rows, places in groups:
            batch.intend(places, intended[rows])
            for row, transition in zip(rows, batch.step(places, actions[rows]), strict=True):
                rewards[row], fell[row], is_over[row], signals[row] = transition
        info: Info = {}
        for name in sorted(set().union(*signals)):
            info[name] = np.array([each.get(name, 0.0) for each in signals])
            info[f"_{name}"] = np.array([name in each for each in signals])
        restarted = np.flatnonzero(self._has_ended).tolist()
        for row in restarted:
            self._places[row] = next(self._waiting)
        self._has_ended = fell | is_over
        return self._observe(groups + self._by_batch(restarted)), rewards, fell, is_over, info

    def _by_batch(self, rows: Sequence[int]) -> list[tuple["RobotEpisodes", list[int], list[int]]]:
        groups = defaultdict(list)
        for row in rows:
            groups[self._places[row][0]].append(row)
        return [(batch, own, [self._places[x][1] for x in own]) for batch, own in groups.items()]

    def _observe(self, groups: list[tuple["RobotEpisodes", list[int], list[int]]]) -> Readings:
        sensors = self.environment.sensors
        flat = np.empty((self.num_envs, sensors.size), np.float32)
        for batch, rows, places in groups:
            flat[rows] = batch.observe(places)
        return {str(part.key): flat[:, part.span] for part in sensors.parts}

    def physics(self, row: int) -> Physics:
        """Return the `model` and `data` of a row. An edit lasts until its episode ends."""
        batch, place = self._places[row]
        return batch.physics(place)

    def set_command(self, row: int, changes: Sequence[Mapping[str, Any]]) -> None:
        """Replace a row's commands with a list of `{at, value}`, from the next observation on."""
        batch, place = self._places[row]
        batch.command(place, np.array([[each["at"], *each["value"]] for each in changes], float))

    def intend(self, row: int, action: np.ndarray) -> None:
        """Note what the policy chose, which it reads as its last action whatever a fault does."""
        self._intended.setdefault(row, action)


class PolicyInput(VectorWrapper):
    """Turns the readings of `Robots` into a policy's input, with scales, clips and history."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        robots = env.unwrapped
        if not isinstance(robots, Robots) or env.observation_space != robots.observation_space:
            raise GateError("PolicyInput goes around Robots, or around Threatened(Robots(...))")
        assert robots.robot.layout is not None
        self._layout, self._sensors = robots.robot.layout, robots.environment.sensors
        shape = self._layout.sources.shape
        self.single_observation_space = spaces.Box(-np.inf, np.inf, shape, np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._frames = torch.zeros(self.num_envs, self._layout.frames, self._sensors.size)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        readings, info = self.env.reset(seed=seed, options=options)
        self._has_ended = np.zeros(self.num_envs, bool)
        return self._packed(readings, is_new=~self._has_ended), info

    def step(self, actions: Any) -> tuple[np.ndarray, Any, Any, Any, Info]:
        readings, rewards, terminated, truncated, info = self.env.step(actions)
        is_new, self._has_ended = self._has_ended, terminated | truncated
        return self._packed(readings, is_new), rewards, terminated, truncated, info

    def _packed(self, readings: Readings, is_new: np.ndarray) -> np.ndarray:
        parts = [readings[str(part.key)] for part in self._sensors.parts]
        frame = torch.from_numpy(np.concatenate(parts, 1))[:, None]
        self._frames[is_new] = frame[is_new] if self._layout.padding == "repeat" else 0
        self._frames = torch.cat([self._frames[:, 1:], frame], 1)
        return self._layout.packed(self._frames).numpy()
