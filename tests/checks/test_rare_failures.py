"""Small limits on a rate: the episodes that they cost, and what they ask for."""

import gymnasium
import numpy as np
import pytest
import torch

from robustgate import Gate, RequirementNotMet
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.records import CLEAN, Condition
from robustgate.threats.model import ThreatModel
from tests.inside import runner_of
from tests.robots import stool, victim

FALLS = {"violation": "terminated", "reason": "it is a toy"}


@pytest.fixture
def clean_episodes(monkeypatch):
    played, watch = [], Playing.watch

    def counting(self, condition, block, *watchers, **keywords):
        played.extend(block if condition == CLEAN and not watchers else ())
        return watch(self, condition, block, *watchers, **keywords)

    monkeypatch.setattr(Playing, "watch", counting)
    return played


def test_a_robot_that_stays_up_needs_twins_only_for_its_first_episodes(tmp_path, clean_episodes):
    gate = Gate(victim(stool(tmp_path)), episodes={"max": 128})
    check = gate.violation_rate(fault="push", severity=0.2, **FALLS)
    assert check.require(max=0.03).episodes == 128
    assert max(clean_episodes) == 31
    with pytest.raises(RequirementNotMet, match="about 2995 would"):
        check.require(max=0.001)


class Brief(gymnasium.Env):
    """A fifth of the episodes end after 2 steps, and the others after 8."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 8 if seed % 5 else 2
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, not self.left, False, {}


class Echo(torch.nn.Module):
    def forward(self, observation):
        return observation


def test_episodes_that_end_early_are_each_timed_by_their_twin():
    written = {"format": "python", "factory": f"{__name__}:Echo", "env": f"{__name__}:Brief"}
    gate = Gate(written, episodes={"min": 32, "max": 64})
    threat = ThreatModel(attack="action_noise", objective=None, temporal="second_half", budget=0.1)
    runner, condition = runner_of(gate), Condition(threat=threat)
    records = runner.records([condition], 64)[condition]
    assert {(record.steps, record.onset) for record in records[32:]} == {(2, 1), (8, 4)}
