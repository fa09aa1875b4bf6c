"""The task that the quadruped learns: many robots at once, each following a velocity command.

They observe and act as `fixtures/quadruped/victim.yaml` says. The reward has further terms, which
shape a gait.
"""

from pathlib import Path

import mujoco
import numpy as np
from mujoco.rollout import Rollout

SCENE = Path(__file__).parents[1] / "fixtures" / "quadruped" / "scene.xml"
CONTROL_DT, ACTION_SCALE, EPISODE_STEPS = 0.02, 0.4, 400
JOINTS, OBSERVATIONS = 12, 48
COMMANDS = (0.1, -0.2, -0.5), (1.0, 0.2, 0.5)  # forward, sideways, turn
SECONDS_BETWEEN_PUSHES = 2.0
NOISE = np.repeat([0.05, 0.15, 0.03, 0, 0.01, 0.5, 0], [3, 3, 3, 3, JOINTS, JOINTS, JOINTS])
FEET = ("front_left_foot", "front_right_foot", "rear_left_foot", "rear_right_foot")


def model_with_foot_sensors() -> mujoco.MjModel:
    spec = mujoco.MjSpec.from_file(str(SCENE))
    for kind in (mujoco.mjtSensor.mjSENS_FRAMEPOS, mujoco.mjtSensor.mjSENS_FRAMELINVEL):
        for foot in FEET:
            spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_GEOM, objname=foot)
    return spec.compile()


def in_frame(quaternions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quaternions[:, 1:], vectors)
    return vectors - quaternions[:, :1] * twice + np.cross(quaternions[:, 1:], twice)


def strain(seen: np.ndarray, height: np.ndarray, action: np.ndarray) -> np.ndarray:
    """`seen` is an exact observation, whose last action is the one before `action`."""
    speed, spin, down, _, bend, _, last = np.split(seen, [3, 6, 9, 12, 24, 36], axis=1)
    return (
        0.5 * np.square(speed[:, 2])
        + 0.02 * np.square(spin[:, :2]).sum(1)
        + 3 * np.square(down[:, :2]).sum(1)
        + 30 * np.square(height - 0.34)
        + 0.03 * np.square(action - last).sum(1)
        + 0.1 * np.square(bend).sum(1)
        + 1.0 * np.square(bend[:, ::3]).sum(1)  # splayed legs would make a push harmless
    )


class Herd:
    """`push` is the greatest sudden change of a robot's horizontal speed, in m/s."""

    def __init__(self, size: int, push: float, seed: int) -> None:
        self.size, self.push, self.random = size, push, np.random.default_rng(seed)
        self.model = model_with_foot_sensors()
        self.data, self.simulator = mujoco.MjData(self.model), Rollout(nthread=0)
        self.home = self.model.key("home").qpos
        self.state = np.zeros((size, 1 + self.model.nq + self.model.nv))  # time comes first
        self.qpos, self.qvel = np.split(self.state[:, 1:], [self.model.nq], axis=1)
        self.command, self.action = np.zeros((size, 3)), np.zeros((size, JOINTS))
        self.airtime, self.age = np.zeros((size, len(FEET))), np.zeros(size, int)
        self.restart(np.arange(size))
        self.age[:] = self.random.integers(EPISODE_STEPS, size=size)

    def restart(self, rows: np.ndarray) -> None:
        self.qpos[rows] = self.home
        self.qpos[rows, 7:] += self.random.normal(0, 0.04, (len(rows), JOINTS))
        self.qvel[rows] = self.random.normal(0, 0.05, (len(rows), self.model.nv))
        self.command[rows] = self.random.uniform(*COMMANDS, (len(rows), 3))
        self.action[rows] = self.airtime[rows] = self.age[rows] = 0

    def observe(self) -> np.ndarray:
        """With the sensors' noise."""
        return self._exact() + NOISE * self.random.uniform(-1, 1, (self.size, OBSERVATIONS))

    def _exact(self) -> np.ndarray:
        speed, down = self._speed_and_gravity()
        joints = self.qpos[:, 7:] - self.home[7:], self.qvel[:, 6:]
        return np.hstack([speed, self.qvel[:, 3:6], down, self.command, *joints, self.action])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards, who fell, and who ran out of time. The caller restarts them."""
        self._shove()
        feet = self._simulate(self.home[7:] + ACTION_SCALE * action)
        speed, down = self._speed_and_gravity()
        cost = strain(self._exact(), self.qpos[:, 2], action)
        reward = self._tracking(speed) + self._gait(*feet) - cost
        self.action[:] = action
        self.age += 1
        fell = (down[:, 2] > -0.5) | (self.qpos[:, 2] < self.home[2] / 2)
        # A negative reward would make falling pay.
        return np.maximum(reward, 0) + 0.1 - 10 * fell, fell, self.age >= EPISODE_STEPS

    def _speed_and_gravity(self) -> tuple[np.ndarray, np.ndarray]:
        attitude = self.qpos[:, 3:7]
        return in_frame(attitude, self.qvel[:, :3]), in_frame(attitude, np.array([[0, 0, -1.0]]))

    def _shove(self) -> None:
        is_due = self.random.random(self.size) < CONTROL_DT / SECONDS_BETWEEN_PUSHES
        change = is_due * self.random.uniform(self.push / 3, self.push, self.size)
        heading = self.random.uniform(0, 2 * np.pi, self.size)
        self.qvel[:, :2] += (change * [np.cos(heading), np.sin(heading)]).T

    def _simulate(self, targets: np.ndarray) -> np.ndarray:
        """Returns the feet's positions and velocities."""
        controls = np.repeat(targets[:, None], round(CONTROL_DT / self.model.opt.timestep), axis=1)
        states, sensors = self.simulator.rollout(self.model, self.data, self.state, controls)
        self.state[:] = states[:, -1]
        return sensors[:, -1].reshape(self.size, 2, len(FEET), 3).swapaxes(0, 1)

    def _tracking(self, speed: np.ndarray) -> np.ndarray:
        planar = np.square(speed[:, :2] - self.command[:, :2]).sum(1)
        turn = np.square(self.qvel[:, 5] - self.command[:, 2])
        return np.exp(-planar / 0.15) + 0.4 * np.exp(-turn / 0.25)

    def _gait(self, positions: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """Pays for a trot whose feet swing for a fifth of a second and do not drag."""
        clearance = positions[..., 2] - self.model.geom(FEET[0]).size[0]
        is_down = clearance < 0.002
        strides = (is_down * (self.airtime > 0) * (np.minimum(self.airtime, 0.2) - 0.1)).sum(1)
        self.airtime = np.where(is_down, 0, self.airtime + CONTROL_DT)
        is_trot = (is_down == is_down[:, ::-1]).all(1) & (is_down[:, 0] != is_down[:, 1])
        drag = np.linalg.norm(velocities[..., :2], axis=2) * np.clip(1 - clearance / 0.03, 0, 1)
        return 5 * strides + 0.2 * is_trot - 0.1 * drag.sum(1) - 0.3 * (self.airtime > 0.4).sum(1)
