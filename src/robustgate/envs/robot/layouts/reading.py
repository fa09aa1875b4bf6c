"""What the readers share: the scene's joints by name, and what a reading has left open."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.description import JointOrder
from robustgate.envs.robot.joints import in_order, matches
from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    list_of,
    load_config,
    number,
)
from robustgate.envs.robot.scene import Scene, index_of, named


def _sides(parts: str, sides: Sequence[str] = ("left", "right")) -> list[str]:
    return [f"{side}_{part}" for side in sides for part in parts.split()]


_LEGS, _ARM = ("FR", "FL", "RR", "RL"), "shoulder_pitch shoulder_roll shoulder_yaw elbow"
_WRIST = "wrist_roll wrist_pitch wrist_yaw"
_UNITREE_MOTORS = {
    "quadruped": [*_sides("hip thigh calf", _LEGS), *_sides("(foot|wheel)", _LEGS)],
    "G1": [
        *_sides("hip_pitch hip_roll hip_yaw knee ankle_pitch ankle_roll"),
        *_sides("yaw roll pitch", ["waist"]),
        *_sides(f"{_ARM} {_WRIST}"),
    ],
    "H1": [
        *_sides("hip_roll hip_pitch knee", ["right", "left"]),
        *("torso", *_sides("hip_yaw"), "not_use", *_sides("ankle")),
        *_sides(_ARM, ["right", "left"]),
    ],
    "H1-2": [
        *_sides("hip_yaw hip_pitch hip_roll knee ankle_pitch ankle_roll"),
        *("torso", *_sides(f"{_ARM} {_WRIST}")),
    ],
}
"""Patterns of joints' names, in the order in which Unitree's SDK numbers each robot's motors."""


@dataclass
class Reading:
    path: Path
    written: Mapping[str, Any]
    """The facts that the victim file gives, which replace the reader's."""
    scene: Scene
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Any others that were read."""
    missing: dict[str, str] = field(default_factory=dict)

    def assume(self, key: str, note: str) -> None:
        if key not in self.written:
            self.notes.append(note)

    def lacks_term(self, name: str, why: str = "is none that robustgate computes") -> None:
        self.missing.setdefault(
            "observations",
            f"The term `{name}` {why}, so list the terms. A team's own is written as "
            "`file.py:function`.",
        )

    def also(self, path: Path) -> Section:
        """Read another config, which is empty if there is no such file."""
        if not path.is_file():
            return Section({})
        self.files.append(path)
        return Section(load_config(path), f"{path.name}: ")

    def export(self) -> tuple[Path, Section] | None:
        """Find the one ONNX file of this run whose metadata names its joints."""
        run = self.path.parent.parent if self.path.parent.name == "params" else self.path.parent
        found = []
        for path in (*run.glob("exported/*.onnx"), *run.glob("*.onnx")):
            with suppress(GateError):
                if "joint_names" in load_config(path):
                    found.append(path)
        return (found[0], self.also(found[0])) if len(found) == 1 else None

    def stiffness(self, section: Section, key: str, values: list[float]) -> list[float]:
        if not any(values) and "stiffness" not in self.written:
            raise section.fault(key, "it is 0 for every joint, so no action would move the robot")
        return values

    def in_order(self, order: JointOrder) -> list[str]:
        names = self.scene.joint_names()
        return [names[place] for place in in_order(self.scene, order, "joints")]

    def spelt(self, name: str) -> str | None:
        """Return the scene's name for this joint, if it has one."""
        names = self.scene.joint_names()
        with suppress(GateError):
            return names[index_of(name, "joint", names, "joints")]
        return None

    def named_joints(self, section: Section, key: str, names: Sequence[str]) -> list[str]:
        if (absent := [x for x in names if not self.spelt(x)]) and "joints" not in self.written:
            raise section.fault(
                key,
                f"the scene has no actuated joint {absent[0]}. Give the scene of this robot, or "
                "the scene's names for the policy's joints under `env.joints`.",
            )
        return [self.spelt(name) or name for name in names]

    def has(self, kind: str, name: str) -> bool:
        with suppress(GateError):
            return named(self.scene.model, kind, name, "scene") >= 0
        return False

    def unitree_motors(self) -> dict[int, str]:
        """Return the joint of each motor's number, if the names are those of one Unitree robot."""
        names, found = self.scene.joint_names("bodies"), []
        fingers = [name for name in names if re.search("hand|thumb|index|middle", name)]
        for patterns in _UNITREE_MOTORS.values():
            motors = {x: y for x, each in enumerate(patterns) for y in names if matches(each, y)}
            if {*motors.values(), *fingers} == set(names):
                found.append(motors)
        return found[0] if len(found) == 1 else {}

    def joints_of_motors(self, key: str, motors: Sequence[int]) -> list[str] | None:
        """These number a real robot's motors. Only a scene's own actuators can stand for them."""
        if set(motors) <= (known := self.unitree_motors()).keys():
            return [known[motor] for motor in motors]
        if self.scene.has_motors:
            if "joints" in self.written:
                return None
            return self.in_order(tuple(motors))
        with suppress(GateError):  # it passes only if the result is a trainer's own order
            return self.in_order(tuple(motors))
        self.missing["joints"] = (
            f"`{key}` numbers the robot's motors, and the scene has no actuators to number. Give "
            "the policy's order: the names, `bodies` for mjlab, or `breadth_first` for Isaac Lab."
        )
        return None

    def motion_file(self, section: Section, key: str, *places: Path) -> str | None:
        found = next((str(path) for path in places if path.is_file()), None)
        if found is None and "motion" not in self.written:
            raise section.fault(
                key, f"there is no file {shown(places[0])}. Put it there, or give `env.motion`."
            )
        return found

    def motion_over(self, found: Config | None) -> Config | None:
        """The victim file's motion keeps what the reader knows of how such a file is played."""
        if (given := self.written.get("motion")) is None:
            return found if found and found.get("file") else None
        found = found or {}
        if Path(found.get("file") or given.file).resolve() != given.file.resolve():
            is_alike = Path(found["file"]).suffix == given.file.suffix
            kept = ("anchor", "fps", "stretched", "joints") if is_alike else ("anchor",)
            found = {key: found[key] for key in kept if key in found}
        return found | given.model_dump(mode="json", exclude_unset=True)


def commanded(ranges: Section, turn: str = "ang_vel_z") -> Config:
    """Return the command and its trained ranges, as Isaac Lab and its kin write them."""
    if not ranges.values:
        return {}
    ranges.ignore("heading")
    spans = [ranges.take(axis, list_of(number, 2)) for axis in ("lin_vel_x", "lin_vel_y", turn)]
    return {"command": spans, "command_ranges": spans}
