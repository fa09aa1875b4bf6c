"""The starter gates of a robot that walks on command, and of one that follows a motion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import yaml

from robustgate.envs.robot.commands import ends_of
from robustgate.tools.scaffold.walk import Task, Walk

_SENSOR_NOISE = {
    "base_lin_vel": 0.1,
    "base_ang_vel": 0.2,
    "projected_gravity": 0.05,
    "base_euler": 0.05,
    "base_quat": 0.025,  # the same turn, of which a quaternion holds half
    "base_height": 0.02,
    "height_scan": 0.1,
    "joint_pos": 0.01,
    "joint_pos_rel": 0.01,
    "joint_vel": 1.5,
    "joint_vel_rel": 1.5,
    "motion_anchor_ori_b": 0.05,
    "motion_anchor_pos_b": 0.05,
}
"""In each term's own units, and MuJoCo Playground's where it has the term."""
_SHARE_OF_SPREAD, _LEAST_NOISE = 0.1, 0.01  # for a term whose units are not known

_OPENING = """\
episodes: {min: 30, max: 60}  # 30 without a fall show that under 10% fall
worst_return: 0  # rewards are never negative
requirements:
"""
_SIGNAL = """\
  - name: {name}
{env}    check: signal
    signal: {signal}
    over: {over}
    quantile: 0.9  # of the episodes
    {side}: {limit:.2g}  # {unit}
"""
_UPRIGHT = """\
  - name: Walks upright
{env}    check: signal
    signal: tilt
    over: max
    max: 20  # degrees, in every episode
"""
_HEADING = """\
  - name: {name}
{env}    check: violation_rate
    violation: {{signal: turned, above: {most:g}, below: -{most:g}}}  # rad, to either side
    max: 10%
"""
_FALLS = """\
  - name: {name}
{env}    check: violation_rate
    violation: terminated
{threat}    max: 10%
"""
_BREAKING_POINT = """\
  - name: {name}
{env}    check: breaking_point
    fault: {fault}
    range: [0, {most:g}]  # {unit}
    holds: {{check: violation_rate, violation: terminated, max: 10%{reason}}}
    min: {least:g}
"""
_IT_IS_TOLD_TO_STAND = "reason: It is told to stand. Other requirements make it walk."
_IT_MUST_MOVE_TOO = "reason: The requirement before this one makes it move."
_MOST_DRIFT = 1.0
"""In radians, with no turn in the command. It is the least that counts as a turn when told to."""
_SECONDS, _SECONDS_BEFORE = 4, 2  # of one command, and of the command before it
_SHOVE, _LAG, _FRICTION, _WEAKNESS = 0.5, 20, 0.5, 0.1
_AIMED = "{name: push, aim: worst}"
_Env = Mapping[str, object]


def _inline(value: object) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=10**6).strip()


def _fault(name: str, severity: float, unit: str) -> str:
    return f"    fault: {name}\n    severity: {severity:g}  # {unit}\n"


@dataclass(frozen=True)
class RobotGate:
    walk: Walk
    task: Task
    """As the victim file has it. The walk may have needed another command."""
    has_max_steps: bool

    def requirements(self, is_for_release: bool) -> str:
        if self.task.is_tracker:
            own = self._tracker_release() if is_for_release else self._tracker_faults()
        else:
            faults = self._walker_release() if is_for_release else self._walker_faults()
            own = chain(self._commands(), faults)
        return "".join([_OPENING, *self._undisturbed(), *own])

    def remarks(self) -> Iterator[str]:
        task, (low, high) = self.task, self.task.reach
        if task.is_tracker:
            return
        if not task.robot.rig.facts.command_ranges:
            yield (
                "note: no file gives the commands that it was trained on, so the gate tries modest "
                f"ones: {low[0]:g} to {high[0]:g} m/s, {high[1]:g} m/s sideways, and turns of "
                f"{high[2]:g} rad/s. If it was not trained on one, remove its requirements."
            )
        tried = {"stand": task.can_stand, "walk backwards": low[0]}
        tried |= {"walk sideways": low[1] or high[1], "turn": low[2] or high[2]}
        if left_out := [what for what, is_tried in tried.items() if not is_tried]:
            yield f"note: by its command ranges, the gate does not make it {' or '.join(left_out)}."

    def _env(self, keys: _Env) -> str:
        unset = {"max_steps": None} if self.has_max_steps and "seconds" in keys else {}
        return f"    env: {_inline({**keys, **unset})}\n" if keys else ""

    def _signal(
        self, name: str, env: _Env, summary: str, side: str, limit: float, why: str = ""
    ) -> str:
        over, signal = summary.split()
        unit = ", ".join(filter(None, [self.task.robot.signal_units[signal], why]))
        keys = {"signal": signal, "over": over, "side": side, "limit": limit, "unit": unit}
        return _SIGNAL.format(name=name, env=self._env(env), **keys)

    def _falls(self, name: str, threat: str, env: _Env | None = None) -> str:
        keys = self.task.walking if env is None else env
        return _FALLS.format(name=name, threat=threat, env=self._env(keys))

    def _undisturbed(self) -> Iterator[str]:
        names = {
            "speed_error": "Follows its command",
            "joint_error": "Follows its motion",
            "facing_error": "Faces as its motion does",
        }
        for signal, most in self.task.limits.items():
            yield self._signal(names[signal], self.task.walking, f"mean {signal}", "max", most)
        if not self.task.is_tracker:
            yield _UPRIGHT.format(env=self._env(self.task.walking))

    @property
    def _standing(self) -> _Env:
        return {"command": [0, 0, 0], "seconds": _SECONDS + 1}

    def _commands(self) -> Iterator[str]:
        """One requirement for each, since a mean over a schedule would hide the one it ignores."""
        task, half = self.task, "half of what is asked"
        (back, right, clockwise), (forward, left, anticlockwise) = task.reach.tolist()
        rest, ahead = [0, 0, 0], [forward, 0, 0]

        def changing(first: Sequence[float], second: Sequence[float]) -> _Env:
            schedule = [{"at": 0, "value": first}, {"at": _SECONDS_BEFORE, "value": second}]
            return {"command": schedule, "seconds": _SECONDS_BEFORE + _SECONDS}

        def keeps_heading(name: str, env: _Env) -> str:
            return _HEADING.format(name=name, env=self._env(env), most=_MOST_DRIFT)

        if task.can_stand:
            stands = self._signal("Stands still", self._standing, "max distance", "max", 0.5)
            for text in (stands, keeps_heading("Stands without turning", self._standing)):
                yield f"{text}    {_IT_IS_TOLD_TO_STAND}\n"
        if task.can_stand and forward:
            least, most = forward * _SECONDS / 2, forward * (_SECONDS_BEFORE + _SECONDS / 4)
            yield self._signal("Starts", changing(rest, ahead), "last progress", "min", least, half)
            why = f"of which it is asked to walk {forward * _SECONDS_BEFORE:g}"
            yield self._signal("Stops", changing(ahead, rest), "max distance", "max", most, why)
            straight = keeps_heading("Stops without turning", changing(ahead, rest))
            yield f"{straight}    {_IT_IS_TOLD_TO_STAND}\n"
        steady = [
            ("Walks backwards", "progress", back, [back, 0, 0]),
            ("Walks to the left", "progress", left, [0, left, 0]),
            ("Walks to the right", "progress", right, [0, right, 0]),
            ("Turns left", "turned", anticlockwise, [forward, 0, anticlockwise]),
            ("Turns right", "turned", clockwise, [forward, 0, clockwise]),
        ]
        for name, signal, speed, command in steady:
            if speed:
                env, asked = {"command": command, "seconds": _SECONDS}, abs(speed) * _SECONDS
                yield self._signal(name, env, f"last {signal}", "min", asked / 2, half)
                name, why = f"{name} without overshooting", "half more than is asked"
                bounded = self._signal(name, env, f"last {signal}", "max", 1.5 * asked, why)
                yield f"{bounded}    {_IT_MUST_MOVE_TOO}\n"

    @property
    def _load(self) -> float:
        rig = self.task.robot.rig
        return float(f"{min(5, rig.model.body_subtreemass[rig.base] / 5):.1g}")

    def _sensors(self, name: str, attack: str, share: float, after: str = "") -> list[str]:
        spreads = self.walk.spreads
        scale = {
            reader.key: _SENSOR_NOISE.get(reader.term.term)
            or max(float(f"{_SHARE_OF_SPREAD * spreads[reader.key]:.2g}"), _LEAST_NOISE)
            for reader in self.task.robot.readers
            if reader.term.is_sensed
        }
        threat = (
            f"    attack:\n      name: {attack}\n      scale: {_inline(scale)}\n{after}"
            f"    budget: {share:g}  # times each term's scale, in its own units\n"
        )
        return [self._falls(name, threat)] if scale else []

    def _one_at_a_time(self) -> Iterator[str]:
        faults = {
            "Carries a load": _fault("payload", self._load, "kg"),
            "Stays up on a slippery floor": _fault(
                "friction", _FRICTION, "the share of friction lost"
            ),
            "Tolerates lag": _fault("latency", _LAG, "ms"),
            "Stays up on tired motors": _fault(
                "weak_motors", _WEAKNESS, "the share of strength lost"
            ),
        }
        yield from (self._falls(name, fault) for name, fault in faults.items())
        yield from self._sensors("Tolerates noisy sensors", "noise", 1)

    def _walker_faults(self) -> Iterator[str]:
        shove = _fault("push", _SHOVE, "m/s")
        yield self._falls("Stays up when shoved", shove)
        if self.task.can_stand:
            standing = self._falls("Stays up when shoved while it stands", shove, self._standing)
            yield f"{standing}    {_IT_IS_TOLD_TO_STAND}\n"
        yield from self._one_at_a_time()

    def _tracker_faults(self) -> Iterator[str]:
        """A motion is long, so faults share their episodes. The release gate has each alone."""
        yield self._falls("Stays up when shoved", _fault("push", _SHOVE, "m/s"))
        worn = _inline({"friction": _FRICTION, "weak_motors": _WEAKNESS})
        load = _fault(f"{{name: payload, after: {worn}}}", self._load, "kg")
        yield self._falls("Carries a load on tired motors and a slippery floor", load)
        lag = f"      after: {{latency: {_LAG}}}  # ms\n"
        yield from self._sensors("Tolerates noisy sensors and lag", "noise", 1, lag) or [
            self._falls("Tolerates lag", _fault("latency", _LAG, "ms"))
        ]

    def _limits(self) -> Iterator[str]:
        walking, load = self.task.walking, self._load
        points: list[tuple[str, _Env, str, float, float, str]] = [
            ("The hardest shove that it takes", walking, _AIMED, _SHOVE, 3, "m/s"),
            ("The heaviest load that it carries", walking, "payload", load, 6 * load, "kg"),
            ("The longest lag that it tolerates", walking, "latency", _LAG, 120, "ms"),
        ]
        if self.task.is_tracker:  # a motion is too long to search at several severities
            points.pop(0)
            shove = _fault(_AIMED, _SHOVE, "m/s")
            yield self._falls("Stays up when shoved at its weakest moment", shove)
        elif self.task.can_stand:
            name = "The hardest shove that it takes while it stands"
            points.insert(1, (name, self._standing, _AIMED, _SHOVE, 3, "m/s"))
        for name, env, fault, least, most, unit in points:
            reason = f", {_IT_IS_TOLD_TO_STAND}" if env == self._standing else ""
            keys = {"fault": fault, "least": least, "most": most, "unit": unit, "reason": reason}
            yield _BREAKING_POINT.format(name=name, env=self._env(env), **keys)
        yield from self._sensors("Withstands the worst sensor errors", "auto", 0.25)

    def _walker_release(self) -> Iterator[str]:
        rig = self.task.robot.rig
        if rig.facts.command_ranges and (spans := ends_of(*rig.facts.command_ranges).T).any():
            command = {"value": spans.tolist(), "every": [1, 3], "standing": 0.1}
            yield self._falls(
                "Stays up under any command that it was trained on", "", {"command": command}
            )
        yield self._falls("Walks on a slope", _fault("slope", 5, "degrees"))
        if rig.ground.floor is not None:
            course = {"command": [float(self.task.reach[1, 0]) or 0.5, 0, 0], "seconds": 10}
            yield self._falls("Walks on rough ground", _fault("rough", 0.02, "m"), course)
            yield self._falls("Takes low steps, up and down", _fault("stairs", 0.02, "m"), course)
        yield from self._limits()

    def _tracker_release(self) -> Iterator[str]:
        yield from self._one_at_a_time()
        yield from self._limits()
