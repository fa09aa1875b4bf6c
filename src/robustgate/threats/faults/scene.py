"""Faults of the camera and the lights, for which the scene is drawn again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from robustgate.config.base import KeyFault
from robustgate.threats.base import SHARE, THREATS, Context, Draw, Hooks
from robustgate.threats.faults.base import Fault

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.lens import Lens


class _SceneFault(Fault):
    IF_UNCHANGED: ClassVar[str] = "changed no picture. Its severity may round to nothing."

    def reset(self, context: Context, noise: Noise) -> Hooks:
        if not (context.environment and context.environment.spec.pixels):
            raise self.refusal(context, "the victim sees no picture that `env.pixels` renders")
        (draws,) = self.drawn(context, noise).values()
        return _Filming(lambda lens, episode: self.fitted(lens, context.budget, draws[episode]))

    def fitted(self, lens: Lens, severity: float, draw: float) -> Lens:
        raise NotImplementedError


class _Filming(Hooks):
    def __init__(self, fit: Callable[[Lens, int], Lens]) -> None:
        self._fit = fit

    def lens(self, lens: Lens, episode: int) -> Lens:
        return self._fit(lens, episode)


class CameraShift(_SceneFault):
    PHRASE: ClassVar[str] = "with its camera turned by {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": None}
    UNIT: ClassVar[str] = "in degrees, up to 180"
    unit_name: ClassVar[str] = "degrees"

    def require_budget(self, key: str, budget: float) -> None:
        if budget > 180:
            raise KeyFault(key, f"the severity of {self.name} is {self.UNIT}, not {budget:g}")

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"direction": Draw(0, 360, wraps=True)}

    def fitted(self, lens: Lens, severity: float, draw: float) -> Lens:
        towards = 2 * math.pi * (draw / 360)
        return replace(lens, turn=lens.turn + math.radians(severity), towards=towards)


class Lighting(_SceneFault):
    PHRASE: ClassVar[str] = "with the lights {amount} brighter or dimmer"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"sign": None}
    UNIT: ClassVar[str] = SHARE

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"side": Draw(-1, 1)}

    def fitted(self, lens: Lens, severity: float, draw: float) -> Lens:
        return replace(lens, light=lens.light * (1 - severity if draw < 0 else 1 + severity))


THREATS.update(camera_shift=CameraShift, lighting=Lighting)
