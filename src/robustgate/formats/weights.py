"""Reads weights as data, and rebuilds plain networks from them. Nothing in a checkpoint runs."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import tensors_of

_WRAPPER_PREFIXES = re.compile(r"(?:(?<=\.)|^)(?:(?:module|_orig_mod)\.)+")
_TRAINING_WORDS = re.compile(
    r"optim|sched|(grad|amp|^)_?scaler|iter|epoch|step|update|episode|frame(s|_count)$|^infos?$|seed|rng"
    r"|loss|^lr$|learning_rate|version|time|reward|return|score|metric|^rnd_|discriminator|teacher"
    r"|^target_critic|^log_alpha$|^amp_"
)
_POLICY_WORDS = re.compile(r"obs|action|skip|repeat|stack")


_NUMPY_BUILDERS = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": np.zeros(0).__reduce__()[0],
    "scalar": np.float64(0).__reduce__()[0],
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}


class _Inert(dict):
    """Stands in for any class or function that a pickle names, and only keeps its fields."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_numpy = module.partition(".")[0] == "numpy"
        return _NUMPY_BUILDERS.get(name, _Inert) if is_numpy else _Inert


def unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArraysOnly(file).load()


# Statistics are saved beside weights as numpy's arrays, which torch alone does not take for data.
_PLAIN_DATA: list[Any] = [
    *(np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhiqefd")),
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")
        for builder in (_NUMPY_BUILDERS["_reconstruct"], _NUMPY_BUILDERS["scalar"])
        for core in ("core", "_core")
        if callable(builder)
    ),
    *(
        (_Inert, f"{module}.RunningMeanStd")
        for module in (
            *("gymnasium.wrappers.utils", "gymnasium.wrappers.normalize", "gym.wrappers.normalize"),
            "stable_baselines3.common.running_mean_std",
        )
    ),
]


def _stand_ins(source: Path | IO[bytes]) -> list[Any]:
    if not (isinstance(source, Path) and zipfile.is_zipfile(source)):
        return []
    return [(_Inert, x) for x in torch.serialization.get_unsafe_globals_in_checkpoint(source)]


def holds_object(saved: object) -> bool:
    """Whether any of it is a stand-in, which lacks whatever its class would have done."""
    if isinstance(saved, Mapping) and not isinstance(saved, _Inert):
        saved = list(saved.values())
    if isinstance(saved, list | tuple):
        return any(map(holds_object, saved))
    return isinstance(saved, _Inert) or saved is _Inert


def _has_plain_weights(saved: object) -> bool:
    entries = saved.items() if isinstance(saved, dict) and not isinstance(saved, _Inert) else ()
    return any(str(key).endswith("_state_dict") and not holds_object(x) for key, x in entries)


def load_tensors(
    source: Path | IO[bytes], name: str, *, objects_beside_weights: bool = False
) -> Any:
    """Objects that may lie beside a state dict are read as stand-ins, so no code of theirs runs."""
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            others = _stand_ins(source) if objects_beside_weights else []
            with torch.serialization.safe_globals(others):
                saved = torch.load(source, map_location="cpu", weights_only=True)
        if others and not _has_plain_weights(saved):
            raise pickle.UnpicklingError
        return saved
    except pickle.UnpicklingError as error:
        raise GateError(
            f"{name} is not a file of plain tensors: it is damaged, or would run code when loaded"
        ) from error
    except Exception as error:  # a damaged file can fail anywhere inside torch
        raise GateError(f"{name} is truncated or is not a PyTorch file") from error


def require_understood(unused: Iterable[object], name: str) -> None:
    """Of the entries saved beside the weights, only what training alone needs may go unread."""
    for key in map(str, unused):
        if _POLICY_WORDS.search(key) or not _TRAINING_WORDS.search(key):
            raise GateError(
                f"{name} has the entry '{key}', which its trainer does not write and the policy "
                "may need. Save it without that, or load it with `format: python`."
            )


def plain_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop what DataParallel and torch.compile add to the names."""
    return {_WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in weights.items()}


class Weights:
    """Hands out a state dict's tensors, and insists that every one is taken."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._left = plain_names(weights)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def under(self, prefix: str) -> list[str]:
        return [name for name in self._left if name.startswith(prefix)]

    def shape(self, name: str) -> torch.Size:
        return self._left[name].shape

    def take(self, name: str) -> nn.Parameter:
        if name not in self._left:
            raise GateError(f"the checkpoint lacks the weights {name}")
        tensor = self._left.pop(name)
        if not torch.isfinite(tensor).all():
            raise GateError(f"the checkpoint's weights {name} hold NaN or infinity")
        return nn.Parameter(tensor.float(), requires_grad=False)

    def linear(self, name: str, *, biased: bool = True) -> nn.Linear:
        weight, bias = self.take(f"{name}.weight"), self.take(f"{name}.bias") if biased else None
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise GateError(f"the weights {name} are not those of a linear layer")
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = weight
        layer.register_parameter("bias", bias)
        return layer

    def convolution(self, name: str, stride: int) -> nn.Conv2d:
        weight, bias = self.take(f"{name}.weight"), self.take(f"{name}.bias")
        outputs, inputs, height, width = weight.shape
        layer = nn.Conv2d(inputs, outputs, (height, width), stride, device="meta")
        layer.weight, layer.bias = weight, bias
        return layer

    def layers(self, prefix: str, activation: type[nn.Module]) -> list[nn.Module]:
        """The linear layers at `prefix`.0, .2 and so on, each followed by the activation."""
        layers: list[nn.Module] = []
        while f"{prefix}.{len(layers)}.weight" in self:
            layers += [self.linear(f"{prefix}.{len(layers)}"), activation()]
        return layers

    def network(self, prefix: str, activation: type[nn.Module]) -> nn.Sequential:
        """As `layers`, with a linear output."""
        layers = self.layers(prefix, activation)
        if not layers:
            raise GateError(f"the checkpoint lacks the weights {prefix}.0.weight")
        return nn.Sequential(*layers[:-1])

    def discard(self, *prefixes: str) -> None:
        self._left = {
            key: tensor for key, tensor in self._left.items() if not key.startswith(prefixes)
        }

    def finish(self) -> None:
        if self._left:
            raise GateError(
                f"the checkpoint has {len(self._left)} weights that this format has no place for, "
                f"such as {', '.join(list(self._left)[:3])}. Load it with `format: python`."
            )


def flat(observation: Observation) -> Tensor:
    (array,) = tensors_of(observation)
    return array.flatten(1)


def require_one_array(environment: Environment) -> None:
    if len(environment.sensors.parts) > 1 and not environment.sensors.joined:
        raise GateError("the environment gives a dict; set env.flatten to the order of its keys")
