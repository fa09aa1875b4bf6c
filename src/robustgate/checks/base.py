"""The seam through which every check enters: its settings, what it is given and what it finds."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    TypeVar,
)

from pydantic import JsonValue, StringConstraints, model_validator

from robustgate.checks.details import Details, EpisodeDetails
from robustgate.checks.plan import Plan
from robustgate.config.base import KeyFault, Number, Spec
from robustgate.config.sampling import Sampling
from robustgate.core.errors import unknown
from robustgate.core.registry import Registry
from robustgate.formats.base import ChatSpec, FormatSpec, VictimSpec
from robustgate.stats.decision import Verdict
from robustgate.threats.base import THREATS, Threat

if TYPE_CHECKING:
    import torch

    from robustgate.evaluation.runner import Runner
    from robustgate.evaluation.store import Store
    from robustgate.policy.controller import Controller
    from robustgate.stats.intervals import Interval

CASE_KEYS = ("name", "env")
"""Keys of every requirement, which belong to its case and which no check sees."""

Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None
"""The team's words for why a pass means something, where the control experiments cannot tell."""

Kept = TypeVar("Kept")
Found = TypeVar("Found", bound=Details, covariant=True)


class Setup(Protocol):
    """What a check is given. Nothing is loaded until it asks."""

    name: str
    victim: VictimSpec | ChatSpec
    source: str
    """The place to blame if the victim does not load."""
    requirement_source: str
    own_env: Mapping[str, object]
    """The requirement's `env`, as it was written. The runners already follow it."""
    sampling: Sampling
    store: Store
    worker: int
    announce: Callable[[str], None]

    @property
    def device(self) -> torch.device: ...

    def runner(self, *, is_judged: bool = True) -> Runner:
        """The victim in its environment. If it `is_judged`, the result names its fingerprint."""

    def judge(self, requirement: ClosedLoop) -> Finding[EpisodeDetails]:
        """Follow a closed-loop check's plan on the victim's runner."""

    def runner_of(self, victim_file: Path) -> Runner:
        """Another victim, on the same seeds."""

    def runner_under(self, env: Mapping[str, object]) -> Runner:
        """The victim, with these keys on top of the requirement's `env`."""

    def ran_on(self, victim: Runner | Mapping[str, JsonValue]) -> None:
        """For a check that loads the victim in its own way: that, or its provenance."""

    def kept(self, key: str, make: Callable[[], Kept]) -> Kept:
        """Made once for all checks on this victim."""

    def stored_results(self, path: Path) -> list[dict[str, object]]:
        """The `checks` of a `results.json`."""


@dataclass(frozen=True)
class Finding(Generic[Found]):
    verdict: Verdict
    interval: Interval | None
    episodes: int
    details: Found
    notes: tuple[str, ...] = ()
    env_steps: int = 0
    final: bool = True
    """False if more episodes might change the verdict."""
    obstructed: bool = False
    """Whether something other than the interval stands in the way of a pass."""
    is_hollow: bool = False
    """Whether that is a threat which, whole or in part, did nothing."""
    distinct: tuple[int, ...] = ()
    """The episodes that no earlier one repeats."""
    if_passed: tuple[str, ...] = ()
    """The notes that a pass on this evidence must carry."""


class Workload(NamedTuple):
    """The most that a check can cost, as far as its YAML tells."""

    conditions: int = 0
    """Those under a threat."""
    training_steps: int = 0
    search_episodes: int = 0
    """Episodes that are played once, however many the verdict needs."""


class Requirement(Spec):
    """A subclass is a check, and its fields are its YAML keys. An instance is one case of it."""

    DETAILS: ClassVar[type[Details]] = Details
    VICTIM: ClassVar[type[FormatSpec]] = VictimSpec
    BOUND: ClassVar[str] = "min"
    TAKES_ENV: ClassVar[bool] = False
    """Whether all its episodes come from `Setup`'s runners, which follow a requirement's `env`."""
    IS_A_COUNT: ClassVar[bool] = False
    """Whether its verdict rests on a count of bad episodes, whose looks share the error exactly."""
    AXES: ClassVar[tuple[str, ...]] = ("attack", "objective", "temporal", "budget", "protocol")
    """The keys under which a list makes one case for each value."""
    SEVERITIES: ClassVar[tuple[str, ...]] = ("budget", "budgets")
    """The keys that are in the units of its `attack`."""

    check: str
    min: Number | None = None
    max: Number | None = None

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        owners = [name for name, model in THREATS.items() if key in model.model_fields]
        if owners and "attack" in cls.model_fields:
            name = "pgd" if "pgd" in owners else owners[0]
            noun = THREATS[name].noun()
            return f"belongs to the {noun}: write `{noun}: {{name: {name}, {key}: ...}}`"
        return unknown("key", key, [*cls.model_fields, *CASE_KEYS])

    @property
    def threshold(self) -> float | None:
        return getattr(self, self.BOUND)

    @property
    def bounds(self) -> dict[str, float | None]:
        """On the result's value."""
        return {"min": self.min, "max": self.max}

    @model_validator(mode="after")
    def _bound_is_meaningful(self) -> Self:
        other = "max" if self.BOUND == "min" else "min"
        if getattr(self, other) is not None:
            raise KeyFault(other, f"{self.check} takes `{self.BOUND}`, not `{other}`")
        if self.threshold is not None and (reason := self.refuse(self.threshold)):
            raise KeyFault(self.BOUND, reason)
        return self

    def refuse(self, threshold: float) -> str | None:
        """Why this threshold could not tell a sound controller from a broken one, if so."""
        return None

    def id_parts(self) -> list[str]:
        return []

    def params(self) -> dict[str, Any]:
        """The resolved settings, defaults included, as one flat mapping of plain data."""
        return self.model_dump(mode="json", exclude={"check", "min", "max"})

    def evaluate(self, setup: Setup) -> Finding:
        """With no threshold, it only measures. A `GateError` becomes the verdict `error`."""
        raise NotImplementedError

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        """Return the closed-loop checks that this one runs, for guards and estimates."""
        return []

    def main_part(self) -> ClosedLoop | None:
        """Return the one part that the verdict is about, if there is one."""
        return None

    def threats(self, has_pixels: bool = False) -> list[tuple[Threat, float]]:
        """Return each threat that it applies, with each of its budgets."""
        return [threat for part in self.parts(has_pixels) for threat in part.threats()]

    def workload(self, has_pixels: bool) -> Workload:
        loads = (part.workload(has_pixels) for part in self.parts(has_pixels))
        return Workload(*map(sum, zip(*loads, strict=True)))

    def count_scenes(self) -> int | None:
        """For a check that takes a fixed sample in place of episodes."""
        return None

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        """The share of unseen bad episodes that would break the bound, where the YAML tells."""
        return None


class ClosedLoop(Requirement):
    """One figure of closed-loop episodes. A subclass supplies a plan, which the judge follows."""

    DETAILS: ClassVar[type[Details]] = EpisodeDetails
    TAKES_ENV: ClassVar[bool] = True

    reason: Reason = None

    def plan(self, controller: Controller) -> Plan:
        raise NotImplementedError

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        return [self]

    def main_part(self) -> ClosedLoop:
        return self

    def threats(self, has_pixels: bool = False) -> list[tuple[Threat, float]]:
        return []

    def workload(self, has_pixels: bool) -> Workload:
        return Workload()

    def evaluate(self, setup: Setup) -> Finding[EpisodeDetails]:
        return setup.judge(self)

    def params(self) -> dict[str, Any]:
        """The `reason` changes nothing that is measured, so a baseline need not share it."""
        return {key: value for key, value in super().params().items() if key != "reason"}

    def widest_change(self) -> float:
        """That total collapse makes to the value, which a `no_regression` margin must be below."""
        return math.inf


CHECKS = Registry[type[Requirement]]("check")
SCENE_CHECKS = Registry[type[Requirement]]("check")
"""What some of those names stand for in a requirement that has `scenes`."""


def model_of(check: str, keys: Container[str]) -> type[Requirement] | None:
    return (SCENE_CHECKS.get(check) if "scenes" in keys else None) or CHECKS.get(check)
