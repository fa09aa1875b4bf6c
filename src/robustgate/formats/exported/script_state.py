"""TorchScript for one episode, which may keep its state in its own attributes, made pure."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils import _pytree

from robustgate.core.errors import GateError
from robustgate.formats.graph import Input, picked
from robustgate.formats.stepped import Stepped
from robustgate.policy.protocol import Observation
from robustgate.policy.trees import map_tensors

_PROBE_SCALES = (1.0, 0.0, 1.0, 100.0, -100.0)


@dataclass(frozen=True)
class _Slot:
    """An attribute of the module, or of one inside it."""

    path: str
    owner: ScriptModule
    name: str
    is_parameter: bool

    def get(self) -> Any:
        return self.owner._c.getattr(self.name)

    def set(self, value: object) -> None:
        self.owner._c.setattr(self.name, value)


def _slots(module: ScriptModule) -> list[_Slot]:
    slots = [
        _Slot(f"{prefix}.{name}".lstrip("."), owner, name, is_parameter)
        for prefix, owner in module.named_modules()
        for name, (_, is_parameter) in owner._concrete_type.get_attributes().items()
    ]
    return sorted(slots, key=lambda slot: slot.path)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, Tensor | int | float)


def _is_same(one: object, other: object) -> bool:
    (ones, layout), (others, other_layout) = map(_pytree.tree_flatten, (one, other))
    return layout == other_layout and all(map(_is_same_leaf, ones, others))


def _is_same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        one, other = one.cpu(), other.cpu()
        return torch.equal(one, other) or torch.equal(one.nan_to_num(), other.nan_to_num())
    is_plain = _is_number(one) or isinstance(one, str)
    return type(one) is type(other) and (not is_plain or one == other)


def _copied(value: object, device: torch.device | None = None) -> Any:
    return _pytree.tree_map_only(Tensor, lambda x: x.detach().to(device, copy=True), value)


def _form(values: object) -> object:
    leaves, layout = _pytree.tree_flatten(values)
    return layout, [(x.shape, x.dtype) if isinstance(x, Tensor) else type(x) for x in leaves]


def _as_tensors(values: object, device: torch.device | None = None) -> list[Tensor]:
    return [
        torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None, device=device)
        for each in filter(_is_number, _pytree.tree_leaves(values))
    ]


@contextmanager
def _differentiable(state: Sequence[Tensor]) -> Iterator[None]:
    """Backward needs the state as it was read, and the module then writes over it."""
    places = {each.untyped_storage().data_ptr() for each in state}

    def keep(saved: Tensor) -> Tensor:
        is_state = saved.layout == torch.strided and saved.untyped_storage().data_ptr() in places
        return saved.detach().clone() if is_state else saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
        yield


class _Pure(nn.Module):
    """Lends the module a copy of the state for one call, and leaves it as it was loaded."""

    def __init__(
        self,
        module: ScriptModule,
        running: dict[str, object],
        keys: Sequence[str] | None,
        choice: tuple[str | int | None, str],
    ) -> None:
        """`running` has each attribute that changes, as it is in the midst of an episode."""
        super().__init__()
        self.module, self._keys, self._choice = module, keys, choice
        self.slots = [each for each in _slots(module) if each.path in running]
        self._first = [each.get() for each in self.slots]
        later = [running[each.path] for each in self.slots]
        self._leaves, self._layout = _pytree.tree_flatten(later)
        # Such as a state that is None at first. One more tensor then says whether it has begun.
        self._starts_apart = _form(self._first) != _form(later)
        self.start = _copied(_as_tensors(later if self._starts_apart else self._first))
        if self._starts_apart:
            self.start = [*map(torch.zeros_like, self.start), torch.tensor(False)]

    def _values(self, state: Sequence[Tensor], device: torch.device) -> list[object]:
        if self._starts_apart and not state[-1]:
            return _copied(self._first, device)
        given = iter(each.clone(memory_format=torch.contiguous_format) for each in state)

        def filled(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return next(given)
            return next(given).item() if _is_number(leaf) else leaf

        return _pytree.tree_unflatten(map(filled, self._leaves), self._layout)

    def forward(self, *given: Tensor) -> list[Tensor]:
        count, device = len(self._keys or [0]), given[0].device
        # A copy, since a module may keep its observation and write to it later.
        arrays = [each.clone() for each in given[:count]]
        values, before = self._values(given[count:], device), [x.get() for x in self.slots]
        with ExitStack() as stack:
            stack.callback(self._put, before)
            stack.enter_context(torch.jit.optimized_execution(False))  # it would profile shapes
            if torch.is_grad_enabled():
                stack.enter_context(_differentiable(_as_tensors(values)))
            self._put(values)
            seen = dict(zip(self._keys, arrays, strict=True)) if self._keys else arrays[0]
            output = picked(self.module(seen), *self._choice)
            after = _as_tensors([each.get() for each in self.slots], device)
        return [output, *after, *[torch.tensor(True, device=device)] * self._starts_apart]

    def _put(self, values: Sequence[object]) -> None:
        for slot, value in zip(self.slots, values, strict=True):
            slot.set(value)


class StatefulScript(Stepped):
    def __init__(self, pure: _Pure, inputs: list[Input], keys: list[str] | None, file: str) -> None:
        super().__init__(pure, inputs, keys, pure.start)
        changing = {each.path for each in pure.slots}
        self._file, self._fixed = (
            file,
            [
                (each, _copied(each.get()))
                for each in _slots(pure.module)
                if not (each.is_parameter or each.path in changing or each.name == "_flat_weights")
                and each.name != "training"
                and _as_tensors(each.get())
            ],
        )

    def answers(self, *stacked: Tensor) -> list[Tensor]:
        """What changes only on some observations would leak from one episode to the next."""
        answers = self.run(*stacked)
        for slot, value in self._fixed:
            if not _is_same(slot.get(), value):
                raise GateError(
                    f"{self._file} changed its attribute {slot.path}, which stayed the same while "
                    "it loaded, so episodes cannot each have their own. Use `format: python`."
                )
        return answers


@torch.no_grad()
def _changes(module: ScriptModule, steps: Sequence[Observation], file: str) -> dict[str, object]:
    """Plays a copy. An attribute counts if it was ever written to, even with the same value."""
    played = copy.deepcopy(module)
    slots, changed, forms = _slots(played), set[str](), list[dict[str, object]]()
    loaded = {each.path: (each.get(), _marks(each.get())) for each in slots}
    originals = {each.path: each.get() for each in _slots(module)}
    for scale, observation in product(_PROBE_SCALES, steps):
        try:
            with torch.jit.optimized_execution(False):
                played(map_tensors(lambda array, by=scale: array[:1] * by, observation))
        except (RuntimeError, torch.jit.Error):  # it takes indices, or no such observation at all
            break
        for slot in slots:
            is_written = _marks(slot.get()) != loaded[slot.path][1]
            if is_written or not (slot.is_parameter or _is_same(slot.get(), originals[slot.path])):
                changed.add(slot.path)
        forms.append({each.path: _form(each.get()) for each in slots if each.path in changed})
    for path in sorted(changed):
        if any(each.get(path, forms[-1][path]) != forms[-1][path] for each in forms):
            raise GateError(
                f"{file} keeps a state in {path} whose size changes from step to step. Export it "
                "with a state of one size, or use `format: python`."
            )
    return {each.path: each.get() for each in slots if each.path in changed}


def _marks(value: object) -> list[tuple[int, int]]:
    """These differ once a tensor is replaced, or is written to in place."""
    tensors = [each for each in _pytree.tree_leaves(value) if isinstance(each, Tensor)]
    return [(each.data_ptr(), each._version) for each in tensors]


def with_own_state(
    module: ScriptModule, steps: Sequence[Observation], output_name: str | int | None, file: str
) -> StatefulScript | None:
    """None if the module changes nothing of its own over these steps, or cannot run on them."""
    running = _changes(module, steps, file)
    # Batch normalisation in training mode is a fault of the export, which inspection names.
    if not running or any(each.endswith("num_batches_tracked") for each in running):
        return None
    return _stepped(module, running, steps, output_name, file)


@torch.no_grad()
def for_one_row(
    module: ScriptModule, steps: Sequence[Observation], output_name: str | int | None, file: str
) -> StatefulScript | None:
    """None unless it runs on a batch of one and fails on more, as one traced for a robot may."""

    def takes(count: int) -> bool:
        try:
            with torch.jit.optimized_execution(False):
                copy.deepcopy(module)(map_tensors(lambda array: array[:count].clone(), steps[0]))
        except (RuntimeError, torch.jit.Error):
            return False
        return True

    is_for_one = bool(steps) and not (takes(2) and takes(3)) and takes(1)
    return _stepped(module, {}, steps, output_name, file) if is_for_one else None


def _stepped(
    module: ScriptModule,
    running: dict[str, object],
    steps: Sequence[Observation],
    output_name: str | int | None,
    file: str,
) -> StatefulScript:
    keys = None if isinstance(steps[0], Tensor) else list(steps[0])
    arrays = _pytree.tree_leaves(steps[0])
    inputs = [Input("", (1, *each.shape[1:]), each.dtype) for each in arrays]
    return StatefulScript(_Pure(module, running, keys, (output_name, file)), inputs, keys, file)
