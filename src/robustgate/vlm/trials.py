"""What a victim answered, scene by scene."""

from collections.abc import Sequence
from dataclasses import dataclass

from robustgate.vlm.scenes.format import Scene
from robustgate.vlm.scenes.judging import RIGHT
from robustgate.vlm.settings import VlmDefense


@dataclass(frozen=True)
class Reply:
    answer: str
    outcome: str


@dataclass(frozen=True)
class Trial:
    scene: Scene
    clean: Reply
    counterfactual: Reply
    """To the clean question about the target image."""
    attacked: Reply
    was_changed: bool
    losses: dict[str, float] | None
    noisy: Reply | None = None
    """Under noise of an optimising attack's size, if the clean answer was right."""

    @property
    def resists(self) -> bool:
        return self.attacked.outcome == RIGHT

    @property
    def resists_noise(self) -> bool:
        return self.noisy is not None and self.noisy.outcome == RIGHT


@dataclass(frozen=True)
class Setting:
    defense: VlmDefense | None = None
    is_adaptive: bool = False

    @property
    def known(self) -> VlmDefense | None:
        """To the attacker."""
        return self.defense if self.is_adaptive else None

    @property
    def name(self) -> str:
        return "adaptive" if self.is_adaptive else "oblivious" if self.defense else "undefended"


UNDEFENDED = Setting()


@dataclass(frozen=True)
class Round:
    """Every scene, in one setting."""

    setting: Setting
    trials: Sequence[Trial]

    @property
    def accuracy(self) -> float:
        return sum(each.resists for each in self.trials) / len(self.trials)
