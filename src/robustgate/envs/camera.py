"""One GL context that draws every episode of a MuJoCo model."""

import atexit
import weakref
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.spatial.transform import Rotation

from robustgate.core.errors import GateError, unknown
from robustgate.envs.gl import import_simulator, open_context
from robustgate.envs.lens import Lens
from robustgate.envs.settings import Pixels

mujoco = import_simulator("mujoco")

IMAGE_KEY = "image"
_MAX_GEOMS = 2000


class Camera:
    def __init__(self, model: Any, pixels: Pixels, default: int | str, options: Any) -> None:
        self._model, self._pixels, self._options = model, pixels, options
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        chosen = default if pixels.camera is None else pixels.camera
        if isinstance(chosen, tuple):
            self._ids = {f"{IMAGE_KEY}.{name}": _camera_id(model, name) for name in chosen}
        else:
            self._ids = {IMAGE_KEY: _camera_id(model, chosen)}
        if pixels.camera_position:
            model.cam_pos[list(self._ids.values())] = pixels.camera_position
        height, width = pixels.size
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        if pixels.profile == "cheap":
            _cheapen(model, self._scene)
        self._gl = open_context(width, height)
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        # Registered anew so that at exit it runs before MuJoCo's hook, which closes the display.
        atexit.register(weakref.finalize(self, _release, self._gl, self._context))
        self.spaces = {key: spaces.Box(0, 255, (height, width, 3), np.uint8) for key in self._ids}

    def observe(
        self, data: Any, lens: Lens | None = None, *, new_terrain: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the frame of each camera, by its observation key."""
        if lens and lens.is_capped:
            return {key: np.zeros(space.shape, np.uint8) for key, space in self.spaces.items()}
        for terrain in range(self._model.nhfield if new_terrain else 0):
            self._gl.make_current()
            mujoco.mjr_uploadHField(self._model, self._context, terrain)
        return {key: self.draw(data, lens, key) for key in self._ids}

    def draw(self, data: Any, lens: Lens | None = None, key: str = IMAGE_KEY) -> np.ndarray:
        """Return one camera's frame, top row first."""
        self._gl.make_current()
        self._view.fixedcamid = self._ids[key]
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._view, everything, self._scene
        )
        if lens:
            _relight(self._scene, lens.light)
        if lens and lens.turn:
            _turn(self._scene, self._model, self._subject(data), lens)
        frame = np.zeros(self.spaces[key].shape, np.uint8)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(frame, None, self._viewport, self._context)
        if not (lens or frame.any()):
            raise GateError(
                "the renderer drew a black frame. Check the camera's position and the OpenGL "
                "driver, or set MUJOCO_GL to another back end (egl, osmesa)."
            )
        if self._pixels.flip == "both":
            return frame[:, ::-1]
        return frame if self._pixels.flip else frame[::-1]  # OpenGL reads bottom up

    def _subject(self, data: Any) -> np.ndarray:
        """The body that the camera follows, or else the middle of the scene."""
        model, camera = self._model, self._view.fixedcamid
        if (target := model.cam_targetbodyid[camera]) >= 0:
            return data.xpos[target]
        body = model.cam_bodyid[camera]
        return data.subtree_com[body] if model.body_weldid[body] else model.stat.center


def _relight(scene: Any, factor: float) -> None:
    for light in scene.lights[: scene.nlight]:
        for colour in (light.ambient, light.diffuse, light.specular):
            colour *= factor


def _turn(scene: Any, model: Any, subject: np.ndarray, lens: Lens) -> None:
    """About the point of its line of sight that is nearest to the subject."""
    eye = mujoco.mjv_averageCamera(*scene.camera)
    pivot = eye.pos + eye.forward * max((subject - eye.pos) @ eye.forward, 0)
    way = np.cos(lens.towards) * np.cross(eye.forward, eye.up) + np.sin(lens.towards) * eye.up
    turn = Rotation.from_rotvec(lens.turn * np.cross(way, eye.forward)).apply
    for camera in scene.camera:
        camera.pos = pivot + turn(camera.pos - pivot)
        camera.forward, camera.up = turn(camera.forward), turn(camera.up)
    if model.vis.headlight.active:
        light = scene.lights[0]
        light.pos, light.dir = pivot + turn(light.pos - pivot), turn(light.dir)


def _camera_id(model: Any, camera: int | str) -> int:
    names = [model.camera(index).name for index in range(model.ncam)]
    if isinstance(camera, str) and camera in names:
        return names.index(camera)
    if isinstance(camera, int) and 0 <= camera < len(names):
        return camera
    raise GateError(f"env.pixels.camera: {unknown('camera', camera, names)}")


def _cheapen(model: Any, scene: Any) -> None:
    quality = model.vis.quality
    quality.shadowsize = quality.offsamples = 0
    quality.numslices, quality.numstacks, quality.numquads = 8, 4, 1
    scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
    scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False


def _release(gl: Any, context: Any) -> None:
    # MuJoCo frees buffers by number in whichever context is current, which would blank
    # another camera's frames if it were not ours.
    gl.make_current()
    context.free()
    gl.free()
