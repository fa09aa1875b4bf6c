"""Gymnasium wrappers and environments, for training against what the gate tests."""

from robustgate.wrappers.robots import PolicyInput, Robots
from robustgate.wrappers.wrapping import Threatened

__all__ = ["PolicyInput", "Robots", "Threatened"]
