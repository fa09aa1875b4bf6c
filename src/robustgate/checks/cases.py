"""From a requirement as it is written to single cases, each with any `env:` of its own."""

import json
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from typing import Any, Self

from pydantic import create_model

from robustgate.checks.base import CHECKS, Requirement, model_of
from robustgate.config.base import KeyFault, as_yaml_gives, merged, with_canonical_keys
from robustgate.config.document import Document, Location
from robustgate.core.errors import unknown
from robustgate.core.project import digest
from robustgate.core.registry import canonical
from robustgate.core.secrets import hidden
from robustgate.envs.settings import AnyEnv, EnvOverrides
from robustgate.formats.base import VictimSpec
from robustgate.threats.base import Threat
from robustgate.threats.model import of_kind, require_applicable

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
        with blaming(document, at, "env"):
            return cls(with_canonical_keys(written), document, at)

    def over(self, victim: VictimSpec) -> VictimSpec:
        """Paths are relative to the requirement's file, and faults are blamed on its lines."""
        keys = victim.env.model_dump(exclude_unset=True)
        for key, value in self.keys.items():
            keys[key] = merged(keys.get(key), value) if key in _MERGED else value
        # Until such a format has filled in the rest, the keys need not describe a whole task.
        kind = EnvOverrides if isinstance(victim.env, EnvOverrides) else AnyEnv
        checked = self.document.validate(create_model("Env", env=kind), {"env": keys}, self.at)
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


def _words(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            if key != "kwargs":
                yield str(key)
            yield from _words(value[key])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _words(each)
    elif isinstance(value, float):
        yield f"{value:g}"
    else:  # an object's own text may hold its address, which differs between xdist's workers
        yield type(value).__name__ if " at 0x" in str(value) else str(value)


ALIASES = {
    "severity": "budget",
    "severities": "budgets",
    "shift": "attack",
    "corruption": "attack",
    "fault": "attack",
}
_KINDS = ("corruption", "fault")
MOST_CASES = 10_000


@dataclass(frozen=True)
class Case:
    requirement: Requirement
    source: str = ""
    """`file:line`, or nothing for a requirement given in Python."""
    name: str = ""
    """The team's words for it. Only reports and `-k` read them."""
    env: EnvOverride | None = None
    if_no_effect: "Case | None" = None
    """What is judged in its place, if a strategy drew a level that changes nothing."""

    def id_parts(self) -> list[str]:
        return self.requirement.id_parts() + ([self.env.label] if self.env else [])

    def params(self) -> dict[str, Any]:
        return self.requirement.params() | ({"env": self.env.keys} if self.env else {})


def expand(
    document: Document, data: object, at: Location = (), *, bounded: bool = True
) -> list[Case]:
    document, data = _as_we_spell_it(document, data, at)
    name = _name(document, data.pop("name", None), (*at, "name"))
    if "check" not in data:
        raise document.fault(at, f"a requirement needs `check:`, one of {', '.join(CHECKS)}")
    model = model_of(data["check"], data)
    if model is None:
        raise document.fault((*at, "check"), unknown("check", data["check"], CHECKS))
    env = EnvOverride.read(document, data.pop("env"), at) if "env" in data else None
    if env and not model.TAKES_ENV:
        problem = f"{data['check']} takes no `env` of its own. Give it a victim file of its own."
        raise document.fault((*at, "env"), f"env: {problem}")
    axes = {key: data[key] for key in model.AXES if isinstance(data.get(key), list | tuple)}
    for key, values in axes.items():
        if not values:
            raise document.fault((*at, key), f"{key}: the list is empty; give at least one value")
    if math.prod(map(len, axes.values())) > MOST_CASES:
        raise document.fault(at, f"its lists make more than the limit of {MOST_CASES} cases")
    cases: dict[str, Case] = {}
    for choice in product(*axes.values()):
        written = {**data, **dict(zip(axes, choice, strict=True))}
        requirement = document.validate(model, written, at)
        for threat, _ in requirement.threats():
            require_units(document, threat, written, requirement.SEVERITIES, at)
        if bounded and requirement.threshold is None:
            raise document.fault(
                at, f"{requirement.check} needs a bound: add `{requirement.BOUND}:`"
            )
        cases.setdefault(repr(requirement.params()), Case(requirement, document.where(at), env=env))
    threats = [threat for case in cases.values() for threat, _ in case.requirement.threats()]
    with blaming(document, at):
        require_applicable(data, threats)
    return list(_named(list(cases.values()), name) if name else cases.values())


@contextmanager
def blaming(document: Document, at: Location, *keys: str) -> Iterator[None]:
    """Give a `KeyFault` its file and line, where it is raised outside a model's validation."""
    try:
        yield
    except KeyFault as fault:
        path = (*keys, fault.key)
        raise document.fault((*at, *path), f"{'.'.join(path)}: {fault}") from None


def require_units(
    document: Document,
    threat: Threat,
    written: Mapping[str, object],
    keys: Sequence[str],
    at: Location,
) -> None:
    for key in keys:
        try:
            threat.require_units(written.get(key))
        except ValueError as error:
            raise document.fault((*at, key), str(error)) from None


def _name(document: Document, written: object, at: Location) -> str:
    if written is None:
        return ""
    if not isinstance(written, str) or not written.strip():
        raise document.fault(at, f"name: expected a few words of text, not {written!r}")
    return " ".join(written.split())


def _named(cases: Sequence[Case], name: str) -> Iterator[Case]:
    """Each with the parts of its id that set it apart from the others, or else with a number."""
    parts = [case.requirement.id_parts() for case in cases]
    varies = [len(set(column)) > 1 for column in zip_longest(*parts)]
    labels = [", ".join(x for place, x in enumerate(each) if varies[place]) for each in parts]
    if len(set(labels)) < len(labels):
        labels = [f"case {number}" for number in range(1, len(cases) + 1)]
    for case, label in zip(cases, labels, strict=True):
        yield replace(case, name=f"{name} ({label})" if label else name)


def _as_we_spell_it(
    document: Document, data: object, at: Location
) -> tuple[Document, dict[str, Any]]:
    """A fault has a severity, and a screen a shift, where an attack has its own words.

    The document that comes back finds a key's line under our spelling too.
    """
    spelt: dict[str, Any] = {}
    lines: dict[Location, int] = {}
    spellings: dict[str, str] = {}
    for written, value in data.items() if isinstance(data, Mapping) else ():
        key = ALIASES.get(canonical(written), canonical(written))
        if key in spelt:
            raise document.fault(
                (*at, written), f"{written}: `{spellings[key]}` is given in two spellings; give one"
            )
        kind, value = canonical(written), as_yaml_gives(value)
        with blaming(document, at, kind):
            spelt[key] = of_kind(kind, value) if kind in _KINDS else value
        spellings[key] = kind
        if line := document.lines.get((*at, kind)):
            lines[*at, key] = line
    if "check" in spelt:
        spelt["check"] = canonical(str(spelt["check"]))
    all_lines = ChainMap(lines, document.lines)  # type: ignore[arg-type]
    return replace(document, lines=all_lines, spellings=spellings), spelt
