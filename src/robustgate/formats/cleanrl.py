"""Format `cleanrl`: the state dicts of its MLP agents, which record no architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.formats.keys import NormalizedSpec
from robustgate.formats.statistics import declared, from_saved, with_statistics_settled
from robustgate.formats.weights import (
    Weights,
    flat,
    load_tensors,
    require_one_array,
    require_understood,
)
from robustgate.policy.module_policy import ModulePolicy, ModuleQNetwork
from robustgate.policy.protocol import Observation


@dataclass(frozen=True)
class Saved:
    weights: Weights
    critics: list[Any]
    statistics: Any = None
    env_id: str | None = None


def read_saved(path: Path) -> Saved:
    """A state dict alone, before its critics', or under `model_weights`."""
    saved = load_tensors(path, shown(path))
    if isinstance(saved, Mapping) and "model_weights" in saved:
        require_understood(saved.keys() - {"model_weights", "args", "obs_rms"}, shown(path))
        env_id = saved.get("args", {}).get("env_id")
        return Saved(Weights(saved["model_weights"]), [], saved.get("obs_rms"), env_id)
    first, *critics = saved if isinstance(saved, tuple | list) else [saved]
    if not all(isinstance(critic, Mapping) and "fc3.weight" in critic for critic in critics):
        raise GateError(
            f"{shown(path)} holds more than an actor and critics. Load it with `format: python`."
        )
    return Saved(Weights(first), critics)


class _Rescaled(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.scale, self.bias = weights.take("action_scale"), weights.take("action_bias")

    def forward(self, output: Tensor) -> Tensor:
        return output.tanh() * self.scale + self.bias


class _Bytes(nn.Module):
    """Only CleanRL's convolutional agents divide pixels by 255."""

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels * PIXEL_LEVELS


class _Expectation(nn.Module):
    """C51's network gives each action a distribution over returns."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.atoms = weights.take("atoms")

    def forward(self, logits: Tensor) -> Tensor:
        return (logits.unflatten(1, (-1, len(self.atoms))).softmax(2) * self.atoms).sum(2)


class _TwoHeads(ModulePolicy):
    """Its belief is the flat observation, on which the policy and a second head each run."""

    def __init__(self, actor: nn.Module, head: nn.Module, environment: Environment) -> None:
        super().__init__(actor, environment.actions)
        self.head = head

    def observe(self, observation: Observation, state: None, noise: Noise) -> Tensor:
        return flat(observation)

    def act(self, belief: Tensor, noise: Noise) -> Any:
        return super().act(self.module(belief), noise)


class WithValue(_TwoHeads):
    def value(self, belief: Tensor) -> Tensor:
        return self.head(belief).squeeze(1)


class WithCritic(_TwoHeads):
    def q(self, belief: Tensor, action: Tensor) -> Tensor:
        return self.head(torch.cat([belief, action], 1)).squeeze(1)


def complete(spec: NormalizedSpec) -> NormalizedSpec:
    saved, name = read_saved(spec.checkpoint), shown(spec.checkpoint)
    if saved.env_id and saved.env_id != spec.env.id.rpartition(":")[2]:
        spec = spec.noting(f"The checkpoint was trained on {saved.env_id}.")
    if saved.statistics is not None:
        if spec.normalize is not None:
            raise GateError(f"{name} holds its own statistics, in obs_rms, so remove `normalize`")
        return spec.noting("Observations are normalised by the checkpoint's own obs_rms, frozen.")
    spec = with_statistics_settled(spec)
    if spec.normalize is None and saved.weights.under("actor_mean."):
        raise GateError(
            f"CleanRL's continuous PPO normalises observations, and does not save the statistics "
            f"in {name}. Set `normalize` to their file or to {{mean: [...], std: [...]}}, or set "
            "`normalize: false`."
        )
    return spec


def _fully_connected(weights: Weights, *names: str) -> nn.Sequential:
    layers = [layer for name in names for layer in (weights.linear(name), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _preprocessing(spec: NormalizedSpec, saved: Saved, environment: Environment) -> list[nn.Module]:
    normalisers = declared(spec.normalize)
    if saved.statistics is not None:
        normalisers = from_saved(saved.statistics, f"the obs_rms of {shown(spec.checkpoint)}")
    if len(normalisers) > 1:
        raise GateError("CleanRL's agents take one vector, and `normalize` has several keys")
    scaled = [_Bytes()] if environment.sensors.is_pixel.all() else []
    return [nn.Flatten(), *scaled, *normalisers.values()]


def load(spec: NormalizedSpec, environment: Environment) -> ModulePolicy:
    require_one_array(environment)
    saved, actions = read_saved(spec.checkpoint), environment.actions
    weights, before = saved.weights, _preprocessing(spec, saved, environment)
    policy: ModulePolicy
    if "fc1.weight" in weights:  # DDPG, TD3 and SAC
        output = "fc_mu" if "fc_mu.weight" in weights else "fc_mean"
        actor = nn.Sequential(
            *before, _fully_connected(weights, "fc1", "fc2", output), _Rescaled(weights)
        )
        weights.discard("fc_logstd.")
        policy = ModulePolicy(actor, actions)
        if saved.critics and len(before) == 1:
            critic = _fully_connected(Weights(saved.critics[0]), "fc1", "fc2", "fc3")
            policy = WithCritic(actor, critic, environment)
    elif weights.under("critic.0."):  # PPO
        name = "actor_mean" if weights.under("actor_mean.") else "actor"
        actor, critic = (
            nn.Sequential(*before, weights.network(x, nn.Tanh)) for x in (name, "critic")
        )
        weights.discard("actor_logstd")
        policy = WithValue(actor, critic, environment)
    elif isinstance(actions, spaces.Discrete) and _is_mlp(weights):  # DQN and C51
        head = [_Expectation(weights)] if "atoms" in weights else []
        network = nn.Sequential(*before, weights.network("network", nn.ReLU), *head)
        policy = ModuleQNetwork(network, actions)
    else:
        raise GateError(
            f"{shown(spec.checkpoint)} is none of CleanRL's MLP agents for the actions {actions}. "
            "Load it with `format: python`."
        )
    weights.finish()
    policy.ignores_start = True
    return policy


def _is_mlp(weights: Weights) -> bool:
    return "network.0.weight" in weights and len(weights.shape("network.0.weight")) == 2
