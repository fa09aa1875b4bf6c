"""Lists what `scenes:` names: a file of lines, or a folder of photographs in ReaLM's layout."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from robustgate.config.document import Document, Location
from robustgate.core.errors import GateError, shown
from robustgate.vlm.scenes.lines import Line, read_lines, unique_keys

LABELS, QUESTION = "labels.json", "What is the main object in this image?"
_LITTER, _MOST_NAMED = ("thumbs.db", "desktop.ini"), 10


@dataclass(frozen=True)
class _Pair(Document):
    """Known by its name, since a whole `labels.json` is often one line."""

    name: str = ""

    def where(self, location: Location = ()) -> str:
        assert self.path is not None
        return f"{shown(self.path)}, pair {self.name}"


def _key(name: str) -> str:
    """`007` and `7` are one pair, and so are `Cat` and `cat`."""
    name = name.strip().casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more


def _part(folder: Path, name: str) -> Path:
    found = [path for path in folder.iterdir() if path.name.casefold() == name]
    if len(found) != 1:
        raise GateError(
            f"{shown(folder)} has {'more than one' if found else 'no'} `{name}`. `scenes` is a "
            f"JSON Lines file, or a folder with source/, target/ and {LABELS}"
        )
    return found[0]


def _photographs(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if file.name.startswith(".") or file.name.casefold() in _LITTER:
            continue
        if (first := found.setdefault(_key(file.stem), file)) != file:
            raise GateError(f"{shown(first)} and {file.name} are for one pair. Keep one of them")
    return found


def _labels(path: Path) -> dict[str, tuple[str, object]]:
    try:
        written = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise GateError(f"{shown(path)}: not valid JSON: {error}") from None
    if not isinstance(written, dict) or not written:
        example = '{"0": {"source": "cat", "target": "cup"}}'
        raise GateError(f"{shown(path)}: expected each pair's labels, as in {example}")
    found: dict[str, tuple[str, object]] = {}
    for name, labels in written.items():
        if _key(name) in found:
            raise GateError(f"{shown(path)}: '{found[_key(name)][0]}' and '{name}' are one pair")
        found[_key(name)] = name, labels
    return found


def _fields(labels: object, pair: _Pair) -> dict[str, object]:
    """Beside its two labels, a pair may have the other keys of a line."""
    given = labels if isinstance(labels, dict) else {}
    fields = {key.strip().casefold(): value for key, value in given.items()}
    if len(fields) < len(given):
        raise pair.fault((), "a key is given twice")
    for key in ("source", "target"):
        if not isinstance(text := fields.get(key), str) or not text.strip():
            raise pair.fault((), f"needs `{key}`: a few words for what that photograph shows")
    for key in fields.keys() & {"image", "target_image", "answer"}:
        raise pair.fault((), f"`{key}` follows from the folder, and cannot be given")
    fields["answer"] = fields.pop("source")
    return fields


def read_folder(folder: Path) -> Iterator[tuple[Line, Document]]:
    try:
        path = _part(folder, LABELS)
        labels = _labels(path)
        sources, targets = (_photographs(_part(folder, side)) for side in ("source", "target"))
    except OSError as error:
        raise GateError(f"cannot read {shown(Path(error.filename))}: {error.strerror}") from None
    keys = sorted({*labels, *sources, *targets}, key=lambda each: (len(each), each))
    parts = {"photograph in source/": set(sources), "photograph in target/": set(targets)}
    gaps = [
        f"no {what} for {missing}"
        for what, found in (parts | {"labels": set(labels)}).items()
        if (missing := _listed(key for key in keys if key not in found))
    ]
    if gaps:
        raise GateError(f"{shown(folder)} has incomplete pairs: {'; '.join(gaps)}")
    for key in keys:
        name, written = labels[key]
        pair = _Pair(None, path.absolute(), name=name)
        usual = {"id": name, "question": QUESTION, "match": "object"}
        images = {"image": sources[key].absolute(), "target_image": targets[key].absolute()}
        yield pair.validate(Line, usual | images | _fields(written, pair)), pair


def list_scenes(path: Path, *, needs_targets: bool = True) -> Iterator[tuple[Line, Document]]:
    if not path.exists():
        raise GateError(f"scenes: no such file or folder: {shown(path)}")
    if path.is_dir() or path.name.casefold() == LABELS:
        return read_folder(path if path.is_dir() else path.parent)
    return read_lines(path, needs_targets=needs_targets)
