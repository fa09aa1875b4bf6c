"""Each shortcut against the plain computation that it replaces."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from robustgate import Gate, GateError, Noise
from robustgate.evaluation import playing
from robustgate.evaluation.blocks import bytes_an_episode, largest_block
from robustgate.evaluation.records import Condition
from robustgate.formats.sb3.normaliser import Normaliser
from robustgate.policy.controller import Timestep
from robustgate.policy.convolutions import SameConvolution
from robustgate.policy.trees import prepare_modules
from robustgate.threats.gradient import Fgsm
from robustgate.threats.losses import DenseLoss, DenseNetwork, loss_at
from tests.inside import runner_of
from tests.project import ROOT
from tests.toys import toy


def reference_runner(name):
    return runner_of(Gate(ROOT / "fixtures" / name / "victim.yaml", device="cpu"))


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    ("name", "objective"),
    [("lander_ppo", "policy"), ("lander_dqn", "policy"), ("lander_dqn", "critic")],
)
def test_the_written_out_gradient_is_autograds(name, objective, normalised):
    controller, noise = reference_runner(name).shipped, Noise.from_seeds(range(50))
    if normalised:
        statistics = Normaliser(np.linspace(-0.2, 0.2, 8), np.linspace(0.3, 2, 8), limit=1.0)
        controller.victim.inputs.parts[0].normaliser = statistics
    clean = 0.3 * noise.normal(8)
    perturbed = clean + 0.1 * noise.normal(8)
    timestep = Timestep(0, np.arange(50), clean, controller.initial_memory(50), (), noise)
    expected = loss_at(timestep, controller, objective, 1).with_gradient(perturbed)
    fast = DenseLoss(DenseNetwork.behind(controller), clean, objective)
    torch.testing.assert_close(fast.with_gradient(perturbed), expected, rtol=1e-3, atol=2e-3)
    torch.testing.assert_close(fast(perturbed), expected[0], rtol=1e-3, atol=2e-3)


def test_only_a_bare_dense_network_takes_that_path():
    shipped = reference_runner("lander_ppo").shipped
    assert DenseNetwork.behind(replace(shipped, filters=(object(),))) is None
    assert DenseNetwork.behind(reference_runner("lander_sac").shipped) is None


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(4, 4, 0), (8, 4, 0), (3, 2, 1), ((5, 3), 3, (2, 0)), (1, 2, "valid")],
)
def test_a_first_convolution_keeps_its_output_and_its_gradient(kernel, stride, padding):
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 5, kernel, stride, padding)
    fast, images = copy.deepcopy(plain), torch.randn(2, 3, 21, 18, requires_grad=True)
    prepare_modules(fast, torch.device("cpu"))
    assert "_Convolution" in type(fast(images).grad_fn).__name__
    assert torch.equal(fast(images), plain(images))
    gradients = [torch.autograd.grad(x(images).sin().sum(), images) for x in (fast, plain)]
    gradients.append((torch.func.grad(lambda x: fast(x).sin().sum())(images),))
    torch.testing.assert_close(gradients[0], gradients[1])
    torch.testing.assert_close(gradients[2], gradients[1])


@pytest.mark.parametrize(
    ("height", "width", "inputs", "kernel", "last_step"),
    [
        (6, 12, 3, 5, "_FirstConvolution"),
        (4, 8, 1, 5, "_FirstConvolution"),
        (7, 16, 32, 5, "View"),
        (3, 9, 48, 5, "View"),
        (5, 10, 3, 5, "Permute"),
        (8, 8, 32, 3, "Permute"),
    ],
)
def test_a_rebuilt_convolution_is_as_exact_as_torchs_own(height, width, inputs, kernel, last_step):
    torch.manual_seed(0)
    layer = SameConvolution(nn.Parameter(torch.randn(40, inputs, kernel, kernel)))
    images, slopes = torch.randn(2, height, width, inputs), torch.randn(2, height, width, 40)
    images.requires_grad_()
    for _ in range(2):
        with torch.inference_mode():
            layer(images)
        ours, maps = layer(images), images.double().permute(0, 3, 1, 2)
        exact = nn.functional.conv2d(maps, layer.weight.double(), padding="same").permute(
            0, 2, 3, 1
        )
        assert type(ours.grad_fn).__name__.startswith(last_step)
        gradients = [torch.autograd.grad((x * slopes).sum(), images)[0] for x in (ours, exact)]
        for found, right in ((ours, exact), gradients):
            assert (found - right).abs().max() < 3e-6 * right.abs().max()
        layer.weight.add_(1)  # what was derived from the old weights must not be used again
    assert layer.to("meta")(images.to("meta")).shape == slopes.shape


@pytest.mark.parametrize(
    "threat",
    [
        {"attack": "pgd", "objective": "policy", "budget": 0.1, "temporal": "first_half"},
        {"attack": "delay", "objective": None, "budget": 2, "temporal": "full"},
    ],
)
def test_two_lanes_give_the_episodes_of_one(monkeypatch, threat):
    runner, steps = runner_of(Gate(toy(length=0), device="cpu")), []
    one = runner.watch(Condition(threat=threat), range(7))
    monkeypatch.setattr(playing, "lanes_for", lambda *_: 2)
    two = runner.watch(Condition(threat=threat), range(7), lambda x: steps.append(x.timestep))
    assert [x.total_reward for x in two] == pytest.approx([x.total_reward for x in one], abs=1e-5)
    assert [(x.seed, x.changed_steps) for x in two] == [(x.seed, x.changed_steps) for x in one]
    assert [(each.step, each.episodes[0]) for each in steps[:4]] == [(0, 0), (0, 4), (1, 0), (1, 4)]


def test_blocks_shrink_to_fit_a_gpus_memory_or_the_victims_own_limit():
    loaded = reference_runner("reacher_plain").loaded
    size = bytes_an_episode(loaded)
    assert 4 * (64 * 64 * 3 + 32 * 16 * 16) < size < 10**6  # a frame and its first feature map
    memories = [2**34, 16 * 9 * size, 1]
    assert [largest_block(loaded, memory) for memory in memories] == [32, 8, 1]
    assert max(map(len, runner_of(Gate(toy() | {"max_batch": 5})).blocks)) == 5


def test_running_out_of_memory_names_the_cure():
    gate = Gate(toy(), device="cpu")

    def exhausted(*_):
        raise torch.OutOfMemoryError

    _ = runner_of(gate).site
    gate.victim.observe = exhausted
    with pytest.raises(GateError, match="max_batch"):
        gate.clean_return().require(min=0)


@pytest.mark.parametrize("order", [("full", "first_half"), ("first_half", "full")])
def test_a_recalled_opening_is_not_searched_again_and_changes_nothing(order, monkeypatch):
    victim = yaml.safe_load((ROOT / "fixtures/reacher_plain/victim.yaml").read_text())
    victim |= {x: f"{ROOT}/fixtures/reacher_plain/{victim[x]}" for x in ("factory", "checkpoint")}
    victim["env"]["max_steps"], searches, search = 8, [], Fgsm.search
    monkeypatch.setattr(Fgsm, "search", lambda *given: searches.append(1) or search(*given))

    def received(runner, temporal):
        threat = {"attack": "fgsm", "objective": "policy", "temporal": temporal, "budget": 0.03}
        steps, searches[:] = [], []
        runner.watch(Condition(threat=threat), range(2), steps.append)
        return torch.stack([each.received for each in steps]), len(searches)

    runner = runner_of(Gate(victim, device="cpu", episodes=2))
    fresh, count = received(runner.on(runner.loaded, runner.sampling), order[1])
    received(runner, order[0])
    recalled, fewer = received(runner, order[1])
    assert torch.equal(recalled, fresh) and fewer == count - 4
