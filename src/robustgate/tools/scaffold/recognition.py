"""Tells a checkpoint's format, or lists what an unknown one holds, without running any of it."""

import json
import re
import reprlib
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np
from torch import Tensor

from robustgate.core.errors import GateError, shown
from robustgate.formats.base import Recognised, SavedFile, controller_formats
from robustgate.formats.dreamerv3 import run as dreamerv3
from robustgate.formats.files import require_sound
from robustgate.formats.sb3.zoo import checkpoint_in
from robustgate.formats.variants import refuse_variants
from robustgate.formats.weights import load_tensors

_MOST_LINES, _DEEPEST, _LARGEST_HEADER = 300, 6, 100_000_000
_Keys = tuple[object, ...]


@dataclass(frozen=True)
class Contents:
    lines: list[str]
    """Each on one line and in ASCII, so that no key can break out of a comment."""
    imports: str
    reading: str
    """An expression that reads the file at `checkpoint`."""
    weights: str = "saved"
    """An expression for what looks most like a state dict."""


def _line(keys: _Keys, what: str) -> str:
    return ascii(f"{_expression(keys)}: {what}")[1:-1].replace("\\'", "'")[:200]


def _expression(keys: _Keys) -> str:
    plain = (entry if isinstance(entry, int) else str(entry) for entry in keys)
    return "saved" + "".join(f"[{json.dumps(each)}]" for each in plain)


def _entries(saved: object, keys: _Keys = ()) -> Iterator[tuple[_Keys, object]]:
    """An optimiser's state stays folded, or it would bury the weights."""
    is_folded = len(keys) >= _DEEPEST or any("optim" in str(each).lower() for each in keys[-1:])
    is_list = isinstance(saved, list | tuple) and not all(np.isscalar(each) for each in saved)
    if is_folded or not (is_list or (isinstance(saved, Mapping) and saved)):
        yield keys, saved
        return
    for key, each in saved.items() if isinstance(saved, Mapping) else enumerate(saved):  # type: ignore[arg-type]
        yield from _entries(each, (*keys, key))


def _described(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        kind = ("numpy " if isinstance(value, np.ndarray) else "") + str(value.dtype).removeprefix(
            "torch."
        )
        return f"{kind} {list(value.shape)}"
    return "a mapping, not listed" if isinstance(value, Mapping) else reprlib.repr(value)


def _of_torch(path: Path) -> Contents:
    entries = list(islice(_entries(load_tensors(path, shown(path))), _MOST_LINES + 1))
    holders = [keys[:-1] for keys, each in entries if isinstance(each, Tensor) and each.ndim > 1]
    return Contents(
        [_line(keys, _described(each)) for keys, each in entries],
        "import torch\n",
        'torch.load(checkpoint, map_location="cpu", weights_only=True)',
        _expression(holders[0] if holders else ()),
    )


def _of_safetensors(path: Path) -> Contents:
    """Its header is JSON, so listing it needs no library."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > min(_LARGEST_HEADER, path.stat().st_size):
            raise GateError(f"{shown(path)} is truncated or is not a safetensors file")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    lines = [_line((key,), f"{each['dtype']} {each['shape']}") for key, each in header.items()]
    return Contents(lines, "from safetensors.torch import load_file\n", "load_file(checkpoint)")


def _of_numpy(path: Path) -> Contents:
    if not zipfile.is_zipfile(path):
        raise GateError(f"{shown(path)} is truncated or is not an .npz file")
    with np.load(path, allow_pickle=False) as saved:
        lines = [_line((key,), _described(saved[key])) for key in saved.files[: _MOST_LINES + 1]]
    reading = "{key: torch.tensor(each) for key, each in np.load(checkpoint).items()}"
    return Contents(lines, "import numpy as np\nimport torch\n", reading)


BARE_WEIGHTS = {".safetensors": _of_safetensors, ".npz": _of_numpy}
"""Kinds of file that never say what architecture they are for."""


def contents_of(path: Path) -> Contents:
    found = BARE_WEIGHTS.get(path.suffix.lower(), _of_torch)(path)
    if len(found.lines) > _MOST_LINES:
        found.lines[_MOST_LINES:] = [f"and more, after these {_MOST_LINES}"]
    return found


class _AnyonesFile(SavedFile):
    @cached_property
    def weight_names(self) -> str:
        """A team's own file may keep a label under `model`, where known formats keep weights."""
        try:
            return super().weight_names
        except (TypeError, ValueError):
            return ""


def recognise(path: Path) -> Recognised:
    """Plain weights that no format knows are left to a factory, and so are `python`."""
    require_sound(path)
    formats = controller_formats()
    for name, model in formats.items():
        if model.IS_FOLDER and (found := model.recognise(name, SavedFile(path))):
            return found
    refuse_variants(path)
    if path.is_dir():
        inside = [path / name for name in ("latest.pt", "weights.pt") if (path / name).is_file()]
        if not inside and (run := dreamerv3.recognise(path)):
            return run
        return recognise(inside[0] if inside else checkpoint_in(path))
    file = _AnyonesFile(path)
    for name, model in () if path.suffix.lower() in BARE_WEIGHTS else formats.items():
        if found := model.recognise(name, file):
            # An id that came with the checkpoint may not name code to import.
            is_plain = re.fullmatch(r"[\w/-]+", found.env_id or "")
            return found if is_plain else replace(found, env_id=None)
    return Recognised("python", "weights whose architecture cannot be told from their names", path)


def living_id(env_id: str) -> str:
    """The id, or for one that Gymnasium has retired, the oldest later version that still builds."""
    match = re.fullmatch(r"([\w/-]+)-v(\d+)", env_id)
    if match is None or env_id.startswith(("dmc/", "metaworld/")):
        return env_id
    for version in range(int(match[2]), int(match[2]) + 10):
        spec = gymnasium.registry.get(f"{match[1]}-v{version}")
        # A retired MuJoCo task stays registered, as a function that only raises.
        if spec and not getattr(spec.entry_point, "__name__", "").startswith("_raise"):
            return spec.id
    return env_id
