"""Gives each episode its own global random generators, for an environment that draws from them.

Episodes run side by side. Without this, one's draws would depend on the others in its batch.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.simulator import Episode, OneCopyEach, Transition

_PROBED_STEPS = 20

_States = tuple[tuple[Any, ...], Any, torch.Tensor]


def _states() -> _States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _restore(states: _States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def next_draws() -> tuple[float, float, float]:
    """Return what the global generators would give next, and leave them as they are."""
    before = _states()
    draws = random.random(), np.random.random(), torch.rand(()).item()
    _restore(before)
    return draws


class _Episode:
    def __init__(self, simulator: OneCopyEach, seed: int) -> None:
        self._own = _states()
        with self._drawing(seed):
            self._episode = simulator.start(seed)

    @contextmanager
    def _drawing(self, seed: int | None = None) -> Iterator[None]:
        outer = _states()
        if seed is None:
            _restore(self._own)
        else:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            self._own = _states()
            _restore(outer)

    def restart(self, seed: int) -> None:
        with self._drawing(seed):
            self._episode.restart(seed)  # type: ignore[attr-defined]

    def step(self, action: Any) -> Transition:
        with self._drawing():
            return self._episode.step(action)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._episode, name)


class _Simulator(OneCopyEach):
    def __init__(self, simulator: OneCopyEach) -> None:
        vars(self).update(vars(simulator), _simulator=simulator)

    def start(self, seed: int) -> Episode:
        return _Episode(self._simulator, seed)  # type: ignore[attr-defined]


def _draws_from_them(environment: Environment) -> bool:
    """In its first steps. One that does so only later is refused for sharing state."""
    before, actions = next_draws(), environment.actions
    actions.seed(0)
    with EpisodeBatch(environment, [0]) as batch:
        for _ in range(_PROBED_STEPS):
            if len(batch):
                batch.step(batch.permitted(np.array([actions.sample()])))
    return next_draws() != before


def with_own_generators(environment: Environment) -> Environment | None:
    """None unless it needs them. A batched simulator cannot have them, and is refused later."""
    simulator = environment.simulator
    if environment.is_own and isinstance(simulator, OneCopyEach) and _draws_from_them(environment):
        return replace(environment, simulator=_Simulator(simulator))
    return None
