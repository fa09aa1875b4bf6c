"""A Gymnasium wrapper that applies a requirement's corruptions and faults during training.

The threat acts on a batch of one episode, whose simulator only views the team's environment. The
wrapper resets and steps that environment itself, and shows the batch what came of it.
"""

import copy
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from statistics import median_low
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import Autoreset

from robustgate.core.errors import GateError
from robustgate.envs.chain import layers_of
from robustgate.envs.sensors import PIXEL_LEVELS, Sensor
from robustgate.threats import threatened
from robustgate.wrappers.ordeals import Failures, Ordeal, Ordeals
from robustgate.wrappers.robots import Robots
from robustgate.wrappers.view import RobotView, View

_INFO_KEY = "robustgate"
_RECENT_EPISODES = 10

Info = dict[str, Any]


class Threatened(gymnasium.Wrapper, RecordConstructorArgs):
    """Applies the corruptions and faults of a requirement, given as a mapping or as keywords.

    `failures` is a gate's `failures.jsonl` or its rows, and `replay` the share of episodes that
    replay one. A `VectorEnv` becomes a `VectorWrapper` in which each row has faults of its own.
    """

    def __new__(cls, env: Any = None, *args: Any, **keys: Any) -> Any:
        if isinstance(env, VectorEnv):
            return _ThreatenedVector(env, *args, **keys)
        return super().__new__(cls)

    def __init__(
        self,
        env: gymnasium.Env,
        requirement: Mapping[str, Any] | None = None,
        *,
        failures: Failures | None = None,
        replay: float | str | None = None,
        **keys: Any,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise GateError(
                f"Threatened wraps a Gymnasium Env or VectorEnv, not a {type(env).__name__}. With "
                "Stable-Baselines3, give make_vec_env `wrapper_class=Threatened`."
            )
        if isinstance(failures, Iterator):  # it is recorded, and may be read again
            failures = list(failures)
        RecordConstructorArgs.__init__(
            self, requirement=requirement, failures=failures, replay=replay, **keys
        )
        gymnasium.Wrapper.__init__(self, env)
        if any(isinstance(layer, Autoreset) for layer in layers_of(env)):
            raise GateError("put Autoreset outside Threatened, which must see every reset")
        view = _view_of(env, env.observation_space, env.action_space)
        self._row = _Row(view, Ordeals(view, requirement, keys, failures, replay))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._row.view.undo()
        observation, info = self.env.reset(seed=seed, options=options)
        return self._row.begin(observation, seed), {**info, **self._row.info()}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(self._row.act(action))
        observation = self._row.observe(observation, has_ended=terminated or truncated)
        return observation, reward, terminated, truncated, {**info, **self._row.info()}

    def close(self) -> None:
        self._row.view.undo()
        super().close()


class _ThreatenedVector(VectorWrapper):
    def __init__(
        self,
        env: VectorEnv,
        requirement: Mapping[str, Any] | None = None,
        *,
        failures: Failures | None = None,
        replay: float | str | None = None,
        **keys: Any,
    ) -> None:
        super().__init__(env)
        inner, spaces = env.unwrapped, (env.single_observation_space, env.single_action_space)
        # Older versions of Gymnasium's own classes share their metadata with other batches.
        if not (mode := getattr(inner, "autoreset_mode", env.metadata.get("autoreset_mode"))):
            raise GateError(
                f"{type(inner).__name__} does not say when it resets. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self._mode = AutoresetMode(mode)
        views: Sequence[View]
        if isinstance(inner, Robots):
            if spaces != (inner.single_observation_space, inner.single_action_space):
                raise GateError("put PolicyInput, and all that changes a space, outside Threatened")
            views = [RobotView(inner, index) for index in range(env.num_envs)]
        else:
            tasks = inner.envs if isinstance(inner, SyncVectorEnv) else [inner] * env.num_envs
            views = [_view_of(task, *spaces) for task in tasks]
            for view in views:
                view.is_in_a_vector = True
        ordeals = Ordeals(views[0], requirement, keys, failures, replay)
        self._rows = [_Row(view, ordeals) for view in views]
        if isinstance(inner, SyncVectorEnv):
            inner.envs = [_UndoAtReset(view) for view in views]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        is_reset = (options or {}).get("reset_mask", [True] * self.num_envs)
        observations, info = self.env.reset(seed=seed, options=options)
        if np.ndim(seed) == 0:
            seed = [seed if seed is None else seed + index for index in range(self.num_envs)]
        for index, observation in enumerate(iterate(self.observation_space, observations)):
            if is_reset[index]:
                self._rows[index].begin(observation, seed[index])
                info = self.unwrapped._add_info(info, self._rows[index].info(), index)
        return self._received(), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        restarts = [row.has_ended and self._mode is AutoresetMode.NEXT_STEP for row in self._rows]
        delivered = [
            action if is_restart else row.act(action)
            for row, action, is_restart in zip(self._rows, actions, restarts, strict=True)
        ]
        observations, rewards, terminated, truncated, info = self.env.step(np.array(delivered))
        for index, observation in enumerate(iterate(self.observation_space, observations)):
            row, has_ended = self._rows[index], bool(terminated[index] or truncated[index])
            if restarts[index]:
                row.begin(observation)
            elif has_ended and self._mode is AutoresetMode.SAME_STEP:
                info["final_obs"][index] = row.observe(info["final_obs"][index], has_ended=True)
                info = self.unwrapped._add_info(info, {"final_info": row.info()}, index)
                row.begin(observation)
            else:
                row.observe(observation, has_ended=has_ended)
            info = self.unwrapped._add_info(info, row.info(), index)
        return self._received(), rewards, terminated, truncated, info

    def close(self, **settings: Any) -> None:
        for row in self._rows:
            row.view.undo()
        super().close(**settings)

    def _received(self) -> Any:
        space, received = self.single_observation_space, [row.received for row in self._rows]
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, received, batch)


class _UndoAtReset(gymnasium.Wrapper):
    """Goes around one copy in a `SyncVectorEnv`, which may reset it in the middle of a step."""

    def __init__(self, view: View) -> None:
        super().__init__(view.env)
        self._view = view

    def reset(self, **settings: Any) -> tuple[Any, Info]:
        self._view.undo()
        return self.env.reset(**settings)


def _view_of(env: Any, observation_space: Space, action_space: Space) -> View:
    nested = (layer._row.view for layer in layers_of(env) if isinstance(layer, Threatened))
    return View(env, observation_space, action_space, next(nested, None))


class _Row:
    """The threat's work on one environment, from each episode to the next."""

    def __init__(self, view: View, ordeals: Ordeals) -> None:
        self.view, self._ordeals = view, ordeals
        self._seeds: np.random.Generator | None = None
        self._lengths = deque[int](maxlen=_RECENT_EPISODES)
        self._episode: threatened.Threatened | None = None
        self.has_ended, self._idle_episodes = False, 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs a `reset`, as a copy of one of Gymnasium's MuJoCo tasks does."""
        return vars(self) | {"_episode": None}

    def begin(self, observation: Any, seed: int | None = None) -> Any:
        """Start the threat on an environment that has just been reset."""
        if seed is not None or self._seeds is None:
            # The child's stream differs from that of the environment, which has the same seed.
            self._seeds = np.random.default_rng(seed).spawn(1)[0]
            self._lengths.clear()
        seed = int(self._seeds.integers(2**31) if seed is None else seed)
        # An untrained policy falls long before the time limit, and must still meet its push.
        length = median_low(self._lengths) if self._lengths else self.view.time_limit
        self._ordeal: Ordeal = self._ordeals.draw(self._seeds, seed, length)
        self._episode, self._steps = None, 0
        if self._ordeal.command:
            self.view.command(self._ordeal.command)
        self._episode = self._ordeal.begun_on(self.view)
        return self.observe(observation, has_ended=False)

    def act(self, action: Any) -> Any:
        """Make this step's changes to the physics, and return the action for the environment."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("call `reset` before `step`")
        self._steps += 1
        actions = np.array([action])
        actions = actions.astype(np.result_type(actions, self.view.action_space.dtype))
        if self._is_idle:
            return actions[0]
        with torch.no_grad():
            self._episode.step(actions)
        return self.view.action

    def observe(self, observation: Any, *, has_ended: bool) -> Any:
        assert self._episode is not None
        self.view.observation, self.has_ended = observation, has_ended
        if has_ended:
            self._record_end(self._episode)
        self._is_idle = self._episode.sit_out()
        if self._is_idle:
            self.received = observation
            return observation
        sensors = self.view.environment.sensors
        with torch.no_grad():
            received = self._episode.observe()[0]
        observation = self.view.observation  # a fault may have changed the start
        clean = sensors.flatten([observation])[0]
        self.received = copy.deepcopy(observation)
        for sensor in sensors.parts:
            if (received[sensor.span] != clean[sensor.span]).any():
                self.received = _with_reading(self.received, sensor, clean, received)
        return self.received

    def _record_end(self, episode: threatened.Threatened) -> None:
        self._lengths.append(self._steps)
        if self._ordeal.row:
            return
        changed_steps = episode.counts[:, 0, 1]
        self._idle_episodes = 0 if changed_steps.all() else self._idle_episodes + 1
        if self._idle_episodes == _RECENT_EPISODES:
            warnings.warn(
                f"{self._ordeal.threat.label}, or a part of it, changed nothing in the last "
                f"{_RECENT_EPISODES} episodes. Its severity may round to nothing, or the episodes "
                "may end before it begins: give an earlier `at` or schedule.",
                stacklevel=2,
            )

    def info(self) -> Info:
        assert self._episode is not None
        ordeal, draws = self._ordeal, dict(self._episode.draws[0])
        facts = {"seed": ordeal.seed, "severity": ordeal.levels[-1], "replayed": ordeal.row}
        return {_INFO_KEY: facts | {"draws": draws}}


def _with_reading(observation: Any, sensor: Sensor, clean: np.ndarray, received: np.ndarray) -> Any:
    """Write what changed into the observation. The rest keeps its digits beyond float32."""
    if sensor.is_text:
        (text,) = sensor.decode(received[None])
        reduce(getitem, sensor.path[:-1], observation)[sensor.path[-1]] = text
        return observation
    array = np.array(reduce(getitem, sensor.path, observation))
    changed = np.flatnonzero(received[sensor.span] != clean[sensor.span])
    values = received[sensor.span][changed] * (PIXEL_LEVELS if sensor.is_image else 1)
    if array.dtype.kind in "iu":
        values = values.round().clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    array.flat[changed] = values
    reading = array[()] if sensor.is_discrete else array  # a `Discrete` gives a scalar
    if not sensor.path:
        return reading
    reduce(getitem, sensor.path[:-1], observation)[sensor.path[-1]] = reading
    return observation
