"""What a victim or its task must have for a threat to apply, and which of that a victim lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from robustgate.envs.simulator import Simulator
    from robustgate.policy.controller import Controller

Trait = Literal[
    "camera",
    "rendered scene",
    "instruction",
    "gradients",
    "continuous actions",
    "mujoco",
    "terrain",
    "movable start",
]
_SUITES = ("robot", "dmc", "metaworld")
"""The settings of these environments name all that the victim observes."""


def lacking(controller: Controller, simulator: Simulator) -> list[Trait]:
    """Return the traits that a loaded victim is known not to have."""
    has: dict[Trait, bool] = {
        "camera": bool(controller.sensors.images),
        "instruction": any(part.is_text for part in controller.sensors.parts),
        "gradients": controller.has_gradients,
        "continuous actions": not controller.is_discrete,
        "mujoco": simulator.may_have_physics,
    }
    return [trait for trait, is_there in has.items() if not is_there]


def lacking_by_settings(env: Mapping[str, Any]) -> list[Trait]:
    """Return the traits that an `env` rules out, which a result of any release can tell."""
    suite = str(env["id"]).partition("/")[0]
    may_have: dict[Trait, bool] = {
        "camera": bool(env.get("pixels")) or suite not in _SUITES,
        "instruction": bool(env.get("instruction")) or suite not in _SUITES,
        "rendered scene": bool(env.get("pixels")),
        "terrain": suite == "robot",
        "movable start": suite != "robot",
    }
    return [trait for trait, is_possible in may_have.items() if not is_possible]
