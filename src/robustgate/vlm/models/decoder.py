"""AnyAttack's generator: CLIP embeds the target, and a decoder turns that into a perturbation.

The layers have the names that they have in the authors' checkpoints, which are read as data.
"""

import zipfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu

from robustgate.core.errors import GateError, blame, shown
from robustgate.formats.weights import load_tensors, plain_names
from robustgate.vlm.models.hub import snapshot
from robustgate.vlm.models.settings import DecoderInput

SIDE = 224
"""Of the image that is embedded, and of the perturbation."""
_WIDTHS, _FIRST_SIDE, _HEADS, _LEAK = (256, 128, 64, 32, 16), 14, 8, 0.2
_TRAINED_ON = {
    "model_type": "clip_vision_model",
    "patch_size": 32,
    "image_size": SIDE,
    "hidden_act": "quick_gelu",  # LAION's ViT-B/32 has the same shapes, and differs in this
}


class _LinearAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys, self.queries = nn.Conv2d(width, width // 4, 1), nn.Conv2d(width, width // 4, 1)
        self.values, self.reprojection = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)

    def forward(self, maps: Tensor) -> Tensor:
        def by_head(layer: nn.Conv2d) -> Tensor:
            # The last block has fewer keys than heads. Each head gets none, and so adds nothing.
            share = layer.out_channels // _HEADS
            return layer(maps)[:, : share * _HEADS].flatten(2).unflatten(1, (_HEADS, share))

        summaries = by_head(self.values) @ by_head(self.keys).softmax(3).mT
        attended = summaries @ by_head(self.queries).softmax(2)
        return maps + self.reprojection(attended.reshape(maps.shape))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.attention = _LinearAttention(width)

    def forward(self, maps: Tensor) -> Tensor:
        hidden = leaky_relu(self.bn1(self.conv1(maps)), _LEAK)
        return leaky_relu(maps + self.attention(self.bn2(self.conv2(hidden))), _LEAK)


class _Doubling(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        return leaky_relu(self.bn(self.conv(interpolate(maps, scale_factor=2))), _LEAK)


class Decoder(nn.Module):
    """From embeddings that are not normalised to changes of pixels in [0, 1], before any clamp."""

    def __init__(self, embedding: int) -> None:
        super().__init__()
        self.embedding = embedding
        start = (_WIDTHS[0], _FIRST_SIDE, _FIRST_SIDE)
        self.fc = nn.Sequential(
            nn.Linear(embedding, _WIDTHS[0] * _FIRST_SIDE**2), nn.Unflatten(1, start)
        )
        self.upsample_blocks = nn.Sequential(_Residual(_WIDTHS[0]))
        for wider, width in pairwise(_WIDTHS):
            self.upsample_blocks.append(_Doubling(wider, width)).append(_Residual(width))
        self.final_conv = nn.Conv2d(_WIDTHS[-1], 3, 3, padding=1)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.final_conv(self.upsample_blocks(self.fc(embeddings)))


def _read_weights(path: Path, name: str) -> dict[str, Tensor]:
    saved = load_tensors(path, name)
    if zipfile.is_zipfile(path):  # torch writes checksums, and does not read them
        with zipfile.ZipFile(path) as archive:
            if entry := archive.testzip():
                raise GateError(f"{name} is damaged: {entry} fails its checksum")
    weights = saved.get("decoder_state_dict", saved) if isinstance(saved, Mapping) else None
    entries = weights.items() if isinstance(weights, Mapping) else ()
    return plain_names({str(key): value for key, value in entries if isinstance(value, Tensor)})


def load_decoder(path: Path, device: torch.device) -> Decoder:
    name = f"the decoder {shown(path)}"
    weights = _read_weights(path, name)
    first = weights.get("fc.0.weight")
    if first is None or first.ndim != 2:
        raise GateError(
            f"{name} is not a checkpoint of AnyAttack. Name one that its authors publish at "
            "github.com/jiamingzhang94/AnyAttack, such as coco_cos.pt."
        )
    decoder = Decoder(first.shape[1])
    shapes = {key: tensor.shape for key, tensor in decoder.state_dict().items()}
    for key in sorted(shapes.keys() | weights.keys()):
        if key not in weights or weights[key].shape != shapes.get(key):
            raise GateError(f"{name} does not have AnyAttack's layers: it differs in {key}")
        if not weights[key].isfinite().all():
            raise GateError(f"{name} is damaged: {key} holds NaN or infinity")
    decoder.load_state_dict(weights)
    return decoder.to(device).eval().requires_grad_(False)


def require_paired(decoder: Decoder, encoder: DecoderInput) -> None:
    """A checkpoint does not name its encoder, but the authors' code trains on only one."""
    from transformers import AutoConfig

    with blame(f"cannot load {encoder.model}"):
        config = AutoConfig.from_pretrained(snapshot(encoder).folder, trust_remote_code=False)
    vision = getattr(config, "vision_config", config)
    expected = [(vision, *pair) for pair in _TRAINED_ON.items()]
    expected += [(config, "model_type", "clip"), (config, "projection_dim", decoder.embedding)]
    for holder, key, value in expected:
        if (found := getattr(holder, key, None)) != value:
            raise GateError(
                f"the decoder was not trained for the encoder {encoder.model}, whose {key} is "
                f"{found}, not {value}. AnyAttack's decoders read OpenAI's CLIP ViT-B/32."
            )
