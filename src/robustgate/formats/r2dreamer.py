"""Rebuilds an r2dreamer agent from its weights and its run's Hydra config."""

import math
import re
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
import yaml
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from robustgate.config.base import parse_number
from robustgate.core.errors import GateError, shown
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import Sensor
from robustgate.formats.dreamer import Belief, BlockLinear, DreamerBase, block_gru_step, read_agent
from robustgate.formats.files import fetched_beside
from robustgate.formats.keys import WithConfig, completed_env
from robustgate.formats.weights import Weights
from robustgate.policy.convolutions import SameConvolution

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_LONG_DOMAINS = ("ball_in_cup", "point_mass", "humanoid_CMU")
_MATCHES_NOTHING = ("$^", "^$")
_SIMULATORS_LIMIT = {"dmc": 1000, "metaworld": 500}
_EPSILON = 1e-4
_FOR_TRAINING_ONLY = (
    *("_frozen_", "_slow_value.", "return_ema.", "cont.", "decoder.", "prj."),
    *("_prototypes", "obs_proj.", "feat_proj.", "_ema_"),  # DreamerPro
)


class Config:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._data = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise GateError(f"{shown(path)} is not valid YAML: {error}") from None

    def __getitem__(self, key: str) -> Any:
        """The value at a dotted key. Hydra saves `${...}` unresolved."""
        try:
            value = reduce(getitem, key.split("."), self._data)
        except (KeyError, TypeError):
            raise GateError(
                f"{shown(self._path)} lacks {key}, so it is not an r2dreamer run's config"
            ) from None
        reference = isinstance(value, str) and _REFERENCE.fullmatch(value)
        return self[reference[1]] if reference else value

    def number(self, key: str) -> float:
        return parse_number(self[key])

    def reads(self, encoder: str, key: str) -> bool:
        """Whether the `cnn` or `mlp` encoder was given this observation key."""
        return bool(re.match(self[f"model.encoder.{encoder}_keys"], key))

    def environment(self) -> dict[str, Any]:
        """The `env:` mapping of training, or as much of it as we can build."""
        suite, _, task = self["env.task"].partition("_")
        if suite not in _SIMULATORS_LIMIT:
            return {}
        repeat = int(self.number("env.action_repeat"))
        limit = min(int(self.number("env.time_limit")), _SIMULATORS_LIMIT[suite])
        name, camera = _dm_control(task) if suite == "dmc" else self._meta_world(task)
        return {
            "id": f"{suite}/{name}",
            "action_repeat": repeat,
            "max_steps": limit // repeat,
            "pixels": {"size": self["env.size"], **camera} if self.reads("cnn", "image") else None,
            "state": self["model.encoder.mlp_keys"] not in _MATCHES_NOTHING,
        }

    def _meta_world(self, task: str) -> tuple[str, dict[str, Any]]:
        camera = self["env.camera"]
        moved = {"camera_position": (0.75, 0.075, 0.7), "flip": True}
        return f"{task}-v3", {"camera": camera, **(moved if camera == "corner2" else {})}


def _dm_control(task: str) -> tuple[str, dict[str, Any]]:
    domain = next((name for name in _LONG_DOMAINS if task.startswith(name)), task.split("_")[0])
    camera = {"quadruped": 2, "fish": 3}.get(domain, 0)
    return f"{domain}-{task[len(domain) + 1 :]}", {"camera": camera}


class Norm(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.scale = weights.take(f"{name}.weight")

    def forward(self, features: Tensor) -> Tensor:
        return functional.rms_norm(features, self.scale.shape, self.scale, _EPSILON)


def block_linear(weights: Weights, name: str) -> BlockLinear:
    # Saved as (output, input, block), which every product would have to copy.
    by_block = weights.take(f"{name}.weight").permute(2, 1, 0).contiguous()
    return BlockLinear(nn.Parameter(by_block, False), weights.take(f"{name}.bias"))


def stack(
    weights: Weights, linear: str, norm: str, activation: type[nn.Module], blocks: bool = False
) -> list[nn.Module]:
    """Layers named `linear` and `norm` with 0, 1 and so on appended, as many as there are."""
    layers: list[nn.Module] = []
    while f"{linear}{(index := len(layers) // 3)}.weight" in weights:
        name = f"{linear}{index}"
        layers.append(block_linear(weights, name) if blocks else weights.linear(name))
        layers += [Norm(weights, f"{norm}{index}"), activation()]
    return layers


class ConvStage(nn.Module):
    """Takes and gives (batch, height, width, channel)."""

    def __init__(self, weights: Weights, conv: str, norm: str) -> None:
        super().__init__()
        self.convolution = SameConvolution(weights.take(f"{conv}.weight"))
        self.bias, self.norm = weights.take(f"{conv}.bias"), Norm(weights, norm)

    def forward(self, images: Tensor) -> Tensor:
        pooled = functional.max_pool2d(self.convolution(images).permute(0, 3, 1, 2), 2)
        return self.norm(pooled.permute(0, 2, 3, 1) + self.bias)


class ImageEncoder(nn.Module):
    def __init__(self, weights: Weights, prefix: str, activation: type[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        while f"{prefix}.{(index := 2 * len(self.stages))}.weight" in weights:
            self.stages.append(ConvStage(weights, f"{prefix}.{index}", f"{prefix}.{index + 2}"))
            self.stages.append(activation())

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images - 0.5).permute(0, 3, 1, 2).flatten(1)


class Core(nn.Module):
    """The block GRU that turns the last step's state and action into this step's memory."""

    def __init__(self, weights: Weights, activation: type[nn.Module]) -> None:
        super().__init__()
        at = "rssm._deter_net._dyn_"
        linears = [weights.linear(f"{at}in{index}.0") for index in range(3)]
        self.input_sizes = [linear.in_features for linear in linears]
        self.inputs = nn.ModuleList(
            nn.Sequential(linear, Norm(weights, f"{at}in{index}.1"), activation())
            for index, linear in enumerate(linears)
        )
        hidden = stack(weights, f"{at}hid.dyn_hid_", f"{at}hid.norm_", activation, blocks=True)
        gates = block_linear(weights, f"{at}gru")
        self.blocks, self.gates = len(gates.weight), nn.Sequential(*hidden, gates)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        parts = (deter, stoch, action / action.abs().clamp(min=1).detach())
        shared = torch.cat([layer(x) for layer, x in zip(self.inputs, parts, strict=True)], 1)
        return block_gru_step(deter, shared, self.gates, self.blocks)


def two_hot_mean(logits: Tensor) -> Tensor:
    """The outer bins are near 5e8, so each is summed with its mirror image before the rest."""
    count = logits.shape[1]
    # The lower half as training spaced it, which stops short of the centre for an odd count.
    exponents = torch.linspace(-20, 0, (count + 1) // 2, device=logits.device)[: count // 2]
    sizes, chances = exponents.abs().expm1(), logits.softmax(1)
    return (chances.flip(1)[:, : count // 2] * sizes - chances[:, : count // 2] * sizes).sum(1)


class Dreamer(DreamerBase):
    core: Core

    def __init__(
        self,
        weights: Weights,
        config: Config,
        image_keys: list[str],
        vector_keys: list[str],
        actions: Space,
    ) -> None:
        super().__init__(image_keys, vector_keys, actions)

        def activation(part: str) -> type[nn.Module]:
            return getattr(nn, config[f"model.{part}.act"])

        def head(name: str, part: str) -> nn.Sequential:
            at = f"{name}.mlp.layers.{name}_"
            hidden = stack(weights, f"{at}linear", f"{at}norm", activation(part))
            return nn.Sequential(*hidden, weights.linear(f"{name}.last"))

        def latent_head(name: str) -> nn.Sequential:
            at = f"rssm._{name}.{name}_"
            hidden = stack(weights, at, f"{at}n_", activation("rssm"))
            classes = int(config.number("model.rssm.discrete"))
            logits = weights.linear(f"{at}logit")
            return nn.Sequential(*hidden, logits, nn.Unflatten(1, (-1, classes)))

        if image_keys:
            self.cnn = ImageEncoder(weights, "encoder.encoders.0.layers", activation("encoder.cnn"))
        if vector_keys:
            at = f"encoder.encoders.{int(bool(image_keys))}.layers.mlp_encoder_"
            layers = stack(weights, f"{at}linear", f"{at}norm", activation("encoder.mlp"))
            self.mlp = nn.Sequential(*layers)
        self.takes_symlog = bool(config["model.encoder.mlp.symlog_inputs"])
        self.core = Core(weights, activation("rssm"))
        self.posterior_head, self.prior_head = latent_head("obs_net"), latent_head("img_net")
        self.actor, self.value_head = head("actor", "actor"), head("value", "critic")
        self.reward_head = head("reward", "reward")
        self.uniform_mix = config.number("model.rssm.unimix_ratio")
        self.discount = 1 - 1 / config.number("model.horizon")

    def initial_state(self, batch: int) -> Tensor:
        weight = next(self.core.parameters())
        return self.core(*(weight.new_zeros(batch, size) for size in self.core.input_sizes))

    def value(self, belief: Belief) -> Tensor:
        return two_hot_mean(self.value_head(self.latent(belief)))

    def reward(self, belief: Belief) -> Tensor:
        return two_hot_mean(self.reward_head(self.latent(belief)))


def complete(spec: WithConfig, named: Path | None) -> WithConfig:
    weights = spec.checkpoint / "latest.pt" if spec.checkpoint.is_dir() else spec.checkpoint
    config = named or fetched_beside(weights, spec.USUAL_CONFIG)
    if not weights.is_file():
        raise GateError(f"the run folder {shown(spec.checkpoint)} has no latest.pt")
    if not config.is_file():
        raise GateError(
            f"the run's config, {shown(config)}, is missing. Copy the whole run folder with its "
            "hidden .hydra folder, or name the file under `config:`."
        )
    if spec.env.flatten or spec.env.frame_stack:
        raise GateError(
            "r2dreamer takes a dict of single frames; remove env.flatten and frame_stack"
        )
    trained = Config(config).environment()
    if not trained and not spec.env.id:
        raise GateError(f"the run's task {Config(config)['env.task']} needs `env: {{id: ...}}`")
    update = {"checkpoint": weights, "config": config, "env": completed_env(spec.env, trained)}
    return spec.model_copy(update=update)


def load(checkpoint: Path, config_file: Path, environment: Environment) -> Dreamer:
    config, weights = Config(config_file), read_agent(checkpoint)
    images, vectors = _inputs(config, weights, environment)
    _require_actor(config, environment)
    _require_depths(config, weights, bool(images), bool(vectors))
    image_keys, vector_keys = ([part.key or "" for part in group] for group in (images, vectors))
    model = Dreamer(weights, config, image_keys, vector_keys, environment.actions)
    weights.discard(*_FOR_TRAINING_ONLY)
    weights.finish()
    actions = environment.actions
    given = int(actions.n) if isinstance(actions, spaces.Discrete) else spaces.flatdim(actions)
    if model.core.input_sizes[2] != given:
        raise GateError(
            f"the checkpoint was trained on {model.core.input_sizes[2]} actions, but "
            f"{environment.spec.id} takes {given}. Check env.id."
        )
    return model


def _inputs(
    config: Config, weights: Weights, environment: Environment
) -> tuple[list[Sensor], list[Sensor]]:
    parts = sorted(environment.sensors.parts, key=lambda part: part.key or "")
    images = [part for part in parts if part.is_image and config.reads("cnn", part.key or "image")]
    vectors = [p for p in parts if not p.is_image and config.reads("mlp", p.key or "state")]
    has_cnn = "encoder.encoders.0.layers.0.weight" in weights
    if has_cnn and not images:
        raise GateError(
            f"the checkpoint was trained on the image key `{config['model.encoder.cnn_keys']}`, "
            "which the environment does not give. Check env.pixels."
        )
    for image in images:
        # Max-pooling floors, so a slightly different size would run, and be another controller.
        if list(image.shape[:2]) != config["env.size"]:
            raise GateError(
                f"the checkpoint was trained on images of size {config['env.size']}, not "
                f"{list(image.shape[:2])}. Remove env.pixels.size."
            )
    first = f"encoder.encoders.{int(has_cnn)}.layers.mlp_encoder_linear0.weight"
    trained = weights.shape(first)[1] if first in weights else 0
    given = sum(math.prod(part.shape) for part in vectors)
    if trained != given:
        raise GateError(
            f"the checkpoint was trained on {trained} state features, but {environment.spec.id} "
            f"gives {given}. Check env.id and env.state."
        )
    return images, vectors


def _require_depths(config: Config, weights: Weights, has_cnn: bool, has_mlp: bool) -> None:
    """Hidden layers share a width, so a model would still run with its last one missing."""
    prefixes = {
        "actor.layers": "actor.mlp.layers.actor_norm",
        "critic.layers": "value.mlp.layers.value_norm",
        "reward.layers": "reward.mlp.layers.reward_norm",
        "rssm.dyn_layers": "rssm._deter_net._dyn_hid.norm_",
        "rssm.obs_layers": "rssm._obs_net.obs_net_n_",
        "rssm.img_layers": "rssm._img_net.img_net_n_",
    }
    if has_mlp:
        prefixes["encoder.mlp.layers"] = f"encoder.encoders.{int(has_cnn)}.layers.mlp_encoder_norm"
    for key, prefix in prefixes.items():
        found, declared = len(weights.under(prefix)), config[f"model.{key}"]
        if found != declared:
            raise GateError(
                f"the config has model.{key}: {declared}, but the weights hold {found} layers "
                "there. The checkpoint is incomplete, or from another run."
            )


def _require_actor(config: Config, environment: Environment) -> None:
    discrete = isinstance(environment.actions, spaces.Discrete)
    kind, known = ("disc", "onehot") if discrete else ("cont", "bounded_normal")
    expected = {
        f"model.actor.dist.{kind}.name": known,
        "model.critic.dist.name": "symexp_twohot",
        "model.reward.dist.name": "symexp_twohot",
        **{f"model.{head}.symlog_inputs": False for head in ("actor", "critic", "reward")},
    }
    for key, value in expected.items():
        if config[key] != value:
            raise GateError(
                f"the run has {key}: {config[key]}, and only {value} can be rebuilt. "
                "Load it with `format: python`."
            )
