"""The loop behind every gradient attack. It takes a batch of scenes through each surrogate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from robustgate.core.noise import Noise
from robustgate.threats.ball import Ball, Limits
from robustgate.vlm.attacks.outcome import AttackInputs, Attempt
from robustgate.vlm.models.encoders import Encoder, Features

_LEAST_AREA = 0.3
_MOMENTUM = 0.9


@dataclass(frozen=True)
class Window:
    """In shares of the height and the width."""

    top: float = 0.0
    left: float = 0.0
    height: float = 1.0
    width: float = 1.0

    def of_image(self, image: Tensor) -> Tensor:
        rows, columns = image.shape[2:]
        top, left = int(self.top * rows), int(self.left * columns)
        bottom, right = top + round(self.height * rows), left + round(self.width * columns)
        return image[:, :, top:bottom, left:right]

    def of_patches(self, patches: Tensor) -> Tensor:
        """From a row for each patch of the whole image, a row for each patch of the crop."""
        side = round(len(patches) ** 0.5)
        steps = (torch.arange(side, device=patches.device) + 0.5) / side
        places = torch.cartesian_prod(
            self.top + self.height * steps, self.left + self.width * steps
        )
        grid, points = patches.reshape(1, side, side, -1), 2 * places.flip(1)[None, None] - 1
        found = grid_sample(grid.permute(0, 3, 1, 2), points, "bilinear", "border", False)
        return found[0, :, 0].T.reshape(patches.shape)


WHOLE = Window()


def random_window(noise: Noise, around: tuple[float, float] | None = None) -> Window:
    """It holds the place `around`."""
    area, aspect, *draws = noise.uniform(4)[0].tolist()
    side, stretch = (_LEAST_AREA + (1 - _LEAST_AREA) * area) ** 0.5, (4 / 3) ** (aspect - 0.5)
    lengths, starts = [min(1.0, side * stretch), min(1.0, side / stretch)], []
    for axis, (length, draw) in enumerate(zip(lengths, draws, strict=True)):
        lowest, highest = 0.0, 1 - length
        if around:
            lowest, highest = max(0.0, around[axis] - length), min(highest, around[axis])
        starts.append(lowest + draw * (highest - lowest))
    return Window(*starts, *lengths)


FeatureLoss = Callable[[Sequence[Features], Window], list[Tensor]]
"""From what each surrogate sees in a window of the image to its number, which should be high."""


@dataclass(frozen=True)
class Ascent:
    """What an attack climbs in one scene."""

    inputs: AttackInputs
    encoders: Sequence[Encoder]
    loss: FeatureLoss
    """With no state and nothing random, since the audit compares images on it."""
    steer: FeatureLoss | None = None
    """What the steps follow, where that is another loss."""
    weigh: Callable[[Tensor], Tensor] = torch.ones_like
    """From the surrogates' losses to their weights."""
    watch: Callable[[Tensor], None] = lambda image: None
    """Is shown the image before each step."""
    region: Tensor | None = None
    around: tuple[float, float] | None = None
    """A place that every crop holds."""

    def on_whole(self, image: Tensor) -> Tensor:
        return mean(self.loss([encoder(image) for encoder in self.encoders], WHOLE))


def ball_around(image: Tensor, budget: float, region: Tensor | None = None) -> Ball:
    """Of whole 8-bit levels, and of none outside the region."""
    free = torch.ones_like(image, dtype=torch.bool) if region is None else region.expand_as(image)
    radius = free.flatten() * (math.floor(budget * 255 + 1e-4) / 255)
    ends, everywhere = torch.zeros_like(radius), torch.ones_like(radius, dtype=torch.bool)
    return Limits("linf", radius, ends, ends + 1, everywhere, "all").around(image.flatten(1))


def _unit(gradient: Tensor) -> Tensor:
    return gradient / gradient.abs().mean().clamp(min=1e-30)


def _directions(ascents: Sequence[Ascent], images: Sequence[Tensor]) -> list[Tensor]:
    """On one draw of the crops, and of the defense if the attacker knows it.

    The gradient at the defense's output stands for that at its input, which is BPDA.
    Each surrogate's gradient is scaled to one size first, or the steepest would steer alone.
    """
    windows = [random_window(ascent.inputs.noise, ascent.around) for ascent in ascents]
    seen = [
        x.inputs.defended(image).detach().requires_grad_()
        for x, image in zip(ascents, images, strict=True)
    ]
    with torch.enable_grad():
        crops = list(map(Window.of_image, windows, seen))
        features = zip(*(encoder.features(crops) for encoder in ascents[0].encoders), strict=True)
        scenes = zip(ascents, features, windows, strict=True)
        losses = [(ascent.steer or ascent.loss)(own, window) for ascent, own, window in scenes]
        gradients = [
            torch.autograd.grad(member, seen, retain_graph=True)
            for member in zip(*losses, strict=True)
        ]
    units = [[_unit(x.flatten().nan_to_num(0, 0, 0)) for x in member] for member in gradients]
    return [
        ascent.weigh(torch.stack(own).detach()) @ torch.stack(members)
        for ascent, own, *members in zip(ascents, losses, *units, strict=True)
    ]


def climb(ascents: Sequence[Ascent]) -> list[Attempt]:
    """Losses on random crops cannot be compared, so the last iterate stands."""
    first = ascents[0].inputs
    attack, draws = first.attack, first.attack.eot if first.defense else 1
    balls = [ball_around(ascent.inputs.image, attack.budget, ascent.region) for ascent in ascents]
    points = [ball.centre for ball in balls]
    velocities = [torch.zeros_like(point) for point in points]

    def images() -> list[Tensor]:
        terms = zip(ascents, balls, points, strict=True)
        return [ball.deliver(point).view_as(ascent.inputs.image) for ascent, ball, point in terms]

    for _ in range(attack.steps):
        now = images()
        for ascent, image in zip(ascents, now, strict=True):
            ascent.watch(image)
        drawn = [_directions(ascents, now) for _ in range(draws)]
        for index, gradients in enumerate(zip(*drawn, strict=True)):
            velocities[index].mul_(_MOMENTUM).add_(torch.stack(gradients).mean(0))
            moved = points[index] + attack.stride * velocities[index].sign()
            points[index] = balls[index].project(moved)
    return [
        ascent.inputs.attempt(image, ascent.on_whole, ascent.region)
        for ascent, image in zip(ascents, images(), strict=True)
    ]


class Balance:
    """Weighs each member of an ensemble by the softmax of its similarity now over a step ago."""

    def __init__(self) -> None:
        self._last: Tensor | None = None

    def __call__(self, similarities: Tensor) -> Tensor:
        now = similarities.detach().clamp(min=1e-3)  # a ratio across zero would mean nothing
        last, self._last = now if self._last is None else self._last, now
        return (now / last).softmax(0)


def mean(losses: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(losses)).mean()
