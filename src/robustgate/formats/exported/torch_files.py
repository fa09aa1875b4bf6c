"""Loads TorchScript, `torch.export` and a pickled module."""

from __future__ import annotations

import re
import zipfile
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from robustgate.core.errors import GateError, shown
from robustgate.envs.batch import Environment
from robustgate.formats import probes
from robustgate.formats.exported.portable import free_program, read_script
from robustgate.formats.exported.script_state import StatefulScript, with_own_state
from robustgate.formats.graph import Graph, Input, keys_for, picked
from robustgate.formats.module_setup import as_victim
from robustgate.formats.rsl_rl.config import Config, config_of_export
from robustgate.formats.statistics import declared, with_statistics_settled
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Observation

if TYPE_CHECKING:
    from robustgate.formats.exported import ExportedSpec


AnySpec = TypeVar("AnySpec", bound="ExportedSpec")

_RSL_RL_EXPORTER = re.compile(rb"class _Torch((MLP|LSTM|GRU)Model|PolicyExporter)\(")


class _Flat(nn.Module):
    """An exported program that takes its inputs one after another, however they were nested."""

    def __init__(self, program: torch.export.ExportedProgram, spec: ExportedSpec) -> None:
        super().__init__()
        self.program, self._nesting = free_program(program.module()), program.call_spec.in_spec
        self._choice = spec.output_name, shown(spec.checkpoint)

    def forward(self, *arrays: Tensor) -> Tensor:
        arguments, keywords = _pytree.tree_unflatten(arrays, self._nesting)
        return picked(self.program(*arguments, **keywords), *self._choice)


def _exported_program(spec: ExportedSpec, environment: Environment) -> Graph:
    program, inputs = torch.export.load(spec.checkpoint), []
    for node in program.graph.nodes:
        if node.name in program.graph_signature.user_inputs:
            example = node.meta["val"]
            shape = tuple(each if isinstance(each, int) else None for each in example.shape)
            inputs.append(Input(node.name, shape, example.dtype))
    keys = keys_for(inputs, spec.input_keys, environment.sensors, shown(spec.checkpoint))
    return Graph(_Flat(program, spec), inputs, keys)


def _is_from_rsl_rl(spec: ExportedSpec) -> bool:
    if spec.format != "torchscript" or not zipfile.is_zipfile(spec.checkpoint):
        return False
    with zipfile.ZipFile(spec.checkpoint) as archive:
        code = b"".join(archive.read(x) for x in archive.namelist() if x.endswith(".py"))
    return bool(_RSL_RL_EXPORTER.search(code))


def settled(spec: AnySpec, is_from_rsl_rl: bool) -> AnySpec:
    """With what the export's surroundings say. rsl_rl neither rescales nor, unless told, clips."""
    spec, config = with_statistics_settled(spec), config_of_export(spec.checkpoint)
    if not (config or is_from_rsl_rl):
        return spec
    derived = {"action_range": "env", "clip_actions": bool(config) and Config(config).clip_actions}
    unset = {key: each for key, each in derived.items() if getattr(spec, key) is None}
    if "clip_actions" in unset:
        origin = f"its run's {config.name}" if config else "rsl_rl's default"
        limit = str(unset["clip_actions"]).lower()
        spec = spec.noting(
            f"This is laid out as rsl_rl exports: `clip_actions: {limit}` is {origin}."
        )
    return spec.model_copy(update=unset).with_companions(*filter(None, [config]))


def complete(spec: ExportedSpec) -> ExportedSpec:
    return settled(spec, _is_from_rsl_rl(spec))


def as_exported_victim(made: object, spec: ExportedSpec, environment: Environment) -> Any:
    origin = f"{shown(spec.checkpoint)} holds"
    return as_victim(made, spec, environment, origin, declared(spec.normalize))


def probes_for(victim: ModulePolicy, environment: Environment) -> list[Observation]:
    """As its network takes them. None if its statistics do not fit, as inspecting it will say."""
    try:
        return [victim.prepared(each) for each in probes.episodes(environment)]
    except (RuntimeError, GateError):
        return []


def _stateful(
    module: torch.jit.ScriptModule, spec: ExportedSpec, environment: Environment
) -> StatefulScript | None:
    plain = ModulePolicy(module.eval(), environment.actions)
    for plain.channels_first in (False, True)[: 1 + bool(environment.sensors.images)]:
        steps = probes_for(plain, environment)
        if found := with_own_state(module, steps, spec.output_name, shown(spec.checkpoint)):
            return found
    return None


def _script(spec: ExportedSpec, environment: Environment) -> Any:
    module = read_script(spec.checkpoint)
    is_plain = hasattr(module, "forward") and not hasattr(module, "observe")
    stateful = _stateful(module, spec, environment) if is_plain else None
    if stateful is None:
        return as_exported_victim(module, spec, environment)
    victim = as_exported_victim(stateful, spec, environment)
    trials = stateful.trials(probes_for(victim, environment))
    stateful.batch_if_faithful(lambda _: stateful.call, trials)
    if any(each.any() for each in stateful.start):
        victim.loading_notes.append(
            "The module was saved with a state that is not zero. Each episode starts from that."
        )
    return victim


def load(spec: ExportedSpec, environment: Environment) -> Any:
    if spec.format == "torch_export":
        graph = _exported_program(spec, environment)
        victim = as_exported_victim(graph, spec, environment)
        victim.has_gradients = all(each.dtype.is_floating_point for each in graph.inputs)
        return victim
    if spec.input_keys:
        raise GateError(f"a {spec.format} file takes a dict whole, so remove `input_keys`")
    if spec.format == "torchscript":
        return _script(spec, environment)
    made = torch.load(spec.checkpoint, "cpu", weights_only=False)
    return as_exported_victim(made, spec, environment)
