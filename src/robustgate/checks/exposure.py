"""Whether the threats behind a pass really took place, and were trained and strong."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import fmean, median
from typing import TYPE_CHECKING

import numpy as np

from robustgate.checks.details import AimFound, TrainingCurve
from robustgate.checks.plan import Obstacle
from robustgate.core.errors import GateError
from robustgate.core.output import OWED
from robustgate.evaluation.records import CLEAN, Condition, EpisodeRecord, Records
from robustgate.stats.decision import Verdict
from robustgate.threats.base import Exposure
from robustgate.threats.goal import Goal
from robustgate.threats.learned import default_steps
from robustgate.threats.learned.state import Training
from robustgate.threats.model import ThreatModel

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_STEPS_TO_FALL, _SHARE_TO_FALL = 50, 0.1  # the shorter of them must follow a fault's start
_MOST_LEFT_ALONE, _MOST_LEFT_BY_CHANCE = 0.1, 0.25  # of the episodes
_TRIED_EPISODES, _MOST_SHOWN = 4, 256


def attacked_share(records: Records) -> float | None:
    """The share of steps at which the victim received a changed observation."""
    attacked = [row for condition, rows in records.items() if condition.threat for row in rows]
    if not attacked:
        return None
    return sum(row.changed_steps for row in attacked) / sum(row.steps for row in attacked)


def _is_exposed(threat: ThreatModel, record: EpisodeRecord) -> bool:
    """A body takes time to fall, so a fault that begins in the last moments shows nothing."""
    if record.onset is None:
        return False
    needed = min(_STEPS_TO_FALL, _SHARE_TO_FALL * record.steps)
    has_time = record.terminated or record.steps - record.onset >= needed
    return has_time or threat.temporal.name != "window" or not threat.faults_alone()


def _spared(threat: ThreatModel, rows: Sequence[EpisodeRecord]) -> int:
    return sum(not _is_exposed(threat, record) for record in rows)


def left_alone(records: Records) -> str:
    """Say how many episodes a threat left alone, if it left any."""
    for condition, rows in records.items():
        if (threat := condition.threat) and (spared := _spared(threat, rows)):
            why = "they ended before it began, or left no time to fall"
            why = "its schedule picked no step in time" if threat.temporal.is_drawn else why
            why = _own_cause(threat) or why
            return f"{threat.label} left {spared} of {len(rows)} episodes alone: {why}."
    return ""


def _own_cause(threat: ThreatModel) -> str:
    return max(part.IF_SPARED for part, _ in threat.parts)


def missing_attack(records: Records) -> Obstacle | None:
    """Each threat gives its own evidence, from what it was counted to have done."""
    for condition, rows in records.items():
        if condition.threat is None:
            continue
        attack, label, exposure = condition.threat.attack, condition.threat.label, _exposure(rows)
        unscheduled = (
            f"the {attack.noun()} never happened: {label} picked no step, and the longest episode "
            f"has {max(row.steps for row in rows)}. Move or widen the schedule."
        )
        earlier = [_exposure(rows, member) for member in range(len(attack.earlier))]
        absent = condition.threat.why_absent(exposure, earlier)
        most = _MOST_LEFT_BY_CHANCE if condition.threat.temporal.is_drawn else _MOST_LEFT_ALONE
        if not absent and _spared(condition.threat, rows) > most * len(rows):
            absent = left_alone({condition: rows})
            if not _own_cause(condition.threat):
                absent += " Start it earlier, or widen its schedule."
        if reason := absent if exposure.scheduled else unscheduled:
            return Obstacle(Verdict.UNRELIABLE, reason, is_hollow=True)
        if reason := attack.why_blind(label, exposure):
            return Obstacle(Verdict.UNRELIABLE, reason)
    return None


def _exposure(rows: Sequence[EpisodeRecord], member: int | None = None) -> Exposure:
    """Of the threat itself, or of one of those under its `after`."""
    changed = [x.changed_steps if member is None else x.changed_by_after[member] for x in rows]
    scheduled, blind = sum(x.scheduled_steps for x in rows), sum(x.blind_steps for x in rows)
    return Exposure(scheduled, sum(changed), blind)


def hollow_threat(records: Records) -> Obstacle | None:
    """Of a whole check: a filter may well absorb its smallest budget, or its weakest attacker."""
    attacked = {
        condition: rows
        for condition, rows in records.items()
        if condition.threat and not condition.threat.attack.rewrites_text
    }
    if not attacked or any(row.swayed for rows in attacked.values() for row in rows):
        return None
    return Obstacle(
        Verdict.UNRELIABLE,
        f"the threat could not have mattered: {list(attacked)[-1].label} changed observations, and "
        "never what the victim decided. Its `mask` or `scale` may leave free only what the victim "
        "does not read, its severity may be negligible, or a filter may remove all of it.",
        is_hollow=True,
    )


def idle_threat(records: Records, runner: Runner) -> Obstacle | None:
    """A threat may change only what the task never reads: a part of its model, or an action."""
    condition = max(records, key=lambda condition: condition.budget)
    if (threat := condition.threat) is None:
        return None
    rows, clean = records[condition], Condition(defense=condition.defense)
    returns = [[row.total_reward for row in records.get(x, rows)] for x in (condition, clean)]
    is_seedable = runner.shipped.capabilities.is_seedable  # or the returns differ by chance
    if returns[0] != returns[1] and is_seedable and not threat.attack.earlier:
        return None
    tried = [index for index, row in enumerate(rows) if row.changed_steps][:_TRIED_EPISODES]

    def is_idle(first: Condition, second: Condition, as_seen: bool) -> bool:
        return not any(runner.differ(first, second, index, as_seen=as_seen) for index in tried)

    faults = Condition(threat=threat.faults_alone())
    for name, others in threat.without_each_fault():
        if is_idle(faults, Condition(threat=others), as_seen=True):
            cause = "what the physics does not read, such as an actuator that the task never uses"
            return _idle(name, cause)
    # A task may rightly tolerate a small change of action, and a discrete victim make none.
    may_be_absorbed = runner.shipped.is_discrete or threat.attack.rewrites_text
    if faults != CLEAN or may_be_absorbed or not is_idle(condition, clean, False):
        return None
    larger = condition.model_copy(update={"threat": threat.magnified(100) or threat})
    with suppress(GateError):  # such a budget may be refused
        if is_idle(larger, clean, as_seen=False):
            return _idle(threat.attack.short_name, "actions that the task ignores")
    return None


def _idle(name: str, cause: str) -> Obstacle:
    return Obstacle(
        Verdict.UNRELIABLE,
        f"the threat could not have mattered: with and without {name}, the episodes that were "
        f"compared are the same to the last bit. It may change only {cause}.",
        is_hollow=True,
    )


def weak_threat(records: Records, seen: Records, runner: Runner) -> Obstacle | None:
    """Run the trials that a threat must pass for its result to stand. `seen` is the whole check."""
    return (
        untrained(records, runner)
        or (failed_audit(records, runner) if runner.sampling.audit else None)
        or (outdone_by_chance(records, runner) if runner.sampling.audit else None)
        or hollow_threat(seen)
        or idle_threat(records, runner)
    )


def outdone_by_chance(records: Records, runner: Runner) -> Obstacle | None:
    """A search's few episodes can miss a weak spot that fails only now and then."""
    success = runner.loaded.environment.spec.success
    for condition, rows in records.items():
        threat = condition.threat
        if not (threat and threat.is_aimed and threat.goal and threat.goal.is_rate):
            continue
        if threat.attack.is_trained or (threat.goal.lead and threat.goal.lead.is_final):
            continue
        drawn = condition.model_copy(update={"threat": threat.model_copy(update={"goal": None})})
        aimed, by_chance = (
            [row for row in episodes if threat.goal.has_failed(row, success)]
            for episodes in (rows, runner.records([drawn], len(rows))[drawn])
        )
        if len(by_chance) > len(aimed):
            draws = {x: round(y, 3) for x, y in by_chance[0].draws.items() if isinstance(y, float)}
            return Obstacle(
                Verdict.UNRELIABLE,
                f"the search of {condition.label} missed the worst: random draws failed "
                f"{len(by_chance)} of these {len(rows)} episodes, and its aim {len(aimed)}. One of "
                f"them drew {draws}. Require that case with the fault's own keys.",
            )
    return None


def failed_audit(conditions: Iterable[Condition], runner: Runner) -> Obstacle | None:
    threats = {condition: condition.threat for condition in conditions if condition.threat}
    largest = max((threat.budget for threat in threats.values()), default=0)
    may_sample = not runner.shipped.capabilities.is_seedable  # which hides a small budget's effect
    for condition, threat in threats.items():
        is_audited = threat.is_audited(largest) or (may_sample and threat.budget > 0)
        if is_audited and (sign := runner.audit(condition)):
            return Obstacle(Verdict.UNRELIABLE, f"{condition.label} failed its audit: {sign}")
    return None


def untrained(conditions: Iterable[Condition], runner: Runner) -> Obstacle | None:
    for condition in with_goals(conditions):
        if sign := runner.why_untrained(condition):
            return Obstacle(Verdict.UNRELIABLE, f"{condition.label} is untrained: {sign}")
    return None


def worst_episode(
    records: Records, runner: Runner, blocks: Sequence[range], culprits: np.ndarray | None = None
) -> dict[str, object]:
    """What a replay needs of the lowest return, under the most that the check put in its way.

    If any episodes are `culprits`, it is one of those.
    """
    conditions = [condition for condition in records if not condition.stand_in]
    fullest = max((bool(condition.threat), bool(condition.defense)) for condition in conditions)
    condition, index, record = min(
        (
            (condition, index, record)
            for condition in conditions
            if (bool(condition.threat), bool(condition.defense)) == fullest
            for index, record in enumerate(records[condition])
        ),
        key=lambda found: (culprits is not None and not culprits[found[1]], found[2].total_reward),
    )
    block = next(block for block in blocks if index in block)
    return {
        "label": condition.label,
        "return": record.total_reward,
        "seed": record.seed,
        "index": index,
        "block": [block.start, block.stop],
        "condition": condition.model_dump(),
        **({"prepared": runner.prepare(condition)} if with_goals([condition]) else {}),
    }


def with_goals(conditions: Iterable[Condition]) -> list[Condition]:
    """Return the conditions for which a threat trains or searches to lower a score."""
    return [x for x in dict.fromkeys(conditions) if x.threat and x.threat.goal]


def training_curves(conditions: Iterable[Condition], runner: Runner) -> list[TrainingCurve]:
    curves = []
    for condition in with_goals(conditions):
        if not (condition.threat and condition.threat.attack.is_trained):
            continue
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


def aim_of(conditions: Sequence[Condition], records: Records, runner: Runner) -> AimFound | None:
    """Return where the search aimed the strongest of these, if it is aimed."""
    from robustgate.evaluation.aiming import Aim  # which loads torch

    condition = max(conditions, key=lambda condition: condition.budget)
    if not (condition.threat and condition.threat.is_aimed):
        return None
    aim, parts = Aim.model_validate(runner.prepare(condition)["aim"]), condition.threat.parts
    levels = zip(parts, aim.levels, strict=True)
    onsets = [record.onset for record in records[condition] if record.onset is not None]
    is_timed = bool(onsets) and any(key.endswith(".moment") for key in aim.draws)
    context, felled, towards = runner.context(condition, {}), {}, None
    for part, _ in parts:
        if isinstance(drawn := aim.draws.get(f"{part.short_name}.direction"), float):
            tries = aim.felled.get(part.short_name, [])
            if ways := part.towards(context, [drawn, *(degrees for degrees, _ in tries)]):
                towards, own = ways[0], (level for _, level in tries)
                felled[part.short_name] = list(zip(ways[1:], own, strict=True))
    return AimFound(
        towards=towards,
        felled=felled,
        severities={part.short_name: level for (part, _), level in levels if part.is_aimed},
        draws={key: value for key, value in aim.draws.items() if np.size(value) <= _MOST_SHOWN},
        seconds=median(onsets) * aim.step_seconds if is_timed and aim.step_seconds else None,
        tries=aim.tries,
    )


def short_training(conditions: Iterable[Condition], runner: Runner) -> str:
    """A note, since no audit can show that an adversary has nothing left to find."""
    if not (
        attacks := [x.threat.attack for x in conditions if x.threat and x.threat.attack.is_trained]
    ):
        return ""
    has_pixels = bool(runner.shipped.sensors.images)
    fewest = min(attack.training_steps(has_pixels) for attack in attacks)
    if fewest >= (default := default_steps(has_pixels)):
        return ""
    return (
        f"{OWED}its adversary trained for {fewest:,} steps. The default of {default:,} may find "
        "more."
    )
