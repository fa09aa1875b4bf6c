"""One environment of the team's, as the simulator that a threat acts on."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from robustgate.core.errors import GateError, blame
from robustgate.envs.batch import Environment
from robustgate.envs.chain import layers_of
from robustgate.envs.gymnasium_physics import Stepping, is_mujoco, known_step, laid_in
from robustgate.envs.model_fields import Edits, ModelFields
from robustgate.envs.physics import Misfit, Physics, Start
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import NO_START, Episodes, Simulator, Transition
from robustgate.envs.wrapper_roles import Role, role_of
from robustgate.wrappers.robots import Robots

_LENGTH_WITHOUT_LIMIT = 100
_SIMULATE = "_step_mujoco_simulation"
_FORCES = ("xfrc_applied", "qfrc_applied")


class View(Simulator):
    """The team's environment as it stands. It never steps or closes that environment."""

    def __init__(
        self, env: Any, observation_space: Space, action_space: Space, inner: "View | None" = None
    ) -> None:
        """`inner` is the view of another wrapper, inside this one."""
        if action_space.shape is None:
            raise GateError(f"actions must be one array or number, and these are a {action_space}")
        self.env, self.observation_space, self.action_space = env, observation_space, action_space
        self.name = getattr(env.unwrapped.spec, "id", type(env.unwrapped).__name__)
        self.modules = [type(layer).__module__ for layer in layers_of(env)]
        self.observation: Any = None
        self.action: Any = None
        self.is_starting = self.is_in_a_vector = False
        self.undoings: list[Callable[[Any], object]] = inner.undoings if inner else []
        """Each takes back one change that a fault made to the unwrapped environment.

        Nested wrappers share the list, since changes must be taken back from the last to the first.
        """

    @cached_property
    def environment(self) -> Environment:
        return Environment.around(self, EnvSpec.model_construct(id=self.name, max_steps=2**63))

    @property
    def time_limit(self) -> int:
        return self.declared_limit or _LENGTH_WITHOUT_LIMIT

    @cached_property
    def declared_limit(self) -> int | None:
        limits = [
            layer._max_episode_steps
            for layer in layers_of(self.env)
            if isinstance(layer, TimeLimit)
        ]
        declared = getattr(self.env.unwrapped.spec, "max_episode_steps", None)
        return min(limits, default=declared)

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

    @property
    def positions(self) -> int | None:
        """The size of its MuJoCo `qpos`, if it has one."""
        return self.env.unwrapped.model.nq if is_mujoco(self.env) else None

    def command(self, changes: list[dict[str, Any]]) -> None:
        """Hand a command to a task that takes one."""
        for layer in layers_of(self.env):
            if not isinstance(layer, VectorEnv) and hasattr(layer, "set_command"):
                return layer.set_command(changes)

    def undo(self) -> None:
        while self.undoings:
            self.undoings.pop()(self.env.unwrapped)


class RobotView(View):
    """One row of `Robots`, whose episodes each have their own physics, with nothing to undo."""

    def __init__(self, env: Robots, index: int) -> None:
        super().__init__(env, env.single_observation_space, env.single_action_space)
        robot, self.index = env.robot, index
        self.name, self.declared_limit, self.layout = "robot", robot.steps, robot.layout
        self.rest_action, self.action_names = robot.rest_action, robot.action_names

    def reset(self, seeds: Sequence[int]) -> Episodes:
        is_live, self.is_starting = self.is_starting, False
        return _LiveRobot(self) if is_live else self.env.robot.reset(seeds)

    @property
    def positions(self) -> int:
        return self.env.robot.rig.model.nq

    def command(self, changes: list[dict[str, Any]]) -> None:
        self.env.set_command(self.index, changes)


class _LiveRobot(Episodes):
    def __init__(self, view: RobotView) -> None:
        self._view = view

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        return [self._view.observation]

    def physics(self, row: int) -> Physics:
        return self._view.env.physics(self._view.index)

    def intend(self, rows: Sequence[int], actions: np.ndarray) -> None:
        self._view.env.intend(self._view.index, actions[0])

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        self._view.action = actions[0]
        return [(0.0, False, False, {})]


class _Live(Episodes):
    """The episode under way. It takes the action and never ends, so its last step is observed."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._before: tuple[Edits, Edits] | None = None

    def observe(self, rows: Sequence[int]) -> Sequence[object]:
        return [self._view.observation]

    def physics(self, row: int) -> Physics | None:
        if self._physics and self._before is None:
            forces = {name: getattr(self._physics.data, name).copy() for name in _FORCES}
            self._before = self._fields.read(), forces
        return self._physics

    def begin(self, row: int, start: Start) -> bool:
        """Reset the task once more, since each of its wrappers must see the new start."""
        from robustgate.envs.starts import reset_to

        view, undo = self._view, ExitStack()
        view.observation, has_moved = reset_to(view.env, start, None, undo)
        view.undoings.append(lambda _: undo.close())
        return has_moved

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

    def __init__(self, view: View, seed: int) -> None:
        super().__init__(view)
        self._seed = seed
        self._copy: Any = None

    def physics(self, row: int) -> Physics | None:
        return self._physics

    def begin(self, row: int, start: Start) -> bool:
        if self._view.is_in_a_vector:
            raise Misfit(
                "wrap each copy: make_vec(..., wrappers=[lambda env: Threatened(env, ...)])"
            )
        if not is_mujoco(self._view.env):
            raise Misfit(NO_START)
        return False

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
