"""One GL context that draws every episode of a MuJoCo model."""

import copy
import weakref
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from scipy.spatial.transform import Rotation

from robustgate.core.errors import GateError, unknown
from robustgate.envs import scenery
from robustgate.envs.gl import import_simulator, open_context, release_at_exit
from robustgate.envs.lens import Lens, Paint
from robustgate.envs.settings import Pixels

mujoco = import_simulator("mujoco")

IMAGE_KEY = "image"
_MAX_GEOMS = 2000
_FREE = -1
_BY_GEOM = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)]
_SKY = int(mujoco.mjtRndFlag.mjRND_SKYBOX)
_TRACKING = (int(mujoco.mjtCamLight.mjCAMLIGHT_TRACK), int(mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM))

Spots = dict[object, tuple[np.ndarray, list[scenery.Placed]]]
"""Where one episode's distractors stand."""


class Camera:
    def __init__(self, model: Any, pixels: Pixels, default: int | str | None, options: Any) -> None:
        """A `default` of None is the free view that `on` gives."""
        self._model, self._pixels, self._options = model, pixels, options
        self._view = self._fixed = self._free = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._owner: Camera | None = None
        chosen = default if pixels.camera is None else pixels.camera
        if isinstance(chosen, tuple):
            self._ids = {f"{IMAGE_KEY}.{name}": _camera_id(model, name) for name in chosen}
        else:
            self._ids = {IMAGE_KEY: _FREE if chosen is None else _camera_id(model, chosen)}
        if pixels.camera_position and chosen is None:
            raise GateError("env.pixels.camera_position: name the `camera` to move")
        if pixels.camera_position:
            model.cam_pos[list(self._ids.values())] = pixels.camera_position
        height, width = pixels.size
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS + model.ngeom + model.nsite)
        if pixels.profile == "cheap":
            _cheapen(model, self._scene)
        self._gl = open_context(width, height)
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        release_at_exit(weakref.finalize(self, _release, self._gl, self._context))
        self.spaces = {key: spaces.Box(0, 255, (height, width, 3), np.uint8) for key in self._ids}

    def on(self, model: Any, data: Any, free_view: Any) -> Self:
        """Return a camera that shares this GL context, for a model with the same assets."""
        camera = copy.copy(self)
        camera._owner, camera._model, camera._free = self, model, free_view
        if self._pixels.camera_position:
            model.cam_pos[list(self._ids.values())] = self._pixels.camera_position
            mujoco.mj_camlight(model, data)
        return camera

    def observe(
        self,
        data: Any,
        lens: Lens | None = None,
        spots: Spots | None = None,
        *,
        new_terrain: bool = False,
    ) -> dict[str, np.ndarray]:
        """Return the frame of each camera, by its observation key."""
        if lens and lens.is_capped:
            return {key: np.zeros(space.shape, np.uint8) for key, space in self.spaces.items()}
        for terrain in range(self._model.nhfield if new_terrain else 0):
            self._gl.make_current()
            mujoco.mjr_uploadHField(self._model, self._context, terrain)
        return {key: self.draw(data, lens and lens.of(key), key, spots) for key in self._ids}

    def draw(
        self, data: Any, lens: Lens | None = None, key: str = IMAGE_KEY, spots: Spots | None = None
    ) -> np.ndarray:
        """Return one camera's frame, top row first. `spots` belongs to the episode."""
        self._gl.make_current()
        self._view = self._free if self._ids[key] == _FREE else self._fixed
        self._view.fixedcamid = self._ids[key]
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._view, everything, self._scene
        )
        if lens:
            _relight(self._scene, lens.light)
        if lens and lens.turn:
            _turn(self._scene, self._model, self._subject(data), lens)
        if lens and lens.distractors:
            self._distract(data, lens, key, {} if spots is None else spots)
        frame = self._repainted(lens.paint) if lens and lens.paint else self._rendered()
        if not (lens or frame.any()):
            raise GateError(
                "the renderer drew a black frame. Check the camera's position and the OpenGL "
                "driver, or set MUJOCO_GL to another back end (egl, osmesa)."
            )
        if self._pixels.flip == "both":
            return frame[:, ::-1]
        return frame if self._pixels.flip else frame[::-1]  # OpenGL reads bottom up

    def _rendered(self, depths: np.ndarray | None = None) -> np.ndarray:
        frame = np.zeros((*self._pixels.size, 3), np.uint8)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(frame, depths, self._viewport, self._context)
        return frame

    def _repainted(self, paint: Paint) -> np.ndarray:
        """Mixing two frames mixes the colours and the textures, and uploads no texture."""
        own = self._rendered() if paint.share < 1 else 0
        scenery.repaint(self._scene, self._model, paint)
        depths = np.zeros(self._pixels.size, np.float32)
        self._scene.flags[_SKY] = False
        painted = self._rendered(depths)
        self._scene.flags[_SKY] = True
        painted[depths >= 1] = 255 * np.array(paint.palette[-3:])
        return np.rint((1 - paint.share) * own + paint.share * painted).astype(np.uint8)

    def _distract(self, data: Any, lens: Lens, key: str, spots: Spots) -> None:
        """Distractors stay where they first stood, or go along with a camera that tracks."""
        camera, name = self._view.fixedcamid, (key, lens.turn, lens.distractors)
        tracks = camera != _FREE and self._model.cam_mode[camera] in _TRACKING
        origin = data.cam_xpos[camera] * (1, 1, 0) if tracks else np.zeros(3)
        if name not in spots:
            depths = np.zeros(self._pixels.size, np.float32)
            self._scene.flags[_BY_GEOM] = True
            codes = self._rendered(depths) @ np.array([1, 256, 256**2])
            self._scene.flags[_BY_GEOM] = False
            geoms = np.where(codes <= self._scene.ngeom, codes - 1, -1)
            found = scenery.placed(lens.distractors, self._scene, self._model, geoms, depths)
            spots[name] = origin, found
        first, found = spots[name]
        scenery.add_distractors(self._scene, found, origin - first)

    def _subject(self, data: Any) -> np.ndarray:
        """The body that the camera follows, or else the middle of the scene."""
        model, camera = self._model, self._view.fixedcamid
        if camera == _FREE:
            return self._view.lookat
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
