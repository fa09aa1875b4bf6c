"""Rebuilds a single-task TD-MPC2 world model, whose `act` is the planner's policy prior.

Its networks follow from the order and shapes of the weights, which all key layouts share.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.envs.images import shifted
from robustgate.envs.settings import EnvSpec
from robustgate.formats.dreamer import symexp
from robustgate.formats.weights import Weights, load_tensors, require_understood
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.protocol import Decision, Observation
from robustgate.policy.trees import map_tensors, tensors_of

_SIMPLEX, _VALUE_RANGE = 8, 10.0
_STRIDES = (2, 2, 2, 1)
_SHIFT = 3
_LOG_STD_RANGE = (-10.0, 2.0)
_CRITICS_DRAWN = 2
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**18, 2**24
"""The most numbers in a hidden layer while planning. On a CPU they should stay in its cache."""


def _place(name: str) -> tuple:
    """Layers by number; in each, the weight, the bias, and then those of its LayerNorm."""
    return (
        [int(digits) for digits in re.findall(r"\d+", name)],
        ".ln." in name,
        name.endswith("bias"),
    )


def _pairs(weights: Weights, prefix: str) -> list[tuple[nn.Parameter, nn.Parameter]]:
    tensors = [weights.take(name) for name in sorted(weights.under(prefix), key=_place)]
    if not tensors or len(tensors) % 2:
        raise GateError(f"the checkpoint lacks some of the weights under {prefix}")
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def simplicial(features: Tensor) -> Tensor:
    return features.unflatten(-1, (-1, _SIMPLEX)).softmax(-1).flatten(-2)


def mish(features: Tensor) -> Tensor:
    """x tanh(softplus(x)), as x - 2x / (1 + (1 + exp(x))^2).

    On a CPU torch's own kernel takes seven times as long, which is more than a small layer's
    matrix product. It still serves gradients, for which this form would overflow.
    """
    if features.requires_grad or not features.is_cpu:
        return functional.mish(features)
    divisor = (features * math.log2(math.e)).exp2_().add_(1)
    torch.addcmul(features.new_ones(()), divisor, divisor, out=divisor)
    return torch.addcdiv(features, features, divisor, value=-2, out=divisor)


def _linear(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (features @ weight.mT).add_(bias.unsqueeze(-2))


def _normed(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.ndim == 1:
        return functional.layer_norm(features, bias.shape, weight, bias)
    normed = functional.layer_norm(features, bias.shape[-1:])
    return torch.addcmul(bias.unsqueeze(-2), normed, weight.unsqueeze(-2))


class Network(nn.Module):
    """Linear, LayerNorm and Mish in turn. The weights of an ensemble have one more axis."""

    def __init__(self, weights: Weights, prefix: str, *, gives_latent: bool) -> None:
        super().__init__()
        pairs = _pairs(weights, prefix)
        is_linear = [weight.ndim > bias.ndim for weight, bias in pairs]
        expected = [True, False] * (len(pairs) // 2) + [True] * (not gives_latent)
        if is_linear != expected or (not prefix.startswith("_encoder") and sum(is_linear) != 3):
            raise GateError(f"the weights under {prefix} are not the layers that TD-MPC2 has there")
        self.weights, self.biases = (nn.ParameterList(group) for group in zip(*pairs, strict=True))
        self.inputs, self.outputs = pairs[0][0].shape[-1], pairs[-1][1].shape[-1]
        self.gives_latent = gives_latent

    def forward(
        self, features: Tensor, shared: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        """`shared` has the first inputs once for each group of rows, and `features` the rest.

        `members` picks a member of the ensemble for each group of rows.
        """
        layers = list(zip(self.weights, self.biases, strict=True))
        if members is not None:
            layers = map_tensors(lambda tensor: tensor.index_select(0, members), layers)
        (weight, bias), *later = layers
        if shared is not None:
            size = shared.shape[-1]
            weight, bias = weight[:, size:], functional.linear(shared, weight[:, :size], bias)
        features = _linear(features, weight, bias)
        for index, layer in enumerate(later):
            features = _linear(mish(features), *layer) if index % 2 else _normed(features, *layer)
        return simplicial(features) if self.gives_latent else features


class ImageEncoder(nn.Module):
    def __init__(self, weights: Weights, prefix: str) -> None:
        super().__init__()
        pairs = _pairs(weights, prefix)
        if len(pairs) != len(_STRIDES):
            raise GateError(f"the weights under {prefix} are not four convolutions")
        self.weights, self.biases = (nn.ParameterList(group) for group in zip(*pairs, strict=True))
        self.inputs = pairs[0][0].shape[1]

    def forward(self, images: Tensor) -> Tensor:
        maps = images - 0.5
        for index, layer in enumerate(zip(self.weights, self.biases, _STRIDES, strict=True)):
            maps = functional.conv2d(maps.relu() if index else maps, *layer)
        return simplicial(maps.flatten(1))


def two_hot_mean(logits: Tensor) -> Tensor:
    bins = torch.linspace(-_VALUE_RANGE, _VALUE_RANGE, logits.shape[-1], device=logits.device)
    mean = logits.squeeze(-1) if logits.shape[-1] == 1 else logits.softmax(-1) @ bins
    return symexp(mean)


class Belief(NamedTuple):
    latent: Tensor
    origin: Tensor | None = None
    """For an imagined belief: the latent and action that led to it."""


class TdMpc2(nn.Module):
    encoder: ImageEncoder | Network

    def __init__(self, weights: Weights, units: ActionUnits, discount: float) -> None:
        super().__init__()
        if weights.under("_encoder.rgb."):
            self.encoder = ImageEncoder(weights, "_encoder.rgb.")
        else:
            self.encoder = Network(weights, "_encoder.state.", gives_latent=True)
        self.dynamics = Network(weights, "_dynamics.", gives_latent=True)
        self.reward_head, self.policy, self.critics = (
            Network(weights, prefix, gives_latent=False) for prefix in ("_reward.", "_pi.", "_Qs.")
        )
        self.units, self.discount = units, discount
        self.log_std_min, self.log_std_span = (
            _LOG_STD_RANGE[0],
            _LOG_STD_RANGE[1] - _LOG_STD_RANGE[0],
        )
        if "log_std_min" in weights:
            self.log_std_min = weights.take("log_std_min").item()
            self.log_std_span = weights.take("log_std_dif").item()

    def observe(self, observation: Observation, state: None, noise: Noise) -> Belief:
        (array,) = tensors_of(observation)
        if isinstance(self.encoder, Network):
            return Belief(self.encoder(array))
        # The original shifts its frames at random in evaluation too.
        return Belief(self.encoder(shifted(array.permute(0, 3, 1, 2), noise.uniform(2), _SHIFT)))

    def latent(self, belief: Belief) -> Tensor:
        return belief.latent

    def _joined(self, belief: Belief, action: Tensor) -> Tensor:
        return torch.cat([belief.latent, self.units.to_model(action)], 1)

    def predict(self, belief: Belief, action: Tensor, noise: Noise) -> Belief:
        origin = self._joined(belief, action)
        return Belief(self.dynamics(origin), origin)

    def reward(self, belief: Belief) -> Tensor:
        return two_hot_mean(self.reward_head(belief.origin))

    def _prior_action(self, latent: Tensor, draws: Tensor | float) -> Tensor:
        mean, spread = self.policy(latent).chunk(2, -1)
        log_std = self.log_std_min + self.log_std_span * (spread.tanh() + 1) / 2
        return (mean + draws * log_std.exp()).tanh()

    def explore(self, belief: Belief, draws: Tensor | float) -> Tensor:
        return self.units.to_environment(self._prior_action(belief.latent, draws))

    def act(self, belief: Belief, noise: Noise) -> Decision:
        return Decision(self.explore(belief, 0.0))

    def q(self, belief: Belief, action: Tensor) -> Tensor:
        return two_hot_mean(self.critics(self._joined(belief, action))).mean(0)

    def value(self, belief: Belief) -> Tensor:
        return self.q(belief, self.explore(belief, 0.0))

    def score_plans(self, belief: Belief, plans: Tensor, noise: Noise) -> Tensor:
        """Return the discounted rewards of each plan, plus a value drawn as the original does.

        That is the mean of two critics, which an episode draws for all its plans, at an action that
        each plan draws from the prior.
        """
        _, samples, _, size = plans.shape
        draws = noise.fork("action").normal(samples, size)
        order = noise.fork("critics").uniform(len(self.critics.biases[0])).argsort(stable=True)
        most = _CHUNK_ON_CPU if plans.is_cpu else _CHUNK_ON_GPU
        episodes = max(1, most // (samples * len(self.dynamics.biases[0])))
        parts = (belief.latent, plans, draws, order[:, :_CRITICS_DRAWN])
        chunks = zip(*(part.split(episodes) for part in parts), strict=True)
        return torch.cat([self._scores(*chunk) for chunk in chunks])

    def _scores(self, latent: Tensor, plans: Tensor, draws: Tensor, critics: Tensor) -> Tensor:
        total = plans.new_zeros(plans.shape[:2])
        for step, action in enumerate(plans.unbind(2)):
            given = (torch.cat([latent, action], 2),) if step else (action.contiguous(), latent)
            total.add_(two_hot_mean(self.reward_head(*given)), alpha=self.discount**step)
            latent = self.dynamics(*given)
        last = torch.cat([latent, self._prior_action(latent, draws)], 2)
        values = [two_hot_mean(self.critics(last, members=drawn)) for drawn in critics.unbind(1)]
        return total + self.discount ** plans.shape[2] * torch.stack(values).mean(0)


def read_weights(checkpoint: Path) -> Weights:
    saved = load_tensors(checkpoint, shown(checkpoint))
    state = saved.get("model", saved) if isinstance(saved, dict) else {}
    # TensorDict stores its batch size and device among the weights.
    weights = Weights({name: value for name, value in state.items() if isinstance(value, Tensor)})
    if not weights.under("_dynamics."):
        raise GateError(f"{shown(checkpoint)} is not a TD-MPC2 checkpoint")
    require_understood(saved.keys() - {"model"} if "model" in saved else (), shown(checkpoint))
    return weights


def load(checkpoint: Path, env: EnvSpec, environment: Environment, discount: float) -> TdMpc2:
    weights, actions = read_weights(checkpoint), environment.actions
    if not isinstance(actions, spaces.Box):
        raise GateError("TD-MPC2 needs continuous actions")
    model = TdMpc2(weights, ActionUnits(actions), discount)
    weights.discard("_target_Qs", "_detach_Qs")
    weights.finish()
    sensors, frames = environment.sensors, env.frame_stack.frames if env.frame_stack else 1
    if isinstance(model.encoder, Network):
        takes, given = f"{model.encoder.inputs} features", f"{sensors.size * frames} features"
    else:
        shape = sensors.parts[0].shape
        takes, given = (
            f"images {(64, 64, model.encoder.inputs)}",
            f"images {(*shape[:-1], shape[-1] * frames)}",
        )
    takes += f" and {model.policy.outputs // 2} actions"
    given += f" and {spaces.flatdim(actions)} actions"
    if takes != given:
        raise GateError(f"the checkpoint was trained on {takes}, but {env.id} has {given}")
    return model
