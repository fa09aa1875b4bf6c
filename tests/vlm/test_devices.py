"""Attacks and defenses on a make-believe device, which mixes with the CPU no more than a GPU.

torch's `meta` device will not do, since they read values back: to place a patch, or save an image.
"""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robustgate import GateError
from robustgate.evaluation.store import MemoryStore
from robustgate.vlm.attacks import outcome
from robustgate.vlm.evaluator import VlmEvaluator
from robustgate.vlm.images import as_tensor
from robustgate.vlm.models.settings import EndpointSpec
from robustgate.vlm.scenes.format import read_scenes
from robustgate.vlm.settings import VLM_ATTACKS, VlmDefense
from tests.vlm.test_attacks import DIFFUSION, requirement

SECOND = torch.device("cpu", 1)
_MAY_MIX = (Tensor.__getitem__, torch._has_compatible_shallow_copy_type)


def is_moved(tensor):
    return getattr(tensor, "is_on_second", False)


class SecondDevice(TorchFunctionMode):
    """Marks the tensors that were sent to it, and all that comes of them."""

    def __init__(self):
        super().__init__()
        self.layers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves([args, kwargs])
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        devices = [each for each in leaves if isinstance(each, torch.device)]
        moved = any(map(is_moved, tensors))
        if func == Tensor.device.__get__:
            return SECOND if moved else func(*args)
        if func == Tensor.data.__set__:  # as `Module.to` moves a weight
            args[0].is_on_second = is_moved(args[1])
        elif devices or func is Tensor.cpu:
            moved = SECOND in devices
        elif moved and func not in _MAY_MIX:
            assert func is not Tensor.numpy, "numpy cannot read the second device"
            assert all(is_moved(x) or not x.ndim for x in tensors), f"{func} mixes two devices"
        if func is torch.conv2d:
            self.layers.append(moved)
        result = func(*args, **kwargs or {})
        if func in (Tensor.to, Tensor.cpu) and moved != is_moved(result):
            result = result.clone()
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                each.is_on_second = moved
        return result


@pytest.fixture
def evaluator(server):
    return VlmEvaluator(EndpointSpec(**server.victim()), SECOND, 0, MemoryStore(), print)


def layers_moved(run):
    with SecondDevice() as device:
        run()
    return set(device.layers)


ATTACKS = [{"name": name, "steps": 2} for name, keys in VLM_ATTACKS.items() if "steps" in keys]


@pytest.mark.parametrize(
    "attack",
    [*ATTACKS, {"name": "advedm", "steps": 2, "edit": "remove"}, {"name": "anyattack"}],
    ids=str,
)
def test_an_attack_runs_on_the_chosen_device(evaluator, server, tiny, scenes, attack):
    wanted = requirement(server, tiny, scenes, attack)
    assert layers_moved(lambda: evaluator.attacked(wanted, read_scenes(scenes)[:1])) == {True}


def test_a_latent_pipeline_runs_on_the_chosen_device(evaluator, server, pipelines, scenes):
    attack = {"name": "advdiffvlm", "steps": 1, "diffusion": pipelines / "text"}
    wanted = requirement(server, pipelines, scenes, attack)
    assert layers_moved(lambda: evaluator.attacked(wanted, read_scenes(scenes)[:1])) == {True}


def test_an_attack_through_a_defense_runs_on_the_chosen_device(evaluator, server, tiny, scenes):
    wanted = requirement(server, tiny, scenes, {"name": "m_attack", "steps": 1, "eot": 1})
    known = VlmDefense(name="freqpure", diffusion={"model": DIFFUSION, "size": 32}, rounds=1)
    batch = read_scenes(scenes)[:1]
    assert layers_moved(lambda: evaluator.attacked(wanted, batch, known)) == {True}


def test_an_image_left_on_the_cpu_would_be_noticed(evaluator, server, tiny, scenes, monkeypatch):
    monkeypatch.setattr(outcome, "as_tensor", lambda image, device: as_tensor(image))
    wanted = requirement(server, tiny, scenes, {"name": "m_attack"})
    with pytest.raises(GateError, match="mixes two devices"):
        layers_moved(lambda: evaluator.attacked(wanted, read_scenes(scenes)[:1]))
