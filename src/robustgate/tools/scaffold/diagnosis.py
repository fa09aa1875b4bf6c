"""Finds the usual mistake, if any, that keeps a robot from walking. It changes nothing."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import mujoco
import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.robot.description import HISTORY_ORDERS, JOINT_ORDERS, Description
from robustgate.envs.robot.rig import Rig
from robustgate.envs.robot.scene import load_scene
from robustgate.evaluation.runner import Runner
from robustgate.tools.scaffold.walk import Task, Walk, under

Change = tuple[str, dict[str, Any]]
"""What it is in words, and the keys of `env` that make it."""

_CPU_SECONDS_TO_SCREEN, _SECONDS_OF_A_SCREEN = 40, 4
_FINALISTS, _EPISODES, _EPISODES_OF_A_MOTION = 4, 4, 2
_USUAL_SCALES: dict[str, list[list[float]]] = {
    "base_lin_vel": [[2], [1]],
    "base_ang_vel": [[0.25], [1], [0.2]],
    "joint_vel": [[0.05], [1], [0.1]],
    "joint_vel_rel": [[0.05], [1], [0.1]],
    "velocity_commands": [[2, 2, 0.25], [1]],
    "projected_gravity": [[1], [-1]],
}
"""The first of each is legged-gym's."""
_OTHER_ANGLE = {"joint_pos": "joint_pos_rel", "joint_pos_rel": "joint_pos"}
_PER_JOINT = (
    *("default_pose", "stiffness", "damping", "torque_limit", "spring_limit", "armature"),
    *("action_scale", "action_offset"),
)
_SIDES = {
    "left": "right",
    "Left": "Right",
    "FL": "FR",
    "RL": "RR",
    "HL": "HR",
    "LF": "RF",
    "LH": "RH",
}


@dataclass(frozen=True)
class Diagnosis:
    tried: int
    untried: int
    cures: list[tuple[Change, Walk]]
    """Those under which it does its task, with the highest return first."""


def diagnose(runner: Runner, task: Task, say: Callable[[str], None]) -> Diagnosis:
    """Play one short episode under each change, and then whole ones under the best few."""
    changes = list(_changes(task.robot.rig, runner))
    say(f"trying {len(changes)} usual mistakes, one at a time")
    steps = min(task.robot.steps, round(_SECONDS_OF_A_SCREEN / task.robot.rig.control_dt))
    short = {"seconds": steps * task.robot.rig.control_dt, "max_steps": None}
    started, screened = time.process_time(), []
    for change in changes:
        if time.process_time() - started > _CPU_SECONDS_TO_SCREEN:
            break
        screened.append((change, _walk(runner, task.walking | short | change[1], 1)))
    upright = [(change, walk) for change, walk in screened if walk and not walk.falls]
    episodes = _EPISODES_OF_A_MOTION if task.is_tracker else _EPISODES
    finals = [
        (change, _walk(runner, task.walking | change[1], episodes))
        for change, _ in _best_first(upright)[:_FINALISTS]
    ]
    cures = [(change, walk) for change, walk in finals if walk and walk.went_well]
    return Diagnosis(len(screened), len(changes) - len(screened), _best_first(cures))


def _best_first(walks: list[tuple[Change, Walk]]) -> list[tuple[Change, Walk]]:
    def reward_a_second(entry: tuple[Change, Walk]) -> float:
        return entry[1].mean_return * entry[1].task.robot.rig.control_dt

    return sorted(walks, key=reward_a_second, reverse=True)


def _walk(runner: Runner, keys: dict[str, Any], episodes: int) -> Walk | None:
    """None if the change does not fit the policy or the scene, or the physics diverges."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)  # or it would print, and leave a log file
    try:
        return Walk.take(under(runner, keys), episodes)
    except GateError:
        return None
    finally:
        mujoco.set_mju_user_warning(handler)


def _changes(rig: Rig, runner: Runner) -> Iterator[Change]:
    """The kinds take turns, so that each has its likeliest tried if the time ends."""
    scene = load_scene(runner.loaded.spec.env.scene)  # type: ignore[attr-defined]
    orders = {order: scene.joint_names(order) for order in JOINT_ORDERS}
    facts = rig.facts
    terms = [
        term.model_dump(mode="json", exclude_defaults=True) for term in facts.observations or ()
    ]
    kinds = [
        _of_joints(rig, orders),
        _of_angles(rig, terms),
        _of_action_scale(facts),
        _of_term_scales(terms),
        _of_history(facts, terms),
        _of_steps(rig),
        _of_parts(terms),
        _of_term_order(terms),
    ]
    seen: list[dict[str, Any]] = [_observing(terms)]
    for change in (each for turn in zip_longest(*kinds) for each in turn if each):
        if change[1] not in seen:
            seen.append(change[1])
            yield change


def _observing(terms: Sequence[dict[str, Any]]) -> dict[str, Any]:
    plain = [{k: v for k, v in term.items() if (k, v) != ("scale", [1])} for term in terms]
    return {"observations": [term["term"] if len(term) == 1 else term for term in plain]}


def _edited(terms: list[dict[str, Any]], place: int, **keys: object) -> dict[str, Any]:
    return _observing([term | keys if at == place else term for at, term in enumerate(terms)])


def _mirrored(name: str) -> str:
    other = _SIDES | {right: left for left, right in _SIDES.items()}
    return re.sub("|".join(other), lambda side: other[side[0]], name, count=1)


def _of_joints(rig: Rig, orders: dict[str, list[str]]) -> Iterator[Change]:
    """A list of a value for each joint may be in the policy's true order, or in the wrong one."""
    names = rig.joints.names
    own = {x: [name for name in order if name in names] for x, order in orders.items()}
    tried = {f"in the order `{x}`": order for x, order in own.items()}
    for words, order in [("as given", names), *tried.items()]:
        tried[f"{words}, with left and right swapped"] = list(map(_mirrored, order))
    lists = {key: getattr(rig.facts, key) for key in _PER_JOINT}
    lists = {key: x for key, x in lists.items() if isinstance(x, tuple) and len(x) == len(names)}
    for words, order in tried.items():
        if order != names and sorted(order) == sorted(names):
            yield f"the joints {words}", {"joints": order}
            moved = {key: [x[names.index(name)] for name in order] for key, x in lists.items()}
            if moved := {key: x for key, x in moved.items() if x != list(lists[key])}:
                yield (
                    f"the joints {words}, each with the values it has now",
                    {"joints": order} | moved,
                )
    if motion := rig.facts.motion:
        written = motion.model_dump(mode="json", exclude_defaults=True)
        for each in set(JOINT_ORDERS) - {motion.joints}:
            yield (
                f"the motion's columns in the order `{each}`",
                {"motion": written | {"joints": each}},
            )


def _of_angles(rig: Rig, terms: list[dict[str, Any]]) -> Iterator[Change]:
    for place, term in enumerate(terms):
        if other := _OTHER_ANGLE.get(term["term"]):
            yield f"{other} in place of {term['term']}", _edited(terms, place, term=other)
    if rig.facts.action_offset is None or np.array(rig.facts.action_offset).any():
        yield "actions that are absolute angles", {"action_offset": 0}
    else:
        pose = [float(rig.default_pose[rig.joints.names.index(x)]) for x in rig.drive.names]
        yield "actions that are relative to the default pose", {"action_offset": pose}


def _of_action_scale(facts: Description) -> Iterator[Change]:
    scale = facts.action_scale
    if not isinstance(scale, dict) and scale is not None and not np.ptp(scale):
        for usual in (0.25, 0.5, 1.0):
            if np.any(np.array(scale) != usual):
                yield f"an action scale of {usual:g}", {"action_scale": usual}
        scale = float(np.ravel(scale)[0])
    for factor in (0.5, 2, 0.25, 4):
        if isinstance(scale, dict):
            scaled: object = {joints: factor * value for joints, value in scale.items()}
        else:
            scaled = (factor * np.array(scale)).tolist()
        yield f"the action scale times {factor:g}", {"action_scale": scaled}


def _of_term_scales(terms: list[dict[str, Any]]) -> Iterator[Change]:
    usual = [_USUAL_SCALES.get(term["term"], []) for term in terms]
    yield "no scale on any term", _observing([term | {"scale": [1]} for term in terms])
    yield (
        "legged-gym's scales on the terms",
        _observing([x | {"scale": s[0]} if s else x for x, s in zip(terms, usual, strict=True)]),
    )
    for place, (term, scales) in enumerate(zip(terms, usual, strict=True)):
        for scale in scales or [[1]]:
            words = ", ".join(f"{each:g}" for each in scale)
            yield f"a scale of {words} on {term['term']}", _edited(terms, place, scale=scale)


def _of_history(facts: Description, terms: list[dict[str, Any]]) -> Iterator[Change]:
    for order in HISTORY_ORDERS if any("history" in term for term in terms) else ():
        if order != (facts.history_order or "by_term"):
            yield f"the history in the order `{order}`", {"history_order": order}


def _of_steps(rig: Rig) -> Iterator[Change]:
    for step in (0.002, 0.001, 0.005):
        if not np.isclose(step, rig.model.opt.timestep):
            yield f"a physics step of {1000 * step:g} ms", {"physics_dt": step}
    for period in (0.02, 0.01):
        if not np.isclose(period, rig.control_dt):
            yield f"a control period of {1000 * period:g} ms", {"control_dt": period}


def _of_parts(terms: list[dict[str, Any]]) -> Iterator[Change]:
    for place, term in enumerate(terms):
        if term["term"] == "gait_phase":
            waves = term.get("waves", ["sin", "cos"])[::-1]
            yield "the clock's waves in the other order", _edited(terms, place, waves=waves)
            if len(term.get("legs", ())) > 1:
                by_leg = not term.get("by_leg")
                yield f"`by_leg: {by_leg}` on the clock", _edited(terms, place, by_leg=by_leg)
        for parts in ("xyzw", "wxyz") if term["term"] == "base_quat" else ():
            yield f"the quaternion as {parts}", _edited(terms, place, parts=list(parts))


def _of_term_order(terms: list[dict[str, Any]]) -> Iterator[Change]:
    """Neighbours swapped, and the command anywhere, since trainers put it first, fourth or last."""
    moves = [(place + 1, place) for place in range(len(terms) - 1)]
    commands = [at for at, term in enumerate(terms) if term["term"] == "velocity_commands"]
    for source, target in moves + [(at, to) for at in commands for to in range(len(terms))]:
        moved = list(terms)
        moved.insert(target, moved.pop(source))
        yield f"{terms[source]['term']} as term number {target + 1}", _observing(moved)
    yield "the terms in alphabetical order", _observing(sorted(terms, key=lambda x: x["term"]))
