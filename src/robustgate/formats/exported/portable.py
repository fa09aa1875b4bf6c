"""An exported graph names the device that it was traced on. These make it follow its input."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, fx

from robustgate.core.errors import GateError


def _constants(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        if node.kind() == "prim::Constant":
            yield node
        for inner in node.blocks():
            yield from _constants(inner)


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
    nodes = list(_constants(graph))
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
            _free_graph(part._c._get_method(name).graph)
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
