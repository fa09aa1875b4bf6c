"""Finds a robot's deploy config, policy and scene in the folders that trainers write."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from robustgate.config.document import Document
from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.commands import changes_of
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.layouts import (
    configs_among,
    policy_named_in,
    read_deploy,
    require_known,
)

_DEPTH, _MOST_FOLDERS = 8, 5000
_CONFIGS = (".yaml", ".yml")
_POLICIES = ("policy.onnx", "*.onnx", "policy*.pt", "*.jit", "*.pt")
_SPEED, _SLOWEST = 0.5, 0.3


@dataclass(frozen=True)
class RobotFiles:
    policy: Path
    scene: Path
    deploy: Path | None
    notes: tuple[str, ...] = ()
    """Any choice that was made for the user."""

    def env(self, given: dict[str, object]) -> dict[str, object]:
        """For the victim file, with a command that asks for motion."""
        env: dict[str, object] = {"id": "robot", "scene": str(self.scene)}
        if self.deploy:
            from robustgate.envs.robot.scene import load_scene

            keys = {key: given[key] for key in given.keys() & Description.model_fields.keys()}
            written = Document(keys).validate(Description, keys)
            facts = {key: each for key, each in written if each is not None and key != "command"}
            found = read_deploy(self.deploy, facts, load_scene(self.scene)).facts
            env["deploy"] = str(self.deploy)
            if found.motion:
                return env
            env["command"] = _walking(changes_of(found.command or (_SPEED, 0, 0))[0].value)
        return env | ({} if "max_steps" in given else {"seconds": 10})


def _walking(command: Sequence[float | tuple[float, float]]) -> list[float]:
    """A config that is steered by joystick starts at rest, which a statue would obey."""
    nearest = list(map(_nearest, command, (_SPEED, 0, 0)))
    if isinstance(command[0], tuple) or math.hypot(*nearest) >= _SLOWEST:
        return nearest
    return [_SPEED, *nearest[1:]]


def _nearest(allowed: float | tuple[float, float], wanted: float) -> float:
    return min(max(wanted, allowed[0]), allowed[1]) if isinstance(allowed, tuple) else allowed


def _files_in(folder: Path) -> list[Path]:
    """Return them by depth and then by name, without hidden folders and installed packages."""
    files: list[Path] = []
    folders = [folder]
    for each in folders:
        _, inner, names = next(os.walk(each), ("", [], []))
        files += [each / name for name in sorted(names)]
        if len(each.parts) - len(folder.parts) < _DEPTH and len(folders) < _MOST_FOLDERS:
            folders += [each / x for x in sorted(inner) if x[0] != "." and x != "site-packages"]
    return files


def _inside(files: Sequence[Path], *patterns: str) -> list[Path]:
    """What the first pattern to match anything matches, at the least depth."""
    matches = ([path for path in files if fnmatch(path.name, each)] for each in patterns)
    found: list[Path] = next(filter(None, matches), [])
    return [path for path in found if len(path.parts) == len(found[0].parts)]


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(map(shown, paths[:6])) + " and more" * (len(paths) > 6)


def _only(paths: Sequence[Path], what: str, cure: str) -> Path:
    if len(paths) != 1:
        listed = f" ({_listed(paths)})" if paths else ""
        raise GateError(f"found {len(paths) or 'no'} {what}{listed}. {cure}")
    return paths[0]


def _sought(config: Path, written: object) -> list[Path]:
    """A path that starts with a {VARIABLE} is sought under each folder above, and then beside."""
    path = PurePosixPath(re.sub(r"^.*\}/?", "", str(written or "").replace("\\", "/")))
    places = [*(folder / path for folder in config.parents), config.parent / path.name]
    return [each for each in places if each.is_file()][:1]


def _run_of(path: Path) -> Path:
    return path.parent.parent if path.parent.name in ("params", "exported") else path.parent


def _policies_of(config: Path) -> list[Path]:
    if config.suffix.lower() == ".onnx":
        return [config]
    written = policy_named_in(require_known(config)[0])
    return _sought(config, written) or _inside(_files_in(_run_of(config)), *_POLICIES)


def _configs_in(files: Iterable[Path]) -> list[Path]:
    """A deploy.yaml counts even if it is broken, so that its fault is named."""
    texts = [path for path in files if path.suffix.lower() in _CONFIGS]
    known = configs_among(texts)
    return [path for path in texts if path in known or path.stem == "deploy"]


def _configs_for(source: Path, files: Sequence[Path]) -> list[Path]:
    """An ONNX file's metadata serves where there is no config."""
    if source.suffix.lower() in _CONFIGS:
        shipped = source.with_name("deploy.yaml") if source.name == "env.yaml" else source
        return _configs_in(filter(Path.is_file, dict.fromkeys((source, shipped))))
    if source.is_dir():
        exports = (path for path in files if path.suffix.lower() == ".onnx")
        return _configs_in(files) or list(configs_among(exports))
    folders = [source.parent, source.parent / "params"]
    folders += [source.parent.parent / name for name in ("params", "configs", "config")]
    near = _configs_in(path for folder in folders for path in sorted(folder.glob("*.y*ml")))
    names = {x: PurePosixPath(policy_named_in(y)).name for x, y in configs_among(near).items()}
    near = [x for x in near if names.get(x) == source.name] or near
    return near or list(configs_among([source] * (source.suffix.lower() == ".onnx")))


def _scenes_for(folder: Path, config: Path | None) -> list[Path]:
    """The config's own, or one in the folder, or a scene.xml in a folder above it."""
    if config and (named := _sought(config, require_known(config)[0].get("xml_path"))):
        return named
    above = [x / "scene.xml" for x in folder.resolve().parents[:_DEPTH]]
    inside = _inside(_files_in(folder), "scene.xml", "scene*.xml", "*.xml")
    return inside or list(filter(Path.is_file, above))[:1]


def _rank(policy: Path) -> tuple[bool, Path, str, int]:
    """The exporters' usual name comes first, and of numbered checkpoints the last."""
    name = policy.stem.rstrip("0123456789")
    return policy.stem != "policy", policy.parent, name, -int(policy.stem[len(name) :] or 0)


def _chosen(pairs: Sequence[tuple[Path, Path | None]]) -> tuple[Path, Path | None, list[str]]:
    """Of several policies, take the one that comes first by `_rank`."""
    policy, config = min(pairs, key=lambda pair: _rank(pair[0]))
    others = [other for other, _ in pairs if other != policy]
    note = (
        f"there are several policies, and {shown(policy)} was taken. For another "
        f"({_listed(others)}), give its file in place of the folder."
    )
    return policy, config, [note] * bool(others)


def find_robot(source: Path, scene: Path | None, deploy: Path | None) -> RobotFiles | None:
    """`source` is a folder, a deploy config or a policy. None if nothing says it is a robot's."""
    files = _files_in(source) if source.is_dir() else []
    configs = [deploy] if deploy else _configs_for(source, files)
    is_text = source.is_file() and source.suffix.lower() in _CONFIGS
    if is_text:
        is_bare = any((folder / "scene.xml").is_file() for folder in source.parents[:3])
    else:
        is_bare = (source / "scene.xml").is_file() and bool(_inside(files, *_POLICIES))
    if not (configs or scene or is_bare):
        return None
    cure = "Give one of them in place of the folder, or name it with --set env.deploy=FILE."
    if is_text and not deploy:
        configs = [source]  # of no known layout, it is called that below
    pairs: list[tuple[Path, Path | None]]
    if source.is_file() and not is_text:
        pairs = [(source, _only(configs, "deploy configs", cure) if configs else None)]
    else:
        pairs = [(policy, config) for config in configs for policy in _policies_of(config)]
        if not pairs:
            config = _only(configs, "deploy configs", cure) if configs else None
            pairs = [(policy, config) for policy in _inside(files, *_POLICIES)]
    if not pairs:
        raise GateError("found no exported policy. Give its file in place of the folder.")
    policy, config, notes = _chosen(pairs)
    _only([y for x, y in pairs if x == policy and y] or [policy], "deploy configs", cure)
    for unread in () if config else _inside(files, "*.y*ml")[:1]:
        try:
            require_known(unread)
        except GateError as error:
            notes.append(str(error))
    folder = source if source.is_dir() else _run_of(source)
    scenes = [scene] if scene else _scenes_for(folder, config)
    scene = _only(scenes, "MJCF scenes", "Name one with --scene FILE.")
    return RobotFiles(policy, scene, config, tuple(notes))
