"""Saves running MuJoCo episodes, and puts them back to the last bit.

A snapshot follows every reference from the episodes, and later writes each object's contents back
in place. A copy would not do: tasks keep views of their `MjData`, and wrappers keep closures.
"""

import copy
import ctypes.util
import random
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from robustgate.core.errors import GateError
from robustgate.envs.model_fields import ModelFields, SharedModel

_CONSTANT = (
    *(NoneType, Number, str, bytes, range, slice, Enum, PurePath, np.generic, np.dtype, np.ufunc),
    *(type, ModuleType, BuiltinFunctionType),
)
_STATELESS = (
    *("mujoco.", "dm_control.mujoco.", "gymnasium.envs.mujoco.mujoco_rendering."),
    *("_thread.", "logging.", "re."),
)
"""Objects from these modules are views of a model and its data, or hold nothing of an episode."""


class Snapshot:
    """`shared` is what outlives the episodes, and `model` the one that they take turns with."""

    def __init__(
        self, episodes: object, shared: Iterable[object], model: SharedModel | None = None
    ) -> None:
        self._model = model
        self._writes: list[Callable[[], object]] = []
        if model:
            model.collect()
            shared = [*shared, model, model.model]
        # The objects are held, so that no id is used twice.
        seen, waiting = {id(held): held for held in shared}, [episodes]
        while waiting:
            held = waiting.pop()
            if id(held) not in seen and not isinstance(held, _CONSTANT):
                seen[id(held)] = held
                waiting.extend(self._save(held))

    def restore(self) -> None:
        if self._model:
            self._model.apply({})  # so that each episode's next turn writes its edits again
        for write in self._writes:
            write()

    def _save(self, held: Any) -> Iterable[object]:
        """Note how to put back one object's own contents, and return what it refers to."""
        import mujoco

        def later(write: Callable[..., object], *arguments: object) -> None:
            self._writes.append(partial(write, *arguments))

        match held:
            case mujoco.MjData():
                later(_copy_data, held, copy.copy(held))
            case mujoco.MjModel():
                fields = ModelFields(held)
                later(fields.write, fields.read())
            case np.ndarray():
                if held.flags.writeable and not _is_borrowed(held):
                    later(np.copyto, held, held.copy())
                return held.flat if held.dtype == object else ()
            case np.random.Generator():
                later(setattr, held.bit_generator, "state", held.bit_generator.state)
            case np.random.RandomState():
                later(held.set_state, held.get_state(legacy=False))
            case random.Random():
                later(held.setstate, held.getstate())
            case _ if f"{type(held).__module__}.".startswith(_STATELESS):
                pass
            case dict():
                later(_refill, held, dict(held))
                return held.values()
            case list() | deque() | set():
                later(_refill, held, list(held))
                return held
            case tuple() | frozenset():
                return held
            case SimpleNamespace():
                return [vars(held)]
            case MethodType():
                return held.__self__, held.__func__
            case partial():
                return held.func, held.args, held.keywords
            case FunctionType():
                return *(held.__closure__ or ()), held.__defaults__
            case CellType():
                later(setattr, held, "cell_contents", held.cell_contents)
                return [held.cell_contents]
            case _:
                slots = {name: getattr(held, name) for name in _slots(held) if hasattr(held, name)}
                for name, value in slots.items():
                    later(object.__setattr__, held, name, value)
                return getattr(held, "__dict__", None), *slots.values()
        return ()


def _slots(held: object) -> list[str]:
    """Refuses an object whose state lies in native code, where it cannot be read."""
    members = [member for kind in type(held).__mro__[:-1] for member in vars(kind).items()]
    if any(name == "__new__" and not isinstance(value, staticmethod) for name, value in members):
        kind = f"{type(held).__module__}.{type(held).__qualname__}"
        raise GateError(f"an episode cannot be saved while it holds an object of the type {kind}")
    return [name for name, value in members if isinstance(value, MemberDescriptorType)]


def _is_borrowed(array: np.ndarray) -> bool:
    """Whether it is a view of MuJoCo's memory, which may be that of a shared model."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return type(array.base).__name__ == "PyCapsule"


def _refill(container: Any, contents: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _copy_data(data: Any, saved: Any) -> None:
    """All of it, with contacts and warm starts. Older MuJoCo has no Python binding for this."""
    import mujoco

    if hasattr(mujoco, "mj_copyData"):
        mujoco.mj_copyData(data, data.model, saved)
    else:
        addresses = (ctypes.c_void_p(struct._address) for struct in (data, data.model, saved))
        _library(Path(mujoco.__file__).parent).mj_copyData(*addresses)


@cache
def _library(package: Path) -> ctypes.CDLL:
    files = [*package.glob("libmujoco*"), *package.glob("mujoco.dll")]
    return ctypes.CDLL(str(files[0]) if files else ctypes.util.find_library("mujoco"))
