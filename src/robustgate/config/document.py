"""Reads a YAML file and remembers the line of every key, so that errors can point at it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from robustgate.config.base import KeyFault, as_yaml_gives
from robustgate.core.errors import GateError, located, shown
from robustgate.core.registry import canonical
from robustgate.core.secrets import remember

Location = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

# YAML 1.1 reads 010 as 8 and 1:30 as 90, and [0,05] is a decimal comma gone wrong.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?(0\d+|\d+(:\d+)+(\.\d*)?)")
_NOT_KEYS = ("[key]", "measured")  # steps of pydantic's path to a fault that no file has
ORDERED_DICT = "object/apply:collections.OrderedDict"
_MAX_BYTES, _MAX_NODES, _MAX_DEPTH = 2**20, 100_000, 32


class DataLoader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as YAML 1.2 does, so that it is one in a user's `kwargs` too."""


DataLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}$"), "-+0123456789"
)


class Code(str):
    """Stands where a config holds a Python object: the dotted name of a class, or else its tag."""


class InertLoader(DataLoader):
    """Trainers dump their configs with Python's tags. This reads them as data, and runs none."""

    READS_OBJECTS = False
    """Whether an object's arguments or fields stand for it, in place of `Code`."""

    def _untagged(self, tag: str, node: yaml.Node) -> object:
        is_read = self.READS_OBJECTS or tag in ("tuple", ORDERED_DICT)
        if is_read and isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            if tag == ORDERED_DICT:
                return dict(*items)
            return slice(*items) if tag.endswith(".slice") else items
        if is_read and isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        return Code(tag.removeprefix("name:"))


InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", InertLoader._untagged)


@dataclass(frozen=True)
class Document:
    """Parsed data with its origin. Data that was given in Python has no path."""

    data: Any
    path: Path | None = None
    lines: Mapping[Location, int] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    """For each key that the file gives under another name, that name."""

    def __post_init__(self) -> None:
        remember(self.data)

    def where(self, location: Location = ()) -> str:
        """`file:line` of the location, or of the nearest enclosing one that the file has."""
        if self.path is None:
            return ""
        location = tuple(map(canonical, location))
        while location and location not in self.lines:
            location = location[:-1]
        return f"{shown(self.path)}:{self.lines.get(location, 1)}"

    def fault(self, location: Location, message: str) -> GateError:
        return GateError(located(self.where(location), message))

    def validate(
        self, model: type[Model], data: object, at: Location = (), overrides: Location | None = None
    ) -> Model:
        """Build `model` from `data`, which stands at `at`, but for any keys at `overrides`."""
        folder = self.path.parent if self.path else Path.cwd()
        try:
            return model.model_validate(as_yaml_gives(data), context={"folder": folder})
        except ValidationError as error:
            location, message = _describe(error.errors()[0], self.spellings)
            if overrides and (*overrides, *location[:1]) in self.lines:
                at = overrides
            raise self.fault((*at, *location), message) from None


def _describe(error: Any, spellings: Mapping[str, str]) -> tuple[Location, str]:
    location: Location = error["loc"]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, KeyFault):
        location = (*location, cause.key)
    if cause is not None:
        message = str(cause)
    elif error["type"] == "missing":
        message = "this key is required"
    elif error["type"] in ("model_type", "dict_type"):
        message = f"expected a mapping of keys to values, not {error['input']!r}"
    else:
        message = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r}"
    location = tuple(part for part in location if part not in _NOT_KEYS)
    named = [part for part in location if isinstance(part, str)]
    keys = ".".join([*(spellings.get(key, key) for key in named[:1]), *named[1:]])
    return location, f"{keys}: {message}" if keys else message


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise GateError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise GateError(f"{shown(path)}: larger than the limit of {_MAX_BYTES // 2**20} MiB")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a mark
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise GateError(f"{shown(path)}:{line}: not UTF-8 text; save it as UTF-8") from None
    return re.sub("(?<=[:,-])\xa0", " ", text)  # a no-break space, as pasted from a web page


def read_document(path: Path) -> Document:
    path = Path(os.path.abspath(path))
    try:
        loader = DataLoader(read_text(path))
        root = loader.get_single_node()
        if root is None:
            raise GateError(f"{shown(path)}:1: the file is empty")
        lines: dict[Location, int] = {(): root.start_mark.line + 1}
        _index(root, (), lines, count())
        return Document(loader.construct_document(root), path, lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise GateError(f"{shown(path)}:{line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, AttributeError, KeyError) as error:  # a tag's constructor
        raise GateError(f"{shown(path)}: not valid YAML: {error}") from None
    except RecursionError:
        raise GateError(f"{shown(path)}: nested too deeply, or refers to itself") from None


def _refuse(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _index(
    node: yaml.Node, at: Location, lines: dict[Location, int], visits: Iterator[int]
) -> None:
    """Record lines, and refuse what PyYAML would silently misread."""
    if next(visits) > _MAX_NODES:
        raise _refuse(node, f"it expands to more than {_MAX_NODES} values")
    if len(at) > _MAX_DEPTH:
        raise _refuse(node, f"it is nested more than {_MAX_DEPTH} deep, or refers to itself")
    if isinstance(node, yaml.MappingNode):
        written: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in written:
                raise _refuse(key, f"duplicate key '{name}' (first on line {written[name]})")
            if value.value == "" and not getattr(value, "style", None):
                # Reading it as null would turn off a pin or a bound that was left unfilled.
                hint = (
                    "is that a decimal comma?" if name.isdigit() else "give one after `: `, or null"
                )
                raise _refuse(key, f"'{name}' has no value; {hint}")
            written[name] = lines[(*at, canonical(name))] = line
            _index(value, (*at, canonical(name)), lines, visits)
    elif isinstance(node, yaml.SequenceNode):
        _refuse_decimal_comma(node, at)
        for index, item in enumerate(node.value):
            lines[(*at, index)] = item.start_mark.line + 1
            _index(item, (*at, index), lines, visits)
    elif not getattr(node, "style", None) and _AMBIGUOUS_NUMBER.fullmatch(node.value):
        raise _refuse(node, f"'{node.value}' is ambiguous; write numbers like 5 or 0.05")


def _refuse_decimal_comma(node: yaml.SequenceNode, at: Location) -> None:
    if not str(at[-1] if at else "").startswith(("budget", "severit")):
        return
    pairs = list(pairwise(node.value))
    touching = [pair for pair in pairs if pair[1].start_mark.index == pair[0].end_mark.index + 1]
    is_packed = len(touching) == len(pairs) > 1  # as in [0,1,2]
    for left, right in () if is_packed else touching:
        if left.value == "0" and str(right.value).isdigit():
            raise _refuse(
                right,
                f"'0,{right.value}' is ambiguous; write 0.{right.value} or [0, {right.value}]",
            )
