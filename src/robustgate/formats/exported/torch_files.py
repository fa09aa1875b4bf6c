"""Loads TorchScript, `torch.export` and a pickled module, so that they run on any device."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree

from robustgate.core.errors import GateError, shown
from robustgate.envs.batch import Environment
from robustgate.formats import conventions
from robustgate.formats.exported.script_state import StatefulScript, for_one_row, with_own_state
from robustgate.formats.graph import Graph, Input, keys_for, picked
from robustgate.formats.keys import NetworkFileSpec
from robustgate.formats.module_setup import as_victim
from robustgate.formats.rsl_rl_config import Config, config_of_export
from robustgate.formats.statistics import declared, with_statistics_settled
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Observation

AnySpec = TypeVar("AnySpec", bound=NetworkFileSpec)

_RSL_RL_EXPORTER = re.compile(rb"class _Torch((MLP|LSTM|GRU)Model|PolicyExporter)\(")


def _nodes(block: Any, *kinds: str) -> Iterator[Any]:
    for node in block.nodes():
        if node.kind() in kinds:
            yield node
        for inner in node.blocks():
            yield from _nodes(inner, *kinds)


def _drop_training_leftovers(graph: Any) -> None:
    """Neither changes a value. A `detach` would hide a path from attacks, and a `print` floods."""
    for node in list(_nodes(graph, "aten::detach", "prim::data", "prim::Print")):
        for output in node.outputs():
            output.replaceAllUsesWith(node.inputsAt(0))
        node.destroy()


def _first_tensor(graph: Any, value: Any) -> Any:
    """Adds the nodes that take a tensor out of an input, which may be a dict, list or tuple."""
    kind = value.type().kind()
    if "Tensor" not in str(value.type()) or kind == "ClassType":
        return None
    if kind == "DictType":
        return _first_tensor(graph, graph.insert("aten::values", [value]))
    if kind == "ListType":
        first = graph.insert("aten::__getitem__", [value, graph.insertConstant(0)])
        return _first_tensor(graph, first)
    if kind == "TupleType":
        types = value.type().elements()
        parts = graph.insertNode(graph.create("prim::TupleUnpack", [value], len(types))).outputs()
        return _first_among(graph, [x.setType(y) for x, y in zip(parts, types, strict=True)])
    return value if kind == "TensorType" else None


def _first_among(graph: Any, values: list[Any]) -> Any:
    plain_first = sorted(values, key=lambda value: value.type().kind() != "TensorType")
    return next(filter(None, (_first_tensor(graph, value) for value in plain_first)), None)


def _free_graph(graph: Any) -> None:
    nodes = list(_nodes(graph, "prim::Constant"))
    devices = [x for x in nodes if x.output().type().kind() == "DeviceObjType"]
    tensors = [x for x in nodes if isinstance(x.output().toIValue(), Tensor) and x.t("value").ndim]
    if not (devices or tensors):
        return
    with graph.insert_point_guard(next(iter(graph.nodes()))):
        given = _first_among(graph, list(graph.inputs()))
        if given is None:  # such as `initial_state`, whose result is moved afterwards
            for node in devices:
                node.s_("value", "cpu")
        else:
            device = graph.insert("prim::device", [given])
            for node in devices:
                node.output().replaceAllUsesWith(device)
            for node in tensors:
                moved = graph.insert("aten::to", [graph.insertConstant(node.t("value")), device])
                node.output().replaceAllUsesWith(moved)


def read_script(file: Path | IO[bytes]) -> torch.jit.ScriptModule:
    """Frees each graph before its first call, after which torch runs a copy of it."""
    try:  # torch 2.16 still has the loader, but no longer as `torch.jit.load`
        from torch.jit._serialization import load
    except ImportError:
        raise GateError(
            f"torch {torch.__version__} cannot read TorchScript. Export the policy to ONNX, or "
            "run: pip install 'torch<2.17'"
        ) from None
    module = load(file, "cpu")
    for part in module.modules():
        for name in part._c._method_names():
            _drop_training_leftovers(graph := part._c._get_method(name).graph)
            _free_graph(graph)
    return module


def free_program(module: fx.GraphModule) -> fx.GraphModule:
    graph = module.graph
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    with graph.inserting_after(inputs[-1]):
        device = graph.call_function(getattr, (inputs[0], "device"))
    for node in list(graph.nodes):
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
        )
    module.recompile()
    return module


class _Flat(nn.Module):
    """An exported program that takes its inputs one after another, however they were nested."""

    def __init__(self, program: torch.export.ExportedProgram, spec: NetworkFileSpec) -> None:
        super().__init__()
        self.program, self._nesting = free_program(program.module()), program.call_spec.in_spec
        self._choice = spec.output_name, shown(spec.checkpoint)

    def forward(self, *arrays: Tensor) -> Tensor:
        arguments, keywords = _pytree.tree_unflatten(arrays, self._nesting)
        return picked(self.program(*arguments, **keywords), *self._choice)


def _exported_program(spec: NetworkFileSpec, environment: Environment) -> Graph:
    program, inputs = torch.export.load(spec.checkpoint), []
    for node in program.graph.nodes:
        if node.name in program.graph_signature.user_inputs:
            example = node.meta["val"]
            shape = tuple(size if isinstance(size, int) else None for size in example.shape)
            inputs.append(Input(node.name, shape, example.dtype))
    keys = keys_for(inputs, spec.input_keys, environment.sensors, shown(spec.checkpoint))
    return Graph(_Flat(program, spec), inputs, keys)


def _is_from_rsl_rl(spec: NetworkFileSpec) -> bool:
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
    unset = {key: value for key, value in derived.items() if getattr(spec, key) is None}
    if "clip_actions" in unset:
        origin = f"its run's {config.name}" if config else "rsl_rl's default"
        limit = str(unset["clip_actions"]).lower()
        spec = spec.noting(
            f"This is laid out as rsl_rl exports: `clip_actions: {limit}` is {origin}."
        )
    return spec.model_copy(update=unset).with_companions(*filter(None, [config]))


def complete(spec: NetworkFileSpec) -> NetworkFileSpec:
    return settled(spec, _is_from_rsl_rl(spec))


def as_exported_victim(made: object, spec: NetworkFileSpec, environment: Environment) -> Any:
    origin = f"{shown(spec.checkpoint)} holds"
    return as_victim(made, spec, environment, origin, declared(spec.normalize))


def probes_for(victim: ModulePolicy, environment: Environment) -> list[Observation]:
    """As its network takes them. None if its statistics do not fit, as inspecting it will say."""
    try:
        return [victim.prepared(step) for step in conventions.episodes(environment)]
    except (RuntimeError, GateError):
        return []


def _stateful(
    module: torch.jit.ScriptModule, spec: NetworkFileSpec, environment: Environment
) -> StatefulScript | None:
    plain = ModulePolicy(module.eval(), environment.actions)
    for plain.channels_first in (False, True)[: 1 + bool(environment.sensors.images)]:
        steps = probes_for(plain, environment)
        given = module, steps, spec.output_name, shown(spec.checkpoint)
        if found := with_own_state(*given) or for_one_row(*given):
            return found
    return None


def _script(spec: NetworkFileSpec, environment: Environment) -> Any:
    module = read_script(spec.checkpoint)
    is_plain = hasattr(module, "forward") and not hasattr(module, "observe")
    stateful = _stateful(module, spec, environment) if is_plain else None
    if stateful is None:
        return as_exported_victim(module, spec, environment)
    victim = as_exported_victim(stateful, spec, environment)
    trials = stateful.trials(probes_for(victim, environment))
    stateful.batch_if_faithful(lambda _: stateful.call, trials)
    if any(tensor.any() for tensor in stateful.start):
        victim.loading_notes.append(
            "The module was saved with a state that is not zero. Each episode starts from that."
        )
    return victim


def load(spec: NetworkFileSpec, environment: Environment) -> Any:
    if spec.format == "torch_export":
        graph = _exported_program(spec, environment)
        victim = as_exported_victim(graph, spec, environment)
        victim.has_gradients = all(declared.dtype.is_floating_point for declared in graph.inputs)
        return victim
    if spec.input_keys:
        raise GateError(f"a {spec.format} file takes a dict whole, so remove `input_keys`")
    if spec.format == "torchscript":
        return _script(spec, environment)
    made = torch.load(spec.checkpoint, "cpu", weights_only=False)
    return as_exported_victim(made, spec, environment)
