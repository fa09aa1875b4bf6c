"""`auto`: a fixed ensemble, after Croce and Hein's AutoAttack. Each member must be withstood."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import PrivateAttr

from robustgate.threats.base import Threat
from robustgate.threats.bounded import OBJECTIVES, BoundedThreat

if TYPE_CHECKING:
    from robustgate.policy.controller import Controller


class Auto(BoundedThreat):
    PHRASE: ClassVar[str] = (
        "with its observations moved up to {amount} by the worst of several attacks"
    )
    adapts: ClassVar[bool] = True

    _doubts_gradients: bool = PrivateAttr(False)

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        text = super().explain_unknown(key)
        if key in ("train_steps", "steps", "queries"):
            text += (
                ". For more effort, require `pgd` and `learned` in its place, which have settings"
            )
        return text

    def training_steps(self, has_pixels: bool) -> int:
        return self.recast("learned").training_steps(has_pixels)

    def most_variants(self, objective: str) -> int:
        return 2 * len(OBJECTIVES) + 2

    def name_variant(self, variant: Threat, objective: str | None) -> str:
        name = super().name_variant(variant, objective)
        return f"{variant.name} on {name}" if objective else name

    def without_trust_in_gradients(self) -> Self | None:
        if self._doubts_gradients:
            return None
        widened = self.model_copy()
        widened._doubts_gradients = True
        return widened

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        from robustgate.threats.objectives import supported_objectives

        greedy = ["pgd", "persistent"] if controller.has_gradients else []
        if self._doubts_gradients or not controller.has_gradients:
            greedy.append("square")
        objectives = supported_objectives(controller)
        return [
            (self.recast("noise"), None),
            *((self.recast(name), aim) for name in greedy for aim in objectives),
            (self.recast("learned"), None),
        ]
