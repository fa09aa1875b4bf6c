"""Rebuilds a DreamerV3 agent in torch, from the arrays that JAX saved and the run's config."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import Sensor
from robustgate.formats.dreamer import (
    Belief,
    BlockLinear,
    DreamerBase,
    block_gru_step,
    gated,
    symexp,
    symlog,
)
from robustgate.formats.dreamerv3.run import CURRENT, OF_2023, OF_2024, Config
from robustgate.formats.r2dreamer import two_hot_mean
from robustgate.formats.weights import Weights, require_understood, unpickled
from robustgate.policy.convolutions import SameConvolution
from robustgate.policy.protocol import Decision, Observation

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": partial(nn.GELU, approximate="tanh"),
    "mish": nn.Mish,
}
_FOR_TRAINING_ONLY = re.compile(
    r"(wm/)?(dec|cont?)/|(\w+/)*(\w+_)?opt/|slowval(_count)?/|slowcritic/|updater/|(ret|adv)norm/"
    r"|expl_behavior/|task_behavior/(ac/retnorm_extr|critic/(slow|updates))/"
)


@dataclass(frozen=True)
class _Names:
    """What one generation calls its layers. `{}` is a layer's number, or the action's key."""

    convolution: str
    vector: str
    posterior: tuple[str, str]
    """As for each stack below: the hidden layers, and then the output."""
    prior: tuple[str, str]
    value: tuple[str, str]
    reward: tuple[str, str]
    actor: tuple[str, str, str, str]
    """The hidden layers, the logits, the mean and the spread."""
    shift: str
    """A LayerNorm's."""
    memory: tuple[str, str] = ("", "")
    """The block GRU's."""


_NAMES = {
    OF_2023.name: _Names(
        "wm/enc/cnn/s{}res",
        "wm/enc/mlp/h{}",
        ("wm/rssm/obs_out", "wm/rssm/obs_stats"),
        ("wm/rssm/img_out", "wm/rssm/img_stats"),
        ("task_behavior/critic/net/h{}", "task_behavior/critic/net/dist_out/out"),
        ("wm/rew/h{}", "wm/rew/dist_out/out"),
        (
            "task_behavior/ac/actor/h{}",
            "task_behavior/ac/actor/dist_{}/out",
            "task_behavior/ac/actor/dist_{}/out",
            "task_behavior/ac/actor/dist_{}/std",
        ),
        "bias",
    ),
    OF_2024.name: _Names(
        "enc/conv{}",
        "enc/mlp{}",
        ("dyn/obs{}", "dyn/obslogit"),
        ("dyn/img{}", "dyn/imglogit"),
        ("critic/h{}", "critic/dist/out"),
        ("rew/h{}", "rew/dist/out"),
        ("actor/h{}", "actor/{}/out", "actor/{}/out", "actor/{}/std"),
        "offset",
        ("dyn/dyn{}", "dyn/dyncore"),
    ),
    CURRENT.name: _Names(
        "enc/cnn{}",
        "enc/mlp{}",
        ("dyn/obs{}", "dyn/obslogit"),
        ("dyn/prior{}", "dyn/priorlogit"),
        ("val/mlp/linear{}", "val/head/logits"),
        ("rew/mlp/linear{}", "rew/head/logits"),
        ("pol/mlp/linear{}", "pol/head/{}/logits", "pol/head/{}/mean", "pol/head/{}/stddev"),
        "shift",
        ("dyn/dynhid{}", "dyn/dyngru"),
    ),
}


class _PaddedConvolution(nn.Sequential):
    """As `SameConvolution`, for any stride. XLA puts the padding's odd row and column last."""

    def __init__(self, weight: nn.Parameter, stride: int, size: list[int]) -> None:
        outputs, inputs, height, width = weight.shape
        rows, columns = (
            max(extent - 1 - (side - 1) % stride, 0)
            for extent, side in zip((height, width), size, strict=True)
        )
        padding = (rows // 2, columns // 2)
        layer = nn.Conv2d(
            inputs, outputs, (height, width), stride, padding, bias=False, device="meta"
        )
        layer.weight = weight
        odd = [nn.ZeroPad2d((0, columns % 2, 0, rows % 2))] if rows % 2 or columns % 2 else []
        super().__init__(*odd, layer)

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Stage(nn.Module):
    """Takes and gives (batch, height, width, channel)."""

    def __init__(self, convolution: nn.Module, bias: nn.Parameter | None, pools: bool) -> None:
        super().__init__()
        self.convolution, self.bias, self.pools = convolution, bias, pools

    def forward(self, images: Tensor) -> Tensor:
        maps = self.convolution(images)
        if self.pools:
            maps = nn.functional.max_pool2d(maps.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        return maps if self.bias is None else maps + self.bias


class _Layers:
    """Builds layers as the run's generation did, and takes their weights."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights, self.config = weights, config
        self.generation = config.generation
        self.names = _NAMES[self.generation.name]

    def size(self, name: str, axis: int) -> int:
        if f"{name}/kernel" not in self.weights:
            raise GateError(f"the checkpoint lacks the weights {name}/kernel")
        return self.weights.shape(f"{name}/kernel")[axis]

    def _bias(self, name: str, network: str | None) -> nn.Parameter | None:
        """In 2023, a layer that was normalised had none."""
        if network and self.generation is OF_2023 and self.config.of(network, "norm") != "none":
            return None
        return self.weights.take(f"{name}/bias")

    def linear(self, name: str, network: str | None = None) -> nn.Module:
        """`network` is given for a hidden layer."""
        kernel, bias = self.weights.take(f"{name}/kernel"), self._bias(name, network)
        if kernel.ndim == 3 and bias is not None:
            return BlockLinear(kernel, bias)
        layer = nn.Linear(len(kernel), kernel.shape[1], device="meta")
        layer.weight = nn.Parameter(kernel.T.contiguous(), requires_grad=False)
        layer.register_parameter("bias", bias)
        return layer

    def norm(self, layer: str, network: str) -> nn.Module:
        kind, name = self.config.of(network, "norm"), f"{layer}/norm"
        if kind == "none":
            return nn.Identity()
        if self.generation is CURRENT:
            name = layer.replace("linear", "norm") if "/linear" in layer else f"{layer}norm"
        scale = self.weights.take(f"{name}/scale")
        epsilon = 1e-3 if self.generation is OF_2023 else 1e-4
        norm = (nn.RMSNorm if kind == "rms" else nn.LayerNorm)(len(scale), epsilon, device="meta")
        norm.weight = scale
        if kind == "layer":
            norm.bias = self.weights.take(f"{name}/{self.names.shift}")
        return norm

    def _activated(self, name: str, network: str) -> list[nn.Module]:
        return [self.norm(name, network), _ACTIVATIONS[self.config.of(network, "act")]()]

    def stack(self, pattern: str, network: str, count: int = 1) -> nn.Sequential:
        layers = nn.Sequential()
        for name in map(pattern.format, range(count)):
            layers.extend([self.linear(name, network), *self._activated(name, network)])
        return layers

    def latent_head(self, names: tuple[str, str], depth: str) -> nn.Sequential:
        count = 1 if self.generation is OF_2023 else self.config.of("rssm", depth)
        shape = (self.config.of("rssm", "stoch"), self.config.of("rssm", "classes"))
        if math.prod(shape) != self.size(names[1], 1):
            raise GateError(
                f"the config has {shape[0]} latents of {shape[1]} classes, which the weights "
                f"{names[1]} do not give. The checkpoint is from another run."
            )
        hidden = self.stack(names[0], "rssm", count)
        return nn.Sequential(*hidden, self.linear(names[1]), nn.Unflatten(1, shape))

    def head(self, names: tuple[str, str], network: str) -> nn.Sequential:
        bins = self.config.of(network, "bins")
        if self.size(names[1], 1) != bins + (bins % 2 if self.generation is OF_2024 else 0):
            raise GateError(
                f"the config has {bins} bins, which the weights {names[1]} do not give. The "
                "checkpoint is from another run."
            )
        hidden = self.stack(names[0], network, self.config.of(network, "layers"))
        return nn.Sequential(*hidden, self.linear(names[1]))

    def _convolution(self, name: str, stride: int, size: list[int]) -> nn.Module:
        kernel = self.weights.take(f"{name}/kernel").permute(3, 2, 0, 1)
        weight = nn.Parameter(kernel.contiguous(memory_format=torch.channels_last), False)
        if stride == 1 and weight.shape[2] % 2:
            return SameConvolution(weight)
        return _PaddedConvolution(weight, stride, size)

    def image_encoder(self, size: list[int]) -> tuple[nn.Sequential, int]:
        """With the number of features that it gives."""
        config, layers, channels = self.config, nn.Sequential(), 0
        if self.generation is OF_2023:
            count = int(math.log2(size[1]) - math.log2(config.of("encoder", "minres")))
        else:
            count = len(config.of("encoder", "mults"))
        pools = self.generation is CURRENT and not config.has_set("encoder", "strided")
        for index, name in enumerate(map(self.names.convolution.format, range(count))):
            halves = index > 0 or not config.has_set("encoder", "outer", "debug_outer")
            channels = self.size(name, 3)
            convolution = self._convolution(name, 2 if halves and not pools else 1, size)
            if halves and pools and (size[0] % 2 or size[1] % 2):
                raise GateError("the run's encoder cannot halve an image of this size so often")
            stage = _Stage(convolution, self._bias(name, "encoder"), halves and pools)
            layers.extend([stage, *self._activated(name, "encoder")])
            size = [-(-side // 2) for side in size] if halves else size
        return layers.append(nn.Flatten()), channels * math.prod(size)

    def action_key(self) -> str:
        """The environment names its action, and the actor's output layer is named after that."""
        pattern = f"({'|'.join(self.names.actor[1:3]).replace('{}', '([^/]+)')})/kernel"
        matches = filter(None, (re.fullmatch(pattern, name) for name in self.weights.under("")))
        keys = sorted({match[2] or match[3] for match in matches})
        if len(keys) > 1:
            raise GateError(
                f"the run has a dict of actions ({', '.join(keys)}), and only one array can be "
                "rebuilt. Load it with `format: python`."
            )
        return keys[0] if keys else "action"


class _Gru(nn.Module):
    def __init__(self, layers: _Layers) -> None:
        super().__init__()
        self.inputs = layers.stack("wm/rssm/img_in", "rssm")
        gates = "wm/rssm/gru"
        self.gates = nn.Sequential(layers.linear(gates, "rssm"), layers.norm(gates, "rssm"))

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        inputs = self.inputs(torch.cat([stoch, action], 1))
        return gated(deter, *self.gates(torch.cat([deter, inputs], 1)).chunk(3, 1))


class _BlockGru(nn.Module):
    def __init__(self, layers: _Layers) -> None:
        super().__init__()
        hidden, gates = layers.names.memory
        self.blocks = layers.size(gates, 0)
        self.inputs = nn.ModuleList(layers.stack(f"dyn/dynin{index}", "rssm") for index in range(3))
        self.gates = layers.stack(hidden, "rssm", layers.config.of("rssm", "dynlayers"))
        self.gates.append(layers.linear(gates))

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        parts = zip(self.inputs, (deter, stoch, action), strict=True)
        shared = torch.cat([layer(part) for layer, part in parts], 1)
        return block_gru_step(deter, shared, self.gates, self.blocks)


class JaxDreamer(DreamerBase):
    """It samples both its latent and its action, as every generation does in evaluation."""

    def __init__(
        self, layers: _Layers, images: list[Sensor], vectors: list[Sensor], actions: Space
    ) -> None:
        image_keys, vector_keys = ([part.key or "" for part in own] for own in (images, vectors))
        super().__init__(image_keys, vector_keys, actions)
        config, names = layers.config, layers.names
        self.is_of_2023 = layers.generation is OF_2023
        self.deter_size = config.of("rssm", "deter")
        self.stoch_size = config.of("rssm", "stoch") * config.of("rssm", "classes")
        self.reads_memory = not config.has_set("rssm", "absolute")
        self.takes_symlog = config.has_set("encoder", "symlog", "symlog_inputs")
        self.uniform_mix = config.of("rssm", "unimix")
        self.discount = 1 - 1 / config[layers.generation.horizon]
        self.value_bins, self.reward_bins = config.of("value", "bins"), config.of("reward", "bins")
        self._build_posterior(layers, images)
        self._build_actor(layers)
        self.prior_head = layers.latent_head(names.prior, "imglayers")
        self.core = _Gru(layers) if self.is_of_2023 else _BlockGru(layers)
        self.value_head = layers.head(names.value, "value")
        self.reward_head = layers.head(names.reward, "reward")
        is_learned = self.is_of_2023 and config.of("rssm", "initial") == "learned"
        self.start = layers.weights.take("wm/rssm/initial") if is_learned else None

    def _build_posterior(self, layers: _Layers, images: list[Sensor]) -> None:
        config, names = layers.config, layers.names
        features = self.deter_size if self.reads_memory else 0
        if images:
            self.cnn, from_images = layers.image_encoder(list(images[0].shape[:2]))
            features += from_images
        if self.vector_keys:
            count = config.of("encoder", "mlp_layers" if self.is_of_2023 else "layers")
            features += layers.size(names.vector.format(count - 1), 1)
            self.mlp = layers.stack(names.vector, "encoder", count)
        if (trained := layers.size(names.posterior[0].format(0), 0)) != features:
            raise GateError(
                f"the checkpoint's posterior takes {trained} features, and this environment and "
                f"config give {features}. Check the size of the images, and whose config it is."
            )
        self.posterior_head = layers.latent_head(names.posterior, "obslayers")

    def _build_actor(self, layers: _Layers) -> None:
        config, key = layers.config, layers.action_key()
        hidden, (logits, mean, spread) = layers.names.actor[0], layers.names.actor[1:]
        logits, mean, spread = (name.format(key) for name in (logits, mean, spread))
        is_continuous = f"{spread}/kernel" in layers.weights
        output = mean if is_continuous else logits
        trained = _described(layers.size(output, 1), is_continuous)
        if trained != (given := _described(self.action_size, self.units is not None)):
            raise GateError(
                f"the checkpoint was trained on {trained}, but the environment takes {given}. "
                "Check env.id."
            )
        self.actor = layers.stack(hidden, "actor", config.of("actor", "layers"))
        self.action_head = layers.linear(output)
        self.spread_head = layers.linear(spread) if is_continuous else nn.Identity()
        self.least_std, self.most_std = config.of("actor", "minstd"), config.of("actor", "maxstd")
        # The current code has this key too, but its categorical actor never applies it.
        self.action_mix = 0.0 if layers.generation is CURRENT else config.of("actor", "unimix")

    def initial_state(self, batch: int) -> Tensor:
        zeros = next(self.core.parameters()).new_zeros
        deter, stoch = zeros(batch, self.deter_size), zeros(batch, self.stoch_size)
        if self.start is not None:
            deter = deter + self.start.tanh()
            logits = self.prior_head(deter)
            stoch = nn.functional.one_hot(logits.argmax(2), logits.shape[2]).flatten(1).float()
        return self.core(deter, stoch, zeros(batch, self.action_size))

    def observe(self, observation: Observation, state: Tensor, noise: Noise) -> Belief:
        arrays = {"": observation} if isinstance(observation, Tensor) else observation
        parts = []
        if self.vector_keys:
            vector = torch.cat([arrays[key].reshape(len(state), -1) for key in self.vector_keys], 1)
            parts.append(self.mlp(symlog(vector) if self.takes_symlog else vector))
        if self.image_keys:
            images = torch.cat([arrays[key] for key in self.image_keys], -1)
            parts.insert(0 if self.is_of_2023 else 1, self.cnn(images - 0.5))
        logits = self.posterior_head(torch.cat([state, *parts] if self.reads_memory else parts, 1))
        return self._sampled(state, logits, noise)

    def advance(self, belief: Belief, action: Tensor) -> Tensor:
        if self.units is None:
            return super().advance(belief, action)
        action = self.units.to_model(action)
        return self.core(belief.deter, belief.stoch, action / action.abs().clamp(min=1).detach())

    def latent(self, belief: Belief) -> Tensor:
        return torch.cat([belief.deter, belief.stoch], 1)

    def act(self, belief: Belief, noise: Noise) -> Decision:
        """An attack aims at the logits or the mean, since it cannot know the draw."""
        features = self.actor(self.latent(belief))
        output = self.action_head(features)
        if self.units is None:
            chances = output.softmax(1) * (1 - self.action_mix) + self.action_mix / output.shape[1]
            return Decision(noise.one_hot(chances).argmax(1), logits=output)
        share = (self.spread_head(features) + 2).sigmoid()
        mean, std = output.tanh(), self.least_std + (self.most_std - self.least_std) * share
        action = (mean + std * noise.normal(self.action_size)).clamp(-1, 1)
        return Decision(self.units.to_environment(action), mean=self.units.to_environment(mean))

    def _scalar(self, logits: Tensor, bins: int) -> Tensor:
        if self.is_of_2023:
            return symexp(logits.softmax(1) @ torch.linspace(-20, 20, bins, device=logits.device))
        return two_hot_mean(logits[:, :bins])  # April 2024 pads an odd number of bins

    def value(self, belief: Belief) -> Tensor:
        return self._scalar(self.value_head(self.latent(belief)), self.value_bins)

    def reward(self, belief: Belief) -> Tensor:
        return self._scalar(self.reward_head(self.latent(belief)), self.reward_bins)


def _described(count: int, is_continuous: bool) -> str:
    return f"{count} {'continuous' if is_continuous else 'discrete'} actions"


def read_weights(path: Path) -> Weights:
    """Without those that training alone needs, which are most of the file."""
    try:
        saved = unpickled(path)
    except Exception as error:  # a damaged pickle can fail anywhere
        raise GateError(f"{shown(path)} is truncated or is not a pickle of arrays") from error
    for key, beside in (("agent", "replay"), ("params", "^counters$")):
        if isinstance(saved, Mapping) and key in saved:
            others = [name for name in saved if name != key and not re.search(beside, str(name))]
            require_understood(others, shown(path))
            saved = saved[key]
    if not (isinstance(saved, Mapping) and any(str(name).endswith("/kernel") for name in saved)):
        raise GateError(f"{shown(path)} holds no DreamerV3 agent's weights")
    tensors = {}
    for key, array in saved.items():
        if _FOR_TRAINING_ONLY.match(name := str(key).removeprefix("agent/")):
            continue
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "fiu"):
            raise GateError(f"the entry {name} of {shown(path)} is not an array of numbers")
        tensors[name] = torch.tensor(array)
    return Weights(tensors)


def _inputs(layers: _Layers, environment: Environment) -> tuple[list[Sensor], list[Sensor]]:
    """The images and vectors that the encoder reads, in its order."""
    config, names = layers.config, layers.names
    parts = [
        part
        for part in environment.sensors.parts
        # The key that training gave a lone array is not recorded.
        if part.key is None or config.reads("/".join(part.path), part.is_image)
    ]
    if layers.generation is CURRENT:  # the earlier ones keep the environment's order
        parts.sort(key=lambda part: "/".join(part.path))
    for part in parts:
        if part.is_discrete or (len(part.shape) != 3 if part.is_image else len(part.shape) > 2):
            raise GateError(
                f"{part.key or 'the observation'} is neither an image of bytes (height, width, "
                "channel) nor a vector of real numbers, and only those can be rebuilt. Load the "
                "run with `format: python`."
            )
    images = [part for part in parts if part.is_image]
    vectors = [part for part in parts if not part.is_image]
    trained = [
        layers.size(first, axis) if f"{first}/kernel" in layers.weights else 0
        for first, axis in ((names.convolution.format(0), 2), (names.vector.format(0), 0))
    ]
    given = [sum(part.shape[2] for part in images), sum(part.low.size for part in vectors)]
    if trained != given:
        raise GateError(
            "the checkpoint was trained on {} image channels and {} state features, but {} gives "
            "{} and {}. Check env.id, env.pixels and env.state.".format(
                *trained, environment.spec.id, *given
            )
        )
    size = config.get(f"env.{config.suite}.size")
    for image in images:
        # Strides round up, so a slightly different size would run, and be another controller.
        if size and list(image.shape[:2]) != size:
            raise GateError(
                f"the checkpoint was trained on images of size {size}, not {list(image.shape[:2])}"
            )
    return images, vectors


def load(checkpoint: Path, config: Path, environment: Environment) -> JaxDreamer:
    layers = _Layers(read_weights(checkpoint), Config(config))
    if not isinstance(environment.actions, spaces.Box | spaces.Discrete):
        raise GateError(
            f"only Box and Discrete actions can be rebuilt, and these are {environment.actions}. "
            "Load the run with `format: python`."
        )
    model = JaxDreamer(layers, *_inputs(layers, environment), environment.actions)
    layers.weights.finish()
    return model
