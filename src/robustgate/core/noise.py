"""Random numbers that belong to an episode, whatever else is in its batch.

Each draw is a hash (SplitMix64's finaliser) of the episode's seed, the labels forked on the way
and the position in the draw. So a draw can be repeated exactly, and none disturbs another.
"""

import math
import zlib
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from robustgate.core.devices import to_device

_GOLDEN = 0x9E3779B97F4A7C15
_FRACTION_BITS = 23


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = bits ^ (bits >> 30)
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits


class Noise:
    """A random stream for each episode of a batch. Every draw has the batch as its first axis."""

    numbers_drawn: ClassVar[int] = 0
    """By all streams of this process. Code that leaves it as it was has used no chance."""

    def __init__(
        self, keys: np.ndarray, device: torch.device, path: int = 0, smooth: bool = False
    ) -> None:
        self._keys, self._device, self._path, self._smooth = keys, device, path, smooth
        self._draws = 0

    def __len__(self) -> int:
        return len(self._keys)

    @classmethod
    def from_seeds(cls, seeds: Sequence[int], device: torch.device | str = "cpu") -> Self:
        return cls(_mix(np.array(seeds, np.uint64) + _GOLDEN), torch.device(device))

    def fork(self, label: str | int) -> "Noise":
        """An independent stream. Forking twice with one label gives the same draws twice."""
        path = (self._path ^ (self._path >> 29) ^ zlib.crc32(repr(label).encode())) * _GOLDEN + 1
        return Noise(self._keys, self._device, path % 2**64, self._smooth)

    def rows(self, rows: np.ndarray) -> "Noise":
        """The streams of some of the episodes."""
        return Noise(self._keys[rows], self._device, self._path, self._smooth)

    def smoothed(self) -> "Noise":
        """For an attacker, who cannot know a categorical draw and so aims at its expectation."""
        return Noise(self._keys, self._device, self._path, smooth=True)

    def on_host(self) -> "Noise":
        """The same streams, with their draws on the CPU."""
        return Noise(self._keys, torch.device("cpu"), self._path, self._smooth)

    def tensor(self, array: np.ndarray) -> Tensor:
        """The array on the device of the draws."""
        return to_device(array, self._device)

    def uniform(self, *shape: int) -> Tensor:
        """Strictly between 0 and 1."""
        size = math.prod(shape)
        self._draws += 1
        Noise.numbers_drawn += size
        streams = _mix(self._keys ^ self.fork(-self._draws)._path)
        positions = np.arange(1, (size + 1) // 2 + 1, dtype=np.uint64) * _GOLDEN
        halves = _mix(streams[:, None] + positions).view(np.uint32)[:, :size]
        values = (halves >> (32 - _FRACTION_BITS)).astype(np.float32)
        values += 0.5
        values *= 2.0**-_FRACTION_BITS
        return self.tensor(values.reshape(len(streams), *shape))

    def normal(self, *shape: int) -> Tensor:
        return torch.erfinv(2 * self.uniform(*shape) - 1) * math.sqrt(2)

    def one_hot(self, chances: Tensor) -> Tensor:
        """A categorical draw along the last axis. An attack gets `chances` itself, since a hard
        draw would give it a loss that is flat almost everywhere.
        """
        if self._smooth:
            return chances
        # The Gumbel race: under shared noise, a small change of chances seldom changes the draw.
        winner = (chances / -self.uniform(*chances.shape[1:]).log()).argmax(-1, keepdim=True)
        return torch.zeros_like(chances).scatter_(-1, winner, 1) + (chances - chances.detach())
