"""Compiles an MJCF scene, and finds things in it by name."""

from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np

from robustgate.core.errors import GateError, shown, unknown
from robustgate.envs.anatomy import actuators_of, is_servo, lineage
from robustgate.envs.robot.terrain import add_terrain

_HINGE_OR_SLIDE = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))
_MJLAB_FRICTION = 0.6


@dataclass(frozen=True)
class Scene:
    model: mujoco.MjModel
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    has_motors: bool
    """Whether the file has actuators. Those that we add have no order that a config could know."""

    @cached_property
    def motors(self) -> list[int]:
        """The actuators in their order. Of several on one joint, only the servo or the first."""
        model, actuators = self.model, actuators_of(self.model)
        servos, chosen = is_servo(model, actuators), dict[object, int]()
        for actuator in actuators.tolist():
            joint = self.joint_of(actuator)
            key = ("other", actuator) if joint is None else joint
            if key not in chosen or servos[actuator] > servos[chosen[key]]:
                chosen[key] = actuator
        return list(chosen.values())

    def joint_of(self, actuator: int) -> int | None:
        is_on_joint = self.model.actuator_trntype[actuator] == int(mujoco.mjtTrn.mjTRN_JOINT)
        return int(self.model.actuator_trnid[actuator, 0]) if is_on_joint else None

    def joint_names(self, order: str = "actuators") -> list[str]:
        """Return the actuated joints in one of `JOINT_ORDERS`.

        `bodies` is the order of the file's body tree, and of `qpos`. `breadth_first` is Isaac
        Sim's: level by level from the base, with the joints on one body in alphabetical order.
        """
        model, names = self.model, {}
        for motor in self.motors:
            joint = self.joint_of(motor)
            name = "" if joint is None else model.joint(joint).name
            names[-1 - motor if joint is None else joint] = name or f"actuator {motor}"
        if order == "actuators":
            return list(names.values())

        def chain(joint: int) -> list[int]:
            is_above = np.isin(model.jnt_bodyid, lineage(model, int(model.jnt_bodyid[joint])))
            return [above for above in np.flatnonzero(is_above).tolist() if above <= joint]

        chains = {joint: chain(joint) for joint in names if joint >= 0}
        free = int(mujoco.mjtJoint.mjJNT_FREE)
        joints = sorted(joint for joint, path in chains.items() if model.jnt_type[path[0]] == free)
        if order == "breadth_first":
            paths = {x: [model.joint(above).name for above in chains[x]] for x in joints}
            joints.sort(key=lambda joint: (len(paths[joint]), paths[joint]))
        return [names[joint] for joint in joints]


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
    if (root.tag != "mujoco") if root is not None else path.suffix.lower() not in (".xml", ".mjcf"):
        raise GateError(
            f"env.scene: {shown(path)} is no MJCF file, which starts with <mujoco>. A URDF or USD "
            "file lacks the floor, motors and contacts that a verdict rests on: give the scene "
            "that you use in MuJoCo."
        )
    try:
        spec = _parsed(path)
        assets = [(spec.meshdir, each.file) for each in (*spec.meshes, *spec.hfields)]
        assets += [(spec.texturedir, each.file) for each in spec.textures]
        model = spec.compile()
        has_motors = bool(len(actuators_of(model)))
        if notes := tuple(_complete(spec, model)):
            model = spec.compile()
        if add_terrain(spec, model):
            model = spec.compile()
    except ValueError as error:
        cause = " ".join(str(error).removeprefix("Error: ").split())
        raise GateError(f"env.scene: MuJoCo cannot load {shown(path)}: {cause}") from None
    files = [path, *included(path, path.parent), *(path.parent / x / y for x, y in assets if y)]
    found = tuple(file.resolve() for file in files if file.is_file())
    return Scene(model, found, notes, has_motors)


def _parsed(path: Path) -> mujoco.MjSpec:
    if path.suffix == ".xml":
        return mujoco.MjSpec.from_file(str(path))
    with chdir(path.parent):  # `from_file` goes by the suffix, and text includes from here
        spec = mujoco.MjSpec.from_string(Path(path.name).read_text("utf-8-sig"))
    spec.modelfiledir = f"{path.parent.resolve()}/"
    return spec


def _complete(spec: mujoco.MjSpec, model: mujoco.MjModel) -> Iterator[str]:
    """mjlab keeps the bare robot in its file, and humanoid-gym builds a free joint from four."""
    kinds = [int(mujoco.mjtJoint.mjJNT_SLIDE)] * 3 + [int(mujoco.mjtJoint.mjJNT_BALL)]
    for body in spec.worldbody.bodies if not model.nkey else ():
        if sorted((int(joint.type) for joint in body.joints), reverse=True) == kinds:
            for joint in body.joints:
                spec.delete(joint) if hasattr(spec, "delete") else joint.delete()
            body.add_freejoint()
            yield f"the three slides and the ball joint of {body.name} became one free joint."
    if not (model.body_weldid[model.geom_bodyid] == 0).any():
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        for geom in spec.geoms:
            geom.friction[0] = min(geom.friction[0], _MJLAB_FRICTION)
        yield f"the scene has no ground, so it got a flat floor. The friction is {_MJLAB_FRICTION}."
    if not len(actuators_of(model)):
        # Its gains suit this integrator: under Euler's, a light joint with no armature blows up.
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        followers = model.eq_obj1id[model.eq_type == int(mujoco.mjtEq.mjEQ_JOINT)]
        for joint in map(model.joint, range(model.njnt)):
            if joint.type[0] in _HINGE_OR_SLIDE and joint.name and joint.id not in followers:
                spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        yield (
            "the scene has no actuators, so each joint got a motor, and the integrator is mjlab's, "
            "implicitfast. Give the real motors' `env.torque_limit` and `env.armature`."
        )


def spellings(name: str) -> tuple[str, ...]:
    """A robot's USD and MJCF files often differ in a joint's or a link's suffix."""
    bare = name.removesuffix("_joint").removesuffix("_link")
    return name, bare, f"{bare}_joint"


def index_of(name: str, kind: str, names: Sequence[str], key: str) -> int:
    alike = [other for other in names if spellings(other)[1].lower() == spellings(name)[1].lower()]
    if name not in names and len(alike) != 1:
        raise GateError(f"env.{key}: {unknown(kind, name, filter(None, names))}")
    return names.index(name if name in names else alike[0])


def named(model: mujoco.MjModel, kind: str, name: str, key: str) -> int:
    """The id of a `body`, `key`, `sensor` or `site`."""
    names = [getattr(model, kind)(each).name for each in range(getattr(model, f"n{kind}"))]
    return index_of(name, "keyframe" if kind == "key" else kind, names, key)
