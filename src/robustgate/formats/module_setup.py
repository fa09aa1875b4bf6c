"""Fits a plain module to an environment: as its YAML says, as it shows, or by asking."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown, unknown
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.formats import conventions
from robustgate.formats.conventions import Range, Trace, Tracer, example
from robustgate.formats.graph import Graph, picked
from robustgate.formats.keys import ModuleSpec, NetworkFileSpec
from robustgate.formats.statistics import ByKey
from robustgate.formats.stepped import RecurrentPolicy, RecurrentQNetwork, Stepped
from robustgate.policy.module_policy import ModulePolicy, ModuleQNetwork
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import map_tensors

_DRIVES = 16


class _Misfit(Exception):
    """The module cannot run on these observations, which inspecting the victim will explain."""


def policy_around(
    module: nn.Module, spec: ModuleSpec, environment: Environment, normalisers: ByKey
) -> ModulePolicy:
    actions = environment.actions
    if spec.output == "q_values" and not isinstance(actions, spaces.Discrete):
        raise GateError("`output: q_values` needs discrete actions")
    kind = ModulePolicy if spec.output == "policy" else ModuleQNetwork
    if isinstance(module, Stepped) and module.state_size:
        kind = RecurrentPolicy if spec.output == "policy" else RecurrentQNetwork
    policy = kind(module, actions, True if spec.clip_actions is None else spec.clip_actions)
    policy.ignores_start = spec.first_action == 0
    if isinstance(spec.action_range, tuple):
        policy.stretch(*spec.action_range)
    if isinstance(spec, NetworkFileSpec) and not isinstance(module, Graph):
        policy.pick = partial(picked, wanted=spec.output_name, file=shown(spec.checkpoint))
    with suppress(_Misfit):
        if environment.sensors.images:
            _fit_images(policy.eval().cpu(), spec, environment, bool(normalisers))
    _add_normalisers(policy, normalisers, environment)
    # A team's own factory is written to the manual. An export was made without it.
    if isinstance(spec, NetworkFileSpec):
        _note_unread_keys(policy, environment)
        with suppress(_Misfit):
            _require_output_understood(policy.eval(), spec, environment)
    return policy


def _key_of(key: str | None, environment: Environment) -> str | None:
    """A dict of one array is given to a module as that array."""
    return key if environment.sensors.is_dict and len(environment.sensors.parts) > 1 else None


@torch.no_grad()
def _run(policy: ModulePolicy, observation: Observation) -> tuple[Tensor, Trace]:
    try:
        given = policy.prepared(observation)
        output = policy.pick(policy.module(given))
    except Exception as error:  # each runtime has its own kinds
        raise _Misfit from error
    if isinstance(policy.module, Graph) and (trace := policy.module.trace(given)):
        return output, trace
    # A module may use operators that cannot be watched. It is then judged on what came before.
    with torch.jit.optimized_execution(False), Tracer() as tracer, suppress(NotImplementedError):
        output = policy.pick(policy.module(given))
    return output, tracer.trace


def _fit_images(
    policy: ModulePolicy, spec: ModuleSpec, environment: Environment, is_normalised: bool
) -> None:
    sensors = environment.sensors
    scales = {_key_of(image.key, environment): float(PIXEL_LEVELS) for image in sensors.images}
    try:
        policy.observe(example(environment, 0), None, None)  # type: ignore[arg-type]
    except Exception:  # one that cannot take images as they come gets them in torch's axis order
        policy.channels_first = any(image.channels_last for image in sensors.images)
    if spec.pixel_range is None and not sensors.joined:
        inputs = policy.module.inputs if isinstance(policy.module, Graph) else ()
        takes_bytes = any(len(x.shape) >= 2 and x.dtype == torch.uint8 for x in inputs)
        if takes_bytes or conventions.divides_pixels(
            lambda brightness: _run(policy, example(environment, brightness))[1]
        ):
            policy.loading_notes.append("The network scales pixels itself, so it gets 0 to 255.")
            policy.pixel_scales = scales
        elif isinstance(spec, NetworkFileSpec):
            file = shown(spec.checkpoint)
            conventions.require_full_range(environment.simulator.observation_space, file)
            if is_normalised:
                raise GateError(
                    f"the statistics for {file} do not say what pixels they were taken over. Set "
                    "`pixel_range: 255` or `pixel_range: 1`."
                )
            policy.loading_notes.append(
                "The network does not scale pixels itself, so it gets 0 to 1. If it was trained "
                "on 0 to 255, set `pixel_range: 255`."
            )
    elif spec.pixel_range == PIXEL_LEVELS:
        if sensors.joined:
            raise GateError("`pixel_range: 255` cannot scale images that `env.flatten` has joined")
        policy.pixel_scales = scales


def _add_normalisers(policy: ModulePolicy, normalisers: ByKey, environment: Environment) -> None:
    keys = [_key_of(part.key, environment) for part in environment.sensors.inputs]
    for key, normaliser in normalisers.items():
        own = _key_of(key, environment) if len(normalisers) == 1 else key
        if own not in keys:
            raise GateError(f"`normalize`: {unknown('observation key', key, map(str, keys))}")
        policy.normalised_keys.append(own)
        policy.normalisers.append(normaliser)


def _note_unread_keys(policy: ModulePolicy, environment: Environment) -> None:
    if isinstance(policy.module, Graph) and (read := policy.module.keys):
        unread = [str(x.key) for x in environment.sensors.parts if x.key not in read]
        policy.loading_notes += [f"The graph has no input for the key {key}." for key in unread]


@torch.no_grad()
def _range_when_driven(policy: ModulePolicy, environment: Environment) -> Range | None:
    """For a bound by any other means: huge observations push the output against it."""
    generator, outputs = torch.Generator().manual_seed(0), []
    for _ in range(_DRIVES):
        wild = map_tensors(
            lambda array: 1e4 * torch.randn(array.shape, generator=generator),
            example(environment, 0.5),
        )
        try:
            outputs.append(policy.pick(policy.module(policy.prepared(wild))).float().flatten())
        except Exception:  # it takes indices, say
            return None
    low, high = (float(limit) for limit in torch.cat(outputs).aminmax())
    touched = (x for x in ((0.0, 1.0), (-1.0, 1.0)) if x[0] <= low and 0.99 < high <= x[1])
    return (-1.0, 1.0) if -1 <= low < -0.99 and high <= 1 else next(touched, None)


def _require_output_understood(
    policy: ModulePolicy, spec: NetworkFileSpec, environment: Environment
) -> None:
    actions, file = environment.actions, shown(spec.checkpoint)
    if spec.first_action is None:
        conventions.require_first_action_known(actions, file)
    output, trace = _run(policy, example(environment, 0.5))
    if isinstance(actions, spaces.Box) and spec.action_range is None:
        limits = trace.range_of(output[:1]) or _range_when_driven(policy, environment)
        conventions.require_same_range(limits, actions, file)
    if policy.is_choice(output) and (output != output.long()).any():
        raise GateError(
            f"the output of {file} is neither one of the actions {actions} nor a score for each. "
            "Check `output_name`."
        )


def as_victim(
    made: object, spec: ModuleSpec, environment: Environment, origin: str, normalisers: ByKey
) -> Any:
    if hasattr(made, "observe"):
        keys = ["action_range", "clip_actions", "first_action", "pixel_range"]
        for key in [*keys, "normalize"] if normalisers else keys:
            if getattr(spec, key) is not None:
                raise GateError(f"{origin} a victim with its own `observe`, so remove `{key}`")
        return made
    if not isinstance(made, nn.Module):
        raise GateError(
            f"{origin} a {type(made).__name__}; it must be a torch.nn.Module, or an object with "
            "`observe` and `act` methods"
        )
    return policy_around(made, spec, environment, normalisers)
