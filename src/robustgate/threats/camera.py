"""Faults of a camera's image."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import BeforeValidator, StrictStr

from robustgate.core.errors import GateError, unknown
from robustgate.threats.base import PIXELS, SHARE, SIZE, Aimable, Context, Draw, Hooks
from robustgate.threats.sensor import Corruption, Draws
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.envs.sensors import Sensor


def _as_text(name: object) -> object:
    return str(name) if type(name) is int else name


class OfCameras(Aimable):
    """A threat to each of a victim's pictures, with draws of its own, or to a named one."""

    camera: Annotated[StrictStr | None, BeforeValidator(_as_text, int | str | None)] = None
    """A picture's observation key, or the end of that key, or its name under `env.pixels`."""

    @property
    def applicable(self) -> tuple[str, ...]:
        """Stored results are matched by their settings, which name a `camera` only if given."""
        is_named = self.camera is not None or "camera" in self.model_fields_set
        return tuple(key for key in super().applicable if key != "camera" or is_named)

    def pictures(self, context: Context) -> tuple[Sensor, ...]:
        images = context.controller.sensors.images
        if self.camera is None or not images:
            return images
        keys = [str(image.key or "image") for image in images]
        pixels = context.environment and context.environment.spec.pixels
        if self.camera in keys:
            return (images[keys.index(self.camera)],)
        if pixels and len(images) == 1 and self.camera == str(pixels.camera):
            return images
        named = [x for x, key in zip(images, keys, strict=True) if key.endswith(f".{self.camera}")]
        if len(named) != 1:
            raise GateError(f"{self.short_name}.camera: {unknown('picture', self.camera, keys)}")
        return tuple(named)

    def draw_size(self, context: Context | None) -> int | None:
        """A draw has a number for each picture, and is a plain number if there is only one."""
        count = len(self.pictures(context)) if context else 1
        return count if count > 1 else None


class ImageCorruption(OfCameras, Corruption):
    FAMILY: ClassVar[str] = "Camera faults"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("camera",)
    UNIT: ClassVar[str] = SHARE

    def distort(self, images: Tensor, severity: float, draws: Draws) -> Tensor:
        """On (batch, channel, height, width), with values in [0, 1]."""
        raise NotImplementedError

    def corrupt(self, clean: Tensor, context: Context, draws: Draws) -> Tensor:
        rows, pictures = clean.clone(), self.pictures(context)
        for index, picture in enumerate(pictures):
            drawn = {name: x.view(len(x), -1)[:, index] for name, x in draws.each_episode.items()}
            own = replace(draws, each_episode=drawn)
            images = self.distort(picture.planes_of(clean), context.budget, own)
            rows[:, picture.span] = picture.flat(images)
        return rows

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.images import require_images

        require_images(context.controller.sensors, f"the corruption {self.name}")
        self.pictures(context)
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
        return {"side": Draw(-1, 1, self.draw_size(context))}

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
        return dict.fromkeys(("down", "across"), Draw(0, 1, self.draw_size(context)))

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
