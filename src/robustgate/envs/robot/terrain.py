"""The ground of a scene, and the stairs and rough ground that a fault can lay on a flat floor.

A compiled model cannot gain geoms, so every scene with a flat floor gets them in advance. They are
mocap bodies, which wait far below the floor until an episode's own `MjData` moves them up.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import mujoco
import numpy as np

from robustgate.envs.anatomy import solid_geoms

STEPS = 4
_STEP, _FIELD = "robustgate_step", "robustgate_rough"
_HALF_BOX, _PARKED = np.array([20.0, 20.0, 2.0]), -1000.0
_CELL, _CELLS, _REPEATS = 0.1, 30, 3  # the field repeats, so that it can follow a robot for ever
_BUMPS = np.random.default_rng(0).permutation(np.linspace(0, 1, _CELLS**2)).reshape(_CELLS, -1)
_CONTACT = (
    "contype",
    "conaffinity",
    "condim",
    "priority",
    "friction",
    "solmix",
    "solref",
    "solimp",
)
_PAIR = ("condim", "friction", "solref", "solreffriction", "solimp", "margin", "gap")
_DOWN, _FIRST_GROUP = np.array([0.0, 0.0, -1.0]), np.array([1, 0, 0, 0, 0, 0], np.uint8)
_Geom = mujoco.mjtGeom


def _ground_geoms(model: mujoco.MjModel) -> np.ndarray:
    """For each geom, whether it is the scene's own, collides, and is on no free body."""
    free = model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)]
    is_ours = [model.geom(geom).name.startswith((_STEP, _FIELD)) for geom in range(model.ngeom)]
    is_loose = np.isin(model.body_rootid[model.geom_bodyid], free)
    is_robots = np.isin(model.body_rootid, model.body_rootid[model.jnt_bodyid[_driven(model)]])
    is_robots[0] = False
    return solid_geoms(model) & ~(is_loose | is_robots[model.geom_bodyid] | np.array(is_ours, bool))


def _driven(model: mujoco.MjModel) -> np.ndarray:
    return model.actuator_trnid[model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT), 0]


def _flat_floor(model: mujoco.MjModel) -> tuple[int, float] | None:
    """Return the geom and its height, if the ground is one level plane."""
    ground, data = np.flatnonzero(_ground_geoms(model)), mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    is_flat = (
        len(ground) == 1
        and model.geom_type[ground[0]] == int(_Geom.mjGEOM_PLANE)
        and not model.body_weldid[model.geom_bodyid[ground[0]]]
        and data.geom_xmat[ground[0], 8] == 1
    )
    return (int(ground[0]), float(data.geom_xpos[ground[0], 2])) if is_flat else None


def add_terrain(spec: mujoco.MjSpec, model: mujoco.MjModel) -> bool:
    """Add geoms that a robot touches just as it touches the floor, if that is flat."""
    if (flat := _flat_floor(model)) is None:
        return False
    floor, points, half = flat[0], _CELLS * _REPEATS + 1, _CELL * _CELLS * _REPEATS / 2
    bumps = np.tile(_BUMPS, (_REPEATS + 1, _REPEATS + 1))[:points, :points]
    field = spec.add_hfield(name=_FIELD, nrow=points, ncol=points, size=[half, half, 1, 0.1])
    field.userdata = bumps.ravel().tolist()
    shapes = {f"{_STEP}{x}": {"type": _Geom.mjGEOM_BOX, "size": _HALF_BOX} for x in range(STEPS)}
    shapes[_FIELD] = {"type": _Geom.mjGEOM_HFIELD, "hfieldname": _FIELD}
    for name, shape in shapes.items():
        body = spec.worldbody.add_body(name=name, mocap=True, pos=[0, 0, _PARKED])
        geom = body.add_geom(name=name, rgba=[0.6, 0.55, 0.5, 0], group=0, mass=0, **shape)
        for key in (*_CONTACT, "margin", "gap"):
            if hasattr(model, f"geom_{key}"):  # newer versions have no `solmix`
                setattr(geom, key, getattr(model, f"geom_{key}")[floor])
        for pair in np.flatnonzero((model.pair_geom1 == floor) | (model.pair_geom2 == floor)):
            foot = model.geom(model.pair_geom1[pair] + model.pair_geom2[pair] - floor).name
            twin = spec.add_pair(geomname1=name, geomname2=foot)
            for key in _PAIR:
                setattr(twin, key, getattr(model, f"pair_{key.replace('condim', 'dim')}")[pair])
    for keyframe in spec.keys:
        keyframe.mpos, keyframe.mquat = [], []
    for key in ("extent", "center", "meansize", "meanmass"):  # cameras go by these
        setattr(spec.stat, key, getattr(model.stat, key))
    spec.nconmax = spec.njmax = -1  # rough ground makes more contacts than a floor
    return True


class Course:
    """What was laid in one episode."""

    def heights(self, points: np.ndarray) -> np.ndarray:
        """Return its height above the floor, at rows of x and y."""
        raise NotImplementedError

    def place(self, model: mujoco.MjModel, data: mujoco.MjData, floor: float) -> None:
        raise NotImplementedError

    def follow(self, data: mujoco.MjData, parts: np.ndarray) -> None:
        """Note where the robot's parts are now, as rows of x and y."""
        raise NotImplementedError

    is_crossed: bool = False


def _move(
    model: mujoco.MjModel, data: mujoco.MjData, name: str, position: list[float], heading: float
) -> int:
    mocap = int(model.body(name).mocapid[0])
    data.mocap_pos[mocap] = position
    data.mocap_quat[mocap] = math.cos(heading / 2), 0, 0, math.sin(heading / 2)
    model.geom(name).rgba[3] = 1
    return mocap


@dataclass
class Flight(Course):
    """Straight stairs, too wide to walk around, with level ground at both ends."""

    heading: float
    edge: float
    """How far along the heading the first step is."""
    rise: float
    """Negative for stairs that go down."""
    tread: float
    goal: float
    """How far along the heading the robot's hindmost part must get."""

    @property
    def _normal(self) -> np.ndarray:
        return np.array([math.cos(self.heading), math.sin(self.heading)])

    def heights(self, points: np.ndarray) -> np.ndarray:
        taken = np.floor((points @ self._normal - self.edge) / self.tread + 1).clip(0, STEPS)
        return self.rise * (taken - STEPS * (self.rise < 0))

    def place(self, model: mujoco.MjModel, data: mujoco.MjData, floor: float) -> None:
        for step in range(STEPS):
            along = self.edge + step * self.tread + math.copysign(_HALF_BOX[0], self.rise)
            top = floor + self.rise * (step + 1 if self.rise > 0 else step - STEPS)
            position = [*along * self._normal, top - _HALF_BOX[2]]
            _move(model, data, f"{_STEP}{step}", position, self.heading)
            model.geom(f"{_STEP}{step}").rgba[:3] *= 1 - 0.2 * (step % 2)

    def follow(self, data: mujoco.MjData, parts: np.ndarray) -> None:
        self.is_crossed |= bool((parts @ self._normal).min() >= self.goal)


@dataclass
class Bumps(Course):
    """A height field with a random height every 10 cm."""

    heading: float
    centre: np.ndarray
    height: float
    is_crossed: bool = True
    _mocap: int = 0

    @property
    def _axes(self) -> np.ndarray:
        cos, sin = math.cos(self.heading), math.sin(self.heading)
        return np.array([[cos, -sin], [sin, cos]])

    def heights(self, points: np.ndarray) -> np.ndarray:
        """MuJoCo splits each cell into two flat triangles."""
        cells = (points - self.centre) @ self._axes / _CELL + _CELLS * _REPEATS / 2
        (column, row), (x, y) = np.floor(cells).astype(int).T, (cells % 1).T

        def corner(right: int | np.ndarray, up: int | np.ndarray) -> np.ndarray:
            return _BUMPS[(row + up) % _CELLS, (column + right) % _CELLS]

        more, less = np.maximum(x, y), np.minimum(x, y)
        shares = corner(0, 0) * (1 - more) + corner(x >= y, x < y) * (more - less)
        return self.height * (shares + corner(1, 1) * less)

    def place(self, model: mujoco.MjModel, data: mujoco.MjData, floor: float) -> None:
        model.hfield(_FIELD).size[2] = self.height
        self._mocap = _move(model, data, _FIELD, [*self.centre, floor], self.heading)

    def follow(self, data: mujoco.MjData, parts: np.ndarray) -> None:
        middle, period = parts.mean(0), _CELL * _CELLS
        repeats = ((middle - self.centre) @ self._axes / period).round()
        data.mocap_pos[self._mocap, :2] = self.centre + self._axes @ repeats * period


class Ground:
    """Finds the height of the terrain that a scene has of its own."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self.is_ground = model, _ground_geoms(model)
        self.floor = flat[1] if (flat := _flat_floor(model)) else None
        """The height of a ground that is one level plane, which needs no rays."""

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Make rays meet what collides. They meet what is drawn, and only as far as it is drawn."""
        model = self._model
        fields = (model.geom_group, model.geom_matid, model.geom_rgba, model.geom_size)
        saved = [field.copy() for field in fields]
        model.geom_group[:], model.geom_matid[:], model.geom_rgba[:] = ~self.is_ground, -1, 1
        model.geom_size[model.geom_type == int(_Geom.mjGEOM_PLANE)] = 0
        try:
            yield
        finally:
            for field, values in zip(fields, saved, strict=True):
                field[...] = values

    def under(self, datas: list[mujoco.MjData], points: np.ndarray) -> np.ndarray:
        """Return the height of the terrain below each point, or -inf where there is none."""
        if self.floor is not None:
            return np.full(len(points), self.floor)
        hit = np.zeros(1, np.int32)
        with self._alone():
            drops = np.array(
                [
                    mujoco.mj_ray(self._model, data, point, _DOWN, _FIRST_GROUP, True, -1, hit)
                    for data, point in zip(datas, points, strict=True)
                ]
            )
        return np.where(drops < 0, -np.inf, points[:, 2] - drops)
