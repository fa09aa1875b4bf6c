"""Actions in the environment's units: from a model's in [-1, 1], or drawn at random."""

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.policy.choices import is_discrete, sizes_of

_FAR = 4.0
"""How far an extreme action goes where nothing bounds it. Trained ones are mostly under 1."""


class ActionUnits(nn.Module):
    centre: Tensor
    reach: Tensor

    def __init__(self, actions: spaces.Box) -> None:
        super().__init__()
        bounded = np.isfinite(actions.low) & np.isfinite(actions.high)
        low, high = np.where(bounded, actions.low, -1), np.where(bounded, actions.high, 1)
        self.register_buffer("centre", torch.tensor((high + low).ravel() / 2).float(), False)
        self.register_buffer("reach", torch.tensor((high - low).ravel() / 2).float(), False)

    def to_environment(self, action: Tensor) -> Tensor:
        return self.centre + action * self.reach

    def to_model(self, action: Tensor) -> Tensor:
        return (action.flatten(1) - self.centre) / self.reach


def numbered(choices: np.ndarray, actions: Space, role: str = "the victim") -> np.ndarray:
    """Discrete actions as the environment declares them, from choices that count from 0."""
    if not isinstance(actions, spaces.MultiBinary):
        return choices + getattr(actions, "start", 0)
    if not np.isin(choices, (0, 1)).all():
        raise GateError(f"{role}'s action is not made of 0 and 1, as {actions} needs")
    return choices.astype(actions.dtype)


def random_actions(actions: Space, noise: Noise) -> np.ndarray:
    if is_discrete(actions):
        draws = noise.uniform(*actions.shape or ()).cpu().numpy()
        sizes = np.reshape(sizes_of(actions), actions.shape or ()).astype(np.float32)
        return numbered((draws * sizes).astype(np.int64), actions)
    low, high = _ends(actions, 1.0)
    return (low + noise.uniform(*low.shape).cpu().numpy() * (high - low)).astype(np.float32)


def extreme_actions(actions: Space, noise: Noise) -> np.ndarray:
    """Return a corner of the action range for each episode, or any one choice."""
    if is_discrete(actions):
        return random_actions(actions, noise)
    low, high = _ends(actions, _FAR)
    return np.where(noise.uniform(*low.shape).cpu().numpy() < 0.5, low, high).astype(np.float32)


def middle_action(actions: Space) -> np.ndarray:
    """Return the middle of the action range, or the first choice, which is commonly a no-op."""
    if is_discrete(actions):
        return numbered(np.zeros(actions.shape or (), np.int64), actions)
    return np.mean(_ends(actions, 1.0), axis=0).astype(np.float32)


def _ends(actions: Space, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """An unbounded action is taken to have the half range `reach`."""
    assert isinstance(actions, spaces.Box)
    open_low = np.minimum(actions.high - 2 * reach, -reach)
    low = np.where(np.isfinite(actions.low), actions.low, open_low)
    return low, np.where(
        np.isfinite(actions.high), actions.high, np.maximum(low + 2 * reach, reach)
    )
