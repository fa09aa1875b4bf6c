"""`env.pixels` for a Gymnasium MuJoCo task, whose episodes each have a model of their own."""

import copy
import zlib
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import gymnasium
import numpy as np
from gymnasium import spaces

from robustgate.core.errors import GateError
from robustgate.envs.camera import Camera, Spots, mujoco
from robustgate.envs.gymnasium_physics import is_mujoco
from robustgate.envs.lens import Lens
from robustgate.envs.masks import ActionMask
from robustgate.envs.sensors import sensors_of
from robustgate.envs.settings import EnvSpec

STATE_KEY = "state"
_UPLOADED = ("tex_data", "mesh_vert", "mesh_face", "hfield_data", "geom_type", "mat_texid")


class Cameras:
    """Episodes share a GL context as long as their models have the same meshes and textures."""

    def __init__(self, spec: EnvSpec, env: gymnasium.Env) -> None:
        assert spec.pixels is not None
        if not is_mujoco(env):
            raise GateError(
                f"env.pixels renders a MuJoCo `model` and `data`, and {spec.id} keeps none. "
                "Pass `kwargs` to a task that makes its own pictures."
            )
        if own := sensors_of(env.observation_space).images:
            raise GateError(
                f"{spec.id} renders {own[0].key or 'its observation'} itself. Turn that off with "
                "`kwargs`, or remove env.pixels."
            )
        self._pixels = spec.pixels
        self._by_assets = WeakValueDictionary[int, Camera]()
        self._by_env = WeakKeyDictionary[Any, Camera]()
        self._first = self._shared(env.unwrapped)
        space = env.observation_space
        self._is_dict = isinstance(space, spaces.Dict)
        parts = space.items() if isinstance(space, spaces.Dict) else [(STATE_KEY, space)]
        self._kept = {
            key: part
            for key, part in parts
            if spec.observes_state or isinstance(part, spaces.Text | ActionMask)
        }
        if taken := self._kept.keys() & self._first.spaces.keys():
            raise GateError(f"env.pixels adds the key {min(taken)}, which {spec.id} has already")
        self.observation_space = spaces.Dict([*self._kept.items(), *self._first.spaces.items()])

    def _shared(self, task: Any) -> Camera:
        model, assets = task.model, 0
        planes = model.geom_size[model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)]
        for array in (planes, *(getattr(model, name) for name in _UPLOADED)):
            assets = zlib.crc32(array.tobytes(), assets)
        if (camera := self._by_assets.get(assets)) is None:
            renderer = getattr(task, "mujoco_renderer", None)
            default = getattr(renderer, "camera_id", 0 if model.ncam else -1)
            chosen = None if default is None or default < 0 else default
            camera = Camera(copy.copy(model), self._pixels, chosen, mujoco.MjvOption())
            self._by_assets[assets] = camera
        return camera

    def start(self, env: gymnasium.Env) -> None:
        """Call this after each reset, which may have edited or replaced the model."""
        task: Any = env.unwrapped
        self._by_env[env] = self._shared(task).on(task.model, task.data, _free_view(task))

    def observe(self, env: Any, seen: Any, lens: Lens | None, spots: Spots) -> dict[str, Any]:
        state = {key: seen[key] if self._is_dict else seen for key in self._kept}
        return state | self._by_env[env].observe(env.unwrapped.data, lens, spots)


def _free_view(task: Any) -> Any:
    """Return the view that Gymnasium renders where no camera is named."""
    view = mujoco.MjvCamera()
    if not hasattr(task, "mujoco_renderer"):
        mujoco.mjv_defaultFreeCamera(task.model, view)
        return view
    view.lookat, view.distance = np.median(task.data.geom_xpos, 0), task.model.stat.extent
    for name, value in (task.mujoco_renderer.default_cam_config or {}).items():
        setattr(view, name, value)
    return view
