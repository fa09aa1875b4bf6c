"""Applies image operations to the pixel parts of flat observations."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.sensors import PIXEL_LEVELS, Sensor, Sensors

ImageOperation = Callable[[Tensor], Tensor]
"""On (batch, channel, height, width), with values in [0, 1]."""


def require_images(sensors: Sensors, what: str) -> None:
    if not sensors.images:
        raise GateError(f"{what} is for pixels, and this victim observes no image (a uint8 array)")


def map_images(operation: ImageOperation, rows: Tensor, sensors: Sensors) -> Tensor:
    def mapped(sensor: Sensor) -> Tensor:
        if not sensor.is_image:
            return rows[:, sensor.span]
        return sensor.flat(operation(sensor.planes_of(rows)))

    return torch.cat([mapped(sensor) for sensor in sensors.parts], 1)


def as_8_bit(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * PIXEL_LEVELS).round() / PIXEL_LEVELS


def blurred(images: Tensor, sigma: float) -> Tensor:
    from kornia.filters import gaussian_blur2d  # slow to import, and most gates never blur

    width = 2 * int(np.ceil(3 * sigma)) + 1
    return gaussian_blur2d(images, width, (sigma, sigma), border_type="replicate")


def shifted(images: Tensor, draws: Tensor, reach: int) -> Tensor:
    """Move each image by up to `reach` whole pixels, given two uniform draws. Edges repeat."""
    offsets = (draws * (2 * reach + 1)).floor().long() - reach
    for axis in (2, 3):
        length = images.shape[axis]
        sources = torch.arange(length, device=images.device) - offsets[:, axis - 2, None]
        shape = (-1, 1, length, 1) if axis == 2 else (-1, 1, 1, length)
        images = images.gather(axis, sources.clamp(0, length - 1).view(shape).expand_as(images))
    return images


def jpeg_compressed(images: Tensor, quality: int) -> Tensor:
    """Through Pillow's real codec, so with no gradient. Planes that are not RGB go one by one."""
    channels = 3 if images.shape[1] % 3 == 0 else 1
    levels = (images.detach().clamp(0, 1) * PIXEL_LEVELS).round().byte().cpu()
    pictures = levels.reshape(-1, channels, *images.shape[2:]).permute(0, 2, 3, 1).squeeze(3)
    decoded = np.stack([_through_jpeg(picture, quality) for picture in pictures.numpy()])
    planes = torch.from_numpy(decoded).reshape(len(decoded), *images.shape[2:], channels)
    return planes.permute(0, 3, 1, 2).reshape(images.shape).to(images.device) / PIXEL_LEVELS


def _through_jpeg(picture: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def square_mask(images: Tensor, side: float, noise: Noise) -> Tensor:
    """A randomly placed patch for each image, whose sides are this share of the image's."""

    def covered(length: int) -> Tensor:
        size = max(1, round(length * side))
        first = (noise.uniform(1) * (length - size + 1)).floor()
        places = torch.arange(length, device=images.device)
        return (places >= first) & (places < first + size)

    rows, columns = map(covered, images.shape[2:])
    return rows[:, None, :, None] & columns[:, None, None, :]
