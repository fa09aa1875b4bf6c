"""Relatives of Dreamer and TD-MPC2 that no format rebuilds, told apart so as to be named.

It reads file names, configs, and the strings in a torch file's pickle, and builds nothing.
"""

import pickletools
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import yaml

from robustgate.config.document import InertLoader
from robustgate.core.errors import GateError, shown

_MOST_BYTES = 2**24
_USUAL_FILES = ("latest.pt", "latest_model.pt", "variables.pkl", "checkpoints/latest.pt")
_BY_STRINGS = {
    "a sheeprl checkpoint": (r"^last_checkpoint$", r"^last_log$"),
    "a multi-task TD-MPC2 checkpoint": (r"\b_Qs\.", r"\b_task_emb\."),
    "an episodic TD-MPC2 checkpoint": (r"\b_Qs\.", r"\b_termination\."),
    "a checkpoint of the first TD-MPC": (r"\b_Q1\.", r"\b_dynamics\.", r"\b_pi\."),
    "a checkpoint of dreamer-torch (DreamerV2) or a fork of it": (r"\bdynamics\._inp_layers\.",),
    "a PyDreamer (DreamerV2) checkpoint": (r"\bwm\.core\.cell\.",),
}
"""A file's strings, one to a line, must match all of the patterns."""


def _strings(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        data = archive.open(names[0]).read(_MOST_BYTES) if names else b""
    found = set()
    with suppress(ValueError):  # it is longer than what was read, or the loader reports the damage
        for _, argument, _ in pickletools.genops(data):
            if isinstance(argument, str):
                found.add(argument)
    return "\n".join(found)


def _config(path: Path) -> dict:
    with suppress(OSError, yaml.YAMLError, ValueError, TypeError):
        if isinstance(config := yaml.load(path.read_bytes(), InertLoader), dict):
            return config
    return {}


def _of_sheeprl(path: Path) -> str | None:
    """A run is `version_N/config.yaml`, with its weights in `version_N/checkpoint/`."""
    if not (path.is_dir() or path.suffix == ".ckpt"):
        return None
    folder = path if path.is_dir() else path.parent
    folders = [folder.parent] if folder.name == "checkpoint" else []
    folders += [path, *sorted(path.glob("version_*"))] if path.is_dir() else []
    for config in (_config(run / "config.yaml") for run in folders):
        if "fabric" in config and isinstance(config.get("algo"), dict):
            return f"a sheeprl run ({config['algo'].get('name')})"
    return None


def _of_file(path: Path) -> str | None:
    if path.name == "variables.pkl":
        is_second = "pred_discount" in _config(path.with_name("config.yaml"))
        return f"a {'DreamerV2' if is_second else 'DreamerV1 or DreamerV2'} run in TensorFlow"
    if not zipfile.is_zipfile(path):
        return None
    with suppress(zipfile.BadZipFile):
        strings = _strings(path)
        for name, patterns in _BY_STRINGS.items():
            if all(re.search(pattern, strings, re.MULTILINE) for pattern in patterns):
                return name
    return None


def refuse_variants(path: Path) -> None:
    """`path` is a checkpoint or a run folder."""
    files = [path / name for name in _USUAL_FILES] if path.is_dir() else [path]
    first = next((file for file in files if file.is_file()), None)
    if name := _of_sheeprl(path) or (first and _of_file(first)):
        raise GateError(
            f"{shown(path)} is {name}, which robustgate cannot rebuild. Load it through its own "
            "code with `format: python`."
        )
