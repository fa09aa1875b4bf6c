"""Expands a requirement's lists into single cases."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from typing import Any

from robustgate.checks.base import CHECKS, Requirement, model_of
from robustgate.checks.overrides import EnvOverride
from robustgate.config.base import as_yaml_gives, is_import_path
from robustgate.config.document import Document, Location
from robustgate.core.errors import unknown
from robustgate.core.registry import canonical
from robustgate.threats.base import Threat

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
    """The team's words for it. Only reports read them."""
    env: EnvOverride | None = None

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
        if attack := getattr(getattr(requirement, "measured", requirement), "attack", None):
            require_units(document, attack, written, requirement.SEVERITIES, at)
        if bounded and requirement.threshold is None:
            raise document.fault(
                at, f"{requirement.check} needs a bound: add `{requirement.BOUND}:`"
            )
        cases.setdefault(repr(requirement.params()), Case(requirement, document.where(at), env=env))
    return list(_named(list(cases.values()), name) if name else cases.values())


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
                (*at, written), f"{written}: `{key}` is given in two spellings; give one"
            )
        kind, value = canonical(written), as_yaml_gives(value)
        spelt[key] = of_kind(kind, value) if kind in _KINDS else value
        spellings[key] = kind
        if line := document.lines.get((*at, kind)):
            lines[*at, key] = line
    if "check" in spelt:
        spelt["check"] = canonical(str(spelt["check"]))
    all_lines = ChainMap(lines, document.lines)  # type: ignore[arg-type]
    return replace(document, lines=all_lines, spellings=spellings), spelt


def of_kind(kind: str, value: object) -> object:
    """An import path does not say by itself whether it is an attack, a corruption or a fault."""
    if isinstance(value, list | tuple):
        return [of_kind(kind, each) for each in value]
    named = value if isinstance(value, Mapping) else {"name": value}
    if kind == "fault" and canonical(named.get("kind")) == "action_fault":
        return value
    return {**named, "kind": kind} if is_import_path(str(named.get("name"))) else value
