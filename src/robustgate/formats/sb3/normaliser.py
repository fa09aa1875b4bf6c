"""VecNormalize's statistics, frozen and inside the victim so that gradients pass through them."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown

_NUMPY_BUILDERS = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": np.zeros(0).__reduce__()[0],
    "scalar": np.float64(0).__reduce__()[0],
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}


_EPSILON, _CLIP = 1e-8, 10.0  # Gymnasium's, CleanRL's and VecNormalize's


class _Inert(dict):
    """Stands in for any class or function that a pickle names, and only keeps its state."""

    state: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_numpy = module.partition(".")[0] == "numpy"
        return _NUMPY_BUILDERS.get(name, _Inert) if is_numpy else _Inert


class Normaliser(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: np.ndarray, deviation: np.ndarray, limit: float) -> None:
        super().__init__()
        # Float64, as in VecNormalize: a large mean would cancel badly in float32.
        self.register_buffer("mean", torch.tensor(mean.ravel(), dtype=torch.float64))
        self.register_buffer("deviation", torch.tensor(deviation.ravel(), dtype=torch.float64))
        self.limit = limit

    def forward(self, observation: Tensor) -> Tensor:
        return ((observation - self.mean) / self.deviation).clamp(-self.limit, self.limit).float()


@dataclass(frozen=True)
class Statistics:
    file: Path
    moments: dict[str | None, np.ndarray]
    """Mean and deviation, stacked. By key that was normalised, or under None for a single array."""
    limit: float
    samples: float
    """How many observations they were taken over."""


def unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArraysOnly(file).load()


def _fields(saved: object) -> Any:
    """Of an object that was unpickled without its class."""
    return getattr(saved, "state", None) or saved


def moments_of(saved: object) -> tuple[dict[str | None, np.ndarray], float, float]:
    """Read a VecNormalize, a RunningMeanStd, or a mapping of the fields of either.

    Returns the `moments`, `limit` and `samples` of `Statistics`.
    """
    settings, moments, samples = _fields(saved), {}, 0.0
    running = _fields(settings.get("obs_rms", settings)) if settings.get("norm_obs", True) else {}
    is_one_array = not isinstance(running.get("mean", {}), dict)
    for key, part in ({None: running} if is_one_array else running).items():
        fields = _fields(part)
        mean = np.asarray(fields["mean"], float)
        if "var" in fields:
            deviation = np.sqrt(
                np.asarray(fields["var"], float) + settings.get("epsilon", _EPSILON)
            )
        else:
            deviation = np.asarray(fields["std"], float)
        if not (np.isfinite(mean).all() and (deviation > 0).all()):
            raise ValueError("not a mean and a deviation")
        moments[key] = np.stack([mean, deviation.reshape(mean.shape)])
        samples = max(samples, float(np.max(fields.get("count", 0))))
    return moments, float(settings.get("clip_obs", settings.get("clip", _CLIP))), samples


def read_statistics(path: Path) -> Statistics:
    """Read only a whole VecNormalize, whose own settings leave nothing to assume."""
    try:
        settings = unpickled(path).state
        if missing := {"norm_obs", "epsilon", "clip_obs"} - settings.keys():
            raise KeyError(missing)
        return Statistics(path, *moments_of(settings))
    except Exception as error:  # a damaged pickle can fail in any way
        raise GateError(
            f"{shown(path)} is truncated or is not what VecNormalize.save() writes"
        ) from error
