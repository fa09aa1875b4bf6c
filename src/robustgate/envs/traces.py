"""What a task does under given actions, in a form that can be stored and compared."""

import base64
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.sensors import Sensors

STEPS_A_FRAME = 16
"""Where a trace has the simulator's state at every step, it has only one frame in so many."""
_WHAT = ("observation", "reward", "image", "state")
_ROUNDING = np.array([1e-5, 1e-5, 2e-2, 1e-5])  # renderers differ by more than arithmetic does
_NUMBERS = [0, 1, 3]
_FASTEST_GROWTH = 1e4


@dataclass(frozen=True, eq=False)
class Trace:
    seed: int
    actions: np.ndarray
    signals: np.ndarray
    """One row a step: a sum over the observed numbers, the reward, a sum over the pixels, and one
    over the simulator's state. Either of the last two is NaN where it was not taken."""
    checksum: int
    """Of all that those sums are taken over, exactly."""
    ending: str
    """`terminated`, `truncated`, or nothing for an episode that was still running."""
    flags: Mapping[str, float]
    """On how many steps each was raised, or -1 for another number in `info`: it may be a timing."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"actions": _packed(self.actions), "signals": _packed(self.signals)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        actions, signals = (_unpacked(*data[key]) for key in ("actions", "signals"))
        missing = len(_WHAT) - signals.shape[1]  # earlier releases stored no state
        signals = np.pad(signals, [(0, 0), (0, missing)], constant_values=np.nan)
        return cls(**{**data, "actions": actions, "signals": signals})

    def departure_from(self, other: "Trace", *, observed: bool = True) -> str | None:
        """How the two differ by more than rounding explains, if they do.

        Chaos makes a rounding error as large as any other difference, but takes many steps to.
        """
        steps = min(len(self.signals), len(other.signals))
        ours, theirs = self.signals[:steps], other.signals[:steps]
        sizes = np.nan_to_num(np.abs([*ours, *theirs])).max(0).clip(min=1e-12)
        gaps = np.nan_to_num(np.abs(ours - theirs)) / sizes * (observed, 1, observed, 1)
        so_far = np.maximum.accumulate(np.append(0, gaps[:, _NUMBERS].max(1)))
        for step, signal in np.argwhere(gaps > _ROUNDING + _FASTEST_GROWTH * so_far[:-1, None]):
            return f"the {_WHAT[signal]} at step {step} differs"
        if so_far[-1] > _ROUNDING[0]:
            return None
        if len(self.signals) != len(other.signals):
            return f"it lasts {len(self.signals)} steps and not {len(other.signals)}"
        pairs = {key: (count, self.flags.get(key, count)) for key, count in other.flags.items()}
        changed = [key for key, pair in pairs.items() if pair[0] != pair[1] and min(pair) >= 0]
        if changed or self.ending != other.ending:
            return (
                f"info['{changed[0]}'] differs" if changed else f"it ends otherwise at step {steps}"
            )
        return None

    def drift_from(self, other: "Trace") -> str | None:
        """For one machine and one set of libraries, where even a slow drift is a change."""
        if self.signals.shape == other.signals.shape and np.allclose(
            self.signals[:, :2], other.signals[:, :2], rtol=1e-4
        ):
            return None
        return "the episode drifts apart"


def _packed(array: np.ndarray) -> list[object]:
    return [array.dtype.str, array.shape, base64.b64encode(zlib.compress(array.tobytes())).decode()]


def _unpacked(dtype: str, shape: Sequence[int], text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape)


class Tracer:
    """Takes a batch's steps, and gives each episode's trace."""

    def __init__(self, sensors: Sensors, episodes: int) -> None:
        # By place within its own array, so that the order of a dict's keys does not count.
        self._weights = np.concatenate([np.linspace(1, 2, part.low.size) for part in sensors.parts])
        self._weights[sensors.is_text] = 0  # its codes would drown the rest; the checksum has it
        self._is_pixel, self._checksums = sensors.is_pixel, [0] * episodes
        self._steps: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(episodes)]

    def add(
        self,
        episodes: np.ndarray,
        rows: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        states: Sequence[np.ndarray | None] = (),
    ) -> None:
        """With the `states` that the pictures were drawn from, most pictures are ignored."""
        terms = (np.abs(rows) + rows / 2) * self._weights
        numbers, pixels = (terms * ~self._is_pixel).sum(1), (terms * self._is_pixel).sum(1)
        signals = np.stack([numbers, rewards, pixels, np.full(len(rows), np.nan)], 1)
        for row, episode in enumerate(episodes):
            seen = rows[row].tobytes()
            if states and (state := states[row]) is not None:
                if len(self._steps[episode]) % STEPS_A_FRAME:
                    seen, signals[row, 2] = rows[row][~self._is_pixel].tobytes(), np.nan
                seen += state.tobytes()
                signals[row, 3] = (np.abs(state) + state / 2) @ np.linspace(1, 2, state.size)
            self._steps[episode].append((np.array(actions[row]), signals[row]))
            seen += rewards[row].tobytes()
            self._checksums[episode] = zlib.crc32(seen, self._checksums[episode])

    def traces(
        self, episode_stats: Sequence[EpisodeStats], running: Container[int] = ()
    ) -> list[Trace]:
        traces = []
        for episode, stats in enumerate(episode_stats):
            actions, signals = map(np.stack, zip(*self._steps[episode], strict=True))
            flags = dict(stats.totals) | dict.fromkeys(stats.flags_odd, -1.0)
            ending = "" if episode in running else "terminated" if stats.terminated else "truncated"
            checksum = self._checksums[episode]
            traces.append(Trace(stats.seed, actions, signals, checksum, ending, flags))
        return traces


def departure(ours: Sequence[Trace], theirs: Sequence[Trace]) -> str | None:
    """The first, among episodes of the same seeds."""
    found = (one.departure_from(other) for one, other in zip(ours, theirs, strict=False))
    return next(filter(None, found), None)


def identities(traces: Sequence[Trace]) -> list[str]:
    """Equal only for the very same episode."""
    numbers = {key for each in traces for key, count in each.flags.items() if count < 0}
    flags = [{x: n for x, n in each.flags.items() if x not in numbers} for each in traces]
    return [repr([x.checksum, x.ending, own]) for x, own in zip(traces, flags, strict=True)]
