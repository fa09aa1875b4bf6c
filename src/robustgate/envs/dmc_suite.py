"""The dm_control suite: `dmc/<domain>-<task>`."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from robustgate.core.errors import GateError, unknown
from robustgate.envs.camera import Camera, Spots
from robustgate.envs.gl import import_simulator
from robustgate.envs.gymnasium_physics import DelayLine
from robustgate.envs.lens import Lens
from robustgate.envs.model_fields import SharedModel
from robustgate.envs.physics import Physics, Start
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import OneCopyEach, Transition
from robustgate.envs.snapshots import Snapshot

mujoco = import_simulator("mujoco")
anatomy = import_simulator("robustgate.envs.anatomy")
starts = import_simulator("robustgate.envs.starts")
suite = import_simulator("dm_control.suite")
control = import_simulator("dm_control.rl.control")
wrapper = import_simulator("dm_control.mujoco.wrapper")

TASKS = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
_MODEL_SEED = 0  # lqr draws its model at random, and a batch has one model


class _NumpyWithIn1d:
    """dm_control 1.0.28's quadruped calls `np.in1d`, which numpy 2.4 dropped."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, "isin" if name == "in1d" else name)


suite.quadruped.np = _NumpyWithIn1d()


class DmcEpisode:
    def __init__(self, task: "DmcTask", seed: int) -> None:
        self._task = task
        self.env = _sibling(task.template, seed)
        self._data = self.env.physics.data.ptr
        with task.model.recording() as self._edits:
            self._seen = self.env.reset().observation
        self._is_stale = False
        self._spots: Spots = {}
        # dm_control builds one at every step, and most are repeats or go unread beside a picture.
        self._observed, self.env.task.get_observation = self.env.task.get_observation, _nothing

    @property
    def _state(self) -> dict[str, np.ndarray]:
        if self._seen is None:
            self._task.model.apply(self._edits)
            self._seen = self._observed(self.env.physics)
        return self._seen

    def physics(self) -> Physics:
        _ = self._state  # as it is before a fault changes it
        self._task.model.lend(self._edits)
        self._is_stale = True
        model, seconds = self.env.physics.model.ptr, self.env.control_timestep()
        return Physics(model, self._data, self._task.base, seconds, lambda x: self._line(x))

    def begin(self, start: Start) -> bool:
        """Its tasks read their goals from the model, so each rule follows by itself."""
        physics = self.physics()
        has_moved = starts.rearrange(physics.model, physics.data, start)
        self.env.physics.after_reset()  # which leaves the motors out, as at any reset
        self._seen = None
        return has_moved

    @cached_property
    def _line(self) -> DelayLine:
        physics = self.env.physics
        line, step = DelayLine(physics.model.ptr, self._data), physics.step
        physics.step = lambda nstep=1: line.run(nstep, step)
        return line

    def step(self, action: Any) -> Transition:
        self._task.model.apply(self._edits)
        if self._is_stale:  # dm_control ends a step with the first half of the next
            mujoco.mj_step1(self.env.physics.model.ptr, self._data)
            self._is_stale = False
        try:
            step = self.env.step(action)
        except control.PhysicsError as error:
            raise GateError(
                f"the physics diverged ({error}). Check the scale of the victim's actions "
                "and env.kwargs."
            ) from error
        self._seen = None
        terminated = step.last() and step.discount == 0
        return float(step.reward), terminated, step.last() and not terminated, {}

    def observe(self, lens: Lens | None = None) -> dict[str, np.ndarray]:
        if self._task.camera is None:
            return self._state
        self._task.model.apply(self._edits)
        terrain = "hfield_data" in self._edits
        state = self._state if self._task.observes_state else {}
        frames = self._task.camera.observe(self._data, lens, self._spots, new_terrain=terrain)
        return {**state, **frames}

    @property
    def state(self) -> np.ndarray:
        return np.concatenate([np.ravel(array) for array in self._state.values()])

    def close(self) -> None:
        del self.env, self._data, self._observed


def _nothing(physics: object) -> None:
    pass


def _sibling(template: Any, seed: int) -> Any:
    """An environment with its own data and random stream, on the template's model."""
    env = copy.copy(template)
    env._physics = template.physics.copy(share_model=True)
    # quadruped-escape would open a GL context to upload its terrain; our camera does that.
    env._physics._make_rendering_contexts = lambda: None
    env._task = copy.copy(template.task)
    env._task._random = np.random.RandomState(seed)
    return env


class DmcTask(OneCopyEach):
    def __init__(self, spec: EnvSpec) -> None:
        if spec.task not in TASKS:
            raise GateError(f"env.id: {unknown('dm_control task', spec.task, TASKS)}")
        domain, task = TASKS[spec.task]
        self.template = suite.load(domain, task, task_kwargs={**spec.kwargs, "random": _MODEL_SEED})
        self.worst_return = None if domain == "lqr" else 0.0  # all others pay from 0 to 1
        if spec.max_steps:
            self.template._step_limit = spec.max_steps * spec.action_repeat
        model = self.template.physics.model.ptr
        self._options = wrapper.MjvOption()
        view = 2 if domain == "quadruped" else 0
        self.camera = Camera(model, spec.pixels, view, self._options.ptr) if spec.pixels else None
        self.model, self.base = SharedModel(model), anatomy.base_of(model)
        self.observes_state = spec.observes_state
        state = self.template.observation_spec() if spec.observes_state else {}
        boxes: list[tuple[str, Space]] = [
            (key, spaces.Box(-np.inf, np.inf, array.shape or (1,))) for key, array in state.items()
        ]
        if self.camera:
            boxes += self.camera.spaces.items()
        self.observation_space = spaces.Dict(boxes)  # from a list, which keeps the emitted order
        bounds = self.template.action_spec()
        self.action_space = spaces.Box(bounds.minimum, bounds.maximum, dtype=np.float64)

    def start(self, seed: int) -> DmcEpisode:
        return DmcEpisode(self, seed)

    def save(self, copies: list[DmcEpisode]) -> Snapshot:
        return Snapshot(copies, [self], self.model)
