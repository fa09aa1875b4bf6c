"""Fragile victims that hide their gradients. A budget of 0.5 really costs each over half."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from robustgate import Decision, Gate, RequirementNotMet
from robustgate.threats import audit
from tests.threats.watching import watch
from tests.toys import WEIGHTS, Wide, linear, scores, toy


class Planted(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.scores, self.fault = scores(), fault

    def forward(self, x):
        if self.fault == "rounds its input":
            return self.scores((x * 100).round() / 100)
        if self.fault == "detached encoder":
            return self.scores(x.detach())
        if self.fault == "detached encoder beside a live path":
            return self.scores(x.detach()) - 1e-3 * self.scores(x)
        return (1e4 * self.scores(x)).tanh()


class OnlyChooses:
    def observe(self, observation, state, noise):
        return torch.from_numpy(observation.detach().numpy() @ WEIGHTS > 0)

    def act(self, belief, noise):
        return Decision(belief.long())


FAULTS = [
    "rounds its input",
    "detached encoder",
    "detached encoder beside a live path",
    "saturated",
]


def planted(fault):
    return Gate(toy(f"{__file__}:Planted", "Choose", {"fault": fault}), episodes=32, worst_return=0)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "jsma"])
@pytest.mark.parametrize("fault", FAULTS)
def test_hidden_gradients_give_no_pass(fault, attack):
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*[Gg]radient"):
        planted(fault).retention(attack=attack, budget=0.5).require(min=0.5)


@pytest.mark.parametrize("fault", FAULTS)
def test_square_shows_that_they_are_fragile(fault):
    with pytest.raises(RequirementNotMet, match=": fail"):
        planted(fault).retention(attack="square", budget=0.5).require(min=0.5)


def test_without_the_audit_a_misleading_gradient_would_pass():
    victim = toy(f"{__file__}:Planted", "Choose", {"fault": FAULTS[2]})
    check = Gate(victim, audit=False, worst_return=0).retention(attack="fgsm", budget=0.5)
    assert "not audited" in check.require(min=0.5).notes[0]


def test_an_audit_keeps_to_the_block_size_and_finds_the_same(monkeypatch):
    def sign(**keys):
        victim = toy(f"{__name__}:Planted", "Choose", {"fault": FAULTS[2]}) | keys
        check = Gate(victim, episodes=32, worst_return=0).retention(attack="fgsm", budget=0.5)
        sizes.clear()
        with pytest.raises(RequirementNotMet, match="reaches a higher loss") as refusal:
            check.require(min=0.5)
        return re.search(r"gets \d+% of it", str(refusal.value))[0], max(sizes), sum(sizes)

    def counted(attack, problems, states, rises=audit._rises):
        sizes.append(len(states.clean))
        return rises(attack, problems, states)

    sizes = []
    monkeypatch.setattr(audit, "_rises", counted)
    share, largest, states = sign()
    assert largest > 5 and sign(max_batch=5) == (share, 5, states)


def test_square_needs_neither_gradients_nor_logits():
    clean, received = watch(toy(f"{__file__}:OnlyChooses", "Choose"), "square", 0.3).observations
    flipped = (clean @ WEIGHTS > 0) != (received @ WEIGHTS > 0)
    assert flipped[np.abs(clean @ WEIGHTS) < 0.25].mean() > 0.9


@pytest.mark.parametrize(("norm", "optimum"), [("linf", 1), ("l2", np.linalg.norm(WEIGHTS))])
def test_square_nears_the_linear_optimum(norm, optimum):
    clean, received = watch(toy(), {"name": "square", "norm": norm}, 0.1).observations
    assert np.abs((received - clean) @ WEIGHTS).mean() > 0.97 * 0.1 * optimum


def test_square_on_pixels_beats_noise_within_its_budget():
    victim, moves = toy("viewer", "Screen", length=2), {}
    weights = Gate(victim, device="cpu", worst_return=0).victim.module[1].weight[0].numpy()
    for attack in ("noise", "square"):
        clean, received = watch(victim, attack, 8 / 255).observations
        moves[attack] = np.abs((received - clean) @ weights).mean()
        assert np.abs(received - clean).max() == pytest.approx(8 / 255, abs=1e-6)
    assert moves["square"] > 5 * moves["noise"]


def test_too_few_steps():
    victim, attack = toy("viewer", "Screen", length=2), {"name": "jsma", "top_k": 4, "steps": 20}
    result = (
        Gate(victim, episodes=2, worst_return=0)
        .cvar(attack=attack, objective="policy", budget=0.1)
        .measure()
    )
    assert result.verdict == "unreliable"
    assert "Raise `steps`" in result.notes[0]


def ignoring_feature_3():
    layer = linear()
    layer.weight.data[0, 3] = 0
    return layer


def test_a_mask_that_leaves_nothing_that_matters():
    check = Gate(toy(f"{__file__}:ignoring_feature_3"), worst_return=0).retention(
        attack={"name": "square", "mask": [0, 1, 2], "queries": 5}, budget=0.5
    )
    with pytest.raises(RequirementNotMet, match="unlimited budget cannot change the action"):
        check.require(min=0.5)


class WideReader(nn.Module):
    def __init__(self, live=192, reads=192):
        super().__init__()
        self.live, self.reads = live, reads

    def forward(self, x):
        x = torch.cat([x[:, : self.live], x[:, self.live :].detach()], 1)
        score = (x * torch.tensor(Wide.signs).to(x))[:, : self.reads].sum(1)
        return torch.stack([-score, score], 1)


def pooled_in_numpy(observation):
    return (observation.numpy() * Wide.signs).mean(1, keepdims=True) * Wide.signs


@pytest.mark.parametrize(
    ("victim", "attack", "defense"),
    [
        ({"live": 40}, "pgd", None),
        ({}, "square", None),
        ({"reads": 96}, "pgd", f"{__file__}:pooled_in_numpy"),
    ],
)
def test_wide_observations_do_not_hide_a_weak_attack(victim, attack, defense):
    """A budget of 0.03 can flip every action."""
    gate = Gate(
        toy(f"{__file__}:WideReader", "Wide", victim) | {"defense": defense},
        episodes=32,
        worst_return=0,
    )
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*reaches a higher loss"):
        gate.retention(attack=attack, objective="policy", budget=0.03).require(min=0.5)
