"""A controller at play in a batch of episodes, with all that it carries from step to step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from robustgate.core.noise import Noise
from robustgate.policy.controller import Controller, Memory
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import take_rows


class Turn(NamedTuple):
    """What a player decided at one step, and from what."""

    memory: Memory
    noise: Noise
    decision: Decision


class Player:
    def __init__(self, controller: Controller, seeds: Sequence[int]) -> None:
        self.controller, self.memory = controller, controller.initial_memory(len(seeds))
        self.last_turn: Turn | None = None
        self._noise, self._steps = Noise.from_seeds(seeds, controller.device), 0

    def select_action(self, observations: np.ndarray | Tensor) -> Decision:
        """Decide for the running episodes, and advance the memory by one step."""
        noise, memory = self._noise.fork(self._steps), self.memory
        rows = observations if isinstance(observations, Tensor) else noise.tensor(observations)
        decision, self.memory = self.controller.step(rows, memory, noise)
        self.last_turn, self._steps = Turn(memory, noise, decision), self._steps + 1
        return decision

    def keep(self, going: np.ndarray) -> None:
        """Drop the episodes that have ended."""
        if not going.all():
            rows = np.flatnonzero(going)
            self.memory, self._noise = take_rows(self.memory, rows), self._noise.rows(rows)

    def save(self) -> object:
        """A victim never writes to its state, so no copy is needed."""
        return self.memory, self._noise, self._steps

    def restore(self, saved: object) -> None:
        assert isinstance(saved, tuple)
        self.memory, self._noise, self._steps = saved
