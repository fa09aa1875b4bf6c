"""The keys that the checks of a vision-language victim share, and what those checks find."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from robustgate.checks.base import Requirement
from robustgate.checks.defenses import defense_clauses
from robustgate.checks.details import Bounds, Details, Outcome, Stored
from robustgate.checks.wording import budget_text, percent
from robustgate.config.base import FilePath, KeyFault, Listed, Number, one_of
from robustgate.config.defense import ATTACKERS
from robustgate.config.sampling import Sampling
from robustgate.core.errors import unknown
from robustgate.core.registry import canonical
from robustgate.formats.base import ChatSpec, FormatSpec
from robustgate.vlm.models.settings import AnyChat, Surrogate
from robustgate.vlm.scenes.folder import list_scenes
from robustgate.vlm.settings import VlmAttack, VlmDefense

RATES = {
    "clean_accuracy": "clean accuracy",
    "success_rate": "wrong under attack",
    "flipped": "flipped",
    "flipped_by_noise": "flipped by noise",
    "hit_target": "hit the target",
}
Value = Literal["success_rate", "recovery", "gap"]


class Rates(Stored):
    scenes: int
    clean_accuracy: Bounds
    success_rate: Bounds
    flipped: Bounds | None
    flipped_by_noise: Bounds | None = None
    hit_target: Bounds
    unreadable: dict[str, int]

    def in_words(self) -> dict[str, str]:
        def said(rate: Bounds | None) -> str:
            return f"{rate.value:.2f} [{rate.low:.2f}, {rate.high:.2f}]" if rate else "-"

        return {label: said(getattr(self, key)) for key, label in RATES.items()}


class SceneDetails(Details):
    rates: Rates
    by: dict[str, dict[str, Rates]]
    """For each grouping of the scenes, and each group."""
    chance: float
    examples: list[dict[str, object]]
    by_scene: list[dict[str, object]]
    accuracies: dict[str, float] = {}
    """Behind a defense: the share of right answers under each attacker that was compared."""

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return percent(value, digits)

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        params = outcome.params
        size = f" within {budget_text(params['budget'])}" if params.get("budget") else ""
        attacked = f"Attacked by {params['attack']}{size}"
        if outcome.check != "attack_success_rate":
            found, required = defense_clauses(outcome.check, params, value, "its answers")
            return f"{attacked}, {found}", required
        behind = (
            f", behind the defense {params['defense']['name']}" if params.get("defense") else ""
        )
        wrong = f"it answered {value} of {outcome.episodes} scenes wrongly"
        return f"{attacked}{behind}, {wrong}", "{} may be wrong"

    def basis(self, episodes: int) -> str:
        return f"{episodes} scenes"

    def lines(self, outcome: Outcome) -> Iterator[str]:
        yield "Rates: " + ", ".join(f"{x} {rate}" for x, rate in self.rates.in_words().items())
        if said := [f"{name} {accuracy:.2f}" for name, accuracy in self.accuracies.items()]:
            yield f"Right under attack: {', '.join(said)}"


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
        attacker = ["oblivious"] if self.attacker == "oblivious" else []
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
