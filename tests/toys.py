"""Small environments and victims whose right answers can be worked out by hand."""

import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Normal

from robustgate import Decision

WEIGHTS = np.array([0.4, -0.3, 0.2, 0.1], np.float32)
"""Their absolute values sum to 1, so an L-inf budget of e moves the best action by e."""

REASON = "Holding still does well on this toy, whose figures are what is being tested."
"""For a test of something else than the control experiments."""


class Track(gymnasium.Env):
    """Each step pays 1 minus the action's distance from WEIGHTS . observation."""

    def __init__(self, length=10, shift=0.0, spread=1.0, fault=None, marker=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = spaces.Box(-2, 2, (1,))
        self.length, self.shift, self.spread = length, shift, np.float32(spread)
        self.fault, self.marker = fault, marker

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.limit = self.length or 3 + (seed or 0) % 5
        if self.marker:
            with Path(self.marker).open("a") as file:
                file.write(f"{seed}\n")
        return self.draw(), {}

    def draw(self):
        self.state = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.state * self.spread

    def step(self, action):
        miss = abs(float(action[0] - WEIGHTS @ self.state))
        self.steps += 1
        observation, reward = self.draw(), 1 - miss + self.shift
        if self.steps == 2:
            observation, reward = self.misbehave(observation, reward)
        info = {"success": miss < 0.05, "far": miss > 0.5}
        return observation, reward, False, self.steps == self.limit, info

    def misbehave(self, observation, reward):
        if self.fault == "die":
            os._exit(1)
        if self.fault == "hang":
            Path(f"{self.marker}.hanging").touch()
            time.sleep(600)
        if self.fault == "hang and swallow" and not Path(f"{self.marker}.hung").exists():
            Path(f"{self.marker}.hung").touch()
            with suppress(Exception):
                time.sleep(600)
        nan = {"observation": (observation * np.nan, reward), "reward": (observation, np.nan)}
        return nan.get(self.fault, (observation, reward))


class Choose(Track):
    """Each step pays 1 for the action 1 if WEIGHTS . observation is positive, and for 0 if not."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.action_space = spaces.Discrete(2)

    def step(self, action):
        right = int(action) == (WEIGHTS @ self.state > 0)
        self.steps += 1
        return self.draw(), float(right), False, self.steps == self.limit, {}


class Script(Track):
    """Plays back rewards and success flags, and shows the step's number."""

    def __init__(self, rewards=(1, 1, 1), flags=(0, 1, 0), terminates=False):
        super().__init__()
        self.rewards, self.flags, self.terminates = rewards, flags, terminates

    def draw(self):
        return np.full(4, self.steps + 1, np.float32)

    def step(self, action):
        reward, flag = self.rewards[self.steps], self.flags[self.steps]
        self.steps += 1
        over = self.steps == len(self.rewards)
        ends = (over and self.terminates, over and not self.terminates)
        return self.draw(), reward, *ends, {"success": flag}


class Screen(Track):
    """Shows random pixels."""

    def __init__(self, shape=(16, 12, 3), **settings):
        super().__init__(**settings)
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)

    def draw(self):
        super().draw()
        return self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)


class Wide(Choose):
    """Shows the right action faintly in each of many features."""

    signs = np.random.default_rng(0).choice([-1, 1], 192).astype(np.float32)

    def __init__(self, **settings):
        super().__init__(**settings)
        self.observation_space = spaces.Box(-1, 1, (192,))

    def draw(self):
        super().draw()
        return 0.02 * np.sign(WEIGHTS @ self.state) * self.signs


class Dial(Track):
    """Shows the step's number, and pays for keeping still."""

    def draw(self):
        self.state = np.zeros(4, np.float32)
        self.shift = 1e-7 * self.np_random.random()  # so that seeds give different episodes
        return np.full(4, self.steps + 1, np.float32)


class Shapes(gymnasium.Env):
    """Random observations of any space, for comparing a loader with the library that trained."""

    def __init__(self, sees="vector", acts="box"):
        image, vector = spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(-2, 2, (5,))
        self.observation_space = {
            "vector": vector,
            "image": image,
            "grid": spaces.Box(0, 10, (5, 5, 3), np.uint8),
            "planes": spaces.Box(0, 255, (1, 36, 40), np.uint8),
            "dict": spaces.Dict(speed=vector, camera=image, angle=spaces.Box(-1, 1, (2,))),
        }[sees]
        choices = {"one": spaces.Discrete(4), "many": spaces.MultiDiscrete([3, 2, 4])}
        self.action_space = choices.get(acts, spaces.Box(-1, 3, (2,)))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps == 6, {}


for toy in (Track, Choose, Script, Screen, Wide, Dial, Shapes):
    if f"{toy.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{toy.__name__}-v0", f"tests.toys:{toy.__name__}")


def linear(checkpoint=None, gain=1.0, bias=0.0):
    layer = nn.Linear(4, 1)
    layer.weight.data = torch.tensor(WEIGHTS)[None] * gain
    layer.bias.data.fill_(float(checkpoint.read_text()) if checkpoint else float(bias))
    return layer


def scores(gain=1.0):
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor(np.stack([-WEIGHTS, WEIGHTS])) * gain
    return layer


class Valued(nn.Module):
    """The best policy for Track, with a value that ignores it and a critic that understands it."""

    def __init__(self):
        super().__init__()
        self.policy = linear()

    def observe(self, observation, state, noise):
        return observation

    def act(self, belief, noise):
        return Decision(self.policy(belief))

    def value(self, belief):
        return belief[:, 3]

    def q(self, belief, action):
        return (self.policy(belief) - action).squeeze(1)


class Counter:
    """Adds to its action any difference between the steps it has counted and those it is told."""

    def initial_state(self, batch):
        return torch.zeros(batch, 1)

    def observe(self, observation, state, noise):
        return observation, state

    def act(self, belief, noise):
        return Decision(belief[1] + 1e-3 * belief[0][:, :1])

    def advance(self, belief, action):
        return belief[1] + 1


def viewer(inputs=16 * 12 * 3):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 1))


class LinearWorld(nn.Module):
    """The best policy for Track, whose latent is the observation and decays by `decay` a step."""

    discount = 0.5

    def __init__(self, decay=0.5, size=1.0, spread=0.0):
        super().__init__()
        self.policy, self.decay, self.size, self.spread = linear(), decay, size, spread

    def observe(self, observation, state, noise):
        return observation + self.spread * noise.normal(4)

    def act(self, belief, noise):
        return Decision(self.policy(belief))

    def latent(self, belief):
        return belief * self.size

    def predict(self, belief, action, noise):
        return self.decay * belief + action + self.spread * noise.normal(4)

    def posterior(self, belief):
        return Normal(belief, 1.0)

    def prior(self, belief):
        return Normal(torch.full_like(belief, 5.0), 1.0)

    def value(self, belief):
        return belief[:, 0]

    def reward(self, belief):
        return -2 * belief[:, 1]


def toy(factory="linear", env="Track", victim=None, **env_kwargs):
    """A victim's mapping. A bare factory name means one in this file."""
    return {
        "format": "python",
        "factory": factory if ":" in factory else f"tests.toys:{factory}",
        "kwargs": victim or {},
        "self_contained": True,
        "env": {"id": f"tests.toys:{env}-v0", "kwargs": env_kwargs},
    }
