"""Follows the ground under a robot, and decides whether the robot has fallen onto it.

Everything is relative to the robot as it stands in its default pose, so neither the height of the
ground nor the origin of the base matters.
"""

import re
from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.ndimage import minimum_filter1d

from robustgate.core.errors import GateError, unknown
from robustgate.envs.anatomy import lineage
from robustgate.envs.robot.description import FallRule
from robustgate.envs.robot.reference import Reference
from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.state import RobotState

_FOOT, _SOLE = 0.25, 0.05  # shares of the standing height, below which a point belongs to one
_KNEELING_LOAD, _KNEELING_SECONDS = 0.1, 0.5  # a share of the weight, and how long it must rest
_SUPPORTING = 0.5  # the least upward part of a contact's normal: steeper ground is a wall
_SAMPLED_SECONDS, _LEEWAY_SECONDS = 0.1, 0.5  # of a tracker's motion
_Geom = mujoco.mjtGeom


class Stance:
    """The robot standing in its default pose: its height, and which of its parts are feet."""

    def __init__(self, rig: Rig, rule: FallRule) -> None:
        self.rig, self.rule, model = rig, rule, rig.model
        self._pose = pose = mujoco.MjData(model)
        pose.qpos = model.qpos0 if rig.facts.start == "motion" else rig.start
        pose.qpos[rig.joints.qpos] = rig.default_pose
        mujoco.mj_kinematics(model, pose)
        mujoco.mj_comPos(model, pose)
        bodies, own = model.geom_bodyid, rig.own_geoms
        bottoms, tops = np.array([_vertical_span(model, pose, int(geom)) for geom in own]).T
        self.soles = float(bottoms.min())
        self.height = float(pose.subtree_com[rig.base, 2]) - self.soles
        """Of its centre of mass above its soles."""
        self.weight = model.body_subtreemass[rig.base] * np.linalg.norm(model.opt.gravity)
        self._ankles = self.soles + _FOOT * self.height

        is_low = bottoms < self._ankles
        legs = [part for body in bodies[own[is_low]] for part in lineage(model, body)]
        is_leg = np.isin(bodies[own], legs) & (model.body_weldid[bodies[own]] != rig.base)
        is_wheel = np.array([_is_wheel(model, body) for body in bodies[own]]) & is_low
        self.is_foot, self.is_trunk = np.zeros((2, model.ngeom), bool)
        """For each geom. One that is neither may be a foot at one end and a knee at the other."""
        self.is_foot[own] = ((tops < self._ankles) & is_leg) | is_wheel
        self.is_trunk[own] = ~is_leg & (bottoms > self.soles + _SOLE * self.height)
        self.is_forbidden = _geoms_named(model, own, rule.contacts or ())

        is_hinged = model.body_rootid[model.jnt_bodyid] == rig.base
        is_hinged &= model.jnt_bodyid != rig.base
        self.raised_joints = np.flatnonzero(is_hinged & (pose.xanchor[:, 2] > self._ankles))
        """Knees, hips and the like, which sink into the ground if no geom there collides."""
        self.allowance = Allowance(self, rig.reference) if rig.reference else None
        tilt = np.degrees(np.arccos(np.clip(rig.frame_at(rig.start)[2] @ rig.upright[:, 2], -1, 1)))
        if tilt > rule.tilt and not rig.reference:
            raise GateError(
                f"the base starts tilted by {tilt:.0f} degrees, which is a fall. If its frame does "
                "not have z up, turn the body in the model as the keyframe does. If the robot "
                "starts lying down, give it a rule under `env.fall`."
            )

    def is_on_foot(self, data: mujoco.MjData, geom: int, point: np.ndarray) -> bool:
        """Whether this point of a geom would be near the ground if the robot stood."""
        body, pose = self.rig.model.geom_bodyid[geom], self._pose
        local = (point - data.xpos[body]) @ data.xmat[body].reshape(3, 3)
        return bool(pose.xpos[body, 2] + pose.xmat[body, 6:] @ local < self._ankles)


class Allowance:
    """What a motion itself does that would count as a fall, with a row for each of its frames."""

    def __init__(self, stance: Stance, reference: Reference) -> None:
        rig, model = stance.rig, stance.rig.model
        pose, stride = mujoco.MjData(model), max(round(_SAMPLED_SECONDS / rig.control_dt), 1)
        bottoms, joints, centres = [], [], []
        for qpos in reference.qpos[::stride]:
            pose.qpos = qpos
            mujoco.mj_kinematics(model, pose)
            mujoco.mj_comPos(model, pose)
            bottoms.append([_vertical_span(model, pose, int(geom))[0] for geom in rig.own_geoms])
            joints.append(pose.xanchor[stance.raised_joints, 2].min(initial=np.inf))
            centres.append(pose.subtree_com[rig.base, 2])
        self.floor = float(np.quantile(np.min(bottoms, 1), 0.25))
        """In the motion's own coordinates. A retargeted motion may float or sink a little."""

        def lowest(heights: object) -> np.ndarray:
            """Near each frame, since a robot may be a little early or late."""
            window = 2 * round(_LEEWAY_SECONDS / _SAMPLED_SECONDS) + 1
            near = minimum_filter1d(np.array(heights) - self.floor, window, 0, mode="nearest")
            return near.repeat(stride, 0)

        self.heights = lowest(centres).clip(max=stance.height)
        self.may_touch = np.zeros((len(self.heights), model.ngeom), bool)
        self.may_touch[:, rig.own_geoms] = lowest(bottoms) < _FOOT * stance.height
        self.may_kneel = lowest(joints) < _FOOT * stance.height
        self.may_kneel |= (self.may_touch & stance.is_trunk).any(1)


class Falls:
    """Follows the ground under each robot of a batch, and how long each has knelt."""

    def __init__(self, stance: Stance, count: int) -> None:
        self._stance = stance
        self._ground, self._knelt = np.full(count, stance.soles), np.zeros(count)

    def update_ground(self, now: RobotState, rows: list[int]) -> np.ndarray:
        """Return the ground's height: under the centre of mass, or under the lowest support.

        The higher of the two counts, since a robot may straddle a gap or stand on a loose pallet.
        With neither, it is falling past the last ground that it had. Terrain above all of its
        supports is an obstacle that it passes over.
        """
        touches, lowest = now.touches, np.full(len(rows), np.inf)
        supports = touches.normals[:, 2] > _SUPPORTING
        np.minimum.at(lowest, touches.robots[supports], touches.points[supports, 2])
        highest = np.where(lowest < np.inf, lowest, self._ground[rows])
        np.maximum.at(highest, touches.robots[supports], touches.points[supports, 2])
        ground = now.ground_under(np.arange(len(rows)), now.centres)
        is_obstacle = ground > highest + _SOLE * self._stance.height
        ground = np.where(is_obstacle, highest, ground)
        ground = np.maximum(ground, np.where(lowest < np.inf, lowest, -np.inf))
        self._ground[rows] = np.where(ground > -np.inf, ground, self._ground[rows])
        return self._ground[rows]

    def have_fallen(
        self, now: RobotState, rows: list[int], tilts: np.ndarray, decisions: np.ndarray
    ) -> np.ndarray:
        """Judge one step, after `update_ground`."""
        stance, ground, touches = self._stance, self._ground[rows], now.touches
        height, may_kneel = stance.height, np.False_
        must_not_touch = np.tile(stance.is_trunk, (len(rows), 1))
        if allowance := stance.allowance:
            frame = np.minimum(decisions, len(allowance.heights) - 1)
            height, may_kneel = allowance.heights[frame], allowance.may_kneel[frame]
            must_not_touch = stance.is_trunk & ~allowance.may_touch[frame]
        is_low = now.centres[:, 2] - ground < stance.rule.height * height
        fallen = is_low | (tilts > stance.rule.tilt)
        if stance.rule.contacts is not None:
            fallen[touches.robots[stance.is_forbidden[touches.geoms]]] = True
            return fallen
        loads, force = np.zeros(len(rows)), np.zeros(6)
        supports = (touches.normals[:, 2] > _SUPPORTING) & ~stance.is_foot[touches.geoms]
        for touch in np.flatnonzero(supports):
            robot, geom, point = touches.robots[touch], touches.geoms[touch], touches.points[touch]
            if stance.is_trunk[geom] or not stance.is_on_foot(now.datas[robot], geom, point):
                index = touches.indices[touch]
                mujoco.mj_contactForce(stance.rig.model, now.datas[robot], index, force)
                loads[robot] += force[0]
                is_ground = touches.is_fixed[touch] and point[2] - ground[robot] < (
                    _FOOT * stance.height
                )
                fallen[robot] |= must_not_touch[robot, geom] and is_ground and force[0] > 0
        # A shin may graze a step, and a shoved Go1 drags a knee for 0.3 s. Only what lasts counts.
        kneels = (loads > _KNEELING_LOAD * stance.weight) | self._have_sunk(now, ground)
        change = np.where(kneels & ~may_kneel, stance.rig.control_dt, -stance.rig.control_dt)
        self._knelt[rows] = knelt = np.maximum(self._knelt[rows] + change, 0)
        return fallen | (knelt >= _KNEELING_SECONDS)

    def _have_sunk(self, now: RobotState, ground: np.ndarray) -> np.ndarray:
        """Whether a knee, a hip or another raised joint is inside the ground."""
        joints = np.array([data.xanchor for data in now.datas])[:, self._stance.raised_joints]
        robots, places = np.nonzero(joints[:, :, 2] < ground[:, None])
        have_sunk = np.zeros(len(ground), bool)
        if len(robots):  # On stairs, the ground under a joint is not that under the robot.
            points = joints[robots, places]
            above = np.column_stack([points[:, :2], now.centres[robots, 2]])
            have_sunk[robots[points[:, 2] < now.ground_under(robots, above)]] = True
        return have_sunk


def _vertical_span(model: mujoco.MjModel, pose: mujoco.MjData, geom: int) -> tuple[float, float]:
    """Return the heights of a geom's lowest and highest points."""
    kind, size = _Geom(int(model.geom_type[geom])), model.geom_size[geom]
    middle, up = pose.geom_xpos[geom, 2], pose.geom_xmat[geom, 6:]
    if (mesh := model.geom_dataid[geom]) >= 0 and kind in (_Geom.mjGEOM_MESH, _Geom.mjGEOM_SDF):
        heights = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]] @ up
        return middle + heights.min(), middle + heights.max()
    reach = {
        _Geom.mjGEOM_SPHERE: size[0],
        _Geom.mjGEOM_CAPSULE: size[0] + size[1] * abs(up[2]),
        _Geom.mjGEOM_CYLINDER: size[0] * np.hypot(*up[:2]) + size[1] * abs(up[2]),
        _Geom.mjGEOM_ELLIPSOID: np.linalg.norm(size * up),
    }.get(kind, size @ np.abs(up))
    return middle - reach, middle + reach


def _is_wheel(model: mujoco.MjModel, body: int) -> bool:
    """Whether it turns freely about its own middle, so that any point of it may be a sole."""
    for joint in np.flatnonzero(model.jnt_bodyid == model.body_weldid[body]):
        carrier = model.jnt_bodyid[joint]
        offset = np.cross(model.body_ipos[carrier] - model.jnt_pos[joint], model.jnt_axis[joint])
        is_centred = (
            np.linalg.norm(offset) < 0.1 * model.geom_rbound[model.geom_bodyid == body].max()
        )
        is_root = model.jnt_type[joint] == int(mujoco.mjtJoint.mjJNT_FREE)
        has_stops = model.jnt_limited[joint] and np.ptp(model.jnt_range[joint]) < 2 * np.pi
        if is_centred and not (is_root or has_stops):
            return True
    return False


def _geoms_named(model: mujoco.MjModel, own: np.ndarray, patterns: Sequence[str]) -> np.ndarray:
    """For each geom, whether it is among `own` and a pattern matches it or its body."""
    names = {
        geom: (model.geom(geom).name, model.body(model.geom_bodyid[geom]).name) for geom in own
    }
    is_named = np.zeros(model.ngeom, bool)
    for pattern in patterns:
        matched = [geom for geom in own if any(re.fullmatch(pattern, x) for x in names[geom])]
        if not matched:
            known = dict.fromkeys(name for pair in names.values() for name in pair if name)
            raise GateError(
                "env.fall.contacts: only a part that collides can touch the ground: "
                f"{unknown('colliding body or geom', pattern, known)}"
            )
        is_named[matched] = True
    return is_named
