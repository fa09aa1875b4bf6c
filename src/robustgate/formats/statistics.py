"""Observation statistics that are kept apart from a network's weights."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.formats.candidates import is_named_after
from robustgate.formats.files import fetched_beside
from robustgate.formats.keys import NormalizedSpec, Statistics
from robustgate.formats.sb3.normaliser import Normaliser, moments_of
from robustgate.formats.weights import load_tensors, unpickled

AnySpec = TypeVar("AnySpec", bound=NormalizedSpec)
ByKey = dict[str | None, nn.Module]
"""Under None for a single array."""

_NAME = re.compile(
    r".*(vec.?norm|obs\w*.?(rms|norm|stat|mean)|normali[sz](er|ation)|norm.?stat|running.?mean).*"
    r"\.(pkl|pickle|np[yz]|pth?|json)",
    re.IGNORECASE,
)
_MOST_BYTES = 2**22


class _InShape(Normaliser):
    def forward(self, observation: Tensor) -> Tensor:
        if observation[0].numel() != len(self.mean):
            raise GateError(
                f"`normalize` has statistics for {len(self.mean)} features, and the observation "
                f"has {observation[0].numel()}"
            )
        return super().forward(observation.flatten(1)).reshape(observation.shape)


def from_saved(saved: Any, name: str) -> ByKey:
    """From a VecNormalize, a RunningMeanStd, or a mapping of the fields of either."""
    try:
        moments, limit, _ = moments_of(saved)
        return {key: _InShape(pair[0], pair[1], limit) for key, pair in moments.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise GateError(
            f"{name} holds no statistics that can be read: a `mean` with a `var` or `std`. "
            "Give them as `normalize: {mean: [...], std: [...]}`."
        ) from error


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        if zipfile.is_zipfile(path):
            return load_tensors(path, shown(path))
        return unpickled(path)
    except Exception as error:  # a damaged file can fail in any way
        raise GateError(f"{shown(path)} is damaged, or holds more than plain arrays") from error


def declared(normalize: Statistics | Path | bool | None) -> ByKey:
    if isinstance(normalize, Path):
        return from_saved(_read(normalize), shown(normalize))
    if not isinstance(normalize, Statistics):
        return {}
    mean, std = np.broadcast_arrays(normalize.mean, normalize.std)
    kind = _InShape if mean.size > 1 else Normaliser  # one number serves every feature
    return {None: kind(mean, std, normalize.clip)}


def _holds_statistics(path: Path) -> bool:
    """Whatever its name. Only a small file is opened."""
    is_small = path.is_file() and path.stat().st_size < _MOST_BYTES
    with suppress(GateError):
        if is_small and path.suffix in (".pkl", ".pickle", ".npz", ".json"):
            return bool(from_saved(_read(path), ""))
    return False


def _beside(checkpoint: Path) -> list[Path]:
    """All that may be this checkpoint's: not those named after another of its kind."""
    folder = checkpoint.parent
    for name in ("vecnormalize.pkl", "vec_normalize.pkl"):
        fetched_beside(checkpoint, name)
    files = sorted(path for path in folder.iterdir() if path != checkpoint)
    found = [path for path in files if _NAME.fullmatch(path.name) or _holds_statistics(path)]
    peers = [path for path in files if path.suffix == checkpoint.suffix and path not in found]

    def is_anothers(file: Path) -> bool:
        owners = [peer for peer in (checkpoint, *peers) if is_named_after(file, peer)]
        return max(owners, key=lambda each: len(each.stem), default=checkpoint) != checkpoint

    # The RL Zoo keeps them in a folder named after the agent's zip.
    agents = [checkpoint, *(path for path in files if path.suffix == ".zip")]
    in_zoo = {agent.with_suffix("") / "vecnormalize.pkl" for agent in agents}
    return [x for x in found if not is_anothers(x)] + sorted(filter(Path.is_file, in_zoo))


def with_statistics_settled(spec: AnySpec) -> AnySpec:
    """A network may have been saved with its normalisation or without, so none is assumed."""
    name, found = shown(spec.checkpoint), _beside(spec.checkpoint)
    if spec.normalize is None and spec.needs_statistics:
        raise GateError(
            f"the statistics under `normalize` are those of another checkpoint, and {name} brings "
            "none of its own. Keep each checkpoint's in a file beside it, and name that file "
            "under `normalize`."
        )
    if spec.normalize is None and found:
        raise GateError(
            f"{shown(found[0])} lies beside {name}, which does not say whether it needs those "
            f"statistics. Set `normalize: {shown(found[0])}` to apply them, or `normalize: false` "
            "if they are inside the network or are another's."
        )
    unused = [path for path in found if spec.normalize not in (path, path.resolve())]
    own = [path for path in unused if is_named_after(path, spec.checkpoint)]
    if (
        own
        and isinstance(spec.normalize, Path)
        and not is_named_after(spec.normalize, spec.checkpoint)
    ):
        raise GateError(
            f"`normalize` names {shown(spec.normalize)}, but {shown(own[0])} is named after "
            f"{name}. Name that one, or move it away."
        )
    return spec.noting(*(f"{path.name}, beside the checkpoint, is not applied." for path in unused))
