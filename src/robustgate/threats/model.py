"""From a requirement's `attack:` to a threat, and one threat at one budget."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo

from robustgate.config.base import KeyFault, Spec, is_import_path, with_canonical_keys
from robustgate.core.registry import canonical
from robustgate.threats.base import OWN_KINDS, THREATS, Threat
from robustgate.threats.goal import Goal
from robustgate.threats.members import Member
from robustgate.threats.schedules import Temporal


def threat_from(written: object, info: ValidationInfo | None = None) -> Threat:
    """From a name, an import path, or a mapping with either as its `name`."""
    if isinstance(written, Threat):
        return written
    data = written if isinstance(written, Mapping) else {"name": written}
    data, context = with_canonical_keys(data, ("name", "kind")), info and info.context
    if "name" not in data:
        raise KeyFault("name", "this key is required")
    is_own = is_import_path(str(data["name"]))
    key, registry = ("kind", OWN_KINDS) if is_own else ("name", THREATS)
    try:
        model = registry.find(data.get(key, "attack"))
    except ValueError as error:
        raise KeyFault(key, str(error)) from None
    return model.model_validate({**data, key: canonical(data.get(key, "attack"))}, context=context)


def validated_threat(written: object, info: ValidationInfo) -> Threat:
    return threat_from(written, info)


AnyThreat = Annotated[SerializeAsAny[Threat], BeforeValidator(validated_threat)]


class ThreatModel(Spec):
    """One attacker, with its goal and its schedule, at one budget above 0."""

    attack: AnyThreat
    objective: str | None
    temporal: Temporal
    budget: float
    goal: Goal | None = None

    @property
    def _parts(self) -> list[Member]:
        """Return the threats under `after`, and then the outer one without them."""
        members = getattr(self.attack, "after", ())
        outer = self.attack.model_copy(update={"after": ()}) if members else self.attack
        return [*members, Member(outer, self.budget)]

    def _made_of(self, parts: Sequence[Member]) -> Self | None:
        if not parts:
            return None
        *others, last = parts
        attack = last.threat.model_copy(update={"after": tuple(others)})
        changes = {"attack": attack, "budget": last.severity, "objective": None, "goal": None}
        return self.model_copy(update=changes)

    def faults_alone(self) -> Self | None:
        """Return the parts that a controller suffers even if it never looks."""
        return self._made_of([part for part in self._parts if part.threat.is_fault])

    def without_each_fault(self) -> Iterator[tuple[str, Self | None]]:
        """Yield the name of each fault, with the other faults."""
        faults = [part for part in self._parts if part.threat.is_fault]
        for fault in faults:
            yield fault.threat.short_name, self._made_of([x for x in faults if x is not fault])

    def magnified(self, most: int) -> Self | None:
        """Return it with a budget up to so many times larger, as far as its unit goes."""
        for factor in () if self.goal else (most, 4, 2):  # a trained one would train again
            with suppress(KeyFault):
                self.attack.require_budget("", factor * self.budget)
                return self.model_copy(update={"budget": factor * self.budget})
        return None

    def begun_by(self, step: int) -> Self:
        """Return it with a window that starts by this step, and with no moment of its own."""

        def untimed(threat: Threat) -> Threat:
            changes: dict[str, object] = {"at": None} if hasattr(threat, "at") else {}
            if members := getattr(threat, "after", ()):
                changes["after"] = tuple(replace(x, threat=untimed(x.threat)) for x in members)
            return threat.model_copy(update=changes)

        temporal = Temporal(name="full")
        if self.temporal.name == "window":
            temporal = self.temporal.model_copy(update={"start": min(self.temporal.start, step)})
        return self.model_copy(update={"attack": untimed(self.attack), "temporal": temporal})

    @property
    def label(self) -> str:
        aim = f" on {self.objective.rpartition(':')[2]}" if self.objective else ""
        aim += " on the tail" * bool(self.goal and self.goal.tail < 1)
        return f"{self.attack.label}{aim} at {self.budget:.4g} ({self.temporal.label})"
