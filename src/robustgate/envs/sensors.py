"""The layout of an observation as one flat vector.

Attacks and defenses work on flat vectors, so one implementation serves arrays, images and
dicts of both. Pixels are scaled to [0, 1]; everything else keeps the sensor's own units, and
a category its own number. A nested key is joined with dots, as in `pixels.top`. Text travels as
the code points of its characters, in a part that is not sensed.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from robustgate.core.errors import GateError, unknown
from robustgate.envs.masks import ActionMask, sizes_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Layout:
    """How readings become a policy's input, where the environment's description says so.

    It comes after any threat or defense, so those work in physical units and on each reading once.
    """

    frames: int
    padding: str
    sources: np.ndarray
    """For each input, its place among the stacked frames, oldest first."""
    low: np.ndarray
    high: np.ndarray
    """The clip of each input, before its scale."""
    scale: np.ndarray
    described: str
    _on_device: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    def packed(self, frames: Tensor) -> Tensor:
        if frames.device not in self._on_device:
            numbers = map(frames.new_tensor, (self.low, self.high, self.scale))
            self._on_device[frames.device] = [frames.new_tensor(self.sources).long(), *numbers]
        sources, low, high, scale = self._on_device[frames.device]
        return frames.flatten(1).index_select(1, sources).clamp(low, high) * scale


PIXEL_LEVELS = 255
INSTRUCTION = "instruction"
_SPARE_CHARACTERS = 1024
"""A text has room for twice its declared length and this many more, since a threat may add some."""


class Unsensed(spaces.Box):
    """What a controller knows without a sensor, such as its command."""


class Texts(list[str]):
    """A text observation as the victim gets it: one string for each row."""


@dataclass(frozen=True, eq=False)
class Sensor:
    """One array of an observation. `key` is None where the observation is a single array."""

    key: str | None
    shape: tuple[int, ...]
    span: slice
    is_image: bool
    low: np.ndarray
    high: np.ndarray
    is_discrete: bool = False
    """Categories or flags, between which there is no small step."""
    is_mask: bool = False
    """The actions that are allowed now. It is not sensed, so no threat or defense touches it."""
    is_given: bool = False
    """`Unsensed` or text, and left alone in the same way."""
    is_text: bool = False
    path: tuple[str, ...] = ()
    """The keys that lead to it in the environment's own observation."""
    max_length: int = 0
    """The length that the environment declares for a text."""
    stated: str | None = None
    """The text of `env.instruction`, which is no part of the environment's own observation."""

    @property
    def is_stacked(self) -> bool:
        """Whether a frame stack keeps its past. Of a mask or a text, only the newest is given."""
        return not (self.is_mask or self.is_text)

    @property
    def channels_last(self) -> bool:
        """For an image. Nothing declares it, so the channels are taken to be the shorter end."""
        return len(self.shape) >= 3 and self.shape[-1] <= self.shape[-3]

    @property
    def stacking_axis(self) -> int:
        """Frames are stacked along an image's channels, and along the last axis otherwise."""
        return -3 if self.is_image and len(self.shape) >= 3 and not self.channels_last else -1

    def planes_of(self, rows: Tensor) -> Tensor:
        """Return this sensor's images in flat rows, as (batch, channel, height, width).

        The frames of a leading axis become more channels, oldest first. It may be a copy, so
        write through `flat`.
        """
        if not self.channels_last:
            return rows[:, self.span].unflatten(1, (-1, *self.shape[-2:]))
        if len(self.shape) == 3:  # a view that keeps the strides, which choose torch's kernels
            return rows[:, self.span].unflatten(1, self.shape).permute(0, 3, 1, 2)
        return rows[:, self.span].unflatten(1, (-1, *self.shape[-3:])).movedim(4, 2).flatten(1, 2)

    def flat(self, planes: Tensor) -> Tensor:
        """The inverse of `planes_of`: return what belongs in `rows[:, span]`."""
        if self.channels_last:
            planes = planes.unflatten(1, (-1, self.shape[-1])).movedim(2, 4)
        return planes.flatten(1)

    def encode(self, observations: Sequence[Any]) -> np.ndarray:
        if self.stated is not None:
            return self.codes_of([self.stated] * len(observations))
        values = observations
        if self.path:
            values = [reduce(getitem, self.path, observation) for observation in observations]
        if not self.is_text:
            return np.asarray(values).reshape(len(values), self.low.size)
        for text in values:
            if not isinstance(text, str) or len(text) > self.max_length:
                raise GateError(
                    f"the environment declares {self.key} as Text({self.max_length}), so it must "
                    f"give a string of at most {self.max_length} characters, and it gave "
                    f"{text!r:.80}"
                )
        return self.codes_of(values)

    def codes_of(self, texts: Sequence[str]) -> np.ndarray:
        """Return what belongs in `rows[:, span]` for these texts, none of which is ever cut."""
        codes = np.zeros((len(texts), self.low.size), np.float32)
        for row, text in zip(codes, texts, strict=True):
            if len(text) > len(row):
                raise GateError(
                    f"{self.key} has room for {len(row)} characters, and a text of {len(text)} "
                    f"was given: {text!r:.80}. Shorten it."
                )
            row[: len(text)] = [ord(character) + 1 for character in text]  # 0 is padding
        return codes

    def decode(self, rows: Any) -> Any:
        if not self.is_text:
            return rows[:, self.span].reshape(-1, *self.shape)
        codes = rows[:, self.span].round().clip(0, sys.maxunicode + 1)
        return Texts("".join(chr(int(code) - 1) for code in row[row > 0].tolist()) for row in codes)

    def stacked_shape(self, frames: int) -> tuple[int, ...]:
        shape = list(self.shape or (1,))
        shape[self.stacking_axis] *= frames if self.is_stacked else 1
        return tuple(shape)


@dataclass(frozen=True, eq=False)
class Sensors:
    parts: tuple[Sensor, ...]
    joined: bool = False
    """Whether the victim takes a dict's arrays joined into one vector."""
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return self.parts[-1].span.stop

    @property
    def images(self) -> tuple[Sensor, ...]:
        return tuple(part for part in self.parts if part.is_image)

    @property
    def is_dict(self) -> bool:
        return self.parts[0].key is not None and (not self.joined or self.is_instructed)

    @property
    def is_instructed(self) -> bool:
        """Whether the last part is the text of `env.instruction`."""
        return self.parts[-1].stated is not None

    @cached_property
    def inputs(self) -> tuple[Sensor, ...]:
        """The parts as the victim gets them. Beside an instruction, a joined vector is `state`."""
        if not (self.joined and self.is_instructed):
            return self.parts
        span = slice(0, self.parts[-1].span.start)
        state = Sensor("state", (span.stop,), span, False, self.low[span], self.high[span])
        return state, self.parts[-1]

    def with_instruction(self, text: str | None) -> Sensors:
        """Add a text that never changes. A lone array then gets the key `state` or `image`."""
        if text is None:
            return self
        if any(part.key == INSTRUCTION for part in self.parts):
            raise GateError(
                "the environment gives an observation named instruction itself, so remove "
                "env.instruction"
            )
        named = (
            replace(part, key="image" if part.is_image else "state") if part.key is None else part
            for part in self.parts
        )
        told = replace(_text_sensor(INSTRUCTION, len(text), self.size), stated=text)
        return replace(self, parts=(*named, told))

    @cached_property
    def low(self) -> np.ndarray:
        return np.concatenate([part.low for part in self.parts])

    @cached_property
    def high(self) -> np.ndarray:
        return np.concatenate([part.high for part in self.parts])

    @cached_property
    def is_pixel(self) -> np.ndarray:
        return np.concatenate([np.full(part.low.size, part.is_image) for part in self.parts])

    @cached_property
    def is_text(self) -> np.ndarray:
        return np.concatenate([np.full(part.low.size, part.is_text) for part in self.parts])

    @cached_property
    def is_sensed(self) -> np.ndarray:
        return np.concatenate(
            [np.full(part.low.size, not (part.is_mask or part.is_given)) for part in self.parts]
        )

    @cached_property
    def discrete(self) -> tuple[Sensor, ...]:
        return tuple(part for part in self.parts if part.is_discrete)

    @property
    def notes(self) -> list[str]:
        names = [
            part.key or "the observation"
            for part in self.discrete
            if not (part.is_mask or part.is_text)
        ]
        told = f"No budget moves what is discrete, and no built-in defense: {', '.join(names)}."
        return [told] if names else []

    def snapped(self, rows: Any) -> Any:
        """Flat tensors, with each category moved to the nearest that exists."""
        rows = rows.clone() if self.discrete else rows
        for part in self.discrete:
            edges = map(rows.new_tensor, (part.low, part.high))
            rows[:, part.span] = rows[:, part.span].detach().round().clamp(*edges)
        return rows

    def named(self, key: str) -> Sensor:
        by_key = {part.key: part for part in self.parts if part.key is not None}
        if key not in by_key:
            raise GateError(unknown("observation key", key, by_key))
        return by_key[key]

    def flatten(self, observations: Sequence[Any]) -> np.ndarray:
        """One float32 row for each observation."""
        if self.joined and isinstance(observations, np.ndarray):
            told = [self.parts[-1].encode(observations)] if self.is_instructed else []
            return np.concatenate([observations, *told], 1, dtype=np.float32)
        rows = np.empty((len(observations), self.size), np.float32)
        for part in self.parts:
            rows[:, part.span] = part.encode(observations)
            if part.is_image:
                rows[:, part.span] /= PIXEL_LEVELS
        for part in self.discrete:
            if ((rows[:, part.span] < part.low) | (rows[:, part.span] > part.high)).any():
                raise GateError(
                    f"the environment gave {part.key or 'an observation'} outside its declared "
                    "discrete space. Correct that space's size or `start`."
                )
        return rows

    def unflatten(self, rows: Any) -> Any:
        """Views of flat rows (arrays or tensors) in the form that the victim takes."""
        if self.is_dict:
            return {part.key: part.decode(rows) for part in self.inputs}
        shape = self.parts[0].shape
        return rows if self.joined or len(shape) == 1 else rows.reshape(-1, *shape)


def sensors_of(space: Space, flatten: str | Sequence[str] | None = None) -> Sensors:
    boxes, paths = dict(_leaves(space)), dict[Any, tuple[str, ...]]()
    for path in sorted(boxes) if flatten == "sorted" else boxes:
        key = ".".join(map(str, path)) if len(path) > 1 else next(iter(path), None)
        if paths.setdefault(key, path) != path:
            raise GateError(f"two keys of the observation both read {key}. Rename one of them.")
    if flatten and None in paths:
        raise GateError("env.flatten: the observation is a single array already")
    parts: list[Sensor] = []
    for key in paths if flatten is None or isinstance(flatten, str) else flatten:
        if key not in paths:
            raise GateError(f"env.flatten: {unknown('observation key', key, paths)}")
        box = boxes[paths[key]]
        if flatten and isinstance(box, spaces.Text):
            raise GateError(f"env.flatten joins numbers, and {key} is text. List the other keys.")
        if flatten and isinstance(box, spaces.Discrete | spaces.MultiDiscrete):
            raise GateError(
                f"env.flatten joins numbers, and {key} is a category. To join it one-hot, list "
                "gymnasium.wrappers:FlattenObservation under env.wrappers instead."
            )
        sensor = _sensor(key, box, parts[-1].span.stop if parts else 0)
        parts.append(replace(sensor, path=paths[key]))
    return Sensors(tuple(parts), joined=bool(flatten))


def _leaves(space: Space, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Space]]:
    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, space


def _text_sensor(key: str, length: int, start: int) -> Sensor:
    room = 2 * length + _SPARE_CHARACTERS
    low, high = np.zeros(room, np.float32), np.full(room, sys.maxunicode + 1, np.float32)
    sensor = Sensor(key, (room,), slice(start, start + room), False, low, high, max_length=length)
    return replace(sensor, is_discrete=True, is_given=True, is_text=True)


def _discrete_sensor(key: str | None, space: Any, start: int) -> Sensor:
    shape = space.shape or (1,)
    low = np.broadcast_to(getattr(space, "start", 0), shape).astype(np.float32).ravel()
    high = low + np.array(sizes_of(space), np.float32) - 1
    span, is_mask = slice(start, start + low.size), isinstance(space, ActionMask)
    return Sensor(key, shape, span, False, low, high, is_discrete=True, is_mask=is_mask)


def _sensor(key: str | None, box: Space, start: int) -> Sensor:
    if isinstance(box, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _discrete_sensor(key, box, start)
    if isinstance(box, spaces.Text) and key is not None:
        return _text_sensor(key, box.max_length, start)
    if not isinstance(box, spaces.Box):
        raise GateError(
            "observations must be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict of "
            f"those and Text, and this has a {box}. If training flattened it, list "
            "gymnasium.wrappers:FlattenObservation under env.wrappers."
        )
    size = math.prod(box.shape)
    is_image = box.dtype == np.uint8 and len(box.shape) >= 2
    if is_image:
        low, high = np.zeros(size, np.float32), np.ones(size, np.float32)
    else:
        # A range with no width is a placeholder (Meta-World's goal), and must not stop an attack.
        real = box.low < box.high
        with np.errstate(over="ignore"):
            low = np.where(real, box.low, -np.inf).astype(np.float32).ravel()
            high = np.where(real, box.high, np.inf).astype(np.float32).ravel()
    span, is_given = slice(start, start + size), isinstance(box, Unsensed)
    return Sensor(key, box.shape, span, is_image, low, high, is_given=is_given)
