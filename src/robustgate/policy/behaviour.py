"""One digest of what a victim is, to tell whether two are the same."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from robustgate.core.errors import blame
from robustgate.core.noise import Noise
from robustgate.policy.controller import Controller
from robustgate.policy.trees import tensors_of

_STEPS, _PLANNED_STEPS = 32, 2


def weights_of(victim: object) -> list[Tensor | np.ndarray]:
    """Of a module, or the modules and arrays that an object holds."""
    weights: list[Tensor | np.ndarray] = []
    for held in (
        [victim] if isinstance(victim, nn.Module) else getattr(victim, "__dict__", {}).values()
    ):
        if isinstance(held, nn.Module):
            weights += [*held.parameters(), *held.buffers()]
        elif isinstance(held, Tensor) or (isinstance(held, np.ndarray) and held.dtype != object):
            weights.append(held)
    return weights


def behaviour_of(controller: Controller, rows: Tensor) -> str:
    """Its weights, and its answers to these observations."""
    answers = _answers(controller, rows)
    return _digest([*weights_of(controller.victim), *answers])


@torch.no_grad()
def answers_digest(controller: Controller, rows: Tensor) -> str:
    """Of several steps for a victim with memory, as some weights act only once that is filled."""
    answers, capabilities = _answers(controller, rows), controller.capabilities
    has_memory = capabilities.is_recurrent or controller.frame_stack
    if has_memory and capabilities.is_seedable and controller.can_act:
        noise = Noise.from_seeds(range(len(rows)), controller.device)
        memory = controller.initial_memory(len(rows))
        with blame("the victim crashed"):
            for step in range(_PLANNED_STEPS if controller.planner else _STEPS):
                decision, memory = controller.step(rows.roll(step, 0), memory, noise.fork(step))
                answers += tensors_of(decision)
    return _digest([*answers])


@torch.no_grad()
def _answers(controller: Controller, rows: Tensor) -> list[Tensor]:
    if not controller.capabilities.is_seedable:
        return []  # they would tell it apart from itself
    noise = Noise.from_seeds(range(len(rows)), controller.device)
    with blame("the victim crashed"):
        perceived = controller.perceive(rows.clone(), controller.initial_memory(len(rows)), noise)
        if controller.can_act:
            return tensors_of(controller.choose(perceived, noise)[0])
        return [controller.victim.latent(perceived.belief)]


def weights_digest(victim: object) -> str:
    return _digest(weights_of(victim))


def _digest(arrays: list[Tensor | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, Tensor):
            array = array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
