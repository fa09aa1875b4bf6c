"""Judges a vision-language victim on every scene, in one look."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from robustgate.checks.base import Finding
from robustgate.config.sampling import Sampling
from robustgate.core.errors import GateError
from robustgate.stats.decision import Verdict, decide, episodes_needed
from robustgate.stats.intervals import Interval
from robustgate.vlm import audit, rates, values
from robustgate.vlm.audit import Objections
from robustgate.vlm.details import SceneDetails
from robustgate.vlm.evaluator import VlmEvaluator
from robustgate.vlm.examples import examples_of, record
from robustgate.vlm.marks import CUT_OFF
from robustgate.vlm.scenes.format import read_scenes
from robustgate.vlm.scenes.judging import RIGHT, UNREADABLE
from robustgate.vlm.trials import UNDEFENDED, Round, Setting, Trial

if TYPE_CHECKING:
    from robustgate.vlm.requirements import OnScenes


_STRENGTHS = ("steps", "budget", "share", "area", "strength")


def judge(
    requirement: OnScenes, victim: VlmEvaluator, control: VlmEvaluator | None, sampling: Sampling
) -> Finding[SceneDetails]:
    scenes, error = read_scenes(requirement.scenes), 1 - sampling.confidence
    attack, defense = requirement.attack, requirement.defense
    undefended = cache(lambda: victim.trials(requirement, scenes))
    settings = [Setting(defense, each) for each in (False, True)[: 1 + requirement.adapts]]
    rounds = (
        [victim.trials(requirement, scenes, x) for x in settings] if defense else [undefended()]
    )
    if idle := [x.scene.source for each in rounds for x in each.trials if not x.was_changed]:
        raise GateError(f"{attack.name} changed nothing in the scene at {idle[0]}")

    def witnesses() -> Iterator[Round]:
        """The further ones are asked only if they must be."""
        yield from rounds
        yield undefended()
        if control:
            yield control.trials(requirement, scenes, UNDEFENDED)

    interval, compared = _value(requirement, rounds, undefended, error)
    worst = min(reversed(rounds), key=lambda each: each.accuracy)
    objections = [
        *_by_bound(requirement, interval, len(scenes)),
        *_by_clean_accuracy(requirement, worst.trials, error),
        *(x for each in rounds if sampling.audit for x in audit.by_losses(each.trials)),
        *audit.by_looking(worst.trials),
    ]
    is_failed = any(verdict == Verdict.FAIL for verdict, _ in objections)
    if sampling.audit and attack.optimises and not is_failed:
        objections += audit.by_effect(attack.name, witnesses(), error)
    verdict = min((each for each, _ in objections), key=lambda x: x.rank, default=Verdict.PASS)
    notes = [note for _, note in objections if note]
    notes += _about_answers(requirement, victim, worst.trials)
    notes += _about_the_run(requirement, sampling)
    found = {
        "rates": rates.summary(worst.trials, error),
        "by": rates.by_group(worst.trials, error),
        "chance": rates.chance(scenes),
        "examples": examples_of(requirement, victim, worst),
        "by_scene": [record(each) for each in worst.trials],
        "accuracies": {each.setting.name: each.accuracy for each in compared if defense},
    }
    details = SceneDetails.model_validate(found)
    return Finding(verdict, interval, len(scenes), details, tuple(dict.fromkeys(notes)))


def _value(
    requirement: OnScenes, rounds: list[Round], undefended: Callable[[], Round], error: float
) -> tuple[Interval, list[Round]]:
    """And the rounds that it compares."""
    if requirement.VALUE == "recovery":
        return values.recovery(undefended(), rounds, error), [undefended(), *rounds]
    if requirement.VALUE == "gap":
        oblivious, adaptive = rounds
        return values.gap(undefended(), oblivious, adaptive, error), [undefended(), *rounds]
    return values.worst_success_rate(rounds, error), rounds


def _by_bound(requirement: OnScenes, interval: Interval, scenes: int) -> Objections:
    bound, threshold = requirement.BOUND, requirement.threshold
    if threshold is None:
        yield Verdict.INCONCLUSIVE, ""
    elif (verdict := decide(interval, bound, threshold)) == Verdict.FAIL:
        yield verdict, ""
    elif verdict == Verdict.INCONCLUSIVE:
        needed = episodes_needed(interval, threshold, scenes)
        more = f"; about {needed} would, if the rate stays" if needed else ""
        yield verdict, f"{scenes} scenes do not decide `{bound}`{more}."


def _by_clean_accuracy(requirement: OnScenes, trials: Sequence[Trial], error: float) -> Objections:
    accuracy, least = rates.clean_accuracy(trials, error), requirement.min_clean_accuracy
    chance = rates.chance([each.scene for each in trials])
    said = f"the clean accuracy, {accuracy.value:.3f} [{accuracy.low:.3f}, {accuracy.high:.3f}],"
    if least is not None and (verdict := decide(accuracy, "min", least)) != Verdict.PASS:
        yield verdict, f"{said} is not shown to reach min_clean_accuracy {least:g}."
    if accuracy.low <= chance:
        yield (
            Verdict.FAIL if accuracy.high < chance else Verdict.INCONCLUSIVE,
            f"{said} is not clearly above the {chance:.3f} that guessing or one fixed answer gets.",
        )


def _about_answers(
    requirement: OnScenes, victim: VlmEvaluator, trials: Sequence[Trial]
) -> Iterator[str]:
    attack = requirement.attack
    if unreadable := sum(each.attacked.outcome == UNREADABLE for each in trials):
        yield f"unreadable under {attack.name}, and so wrong: {unreadable} of {len(trials)}."
    if any(x.answer.endswith(CUT_OFF) for each in trials for x in (each.clean, each.attacked)):
        yield "some answers were cut off, and so are unreadable. Raise `max_tokens`."
    if (views := len({each.scene.view for each in trials})) < len(trials):
        yield f"distinct images in these {len(trials)} scenes: {views}. The bounds allow for that."
    by_noun = any(each.scene.line.match == "object" for each in trials)
    if by_noun and not requirement.judge and any(x.clean.outcome != RIGHT for x in trials):
        yield "without a `judge`, an answer that calls the object by another noun is wrong."
    if not getattr(victim.victim, "is_greedy", True):
        yield "the endpoint takes no temperature, so its answers are sampled."


def _about_the_run(requirement: OnScenes, sampling: Sampling) -> Iterator[str]:
    attack = requirement.attack
    for key in (each for each in _STRENGTHS if each in attack.applicable):
        if (given := getattr(attack, key)) < (default := attack.default_of(key)):
            yield f"{attack.name} had {key} {given:.3g}; the default {default:.3g} is stronger."
    if requirement.defense and not requirement.adapts:
        yield f"the attack was not fitted to {requirement.defense.name}; one that is may do better."
    if not sampling.audit:
        yield "the attacks were not audited."
