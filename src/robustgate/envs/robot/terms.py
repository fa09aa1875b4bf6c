"""The terms of a robot's observation: how each is read, and how they make the policy's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.robot.description import JOINT_TERMS, Description, Term
from robustgate.envs.robot.joints import places
from robustgate.envs.robot.motion import Motion
from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.scene import named
from robustgate.envs.sensors import Layout

Read = Callable[[Motion, np.ndarray], np.ndarray]
"""From the robots' motion and their last actions."""

_POSITIONS = ("FRAMEPOS", "SUBTREECOM")
_PLAIN: dict[str, Read] = {
    "base_lin_vel": lambda now, _: now.linear_velocity,
    "base_ang_vel": lambda now, _: now.angular_velocity,
    "projected_gravity": lambda now, _: now.gravity,
    "velocity_commands": lambda now, _: now.commands,
}


@dataclass(frozen=True)
class Reader:
    term: Term
    size: int
    read: Read


def reader_of(term: Term, rig: Rig) -> Reader:
    if term.sensor:
        return _of_sensor(term, term.sensor, rig)
    if term.site:
        return _of_site(term, named(rig.model, "site", term.site, "observations"))
    if term.term in JOINT_TERMS:
        return _of_joints(term, rig)
    if term.term == "last_action":
        return Reader(term, len(rig.driven), lambda _, actions: actions)
    if term.term == "gait_phase":
        return _of_phase(term, rig.facts.gait_period)
    return Reader(term, 3, _PLAIN[term.term])


def _of_sensor(term: Term, name: str, rig: Rig) -> Reader:
    sensor = named(rig.model, "sensor", name, "observations")
    start, size = int(rig.model.sensor_adr[sensor]), int(rig.model.sensor_dim[sensor])
    span = slice(start, start + size)
    is_tilted = _is_in_world_frame(rig.model, sensor)

    def read(now: Motion, _: np.ndarray) -> np.ndarray:
        readings = np.array([data.sensordata[span] for data in now.datas])
        if is_tilted:
            for row in np.flatnonzero((now.down != rig.down).any(1)):
                _level(readings[row], now.down[row], rig.down)
        return readings

    return Reader(term, size, read)


def _is_in_world_frame(model: mujoco.MjModel, sensor: int) -> bool:
    """Whether it gives an orientation or a direction in the world's axes."""
    kind = mujoco.mjtSensor(int(model.sensor_type[sensor])).name.removeprefix("mjSENS_")
    bodies = (int(mujoco.mjtObj.mjOBJ_BODY), int(mujoco.mjtObj.mjOBJ_XBODY))
    reference = model.sensor_refid[sensor]
    is_world = reference < 0 or (reference == 0 and model.sensor_reftype[sensor] in bodies)
    return bool(is_world and kind.startswith(("FRAME", "SUBTREE")) and kind not in _POSITIONS)


def _level(reading: np.ndarray, down: np.ndarray, level_down: np.ndarray) -> None:
    """Turn a reading from the world's axes, which follow a slope's ground, into level ones."""
    turn = np.array([1 + down @ level_down, *np.cross(down, level_down)])
    mujoco.mju_normalize4(turn)
    if len(reading) == 4:
        mujoco.mju_mulQuat(reading, turn, reading.copy())
    else:
        mujoco.mju_rotVecQuat(reading, reading.copy(), turn)


def _of_site(term: Term, site: int) -> Reader:
    def read(now: Motion, _: np.ndarray) -> np.ndarray:
        frames = np.array([each.site_xmat[site] for each in now.datas]).reshape(-1, 3, 3)
        return (frames * now.down[:, :, None]).sum(1)

    return Reader(term, 3, read)


def _of_joints(term: Term, rig: Rig) -> Reader:
    chosen = places(term.joints, rig.joints.names, "observations")
    if term.term.startswith("joint_vel"):
        return Reader(term, len(chosen), lambda now, _: now.qvel[:, rig.joints.dofs[chosen]])
    zero = rig.default_pose[chosen] * (term.term == "joint_pos_rel")
    return Reader(term, len(chosen), lambda now, _: now.angles[:, chosen] - zero)


def _of_phase(term: Term, period: float | None) -> Reader:
    if period is None:
        raise GateError("the term gait_phase needs `env.gait_period`, in seconds")

    def read(now: Motion, actions: np.ndarray) -> np.ndarray:
        angle = 2 * np.pi * now.seconds / period
        return np.tile([np.sin(angle), np.cos(angle)], (len(actions), 1))

    return Reader(term, 2, read)


def _clip_and_scale(reader: Reader, facts: Description) -> np.ndarray:
    """Three rows: each number's low and high limit before the scale, and that scale."""
    term = reader.term
    if len(term.scale) not in (1, reader.size):
        raise GateError(
            f"env.observations: {term.key} has {reader.size} numbers, and {len(term.scale)} scales"
        )
    scale = np.broadcast_to(term.scale, reader.size)
    divisor = np.where(scale, scale, 1) if facts.clip_after_scale else np.ones(reader.size)
    limits = np.sort(np.outer(term.clip or (-np.inf, np.inf), 1 / divisor), 0)
    return np.vstack([limits, scale])


def layout_of(readers: Sequence[Reader], facts: Description) -> Layout:
    frames, ends = max(x.term.history for x in readers), np.cumsum([x.size for x in readers])
    pieces = [
        (frame, frame * ends[-1] + np.arange(end - reader.size, end))
        for reader, end in zip(readers, ends, strict=True)
        for frame in range(frames - reader.term.history, frames)
    ]
    if sign := {"by_frame": 1, "newest_frame_first": -1}.get(facts.history_order or ""):
        pieces.sort(key=lambda piece: sign * piece[0])
    sources = np.concatenate([piece for _, piece in pieces])
    low, high, scale = np.hstack([_clip_and_scale(x, facts) for x in readers])[
        :, sources % ends[-1]
    ]
    sizes = ", ".join(
        f"{reader.term.key} {reader.size}"
        + (f" x {reader.term.history}" if reader.term.history > 1 else "")
        for reader in readers
    )
    padding = facts.history_padding or "repeat"
    return Layout(frames, padding, sources, low, high, scale, f"{len(sources)} numbers ({sizes})")
