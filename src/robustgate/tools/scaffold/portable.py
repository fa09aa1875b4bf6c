"""A victim's keys as its file must give them, with paths from that file's folder."""

import os
from pathlib import Path
from typing import Any

import yaml

from robustgate.config.base import is_on_hub, path_from
from robustgate.formats.base import VictimSpec


def as_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def portable_victim(victim: dict[str, Any], spec: VictimSpec, folder: Path) -> dict[str, Any]:
    """With each path as a victim file in `folder` must give it. `spec` is `victim`, as read."""
    victim = moved(victim, folder)
    for key in spec.files():
        victim[key] = as_written(path_from(Path.cwd(), victim[key]), folder)
    for key, value in spec.env:
        if isinstance(value, Path):
            victim["env"][key] = as_written(value, folder)
    if motion := getattr(spec.env, "motion", None):
        given, file = victim["env"]["motion"], as_written(motion.file, folder)
        victim["env"]["motion"] = given | {"file": file} if isinstance(given, dict) else file
    if spec.data:
        victim["data"] = [as_written(each, folder) for each in spec.data]
    return victim


class _Dumper(yaml.SafeDumper):
    """Writes a list of numbers on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        is_numbers = all(isinstance(each, int | float) for each in sequence)
        return super().represent_sequence(tag, sequence, is_numbers)


def moved(value: object, folder: Path) -> Any:
    """With each `file.py:object` as a victim file in `folder` must name it."""
    if isinstance(value, dict):
        return {key: moved(entry, folder) for key, entry in value.items()}
    if isinstance(value, list):
        return [moved(entry, folder) for entry in value]
    module, _, attribute = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    file = module and path_from(Path.cwd(), f"{module.removesuffix('.py')}.py")
    return f"{as_written(file, folder)}:{attribute}" if file and os.path.isfile(file) else value


def as_written(path: Path, folder: Path) -> str:
    if is_on_hub(path):
        return path.as_posix().replace("hf:/", "hf://", 1)
    return Path(os.path.relpath(path, folder)).as_posix()
