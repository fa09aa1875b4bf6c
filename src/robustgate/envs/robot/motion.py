"""The state of a batch of robots after a step, as arrays with a row for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np

from robustgate.envs.robot.rig import Rig


def cross(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Several times faster than numpy's on small batches."""
    after, before = [1, 2, 0], [2, 0, 1]
    return one[:, after] * other[:, before] - one[:, before] * other[:, after]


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
class Motion:
    rig: Rig
    datas: Sequence[mujoco.MjData]
    down: np.ndarray
    """The direction of gravity, which a slope turns."""
    commands: np.ndarray
    seconds: float

    @cached_property
    def qpos(self) -> np.ndarray:
        return np.array([each.qpos for each in self.datas])

    @cached_property
    def qvel(self) -> np.ndarray:
        return np.array([each.qvel for each in self.datas])

    @property
    def position(self) -> np.ndarray:
        return self.qpos[:, self.rig.root_qpos :][:, :3]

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
