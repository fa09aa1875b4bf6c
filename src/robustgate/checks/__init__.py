"""One module for each check, or family of checks. Importing this package imports no torch."""

from robustgate.checks import defenses, rates, ratios, regression, returns, signal
from robustgate.checks.base import CHECKS
from robustgate.checks.breaking_point import BreakingPoint
from robustgate.checks.fuzz import Fuzz
from robustgate.checks.parity import Parity
from robustgate.checks.screen import AcpcScreen

CHECKS.update(
    clean_return=returns.CleanReturn,
    success_rate=rates.SuccessRate,
    nauc=ratios.Nauc,
    retention=ratios.Retention,
    cvar=returns.Cvar,
    violation_rate=rates.ViolationRate,
    signal=signal.Signal,
    breaking_point=BreakingPoint,
    defense_cost=defenses.DefenseCost,
    defense_recovery=defenses.DefenseRecovery,
    adaptive_gap=defenses.AdaptiveGap,
    acpc_screen=AcpcScreen,
    fuzz=Fuzz,
    no_regression=regression.NoRegression,
    parity=Parity,
)
