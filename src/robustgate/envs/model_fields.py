"""Reads and writes all that a task or a fault may edit in a MuJoCo model, by name.

With that, many episodes can take turns with one model although each edits it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import attrgetter

import numpy as np

Edits = Mapping[str, np.ndarray]

_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "name", "_")  # large, and no task changes them
_STRUCTS = ("opt", "stat", "vis.headlight")


@cache
def _attributes(kind: type) -> list[str]:
    fields = (name for name in dir(kind) if isinstance(getattr(kind, name), property))
    return [name for name in fields if not name.startswith(_ASSETS)]


class ModelFields:
    def __init__(self, model: object) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._numbers: dict[str, tuple[object, str]] = {}
        for path, owner in [("", model), *((f"{x}.", attrgetter(x)(model)) for x in _STRUCTS)]:
            kind: type = type(owner)
            for name in _attributes(kind):
                value = getattr(owner, name)
                if isinstance(value, np.ndarray) and value.size and value.flags.writeable:
                    self._arrays[path + name] = value
                elif path and isinstance(value, int | float):
                    self._numbers[path + name] = owner, name

    def _live(self) -> Edits:
        return self._arrays | {x: np.array(getattr(*where)) for x, where in self._numbers.items()}

    def read(self) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self._live().items()}

    def changed_since(self, earlier: Edits) -> dict[str, np.ndarray]:
        now = self._live().items()
        return {name: x.copy() for name, x in now if x.tobytes() != earlier[name].tobytes()}

    def write(self, edits: Edits) -> None:
        for name, values in edits.items():
            if name in self._arrays:
                self._arrays[name][...] = values
            else:
                setattr(*self._numbers[name], values.item())


OwnEdits = dict[str, np.ndarray]
"""Where one episode's model differs from the original."""


class SharedModel:
    def __init__(self, model: object) -> None:
        self.model, self._fields = model, ModelFields(model)
        self._original = self._fields.read()
        self._applied: OwnEdits = {}
        self._is_lent = False

    @contextmanager
    def recording(self) -> Iterator[OwnEdits]:
        """Run a reset on the original model. On exit, the mapping holds what it changed."""
        edits: OwnEdits = {}
        self.lend(edits)
        try:
            yield edits
        finally:
            self._take_back()

    def lend(self, edits: OwnEdits) -> None:
        """As `apply`, and what changes until another episode's turn is added to `edits`."""
        self.apply(edits)
        self._is_lent = True

    def apply(self, edits: OwnEdits) -> None:
        """Make the model that of the episode with these edits."""
        if edits is self._applied:
            return
        self._take_back()
        self._fields.write({x: self._original[x] for x in self._applied.keys() - edits.keys()})
        self._fields.write(edits)
        self._applied = edits

    def collect(self) -> None:
        """Bring up to date the edits of the episode to which the model is lent."""
        if self._is_lent:
            self._applied.clear()
            self._applied.update(self._fields.changed_since(self._original))

    def _take_back(self) -> None:
        self.collect()
        self._is_lent = False
