"""A horizontal force on one body."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from pydantic import StrictStr

from robustgate.threats.base import THREATS, Context, Draw, Hooks
from robustgate.threats.faults.base import Direction, Lasting, direction_draw, directions
from robustgate.threats.faults.physical import Shove

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.physics import Physics


class Force(Shove):
    PHRASE: ClassVar[str] = "under a force of {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": "direction"}
    UNIT: ClassVar[str] = "in newtons"
    unit_name: ClassVar[str] = "N"

    direction: Direction = None
    body: StrictStr | None = None

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"direction": direction_draw(self.direction)}

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        from robustgate.envs.mechanics import body_named, headings, require_weight_is_felt

        body, drawn = body_named(sample, self.body), self.drawn(context, noise)["direction"]
        require_weight_is_felt(sample, body)
        newtons = context.budget * directions(self.direction, headings(sample, body), drawn)
        return Lasting(lambda mechanics, episodes: mechanics.add_force(body, newtons[episodes]))


THREATS.update(force=Force)
