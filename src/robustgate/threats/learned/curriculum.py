"""Helps for a director that does little harm yet, and so has little to learn from."""

import math
from collections.abc import Sequence

import numpy as np

from robustgate.threats.goal import Goal
from robustgate.threats.learned.state import Training

FIRST_BOOST, _MOST_BOOST = 2.0, 8.0
_WANTED_HARM, _RISE, _FALL = 0.8, 1.5, 0.6
_WANTED_WITH_A_MARGIN = 0.5
"""A margin teaches without falls, and far above the true force any direction fells a robot."""
_BOOST_FADES = (0.3, 0.8)
"""The shares of training between which the most that it may be falls to 1."""


def next_boost(training: Training, goal: Goal, scores: Sequence[float], progress: float) -> float:
    """It practises with whatever budget lets it do much harm, which shrinks as it improves.

    At the true budget, exploration's own noise keeps a smooth walker from ever falling, and PPO
    settles for slowing it down a little.
    """
    clean = float(np.mean(training.clean))
    above_random = abs(clean - float(np.mean(training.random)))
    span = clean if goal.is_rate else min(above_random, abs(clean) or above_random)
    harm = np.clip((clean - np.mean(goal.counted(scores))) / (span or 1), 0, 1)
    change = (_WANTED_HARM - harm) * (_RISE if harm < _WANTED_HARM else _FALL)
    if training.margin:
        change = (_WANTED_WITH_A_MARGIN - harm) * _FALL
    most = _MOST_BOOST ** np.interp(progress, _BOOST_FADES, (training.may_boost, 0))
    return float(np.clip(training.boost * math.exp(change), 1, most))


def guide_for(training: Training, goal: Goal) -> str:
    """The weak second reward. It can be a trap, so each is tried until one leads to harm."""
    done = len(training.curve) - 1
    if training.margin:
        return ""
    if training.is_reward_flat:
        return "novelty"
    if goal.is_return:
        return ""
    if training.has_harmed:
        return training.guide
    return "less reward" if done < 3 else "novelty" if done < 7 else "more reward"
