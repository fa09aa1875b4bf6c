"""A diffusers pipeline, of pixels or of latents, that is sampled by DDIM and can be steered.

Its parts are loaded by classes that are named here, so that no code in its folder can run.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.vlm.images import resized
from robustgate.vlm.models.hub import load_strictly, require_whole, snapshot
from robustgate.vlm.models.settings import Denoiser

_LONGEST_SIDE, _PROMPT_WEIGHT = 256, 5.0
_NETWORKS = {
    "unet": ("UNet2DModel", "UNet2DConditionModel"),
    "vae": ("AutoencoderKL", "VQModel"),
    "vqvae": ("AutoencoderKL", "VQModel"),
    "text_encoder": ("CLIPTextModel",),
}
_OTHER_PARTS = ("scheduler", "tokenizer", "safety_checker", "feature_extractor")
_OTHER_CONDITIONS = (
    *("num_class_embeds", "class_embed_type", "addition_embed_type"),
    *("encoder_hid_dim", "time_cond_proj_dim"),
)


def _unsupported(spec: Denoiser, reason: str) -> GateError:
    return GateError(
        f"cannot run {spec.model}: {reason}. Name a pipeline that is laid out as DDPMPipeline, "
        "LDMPipeline or StableDiffusionPipeline is."
    )


def _classes_of_parts(spec: Denoiser, folder: Path) -> dict[str, str]:
    """Without an index, the folder holds a pixel model alone."""
    file = folder / "model_index.json"
    index = json.loads(file.read_text()) if file.exists() else {"unet": ["", "UNet2DModel"]}
    parts = {key: entry[1] for key, entry in index.items() if isinstance(entry, list) and entry[1]}
    for part, kind in parts.items():
        if part not in _OTHER_PARTS and kind not in _NETWORKS.get(part, ()):
            raise _unsupported(spec, f"its {part} is a {kind}")
    if (parts.get("unet") == "UNet2DConditionModel") != ("text_encoder" in parts):
        raise _unsupported(spec, "it has only one of a conditioned unet and a text encoder")
    return parts


class Diffusion:
    """Images are in [0, 1]. A pixel model's latents are the pixels themselves, in [-1, 1]."""

    def __init__(self, spec: Denoiser, device: torch.device) -> None:
        import diffusers
        from transformers import AutoTokenizer, CLIPTextModel

        self._spec, self._device, folder = spec, device, snapshot(spec).folder

        def place_of(part: str) -> Path:
            return folder / part if (folder / part).is_dir() else folder

        def network(part: str) -> Any:
            model, report = getattr(diffusers, parts[part]).from_pretrained(
                place_of(part),
                use_safetensors=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
            require_whole(report, f"the {part} of {spec.model}")
            return model.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)

        with blame(f"cannot load {spec.model}"):
            parts = _classes_of_parts(spec, folder)
            self._unet = network("unet")
            self._autoencoder = next((network(x) for x in ("vae", "vqvae") if x in parts), None)
            self._reader = None
            if "text_encoder" in parts:
                self._reader = load_strictly(CLIPTextModel, spec, device, "text_encoder").float()
                self._tokenizer: Any = AutoTokenizer.from_pretrained(
                    folder / "tokenizer", trust_remote_code=False
                )
            schedule = diffusers.DDIMScheduler.load_config(place_of("scheduler"))
            if "beta_schedule" not in schedule:
                raise _unsupported(spec, "its scheduler has no beta schedule")
            scheduler = diffusers.DDIMScheduler.from_config(schedule)
        self._predicts, self._kept = scheduler.config.prediction_type, scheduler.alphas_cumprod
        unet, coder = self._unet.config, self._autoencoder and self._autoencoder.config
        if condition := next((key for key in _OTHER_CONDITIONS if unet.get(key)), None):
            raise _unsupported(spec, f"its unet needs the condition that {condition} sets")
        channels = (coder.get("vq_embed_dim") or coder.latent_channels) if coder else 3
        if unet.in_channels != channels:
            raise _unsupported(spec, f"its unet takes {unet.in_channels} channels, not {channels}")
        self._cell = 2 ** (len(coder.block_out_channels) - 1) if coder else 1
        own = int(np.max(unet.sample_size or 0)) * self._cell
        self._longest = spec.size or (own if coder and own else max(_LONGEST_SIDE, own))
        self._dtype = torch.float32 if spec.dtype == "auto" else getattr(torch, spec.dtype)

    def fitted(self, image: Tensor) -> Tensor:
        """At a size that the model can handle. A latent model also needs small images enlarged."""
        scale, cell = self._longest / max(image.shape[2:]), self._cell
        if self._autoencoder is None:
            scale = min(1.0, scale)
        sides = tuple(cell * max(1, round(side * scale / cell)) for side in image.shape[2:])
        return resized(image, sides)

    def encode(self, image: Tensor, noise: Noise) -> Tensor:
        if self._autoencoder is None:
            return 2 * image - 1
        encoded = self._autoencoder.encode(2 * image - 1)
        if "latent_dist" in encoded:
            mean, spread = encoded.latent_dist.mean, encoded.latent_dist.std
            latents = mean + spread * noise.normal(*mean.shape[1:])
        else:
            latents = encoded.latents
        return latents * self._autoencoder.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        """It has gradients, which pass straight through a quantiser."""
        if self._autoencoder is not None:
            unscaled = latents / self._autoencoder.config.scaling_factor
            latents = self._autoencoder.decode(unscaled).sample
        return (latents.clamp(-1, 1) + 1) / 2

    @torch.no_grad()
    def condition(self, caption: str) -> Tensor | None:
        """The states of the empty prompt and of the caption, if the model reads text."""
        if self._reader is None:
            return None
        length = self._reader.config.max_position_embeddings
        tokens = self._tokenizer(
            ["", caption],
            padding="max_length",
            max_length=length,
            truncation=True,
            return_tensors="pt",
        )
        return self._reader(tokens["input_ids"].to(self._device)).last_hidden_state

    def in_range(self, latents: Tensor) -> Tensor:
        return latents.clamp(-1, 1) if self._autoencoder is None else latents

    def times(self, strength: float, steps: int) -> list[int]:
        """Where equal steps begin, from this share of the schedule down to its start."""
        shares, count = np.linspace(strength, 0, steps, endpoint=False), len(self._kept)
        return [min(round(share * count), count - 1) for share in shares]

    def _weights(self, time: int) -> tuple[float, float]:
        """Of the signal and of the noise."""
        kept = float(self._kept[time])
        return kept**0.5, (1 - kept) ** 0.5

    @torch.no_grad()
    def _estimate(self, noisy: Tensor, time: int, condition: Tensor | None) -> Tensor:
        """The clean latents behind noisy ones."""
        (signal, spread), (channels, height, width) = self._weights(time), noisy.shape[1:]
        cell = 2 ** (len(self._unet.config.block_out_channels) - 1)
        padded = pad(noisy, (0, -width % cell, 0, -height % cell), "replicate")
        with torch.autocast(noisy.device.type, self._dtype, self._dtype != torch.float32):
            if condition is None:
                output = self._unet(padded, time).sample.float()
            else:
                both = self._unet(torch.cat([padded, padded]), time, condition).sample.float()
                output = both[:1].lerp(both[1:], _PROMPT_WEIGHT)
        output = output[:, :channels, :height, :width]
        clean = {
            "epsilon": (noisy - spread * output) / signal,
            "v_prediction": signal * noisy - spread * output,
            "sample": output,
        }[self._predicts]
        return self.in_range(clean)

    def resampled(
        self,
        latents: Tensor,
        times: Sequence[int],
        noise: Noise,
        condition: Tensor | None = None,
        steer: Callable[[Tensor], Tensor] = lambda estimate: estimate,
    ) -> Tensor:
        """Noised up to the first time, and brought back with `steer` applied to each estimate."""
        left = noise.normal(*latents.shape[1:])
        for time in times:
            signal, spread = self._weights(time)
            noisy = signal * latents + spread * left
            estimate = self._estimate(noisy, time, condition)
            latents, left = steer(estimate), (noisy - signal * estimate) / spread
        return latents

    def restored(
        self,
        image: Tensor,
        strength: float,
        steps: int,
        noise: Noise,
        steer: Callable[[Tensor], Tensor] = lambda image: image,
    ) -> Tensor:
        """`resampled` for a defense, which gives, steers and gets images."""
        if self._autoencoder is not None or self._reader is not None:
            raise GateError(
                f"a defense needs an unconditional model of pixels, which {self._spec.model} is not"
            )

        def on_latents(estimate: Tensor) -> Tensor:
            return self.encode(steer(self.decode(estimate)), noise)

        latents, times = self.encode(image, noise), self.times(strength, steps)
        return self.decode(self.resampled(latents, times, noise, steer=on_latents))
