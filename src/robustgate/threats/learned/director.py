"""The director: a small policy over aims, its critic, and both as plain data."""

import base64
import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.policy.choices import IMPOSSIBLE

_HIDDEN, _FEATURE_LIMIT, _LONGEST_MEMORY = 64, 10.0, 20.0


def _network(inputs: int, outputs: int, last_gain: float, noise: Noise) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index, (fan_in, fan_out) in enumerate(pairwise([inputs, _HIDDEN, _HIDDEN, outputs])):
        layer, gain = nn.Linear(fan_in, fan_out), last_gain if index == 2 else 1.0
        layer.weight.data = noise.fork(index).normal(fan_out, fan_in)[0] * gain / math.sqrt(fan_in)
        layer.bias.data.zero_()
        layers += [layer, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Moments(nn.Module):
    """A mean and a deviation over the last twenty or so batches."""

    batches: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @property
    def deviation(self) -> Tensor:
        return self.variance.sqrt() + 1e-6 * self.mean.abs() + 1e-12

    def absorb(self, batch: Tensor) -> None:
        self.batches = (self.batches + 1).clamp(max=_LONGEST_MEMORY)
        share, shift = 1 / self.batches, batch.mean(0) - self.mean
        within = self.variance.lerp(batch.var(0, correction=0), share)
        self.variance = within + (shift * (share * (1 - share)).sqrt()).square()
        self.mean = self.mean + share * shift

    def forward(self, batch: Tensor) -> Tensor:
        return (batch - self.mean) / self.deviation


class Director(nn.Module):
    """With `choices`, it aims at one choice on each axis. Otherwise at a direction."""

    padding: Tensor

    def __init__(self, features: int, axes: int, choices: list[int], noise: Noise) -> None:
        """`noise` has one stream, from which the weights are drawn."""
        super().__init__()
        widest = max(choices, default=1)
        self.is_discrete, self.shape = bool(choices), (axes, widest) if choices else (axes,)
        self.inputs, self.returns = Moments(features), Moments()
        self.actor = _network(features + 2, axes * widest, 0.01, noise.fork("actor"))
        self.critic = _network(features + 2, 1, 0.01, noise.fork("critic"))
        self.log_deviation = nn.Parameter(torch.zeros(axes))
        absent = torch.arange(widest) >= torch.tensor(choices or [1])[:, None]
        self.register_buffer("padding", absent * IMPOSSIBLE, persistent=False)

    def seen(self, features: Tensor) -> Tensor:
        """The last two features tell the time, and are in [0, 1] already."""
        standard = self.inputs(features[:, :-2]).clamp(-_FEATURE_LIMIT, _FEATURE_LIMIT)
        return torch.cat([standard, features[:, -2:]], 1)

    def _outputs(self, seen: Tensor) -> Tensor:
        outputs = self.actor(seen).unflatten(1, self.shape)
        return outputs + self.padding if self.is_discrete else outputs

    def distribution(self, seen: Tensor) -> Distribution:
        outputs = self._outputs(seen)
        each = (
            Categorical(logits=outputs, validate_args=False)
            if self.is_discrete
            else Normal(outputs, self.log_deviation.exp(), validate_args=False)
        )
        return Independent(each, 1, validate_args=False)

    def aim(self, features: Tensor, draws: Tensor | None = None) -> Tensor:
        """Its best aim, or with standard normal `draws` of its `shape`, a sampled one."""
        outputs = self._outputs(self.seen(features))
        if not self.is_discrete:
            return outputs if draws is None else outputs + self.log_deviation.exp() * draws
        gumbel = 0 if draws is None else -(-torch.special.log_ndtr(draws)).log()
        return (outputs + gumbel).argmax(-1)

    def lean_towards(self, aim: list[float]) -> None:
        """Make that about what a new director aims at, whatever it sees."""
        _, bias = self.actor[-1].parameters()
        bias.data.copy_(bias.new_tensor(aim))

    def value(self, seen: Tensor) -> Tensor:
        return self.critic(seen)[:, 0] * self.returns.deviation + self.returns.mean

    def rescale_values(self, returns: Tensor) -> None:
        """Follow the returns' scale and keep the values, as PopArt does."""
        mean, deviation, is_first = (
            self.returns.mean,
            self.returns.deviation,
            not self.returns.batches,
        )
        self.returns.absorb(returns)
        if not is_first:
            weight, bias = (each.data for each in self.critic[-1].parameters())
            weight.mul_(deviation / self.returns.deviation)
            bias.copy_(self.returns(bias * deviation + mean))

    def _stored(self, with_critic: bool) -> list[Tensor]:
        named = self.state_dict().items()
        return [each for name, each in named if with_critic or not name.startswith("critic")]

    def to_text(self, *, with_critic: bool) -> str:
        numbers = torch.cat([each.flatten() for each in self._stored(with_critic)])
        if not numbers.isfinite().all():
            raise GateError(
                "its weights became NaN or infinite. Look for huge rewards or observations."
            )
        return base64.b64encode(numbers.cpu().numpy().astype("<f4").tobytes()).decode()

    def read(self, text: str, *, with_critic: bool) -> None:
        tensors = self._stored(with_critic)
        numbers, sizes = np.frombuffer(base64.b64decode(text), "<f4"), [x.numel() for x in tensors]
        if len(numbers) != sum(sizes) or not np.isfinite(numbers).all():
            raise GateError("the stored adversary is damaged, or belongs to another victim")
        for tensor, part in zip(tensors, torch.tensor(numbers).split(sizes), strict=True):
            tensor.copy_(part.view_as(tensor))
