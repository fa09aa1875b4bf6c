"""VecNormalize's statistics, frozen and inside the victim so that gradients pass through them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.formats.weights import unpickled

_EPSILON, _CLIP = 1e-8, 10.0  # Gymnasium's, CleanRL's and VecNormalize's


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


def moments_of(settings: Mapping[str, Any]) -> tuple[dict[str | None, np.ndarray], float, float]:
    """Read a VecNormalize, a RunningMeanStd, or a mapping of the fields of either.

    Returns the `moments`, `limit` and `samples` of `Statistics`.
    """
    moments, samples = {}, 0.0
    running = settings.get("obs_rms", settings) if settings.get("norm_obs", True) else {}
    is_one_array = not isinstance(running.get("mean", {}), dict)
    for key, fields in ({None: running} if is_one_array else running).items():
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
        settings = unpickled(path)
        if missing := {"norm_obs", "epsilon", "clip_obs"} - settings.keys():
            raise KeyError(missing)
        return Statistics(path, *moments_of(settings))
    except Exception as error:  # a damaged pickle can fail in any way
        raise GateError(
            f"{shown(path)} is truncated or is not what VecNormalize.save() writes"
        ) from error
