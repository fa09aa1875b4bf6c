"""Plays the reference's episodes, and compares the victim's answers to the same observations.

The comparison is never cached: it depends on two victims, and a cached block names one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustgate.checks.base import Finding
from robustgate.checks.parity.details import Difference, ParityDetails
from robustgate.core.errors import GateError, at
from robustgate.core.noise import Noise
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.evaluation.blocks import largest_block
from robustgate.evaluation.open_loop import play_again
from robustgate.evaluation.records import CLEAN, Condition, EpisodeRecord
from robustgate.evaluation.rollout import Step
from robustgate.evaluation.runner import Runner
from robustgate.formats.load import LoadedVictim
from robustgate.policy.controller import Controller, Memory
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import map_tensors, take_rows
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import Interval
from robustgate.threats.base import THREATS
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Temporal

_MOST_DOUBLINGS, _FIRST_DRAWS = 7, 16


class Actions(NamedTuple):
    """A flat row for each episode."""

    sent: np.ndarray
    unclipped: np.ndarray


class Follower:
    """A controller that sees each step and has its own memory, but moves nothing."""

    def __init__(self, controller: Controller, role: str) -> None:
        self.controller, self._role = controller, role
        self._memories: dict[bytes, Memory] = {}
        """By the episodes that are still running, since a rollout may have two lanes."""

    def _memory(self, step: Step) -> Memory:
        if step.timestep.step:
            return self._memories[step.timestep.episodes.tobytes()]
        return self.controller.initial_memory(len(step.stats))

    def would_send(self, step: Step, rows: Tensor, noise: Noise) -> np.ndarray:
        """Returns the actions for other observations at this step, and remembers nothing."""
        controller, memory = self.controller, map_tensors(torch.clone, self._memory(step))
        decision, _ = controller.choose(controller.perceive(rows.clone(), memory, noise), noise)
        outputs = [x for x in (decision.action, decision.logits, decision.mean) if x is not None]
        finite = torch.cat([x.reshape(len(rows), -1).isfinite() for x in outputs], 1).all(1)
        sent = controller.for_environment(Decision(decision.action.nan_to_num()))
        return np.where(finite.cpu().numpy()[:, None], sent.reshape(len(rows), -1), np.nan)

    def __call__(self, step: Step, rows: Tensor, noise: Noise) -> Actions:
        controller, episodes, index = self.controller, step.timestep.episodes, step.timestep.step
        memory = self._memory(step)
        self._memories.pop(episodes.tobytes(), None)
        decision, memory = controller.step(rows, memory, noise)
        try:
            sent = controller.for_environment(decision, self._role)
        except GateError as error:
            raise GateError(f"{error} at step {index}") from None
        sent = sent.reshape(len(rows), -1).astype(float)
        going = np.flatnonzero(step.going)
        if len(going):
            self._memories[episodes[going].tobytes()] = take_rows(memory, going)
        if decision.mean is None or controller.is_discrete:
            return Actions(sent, sent)
        return Actions(sent, decision.mean.float().cpu().numpy().reshape(sent.shape).astype(float))


@dataclass
class Tally:
    """Of one condition."""

    condition: str
    bound: float
    names: Sequence[str]
    is_discrete: bool
    steps: int = 0
    size: float = 0.0
    first: Difference | None = None
    largest: Difference | None = None
    hidden: Difference | None = None
    """The first that is over the bound before both were clipped to one value."""
    extremes: list[np.ndarray] = field(default_factory=list)
    """The reference's lowest and highest value of each action."""

    def add(self, step: Step, ours: Actions, theirs: Actions, scales: Any = 1.0) -> None:
        """Each row's difference in continuous actions is divided by its scale."""

        def at(where: np.ndarray, kind: int = 0) -> Difference:
            row, action = map(int, np.argwhere(where)[0])
            return Difference(
                condition=self.condition,
                seed=step.stats[row].seed,
                step=step.timestep.step,
                action=action,
                name=self.names[action] if self.names else "",
                victim=ours[kind][row, action],
                reference=theirs[kind][row, action],
            )

        gaps = self._gaps(ours.sent, theirs.sent) / (1.0 if self.is_discrete else scales)
        is_earliest = self.first is None or step.timestep.step < self.first.step
        if is_earliest and (gaps > self.bound).any():
            self.first = at(gaps > self.bound)
        if gaps.max() > self.size:
            self.size, self.largest = float(gaps.max()), at(gaps == gaps.max())
        # An export that clips for itself has nothing from before its clip to compare.
        clipped = (ours.sent != ours.unclipped) & (theirs.sent != theirs.unclipped)
        hidden = clipped & ~np.isclose(ours.unclipped, theirs.unclipped, 1e-5, self.bound)
        if self.hidden is None and hidden.any():
            self.hidden = at(hidden, kind=1)
        seen = np.vstack([theirs.sent, *self.extremes])
        self.steps, self.extremes = self.steps + len(gaps), [seen.min(0), seen.max(0)]

    def _gaps(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Choices have no order, so any two that differ are 1 apart."""
        return (ours != theirs).astype(float) if self.is_discrete else np.abs(ours - theirs)

    @property
    def reach(self) -> float:
        """The most that any of the reference's actions varied."""
        return float(self._gaps(*self.extremes).max())


class Comparison:
    """A watcher. With a `jitter`, each feature is moved by up to that before both see it."""

    def __init__(
        self,
        victim: Controller,
        reference: Controller,
        tally: Tally,
        jitter: np.ndarray | None = None,
    ) -> None:
        self._sides = Follower(victim, "the victim"), Follower(reference, "the reference")
        self._tally, self._jitter, self._sensors = tally, jitter, reference.sensors

    def __call__(self, step: Step) -> None:
        rows, seeds = step.received, [each.seed for each in step.stats]
        noise = Noise.from_seeds(seeds, rows.device).fork(step.timestep.step)
        if self._jitter is not None:
            draws = 2 * noise.fork("jitter").uniform(rows.shape[1]) - 1
            rows = self._moved(rows, draws * rows.new_tensor(self._jitter))
        self._tally.add(step, *(side(step, rows.clone(), noise) for side in self._sides))

    def _moved(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Stays within the bounds that the environment declares."""
        low, high = map(rows.new_tensor, (self._sensors.low, self._sensors.high))
        return (rows + offsets).clamp(torch.minimum(low, rows), torch.maximum(high, rows))


class StretchedComparison(Comparison):
    """Also asks both victims, at each step, about observations far from the one that came.

    A clip, or a normaliser's limit, acts only out there. Neither memory takes those observations
    in, since a recurrent network could amplify their rounding without limit.
    """

    def __init__(
        self, victim: Controller, reference: Controller, near: Tally, far: Tally, units: np.ndarray
    ) -> None:
        super().__init__(victim, reference, near)
        self._far, self._units = far, units

    def __call__(self, step: Step) -> None:
        seeds, index = [stats.seed for stats in step.stats], step.timestep.step
        noise = Noise.from_seeds(seeds, step.received.device).fork(index)
        # Short episodes have few steps to try, so the first steps get several draws.
        for draw in range(max(1, _FIRST_DRAWS // (index + 1)) if self._units.any() else 0):
            self._compare(step, *self._stretched(step.received, noise.fork(f"far {draw}")), noise)
        super().__call__(step)

    def _stretched(self, rows: Tensor, noise: Noise) -> tuple[Tensor, np.ndarray]:
        """Moves from one feature to all of them, since many at once may saturate every action.

        Rounding errors grow with the input, so it also returns by how many units each row moved.
        """
        units, count = rows.new_tensor(self._units), int(np.count_nonzero(self._units))
        tickets = noise.uniform(rows.shape[1]).where(units > 0, 2)
        is_picked = tickets <= torch.maximum(count ** -noise.uniform(1), tickets.amin(1, True))
        signs = (noise.uniform(rows.shape[1]) - 0.5).sign()
        sizes = signs * 2 ** (_MOST_DOUBLINGS * noise.uniform(1))
        moved = self._moved(rows, is_picked * sizes * units)
        scales = ((moved - rows).abs() / units.where(units > 0, 1)).amax(1, True).clamp(min=1)
        return moved, scales.cpu().numpy()

    def _compare(self, step: Step, rows: Tensor, scales: np.ndarray, noise: Noise) -> None:
        """Where the reference has no answer, there is nothing for the victim to match."""
        victim, reference = self._sides
        try:
            theirs = reference.would_send(step, rows, noise)
        except Exception:  # it may check its input, and raise any kind
            return
        ours, is_answered = victim.would_send(step, rows, noise), np.isfinite(theirs)
        if not np.isfinite(ours[is_answered]).all():
            raise GateError(
                f"the victim gave NaN or infinity at step {step.timestep.step}, on a stretched "
                "observation for which the reference has an action"
            )
        ours, theirs = (np.where(is_answered, sent, 0.0) for sent in (ours, theirs))
        self._far.add(step, Actions(ours, ours), Actions(theirs, theirs), scales)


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
    victim: Runner, reference: Runner, episodes: int, bound: float | None
) -> tuple[list[Tally], list[EpisodeRecord]]:
    """In two blocks at least, so that what an episode leaves behind meets a later one."""
    ours, theirs, spreads = victim.shipped, reference.shipped, _spreads(reference)
    names = reference.loaded.environment.simulator.action_names
    clean, noisy, jittered, stretched = tallies = [
        Tally(condition, bound or 0.0, names, theirs.is_discrete)
        for condition in ("clean", "noisy", "jittered", "stretched")
    ]
    watchers: dict[Condition, list[Comparison]] = {
        CLEAN: [
            StretchedComparison(ours, theirs, clean, stretched, spreads / _SHARE_OF_DEVIATION),
            Comparison(ours, theirs, jittered, spreads),
        ],
        _noisy(spreads): [Comparison(ours, theirs, noisy)],
    }
    size = min(-(-episodes // 2), *(largest_block(x.loaded) for x in (victim, reference)))
    records, quiet = [], reference.quietly()
    for condition, watching in watchers.items():
        victim.announce(f"{'noisy' if condition.threat else 'clean'} episodes of the reference")
        for start in range(0, episodes, size):
            records += quiet.watch(condition, range(episodes)[start:][:size], *watching)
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
    if hidden := next((tally.hidden for tally in tallies if tally.hidden), None):
        yield f"clipping hides a difference between the two. Before it, at {hidden}."
    if (reach := max(tally.reach for tally in tallies)) <= tallies[0].bound:
        yield (
            f"the reference's actions varied by {reach:.3g} at most, so a constant action would "
            "meet this `max`. Lower it, or check that the reference is not always clipped."
        )
    has_memory = _remembers(victim.shipped) or _remembers(reference.shipped)
    if has_memory and all(record.steps == 1 for record in records):
        yield "every episode ended after one step, so the two memories were never compared."


def judge_parity(
    victim: Runner, reference: Runner, file: str, episodes: int, bound: float | None
) -> Finding[ParityDetails]:
    _require_same_task(victim, reference, file)
    tallies, records = _play(victim, reference, episodes, bound)
    near = tallies[:-1]  # that actions vary on stretched observations shows nothing of the task
    worst = max(tallies, key=lambda each: each.size)
    first = next((tally.first for tally in tallies if tally.first), None)
    details = ParityDetails(
        steps=sum(tally.steps for tally in near),
        first=first,
        largest=worst.largest,
        by_condition={tally.condition: tally.size for tally in tallies},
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
    if bound is None and verdict != Verdict.UNRELIABLE:
        verdict = Verdict.INCONCLUSIVE
    return Finding(
        verdict,
        Interval(worst.size, worst.size, worst.size),
        len(records),
        details,
        (*notes, *(f"of the reference: {each}" for each in reference.loaded.spec.notes)),
        env_steps=sum(record.steps for record in records),
    )
