"""Runs an ONNX graph in onnxruntime, on tensors, and finds the inputs that are its state."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from robustgate.core.errors import GateError, unknown
from robustgate.formats.conventions import Trace
from robustgate.formats.graph import Input

_LAYERS = ("Conv", "Gemm", "MatMul")
_SQUASHES = {"Tanh": (-1.0, 1.0), "Sigmoid": (0.0, 1.0)}
_FATAL_ONLY = 4
_SIDES = {"in", "input", "out", "output", "next", "new", "prev", "old", "init", "initial", "final"}


def open_session(model: onnx.ModelProto, is_exact: bool = False) -> onnxruntime.InferenceSession:
    """Unless it `is_exact`, sums of bytes saturate on x86 processors that lack VNNI."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    options.intra_op_num_threads = 1  # float sums depend on the count
    options.log_severity_level = _FATAL_ONLY  # it raises whatever else matters
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def input_of(declared: onnxruntime.NodeArg, file: str) -> Input:
    kind = declared.type.removeprefix("tensor(").removesuffix(")")
    if not isinstance(dtype := getattr(torch, kind, None), torch.dtype):
        raise GateError(f"{file} takes a {declared.type}; export it for numeric observations")
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in declared.shape)
    return Input(declared.name, shape, dtype)


class Runtime:
    """Takes and returns the tensors of these names, in this order."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        return open_session(self.model)

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        given = {x: y.numpy(force=True) for x, y in zip(self.inputs, arrays, strict=True)}
        answers = self.session.run(self.outputs, given)
        return [torch.from_numpy(np.asarray(tensor)).to(arrays[0].device) for tensor in answers]

    def _with_outputs(self, names: Sequence[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
        return model

    def widened(self, state_axes: Sequence[int]) -> "Runtime":
        """The same nodes, with inputs that take any batch. They may well fail on one."""
        axes: Mapping[str, int] = dict(zip(self.inputs[::-1], state_axes[::-1], strict=False))
        model = self._with_outputs(self.outputs)
        model.graph.ClearField("value_info")
        for declared in model.graph.input:
            if declared.name in self.inputs:
                for dimension in declared.type.tensor_type.shape.dim[axes.get(declared.name, 0) :][
                    :1
                ]:
                    dimension.dim_param = "episodes"
        return Runtime(model, self.inputs, self.outputs)

    def trace(self, *arrays: Tensor) -> Trace:
        """Runs a copy of the graph that has its inner values as further outputs."""
        nodes = self.model.graph.node
        layers = [node.input[0] for node in nodes if node.op_type in _LAYERS]
        squashes = [node for node in nodes if node.op_type in _SQUASHES]
        clips = [node for node in nodes if node.op_type == "Clip" and all(node.input[1:] or [""])]
        inner = [x for node in clips for x in node.input[1:]] + layers
        names = [*inner, *(x.output[0] for x in squashes + clips), self.outputs[0]]
        opened = Runtime(self._with_outputs(names), self.inputs, [*dict.fromkeys(names)])
        values = dict(zip(opened.outputs, opened(*arrays), strict=True))
        squashes += [x for x in clips if [values[y].tolist() for y in x.input[1:]] == [-1, 1]]
        return Trace(
            [values[name] for name in layers],
            [(_SQUASHES.get(x.op_type, (-1.0, 1.0)), values[x.output[0]]) for x in squashes],
        )


def _stem(name: str) -> tuple[str, ...]:
    """What `h_in`, `h0`, `next_h`, `hn` and torch's `h.1` have in common."""
    name = re.sub(r"(\.1|:0|_orig)$", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    name = re.sub(r"^([hc])_?[0n]$", r"\1", name)
    return tuple(word for word in re.findall(r"[a-z]+|\d+", name) if word not in _SIDES)


def paired_by_name(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Only where one input and one output share a stem. An action may be clipped on its way."""
    pairs = {}
    for name in inputs:
        stem = _stem(name)
        fed = [name for name in outputs if _stem(name) == stem]
        is_alone = len(fed) == 1 and sum(_stem(name) == stem for name in inputs) == 1
        if is_alone and stem not in ((), ("action",), ("actions",), ("obs",), ("observation",)):
            pairs[name] = fed[0]
    return pairs


def require_known(pairs: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for given, taken in pairs.items():
        if given not in inputs:
            raise GateError(f"`state`: {unknown('input', given, inputs)}")
        if taken not in outputs:
            raise GateError(f"`state`: {unknown('output', taken, outputs)}")
    if len(set(pairs.values())) < len(pairs):
        raise GateError("`state` names one output for two inputs")
    if len(pairs) == len(inputs):
        raise GateError("`state` names every input, and leaves none for the observation")


def first_state(declared: Input, batch: int, file: str) -> Tensor:
    """Zeros, for one call."""
    if declared.shape.count(None) > 1:
        raise GateError(
            f"{file} does not give the size of its state {declared.name}. Export it with the "
            "batch as its only dynamic axis."
        )
    return torch.zeros([size or batch for size in declared.shape], dtype=declared.dtype)
