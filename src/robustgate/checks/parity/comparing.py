"""Feeds two controllers the observations of a rollout, and keeps count of how they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustgate.checks.parity.details import Difference
from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.evaluation.rollout import Step
from robustgate.policy.controller import Controller, Memory
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import map_tensors, take_rows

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
        decision, perceived = controller.choose(controller.perceive(rows, memory, noise), noise)
        try:
            sent = controller.for_environment(decision).reshape(len(rows), -1).astype(float)
        except GateError as error:
            raise GateError(f"{error} at step {index}".replace("the victim", self._role)) from None
        memory, going = controller.commit(perceived, decision.action), np.flatnonzero(step.going)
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
