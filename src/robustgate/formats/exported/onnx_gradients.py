"""Gives an ONNX graph the gradients of its twin in torch, once the two are seen to agree."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from robustgate.formats.batching import at_once, is_close
from robustgate.formats.exported.onnx_runtime import Runtime
from robustgate.formats.exported.onnx_twin import NoTwin, Twin
from robustgate.formats.graph import Graph
from robustgate.formats.stepped import Stepped
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import map_tensors, tensors_of

Made = TypeVar("Made")

_TOLERANCE = 1e-3


def _either(shipped: Callable[..., Made], twin: Callable[..., Made], *arrays: Tensor) -> Made:
    """A rollout takes no gradients, so each decision that is judged is onnxruntime's."""
    is_attack = torch.is_grad_enabled() and any(each.requires_grad for each in arrays)
    return (twin if is_attack else shipped)(*arrays)


def _join(graph: Graph, twin: Twin) -> None:
    if not isinstance(graph, Stepped):
        graph.graph = partial(_either, graph.graph, lambda *arrays: twin(*arrays)[0])
    elif graph.state_axes is None:
        graph.run = partial(_either, graph.run, torch.vmap(twin.__call__))
    else:
        graph.run = partial(_either, graph.run, partial(at_once, twin, graph.state_axes))


def _answers(graph: Graph, observation: Observation, state: list[Tensor]) -> list[Tensor]:
    if isinstance(graph, Stepped):
        return tensors_of(graph.step(observation, state))
    return [graph(observation)]


@torch.enable_grad()
def _require_agreement(graph: Graph, steps: Sequence[Observation]) -> None:
    state, is_moved = list[Tensor](), False
    for observation in steps:
        expected = _answers(graph, observation, state)
        watched = map_tensors(lambda array: array.clone().requires_grad_(), observation)
        given, state = _answers(graph, watched, state), expected[1:]
        if not is_close([each.detach() for each in given], expected, _TOLERANCE):
            raise NoTwin("its conversion to torch does not match onnxruntime")
        if given[0].requires_grad:
            # Unequal weights, since the chances of all actions have a fixed sum.
            weights = torch.arange(1, given[0][0].numel() + 1)
            total = (given[0].reshape(-1, len(weights)) * weights).sum()
            found = torch.autograd.grad(total, tensors_of(watched), materialize_grads=True)
            is_moved |= any(each.nan_to_num().any() for each in found)
    if not is_moved:
        raise NoTwin("its output has no slope")


def add_gradients(graph: Graph, runtime: Runtime, steps: Sequence[Observation]) -> str | None:
    """If it cannot, it leaves the graph as it was, and says why."""
    if not all(each.dtype.is_floating_point for each in graph.inputs):
        return "it takes whole numbers"
    before = dict(vars(graph))
    try:
        _join(graph, Twin(runtime.model, runtime.inputs, runtime.outputs))
        _require_agreement(graph, steps)
    except Exception as error:  # a graph may use an operator in any way
        vars(graph).update(before)
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return str(error) if isinstance(error, NoTwin) else f"torch cannot run it ({cause})"
    return None
