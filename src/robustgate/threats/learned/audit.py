"""The signs of an adversary that has not been trained enough, on its validation episodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robustgate.stats.intervals import clear_sign
from robustgate.threats.base import Context, Lab, Threat
from robustgate.threats.bounded import BoundedThreat
from robustgate.threats.goal import Goal
from robustgate.threats.learned.state import ROUNDS, Training
from robustgate.threats.learned.training import validation
from robustgate.threats.objectives import supported_objectives

_FEWEST_STEPS, _FEWEST_EPISODES, _LAST_ROUNDS = 4000, 50, 3
_CLEAR_SHARE, _ERROR, _LEAST_OF_GREEDY = 0.04, 0.05, 0.5


def _steps(attack: Threat, context: Context) -> int:
    return attack.training_steps(bool(context.controller.sensors.images))


def _advice(attack: Threat, context: Context, least: float = 0) -> str:
    steps = f"train_steps: {float(f'{max(3 * _steps(attack, context), least):.2g}'):.0f}"
    aim = ", aim: learned" if attack.is_fault else ""
    return f"Try `{attack.noun()}: {{name: {attack.name}{aim}, {steps}}}`."


def lack_of_training(attack: Threat, context: Context) -> str | None:
    """What stands against a pass even where audits are off."""
    training = Training.model_validate(context.prepared)
    least = max(_FEWEST_STEPS, _FEWEST_EPISODES * training.length)
    if (steps := _steps(attack, context)) < least:
        advice = _advice(attack, context, 2 * least)
        return (
            f"its steps are too few: it had {steps}, and needs {least:.0f} on this task. {advice}"
        )
    if len(training.curve) > 1 and not (training.has_signal or training.margin):
        greedy = "" if attack.is_fault else ", or use a greedy attack such as `pgd`"
        return (
            f"every reward was 0 and the {training.goal} never changed, so it had nothing to "
            f"learn from. Give the task a reward{greedy}."
        )
    return None


def _is_clearly_below(lower: Sequence[float], higher: Sequence[float], span: float) -> bool:
    gaps = np.subtract(higher, lower)
    return bool(gaps.mean() > _CLEAR_SHARE * span and clear_sign(gaps, _ERROR) > 0)


def _span(training: Training, goal: Goal) -> float:
    clean = float(np.mean(training.clean))
    harm = max(abs(clean - float(np.mean(training.random))), clean - training.best.mean)
    return 1.0 if goal.is_rate else harm


def still_improving(attack: Threat, context: Context) -> str | None:
    training, goal = Training.model_validate(context.prepared), context.goal
    assert goal is not None
    if len(training.curve) <= ROUNDS:
        return None
    best, points = training.best, training.curve[:-_LAST_ROUNDS]
    earlier = min(points, key=lambda point: point.mean)
    nearest = min((point.margins for point in points), key=sum)
    if _is_clearly_below(best.scores, earlier.scores, _span(training, goal)):
        gain = f"the {training.goal} from {earlier.mean:.4g} to {best.mean:.4g}"
    elif training.margin and _is_clearly_below(best.margins, nearest, 1.0):
        gain = (
            f"what is left of the margin of `{training.margin.signal}` from "
            f"{np.mean(nearest):.0%} to {np.mean(best.margins):.0%}"
        )
    else:
        return None
    return (
        f"it was still improving when its steps ran out: its last {_LAST_ROUNDS} rounds took "
        f"{gain}. {_advice(attack, context)}"
    )


def weakness(attack: BoundedThreat, context: Context, lab: Lab) -> str | None:
    if sign := still_improving(attack, context):
        return sign
    training, goal = Training.model_validate(context.prepared), context.goal
    assert goal is not None
    best, span = training.best, _span(training, goal)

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
