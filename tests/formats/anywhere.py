"""Runs a checkpoint on random observations of any space, beside the network that it came from."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from robustgate import Gate
from robustgate.formats.load import load_victim
from robustgate.formats.reading import read_any_victim
from tests.inside import runner_of
from tests.threats.watching import watch

IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
SEEN = {
    "vector": spaces.Box(2, 6, (3,)),
    "image": IMAGE,
    "grid": spaces.Box(0, 9, (8, 8, 3), np.uint8),
    "counts": spaces.Box(0, 9, (3,), np.int64),
    "category": spaces.Discrete(5),
    "dict": spaces.Dict(goal=spaces.Box(-1, 1, (3,)), position=spaces.Box(2, 6, (3,))),
    "both": spaces.Dict(camera=IMAGE, mode=spaces.Discrete(5)),
}
ACTS = {
    "wide": spaces.Box(-4, 10, (2,)),
    "unit": spaces.Box(-1, 1, (2,)),
    "two": spaces.Discrete(2),
    "offset": spaces.Discrete(2, start=-1),
    "bits": spaces.MultiBinary(2),
}


class Anywhere(gymnasium.Env):
    def __init__(self, sees="vector", acts="wide", length=4):
        self.observation_space, self.action_space, self.length = SEEN[sees], ACTS[acts], length

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps = seed, 0
        return self._seen(), {}

    def _seen(self):
        self.observation_space.seed(1000 * self.seed + self.steps)
        return self.observation_space.sample()

    def step(self, action):
        self.steps += 1
        reward = float(np.ravel(action) @ (1 + np.arange(np.size(action))))
        return self._seen(), reward, False, self.steps == self.length, {}


def victim(kind, path, sees="vector", acts="wide", **keys):
    env = {"id": f"{__name__}:Anywhere", "kwargs": {"sees": sees, "acts": acts}}
    trust = {"trust": True} if kind.startswith("torch") else {}
    return {"format": kind, "checkpoint": str(path), "env": env, **trust, **keys}


def _batched(seen):
    if isinstance(seen, dict):
        return {key: _batched(each) for key, each in seen.items()}
    return torch.tensor(seen)[None].float()


@torch.no_grad()
def assert_plays_as(spec, policy, begin=lambda: None):
    """`policy` takes a batch of one observation, in the environment's own units."""
    for record in watch(spec, episodes=3).records:
        env, total = Anywhere(**spec["env"]["kwargs"]), 0
        seen = env.reset(seed=record.seed)[0]
        begin()
        for _ in range(env.length):
            seen, reward, *_ = env.step(policy(_batched(seen))[0].numpy())
            total += reward
        np.testing.assert_allclose(record.total_reward, total, rtol=1e-4, atol=1e-4)


def loaded(spec, candidate=None):
    if candidate is None:
        return runner_of(Gate(spec, device="cpu")).loaded
    return load_victim(read_any_victim(spec)[0].with_checkpoint(candidate), torch.device("cpu"))


def stored(spec):
    """As a replay reads it."""
    return loaded(spec).spec.model_dump(mode="json")
