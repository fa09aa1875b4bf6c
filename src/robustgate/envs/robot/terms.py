"""The terms of a robot's observation: how each is read, and how they make the policy's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from robustgate.core.errors import GateError, blame, unknown
from robustgate.core.imports import import_object
from robustgate.envs.robot.description import Description, Term, keys_of
from robustgate.envs.robot.joints import places
from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.scene import named
from robustgate.envs.robot.state import RobotState, headings_of, turns_by
from robustgate.envs.robot.tracking import Tracking
from robustgate.envs.sensors import Layout


@dataclass(frozen=True)
class Known:
    """What the controllers of some robots know without a sensor, with a row for each."""

    rows: list[int]
    decisions: np.ndarray
    commands: np.ndarray
    actions: np.ndarray
    memories: list[dict[str, Any]]
    tracking: Tracking | None


@dataclass(frozen=True)
class RobotView:
    """What a team's own term is given of one robot. Joints are in the policy's order."""

    seconds: float
    """Since the first decision."""
    command: np.ndarray
    last_action: np.ndarray
    joint_pos: np.ndarray
    joint_vel: np.ndarray
    base_lin_vel: np.ndarray
    base_ang_vel: np.ndarray
    projected_gravity: np.ndarray
    model: mujoco.MjModel
    data: mujoco.MjData
    memory: dict[str, Any]
    """The term's own, and empty when an episode starts."""


Read = Callable[[RobotState, Known], np.ndarray]


@dataclass(frozen=True)
class Reader:
    term: Term
    key: str
    read: Read


_POSITIONS = ("FRAMEPOS", "SUBTREECOM")
_PARTS = {
    "velocity_commands": ("forward", "sideways", "turn"),
    "base_euler": ("roll", "pitch", "yaw"),
    "base_quat": ("w", "x", "y", "z"),
    **dict.fromkeys(("base_lin_vel", "base_ang_vel", "projected_gravity"), ("x", "y", "z")),
}
_SCAN_FROM, _MOST_POINTS = 20.0, 10_000  # metres above the body, as in Isaac Lab


def readers_of(rig: Rig) -> list[Reader]:
    terms = rig.facts.observations or ()
    return [_reader(term, key, rig) for term, key in zip(terms, keys_of(terms), strict=True)]


def _reader(term: Term, key: str, rig: Rig) -> Reader:
    whole = _read_of(term, key, rig)
    if term.parts is None:
        return Reader(term, key, whole)
    names = _PARTS.get(term.term, ())
    for part in term.parts:
        if isinstance(part, str) and part not in names:
            raise GateError(f"env.observations: {key}: {unknown('part', part, names)}")
    chosen = [names.index(part) if isinstance(part, str) else part for part in term.parts]

    def read(now: RobotState, known: Known) -> np.ndarray:
        values = whole(now, known)
        if not 0 <= min(chosen) <= max(chosen) < values.shape[1]:
            raise GateError(
                f"env.observations: {key} has only the parts 0 to {values.shape[1] - 1}"
            )
        return values[:, chosen]

    return Reader(term, key, read)


def feature_names(term: Term, rig: Rig) -> list[str]:
    """Return the joint or the axis of each of a term's numbers, or nothing if it has neither."""
    names = list(_PARTS.get(term.term, ()))
    if term.term == "last_action":
        names = list(rig.drive.names)
    elif term.term.startswith(("joint_", "motion_joint_")) and not (term.is_own or term.sensor):
        names = [rig.joints.names[x] for x in places(term.joints, rig.joints.names, "observations")]
    if term.parts is None:
        return names
    by_place = dict(enumerate(names))
    return [x if isinstance(x, str) else by_place.get(x, str(x)) for x in term.parts]


def _read_of(term: Term, key: str, rig: Rig) -> Read:
    if term.is_own:
        return _of_function(term.term, key)
    if term.sensor:
        return _of_sensor(term.sensor, rig)
    if term.site:
        return _of_site(named(rig.model, "site", term.site, "observations"))
    if term.term.startswith("joint_"):
        return _of_joints(term, rig)
    if term.term.startswith("motion_"):
        return _of_motion(term, rig)
    if term.term == "gait_phase":
        return _of_clock(term, key, rig)
    if term.term == "height_scan":
        return _of_scan(term, rig)
    plain: dict[str, Read] = {
        "base_lin_vel": lambda now, _: now.linear_velocity,
        "base_ang_vel": lambda now, _: now.angular_velocity,
        "projected_gravity": lambda now, _: now.gravity,
        "base_quat": lambda now, _: _level(now.qpos[:, rig.root_qpos + 3 :][:, :4].copy(), now),
        "base_euler": lambda now, _: _euler(now.levelling @ now.frames),
        "base_height": lambda now, _: _drops(now, now.position[:, None], 0),
        "velocity_commands": lambda _, known: known.commands,
        "last_action": lambda _, known: known.actions,
        "constant": lambda _, known: np.tile(term.value or (), (len(known.rows), 1)),
    }
    return plain[term.term]


def _euler(frames: np.ndarray) -> np.ndarray:
    roll = np.arctan2(frames[:, 2, 1], frames[:, 2, 2])
    return np.column_stack([roll, -np.arcsin(frames[:, 2, 0].clip(-1, 1)), headings_of(frames)])


def _of_function(name: str, key: str) -> Read:
    function, sizes = import_object(name), set[int]()

    def read(now: RobotState, known: Known) -> np.ndarray:
        rig, values = now.rig, []
        arrays = [known.commands, known.actions, now.angles, now.qvel[:, rig.joints.dofs]]
        arrays += [now.linear_velocity, now.angular_velocity, now.gravity]
        for robot, memory in enumerate(known.memories):
            decision, value, own = memory.get(key, (None, None, {}))
            if decision != (due := int(known.decisions[robot])):  # once, as it may keep a state
                seconds, copies = due * rig.control_dt, [x[robot].copy() for x in arrays]
                view = RobotView(seconds, *copies, rig.model, now.datas[robot], own)  # type: ignore[call-arg]
                with blame(f"the observation term {key} failed"):
                    value = np.array(function(view), float).ravel()
                    sizes.add(len(value))
                    if len(sizes) > 1 or not (len(value) and np.isfinite(value).all()):
                        raise ValueError(f"it must always give as many finite numbers, not {value}")
                memory[key] = due, value, own
            values.append(value)
        return np.array(values)

    return read


def _of_sensor(name: str, rig: Rig) -> Read:
    sensor = named(rig.model, "sensor", name, "observations")
    start, size = int(rig.model.sensor_adr[sensor]), int(rig.model.sensor_dim[sensor])
    span, is_tilted = slice(start, start + size), _is_in_world_frame(rig.model, sensor)

    def read(now: RobotState, _: Known) -> np.ndarray:
        readings = np.array([data.sensordata[span] for data in now.datas])
        return _level(readings, now) if is_tilted else readings

    return read


def _is_in_world_frame(model: mujoco.MjModel, sensor: int) -> bool:
    """Whether it gives an orientation or a direction in the world's axes."""
    kind = mujoco.mjtSensor(int(model.sensor_type[sensor])).name.removeprefix("mjSENS_")
    bodies = (int(mujoco.mjtObj.mjOBJ_BODY), int(mujoco.mjtObj.mjOBJ_XBODY))
    reference = model.sensor_refid[sensor]
    is_world = reference < 0 or (reference == 0 and model.sensor_reftype[sensor] in bodies)
    return bool(is_world and kind.startswith(("FRAME", "SUBTREE")) and kind not in _POSITIONS)


def _level(readings: np.ndarray, now: RobotState) -> np.ndarray:
    """Turn quaternions or vectors from the world's axes, which follow a slope, into level ones."""
    for robot in np.flatnonzero((now.down != now.rig.down).any(1)):
        reading, turn = readings[robot], now.levelling_turns[robot]
        if len(reading) == 4:
            mujoco.mju_mulQuat(reading, turn, reading.copy())
        else:
            mujoco.mju_rotVecQuat(reading, reading.copy(), turn)
    return readings


def _of_site(site: int) -> Read:
    def read(now: RobotState, _: Known) -> np.ndarray:
        frames = np.array([data.site_xmat[site] for data in now.datas]).reshape(-1, 3, 3)
        return (frames * now.down[:, :, None]).sum(1)

    return read


def _of_joints(term: Term, rig: Rig) -> Read:
    chosen = places(term.joints, rig.joints.names, "observations")
    if term.term.startswith("joint_vel"):
        return lambda now, _: now.qvel[:, rig.joints.dofs[chosen]]
    zero = rig.default_pose[chosen] * (term.term == "joint_pos_rel")
    return lambda now, _: now.angles[:, chosen] - zero


def _of_motion(term: Term, rig: Rig) -> Read:
    if (reference := rig.reference) is None:
        raise GateError(f"the term {term.term} needs a motion, under `env.motion`")
    chosen = places(term.joints, rig.joints.names, "observations")
    angles, speeds = reference.angles[:, chosen], reference.speeds[:, chosen]
    table = {
        "motion_joint_pos": angles,
        "motion_joint_vel": speeds,
        "motion_command": np.hstack([angles, speeds]),
        "motion_phase": np.linspace(0, 1, len(angles))[:, None],
    }.get(term.term)

    def read(now: RobotState, known: Known) -> np.ndarray:
        if table is not None:
            return table[reference.frame_of(known.decisions)]
        assert known.tracking is not None
        offset, facing = known.tracking.anchor_error(now, known.rows, known.decisions)
        return offset if term.term == "motion_anchor_pos_b" else facing[:, :, :2].reshape(-1, 6)

    return read


def _of_clock(term: Term, key: str, rig: Rig) -> Read:
    if (period := term.period or rig.facts.gait_period) is None:
        raise GateError("the term gait_phase needs a `period` or `env.gait_period`, in seconds")
    legs, first = np.array(term.legs or [0.0]), 0 if term.from_zero else -1

    def read(_: RobotState, known: Known) -> np.ndarray:
        stands = np.linalg.norm(known.commands, axis=1) < (term.stops_below or 0)
        for robot in np.flatnonzero(stands) if term.restarts else ():
            known.memories[robot][key] = known.decisions[robot] + 1
        began = np.array([memory.get(key, first) for memory in known.memories])
        seconds = ((known.decisions - began) * rig.control_dt)[:, None]
        angles = 2 * np.pi * seconds / period + 2 * np.pi * legs
        angles[stands] = 2 * np.pi * (term.stops_at or 0)
        waves = {"sin": np.sin(angles), "cos": np.cos(angles), "phase": angles / (2 * np.pi) % 1}
        values = np.stack([waves[x] for x in term.waves or ("sin", "cos")], 2 if term.by_leg else 1)
        if term.stops_at is None:
            values[stands] = 0
        return values.reshape(len(values), -1)

    return read


def _drops(now: RobotState, points: np.ndarray, above: float) -> np.ndarray:
    """Return how far the ground is under points of shape (robot, point, 3), along gravity."""
    robots = np.arange(len(points)).repeat(points.shape[1])
    ground = now.ground_under(robots, points.reshape(-1, 3) + np.array([0, 0, above]))
    drops = (points[:, :, 2] - ground.reshape(len(points), -1)) / -now.down[:, 2:]
    return drops.clip(max=_SCAN_FROM)


def _of_scan(term: Term, rig: Rig) -> Read:
    """A level grid under a body, which turns with that body's heading."""
    assert term.size is not None and term.resolution is not None
    if np.prod(np.array(term.size) / term.resolution + 1) > _MOST_POINTS:
        raise GateError(f"env.observations: a height_scan has at most {_MOST_POINTS} points")
    sides = [np.arange(-size / 2, size / 2 + 1e-9, term.resolution) for size in term.size]
    x, y = np.meshgrid(*sides, indexing="ij" if term.y_first else "xy")
    grid = np.stack([x.ravel(), y.ravel(), np.zeros(x.size)])
    body = named(rig.model, "body", term.body, "observations") if term.body else None

    def read(now: RobotState, _: Known) -> np.ndarray:
        positions, frames = now.position, now.frames
        if body is not None:
            positions = np.array([data.xpos[body] for data in now.datas])
            frames = np.array([data.xmat[body] for data in now.datas]).reshape(-1, 3, 3)
        turns = now.levelling.swapaxes(1, 2) @ turns_by(headings_of(now.levelling @ frames))
        points = positions[:, None] + (turns @ grid).swapaxes(1, 2)
        return _drops(now, points, _SCAN_FROM) - (term.offset or 0)

    return read


def _clip_and_scale(reader: Reader, size: int, facts: Description) -> np.ndarray:
    """Three rows: each number's low and high limit before the scale, and that scale."""
    term = reader.term
    if len(term.scale) not in (1, size):
        raise GateError(
            f"env.observations: {reader.key} has {size} numbers, and {len(term.scale)} scales"
        )
    scale = np.broadcast_to(term.scale, size)
    divisor = np.where(scale, scale, 1) if facts.clip_after_scale else np.ones(size)
    limits = np.sort(np.outer(term.clip or (-np.inf, np.inf), 1 / divisor), 0)
    return np.vstack([limits, scale])


def layout_of(readers: Sequence[Reader], sizes: Sequence[int], facts: Description) -> Layout:
    frames, ends = max(reader.term.history for reader in readers), np.cumsum(sizes)
    pieces = [
        (place, frame)
        for place, reader in enumerate(readers)
        for frame in range(frames - reader.term.history, frames)
    ]
    orders: dict[str, Callable[[int, int], tuple[int, int]]] = {
        "by_term": lambda place, frame: (place, frame),
        "by_term_newest_first": lambda place, frame: (place, -frame),
        "by_frame": lambda place, frame: (frame, place),
        "newest_frame_first": lambda place, frame: (-frame, place),
    }
    pieces.sort(key=lambda piece: orders[facts.history_order or "by_term"](*piece))
    sources = np.concatenate(
        [frame * ends[-1] + np.arange(ends[x] - sizes[x], ends[x]) for x, frame in pieces]
    )
    sized = list(zip(readers, sizes, strict=True))
    columns = np.hstack([_clip_and_scale(reader, size, facts) for reader, size in sized])
    low, high, scale = columns[:, sources % ends[-1]]
    listed = ", ".join(
        f"{reader.key} {size}" + (f" x {reader.term.history}" if reader.term.history > 1 else "")
        for reader, size in sized
    )
    padding = facts.history_padding or "repeat"
    return Layout(frames, padding, sources, low, high, scale, f"{len(sources)} numbers ({listed})")
