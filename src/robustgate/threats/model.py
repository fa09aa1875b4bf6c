"""From a requirement's `attack:` to a threat, and one threat at one budget."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo

from robustgate.config.base import KeyFault, Spec, is_import_path, with_canonical_keys
from robustgate.core.errors import GateError, unknown
from robustgate.core.registry import canonical
from robustgate.threats.base import OWN_KINDS, THREATS, Exposure, Threat
from robustgate.threats.goal import Goal
from robustgate.threats.members import Member
from robustgate.threats.observed import ObservationThreat, ScaledThreat, unlimited_on_pixels
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller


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


def threats_of_kind(*kinds: str) -> dict[str, type[Threat]]:
    """Return the registered attacks, corruptions or faults."""
    return {name: model for name, model in THREATS.items() if model.noun() in kinds}


def of_kind(kind: str, written: object) -> object:
    """Check what stands under `fault:` or `corruption:`, and mark an import path as of that kind.

    Both keys take both kinds, since a corruption is a sensor's fault. Neither takes an attack.
    """
    if isinstance(written, list | tuple):
        return [of_kind(kind, entry) for entry in written]
    named = written if isinstance(written, Mapping) else {"name": written}
    keys = {canonical(key): canonical(value) for key, value in named.items()}
    if "name" not in keys or isinstance(written, Threat | None):
        return written
    if is_import_path(str(named.get("name"))):
        own = keys.get("kind", kind)
        if own != kind and (kind, own) != ("fault", "action_fault"):
            raise KeyFault("kind", f"a {kind} cannot be of the kind '{own}'")
        return written if "kind" in keys else {**named, "kind": kind}
    name, known = str(keys["name"]), threats_of_kind("fault", "corruption")
    if name in threats_of_kind("attack"):
        raise KeyFault("name", f"{name} is an attack, and no {kind}. Write it under `attack`.")
    if name not in known and not is_import_path(name):
        raise KeyFault("name", unknown(kind, name, known))
    return written


def require_listed_as(kind: str, threat: Threat) -> None:
    """Refuse a threat in the wrong list of a fuzzer's envelope."""
    own = "corruption" if threat.earlier and not threat.is_fault else threat.noun()
    if own != kind:
        raise ValueError(f"list {own}s, with ranges, under `{own}s`")


def require_applicable(keys: Iterable[str], threats: Sequence[Threat]) -> None:
    """Refuse a key that stands beside these threats, and that none of them would use."""
    names = " or ".join(dict.fromkeys(f"the {x.noun()} {x.short_name}" for x in threats))
    for key in keys if threats else ():
        if key in ("objective", "objectives") and not any(x.has_objective for x in threats):
            raise KeyFault(key, f"does not apply to {names}, which has none to choose. Remove it.")
        if key in ("attacker", "attackers") and not any(x.adapts for x in threats):
            raise KeyFault(key, f"does not apply to {names}, which cannot adapt. Remove it.")


def require_fit_for_pixels(threat: Threat, budget: float) -> None:
    is_unscaled = isinstance(threat, ScaledThreat) and not (threat.scale or threat.mask)
    if is_unscaled and getattr(threat, "norm", "linf") == "linf" and budget > 1:
        raise GateError(unlimited_on_pixels(budget))


def require_fit_for_logs(threat: Threat) -> None:
    """Refuse a threat that cannot shift the observations of a log."""
    if threat.training_steps(has_pixels=False):
        raise KeyFault("attack", f"{threat.name} trains on episodes, and a screen runs none")
    if not isinstance(threat, ObservationThreat):
        raise KeyFault(
            "attack", "a screen runs no episodes, so its shift must be one of observations"
        )
    if threat.after:
        raise KeyFault("attack", "a screen takes one shift, with no `after`")


def spelt_for(threat: Threat, requirement: Mapping[str, object]) -> dict[str, object]:
    """Return a requirement with its keys as a user would write them for this threat."""
    spellings = {"attack": "fault", "budget": "severity"} if threat.is_fault else {}
    return {spellings.get(key, key): value for key, value in requirement.items()}


def named_variants(
    threat: Threat, objective: str, controller: Controller
) -> Iterator[tuple[Threat, str | None, str]]:
    """Yield each variant with its objective and name, for each alternative under its `after`."""
    for variant, own_objective in threat.variants(objective, controller):
        members: Sequence[Member] = getattr(variant, "after", ())
        choices = [member.threat.alternatives(controller) for member in members]
        for chosen in product(*choices):
            names = [threat.name_variant(variant, own_objective)]
            names += [x.alternative_name for x, of in zip(chosen, choices, strict=True) if of[1:]]
            after = tuple(replace(x, threat=y) for x, y in zip(members, chosen, strict=True))
            whole = variant.model_copy(update={"after": after}) if members else variant
            yield whole, own_objective, ", ".join(names)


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
    """What it trains or searches to lower, if it does either."""

    def pursuing(self, goal: Goal) -> Self:
        """Any other threat stays as it is, so that checks with different goals share episodes."""
        return self.model_copy(update={"goal": goal}) if self.attack.has_goal else self

    @property
    def is_aimed(self) -> bool:
        """Without a goal, as in a control experiment, an aimed fault is drawn as usual."""
        return self.goal is not None and self.attack.has_aimed_part

    @property
    def parts(self) -> list[tuple[Threat, float]]:
        """Return the threats under `after`, and then the outer one, each with its level."""
        return [*self.attack.earlier, (self.attack, self.budget)]

    def language_controls(self) -> dict[str, Threat]:
        return {x: y for part, _ in self.parts for x, y in part.language_controls().items()}

    def of_equal_cost(self) -> Self | None:
        """Return what takes as long at each step and needs no training, or None if it is free."""
        if self.attack.is_fault:
            return None
        changes: dict[str, object] = {"temporal": Temporal(name="full"), "goal": None}
        if self.attack.is_trained:  # it steers by one gradient a step
            changes |= {"attack": threat_from("fgsm"), "objective": "policy"}
        return self.model_copy(update=changes)

    def overpowering(self) -> Self | None:
        """A large fault can do what no action can, such as tip a robot whose motors are weak."""
        return self.magnified(10) if self.attack.is_fault else None

    def is_audited(self, largest: float) -> bool:
        """An attack is audited at a check's largest budget, and a trained one at every budget."""
        return self.budget == largest or self.attack.is_trained

    def why_absent(self, own: Exposure, earlier: Sequence[Exposure]) -> str | None:
        """Say why it never happened, or why one of the threats under its `after` did not."""
        noun = self.attack.noun()
        if reason := self.attack.why_absent(self.label, own):
            return f"the {noun} never happened: {reason}"
        for (member, _), exposure in zip(self.attack.earlier, earlier, strict=True):
            label = f"{member.short_name}, under `after` of {self.label},"
            if reason := member.why_absent(label, exposure):
                return f"a part of the {noun} never happened: {reason}"
        return None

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
        if self.goal and self.goal.tail < 1:
            aim += " on the tail"
        return f"{self.attack.label}{aim} at {self.budget:.4g} ({self.temporal.label})"
