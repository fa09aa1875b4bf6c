"""A victim made of a plain module, from observations to scores or to the action itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.sensors import Texts
from robustgate.policy.choices import best_of, is_discrete
from robustgate.policy.protocol import Decision, Observation


def _lone_tensor(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise GateError(
            f"a plain module must return one tensor, not a {type(output).__name__}. "
            "For more, give it `observe` and `act` methods."
        )
    return output


class ModulePolicy(nn.Module):
    low: Tensor
    high: Tensor
    gain: Tensor | None
    offset: Tensor

    def __init__(self, module: nn.Module, actions: Space, clip: bool | float = True) -> None:
        """`clip` is to the action space, not at all, or to plus or minus a number."""
        super().__init__()
        self.module, self.actions = module, actions
        if isinstance(actions, spaces.Box):
            limit = np.full(actions.shape, clip or np.inf, float)
            low, high = (actions.low, actions.high) if clip is True else (-limit, limit)
            self.register_buffer("low", torch.tensor(low, dtype=torch.float32))
            self.register_buffer("high", torch.tensor(high, dtype=torch.float32))
        self.register_buffer("gain", None)
        floats = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
        self.precision = floats[0] if floats else torch.float32
        self.has_gradients, self.ignores_start, self.channels_first = True, False, False
        self.pixel_scales: dict[str | None, float] = {}
        self.normalisers = nn.ModuleList()
        self.normalised_keys: list[str | None] = []
        self.pick: Callable[[Any], Tensor] = _lone_tensor
        self.loading_notes: list[str] = []

    def stretch(self, low: float, high: float) -> None:
        """Makes outputs from `low` to `high` span the action space."""
        if not (isinstance(self.actions, spaces.Box) and self.actions.is_bounded()):
            raise GateError(f"`action_range` needs bounded continuous actions, not {self.actions}")
        gain = (self.actions.high.astype(float) - self.actions.low) / (high - low)
        self.gain = torch.tensor(gain).float()
        self.register_buffer("offset", torch.tensor(self.actions.low - low * gain).float())

    def _as_input(self, key: str | None, array: Tensor | Texts) -> Any:
        if isinstance(array, Texts):
            return array
        if key in self.pixel_scales:
            array = array * self.pixel_scales[key]
        if self.channels_first and array.ndim >= 4:
            array = array.movedim(-1, -3)
        if key in self.normalised_keys:
            array = self.normalisers[self.normalised_keys.index(key)](array)
        return array.to(self.precision)

    def prepared(self, observation: Observation) -> Observation:
        if isinstance(observation, Tensor):
            return self._as_input(None, observation)
        if len(observation) == 1:
            return self._as_input(None, *observation.values())
        return {key: self._as_input(key, array) for key, array in observation.items()}

    def observe(self, observation: Observation, state: Any, noise: Noise) -> object:
        return self.pick(self.module(self.prepared(observation))).float()

    def is_choice(self, output: Tensor) -> bool:
        """Some exports give their discrete action, and no scores."""
        is_indexed = isinstance(self.actions, spaces.Discrete | spaces.MultiDiscrete)
        return is_indexed and self._is_action_sized(output)

    def _is_action_sized(self, output: Tensor) -> bool:
        return output.ndim > 0 and output[0].numel() == math.prod(self.actions.shape or ())

    def act(self, belief: Any, noise: Noise) -> Decision:
        shape = self.actions.shape or ()
        if self.is_choice(belief):
            return Decision(belief.long().reshape(-1, *shape))
        if is_discrete(self.actions):
            return best_of(belief, self.actions)
        if not self._is_action_sized(belief):
            return Decision(belief)  # clamping would broadcast it, and hide the wrong shape
        mean = belief.reshape(-1, *shape)
        mean = mean if self.gain is None else mean * self.gain + self.offset
        return Decision(mean.clamp(self.low, self.high), mean=mean)


class ModuleQNetwork(ModulePolicy):
    def q_values(self, belief: Tensor) -> Tensor:
        return belief
