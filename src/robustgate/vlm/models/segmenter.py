"""Splits an image into segments with SAM."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from robustgate.vlm.images import resized
from robustgate.vlm.models.hub import load_strictly
from robustgate.vlm.models.settings import Segmenter as SegmenterSpec

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LEAST_QUALITY = 0.7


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
