"""Formats `lewm` and `pldm`, built by stable-worldmodel's own classes."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.formats.weights import load_tensors, plain_names
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import tensors_of

_PACKAGE = "stable_worldmodel"


class Past(NamedTuple):
    """Shaped (episode, step, ...). A belief has one more embedding than actions."""

    embeddings: Tensor
    actions: Tensor


class Jepa(nn.Module):
    """Built on `encode` and `predict`: the library's `rollout` detaches and caches embeddings."""

    def __init__(
        self, model: Any, statistics: Mapping[str, Sequence[float]], size: int | None, repeats: int
    ) -> None:
        super().__init__()
        self.model, self._repeats, self._size = model, repeats, size
        self._history = getattr(model.predictor, "num_frames", 3)
        for name, values in statistics.items():
            self.register_buffer(name, torch.tensor(values))

    def embed(self, images: Tensor) -> Tensor:
        planes = ((images - self.get_buffer("pixel_mean")) / self.get_buffer("pixel_std")).permute(
            0, 3, 1, 2
        )
        if self._size and planes.shape[2:] != (self._size, self._size):
            planes = nn.functional.interpolate(planes, self._size, mode="bilinear", antialias=True)
        return self.model.encode({"pixels": planes[:, None]})["emb"]

    def initial_state(self, batch: int) -> Past:
        nothing = self.get_buffer("action_mean").new_zeros(batch, 0, 0)
        return Past(nothing, nothing)

    def observe(self, observation: Observation, state: Past, noise: Noise) -> Past:
        (images,) = tensors_of(observation)
        return Past(_appended(state.embeddings, self.embed(images)), state.actions)

    def _with_action(self, belief: Past, action: Tensor) -> Past:
        scored = (action - self.get_buffer("action_mean")) / self.get_buffer("action_std")
        encoded = self.model.action_encoder(scored.repeat(1, self._repeats)[:, None])
        return Past(belief.embeddings, _appended(belief.actions, encoded))

    def _latest(self, past: Past) -> Past:
        first = max(past.actions.shape[1] - self._history + 1, 0)
        return Past(past.embeddings[:, first:], past.actions[:, first:])

    def advance(self, belief: Past, action: Tensor) -> Past:
        return self._latest(self._with_action(belief, action))

    def predict(self, belief: Past, action: Tensor, noise: Noise) -> Past:
        past = self._with_action(belief, action)
        imagined, kept = self.model.predict(*past)[:, -1:], self._latest(past)
        return Past(_appended(kept.embeddings, imagined), kept.actions)

    def latent(self, belief: Past) -> Tensor:
        return belief.embeddings[:, -1]


class GoalJepa(Jepa):
    def aim_at(self, image: Path) -> None:
        pixels = torch.tensor(np.asarray(Image.open(image).convert("RGB"))) / 255
        with torch.no_grad():
            self.register_buffer("goal", self.eval().embed(pixels[None])[0])

    def cost(self, belief: Past) -> Tensor:
        return (self.latent(belief) - self.get_buffer("goal")).square().sum(1)


def _appended(past: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([past, newest], 1) if past.shape[1] else newest


@contextmanager
def model_classes() -> Iterator[None]:
    """Makes the models importable where the rest of the package, which needs torchvision and
    more, is not.
    """
    found = find_spec(_PACKAGE)
    if found is None or not found.submodule_search_locations or find_spec("hydra") is None:
        raise GateError("this format needs robustgate's [stable-worldmodel] extra")
    root, stubs = Path(found.submodule_search_locations[0]), {}
    if _PACKAGE not in sys.modules:
        for name, folder in ((_PACKAGE, root), (f"{_PACKAGE}.wm", root / "wm")):
            stubs[name] = ModuleType(name)
            stubs[name].__path__, stubs[name].__spec__ = [str(folder)], found
    sys.modules.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            del sys.modules[name]


def read_model(checkpoint: Path, config: Path) -> Any:
    with model_classes():
        from hydra.utils import instantiate

        model = instantiate(json.loads(config.read_text()))
    model.load_state_dict(plain_names(load_tensors(checkpoint, shown(checkpoint))))
    return model
