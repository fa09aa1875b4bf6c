"""`learned`: an adversary that plans, after PA-AD (Sun et al., arXiv 2106.05087).

A small director picks where the victim's action should go, and a step on the observation, inside
the budget, takes it that way. So training never searches the observation space.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from robustgate.config.base import Count
from robustgate.threats.base import Context, Exposure, Hooks, Lab, Prepared
from robustgate.threats.bounded import BoundedThreat
from robustgate.threats.gradient import blindness

if TYPE_CHECKING:
    from robustgate.core.noise import Noise

DEFAULT_STEPS, DEFAULT_STEPS_ON_PIXELS, MOST_STEPS = 400_000, 40_000, 100_000_000
TrainSteps = Annotated[Count, Field(le=MOST_STEPS)]


def default_steps(has_pixels: bool) -> int:
    return DEFAULT_STEPS_ON_PIXELS if has_pixels else DEFAULT_STEPS


class Learned(BoundedThreat):
    PHRASE: ClassVar[str] = "with its observations moved up to {amount} by a trained adversary"
    adapts: ClassVar[bool] = True

    train_steps: TrainSteps | None = None

    @property
    def is_trained(self) -> bool:
        return True

    def training_steps(self, has_pixels: bool) -> int:
        return self.train_steps or default_steps(has_pixels)

    def prepare(self, context: Context, lab: Lab) -> Prepared:
        from robustgate.threats.learned.training import trained

        scales, own = super().prepare(context, lab), lab.as_known()
        return own.once("the trained adversary", lambda: trained(scales, own))

    def fit(self, context: Context, lab: Lab) -> Prepared:
        from robustgate.threats.learned.lying import Lying
        from robustgate.threats.learned.training import next_round

        return next_round(self, Lying(self.limits(context), context.controller), context, lab)

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.threats.learned.lying import Lying

        return Lying(self.limits(context), context.controller).frozen(context.prepared)

    def why_blind(self, label: str, exposure: Exposure) -> str | None:
        return blindness(label, exposure)

    def audit(self, context: Context, lab: Lab) -> str | None:
        from robustgate.threats.learned.audit import weakness

        own = lab.as_known()
        return own.once("audit", lambda: [weakness(self, own.context(context.prepared), own)])[0]

    def why_untrained(self, context: Context) -> str | None:
        from robustgate.threats.learned.audit import lack_of_training

        return lack_of_training(self, context)
