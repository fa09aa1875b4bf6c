"""Faults of the cameras, the lights and the scene's looks, for which it is drawn again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import BeforeValidator, StrictStr

from robustgate.config.base import KeyFault, as_list
from robustgate.envs.lens import Distractor, Lens, Paint
from robustgate.threats.base import SHARE, THREATS, Context, Draw, Hooks
from robustgate.threats.camera import OfCameras
from robustgate.threats.faults.base import Fault
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from robustgate.core.noise import Noise

_COLOURS, _MOST_DISTRACTORS = 32, 20


class _SceneFault(Fault):
    FAMILY: ClassVar[str] = "Changed scenes"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("rendered scene",)
    IF_UNCHANGED: ClassVar[str] = "changed no picture. Its severity may round to nothing."

    def reset(self, context: Context, noise: Noise) -> Hooks:
        if not (context.environment and context.environment.spec.pixels):
            why = "the victim sees no picture that `env.pixels` renders"
            if context.controller.sensors.images:
                why += (
                    ". A task's own pictures cannot be drawn again. For a MuJoCo task, turn them "
                    "off and name its cameras under `env.pixels`"
                )
            raise self.refusal(context, why)
        drawn = self.drawn(context, noise)

        def fit(lens: Lens, episode: int) -> Lens:
            return self.fitted(lens, context, {name: x[episode] for name, x in drawn.items()})

        return _Filming(fit)

    def fitted(self, lens: Lens, context: Context, drawn: Mapping[str, np.ndarray]) -> Lens:
        """`drawn` has the draws of one episode."""
        raise NotImplementedError


class _Filming(Hooks):
    def __init__(self, fit: Callable[[Lens, int], Lens]) -> None:
        self._fit = fit

    def lens(self, lens: Lens, episode: int) -> Lens:
        return self._fit(lens, episode)


class CameraShift(OfCameras, _SceneFault):
    PHRASE: ClassVar[str] = "with its camera turned by {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": None}
    UNIT: ClassVar[str] = "in degrees, up to 180"
    unit_name: ClassVar[str] = "degrees"

    def require_budget(self, key: str, budget: float) -> None:
        if budget > 180:
            raise KeyFault(key, f"the severity of {self.name} is {self.UNIT}, not {budget:g}")

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"direction": Draw(0, 360, self.draw_size(context), wraps=True)}

    def fitted(self, lens: Lens, context: Context, drawn: Mapping[str, np.ndarray]) -> Lens:
        directions = np.atleast_1d(drawn["direction"])
        for picture, degrees in zip(self.pictures(context), directions, strict=True):
            turn, towards = math.radians(context.budget), 2 * math.pi * (degrees / 360)
            lens = lens.changed_for(str(picture.key), turn=turn, towards=towards)
        return lens


class Lighting(_SceneFault):
    PHRASE: ClassVar[str] = "with the lights {amount} brighter or dimmer"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"sign": None}
    UNIT: ClassVar[str] = SHARE

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"side": Draw(-1, 1)}

    def fitted(self, lens: Lens, context: Context, drawn: Mapping[str, np.ndarray]) -> Lens:
        factor = 1 - context.budget if drawn["side"] < 0 else 1 + context.budget
        return replace(lens, light=lens.light * factor)


def _names(value: object) -> object:
    return () if value in (None, (), []) else as_list(value)


class Colours(_SceneFault):
    """Every surface goes from its own colour and texture towards a colour that is drawn for it."""

    PHRASE: ClassVar[str] = "with the scene's colours changed by {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"colours": None}
    UNIT: ClassVar[str] = SHARE

    keep: Annotated[tuple[StrictStr, ...], BeforeValidator(_names)] = ()
    """The bodies, geoms and sites whose colour is part of the task."""

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"palette": Draw(0, 1, 3 * _COLOURS)}

    def fitted(self, lens: Lens, context: Context, drawn: Mapping[str, np.ndarray]) -> Lens:
        return replace(lens, paint=Paint(context.budget, tuple(drawn["palette"]), self.keep))


class Distractors(_SceneFault):
    """Each camera sees up to 20 shapes that take no part in the task."""

    PHRASE: ClassVar[str] = f"with {{amount}} of {_MOST_DISTRACTORS} distractors in view"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"places": None, "looks": None}
    UNIT: ClassVar[str] = SHARE

    @property
    def severity_step(self) -> float:
        return 1 / _MOST_DISTRACTORS

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {part.name: Draw(0, 1, _MOST_DISTRACTORS) for part in fields(Distractor)}

    def fitted(self, lens: Lens, context: Context, drawn: Mapping[str, np.ndarray]) -> Lens:
        count = math.ceil(round(context.budget * _MOST_DISTRACTORS, 9))
        rows = np.column_stack([drawn[part.name] for part in fields(Distractor)])[:count]
        return replace(lens, distractors=tuple(Distractor(*row) for row in rows.tolist()))


THREATS.update(
    camera_shift=CameraShift, lighting=Lighting, colours=Colours, distractors=Distractors
)
