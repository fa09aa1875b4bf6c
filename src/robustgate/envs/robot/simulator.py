"""A robot as a `Simulator`. MuJoCo runs the PD law, and the rest is done on whole arrays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import mujoco
import numpy as np
from gymnasium import spaces

from robustgate.core.errors import GateError
from robustgate.envs.anatomy import actuators_of
from robustgate.envs.model_fields import OwnEdits
from robustgate.envs.physics import Physics
from robustgate.envs.robot.deploy import Deploy
from robustgate.envs.robot.description import GIVEN_TERMS, FallRule
from robustgate.envs.robot.falls import Falls, Stance
from robustgate.envs.robot.joints import stepper_for, torque_limits
from robustgate.envs.robot.motion import (
    CEILINGS,
    UNITS,
    Motion,
    body_signals,
    motor_signals,
    reward,
)
from robustgate.envs.robot.rig import Rig, down_in
from robustgate.envs.robot.scene import load_scene
from robustgate.envs.robot.terms import Reader, layout_of, reader_of
from robustgate.envs.sensors import Unsensed
from robustgate.envs.simulator import Episodes, Simulator, Transition
from robustgate.envs.snapshots import Snapshot


class Robot(Simulator):
    worst_return = 0.0
    signal_units = UNITS
    ending = "fell"

    def __init__(
        self, deploy: Deploy, scene_file: Path, fall: FallRule, noise: float, seconds: float | None
    ) -> None:
        """`noise` scales the variation of the start. With no `seconds`, only a fall ends a run."""
        scene = load_scene(scene_file)
        self.rig = rig = Rig.of(scene.model, deploy.facts)
        self._stance = Stance(rig, fall)
        strongest = float(np.abs(torque_limits(rig.model, rig.joints)).max())
        self.signal_ceilings = CEILINGS | {"torque": strongest}
        self.ending_signal = ("tilt", self._stance.rule.tilt)
        self._readers = [reader_of(term, rig) for term in deploy.facts.observations or ()]
        self._noise = noise
        self._steps = round(seconds / rig.control_dt) if seconds else math.inf
        if not self._steps:
            raise GateError(f"env.seconds is less than one control period of {rig.control_dt:g} s")
        self.observation_space = spaces.Dict([(x.term.key, _space(x)) for x in self._readers])
        self.action_space = spaces.Box(-np.inf, np.inf, (len(rig.driven),), np.float32)
        self.rest_action = rig.rest_action.astype(np.float32)
        self.action_names = tuple(rig.joints.names[joint] for joint in rig.driven)
        self.layout = layout_of(self._readers, deploy.facts)
        self.notes = (*deploy.notes, *scene.notes, *_remarks(rig))
        self.data_files = (*scene.files, *deploy.files)
        self.reset([0])  # physics that cannot start is blamed before the policy is

    def reset(self, seeds: Sequence[int]) -> Episodes:
        return RobotEpisodes(self._stance, self._readers, seeds, self._noise, self._steps)

    def start_of(self, seed: int) -> bytes:
        command, data = _drawn(self.rig, seed, self._noise)
        return (np.concatenate([command, data.qpos, data.qvel]) + 0.0).tobytes()  # -0.0 is 0.0


def _space(reader: Reader) -> spaces.Box:
    kind = Unsensed if reader.term.term in GIVEN_TERMS else spaces.Box
    return kind(-np.inf, np.inf, (reader.size,), np.float32)


def _remarks(rig: Rig) -> Iterator[str]:
    if idle := len(actuators_of(rig.model)) - len(rig.joints.names):
        yield (
            f"{idle} of the scene's actuators are not among the policy's joints. Position "
            "actuators hold their start, and motors are limp."
        )
    if not np.isfinite(torque_limits(rig.model, rig.joints)).all():
        yield "some joints have no torque limit, unlike a real robot's. Set `env.torque_limit`."


_START_ANGLE, _START_SPEED = 0.03, 0.05  # radians and m/s, either way


def _drawn(rig: Rig, seed: int, noise: float) -> tuple[np.ndarray, mujoco.MjData]:
    """Return an episode's command and start, which are all that its seed decides."""
    draws = np.random.default_rng(seed)
    low, high = np.array([np.broadcast_to(span, 2) for span in rig.facts.command or ()]).T
    command, data = np.asarray(draws.uniform(low, high)), mujoco.MjData(rig.model)
    data.qpos = rig.start
    data.qpos[rig.joints.qpos] += noise * _START_ANGLE * draws.uniform(-1, 1, len(rig.joints.qpos))
    data.qvel[rig.root_dof :][:2] = noise * _START_SPEED * draws.uniform(-1, 1, 2)
    return command, data


class RobotEpisodes(Episodes):
    def __init__(
        self,
        stance: Stance,
        readers: Sequence[Reader],
        seeds: Sequence[int],
        noise: float,
        steps: float,
    ) -> None:
        rig, self._falls = stance.rig, Falls(stance, len(seeds))
        self._stance = stance
        self._rig, self._readers, self._seeds, self._last_step = rig, readers, seeds, steps
        count, drawn = len(seeds), [_drawn(rig, seed, noise) for seed in seeds]
        self._commands = np.array([command for command, _ in drawn])
        self._datas = [data for _, data in drawn]
        self._warnings = [data.warning.number for data in self._datas]  # views, slow to get
        self._step = stepper_for(rig.model, rig.joints, rig.facts)
        self._edits: dict[int, OwnEdits] = {}
        """Of the episodes that a fault has reached."""
        self._down = np.tile(rig.down, (count, 1))
        self._limits = np.tile(torque_limits(rig.model, rig.joints), (count, 1, 1))
        self._lent: set[int] = set()
        self._lags = [0] * count
        """In physics steps."""
        self._last_actions, self._is_intended = np.zeros((count, len(rig.driven))), False
        self._targets = rig.targets(np.tile(rig.rest_action, (count, 1)))
        self._sent: list[np.ndarray] = []
        """The controls of every step so far, for a latency to reach back into."""
        # Deployed, the motors hold the default pose before the policy first looks.
        self._advance(range(count), self._targets)

    def observe(self, rows: Sequence[int]) -> np.ndarray:  # type: ignore[override]
        now = self._now if list(rows) == self._rows else self._motion(list(rows))
        actions = self._last_actions[list(rows)]
        return np.concatenate([reader.read(now, actions) for reader in self._readers], 1)

    def intend(self, rows: Sequence[int], actions: np.ndarray) -> None:
        self._last_actions[list(rows)], self._is_intended = self._rig.clipped(actions), True

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        rig, rows = self._rig, list(rows)
        if not self._is_intended:
            self.intend(rows, actions)
        self._is_intended, targets = False, rig.targets(actions)
        torques = self._advance(rows, targets)
        ground = self._falls.update_ground(self._now, rows)
        measured = body_signals(self._now, ground) | motor_signals(torques, self._limits[rows])
        # Of what the policy asked for, whatever a fault made of it.
        asked = rig.targets(self._last_actions[rows])
        measured["action_rate"] = np.abs(asked - self._targets[rows]).max(1) / rig.control_dt
        self._targets[rows] = asked
        fallen = self._falls.have_fallen(self._now, rows, measured["tilt"])
        numbers = np.array(list(measured.values())).T.tolist()
        return zip(
            reward(measured).tolist(),
            fallen.tolist(),
            [len(self._sent) > self._last_step] * len(rows),
            (dict(zip(measured, values, strict=True)) for values in numbers),
            strict=True,
        )

    def physics(self, row: int) -> Physics:
        delay, rig = partial(self._delay, row), self._rig
        model, shared = rig.editable
        shared.lend(self._edits.setdefault(row, {}))
        self._lent.add(row)
        return Physics(model, self._datas[row], rig.base, rig.control_dt, delay)

    def save(self) -> Snapshot:
        return Snapshot(self, [self._rig, self._stance, self._readers], self._rig.editable[1])

    def _model_of(self, row: int) -> mujoco.MjModel:
        """Good until another row's is asked for."""
        if row not in self._edits:
            return self._rig.model
        model, shared = self._rig.editable
        shared.apply(self._edits[row])
        return model

    def state(self, row: int) -> np.ndarray:
        return np.concatenate([self._datas[row].qpos, self._datas[row].qvel])

    def _delay(self, row: int, seconds: float) -> None:
        self._lags[row] = round(seconds / self._rig.model.opt.timestep)

    def _motion(self, rows: list[int]) -> Motion:
        datas, seconds = [self._datas[x] for x in rows], len(self._sent) * self._rig.control_dt
        return Motion(self._rig, datas, self._down[rows], self._commands[rows], seconds)

    def _advance(self, rows: Sequence[int], targets: np.ndarray) -> np.ndarray:
        """One control period. Returns the torques as the new target lands, and at the end."""
        rig, self._rows = self._rig, list(rows)
        while self._lent:
            model = self._model_of(row := self._lent.pop())
            self._down[row], self._limits[row] = down_in(model), torque_limits(model, rig.joints)
        self._sent.append(np.zeros((len(self._datas), rig.model.nu)))
        self._sent[-1][self._rows] = rig.controls(targets)
        torques = np.empty((len(rows), 2, rig.model.nv))
        for row, samples in zip(rows, torques, strict=True):
            self._advance_one(row, samples)
        self._require_stable(rows)
        self._now = self._motion(self._rows)
        return torques[:, :, rig.joints.dofs]

    def _advance_one(self, row: int, torques: np.ndarray) -> None:
        model, data, substeps = self._model_of(row), self._datas[row], self._rig.substeps
        periods, late = divmod(self._lags[row], substeps)
        arriving = len(self._sent) - 1 - periods
        if late:
            data.ctrl = self._sent[max(arriving - 1, 0)][row]
            self._step(model, data, late)
        data.ctrl = self._sent[max(arriving, 0)][row]
        self._step(model, data, 1)
        torques[0] = data.qfrc_actuator
        self._step(model, data, substeps - late - 1)
        torques[1] = data.qfrc_actuator

    def _require_stable(self, rows: Sequence[int]) -> None:
        """MuJoCo answers a blow-up by resetting, which would stand a fallen robot up again."""
        warnings = np.array([self._warnings[row] for row in rows])
        for place, kind in np.argwhere(warnings):
            raise GateError(
                f"the physics diverged ({mujoco.mjtWarning(kind).name}) at "
                f"{len(self._sent) * self._rig.control_dt:.3g} s of the episode with the seed "
                f"{self._seeds[rows[place]]}. Check the gains and the joints' armature, or lower "
                "`env.physics_dt`."
            )
