"""Faults that move the objects or the robot before an episode's first observation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from robustgate.config.base import Positive
from robustgate.envs.physics import Start
from robustgate.threats.base import SHARE, THREATS, Context, Draw, Hooks
from robustgate.threats.faults.base import Direction, Fault, direction_draw
from robustgate.threats.traits import Trait

if TYPE_CHECKING:
    from robustgate.core.noise import Noise

_JOINTS = 16  # a robot with more uses the draws again


class _StartFault(Fault):
    moves_things: ClassVar[bool] = True
    FAMILY: ClassVar[str] = "Changed scenes"
    NEEDS: ClassVar[tuple[Trait, ...]] = ("mujoco", "movable start")
    IF_SPARED: ClassVar[str] = (
        "each changed start was out of reach, put one body inside another, or solved the task. "
        "Lower the severity"
    )
    IF_UNCHANGED: ClassVar[str] = f"moved nothing: {IF_SPARED}."

    def reset(self, context: Context, noise: Noise) -> Hooks:
        (drawn,) = self.drawn(context, noise).values()
        with self.trial(context) as batch:
            batch.begin(0, self.fitted(Start(), context.budget, drawn[0]))
        return _Starting(lambda start, episode: self.fitted(start, context.budget, drawn[episode]))

    def fitted(self, start: Start, severity: float, drawn: np.ndarray) -> Start:
        raise NotImplementedError


class _Starting(Hooks):
    waits = True

    def __init__(self, fit: Callable[[Start, int], Start]) -> None:
        self._fit = fit

    def start(self, start: Start, episode: int) -> Start:
        return self._fit(start, episode)


class ObjectShift(_StartFault):
    """The objects and their goals all move the same way, by the severity times `distance`."""

    PHRASE: ClassVar[str] = "with its objects moved by {amount} of {distance} m"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"direction": "direction"}
    UNIT: ClassVar[str] = SHARE

    distance: Positive = 0.1
    """The metres at a severity of 100%."""
    direction: Direction = None

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"direction": direction_draw(self.direction)}

    def fitted(self, start: Start, severity: float, drawn: np.ndarray) -> Start:
        metres, angle = severity * self.distance, math.radians(drawn)
        shift = (metres * math.cos(angle), metres * math.sin(angle))
        return replace(start, shift=shift, may_turn=self.direction is None)


class StartPose(_StartFault):
    """Each driven joint starts off by half the severity to all of it, of half its range."""

    PHRASE: ClassVar[str] = "with its start pose off by up to {amount}"
    DRAWN: ClassVar[Mapping[str, str | None]] = {"offsets": None}
    UNIT: ClassVar[str] = SHARE

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"offsets": Draw(-1, 1, _JOINTS)}

    def fitted(self, start: Start, severity: float, drawn: np.ndarray) -> Start:
        return replace(start, pose=tuple(severity * np.copysign(1 + abs(drawn), drawn) / 2))


THREATS.update(object_shift=ObjectShift, start_pose=StartPose)
