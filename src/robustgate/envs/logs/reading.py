"""Opens a log of any format, and cuts short windows from it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from packaging.version import Version

from robustgate.core.errors import GateError, shown, unknown
from robustgate.envs.logs.episodes import Log, LoggedEpisode
from robustgate.envs.logs.own import OwnLog


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except GateError as error:
        raise GateError(f"the log {shown(path)}: {error}") from None
    except Exception as error:  # a damaged file can fail anywhere inside its reader
        cause = "it holds more than plain arrays" if "pickle" in str(error) else repr(error)
        raise GateError(f"the log {shown(path)} is damaged or incomplete: {cause}") from error


def open_log(path: Path, trust: bool = False) -> Log:
    log: Log | None = None
    if path.is_file():
        log = OwnLog(path)
    elif data := [each for each in (path / "data", path) if (each / "metadata.json").is_file()]:
        log = MinariLog(data[0], trust)
    elif files := sorted(path.glob("*.npz")):
        is_replay = all(_CHUNK.fullmatch(file.stem) for file in files)
        log = ReplayLog(files) if is_replay else DreamerLog(files)
    if log is None or not any(log.lengths):
        raise GateError("it is empty")
    return log


@dataclass(frozen=True)
class Windows:
    """Arrays shaped (window, step, ...). A step's action follows its observation."""

    observation: dict[str | None, np.ndarray]
    action: np.ndarray
    episodes: np.ndarray
    starts: np.ndarray
    end_states: np.ndarray | None

    def array_for(self, key: str | None) -> np.ndarray:
        """A log and an environment may disagree on whether a lone array has a name."""
        arrays = self.observation
        if key not in arrays and len(arrays) == 1 and (key is None or None in arrays):
            return next(iter(arrays.values()))
        if key not in arrays:
            raise GateError(f"the log lacks {key or 'a single array'}; it has {list(arrays)}")
        return arrays[key]


def cut_windows(
    log: Log, count: int, length: int, state_keys: tuple[str, ...], seed: int
) -> Windows:
    """Up to `count` different windows, drawn evenly from all that the log holds."""
    places = np.maximum(np.array(log.lengths) - length + 1, 0)
    if places.sum() < 2:
        raise GateError(
            f"its longest episode has {max(log.lengths)} steps, which is too short: `context` and "
            f"`horizon` take {length}"
        )
    random, ends = np.random.default_rng(seed), places.cumsum()
    picks = np.sort(random.choice(ends[-1], min(count, ends[-1]), replace=False))
    episodes = ends.searchsorted(picks, "right")
    starts = picks - (ends - places)[episodes]
    observations, actions, states = [], [], []
    for index in np.unique(episodes):
        episode, steps = (
            log.episode(int(index)),
            starts[episodes == index, None] + np.arange(length),
        )
        observations.append({key: array[steps] for key, array in episode.observation.items()})
        actions.append(episode.action[steps])
        states += [_states(episode, state_keys)[steps[:, -1]]] if state_keys else []
    observation = {
        key: np.concatenate([each[key] for each in observations]) for key in observations[0]
    }
    action, end_states = np.concatenate(actions), np.concatenate(states) if states else None
    if not all(np.isfinite(each).all() for each in (action, *states, *observation.values())):
        raise GateError("it holds NaN or infinity")
    return Windows(observation, action, episodes, starts, end_states)


def _states(episode: LoggedEpisode, keys: tuple[str, ...]) -> np.ndarray:
    arrays = {key or "observation": each for key, each in episode.observation.items()}
    arrays |= episode.extras
    for key in keys:
        if key not in arrays:
            raise GateError(
                f"`normalized` needs state labels, and it has none: {unknown('key', key, arrays)} "
                "Name theirs under `state:`, or use `protocol: basic`."
            )
    return np.concatenate([arrays[key].reshape(len(episode.action), -1) for key in keys], 1)


_NOT_OBSERVED = ("reward", "discount", "logprob", "reset", "id", "stepid")


def _is_one_hot(actions: np.ndarray) -> bool:
    is_wide = actions.ndim > 1 and actions.shape[-1] > 1
    return is_wide and bool(np.isin(actions, (0, 1)).all() and (actions.sum(-1) == 1).all())


class DreamerLog:
    """One `.npz` an episode. Its action t is the one that led to observation t."""

    actions: Space

    def __init__(self, files: list[Path]) -> None:
        self._files, self.lengths, is_one_hot = files, [], True
        for file in files:
            with np.load(file) as arrays:
                action = arrays["action"][1:]
            self.lengths.append(len(action))
            is_one_hot &= _is_one_hot(action)
        if is_one_hot:
            self.actions = spaces.Discrete(action.shape[-1])
        else:
            self.actions = spaces.Box(-1, 1, action.shape[1:])

    def episode(self, index: int) -> LoggedEpisode:
        with np.load(self._files[index]) as arrays:
            found = dict(arrays)
        action = found.pop("action")[1:]
        observation: dict[str | None, np.ndarray] = {
            key: array[:-1]
            for key, array in found.items()
            if key not in _NOT_OBSERVED and not key.startswith(("is_", "log_"))
        }
        is_discrete = isinstance(self.actions, spaces.Discrete)
        return LoggedEpisode(observation, action.argmax(1) if is_discrete else action)


_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w{22})-(?P<next>\w{22})-(?P<length>\d+)")
_NOT_SENSED = re.compile(r"action$|consec$|deter$|stoch$|is_|log[_/]|(enc|dyn|dec)/")


class ReplayLog:
    """The JAX DreamerV3's `replay` folder. Its action t follows observation t.

    Each environment's steps run on from one chunk into the next, whose id is in the file's name.
    """

    actions: Space

    def __init__(self, files: list[Path]) -> None:
        names = [(name, file) for file in files if (name := _CHUNK.fullmatch(file.stem))]
        # A chunk that was still filling may have been saved several times.
        names.sort(key=lambda pair: int(pair[0]["length"]))
        chunks = {name["id"]: (name, file) for name, file in names}
        self._episodes: list[list[tuple[Path, np.ndarray]]] = []
        running: dict[str, list[tuple[Path, np.ndarray]]] = {}
        choices, is_one_hot = 0, True
        for name, file in sorted(chunks.values(), key=lambda pair: pair[1].name):  # oldest first
            length, episode = int(name["length"]), running.pop(name["id"], None)
            with np.load(file) as arrays:
                is_first, is_last = arrays["is_first"][:length], arrays["is_last"][:length]
                action = arrays["action"][:length][~is_last]  # the last step's is padding
            for rows in filter(len, np.split(np.arange(length), np.flatnonzero(is_first))):
                if episode is None or is_first[rows[0]]:
                    episode = []
                    self._episodes.append(episode)
                episode.append((file, rows[~is_last[rows]]))
            if episode:
                running[name["next"]] = episode
            choices = max(choices, int(action.max(initial=0)) + 1)
            is_one_hot &= _is_one_hot(action)
        self.lengths = [sum(len(rows) for _, rows in episode) for episode in self._episodes]
        if action.dtype.kind in "iu":
            self.actions = spaces.Discrete(choices)
        elif is_one_hot:
            self.actions = spaces.Discrete(action.shape[-1])
        else:
            self.actions = spaces.Box(-1, 1, action.shape[1:])

    def episode(self, index: int) -> LoggedEpisode:
        pieces, actions = [], []
        for file, rows in self._episodes[index]:
            with np.load(file) as arrays:
                keys = [
                    key for key in arrays if not (key in _NOT_OBSERVED or _NOT_SENSED.match(key))
                ]
                pieces.append({key: arrays[key][rows] for key in keys})
                actions.append(arrays["action"][rows])
        action = np.concatenate(actions)
        if isinstance(self.actions, spaces.Box):
            action = action.clip(-1, 1)  # it is stored as it was drawn
        elif action.ndim > 1:
            action = action.argmax(1)
        seen = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
        return LoggedEpisode(seen, action)


def _require_no_code(described: dict[str, object]) -> None:
    cure = "If you trust its source, add `trust: true` to the requirement."
    if not {"observation_space", "action_space"} <= described.keys():
        raise GateError(
            "its metadata.json does not list its spaces, so Minari would import and run the "
            f"environment that it names. {cure}"
        )
    is_arrow = described.get("data_format") != "hdf5" and find_spec("pyarrow")
    if is_arrow and Version(metadata.version("pyarrow")) < Version("14.0.1"):
        raise GateError(f"a pyarrow before 14.0.1 unpickles what it reads. Upgrade it. {cure}")


def _by_key(seen: Any, key: str | None = None) -> Iterator[tuple[str | None, np.ndarray]]:
    """Nested keys are joined with dots, as the sensors join them."""
    if isinstance(seen, dict):
        for name, inner in seen.items():
            yield from _by_key(inner, f"{key}.{name}" if key else name)
    else:
        yield key, seen


class MinariLog:
    """Action t follows observation t, and one more observation ends the episode."""

    def __init__(self, folder: Path, trust: bool) -> None:
        if find_spec("minari") is None:
            raise GateError("a Minari dataset needs robustgate's [minari] extra")
        if not trust:
            _require_no_code(json.loads((folder / "metadata.json").read_bytes()))
        import minari

        self._dataset = minari.MinariDataset(folder)
        self.actions: Space = self._dataset.action_space
        described = self._dataset.storage.get_episode_metadata(self._dataset.episode_indices)
        self.lengths = [int(each["total_steps"]) for each in described]

    def episode(self, index: int) -> LoggedEpisode:
        episode = self._dataset[index]
        arrays = dict(_by_key(episode.observations))
        extras = {
            key: each[: len(episode)]
            for key, each in (episode.infos or {}).items()
            if isinstance(each, np.ndarray) and len(each) == len(episode) + 1
        }
        return LoggedEpisode(
            {key: each[:-1] for key, each in arrays.items()}, episode.actions, extras
        )
