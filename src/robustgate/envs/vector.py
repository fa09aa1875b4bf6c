"""Any Gymnasium `VectorEnv`: one instance runs a whole block of episodes."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from robustgate.core.errors import GateError, blame
from robustgate.core.imports import import_object, import_source
from robustgate.envs.chain import as_applied, origins_of, remarks_on, require_frozen_statistics
from robustgate.envs.gymnasium_physics import mujoco_datas, require_stable
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import Episodes, Simulator, Transition

_SEED_EACH = (
    "A VectorEnv must take a list of seeds in `reset`, and draw each row's episode from that "
    "row's seed alone."
)


def factory_of(spec: EnvSpec) -> Callable[..., Any] | None:
    source, _, name = spec.id.rpartition(":")
    return getattr(import_source(source), name, None) if source else None


def declares_batches(spec: EnvSpec) -> bool:
    """A factory that does not may still return a `VectorEnv`."""
    if factory := factory_of(spec):
        size = inspect.signature(factory).parameters.get("num_envs")
        return size is not None and size.default is size.empty and "num_envs" not in spec.kwargs
    registered = gymnasium.registry.get(spec.id.rpartition(":")[2])
    has_batches = registered is not None and registered.vector_entry_point is not None
    return has_batches and (registered.entry_point is None or "num_envs" in spec.kwargs)  # type: ignore[union-attr]


class VectorTask(Simulator):
    IF_SHARED = _SEED_EACH

    def __init__(self, spec: EnvSpec, factory: Callable[..., VectorEnv] | None = None) -> None:
        if spec.action_masks:
            raise GateError("env.action_masks: a VectorEnv has no standard way to give them")
        self.spec, self._factory = spec, factory or factory_of(spec)
        self._wrappers, notes = as_applied(spec)
        with closing(self.reset([0])) as episodes:
            env = episodes.parts[0].env
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space
            modules, self.classes, self.source_files = origins_of(env)
            self.modules = [*modules, "a batch"]  # whoever wrote it, its rows may share state
            self.notes = [*notes, *remarks_on(env)]
            require_frozen_statistics(env, spec.id, episodes.parts[0].step)

    def _make(self, wanted: int) -> VectorEnv:
        """With as many rows as are `wanted`, if it can be asked and the YAML sets no number."""
        kwargs = copy.deepcopy(self.spec.kwargs)
        if self._factory is None:
            name = self.spec.id.rpartition(":")[2]
            env = gymnasium.make_vec(name, kwargs.pop("num_envs", wanted), **kwargs)
        elif "num_envs" in inspect.signature(self._factory).parameters:
            env = self._factory(**{"num_envs": wanted} | kwargs)
        else:
            env = self._factory(**kwargs)
        for wrapper in self._wrappers:
            env = import_object(wrapper.name)(env, **copy.deepcopy(wrapper.kwargs))
        if not isinstance(env, VectorEnv):
            raise GateError(
                f"{self.spec.id} takes `num_envs`, so it must give a gymnasium.vector.VectorEnv, "
                f"and it gave a {type(env).__name__}"
            )
        return env

    def reset(self, seeds: Sequence[int]) -> "_Batches":
        # New instances each time: many environments keep state across resets.
        envs = [self._make(len(seeds))]
        while (missing := len(seeds) - sum(each.num_envs for each in envs)) > 0:
            envs.append(self._make(missing))
            if envs[-1].unwrapped is envs[0].unwrapped:
                raise GateError(
                    f"{self.spec.id} returns the same {envs[0].num_envs} simulators every time, "
                    f"and {len(seeds)} episodes must run at once. Have it take `num_envs`."
                )
        return _Batches([_Batch(each, self.spec) for each in envs], seeds)


class _Batch:
    """One `VectorEnv`. Rows whose episode has ended keep stepping, and are never read again."""

    def __init__(self, env: VectorEnv, spec: EnvSpec) -> None:
        self.env, self._name = env, spec.id
        self._limit = (spec.max_steps or 0) * spec.action_repeat
        # Gymnasium's own classes keep the metadata of their first row, which other batches share.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = "".join(filter(str.isalpha, str(getattr(mode, "value", mode)).lower()))
        _keep_fractions_in_info(env.unwrapped)

    def reset(self, seeds: Sequence[int]) -> None:
        spare = range(2**31 - self.env.num_envs + len(seeds), 2**31)
        with blame(f"{self._name} cannot be seeded by episode. {_SEED_EACH} Its `reset` gave"):
            self._seen, _ = self.env.reset(seed=[*seeds, *spare])  # type: ignore[arg-type]
        self.env.action_space.seed(0)
        self.actions, self._steps = np.array(self.env.action_space.sample()), 0
        self._ended = np.zeros(self.env.num_envs, bool)

    def observations(self) -> list[object]:
        return list(iterate(self.env.observation_space, self._seen))

    def step(self) -> None:
        if self._mode == "disabled" and self._ended.any():
            self.env.reset(options={"reset_mask": self._ended})
        self._seen, *outcome, self._info = self.env.step(self.actions.copy())
        rewards, terminated, truncated = (np.asarray(x).reshape(len(self._ended)) for x in outcome)
        self._outcomes = list(
            zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        )
        self._ended, self._steps = np.logical_or(terminated, truncated), self._steps + 1

    def transition(self, row: int) -> Transition:
        if isinstance(inner := self.env.unwrapped, gymnasium.vector.SyncVectorEnv):
            require_stable(mujoco_datas(inner.envs[row].unwrapped))
        (reward, terminated, truncated), info = self._outcomes[row], self._row_of(self._info, row)
        if truncated and not terminated and self._steps < self._limit:
            raise GateError(
                f"{self._name} cut an episode off after {self._steps} steps, and `max_steps` "
                "cannot lengthen those of a VectorEnv. Raise its own limit, or remove that key."
            )
        if self._ended[row] and isinstance(final := info.get("final_info"), Mapping):
            # The rest is of the next episode, which has begun in this step, or a wrapper's.
            info = dict.fromkeys(info, NotInFinalInfo()) | dict(final)
        elif self._ended[row] and self._mode not in ("nextstep", "disabled") and info:
            raise GateError(
                f"{self._name} resets in the same step and gives no `final_info`, so what happened "
                "in an episode's last step is lost"
                if self._mode == "samestep"
                else f"{self._name} does not say when it resets, so its `info` at an episode's end "
                "may be the next episode's. Set its metadata['autoreset_mode'] to a "
                "gymnasium.vector.AutoresetMode."
            )
        return float(reward), bool(terminated), bool(truncated), info

    def _row_of(self, info: Mapping[str, Any] | list[Any], row: int) -> dict[str, object]:
        """Under `_key`, Gymnasium says which rows have `key`."""
        if isinstance(info, list):
            return info[row]
        return {
            key: self._value_of(value, row)
            for key, value in info.items()
            if not (key.startswith("_") and key[1:] in info)
            if f"_{key}" not in info or info[f"_{key}"][row]
        }

    def _value_of(self, value: Any, row: int) -> object:
        if isinstance(value, Mapping):
            return self._row_of(value, row)
        count = len(value) if isinstance(value, list | tuple) or np.ndim(value) else None
        return value[row] if count == self.env.num_envs else OneValueForAllRows()


class OneValueForAllRows:
    """Stands in `info` for what tells nothing of one episode. A rule that names it is refused."""


class NotInFinalInfo:
    """Likewise, for what may tell of the episode that has ended or of the next."""


def _keep_fractions_in_info(env: VectorEnv) -> None:
    """Gymnasium types each key's array by its first row, so after a 0 it reads 0.7 as 0."""
    add = env._add_info

    def widening(infos: dict[str, Any], info: dict[str, Any], row: int) -> dict[str, Any]:
        for key, value in info.items():
            array = infos.get(key)
            is_whole = isinstance(array, np.ndarray) and array.dtype.kind in "biu"
            if is_whole and isinstance(value, int | float | np.number | np.ndarray):
                infos[key] = infos[key].astype(np.result_type(array, np.asarray(value)))
        return add(infos, info, row)

    env._add_info = widening  # type: ignore[method-assign, assignment]


class _Batches(Episodes):
    def __init__(self, parts: list[_Batch], seeds: Sequence[int]) -> None:
        self.parts = parts
        self._places = [(part, row) for part in parts for row in range(part.env.num_envs)]
        self.restart(seeds)

    def restart(self, seeds: Sequence[int]) -> None:
        for part in self.parts:
            part.reset(seeds[: part.env.num_envs])
            seeds = seeds[part.env.num_envs :]

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        everyone = [each for part in self.parts for each in part.observations()]
        return [everyone[row] for row in rows]

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterator[Transition]:
        places = [self._places[row] for row in rows]
        for (part, row), action in zip(places, actions, strict=True):
            part.actions[row] = action
        for part in dict.fromkeys(part for part, _ in places):
            part.step()
        return (part.transition(row) for part, row in places)

    def close(self) -> None:
        for part in self.parts:
            part.env.close()
