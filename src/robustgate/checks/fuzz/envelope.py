"""The threats that a fuzzer may try, on a grid of levels that a search and shrinking can walk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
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
    combine: Count = 2
    """The most attacks, corruptions and faults at once."""
    temporal: Annotated[tuple[Temporal, ...], Listed] = (Temporal(name="full"),)

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {"budget" if key == "budgets" else key: value for key, value in data.items()}

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not (self.attacks or self.corruptions or self.faults):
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
    strengths: tuple[float, ...]


@dataclass(frozen=True)
class Part:
    source: Source
    level: int

    @property
    def strength(self) -> float:
        return self.source.strengths[self.level]


@dataclass(frozen=True)
class Scenario:
    parts: tuple[Part, ...]
    """In the order in which they act."""
    temporal: Temporal

    def settings(self) -> dict[str, Any]:
        """As the keys of a requirement, in plain data."""
        *earlier, last = self.parts
        attack = last.source.attack.written()
        if earlier:
            after = {
                x.source.attack.name: Member(x.source.attack, x.strength).written() for x in earlier
            }
            attack = {**({"name": attack} if isinstance(attack, str) else attack), "after": after}
        aim = {"objective": last.source.objective} if last.source.objective else {}
        return {
            "attack": attack,
            **aim,
            "budget": last.strength,
            "temporal": self.temporal.written(),
        }

    def without(self, index: int) -> "Scenario":
        return replace(self, parts=self.parts[:index] + self.parts[index + 1 :])

    def at_top(self) -> "Scenario":
        parts = (replace(part, level=len(part.source.strengths) - 1) for part in self.parts)
        return replace(self, parts=tuple(parts))

    def at_level(self, index: int, level: int) -> "Scenario":
        part = replace(self.parts[index], level=level)
        return replace(self, parts=(*self.parts[:index], part, *self.parts[index + 1 :]))


def _strengths(attack: Threat, span: Range) -> tuple[float, ...]:
    grid = np.linspace(span.min, span.max, LEVELS + (span.min == 0))
    inner = [attack.rounded(level, digits=3) for level in grid[1:-1].tolist()]
    # The ends stay exact: 8/255 in three digits would be a pixel level less or more.
    values = {span.min, span.max, *inner}
    return tuple(sorted(each for each in values if each and span.min <= each <= span.max))


@dataclass(frozen=True)
class Space:
    corruptions: tuple[Source, ...]
    """With the faults, which combine as freely."""
    attacks: tuple[Source, ...]
    combine: int
    temporal: tuple[Temporal, ...]

    @classmethod
    def of(cls, envelope: Envelope, objectives: Sequence[str]) -> "Space":
        """`objectives` are used where the envelope names none."""
        blind = [(fault.threat, fault.span) for fault in envelope.faults]
        blind += [(threat_from(name), span) for name, span in envelope.corruptions.items()]
        corruptions = [Source(attack, None, _strengths(attack, span)) for attack, span in blind]
        attacks = [
            Source(attack.model_copy(update=norm), objective, _strengths(attack, span))
            for span in filter(None, [envelope.budget])
            for attack in envelope.attacks
            for norm in [{"norm": name} for name in envelope.norms] or [{}]
            for objective in dict.fromkeys(
                map(attack.objective_under, envelope.objectives or objectives)
            )
        ]
        return cls(tuple(corruptions), tuple(attacks), envelope.combine, envelope.temporal)

    def mixes(self) -> Iterator[tuple[Source, ...]]:
        """Every set of sources that may act together, smallest first. At most one attacks."""
        for size in range(1, self.combine + 1):
            yield from combinations(self.corruptions, size)
            for others, attack in product(combinations(self.corruptions, size - 1), self.attacks):
                yield (*others, attack)

    def corners(self) -> list[Scenario]:
        """The fullest mixes at their top strengths, where a weakness is likeliest to show."""
        mixes = list(self.mixes())
        fullest = [mix for mix in mixes if len(mix) == len(mixes[-1])]
        return [
            Scenario(
                tuple(Part(source, len(source.strengths) - 1) for source in mix), self._densest
            )
            for mix in fullest
        ]

    def tops(self) -> list[Scenario]:
        """Each source alone at its top strength, and the first of them under every other mode."""
        parts = [
            (Part(source, len(source.strengths) - 1),) for source in self.attacks + self.corruptions
        ]
        alone = [Scenario(each, self._densest) for each in parts]
        return list(dict.fromkeys(alone + [Scenario(parts[0], mode) for mode in self.temporal]))

    @property
    def _densest(self) -> Temporal:
        return min(self.temporal, key=lambda each: each.name != "full")
