"""Moves the objects and the robot of a MuJoCo task at the start of an episode.

A start that would put one thing inside another, or solve the task, is not used. The same shift in
another direction, or the opposite pose, takes its place.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, product
from typing import Any
from unittest.mock import patch

import mujoco
import numpy as np

from robustgate.envs import anatomy
from robustgate.envs.model_fields import ModelFields
from robustgate.envs.physics import Misfit, Start

_FREE, _SLIDE, _HINGE = (
    int(getattr(mujoco.mjtJoint, f"mjJNT_{name}")) for name in ("FREE", "SLIDE", "HINGE")
)
_MARKER = re.compile("target|goal", re.IGNORECASE)
_DEEP = 0.003  # m. A body at rest sinks less far into its support.
_OBSERVERS = ("_get_obs", "_get_observation", "get_obs", "get_observation", "_observe", "_obs")
_HOLE_IN_TABLE = re.compile("Sawyer(HandInsert|PickOutOfHole|SweepIntoGoal)")


def _variants(start: Start) -> Iterator[Start]:
    x, y = start.shift
    shifts = dict.fromkeys([(x, y), (-x, -y), (-y, x), (y, -x)] if start.may_turn else [(x, y)])
    pose = np.array(start.pose)
    signs = [1, -1, *(sign * (-1) ** np.arange(len(pose)) for sign in (1, -1))]
    poses = dict.fromkeys(tuple(sign * pose) for sign in signs)
    for shift, own in islice(product(shifts, poses), start.rejected, None):
        yield replace(start, shift=shift, pose=own)


def _overlaps(model: Any, data: Any) -> set[tuple[int, ...]]:
    """Return the pairs of bodies that lie inside each other."""
    data = copy.copy(data)
    mujoco.mj_fwdPosition(model, data)
    deep = data.contact.geom[data.contact.dist < -_DEEP]
    return {tuple(sorted(pair)) for pair in model.geom_bodyid[deep].tolist()}


def _within(values: Any, offsets: Any, low: Any, high: Any) -> np.ndarray:
    """An offset that would pass a limit goes the other way."""
    moved = values + offsets
    return np.where((low <= moved) & (moved <= high), moved, values - offsets).clip(low, high)


def rearrange(model: Any, data: Any, start: Start, task: object = None) -> bool:
    """Change a state that the task has just reset, and return whether any such start fits.

    Positions that `task` keeps as attributes go along with the things that they belong to.
    """
    scene, fields = _Scene(model, data), ModelFields(model)
    edits, qpos, mocap = fields.read(), data.qpos.copy(), data.mocap_pos.copy()
    overlaps, places = _overlaps(model, data), scene.places()
    for variant in _variants(start):
        fits = not any(variant.shift) or scene.shift_objects(np.array([*variant.shift, 0]))
        if variant.pose:
            scene.bend_joints(np.array(variant.pose), overlaps)
        if fits and _overlaps(model, data) <= overlaps:
            mujoco.mj_forward(model, data)
            if task is not None and any(variant.shift):
                _follow(task, places, scene.places())
            return True
        fields.write(edits)
        data.qpos, data.mocap_pos = qpos, mocap
    return False


class _Scene:
    """Tells a model's robot from its objects: the robot is whatever a motor or a mocap drives."""

    def __init__(self, model: Any, data: Any) -> None:
        self._model, self._data = model, data
        motors = anatomy.actuators_of(model).tolist()
        self._joints = sorted({x for motor in motors for x in anatomy.driven_joints(model, motor)})
        is_fixed, roots = anatomy.is_fixed(model), np.arange(model.nbody)
        for body in range(1, model.nbody):  # the first body with a joint on the way to each
            if not is_fixed[parent := model.body_parentid[body]]:
                roots[body] = roots[parent]
        dragged = self._dragged()
        driven = [*dragged, *(x for motor in motors for x in anatomy.driven_bodies(model, motor))]
        self._is_robot = np.isin(roots, roots[driven])
        self._has_mocap = bool(dragged)
        is_root = ~is_fixed & (roots == np.arange(model.nbody))
        self._objects = np.flatnonzero(is_root & ~self._is_robot).tolist()
        self._markers: list[tuple[str, int]] = []
        for body in np.flatnonzero(is_fixed & ~self._is_robot).tolist():
            line = anatomy.lineage(model, body)
            if any(_MARKER.search(model.body(above).name) for above in line[1:]):
                continue
            if _MARKER.search(model.body(body).name):
                self._markers.append(("body", body))
                continue
            for kind in ("geom", "site"):
                for index in np.flatnonzero(getattr(model, f"{kind}_bodyid") == body).tolist():
                    if _MARKER.search(getattr(model, kind)(index).name):
                        self._markers.append((kind, index))

    def _dragged(self) -> list[int]:
        model = self._model
        ties = (int(mujoco.mjtEq.mjEQ_WELD), int(mujoco.mjtEq.mjEQ_CONNECT))
        bodies = []
        for tie in np.flatnonzero(np.isin(model.eq_type, ties)):
            pair = np.array([model.eq_obj1id[tie], model.eq_obj2id[tie]])
            if model.eq_objtype[tie] == int(mujoco.mjtObj.mjOBJ_SITE):
                pair = model.site_bodyid[pair]
            if (model.body_mocapid[pair] >= 0).any():
                bodies += pair.tolist()
        return bodies

    def _posed(self) -> Any:
        data = copy.copy(self._data)
        mujoco.mj_fwdPosition(self._model, data)
        return data

    def places(self) -> np.ndarray:
        """Return where each object and each goal is."""
        data, things = self._posed(), [*(("body", x) for x in self._objects), *self._markers]
        return np.array([getattr(data, kind)(index).xpos for kind, index in things]).reshape(-1, 3)

    def shift_objects(self, shift: np.ndarray) -> bool:
        """Return whether everything stays within its joints' limits and the robot's reach."""
        model, data, posed = self._model, self._data, self._posed()
        if not (self._objects or self._markers):
            raise Misfit("it has no object with a joint, and nothing named target or goal")
        shift, before = self._in_the_robots_plane(shift, posed), self.places()
        for kind, index in self._markers:
            if kind == "body" and model.body_mocapid[index] >= 0:
                data.mocap_pos[model.body_mocapid[index]] += shift
            else:
                self._move(kind, index, shift, posed)
        fits = True
        for body in self._objects:
            left = shift.copy()
            for joint in np.flatnonzero(model.jnt_bodyid == body):
                place, axis = model.jnt_qposadr[joint], posed.xaxis[joint]
                if model.jnt_type[joint] == _FREE:
                    data.qpos[place : place + 3] += left
                    left[:] = 0
                elif model.jnt_type[joint] == _SLIDE and self._slides_freely(body):
                    data.qpos[place] += left @ axis
                    left -= (left @ axis) * axis
                    low, high = model.jnt_range[joint]
                    fits &= not model.jnt_limited[joint] or low <= data.qpos[place] <= high
            self._move("body", body, left, posed)
        return fits and self._in_reach(before, self.places())

    def _slides_freely(self, body: int) -> bool:
        """One slide alone is a drawer or a button, whose position is the task's to set."""
        return bool((self._model.jnt_type[self._model.jnt_bodyid == body] == _SLIDE).sum() > 1)

    def _move(self, kind: str, index: int, shift: np.ndarray, posed: Any) -> None:
        model = self._model
        parent = (model.body_parentid if kind == "body" else getattr(model, f"{kind}_bodyid"))[
            index
        ]
        if shift.any():
            getattr(model, f"{kind}_pos")[index] += shift @ posed.xmat[parent].reshape(3, 3)
            if kind != "body":  # or MuJoCo takes its body's frame, and ignores its own
                getattr(model, f"{kind}_sameframe")[index] = 0

    def _in_the_robots_plane(self, shift: np.ndarray, posed: Any) -> np.ndarray:
        model, motion = self._model, np.zeros((2, 2))
        jacobian = np.zeros((3, model.nv))
        for geom in np.flatnonzero(self._is_robot[model.geom_bodyid]):
            point = posed.geom_xpos[geom] + 0.01  # off any axis
            mujoco.mj_jac(model, posed, jacobian, None, point, model.geom_bodyid[geom])
            motion += jacobian[:2] @ jacobian[:2].T
        (least, most), axes = np.linalg.eigh(motion)
        if least > 1e-9 * most or not most:
            return shift
        axis = np.append(axes[:, 1], 0).round(12)
        return axis * np.copysign(np.linalg.norm(shift), shift @ axis)

    def _in_reach(self, before: np.ndarray, after: np.ndarray) -> bool:
        """An arm reaches as far as its links and its slides are long."""
        model, posed = self._model, self._posed()
        joints = np.flatnonzero(self._is_robot[model.jnt_bodyid])
        slides = joints[np.isin(model.jnt_type[joints], (_FREE, _SLIDE))]
        if not len(joints) or not model.jnt_limited[slides].all():
            return True
        reach = 0.0
        for geom in np.flatnonzero(self._is_robot[model.geom_bodyid]):
            line = anatomy.lineage(model, model.geom_bodyid[geom])
            chain = [*posed.xanchor[np.isin(model.jnt_bodyid, line)], posed.geom_xpos[geom]]
            length = np.linalg.norm(np.diff(chain, axis=0), axis=1).sum()
            reach = max(reach, length + model.geom_rbound[geom])
        reach += np.ptp(model.jnt_range[slides], axis=1).sum()
        _, firsts = np.unique(model.body_rootid[model.jnt_bodyid[joints]], return_index=True)
        shoulders = posed.xanchor[joints[firsts]]
        old, new = (np.linalg.norm(x[:, None] - shoulders, axis=2).min(1) for x in (before, after))
        return bool((new <= np.maximum(old, reach)).all())

    def bend_joints(self, shares: np.ndarray, overlaps: set[tuple[int, ...]]) -> None:
        model, data = self._model, self._data
        if self._has_mocap:
            raise Misfit("a mocap body drags its arm, and would pull the joints back")
        joints = [joint for joint in self._joints if model.jnt_type[joint] in (_HINGE, _SLIDE)]
        if not joints:
            raise Misfit("no motor drives a hinge or a slide")
        is_limited = model.jnt_limited[joints].astype(bool)
        low, high = np.where(is_limited[:, None], model.jnt_range[joints], (-np.inf, np.inf)).T
        endless = np.where(model.jnt_type[joints] == _HINGE, 2 * np.pi, model.stat.extent)
        offsets = np.resize(shares, len(joints)) * np.where(is_limited, high - low, endless) / 2
        places = model.jnt_qposadr[joints]
        data.qpos[places] = _within(data.qpos[places], offsets, low, high)
        if not _overlaps(model, data) <= overlaps:
            self._stand_on_the_ground()

    def _stand_on_the_ground(self) -> None:
        """Lift a base that is free to rise, by as much as a bent leg went into the floor."""
        model, posed = self._model, self._posed()
        is_ground = anatomy.is_fixed(model)[model.geom_bodyid[posed.contact.geom]].any(1)
        depth = -posed.contact.dist[is_ground].min(initial=0)
        for joint in np.flatnonzero(model.jnt_bodyid == anatomy.base_of(model)):
            if model.jnt_type[joint] == _FREE:
                self._data.qpos[model.jnt_qposadr[joint] + 2] += depth
            elif model.jnt_type[joint] == _SLIDE:
                self._data.qpos[model.jnt_qposadr[joint]] += depth * posed.xaxis[joint, 2]


def _follow(task: object, before: np.ndarray, after: np.ndarray) -> None:
    """A task may keep a copy of a goal's position, from which it computes its rule."""
    for name, value in list(vars(task).items()):
        if not (isinstance(value, np.ndarray) and value.shape in ((2,), (3,))):
            continue
        matches = np.flatnonzero(np.isclose(before[:, :2], value[:2], atol=1e-6).all(1))
        if len(matches) and value.dtype.kind == "f" and (value.any() or _MARKER.search(name)):
            moved = value + (after - before)[matches[0], : len(value)]
            setattr(task, name, moved.astype(value.dtype))


def reset_to(env: Any, start: Start, seed: int | None, undo: ExitStack) -> tuple[Any, bool]:
    """Reset a Gymnasium task through its wrappers. Return its observation, and whether it moved.

    Closing `undo` takes back what would outlast the next reset.
    """
    inner, has_moved = env.unwrapped, []
    own_reset = inner.reset
    sawyer = sys.modules.get("metaworld.sawyer_xyz_env")
    move = _reset_sawyer if sawyer and isinstance(inner, sawyer.SawyerXYZEnv) else _reset_any

    def reset(**settings: Any) -> tuple[Any, dict]:
        observation, info, is_moved = move(inner, lambda: own_reset(**settings), start, undo)
        has_moved.append(is_moved)
        return observation, info

    with patch.object(inner, "reset", reset):
        return env.reset(seed=seed)[0], any(has_moved)


def _reset_any(env: Any, reset: Callable, start: Start, undo: ExitStack) -> tuple[Any, dict, bool]:
    from gymnasium.utils.env_checker import data_equivalence

    observation, info = reset()
    methods = (getattr(env, name) for name in _OBSERVERS if callable(getattr(env, name, None)))
    observe = next(methods, None)
    if observe is None or not data_equivalence(observe(), observation):
        raise Misfit(
            "its first observation must be made again after the move. Give the task a method "
            "`_get_obs()` that returns what `reset` does"
        )
    fields, attributes = ModelFields(env.model), dict(vars(env))
    edits = fields.read()
    has_moved = rearrange(env.model, env.data, start, env)
    undo.callback(fields.write, {name: edits[name] for name in fields.changed_since(edits)})
    undo.callback(vars(env).update, {x: y for x, y in attributes.items() if vars(env)[x] is not y})
    return observe(), info, has_moved


def _reset_sawyer(
    env: Any, reset: Callable, start: Start, undo: ExitStack
) -> tuple[Any, dict, bool]:
    """Meta-World's own reset places everything, so that its goal and its rule follow."""
    model, fields = env.model, ModelFields(env.model)
    edits, attributes, chance = fields.read(), dict(vars(env)), env.np_random.bit_generator.state
    draw = env._get_state_rand_vec
    has_hole = any(_HOLE_IN_TABLE.match(kind.__name__) for kind in type(env).__mro__)
    space = env.sawyer_observation_space
    fixed = ("base", "mocap", *(() if has_hole else ("tablelink", "RetainingWall")))
    tops = [x for x in range(1, model.nbody) if not model.body_parentid[x]]
    furniture = [body for body in tops if model.body(body).name not in fixed]

    def attempt(variant: Start) -> tuple[Any, dict]:
        fields.write(edits)
        vars(env).update(attributes)
        env.np_random.bit_generator.state = chance
        shift, low, high = np.array([*variant.shift, 0]), env.mocap_low, env.mocap_high
        model.body_pos[furniture] += shift
        changes: dict[str, Any] = {}
        changes["_get_state_rand_vec"] = lambda: (draw().reshape(-1, 3) + shift).ravel()
        if has_hole:
            changes["goal"] = env.goal + shift
        if variant.pose:
            offsets = np.array(variant.pose[:3]) * (high - low) / 2
            changes["hand_init_pos"] = _within(env.hand_init_pos, offsets, low, high)
        env.sawyer_observation_space = bounds = copy.deepcopy(space)  # each step clips to them
        bounds.low[-3:] += np.minimum(shift, 0) * (not env._partially_observable)
        bounds.high[-3:] += np.maximum(shift, 0) * (not env._partially_observable)
        with patch.multiple(env, **changes):
            return reset()

    undo.callback(vars(env).pop, "sawyer_observation_space", None)
    undo.callback(fields.write, {"body_pos": edits["body_pos"]})
    # The first observation of window-close is stale, and always looks solved.
    looks_solved, overlaps = _is_solved(env, attempt(Start())[0]), _overlaps(model, env.data)
    for variant in _variants(start):
        observation, info = attempt(variant)
        if _overlaps(model, env.data) <= overlaps and _is_solved(env, observation) <= looks_solved:
            return observation, info, True
    return *attempt(Start()), False


def _is_solved(env: Any, observation: np.ndarray) -> bool:
    """Some tasks note what they see while they judge it, so a copy judges."""
    judge = object.__new__(type(env))
    vars(judge).update(vars(env))
    return bool(judge.evaluate_state(observation, np.zeros(4))[1]["success"])
