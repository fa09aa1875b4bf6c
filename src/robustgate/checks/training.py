"""What a result keeps of the adversaries that were trained for it."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean
from typing import TYPE_CHECKING

from robustgate.checks.details import TrainingCurve
from robustgate.core.output import OWED
from robustgate.evaluation.records import Condition
from robustgate.threats.goal import Goal
from robustgate.threats.learned import default_steps
from robustgate.threats.learned.state import Training

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


def is_trained(condition: Condition) -> bool:
    return condition.threat is not None and condition.threat.attack.is_trained


def training_curves(conditions: Iterable[Condition], runner: Runner) -> list[TrainingCurve]:
    curves = []
    for condition in filter(is_trained, dict.fromkeys(conditions)):
        training = Training.model_validate(runner.prepare(condition))
        goal = (condition.threat and condition.threat.goal) or Goal()
        curves.append(
            TrainingCurve(
                adversary=condition.label,
                score=training.goal,
                clean=fmean(goal.counted(training.clean)),
                steps=[point.steps for point in training.curve],
                scores=[point.mean for point in training.curve],
                kept=training.best.steps,
                mover=training.mover,
                stopped=training.stopped,
            )
        )
    return curves


def short_training(conditions: Iterable[Condition], runner: Runner) -> str:
    """A note, since no audit can show that an adversary has nothing left to find."""
    given = [getattr(x.threat.attack, "train_steps", None) for x in conditions if x.threat]
    if (fewest := min(filter(None, given), default=None)) is None:
        return ""
    if fewest >= (default := default_steps(bool(runner.shipped.sensors.images))):
        return ""
    return (
        f"{OWED}its adversary trained for {fewest:,} steps. The default of {default:,} may find "
        "more."
    )
