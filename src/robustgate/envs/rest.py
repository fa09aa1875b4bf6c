"""Finds the action that commands nothing, for a late first command or a controller that idles."""

from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.spaces import Box

from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.simulator import Simulator

_TRIAL_STEPS = 96
_TRIAL_REACH = 0.25  # of the half range, which is gentle enough to end few episodes
_TAKES_TARGETS: WeakKeyDictionary[Simulator, bool] = WeakKeyDictionary()


def rest_action(environment: Environment) -> np.ndarray | None:
    """Return the action that commands nothing, or None if no fixed action does.

    That is the default pose for a robot, and zero for forces, speeds and increments. Discrete
    actions have none, and nor do a team's own absolute targets, where zero is just another place.
    Those tasks rest by holding the victim's first action.
    """
    box = environment.actions
    if environment.simulator.rest_action is not None:
        return environment.simulator.rest_action
    if not isinstance(box, Box):
        return None
    zero = np.zeros(box.shape, box.dtype).clip(box.low, box.high)
    if environment.is_own and environment.simulator not in _TAKES_TARGETS:
        _TAKES_TARGETS[environment.simulator] = _takes_targets(environment, box, zero)
    return None if environment.is_own and _TAKES_TARGETS[environment.simulator] else zero


def _takes_targets(environment: Environment, box: Box, zero: np.ndarray) -> bool:
    """Hold one action until the task settles, and then either keep it or change to zero.

    Under absolute targets, keeping it is much the stiller choice for every feature that it affects.
    Under forces or speeds, some position keeps moving until the action is zero.
    """
    is_bounded = box.bounded_below & box.bounded_above
    low, high = np.where(is_bounded, box.low, zero - 1), np.where(is_bounded, box.high, zero + 1)
    action = (low + (high - low) * (1 + _TRIAL_REACH) / 2).clip(box.low, box.high).astype(box.dtype)
    kept = _observations(environment, [action] * _TRIAL_STEPS)
    change = 7 * (len(kept) - 1) // 8
    zeroed = _observations(environment, [action] * change + [zero] * (len(kept) - 1 - change))
    kept, zeroed = kept[change : len(zeroed)], zeroed[change:]
    is_affected = (kept != zeroed).any(0)
    kept_path, zeroed_path = (np.abs(np.diff(seen, axis=0)).sum(0) for seen in (kept, zeroed))
    return bool(is_affected.any() and (2 * kept_path <= zeroed_path)[is_affected].all())


def _observations(environment: Environment, actions: list[np.ndarray]) -> np.ndarray:
    """Play one episode, and return its first observation and each later one until it ends."""
    with EpisodeBatch(environment, [0]) as batch:
        seen = [batch.observe()[0].astype(float)]
        for action in actions:
            batch.step(action[None].copy())
            if not len(batch):
                break
            seen.append(batch.observe()[0].astype(float))
    return np.array(seen)
