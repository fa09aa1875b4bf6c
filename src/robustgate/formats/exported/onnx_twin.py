"""An ONNX graph run by torch, for an attack's gradients alone."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from robustgate.formats.exported.onnx_operators import ON_FIRST_INPUT, operators_of

Values = dict[str, Tensor]
Operators = dict[str, Callable[..., Any]]


class NoTwin(Exception):
    """Says why, as a clause."""


def _tensor(stored: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(stored).copy())


def _plain(value: Any, operators: Operators) -> object:
    if isinstance(value, list):
        return [_plain(item, operators) for item in value]
    if isinstance(value, onnx.GraphProto):
        return _Program(value, [each.name for each in value.output], operators)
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
        if node.domain not in ("", "ai.onnx") or node.op_type not in (*operators, "If"):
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
        return cls(node.op_type, inputs, list(node.output), attributes, operators)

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
    if all(each is None or each.is_cpu for each in given):
        return given
    return [each if each is None else each.to(device) for each in given]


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
        for each in reversed(needed):
            if constants.keys() >= set(each.reads()):
                each.run(constants, host)
            else:
                self._nodes.append(each)
        self._constants = {host: constants}

    def _constants_on(self, device: torch.device) -> Values:
        if device not in self._constants:
            self._constants[device] = {
                name: each.to(device) if each.is_floating_point() and each.ndim else each
                for name, each in self._constants[torch.device("cpu")].items()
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
