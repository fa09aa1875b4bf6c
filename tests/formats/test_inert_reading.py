"""The readers that several formats share: of statistics, and of configs with Python's tags."""

import pickle
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

from robustgate.config.document import Code, InertLoader
from robustgate.core.errors import GateError
from robustgate.formats.sb3.normaliser import read_statistics
from robustgate.formats.statistics import declared


class TwoKeys(gymnasium.Env):
    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (2,)) for key in ("mean", "var")})
    action_space = spaces.Discrete(2)


def test_keys_that_are_named_like_statistics_are_normalised_as_the_library_does(tmp_path):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    real = vec_env.VecNormalize(vec_env.DummyVecEnv([TwoKeys]), clip_obs=3.0)
    generator = np.random.default_rng(0)
    for scale, running in enumerate(real.obs_rms.values(), 1):
        running.update(generator.normal(scale, scale, (50, 2)))
    real.save(path := tmp_path / "statistics.pkl")
    observation = {key: np.array([[0.5, 8.0]], np.float32) for key in real.obs_rms}

    statistics, normalisers = read_statistics(path), declared(path)

    assert statistics.samples == pytest.approx(50, abs=1e-3)
    for key, expected in real.normalize_obs(observation).items():
        mean, deviation = statistics.moments[key]
        assert np.allclose(((observation[key] - mean) / deviation).clip(-3, 3), expected)
        assert np.allclose(normalisers[key](torch.from_numpy(observation[key])), expected)


def test_bare_statistics_are_not_taken_for_a_vecnormalize(tmp_path):
    path = tmp_path / "statistics.pkl"
    path.write_bytes(pickle.dumps({"mean": np.zeros(2), "var": np.ones(2)}))
    assert list(declared(path)) == [None]
    with pytest.raises(GateError, match="is not what VecNormalize"):
        read_statistics(path)


def test_python_tags_are_read_as_data_or_marked_as_code():
    dumped = yaml.dump(OrderedDict(sizes=(1, 2), activation=torch.nn.ReLU, joints=slice(1, 3)))
    read = yaml.load(dumped, InertLoader)
    assert read["sizes"] == [1, 2]
    assert read["activation"] == "torch.nn.modules.activation.ReLU"
    assert isinstance(read["activation"], Code) and isinstance(read["joints"], Code)
