"""A candidate replaces the weights and their companions, and never the task."""

import filecmp
import os
from pathlib import Path

from robustgate.core.errors import GateError, shown
from robustgate.core.project import sha256
from robustgate.envs.settings import EnvSpec
from robustgate.formats.base import VictimSpec

_TASK = ("id", "kwargs", "success", "instruction")


def _folder(checkpoint: Path) -> Path:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def is_copy(candidate: Path, checkpoint: Path) -> bool:
    """Two ONNX graphs can be the same bytes, and keep different weights in other files."""
    is_whole = candidate.suffix != ".onnx" or not any(candidate.parent.glob("*data"))
    both_exist = candidate.is_file() and checkpoint.is_file()
    return candidate == checkpoint or (
        is_whole and both_exist and filecmp.cmp(candidate, checkpoint, False)
    )


def counterpart(companion: Path, checkpoint: Path, candidate: Path) -> Path:
    """The file that is to the candidate what `companion` is to the checkpoint."""
    place = Path(
        os.path.normpath(_folder(candidate) / os.path.relpath(companion, _folder(checkpoint)))
    )
    if is_named_after(companion, checkpoint):
        return place.with_name(candidate.stem + companion.name.removeprefix(checkpoint.stem))
    return place


def is_named_after(companion: Path, checkpoint: Path) -> bool:
    return companion.name.startswith(tuple(checkpoint.stem + mark for mark in "._-"))


def own_config(config: Path, checkpoint: Path, candidate: Path, usual: str) -> Path:
    """The candidate's, in the same place or in its trainer's `usual` one. Else `config` itself."""
    places = (counterpart(config, checkpoint, candidate), _folder(candidate) / usual)
    return next((place for place in places if place != config and place.is_file()), config)


def _simulated_steps(env: EnvSpec) -> int | None:
    return env.max_steps and env.max_steps * env.action_repeat


def _names(env: EnvSpec) -> str:
    return ", ".join(wrapper.name.rpartition(":")[2] for wrapper in env.task_wrappers) or "none"


def on_task_of(released: VictimSpec, candidate: VictimSpec) -> VictimSpec:
    """Both are completed, so each holds what its own run's config says of the task."""
    ours, theirs = released.env, candidate.env
    if ours.task_wrappers != theirs.task_wrappers:
        raise GateError(
            f"the candidate's run used other wrappers, or settings of them ({_names(theirs)}), "
            f"than the run that the thresholds were set for ({_names(ours)}), which may make "
            "another task. List the ones to judge under as env.wrappers in the victim's YAML."
        )
    task = {key: getattr(ours, key) for key in _TASK if getattr(ours, key) != getattr(theirs, key)}
    if (steps := _simulated_steps(ours)) != _simulated_steps(theirs):
        task["max_steps"] = steps and max(1, steps // theirs.action_repeat)
    notes = [
        f"the candidate was trained with env.{key} {getattr(theirs, key)}, and is judged with "
        f"{value}, as the checkpoint that it replaces is."
        for key, value in task.items()
    ]
    return candidate.model_copy(update={"env": theirs.model_copy(update=task)}).noting(*notes)


def require_task_declared(declared: VictimSpec, candidate: VictimSpec, cause: GateError) -> None:
    """For when the checkpoint that it replaces is not there to say what the task was."""
    if not (candidate.companions or "config" in candidate.files()):
        return
    ours, theirs = declared.env, candidate.env
    keys = [x for x in (*_TASK, "max_steps") if getattr(ours, x) != getattr(theirs, x)]
    if ours.task_wrappers != theirs.task_wrappers:
        keys.append("wrappers")
    if keys:
        assert candidate.checkpoint is not None
        raise GateError(
            f"the config beside {shown(candidate.checkpoint)} would set the task, and the "
            f"checkpoint that it replaces cannot say what the task was ({cause}). State "
            f"env.{' and env.'.join(keys)} in the victim's YAML."
        )


def with_own_companions(released: VictimSpec, candidate: VictimSpec) -> VictimSpec:
    """Files that the YAML names beside the old checkpoint may belong to it alone."""
    old, new = (path.checkpoint for path in (released, candidate))
    assert old is not None and new is not None
    env, note = candidate.env.for_candidate(old, new)
    if note:
        candidate = candidate.model_copy(update={"env": env}).noting(note)
    old, new = (path if path.is_dir() else path.parent for path in (old, new))
    texts = [x for x in getattr(released, "kwargs", {}).values() if isinstance(x, str | Path)]
    arguments = [Path(os.path.abspath(text)) for text in texts]
    for path in (*arguments, *released.data):
        own = new / path.relative_to(old) if path.is_relative_to(old) else path
        if (
            own == path
            or not (os.path.isfile(path) and own.is_file())
            or sha256(own) == sha256(path)
        ):
            continue
        if path in arguments:
            raise GateError(
                f"`kwargs` gives the factory {shown(path)}, and the candidate has its own "
                f"{shown(own)}. Have the factory find that file beside the checkpoint it is given."
            )
        candidate = candidate.noting(
            f"`data` names {shown(path)}, and the candidate has its own {shown(own)}, which counts "
            "only if the factory finds it beside the checkpoint."
        ).with_companions(own)
    return candidate
