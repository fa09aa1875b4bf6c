import hashlib
import random
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from robustgate import Gate, GateError
from robustgate.formats import files
from robustgate.tools.scaffold.recognition import recognise
from tests.project import ROOT
from tests.threats.watching import watch
from tests.toys import linear, toy

LANDER = ROOT / "fixtures/lander_ppo/model.zip"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def victim(kind, path, acts="box", **keys):
    env = {"id": "tests.toys:Shapes-v0", "kwargs": {"acts": acts}}
    return {"format": kind, "checkpoint": str(path), "env": env, **keys}


@torch.no_grad()
def assert_acts_as(spec, policy):
    assert recognise(Path(spec["checkpoint"])).format == spec["format"]
    for step in watch(spec, episodes=3).steps:
        np.testing.assert_allclose(step.actions, policy(step.timestep.clean), atol=1e-5)


def mlp(outputs, activation, inputs=5):
    return nn.Sequential(
        nn.Linear(inputs, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, outputs)
    )


def export(kind, module, path, size):
    example = (torch.zeros(size or 2, module.in_features if hasattr(module, "in_features") else 5),)
    shapes = None if size else ({0: torch.export.Dim("batch")},)
    if kind == "torchscript":
        torch.jit.script(module).save(path)
    elif kind == "torch_export":
        torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), path)
    else:
        torch.onnx.export(
            module, example, path, dynamic_shapes=shapes, external_data=False, verbose=False
        )


@pytest.mark.parametrize(
    ("kind", "name", "size"),
    [
        ("torchscript", "policy.pt", None),
        *(("torch_export", "policy.pt2", size) for size in (None, 1, 2)),
        *(("onnx", "policy.onnx", size) for size in (None, 1)),
    ],
)
def test_an_export_acts_as_its_module(tmp_path, kind, name, size):
    module = mlp(2, nn.Tanh).eval()
    export(kind, module, tmp_path / name, size)
    spec = victim(kind, tmp_path / name, trust=kind != "onnx")
    assert_acts_as(spec, lambda seen: module(seen).clamp(-1, 3))
    result = Gate(spec, episodes=2).cvar(attack="pgd", objective="policy", budget=0.1).measure()
    assert (result.verdict, result.details.get("gradient_free", False)) == (None, False)


class Rounded(nn.Module):
    def forward(self, action):
        return (action * 1e4).round() / 1e4


def test_onnx_that_is_attacked_without_gradients_says_so_in_its_verdict(project):
    module = nn.Sequential(linear(), Rounded()).eval()
    module.in_features = module[0].in_features
    export("onnx", module, project.folder / "thresholds/policy.onnx", None)
    spec = {"format": "onnx", "checkpoint": "policy.onnx", "env": toy()["env"]}
    project.thresholds(
        {"check": "retention", "attack": "pgd", "budget": 0.2, "min": 0.5}, victim=spec
    )
    outcome = project.run()
    assert outcome.results["checks"][0]["value"] == pytest.approx(0.8, abs=0.005)
    assert "episodes (policy) without gradients" in outcome.output


@pytest.mark.parametrize("kind", ["torchscript", "torch_export", "torch_module"])
def test_a_file_that_holds_code_needs_trust(kind):
    with pytest.raises(GateError, match="trust: true"):
        Gate(victim(kind, "policy.pt"))


def test_a_pickled_module_runs_only_when_trusted(tmp_path):
    torch.save(module := mlp(4, nn.ReLU), tmp_path / "policy.pt")
    with pytest.raises(GateError, match="would run code"):
        recognise(tmp_path / "policy.pt")
    (step, *_) = watch(victim("torch_module", tmp_path / "policy.pt", "one", trust=True)).steps
    assert step.actions.tolist() == module(step.timestep.clean).argmax(1).tolist()


def test_rsl_rl_as_its_own_model_acts(tmp_path):
    from rsl_rl.models import MLPModel

    def model(outputs, **settings):
        seen = TensorDict({"policy": torch.randn(9, 5) * 3 + 1}, [9])
        made = MLPModel(
            seen, {"all": ["policy"]}, "all", outputs, (8, 8), obs_normalization=True, **settings
        )
        made.update_normalization(seen)
        return made.eval()

    def policy(seen):
        return actor(TensorDict({"policy": seen}, [len(seen)]))

    actor, critic = model(2, distribution_cfg={"class_name": "GaussianDistribution"}), model(1)
    torch.save(
        {"actor_state_dict": actor.state_dict(), "critic_state_dict": critic.state_dict()},
        tmp_path / "new.pt",
    )
    assert_acts_as(victim("rsl_rl", tmp_path / "new.pt"), policy)
    assert hasattr(Gate(victim("rsl_rl", tmp_path / "new.pt")).victim, "value")
    older = {
        "std": torch.ones(2),
        **actor.mlp.state_dict(prefix="actor."),
        **mlp(1, nn.ELU, 7).state_dict(prefix="critic."),
    }
    torch.save(
        {"model_state_dict": older, "obs_norm_state_dict": actor.obs_normalizer.state_dict()},
        tmp_path / "old.pt",
    )
    assert_acts_as(victim("rsl_rl", tmp_path / "old.pt"), policy)


def test_cleanrls_ppo_and_dqn(tmp_path):
    path, value = tmp_path / "agent.cleanrl_model", mlp(1, nn.Tanh).state_dict(prefix="critic.")
    actor, q_network, mean = mlp(4, nn.Tanh), mlp(4, nn.ReLU), mlp(2, nn.Tanh)
    torch.save(value | actor.state_dict(prefix="actor."), path)
    assert_acts_as(victim("cleanrl", path, "one"), lambda seen: actor(seen).argmax(1))
    torch.save(q_network.state_dict(prefix="_orig_mod.network."), path)
    assert_acts_as(victim("cleanrl", path, "one"), lambda seen: q_network(seen).argmax(1))
    torch.save(
        value | mean.state_dict(prefix="actor_mean.") | {"actor_logstd": torch.zeros(1, 2)}, path
    )
    with pytest.raises(GateError, match="does not save the statistics"):
        _ = Gate(victim("cleanrl", path)).victim
    statistics = {"mean": [1] * 5, "std": [2] * 5}
    assert_acts_as(
        victim("cleanrl", path, normalize=statistics), lambda x: mean((x - 1) / 2).clamp(-1, 3)
    )


def test_cleanrls_td3(tmp_path):
    def named(network, last):
        names = {"0": "fc1", "2": "fc2", "4": last}
        return {names[key[0]] + key[1:]: each for key, each in network.state_dict().items()}

    actor, scale = (
        mlp(2, nn.ReLU),
        {"action_scale": torch.full((2,), 2.0), "action_bias": torch.ones(2)},
    )
    torch.save((named(actor, "fc_mu") | scale, named(mlp(1, nn.ReLU, 7), "fc3")), tmp_path / "td3")
    assert_acts_as(victim("cleanrl", tmp_path / "td3"), lambda seen: actor(seen).tanh() * 2 + 1)
    result = (
        Gate(victim("cleanrl", tmp_path / "td3"), episodes=2)
        .cvar(attack="pgd", budget=0.1)
        .measure()
    )
    assert list(result.details["objectives"]) == ["policy", "critic", "noise"]


def dreamer_weights():
    """dreamerv3-torch's names and shapes: 8 units, 2 latents of 32 classes, and 16x16 frames."""
    weights = {"_wm.dynamics.W": torch.randn(1, 8), "_task_behavior.ema_vals": torch.zeros(2)}

    def layer(name, shape, norm=None):
        weights[f"{name}.weight"] = torch.randn(shape) / 3
        weights[f"{norm or name}.bias"] = torch.randn(shape[0])
        if norm:
            weights[f"{norm}.weight"] = torch.ones(shape[0])

    for index, inputs in ((0, 3), (3, 4)):
        at = "_wm._orig_mod.encoder._cnn.layers"
        layer(f"{at}.{index}", (4, inputs, 4, 4), f"{at}.{index + 1}.norm")
    for name, inputs in {"img_in": 64 + 1, "img_out": 8, "obs_out": 8 + 64}.items():
        layer(f"_wm.dynamics._{name}_layers.0", (8, inputs), f"_wm.dynamics._{name}_layers.1")
    layer("_wm.dynamics._cell.layers.GRU_linear", (24, 16), "_wm.dynamics._cell.layers.GRU_norm")
    for name in ("imgs", "obs"):
        layer(f"_wm.dynamics._{name}_stat_layer", (64, 8))
    heads = {"_task_behavior.actor": 1, "_task_behavior.value": 255, "_wm.heads.reward": 255}
    for at, outputs in heads.items():
        name = f"{at}.layers.{at.rpartition('.')[2].title()}"
        layer(f"{name}_linear0", (8, 72), f"{name}_norm0")
        layer(f"{at}.mean_layer", (outputs, 8))
    return weights


@pytest.mark.slow
def test_dreamerv3_torch_takes_its_settings_from_the_weights_and_has_every_objective(tmp_path):
    torch.save({"agent_state_dict": dreamer_weights()}, tmp_path / "latest.pt")
    assert recognise(tmp_path).format == "dreamerv3_torch"
    env = {"id": "dmc/cartpole-balance", "max_steps": 2}
    spec = {"format": "dreamerv3-torch", "checkpoint": str(tmp_path), "env": env}
    result = Gate(spec, episodes=2, audit=False).cvar(attack="fgsm", budget="8/255").measure()
    assert (len(result.details["objectives"]), result.verdict) == (7, None)
    assert result.provenance["victim"]["env"]["pixels"]["size"] == [16, 16]
    with pytest.raises(GateError, match="trained on the image sizes"):
        _ = Gate(spec | {"env": env | {"pixels": {"size": 32}}}).victim


def lander(checkpoint=LANDER, **keys):
    return Gate({"format": "sb3", "checkpoint": str(checkpoint), "env": "LunarLander-v3", **keys})


def test_a_hub_path_and_a_pin(monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append((a, k)) or LANDER
    )
    digest = hashlib.sha256(LANDER.read_bytes()).hexdigest()
    assert lander("hf://team/lander@v2/runs/model.zip", sha256=digest.upper()).victim
    assert asked == [(("team/lander", "runs/model.zip"), {"revision": "v2"})]
    with pytest.raises(GateError, match=f"{digest}, not the pinned"):
        _ = lander(sha256="a" * 64).victim


def test_a_git_lfs_pointer(tmp_path):
    (tmp_path / "model.zip").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    )
    with pytest.raises(GateError, match="git lfs pull"):
        _ = lander(tmp_path / "model.zip").victim


def test_a_checkpoint_that_unpacks_to_too_much(monkeypatch):
    monkeypatch.setattr(files, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(GateError, match="unpacks to"):
        _ = lander().victim


def test_a_checkpoint_saved_on_cuda(tmp_path, monkeypatch):
    network = mlp(4, nn.ReLU)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(network.state_dict(prefix="network."), tmp_path / "dqn.pt")
    assert b"cuda:3" in (tmp_path / "dqn.pt").read_bytes()
    assert_acts_as(
        victim("cleanrl", tmp_path / "dqn.pt", "one"), lambda seen: network(seen).argmax(1)
    )


@pytest.mark.parametrize(
    "kind",
    ["sb3", "dreamerv3", "r2dreamer", "tdmpc2", "dreamerv3_torch", "cleanrl", "rsl_rl", "onnx"],
)
def test_damaged_checkpoints_raise_only_our_own_errors(tmp_path, kind):
    draw, path = random.Random(0), tmp_path / "checkpoint"
    torch.save(mlp(4, nn.ReLU).state_dict(prefix="network."), path)
    sources, refused = [LANDER.read_bytes(), path.read_bytes(), b"", b"text"], 0
    for _ in range(25):
        data = bytearray(draw.choice(sources))
        data = data[: draw.randrange(len(data) + 1)] if draw.random() < 0.3 else data
        for _ in range(3 * bool(data)):
            data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            _ = Gate(victim(kind, path, "one")).victim
        except GateError:
            refused += 1
    assert refused > 15


class TwoOutputs(nn.Module):
    def forward(self, observation):
        return observation[:, :2] * 0, observation[:, :2].tanh()


def test_onnx_with_several_outputs_needs_one_named(tmp_path):
    path, names = tmp_path / "policy.onnx", ["log_std", "mean"]
    torch.onnx.export(
        TwoOutputs().eval(), (torch.zeros(1, 5),), path, output_names=names, external_data=False
    )
    with pytest.raises(GateError, match="set `output_name`"):
        _ = Gate(victim("onnx", path)).victim
    spec = victim("onnx", path, output_name="mean", action_range="env")
    assert_acts_as(spec, lambda seen: seen[:, :2].tanh())


def test_an_export_that_mixes_its_batch_is_refused(tmp_path):
    module = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 2))
    torch.jit.trace(module, torch.randn(4, 5), check_trace=False).save(tmp_path / "policy.pt")
    with pytest.raises(GateError, match="other episodes in its batch"):
        _ = Gate(victim("torchscript", tmp_path / "policy.pt", trust=True)).victim
