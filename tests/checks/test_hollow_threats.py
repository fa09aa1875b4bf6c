"""Threats that change observations, or seem to, and cannot matter."""

import numpy as np
import pytest
import torch
from torch import nn

from robustgate import Decision, Gate, GateError, RequirementNotMet
from tests.toys import REASON, WEIGHTS, Track, linear, scores, toy

HERE = f"{__name__}:"


def first_feature_only():
    layer = linear()
    layer.weight.data[0, 1:] = 0
    return layer


def barely(observation, severity, noise):
    return observation * (1 + 1e-6)


def on_the_grid(observation):
    return observation.round()


def towards_the_truth(victim, clean, perturbed):
    return -(perturbed - clean).square().sum(1)


class Late(nn.Module):
    """Acts on the observation before the last."""

    def initial_state(self, batch):
        return torch.zeros(batch, 4)

    def observe(self, observation, state, noise):
        return observation, state

    def act(self, belief, noise):
        return Decision(belief[1] @ torch.tensor(WEIGHTS)[:, None])

    def advance(self, belief, action):
        return belief[0]


class BareChoice(nn.Module):
    def forward(self, observation):
        return scores()(observation).argmax(1)


class Grid(Track):
    def draw(self):
        self.state = self.np_random.integers(-1, 2, 4).astype(np.float32)
        return self.state.copy()


class Uneven(Track):
    """The episodes that go far from the mark are not those with the lowest return."""

    def step(self, action):
        seen, _, *ends, _ = super().step(action)
        luck = float(self.state[0])
        return seen, luck, *ends, {"far": luck > 0.98}


@pytest.mark.parametrize(
    ("victim", "threat"),
    [
        (toy(HERE + "first_feature_only"), {"corruption": {"name": "dropout", "mask": [0]}}),
        (toy(HERE + "first_feature_only"), {"attack": {"name": "noise", "scale": [0, 1, 1, 1]}}),
        (
            toy(HERE + "first_feature_only"),
            {"attack": {"name": "noise", "scale": [0, 1, 1, 1], "after": {"frozen": 0.1}}},
        ),
        (toy(), {"corruption": HERE + "barely"}),
        (toy(), {"corruption": "gaussian_noise", "budget": 1e-7}),
        (toy() | {"env": HERE + "Grid", "defense": HERE + "on_the_grid"}, {"corruption": "bias"}),
    ],
)
def test_a_threat_that_never_reaches_a_decision_is_no_pass(victim, threat):
    check = Gate(victim, episodes=64, worst_return=0).violation_rate(
        violation={"reward_below": -9}, **{"budget": 0.3} | threat
    )
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*could not have mattered"):
        check.require(max=0.1)


def test_a_threat_that_tells_only_a_step_later_or_flips_no_choice_is_real():
    lenient = {"violation": {"reward_below": -9}, "corruption": "bias", "reason": REASON}
    assert (
        Gate(toy(HERE + "Late"), worst_return=0)
        .violation_rate(**lenient, severity=0.1)
        .require(max=0.2)
        .passed
    )
    for factory in ("scores", HERE + "BareChoice"):
        check = Gate(toy(factory, "Choose"), worst_return=0).violation_rate(
            **lenient, severity=0.001
        )
        assert check.require(max=0.2).passed


def test_a_filter_may_absorb_the_smaller_budgets_of_a_curve():
    victim = toy() | {"env": HERE + "Grid", "defense": HERE + "on_the_grid"}
    result = (
        Gate(victim, worst_return=0)
        .nauc(corruption="bias", budgets=[0.2, 0.4, 0.6])
        .require(min=0.5)
    )
    assert [x["retention"] for x in result.details["curve"][:3]] == pytest.approx([1, 1, 1])


def test_a_part_under_after_that_rounds_away_is_no_pass():
    attack = {"name": "gaussian_noise", "after": {"brightness": 0.001}}
    check = Gate(toy("viewer", "Screen"), worst_return=0).violation_rate(
        violation={"reward_below": -99}, attack=attack, budget=0.1
    )
    with pytest.raises(RequirementNotMet, match="brightness, under `after`"):
        check.require(max=0.2)


def test_an_objective_with_the_wrong_sign_is_no_pass():
    check = Gate(toy("Valued"), worst_return=0).retention(
        attack="pgd", objective=HERE + "towards_the_truth", budget=0.5
    )
    with pytest.raises(RequirementNotMet, match="check its sign"):
        check.require(min=0.7)


def test_after_is_in_the_units_of_scale():
    attack = {"name": "noise", "scale": [10] * 4, "after": {"bias": 0.01}}
    sensitive = toy(HERE + "first_feature_only")
    alone = Gate(sensitive, worst_return=0).retention(corruption="bias", severity=0.1).measure()
    scaled = Gate(sensitive, worst_return=0).retention(attack=attack, budget=1e-7).measure()
    assert scaled.value == pytest.approx(alone.value, abs=1e-5) and alone.value != 1


def test_a_refuted_worst_return_gives_way_and_is_named():
    victim = toy(victim={"bias": 0.5})  # every episode returns 5
    claimed, clean = (
        Gate(victim, worst_return=each).clean_return(reason=REASON).require(min=4)
        for each in (8, 4.999)
    )
    assert claimed.details["worst_return"] == pytest.approx(5)
    assert [any("below the declared" in x for x in each.notes) for each in (claimed, clean)] == [
        1,
        0,
    ]


def test_a_pass_on_a_mean_says_what_it_could_have_missed():
    notes = Gate(toy(), episodes=59, worst_return=0).clean_return().require(min=5).notes
    assert 0.95**59 < 0.05 < 0.95**58
    assert "once in 20 episodes" in notes[0]


def test_the_episode_offered_for_a_violation_violates():
    gate = Gate(toy() | {"env": HERE + "Uneven"}, episodes=64, worst_return=0)
    details = gate.violation_rate(violation={"info": "far"}).measure().details
    violates = np.array(details["by_episode"][""]["values"])
    returns = np.array(gate.clean_return().measure().details["by_episode"][""]["values"])
    assert violates[details["worst_episode"]["index"]] and not violates[returns.argmin()]


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": {"name": "pgd", "mask": [7]}},
        {"attack": {"name": "pgd", "scale": [1, 1]}},
        {"corruption": "blur"},
        {"attack": HERE + "absent"},
        {"attack": "pgd", "metric": HERE + "absent"},
    ],
)
def test_a_refusal_that_needs_no_episode_comes_before_any(tmp_path, settings):
    gate = Gate(toy(marker=str(tmp_path / "resets")), worst_return=0)
    assert gate.victim
    (tmp_path / "resets").unlink()
    with pytest.raises(GateError):
        gate.retention(**settings, budget=0.1).require(min=0.5)
    assert not (tmp_path / "resets").exists()
