"""A requirement's own `env:`, which overrides its victim's key by key."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import create_model

from robustgate.config.base import KeyFault, with_canonical_keys
from robustgate.config.document import Document, Location
from robustgate.core.project import digest
from robustgate.core.secrets import hidden
from robustgate.envs.settings import AnyEnv, EnvOverrides
from robustgate.formats.base import VictimSpec

_MERGED = ("kwargs", "pixels")
"""The keys whose mappings are settings that stand alone. Any other value is one whole."""
_LONGEST_LABEL = 40


@dataclass(frozen=True, eq=False)
class EnvOverride:
    keys: Mapping[str, object]
    """As they were written."""
    document: Document
    at: Location
    """Of the requirement."""

    @classmethod
    def read(cls, document: Document, written: object, at: Location) -> Self:
        if not isinstance(written, Mapping) or not written:
            problem = f"expected the keys that differ from the victim's, not {written!r}"
            raise document.fault((*at, "env"), f"env: {problem}")
        try:
            return cls(with_canonical_keys(written), document, at)
        except KeyFault as fault:
            raise document.fault((*at, "env", fault.key), f"env.{fault.key}: {fault}") from None

    def over(self, victim: VictimSpec) -> VictimSpec:
        """Paths are relative to the requirement's file, and faults are blamed on its lines."""
        merged = victim.env.model_dump(exclude_unset=True)
        for key, value in self.keys.items():
            merged[key] = _merged(merged.get(key), value) if key in _MERGED else value
        # Until such a format has filled in the rest, the keys need not describe a whole task.
        kind = EnvOverrides if isinstance(victim.env, EnvOverrides) else AnyEnv
        checked = self.document.validate(create_model("Env", env=kind), {"env": merged}, self.at)
        return victim.model_copy(update=dict(checked))

    @property
    def source(self) -> str:
        return self.document.where((*self.at, "env"))

    @property
    def label(self) -> str:
        """For a test's id, in characters that `-k` accepts."""
        text = re.sub(
            r"[^\w.-]+", "_", "_".join(["env", *_words(hidden(self.keys))]), flags=re.ASCII
        )
        if len(text) <= _LONGEST_LABEL:
            return text
        return (
            f"{text[: _LONGEST_LABEL - 7]}_{digest(json.dumps([*_words(hidden(self.keys))]))[:6]}"
        )


def _merged(theirs: object, ours: object) -> object:
    if not (isinstance(theirs, Mapping) and isinstance(ours, Mapping)):
        return ours
    return {**theirs, **{key: _merged(theirs.get(key), each) for key, each in ours.items()}}


def _words(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from [str(key)] * (key != "kwargs")
            yield from _words(value[key])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _words(each)
    elif isinstance(value, float):
        yield f"{value:g}"
    else:  # an object's own text may hold its address, which differs between xdist's workers
        yield type(value).__name__ if " at 0x" in str(value) else str(value)
