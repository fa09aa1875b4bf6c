"""Exports with more in them than the actor: a tracker's motion, quantisation, AMP's objects."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from robustgate import GateError
from robustgate.tools.scaffold.recognition import recognise
from tests.formats import test_rsl_rl as rsl_rl
from tests.formats.anywhere import assert_plays_as, loaded, victim
from tests.formats.test_onnx_gradients import DYNAMIC, exported, over_a_history

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Tracker(nn.Module):
    def __init__(self, time_goes_to=None):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 2))
        self.motion, self.time_goes_to = torch.rand(20, 2), time_goes_to

    def forward(self, obs, time_step, hidden=None):
        frame = self.motion[time_step.long().squeeze(-1).clamp(max=19)]
        actions = 30 * self.actor(obs) + (frame if self.time_goes_to == "actions" else 0)
        if hidden is None:
            return actions, frame, -frame
        after = hidden + obs[:, :2] + (frame if self.time_goes_to == "state" else 0)
        return actions + hidden, frame, -frame, after


def tracker(folder, module, has_state=False):
    given = (torch.ones(1, 3), torch.ones(1, 1), torch.ones(1, 2))[: 2 + has_state]
    inputs, outputs = ["obs", "time_step", "h_in"], ["actions", "joint_pos", "joint_vel", "h_out"]
    names = {"input_names": inputs[: len(given)], "output_names": outputs[: len(given) + 1]}
    torch.onnx.export(module, given, folder / "policy.onnx", dynamo=False, **names)
    return victim("onnx", folder / "policy.onnx")


def slope(policy, seen):
    seen = seen.clone().requires_grad_()
    return torch.autograd.grad(policy(seen)[:, 0].sum(), seen)[0]


def test_a_tracker_loads_without_its_clock_and_is_not_clipped(tmp_path):
    spec = tracker(tmp_path, module := Tracker())
    assert_plays_as(spec, lambda seen: 30 * module.actor(seen))
    graph, seen = loaded(spec).controller.victim.module, torch.rand(5, 3)
    assert graph.state_axes == ()
    torch.testing.assert_close(slope(graph, seen), 30 * slope(module.actor, seen))


def test_a_tracker_keeps_its_memory(tmp_path):
    spec, hidden = tracker(tmp_path, module := Tracker(), has_state=True), []

    def act(seen):
        hidden.append(seen[:, :2])
        return 30 * module.actor(seen) + sum(hidden[:-1])

    assert_plays_as(spec | {"clip_actions": False}, act, hidden.clear)


@pytest.mark.parametrize("reached", ["actions", "state"])
def test_an_input_that_reaches_the_action_is_refused_by_name(tmp_path, reached):
    with pytest.raises(GateError, match=r"takes the inputs \['obs', 'time_step'\]"):
        loaded(tracker(tmp_path, Tracker(reached), has_state=reached == "state"))


class Calibration:
    def __init__(self):
        self.rows = iter(torch.linspace(0, 8, 64)[torch.randint(64, (200, 1, 3))].numpy() - 1)

    def get_next(self):
        return None if (row := next(self.rows, None)) is None else {"obs": row}


def mlp():
    return nn.Sequential(nn.Linear(3, 64), nn.ELU(), nn.Linear(64, 64), nn.ELU(), nn.Linear(64, 2))


def convolutional():
    layers = nn.Conv1d(1, 16, 2, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2)
    return nn.Sequential(nn.Unflatten(1, (1, 3)), *layers)


@pytest.mark.parametrize(
    ("make", "keys", "operator"),
    [
        (mlp, {}, "MatMulInteger"),
        (mlp, {"per_channel": True, "weight_type": quantization.QuantType.QUInt8}, "MatMulInteger"),
        (convolutional, {"weight_type": quantization.QuantType.QUInt8}, "ConvInteger"),
        (lambda: over_a_history(nn.LSTM), {}, "DynamicQuantizeLSTM"),
        (mlp, None, "QuantizeLinear"),
    ],
)
def test_a_quantised_graph_acts_row_by_row_and_keeps_its_slope(
    tmp_path, caplog, make, keys, operator
):
    caplog.set_level(logging.ERROR)
    plain, path = exported(module := make(), tmp_path, **DYNAMIC), tmp_path / "small.onnx"
    if keys is None:
        quantization.quantize_static(plain, path, Calibration())
    else:
        quantization.quantize_dynamic(plain, path, **keys)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    found, session = loaded(victim("onnx", path)), onnxruntime.InferenceSession(path)
    assert found.controller.has_gradients, found.spec.notes
    graph, seen = found.controller.victim.module, 2 + 4 * torch.rand(32, 3)
    alone = [session.run(None, {"obs": row[None].numpy()})[0][0] for row in seen]
    np.testing.assert_allclose(graph(seen), alone, atol=1e-6)
    ours, expected = slope(graph, seen), slope(module, seen)
    assert (ours - expected).norm() < 0.1 * expected.norm()
    np.testing.assert_allclose(graph(seen.requires_grad_()).detach(), alone, atol=1e-6)


class ForOneRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.estimator = nn.Linear(4, 2), nn.Linear(3, 1)

    def plainly(self, x):
        return self.actor(torch.cat([x, self.estimator(x).tanh()], 1))

    def forward(self, x):
        x = x.view(1, 3)
        estimate = self.estimator(x.detach()).tanh()
        print(estimate)
        return self.actor(torch.cat([x, estimate], 1))


def test_a_script_for_one_row_takes_many_and_hides_no_slope(tmp_path, capfd):
    torch.jit.script(module := ForOneRow()).save(path := tmp_path / "policy.pt")
    assert_plays_as(spec := victim("torchscript", path), module.plainly)
    graph, seen = loaded(spec).controller.victim.module, torch.rand(5, 3)
    torch.testing.assert_close(slope(graph, seen), slope(module.plainly, seen))
    assert not capfd.readouterr().out


class Statistics:
    def __init__(self):
        self.mean, self.count, self.seen = np.zeros(6), np.float64(100), np.ones(6, bool)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def with_extras(folder, actor, **extras):
    weights = rsl_rl.saved(2, actor=actor, critic=rsl_rl.model(None, 1, None))
    return rsl_rl.write(folder, weights | extras)


def test_the_objects_of_motion_priors_are_passed_over_and_never_run(tmp_path):
    actor, mark = rsl_rl.model(), tmp_path / "ran"
    extras = {"amp_normalizer": Statistics(), "amp_obs_normalizer": nn.BatchNorm1d(6)}
    spec = with_extras(tmp_path, actor, **extras, discriminator_hook=Touches(mark))
    assert recognise(tmp_path / "m.pt").format == "rsl_rl"
    assert_plays_as(spec, rsl_rl.acting(actor))
    assert not mark.exists()


@pytest.mark.parametrize(
    "key", ["obs_norm_state_dict", "normalizer", "amp_actor_normalizer", "step_statistics"]
)
def test_an_object_that_the_actor_may_need_is_refused(tmp_path, key):
    with pytest.raises(GateError, match=f"has the entry '{key}'"):
        loaded(with_extras(tmp_path, rsl_rl.model(), **{key: Statistics()}))
