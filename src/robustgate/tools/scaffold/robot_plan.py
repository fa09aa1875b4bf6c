"""Walks a robot, and gives its starter gate and what `init` says of it."""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from robustgate.envs.robot.rig import LIMP
from robustgate.envs.robot.simulator import Robot
from robustgate.evaluation.runner import Runner
from robustgate.tools.scaffold.diagnosis import Diagnosis, diagnose
from robustgate.tools.scaffold.portable import as_written, as_yaml, moved
from robustgate.tools.scaffold.robot_gate import RobotGate
from robustgate.tools.scaffold.trial import EPISODES
from robustgate.tools.scaffold.walk import Task, Walk, under

_EPISODES_OF_A_MOTION = 2
_NOTHING_HELPS = """\
None of the {tried} usual mistakes that were tried is the cause on its own{untried}. Check:
  1. Joint order. The policy's is taken to be: {joints}.
     If it is not, list the joints in the policy's order under `env.joints`.
  2. Another scene than the policy was trained for: its joints, armature or torque limits.
  3. The observation: its terms, their order, scales or history. Now {layout}.
  4. The gains, the action's scale, the default pose or the control period.
  5. A normaliser that the export lost."""
_HOLD_THEM = """\
warning: these joints of the scene hang limp, since the policy does not have them: {joints}.
  Its verdicts are about another robot, unless the real one leaves them limp too.
  - If the real robot lacks them, give that robot's scene.
  - If its runner holds them, list them after the policy's under `env.joints` in {file}, and give
    `stiffness`, `damping` and `default_pose` for all. Then name the policy's own under
    `env.action_joints`, and as the `joints` of each term of `observations` that reads joints."""


def try_robot(
    runner: Runner, file: Path, say: Callable[[str], None]
) -> tuple[RobotGate, list[str]]:
    """`file` is the victim file, which need not exist yet."""
    task = Task(cast(Robot, runner.loaded.environment.simulator))
    episodes = _EPISODES_OF_A_MOTION if task.is_tracker else EPISODES
    runner.announce("undisturbed episodes")
    walk = Walk.take(under(runner, task.walking), episodes)
    gate = RobotGate(walk, task, has_max_steps=bool(runner.loaded.spec.env.max_steps))
    remarks = [walk.told, *gate.remarks()]
    if limp := task.robot.rig.idle.get(LIMP):
        remarks.append(_HOLD_THEM.format(joints=", ".join(limp), file=file))
    if not walk.went_well:
        runner.announce("trying the usual mistakes")
        remarks += _advice(diagnose(runner, task, say), task, file)
    return gate, remarks


def _advice(found: Diagnosis, task: Task, file: Path) -> Iterator[str]:
    what = "follow its motion" if task.is_tracker else "walk"
    yield f"warning: the robot cannot {what}, even with no fault, so its gate will fail."
    if not found.cures:
        assert task.robot.layout is not None
        yield _NOTHING_HELPS.format(
            tried=found.tried,
            untried=f", and there was no time for {found.untried} more" if found.untried else "",
            joints=", ".join(task.robot.rig.joints.names),
            layout=task.robot.layout.described,
        )
        return
    (words, keys), walk = found.cures[0]
    yield f"It can with {words}: {walk.told}."
    if others := [words for (words, _), _ in found.cures[1:]]:
        yield f"It also can, but less well, with {'; or with '.join(others)}."
    yield (
        f"Nothing was changed. If its training agrees, put this under `env` in {file}, in place "
        "of any such key:\n"
    )
    yield textwrap.indent(as_yaml(_portable(keys, file.parent)), "  ")


def _portable(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    if motion := keys.get("motion"):
        keys = keys | {"motion": motion | {"file": as_written(Path(motion["file"]), folder)}}
    return dict(moved(keys, folder))
