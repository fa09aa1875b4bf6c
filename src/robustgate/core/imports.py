"""Finds the user's own objects, named as `package.module:object` or `/path/file.py:object`."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from robustgate.core.errors import GateError, blame, shown

Listener = Callable[[str, tuple[Any, ...]], None]


@cache
def import_object(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    with blame(f"cannot import {name}"):
        return reduce(getattr, attribute.split("."), import_source(source))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell it Python's audit events, such as `open`, which show what the user's code reads."""
    _listeners().append(listener)
    try:
        yield
    finally:
        _listeners().remove(listener)


@cache
def _listeners() -> list[Listener]:
    """An audit hook cannot be removed, so one serves them all."""
    listeners: list[Listener] = []

    def tell(event: str, arguments: tuple[Any, ...]) -> None:
        for listener in listeners:
            listener(event, arguments)

    sys.addaudithook(tell)
    return listeners


def import_source(source: str) -> ModuleType:
    return _import_file(Path(source)) if source.endswith(".py") else import_module(source)


def _import_file(path: Path) -> ModuleType:
    """Import the folder as a package of its own: two victims may each have a `policy.py`."""
    if not path.is_file():
        raise GateError(f"no such file: {shown(path)}")
    imported = sys.modules.get(path.stem)  # by a Gymnasium id such as `module:Env-v0`, say
    if imported and Path(getattr(imported, "__file__", None) or "").resolve() == path:
        return imported
    package = f"robustgate_user_{hashlib.sha256(bytes(path.parent)).hexdigest()[:12]}"
    if package not in sys.modules:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path.parent)]
    try:
        return import_module(f"{package}.{path.stem}")
    except ModuleNotFoundError as error:
        if path.with_name(f"{error.name}.py").is_file():
            raise GateError(
                f"{shown(path)} must import its neighbour relatively: `from . import {error.name}`"
            ) from error
        raise
