"""Tasks with any spaces, small policies for them, and the library's own loop to compare with."""

import copy
from collections import OrderedDict

import gymnasium
import numpy as np
import yaml
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from robustgate import Gate
from robustgate.policy.choices import sizes_of
from tests.inside import runner_of

VECTOR = spaces.Box(-2, 4, (3,))
SEES = {
    "vector": VECTOR,
    "image": spaces.Box(0, 255, (4, 5, 1), np.uint8),
    "goal": spaces.Dict(goal=spaces.Box(-1, 1, (2,)), observation=VECTOR),
    "room": spaces.Discrete(5),
    "floor": spaces.Discrete(5, start=1),
    "rooms": spaces.MultiDiscrete([3, 4]),
    "switches": spaces.MultiBinary([2, 3]),
    "mixed": spaces.Dict(
        gear=spaces.Discrete(4),
        lamps=spaces.MultiBinary(2),
        place=spaces.MultiDiscrete([2, 3]),
        speed=VECTOR,
    ),
}
ACTS = {
    "box": spaces.Box(-3, 5, (2,)),
    "one": spaces.Discrete(4),
    "many": spaces.MultiDiscrete([3, 4]),
    "signed": spaces.MultiDiscrete([3, 3], start=[-1, 2]),
    "bits": spaces.MultiBinary(4),
}
ENV = "Anything-v0"


class Anything(gymnasium.Env):
    """Pays the sum of the action, times `pay`. A game of three lives, for the Atari wrappers."""

    def __init__(self, sees="vector", acts="box", pay=1.0):
        self.source, self.observation_space = copy.deepcopy(SEES[sees]), copy.deepcopy(SEES[sees])
        self.action_space, self.pay, self.ale = ACTS[acts], pay, self

    def lives(self):
        return 3 - self.steps // 4

    def get_action_meanings(self):
        return ["NOOP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.source.seed(seed)
        self.steps = 0
        return self.source.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.source.sample(), self.pay * float(np.sum(action)), False, False, {}


class Ruled(Anything):
    """Every third choice is forbidden, a different one at each step."""

    def action_masks(self):
        sizes = sizes_of(self.action_space)
        return np.concatenate([(np.arange(size) + self.steps) % 3 > 0 for size in sizes])

    def step(self, action):
        assert ((np.ravel(action) + self.steps) % 3 > 0).all(), "a forbidden action"
        return super().step(action)


if ENV not in gymnasium.registry:
    gymnasium.register(ENV, Anything, max_episode_steps=12, disable_env_checker=True)
    gymnasium.register("Ruled-v0", Ruled, max_episode_steps=12, disable_env_checker=True)
    gymnasium.register("Endless-v0", Anything, disable_env_checker=True)


def vectorised(wrap=lambda env: env, env_id=ENV, **kwargs):
    return DummyVecEnv([lambda: wrap(gymnasium.make(env_id, **kwargs))])


def policy_for(env, algorithm=PPO, kind=None, policy=None, **settings):
    is_dict = isinstance(env.observation_space, spaces.Dict)
    kind = kind or ("MultiInputPolicy" if is_dict else "MlpPolicy")
    policy = {"net_arch": [8]} if policy is None else policy
    model = algorithm(kind, env, seed=0, device="cpu", policy_kwargs=policy, **settings)
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.5)
    return model


def their_return(model, env, masked=False):
    """The mean over the gate's first two episodes."""
    total = 0.0
    for seed in (0, 1):
        env.seed(seed)
        seen, over = env.reset(), [False]
        while not over[0]:
            masks = {"action_masks": get_action_masks(env)} if masked else {}
            seen, reward, over, _ = env.step(model.predict(seen, deterministic=True, **masks)[0])
            total += reward[0]
    return total / 2


def sb3(checkpoint, env_id=ENV, **env):
    return {"format": "sb3", "checkpoint": str(checkpoint), "env": {"id": env_id, **env}}


def our_return(victim):
    return Gate(victim, episodes=2, device="cpu").clean_return().measure().value


def subject_of(victim):
    return runner_of(Gate(victim, device="cpu")).loaded


def write_settings(path, **settings):
    """As the zoo does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.dump(OrderedDict(settings)))


def zoo_run(folder, model, **config):
    write_settings(folder / ENV / "config.yml", **config)
    model.save(folder / f"{ENV}.zip")
    return sb3(folder)
