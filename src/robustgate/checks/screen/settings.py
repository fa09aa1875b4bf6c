"""The keys of `acpc_screen`, and which of them go together."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, StrictBool, model_validator

from robustgate.checks.base import Requirement
from robustgate.checks.details import Details
from robustgate.checks.screen.details import ScreenDetails
from robustgate.config.base import (
    Count,
    FilePath,
    Index,
    KeyFault,
    Listed,
    NonNegative,
    Positive,
    Share,
    one_of,
)
from robustgate.core.registry import canonical
from robustgate.threats.base import Threat
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.model import AnyThreat, require_fit_for_logs

_PROTOCOLS = {
    "basic": {"histories": 200, "horizon": 5, "draws": 1},
    "normalized": {"histories": 100, "horizon": 8, "draws": 5},
}
_ONLY_UNDER = {"basic": ("kappa", "pairs"), "normalized": ("labels", "state", "margin")}


class Screen(Requirement):
    DETAILS: ClassVar[type[Details]] = ScreenDetails
    BOUND: ClassVar[str] = "max_ir"

    max_ir: Positive | None = None
    max_relative_ir: Positive | None = None
    min_sr: Annotated[Positive, Field(lt=1)] | None = None
    reference: FilePath | None = None
    attack: AnyThreat
    objective: Annotated[str, one_of("objective", OBJECTIVES)] = "rollout"
    budget: NonNegative
    protocol: Annotated[str, one_of("protocol", _PROTOCOLS)] = "basic"
    log: FilePath | None = None
    trust: StrictBool = False
    """Lets a Minari dataset build the environment that it names."""
    episodes: Annotated[Count, Field(ge=2)] = 32
    """To record, where there is no log."""
    context: Count = 4
    histories: Annotated[Count, Field(ge=2)]
    horizon: Count
    draws: Count
    quantile: Annotated[Share, Field(ge=0.5)] = 0.9
    pairs: Count = 500
    kappa: Annotated[Positive, Field(ge=1)] = 1.0
    margin: NonNegative = 0.1
    labels: Annotated[tuple[Index, ...], Listed] | None = None
    state: Annotated[tuple[str, ...], Listed] = ("state",)

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {**_PROTOCOLS.get(canonical(str(data.get("protocol"))), _PROTOCOLS["basic"]), **data}

    @property
    def threshold(self) -> float | None:
        return self.max_ir or self.max_relative_ir

    @property
    def bounds(self) -> dict[str, float | None]:
        return {"min": None, "max": self.threshold}

    @model_validator(mode="after")
    def _bound_is_meaningful(self) -> Self:
        for key in sorted(self.model_fields_set & {"min", "max"}):
            raise KeyFault(key, "acpc_screen takes `max_ir` or `max_relative_ir`, and `min_sr`")
        if self.max_ir and (self.max_relative_ir or self.reference):
            raise KeyFault("max_ir", "with a `reference`, the bound is `max_relative_ir` alone")
        if self.max_relative_ir and not self.reference:
            raise KeyFault("reference", "`max_relative_ir` needs the victim file to divide by")
        if self.threshold and not self.min_sr:
            raise KeyFault("min_sr", "is required, since a collapsed model has the best IR of all")
        if self.min_sr and not self.threshold:
            raise KeyFault("min_sr", "needs `max_ir` or `max_relative_ir` beside it")
        if self.threshold and not self.budget:
            raise KeyFault("budget", "a shift needs a budget above 0")
        return self

    @model_validator(mode="after")
    def _settings_fit(self) -> Self:
        self.attack.require_budget("budget", self.budget)
        require_fit_for_logs(self.attack)
        for key in sorted(self.model_fields_set & self._foreign_keys()):
            raise KeyFault(key, f"does not apply under `protocol: {self.protocol}`")
        if self.protocol == "normalized" and self.labels is None:
            raise KeyFault("labels", "`normalized` needs the state coordinates to split on")
        for key in ("log", "reference"):
            path: Path | None = getattr(self, key)
            if path and not path.exists():
                raise KeyFault(key, f"no such file: {path}")
        return self

    def _foreign_keys(self) -> set[str]:
        return {key for name, keys in _ONLY_UNDER.items() if name != self.protocol for key in keys}

    @property
    def aim(self) -> str | None:
        return self.attack.objective_under(self.objective)

    def id_parts(self) -> list[str]:
        protocol = None if self.protocol == "basic" else self.protocol
        return list(filter(None, [self.attack.label, self.aim, f"{self.budget:.4g}", protocol]))

    def params(self) -> dict[str, Any]:
        left_out = {"trust", *self._foreign_keys()}
        own = {key: entry for key, entry in super().params().items() if key not in left_out}
        # The screen's `horizon` comes last, and stands for the attack's too.
        return {**self.attack.settings(), **own, "attack": self.attack.name, "objective": self.aim}

    def threats(self, has_pixels: bool = False) -> list[tuple[Threat, float]]:
        return [(self.attack, self.budget)]
