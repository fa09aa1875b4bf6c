"""The settings of `parity`."""

from __future__ import annotations

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from robustgate.checks.base import Finding, Requirement, Setup, Workload
from robustgate.checks.details import Details
from robustgate.checks.parity.details import ParityDetails
from robustgate.config.base import Count, FilePath, KeyFault
from robustgate.core.errors import shown


class Parity(Requirement):
    """The largest difference between two victims' actions, fed the same observations in order."""

    DETAILS: ClassVar[type[Details]] = ParityDetails
    BOUND: ClassVar[str] = "max"
    TAKES_ENV: ClassVar[bool] = True
    AXES: ClassVar[tuple[str, ...]] = ("reference",)

    reference: FilePath
    episodes: Annotated[Count, Field(ge=2)] = 16
    """Clean, and as many again under noise."""

    @model_validator(mode="after")
    def _reference_exists(self) -> Self:
        if not self.reference.is_file():
            raise KeyFault("reference", f"expected a victim file: {self.reference}")
        if self.reference.suffix.lower() not in (".yaml", ".yml"):
            raise KeyFault("reference", "name the checkpoint's victim file, which is YAML")
        return self

    def refuse(self, threshold: float) -> str | None:
        return "a difference is never below 0" if threshold < 0 else None

    def id_parts(self) -> list[str]:
        file = self.reference
        return [file.parent.name if file.stem == "victim" else file.stem]

    def workload(self, has_pixels: bool) -> Workload:
        return Workload(conditions=1)

    def evaluate(self, setup: Setup) -> Finding[ParityDetails]:
        from robustgate.checks.parity.comparing import judge_parity

        victim, reference = setup.runner(), setup.runner_of(self.reference)
        return judge_parity(victim, reference, shown(self.reference), self.episodes, self.max)
