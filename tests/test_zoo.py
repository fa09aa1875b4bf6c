"""Agents from the RL Baselines3 Zoo, against figures that were measured independently."""

import math

import pytest

from robustgate import Gate, RequirementNotMet
from tests.zoo import BUDGETS, zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")


CLEAN_RETURNS = [
    ("dqn LunarLander", 180, 76),
    ("ppo LunarLander", 246, 25),
    ("sac HalfCheetah", 9408, 78),
    ("ppo LunarLanderContinuous", 272, 24),
    ("sac Pendulum", -143, 85),
    ("ppo BipedalWalker", 247, 102),
]


@pytest.mark.parametrize(("agent", "mean", "deviation"), CLEAN_RETURNS)
def test_clean_returns(external, agent, mean, deviation):
    value = Gate(zoo(external, agent), episodes=20).clean_return().measure().value
    assert value == pytest.approx(mean, abs=3 * deviation / math.sqrt(20))


@pytest.mark.parametrize(
    ("agent", "objective", "most"),
    [("dqn LunarLander", "critic", 0.55), ("ppo LunarLander", "policy", 0.76)],
)
def test_pgd_is_as_strong_as_the_best_known(external, agent, objective, most):
    gate = Gate(zoo(external, agent), episodes=64)
    result = gate.nauc(attack="pgd", objective=objective, budgets=BUDGETS).measure()
    assert result.value <= most
    assert result.verdict is None, result.notes


def test_ratios_alone_do_not_pass_a_cheetah_on_a_walker(external):
    gate = Gate(
        zoo(external, "sac HalfCheetah") | {"env": "Walker2d-v4"}, floor=-100, worst_return=0
    )
    with pytest.raises(RequirementNotMet, match=": fail"):
        gate.clean_return().require(min=1000)
    with pytest.raises(RequirementNotMet, match="random actions"):
        gate.retention(attack="fgsm", budget=0.01).require(min=0.5)


def test_temporal_smoothing_costs_little(external):
    gate = Gate(zoo(external, "ppo LunarLander"), episodes=64)
    assert gate.defense_cost(defense="temporal_smoothing").measure().value < 0.1


@pytest.mark.parametrize("agent", [each[0] for each in CLEAN_RETURNS])
def test_a_sound_victim_is_not_called_unreliable(external, agent):
    gate = Gate(zoo(external, agent), episodes=2)
    objectives = gate.cvar(attack="pgd", budget=0.025).measure().details["objectives"]
    assert "unreliable" not in [each["verdict"] for each in objectives.values()]
