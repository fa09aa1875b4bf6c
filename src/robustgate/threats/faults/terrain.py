"""Stairs and rough ground, laid on a robot's flat floor as its episode starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from robustgate.config.base import KeyFault, Number, in_units, one_of
from robustgate.envs.physics import Misfit, Physics, Walk
from robustgate.threats.base import THREATS, Context, Draw, Hooks, Threat
from robustgate.threats.faults.base import physics_of
from robustgate.threats.faults.physical import PhysicalFault
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.batch import EpisodeBatch
    from robustgate.envs.robot.terrain import Course
    from robustgate.policy.controller import Controller, Timestep

_HIGHEST = 1.0  # metres
_MARGIN = 0.15  # from the middle of a foot to its toe
_OWED = 0.5  # the share of the distance that the command asks for
_TO_SPARE = 1.25


class Terrain(PhysicalFault):
    FAMILY: ClassVar[str] = "Terrain"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("terrain",)
    DRAWN: ClassVar[Mapping[str, str | None]] = {"place": None, "heading": None}
    UNIT: ClassVar[str] = "in m, up to 1"
    unit_name: ClassVar[str] = "m"

    def require_budget(self, key: str, budget: float) -> None:
        if budget > _HIGHEST:
            raise KeyFault(key, f"the severity of {self.name} is {self.UNIT}, not {budget:g}")

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        if sample.walk is None:
            raise Misfit("terrain is for `env: {id: robot}`")
        drawn = self.drawn(context, noise)

        def course(walk: Walk, episode: int) -> Course:
            return self.course(walk, context.budget, {x: drawn[x][episode] for x in drawn})

        sample.walk()
        return _Laying(course, lambda why: self.refusal(context, why))

    def course(self, walk: Walk, severity: float, drawn: Mapping[str, np.ndarray]) -> Course:
        raise NotImplementedError


class Stairs(Terrain):
    PHRASE: ClassVar[str] = "on steps of {amount}, where stalling counts as a fall"

    direction: Annotated[str, one_of("direction", ("up", "down"))] | None = None
    tread: Annotated[Number, Field(ge=0.1, le=2), in_units("m")] = 0.3

    def most_variants(self, objective: str) -> int:
        return 1 if self.direction else 2

    def variants(self, objective: str, controller: Controller) -> list[tuple[Threat, str | None]]:
        ways = [self.direction] if self.direction else ["up", "down"]
        return [(self.model_copy(update={"direction": way}), None) for way in ways]

    def name_variant(self, variant: Threat, objective: str | None) -> str:
        return f"stairs {getattr(variant, 'direction', '')}"

    def draws(self, context: Context) -> Mapping[str, Draw | None]:
        """`up` is drawn only where stairs are one part of a threat. Alone, both ways are tried."""
        up = None if self.direction else Draw(-1, 1)
        return {"distance": Draw(0, self.tread), "heading": Draw(-20, 20), "up": up}

    def course(self, walk: Walk, severity: float, drawn: Mapping[str, np.ndarray]) -> Course:
        from robustgate.envs.robot.terrain import STEPS, Flight

        x, y = walk.path[np.linalg.norm(walk.path, axis=1).argmax()]
        heading = math.atan2(y, x) + math.radians(drawn["heading"])
        normal = np.array([math.cos(heading), math.sin(heading)])
        front, back = (walk.parts @ normal).max(), (walk.parts @ normal).min()
        edge, asked = float(front + _MARGIN + drawn["distance"]), (walk.path @ normal).max()
        if asked < (needed := _TO_SPARE * (edge - back)):
            raise Misfit(
                f"its command or motion takes it {asked:.2f} m, and it needs {needed:.2f} m to get "
                "over the first step. Give the requirement an `env:` with a command that walks, or "
                "with more `seconds`."
            )
        goal = np.clip(back + _OWED * asked, edge, edge + (STEPS - 1) * self.tread)
        is_up = self.direction == "up" if self.direction else drawn["up"] > 0
        return Flight(heading, edge, severity if is_up else -severity, self.tread, float(goal))


class Rough(Terrain):
    PHRASE: ClassVar[str] = "on bumps of up to {amount}, where stalling counts as a fall"

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"place": Draw(-1.5, 1.5, size=2), "heading": Draw(0, 360, wraps=True)}

    def course(self, walk: Walk, severity: float, drawn: Mapping[str, np.ndarray]) -> Course:
        from robustgate.envs.robot.terrain import Bumps

        return Bumps(math.radians(drawn["heading"]), walk.parts.mean(0) + drawn["place"], severity)


class _Laying(Hooks):
    def __init__(
        self, course: Callable[[Walk, int], Course], refusal: Callable[[str], Exception]
    ) -> None:
        self._course, self._refusal = course, refusal

    def physics(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> bool:
        for row, episode in zip(rows, timestep.episodes, strict=True) if not timestep.step else ():
            physics = physics_of(batch, row)
            assert physics.walk is not None
            try:
                walk = physics.walk()
                walk.lay(self._course(walk, episode))
            except Misfit as error:
                raise self._refusal(str(error)) from None
        return True

    def release(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> None:
        raise self._refusal("terrain lies there for the whole episode, so leave out `temporal`")


THREATS.update(stairs=Stairs, rough=Rough)
