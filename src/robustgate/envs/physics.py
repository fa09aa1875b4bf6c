"""What a fault may change of one episode in a MuJoCo simulator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from robustgate.core.errors import GateError

if TYPE_CHECKING:
    import mujoco
    import numpy as np


class Misfit(GateError):
    """Why a simulator cannot have a fault."""


def readout_of(data: mujoco.MjData, *more: str) -> dict[str, Any]:
    """Return copies of the fields that a step begins from."""
    forces = ["qfrc_applied"] if data.qfrc_applied.any() else []
    names = ("qpos", "qvel", "act", "ctrl", "qacc_warmstart", *forces, *more)
    return {"time": data.time} | {name: getattr(data, name).copy() for name in names}


@dataclass(frozen=True)
class Walk:
    """Where a robot stands and where it is told to go, for a fault that lays terrain."""

    parts: np.ndarray
    """The x and y of each of its geoms."""
    path: np.ndarray
    """The x and y that its task asks for after each decision, from where it stands."""
    lay: Callable[[Any], None]
    """Takes a `Course` from `robot/terrain.py`."""


@dataclass(frozen=True)
class Start:
    """How an episode's start differs from the one that its task drew."""

    shift: tuple[float, float] = (0.0, 0.0)
    """The metres in x and y by which the objects and their goals are moved."""
    pose: tuple[float, ...] = ()
    """Shares of half of each joint's range, from -1 to 1. A robot uses as many as it needs."""
    may_turn: bool = True
    """Whether a shift that does not fit may go in another direction."""
    rejected: int = 0
    """How many of its variants are passed over, since they have solved the task."""


@dataclass(frozen=True)
class Physics:
    """Changes last until the episode ends, and reach no other.

    Episodes may take turns with one model, so finish with one before asking for the next.
    """

    model: mujoco.MjModel
    data: mujoco.MjData
    base: int | None
    """The body that is pushed and loaded, if there is one that moves freely."""
    control_dt: float
    """The seconds that one step of the simulator takes."""
    delay: Callable[[float], None] | None = None
    """Sets the seconds between an action and its effect, on the physics step."""
    walk: Callable[[], Walk] | None = None
