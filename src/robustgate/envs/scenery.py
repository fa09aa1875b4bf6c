"""Repaints a scene that is about to be drawn, and puts distractors in it.

Both edit the `MjvScene`, which is built anew for each frame. So they reach neither the physics
nor another episode.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt

from robustgate.core.errors import GateError, unknown
from robustgate.envs.gl import import_simulator
from robustgate.envs.lens import Distractor, Paint

mujoco = import_simulator("mujoco")

_GEOM, _SITE = int(mujoco.mjtObj.mjOBJ_GEOM), int(mujoco.mjtObj.mjOBJ_SITE)
_SHAPES = [getattr(mujoco.mjtGeom, f"mjGEOM_{name}") for name in ("BOX", "SPHERE", "CYLINDER")]
_RADII = (0.03, 0.07)  # as shares of the picture's shorter side
_BACKGROUND = 0.05  # of the picture. A smaller fixed geom may be a target.


def repaint(scene: Any, model: Any, paint: Paint) -> None:
    """Give every surface its colour from the palette, and no texture."""
    colours, spared = np.reshape(paint.palette, (-1, 3))[:-1], _named(model, paint.spared)
    for geom in scene.geoms[: scene.ngeom]:
        if (geom.objtype, geom.objid) not in spared:
            geom.rgba[:3], geom.matid = colours[geom.objid % len(colours)], -1
            if hasattr(geom, "texid"):
                geom.texid = -1


def _named(model: Any, names: Sequence[str]) -> set[tuple[int, int]]:
    if not names:
        return set()
    parts: dict[str, set[tuple[int, int]]] = {}
    for kind, lookup, bodies in (
        (_GEOM, model.geom, model.geom_bodyid),
        (_SITE, model.site, model.site_bodyid),
    ):
        for index, body in enumerate(bodies):
            parts.setdefault(lookup(index).name, set()).add((kind, index))
            while body:
                parts.setdefault(model.body(body).name, set()).add((kind, index))
                body = model.body_parentid[body]
    for name in names:
        if name not in parts:
            known = filter(None, parts)
            raise GateError(f"colours.keep: {unknown('body, geom or site', name, list(known))}")
    return set().union(*(parts[name] for name in names))


class Placed(NamedTuple):
    position: np.ndarray
    radius: float
    distractor: Distractor


def placed(
    distractors: Sequence[Distractor], scene: Any, model: Any, geoms: np.ndarray, depths: np.ndarray
) -> list[Placed]:
    """Stand each on the background, as near to its drawn pixel as the task and the others allow.

    For each pixel, bottom row first, `geoms` has its place in the scene or -1, and `depths` has
    OpenGL's depth.
    """
    eye = mujoco.mjv_averageCamera(*scene.camera)
    height, width = geoms.shape
    rows, columns = np.indices(geoms.shape)
    near, far = eye.frustum_near, eye.frustum_far
    is_flat = bool(eye.orthographic)
    metres = near + depths * (far - near) if is_flat else near / (1 - depths * (1 - near / far))
    is_task = ~np.isin(geoms, _background(scene, model, geoms))
    if is_task.any():  # and not on the horizon
        metres = np.minimum(metres, 2 * metres[is_task].max())
    metres = np.minimum(metres, far / 2)
    room = distance_transform_edt(~is_task) if is_task.any() else np.full(geoms.shape, np.inf)
    pitch, spots = (eye.frustum_top - eye.frustum_bottom) / height, []
    for distractor in distractors:
        radius = min(height, width) * float(np.interp(distractor.size, (0, 1), _RADII))
        wanted = np.hypot(rows - distractor.up * height, columns - distractor.across * width)
        lack = np.maximum(1.5 * radius - room, 0)
        row, column = np.unravel_index((wanted + geoms.size * lack).argmin(), geoms.shape)
        room = np.minimum(room, np.hypot(rows - row, columns - column) + radius / 2)
        spread = 1 if is_flat else metres[row, column] / near
        right = eye.frustum_center + (column + 0.5 - width / 2) * pitch
        above = eye.frustum_bottom + (row + 0.5) * pitch
        sideways = spread * (right * np.cross(eye.forward, eye.up) + above * eye.up)
        position = eye.pos + metres[row, column] * eye.forward + sideways
        spots.append(Placed(position, radius * pitch * spread, distractor))
    return spots


def _background(scene: Any, model: Any, geoms: np.ndarray) -> list[int]:
    """Return the sky, and each large geom that is no part of anything with a joint."""
    jointed = model.body_rootid[model.jnt_bodyid]
    is_still = ~np.isin(model.body_rootid, jointed) & (model.body_mocapid[model.body_rootid] < 0)
    shown, counts = np.unique(geoms[geoms >= 0], return_counts=True)
    large = [(index, scene.geoms[index]) for index in shown[counts >= _BACKGROUND * geoms.size]]
    return [-1] + [
        index
        for index, geom in large
        if geom.objtype == _GEOM and is_still[model.geom_bodyid[geom.objid]]
    ]


def add_distractors(scene: Any, spots: Sequence[Placed], offset: np.ndarray) -> None:
    for position, radius, distractor in spots:
        shape = _SHAPES[min(int(distractor.shape * len(_SHAPES)), len(_SHAPES) - 1)]
        size = np.full(3, radius * (1 if shape == mujoco.mjtGeom.mjGEOM_SPHERE else 0.8))
        colour = np.array([distractor.red, distractor.green, distractor.blue, 1], np.float32)
        geom = scene.geoms[scene.ngeom]
        mujoco.mjv_initGeom(geom, shape, size, position + offset, np.eye(3).ravel(), colour)
        geom.objtype, geom.objid = int(mujoco.mjtObj.mjOBJ_UNKNOWN), scene.ngeom
        geom.category = int(mujoco.mjtCatBit.mjCAT_DECOR)
        scene.ngeom += 1
