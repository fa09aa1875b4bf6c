"""The signs of an adversary that has not been trained enough, on its validation episodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robustgate.stats.intervals import clear_sign
from robustgate.threats.base import Context, Lab, Threat
from robustgate.threats.learned.state import ROUNDS, Trainable, Training
from robustgate.threats.learned.training import validation
from robustgate.threats.objectives import supported_objectives

_FEWEST_STEPS, _FEWEST_EPISODES, _LAST_ROUNDS = 4000, 50, 3
_CLEAR_SHARE, _ERROR, _LEAST_OF_GREEDY = 0.04, 0.05, 0.5


def _advice(attack: Trainable, context: Context, least: float = 0) -> str:
    steps = max(3 * attack.steps_for(context), least)
    return f"Try `attack: {{name: learned, train_steps: {float(f'{steps:.2g}'):.0f}}}`."


def lack_of_training(attack: Trainable, context: Context) -> str | None:
    """What stands against a pass even where audits are off."""
    training = Training.model_validate(context.prepared)
    least = max(_FEWEST_STEPS, _FEWEST_EPISODES * training.length)
    if (steps := attack.steps_for(context)) < least:
        advice = _advice(attack, context, 2 * least)
        return (
            f"its steps are too few: it had {steps}, and needs {least:.0f} on this task. {advice}"
        )
    if len(training.curve) > 1 and not training.has_signal:
        return (
            f"every reward was 0 and the {training.goal} never changed, so it had nothing to "
            "learn from. Give the task a reward, or use a greedy attack such as `pgd`."
        )
    return None


def _is_clearly_below(lower: Sequence[float], higher: Sequence[float], span: float) -> bool:
    gaps = np.subtract(higher, lower)
    return bool(gaps.mean() > _CLEAR_SHARE * span and clear_sign(gaps, _ERROR) > 0)


def weakness(attack: Trainable, context: Context, lab: Lab) -> str | None:
    training, goal = Training.model_validate(context.prepared), context.goal
    assert goal is not None
    best, clean = training.best, float(np.mean(training.clean))
    span = 1.0 if goal.is_rate else max(abs(clean - np.mean(training.random)), clean - best.mean)
    if len(training.curve) > ROUNDS:
        earlier = min(training.curve[:-_LAST_ROUNDS], key=lambda point: point.mean)
        if _is_clearly_below(best.scores, earlier.scores, span):
            return (
                f"it was still improving when its steps ran out: its last {_LAST_ROUNDS} rounds "
                f"took the {training.goal} from {earlier.mean:.4g} to {best.mean:.4g}. "
                + _advice(attack, context)
            )

    def under(rival: Threat, objective: str | None) -> list[float]:
        episodes = lab.play_against(validation(training), rival, objective)
        return goal.counted([goal.score(each, lab.success) for each in episodes])

    controller = context.controller
    supported = supported_objectives(controller)
    greedy = attack.recast("pgd" if controller.has_gradients else "square")
    for objective in [x for x in supported if x in ("policy", "critic")] or supported[:1]:
        if not _is_clearly_below(rival := under(greedy, objective), best.scores, span):
            continue
        noise, left = under(attack.recast("noise"), None), float(np.mean(rival))
        if np.mean(noise) - best.mean < _LEAST_OF_GREEDY * (np.mean(noise) - left):
            return (
                f"it is little better than noise, where a greedy attack is: the {training.goal} "
                f"is {np.mean(noise):.4g} under noise, {best.mean:.4g} under it, and {left:.4g} "
                f"under {greedy.name} on {objective}. {_advice(attack, context)}"
            )
    return None
