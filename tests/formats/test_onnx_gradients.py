"""Gradients through ONNX graphs, against those of the module that was exported."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from robustgate import Gate
from robustgate.core.noise import Noise
from robustgate.formats.exported import onnx_file, onnx_operators
from robustgate.report.files import results_document
from robustgate.report.result import Run
from tests.formats.anywhere import assert_plays_as, loaded, victim
from tests.formats.recurrent import Recurrent, as_onnx
from tests.formats.test_recurrent_exports import assert_gradients_as, assert_remembers_as

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Of(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def dense():
    activations = [nn.ELU(), nn.SELU(), nn.CELU(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.PReLU()]
    activations += [nn.LeakyReLU(), nn.Softplus(), nn.Softsign(), nn.Hardswish(), nn.ReLU6()]
    activations += [nn.Hardsigmoid(), nn.LayerNorm(6), nn.Softmax(-1), nn.LogSoftmax(-1)]
    each = Of(lambda x, *layers: torch.cat([layer(x) for layer in layers], 1), *activations)
    return nn.Sequential(nn.Linear(3, 6), each, nn.Linear(6 * len(activations), 2))


def shuffled():
    def mix(x, head):
        wide = torch.stack([x.flip(1), x[:, [2, 0, 1]], x.sin()], 1).transpose(1, 2).flatten(1)
        left, right = wide[:, :8].chunk(2, 1)
        size = wide[:, ::2].norm(dim=1, keepdim=True) + wide.amax(1, keepdim=True)
        return head(torch.where(left > 3, left, right**2).repeat(1, 2) / size.expand(-1, 8))

    return Of(mix, nn.Linear(8, 2))


def convolutional():
    norm = nn.BatchNorm2d(3)
    norm.running_mean += 0.3
    return nn.Sequential(
        *(norm, nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.ReLU()),
        *(nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 2, padding="same", groups=2), nn.GroupNorm(2, 4)),
        *(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Conv2d(4, 4, 2, 2, 1, 2), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )


def over_a_history(kind):
    rnn = kind(1, 4, batch_first=True, bidirectional=True)
    return Of(lambda x, rnn, head: head(rnn(x[..., None])[0][:, 1]), rnn, nn.Linear(8, 2))


def indexed():
    def mix(x, head):
        guarded = x.nan_to_num().clone()
        guarded[:, 1] = x[:, 0] % 1.5
        picked = x.gather(1, x.argmax(1, keepdim=True)) * x.topk(2).values.prod(1, keepdim=True)
        outer = torch.einsum("bi,bj->bij", guarded, x.cumsum(1)).tril()
        return head(outer.flatten(1) / picked)

    return Of(mix, nn.Linear(9, 2))


def exported(module, folder, example=(1, 3), **keys):
    path = folder / "policy.onnx"
    torch.onnx.export(module.eval(), (torch.ones(example),), path, **{"dynamo": False, **keys})
    return path


DYNAMIC = {"input_names": ["obs"], "dynamic_axes": {"obs": {0: "n"}}}


@pytest.mark.parametrize(
    ("make", "example", "keys"),
    [
        (dense, (1, 3), {}),
        (dense, (2, 3), {"opset_version": 12}),
        (shuffled, (1, 3), {"opset_version": 11}),
        (shuffled, (1, 3), DYNAMIC),
        (indexed, (1, 3), {}),
        (indexed, (1, 3), {"dynamo": True, "verbose": False}),
        (lambda: over_a_history(nn.RNN), (1, 3), {}),
        (lambda: over_a_history(partial(nn.RNN, nonlinearity="relu")), (1, 3), DYNAMIC),
        (convolutional, (1, 3, 8, 8), {}),
        (lambda: over_a_history(nn.LSTM), (1, 3), {}),
        (lambda: over_a_history(nn.GRU), (1, 3), DYNAMIC),
        (lambda: nn.Linear(3, 2), (3,), {}),
        (lambda: Of(lambda x, f: f(x[:, None].squeeze(1)), nn.Linear(3, 2)), (1, 3), DYNAMIC),
    ],
)
def test_the_gradient_is_the_modules(tmp_path, make, example, keys):
    module, is_image = make(), len(example) == 4
    path = exported(module, tmp_path, example, **keys)
    spec = victim("onnx", path, "image", pixel_range=1) if is_image else victim("onnx", path)
    found = loaded(spec)
    assert found.controller.has_gradients, found.spec.notes
    seen = (torch.rand(3, 8, 8, 3) if is_image else 2 + 4 * torch.rand(3, 3)).requires_grad_()
    outputs = (
        found.controller.victim.observe(seen, None, None),
        module(seen.permute(0, 3, 1, 2) if is_image else seen),
    )
    ours, expected = (torch.autograd.grad(each.square().sum(), seen)[0] for each in outputs)
    torch.testing.assert_close(ours, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
    # The meta device catches a tensor that stays on the host.
    policy = found.controller.victim.to("meta")
    assert policy.observe(seen.detach().to("meta").requires_grad_(), None, None).is_meta


def test_a_recurrent_graph_from_the_newer_exporter(tmp_path):
    path = as_onnx(network := Recurrent(), tmp_path / "policy.onnx", dynamo=True, verbose=False)
    assert_remembers_as(victim("onnx", path), network)
    assert_gradients_as(victim("onnx", path), network)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (
            lambda x, f: f(x * (x[:, None] * torch.eye(3)).det()[:, None] / 64),
            "its operator Det is not one that is converted",
        ),
        (lambda x, f: f(x.floor()), "its output has no slope"),
        (lambda x, f: f(x.cos()), "its conversion to torch does not match onnxruntime"),
    ],
)
def test_a_graph_without_gradients_says_why_and_still_plays(tmp_path, monkeypatch, function, why):
    monkeypatch.setitem(onnx_operators.OPERATORS, "Cos", torch.sin)
    spec = victim("onnx", exported(module := Of(function, nn.Linear(3, 2)), tmp_path))
    assert_plays_as(spec, lambda x: module(x).clamp(-4, 10))
    result = Gate(spec, episodes=2).cvar(attack="pgd", objective="policy", budget=0.1).measure()
    assert result.details["gradient_free"]
    assert f"The graph has no gradients, since {why}." in result.notes


def test_onnxruntime_makes_the_decision(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_operators.OPERATORS, "Cos", lambda x: x.cos() + 3e-4)
    path = exported(Of(lambda x: x[:, :2].cos()), tmp_path)
    controller = loaded(victim("onnx", path, acts="unit")).controller
    noise = Noise.from_seeds([0])
    seen = torch.full((1, 3), 2.0, requires_grad=True)
    with torch.no_grad():
        judged = controller.choose(
            controller.perceive(seen, controller.initial_memory(1), noise), noise
        )
    assert controller.has_gradients
    np.testing.assert_allclose(judged[0].action, np.cos(2), atol=1e-6)


def test_a_baseline_that_was_stored_without_gradients_still_serves(project, monkeypatch):
    spec = victim("onnx", exported(dense(), project.folder))
    threat = {"attack": "pgd", "objective": "policy", "budget": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(onnx_file, "add_gradients", lambda *_: "it is from before")
        result = Gate(spec, episodes=4).cvar(**threat).measure()
    stored = project.folder / "results.json"
    stored.write_text(results_document(Run((replace(result, verdict="pass"),))))
    again = Gate(spec, episodes=4).no_regression(baseline=stored, metric="cvar", **threat).measure()
    assert (again.value, again.details["gradient_free"]) == (0, True)
    assert any("both faced `square`" in each for each in again.notes)
