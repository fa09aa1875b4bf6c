"""Which episodes run together. Float sums depend on that, so it never follows from the load."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor

from robustgate.core.noise import Noise
from robustgate.formats.load import LoadedVictim

_LARGEST, _LARGEST_WITH_PIXELS = 256, 32
# Gradients, imagined steps and other workers on the same GPU need room as well.
_SHARE_FOR_ONE_PASS = 1 / 16


def blocks_of(looks: Sequence[int], largest: int) -> list[range]:
    return [
        range(first, min(first + largest, stop))
        for start, stop in pairwise([0, *looks])
        for first in range(start, stop, largest)
    ]


def bytes_an_episode(loaded: LoadedVictim) -> int:
    """Of the activations that one differentiated step keeps. The weights do not count."""
    controller, kept = loaded.controller, []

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
    return (sum(kept) + rows.nbytes) // len(rows)


def largest_block(loaded: LoadedVictim, memory: int | None = None) -> int:
    """By a GPU's whole memory and not what is free now, so that every run gets the same blocks."""
    if loaded.spec.max_batch:
        return loaded.spec.max_batch
    device = loaded.controller.device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    largest = _LARGEST_WITH_PIXELS if loaded.environment.sensors.images else _LARGEST
    fitting = memory * _SHARE_FOR_ONE_PASS / bytes_an_episode(loaded) if memory else largest
    while largest > max(fitting, 1):
        largest //= 2
    return largest


def lanes_for(loaded: LoadedVictim, block: range) -> int:
    """Two lanes double the kernel launches, which only rendering on the host can repay."""
    is_on_gpu = loaded.controller.device.type == "cuda"
    return min(2, len(block)) if is_on_gpu and loaded.environment.sensors.images else 1
