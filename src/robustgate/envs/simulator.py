"""The seam through which every environment enters: a batch of episodes, each from its own seed."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from robustgate.envs.lens import Lens
from robustgate.envs.physics import Misfit, Physics, Start, readout_of
from robustgate.envs.sensors import Layout
from robustgate.envs.snapshots import Snapshot

Transition = tuple[float, bool, bool, Mapping[str, object]]
"""Reward, terminated, truncated and info, whose numbers and flags are the episode's signals."""
NO_START = "it needs dm_control, Meta-World or a Gymnasium MuJoCo task that is not batched"


class Episodes:
    """A batch under way. `rows` are places among its seeds, of episodes that have not ended."""

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        """Apart from `step`, so that repeated actions render once. Or as an array of flat rows."""
        raise NotImplementedError

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        raise NotImplementedError

    def intend(self, rows: Sequence[int], actions: np.ndarray) -> None:
        """What the policy chose, where a fault may give the next `step` something else."""

    def restart(self, seeds: Sequence[int]) -> None:
        """Reset the same simulators, to show whether they remember. Only for unknown `modules`."""
        raise NotImplementedError

    def physics(self, row: int) -> Physics | None:
        """For a fault to change, where MuJoCo runs the episode."""
        return None

    def begin(self, row: int, start: Start) -> bool:
        """Change the start of an episode that has taken no step, and return whether it moved."""
        raise Misfit(NO_START)

    def readout(self, row: int) -> dict[str, Any] | None:
        """Return a copy of what another program needs to go on from here, under MuJoCo."""
        physics = self.physics(row)
        if physics is None:
            return None
        return readout_of(
            physics.data, *(("mocap_pos", "mocap_quat") if physics.model.nmocap else ())
        )

    def schedule(self, row: int) -> np.ndarray | None:
        """As `EpisodeBatch.schedule`, for a task that has commands."""
        return None

    def command(self, row: int, schedule: np.ndarray) -> None:
        raise NotImplementedError

    def picture(self, row: int) -> np.ndarray | None:
        """For people to look at, where there is no `physics` to draw: height, width and colour."""
        return None

    def observe_through(self, rows: Sequence[int], lenses: Sequence[Lens]) -> Sequence[object]:
        """As `observe`, for a simulator that takes `pixels`."""
        raise NotImplementedError

    def copy(self, row: int) -> Any:
        """What `OneCopyEach.start` returned."""
        raise NotImplementedError

    def state(self, row: int) -> np.ndarray | None:
        """The true state, for logs."""
        return None

    def permitted(self, rows: Sequence[int], actions: np.ndarray) -> np.ndarray:
        """For actions that no policy chose, in a task that masks some."""
        return actions

    def save(self) -> Snapshot | None:
        """Return the state of every episode, or None if this simulator cannot be saved."""
        return None

    def close(self) -> None:
        pass


class CommandRanges(Protocol):
    def velocities(self) -> np.ndarray:
        """Return the lowest and the highest for each entry. The last serves any later one."""

    @property
    def axes(self) -> int:
        """The count of the numbers that can vary."""

    def at(self, shares: Sequence[float]) -> np.ndarray:
        """Return the schedule that has each of those numbers at this share of its range."""

    def milder(self, shares: Sequence[float], component: int) -> tuple[float, ...]:
        """Return the shares with one of the velocity's components as near to 0 as it may be."""


class Simulator:
    observation_space: Space
    action_space: Space
    control_dt: float | None = None
    """The seconds that a step takes, in a simulator that we know and that has no `physics`."""
    may_have_physics: bool = True
    """False if MuJoCo is known not to run its episodes."""
    rest_action: np.ndarray | None = None
    """The action that commands nothing, where it knows one. Ask `rest.rest_action` for it."""
    worst_return: float | None = None
    """The lowest return that an episode can have, where that is known."""
    notes: Sequence[str] = ()
    """What every result should say of it."""
    modules: Sequence[str] = ()
    """Of the classes that it is built from. Unless we know them all, its seeding is tried hard."""
    classes: Sequence[str] = ()
    source_files: Sequence[Path] = ()
    data_files: Sequence[Path] = ()
    """That it was built from, other than code."""
    action_names: tuple[str, ...] = ()
    feature_names: Mapping[str | None, Sequence[str]] = {}
    """For an observation's key, what a report calls each of its numbers."""
    signal_ceilings: Mapping[str, float] = {}
    """What a signal can never exceed."""
    signal_units: Mapping[str, str] = {}
    ending: str = "terminated"
    """What the victim did when its episode terminates, for a report to say."""
    ending_signal: tuple[str, float] | None = None
    """The signal that best shows that coming, and the level at which it does."""
    commands: CommandRanges | None = None
    """What a robot may be told to do, for a search to choose from."""
    layout: Layout | None = None
    IF_SHARED = (
        "Keep what changes on `self`, and not in the class, a module, a default argument or one "
        "connection to a simulator."
    )

    def reset(self, seeds: Sequence[int]) -> Episodes:
        """New episodes, each of which depends on its seed alone."""
        raise NotImplementedError

    def start_of(self, seed: int) -> bytes | None:
        """Return all that a seed decides, if this simulator draws nothing after its reset."""
        return None


class Episode(Protocol):
    def step(self, action: Any) -> Transition: ...

    def observe(self) -> object: ...

    def close(self) -> None: ...


class OneCopyEach(Simulator):
    """For a simulator that has no batches of its own."""

    def start(self, seed: int) -> Episode:
        raise NotImplementedError

    def reset(self, seeds: Sequence[int]) -> Episodes:
        return _Copies(self, [self.start(seed) for seed in seeds])

    def save(self, copies: list[Any]) -> Snapshot | None:
        """As `Episodes.save`, for what `start` returned."""
        return None


class _Copies(Episodes):
    def __init__(self, simulator: OneCopyEach, copies: list[Any]) -> None:
        self._simulator, self._copies = simulator, copies

    def save(self) -> Snapshot | None:
        return self._simulator.save(self._copies)

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        return [self._copies[row].observe() for row in rows]

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        return (self._copies[row].step(action) for row, action in zip(rows, actions, strict=True))

    def restart(self, seeds: Sequence[int]) -> None:
        for copy, seed in zip(self._copies, seeds, strict=True):
            copy.restart(seed)

    def physics(self, row: int) -> Physics | None:
        return getattr(self._copies[row], "physics", lambda: None)()

    def begin(self, row: int, start: Start) -> bool:
        copy = self._copies[row]
        return copy.begin(start) if hasattr(copy, "begin") else super().begin(row, start)

    def picture(self, row: int) -> np.ndarray | None:
        return getattr(self._copies[row], "picture", lambda: None)()

    def observe_through(self, rows: Sequence[int], lenses: Sequence[Lens]) -> Sequence[object]:
        return [self._copies[row].observe(lens) for row, lens in zip(rows, lenses, strict=True)]

    def copy(self, row: int) -> Any:
        return self._copies[row]

    def state(self, row: int) -> np.ndarray | None:
        return getattr(self._copies[row], "state", None)

    def permitted(self, rows: Sequence[int], actions: np.ndarray) -> np.ndarray:
        if not hasattr(self._copies[0], "permitted"):
            return actions
        return np.array([self._copies[x].permitted(a) for x, a in zip(rows, actions, strict=True)])

    def close(self) -> None:
        for copy in self._copies:
            copy.close()
