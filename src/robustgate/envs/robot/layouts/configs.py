"""Loads a YAML file or an ONNX file's metadata, and checks each key as a reader takes it."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from robustgate.config.base import parse_number
from robustgate.config.document import InertLoader
from robustgate.core.errors import GateError, blame, shown
from robustgate.envs.robot.description import range_end

Config = dict[str, Any]

_MAX_BYTES = 2**20
_REQUIRED: Any = object()


class _Blank(str):
    """A value that was left out, as against `null`, which an exporter writes on purpose."""


class _Loader(InertLoader):
    """Isaac Lab dumps slices and tuples with Python's tags. Only their contents are read."""

    READS_OBJECTS = True

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"the key '{repeated[0]}' is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else _Blank())


def load_config(path: Path) -> Config:
    """A file that holds no mapping gives an empty one."""
    try:
        size = path.stat().st_size
        if path.suffix.lower() == ".onnx":
            return _metadata(path)
        config = yaml.load(path.read_bytes(), _Loader) if size <= _MAX_BYTES else None
    except OSError as error:
        raise GateError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise GateError(f"{shown(path)}: {error}") from None
    return config if isinstance(config, dict) else {}


def _metadata(path: Path) -> Config:
    with blame(f"{shown(path)}: its metadata cannot be read"):
        import onnx

        model = onnx.load(path, load_external_data=False)
    return {entry.key: entry.value for entry in model.metadata_props}


def number(value: object) -> float:
    if isinstance(value, _Blank):
        raise ValueError("a number is left blank. Fill it in.")
    return parse_number(value)


def whole(value: object) -> int:
    if not (read := number(value)).is_integer() or read < 0:
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(read)


def positive(value: object) -> float:
    if (read := number(value)) <= 0:
        raise ValueError(f"expected a number above 0, not {value!r}")
    return read


def text(value: object) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"expected a name, not {value!r}")
    return str(value)


def list_of(read: Callable[[Any], Any], count: int | None = None) -> Callable[[Any], list[Any]]:
    def read_all(value: object) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError(f"expected a list, not {value!r}")
        if count not in (None, len(value)):
            raise ValueError(f"expected a list of {count}, not of {len(value)}")
        return [read(entry) for entry in value]

    return read_all


def numbers(value: object) -> Any:
    """Read one number, a list, or a mapping from patterns of names."""
    if isinstance(value, dict):
        return {str(name): number(entry) for name, entry in value.items()}
    return list(map(number, value)) if isinstance(value, list) else number(value)


def spread(count: int) -> Callable[[Any], list[float]]:
    """Read a list of this length, or one number that stands for it."""
    return lambda x: list_of(number, count)(x if isinstance(x, list) else [x] * count)


def limits(value: object) -> Any:
    """Read a range whose ends may be open, or one for each joint."""
    if isinstance(value, dict):
        return {str(name): limits(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(limits, value))
    if isinstance(value, _Blank):
        return number(value)
    return value if value is None else range_end(value, 1)


class Section:
    """A mapping of a config. It names the key that is wrong, and knows those that were not used."""

    def __init__(self, values: Config, above: str = "") -> None:
        self.values, self.above = values, above
        self._taken: set[str] = set()
        self._sections: dict[str, Section] = {}

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def fault(self, key: str, message: str) -> GateError:
        return GateError(f"{self.above}{key}: {message}")

    def take(self, key: str, read: Callable[[Any], Any], default: Any = _REQUIRED) -> Any:
        """`null` counts as absent."""
        self._taken.add(key)
        if key not in self:
            if default is _REQUIRED:
                raise GateError(f"the key '{self.above}{key}' is missing")
            return default
        try:
            return read(self.values[key])
        except (ValueError, TypeError) as error:
            raise self.fault(key, str(error)) from None

    def section(self, key: str, *, optional: bool = False) -> "Section":
        def read(value: object) -> object:
            if not (isinstance(value, dict) or (optional and value == "")):
                raise ValueError("expected a mapping of keys to values")
            return value or {}

        values = self.take(key, read, {} if optional else _REQUIRED)
        return self._sections.setdefault(key, Section(values, f"{self.above}{key}."))

    def sections(self) -> dict[str, "Section"]:
        values = self.values.items()
        return {key: self.section(key) for key, x in values if isinstance(x, dict | _Blank)}

    def ignore(self, *keys: str) -> None:
        """These keys have no effect on the controller, and nor has anything under them."""
        self._taken.update(keys)
        self._sections = {key: x for key, x in self._sections.items() if key not in keys}

    def leave(self, key: str) -> None:
        """This key was looked at, and could not be honoured."""
        self._taken.discard(key)
        self._sections.pop(key, None)

    def unused(self) -> Iterator[tuple[str, object]]:
        for key, value in self.values.items():
            if key in self and key not in self._taken:
                yield f"{self.above}{key}", value
        for section in self._sections.values():
            yield from section.unused()
