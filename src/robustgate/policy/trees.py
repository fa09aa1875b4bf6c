"""States, beliefs and observations are tensors, nested in tuples, lists, dicts or dataclasses."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree

from robustgate.core.devices import to_device
from robustgate.core.errors import GateError
from robustgate.envs.sensors import Sensors, Texts
from robustgate.policy.convolutions import speed_up_convolutions


def map_tensors(
    function: Callable[..., Any], tree: Any, *others: Any, texts: Callable[..., Any] | None = None
) -> Any:
    """Apply `function` to each tensor of `tree`, with its counterparts in `others`.

    A text observation goes to `texts` in the same way, or is kept as it is.
    """
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, Texts):
        return texts(tree, *others) if texts else tree
    if tree is None or isinstance(tree, int | float | str):
        return tree
    mapped = partial(map_tensors, function, texts=texts)
    if isinstance(tree, Mapping):
        return {key: mapped(tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple | list):
        parts = [mapped(*group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **mapped(*map(vars, (tree, *others))))
    raise GateError(
        "a state or belief must be made of tensors in tuples, lists, dicts or dataclasses, "
        f"and this holds a {type(tree).__name__}"
    )


def tensors_of(tree: object) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def take_rows(tree: object, rows: np.ndarray) -> Any:
    return map_tensors(
        lambda tensor: tensor[to_device(rows, tensor.device)],
        tree,
        texts=lambda texts: Texts(np.array(texts, object)[rows]),
    )


def with_rows(tree: object, rows: np.ndarray, new: object) -> Any:
    """Return the tree with `new` in place of these rows."""

    def layout(of: object) -> object:
        return map_tensors(lambda tensor: str(tensor.shape[1:]), of, texts=lambda _: None)

    def texts(old: Texts, given: Texts) -> Texts:
        by_row = dict(zip(rows.tolist(), given, strict=True))
        return Texts(by_row.get(row, text) for row, text in enumerate(old))

    if layout(tree) != layout(new):
        raise GateError(
            "some episodes wait while others go on, so the victim's state must keep its shapes "
            "from step to step, and hold each counter as a tensor with one row an episode"
        )
    return map_tensors(
        lambda old, given: old.to(given).index_copy(0, to_device(rows, given.device), given),
        tree,
        new,
        texts=texts,
    )


def join_rows(trees: Sequence[object]) -> Any:
    """Return one tree with the rows of all these, in their order."""
    return map_tensors(
        lambda *tensors: torch.cat(tensors), *trees, texts=lambda *texts: Texts(chain(*texts))
    )


def differing_rows(tree: object, other: object, batch: int) -> np.ndarray:
    """Return the rows in which any number of the two trees differs. NaN equals NaN."""
    differs = np.zeros(batch, bool)
    for first, second in zip_longest(tensors_of(tree), tensors_of(other)):
        if first is None or second is None or first.shape != second.shape:
            return np.ones(batch, bool)
        unequal = (first != second) & ~(first.isnan() & second.isnan())
        differs |= unequal[..., None].flatten(1).any(1).cpu().numpy()
    return differs


def _move_attributes(module: nn.Module, device: torch.device) -> None:
    """`to` moves parameters and buffers, and leaves behind the tensors in plain attributes."""

    def is_elsewhere(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.device != device

    for part in module.modules():
        is_script = isinstance(part, torch.jit.ScriptModule)
        for name in list(part._concrete_type.get_attributes() if is_script else vars(part)):  # type: ignore[operator,union-attr]
            value = getattr(part, name)
            if name not in ("_parameters", "_buffers") and _pytree.tree_any(is_elsewhere, value):
                setattr(part, name, _pytree.tree_map_only(Tensor, lambda x: x.to(device), value))


def prepare_modules(holder: object, device: torch.device) -> None:
    """Evaluation mode and no weight gradients, for a module or the modules that an object holds."""
    held = [holder] if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {}).values()
    for module in held:
        if isinstance(module, nn.Module):
            _move_attributes(module.to(device).eval(), device)
            speed_up_convolutions(module)
            for parameter in module.parameters():
                parameter.requires_grad_(False)
    if not isinstance(holder, nn.Module) and hasattr(holder, "to"):
        holder.to(device)


def checked_rows(output: object, rows: Tensor, sensors: Sensors, culprit: str) -> Tensor:
    """`output` as flat rows. It must have the form of the observation that `rows` stand for."""
    given = sensors.unflatten(rows)
    if isinstance(given, Tensor):
        return _checked(output, given, culprit)
    if not isinstance(output, dict) or output.keys() != given.keys():
        raise GateError(f"{culprit} must return a dict with the keys {', '.join(given)}")
    columns = [
        rows[:, part.span] if part.is_text else _checked(output[part.key], given[part.key], culprit)
        for part in sensors.inputs
    ]
    return torch.cat(columns, 1)


def _checked(output: object, given: Tensor, culprit: str) -> Tensor:
    if not isinstance(output, Tensor | np.ndarray):
        raise GateError(f"{culprit} must return a tensor, not a {type(output).__name__}")
    tensor = torch.from_numpy(output.copy()) if isinstance(output, np.ndarray) else output
    if tensor.shape != given.shape:
        raise GateError(
            f"{culprit} changed the shape from {tuple(given.shape)} to {tuple(tensor.shape)}"
        )
    if not tensor.isfinite().all():
        raise GateError(f"{culprit} gave NaN or infinity")
    return tensor.to(given).reshape(len(given), -1)
