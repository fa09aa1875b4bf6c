"""A batch of seeded episodes that step in lockstep."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from robustgate.core.errors import GateError, blame
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.lens import Lens
from robustgate.envs.physics import Physics, Start
from robustgate.envs.sensors import Sensors, sensors_of
from robustgate.envs.settings import EnvSpec, FrameStack
from robustgate.envs.simulator import Episodes, Simulator, Transition
from robustgate.envs.snapshots import Snapshot
from robustgate.envs.watchdog import Watchdog

_ENDLESS = 100_000  # steps after which an episode with no declared limit is taken to have none
KNOWN_PACKAGES = ("gymnasium", "highway_env", "robustgate", "stable_baselines3", "sb3_contrib")


def episode_seed(seed: int, index: int) -> int:
    """The same under every condition, which is what pairs episodes."""
    return (seed * 10007 + index) % 2**31


def open_simulator(spec: EnvSpec) -> Simulator:
    with blame(f"cannot build the environment {spec.id}"):
        return spec.open()


@dataclass(frozen=True)
class Environment:
    spec: EnvSpec
    simulator: Simulator
    sensors: Sensors
    on_step: Callable[[], object] | None = None
    """Called after each step of any batch, to show progress or to end what takes too long."""

    @classmethod
    def open(cls, spec: EnvSpec) -> Self:
        return cls.around(open_simulator(spec), spec)

    @classmethod
    def around(cls, simulator: Simulator, spec: EnvSpec, takes_text: bool = True) -> Self:
        layout = simulator.layout
        sensors = sensors_of(simulator.observation_space, "emitted" if layout else spec.flatten)
        told = spec.instruction if takes_text else None
        return cls(spec, simulator, replace(sensors, layout=layout).with_instruction(told))

    @property
    def frame_stack(self) -> FrameStack | None:
        if layout := self.sensors.layout:
            return FrameStack(frames=layout.frames, padding=layout.padding)
        return self.spec.frame_stack

    @property
    def as_network_sees(self) -> Self:
        """For a format to fit its network to. Under a layout, that takes one plain vector."""
        if self.sensors.layout is None:
            return self
        vector = spaces.Box(-np.inf, np.inf, self.sensors.layout.sources.shape, np.float32)
        return replace(
            self, sensors=sensors_of(vector).with_instruction(self.sensors.parts[-1].stated)
        )

    def with_real_text(self, rows: np.ndarray) -> np.ndarray:
        """Give made-up rows an episode's first text, since a victim may know only its own."""
        is_text = self.sensors.is_text
        return np.where(is_text, self._first_row, rows) if is_text.any() else rows

    @cached_property
    def _first_row(self) -> np.ndarray:
        with EpisodeBatch(self, [0]) as batch:
            return batch.observe()[0]

    @property
    def actions(self) -> Space:
        return self.simulator.action_space

    @property
    def draws_its_state(self) -> bool:
        """Whether our own camera makes its pictures, so that its state can stand in for them."""
        return self.spec.pixels is not None

    @property
    def is_own(self) -> bool:
        """Whether any of it comes from elsewhere than the libraries that we test against."""
        modules = self.simulator.modules
        return any(module.partition(".")[0] not in KNOWN_PACKAGES for module in modules)


@dataclass(frozen=True)
class SavedBatch:
    owner: Episodes
    snapshot: Snapshot
    progress: tuple[list[int], list[EpisodeStats], dict[int, np.ndarray]]


class EpisodeBatch:
    """Episodes leave the batch as they end, so rows always belong to running episodes."""

    def __init__(
        self, environment: Environment, seeds: Sequence[int], watchdog: Watchdog | None = None
    ) -> None:
        self.environment = environment
        self._spec, self._sensors = environment.spec, environment.sensors
        self._last_seen: dict[int, np.ndarray] = {}
        self._culprit = f"the environment {self._spec.id} crashed"
        self.episode_stats = [EpisodeStats(seed) for seed in seeds]
        self._watchdog = watchdog or Watchdog(self._spec.step_timeout, self._spec.id)
        self.rows = list(range(len(seeds)))
        """Of the running episodes, their places among the seeds."""
        self.deadlines: dict[int, int] = {}
        """For some places, the step at which a search has seen enough."""
        try:
            with blame(self._culprit):
                self._episodes = environment.simulator.reset(seeds)
        except BaseException:
            self._watchdog.stop()
            raise

    def __len__(self) -> int:
        return len(self.rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog.stop()
        with blame(self._culprit):
            self._episodes.close()

    def save(self) -> SavedBatch:
        """Return all that this batch needs to continue from here, as often as it is restored."""
        if (snapshot := self._episodes.save()) is None:
            raise GateError(
                f"an episode of {self._spec.id} cannot be saved. That needs a robot, dm_control, "
                "Meta-World or a Gymnasium MuJoCo task that is not batched."
            )
        progress = copy.deepcopy((self.rows, self.episode_stats, self._last_seen))
        return SavedBatch(self._episodes, snapshot, progress)

    def restore(self, saved: SavedBatch) -> None:
        """Go back to `saved`. `episode_stats` becomes a new list, and the old one is left alone."""
        if saved.owner is not self._episodes:
            raise ValueError("a batch can only restore what it saved itself")
        saved.snapshot.restore()
        self.rows, self.episode_stats, self._last_seen = copy.deepcopy(saved.progress)
        self._watchdog.feed()

    def physics(self, row: int) -> Physics | None:
        """Of one of the running episodes."""
        with blame(self._culprit):
            return self._episodes.physics(self.rows[row])

    def begin(self, row: int, start: Start) -> bool:
        """Change an episode's start before its first step, and return whether anything moved."""
        self._last_seen.pop(self.rows[row], None)
        with blame(self._culprit):
            has_moved = self._episodes.begin(self.rows[row], start)
        self._watchdog.feed()
        return has_moved

    def schedule(self, row: int) -> np.ndarray | None:
        """Return a running robot's commands: a row for each change, with its time and velocity."""
        return self._episodes.schedule(self.rows[row])

    def command(self, row: int, schedule: np.ndarray) -> None:
        """Replace those commands, from the next observation on."""
        self._episodes.command(self.rows[row], schedule)

    def view(self, place: int) -> Physics | np.ndarray | None:
        """For people to look at. `place` is among the seeds, as the episode may just have ended."""
        return self._episodes.physics(place) or self._episodes.picture(place)

    def copies(self) -> list[Any]:
        """The simulator behind each running episode, where each has its own."""
        return list(map(self._episodes.copy, self.rows))

    def observe_through(self, rows: Sequence[int], lenses: Sequence[Lens]) -> np.ndarray:
        """Some of the running episodes, rendered again."""
        with blame(self._culprit):
            seen = self._episodes.observe_through([self.rows[row] for row in rows], lenses)
            return self._sensors.flatten(seen)

    def observe(self, reading: np.ndarray | None = None) -> np.ndarray:
        """Return a flat row for each running episode.

        Where `reading` is false, nothing is rendered, and the episode's last row is repeated.
        """
        if reading is None:
            return self._read(self.rows)
        wanted = zip(self.rows, reading, strict=True)
        if fresh := [place for place, reads in wanted if reads or place not in self._last_seen]:
            self._read(fresh)
        return np.stack([self._last_seen[place] for place in self.rows])

    def _read(self, places: list[int]) -> np.ndarray:
        with blame(self._culprit):
            rows = self._sensors.flatten(self._episodes.observe(places))
        finite = np.isfinite(rows).all(axis=1)
        if not finite.all():
            raise self._not_finite("observation", self.episode_stats[places[finite.argmin()]])
        self._last_seen.update(zip(places, rows, strict=True))
        return rows

    def states(self) -> list[np.ndarray | None]:
        return list(map(self._episodes.state, self.rows))

    def permitted(self, actions: np.ndarray) -> np.ndarray:
        with blame(self._culprit):
            return self._episodes.permitted(self.rows, actions)

    def intend(self, actions: np.ndarray) -> None:
        self._episodes.intend(self.rows, actions)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Act in every running episode. Returns each one's reward and whether it goes on."""
        gained, rows, actions = dict.fromkeys(self.rows, 0.0), self.rows, np.asarray(actions)
        with blame(self._culprit):
            for _ in range(self._spec.action_repeat):
                transitions = zip(rows, self._episodes.step(rows, actions), strict=True)
                on = [self._note(row, transition, gained) for row, transition in transitions]
                if not all(on):
                    rows, actions = list(compress(rows, on)), actions[on]
                if not rows:
                    break
        self._watchdog.feed()
        if self.environment.on_step:
            self.environment.on_step()
        unended = set(rows)
        going = [self._count(row, reward) and row in unended for row, reward in gained.items()]
        self.rows = list(compress(self.rows, going))
        return np.array(list(gained.values())), np.array(going)

    def _note(self, row: int, transition: Transition, gained: dict[int, float]) -> bool:
        """Whether the simulator goes on."""
        stats, (reward, terminated, truncated, info) = self.episode_stats[row], transition
        if not math.isfinite(reward):
            raise self._not_finite("reward", stats)
        gained[row] += reward
        if reward < stats.lowest_reward:
            stats.lowest_reward = reward
        if info or stats.flags_last:
            stats.note_flags(info)
        stats.terminated = bool(terminated)
        return not (terminated or truncated)

    def _count(self, row: int, gained: float) -> bool:
        """Whether the step limit lets it go on."""
        stats = self.episode_stats[row]
        stats.total_reward += gained
        stats.steps += 1
        if stats.steps == _ENDLESS and self._spec.max_steps is None:
            raise GateError(f"{self._spec.id} ran {_ENDLESS} steps and did not end; set max_steps")
        return stats.steps not in (self._spec.max_steps, self.deadlines.get(row))

    def _not_finite(self, what: str, stats: EpisodeStats) -> GateError:
        return GateError(
            f"the environment {self._spec.id} gave a NaN or infinite {what} "
            f"at step {stats.steps} of the episode with seed {stats.seed}"
        )
