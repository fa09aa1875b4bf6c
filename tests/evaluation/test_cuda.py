"""What goes wrong on a GPU. Most of it is planted on the CPU or on torch's `meta` device."""

import io
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from robustgate import Decision, Gate, GateError
from robustgate.core import devices, isolation
from robustgate.core.errors import blame
from robustgate.core.isolation import isolated
from robustgate.envs import gl
from robustgate.formats.exported.torch_files import free_program, read_script
from robustgate.policy.trees import map_tensors, prepare_modules
from tests.formats.anywhere import loaded, victim
from tests.inside import runner_of
from tests.project import ROOT
from tests.toys import WEIGHTS, toy


@pytest.fixture
def broken_gpu(monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, ...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_try", refuse)
    monkeypatch.setattr(devices, "_faults", {})


def test_auto_falls_back_from_a_broken_gpu_and_says_so(broken_gpu):
    device = Gate(toy(), episodes=2).clean_return().measure().provenance["device"]
    assert device == "cpu (cuda:0 does not work: CUDA error: no kernel image is available)"


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_a_gpu_that_was_named_never_falls_back(broken_gpu, name):
    with pytest.raises(GateError, match=r"was asked for, but it does not work .*no kernel image"):
        Gate(toy(), device=name, episodes=2).clean_return().measure()


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_running_out_of_memory_names_the_setting(text):
    with pytest.raises(GateError, match="max_batch"), blame("the victim crashed"):
        raise RuntimeError(text)


class AsCudnnDoes(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        context.with_cudnn = torch.backends.cudnn.enabled
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        if context.with_cudnn:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return gradient


class Refusing(nn.Module):
    def forward(self, rows):
        return AsCudnnDoes.apply(rows) @ rows.new_tensor(WEIGHTS)[:, None]


class Plain(nn.Module):
    def forward(self, rows):
        return rows @ rows.new_tensor(WEIGHTS)[:, None]


class Remembering(nn.Module):
    """With a real LSTM, and a first state that is made on the CPU."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(len(WEIGHTS), 4, batch_first=True)

    def initial_state(self, batch):
        return torch.zeros(batch, 4), torch.zeros(batch, 4)

    def observe(self, rows, state, noise):
        _, after = self.lstm(rows[:, None], tuple(each[None] for each in state))
        return Plain()(rows) + 0.1 * after[0][0, :, :1], tuple(each[0] for each in after)

    def advance(self, belief, action):
        return belief[1]

    def act(self, belief, noise):
        return Decision(belief[0])


def retention(name, device="cpu"):
    gate = Gate(toy(f"{__file__}:{name}"), device=device, episodes=8)
    return gate.retention(attack="pgd", objective="policy", budget=0.1).measure().value


def test_an_rnn_that_cudnn_will_not_differentiate_is_attacked_all_the_same():
    assert retention("Refusing") == retention("Plain") < 0.95
    assert torch.backends.cudnn.enabled


def test_a_first_state_is_moved_to_the_victims_device():
    controller = runner_of(Gate(toy(f"{__file__}:Remembering"), device="cpu")).shipped
    state = replace(controller, device=torch.device("meta")).initial_memory(2).state
    assert [each.is_meta for each in state] == [True, True]


class Pinned(nn.Module):
    """Tracing writes the device of its zeros, and its constant, into the graph."""

    def forward(self, rows):
        zeros = torch.zeros(3, device=rows.device)
        return torch.cat([rows + torch.tensor([1.0, 2.0, 3.0]).to(rows), zeros.expand_as(rows)], 1)


def exported(kind):
    file, rows = io.BytesIO(), torch.ones(1, 3)
    if kind == "program":
        torch.export.save(torch.export.export(nn.Sequential(Pinned()), (rows,)), file)
        return free_program(torch.export.load(io.BytesIO(file.getvalue())).module())
    torch.jit.save(torch.jit.trace(nn.Sequential(Pinned()), rows), file)
    return read_script(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["script", "program"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_export_follows_its_input_to_another_device(kind, device):
    module = exported(kind)
    assert module(torch.ones(1, 3)).tolist() == [[2, 3, 4, 0, 0, 0]]
    module.eval = lambda: module  # an exported program has no modes
    prepare_modules(module, torch.device(device))
    assert module(torch.ones(1, 3, device=device)).device.type == device


class Loose(nn.Module):
    """None of its tensors is a parameter or a buffer."""

    def __init__(self):
        super().__init__()
        self.gain, self.shifts = torch.full((3,), 0.5), [torch.ones(3)]
        self.by_name = {"bias": torch.ones(3)}

    def forward(self, rows):
        return (rows * self.gain + self.shifts[0] + self.by_name["bias"])[:, :2]


class OnPair(nn.Module):
    def forward(self, pair):
        return (pair[0] + pair[1]) * torch.tensor([0.1, 0.2, 0.3])


class OnDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.loose = OnPair(), Loose()

    def forward(self, seen):
        return self.loose(self.inner((seen["goal"], seen["position"] - torch.ones(3))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["pickled", "scripted", "traced"])
def test_tensors_that_are_not_buffers_move_with_the_victim(tmp_path, kind):
    path, module, seen = tmp_path / "policy.pt", nn.Sequential(Loose()), torch.ones(1, 3)
    if kind == "traced":
        module, seen = OnDict(), {"goal": seen, "position": seen}
        torch.jit.trace(module, (seen,)).save(path)
    elif kind == "scripted":
        torch.jit.script(module).save(path)
    else:
        torch.save(module, path)
    sees, stored_as = "dict" if kind == "traced" else "vector", "torchscript"
    spec = victim("torch_module" if kind == "pickled" else stored_as, path, sees)
    policy = loaded(spec).controller.victim
    torch.testing.assert_close(policy.observe(seen, None, None), module(seen))
    prepare_modules(policy, torch.device("meta"))
    assert policy.observe(map_tensors(lambda rows: rows.to("meta"), seen), None, None).is_meta


@pytest.mark.filterwarnings("ignore")
def test_a_script_that_was_traced_on_a_gpu_runs_without_one():
    traced = torch.jit.trace(Pinned(), torch.ones(1, 3))
    for node in traced.graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "DeviceObjType":
            node.s_("value", "cuda:7")
    file = io.BytesIO()
    torch.jit.save(traced, file)
    with pytest.raises(RuntimeError):
        torch.jit._serialization.load(io.BytesIO(file.getvalue()), "cpu")(torch.ones(1, 3))
    freed = read_script(io.BytesIO(file.getvalue()))
    assert freed(torch.ones(1, 3)).tolist() == [[2, 3, 4, 0, 0, 0]]


has_fp32_precision = pytest.mark.skipif(torch.__version__ < "2.9", reason="it came with torch 2.9")

NEWER_TF32 = """
import torch
from robustgate import Gate
from robustgate.core.devices import precision
from tests.toys import toy
before = precision()
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.backends.cuda.matmul.fp32_precision = "tf32"
after = precision()
Gate(toy(), episodes=2).retention(attack="fgsm", budget=0.1).measure()
assert precision() == after != before
"""


@pytest.mark.slow
@has_fp32_precision
def test_the_newer_tf32_settings_are_kept_and_fingerprinted():
    subprocess.run([sys.executable, "-c", NEWER_TF32], cwd=ROOT, check=True)


@pytest.fixture
def planted_gpu(monkeypatch):
    """For the settings that a GPU brings. No generator of its own is seeded."""
    monkeypatch.setattr(devices, "_faults", {0: None})
    monkeypatch.setattr(isolation, "seeded", nullcontext)


@has_fp32_precision
def test_float32_is_not_rounded_on_a_gpu_unless_the_team_asks(planted_gpu, monkeypatch):
    before = devices.precision()
    with isolated(0):
        assert "tf32" in before and "tf32" not in devices.precision()
    assert devices.precision() == before
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=True))
    with isolated(0):
        assert torch.backends.cudnn.allow_tf32


def test_attention_takes_no_fused_kernel_on_a_gpu(planted_gpu):
    def backward_pass():
        tokens = torch.ones(1, 1, 4, 8, requires_grad=True)
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).grad_fn.name()

    with isolated(0):
        assert "Attention" not in backward_pass()
    assert "Attention" in backward_pass()
    assert not torch.are_deterministic_algorithms_enabled()


def test_pictures_are_rendered_on_the_victims_gpu(monkeypatch):
    gl.import_simulator("mujoco")
    egl = import_module("mujoco.egl.egl_ext")
    assert {gl._cuda_index(egl, each) for each in egl.eglQueryDevicesEXT()} <= {None, *range(64)}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "_faults", {0: None})
    monkeypatch.setattr(egl, "eglQueryDevicesEXT", lambda: [None, 1, 0])
    monkeypatch.setattr(gl, "_cuda_index", lambda egl, device: device)
    gl._render_beside_the_victim()
    assert os.environ == {"MUJOCO_EGL_DEVICE_ID": "2"}


@pytest.mark.cuda
def test_a_real_lstm_is_attacked_on_a_gpu_as_on_the_cpu(gpu):
    on_cpu = retention("Remembering")
    assert retention("Remembering", gpu) == pytest.approx(on_cpu, abs=0.01)
    assert on_cpu < 0.95


@pytest.mark.cuda
def test_the_gpus_generator_is_seeded_and_put_back():
    device, draws = devices.choose_device("cuda"), []
    state = torch.cuda.get_rng_state(device)
    for seed in (1, 1, 2):
        with isolated(seed):
            draws.append(torch.rand(3, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(state, torch.cuda.get_rng_state(device))


@pytest.mark.cuda
def test_a_pixel_attack_repeats_to_the_bit_on_a_gpu(gpu):
    def value():
        gate = Gate(ROOT / "fixtures/reacher_plain/victim.yaml", device=gpu, episodes=4)
        attack = {"name": "pgd", "after": {"resize": 0.5, "blur": 0.5}}
        return gate.retention(attack=attack, objective="dynamics", budget=4 / 255).measure().value

    assert value() == value()


@pytest.mark.cuda
def test_an_adversary_trains_on_a_gpu(gpu):
    gate = Gate(toy(f"{__file__}:Plain"), device=gpu, episodes=8)
    attack = {"name": "learned", "train_steps": 4000}
    assert gate.retention(attack=attack, budget=0.1).measure().value < 0.95
