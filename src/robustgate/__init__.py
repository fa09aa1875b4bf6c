"""A pytest gate that attacks a controller checkpoint in closed loop before it ships.

Names load on first use, because pytest imports this package in every run, gate or not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustgate.api.gate import Gate
    from robustgate.core.errors import GateError, RequirementNotMet
    from robustgate.core.noise import Noise
    from robustgate.policy.protocol import Decision, Victim
    from robustgate.report.result import Result

__all__ = ["Decision", "Gate", "GateError", "Noise", "RequirementNotMet", "Result", "Victim"]

_HOMES = {
    "Decision": "policy.protocol",
    "Gate": "api.gate",
    "GateError": "core.errors",
    "Noise": "core.noise",
    "RequirementNotMet": "core.errors",
    "Result": "report.result",
    "Victim": "policy.protocol",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robustgate' has no attribute '{name}'")
    return getattr(import_module(f"robustgate.{_HOMES[name]}"), name)
