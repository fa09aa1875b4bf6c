"""Finds out whether a threat swayed the victim, by asking a twin that is spared the threat."""

from itertools import cycle, islice

import numpy as np
import scipy
import torch
from torch import Tensor

from robustgate.core.noise import Noise
from robustgate.policy.choices import IMPOSSIBLE
from robustgate.policy.controller import Controller, Memory
from robustgate.policy.player import Turn, take_turn
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import take_rows

NEGLIGIBLE, _MAGNIFIED = 1e-4, 100.0
_KEPT_STEPS, _ROUNDS, _ASKED_AT_ONCE, _BY_CHANCE = 16, 32, 8, 1e-4


class CleanTwin:
    """The same controller, spared the threat. It runs only until the two first decide otherwise."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._memory: Memory | None = None
        self.has_parted = False

    def follow(self, clean: Tensor, received: Tensor, turn: Turn) -> None:
        """`turn` is what the real controller made of what it `received`."""
        if self.has_parted or (self._memory is None and received is clean) or not len(turn.awake):
            return
        controller, memory = self._controller, self._memory or turn.memory
        taken, self._memory = take_turn(
            controller, clean, memory, turn.noise, turn.awake, turn.decision
        )
        own = taken.decision
        self.has_parted = _differ(own, turn.decision)
        # A bare choice hides how close it came to changing, so the perturbation is magnified.
        if controller.is_discrete and own.logits is None and not controller.filters:
            magnified = controller.step(clean.lerp(received, _MAGNIFIED), turn.memory, turn.noise)
            self.has_parted |= _differ(own, magnified[0])

    def keep(self, rows: np.ndarray) -> None:
        if not self.has_parted:
            self._memory = take_rows(self._memory, rows)


class NoisyTwin:
    """The twin of a victim that cannot be seeded, whose two answers may differ by chance.

    It keeps a few threatened observations, and asks about them once the episodes are over.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._steps, self._stride = controller, 0, 1
        self._kept: list[tuple[Tensor, Tensor, Memory]] = []

    def follow(self, clean: Tensor, received: Tensor, turn: Turn) -> None:
        if received is clean or not len(rows := (received != clean).any(1).nonzero().cpu().numpy()):
            return
        if self._steps % self._stride == 0:
            memory = turn.memory
            if self._controller.refuse_queries("a twin"):
                memory = self._controller.initial_memory(len(clean))
            self._kept.append(take_rows((clean, received, memory), rows[self._steps % len(rows)]))
        if len(self._kept) > _KEPT_STEPS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._steps += 1

    def keep(self, rows: np.ndarray) -> None:
        pass

    @property
    def has_parted(self) -> bool:
        # A defense may refuse a large change and take a small one.
        return self._is_moved(_MAGNIFIED) or (bool(self._controller.filters) and self._is_moved(1))

    def _is_moved(self, factor: float) -> bool:
        """Run a sign test of whether the threat moves the action further than asking again does."""
        further = nearer = 0
        for kept in islice(cycle(self._kept), _ROUNDS):
            clean, received, memory = take_rows(kept, np.zeros(_ASKED_AT_ONCE, int))
            sensors, like = self._controller.sensors, clean.new_tensor
            low, high = like(sensors.low).minimum(received), like(sensors.high).maximum(received)
            magnified = clean.lerp(received, factor).clamp(low, high)
            magnified = magnified.where(like(sensors.is_sensed).bool(), received)
            own, again, moved = (self._decided(x, memory) for x in (clean, clean, magnified))
            gain = (moved - own).norm(dim=1) - (again - own).norm(dim=1)
            least = NEGLIGIBLE * own.abs().max().clamp(min=0.1)
            further += int((gain > least).sum())
            nearer += int((gain < -least).sum())
            if scipy.special.bdtr(nearer, further + nearer, 0.5) < _BY_CHANCE:
                return True
        return False

    def _decided(self, rows: Tensor, memory: Memory) -> Tensor:
        controller = self._controller
        noise = Noise.from_seeds(range(len(rows)), controller.device)
        perceived = controller.perceive(rows, memory, noise)
        if controller.planner:
            return controller.choose(perceived, noise)[0].action.flatten(1)
        return controller.plan(perceived, rows, noise).action.float().reshape(len(rows), -1)


def _preferences(logits: Tensor) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).where(logits > IMPOSSIBLE / 2, 0)


def _differ(first: Decision, second: Decision) -> bool:
    pairs = [(first.action.float(), second.action.float())]
    if first.mean is not None and second.mean is not None:
        pairs.append((first.mean, second.mean))
    if first.logits is not None and second.logits is not None:
        pairs.append((_preferences(first.logits), _preferences(second.logits)))
    gaps = [(one - other).abs().max() > NEGLIGIBLE * one.abs().max() for one, other in pairs]
    return bool(torch.stack(gaps).any())
