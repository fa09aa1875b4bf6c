"""Which episodes run together. Float sums depend on that, so it never follows from the load."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor

from robustgate.config.sampling import Episodes
from robustgate.core.noise import Noise
from robustgate.formats.load import LoadedVictim
from robustgate.policy.behaviour import weights_of

_LARGEST, _LARGEST_WITH_PIXELS = 256, 32
# Gradients, imagined steps and other workers on the same GPU need room as well.
_SHARE_FOR_ONE_PASS = 1 / 16
_HOST_MEMORY = 8 * 2**30
"""What blocks of pictures are sized for on a CPU: the same on every machine."""
_COPIES_OF_A_ROW = 16  # that an attack holds at once
_WORTH_RELEASING = 64  # episodes
_EARLY_LOOK, _MANY_WEIGHTS = 8, 1_000_000
SURVEYED_EPISODES = 16  # fixed, so that `episodes` does not change what `scale: std` means


def is_costly(loaded: LoadedVictim) -> bool:
    """Whether the victim's own arithmetic is most of an episode's work, even in a small batch."""
    weights = sum(math.prod(array.shape) for array in weights_of(loaded.controller.victim))
    return loaded.controller.planner is not None or weights >= _MANY_WEIGHTS


def early_look(episodes: Episodes, loaded: LoadedVictim, device: str) -> int | None:
    """The episodes of a look before `episodes.min` that can only fail, if there is to be one.

    It splits the first block in two, which a passing check pays for. That can double the block's
    time on a GPU, and adds next to nothing for a costly victim. For any other it adds a little, so
    a `min` that the file states is kept to.
    """
    if episodes.min == episodes.max or episodes.min < 2 * _EARLY_LOOK or device.startswith("cuda"):
        return None
    return _EARLY_LOOK if "min" not in episodes.model_fields_set or is_costly(loaded) else None


def survey_ends(loaded: LoadedVictim, device: str) -> list[int]:
    """Return where a costly victim's first blocks end, whatever `episodes` says.

    `scale: std` is measured on those blocks, and so needs no episodes of its own.
    """
    is_shared = is_costly(loaded) and not (
        loaded.environment.sensors.images or device.startswith("cuda")
    )
    return [_EARLY_LOOK, SURVEYED_EPISODES] if is_shared else []


def blocks_of(looks: Sequence[int], largest: int) -> list[range]:
    return [
        range(first, min(first + largest, stop))
        for start, stop in pairwise([0, *looks])
        for first in range(start, stop, largest)
    ]


def bytes_an_episode(loaded: LoadedVictim) -> int:
    """Of the activations that one differentiated step keeps. The weights do not count."""
    controller, kept = loaded.controller, []
    least = _COPIES_OF_A_ROW * loaded.examples[0].nbytes
    if not controller.has_gradients:
        return least

    def note(tensor: Tensor) -> Tensor:
        kept.append(tensor.nbytes * tensor.requires_grad)
        return tensor

    rows = loaded.examples.clone().requires_grad_()
    noise = Noise.from_seeds(range(len(rows)), controller.device)
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with torch.enable_grad(), hooks, suppress(RuntimeError, TypeError):  # it may have no gradient
        perceived = controller.perceive(rows, controller.initial_memory(len(rows)), noise)
        if controller.capabilities.has_policy:
            controller.decide(perceived.belief, noise)
    return max((sum(kept) + rows.nbytes) // len(rows), least)


def largest_block(loaded: LoadedVictim, memory: int | None = None) -> int:
    controller, largest = loaded.controller, loaded.spec.max_batch or fitting_block(loaded, memory)
    is_remote = controller.capabilities.is_remote
    return min(largest, controller.victim.max_batch) if is_remote else largest


def fitting_block(loaded: LoadedVictim, memory: int | None = None) -> int:
    """By a GPU's whole memory and not what is free now, so that every run gets the same blocks."""
    device, has_pixels = loaded.controller.device, bool(loaded.environment.sensors.images)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif has_pixels:
        memory = memory or _HOST_MEMORY
    largest = _LARGEST_WITH_PIXELS if has_pixels else _LARGEST
    fitting = memory * _SHARE_FOR_ONE_PASS / bytes_an_episode(loaded) if memory else largest
    while largest > max(fitting, 1):
        largest //= 2
    return largest


def lanes_for(loaded: LoadedVictim, block: range) -> int:
    """Two lanes double the kernel launches, which only rendering on the host can repay."""
    is_on_gpu = loaded.controller.device.type == "cuda"
    return min(2, len(block)) if is_on_gpu and loaded.environment.sensors.images else 1


def release_memory(block: range) -> None:
    """Before a large block, give what the earlier ones have freed back to the system.

    A simulator reserves far more than it touches. glibc keeps the freed pages, and the next block
    touches others, so without this the process grows with every block.
    """
    if len(block) >= _WORTH_RELEASING:
        with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
            ctypes.CDLL(None).malloc_trim(0)
