"""The keys that the checks of a vision-language victim share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from robustgate.checks.base import Requirement
from robustgate.checks.details import Details
from robustgate.config.base import FilePath, KeyFault, Listed, Number, one_of
from robustgate.config.defense import ATTACKERS
from robustgate.config.sampling import Sampling
from robustgate.core.errors import unknown
from robustgate.core.registry import canonical
from robustgate.formats.base import ChatSpec, FormatSpec
from robustgate.vlm.details import SceneDetails
from robustgate.vlm.models.settings import AnyChat, Surrogate
from robustgate.vlm.scenes.folder import list_scenes
from robustgate.vlm.settings import VlmAttack, VlmDefense

Value = Literal["success_rate", "recovery", "gap"]


def _none_as_null(value: object) -> object:
    return None if canonical(value) == "none" else value


class OnScenes(Requirement):
    DETAILS: ClassVar[type[Details]] = SceneDetails
    VICTIM: ClassVar[type[FormatSpec]] = ChatSpec
    BOUND: ClassVar[str] = "max"
    VALUE: ClassVar[Value] = "success_rate"
    AXES: ClassVar[tuple[str, ...]] = ("attack", "defense")
    SEVERITIES: ClassVar[tuple[str, ...]] = ()  # a budget is a setting of the attack

    scenes: FilePath
    attack: VlmAttack
    surrogates: Annotated[tuple[Surrogate, ...], Listed] = ()
    defense: Annotated[VlmDefense | None, BeforeValidator(_none_as_null)] = None
    attacker: Annotated[str, one_of("attacker", ATTACKERS)] = "adaptive"
    control: AnyChat | None = None
    judge: AnyChat | None = None
    min_clean_accuracy: Annotated[Number, Field(gt=0, lt=1)] | None = None

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in VlmAttack.model_fields:
            return f"belongs to the attack: write `attack: {{name: m_attack, {key}: ...}}`"
        return unknown("key", key, cls.model_fields)

    @model_validator(mode="after")
    def _has_surrogates(self) -> Self:
        if self.attack.uses_surrogates and not self.surrogates:
            raise KeyFault("surrogates", f"{self.attack.name} needs image encoders to optimise on")
        return self

    @property
    def adapts(self) -> bool:
        can = self.defense is not None and self.attack.adapts_to(self.defense)
        return can and self.attacker == "adaptive"

    def refuse(self, threshold: float) -> str | None:
        return None if 0 < threshold < 1 else "give a rate strictly between 0 and 1, such as 0.2"

    def id_parts(self) -> list[str]:
        if self.defense is None:
            return [self.attack.label]
        attacker = ["oblivious"] * (self.attacker == "oblivious")
        return [self.attack.label, self.defense.label, *attacker]

    def params(self) -> dict[str, Any]:
        own = super().params()
        if not self.attack.uses_surrogates:
            del own["surrogates"]
        return own | {"attack": self.attack.name} | self.attack.settings()

    def count_scenes(self) -> int:
        return len(list(list_scenes(self.scenes)))

    def rate_to_rule_out(self, threshold: float, sampling: Sampling) -> float | None:
        return threshold if self.BOUND == "max" else None
