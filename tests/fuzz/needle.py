"""A task that fails in a ball of known volume, inside an envelope of four faults."""

import math

import gymnasium
import numpy as np
import torch

from robustgate import Gate

RADIUS = (2e-3 / math.pi**2) ** 0.25
"""Of a ball in four dimensions with a volume of one thousandth."""
HOLDS = {
    "check": "violation_rate",
    "violation": {"signal": "gap", "below": RADIUS},
    "max": 0.1,
    "reason": "the failing region is planted",
}


class Needle(gymnasium.Env):
    """One step, which says how near the action came to a centre that varies a little."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-2, 2, (4,))

    def __init__(self, centre, clearance=0.0, slope=1.0, noise=0.005):
        self.centre, self.clearance, self.slope, self.noise = centre, clearance, slope, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        gap = self.slope * np.linalg.norm(action - self.centre) + self.clearance
        gap += self.noise * self.np_random.uniform(-1, 1)
        return np.zeros(1, np.float32), 1 + float(action.sum()), False, True, {"gap": float(gap)}


class Idle(torch.nn.Module):
    def forward(self, observation):
        return observation.repeat(1, 4) * 1e-4


def first(actions, severity, noise):
    return actions + severity * np.eye(4)[0]


def second(actions, severity, noise):
    return actions + severity * np.eye(4)[1]


def third(actions, severity, noise):
    return actions + severity * np.eye(4)[2]


def fourth(actions, severity, noise):
    return actions + severity * np.eye(4)[3]


FAULTS = {
    f"{__name__}:{fault.__name__}": {"max": 1, "kind": "action_fault"}
    for fault in (first, second, third, fourth)
}


def needle(seed=0, centre=None, sampling=None, **task):
    """By default the ball lies wholly inside the envelope, at a place that the seed decides."""
    centre = centre or np.random.default_rng(seed).uniform(0.15, 0.85, 4).tolist()
    env = {"id": f"{__name__}:Needle", "kwargs": {"centre": centre, **task}}
    victim = {"format": "python", "factory": f"{__name__}:Idle", "env": env}
    return Gate(victim, seed=seed, **sampling or {})


def verdict_of(gate, check="fuzz", **keys):
    return gate._judge(*getattr(gate, check)(**keys)._cases(bounded=True))
