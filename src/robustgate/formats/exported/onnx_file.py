"""Format `onnx`."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from robustgate.core.errors import GateError, blame, shown
from robustgate.envs.batch import Environment
from robustgate.formats.exported.torch_files import as_exported_victim, probes_for, settled
from robustgate.formats.files import fetched_beside, is_in_snapshot
from robustgate.formats.graph import Graph, key_named_in, keys_for, picked
from robustgate.formats.keys import NetworkFileSpec
from robustgate.formats.stepped import Stepped
from robustgate.policy.module_policy import ModulePolicy

if not (find_spec("onnx") and find_spec("onnxruntime")):
    raise GateError("an ONNX file needs robustgate's [onnx] extra")

import onnx

from robustgate.formats.exported.onnx_pruning import needed_by, prune
from robustgate.formats.exported.onnx_quantised import has_scales_per_call, is_quantised
from robustgate.formats.exported.onnx_runtime import (
    Runtime,
    first_state,
    input_of,
    open_session,
    paired_by_name,
    require_known,
)
from robustgate.formats.exported.onnx_twin import add_gradients, add_gradients_through_rounding


def _parsed(path: Path) -> onnx.ModelProto:
    with blame(f"{shown(path)} is damaged or is not an ONNX file"):
        return onnx.load_model_from_string(path.read_bytes())


def _stored_apart(message: Any) -> Iterator[tuple[onnx.TensorProto, dict[str, str]]]:
    """Each tensor at any depth whose values are in another file, with where they are."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == message.EXTERNAL:
            yield message, {entry.key: entry.value for entry in message.external_data}
        return
    for field, value in message.ListFields():
        if field.message_type:
            for entry in [value] if hasattr(value, "ListFields") else value:
                yield from _stored_apart(entry)


def _data_file(checkpoint: Path, location: str) -> Path:
    name, inside = shown(checkpoint), PurePosixPath(location.replace("\\", "/"))
    cure = "If it is the right one, name it under `data_file`."
    outside = GateError(f"{name} keeps its weights in {location}, outside its folder. {cure}")
    if inside.is_absolute() or ".." in inside.parts:
        raise outside
    path = fetched_beside(checkpoint, str(inside))
    # The Hub's cache is made of links.
    if not (path.resolve().is_relative_to(checkpoint.parent.resolve()) or is_in_snapshot(path)):
        raise outside
    # A graph that was copied or renamed still names the data of the one that it was.
    owner = path.with_name(re.sub(r"(?<=\.onnx)[._]data$", "", path.name))
    own = checkpoint.with_name(checkpoint.name + path.name.removeprefix(owner.name))
    if owner not in (path, checkpoint) and (owner.exists() or own.exists()):
        raise GateError(
            f"{name} was renamed, and takes its weights from {location}, which is named after "
            f"{owner.name}. Export it under its own name, keep each export in a folder of its "
            "own, or name its weights under `data_file`."
        )
    if not path.is_file():
        raise GateError(
            f"{name} keeps its weights in {shown(path)}, which is missing. Put it there, or name "
            "it under `data_file`."
        )
    return path


def _data_files(spec: NetworkFileSpec, model: onnx.ModelProto) -> dict[str, Path]:
    locations = sorted({place["location"] for _, place in _stored_apart(model)})
    if (named := spec.files().get("data_file")) is None:
        return {location: _data_file(spec.checkpoint, location) for location in locations}
    if len(locations) != 1:
        raise GateError(
            f"{shown(spec.checkpoint)} keeps weights in {len(locations)} other files, so remove "
            "`data_file`"
        )
    return {locations[0]: named}


def _whole(spec: NetworkFileSpec) -> onnx.ModelProto:
    """With all its weights inside, so that the runtime opens no file that the graph names."""
    model = _parsed(spec.checkpoint)
    files = _data_files(spec, model)
    for tensor, place in list(_stored_apart(model)):
        path, length = files[place["location"]], int(place.get("length", -1))
        with path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = file.read(length)
        if len(tensor.raw_data) < length:
            raise GateError(f"{shown(path)} is truncated, or is the data of another export")
        tensor.data_location = tensor.DEFAULT
        del tensor.external_data[:]
    return model


def _is_from_rsl_rl(graph: onnx.GraphProto) -> bool:
    """By the names that its exporter, Isaac Lab's and BeyondMimic's give."""
    has_motion = [end.name for end in graph.input[1:]] == ["time_step"]
    ends = [end.name for end in (*graph.input[:1], *graph.output[: 1 if has_motion else None])]
    ends = [end for end in ends if end not in ("h_out", "c_out")]
    weights = {weight.name for weight in graph.initializer}
    return ends == ["obs", "actions"] and bool(weights & {"mlp.0.weight", "actor.0.weight"})


def complete(spec: NetworkFileSpec) -> NetworkFileSpec:
    model = _parsed(spec.checkpoint)
    files = list(_data_files(spec, model).values())
    # Under a key, it is still found from a stored spec, whose paths have had links followed.
    if len(files) == 1:
        spec = spec.model_copy(update={"data_file": files.pop()})
    return settled(spec.with_companions(*files), _is_from_rsl_rl(model.graph))


def _state_pairs(
    spec: NetworkFileSpec, inputs: list[str], outputs: list[str], environment: Environment
) -> dict[str, str]:
    """Find the output that feeds each input for state, where the YAML does not say."""
    if len(inputs) == len(spec.input_keys or [""]):
        return {}
    keys = [part.key for part in environment.sensors.parts if part.key]
    spare = [name for name in inputs if not key_named_in(name, keys)]
    pairs = paired_by_name(spare, outputs)
    return pairs if len(pairs) < len(inputs) else {}


def _graph(
    spec: NetworkFileSpec,
    environment: Environment,
    pairs: dict[str, str] | None,
    is_exact: bool = False,
) -> tuple[Graph, Runtime]:
    model, file = _whole(spec), shown(spec.checkpoint)
    session = open_session(model, is_exact)
    declared = {node.name: node for node in session.get_inputs()}
    outputs = [node.name for node in session.get_outputs()]
    if pairs is None:
        pairs = _state_pairs(spec, list(declared), outputs, environment)
    else:
        require_known(pairs, list(declared), outputs)
    others = [x for x in outputs if x not in pairs.values() or x.lower() in ("action", "actions")]
    named = others if others and spec.output_name is None else outputs
    action = picked({name: name for name in named}, spec.output_name, file)
    needed = needed_by(model.graph, action, pairs)
    observed = [name for name in declared if name not in pairs]
    read = [name for name in observed if name in needed] or observed[:1]
    input_keys = spec.input_keys
    if input_keys and len(input_keys) == len(observed):
        input_keys = tuple(input_keys[observed.index(name)] for name in read)
    inputs = [input_of(declared[name], file) for name in read]
    keys = keys_for(inputs, input_keys, environment.sensors, file)
    pairs = {name: fed for name, fed in pairs.items() if name in needed}
    runtime = Runtime(model, [*read, *pairs], [action, *pairs.values()])
    if (len(runtime.inputs), len(runtime.outputs)) == (len(declared), len(outputs)):
        runtime.session = session
    else:
        prune(model.graph, needed | {*read}, runtime.outputs)
        runtime.session = open_session(model, is_exact)
    batch = next(iter(inputs[0].shape), 1)
    start = [first_state(input_of(declared[name], file), batch or 1, file) for name in pairs]
    if pairs or batch == 1 or has_scales_per_call(model):
        return Stepped(runtime, inputs, keys, start, runtime.trace), runtime
    return Graph(lambda *arrays: runtime(*arrays)[0], inputs, keys, runtime.trace), runtime


def load(
    spec: NetworkFileSpec, environment: Environment, state: dict[str, str] | None
) -> ModulePolicy:
    graph, runtime = _graph(spec, environment, state)
    victim = as_exported_victim(graph, spec, environment)
    steps = probes_for(victim, environment)
    if isinstance(graph, Stepped):
        graph.batch_if_faithful(runtime.widened, graph.trials(steps))
    if is_quantised(runtime.model):
        exact, _ = _graph(spec, environment, state, is_exact=True)
        why_not = add_gradients_through_rounding(graph, exact, runtime, steps)
    else:
        why_not = add_gradients(graph, runtime, steps)
    if why_not:
        victim.has_gradients = False
        victim.loading_notes.append(f"The graph has no gradients, since {why_not}.")
    if state is None and (fed := runtime.outputs[1:]):
        pairs = ", ".join(map("{} feeds {}".format, fed, runtime.inputs[-len(fed) :]))
        victim.loading_notes.append(f"The graph's state starts at zero, and {pairs}.")
    return victim
