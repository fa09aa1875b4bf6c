"""The state of a batch of robots after a step, what is measured of it, and the reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np

from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.terrain import Course


def cross(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Several times faster than numpy's on small batches."""
    after, before = [1, 2, 0], [2, 0, 1]
    return one[:, after] * other[:, before] - one[:, before] * other[:, after]


def headings_of(frames: np.ndarray) -> np.ndarray:
    return np.arctan2(frames[:, 1, 0], frames[:, 0, 0])


def turns_by(headings: np.ndarray) -> np.ndarray:
    """Return the rotations about the vertical."""
    cos, sin, zero = np.cos(headings), np.sin(headings), np.zeros_like(headings)
    return np.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], 1).reshape(-1, 3, 3)


def _matrices(quaternions: np.ndarray) -> np.ndarray:
    matrices = np.empty((len(quaternions), 9))
    for matrix, quaternion in zip(matrices, quaternions, strict=True):
        mujoco.mju_quat2Mat(matrix, quaternion / np.linalg.norm(quaternion))
    return matrices.reshape(-1, 3, 3)


@dataclass(frozen=True, eq=False)
class Touches:
    """The contacts between the robots and anything but themselves, with a row for each."""

    robots: np.ndarray
    indices: np.ndarray
    """Among that robot's `data.contact`."""
    geoms: np.ndarray
    """The robot's own."""
    points: np.ndarray
    normals: np.ndarray
    """They point into the robot."""
    is_fixed: np.ndarray
    """Whether no force can move what it touches."""


@dataclass(frozen=True, eq=False)
class RobotState:
    rig: Rig
    datas: Sequence[mujoco.MjData]
    down: np.ndarray
    """The direction of gravity, which a slope turns."""
    courses: Sequence[Sequence[Course]]

    @cached_property
    def qpos(self) -> np.ndarray:
        return np.array([data.qpos for data in self.datas])

    @cached_property
    def qvel(self) -> np.ndarray:
        return np.array([data.qvel for data in self.datas])

    @property
    def position(self) -> np.ndarray:
        return self.qpos[:, self.rig.root_qpos :][:, :3]

    @cached_property
    def frames(self) -> np.ndarray:
        """The base's axes, as columns."""
        return _matrices(self.qpos[:, self.rig.root_qpos + 3 :][:, :4])

    @cached_property
    def levelling_turns(self) -> np.ndarray:
        """Quaternions from the world's axes, which follow a slope's ground, into level ones."""
        level = np.broadcast_to(self.rig.down, self.down.shape)
        turns = np.column_stack([1 + self.down @ self.rig.down, cross(self.down, level)])
        return turns / np.linalg.norm(turns, axis=1, keepdims=True)

    @cached_property
    def levelling(self) -> np.ndarray:
        """The same as matrices."""
        return _matrices(self.levelling_turns)

    @cached_property
    def poses(self) -> tuple[np.ndarray, np.ndarray]:
        """A tracker's bodies' positions and frames. Those in `datas` are a physics step old."""
        assert self.rig.reference is not None
        return self.rig.reference.poses(self.qpos, self.rig.scratch)

    def ground_under(self, robots: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the height of the ground below each point, in the world of its robot."""
        heights = self.rig.ground.under([self.datas[robot] for robot in robots.tolist()], points)
        for robot, courses in enumerate(self.courses):
            if courses:
                own = points[robots == robot, :2]
                heights[robots == robot] += np.max([course.heights(own) for course in courses], 0)
        return heights

    @cached_property
    def centres(self) -> np.ndarray:
        """Each robot's centre of mass."""
        return np.array([data.subtree_com for data in self.datas])[:, self.rig.base]

    @cached_property
    def touches(self) -> Touches:
        contacts = [data.contact for data in self.datas]
        listed = [contact.geom for contact in contacts]
        counts, pairs = np.array(list(map(len, listed))), np.concatenate(listed).reshape(-1, 2)
        is_own = self.rig.owns_geom[pairs]
        kept = np.flatnonzero(is_own[:, 0] != is_own[:, 1])
        robots, side = np.repeat(np.arange(len(counts)), counts)[kept], is_own[kept].argmax(1)
        points = np.concatenate([contact.pos for contact in contacts]).reshape(-1, 3)
        frames = np.concatenate([contact.frame for contact in contacts]).reshape(-1, 9)
        return Touches(
            robots,
            kept - (counts.cumsum() - counts)[robots],
            pairs[kept, side],
            points[kept],
            frames[kept, :3] * (2 * side[:, None] - 1),  # MuJoCo's point at the second geom
            self.rig.is_fixed_geom[pairs[kept, 1 - side]],
        )

    def in_base_frame(self, vectors: np.ndarray) -> np.ndarray:
        turn = self.qpos[:, self.rig.root_qpos + 3 :][:, :4]
        twice = 2 * cross(turn[:, 1:], vectors)
        return vectors - turn[:, :1] * twice + cross(turn[:, 1:], twice)

    @cached_property
    def linear_velocity(self) -> np.ndarray:
        return self.in_base_frame(self.qvel[:, self.rig.root_dof :][:, :3])

    @property
    def angular_velocity(self) -> np.ndarray:
        """A free joint keeps it in the body's frame."""
        return self.qvel[:, self.rig.root_dof + 3 :][:, :3]

    @cached_property
    def gravity(self) -> np.ndarray:
        return self.in_base_frame(self.down)

    @cached_property
    def angles(self) -> np.ndarray:
        return self.qpos[:, self.rig.joints.qpos]


UNITS = {
    "tilt": "degrees",
    "base_height": "m",
    "distance": "m",
    "progress": "m",
    "turned": "rad",
    "speed_error": "m/s",
    "turn_error": "rad/s",
    "torque": "N m",
    "torque_use": "of the limit",
    "joint_limit_use": "of the range",
    "action_rate": "rad/s",
    "foot_slip": "m/s",
    "joint_error": "rad",
    "body_error": "m",
    "facing_error": "degrees",
    "position_error": "m",
}
CEILINGS = {"tilt": 180.0, "facing_error": 180.0, "torque_use": 1.0}
Signals = dict[str, np.ndarray]

_OWED, _SLOWEST = 1 / 3, 0.2  # many policies are trained to stand under a slower command
_TRACKING_WIDTH = 0.25  # as in legged-gym, whose two tracking rewards also stand as 2 to 1


def body_signals(now: RobotState, ground: np.ndarray) -> Signals:
    """`ground` is its height under each robot."""
    rig = now.rig
    signals = {
        "base_height": now.position[:, 2] - ground,
        "distance": np.hypot(*(now.position - rig.start[rig.root_qpos :][:3]).T[:2]),
        "foot_slip": _slip(now),
    }
    if (is_limited := rig.model.jnt_limited[rig.joints.ids].astype(bool)).any():
        low, high = rig.model.jnt_range[rig.joints.ids[is_limited]].T
        off_centre = np.abs(2 * now.angles[:, is_limited] - low - high)
        signals["joint_limit_use"] = (off_centre / (high - low)).max(1)
    return signals


def motor_signals(torques: np.ndarray, limits: np.ndarray) -> Signals:
    """`torques` is (robot, sample, joint), and `limits` (robot, joint, low and high)."""
    signals = {"torque": np.abs(torques).max((1, 2))}
    if np.isfinite(limits).all():
        reach = np.abs(np.where(torques < 0, limits[:, None, :, 0], limits[:, None, :, 1]))
        signals["torque_use"] = (np.abs(torques) / reach.clip(min=1e-12)).max((1, 2))
    return signals


def _slip(now: RobotState) -> np.ndarray:
    """The fastest that a point of the robot moves along the ground that it touches."""
    touches, on_ground = now.touches, now.touches.is_fixed
    robots, feet = touches.robots[on_ground], now.rig.model.geom_bodyid[touches.geoms[on_ground]]
    points, normals = touches.points[on_ground], touches.normals[on_ground]
    # `cvel` is a body's turn, and its speed at the whole robot's centre of mass.
    twists = np.array([data.cvel for data in now.datas])[robots, feet]
    velocities = twists[:, 3:] + cross(twists[:, :3], points - now.centres[robots])
    fastest = np.zeros(len(now.datas))
    np.maximum.at(fastest, robots, np.linalg.norm(cross(normals, velocities), axis=1))
    return fastest


class Progress:
    """How far each robot has come along its commands, as it faced when each began."""

    def __init__(self, rig: Rig, count: int) -> None:
        self._origins = np.tile(rig.start[rig.root_qpos :][:2], (count, 1))
        self._headings = np.tile(headings_of(rig.frame_at(rig.start)[None] @ rig.upright), count)
        self._before, self._latest, self._turned = np.zeros((3, count))
        self._faced = self._headings.copy()
        self._asked, self._done = np.zeros((2, count, 2))
        """Sums of the speed and the turn rate that were commanded, and of those along them."""

    def has_obeyed(self, row: int) -> bool:
        """Whether it has walked and turned a fair part of what it was told to."""
        return bool((self._done[row] >= _OWED * self._asked[row]).all())

    def begin_again(self, now: RobotState, rows: list[int], has_changed: np.ndarray) -> None:
        if has_changed.any():
            changed = np.array(rows)[has_changed]
            self._origins[changed] = now.position[has_changed, :2]
            self._headings[changed] = headings_of(now.frames[has_changed] @ now.rig.upright)
            self._before[changed] = self._latest[changed]

    def signals(self, now: RobotState, rows: list[int], commands: np.ndarray) -> Signals:
        upright, moved = now.rig.upright, (now.position[:, :2] - self._origins[rows]).T
        bearing = self._headings[rows] + np.arctan2(commands[:, 1], commands[:, 0])
        along = moved[0] * np.cos(bearing) + moved[1] * np.sin(bearing)
        self._latest[rows] = self._before[rows] + along
        faces = headings_of(now.frames @ upright)
        turn = (faces - self._faced[rows] + np.pi) % (2 * np.pi) - np.pi
        self._turned[rows] += np.where(commands[:, 2] < 0, -turn, turn)
        self._faced[rows] = faces
        velocity, rate = now.linear_velocity @ upright, now.angular_velocity @ upright[:, 2]
        sizes = np.column_stack([np.hypot(*commands.T[:2]), np.abs(commands[:, 2])])
        done = np.column_stack([(velocity * commands)[:, :2].sum(1), rate * commands[:, 2]])
        self._asked[rows] += sizes * (sizes >= _SLOWEST)
        self._done[rows] += done / sizes.clip(min=_SLOWEST) * (sizes >= _SLOWEST)
        return {
            "turned": self._turned[rows],
            "tilt": np.degrees(np.arccos((-now.gravity @ upright[:, 2]).clip(-1, 1))),
            "progress": self._latest[rows],
            "speed_error": np.hypot(*(velocity - commands).T[:2]),
            "turn_error": np.abs(rate - commands[:, 2]),
        }


def walking_reward(signals: Signals) -> np.ndarray:
    errors = (signals["speed_error"], signals["turn_error"])
    speed, turn = (np.exp(-(error**2) / _TRACKING_WIDTH) for error in errors)
    return (2 * speed + turn) / 3
