"""Plays the reference's episodes, and says what the victim's answers to them show.

The comparison is never cached: it depends on two victims, and a cached block names one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from robustgate.checks.base import Finding
from robustgate.checks.parity.comparing import Comparison, StretchedComparison, Tally
from robustgate.checks.parity.details import ParityDetails
from robustgate.core.errors import GateError, at, shown
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.evaluation.blocks import largest_block
from robustgate.evaluation.open_loop import play_again
from robustgate.evaluation.records import CLEAN, Condition, EpisodeRecord
from robustgate.evaluation.runner import Runner
from robustgate.formats.load import LoadedVictim
from robustgate.policy.controller import Controller
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import Interval
from robustgate.threats.base import THREATS
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.checks.parity.check import Parity

_SHARE_OF_DEVIATION, _IF_CONSTANT, _ON_PIXELS = 0.2, 0.1, 4 / PIXEL_LEVELS
_LEAST_DEVIATION, _DROPOUT = 1e-6, 0.1
_SAME_ENV = "Give both victim files the same `env`."


def _require_same_task(victim: Runner, reference: Runner, file: str) -> None:
    """Equal numbers mean nothing if the two sides wire them to other sensors, joints or gains."""
    ours, theirs = victim.loaded.environment, reference.loaded.environment
    if ours.actions != theirs.actions:
        raise GateError(
            f"the victim's actions are {ours.actions}, and those of {file} are {theirs.actions}. "
            f"{_SAME_ENV}"
        )
    if ours.sensors.size != theirs.sensors.size:
        raise GateError(
            f"the victim observes {ours.sensors.size} features, and {file} observes "
            f"{theirs.sensors.size}. {_SAME_ENV}"
        )
    with at(file):
        canary = reference.fingerprint.canary
    for trace in canary:
        again = play_again(ours, trace)
        if how := again.departure_from(trace, observed=True) or again.drift_from(trace):
            raise GateError(
                f"the victim's environment is not that of {file}: with the seed {trace.seed} and "
                f"the same actions, {how}. {_SAME_ENV}"
            )


def _spreads(reference: Runner) -> np.ndarray:
    """How far to move each feature. One that never varies could hide any fault in its weights."""
    sensors, deviations = reference.shipped.sensors, np.array(reference.deviations())
    spreads = np.where(
        deviations > _LEAST_DEVIATION, _SHARE_OF_DEVIATION * deviations, _IF_CONSTANT
    )
    spreads[sensors.is_pixel] = _ON_PIXELS
    for part in sensors.discrete:
        spreads[part.span] = 0
    return spreads


def _noisy(spreads: np.ndarray) -> Condition:
    name, keys = ("noise", {"scale": spreads.tolist()}) if spreads.any() else ("dropout", {})
    threat = ThreatModel(
        attack=THREATS[name](name=name, **keys),
        objective=None,
        temporal=Temporal(name="full"),
        budget=1 if spreads.any() else _DROPOUT,
    )
    return Condition(threat=threat)


def _play(
    parity: Parity, victim: Runner, reference: Runner
) -> tuple[list[Tally], list[EpisodeRecord]]:
    """In two blocks at least, so that what an episode leaves behind meets a later one."""
    ours, theirs, spreads = victim.shipped, reference.shipped, _spreads(reference)
    names = reference.loaded.environment.simulator.action_names
    clean, noisy, jittered, stretched = tallies = [
        Tally(condition, parity.max or 0.0, names, theirs.is_discrete)
        for condition in ("clean", "noisy", "jittered", "stretched")
    ]
    watchers: dict[Condition, list[Comparison]] = {
        CLEAN: [
            StretchedComparison(ours, theirs, clean, stretched, spreads / _SHARE_OF_DEVIATION),
            Comparison(ours, theirs, jittered, spreads),
        ],
        _noisy(spreads): [Comparison(ours, theirs, noisy)],
    }
    size = min(-(-parity.episodes // 2), *(largest_block(x.loaded) for x in (victim, reference)))
    records, quiet = [], reference.quietly()
    for condition, watching in watchers.items():
        victim.announce(f"{'noisy' if condition.threat else 'clean'} episodes of the reference")
        for start in range(0, parity.episodes, size):
            records += quiet.watch(condition, range(parity.episodes)[start:][:size], *watching)
    return tallies, records


def _identity(loaded: LoadedVictim) -> object:
    """Its weights wherever they lie, and the code that reads them."""
    code = loaded.spec.model_dump(include={"format", "factory", "kwargs"})
    return code, [loaded.hashes.get(key) for key in ("checkpoint", "data_file")]


def _remembers(controller: Controller) -> bool:
    stack = controller.frame_stack
    return controller.is_recurrent or bool(stack and stack.frames > 1)


def _doubts(
    victim: Runner, reference: Runner, tallies: Sequence[Tally], records: Sequence[EpisodeRecord]
) -> Iterator[str]:
    """Why the lack of a difference would show nothing."""
    if _identity(victim.loaded) == _identity(reference.loaded):
        yield (
            "the victim and its reference are the same checkpoint. Name the "
            "victim file of the checkpoint that was exported as the `reference`."
        )
    if hidden := next((each.hidden for each in tallies if each.hidden), None):
        yield f"clipping hides a difference between the two. Before it, at {hidden}."
    if (reach := max(each.reach for each in tallies)) <= tallies[0].bound:
        yield (
            f"the reference's actions varied by {reach:.3g} at most, so a constant action would "
            "meet this `max`. Lower it, or check that the reference is not always clipped."
        )
    has_memory = _remembers(victim.shipped) or _remembers(reference.shipped)
    if has_memory and all(each.steps == 1 for each in records):
        yield "every episode ended after one step, so the two memories were never compared."


def judge_parity(parity: Parity, victim: Runner, reference: Runner) -> Finding[ParityDetails]:
    file = shown(parity.reference)
    _require_same_task(victim, reference, file)
    tallies, records = _play(parity, victim, reference)
    near = tallies[:-1]  # that actions vary on stretched observations shows nothing of the task
    worst = max(tallies, key=lambda each: each.size)
    first = next((each.first for each in tallies if each.first), None)
    details = ParityDetails(
        steps=sum(tally.steps for tally in near),
        first=first,
        largest=worst.largest,
        by_condition={each.condition: each.size for each in tallies},
    )
    if first:
        verdict, notes = Verdict.FAIL, [f"the victim first differs from {file} at {first}."]
        if victim.loaded.spec.replaces:
            notes.append("a candidate replaces the victim's checkpoint, and not the reference's.")
    elif notes := list(_doubts(victim, reference, near, records)):
        verdict = Verdict.UNRELIABLE
    else:
        verdict = Verdict.PASS
        notes = ["parity is exact for the steps that were compared, and bounds no others."]
    if parity.max is None and verdict != Verdict.UNRELIABLE:
        verdict = Verdict.INCONCLUSIVE
    return Finding(
        verdict,
        Interval(worst.size, worst.size, worst.size),
        len(records),
        details,
        (*notes, *(f"of the reference: {each}" for each in reference.loaded.spec.notes)),
        env_steps=sum(each.steps for each in records),
    )
