"""A robot's first episodes, and the gate that follows from them."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np

from robustgate.envs.outcomes import summaries
from robustgate.envs.robot.commands import changes_of
from robustgate.envs.robot.simulator import Robot
from robustgate.evaluation.records import CLEAN
from robustgate.evaluation.runner import Runner
from robustgate.tools.scaffold.trial import EPISODES

_SENSOR_NOISE = {
    "base_lin_vel": 0.1,
    "base_ang_vel": 0.2,
    "projected_gravity": 0.05,
    "joint_pos": 0.01,
    "joint_pos_rel": 0.01,
    "joint_vel": 1.5,
    "joint_vel_rel": 1.5,
}
"""MuJoCo Playground's."""

_CANNOT_WALK = """\
warning: the robot cannot walk, even with no fault, so its gate will fail. The usual causes:
  1. Joint order. The policy's is taken to be: {joints}.
     If it is not, list the joints in the policy's order under `env.joints`.
  2. Another scene than the policy was trained for: its joints, armature or torque limits.
  3. The observation: its terms, their order, scales or history. Now {layout}.
  4. The gains, the action's scale, the default pose or the control period.
  5. A normaliser that the export lost."""

_FALLS = """\
  - name: {name}
    check: violation_rate
    violation: terminated
{threat}    max: 10%
"""
_GATE = """\
episodes: {{min: 40, max: 80}}  # 40 without a fall show that under 10% fall
worst_return: 0  # rewards are never negative
requirements:
  - name: Follows its command
    check: signal
    signal: speed_error
    over: mean
    quantile: 0.9  # of the episodes
    max: {tolerance:.2g}  # m/s
  - name: Walks upright
    check: signal
    signal: tilt
    over: max
    max: 20  # degrees, in every episode
"""
_BREAKING_POINT = """\
  - name: {name}
    check: breaking_point
    fault: {fault}
    range: [0, {most:g}]  # {unit}
    holds: {{check: violation_rate, violation: terminated, max: 10%}}
    min: {least:g}
"""


def _fault(name: str, severity: float, unit: str) -> str:
    return f"    fault: {name}\n    severity: {severity:g}  # {unit}\n"


@dataclass(frozen=True)
class Walk:
    robot: Robot
    falls: int
    seconds: float
    distance: float
    speed_error: float

    @classmethod
    def take(cls, runner: Runner, robot: Robot) -> Self:
        records = runner.records([CLEAN], EPISODES)[CLEAN]
        return cls(
            robot,
            sum(each.terminated for each in records),
            float(np.mean([each.steps for each in records]) * robot.rig.control_dt),
            float(summaries("distance", "last", records).mean()),
            float(summaries("speed_error", "mean", records).mean()),
        )

    @property
    def tolerance(self) -> float:
        """Under what a robot that stands still would score, unless it is told to."""
        command = changes_of(self.robot.rig.facts.command or (0, 0, 0))[0].value
        speeds = [np.abs(span).mean() for span in command[:2]]
        return max(0.6 * float(np.hypot(*speeds)), 0.1)

    @property
    def went_well(self) -> bool:
        return self.falls < EPISODES / 4 and self.speed_error <= self.tolerance

    def remarks(self) -> list[str]:
        assert self.robot.layout is not None
        told = (
            f"over {EPISODES} episodes it walked {self.distance:.2f} m in {self.seconds:.1f} s on "
            f"average, {self.speed_error:.2f} m/s off its command, and fell in {self.falls}"
        )
        joints, layout = ", ".join(self.robot.rig.joints.names), self.robot.layout.described
        if self.went_well:
            return [told]
        return [told, _CANNOT_WALK.format(joints=joints, layout=layout)]

    def requirements(self, is_for_release: bool) -> str:
        rig = self.robot.rig
        load = float(f"{min(5, rig.model.body_subtreemass[rig.base] / 5):.1g}")
        terms = [each.key for each in rig.facts.observations or ()]
        noise = json.dumps({x: _SENSOR_NOISE[x] for x in terms if x in _SENSOR_NOISE})
        scale = noise.replace('"', "")

        def sensors(attack: str, share: float) -> str:
            return (
                f"    attack:\n      name: {attack}\n      scale: {scale}\n"
                f"    budget: {share:g}  # times each term's scale, in its own units\n"
            ) * (scale != "{}")

        threats = {
            "Stays up when shoved": _fault("push", 0.5, "m/s"),
            "Carries a load": _fault("payload", load, "kg"),
            "Stays up on a slippery floor": _fault("friction", 0.5, "the share of friction lost"),
            "Tolerates lag": _fault("latency", 20, "ms"),
            "Walks on tired motors": _fault("weak_motors", 0.1, "the share of strength lost"),
            "Tolerates noisy sensors": sensors("noise", 1),
        }
        limits = []
        if is_for_release:
            threats = {
                "Walks on a slope": _fault("slope", 5, "degrees"),
                "Withstands the worst sensor errors": sensors("auto", 0.25),
            }
            limits = [
                ("The hardest shove that it takes", "push", 0.5, 3, "m/s"),
                ("The heaviest load that it carries", "payload", load, 6 * load, "kg"),
                ("The longest lag that it tolerates", "latency", 20, 120, "ms"),
            ]
        falls = [_FALLS.format(name=name, threat=each) for name, each in threats.items() if each]
        points = [
            _BREAKING_POINT.format(name=name, fault=fault, least=least, most=most, unit=unit)
            for name, fault, least, most, unit in limits
        ]
        return "".join([_GATE.format(tolerance=self.tolerance), *falls, *points])
