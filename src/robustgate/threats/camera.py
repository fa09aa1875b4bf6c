"""Faults of a camera's image."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from robustgate.threats.base import PIXELS, SHARE, SIZE, Context, Draw, Hooks
from robustgate.threats.sensor import Corruption, Draws

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise


class ImageCorruption(Corruption):
    UNIT: ClassVar[str] = SHARE

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        """On (batch, channel, height, width), with values in [0, 1]."""
        raise NotImplementedError

    def corrupt(self, clean: Tensor, context: Context, draws: Draws) -> Tensor:
        from robustgate.envs.images import map_images

        sensors = context.controller.sensors
        return map_images(
            lambda images: self.distort(images, context.budget, draws), clean, sensors
        )

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.images import require_images

        require_images(context.controller.sensors, f"the corruption {self.name}")
        return super().reset(context, noise)


class Blur(ImageCorruption):
    PHRASE: ClassVar[str] = "with its camera blurred by a sigma of {amount} pixels"
    UNIT: ClassVar[str] = SIZE

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        from robustgate.envs.images import blurred

        return blurred(images, severity)


class Resize(ImageCorruption):
    PHRASE: ClassVar[str] = "with {amount} of its camera's resolution lost"

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        from kornia.geometry import resize

        height, width = images.shape[2:]
        smaller = (max(1, round(height * (1 - severity))), max(1, round(width * (1 - severity))))
        return resize(resize(images, smaller, "area"), (height, width), "bilinear")


class Jitter(ImageCorruption):
    PHRASE: ClassVar[str] = "with its picture shaken by up to {amount}"
    UNIT: ClassVar[str] = PIXELS

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        from robustgate.envs.images import shifted

        return shifted(images, draws.each_step.uniform(2), int(severity))


class Brightness(ImageCorruption):
    PHRASE: ClassVar[str] = "with its picture {amount} brighter or darker"

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"side": Draw(-1, 1)}

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        return images + severity * draws.each_episode["side"].sign()[:, None, None, None]


class Contrast(ImageCorruption):
    PHRASE: ClassVar[str] = "with {amount} of its picture's contrast lost"

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        return images.lerp(images.mean((1, 2, 3), keepdim=True), severity)


class Occlusion(ImageCorruption):
    PHRASE: ClassVar[str] = "with {amount} of its picture covered"

    def draws(self, context: Context) -> Mapping[str, Draw]:
        """The patch's place, as shares of how far it can go."""
        return {"down": Draw(0, 1), "across": Draw(0, 1)}

    def uniform(self, noise: Noise, count: int) -> np.ndarray:
        """Each has a stream of its own, which stored results rest on."""
        return np.hstack([noise.uniform(1).numpy() for _ in range(count)])

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        def covered(length: int, share: Tensor) -> Tensor:
            size = max(1, round(length * math.sqrt(severity)))
            first = (share[:, None] * (length - size + 1)).floor()
            places = draws.each_step.tensor(np.arange(length))
            return (places >= first) & (places < first + size)

        rows = covered(images.shape[2], draws.each_episode["down"])
        columns = covered(images.shape[3], draws.each_episode["across"])
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


class Jpeg(ImageCorruption):
    PHRASE: ClassVar[str] = "with {amount} of JPEG quality lost"

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        from robustgate.envs.images import jpeg_compressed

        return jpeg_compressed(images, max(1, round(100 * (1 - severity))))
