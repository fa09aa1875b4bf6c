"""How closely a batch of robots follows its motion."""

import numpy as np

from robustgate.envs.robot.reference import Reference
from robustgate.envs.robot.state import RobotState, Signals, headings_of, turns_by

_JOINT_WIDTH, _FACING_WIDTH = 0.2, 23.0  # radians, and BeyondMimic's 0.4 radians in degrees


class Tracking:
    """For each episode, the motion is turned and shifted so that it starts where the robot does."""

    def __init__(self, reference: Reference, now: RobotState, floor: float) -> None:
        """`floor` is the height of the ground in the motion's own coordinates."""
        self._reference = reference
        positions, frames = now.poses
        anchor, upright = reference.anchor, now.rig.upright
        own = headings_of(frames[:, anchor] @ upright)
        self._turns = turns_by(own - headings_of(reference.frames[:1, anchor] @ upright))
        self._shifts = positions[:, anchor] - self._turns @ reference.positions[0, anchor]
        self._shifts[:, 2] = -floor

    def path(self, row: int, decisions: int) -> np.ndarray:
        """Return the x and y of the motion's anchor at each decision, from its start."""
        positions = self._reference.positions[: decisions + 1, self._reference.anchor]
        return ((positions - positions[0]) @ self._turns[row].T)[:, :2]

    def anchor_error(
        self, now: RobotState, rows: list[int], decisions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the position and the frame of the motion's anchor, as seen from the robot's."""
        reference = self._reference
        anchor, frame = reference.anchor, reference.frame_of(decisions)
        position, axes = (values[:, anchor] for values in now.poses)
        turned = self._turns[rows] @ reference.positions[frame, anchor][:, :, None]
        wanted = turned[:, :, 0] + self._shifts[rows]
        ground = now.ground_under(np.arange(len(rows)), position)
        wanted[:, 2] += np.where(np.isfinite(ground), ground, 0)
        facing = (
            (now.levelling @ axes).swapaxes(1, 2)
            @ self._turns[rows]
            @ reference.frames[frame, anchor]
        )
        return np.einsum("ri,rij->rj", wanted - position, axes), facing

    def signals(self, now: RobotState, rows: list[int], decisions: np.ndarray) -> Signals:
        reference = self._reference
        rig, frame = now.rig, reference.frame_of(decisions)
        offset, facing = self.anchor_error(now, rows, decisions)

        def shape(positions: np.ndarray, frames: np.ndarray) -> np.ndarray:
            about_anchor = positions[:, reference.bodies] - positions[:, [reference.anchor]]
            return about_anchor @ turns_by(headings_of(frames[:, reference.anchor] @ rig.upright))

        wanted = shape(reference.positions[frame], reference.frames[frame])
        alike = (now.gravity * (rig.down @ reference.frames[frame, rig.base])).sum(1)
        turned = (np.trace(facing, axis1=1, axis2=2) - 1) / 2
        return {
            "tilt": np.degrees(np.arccos(alike.clip(-1, 1))),
            "joint_error": np.abs(now.angles - reference.angles[frame]).mean(1),
            "body_error": np.linalg.norm(shape(*now.poses) - wanted, axis=2).mean(1),
            "facing_error": np.degrees(np.arccos(turned.clip(-1, 1))),
            "position_error": np.linalg.norm(offset, axis=1),
        }


def tracking_reward(signals: Signals) -> np.ndarray:
    joints = np.exp(-((signals["joint_error"] / _JOINT_WIDTH) ** 2))
    return (2 * joints + np.exp(-((signals["facing_error"] / _FACING_WIDTH) ** 2))) / 3
