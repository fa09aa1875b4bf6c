"""Compiles an MJCF scene, and finds things in it by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import mujoco

from robustgate.core.errors import GateError, shown, unknown
from robustgate.envs.anatomy import actuators_of

_HINGE_OR_SLIDE = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))


@dataclass(frozen=True)
class Scene:
    model: mujoco.MjModel
    files: tuple[Path, ...]
    notes: tuple[str, ...]


def _root_of(path: Path) -> ElementTree.Element | None:
    """None where only MuJoCo's laxer parser can read it, or say what is wrong."""
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError):
        return None


def included(path: Path, folder: Path) -> Iterator[Path]:
    """For a scene that has compiled, so that no file includes itself."""
    root = _root_of(path)
    for element in () if root is None else root.iter("include"):
        for place in dict.fromkeys((folder, path.parent)):
            if (file := place / element.get("file", "")).is_file():
                yield from (file, *included(file, folder))
                break


def load_scene(path: Path) -> Scene:
    if not path.is_file():
        raise GateError(f"env.scene: there is no file {shown(path)}")
    root = _root_of(path)
    if path.suffix.lower() != ".xml" or (root is not None and root.tag == "robot"):
        raise GateError(
            f"env.scene: {shown(path)} is no MJCF file, which ends in .xml and starts with "
            "<mujoco>. A URDF or USD file lacks the floor, motors and contacts that a verdict "
            "rests on: give the scene that you use in MuJoCo."
        )
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        assets = [(spec.meshdir, each.file) for each in (*spec.meshes, *spec.hfields)]
        assets += [(spec.texturedir, each.file) for each in spec.textures]
        model = spec.compile()
        if notes := tuple(_complete(spec, model)):
            model = spec.compile()
    except ValueError as error:
        cause = " ".join(str(error).removeprefix("Error: ").split())
        raise GateError(f"env.scene: MuJoCo cannot load {shown(path)}: {cause}") from None
    files = [path, *included(path, path.parent), *(path.parent / x / y for x, y in assets if y)]
    return Scene(model, tuple(each.resolve() for each in files if each.is_file()), notes)


def _complete(spec: mujoco.MjSpec, model: mujoco.MjModel) -> Iterator[str]:
    """mjlab keeps the bare robot in its file, and adds the rest in Python."""
    if not (model.body_weldid[model.geom_bodyid] == 0).any():
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        yield "the scene has no ground, so it got a flat floor."
    if not len(actuators_of(model)):
        # Its gains suit this integrator: under Euler's, a light joint with no armature blows up.
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        for joint in map(model.joint, range(model.njnt)):
            if joint.type[0] in _HINGE_OR_SLIDE and joint.name:
                spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        yield (
            "the scene has no actuators, so each joint got a motor, and the integrator is mjlab's, "
            "implicitfast. Give the real motors' `env.torque_limit` and `env.armature`."
        )


def index_of(name: str, kind: str, names: list[str], key: str) -> int:
    if name not in names:
        raise GateError(f"env.{key}: {unknown(kind, name, filter(None, names))}")
    return names.index(name)


def named(model: mujoco.MjModel, kind: str, name: str, key: str) -> int:
    """The id of a `key`, `sensor` or `site`."""
    names = [getattr(model, kind)(each).name for each in range(getattr(model, f"n{kind}"))]
    return index_of(name, "keyframe" if kind == "key" else kind, names, key)
