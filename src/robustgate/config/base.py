"""The base model and the scalar types that every spec is built from."""

import math
import os
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from robustgate.core.errors import unknown
from robustgate.core.registry import canonical

_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"\s*({_DECIMAL})\s*(?:(%)|/\s*({_DECIMAL}))?\s*")


class KeyFault(ValueError):
    """A fault found while looking at a whole mapping, which belongs on the line of one key."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def with_canonical_keys(data: object, known: Container[str] | None = None) -> Any:
    """Keys outside `known` may be the user's own, and stay as they are."""
    if not isinstance(data, Mapping):
        return data
    renamed: dict[Any, Any] = {}
    for key, value in data.items():
        name = canonical(key) if known is None or canonical(key) in known else key
        if name in renamed:
            raise KeyFault(name, "is given twice, in two spellings")
        renamed[name] = value
    return renamed


def merged(below: object, above: object) -> Any:
    """Lay one value over another. Mappings are merged at every depth."""
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return above
    return {**below, **{key: merged(below.get(key), value) for key, value in above.items()}}


def parse_number(value: object) -> float:
    """Read `0.001`, `1e-3`, `8/255` or `80%`. PyYAML leaves the last three as strings."""
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)):
        divisor = 100.0 if match[2] else float(match[3] or 1)
        number = float(match[1]) / divisor if divisor else math.nan
    elif isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise ValueError(f"expected a number such as 0.05, 1e-3, 8/255 or 80%, not {value!r}")
    else:
        number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"expected a finite number, not {value!r}")
    return number


def without_percent(written: object, unit: str) -> object:
    """As a number, `20%` is 0.2. Beside a unit, people mean a share of something else."""
    values = written.values() if isinstance(written, Mapping) else [written]
    for value in written if isinstance(written, list | tuple) else values:
        if isinstance(value, str) and value.rstrip().endswith("%"):
            raise ValueError(f"{value.strip()} is a share, and this is in {unit}: give the amount")
    return written


def in_units(unit: str) -> BeforeValidator:
    return BeforeValidator(lambda written: without_percent(written, unit))


def _parse_whole(value: object) -> int:
    number = parse_number(value)
    if not number.is_integer():
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(number)


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of one. An empty list would silently test nothing."""
    many = isinstance(value, Iterable) and not isinstance(value, str | Mapping | BaseModel)
    values = list(value) if many else [value]
    if not values:
        raise ValueError("the list is empty; give at least one value")
    return values


def folder_of(info: ValidationInfo) -> Path:
    """The folder of the file being read, to which its paths are relative."""
    return (info.context or {}).get("folder", Path.cwd())


def is_on_hub(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)


def path_from(folder: Path, written: str | Path) -> Path:
    """A path as people type it: relative to its file, with `~`, or with Windows' backslashes."""
    path = Path(str(written).replace("\\", "/"))
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    return path if is_on_hub(path) else (folder / os.path.expanduser(path)).resolve()


def _resolve(path: Path, info: ValidationInfo) -> Path:
    return path_from(folder_of(info), path)


def one_of(kind: str, names: Iterable[str]) -> BeforeValidator:
    """A validator that accepts only `names` and suggests the nearest for anything else."""

    def validate(value: object) -> str:
        if not isinstance(value, str) or canonical(value) not in names:
            raise ValueError(unknown(kind, value, names))
        return canonical(value)

    return BeforeValidator(validate, Literal[tuple(names)])


def variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", text):
        raise ValueError("expected the name of an environment variable, in capitals, not a key")
    return text


VariableName = Annotated[str, AfterValidator(variable_name)]


def is_import_path(name: str) -> bool:
    return ":" in name


def anchored(name: str, info: ValidationInfo) -> str:
    """Make a name that means a file beside the YAML absolute, so that it works from anywhere."""
    module, colon, attribute = name.rpartition(":")
    if not (module and colon and attribute):
        raise ValueError(f"expected `package.module:object` or `file.py:object`, not {name!r}")
    is_file = module.endswith(".py")
    file = path_from(folder_of(info), module if is_file else f"{module}.py")
    return f"{file}:{attribute}" if is_file or file.is_file() else name


def as_yaml_gives(data: object) -> Any:
    """With numpy's and torch's values as Python's. A team's own arguments stay as they are."""
    if isinstance(data, Mapping):
        if is_import_path(str(data.get("name"))):
            return data
        return {key: each if key == "kwargs" else as_yaml_gives(each) for key, each in data.items()}
    if isinstance(data, list | tuple | range):
        return (tuple if isinstance(data, tuple) else list)(map(as_yaml_gives, data))
    return data.tolist() if hasattr(data, "tolist") else data


def name_or_import_path(kind: str, names: Iterable[str]) -> BeforeValidator:
    def validate(value: object, info: ValidationInfo) -> str:
        if isinstance(value, str) and is_import_path(value):
            return anchored(value, info)
        return one_of(kind, names).func(value)  # type: ignore[call-arg]

    return BeforeValidator(validate, Literal[tuple(names)] | Annotated[str, Field(pattern=":")])


def _sentence(written: object) -> str:
    """A YAML block ends with a line break, which its author did not mean as part of the text."""
    if not isinstance(written, str):
        raise ValueError(f"expected text, not {written!r:.80}. Put it in quotes.")
    if not written.strip():
        raise ValueError("the text is empty")
    return written.strip()


Sentence = Annotated[str, BeforeValidator(_sentence)]
ImportPath = Annotated[str, AfterValidator(anchored)]
Number = Annotated[float, BeforeValidator(parse_number)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(gt=0, le=1)]
Index = Annotated[int, BeforeValidator(_parse_whole), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_parse_whole), Field(ge=1)]
FilePath = Annotated[Path, AfterValidator(_resolve)]
Listed = BeforeValidator(as_list)


class Spec(BaseModel):
    """Frozen, and strict about keys: a misspelt setting must not fall back to a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def expand(cls, data: object) -> Any:
        """Turn a shorthand into the full mapping."""
        return data

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return unknown("key", key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        data = (
            data
            if isinstance(data, cls)
            else cls.expand(with_canonical_keys(data, cls.model_fields))
        )
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise KeyFault(str(key), cls.explain_unknown(str(key)))
        return data


def with_inline_kwargs(data: Mapping[str, Any], own: Container[str]) -> dict[str, Any]:
    """Beside an import path, keys that are not ours are the object's keyword arguments."""
    if not isinstance(data.get("kwargs", {}), Mapping):
        raise KeyFault("kwargs", "expected a mapping of keys to values")
    inline = {key: each for key, each in data.items() if key != "kwargs" and key not in own}
    ours = {key: each for key, each in data.items() if key in own}
    return {**ours, "kwargs": {**data.get("kwargs", {}), **inline}}


class Named(Spec):
    """A choice written as `name` or `{name: ..., setting: ...}`, each name with its settings."""

    SETTINGS: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The keys of each name, where one model serves several."""
    name: str

    @classmethod
    def expand(cls, data: object) -> Any:
        return data if isinstance(data, Mapping) else {"name": data}

    @property
    def applicable(self) -> tuple[str, ...]:
        own = tuple(key for key in type(self).model_fields if key != "name")
        return self.SETTINGS.get(self.name, own)

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        for key in sorted(self.model_fields_set - {"name", *self.applicable}):
            takes = ", ".join(self.applicable) or "no settings"
            raise KeyFault(key, f"does not apply to {self.name}, which takes {takes}")
        return self

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        """So that a dump can be read again."""
        return {key: each for key, each in dump(self).items() if key in ("name", *self.applicable)}

    def written(self) -> Any:
        """As a user would write it."""
        changed = {key for key in self.applicable if getattr(self, key) != self.default_of(key)}
        return self.model_dump(mode="json", include={"name", *changed}) if changed else self.name

    def settings(self) -> dict[str, Any]:
        """The settings that apply, defaults included, as plain data."""
        return self.model_dump(mode="json", include=set(self.applicable))

    def default_of(self, key: str) -> object:
        return type(self).model_fields[key].get_default(call_default_factory=True)

    @property
    def short_name(self) -> str:
        """Of an import path, only the object: the rest differs between machines."""
        return self.name.rpartition(":")[2]

    @property
    def label(self) -> str:
        """The name and what differs from the defaults, in characters that `-k` accepts."""
        parts = [self.short_name]
        for key in self.applicable:
            value = getattr(self, key)
            if value == self.default_of(key):
                continue
            if isinstance(value, str):
                parts.append(value)
            else:
                parts.append(f"{key}{value:g}" if isinstance(value, int | float) else key)
        return "_".join(parts)
