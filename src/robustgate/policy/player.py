"""A controller at play in a batch of episodes, with all that it carries from step to step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.policy.controller import BeliefState, Controller, Memory
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import take_rows, with_rows


class Turn(NamedTuple):
    """What a player decided at one step, and from what."""

    memory: Memory
    noise: Noise
    decision: Decision
    controller: Controller
    rows: Tensor
    awake: np.ndarray
    """The rows that were not paused. The others repeat their last decision."""
    perceived: BeliefState | None
    """Of the rows that were awake."""


def take_turn(
    controller: Controller,
    rows: Tensor,
    memory: Memory,
    noise: Noise,
    awake: np.ndarray,
    last: Decision | None,
) -> tuple[Turn, Memory]:
    """Step the rows that are `awake`. The others keep their memory and their `last` decision."""
    if not len(awake):
        assert last is not None
        return Turn(memory, noise, last, controller, rows, awake, None), memory
    is_whole = len(awake) == len(rows)
    own_rows, own_memory = (rows, memory) if is_whole else take_rows((rows, memory), awake)
    own_noise = noise if is_whole else noise.rows(awake)
    decision, after, perceived = controller.deliberate(own_rows, own_memory, own_noise)
    if not is_whole:
        decision, after = with_rows((last, memory), awake, (decision, after))
    return Turn(memory, noise, decision, controller, rows, awake, perceived), after


class Player:
    def __init__(self, controller: Controller, seeds: Sequence[int]) -> None:
        self.controller, self.memory = controller, controller.initial_memory(len(seeds))
        self.last_turn: Turn | None = None
        self.paused: np.ndarray | None = None
        """The rows whose clock stands at the next step: the victim is not called for them."""
        self._decision: Decision | None = None
        self._noise, self._steps = Noise.from_seeds(seeds, controller.device), 0
        self._acting = self._connected()

    def _connected(self) -> Controller:
        """Return the controller that takes the real steps, which no attack is ever given."""
        controller = self.controller
        if not controller.capabilities.is_remote:
            return controller
        return replace(controller, victim=controller.victim.open_episodes(len(self._noise)))

    def close(self) -> None:
        """End the episodes that a remote victim still holds."""
        if self.controller.capabilities.is_remote:
            self._acting.victim.keep(None)

    def select_action(self, observations: np.ndarray | Tensor) -> Decision:
        """Decide for the running episodes, and advance the memory by one step."""
        noise, memory = self._noise.fork(self._steps), self.memory
        rows = observations if isinstance(observations, Tensor) else noise.tensor(observations)
        awake = np.arange(len(rows)) if self.paused is None else np.flatnonzero(~self.paused)
        turn, self.memory = take_turn(self._acting, rows, memory, noise, awake, self._decision)
        self.last_turn, self._decision, self._steps = turn, turn.decision, self._steps + 1
        return turn.decision

    def keep(self, going: np.ndarray) -> None:
        """Drop the episodes that have ended."""
        if not going.all():
            rows = np.flatnonzero(going)
            self.memory, self._noise = take_rows(self.memory, rows), self._noise.rows(rows)
            self._decision = take_rows(self._decision, rows)
            if self.controller.capabilities.is_remote:
                self._acting.victim.keep(self.memory.state)

    def save(self) -> object:
        """A victim never writes to its state, so no copy is needed."""
        if why := self.controller.refuse_queries("a return to a saved state"):
            raise GateError(why)
        return self.memory, self._noise, self._steps, self._decision

    def restore(self, saved: object) -> None:
        assert isinstance(saved, tuple)
        self.memory, self._noise, self._steps, self._decision = saved
        self.close()
        self._acting = self._connected()
