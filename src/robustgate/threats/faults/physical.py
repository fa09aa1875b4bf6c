"""Faults that change a MuJoCo model for as long as the schedule is on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, StrictStr

from robustgate.config.base import KeyFault, as_list
from robustgate.threats.base import SHARE, THREATS, Context, Draw, Hooks
from robustgate.threats.faults.base import (
    Direction,
    Fault,
    Lasting,
    direction_draw,
    directions,
    physics_of,
)
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.physics import Physics


class PhysicalFault(Fault):
    moves_things: ClassVar[bool] = True
    FAMILY: ClassVar[str] = "Physical disturbances"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("mujoco",)

    def reset(self, context: Context, noise: Noise) -> Hooks:
        with self.trial(context) as batch:
            return self.fitted(physics_of(batch), context, noise)

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        """`sample` shows what the simulator is like. Raises `Misfit` if it cannot apply."""
        raise NotImplementedError

    def pinned(self, context: Context, noise: Noise) -> Self:
        from robustgate.envs.mechanics import body_named, headings

        if not (self.DRAWN.get("direction") and "direction" in self.searched_draws(context)):
            return self
        with self.trial(context) as batch:
            sample = physics_of(batch)
            plane = headings(sample, body_named(sample, getattr(self, "body", None)))
        x, y, _ = directions(None, plane, self.drawn(context, noise)["direction"])[0]
        degrees = round(math.degrees(math.atan2(y, x)), 2 if len(plane) == 1 else 0) % 360
        return self.model_copy(update={"direction": degrees})


class Shove(PhysicalFault):
    """A fault that drives one body in a horizontal direction."""

    if TYPE_CHECKING:  # each declares them, since the order of its keys shows in a test's id
        direction: Direction = None
        body: StrictStr | None = None

    def towards(self, context: Context, degrees: Sequence[float]) -> list[float]:
        from robustgate.envs.mechanics import body_named, headings

        with self.trial(context) as batch:
            sample = physics_of(batch)
            plane = headings(sample, body_named(sample, self.body))
        ways = directions(self.direction, plane, np.array(degrees, float)).tolist()
        return [round(math.degrees(math.atan2(y, x)), 6) % 360 for x, y, _ in ways]


class Payload(PhysicalFault):
    PHRASE: ClassVar[str] = "carrying {amount}"
    UNIT: ClassVar[str] = "in kg"
    unit_name: ClassVar[str] = "kg"

    body: StrictStr | None = None

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import body_named, require_weight_is_felt

        body = body_named(sample, self.body)
        require_weight_is_felt(sample, body)
        return Lasting(lambda mechanics, _: mechanics.add_mass(body, context.budget))


class Friction(PhysicalFault):
    PHRASE: ClassVar[str] = "with {amount} less friction"
    UNIT: ClassVar[str] = SHARE
    IF_UNCHANGED: ClassVar[str] = "changed nothing, since nothing touched with friction."

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import has_friction

        left = 1 - context.budget
        return Lasting(lambda mechanics, _: mechanics.scale_friction(left), has_friction)


class Slope(PhysicalFault):
    """Tilts gravity, which is the same as tilting the ground."""

    PHRASE: ClassVar[str] = "on a slope of {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": "direction"}
    UNIT: ClassVar[str] = "in degrees, up to 90"
    unit_name: ClassVar[str] = "degrees"

    direction: Direction = None
    """Uphill."""

    def require_budget(self, key: str, budget: float) -> None:
        if budget > 90:
            raise KeyFault(key, f"the severity of {self.name} is {self.UNIT}, not {budget:g}")

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"direction": direction_draw(self.direction)}

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import headings, require_gravity

        require_gravity(sample.model)
        uphill = directions(
            self.direction, headings(sample), self.drawn(context, noise)["direction"]
        )
        angle = math.radians(context.budget)
        return Lasting(lambda mechanics, episodes: mechanics.tilt_gravity(uphill[episodes], angle))


def _names(value: object) -> object:
    return value if value is None else as_list(value)


class WeakMotors(PhysicalFault):
    PHRASE: ClassVar[str] = "with its motors {amount} weaker"
    UNIT: ClassVar[str] = SHARE

    joints: Annotated[tuple[StrictStr, ...] | None, BeforeValidator(_names)] = None

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import motors_of

        motors, left = motors_of(sample.model, self.joints or ()), 1 - context.budget
        return Lasting(
            lambda mechanics, _: mechanics.scale_motors(motors, left, with_mocap=not self.joints)
        )


THREATS.update(payload=Payload, friction=Friction, slope=Slope, weak_motors=WeakMotors)
