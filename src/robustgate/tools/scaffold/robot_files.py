"""Finds a robot's deploy config, policy and scene in the folders that trainers write."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import yaml

from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.commands import changes_of
from robustgate.envs.robot.layouts import config_in, read_deploy

_DEPTHS = ("", "*/", "*/*/", "*/*/*/", "*/*/*/*/")
_CONFIGS = (".yaml", ".yml")
_SPEED, _SLOWEST = 0.5, 0.3


@dataclass(frozen=True)
class RobotFiles:
    policy: Path
    scene: Path
    deploy: Path | None

    def env(self, given: dict[str, object]) -> dict[str, object]:
        """For the victim file, with a command that asks for motion."""
        env: dict[str, object] = {"id": "robot", "scene": str(self.scene)}
        if self.deploy:
            facts = {key: given[key] for key in given.keys() & {"observations"}}
            command = changes_of(read_deploy(self.deploy, facts).facts.command or (_SPEED, 0, 0))[
                0
            ].value
            env |= {"deploy": str(self.deploy), "command": _walking(command)}
        return env | ({} if "max_steps" in given else {"seconds": 10})


def _walking(command: Sequence[float | tuple[float, float]]) -> list[float]:
    """A config that is steered by joystick starts at rest, which a statue would obey."""
    nearest = list(map(_nearest, command, (_SPEED, 0, 0)))
    if isinstance(command[0], tuple) or math.hypot(*nearest) >= _SLOWEST:
        return nearest
    return [_SPEED, *nearest[1:]]


def _nearest(allowed: float | tuple[float, float], wanted: float) -> float:
    return min(max(wanted, allowed[0]), allowed[1]) if isinstance(allowed, tuple) else allowed


def _is_config(path: Path) -> bool:
    if path.suffix.lower() not in _CONFIGS or not path.is_file():
        return False
    with suppress(yaml.YAMLError, ValueError, TypeError):
        return path.stem == "deploy" or config_in(path) is not None
    return path.stem == "deploy"


def _inside(folder: Path, *patterns: str) -> list[Path]:
    """What the first pattern to match anything matches, at the least depth."""
    matches = (sorted(folder.glob(depth + each)) for each in patterns for depth in _DEPTHS)
    return next(filter(None, matches), [])


def _only(found: Iterable[Path], what: str, cure: str) -> Path:
    paths = list(found)
    if len(paths) != 1:
        listed = f" ({', '.join(map(shown, paths[:6]))})" if paths else ""
        raise GateError(f"found {len(paths) or 'no'} {what}{listed}. {cure}")
    return paths[0]


def _named_by(config: Path | None, key: str) -> list[Path]:
    """A path that starts with a {VARIABLE} is sought under each folder above, and then beside."""
    written = config and (config_in(config) or {}).get(key)
    if not (config and written):
        return []
    path = PurePosixPath(re.sub(r"^.*\}/?", "", str(written).replace("\\", "/")))
    places = [*(folder / path for folder in config.parents), config.parent / path.name]
    return [each for each in places if each.is_file()][:1]


def _configs_for(source: Path) -> list[Path]:
    if source.is_dir():
        inside = (each for depth in _DEPTHS for each in sorted(source.glob(f"{depth}*.y*ml")))
        return list(filter(_is_config, inside))
    if source.suffix.lower() in _CONFIGS:
        return [source] * _is_config(source)
    near = [*source.parent.glob("*.y*ml"), *source.parent.glob("params/deploy.yaml")]
    near += source.parent.parent.glob("params/deploy.yaml")
    return list(filter(_is_config, near))


def find_robot(source: Path, scene: Path | None, deploy: Path | None) -> RobotFiles | None:
    """`source` is a folder, a deploy config or a policy. None if nothing says it is a robot's."""
    configs = [deploy] if deploy else _configs_for(source)
    is_bare = (source / "scene.xml").is_file() and any(source.glob("*.onnx"))
    if not (configs or scene or is_bare):
        return None
    cure = "Give one of them in place of the folder, or name it with --set env.deploy=FILE."
    config = _only(configs, "deploy configs", cure) if configs else None
    if config:
        read_deploy(config, {"observations": ["last_action"]})  # a broken one is named first
    folder = source if source.is_dir() else (config or source).parent
    folder = folder.parent if folder.name == "params" else folder
    policies = [source] * (source.is_file() and source != config)
    policies = policies or _named_by(config, "policy_path")
    policies = policies or _inside(folder, "policy.onnx", "*.onnx", "policy*.pt", "*.pt")
    policy = _only(policies, "exported policies", "Give the policy's file in place of the folder.")
    scenes = [scene] if scene else _named_by(config, "xml_path")
    scenes = scenes or _inside(folder, "scene.xml", "scene*.xml", "*.xml")
    return RobotFiles(policy, _only(scenes, "MJCF scenes", "Name one with --scene FILE."), config)
