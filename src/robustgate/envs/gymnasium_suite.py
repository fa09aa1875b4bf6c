"""Any Gymnasium environment, by its registered id or from a factory."""

import copy
import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from robustgate.core.errors import GateError
from robustgate.core.imports import import_object
from robustgate.envs.chain import (
    as_applied,
    layers_of,
    origins_of,
    remarks_on,
    require_frozen_statistics,
)
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.gymnasium_physics import (
    Stepping,
    is_mujoco,
    known_step,
    mujoco_datas,
    require_stable,
)
from robustgate.envs.lens import Lens
from robustgate.envs.masks import Masked
from robustgate.envs.outcomes import is_success
from robustgate.envs.physics import Misfit, Physics, Start
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import NO_START, OneCopyEach, Simulator, Transition
from robustgate.envs.snapshots import Snapshot
from robustgate.envs.vector import VectorTask, declares_batches, factory_of

if TYPE_CHECKING:
    from robustgate.envs.camera import Spots


class UndeclaredLimit(TimeLimit):
    """For a task with no limit of its own. A time feature does not find it in `spec`."""

    spec = gymnasium.Wrapper.spec


class Horizon(gymnasium.Wrapper):
    """Counts steps outside the wrappers, some of which may skip frames.

    It takes over `clock`, the limit inside them, so that they too see the last step as truncated.
    """

    def __init__(self, env: gymnasium.Env, clock: TimeLimit, steps: int) -> None:
        super().__init__(env)
        _ = clock.spec  # cached from now on, with the task's own limit
        self._clock: Any = clock
        self._steps = self._left = steps
        self._stride = sys.maxsize

    def reset(self, **settings: Any) -> tuple[Any, dict]:
        self._left, self._clock._max_episode_steps = self._steps, sys.maxsize
        return self.env.reset(**settings)

    def step(self, action: Any) -> tuple:
        self._left, before = self._left - 1, self._clock._elapsed_steps
        if not self._left:
            self._clock._max_episode_steps = before + self._stride
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._stride = self._clock._elapsed_steps - before
        return observation, reward, terminated, truncated or not self._left, info


class GymnasiumEpisode:
    def __init__(self, task: "GymnasiumTask", env: gymnasium.Env, seed: int) -> None:
        self._task, self._env = task, env
        self._physics: Physics | None = None
        self.restart(seed)

    def physics(self) -> Physics | None:
        if self._physics is None and is_mujoco(self._env):
            self._physics = self._task.stepping.physics(self._env)
        return self._physics

    def picture(self) -> np.ndarray | None:
        """The environment is made with no render mode, so that it draws only when it is asked."""
        inner = self._env.unwrapped
        if "rgb_array" not in inner.metadata.get("render_modes", ()):
            return None
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        with patch.object(inner, "render_mode", "rgb_array"):
            return np.asarray(inner.render())

    def restart(self, seed: int) -> None:
        self._seed = seed
        self._begun(self._env.reset(seed=seed)[0])

    def begin(self, start: Start) -> bool:
        if not is_mujoco(self._env):
            raise Misfit(NO_START)
        from robustgate.envs.starts import reset_to

        _ = self._task.stepping  # which refuses copies that share one model
        start = self._task.unsolved(start, self._seed)
        self._env.close()
        self._env, self._physics = self._task._make(), None
        observation, has_moved = reset_to(self._env, start, self._seed, ExitStack())
        self._begun(observation)
        return has_moved

    def _begun(self, observation: Any) -> None:
        self._observation, self._datas = observation, mujoco_datas(self._env.unwrapped)
        self._spots: Spots = {}
        if self._task.cameras:
            self._task.cameras.start(self._env)

    def step(self, action: Any) -> Transition:
        self._observation, reward, terminated, truncated, info = self._env.step(action)
        require_stable(self._datas)
        return float(reward), terminated, truncated, info

    def observe(self, lens: Lens | None = None) -> object:
        if self._task.cameras is None:
            return self._observation
        return self._task.cameras.observe(self._env, self._observation, lens, self._spots)

    @property
    def state(self) -> np.ndarray | None:
        seen = self._observation
        if self._task.cameras:  # the task's own observation may leave out what a picture shows
            data = self._env.unwrapped.data  # type: ignore[attr-defined]
            return np.concatenate([data.qpos, data.qvel, data.mocap_pos.ravel()])
        return seen.copy() if isinstance(seen, np.ndarray) and seen.ndim == 1 else None

    def close(self) -> None:
        self._env.close()


class MaskedEpisode(GymnasiumEpisode):
    _env: Masked

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self._steps = 0

    def step(self, action: Any) -> Transition:
        self._steps += 1
        return super().step(action)

    def permitted(self, action: Any) -> object:
        """The action if it is allowed now, and otherwise any one that is."""
        return self._env.permitted(action, self._steps)


class PushTEpisode(GymnasiumEpisode):
    """gym-pusht draws a picture inside every step. This draws only those that are read."""

    def step(self, action: Any) -> Transition:
        inner = vars(self._env.unwrapped)
        inner["get_obs"] = lambda: None
        try:
            return super().step(action)
        finally:
            del inner["get_obs"]

    def observe(self, lens: Lens | None = None) -> object:
        if self._observation is None:
            self._observation = self._env.unwrapped.get_obs()  # type: ignore[attr-defined]
        return self._observation


def _episode_kind(spec: EnvSpec, env: gymnasium.Env) -> type[GymnasiumEpisode]:
    if spec.action_masks:
        return MaskedEpisode
    is_bare = all(type(layer) in _BLIND or layer is env.unwrapped for layer in layers_of(env))
    is_pusht = type(env.unwrapped).__module__ == "gym_pusht.envs.pusht"
    draws = is_pusht and "pixels" in getattr(env.unwrapped, "obs_type", "")
    return PushTEpisode if is_bare and draws else GymnasiumEpisode


_BLIND = (TimeLimit, OrderEnforcing, Horizon)
"""Wrappers that never look at an observation."""


class GymnasiumTask(OneCopyEach):
    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._wrappers, notes = as_applied(spec)
        if spec.pixels:  # before the task imports MuJoCo, which then chooses its GL back end
            from robustgate.envs.gymnasium_cameras import Cameras
        with self._make() as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self._kind = _episode_kind(spec, env)
            self.may_have_physics = hasattr(env.unwrapped, "model")  # a reset may build it
            self.cameras = Cameras(spec, env) if spec.pixels else None
            if self.cameras:
                self.observation_space = self.cameras.observation_space
            self.modules, self.classes, self.source_files = origins_of(env)
            self.notes = [*notes, *remarks_on(env)]
            require_frozen_statistics(env, spec.id, partial(_step_once, env))

    @cached_property
    def control_dt(self) -> float | None:  # type: ignore[override]
        with self._make() as env:
            seconds = known_step(env, partial(_step_once, env))
        return seconds

    @cached_property
    def stepping(self) -> Stepping:
        return Stepping.of(self._make, self._spec.id)

    def unsolved(self, start: Start, seed: int) -> Start:
        """Pass over each variant that succeeds by itself, unless the task's own start does too."""
        while self._is_solved(start, seed) and not self._is_solved(Start(), seed):
            start = replace(start, rejected=start.rejected + 1)
        return start

    def _is_solved(self, start: Start, seed: int) -> bool:
        """A task reports success only from `step`, so a spare copy takes one step."""
        from robustgate.envs.starts import reset_to

        with self._make() as env:
            has_moved, stats = reset_to(env, start, seed, ExitStack())[1], EpisodeStats(seed)
            _, reward, _, _, info = env.step(_mild_action(env))
        stats.total_reward = float(reward)
        stats.note_flags(info)
        return has_moved and is_success(self._spec.success, stats)

    def _make(self) -> gymnasium.Env:
        spec = self._spec
        env, clock = self._bare()
        steps = (spec.max_steps or 0) * spec.action_repeat
        if steps and clock is None:
            env = clock = UndeclaredLimit(env, steps)
        for wrapper in self._wrappers:
            env = import_object(wrapper.name)(env, **copy.deepcopy(wrapper.kwargs))
        if steps and clock is env:
            clock._max_episode_steps = steps
        elif steps and clock:
            env = Horizon(env, clock, steps)
        return Masked(env) if spec.action_masks else env

    def _bare(self) -> tuple[gymnasium.Env, TimeLimit | None]:
        """With the limit that `gymnasium.make` gave it, which `max_steps` replaces."""
        kwargs = copy.deepcopy(self._spec.kwargs)
        name = self._spec.id.rpartition(":")[2]
        if factory := factory_of(self._spec):
            return _single(factory(**kwargs)), None
        env = gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
        registered = gymnasium.registry.get(getattr(env.unwrapped.spec, "id", name))
        own = kwargs.get("max_episode_steps") or getattr(registered, "max_episode_steps", None)
        limits = (layer for layer in layers_of(env) if isinstance(layer, TimeLimit))
        return env, next(limits, None) if (own or 0) > 0 else None

    def start(self, seed: int) -> GymnasiumEpisode:
        # A new instance each time: many environments keep state across resets.
        return self._kind(self, self._make(), seed)

    def save(self, copies: list[GymnasiumEpisode]) -> Snapshot | None:
        return Snapshot(copies, [self]) if all(is_mujoco(one._env) for one in copies) else None


def _step_once(env: gymnasium.Env) -> None:
    env.reset(seed=0)
    env.step(_any_action(env))


def _any_action(env: gymnasium.Env) -> Any:
    env.action_space.seed(0)
    action = env.action_space.sample()
    return env.permitted(action, 0) if hasattr(env, "permitted") else action


def _mild_action(env: gymnasium.Env) -> Any:
    """Return the action nearest to zero, or any that is allowed if actions are discrete."""
    if isinstance(box := env.action_space, gymnasium.spaces.Box):
        return np.zeros(box.shape, box.dtype).clip(box.low, box.high)
    return _any_action(env)


class _IsBatched(Exception):
    pass


def _single(env: gymnasium.Env | VectorEnv) -> gymnasium.Env:
    if isinstance(env, VectorEnv):
        env.close()
        raise _IsBatched
    return env


def open_task(spec: EnvSpec) -> Simulator:
    try:
        if not declares_batches(spec):
            with suppress(_IsBatched):
                return GymnasiumTask(spec)
        if spec.pixels:
            raise GateError(f"env.pixels cannot render {spec.id}, which is batched")
        return VectorTask(spec)
    except gymnasium.error.Error as error:
        raise GateError(f"cannot build the environment {spec.id}: {error}") from error
