"""A robot as a `Simulator`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from robustgate.core.errors import GateError
from robustgate.envs.anatomy import actuators_of
from robustgate.envs.robot import signals
from robustgate.envs.robot.description import GIVEN_TERMS, FallRule
from robustgate.envs.robot.episodes import RobotEpisodes
from robustgate.envs.robot.falls import Stance
from robustgate.envs.robot.joints import torque_limits
from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.scene import load_scene
from robustgate.envs.robot.terms import Reader, layout_of, reader_of
from robustgate.envs.sensors import Unsensed
from robustgate.envs.simulator import Simulator

if TYPE_CHECKING:
    from robustgate.envs.robot.settings import RobotEnv

SECONDS = 10.0


class Robot(Simulator):
    worst_return = 0.0
    signal_units = signals.UNITS
    ending = "fell"

    def __init__(self, spec: RobotEnv) -> None:
        deploy, scene = spec.described(), load_scene(spec.scene)
        self.rig = rig = Rig.of(scene.model, deploy.facts)
        self._stance = Stance(rig, spec.fall or FallRule())
        strongest = float(np.abs(torque_limits(rig.model, rig.joints)).max())
        self.signal_ceilings = signals.CEILINGS | {"torque": strongest}
        self.ending_signal = ("tilt", self._stance.rule.tilt)
        self._readers = [reader_of(term, rig) for term in deploy.facts.observations or ()]
        self._noise = (
            float(not spec.deterministic) if spec.start_noise is None else spec.start_noise
        )
        self._steps = (
            math.inf if spec.max_steps else round((spec.seconds or SECONDS) / rig.control_dt)
        )
        if not self._steps:
            raise GateError(f"env.seconds is less than one control period of {rig.control_dt:g} s")
        self.observation_space = spaces.Dict([(x.term.key, _space(x)) for x in self._readers])
        self.action_space = spaces.Box(-np.inf, np.inf, (len(rig.driven),), np.float32)
        self.rest_action = rig.rest_action.astype(np.float32)
        self.action_names = tuple(rig.joints.names[each] for each in rig.driven)
        self.layout = layout_of(self._readers, deploy.facts)
        self.notes = (*deploy.notes, *scene.notes, *_remarks(rig))
        self.data_files = (*scene.files, *filter(None, [spec.deploy]))
        self.reset([0])  # physics that cannot start is blamed before the policy is

    def reset(self, seeds: Sequence[int]) -> RobotEpisodes:
        return RobotEpisodes(self._stance, self._readers, seeds, self._noise, self._steps)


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
