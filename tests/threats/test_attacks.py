from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from robustgate import Noise
from robustgate.envs.sensors import sensors_of
from robustgate.threats.base import Context
from robustgate.threats.descent import Problem, descend
from robustgate.threats.losses import StepLoss
from robustgate.threats.model import threat_from
from tests.threats.watching import watch
from tests.toys import WEIGHTS, linear, toy

CPU = torch.device("cpu")
UNBOUNDED = spaces.Box(-np.inf, np.inf, (4,))


def ball_around(centre, budget, space=UNBOUNDED, **attack):
    controller = SimpleNamespace(sensors=sensors_of(space), device=CPU)
    limits = threat_from({"name": "pgd", **attack}).limits(Context(budget, None, controller))
    return limits.around(torch.as_tensor(centre, dtype=torch.float32))


@pytest.mark.parametrize("name", ["fgsm", "pgd", "jsma"])
@pytest.mark.parametrize(
    ("factory", "env", "objective"),
    [
        ("linear", "Track", "policy"),
        ("scores", "Choose", "policy"),
        ("Valued", "Track", "critic"),
    ],
)
def test_linf_attacks_reach_the_linear_optimum(name, factory, env, objective):
    clean, received = watch(toy(factory, env), name, 0.05, objective).observations
    assert np.abs((received - clean) @ WEIGHTS) == pytest.approx(0.05, abs=1e-6)


@pytest.mark.parametrize("name", ["fgsm", "pgd"])
@pytest.mark.parametrize(("factory", "env"), [("linear", "Track"), ("scores", "Choose")])
def test_l2_attacks_reach_the_linear_optimum(name, factory, env):
    clean, received = watch(toy(factory, env), {"name": name, "norm": "l2"}, 0.05).observations
    optimum = 0.05 * np.linalg.norm(WEIGHTS)
    assert np.abs((received - clean) @ WEIGHTS) == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize(("objective", "output"), [("policy", "policy"), ("critic", "q_values")])
@pytest.mark.parametrize("gain", [1, 1e4])
def test_a_discrete_attack_pushes_towards_the_other_action(objective, output, gain):
    victim = toy("scores", "Choose", {"gain": gain}) | {"output": output}
    clean, received = watch(victim, "pgd", 0.05, objective).observations
    towards = -np.sign(clean @ WEIGHTS) * 0.05
    flipped = (received @ WEIGHTS) * (clean @ WEIGHTS) < 0
    assert flipped.tolist() == (np.abs(clean @ WEIGHTS) < 0.05).tolist()
    assert ((received - clean) @ WEIGHTS)[~flipped] == pytest.approx(towards[~flipped], abs=1e-6)


def test_the_value_attack_lowers_the_value():
    clean, received = watch(toy("Valued"), "pgd", 0.05, "value").observations
    assert (received - clean)[:, 3] == pytest.approx(-0.05, abs=1e-6)


def saturating():
    return torch.nn.Sequential(linear(gain=10), torch.nn.Tanh())


@pytest.mark.parametrize("name", ["fgsm", "pgd", "jsma"])
def test_a_distance_is_climbed_on_its_higher_side(name):
    clean, received = watch(toy(f"{__file__}:saturating"), name, 0.1).observations
    assert (received - clean) @ WEIGHTS == pytest.approx(-0.1 * np.sign(clean @ WEIGHTS), abs=1e-6)


def test_jsma_moves_the_most_salient_features_first():
    attack = {"name": "jsma", "steps": 1}
    clean, received = watch(toy("scores", "Choose"), attack, 0.05).observations
    assert np.abs(received - clean).mean(0) == pytest.approx([0.05, 0.05, 0, 0], abs=1e-6)


def test_scale_and_mask():
    attack = {"name": "pgd", "scale": [1, 2, 3, 4], "mask": [1]}
    clean, received = watch(toy(), attack, 0.01).observations
    assert np.abs(received - clean).mean(0) == pytest.approx([0.01, 0, 0.03, 0.04], abs=1e-6)


def test_scale_std_is_measured_on_clean_episodes():
    victim = toy(spread=[0.01, 1, 1, 100], length=100)
    clean, received = watch(victim, {"name": "fgsm", "scale": "std"}, 0.1, episodes=16).observations
    assert np.abs(received - clean).max(0) == pytest.approx(0.1 * clean.std(0), rel=1e-3)


def test_noise_is_uniform_in_the_ball():
    noise = Noise.from_seeds(range(4000))
    box = ball_around(np.zeros((4000, 4)), 1.0).sample(noise)
    assert (box.mean().item(), box.var().item()) == pytest.approx((0, 1 / 3), abs=0.02)
    lengths = ball_around(np.zeros((4000, 4)), 1.0, norm="l2").sample(noise).norm(dim=1)
    assert (lengths < 0.5 ** (1 / 4)).float().mean() == pytest.approx(0.5, abs=0.03)


def test_the_best_iterate_is_kept():
    ball = ball_around(np.zeros((1, 4)), 1.0)
    loss = StepLoss(lambda rows: -(rows - 0.3).square().sum(1))
    result = descend(loss, ball, lambda point, _: point + 0.25, 4, ball.centre)
    assert result.found.point.tolist() == [[0.25] * 4]


def test_a_value_outside_its_declared_range_stays_within_budget():
    ball = ball_around([[-2, 0.98, 0, 0]], 0.05, spaces.Box(-1, 1, (4,)))
    pushed = ball.project(ball.centre + 9)
    assert pushed[0].tolist() == pytest.approx([-1.95, 1, 0.05, 0.05])


def test_a_range_of_no_width_does_not_erase_the_goal():
    ball = ball_around([[0.7]], 0.05, spaces.Box(0, 0, (1,)))
    assert ball.project(ball.centre - 9).item() == pytest.approx(0.65)


def test_a_white_pixel_stays_white():
    ball = ball_around([[1, 100 / 255]], 8 / 255, spaces.Box(0, 255, (1, 2), np.uint8))
    assert (ball.deliver(ball.project(ball.centre + 1)) * 255).round().tolist() == [[255, 108]]


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(
    name=st.sampled_from(["fgsm", "jsma", "pgd", "persistent", "square"]),
    norm=st.sampled_from(["linf", "l2"]),
    budget=st.floats(1e-4, 0.5),
    size=st.sampled_from([1.0, 1e4]),
    pixels=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_every_attack_stays_in_budget(name, norm, budget, size, pixels, seed):
    noise = Noise.from_seeds([seed, seed + 1])
    space = spaces.Box(0, 255, (2, 2, 1), np.uint8) if pixels else UNBOUNDED
    centre = (noise.uniform(4) * 255).round() / 255 if pixels else noise.normal(4) * size
    ball = ball_around(centre, budget, space, norm=norm, mask=[2])
    loss = StepLoss(lambda rows: (rows * 7).sin().sum(1))
    attack = threat_from({"name": name, "norm": norm})
    point = attack.optimise(Problem(loss, ball, False, sensors_of(space)), noise)
    offset = point.found.point.double() - centre.double()
    assert offset.norm(p={"linf": np.inf, "l2": 2}[norm], dim=1).max() <= budget + 1e-6
    assert not offset[:, 2].any()
    if pixels:
        levels = point.found.point * 255
        assert torch.allclose(levels, levels.round().clamp(0, 255), atol=1e-4)
