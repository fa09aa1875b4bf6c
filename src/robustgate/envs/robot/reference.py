"""A tracker's motion, fitted to the robot: one frame for each decision."""

import mujoco
import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.description import Motion
from robustgate.envs.robot.joints import JointSet, in_order
from robustgate.envs.robot.motion_files import Recording, read_recording
from robustgate.envs.robot.scene import Scene, named

_XYZW, _WXYZ = [1, 2, 3, 0], [3, 0, 1, 2]
_OVERSHOOT, _RARELY = 0.3, 0.2  # radians past a joint's limit, and the share of frames
_LONGEST = 1000.0  # seconds


class Reference:
    def __init__(self, motion: Motion, scene: Scene, joints: JointSet, control_dt: float) -> None:
        model = self._model = scene.model
        self._base = int(model.body_rootid[model.jnt_bodyid[joints.ids[0]]])
        self.anchor = self._base
        if motion.anchor:
            self.anchor = named(model, "body", motion.anchor, "motion.anchor")
        self.bodies = np.flatnonzero(model.body_rootid == self._base)
        try:
            recording = read_recording(motion.file)
            columns = _columns(motion, recording, scene, joints)
            fps = _rate(motion, recording, control_dt)
            rows = _rows(motion, len(recording.angles), fps, control_dt)
        except GateError as error:
            raise GateError(f"env.motion: {shown(motion.file)}: {error}") from None
        self.decisions = len(rows) - 1
        frames, speeds = np.arange(len(recording.angles)), recording.speeds
        if speeds is None:
            speeds = np.diff(recording.angles, axis=0)[frames.clip(max=len(frames) - 2)] * fps

        def blended(values: np.ndarray) -> np.ndarray:
            return make_interp_spline(frames, values, k=1)(rows)

        self.qpos = np.tile(model.qpos0, (len(rows), 1))
        self.qpos[:, model.jnt_qposadr[columns]] = blended(recording.angles)
        self.angles = self.qpos[:, joints.qpos]
        self.speeds = blended(speeds)[:, [columns.index(joint) for joint in joints.ids]]
        body = self.anchor if recording.is_of_anchor else self._base
        if recording.body and recording.body != "world":
            body = named(model, "body", recording.body, "motion")
        turns = Slerp(frames, Rotation.from_quat(recording.orientations[:, _XYZW]))(rows)
        self._place(body, blended(recording.positions), turns)
        self.positions, self.frames = self.poses(self.qpos, mujoco.MjData(model))

    def poses(self, qpos: np.ndarray, scratch: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
        """Return every body's position and frame, for each row of `qpos`."""
        model = self._model
        positions, frames = (
            np.empty((len(qpos), model.nbody, 3)),
            np.empty((len(qpos), model.nbody, 9)),
        )
        for row, values in enumerate(qpos):
            scratch.qpos = values
            mujoco.mj_kinematics(model, scratch)
            positions[row], frames[row] = scratch.xpos, scratch.xmat
        return positions, frames.reshape(len(qpos), -1, 3, 3)

    def _place(self, body: int, positions: np.ndarray, turns: Rotation) -> None:
        """Move the base so that this body has these poses."""
        root = self._model.jnt_qposadr[self._model.body_jntadr[self._base]]
        self.qpos[:, root : root + 7] = 0, 0, 0, 1, 0, 0, 0
        offsets, frames = self.poses(self.qpos, mujoco.MjData(self._model))
        base = turns * Rotation.from_matrix(frames[:, body]).inv()
        self.qpos[:, root : root + 3] = positions - base.apply(offsets[:, body])
        self.qpos[:, root + 3 : root + 7] = base.as_quat()[:, _WXYZ]

    def frame_of(self, decisions: np.ndarray) -> np.ndarray:
        """After its end, the last frame is held."""
        return np.minimum(decisions, self.decisions)


def _rate(motion: Motion, recording: Recording, control_dt: float) -> float:
    is_graph = motion.file.suffix.lower() == ".onnx"
    if not (fps := motion.fps or recording.fps or is_graph / control_dt):
        raise GateError("it does not say how many rows a second it has. Set `env.motion.fps`.")
    return fps


def _rows(motion: Motion, count: int, fps: float, control_dt: float) -> np.ndarray:
    """Return the place in the file of each decision, and of the moment after the last."""
    end = min(motion.end or np.inf, count / fps)
    if not control_dt <= end - motion.start <= _LONGEST:
        raise GateError(
            f"it lasts {count / fps:g} s, and what is played must last from one control period "
            f"to {_LONGEST:g} s. Check `fps`, `start` and `end`."
        )
    times = motion.start + control_dt * np.arange(round((end - motion.start) / control_dt) + 1)
    return (times * fps * ((count - 1) / count if motion.stretched else 1)).clip(max=count - 1)


def _columns(motion: Motion, recording: Recording, scene: Scene, joints: JointSet) -> list[int]:
    """Return the joint of each column of angles."""
    usual = tuple(joints.names) if motion.file.suffix.lower() in (".npz", ".onnx") else "actuators"
    chosen = in_order(scene, motion.joints or recording.joints or usual, "motion.joints")
    columns = [int(scene.model.actuator_trnid[scene.motors[place], 0]) for place in chosen]
    cure = "Is it a motion of this robot? If so, list its columns under `env.motion.joints`."
    if recording.angles.shape[1] != len(columns):
        raise GateError(
            f"it has {recording.angles.shape[1]} joints, and not {len(columns)}. {cure}"
        )
    for joint, name in zip(joints.ids, joints.names, strict=True):
        if joint not in columns:
            raise GateError(f"it lacks the policy's joint {name}. {cure}")
    low, high = scene.model.jnt_range[columns].T
    is_past = np.maximum(low - recording.angles, recording.angles - high) > _OVERSHOOT
    for column in np.flatnonzero((is_past.mean(0) > _RARELY) & (low < high)):
        raise GateError(
            f"it takes {scene.model.joint(columns[column]).name} far past its limits, so its "
            f"joints are in another order, or are not in radians. {cure}"
        )
    return columns
