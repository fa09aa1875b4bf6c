"""What is measured of a robot at each step, and the reward that follows from it."""

import numpy as np

from robustgate.envs.robot.motion import Motion, cross

UNITS = {
    "tilt": "degrees",
    "base_height": "m",
    "distance": "m",
    "progress": "m",
    "speed_error": "m/s",
    "turn_error": "rad/s",
    "torque": "N m",
    "torque_use": "of the limit",
    "joint_limit_use": "of the range",
    "action_rate": "rad/s",
    "foot_slip": "m/s",
}
CEILINGS = {"tilt": 180.0, "torque_use": 1.0}
Signals = dict[str, np.ndarray]

_TRACKING_WIDTH = 0.25  # as in legged-gym, whose two tracking rewards also stand as 2 to 1


def of_body(now: Motion, ground: np.ndarray) -> Signals:
    """`ground` is its height under each robot."""
    rig = now.rig
    moved = (now.position - rig.start[rig.root_qpos :][:3]).T[:2]
    bearing = rig.start_heading + np.arctan2(now.commands[:, 1], now.commands[:, 0])
    signals = {
        "tilt": np.degrees(np.arccos((-now.gravity[:, 2]).clip(-1, 1))),
        "base_height": now.position[:, 2] - ground,
        "distance": np.hypot(*moved),
        "progress": moved[0] * np.cos(bearing) + moved[1] * np.sin(bearing),
        "speed_error": np.hypot(*(now.linear_velocity - now.commands).T[:2]),
        "turn_error": np.abs(now.angular_velocity[:, 2] - now.commands[:, 2]),
        "foot_slip": _slip(now),
    }
    if (is_limited := rig.model.jnt_limited[rig.joints.ids].astype(bool)).any():
        low, high = rig.model.jnt_range[rig.joints.ids[is_limited]].T
        off_centre = np.abs(2 * now.angles[:, is_limited] - low - high)
        signals["joint_limit_use"] = (off_centre / (high - low)).max(1)
    return signals


def of_motors(torques: np.ndarray, limits: np.ndarray) -> Signals:
    """`torques` is (robot, sample, joint), and `limits` (robot, joint, low and high)."""
    signals = {"torque": np.abs(torques).max((1, 2))}
    if np.isfinite(limits).all():
        reach = np.abs(np.where(torques < 0, limits[:, None, :, 0], limits[:, None, :, 1]))
        signals["torque_use"] = (np.abs(torques) / reach.clip(min=1e-12)).max((1, 2))
    return signals


def _slip(now: Motion) -> np.ndarray:
    """The fastest that a point of the robot moves along the ground that it touches."""
    touches, on_ground = now.touches, now.touches.is_fixed
    robots, feet = touches.robots[on_ground], now.rig.model.geom_bodyid[touches.geoms[on_ground]]
    points, normals = touches.points[on_ground], touches.normals[on_ground]
    # `cvel` is a body's turn, and its speed at the whole robot's centre of mass.
    twists = np.array([each.cvel for each in now.datas])[robots, feet]
    velocities = twists[:, 3:] + cross(twists[:, :3], points - now.centres[robots])
    fastest = np.zeros(len(now.datas))
    np.maximum.at(fastest, robots, np.linalg.norm(cross(normals, velocities), axis=1))
    return fastest


def reward(signals: Signals) -> np.ndarray:
    errors = (signals["speed_error"], signals["turn_error"])
    speed, turn = (np.exp(-(each**2) / _TRACKING_WIDTH) for each in errors)
    return (2 * speed + turn) / 3
