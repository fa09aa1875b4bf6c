import numpy as np
import pytest
import torch

from robustgate import Gate, Noise
from robustgate.threats.losses import loss_at
from tests.inside import runner_of
from tests.project import ROOT
from tests.threats.watching import watch
from tests.toys import WEIGHTS, toy

OBJECTIVES = ["policy", "value", "critic", "latent", "dynamics", "rollout"]
SCHEDULES = ["full", "first_half", "second_half", "sparse", "random", "strategic"]


@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
@pytest.mark.parametrize(
    ("objective", "optimum"),
    [
        ("value", [-1]),
        ("dynamics", [-1, -1, -1, -1]),  # away from the prior at 5
        ("critic", np.sign(WEIGHTS)),  # Q falls by 1.5 for each unit of action
    ],
)
def test_directed_objectives_reach_their_optimum(attack, objective, optimum):
    clean, received = watch(toy("LinearWorld"), attack, 0.1, objective).observations
    assert np.allclose((received - clean)[:, : len(optimum)], 0.1 * np.array(optimum), atol=1e-6)


@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
@pytest.mark.parametrize("objective", ["latent", "rollout"])
def test_distances_reach_a_corner(attack, objective):
    clean, received = watch(toy("LinearWorld"), attack, 0.1, objective).observations
    assert np.abs(received - clean) == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize(
    ("objective", "loss"), [("latent", 4 * 0.1**2), ("rollout", 0.2 * (0.5 + 0.25 + 0.125) / 3)]
)
def test_sampled_latents_share_their_noise(objective, loss):
    victim = toy("LinearWorld", victim={"spread": 3.0})
    controller = runner_of(Gate(victim, device="cpu")).loaded.controller
    timestep = watch(victim).steps[0].timestep
    at = loss_at(timestep, controller, objective, horizon=3)
    assert not at(timestep.clean).any()
    assert at(timestep.clean + 0.1).numpy() == pytest.approx(loss, abs=1e-5)


def test_worst_covers_every_objective():
    result = Gate(toy("LinearWorld"), episodes=8).retention(attack="fgsm", budget=0.1).measure()
    assert list(result.details["objectives"]) == [*OBJECTIVES, "noise"]


def test_categorical_draws_follow_their_chances_and_are_smooth_for_an_attacker():
    chances, noise = torch.tensor([0.7, 0.2, 0.1]).expand(5000, 3), Noise.from_seeds(range(5000))
    assert noise.one_hot(chances).mean(0).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    assert torch.equal(noise.smoothed().fork("any").one_hot(chances), chances)


@pytest.fixture(scope="module")
def reacher():
    return {
        "format": "python",
        "factory": f"{ROOT}/fixtures/world_model.py:load",
        "checkpoint": f"{ROOT}/fixtures/reacher_plain/weights.pt",
        "env": {"id": "dmc/reacher-easy", "max_steps": 4, "pixels": {"profile": "cheap"}},
    }


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_attacked_pixels_stay_in_budget_and_on_the_grid(reacher, objective):
    clean, received = watch(reacher, "pgd", 8.5 / 255, objective, episodes=2).observations
    levels = received * 255
    assert np.abs(levels - levels.round().clip(0, 255)).max() < 1e-4
    assert np.abs(levels - clean * 255).max() == pytest.approx(8, abs=1e-3)


@pytest.mark.parametrize("temporal", [*SCHEDULES, {"name": "window", "length": 2}])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_under_every_schedule(objective, temporal):
    for record in watch(toy("LinearWorld", length=30), "fgsm", 0.1, objective, temporal).records:
        assert record.changed_steps == record.scheduled_steps > record.blind_steps == 0
