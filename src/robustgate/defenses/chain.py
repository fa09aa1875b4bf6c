"""The filters of a chain of defenses, each with the gradient that an adaptive attacker uses.

A rolling filter keeps an episode's latest observations as (episode, step, feature).
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustgate.config.defense import Defense
from robustgate.core.errors import GateError, blame
from robustgate.core.gradients import through_rnns
from robustgate.core.imports import import_object
from robustgate.core.isolation import seeded
from robustgate.core.noise import Noise
from robustgate.envs.images import blurred, jpeg_compressed, map_images, require_images, shifted
from robustgate.envs.sensors import Sensors
from robustgate.policy.controller import Filter
from robustgate.policy.trees import checked_rows, map_tensors, prepare_modules, tensors_of

_LEAK = 1e-3
Operation = Callable[[Tensor, Noise], Tensor]
_LEAST_DEVIATION = 1e-6  # road-rl's, for a feature that was constant during the warm-up
_Call = Callable[[Any, Any, Noise], tuple[Any, Any]]


def straight_through(output: Tensor, given: Tensor) -> Tensor:
    """BPDA: the backward pass treats the filter as the identity."""
    return output.detach() + (given - given.detach())


def leaky(output: Tensor, given: Tensor) -> Tensor:
    """The true gradient, and a faint BPDA that takes over wherever that is zero.

    A median ignores the newest observation most of the time, yet pushing it still tells later.
    """
    return output + _LEAK * (given - given.detach())


@dataclass(frozen=True)
class Stateless:
    operation: Operation
    is_random: bool = False

    def __call__(self, rows: Tensor, state: None, noise: Noise) -> tuple[Tensor, None]:
        return self.operation(rows, noise), None


def _range(spec: Defense, sensors: Sensors, device: torch.device) -> tuple[Tensor, Tensor]:
    edges = []
    for key, given, declared in (("low", spec.low, sensors.low), ("high", spec.high, sensors.high)):
        edge = np.asarray(declared if given is None else given, np.float32)
        if len(edge) not in (1, sensors.size):
            raise GateError(
                f"{spec.name}: {key} has {len(edge)} entries for {sensors.size} features"
            )
        if not (np.abs(edge) < 1e30).all():
            raise GateError(f"{spec.name}: the observation has no range; give `low` and `high`")
        edges.append(torch.tensor(edge, device=device))
    if (edges[0] >= edges[1]).any():
        raise GateError(f"{spec.name}: `low` must be below `high`")
    return edges[0], edges[1]


def normalize_clip(spec: Defense, sensors: Sensors, device: torch.device) -> Stateless:
    low, high = _range(spec, sensors, device)
    return Stateless(lambda rows, _: leaky(rows.clamp(low, high), rows))


def gaussian_noise(spec: Defense, sensors: Sensors, device: torch.device) -> Stateless:
    return Stateless(lambda rows, noise: rows + spec.std * noise.normal(sensors.size), True)


def feature_squeezing(spec: Defense, sensors: Sensors, device: torch.device) -> Stateless:
    low, high = _range(spec, sensors, device)
    step = (high - low) / (2**spec.bits - 1)

    def squeeze(rows: Tensor, noise: Noise) -> Tensor:
        levels = ((rows.detach().clamp(low, high) - low) / step).round()
        return straight_through(low + levels * step, rows)

    return Stateless(squeeze)


def _spatial_median(images: Tensor, size: int) -> Tensor:
    # kornia's pads with zeros, which blackens the corners.
    padded = torch.nn.functional.pad(images, [size // 2] * 4, "replicate")
    patches = padded.unfold(2, size, 1).unfold(3, size, 1).flatten(4)
    return leaky(patches.median(4).values, images)


def on_pixels(spec: Defense, sensors: Sensors, device: torch.device) -> Stateless:
    require_images(sensors, f"the defense {spec.name}")
    operations: dict[str, Operation] = {
        "blur": lambda images, _: blurred(images, spec.sigma),
        "spatial_median": lambda images, _: _spatial_median(images, spec.size),
        "jpeg": lambda images, _: straight_through(jpeg_compressed(images, spec.quality), images),
        "random_shift": lambda images, noise: shifted(images, noise.uniform(2), spec.pixels),
    }
    operation = operations[spec.name]
    return Stateless(
        lambda rows, noise: map_images(lambda images: operation(images, noise), rows, sensors),
        is_random=spec.name == "random_shift",
    )


def _appended(buffer: Tensor | None, rows: Tensor, window: int) -> Tensor:
    if buffer is None:
        return rows[:, None]
    return torch.cat([buffer, rows[:, None]], 1)[:, -window:]


def _median(buffer: Tensor) -> Tensor:
    """Of an even count, the mean of the middle two. torch's own takes the lower."""
    ordered, count = buffer.sort(1).values, buffer.shape[1]
    return (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2


@dataclass(frozen=True)
class Smoothing:
    spec: Defense
    is_random = False

    def __call__(self, rows: Tensor, state: Tensor | None, noise: Noise) -> tuple[Tensor, Tensor]:
        buffer = _appended(state, rows, self.spec.window)
        if self.spec.name == "temporal_smoothing":
            return buffer.mean(1), buffer
        return leaky(_median(buffer), rows), buffer


class Statistics(NamedTuple):
    buffer: Tensor
    centre: Tensor
    extra: Tensor
    """The median absolute deviation, or the last accepted observation."""


def _taking_in(state: Statistics | None, rows: Tensor, window: int) -> Tensor:
    return _appended(None if state is None else state.buffer, rows.detach(), window)


@dataclass(frozen=True)
class OutlierClip:
    """Its statistics follow the latest `window` steps, or stay those of the first `warmup`."""

    spec: Defense
    is_random = False

    def __call__(
        self, rows: Tensor, state: Statistics | None, noise: Noise
    ) -> tuple[Tensor, Statistics | None]:
        output, steps = rows, self.spec.warmup or self.spec.window
        if state is not None and state.buffer.shape[1] == steps:
            reach = self.spec.k * state.extra
            output = leaky(rows.clamp(state.centre - reach, state.centre + reach), rows)
            if self.spec.warmup:
                return output, state
        if rows.requires_grad:  # an attack's query, whose state is never kept
            return output, state
        buffer = _taking_in(state, rows, steps)
        centre = _median(buffer)
        deviation = _median((buffer - centre[:, None]).abs())
        if self.spec.warmup:
            deviation = deviation.clamp(min=_LEAST_DEVIATION)
        return output, Statistics(buffer, centre, deviation)


@dataclass(frozen=True)
class Detector:
    """Refused observations enter the buffer too, or one real jump would blind it for good."""

    spec: Defense
    is_random = False

    def __call__(
        self, rows: Tensor, state: Statistics | None, noise: Noise
    ) -> tuple[Tensor, Statistics | None]:
        output = rows
        if state is not None:
            is_far = (rows - state.centre).abs().amax(1, keepdim=True) > self.spec.threshold
            output = leaky(state.extra.where(is_far, rows), rows)
        if rows.requires_grad:
            return output, state
        buffer = _taking_in(state, rows, self.spec.window)
        return output, Statistics(buffer, _median(buffer), output)


class Custom:
    """A team's defense, checked at every call, and given BPDA wherever it has no gradient."""

    takes_categories = True

    def __init__(self, spec: Defense, sensors: Sensors, examples: Tensor) -> None:
        """`examples` are a few real observations, on which the defense is tried."""
        self._name, self._sensors = f"the defense {spec.short_name}", sensors
        with blame(f"{self._name} cannot be built"):
            self._call = _as_call(import_object(spec.name), spec.kwargs, examples.device)
        noise = Noise.from_seeds(range(len(examples)), examples.device)
        state = self._run(examples.flip(0), None, noise)[1]
        if any(tensor.shape[:1] != examples.shape[:1] for tensor in tensors_of(state)):
            raise GateError(f"each tensor in the state of {self._name} must have the batch first")
        first = self._run(examples, state, noise.fork(0))[0]
        others = [self._run(examples, state, noise.fork(draw))[0] for draw in range(1, 9)]
        self._run(examples * 0.5 + 0.1, state, noise)
        if not torch.equal(first, self._run(examples, state, noise.fork(0))[0]):
            raise GateError(
                f"{self._name} gave two answers to one observation. Keep memory in the state that "
                "`filter` returns, and draw random numbers from `noise`."
            )
        self.is_random = any(not torch.equal(first, other) for other in others)
        self._flat = self._features_without_gradient(examples, state, noise)

    def __call__(self, rows: Tensor, state: Any, noise: Noise) -> tuple[Tensor, object]:
        if self._flat is None:
            output, state = self._run(rows.detach(), state, noise)
            return output.detach() + (rows - rows.detach()), state
        output, state = self._run(rows, state, noise)
        return output + (rows - rows.detach()) * self._flat, state

    def _features_without_gradient(self, rows: Tensor, state: Any, noise: Noise) -> Tensor | None:
        """None if that is all of them, or the defense cannot run under autograd at all."""

        @torch.enable_grad()
        def differentiate() -> Tensor:
            inputs = rows.clone().requires_grad_()
            output = self._run(inputs, state, noise)[0]
            return torch.autograd.grad(output, inputs, noise.normal(rows.shape[1]))[0]

        try:
            gradient = through_rnns(differentiate)
        except (GateError, RuntimeError):
            return None
        flat = (gradient == 0).all(0)
        return None if flat.all() or not gradient.isfinite().all() else flat

    def _run(self, rows: Tensor, state: Any, noise: Noise) -> tuple[Tensor, Any]:
        # Copies, so that a defense which writes in place cannot rewrite the truth or its past.
        given, state = self._sensors.unflatten(rows.clone()), map_tensors(torch.clone, state)
        with blame(f"{self._name} crashed"), _global_generators_from(noise):
            output, state = self._call(given, state, noise)
        return checked_rows(output, rows, self._sensors, self._name), state


def _as_call(named: Any, kwargs: dict[str, Any], device: torch.device) -> _Call:
    made = named(**kwargs) if isinstance(named, type) else named
    prepare_modules(made, device)
    method = getattr(made, "filter", None)
    function = partial(method or made, **({} if isinstance(named, type) else kwargs))
    return function if method else lambda observation, state, noise: (function(observation), None)


def _global_generators_from(noise: Noise) -> AbstractContextManager[None]:
    """Makes `torch.randn_like` and its kin repeatable, without disturbing an environment's use."""
    return seeded(int(noise.fork("global").uniform()[0].item() * 2**23))


_STATELESS = {
    "normalize_clip": normalize_clip,
    "gaussian_noise": gaussian_noise,
    "feature_squeezing": feature_squeezing,
    **dict.fromkeys(("blur", "spatial_median", "jpeg", "random_shift"), on_pixels),
}
_ROLLING: dict[str, Callable[[Defense], Filter]] = {
    "temporal_smoothing": Smoothing,
    "median_smoothing": Smoothing,
    "outlier_clip": OutlierClip,
    "adversarial_detector": Detector,
}


def filters_of(chain: Sequence[Defense], sensors: Sensors, examples: Tensor) -> tuple[Filter, ...]:
    def build(spec: Defense) -> Filter:
        if spec.name in _STATELESS:
            return _STATELESS[spec.name](spec, sensors, examples.device)
        if spec.name in _ROLLING:
            return _ROLLING[spec.name](spec)
        return Custom(spec, sensors, examples)

    return tuple(map(build, chain))
