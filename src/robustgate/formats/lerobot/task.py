"""Builds a task as LeRobot builds it, and pairs its observation with the policy's features."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from robustgate.config.base import merged
from robustgate.core.errors import GateError, unknown
from robustgate.envs.settings import EnvSpec, env_from
from robustgate.formats.inputs import WHOLE, Wiring, sensors_by_key
from robustgate.formats.lerobot.folder import PolicyFeature, SavedPolicy

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment
    from robustgate.envs.sensors import Sensor

Sources = Mapping[str, Sequence[str]]

TASK = "task"
"""The key under which LeRobot's processors find the instruction."""
_STATE, _IMAGE, _IMAGES = "observation.state", "observation.image", "observation.images."
_GYM_STEPS = {"pusht": 300, "aloha": 400}
_GYM_ID = re.compile(r"(?:gym_\w+:)?gym_(pusht|aloha)/([\w-]+)")
_METAWORLD_CAMERA = re.compile(r"topview|corner[2-4]?|behindGripper|gripperPOV")
_METAWORLD_VIEW = {"camera": "corner2", "camera_position": (0.75, 0.075, 0.7), "flip": "both"}
_HAND = 4
"""Meta-World's state begins with the hand's position and the gripper's opening."""


def trained_task(saved: SavedPolicy) -> str | None:
    """Return the id of the run's task, if it is one task of a simulator that we can build."""
    kind, task = saved.trained_on.get("type"), str(saved.trained_on.get("task"))
    if not re.fullmatch(r"[\w-]+-v\d+", task):
        return None
    if kind == "metaworld":
        return f"metaworld/{task.removeprefix('metaworld-')}"
    return f"gym_{kind}/{task}" if kind in _GYM_STEPS else None


def known_instruction(env_id: str) -> str | None:
    """Return the words that LeRobot's own evaluation gives a policy on this task."""
    if env_id.startswith("metaworld/"):
        table = resources.files("lerobot") / "sim/integrations/metaworld_config.json"
        return json.loads(table.read_text())["TASK_DESCRIPTIONS"].get(env_id.partition("/")[2])
    if match := _GYM_ID.fullmatch(env_id):
        from lerobot.envs.factory import make_env_config

        return make_env_config(match[1], task=match[2]).sim_settings()["kwargs"].get("instruction")
    return None


def completed_task(
    env: EnvSpec, saved: SavedPolicy, wanted: Mapping[str, PolicyFeature], inputs: Sources
) -> tuple[EnvSpec, list[str]]:
    """Return `env` with what the run and the policy's features say, and notes on what was added."""
    given, env_id = env.model_dump(exclude_unset=True), env.id or trained_task(saved)
    if not env_id:
        run = saved.trained_on
        why = f"is {run.get('type')} {run.get('task')}, which is no single task that we can build"
        raise GateError(
            f"the task in the checkpoint's train_config.json {why if run else 'is missing'}. "
            "Set `env.id`."
        )
    own_id = env_id.rpartition(":")[2]
    run = saved.trained_on if own_id == trained_task(saved) else {}
    derived: dict[str, Any] = {}
    if match := _GYM_ID.fullmatch(env_id):
        env_id, derived = f"gym_{match[1]}:{own_id}", _gym_task(match[1], run, wanted)
        if "max_episode_steps" in env.kwargs:
            del derived["max_steps"]
    elif env_id.startswith("metaworld/"):
        derived = _metaworld_task(env, saved, wanted, inputs)
    if saved.reads_language and (words := run.get("instruction") or known_instruction(env_id)):
        derived["instruction"] = words
    added = _added(derived, given) | ({} if env.id else {"id": own_id})
    listed = ", ".join(f"{key}: {json.dumps(value)}" for key, value in added.items())
    notes = [f"From the checkpoint and LeRobot's own settings, env has {listed}."] if added else []
    return env_from(merged(derived, given) | {"id": env_id}), notes


def _added(derived: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    added = {key: value for key, value in derived.items() if key not in given}
    for key in derived:
        if isinstance(given.get(key), Mapping) and (inner := _added(derived[key], given[key])):
            added[key] = inner
    return added


def _picture_size(wanted: Mapping[str, PolicyFeature]) -> tuple[int, ...] | None:
    return next((feature.shape[1:] for feature in wanted.values() if feature.is_image), None)


def _gym_task(
    kind: str, run: Mapping[str, Any], wanted: Mapping[str, PolicyFeature]
) -> dict[str, Any]:
    size = _picture_size(wanted)
    usual = "pixels_agent_pos" if size or kind == "aloha" else "environment_state_agent_pos"
    kwargs: dict[str, Any] = {"obs_type": run.get("obs_type") or usual}
    if size and "pixels" in kwargs["obs_type"]:
        kwargs |= {"observation_height": size[0], "observation_width": size[1]}
    return {"kwargs": kwargs, "max_steps": run.get("episode_length") or _GYM_STEPS[kind]}


def _metaworld_task(
    env: EnvSpec, saved: SavedPolicy, wanted: Mapping[str, PolicyFeature], inputs: Sources
) -> dict[str, Any]:
    pictures = [name for name, feature in wanted.items() if feature.is_image]
    if not pictures:
        return {}
    names = [inputs[name][0] if name in inputs else _names(name, saved)[0] for name in pictures]
    cameras = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
    pixels: dict[str, Any] = {"size": _picture_size(wanted)}
    if env.pixels is None or env.pixels.camera is None:
        if names == [_IMAGE]:
            pixels |= _METAWORLD_VIEW
        elif all(map(_METAWORLD_CAMERA.fullmatch, cameras)):
            pixels["camera"] = cameras
    return {"pixels": pixels, "state": len(pictures) < len(wanted)}


def _names(feature: str, saved: SavedPolicy) -> list[str]:
    """Return what a task may call a feature. Its name in the training data comes first."""
    names = [key for key, renamed in saved.renamed.items() if renamed == feature]
    return names if feature in saved.renamed and names else [*names, feature]


def wanted_inputs(
    saved: SavedPolicy, inputs: Sources, absent: Sequence[str]
) -> tuple[dict[str, PolicyFeature], Sources]:
    """Return the features that the task must supply, and `inputs` under the policy's own names."""
    features = saved.features
    cameras = [name for name, feature in features.items() if feature.is_image]
    for name in absent:
        if name not in cameras:
            raise GateError(f"absent_cameras: {unknown('camera of the policy', name, cameras)}")
    wanted = {name: feature for name, feature in features.items() if name not in absent}
    named: dict[str, Sequence[str]] = {}
    for key, sources in inputs.items():
        name = key if key in wanted else saved.renamed.get(key, key)
        if name not in (*wanted, TASK):
            raise GateError(f"inputs: {unknown('feature of the policy', key, wanted)}")
        if named.setdefault(name, sources) is not sources:
            raise GateError(f"inputs: {name} is given twice, under two of its names")
    return wanted, named


def _by_convention(name: str, feature: PolicyFeature, environment: Environment) -> list[str]:
    """Return the keys that go by this name, in the task itself or in LeRobot's environments."""
    sensors, env = sensors_by_key(environment), environment.spec
    keys = [name, name.removeprefix("observation.")]
    if name == _IMAGE:
        keys += ["pixels", WHOLE]
    elif name.startswith(_IMAGES):
        camera = name.removeprefix(_IMAGES)
        keys += [camera, f"pixels.{camera}", f"image.{camera}"]
        default = "corner2" if env.suite == "metaworld" else None
        if env.pixels and camera == (default if env.pixels.camera is None else env.pixels.camera):
            keys.append("image")
    elif name == _STATE:
        if env.suite == "metaworld" and "state" in sensors and feature.shape == (_HAND,):
            return [f"state[0:{_HAND}]"]
        keys.append("agent_pos")
    found = [key for key in dict.fromkeys(keys) if key in sensors and not sensors[key].is_text]
    return [key for key in found if sensors[key].is_image == feature.is_image]


def _as_feature(sensor: Sensor) -> PolicyFeature:
    shape = sensor.shape
    if not sensor.is_image:
        return PolicyFeature(shape or (1,), False)
    planes = (shape[-1], *shape[:-1]) if sensor.channels_last else shape
    return PolicyFeature(planes, True) if len(planes) == 3 else PolicyFeature(shape, False)


def _offered(environment: Environment) -> str:
    offered = ", ".join(
        f"{key} ({'text' if sensor.is_text else _as_feature(sensor)})"
        for key, sensor in sensors_by_key(environment).items()
    )
    return f"{environment.spec.id} gives {offered}"


def wired(
    saved: SavedPolicy,
    wanted: Mapping[str, PolicyFeature],
    inputs: Sources,
    environment: Environment,
) -> Wiring:
    """Pair each feature with its source under `inputs`, or else with the one key of its name."""
    sources: dict[str, Sequence[str]] = {}
    for name, feature in wanted.items():
        by_name = (_by_convention(alias, feature, environment) for alias in _names(name, saved))
        keys = next(filter(None, by_name), [])
        if name not in inputs and len(keys) != 1:
            example = "KEY" if feature.is_image else '"KEY[FROM:TO]"'
            raise GateError(
                f"the policy reads {name} ({feature}), and {_offered(environment)}. "
                f"{'Several' if keys else 'None'} of these go by that name. Add it to the task, or "
                f"say where it comes from: `inputs: {{{name}: {example}}}`."
                + _if_absent(saved, feature)
            )
        sources[name] = inputs.get(name, keys)
    texts = [key for key, sensor in sensors_by_key(environment).items() if sensor.is_text]
    if TASK in inputs or len(texts) == 1:
        sources[TASK] = inputs.get(TASK, texts)
    elif saved.reads_language:
        cure = "Choose one with `inputs: {task: KEY}`" if texts else "Set `env.instruction`"
        raise GateError(f"the policy reads an instruction, and {_offered(environment)}. {cure}.")
    wiring = Wiring(sources, environment)
    _require_fit(saved, wanted, wiring)
    return wiring


def _if_absent(saved: SavedPolicy, feature: PolicyFeature) -> str:
    if feature.is_image and "empty_cameras" in saved.config:
        return " If the policy was trained without it, list it under `absent_cameras`."
    return ""


def _require_fit(saved: SavedPolicy, wanted: Mapping[str, PolicyFeature], wiring: Wiring) -> None:
    for name, source in wiring.features.items():
        if name == TASK:
            if not source.is_text:
                raise GateError(f"inputs.{TASK} is the instruction, and {source} is no text")
            continue
        given = _as_feature(source.sensor) if source.sensor else PolicyFeature(source.shape, False)
        own = wanted[name]
        is_resized = saved.resizes_pictures and own.is_image and given.is_image
        if source.is_text or (given.shape[0] != own.shape[0] if is_resized else given != own):
            cure = "the size of the task's pictures" if own.is_image else "`inputs`"
            raise GateError(
                f"the policy's {name} is {own}, and the task's {source} is "
                f"{'text' if source.is_text else given}. Correct {cure}."
            )
