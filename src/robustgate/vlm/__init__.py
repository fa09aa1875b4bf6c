"""Gates vision-language models. Importing this registers them, and imports no torch."""

from typing import ClassVar, Self

from pydantic import model_validator

from robustgate.checks.base import CHECKS, SCENE_CHECKS, Finding, Setup
from robustgate.config.base import KeyFault
from robustgate.formats.base import FORMATS
from robustgate.vlm.models.settings import CHAT_FORMATS, require_vlm_extra
from robustgate.vlm.requirements import OnScenes, SceneDetails, Value
from robustgate.vlm.settings import VlmDefense


class _Judged(OnScenes):
    def evaluate(self, setup: Setup) -> Finding[SceneDetails]:
        require_vlm_extra()
        from robustgate.vlm.check import evaluate

        return evaluate(self, setup)


class AttackSuccessRate(_Judged):
    pass


class RecoveryOnScenes(_Judged):
    BOUND: ClassVar[str] = "min"
    VALUE: ClassVar[Value] = "recovery"

    defense: VlmDefense


class GapOnScenes(_Judged):
    VALUE: ClassVar[Value] = "gap"

    defense: VlmDefense

    @model_validator(mode="after")
    def _attacker_adapts(self) -> Self:
        if self.attacker == "oblivious":
            raise KeyFault("attacker", "the gap compares both attackers")
        if not self.adapts:
            raise KeyFault(
                "attack",
                f"{self.attack.name} cannot adapt to {self.defense.name}, so its gap is always 0",
            )
        return self


FORMATS.update(CHAT_FORMATS)
CHECKS.update(attack_success_rate=AttackSuccessRate)
SCENE_CHECKS.update(adaptive_gap=GapOnScenes, defense_recovery=RecoveryOnScenes)
