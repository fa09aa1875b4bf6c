"""The threats that a fuzzer may try, on a grid of levels that a search and shrinking can walk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from robustgate.checks.closed_loop import AtOneBudget
from robustgate.config.base import Count, KeyFault, Listed, NonNegative, Spec, one_of
from robustgate.threats.base import Threat
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.members import Member, member_threat, own_keys
from robustgate.threats.model import AnyThreat, require_applicable, require_listed_as, threat_from
from robustgate.threats.observed import CorruptionName
from robustgate.threats.schedules import Temporal


class Range(Spec):
    """Written as its top alone, as `[min, max]`, or as a mapping."""

    min: NonNegative = 0.0
    max: NonNegative

    @classmethod
    def expand(cls, data: object) -> Any:
        if not isinstance(data, list | tuple):
            return data if isinstance(data, Mapping) else {"max": data}
        if len(data) != 2:
            raise ValueError("a range is its top alone, or [min, max]")
        return {"min": data[0], "max": data[1]}

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if self.min > self.max or not self.max:
            raise ValueError(f"the range from {self.min:g} to {self.max:g} holds nothing above 0")
        return self


@dataclass(frozen=True)
class RangedFault:
    threat: Threat
    span: Range


def _ranged(name: object, written: object, info: ValidationInfo) -> RangedFault:
    """In a mapping, the keys beside `min` and `max` are the fault's own."""
    keys = dict(Range.expand(written))
    ends = {key: keys.pop(key) for key in ("min", "max") if key in keys}
    span, threat = Range.model_validate(ends), member_threat(name, keys, info)
    threat.require_units(ends)
    require_listed_as("fault", threat)
    for severity in (span.min, span.max):
        threat.require_budget("faults", severity)
    return RangedFault(threat, span)


def _faults(value: object, info: ValidationInfo) -> tuple[RangedFault, ...]:
    if not isinstance(value, Mapping):
        raise ValueError("map each fault to its range, as in {push: [0, 1]}")
    ranged = tuple(_ranged(name, written, info) for name, written in value.items())
    if len({fault.threat.name for fault in ranged}) < len(ranged):
        raise ValueError("a fault is given twice, in two spellings")
    return ranged


def _attacks(threats: tuple[Threat, ...]) -> tuple[Threat, ...]:
    for threat in threats:
        require_listed_as("attack", threat)
    return threats


def _as_written(ranged: tuple[RangedFault, ...]) -> dict[str, object]:
    return {x.threat.name: x.span.model_dump() | own_keys(x.threat) for x in ranged}


class Envelope(Spec):
    attacks: Annotated[tuple[AnyThreat, ...], Listed, AfterValidator(_attacks)] = ()
    objectives: Annotated[tuple[Annotated[str, one_of("objective", OBJECTIVES)], ...], Listed] = ()
    norms: Annotated[tuple[Annotated[str, one_of("norm", ("linf", "l2"))], ...], Listed] = ()
    budget: Range | None = None
    corruptions: dict[CorruptionName, Range] = Field(default_factory=dict)
    faults: Annotated[
        tuple[RangedFault, ...], PlainValidator(_faults), PlainSerializer(_as_written)
    ] = ()
    combine: Count | None = None
    """The most attacks, corruptions and faults at once. By default, all of them."""
    temporal: Annotated[tuple[Temporal, ...], Listed] = (Temporal(name="full"),)

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {"budget" if key == "budgets" else key: value for key, value in data.items()}

    @property
    def may_lack_threats(self) -> bool:
        return False

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not (self.attacks or self.corruptions or self.faults or self.may_lack_threats):
            raise ValueError("the envelope is empty: give `attacks`, `corruptions` or `faults`")
        if self.attacks and self.budget is None:
            raise KeyFault("budget", "`attacks` need a range, such as [0, 0.05]")
        for key in sorted(self.model_fields_set & {"budget", "objectives", "norms"}):
            if not self.attacks:
                raise KeyFault(key, "needs `attacks`")
        require_applicable(self.model_fields_set, self.attacks)
        for name, severities in self.corruptions.items():
            for severity in (severities.min, severities.max):
                threat_from(name).require_budget("corruptions", severity)
        return self


LEVELS = 8


@dataclass(frozen=True)
class Source:
    """An attack with its objective, a corruption or a fault, and the strengths that it may have."""

    attack: Threat
    objective: str | None
    span: Range
    strengths: tuple[float, ...]
    """A coarse grid over its range, without 0."""

    @classmethod
    def of(cls, attack: Threat, objective: str | None, span: Range) -> Self:
        grid = np.linspace(span.min, span.max, LEVELS + (span.min == 0))
        inner = [attack.rounded(level, digits=3) for level in grid[1:-1].tolist()]
        # The ends stay exact: 8/255 in three digits would be a pixel level less or more.
        values = {span.min, span.max, *inner}
        strengths = sorted(value for value in values if value and span.min <= value <= span.max)
        return cls(attack, objective, span, tuple(strengths))

    @property
    def top(self) -> "Part":
        return Part(self, self.span.max)


@dataclass(frozen=True)
class Part:
    source: Source
    strength: float
    draws: tuple[tuple[str, float | tuple[float, ...]], ...] = ()
    """What it draws in every episode, by name. A requirement can only say `aim: worst` for them."""

    @property
    def threat(self) -> Threat:
        attack = self.source.attack
        return attack.model_copy(update={"aim": "worst"}) if self.draws else attack


@dataclass(frozen=True)
class Scenario:
    parts: tuple[Part, ...]
    """In the order in which they act."""
    temporal: Temporal
    command: tuple[float, ...] = ()
    """The share of its range, for each number of a robot's command. If empty, they are drawn."""

    def settings(self) -> dict[str, Any]:
        """Return its threat as the keys of a requirement, in plain data."""
        if not self.parts:
            return {}
        *earlier, last = self.parts
        attack = last.threat.written()
        if earlier:
            after = {x.threat.name: Member(x.threat, x.strength).written() for x in earlier}
            attack = {**({"name": attack} if isinstance(attack, str) else attack), "after": after}
        aim = {"objective": last.source.objective} if last.source.objective else {}
        return {
            "attack": attack,
            **aim,
            "budget": last.strength,
            "temporal": self.temporal.written(),
        }

    def applied_to(self, check: AtOneBudget) -> AtOneBudget:
        """Return the check under this threat, read as it would be from a file."""
        keys = self.settings()
        attack = threat_from(keys["attack"]) if keys else None
        threat = {"budget": None, **keys, "attack": attack, "temporal": self.temporal}
        return check.model_copy(update=threat)

    @property
    def is_aimed(self) -> bool:
        return any(part.draws for part in self.parts)

    def unaimed(self) -> "Scenario":
        return replace(self, parts=tuple(replace(part, draws=()) for part in self.parts))

    def at_top(self) -> "Scenario":
        return replace(self, parts=tuple(part.source.top for part in self.parts))

    def with_part(self, index: int, *part: Part) -> "Scenario":
        """Replace one part, or with none given, remove it."""
        return replace(self, parts=(*self.parts[:index], *part, *self.parts[index + 1 :]))


def _unaimed(threat: Threat) -> Threat:
    return threat.model_copy(update={"aim": None}) if threat.is_aimed else threat


@dataclass(frozen=True)
class Space:
    corruptions: tuple[Source, ...]
    """With the faults, which combine as freely."""
    attacks: tuple[Source, ...]
    """At most one of them acts at a time, and it acts last."""
    combine: int
    temporal: tuple[Temporal, ...]

    @classmethod
    def of(cls, envelope: Envelope, objectives: Sequence[str], *, aims: bool = True) -> "Space":
        """`objectives` are used where the envelope names none. `aims` keeps any `aim: worst`."""
        blind = [
            (fault.threat if aims else _unaimed(fault.threat), fault.span)
            for fault in envelope.faults
        ]
        blind += [(threat_from(name), span) for name, span in envelope.corruptions.items()]
        corruptions = [Source.of(attack, None, span) for attack, span in blind]
        corruptions.sort(key=lambda source: source.attack.is_trained)  # which must act last
        attacks = [
            Source.of(attack.model_copy(update=norm), objective, span)
            for span in filter(None, [envelope.budget])
            for attack in envelope.attacks
            for norm in [{"norm": name} for name in envelope.norms] or [{}]
            for objective in dict.fromkeys(
                map(attack.objective_under, envelope.objectives or objectives)
            )
        ]
        most = len(corruptions) + bool(attacks)
        combine = min(envelope.combine or most, most)
        return cls(tuple(corruptions), tuple(attacks), combine, envelope.temporal)

    def mixes(self, size: int) -> Iterator[tuple[Source, ...]]:
        """Yield every set of so many sources that may act together."""
        yield from combinations(self.corruptions, size)
        for attack in self.attacks:
            yield from ((*others, attack) for others in combinations(self.corruptions, size - 1))

    def corners(self) -> list[Scenario]:
        """The fullest mixes at their top strengths, where a weakness is likeliest to show."""
        mixes = self.mixes(self.combine)
        return [Scenario(tuple(source.top for source in mix), self._densest) for mix in mixes]

    def tops(self) -> list[Scenario]:
        """Each source alone at its top strength, and the first of them under every other mode."""
        parts: list[tuple[Part, ...]] = [(x.top,) for x in self.attacks + self.corruptions]
        parts = parts or [()]
        alone = [Scenario(each, self._densest) for each in parts]
        return list(dict.fromkeys(alone + [Scenario(parts[0], mode) for mode in self.temporal]))

    @property
    def _densest(self) -> Temporal:
        return min(self.temporal, key=lambda each: each.name != "full")
