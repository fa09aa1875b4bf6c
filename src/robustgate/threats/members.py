"""`after`: the corruptions and faults that act with a threat, each at its own severity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from robustgate.config.base import is_import_path, parse_number, with_canonical_keys
from robustgate.core.errors import unknown
from robustgate.core.registry import canonical
from robustgate.threats.base import OWN_KINDS, THREATS, Threat


@dataclass(frozen=True)
class Member:
    threat: Threat
    severity: float

    def written(self) -> object:
        """What stands under its name."""
        own = own_keys(self.threat)
        return {"severity": self.severity, **own} if own else self.severity


def own_keys(threat: Threat) -> dict[str, object]:
    """As a user would write them, less the name."""
    keys = threat.written()
    return {} if isinstance(keys, str) else {x: keys[x] for x in keys if x != "name"}


def faults() -> dict[str, type[Threat]]:
    return {name: each for name, each in THREATS.items() if each.is_fault}


def member_threat(name: object, settings: Mapping[str, object], info: ValidationInfo) -> Threat:
    """A corruption or a fault. An import path is a fault, unless its `kind` says otherwise."""
    known = {x: each for x, each in THREATS.items() if each.is_corruption or each.is_fault}
    if isinstance(name, str) and is_import_path(name):
        kinds = {x: each for x, each in OWN_KINDS.items() if each.is_corruption or each.is_fault}
        kind = canonical(settings.get("kind", "fault"))
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(unknown("kind", kind, kinds))
        model, keys = kinds[kind], {"name": name, "kind": kind}
    elif isinstance(name, str) and canonical(name) in known:
        model, keys = known[canonical(name)], {"name": canonical(name)}
    else:
        raise ValueError(unknown("corruption or fault", name, known))
    if "name" in settings:
        raise ValueError(f"{name} is named already, so it takes no `name`")
    threat = model.model_validate({**settings, **keys}, context=info.context)
    if threat.earlier:
        raise ValueError(f"{name} cannot have an `after` of its own; list them side by side")
    if threat.is_trained:
        raise ValueError(f"{name} trains with `aim: learned`, so it must be a check's own `fault`")
    if getattr(threat, "scale", None) == "std":
        raise ValueError(f"give the `scale` of {name} in numbers, or make it the outer threat")
    return threat


def _member(name: object, written: object, info: ValidationInfo) -> Member:
    is_mapping = isinstance(written, Mapping)
    keys = with_canonical_keys(written if is_mapping else {"severity": written}, ["severity"])
    default = THREATS.get(str(canonical(name)), Threat).DEFAULT_LEVEL
    if keys.setdefault("severity", default) is None:
        raise ValueError(f"{name} needs a `severity`")
    severity = parse_number(amount := keys.pop("severity"))
    if severity <= 0:
        raise ValueError(f"the severity of {name} must be greater than 0")
    threat = member_threat(name, keys, info)
    threat.require_units(amount)
    threat.require_budget("after", severity)
    return Member(threat, severity)


def _members(value: object, info: ValidationInfo) -> tuple[Member, ...]:
    if isinstance(value, tuple) and all(isinstance(each, Member) for each in value):
        return value
    if not isinstance(value, Mapping | tuple):
        raise ValueError("map each corruption or fault to its severity, as in {delay: 2}")
    members = tuple(_member(name, written, info) for name, written in dict(value).items())
    if len({each.threat.name for each in members}) < len(members):
        raise ValueError("a name is given twice, in two spellings")
    return members


After = Annotated[
    tuple[Member, ...],
    PlainValidator(_members),
    PlainSerializer(lambda members: {each.threat.name: each.written() for each in members}),
]
