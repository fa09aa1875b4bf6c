"""Draws a MuJoCo model's poses for people, apart from any camera that the victim has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from robustgate.envs.gl import import_simulator, open_context
from robustgate.evaluation.replay import PANEL, Pose, Push

mujoco = import_simulator("mujoco")

_MAX_GEOMS = 5000
_COLLISION_GROUP = 3
"""By the Menagerie's convention. It is hidden unless the meshes were left out."""
_BONE_COLOUR = np.array([0.9, 0.85, 0.7, 1], np.float32)
_ARROW_COLOUR = np.array([1, 0.6, 0, 1], np.float32)


def _placed(model: Any, data: Any, pose: Pose) -> Any:
    data.qpos[:], data.mocap_pos[:], data.mocap_quat[:] = pose.qpos, pose.mocap_pos, pose.mocap_quat
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_tendon):
        stage(model, data)
    return data


def _bare_robot(model: Any, base: int | None) -> np.ndarray:
    """Its bodies, if most have no shape, as when its meshes were left out. Otherwise none."""
    if base is None:
        return np.arange(0)
    bodies = np.flatnonzero(model.body_rootid == model.body_rootid[base])
    return bodies if np.mean(model.body_geomnum[bodies] == 0) > 0.5 else bodies[:0]


def _add_bones(model: Any, data: Any, bodies: np.ndarray, scene: Any, radius: float) -> None:
    """From each body's origin to its parent's, its centre of mass and its shapes."""
    capsule = mujoco.mjtGeom.mjGEOM_CAPSULE
    for body in bodies:
        ends = [data.xipos[body], *data.geom_xpos[model.geom_bodyid == body]]
        if parent := model.body_parentid[body]:
            ends.append(data.xpos[parent])
        for end in ends[: scene.maxgeom - scene.ngeom]:
            bone = scene.geoms[scene.ngeom]
            mujoco.mjv_initGeom(bone, capsule, np.zeros(3), end, np.eye(3).ravel(), _BONE_COLOUR)
            mujoco.mjv_connector(bone, capsule, radius, data.xpos[body], end)
            scene.ngeom += 1


def _arrows(model: Any, base: int | None, pose: Pose, push: Push | None) -> dict[int, np.ndarray]:
    """Return the direction in which each body is being driven. An applied force shows itself."""
    if forced := np.flatnonzero(pose.forces.any(1)).tolist():
        return {body: pose.forces[body] / np.linalg.norm(pose.forces[body]) for body in forced}
    if push is None or (body := model.body(push.body).id if push.body else base) is None:
        return {}
    angle = np.radians(push.towards)
    return {body: np.array([np.cos(angle), np.sin(angle), 0])}


def _add_arrow(scene: Any, target: np.ndarray, direction: np.ndarray, length: float) -> None:
    """It floats above the body, which would otherwise hide an arrow from the far side."""
    if scene.ngeom < scene.maxgeom:
        kind, arrow = mujoco.mjtGeom.mjGEOM_ARROW, scene.geoms[scene.ngeom]
        tail = target - 0.8 * length * direction + [0, 0, 0.35 * length]
        mujoco.mjv_initGeom(arrow, kind, np.zeros(3), tail, np.eye(3).ravel(), _ARROW_COLOUR)
        # MuJoCo draws an arrow half as long as it is asked to.
        mujoco.mjv_connector(arrow, kind, length / 16, tail, tail + 2 * length * direction)
        arrow.emission = 0.6
        scene.ngeom += 1


def _camera(model: Any, data: Any, base: int | None) -> Any:
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if base is not None:
        root = model.body_rootid[base]
        own = model.body_rootid[model.geom_bodyid] == root
        away = np.linalg.norm(data.geom_xpos[own] - data.subtree_com[root], axis=1)
        joints = data.xpos[model.body_rootid == root] - data.subtree_com[root]
        size = max(*(away + model.geom_rbound[own]), *np.linalg.norm(joints, axis=1), 0.05)
        is_planar = model.jnt_type[model.body_jntadr[root]] != mujoco.mjtJoint.mjJNT_FREE
        camera.distance = 1.5 * size / np.tan(np.radians(model.vis.global_.fovy) / 2)
        camera.azimuth, camera.elevation = 90 if is_planar else 125, -15
    elif model.ncam:
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
    return camera


@contextmanager
def viewer(
    model: Any, base: int | None, first: Pose
) -> Iterator[Callable[[Pose, Push | None], Image.Image]]:
    """`model` is changed. The view follows the body `base`, if there is one."""
    width, height = model.vis.global_.offwidth, model.vis.global_.offheight = PANEL
    # Shadows and reflections would cost a software renderer several times the picture itself.
    model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
    model.vis.quality.numslices, model.vis.quality.numstacks = 14, 8
    model.mat_reflectance[:] = 0
    model.vis.headlight.ambient[:] = np.maximum(model.vis.headlight.ambient, 0.3)
    data = _placed(model, mujoco.MjData(model), first)
    camera, options = _camera(model, data, base), mujoco.MjvOption()
    options.geomgroup[_COLLISION_GROUP] = not model.nmesh
    bare = _bare_robot(model, base)
    scene, viewport = mujoco.MjvScene(model, _MAX_GEOMS), mujoco.MjrRect(0, 0, width, height)
    gl = open_context(width, height)
    context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)

    def draw(pose: Pose, push: Push | None) -> Image.Image:
        _placed(model, data, pose)
        if base is not None:
            camera.lookat[:] = data.subtree_com[model.body_rootid[base]]
        mujoco.mjv_updateScene(
            model, data, options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene
        )
        _add_bones(model, data, bare, scene, radius=camera.distance / 100)
        for body, direction in _arrows(model, base, pose, push).items():
            _add_arrow(scene, data.xipos[body], direction, camera.distance / 4)
        frame = np.zeros((height, width, 3), np.uint8)
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(frame, None, viewport, context)
        return Image.fromarray(frame[::-1])

    try:
        yield draw
    finally:
        context.free()
        gl.free()
