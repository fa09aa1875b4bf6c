"""What a measurement depended on, for the cache, shards, baselines and Ray."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
import torch

from robustgate.core.devices import precision
from robustgate.core.errors import GateError
from robustgate.core.isolation import isolated
from robustgate.core.project import Project, content_digest, digest
from robustgate.core.sources import (
    definitions_digest,
    digest_of,
    files_behind,
    files_of,
    is_ours,
    is_users,
    library_of,
    objects_named_in,
    own_code,
    patches_of,
    variables_named_in,
)
from robustgate.envs.batch import KNOWN_PACKAGES, Environment
from robustgate.envs.traces import Trace, identities
from robustgate.evaluation.canary import Canary
from robustgate.evaluation.store import Store
from robustgate.formats.load import LoadedVictim
from robustgate.policy.behaviour import behaviour_of

_TASK_MODULES = {"dmc": ("dm_control.suite.", "dm_control.rl."), "metaworld": ("metaworld.",)}


@cache
def software() -> list[object]:
    """Our own code, and the name and version of every installed distribution.

    One that was installed from a folder or a repository can change under one version, so its list
    of files and their hashes counts too.
    """
    installed: set[str] = set()
    for folder in filter(os.path.isdir, sys.path):
        for metadata in Path(folder).glob("*.dist-info"):
            installed.add(metadata.name)
            with suppress(OSError):
                if "editable" not in (metadata / "direct_url.json").read_text():
                    installed.add(content_digest(metadata / "RECORD"))
    return [own_code(), sys.version, sorted(installed)]


def _library_task(environment: Environment) -> str:
    """The files of a library's task, which a fork or an edit can change under one version."""
    files = set(filter(Path.is_file, environment.simulator.source_files))
    for prefix in _TASK_MODULES.get(environment.spec.suite, ()):
        for folder in getattr(sys.modules.get(prefix.rstrip(".")), "__path__", ()):
            files |= {file for kind in ("*.py", "*.xml") for file in Path(folder).rglob(kind)}
    return digest_of(files)


def hardware(device: torch.device) -> list[object]:
    processor = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor += [line for line in lines if line.startswith("model name")][:1]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [processor, gpu, precision()]


def code_digest(files: set[Path]) -> str:
    """With the values of the environment variables that the code names."""
    return digest(digest_of(files), variables_named_in(files))


@dataclass(frozen=True)
class Fingerprint:
    settings: str
    files: Mapping[str, str]
    """The SHA-256 of the checkpoint's files, and of those under `data:`."""
    project: str
    """The team's modules that ran before the victim was loaded."""
    code: str
    """The team's modules behind the settings, wherever they lie."""
    task_code: str
    """Only what the environment is built from, and without comments."""
    machine: str
    victim: str
    """Its loaded weights, and its answers to a few observations."""
    features: int
    canary: tuple[Trace, ...]
    """Whole episodes, the victim's and then random ones, for what no list of files can show."""
    outcomes: str
    """All that the victim's episodes of the canary reported."""
    opaque: str = ""
    """A part of the victim or its task that may read what we cannot know, if there is one."""

    @classmethod
    def take(cls, loaded: LoadedVictim, project: Project, canary: Canary, store: Store) -> Self:
        environment, text = loaded.environment, _settings_of(loaded)
        simulator, arguments = environment.simulator, files_in_arguments(loaded)
        # An id that a conftest.py registers names no file, so the classes that it builds are asked.
        built = files_behind(simulator.source_files)
        has_scene = simulator.data_files or any(path.suffix == ".xml" for path in arguments)
        scene = _compiled_scene(environment) if has_scene else None
        unread = [path for path in arguments if not (scene and path.suffix == ".xml")]
        opaque = [*_unknown_code(loaded), *sorted(project.setup_code), *unread]
        env, device = loaded.spec.env, loaded.controller.device
        names = [env.id, [each.name for each in env.task_wrappers], simulator.classes]
        inputs = cls(
            settings=digest(project.relative(text), scene),
            files=loaded.hashes,
            project=code_digest(set(project.setup_code)),
            code=code_digest(code_behind(loaded)),
            task_code=digest(definitions_digest(json.dumps(names), built), _registered(env.id)),
            machine=digest(software(), _library_task(environment), hardware(device)),
            victim=behaviour_of(loaded.controller, loaded.examples),
            features=environment.sensors.size,
            canary=(),
            outcomes="",
            opaque=Path(opaque[0]).name if opaque else "",
        )
        traces, outcomes = canary.play() if opaque else canary.recall(inputs.digest, store)
        return replace(inputs, canary=traces, outcomes=outcomes)

    @cached_property
    def behaviour(self) -> str:
        return digest(self.victim, identities(self.canary))

    @cached_property
    def digest(self) -> str:
        return digest(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        fields = {key: getattr(self, key) for key in self.__dataclass_fields__}
        return fields | {"canary": [each.to_dict() for each in self.canary]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "canary": tuple(map(Trace.from_dict, data["canary"]))})


def undeclared(loaded: LoadedVictim, fingerprint: Fingerprint, condition: str = "") -> str:
    """What keeps a measurement from serving a later run, if anything. `condition` is JSON."""
    if loaded.spec.self_contained:
        return ""
    return fingerprint.opaque or next((Path(name).name for name in objects_named_in(condition)), "")


def patch_in(environment: Environment, project: Project) -> GateError | None:
    """A library's task goes by its name in the reports, so it must be the library's."""
    if not project.setup_code:
        return None
    files = {str(file) for file in environment.simulator.source_files if library_of(file)}
    modules = [
        module
        for name, module in [*sys.modules.items()]
        if name.startswith(_TASK_MODULES.get(environment.spec.suite, ()))
        or getattr(module, "__dict__", {}).get("__file__") in files
    ]
    if patches := list(patches_of(modules, project.setup_code)):
        return GateError(
            f"a conftest.py, plugin or test module has replaced {', '.join(patches)}, so the task "
            f"is no longer {environment.spec.id}. Keep that patch away from the gate's tests. If "
            "the change is meant, make it in a class of your own, and name that under env.id or "
            "env.wrappers."
        )
    return None


def code_behind(loaded: LoadedVictim) -> set[Path]:
    """The team's modules that the victim and its task are built from, and those they import."""
    return files_behind(_source_files(loaded))


def files_in_arguments(loaded: LoadedVictim) -> list[Path]:
    """The files and folders that any `kwargs` name, such as a MuJoCo task's `xml_file`."""

    def paths(value: object) -> Iterator[Path]:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from paths(item)
        elif isinstance(value, str | Path) and os.path.exists(path := os.path.expanduser(value)):
            yield Path(os.path.abspath(path))

    spec = loaded.spec
    holders = (spec, spec.env, _registration(spec.env.id), *spec.env.wrappers, *spec.defense)
    return list(paths([getattr(holder, "kwargs", {}) for holder in holders]))


def _settings_of(loaded: LoadedVictim) -> str:
    return json.dumps(loaded.spec.model_dump(), default=str)


def _source_files(loaded: LoadedVictim) -> Iterator[Path]:
    """Of what the settings and the id's registration name, and of the classes that were built."""
    modules = [name.rpartition(":")[0] for name in objects_named_in(_settings_of(loaded))]
    modules += loaded.spec.env.id.split(":")[:-1]
    if entry := _registration(loaded.spec.env.id):
        for maker in filter(None, (entry.entry_point, entry.vector_entry_point)):
            maker = getattr(maker, "func", maker)  # of a partial
            modules.append(maker.partition(":")[0] if isinstance(maker, str) else maker.__module__)
    if getattr(loaded.spec, "trust", False):  # a pickle names classes that no setting does
        victim = loaded.controller.victim
        for held in (victim, *getattr(victim, "__dict__", {}).values()):
            if isinstance(held, torch.nn.Module):
                modules += [type(layer).__module__ for layer in held.modules()]
    for module in dict.fromkeys(modules):
        file = getattr(sys.modules.get(module), "__file__", None)
        yield from filter(Path.is_file, [*files_of(module), *([Path(file)] if file else [])])
    yield from loaded.environment.simulator.source_files


def has_unknown_code(loaded: LoadedVictim) -> bool:
    return any(_unknown_code(loaded))


def _unknown_code(loaded: LoadedVictim) -> Iterator[Path]:
    """The team's, and that of any library that we do not test against."""
    known = (None, "torch", "envpool", *KNOWN_PACKAGES)
    for file in _source_files(loaded):
        if is_users(file) or not (is_ours(file) or library_of(file) in known):
            yield file
    spec = loaded.spec
    if getattr(spec, "trust", False) and spec.format not in ("onnx", "torchscript", "torch_export"):
        yield spec.checkpoint or Path(spec.format)  # it may call anything as it loads


def _compiled_scene(environment: Environment) -> str | None:
    """The model as MuJoCo built it, which holds whatever its files include, attach or load."""
    with suppress(GateError), isolated(0), closing(environment.simulator.reset([0])) as episodes:
        if physics := episodes.physics(0):
            import mujoco

            saved = np.zeros(mujoco.mj_sizeModel(physics.model), np.uint8)
            mujoco.mj_saveModel(physics.model, None, saved)
            return hashlib.sha256(saved.data).hexdigest()
    return None


def _registration(env_id: str) -> gymnasium.envs.registration.EnvSpec | None:
    return gymnasium.registry.get(env_id.rpartition(":")[2])


def _registered(env_id: str) -> object:
    """What a `gymnasium.register` call, wherever it stands, has set."""
    entry = _registration(env_id)
    plain = (bool, int, float)  # a path or an object may differ from run to run
    kwargs = (
        {x: each for x, each in entry.kwargs.items() if isinstance(each, plain)} if entry else {}
    )
    return entry and [entry.max_episode_steps, kwargs]
