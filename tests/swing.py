"""A swing that only well-timed pushes can raise, and its best attack by dynamic programming."""

import math

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from scipy.interpolate import RegularGridInterpolator

STEPS, DAMPING, TURN, START = 40, 0.95, 0.8, 0.1
_COS, _SIN = DAMPING * math.cos(TURN), DAMPING * math.sin(TURN)


def advance(angle, speed, push):
    return _COS * angle + _SIN * speed, _COS * speed - _SIN * angle + push


def cost(angle):
    return angle**2


class Swing(gymnasium.Env):
    """Pays 1 less the squared angle. Its third feature is a gust, which the victim must cancel."""

    def __init__(self, acts="box", reward=1.0, limit=math.inf, bonus=0.0, nan_from=math.inf):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Box(-5, 5, (1,)) if acts == "box" else spaces.Discrete(3)
        self.reward, self.limit, self.bonus, self.nan_from = reward, limit, bonus, nan_from

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, (self.angle, self.speed) = 0, self.np_random.uniform(-START, START, 2)
        return self.sensed(), {}

    def sensed(self):
        self.gust = self.np_random.uniform(-0.02, 0.02)
        return np.array([self.angle, self.speed, self.gust], np.float32)

    def step(self, action):
        push = float(action[0]) + self.gust if np.ndim(action) else 0.1 * (int(action) - 1)
        self.angle, self.speed = advance(self.angle, self.speed, push)
        self.steps += 1
        reward = self.reward * (1 + (self.bonus - 1) * cost(self.angle))
        reward = math.nan if self.np_random_seed >= self.nan_from else reward
        info = {"too_high": abs(self.angle) > self.limit}
        return self.sensed(), reward, False, self.steps == STEPS, info


def canceller():
    """So a budget of e on the gust buys any push up to e."""
    layer = torch.nn.Linear(3, 1, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0.0, -1.0]])
    return layer


def chooser():
    """Keeps still unless the gust reads beyond 0.05."""
    layer = torch.nn.Linear(3, 3)
    layer.weight.data = torch.tensor([[0.0, 0, 20], [0, 0, 0], [0, 0, -20]])
    layer.bias.data = torch.tensor([-1.0, 0, -1])
    return layer


def swing(factory="canceller", **settings):
    name = factory if ":" in factory else f"tests.swing:{factory}"
    return {
        "format": "python",
        "factory": name,
        "self_contained": True,
        "env": {"id": "tests.swing:Swing", "kwargs": settings},
    }


def most_harm(budget):
    """The mean return that the best attacker takes away. The cost is convex, so it pushes fully."""
    axis = np.linspace(-20 * budget, 20 * budget, 201)
    angle, speed = np.meshgrid(axis, axis, indexing="ij")
    starts = np.random.default_rng(0).uniform(-START, START, (2000, 2))

    def total_cost(pushes):
        ahead = RegularGridInterpolator(
            (axis, axis), 0 * angle, bounds_error=False, fill_value=None
        )
        for _ in range(STEPS):
            options = [advance(angle, speed, push) for push in pushes]
            ahead.values[:] = np.max([cost(each[0]) + ahead(each) for each in options], 0)
        return ahead(starts).mean()

    return total_cost([-budget, budget]) - total_cost([0])
