"""Small policies on random weights, saved by LeRobot itself, and a task with two cameras."""

import json

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

STATE, GOAL = "observation.state", "observation.environment_state"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
CAMERAS = {TOP: (3, 32, 48), WRIST: (3, 32, 48), STATE: (2,)}
NUMBERS = {STATE: (2,), GOAL: (3,)}
_SMALL = {
    "act": dict(
        dim_model=16,
        n_heads=2,
        dim_feedforward=16,
        n_encoder_layers=1,
        use_vae=False,
        chunk_size=6,
        n_action_steps=4,
    ),
    "diffusion": dict(
        down_dims=(8, 16),
        n_groups=2,
        diffusion_step_embed_dim=8,
        horizon=8,
        n_obs_steps=2,
        n_action_steps=4,
        num_inference_steps=3,
        clip_sample=False,
        num_train_timesteps=10,
    ),
}


class Bench(gymnasium.Env):
    """Its observation is nested as those of LeRobot's environments are."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, cameras=(), size=(32, 48)):
        keys = {"agent_pos": spaces.Box(-9, 9, (2,)), "environment_state": spaces.Box(-9, 9, (3,))}
        if cameras:
            picture = spaces.Box(0, 255, (*size, 3), np.uint8)
            keys["pixels"] = spaces.Dict(dict.fromkeys(cameras, picture))
        self.observation_space, self._cameras, self._size = spaces.Dict(keys), cameras, size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._goal = (self.np_random.uniform(-1, 1, size) for size in (2, 3))
        return self._seen(), {}

    def step(self, action):
        self._place = self._place + 0.1 * np.clip(action, -1, 1)
        distance = float(np.linalg.norm(self._place - self._goal[:2]))
        return self._seen(), np.exp(-distance), False, False, {"is_success": distance < 0.5}

    def _seen(self):
        seen = {"agent_pos": self._place, "environment_state": self._goal}
        seen = {key: numbers.astype(np.float32) for key, numbers in seen.items()}
        if self._cameras:
            seen["pixels"] = {
                name: self.np_random.integers(0, 256, (*self._size, 3), np.uint8)
                for name in self._cameras
            }
        return seen


def bench(steps=10, **kwargs):
    return {"id": f"{__file__}:Bench", "max_steps": steps, "kwargs": kwargs}


def save(folder, kind="act", features=NUMBERS, actions=2, seed=0, run=None, **settings):
    """Write a pretrained_model folder. `run` is the `env` of its train_config.json."""
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import factory

    def feature(name, shape):
        kind = "VISUAL" if len(shape) == 3 else "ENV" if name == GOAL else "STATE"
        return PolicyFeature(FeatureType[kind], shape)

    if kind != "smolvla":
        settings["pretrained_backbone_weights"] = None
    config = factory.make_policy_config(
        kind,
        input_features={name: feature(name, shape) for name, shape in features.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (actions,))},
        device="cpu",
        **_SMALL.get(kind, {}) | settings,
    )
    torch.manual_seed(seed)
    statistics = {}
    for name, shape in (features | {"action": (actions,)}).items():
        centre = torch.rand((3, 1, 1) if len(shape) == 3 else shape) / 2
        spread = 0.5 + centre
        statistics[name] = dict(mean=centre, std=spread, min=centre - spread, max=centre + spread)
    factory.get_policy_class(kind)(config).save_pretrained(folder)
    for processor in factory.make_pre_post_processors(config, dataset_stats=statistics):
        processor.save_pretrained(folder)
    if run:
        (folder / "train_config.json").write_text(json.dumps({"env": run}))
    return folder


def as_lerobot_loads(folder):
    """Return the policy and its two processors."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import factory

    config = PreTrainedConfig.from_pretrained(folder)
    policy = factory.get_policy_class(config.type).from_pretrained(folder)
    return policy, *factory.make_pre_post_processors(config, folder)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
