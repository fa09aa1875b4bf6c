"""The deterministic forward passes of Stable-Baselines3's policies.

An observation passes through VecNormalize, then Flatten or NatureCNN by key, and then the heads.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.envs.masks import MASK_KEY
from robustgate.envs.sensors import PIXEL_LEVELS, Sensor, Sensors
from robustgate.formats.sb3.archive import Archive, SavedArray
from robustgate.formats.sb3.normaliser import Normaliser, Statistics
from robustgate.formats.weights import Weights
from robustgate.policy.choices import IMPOSSIBLE, best_of, is_discrete
from robustgate.policy.protocol import Decision, Observation
from robustgate.policy.trees import tensors_of

_STRIDES = {"0": 4, "2": 2, "4": 1}


class _Input(nn.Module):
    """One array, as the policy got it in training."""

    def __init__(
        self,
        saved: SavedArray,
        given: tuple[int, ...],
        is_image: bool,
        normaliser: nn.Module,
        scales: bool,
    ) -> None:
        super().__init__()
        self._transposes = len(given) == 3 and given != saved.shape
        self._to_levels, self._shape = is_image, saved.shape or (1,)
        self._to_unit = scales and saved.is_image
        self.normaliser = normaliser

    def forward(self, array: Tensor) -> Tensor:
        levels = array * PIXEL_LEVELS if self._to_levels else array
        array = self.normaliser(levels.reshape(len(array), -1)).view_as(array)
        array = array.permute(0, 3, 1, 2) if self._transposes else array.reshape(-1, *self._shape)
        return array / PIXEL_LEVELS if self._to_unit else array


class _OneHot(nn.Module):
    """Stable-Baselines3 takes a category's number for its place, whatever the space's `start`."""

    def __init__(self, saved: SavedArray, sensor: Sensor) -> None:
        super().__init__()
        self._saved = saved
        given = (tuple(map(int, sensor.high - sensor.low + 1)), tuple(map(int, sensor.low)))
        if not sensor.is_discrete or given != (saved.categories, saved.starts):
            raise GateError(
                f"the policy takes {sensor.key or 'observations'} with {saved.categories} "
                f"categories that start at {saved.starts}, and the environment declares others. "
                "Check env.id, env.kwargs and env.wrappers."
            )

    def forward(self, array: Tensor) -> Tensor:
        columns = zip(array.flatten(1).split(1, 1), self._saved.categories, strict=True)
        hot = torch.cat(
            [column == torch.arange(n, device=column.device) for column, n in columns], 1
        )
        if any(self._saved.starts) and (hot.sum(1) != len(self._saved.categories)).any():
            raise GateError(
                "Stable-Baselines3 ignores the `start` of discrete observations, and would crash "
                "on one that came. Train with a wrapper that numbers them from 0."
            )
        return hot.float()


def _sensed(sensors: Sensors, saved: Mapping[str | None, SavedArray]) -> dict[str | None, Sensor]:
    """By the policy's keys."""
    parts = [part for part in sensors.parts if not part.is_mask]
    if sensors.joined:
        span = slice(0, sensors.size)
        return {None: Sensor(None, (sensors.size,), span, False, sensors.low, sensors.high)}
    if None in saved and len(parts) > 1:
        raise GateError("the environment gives a dict; set env.flatten to the order of its keys")
    return {None: parts[0]} if None in saved else {part.key: part for part in parts}


def _laid_out(moments: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """As the environment gives the array, since training may have moved the channels first."""
    if len(shape) == 3 and shape != moments.shape[1:] == (shape[-1], *shape[:-1]):
        return moments.transpose(0, 2, 3, 1)
    return moments.reshape(2, *shape) if moments[0].size == math.prod(shape) else None


def _normaliser(
    statistics: Statistics, key: str | None, sensor: Sensor, frames: int, blank: Tensor
) -> Normaliser:
    """Their size tells whether training stacked frames before it normalised them, or after.

    If after, the stack was padded with normalised zeros: `blank` gets the frame that gives those.
    """
    saved = statistics.moments[key]
    moments = _laid_out(saved, sensor.stacked_shape(frames))
    if moments is None and (single := _laid_out(saved, sensor.stacked_shape(1))) is not None:
        moments = np.concatenate([single] * frames, sensor.stacking_axis)
        unit = PIXEL_LEVELS if sensor.is_image else 1
        blank[sensor.span] = torch.from_numpy(single[0].ravel() / unit)
    if moments is None:
        raise GateError(
            f"{shown(statistics.file)} normalises {saved[0].size} features, but the policy takes "
            f"{sensor.low.size * frames}. Check that it is this checkpoint's, and declare a "
            "VecFrameStack as env.frame_stack."
        )
    return Normaliser(moments[0], moments[1], statistics.limit)


class Inputs(nn.Module):
    """Gives a list of arrays in the policy's own order. That list is a feed-forward belief."""

    blank_frame: Tensor

    def __init__(
        self, archive: Archive, environment: Environment, statistics: Statistics | None
    ) -> None:
        super().__init__()
        saved, stack = archive.observations, environment.spec.frame_stack
        sensed, frames = _sensed(environment.sensors, saved), stack.frames if stack else 1
        if statistics and not statistics.moments.keys() <= saved.keys():
            raise GateError(
                f"{shown(statistics.file)} normalises observations that the policy does not take. "
                "Check that it is this checkpoint's."
            )
        scales = bool(archive.policy_settings.get("normalize_images", True))
        self.register_buffer("blank_frame", torch.zeros(environment.sensors.size), False)
        self.keys, self.parts = list(saved), nn.ModuleList()
        for key, array in saved.items():
            shape = sensed[key].stacked_shape(frames) if key in sensed else None
            if shape is None or not _fits(shape, array):
                raise GateError(
                    f"the policy takes {key or 'observations'} of shape {array.shape}, but "
                    f"{environment.spec.id} gives {shape or list(sensed)}. Check env.id and "
                    "env.kwargs, and whether training used env.wrappers or env.frame_stack."
                )
            normaliser: nn.Module = nn.Identity()
            if statistics and key in statistics.moments:
                normaliser = _normaliser(statistics, key, sensed[key], frames, self.blank_frame)
            self.parts.append(
                _OneHot(array, sensed[key])
                if array.categories
                else _Input(array, shape, sensed[key].is_image, normaliser, scales)
            )
        self.is_one_vector = (
            self.keys == [None]
            and len(saved[None].shape) == 1
            and not (sensed[None].is_image or environment.sensors.discrete)
        )

    def forward(self, observation: Observation) -> list[Tensor]:
        if isinstance(observation, Tensor) or self.keys == [None]:
            return [self.parts[0](tensors_of(observation)[0])]
        return [
            part(observation[str(key)]) for key, part in zip(self.keys, self.parts, strict=True)
        ]


def _fits(shape: tuple[int, ...], saved: SavedArray) -> bool:
    if len(saved.shape) == 3:
        return saved.shape in (shape, (shape[-1], *shape[:-1]))
    return math.prod(shape) == math.prod(saved.shape)


class Extractor(nn.Module):
    def __init__(self, weights: Weights, prefix: str, keys: list[str | None]) -> None:
        super().__init__()
        places = [prefix if key is None else f"{prefix}.extractors.{key}" for key in keys]
        self.parts = nn.ModuleList(_extractor(weights, place) for place in places)

    def forward(self, arrays: list[Tensor]) -> Tensor:
        features = [part(array) for part, array in zip(self.parts, arrays, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def _extractor(weights: Weights, prefix: str) -> nn.Module:
    if not weights.under(f"{prefix}.cnn."):
        return nn.Flatten()
    layers: list[nn.Module] = []
    for index, stride in _STRIDES.items():
        layers += [weights.convolution(f"{prefix}.cnn.{index}", stride), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), weights.linear(f"{prefix}.linear.0"), nn.ReLU())


class _Policy(nn.Module):
    low: Tensor
    high: Tensor
    ignores_start = False

    def __init__(self, inputs: Inputs, actions: Space) -> None:
        super().__init__()
        self.inputs, self.actions = inputs, actions
        if isinstance(actions, spaces.Box):
            self.register_buffer("low", torch.tensor(actions.low.ravel().astype(np.float32)))
            self.register_buffer("high", torch.tensor(actions.high.ravel().astype(np.float32)))

    @property
    def blank_frame(self) -> Tensor:
        return self.inputs.blank_frame

    def observe(self, observation: Observation, state: Any, noise: Noise) -> object:
        return self.inputs(observation)

    def _chain(self, features: Extractor, network: nn.Sequential) -> list[nn.Module] | None:
        """The layers from one vector to a score for each action, if that is all that there is."""
        is_flat = self.inputs.is_one_vector and isinstance(features.parts[0], nn.Flatten)
        if not (is_flat and isinstance(self.actions, spaces.Discrete)):
            return None
        layers = [self.inputs.parts[0].get_submodule("normaliser"), *network]
        return [layer for layer in layers if not isinstance(layer, nn.Identity)]

    def decided(self, output: Tensor, squashes: bool) -> Decision:
        if is_discrete(self.actions):
            return best_of(output, self.actions)
        if squashes:
            return self.unsquashed(output.tanh())
        return Decision(output.clamp(self.low, self.high), mean=output)

    def unsquashed(self, squashed: Tensor) -> Decision:
        return Decision(self.low + 0.5 * (squashed + 1) * (self.high - self.low))


class ActorCritic(_Policy):
    """PPO, A2C and TRPO."""

    def __init__(self, archive: Archive, weights: Weights, inputs: Inputs, actions: Space) -> None:
        super().__init__(inputs, actions)
        activation = archive.activation(nn.Tanh)
        if weights.under("pi_features_extractor."):
            weights.discard("features_extractor.")  # the actor's, under a second name
            self.actor_features = Extractor(weights, "pi_features_extractor", inputs.keys)
            self.critic_features = Extractor(weights, "vf_features_extractor", inputs.keys)
        else:
            shared_features = Extractor(weights, "features_extractor", inputs.keys)
            self.actor_features = self.critic_features = shared_features
        shared = weights.layers("mlp_extractor.shared_net", activation)  # before version 1.8
        actor = weights.layers("mlp_extractor.policy_net", activation)
        critic = weights.layers("mlp_extractor.value_net", activation)
        self.actor = nn.Sequential(*shared, *actor, weights.linear("action_net"))
        self.critic = nn.Sequential(*shared, *critic, weights.linear("value_net"))
        self.squashes = bool(archive.policy_settings.get("squash_output"))
        weights.discard("log_std", "sde_features_extractor.")

    @property
    def _dense_layers(self) -> list[nn.Module] | None:
        is_recurrent = hasattr(self, "advance")
        return None if is_recurrent else self._chain(self.actor_features, self.actor)

    def decision(self, features: Tensor) -> Decision:
        return self.decided(self.actor(features), self.squashes)

    def act(self, belief: Any, noise: Noise) -> Decision:
        return self.decision(self.actor_features(belief))

    def value(self, belief: Any) -> Tensor:
        return self.critic(self.critic_features(belief)).squeeze(1)


class MaskableActorCritic(ActorCritic):
    """MaskablePPO. Its belief is the arrays, and the mask if it is given one."""

    def observe(self, observation: Observation, state: Any, noise: Noise) -> object:
        mask = None if isinstance(observation, Tensor) else observation.get(MASK_KEY)
        return self.inputs(observation), mask

    def act(self, belief: Any, noise: Noise) -> Decision:
        arrays, mask = belief
        scores = self.actor(self.actor_features(arrays))
        allowed = scores if mask is None else scores.masked_fill(mask == 0, IMPOSSIBLE)
        return best_of(allowed, self.actions)

    def value(self, belief: Any) -> Tensor:
        return super().value(belief[0])


class SearchedActor(_Policy):
    """ARS. Unless told otherwise, its linear policy has no bias and is clipped, not squashed."""

    def __init__(self, archive: Archive, weights: Weights, inputs: Inputs, actions: Space) -> None:
        super().__init__(inputs, actions)
        self.features = Extractor(weights, "features_extractor", inputs.keys)
        layers: list[nn.Module] = []
        while not layers or f"action_net.{len(layers)}.weight" in weights:
            name = f"action_net.{len(layers)}"
            layers.append(weights.linear(name, biased=f"{name}.bias" in weights))
            layers.append(archive.activation(nn.ReLU)())
        self.actor = nn.Sequential(*layers[:-1])
        is_linear = "ARSLinearPolicy" in str(archive.data["policy_class"].get("__init__"))
        self.squashes = bool(archive.policy_settings.get("squash_output", not is_linear))

    def act(self, belief: Any, noise: Noise) -> Decision:
        return self.decided(self.actor(self.features(belief)), self.squashes)


class _Lstm(nn.Module):
    """One step at a time, on a state shaped (batch, layer, hidden and cell, unit)."""

    def __init__(self, weights: Weights, prefix: str) -> None:
        super().__init__()
        self.cells = nn.ModuleList()
        while f"{prefix}.weight_ih_l{(layer := len(self.cells))}" in weights:
            gates, inputs = weights.shape(f"{prefix}.weight_ih_l{layer}")
            cell, self.units = nn.LSTMCell(inputs, gates // 4, device="meta"), gates // 4
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
                setattr(cell, name, weights.take(f"{prefix}.{name}_l{layer}"))
            self.cells.append(cell)

    def zeros(self, batch: int) -> Tensor:
        return next(self.parameters()).new_zeros(batch, len(self.cells), 2, self.units)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        layers = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            layers.append(torch.stack(cell(features, before.unbind(1)), 1))
            features = layers[-1][:, 0]
        return torch.stack(layers, 1)


class _Recalled(NamedTuple):
    for_actor: Tensor
    for_critic: Tensor
    states: list[Tensor]


class RecurrentActorCritic(ActorCritic):
    """RecurrentPPO. Its critic has an LSTM of its own, a linear layer, or the actor's LSTM."""

    def __init__(self, archive: Archive, weights: Weights, inputs: Inputs, actions: Space) -> None:
        super().__init__(archive, weights, inputs, actions)
        names = ["lstm_actor", "lstm_critic"] if weights.under("lstm_critic.") else ["lstm_actor"]
        self.lstms = nn.ModuleList(_Lstm(weights, name) for name in names)
        self.bypass = weights.linear("critic") if "critic.weight" in weights else None

    def initial_state(self, batch: int) -> list[Tensor]:
        return [lstm.zeros(batch) for lstm in self.lstms]  # type: ignore[operator]

    def observe(self, observation: Observation, state: list[Tensor], noise: Noise) -> _Recalled:
        arrays, extractors = self.inputs(observation), (self.actor_features, self.critic_features)
        steps = zip(self.lstms, extractors, state, strict=False)
        states = [lstm(extract(arrays), before) for lstm, extract, before in steps]
        for_critic = self.bypass(extractors[1](arrays)) if self.bypass else states[-1][:, -1, 0]
        return _Recalled(states[0][:, -1, 0], for_critic, states)

    def advance(self, belief: _Recalled, action: Tensor) -> list[Tensor]:
        return belief.states

    def act(self, belief: _Recalled, noise: Noise) -> Decision:
        return self.decision(belief.for_actor)

    def value(self, belief: _Recalled) -> Tensor:
        return self.critic(belief.for_critic).squeeze(1)


class QNetwork(_Policy):
    """DQN, and QR-DQN, whose Q is the mean over its quantiles."""

    def __init__(self, archive: Archive, weights: Weights, inputs: Inputs, actions: Space) -> None:
        super().__init__(inputs, actions)
        name = "quantile_net" if weights.under("quantile_net.") else "q_net"
        self.features = Extractor(weights, f"{name}.features_extractor", inputs.keys)
        self.network = weights.network(f"{name}.{name}", archive.activation(nn.ReLU))
        self.choices = int(archive.data["action_space"]["n"])
        weights.discard(f"{name}_target.")

    @property
    def _dense_layers(self) -> list[nn.Module] | None:
        has_quantiles = self.network[-1].out_features != self.choices
        return None if has_quantiles else self._chain(self.features, self.network)

    def q_values(self, belief: Any) -> Tensor:
        output = self.network(self.features(belief))
        if output.shape[1] == self.choices:
            return output
        return output.unflatten(1, (-1, self.choices)).mean(1)

    def act(self, belief: Any, noise: Noise) -> Decision:
        return best_of(self.q_values(belief), self.actions)


class SquashedActor(_Policy):
    """SAC, TQC, TD3 and DDPG."""

    def __init__(self, archive: Archive, weights: Weights, inputs: Inputs, actions: Space) -> None:
        super().__init__(inputs, actions)
        activation = archive.activation(nn.ReLU)
        self.actor_features = Extractor(weights, "actor.features_extractor", inputs.keys)
        self.critic_features = Extractor(weights, "critic.features_extractor", inputs.keys)
        if weights.under("actor.log_std"):
            hidden = weights.layers("actor.latent_pi", activation)
            self.actor = nn.Sequential(*hidden, *self._mean_head(archive, weights))
        else:
            self.actor = weights.network("actor.mu", activation)
        self.critics = nn.ModuleList([weights.network("critic.qf0", activation)])
        while weights.under(prefix := f"critic.qf{len(self.critics)}."):
            self.critics.append(weights.network(prefix[:-1], activation))
        weights.discard("actor.log_std", "actor.sde_features_", "actor_target.", "critic_target.")

    @staticmethod
    def _mean_head(archive: Archive, weights: Weights) -> list[nn.Module]:
        if "actor.mu.weight" in weights:
            return [weights.linear("actor.mu")]
        limit = float(archive.policy_settings.get("clip_mean", 2.0))  # gSDE clamps the mean
        return [weights.linear("actor.mu.0"), nn.Hardtanh(-limit, limit)]

    def act(self, belief: Any, noise: Noise) -> Decision:
        return self.unsquashed(self.actor(self.actor_features(belief)).tanh())

    def q(self, belief: Any, action: Tensor) -> Tensor:
        squashed = 2 * (action - self.low) / (self.high - self.low) - 1
        inputs = torch.cat([self.critic_features(belief), squashed], 1)
        return torch.stack([critic(inputs).mean(1) for critic in self.critics]).amin(0)
