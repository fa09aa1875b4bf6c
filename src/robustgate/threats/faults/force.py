"""A horizontal force on one body: constant, or steered by a trained adversary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import StrictStr, model_validator

from robustgate.config.base import KeyFault, one_of
from robustgate.threats.base import THREATS, Context, Draw, Hooks, Lab, Prepared, Threat
from robustgate.threats.faults.base import (
    Direction,
    Lasting,
    direction_draw,
    directions,
    physics_of,
)
from robustgate.threats.faults.physical import Shove
from robustgate.threats.learned import TrainSteps, default_steps

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.physics import Physics
    from robustgate.policy.controller import Controller
    from robustgate.threats.learned.steering import Steering


class Force(Shove):
    PHRASE: ClassVar[str] = "under a force of {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": "direction"}
    UNIT: ClassVar[str] = "in newtons"
    unit_name: ClassVar[str] = "N"

    aim: Annotated[str, one_of("aim", ("worst", "learned"))] | None = None
    direction: Direction = None
    body: StrictStr | None = None
    train_steps: TrainSteps | None = None

    @model_validator(mode="after")
    def _is_free_to_steer(self) -> Self:
        if self.is_trained and self.direction is not None:
            raise KeyFault("direction", "`aim: learned` steers it, so remove one of the two")
        return self

    @property
    def is_trained(self) -> bool:
        return self.aim == "learned"

    @property
    def applicable(self) -> tuple[str, ...]:
        return tuple(x for x in super().applicable if x != "train_steps" or self.is_trained)

    @property
    def _control(self) -> Self:
        """The best constant force."""
        return type(self)(name=self.name, aim="worst", after=self.after, body=self.body)

    def _is_steered(self, context: Context) -> bool:
        """Without a goal, as in a control experiment, it is drawn as usual."""
        return self.is_trained and context.goal is not None

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        return [(self._control, None), (self, None)] if self.is_trained else [(self, None)]

    def most_variants(self, objective: str) -> int:
        return 1 + self.is_trained

    def name_variant(self, variant: Threat, objective: str | None) -> str:
        if not self.is_trained:
            return self.name
        return "steered" if variant.is_trained else "constant"

    def training_steps(self, has_pixels: bool) -> int:
        return (self.train_steps or default_steps(has_pixels)) if self.is_trained else 0

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {} if self._is_steered(context) else {"direction": direction_draw(self.direction)}

    def _body(self, sample: Physics) -> int:
        from robustgate.envs.mechanics import body_named, require_weight_is_felt

        require_weight_is_felt(sample, body := body_named(sample, self.body))
        return body

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import headings

        if self._is_steered(context):
            return self._steering(sample, context).frozen(context.prepared)
        body, drawn = self._body(sample), self.drawn(context, noise)["direction"]
        newtons = context.budget * directions(self.direction, headings(sample, body), drawn)
        return Lasting(lambda mechanics, episodes: mechanics.add_force(body, newtons[episodes]))

    def _steering(self, sample: Physics, context: Context) -> Steering:
        from robustgate.threats.learned.forcing import Forcing

        return Forcing(sample, self._body(sample), context)

    def prepare(self, context: Context, lab: Lab) -> Prepared:
        if not self._is_steered(context):
            return {}
        from robustgate.threats.learned.training import trained

        def measure() -> Prepared:
            worst = lab.worst_draws(self._control)[f"{self.name}.direction"]
            assert isinstance(worst, float)
            return trained({"first_direction": self.towards(context, [worst])[0]}, lab)

        return lab.once("the trained adversary", measure)

    def fit(self, context: Context, lab: Lab) -> Prepared:
        from robustgate.threats.learned.training import next_round

        with self.trial(context) as batch:
            steering = self._steering(physics_of(batch), context)
        return next_round(self, steering, context, lab)

    def why_untrained(self, context: Context) -> str | None:
        from robustgate.threats.learned.audit import lack_of_training

        return lack_of_training(self, context) if self._is_steered(context) else None

    def audit(self, context: Context, lab: Lab) -> str | None:
        from robustgate.threats.learned.audit import still_improving

        return still_improving(self, context) if self._is_steered(context) else None


THREATS.update(force=Force)
