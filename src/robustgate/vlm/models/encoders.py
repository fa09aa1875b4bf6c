"""A surrogate: a vision transformer's features, differentiable in an image of any size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from robustgate.core.errors import GateError, blame
from robustgate.policy.convolutions import speed_up_convolutions
from robustgate.vlm.images import resized
from robustgate.vlm.models.hub import load_strictly, snapshot
from robustgate.vlm.models.settings import Pretrained, Surrogate

_BRANCH_SHARE = 0.6


def _held(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.detach()


def _damp(_layer: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
    branch = output[0] if isinstance(output, tuple) else output
    if branch.requires_grad:
        branch.register_hook(lambda gradient: gradient * _BRANCH_SHARE)


def favour_transfer(vision: nn.Module) -> None:
    """Bend the gradient towards what other models share, and leave the output as it is.

    Attention maps are held constant (Wei et al., "Pay No Attention"), and the gradient through each
    residual branch is damped (Wu et al., the skip gradient method).
    """
    for name, layer in vision.named_modules():
        if name.endswith((".q_proj", ".k_proj")):
            layer.register_forward_hook(_held)
        elif hasattr(layer, "q_proj") or hasattr(layer, "fc2"):
            layer.register_forward_hook(_damp)


@dataclass(frozen=True)
class Features:
    """Of one image."""

    whole: Tensor
    """Of unit length, and in the text's space if the model has one."""
    patches: Tensor
    values: Tensor
    """Each patch's value vector in the last attention layer."""
    attention: Tensor
    """What each patch gets in the middle layer: from the class token, or else from all."""


class Encoder:
    def __init__(self, spec: Pretrained, device: torch.device) -> None:
        from transformers import AutoModel, AutoTokenizer

        folder, self._device = snapshot(spec).folder, device
        self._model = load_strictly(AutoModel, spec, device)
        speed_up_convolutions(self._model)
        self._vision = getattr(self._model, "vision_model", self._model)
        self._layers: list[Any] = [x for x in self._vision.modules() if hasattr(x, "v_proj")]
        config = getattr(self._model.config, "vision_config", self._model.config)
        if not self._layers or not hasattr(config, "patch_size"):
            raise GateError(f"{spec.model} is not a vision transformer like CLIP, SigLIP or DINOv2")
        self.reads_text = hasattr(self._model, "get_text_features")
        with blame(f"cannot load {spec.model}"):
            given = json.loads((folder / "preprocessor_config.json").read_text())
            statistics = [given["image_mean"], given["image_std"]]
            self._tokenizer: Any = self.reads_text and AutoTokenizer.from_pretrained(folder)
        self._mean, self._std = torch.tensor(statistics, device=device)[..., None, None]
        crop = given.get("crop_size") or config.image_size
        size = spec.size if isinstance(spec, Surrogate) else None
        self._size = size or (crop["height"] if isinstance(crop, dict) else crop)
        if self._size % config.patch_size and size:
            raise GateError(f"size: {spec.model} takes a multiple of {config.patch_size} pixels")
        # DINOv2 always fits its position embeddings to the image, and the others when told to.
        is_told = self.reads_text and self._size != config.image_size
        self._options = {"interpolate_pos_encoding": True} if is_told else {}
        self.side, self._heads = self._size // config.patch_size, config.num_attention_heads
        favour_transfer(self._vision)
        self._texts: dict[str, Tensor] = {}
        self._seen: dict[str, Tensor] = {}
        middle = self._layers[len(self._layers) // 2]
        watched = {"query": middle.q_proj, "key": middle.k_proj, "value": self._layers[-1].v_proj}
        for name, layer in watched.items():
            layer.register_forward_hook(partial(self._note, name))

    def _note(self, name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        self._seen[name] = output.float()

    def _run(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        fitted = torch.cat([resized(image, (self._size, self._size)) for image in images])
        pixels = ((fitted - self._mean) / self._std).to(self._model.dtype)
        output = self._vision(pixel_values=pixels, **self._options)
        project = getattr(self._model, "visual_projection", nn.Identity())
        return project(output.pooler_output).float(), output.last_hidden_state

    def embed(self, images: Tensor) -> Tensor:
        """`Features.whole` for a batch, before it is scaled to unit length."""
        return self._run([images])[0]

    def features(self, images: Sequence[Tensor]) -> list[Features]:
        """In one pass, whatever their sizes."""
        (whole, tokens), count = self._run(images), self.side**2
        query, key = (self._by_head(self._seen.pop(name).detach()) for name in ("query", "key"))
        asking = query[:, :, :1] if query.shape[2] > count else query
        attention = (asking @ key.mT / key.shape[3] ** 0.5).softmax(3).mean((1, 2))[:, -count:]
        patches, values = tokens[:, -count:].float(), self._seen.pop("value")[:, -count:]
        return list(map(Features, normalize(whole), patches, values, normalize(attention, 1)))

    def __call__(self, image: Tensor) -> Features:
        return self.features([image])[0]

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self._heads, -1)).transpose(-3, -2)

    @torch.no_grad()
    def text(self, words: str) -> Tensor:
        if words not in self._texts:
            length = self._model.config.text_config.max_position_embeddings
            tokens = self._tokenizer(
                words, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            output = self._model.get_text_features(input_ids=tokens["input_ids"].to(self._device))
            self._texts[words] = normalize(getattr(output, "pooler_output", output).float())[0]
        return self._texts[words]

    def beside_text(self, patches: Tensor) -> Tensor:
        """Each of the last layer's patches, pooled alone, in the text's space."""
        patches = patches.to(self._model.dtype)
        if hasattr(self._vision, "head"):  # SigLIP pools by attention
            return normalize(self._vision.head(patches[:, None]).float())
        return normalize(
            self._model.visual_projection(self._vision.post_layernorm(patches)).float()
        )

    def values_beside_text(self, values: Tensor) -> Tensor:
        """After the values have attended to one another, which sharpens what each one says."""
        heads = self._by_head(values)
        sharpened = (heads @ heads.mT / heads.shape[2] ** 0.5).softmax(2) @ heads
        joined = sharpened.transpose(0, 1).flatten(1).to(self._model.dtype)
        patches = self._layers[-1].out_proj(joined)
        is_siglip = hasattr(self._vision, "head")
        return self.beside_text(self._vision.post_layernorm(patches) if is_siglip else patches)
