"""A Gymnasium wrapper that applies a requirement's corruptions and faults during training.

The threat acts on a batch of one episode, whose simulator only views the team's environment. The
wrapper resets and steps that environment itself, and shows the batch what came of it.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from operator import getitem
from statistics import median_low
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import Autoreset, TimeLimit

from robustgate.checks.cases import ALIASES, expand
from robustgate.checks.closed_loop import Attacked
from robustgate.config.document import Document
from robustgate.core.errors import GateError, blame
from robustgate.core.registry import canonical
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.chain import layers_of
from robustgate.envs.gymnasium_physics import Stepping, is_mujoco, known_step, laid_in
from robustgate.envs.model_fields import Edits, ModelFields
from robustgate.envs.physics import Physics
from robustgate.envs.sensors import PIXEL_LEVELS, Sensor
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import Episodes, Simulator, Transition
from robustgate.envs.watchdog import Watchdog
from robustgate.envs.wrapper_roles import Role, role_of
from robustgate.threats import threatened
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Schedule

__all__ = ["Threatened"]

_FOR_VERDICTS = ("min", "max", "if_no_effect")
_INFO_KEY = "robustgate"
_RECENT_EPISODES = 10
_LENGTH_WITHOUT_LIMIT = 100
_SIMULATE = "_step_mujoco_simulation"
_FORCES = ("xfrc_applied", "qfrc_applied")

Info = dict[str, Any]


class Threatened(gymnasium.Wrapper, RecordConstructorArgs):
    """Applies the corruptions and faults of a requirement, given as a mapping or as keywords.

    Given a `VectorEnv`, it returns a `VectorWrapper` in which each row has faults of its own.
    """

    def __new__(cls, env: Any = None, *args: Any, **keys: Any) -> Any:
        if isinstance(env, VectorEnv):
            return _ThreatenedVector(env, *args, **keys)
        return super().__new__(cls)

    def __init__(
        self, env: gymnasium.Env, requirement: Mapping[str, Any] | None = None, **keys: Any
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise GateError(
                f"Threatened wraps a Gymnasium Env or VectorEnv, not a {type(env).__name__}. With "
                "Stable-Baselines3, give make_vec_env `wrapper_class=Threatened`."
            )
        RecordConstructorArgs.__init__(self, requirement=requirement, **keys)
        gymnasium.Wrapper.__init__(self, env)
        if any(isinstance(layer, Autoreset) for layer in layers_of(env)):
            raise GateError("put Autoreset outside Threatened, which must see every reset")
        view = _View(env, env.observation_space, env.action_space)
        self._row = _Row(view, _threats_of(requirement, keys))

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
        self, env: VectorEnv, requirement: Mapping[str, Any] | None = None, **keys: Any
    ) -> None:
        super().__init__(env)
        inner, threats = env.unwrapped, _threats_of(requirement, keys)
        # Older versions of Gymnasium's own classes share their metadata with other batches.
        if not (mode := getattr(inner, "autoreset_mode", env.metadata.get("autoreset_mode"))):
            raise GateError(
                f"{type(inner).__name__} does not say when it resets. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self._mode = AutoresetMode(mode)
        tasks = inner.envs if isinstance(inner, SyncVectorEnv) else [inner] * env.num_envs
        views = [
            _View(task, env.single_observation_space, env.single_action_space) for task in tasks
        ]
        self._rows = [_Row(view, threats) for view in views]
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

    def __init__(self, view: "_View") -> None:
        super().__init__(view.env)
        self._view = view

    def reset(self, **settings: Any) -> tuple[Any, Info]:
        self._view.undo()
        return self.env.reset(**settings)


def _threats_of(
    requirement: Mapping[str, Any] | None, keys: Mapping[str, Any]
) -> list[ThreatModel]:
    """Read it as the gate does. Its lists make one threat for each case and severity."""
    if not isinstance(requirement, Mapping | None):
        raise GateError(
            f"expected a mapping such as {{'fault': 'push', 'severity': 0.5}}, not {requirement!r}"
        )
    written = {"check": "retention", **(requirement or {}), **keys}
    written = {key: value for key, value in written.items() if key not in _FOR_VERDICTS}
    given = {ALIASES.get(key, key) for key in map(canonical, written)}
    if "attack" not in given or not given & {"budget", "budgets"}:
        raise GateError("name one `fault` or `corruption`, and give its `severity`")
    threats = []
    for case in expand(Document(written), written, bounded=False):
        if case.env:
            raise GateError("env: make the environment with these settings, and remove this key")
        check = getattr(case.requirement, "measured", case.requirement)
        if not isinstance(check, Attacked) or check.attack is None:
            raise GateError(
                f"{written['check']} has no one `severity`. Remove `check`, and give it."
            )
        threatened.require_no_victim(check.attack, check.temporal)
        threats += [
            ThreatModel(attack=check.attack, objective=None, temporal=check.temporal, budget=level)
            for level in check.strengths
        ]
    return threats


class _Row:
    """The threat's work on one environment, from each episode to the next."""

    def __init__(self, view: "_View", threats: Sequence[ThreatModel]) -> None:
        self.view, self._threats = view, threats
        spec = EnvSpec.model_construct(id=view.name, max_steps=2**63)
        self._environment = Environment.around(view, spec)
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
        self._seed = int(self._seeds.integers(2**31) if seed is None else seed)
        self._threat = threat = self._threats[int(self._seeds.integers(len(self._threats)))]
        # An untrained policy falls long before the time limit, and must still meet its push.
        length = median_low(self._lengths) if self._lengths else self.view.time_limit
        schedule = Schedule(threat.temporal, lengths=lambda: np.array([length]))
        watchdog = Watchdog(self._environment.spec.step_timeout, self.view.name)
        watchdog.stop()  # a trainer may pause for any time between two steps
        self._episode, self.view.is_starting = None, True
        batch = EpisodeBatch(self._environment, [self._seed], watchdog)
        self._episode = threatened.Threatened(batch, threat.attack, [threat.budget], schedule)
        return self.observe(observation, has_ended=False)

    @torch.no_grad()
    def act(self, action: Any) -> Any:
        """Make this step's changes to the physics, and return the action for the environment."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("call `reset` before `step`")
        actions = np.array([action])
        self._episode.step(actions.astype(np.result_type(actions, self.view.action_space.dtype)))
        return self.view.action

    @torch.no_grad()
    def observe(self, observation: Any, *, has_ended: bool) -> Any:
        assert self._episode is not None
        self.view.observation, self.has_ended = observation, has_ended
        if has_ended:
            self._record_end(self._episode)
        sensors = self._environment.sensors
        clean, received = sensors.flatten([observation])[0], self._episode.observe()[0]
        self.received = copy.deepcopy(observation)
        for sensor in sensors.parts:
            if (received[sensor.span] != clean[sensor.span]).any():
                self.received = _with_reading(self.received, sensor, clean, received)
        return self.received

    def _record_end(self, episode: threatened.Threatened) -> None:
        self._lengths.append(episode.episode_stats[0].steps)
        changed_steps = episode.counts[:, 0, 1]
        self._idle_episodes = 0 if changed_steps.all() else self._idle_episodes + 1
        if self._idle_episodes == _RECENT_EPISODES:
            warnings.warn(
                f"{self._threat.label}, or a part of it, changed nothing in the last "
                f"{_RECENT_EPISODES} episodes. Its severity may round to nothing, or the episodes "
                "may end before it begins: give an earlier `at` or schedule.",
                stacklevel=2,
            )

    def info(self) -> Info:
        assert self._episode is not None
        draws = dict(self._episode.draws[0])
        return {_INFO_KEY: {"seed": self._seed, "severity": self._threat.budget, "draws": draws}}


def _with_reading(observation: Any, sensor: Sensor, clean: np.ndarray, received: np.ndarray) -> Any:
    """Write what changed into the observation. The rest keeps its digits beyond float32."""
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


class _View(Simulator):
    """The team's environment as it stands. It never resets, steps or closes that environment."""

    def __init__(self, env: Any, observation_space: Space, action_space: Space) -> None:
        if action_space.shape is None:
            raise GateError(f"actions must be one array or number, and these are a {action_space}")
        self.env, self.observation_space, self.action_space = env, observation_space, action_space
        self.name = getattr(env.unwrapped.spec, "id", type(env.unwrapped).__name__)
        self.modules = [type(layer).__module__ for layer in layers_of(env)]
        self.observation: Any = None
        self.action: Any = None
        self.is_starting = False
        nested = [layer for layer in layers_of(env) if isinstance(layer, Threatened)]
        self.undoings: list[Callable[[Any], object]] = (
            nested[0]._row.view.undoings if nested else []
        )
        """Each takes back one change that a fault made to the unwrapped environment.

        Nested wrappers share the list, since changes must be taken back from the last to the first.
        """

    @cached_property
    def time_limit(self) -> int:
        limits = [
            layer._max_episode_steps
            for layer in layers_of(self.env)
            if isinstance(layer, TimeLimit)
        ]
        declared = getattr(self.env.unwrapped.spec, "max_episode_steps", None)
        return min(limits, default=declared or _LENGTH_WITHOUT_LIMIT)

    @cached_property
    def control_dt(self) -> float | None:  # type: ignore[override]
        if isinstance(self.env, VectorEnv) or "classic_control" not in self.modules[-1]:
            return None
        with self.make_copy() as env:
            env.reset(seed=0)
            seconds = known_step(env, partial(env.step, env.action_space.sample()))
        return seconds

    @cached_property
    def stepping(self) -> Stepping:
        return Stepping.of(self.make_copy, self.name)

    def make_copy(self) -> gymnasium.Env:
        """Return a copy to measure on, without the wrappers that would record its episodes."""
        if isinstance(self.env, VectorEnv):
            raise GateError(f"give `latency` the action that keeps {self.name} at rest, as `rest`")
        copies: dict[int, Any] = {}
        with blame(f"a fault must measure a step of {self.name} on a copy, which cannot be made"):
            for layer in reversed(layers_of(self.env)):
                if role_of(f"{type(layer).__module__}:{type(layer).__name__}") is Role.RECORD:
                    copies[id(layer)] = copy.deepcopy(layer.env, copies)  # type: ignore[union-attr]
            return copy.deepcopy(self.env, copies)

    def reset(self, seeds: Sequence[int]) -> Episodes:
        """The first after `is_starting` is the live episode, and any other is a fault's trial."""
        is_live, self.is_starting = self.is_starting, False
        return _Live(self) if is_live else _Trial(self, seeds[0])

    def undo(self) -> None:
        while self.undoings:
            self.undoings.pop()(self.env.unwrapped)


class _Live(Episodes):
    """The episode under way. It takes the action and never ends, so its last step is observed."""

    def __init__(self, view: _View) -> None:
        self._view = view
        self._before: tuple[Edits, Edits] | None = None

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        return [self._view.observation]

    def physics(self, row: int) -> Physics | None:
        if self._physics and self._before is None:
            forces = {name: getattr(self._physics.data, name).copy() for name in _FORCES}
            self._before = self._fields.read(), forces
        return self._physics

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        # Only faults have run since `physics`, so the team's own edits are never taken back.
        if self._before:
            (model, forces), self._before = self._before, None
            data = self._view.env.unwrapped.data
            model = {name: model[name] for name in self._fields.changed_since(model)}
            forces = {
                name: old for name, old in forces.items() if (getattr(data, name) != old).any()
            }
            if model or forces:
                self._view.undoings.append(partial(_write_back, model, forces))
        self._view.action = actions[0]
        return [(0.0, False, False, {})]

    @cached_property
    def _physics(self) -> Physics | None:
        view, inner = self._view, self._view.env.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            raise GateError(
                f"this fault needs the simulators of {view.name}, which are in other processes. "
                "Wrap each copy: make_vec(..., wrappers=[lambda env: Threatened(env, ...)])"
            )
        if not is_mujoco(inner):
            return None
        delay = (lambda seconds: self._line(seconds)) if view.stepping.takes_a_delay_line else None
        return Physics(inner.model, inner.data, view.stepping.base, view.stepping.seconds, delay)

    @cached_property
    def _fields(self) -> ModelFields:
        return ModelFields(self._view.env.unwrapped.model)

    @cached_property
    def _line(self) -> Callable[[float], None]:
        inner = self._view.env.unwrapped
        self._view.undoings.append(partial(_remove_delay_line, vars(inner).get(_SIMULATE)))
        return laid_in(inner)


def _write_back(model: Edits, forces: Edits, env: Any) -> None:
    ModelFields(env.model).write(model)
    for name, values in forces.items():
        getattr(env.data, name)[...] = values


def _remove_delay_line(own_method: object, env: Any) -> None:
    vars(env).pop(_SIMULATE, None)
    if own_method:
        setattr(env, _SIMULATE, own_method)


class _Trial(_Live):
    """A fault's look at the task. It reads the live physics, and takes any steps on a copy."""

    def __init__(self, view: _View, seed: int) -> None:
        super().__init__(view)
        self._seed = seed
        self._copy: Any = None

    def physics(self, row: int) -> Physics | None:
        return self._physics

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        self._started()
        return [self._observation]

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        self._observation, *transition = self._started().step(actions[0])
        return [tuple(transition)]

    def close(self) -> None:
        if self._copy:
            self._copy.close()

    def _started(self) -> Any:
        if self._copy is None:
            self._copy = self._view.make_copy()
            self._observation, _ = self._copy.reset(seed=self._seed)
        return self._copy
