"""An ONNX graph's twin in torch, which gives it gradients once the two are seen to agree."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.utils import _pytree

from robustgate.formats.exported.onnx_operators import ON_FIRST_INPUT, operators_of
from robustgate.formats.exported.onnx_runtime import Runtime
from robustgate.formats.graph import Graph
from robustgate.formats.stepped import Stepped, at_once, is_close
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import map_tensors, tensors_of

Values = dict[str, Tensor]
Operators = dict[str, Callable[..., Any]]
Made = TypeVar("Made")

_TOLERANCE = 1e-3
_TOLERANCE_IF_QUANTISED = 5e-2
"""A last bit can round a value to the next of 256 levels, and later layers then round apart."""


class NoTwin(Exception):
    """Says why, as a clause."""


def _tensor(stored: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(stored).copy())


def _plain(value: Any, operators: Operators) -> object:
    if isinstance(value, list):
        return [_plain(item, operators) for item in value]
    if isinstance(value, onnx.GraphProto):
        return _Program(value, [output.name for output in value.output], operators)
    if isinstance(value, onnx.TensorProto):
        return _tensor(value)
    return value.decode() if isinstance(value, bytes) else value


@dataclass(frozen=True)
class _Node:
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    operators: Operators

    @classmethod
    def of(cls, node: onnx.NodeProto, operators: Operators) -> "_Node":
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        if kind not in (*operators, "If"):
            raise NoTwin(f"its operator {node.op_type} is not one that is converted")
        attributes = {
            re.sub("(?=[A-Z])", "_", x.name).lower(): _plain(
                onnx.helper.get_attribute_value(x), operators
            )
            for x in node.attribute
        }
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        inputs = list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        return cls(kind, inputs, list(node.output), attributes, operators)

    def reads(self) -> Iterator[str]:
        yield from filter(None, self.inputs)
        for branch in self.attributes.values() if self.kind == "If" else ():
            yield from branch.reads

    def run(self, values: Values, device: torch.device) -> None:
        given: list[Any] = [values[name] if name else None for name in self.inputs]
        if self.kind == "If":
            made = self.attributes["then_branch" if given[0] else "else_branch"].run(values, device)
        else:
            if device.type != "cpu" and self.kind not in ON_FIRST_INPUT:
                given = _together(given, device)
            try:
                made = self.operators[self.kind](*given, **self.attributes)
            except (TypeError, ValueError) as error:
                raise NoTwin(f"its {self.kind} has settings that are not converted") from error
        values.update(zip(self.outputs, [made] if isinstance(made, Tensor) else made, strict=False))


def _together(given: list[Any], device: torch.device) -> list[Any]:
    """Sums on shapes stay on the host, until they meet an observation."""
    if all(tensor is None or tensor.is_cpu for tensor in given):
        return given
    return [tensor if tensor is None else tensor.to(device) for tensor in given]


class _Program:
    """The nodes behind some outputs. What no input affects is worked out once."""

    def __init__(
        self, graph: onnx.GraphProto, outputs: Sequence[str], operators: Operators
    ) -> None:
        self.outputs, self.reads, needed = outputs, set(outputs), []
        for node in reversed(graph.node):
            if self.reads.intersection(node.output):
                needed.append(_Node.of(node, operators))
                self.reads.update(needed[-1].reads())
        constants = {x.name: _tensor(x) for x in graph.initializer if x.name in self.reads}
        self._nodes, host = list[_Node](), torch.device("cpu")
        for member in reversed(needed):
            if constants.keys() >= set(member.reads()):
                member.run(constants, host)
            else:
                self._nodes.append(member)
        self._constants = {host: constants}

    def _constants_on(self, device: torch.device) -> Values:
        if device not in self._constants:
            self._constants[device] = {
                name: tensor.to(device) if tensor.is_floating_point() and tensor.ndim else tensor
                for name, tensor in self._constants[torch.device("cpu")].items()
            }
        return self._constants[device]

    def run(self, given: Values, device: torch.device) -> list[Tensor]:
        values = given | self._constants_on(device)
        for node in self._nodes:
            node.run(values, device)
        return [values[name] for name in self.outputs]


class Twin:
    """Takes and returns the tensors of these names, in this order."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._inputs, self._program = inputs, _Program(model.graph, outputs, operators_of(model))

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        return self._program.run(dict(zip(self._inputs, arrays, strict=True)), arrays[0].device)


def _either(shipped: Callable[..., Made], twin: Callable[..., Made], *arrays: Tensor) -> Made:
    """A rollout takes no gradients, so each decision that is judged is onnxruntime's."""
    is_attack = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arrays)
    return (twin if is_attack else shipped)(*arrays)


def _both(shipped: Callable[..., Any], twin: Callable[..., Any], *arrays: Tensor) -> Any:
    """onnxruntime's values with the twin's slopes, so no attack chases the gap between them."""

    def through(*arrays: Tensor) -> Any:
        return _pytree.tree_map(lambda x, y: x + (y - y.detach()), shipped(*arrays), twin(*arrays))

    return _either(shipped, through, *arrays)


def _join(graph: Graph, runtime: Runtime, by: Callable[..., Any]) -> None:
    twin = Twin(runtime.model, runtime.inputs, runtime.outputs)
    if not isinstance(graph, Stepped):
        graph.graph = partial(by, graph.graph, lambda *arrays: twin(*arrays)[0])
    elif graph.state_axes is None:
        graph.run = partial(by, graph.run, torch.vmap(twin.__call__))
    else:
        graph.run = partial(by, graph.run, partial(at_once, twin, graph.state_axes))


def _answers(graph: Graph, observation: Observation, state: list[Tensor]) -> list[Tensor]:
    if isinstance(graph, Stepped):
        return tensors_of(graph.step(observation, state))
    return [graph(observation)]


@torch.enable_grad()
def _require_agreement(graph: Graph, steps: Sequence[Observation], tolerance: float) -> None:
    state, is_moved = list[Tensor](), False
    for observation in steps:
        expected = _answers(graph, observation, state)
        watched = map_tensors(lambda array: array.clone().requires_grad_(), observation)
        given, state = _answers(graph, watched, state), expected[1:]
        if not is_close([tensor.detach() for tensor in given], expected, tolerance):
            raise NoTwin("its conversion to torch does not match onnxruntime")
        if given[0].requires_grad:
            # Unequal weights, since the chances of all actions have a fixed sum.
            weights = torch.arange(1, given[0][0].numel() + 1)
            total = (given[0].reshape(-1, len(weights)) * weights).sum()
            found = torch.autograd.grad(total, tensors_of(watched), materialize_grads=True)
            is_moved |= any(gradient.nan_to_num().any() for gradient in found)
    if not is_moved:
        raise NoTwin("its output has no slope")


def add_gradients(
    graph: Graph, runtime: Runtime, steps: Sequence[Observation], tolerance: float = _TOLERANCE
) -> str | None:
    """If it cannot, it leaves the graph as it was, and says why."""
    if not all(declared.dtype.is_floating_point for declared in graph.inputs):
        return "it takes whole numbers"
    before = dict(vars(graph))
    try:
        _join(graph, runtime, _either)
        _require_agreement(graph, steps, tolerance)
    except Exception as error:  # a graph may use an operator in any way
        vars(graph).update(before)
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return str(error) if isinstance(error, NoTwin) else f"torch cannot run it ({cause})"
    return None


def add_gradients_through_rounding(
    graph: Graph, exact: Graph, runtime: Runtime, steps: Sequence[Observation]
) -> str | None:
    """The twin must agree with `exact`: the same graph, with sums that cannot saturate."""
    if not (why_not := add_gradients(exact, runtime, steps, _TOLERANCE_IF_QUANTISED)):
        _join(graph, runtime, _both)
    return why_not
