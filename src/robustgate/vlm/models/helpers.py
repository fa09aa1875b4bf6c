"""The image models that attacks and defenses use: a noise decoder, a denoiser and a segmenter."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from robustgate.core.errors import GateError, blame, shown
from robustgate.core.noise import Noise
from robustgate.vlm.images import resized
from robustgate.vlm.models.hub import load_strictly, snapshot
from robustgate.vlm.models.settings import Denoiser, Surrogate
from robustgate.vlm.models.settings import Segmenter as SegmenterSpec

_WIDTHS, _SEED_SIDE, _CODE = (64, 64, 48, 32, 16), 14, 24
_LONGEST_SIDE = 256
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LEAST_QUALITY = 0.7


def _stage(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return [nn.Upsample(scale_factor=2), convolution, nn.GroupNorm(4, outputs), nn.SiLU()]


class Decoder(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, embedding: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(embedding))
        self.register_buffer("spread", torch.ones(()))
        stages = pairwise(_WIDTHS)
        self.layers = nn.Sequential(
            nn.Linear(embedding, _CODE),
            nn.Linear(_CODE, _WIDTHS[0] * _SEED_SIDE**2),
            nn.Unflatten(1, (_WIDTHS[0], _SEED_SIDE, _SEED_SIDE)),
            *(layer for widths in stages for layer in _stage(*widths)),
            nn.Conv2d(_WIDTHS[-1], 3, 3, padding=1),
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """In units of the budget."""
        return self.layers((embeddings - self.centre) / self.spread).tanh()

    def save(self, path: Path, encoder: str) -> None:
        weights = {name: value.half().contiguous() for name, value in self.state_dict().items()}
        save_file(weights, path, {"encoder": encoder})

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        with blame(f"cannot load the decoder {shown(path)}"):
            weights = load_file(path)
            decoder = cls(len(weights["centre"]))
            decoder.load_state_dict(weights)
        return decoder.to(device).eval().requires_grad_(False)


def encoder_of(path: Path) -> Surrogate:
    """The one whose embeddings the decoder was trained on."""
    with blame(f"cannot load the decoder {shown(path)}"), safe_open(path, "pt") as file:
        return Surrogate.model_validate(file.metadata()["encoder"], context={"folder": path.parent})


class Diffusion:
    """Images go in and out in [0, 1]. Times are shares of the whole schedule."""

    def __init__(self, spec: Denoiser, device: torch.device) -> None:
        from diffusers import DDPMScheduler, UNet2DModel

        folder = snapshot(spec).folder
        unet, schedule = (
            folder / name if (folder / name).is_dir() else folder for name in ("unet", "scheduler")
        )
        with blame(f"cannot load {spec.model}"):
            self._unet = UNet2DModel.from_pretrained(
                unet, use_safetensors=True, low_cpu_mem_usage=False
            )
            scheduler = DDPMScheduler.from_pretrained(schedule)
        self._predicts, self._kept = scheduler.config.prediction_type, scheduler.alphas_cumprod
        if self._unet.config.in_channels != 3:
            raise GateError(f"{spec.model} does not denoise RGB pixels")
        self._longest = spec.size or max(_LONGEST_SIDE, np.max(self._unet.config.sample_size or 0))
        self._dtype = torch.float32 if spec.dtype == "auto" else getattr(torch, spec.dtype)
        self._unet.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)

    def fitted(self, image: Tensor) -> Tensor:
        """No larger than the model can be expected to handle."""
        scale = min(1.0, self._longest / max(image.shape[2:]))
        return resized(image, tuple(max(1, round(side * scale)) for side in image.shape[2:]))

    def _weights(self, time: float) -> tuple[int, float, float]:
        step = min(round(time * len(self._kept)), len(self._kept) - 1)
        kept = float(self._kept[step])
        return step, kept**0.5, (1 - kept) ** 0.5

    def noised(self, image: Tensor, time: float, noise: Noise) -> Tensor:
        _, signal, spread = self._weights(time)
        return signal * (2 * image - 1) + spread * noise.normal(*image.shape[1:])

    @torch.no_grad()
    def estimate(self, noisy: Tensor, time: float) -> Tensor:
        """The clean image behind a noisy one."""
        (step, signal, spread), (height, width) = self._weights(time), noisy.shape[2:]
        cell = 2 ** (len(self._unet.config.block_out_channels) - 1)
        padded = pad(noisy, (0, -width % cell, 0, -height % cell), "replicate")
        with torch.autocast(noisy.device.type, self._dtype, self._dtype != torch.float32):
            output = self._unet(padded, step).sample[:, :3, :height, :width].float()
        clean = {
            "epsilon": (noisy - spread * output) / signal,
            "v_prediction": signal * noisy - spread * output,
            "sample": output,
        }[self._predicts]
        return (clean.clamp(-1, 1) + 1) / 2

    def restored(
        self,
        image: Tensor,
        time: float,
        steps: int,
        noise: Noise,
        steer: Callable[[Tensor], Tensor] = lambda estimate: estimate,
    ) -> Tensor:
        """Noised up to `time`, and brought back by DDIM with `steer` applied to each estimate."""
        noisy = self.noised(image, time, noise)
        for now, after in pairwise(np.linspace(time, 0, steps + 1)):
            estimate = self.estimate(noisy, now)
            (_, signal, spread), (_, next_signal, next_spread) = map(self._weights, (now, after))
            left = (noisy - signal * (2 * estimate - 1)) / spread
            image = steer(estimate)
            noisy = next_signal * (2 * image - 1) + next_spread * left
        return image


class Segmenter:
    def __init__(self, spec: SegmenterSpec, device: torch.device) -> None:
        from transformers import SamModel

        self._model = load_strictly(SamModel, spec, device)
        self._size = spec.size or self._model.config.vision_config.image_size
        self._mean, self._std = torch.tensor([_MEAN, _STD], device=device)[..., None, None]
        if spec.size:
            self._resize(spec.size)

    def _resize(self, size: int) -> None:
        model = self._model
        vision, prompts = model.vision_encoder, model.prompt_encoder
        side = size // model.config.vision_config.patch_size
        places = interpolate(vision.pos_embed.permute(0, 3, 1, 2), (side, side), mode="bicubic")
        vision.pos_embed.data = places.permute(0, 2, 3, 1)
        vision.patch_embed.image_size = (size, size)
        prompts.image_embedding_size, prompts.input_image_size = (side, side), size
        model.config.prompt_encoder_config.image_embedding_size = side

    @torch.no_grad()
    def segments(self, image: Tensor, points: Tensor) -> Tensor:
        """The masks around these (row, column) points that the model trusts, and at least one."""
        height, width = image.shape[2:]
        pixels = (resized(image, (self._size, self._size)) - self._mean) / self._std
        scaled = (points.flip(1) + 0.5) * self._size / points.new_tensor([width, height])
        output = self._model(
            pixel_values=pixels.to(self._model.dtype), input_points=scaled[None, :, None].float()
        )
        quality, masks = output.iou_scores.flatten(), output.pred_masks.flatten(0, 2)
        trusted = quality >= min(_LEAST_QUALITY, quality.max())
        return torch.stack(
            [resized(x[None, None].float(), (height, width))[0, 0] > 0 for x in masks[trusted]]
        )
