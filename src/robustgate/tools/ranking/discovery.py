"""Finds the checkpoints among files and runs' folders, and reads each one's step from its name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from robustgate.config.base import is_on_hub, path_from
from robustgate.core.errors import GateError, shown
from robustgate.formats.lerobot.folder import MODEL_FOLDER

MOST_CHECKPOINTS = 1000
_DEEPEST = 4
_TORCH = {".pt", ".pth", ".ckpt"}
_WEIGHTS = {*_TORCH, ".zip", ".onnx", ".safetensors"}
_COMPANION = re.compile(
    r"(?i)(^|[\W_])(vec_?normali[sz]e|normali[sz]er|(obs|ret)_rms|replay_buffer|optimi[sz]er"
    r"|scheduler|rng_state|scaler|stats|statistics)([\W_]|$)"
)
_NUMBER = r"(\d{1,15}(?:\.\d+(?=[km]))?)([km]?)"
_LABELLED = (rf"(?i)(?<!\d){_NUMBER}[-_]?steps", rf"(?i)(?:steps?|iter(?:ation)?)[-_=]?{_NUMBER}")
_NUMBERED = rf"(?i)^(?:(?:checkpoint|ckpt|model|epoch|agent|policy)[-_=]?)?{_NUMBER}$"
# Not a task's version or the number of a run or a seed, as in `Hopper-v4_1` and `seed_3`.
_TRAILING = rf"(?i)(?<!-v\d)(?<!seed)(?<!run)[-_=]{_NUMBER}$"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str
    """Its path, less the folders that all the candidates share."""
    step: int | None


def step_of(path: Path) -> int | None:
    """From its own name, or else from that of a folder such as `checkpoints/000100`."""
    own = path.name if path.is_dir() else path.stem
    tries = [(each, own) for each in (*_LABELLED, _NUMBERED, _TRAILING)]
    tries += [(each, path.parent.name) for each in (*_LABELLED, _NUMBERED)]
    for pattern, name in tries:
        if match := re.search(pattern, name):
            return round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2].lower()])
    return None


def _is_numbered(folder: Path) -> bool:
    return any(re.search(each, folder.name) for each in (*_LABELLED, _NUMBERED))


def _tree(folder: Path, depth: int = 0) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder, with its files."""
    inside = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    yield folder, [each for each in inside if not each.is_dir()]
    for each in inside if depth < _DEEPEST else ():
        # Beside rsl_rl's checkpoints lies an export of one of them, in another format.
        if each.is_dir() and not (each.name == "exported" and any(folder.glob("model_*.pt"))):
            yield from _tree(each, depth + 1)


def _files_in(folder: Path, like: Path) -> Iterator[Path]:
    kinds = {x.suffix for x in like.iterdir()} & _WEIGHTS if like.is_dir() else {like.suffix}
    kinds |= _TORCH if kinds & _TORCH else set()
    for each, files in _tree(folder):
        fitting = [x for x in files if x.suffix in kinds and not _COMPANION.search(x.stem)]
        # One step's folder may hold a critic or a target network too.
        is_one_step = _is_numbered(each) and len(set(map(step_of, fitting))) == 1
        yield from [x for x in fitting if is_one_step and x.name == like.name] or fitting


def _inside(folder: Path, like: Path) -> list[Path]:
    """Folders where the victim's own checkpoint is one, and otherwise files of its kind."""
    if policies := [inner for inner, _ in _tree(folder) if inner.name == MODEL_FOLDER]:
        return policies  # a LeRobot run, however the victim's file names its own checkpoint
    if not like.is_dir():
        return list(_files_in(folder, like))
    numbered = [each for each, _ in _tree(folder) if _is_numbered(each)]
    steps = [x / like.name if (x / like.name).is_dir() else x for x in numbered]
    files = list(_files_in(folder, like))
    return steps or (files if len(files) > 1 else [folder])


def find_checkpoints(given: Sequence[str], like: Path) -> tuple[list[Checkpoint], list[Path]]:
    """In order of step, and the files that were given but only accompany a checkpoint.

    `like` is the checkpoint that they would replace. A missing file is kept, to be named as broken.
    """
    found: dict[Path, Path] = {}
    companions = []
    for text in given:
        path = path_from(Path.cwd(), text)
        path = path if is_on_hub(path) else Path(os.path.abspath(os.path.expanduser(text)))
        if path.is_file() and _COMPANION.search(path.stem):
            companions.append(path)
            continue
        for each in _inside(path, like) if path.is_dir() else [path]:
            # A link such as `last` is no second checkpoint.
            real = each if is_on_hub(each) else Path(os.path.realpath(each))
            found[real] = each if each == real else found.get(real, each)
    if not found:
        raise GateError(f"found no checkpoint like {shown(like)} in {', '.join(given)}")
    if len(found) > MOST_CHECKPOINTS:
        raise GateError(f"found {len(found)} checkpoints, and the limit is {MOST_CHECKPOINTS}")
    return _named(list(found.values())), companions


def _named(paths: list[Path]) -> list[Checkpoint]:
    local = [each.parent for each in paths if not is_on_hub(each)]
    shared = Path(os.path.commonpath(local)) if local else Path()
    checkpoints = [
        Checkpoint(x, (x if is_on_hub(x) else x.relative_to(shared)).as_posix(), step_of(x))
        for x in paths
    ]
    return sorted(checkpoints, key=lambda each: (each.step is None, each.step, each.name))
