"""Meta-World's 50 tasks: `metaworld/<task>`, with the goal visible and drawn from the seed."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from robustgate.core.errors import GateError, unknown
from robustgate.envs.camera import Camera, Spots
from robustgate.envs.gl import import_simulator
from robustgate.envs.gymnasium_physics import DelayLine, laid_in, require_stable
from robustgate.envs.lens import Lens
from robustgate.envs.model_fields import SharedModel
from robustgate.envs.physics import Physics, Start
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import OneCopyEach, Transition
from robustgate.envs.snapshots import Snapshot

mujoco = import_simulator("mujoco")
starts = import_simulator("robustgate.envs.starts")
TASKS = import_simulator("metaworld.env_dict").ALL_V3_ENVIRONMENTS

STATE_KEY = "state"


class MetaWorldEpisode:
    def __init__(self, task: "MetaWorldTask", seed: int) -> None:
        self._task, self._seed = task, seed
        self._spots: Spots = {}
        with task.model.recording() as self._edits:
            self.state, _ = self._built().reset()

    def _built(self) -> Any:
        self.env = self._task.build()
        self.env.seed(self._seed)  # reset(seed=) is ignored
        return self.env

    def begin(self, start: Start) -> bool:
        with self._task.model.recording() as self._edits:
            self.state, has_moved = starts.reset_to(self._built(), start, None, ExitStack())
        return has_moved

    def physics(self) -> Physics:
        self._task.model.lend(self._edits)
        return Physics(self.env.model, self.env.data, None, self.env.dt, lambda x: self._line(x))

    @cached_property
    def _line(self) -> DelayLine:
        return laid_in(self.env)

    def step(self, action: Any) -> Transition:
        self._task.model.apply(self._edits)
        self.state, reward, terminated, truncated, info = self.env.step(action)
        require_stable([self.env.data])
        return float(reward), terminated, truncated, info

    def observe(self, lens: Lens | None = None) -> dict[str, np.ndarray]:
        if (camera := self._task.camera) is None:
            return {STATE_KEY: self.state}
        self._task.model.apply(self._edits)
        return {STATE_KEY: self.state, **camera.observe(self.env.data, lens, self._spots)}

    def close(self) -> None:
        del self.env


class MetaWorldTask(OneCopyEach):
    def __init__(self, spec: EnvSpec) -> None:
        if spec.task not in TASKS:
            raise GateError(f"env.id: {unknown('Meta-World task', spec.task, TASKS)}")
        self._spec = spec
        stock: Any = TASKS[spec.task]
        template = stock(**spec.kwargs)
        model = template.model
        has_costs = spec.kwargs.get("reward_function_version", "v2") != "v2"
        self.worst_return = None if has_costs else 0.0

        class OnSharedModel(stock):
            def _initialize_simulation(self) -> tuple[Any, Any]:
                return model, mujoco.MjData(model)

        self._class = OnSharedModel
        options = mujoco.MjvOption()
        self.camera = Camera(model, spec.pixels, "corner2", options) if spec.pixels else None
        self.model = SharedModel(model)
        with self.model.recording():
            state = self.build().sawyer_observation_space
        boxes: list[tuple[str, Space]] = [(STATE_KEY, state)] if spec.observes_state else []
        if self.camera:
            boxes += self.camera.spaces.items()
        self.observation_space, self.action_space = spaces.Dict(boxes), template.action_space

    def build(self) -> Any:
        """An environment set up as Meta-World's MT1 does, but with a new goal for every seed."""
        env = self._class(**self._spec.kwargs)
        env._set_task_called = env.seeded_rand_vec = True
        env._partially_observable = env._freeze_rand_vec = False
        del env.sawyer_observation_space  # cached with the goal's bounds at [0, 0]
        if self._spec.max_steps:
            env.max_path_length = self._spec.max_steps * self._spec.action_repeat
        return env

    def start(self, seed: int) -> MetaWorldEpisode:
        return MetaWorldEpisode(self, seed)

    def save(self, copies: list[MetaWorldEpisode]) -> Snapshot:
        return Snapshot(copies, [self], self.model)
