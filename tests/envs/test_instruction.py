"""`env.instruction` reaches the victim on every kind of environment."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from robustgate import GateError
from robustgate.core.noise import Noise
from robustgate.envs.batch import EpisodeBatch
from robustgate.policy.controller import Controller
from tests.robots import opened

TOLD = "öffne die Tür 🚪"
STACKED = {"frame_stack": {"frames": 2, "padding": "repeat"}}


class Echo:
    def observe(self, observation, state, noise):
        return observation


def received(env):
    environment = opened(env)
    device = torch.device("cpu")
    controller = Controller(
        Echo(), environment.sensors, environment.actions, device, environment.frame_stack
    )
    with EpisodeBatch(environment, [0, 1]) as batch:
        rows = torch.from_numpy(batch.observe())
    noise = Noise.from_seeds([0, 1], device)
    return controller.perceive(rows, controller.initial_memory(2), noise).belief


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({"id": "CartPole-v1"}, "state"),
        ({"id": "CartPole-v1", **STACKED}, "state"),
        ({"id": "tests.toys:Screen-v0"}, "image"),
        ({"id": "tests.envs.test_sensors:Orders", "flatten": ["pixels.top"], **STACKED}, "state"),
        ("quadruped", "state"),
    ],
)
def test_the_victim_gets_the_text_beside_what_it_got_before(env, key):
    if env == "quadruped":
        folder = Path(__file__).parents[2] / "fixtures/quadruped"
        env = yaml.safe_load((folder / "victim.yaml").read_text())["env"]
        env["scene"] = str(folder / env["scene"])
    told = received(env | {"instruction": TOLD + "\n"})
    assert list(told) == [key, "instruction"]
    assert told["instruction"] == [TOLD, TOLD]
    assert np.array_equal(told[key], received(env))


@pytest.mark.parametrize(("written", "message"), [(" ", "empty"), (7, "in quotes")])
def test_an_instruction_must_be_text(written, message):
    with pytest.raises(GateError, match=message):
        opened({"id": "CartPole-v1", "instruction": written})
