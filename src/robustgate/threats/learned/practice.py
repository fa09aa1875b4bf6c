"""The director at practice: it explores, is paid for what the victim loses, and learns."""

import math

import numpy as np
import torch
from torch import Tensor

from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.settings import SuccessRule
from robustgate.policy.controller import Timestep
from robustgate.threats.base import Feedback
from robustgate.threats.goal import Goal
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.ppo import Experience, Learner
from robustgate.threats.learned.state import DISCOUNT, Training
from robustgate.threats.learned.steering import Pilot, Steering

_PERSISTENCE = 0.5
"""Of exploration from one step to the next. A robust victim shrugs off white noise."""
_RECENT = 64
_GUIDE_SHARE = 0.2
"""What a guide pays over the discount's horizon, where the score has a range of 1."""


class Practice(Pilot):
    def __init__(
        self,
        steering: Steering,
        director: Director,
        training: Training,
        goal: Goal,
        success: SuccessRule,
        batch_size: int,
    ) -> None:
        super().__init__(steering, director, training)
        self._goal, self._success, self._batch_size = goal, success, batch_size
        self._experience, self._learner = Experience(), Learner(director)
        spread = abs(np.mean(training.clean) - np.mean(training.random))
        reward = training.reward_size / (1 - DISCOUNT)
        self._unit = float(1 if goal.is_rate else reward if goal.is_return else spread) or 1.0

    def begin(self, episodes: int) -> None:
        self._experience.begin(episodes)
        self._scores = np.full(episodes, self._goal.so_far(EpisodeStats(0), self._success, 0.0))
        self._strangeness, self.ended = np.zeros(episodes), np.zeros(episodes, bool)
        self._margins = np.ones(episodes)
        self._draws: Tensor | None = None

    @property
    def boost(self) -> float:
        return self.training.boost

    def aims(self, timestep: Timestep) -> Tensor:
        features = self.steering.features(timestep, self.training)
        episodes, fresh = timestep.episodes, timestep.noise.fork("aim").normal(*self.director.shape)
        if self._draws is None:
            self._draws = fresh.new_zeros(len(self._scores), *fresh.shape[1:])
        draws = _PERSISTENCE * self._draws[episodes] + math.sqrt(1 - _PERSISTENCE**2) * fresh
        self._draws[episodes] = draws
        aims = self.director.aim(features, draws)
        self._experience.decide(episodes, features, aims, self._if_nothing_happens(timestep.step))
        if self.training.guide == "novelty":
            distances = self.director.seen(features)[:, :-2].square().mean(1)
            self._strangeness[episodes] = torch.log1p(distances).cpu().numpy()
        return aims

    def _if_nothing_happens(self, step: int) -> float:
        """The director's value, were the rest of the episode a clean one."""
        left = max(self.training.horizon - step, 0) * (
            self._goal.is_return and self._goal.tail == 1
        )
        return -self.training.pace / self._unit * (1 - DISCOUNT**left) / (1 - DISCOUNT)

    def _guidance(self, feedback: Feedback) -> np.ndarray:
        """A weak, dense reward, to lead the director to where a rare score can change."""
        training = self.training
        if self.training.guide == "novelty":
            return self._strangeness[feedback.episodes]
        sign = {"less reward": -1, "more reward": 1}.get(training.guide, 0)
        return sign * (feedback.rewards / (training.reward_size or 1)).clip(-3, 3)

    def _margin_lost(self, feedback: Feedback) -> np.ndarray | float:
        """Falls are rare, and every step towards one shows in the margin."""
        if (margin := self.training.margin) is None:
            return 0.0
        before = self._margins[feedback.episodes]
        self._margins[feedback.episodes] = list(map(margin.now, feedback.stats))
        return before - self._margins[feedback.episodes]

    def _into_the_tail(self, scores: np.ndarray, going: np.ndarray) -> np.ndarray:
        """How far below the tail's edge an episode ends, after Rockafellar and Uryasev."""
        recent = self.training.recent or self.training.clean
        if going.all():
            return np.zeros(len(scores))
        self.training.recent = [*recent, *scores[~going].tolist()][-_RECENT:]
        return (np.quantile(recent, self._goal.tail) - scores).clip(min=0) * ~going

    def learn(self, feedback: Feedback) -> None:
        training, episodes = self.training, feedback.episodes
        before = self._scores[episodes]
        pairs = zip(feedback.stats, before, strict=True)
        now = np.array([self._goal.so_far(stats, self._success, last) for stats, last in pairs])
        self._scores[episodes], self.ended[episodes] = now, ~feedback.going
        guidance = _GUIDE_SHARE * (1 - DISCOUNT) * self._guidance(feedback)
        guidance = guidance + self._margin_lost(feedback)
        lost = before - now if self._goal.tail == 1 else self._into_the_tail(now, feedback.going)
        self._experience.gain(episodes, lost / self._unit + guidance, feedback.going)
        training.steps += len(episodes)
        training.has_signal |= bool(feedback.rewards.any() or (before != now).any())
        training.has_harmed |= bool((now[~feedback.going] < min(training.clean)).any())
        if len(self._experience) >= self._batch_size:
            self.update()

    def update(self) -> None:
        if len(self._experience):
            shuffle = np.random.default_rng(self.training.updates)
            self._learner.update(self._experience.take(), shuffle)
            self.training.updates += 1
