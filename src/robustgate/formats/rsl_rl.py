"""Format `rsl_rl`: the actor or student of any release, with or without memory."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown, unknown
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.formats.keys import Clip
from robustgate.formats.rsl_rl_config import Config
from robustgate.formats.sb3.normaliser import Normaliser
from robustgate.formats.weights import (
    Weights,
    flat,
    holds_object,
    load_tensors,
    plain_names,
    require_one_array,
    require_understood,
)
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Decision, Observation

_ACTIVATIONS = {
    **dict(elu=nn.ELU, selu=nn.SELU, relu=nn.ReLU, crelu=nn.CELU, lrelu=nn.LeakyReLU, tanh=nn.Tanh),
    **dict(sigmoid=nn.Sigmoid, softplus=nn.Softplus, gelu=nn.GELU, swish=nn.SiLU, mish=nn.Mish),
    "identity": nn.Identity,
}
_EPSILON = 1e-2
_PARTS = ("actor", "student", "critic")
_OLDER_NAMES = {
    r"(actor|student|critic|teacher)\.": r"\1.mlp.",
    r"(actor|student|critic|teacher)_obs_normalizer\.": r"\1.obs_normalizer.",
    **{rf"memory_{part[0]}\.": f"{part}.rnn." for part in (*_PARTS, "teacher")},
}
_NOISE = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_OF_MOTION_PRIORS = re.compile(r"(amp|disc|discriminator)_(?!.*(actor|policy|student))")


def _entries(checkpoint: Path) -> dict[str, Any]:
    """Without those of AMP, whose discriminator has observations and a normaliser of its own."""
    name = shown(checkpoint)
    saved = load_tensors(checkpoint, name, objects_beside_weights=True)
    saved = dict(saved) if isinstance(saved, Mapping) else {}
    saved = {key: entry for key, entry in saved.items() if not _OF_MOTION_PRIORS.match(str(key))}
    for key in filter(lambda key: holds_object(saved[key]), saved):
        raise GateError(
            f"{name} has the entry '{key}', an object that would run code when loaded and that "
            "the policy may need. Save it as tensors, or load it with `format: python`."
        )
    return saved


def read_weights(checkpoint: Path) -> tuple[Weights, str]:
    """The weights of any release under the newest one's names, and the part that acts."""
    saved, name, named = _entries(checkpoint), shown(checkpoint), {}
    for key, tensor in plain_names(saved.pop("model_state_dict", {})).items():
        older = next((pattern for pattern in _OLDER_NAMES if re.match(pattern, key)), None)
        named[re.sub(older, _OLDER_NAMES[older], key, count=1) if older else key] = tensor
    for part in _PARTS:
        named |= {
            f"{part}.{x}": tensor for x, tensor in saved.pop(f"{part}_state_dict", {}).items()
        }
    acting = [part for part in _PARTS[:2] if any(key.startswith(f"{part}.") for key in named)]
    if len(acting) != 1:
        raise GateError(f"{name} must hold one actor or one student, as rsl_rl's runner saves it")
    for key in ("obs_norm", "critic_obs_norm", "privileged_obs_norm"):
        at = f"{acting[0] if key == 'obs_norm' else 'critic'}.obs_normalizer."
        named |= {
            at + x: tensor for x, tensor in (saved.pop(f"{key}_state_dict", {}) or {}).items()
        }
    require_understood(saved, name)
    return Weights(named), acting[0]


def _cell(weights: Weights, prefix: str, layer: int) -> nn.RNNCellBase:
    """Cells, since cuDNN has no backward pass for a whole RNN in evaluation mode."""
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    taken = {name: weights.take(f"{prefix}{name}_l{layer}") for name in names}
    gates, size = taken["weight_hh"].shape
    kind = nn.GRUCell if gates == 3 * size else nn.LSTMCell
    cell = kind(taken["weight_ih"].shape[1], size, device="meta")
    cell.load_state_dict(taken, assign=True)
    return cell


class _Model(nn.Module):
    """A normaliser, any recurrent layers and an MLP."""

    def __init__(self, weights: Weights, part: str, activation: str) -> None:
        super().__init__()
        self.normaliser: nn.Module = nn.Identity()
        if weights.under(at := f"{part}.obs_normalizer."):
            mean, std = (weights.take(f"{at}_{name}").numpy() for name in ("mean", "std"))
            self.normaliser = Normaliser(mean, std + _EPSILON, np.inf)
            weights.discard(f"{at}_var", f"{at}count")
        depth = len(weights.under(f"{part}.rnn.rnn.weight_ih_l"))
        self.cells = nn.ModuleList(_cell(weights, f"{part}.rnn.rnn.", x) for x in range(depth))
        if activation not in _ACTIVATIONS:
            raise GateError(unknown("activation", activation, _ACTIVATIONS))
        self.mlp = weights.network(f"{part}.mlp", _ACTIVATIONS[activation])
        self.widths = [layer.out_features for layer in self.mlp if isinstance(layer, nn.Linear)]
        self.inputs = next(weight for weight in self.parameters() if weight.ndim == 2).shape[1]

    def initial_state(self, batch: int) -> list[object]:
        zeros = [x.weight_hh.new_zeros(batch, x.hidden_size) for x in self.cells]  # type: ignore
        pairs = zip(self.cells, zeros, strict=True)
        return [(x, x) if isinstance(cell, nn.LSTMCell) else x for cell, x in pairs]

    def remember(self, rows: Tensor, state: list[Any]) -> tuple[Tensor, list[object]]:
        """What the MLP reads, and the next state."""
        features, after = self.normaliser(rows), []
        for cell, before in zip(self.cells, state, strict=True):
            after.append(cell(features, before))
            features = after[-1][0] if isinstance(cell, nn.LSTMCell) else after[-1]
        return features, after


class _Mode(nn.Module):
    """The deterministic action of each of rsl_rl's distributions."""

    def __init__(self, weights: Weights, part: str, config: Config, is_double: bool) -> None:
        super().__init__()
        name = str(config.of(part, "distribution_cfg.class_name") or "Gaussian")
        self.is_double, self.is_beta = is_double, "Beta" in name
        self.is_squashed = f"{part}.distribution.range_scale" in weights
        if not re.search(r"\b(Heteroscedastic|Squashed)?(Gaussian|Beta)(Distribution)?$", name):
            raise GateError(
                f"{config.name} names the distribution {name}, which is not rsl_rl's own. Load "
                "the checkpoint with `format: python`."
            )
        if self.is_squashed:
            self.scale = weights.take(f"{part}.distribution.range_scale")
            self.offset = weights.take(f"{part}.distribution.range_offset")
        if self.is_beta:
            self.low, self.high = map(
                float, config.of(part, "distribution_cfg.action_range") or (-1, 1)
            )

    def forward(self, output: Tensor) -> Tensor:
        if not self.is_double:
            return output
        if self.is_beta:
            alpha, beta = (nn.functional.softplus(output) + 1).chunk(2, 1)
            return self.low + (self.high - self.low) * alpha / (alpha + beta)
        mean = output.chunk(2, 1)[0]
        return self.offset + self.scale * mean.tanh() if self.is_squashed else mean


class Belief(NamedTuple):
    features: Tensor
    after: list[Any]
    """The actor's next state."""
    rows: Tensor
    critics: list[Any]
    """The critic's state before these rows, which it takes in only when it is needed."""


class Actor(ModulePolicy):
    module: _Model

    def __init__(
        self, actor: _Model, mode: _Mode, actions: spaces.Space, clip: bool | float
    ) -> None:
        super().__init__(actor, actions, clip)
        self.mode = mode

    def observe(self, observation: Observation, state: Any, noise: Noise) -> Belief:
        rows, (actors, critics) = flat(observation), state or ([], [])
        return Belief(*self.module.remember(rows, actors), rows, critics)

    def act(self, belief: Belief, noise: Noise) -> Decision:
        return super().act(self.mode(self.module.mlp(belief.features)), noise)


class RecurrentActor(Actor):
    def initial_state(self, batch: int) -> tuple[list[object], list[object]]:
        return self.module.initial_state(batch), []

    def advance(self, belief: Belief, action: Tensor) -> tuple[list[object], list[object]]:
        return belief.after, []


class ActorCritic(Actor):
    critic: _Model

    def value(self, belief: Belief) -> Tensor:
        return self.critic.mlp(self.critic.remember(belief.rows, belief.critics)[0]).squeeze(1)


class RecurrentActorCritic(ActorCritic):
    def initial_state(self, batch: int) -> tuple[list[object], list[object]]:
        return self.module.initial_state(batch), self.critic.initial_state(batch)

    def advance(self, belief: Belief, action: Tensor) -> tuple[list[object], list[object]]:
        return belief.after, self.critic.remember(belief.rows, belief.critics)[1]


def _activation(declared: str | None, config: Config, part: str) -> str:
    trained = str(config.of(part, "activation") or "").lower()
    if part != "critic" and trained and declared not in (None, trained):
        raise GateError(
            f"{config.name} has the activation {trained}, and the victim file has "
            f"{declared}. Remove `activation`, or set `config: false`."
        )
    return trained or declared or "elu"


def _require_same_run(config: Config, part: str, actor: _Model, file: str) -> None:
    hidden = [int(size) for size in config.of(part, "hidden_dims") or ()]
    flags = config.of(part, "obs_normalization"), config.first("empirical_normalization")
    normalises = str(flags[0] or flags[1]).lower() == "true"
    if hidden and -1 not in hidden and hidden != actor.widths[:-1]:
        fault = f"the hidden layers {hidden}, and {file} has {actor.widths[:-1]}"
    elif normalises and isinstance(actor.normaliser, nn.Identity):
        fault = f"a normaliser, and {file} has none"
    else:
        return
    raise GateError(
        f"{config.name} describes {fault}. Name the checkpoint's own under `config`, or set "
        "`config: false`."
    )


def _critic(weights: Weights, activation: str, inputs: int) -> _Model | None:
    """One that reads privileged observations, or is no plain model, cannot serve an attack."""
    if "critic.mlp.0.weight" not in weights:
        return None
    critic = _Model(weights, "critic", activation)
    return critic if critic.inputs == inputs and not weights.under("critic.") else None


def load(
    checkpoint: Path, config: Config, environment: Environment, activation: str | None, clip: Clip
) -> Actor:
    require_one_array(environment)
    (weights, part), file = read_weights(checkpoint), shown(checkpoint)
    actor = _Model(weights, part, _activation(activation, config, part))
    _require_same_run(config, part, actor, file)
    noise = [name for word in _NOISE for name in (word, f"{part}.{word}") if name in weights]
    # With no noise of its own, an actor may give two numbers for each action.
    is_double = not noise and actor.widths[-1] == 2 * spaces.flatdim(environment.actions)
    mode = _Mode(weights, part, config, is_double)
    critic = _critic(weights, _activation(activation, config, "critic"), actor.inputs)
    weights.discard("critic.", "teacher.", *noise)
    weights.finish()
    clip = config.clip_actions if clip is None else clip
    kind = RecurrentActor if actor.cells else Actor
    if critic:
        kind = RecurrentActorCritic if actor.cells or critic.cells else ActorCritic
    policy = kind(actor, mode, environment.actions, clip)
    policy.add_module("critic", critic)
    if is_double and not (mode.is_squashed or config.name):
        policy.loading_notes.append(
            "The actor gives two numbers an action, which are taken for a Gaussian's mean and "
            "spread. For a Beta distribution, name the run's agent.yaml under `config`."
        )
    return policy
