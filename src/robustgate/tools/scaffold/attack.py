"""Chooses the attack of a starter gate."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from robustgate.checks.ratios import Retention
from robustgate.core.errors import GateError
from robustgate.evaluation.runner import Runner
from robustgate.policy.protocol import WorldModel
from robustgate.stats.intervals import clear_sign
from robustgate.tools.scaffold.trial import Trial

_MOST_SECONDS = 60
_EPISODES, _ERROR = 32, 0.1
_LEAST_SHARE_OF_COST = 0.75  # of a trial episode, for an attacked one in a larger batch
_BUDGET, _PIXEL_BUDGET, _BUDGET_FACTOR = 0.05, 4 / 255, 4
_COLLAPSED, _UNHARMED = 0.2, 0.8  # of the victim's lead over random actions


class _Comparison(NamedTuple):
    stronger: str
    reason: str
    is_clear: bool


def starter_attacks(trial: Trial) -> tuple[tuple[str, ...], str]:
    """Return `pgd` or `persistent`, whichever does more harm, or both, and the reason."""
    controller = trial.runner.shipped
    if not controller.has_gradients:
        return ("pgd",), "which stands for `square` on a victim with no gradients"
    remembers = controller.is_recurrent or controller.frame_stack
    suits_persistent = remembers or isinstance(controller.victim, WorldModel)
    found = _compared(trial) if trial.outcome == "better" else None
    if found and (found.is_clear or not suits_persistent):
        return (found.stronger,), found.reason
    if suits_persistent:
        return ("pgd", "persistent"), (
            "since either can be the stronger on a world model or a memory, and the trial did not "
            "show which. `robustgate calibrate` measures both"
        )
    return (
        "pgd",
    ), "since the victim has no memory. `robustgate calibrate` also tries `persistent`"


def _compared(trial: Trial) -> _Comparison | None:
    """Return None if the time does not suffice."""
    runner, seconds, found = trial.runner, min(trial.clock.left, _MOST_SECONDS), None
    if 2 * _EPISODES * _LEAST_SHARE_OF_COST * trial.seconds_an_episode > seconds:
        return None
    budget = _PIXEL_BUDGET if runner.shipped.sensors.images else _BUDGET
    clean, random = np.mean(trial.clean), np.mean(trial.random)
    # The gate reports any error that only an attack meets.
    with trial.clock.limited(seconds), suppress(GateError):
        for _ in range(2):
            returns = {name: _worst_returns(runner, name, budget) for name in ("pgd", "persistent")}
            stronger, other = sorted(returns, key=lambda name: returns[name].mean())
            low, high = returns[stronger].mean(), returns[other].mean()
            reason = (
                f"which left a return of {low:.4g} at a budget of {budget:.2g}, where {other} left "
                f"{high:.4g}"
            )
            is_clear = bool(clear_sign(returns["pgd"] - returns["persistent"], _ERROR))
            found = _Comparison(stronger, reason, is_clear)
            # They may differ more at a budget that does some harm, and not all.
            kept = (low - random) / (clean - random)
            if is_clear or _COLLAPSED < kept < _UNHARMED:
                break
            budget *= _BUDGET_FACTOR if kept >= _UNHARMED else 1 / _BUDGET_FACTOR
    return found


def _worst_returns(runner: Runner, name: str, budget: float) -> np.ndarray:
    """Return those under the objective that does the most harm."""
    attack = {"name": name} | ({} if runner.shipped.sensors.images else {"scale": "std"})
    check = Retention.model_validate({"check": "retention", "attack": attack, "budget": budget})
    conditions = [trial.conditions[-1] for trial in check.plan(runner.shipped).trials]
    returns = [
        np.array([record.total_reward for record in runner.first_episodes(condition, _EPISODES)])
        for condition in conditions
        if condition.threat and condition.threat.objective
    ]
    return min(returns, key=np.mean)
