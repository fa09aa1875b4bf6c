"""Models that stable-worldmodel builds, against that library's own rollouts."""

import json

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from PIL import Image

from robustgate import Gate, GateError, Noise
from robustgate.formats.reading import read_any_victim
from robustgate.formats.stable_worldmodel import model_classes
from robustgate.threats.objectives import imagine

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def config(name):
    parts = f"stable_worldmodel.wm.{name.lower()}"
    vit = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    sizes = dict(
        num_frames=3, depth=1, heads=2, mlp_dim=16, input_dim=16, hidden_dim=16, dim_head=8
    )
    return {
        "_target_": f"{parts}.{name}",
        "encoder": {
            "_target_": "transformers.ViTModel",
            "config": {
                "_target_": "transformers.ViTConfig",
                "image_size": 16,
                "patch_size": 4,
                **vit,
            },
        },
        "predictor": {"_target_": f"{parts}.module.Predictor", "dropout": 0.5, **sizes},
        "action_encoder": {"_target_": f"{parts}.module.Embedder", "input_dim": 2, "emb_dim": 16},
    }


@pytest.fixture(params=["LeWM", "PLDM"])
def saved(request, tmp_path):
    torch.manual_seed(0)
    with model_classes():
        model = instantiate(config(request.param)).eval()
    for parameter in model.predictor.parameters():
        parameter.data.normal_(0, 0.3)  # its action gates start at zero
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "config.json").write_text(json.dumps(config(request.param)))
    Image.new("RGB", (16, 16), "teal").save(tmp_path / "goal.png")
    env = {
        "id": "tests.toys:Screen-v0",
        "kwargs": {"shape": [16, 16, 3], "length": 20},
        "action_repeat": 2,
    }
    victim = {
        "format": request.param.lower(),
        "checkpoint": str(tmp_path),
        "env": env,
        "trust": True,
    }
    planner = {"name": "cem", "samples": 4, "elites": 2, "iterations": 1, "horizon": 2}
    goal = {"goal": str(tmp_path / "goal.png"), "planner": planner}
    return model, victim | goal | {"action_mean": 0.5, "action_std": 2}


@torch.no_grad()
def test_predictions_equal_the_librarys(saved):
    (model, spec), noise = saved, Noise.from_seeds([0, 1])
    images, actions = torch.rand(2, 3, 16, 16, 3), torch.randn(2, 7, 1)
    victim = Gate(spec, device="cpu").victim
    state = victim.initial_state(2)
    for step in range(3):
        belief = victim.observe(images[:, step], state, noise)
        state = victim.advance(belief, actions[:, step])
    ours = imagine(victim, belief, actions[:, 2:].unbind(1), noise)
    pixels = ((images - MEAN) / STD).permute(0, 1, 4, 2, 3)[:, None]
    theirs = model.rollout({"pixels": pixels}, ((actions - 0.5) / 2).repeat(1, 1, 2)[:, None])
    np.testing.assert_allclose(ours, theirs["predicted_emb"][:, 0, 3:], atol=1e-4)


def test_acpc_is_not_zero_and_the_planner_can_be_attacked(saved):
    gate = Gate(saved[1], episodes=2, audit=False)  # untrained, it plans alike whatever it sees
    screen = gate.acpc_screen(shift="gaussian_noise", severity=0.1, episodes=2).measure()
    assert min(screen.details["histories"]["acpc"]) > 0
    attacked = gate.cvar(attack="pgd", objective="rollout", budget="8/255").measure()
    assert attacked.details["attacked_share"] == 1
    assert ["could not have mattered" in note for note in attacked.notes] == [True]


def test_its_config_runs_only_when_trusted(saved):
    with pytest.raises(GateError, match="trust: true"):
        Gate(saved[1] | {"trust": False})


def test_a_candidate_takes_its_own_config_and_is_told_of_the_action_statistics(saved, tmp_path):
    spec = read_any_victim(saved[1] | {"config": str(tmp_path / "config.json")})[0]
    (other := tmp_path / "next").mkdir()
    (other / "config.json").write_text("{}")
    candidate = spec.with_checkpoint(other)
    assert (candidate.config, "action_mean" in candidate.notes[0]) == (other / "config.json", True)
