"""Cuts an ONNX graph down to what its action depends on, in memory and never in its file."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their branches and loops."""
    for node in nodes:
        yield node
        for graph in _inner_graphs(node):
            yield from nodes_within(graph.node)


def _inner_graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _behind(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """The names of all the values that these depend on. A branch may read those around it."""
    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            for member in nodes_within([node]):
                needed.update(filter(None, member.input))
                needed.update(x.name for inner in _inner_graphs(member) for x in inner.output)
    return needed


def needed_by(graph: onnx.GraphProto, action: str, state: Mapping[str, str]) -> set[str]:
    """At this step or, through the outputs that feed the `state` inputs, at any earlier one."""
    needed = _behind(graph, [action])
    while fed := {state[name] for name in needed & state.keys()} - needed:
        needed |= _behind(graph, fed)
    return needed


def _keep(entries: Any, is_kept: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(entries))):
        if not is_kept(entries[index]):
            del entries[index]


def prune(graph: onnx.GraphProto, needed: Collection[str], outputs: Collection[str]) -> None:
    _keep(graph.node, lambda node: any(name in needed for name in node.output))
    _keep(graph.output, lambda output: output.name in outputs)
    for values in (graph.input, graph.initializer, graph.value_info):
        _keep(values, lambda value: value.name in needed)
