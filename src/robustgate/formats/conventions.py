"""Finds out what a whole network expects of pixels and means by its output.

Loading watches it run on made-up observations.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.policy.protocol import Observation

_EPISODES, _PIXEL_EPISODES = 7, 4
_SPREADS = (1.0, 0.1, 3.0, 0.5)
Range = tuple[float, float]

_LAYERS = ("conv", "_conv", "mkldnn_conv", "linear", "addmm", "matmul", "mm", "bmm")
_SQUASHES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
# Between black and white, a first layer sees a step of 1 to 5 if its network takes [0, 1], and
# of 1/255 to 5/255 if that divides for itself.
_LEAST_CONTRAST = 0.1


def _observed(rows: np.ndarray, environment: Environment) -> Observation:
    sensors, stack = environment.sensors, environment.spec.frame_stack
    rows = environment.with_real_text(rows)
    seen, frames = sensors.unflatten(torch.tensor(rows).float()), stack.frames if stack else 1
    if not sensors.is_dict:
        return torch.cat([seen] * frames, -1 if sensors.joined else sensors.parts[0].stacking_axis)
    return {
        part.key or "": torch.cat([seen[part.key]] * frames, part.stacking_axis)
        if part.is_stacked
        else seen[part.key]
        for part in sensors.inputs
    }


def example(environment: Environment, brightness: float) -> Observation:
    """Two equal observations within the sensors' ranges, with pixels of one brightness."""
    sensors = environment.sensors
    row = np.random.default_rng(0).uniform(-1, 1, sensors.size).clip(sensors.low, sensors.high)
    return _observed(np.tile(np.where(sensors.is_pixel, brightness, row), (2, 1)), environment)


def episodes(environment: Environment) -> list[Observation]:
    """A few steps of a few episodes, all different and within the sensors' ranges."""
    sensors, generator = environment.sensors, np.random.default_rng(0)
    shape = (_PIXEL_EPISODES if sensors.images else _EPISODES, sensors.size)
    steps = []
    for spread in _SPREADS:
        centre = np.clip(0, sensors.low, sensors.high)
        rows = centre + generator.normal(0, spread, shape)
        rows = np.where(rows < sensors.low, 2 * centre - rows, rows)
        rows = np.where(sensors.is_pixel, generator.uniform(0, 1, shape), rows)
        steps.append(_observed(rows.clip(sensors.low, sensors.high), environment))
    return steps


@dataclass
class Trace:
    """Values from inside one run of a network."""

    layer_inputs: list[Tensor] = field(default_factory=list)
    squashed: list[tuple[Range, Tensor]] = field(default_factory=list)

    def range_of(self, output: Tensor) -> Range | None:
        """That of the tanh, sigmoid or clip which all of the output's values came from."""
        for limits, values in reversed(self.squashed):
            if torch.isin(output.float(), values.float()).all():
                return limits
        return None


class Tracer(TorchDispatchMode):
    """Sees every operator, in TorchScript and exported programs too."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        name, result = func.__name__.partition(".")[0].rstrip("_"), func(*args, **kwargs or {})
        if name.startswith(_LAYERS):
            self.trace.layer_inputs.append(args[name == "addmm"].clone())
        bounds = [argument for argument in args[1:] if isinstance(argument, int | float)]
        is_unit_clip = name in ("clamp", "clip", "hardtanh") and bounds == [-1, 1]
        is_unit_clip |= name == "hardtanh" and not bounds
        if limits := _SQUASHES.get("tanh" if is_unit_clip else name):
            self.trace.squashed.append((limits, result.clone()))
        return result


def divides_pixels(trace_at: Callable[[float], Trace]) -> bool:
    """Whether a network scales pixels down itself, given its trace at any one brightness."""
    pairs = zip(trace_at(0).layer_inputs, trace_at(1).layer_inputs, strict=False)
    steps = (float((white - black).abs().max()) for black, white in pairs if black.numel())
    return next(filter(None, steps), 1) < _LEAST_CONTRAST


def require_full_range(observations: Space, file: str) -> None:
    """Trainers scale bytes only if they reach 255, and otherwise take them for counts or codes."""
    for box in getattr(observations, "spaces", {None: observations}).values():
        if box.dtype == np.uint8 and len(box.shape) >= 2 and box.high.max() < PIXEL_LEVELS:
            raise GateError(
                f"{file} does not say how it takes the bytes of {box}. Set `pixel_range: 255` to "
                "give them as they are, as Stable-Baselines3 does, or `pixel_range: 1` to divide "
                "them by 255."
            )


def require_same_range(limits: Range | None, actions: spaces.Box, file: str) -> None:
    if limits is None or not actions.is_bounded():
        return
    if not (np.allclose(actions.low, limits[0]) and np.allclose(actions.high, limits[1])):
        squashed = "[{:g}, {:g}]".format(*limits)
        raise GateError(
            f"{file} squashes its output to {squashed}, and the environment's actions are "
            f"{actions}. If training rescaled them, as Stable-Baselines3's SAC and TD3 do, set "
            f"`action_range: {squashed}`. If they were sent as they are, set `action_range: env`."
        )


def require_first_action_known(actions: Space, file: str) -> None:
    if np.any(getattr(actions, "start", 0)):
        raise GateError(
            f"{file} does not say how it numbers the actions {actions}. Set `first_action: 0` if "
            "training sent its choice as it is, as Stable-Baselines3 and CleanRL do, or "
            "`first_action: start` if training added the space's start."
        )
