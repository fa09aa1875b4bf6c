"""Format `dreamerv3_torch`. Its checkpoints hold no config, so its defaults are assumed."""

import math
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.envs.batch import Environment
from robustgate.formats.dreamer import Belief, DreamerBase, read_agent, symexp
from robustgate.formats.keys import WithoutConfig, completed_env
from robustgate.formats.weights import Weights

_EPSILON, _SMALLEST_MAP = 1e-3, 4
_CNN, _MLP = "_wm.encoder._cnn.layers", "_wm.encoder._mlp.layers.Encoder_"
_ACTOR = "_task_behavior.actor.layers.Actor_"
_FOR_TRAINING_ONLY = (
    *("_wm.heads.decoder.", "_wm.heads.cont.", "_expl_behavior.", "_task_behavior._"),
    *("_task_behavior.ema_vals", "_task_behavior.actor.std_layer."),
)


def _normed(weights: Weights, linear: str, norm: str) -> list[nn.Module]:
    layer = weights.linear(linear, biased=False)
    return [layer, _layer_norm(weights, norm)]


def _layer_norm(weights: Weights, name: str) -> nn.LayerNorm:
    weight, bias = weights.take(f"{name}.weight"), weights.take(f"{name}.bias")
    norm = nn.LayerNorm(len(weight), _EPSILON, device="meta")
    norm.weight, norm.bias = weight, bias
    return norm


def _stack(weights: Weights, prefix: str) -> list[nn.Module]:
    layers: list[nn.Module] = []
    while f"{prefix}linear{(index := len(layers) // 3)}.weight" in weights:
        layers += [*_normed(weights, f"{prefix}linear{index}", f"{prefix}norm{index}"), nn.SiLU()]
    return layers


class _ImageEncoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.kernels, self.norms = nn.ParameterList(), nn.ModuleList()
        while f"{_CNN}.{(index := 3 * len(self.kernels))}.weight" in weights:
            self.kernels.append(weights.take(f"{_CNN}.{index}.weight"))
            self.norms.append(_layer_norm(weights, f"{_CNN}.{index + 1}.norm"))

    def forward(self, images: Tensor) -> Tensor:
        maps = images - 0.5
        for kernel, norm in zip(self.kernels, self.norms, strict=True):
            padding = kernel.shape[-1] - 2
            padded = nn.functional.pad(
                maps.permute(0, 3, 1, 2), [padding // 2, -(-padding // 2)] * 2
            )
            convolved = nn.functional.conv2d(padded, kernel, stride=2).permute(0, 2, 3, 1)
            maps = nn.functional.silu(norm(convolved))
        return maps.permute(0, 3, 1, 2).flatten(1)


class _Core(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        at = "_wm.dynamics._img_in_layers"
        self.inputs = nn.Sequential(*_normed(weights, f"{at}.0", f"{at}.1"), nn.SiLU())
        at = "_wm.dynamics._cell.layers.GRU_"
        self.gates = nn.Sequential(*_normed(weights, f"{at}linear", f"{at}norm"))

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        inputs = self.inputs(torch.cat([stoch, action], 1))
        reset, candidate, update = self.gates(torch.cat([inputs, deter], 1)).chunk(3, 1)
        return deter.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())


class DreamerV3(DreamerBase):
    def __init__(
        self, weights: Weights, keys: list[list[str]], actions: Space, classes: int, discount: float
    ) -> None:
        super().__init__(keys[0], keys[1], actions)

        def head(prefix: str, name: str) -> nn.Sequential:
            hidden = _stack(weights, f"{prefix}.layers.{name}_")
            return nn.Sequential(*hidden, weights.linear(f"{prefix}.mean_layer"))

        def latent_head(hidden: str, output: str) -> nn.Sequential:
            at = f"_wm.dynamics._{hidden}_out_layers"
            logits = weights.linear(f"_wm.dynamics._{output}_stat_layer")
            layers = [*_normed(weights, f"{at}.0", f"{at}.1"), nn.SiLU(), logits]
            return nn.Sequential(*layers, nn.Unflatten(1, (-1, classes)))

        self.cnn, self.mlp = _ImageEncoder(weights), nn.Sequential(*_stack(weights, _MLP))
        self.core, self.start = _Core(weights), weights.take("_wm.dynamics.W")
        self.posterior_head, self.prior_head = latent_head("obs", "obs"), latent_head("img", "imgs")
        self.actor, self.value_head = (
            head("_task_behavior.actor", "Actor"),
            head("_task_behavior.value", "Value"),
        )
        self.reward_head, self.discount = head("_wm.heads.reward", "Reward"), discount

    def initial_state(self, batch: int) -> Tensor:
        deter = self.start.tanh().expand(batch, -1)
        logits = self.prior_head(deter)
        stoch = nn.functional.one_hot(logits.argmax(2), logits.shape[2]).flatten(1).float()
        return self.core(deter, stoch, deter.new_zeros(batch, self.action_size))

    def value(self, belief: Belief) -> Tensor:
        return _scalar(self.value_head(self.latent(belief)))

    def reward(self, belief: Belief) -> Tensor:
        return _scalar(self.reward_head(self.latent(belief)))


def _scalar(logits: Tensor) -> Tensor:
    return symexp(
        logits.softmax(1) @ torch.linspace(-20, 20, logits.shape[1], device=logits.device)
    )


def _image_side(weights: Weights) -> int | None:
    stages = sum(name.endswith("norm.weight") for name in weights.under(_CNN))
    return _SMALLEST_MAP * 2**stages if stages else None


def _require_categorical(weights: Weights) -> None:
    """A Gaussian latent has a mean and a spread for each of its values."""
    names = ("_wm.dynamics.W", "_wm.dynamics._obs_stat_layer.bias", f"{_ACTOR}linear0.weight")
    if all(name in weights for name in names):
        deter, statistics, features = (weights.shape(name)[-1] for name in names)
        if statistics == 2 * (features - deter):
            raise GateError(
                "the checkpoint has a Gaussian latent (dyn_discrete: 0), and only a categorical "
                "one can be rebuilt. Load it with `format: python`."
            )


def complete(spec: WithoutConfig) -> WithoutConfig:
    path = spec.checkpoint / "latest.pt" if spec.checkpoint.is_dir() else spec.checkpoint
    weights, trained = read_agent(path), dict[str, Any]()
    if not weights.under("_wm."):
        raise GateError(f"{shown(path)} has no `_wm.` weights; is it `format: r2dreamer`?")
    if spec.env.suite == "dmc":
        side = _image_side(weights)
        trained = {"action_repeat": 2, "max_steps": 500, "state": bool(weights.under(_MLP))}
        trained["pixels"] = side and {"size": side}
    return spec.model_copy(update={"checkpoint": path, "env": completed_env(spec.env, trained)})


def load(checkpoint: Path, environment: Environment, classes: int, discount: float) -> DreamerV3:
    weights = read_agent(checkpoint)
    _require_categorical(weights)
    side, first = _image_side(weights), f"{_MLP}linear0.weight"
    parts = sorted(environment.sensors.parts, key=lambda part: part.key or "")
    images = [part for part in parts if part.is_image and side]
    vectors = [part for part in parts if not part.is_image and first in weights]
    trained = ([(side, side)] if side else [], weights.shape(first)[1] if first in weights else 0)
    given = ([part.shape[:2] for part in images], sum(math.prod(part.shape) for part in vectors))
    if trained != given or environment.sensors.joined:
        raise GateError(
            f"the checkpoint was trained on the image sizes and number of features {trained}, in "
            f"a dict, but {environment.spec.id} gives {given}"
        )
    keys = [[part.key or "" for part in group] for group in (images, vectors)]
    model = DreamerV3(weights, keys, environment.actions, classes, discount)
    weights.discard(*_FOR_TRAINING_ONLY)
    weights.finish()
    return model
