"""A robot as a `Simulator`. MuJoCo runs the PD law, and the rest is done on whole arrays."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces

from robustgate.core.errors import GateError
from robustgate.core.imports import import_source
from robustgate.envs.model_fields import OwnEdits
from robustgate.envs.physics import Misfit, Physics, Walk, readout_of
from robustgate.envs.robot.commands import (
    Commands,
    RangedCommand,
    changes_of,
    drawn_schedule,
    ends_of,
)
from robustgate.envs.robot.description import FallRule
from robustgate.envs.robot.falls import Falls, Stance
from robustgate.envs.robot.joints import torque_limits
from robustgate.envs.robot.layouts import Deploy
from robustgate.envs.robot.rig import Rig, down_in
from robustgate.envs.robot.scene import Scene
from robustgate.envs.robot.state import (
    CEILINGS,
    UNITS,
    Progress,
    RobotState,
    body_signals,
    headings_of,
    motor_signals,
    walking_reward,
)
from robustgate.envs.robot.terms import Known, feature_names, layout_of, readers_of
from robustgate.envs.robot.terrain import Course
from robustgate.envs.robot.tracking import Tracking, tracking_reward
from robustgate.envs.sensors import Unsensed
from robustgate.envs.simulator import Episodes, Simulator, Transition
from robustgate.envs.snapshots import Snapshot

_SECONDS = 10.0
_START_ANGLE, _START_SPEED = 0.03, 0.05  # radians and m/s, either way


class Robot(Simulator):
    worst_return = 0.0
    signal_units = UNITS
    ending = "fell"

    def __init__(
        self,
        deploy: Deploy,
        scene: Scene,
        fall: FallRule,
        noise: float,
        seconds: float | None,
        steps: int | None,
    ) -> None:
        """`noise` scales the variation of the start."""
        self.rig = rig = Rig(scene, deploy.facts)
        self.stance, self.readers, self.noise = Stance(rig, fall), readers_of(rig), noise
        self.steps = steps or round((seconds or _SECONDS) / rig.control_dt)
        if rig.reference and not (steps or seconds):
            self.steps = rig.reference.decisions
        if rig.reference and deploy.facts.command:
            raise GateError("a tracker follows `env.motion`, so it takes no `env.command`")
        self._require_time_for_the_task()
        if command := rig.facts.command:
            self.commands = RangedCommand(command, (self.steps - 1.5) * rig.control_dt)
        strongest = float(np.abs(torque_limits(rig.model, rig.joints)).max())
        self.signal_ceilings = CEILINGS | {"torque": strongest}
        self.ending_signal = ("tilt", fall.tilt)
        # Physics that cannot start is blamed before the policy is.
        sizes = [values.shape[1] for values in RobotEpisodes(self, [0]).readings([0])]
        self.observation_space = spaces.Dict(
            [
                (reader.key, _space(reader.term.is_sensed, size))
                for reader, size in zip(self.readers, sizes, strict=True)
            ]
        )
        self.action_space = spaces.Box(-np.inf, np.inf, (len(rig.drive.names),), np.float32)
        self.rest_action = rig.drive.rest_action.astype(np.float32)
        self.action_names = tuple(rig.drive.names)
        self.feature_names = {x.key: feature_names(x.term, rig) for x in self.readers}
        self.layout = layout_of(self.readers, sizes, deploy.facts)
        self.notes = (*deploy.notes, *scene.notes, *rig.notes, *self._remarks())
        self.unused = deploy.unused
        motion = [deploy.facts.motion.file] if deploy.facts.motion else []
        self.scene_files, self.data_files = scene.files, (*scene.files, *deploy.files, *motion)
        own = [x.term.term.rpartition(":")[0] for x in self.readers if x.term.is_own]
        self.source_files = [Path(inspect.getfile(import_source(source))) for source in own]

    def _require_time_for_the_task(self) -> None:
        control_dt, command = self.rig.control_dt, self.rig.facts.command
        if not self.steps:
            raise GateError(f"env.seconds is less than one control period of {control_dt:g} s")
        last = ends_of(changes_of(command)[-1].at).max() if command else 0
        if last and last >= (self.steps - 1) * control_dt:
            raise GateError(
                f"env.command changes at {last:g} s, and an episode ends at "
                f"{self.steps * control_dt:g} s. Raise `env.seconds`."
            )

    def _remarks(self) -> Iterator[str]:
        rig = self.rig
        for state, names in rig.idle.items():
            yield f"these joints are not the policy's, and {state}: {', '.join(names)}."
        if not np.isfinite(torque_limits(rig.model, rig.joints)).all():
            yield "some joints have no torque limit, unlike a real robot's. Set `env.torque_limit`."
        if rig.reference and self.steps < rig.reference.decisions:
            played, whole = np.array([self.steps, rig.reference.decisions]) * rig.control_dt
            yield f"an episode plays only the first {played:g} s of the motion's {whole:g} s."

    def reset(self, seeds: Sequence[int]) -> Episodes:
        return RobotEpisodes(self, seeds)

    def drawn(self, seed: int) -> tuple[np.ndarray, mujoco.MjData]:
        """Return an episode's commands and start, which are all that its seed decides."""
        rig, noise, draws = self.rig, self.noise, np.random.default_rng(seed)
        command, seconds = rig.facts.command or (0.0, 0.0, 0.0), self.steps * rig.control_dt
        schedule = drawn_schedule(command, seconds, draws)
        draws = np.random.default_rng(seed)
        if len(schedule) == 1:  # the start then follows its one command in the same stream
            draws.uniform(size=3)
        else:
            draws = draws.spawn(1)[0]
        data = mujoco.MjData(rig.model)
        data.qpos, data.act = rig.start, rig.start_activations
        angles = draws.uniform(-1, 1, len(rig.joints.qpos))
        data.qpos[rig.joints.qpos] += noise * _START_ANGLE * angles
        data.qvel[rig.root_dof :][:2] = noise * _START_SPEED * draws.uniform(-1, 1, 2)
        return schedule, data

    def start_of(self, seed: int) -> bytes:
        schedule, data = self.drawn(seed)
        numbers = np.concatenate([schedule.ravel(), data.qpos, data.qvel])
        return (numbers + 0.0).tobytes()  # -0.0 is 0.0


def _space(is_sensed: bool, size: int) -> spaces.Box:
    return (spaces.Box if is_sensed else Unsensed)(-np.inf, np.inf, (size,), np.float32)


class RobotEpisodes(Episodes):
    """Each episode has its own clock, so one may wait at its start while the others are stepped."""

    def __init__(self, robot: Robot, seeds: Sequence[int]) -> None:
        rig, count, drawn = robot.rig, len(seeds), list(map(robot.drawn, seeds))
        self._robot, self._rig, self._seeds = robot, rig, seeds
        self._falls, self._progress = Falls(robot.stance, count), Progress(rig, count)
        schedules = [schedule for schedule, _ in drawn]
        self._commands = Commands(schedules, rig.control_dt, rig.facts.command_ramp)
        self._datas = [data for _, data in drawn]
        self._warnings = [data.warning.number for data in self._datas]  # views, slow to get
        self._memories: list[dict[str, Any]] = [{} for _ in seeds]
        self._courses: list[list[Course]] = [[] for _ in seeds]
        self._returns = np.zeros(count)
        self._edits: dict[int, OwnEdits] = {}
        """Of the episodes that a fault has reached."""
        self._down = np.tile(rig.down, (count, 1))
        self._limits = np.tile(torque_limits(rig.model, rig.joints), (count, 1, 1))
        self._lent: set[int] = set()
        self._lags = [0] * count
        """In physics steps."""
        self._last_actions, self._is_intended = np.zeros((count, len(rig.drive.names))), False
        self._targets = rig.drive.targets(np.tile(rig.drive.rest_action, (count, 1)))
        self._filtered = rig.drive.controls(self._targets)
        self._sent: list[np.ndarray] = []
        """The controls of every step so far, for a latency to reach back into."""
        self._decisions = np.full(count, -1)
        """The number of each episode's next one."""
        # Deployed, the motors hold the default pose before the policy first looks.
        self._advance(range(count), self._targets)
        self._commands.move_on_to(self._rows, self._decisions)
        self._tracking = None
        if rig.reference and robot.stance.allowance:
            self._tracking = Tracking(rig.reference, self._now, robot.stance.allowance.floor)

    def readings(self, rows: list[int]) -> list[np.ndarray]:
        now = self._now if rows == self._rows else self._state(rows)
        commands, actions = self._commands.given[rows], self._last_actions[rows]
        memories = [self._memories[row] for row in rows]
        known = Known(rows, self._decisions[rows], commands, actions, memories, self._tracking)
        return [reader.read(now, known) for reader in self._robot.readers]

    def observe(self, rows: Sequence[int]) -> np.ndarray:  # type: ignore[override]
        return np.concatenate(self.readings(list(rows)), 1)

    def intend(self, rows: Sequence[int], actions: np.ndarray) -> None:
        self._last_actions[list(rows)], self._is_intended = self._rig.drive.clipped(actions), True

    def step(self, rows: Sequence[int], actions: np.ndarray) -> Iterable[Transition]:
        rig, drive, rows = self._rig, self._rig.drive, list(rows)
        if not self._is_intended:
            self.intend(rows, actions)
        self._is_intended, torques = False, self._advance(rows, drive.targets(actions))
        now, decisions, commands = self._now, self._decisions[rows], self._commands.asked[rows]
        if self._tracking:
            measured = self._tracking.signals(now, rows, decisions)
            rewards = tracking_reward(measured)
        else:
            measured = self._progress.signals(now, rows, commands)
            rewards = walking_reward(measured)
            self._commands.move_on_to(rows, decisions)
            self._progress.begin_again(now, rows, (self._commands.asked[rows] != commands).any(1))
        measured |= body_signals(now, self._falls.update_ground(now, rows))
        measured |= motor_signals(torques, self._limits[rows])
        # Of what the policy asked for, whatever a fault made of it.
        asked = drive.targets(self._last_actions[rows])
        changes = np.abs(asked - self._targets[rows]) * drive.is_position
        measured["action_rate"], self._targets[rows] = changes.max(1) / rig.control_dt, asked
        fallen = self._falls.have_fallen(now, rows, measured["tilt"], decisions)
        is_over = (decisions >= self._robot.steps).tolist()
        infos = [
            dict(zip(measured, values, strict=True))
            for values in np.array(list(measured.values())).T.tolist()
        ]
        earned = self._returns[rows]
        self._returns[rows] += rewards
        for robot, row in enumerate(rows):
            if self._courses[row]:
                has_stalled = not self._follow_terrain(row) and is_over[robot]
                has_stalled = has_stalled and not fallen[robot]
                infos[robot]["stalled"] = float(has_stalled)
                if has_stalled:  # or a robot that waits at a wall would keep most of its return
                    fallen[robot], rewards[robot] = True, -earned[robot]
        return zip(rewards.tolist(), fallen.tolist(), is_over, infos, strict=True)

    def _follow_terrain(self, row: int) -> bool:
        """Return whether the robot has come as far as it must."""
        data, courses = self._datas[row], self._courses[row]
        for course in courses:
            course.follow(data, data.geom_xpos[self._rig.own_geoms, :2])
        return self._progress.has_obeyed(row) and all(course.is_crossed for course in courses)

    def physics(self, row: int) -> Physics:
        delay, rig = partial(self._delay, row), self._rig
        model, shared = rig.editable
        shared.lend(self._edits.setdefault(row, {}))
        self._lent.add(row)
        walk = partial(self._walk, row)
        return Physics(model, self._datas[row], rig.base, rig.control_dt, delay, walk)

    def readout(self, row: int) -> dict[str, Any]:
        """Without the mocap bodies of terrain, which the scene's own file does not have."""
        told = {} if self._tracking else {"command": self._commands.given[row].copy()}
        own = {"last_action": self._last_actions[row].copy(), **told}
        return readout_of(self._datas[row]) | own

    def schedule(self, row: int) -> np.ndarray | None:
        return None if self._tracking else self._commands.schedule(row)

    def command(self, row: int, schedule: np.ndarray) -> None:
        self._commands.replace(row, schedule, self._decisions[row])

    def _walk(self, row: int) -> Walk:
        rig, data, steps = self._rig, self._datas[row], self._robot.steps
        if rig.ground.floor is None:
            raise Misfit("its scene has terrain of its own. Give a scene with a flat floor.")
        if self._tracking:
            path = self._tracking.path(row, steps)
        else:
            heading = headings_of(rig.frame_at(rig.start)[None] @ rig.upright)[0]
            path = self._commands.path(row, steps, heading)
        parts = data.geom_xpos[rig.own_geoms, :2]
        return Walk(parts, path, partial(self._lay, row))

    def _lay(self, row: int, course: Course) -> None:
        """Put terrain on the floor, and lift the robot on to it."""
        rig, data, model = self._rig, self._datas[row], self.physics(row).model
        if type(course) in map(type, self._courses[row]):
            raise Misfit("an episode cannot have the same terrain twice")
        on_floor = rig.clearance(model, data.qpos, data)
        course.place(model, data, rig.ground.floor or 0)
        data.qpos[rig.root_qpos + 2] += on_floor - rig.clearance(model, data.qpos, data)
        self._courses[row].append(course)

    def save(self) -> Snapshot:
        robot = self._robot
        shared = [robot, robot.rig, robot.rig.reference, robot.stance]
        return Snapshot(self, shared, self._rig.editable[1])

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

    def _state(self, rows: list[int]) -> RobotState:
        datas, courses = [self._datas[x] for x in rows], [self._courses[x] for x in rows]
        return RobotState(self._rig, datas, self._down[rows], courses)

    def _advance(self, rows: Sequence[int], targets: np.ndarray) -> np.ndarray:
        """One control period. Returns the torques as the new target lands, and at the end."""
        rig, self._rows = self._rig, list(rows)
        while self._lent:
            model = self._model_of(row := self._lent.pop())
            self._down[row], self._limits[row] = down_in(model), torque_limits(model, rig.joints)
        self._sent.append(np.zeros((len(self._datas), rig.model.nu)))
        self._sent[-1][self._rows] = rig.drive.controls(targets)
        self._sent[-1].flags.writeable = False  # so that a snapshot need not copy it
        self._decisions[self._rows] += 1
        torques = np.empty((len(rows), 2, rig.model.nv))
        for row, samples in zip(rows, torques, strict=True):
            periods, late = divmod(self._lags[row], rig.drive.substeps)
            controls = self._controls(row, periods + 1), self._controls(row, periods)
            model, data = self._model_of(row), self._datas[row]
            rig.drive.run(model, data, controls, late, self._filtered[row], samples)
        self._require_stable(rows)
        self._now = self._state(self._rows)
        return torques[:, :, rig.joints.dofs]

    def _controls(self, row: int, periods_ago: int) -> np.ndarray:
        """Before its first decision, they are those of the default pose."""
        return self._sent[-1 - periods_ago if periods_ago < self._decisions[row] else 0][row]

    def _require_stable(self, rows: Sequence[int]) -> None:
        """MuJoCo answers a blow-up by resetting, which would stand a fallen robot up again."""
        warnings = np.array([self._warnings[row] for row in rows])
        for place, kind in np.argwhere(warnings):
            raise GateError(
                f"the physics diverged ({mujoco.mjtWarning(kind).name}) at "
                f"{(self._decisions[rows[place]] + 1) * self._rig.control_dt:.3g} s of the episode "
                f"with the seed {self._seeds[rows[place]]}. Check the gains and the joints' "
                "armature, or lower `env.physics_dt`."
            )
