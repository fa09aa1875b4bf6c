"""What the Dreamer implementations share: a recurrent state with categorical latents."""

from pathlib import Path
from typing import NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, OneHotCategorical

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.formats.weights import Weights, load_tensors, require_understood
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.protocol import Decision, Observation


class Belief(NamedTuple):
    deter: Tensor
    stoch: Tensor
    logits: Tensor
    """Of the distribution that `stoch` was drawn from, before the uniform mix."""


class BlockLinear(nn.Module):
    """`weight` is shaped (block, input, output)."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, features: Tensor) -> Tensor:
        blocks = features.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        return (blocks @ self.weight).transpose(0, 1).flatten(1) + self.bias


def gated(deter: Tensor, reset: Tensor, candidate: Tensor, update: Tensor) -> Tensor:
    return deter.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())


def block_gru_step(deter: Tensor, shared: Tensor, gates: nn.Module, blocks: int) -> Tensor:
    """Return the next memory. Each block's gates read its part of `deter` and all of `shared`."""
    memory = deter.unflatten(1, (blocks, -1))
    joined = torch.cat([memory, shared[:, None].expand(-1, blocks, -1)], 2)
    opened = gates(joined.flatten(1)).unflatten(1, (blocks, 3, -1))
    return gated(memory, *opened.unbind(2)).flatten(1)


class DreamerBase(nn.Module):
    """A subclass builds the modules, and gives `initial_state`, `value` and `reward`."""

    cnn: nn.Module
    mlp: nn.Module
    core: nn.Module
    """From deter, stoch and the action to the next deter."""
    posterior_head: nn.Module
    prior_head: nn.Module
    actor: nn.Module
    uniform_mix = 0.01
    takes_symlog = True
    ignores_start = True
    """Both trainers send the task the index of the one-hot action."""

    def __init__(self, image_keys: list[str], vector_keys: list[str], actions: Space) -> None:
        super().__init__()
        self.image_keys, self.vector_keys = image_keys, vector_keys
        self.action_size = spaces.flatdim(actions)
        self.units = ActionUnits(actions) if isinstance(actions, spaces.Box) else None

    def _embed(self, observation: Observation) -> list[Tensor]:
        def joined(keys: list[str]) -> Tensor:
            if isinstance(observation, Tensor):
                return observation
            return torch.cat([observation[key] for key in keys], -1)

        parts = [self.cnn(joined(self.image_keys))] if self.image_keys else []
        if self.vector_keys:
            vector = joined(self.vector_keys)
            parts.append(self.mlp(symlog(vector) if self.takes_symlog else vector))
        return parts

    def _chances(self, logits: Tensor) -> Tensor:
        return logits.softmax(2) * (1 - self.uniform_mix) + self.uniform_mix / logits.shape[2]

    def _sampled(self, deter: Tensor, logits: Tensor, noise: Noise) -> Belief:
        return Belief(deter, noise.one_hot(self._chances(logits)).flatten(1), logits)

    def observe(self, observation: Observation, state: Tensor, noise: Noise) -> Belief:
        logits = self.posterior_head(torch.cat([state, *self._embed(observation)], 1))
        return self._sampled(state, logits, noise)

    def advance(self, belief: Belief, action: Tensor) -> Tensor:
        if self.units is None:
            action = nn.functional.one_hot(action.long(), self.action_size).float()
        else:
            action = self.units.to_model(action)
        return self.core(belief.deter, belief.stoch, action)

    def predict(self, belief: Belief, action: Tensor, noise: Noise) -> Belief:
        deter = self.advance(belief, action)
        return self._sampled(deter, self.prior_head(deter), noise)

    def latent(self, belief: Belief) -> Tensor:
        return torch.cat([belief.stoch, belief.deter], 1)

    def _distribution(self, logits: Tensor) -> Distribution:
        return Independent(OneHotCategorical(self._chances(logits), validate_args=False), 1)

    def posterior(self, belief: Belief) -> Distribution:
        return self._distribution(belief.logits)

    def prior(self, belief: Belief) -> Distribution:
        return self._distribution(self.prior_head(belief.deter))

    def act(self, belief: Belief, noise: Noise) -> Decision:
        output = self.actor(self.latent(belief))
        if self.units is None:
            return Decision(output.argmax(1), logits=output)
        return Decision(self.units.to_environment(output[:, : self.action_size].tanh()))


def symlog(values: Tensor) -> Tensor:
    # Not sign * log1p(abs), whose gradient at 0 is 0 where it should be 1.
    sign = torch.where(values < 0, -1.0, 1.0)
    return sign * (sign * values).log1p()


def symexp(values: Tensor) -> Tensor:
    sign = torch.where(values < 0, -1.0, 1.0)
    return sign * (sign * values).expm1()


def read_agent(path: Path) -> Weights:
    saved = load_tensors(path, shown(path))
    if not isinstance(saved, dict) or "agent_state_dict" not in saved:
        raise GateError(f"{shown(path)} has no agent_state_dict, so Dreamer did not write it")
    require_understood(saved.keys() - {"agent_state_dict"}, shown(path))
    return Weights(saved["agent_state_dict"])
