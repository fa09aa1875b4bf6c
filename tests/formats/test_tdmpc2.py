"""Checkpoints in each of TD-MPC2's key layouts, against the same networks in plain torch."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from torch import nn

from robustgate import Gate, GateError, Noise
from robustgate.formats import tdmpc2
from tests.inside import session_of

LATENT, WIDTH, BINS, CRITICS = 16, 12, 101, 3
SMALL = {"name": "mppi", "samples": 16, "elites": 4, "policy_samples": 2, "iterations": 2}


def network(*sizes, normed_output=False):
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Mish()]
    for layer in layers[1::3]:
        nn.init.normal_(layer.weight, 1, 0.3)
        nn.init.normal_(layer.bias, 0, 0.3)
    return nn.Sequential(*layers[: -1 if normed_output else -2])


def simplex(features):
    return features.reshape(len(features), -1, 8).softmax(2).flatten(1)


def scalar(logits):
    mean = logits.softmax(1) @ torch.linspace(-10, 10, BINS)
    return mean.sign() * (mean.abs().exp() - 1)


def fused(name):
    """From the numbering of separate layers to that of a linear layer which owns its norm."""
    index, kind = name.split(".")
    return f"{int(index) // 3}.{'ln.' * (int(index) % 3)}{kind}"


def build(pixels=False):
    torch.manual_seed(0)
    convolutions = [
        nn.Conv2d(9, 1, 7, 2),
        nn.Conv2d(1, 1, 5, 2),
        nn.Conv2d(1, 1, 3, 2),
        nn.Conv2d(1, 1, 3),
    ]
    image = [nn.Identity(), nn.Identity(), *(x for conv in convolutions for x in (conv, nn.ReLU()))]
    encoder = (
        nn.Sequential(*image[:-1], nn.Flatten())
        if pixels
        else network(24, WIDTH, LATENT, normed_output=True)
    )
    return {
        f"_encoder.{'rgb' if pixels else 'state'}": encoder,
        "_dynamics": network(LATENT + 6, WIDTH, WIDTH, LATENT, normed_output=True),
        "_reward": network(LATENT + 6, WIDTH, WIDTH, BINS),
        "_pi": network(LATENT, WIDTH, WIDTH, 12),
    }, [network(LATENT + 6, WIDTH, WIDTH, BINS) for _ in range(CRITICS)]


def state_dict(parts, critics, layout):
    weights = {}
    for prefix, part in parts.items():
        for name, tensor in part.state_dict().items():
            index, kind = name.split(".")
            if layout != "separate layers" and "rgb" not in prefix:
                name = fused(name)
            elif prefix == "_encoder.state":
                name = f"{int(index) + 1}.{kind}"
            elif prefix == "_dynamics":
                name = f"1.{kind}" if index == "7" else f"0.{name}"
            weights[f"{prefix}.{name}"] = tensor
    for number, name in enumerate(critics[0].state_dict()):
        stacked = torch.stack([critic.state_dict()[name] for critic in critics])
        if layout == "tensordict":
            groups = ("_Qs.params", "_detach_Qs_params", "_target_Qs_params")
            weights |= {f"{group}.{fused(name)}": stacked for group in groups}
        else:
            weights |= {f"{group}.params.{number}": stacked for group in ("_Qs", "_target_Qs")}
    if layout == "tensordict":
        weights |= {"log_std_min": torch.tensor(-10), "log_std_dif": torch.tensor(12)}
        weights |= {"_Qs.params.__batch_size": torch.Size([CRITICS]), "_Qs.params.__device": None}
    return weights


def gate(weights, folder, device="cpu", **env):
    torch.save({"model": weights}, folder / "agent.pt")
    victim = {"format": "tdmpc2", "checkpoint": str(folder / "agent.pt"), "planner": SMALL}
    return Gate(victim | {"env": {"id": "dmc/walker-walk", **env}}, device=device, episodes=2)


@pytest.mark.parametrize("layout", ["separate layers", "numbered critics", "tensordict"])
def test_every_layout_gives_the_networks_outputs(layout, tmp_path):
    parts, critics = build()
    victim, noise = (
        gate(state_dict(parts, critics, layout), tmp_path).victim,
        Noise.from_seeds([0, 1]),
    )
    observation, action = torch.randn(2, 24), torch.rand(2, 6)
    belief, latent = (
        victim.observe(observation, None, noise),
        simplex(parts["_encoder.state"](observation)),
    )
    after, joined = victim.predict(belief, action, noise), torch.cat([latent, action], 1)
    for ours, theirs in [
        (victim.latent(belief), latent),
        (victim.latent(after), simplex(parts["_dynamics"](joined))),
        (victim.reward(after), scalar(parts["_reward"](joined))),
        (victim.act(belief, noise).action, parts["_pi"](latent)[:, :6].tanh()),
        (victim.q(belief, action), sum(scalar(critic(joined)) for critic in critics) / CRITICS),
    ]:
        assert torch.allclose(ours, theirs, atol=1e-5)


def test_mish_is_torchs_own_over_the_whole_range():
    values = torch.cat([torch.linspace(-120, 120, 4801), torch.tensor([-1e30, 1e30])])
    exact = nn.functional.mish(values.double()).float()
    assert torch.allclose(tdmpc2.mish(values), exact, rtol=3e-7, atol=2e-6)
    (slopes,) = torch.autograd.grad(tdmpc2.mish(values.requires_grad_()).sum(), values)
    assert slopes.isfinite().all()


@torch.no_grad()
def test_a_plan_is_valued_by_two_drawn_critics_at_a_drawn_action(tmp_path, monkeypatch):
    parts, critics = build()
    victim = gate(state_dict(parts, critics, "tensordict"), tmp_path).victim
    episodes, samples = 60, 5
    monkeypatch.setattr(tdmpc2, "_CHUNK_ON_CPU", 7 * samples * WIDTH)
    noise, plans = Noise.from_seeds(range(episodes)), torch.rand(episodes, samples, 3, 6) * 2 - 1
    belief = victim.observe(torch.randn(episodes, 24), None, noise)
    scores = victim.score_plans(belief, plans, noise)

    latent, rewards = belief.latent.repeat_interleave(samples, 0), 0
    for step in range(3):
        joined = torch.cat([latent, plans[:, :, step].flatten(0, 1)], 1)
        rewards += 0.99**step * scalar(parts["_reward"](joined))
        latent = simplex(parts["_dynamics"](joined))
    mean, spread = parts["_pi"](latent).chunk(2, 1)
    draws = noise.fork("action").normal(samples, 6).flatten(0, 1)
    action = (mean + draws * (6 * spread.tanh() - 4).exp()).tanh()
    values = [scalar(critic(torch.cat([latent, action], 1))) for critic in critics]
    by_pair = torch.stack([rewards + 0.99**3 * (a + b) / 2 for a, b in combinations(values, 2)])
    matches = by_pair.view(-1, episodes, samples).isclose(scores, atol=1e-4).all(2)
    assert (matches.sum(0) == 1).all()
    assert matches.sum(1).min() >= 10  # each of the three pairs is drawn about 20 times

    rows = np.array([41, 3])
    alone = victim.score_plans(tdmpc2.Belief(belief.latent[rows]), plans[rows], noise.rows(rows))
    assert torch.allclose(alone, scores[rows], atol=1e-5)


def test_plans_are_scored_on_the_models_device(tmp_path):
    victim = gate(state_dict(*build(), "tensordict"), tmp_path).victim.to("meta")
    noise, plans = Noise.from_seeds([0, 1], "meta"), torch.zeros(2, 5, 3, 6, device="meta")
    belief = victim.observe(torch.zeros(2, 24, device="meta"), None, noise)
    scores = victim.score_plans(belief, plans, noise)
    assert (scores.device.type, scores.shape) == ("meta", (2, 5))


@pytest.mark.cuda
def test_plans_are_scored_on_a_gpu_as_on_the_cpu(gpu, tmp_path):
    weights, scores = state_dict(*build(), "tensordict"), []
    observation, plans = torch.randn(4, 24), torch.rand(4, 5, 3, 6)
    for device in ("cpu", gpu):
        loaded, noise = (
            gate(weights, tmp_path, device, max_steps=3),
            Noise.from_seeds(range(4), device),
        )
        belief = loaded.victim.observe(observation.to(device), None, noise)
        scores.append(loaded.victim.score_plans(belief, plans.to(device), noise).cpu())
    assert torch.allclose(*scores, atol=1e-4)
    assert loaded.cvar(attack="persistent", objective="latent", budget=0.1).measure().value > 0


def test_a_trained_agent_gives_its_authors_outputs(external):
    folder = external / "tdmpc2"
    trace = {name: torch.tensor(x).float() for name, x in np.load(folder / "trace.npz").items()}
    spec = {"format": "tdmpc2", "checkpoint": folder / "cartpole-swingup.pt", "planner": SMALL}
    victim = Gate(spec | {"env": "dmc/cartpole-swingup"}, device="cpu").victim
    noise = Noise.from_seeds(range(len(trace["action"])))
    belief = victim.observe(trace["observation"], None, noise)
    after = victim.predict(belief, trace["action"], noise)
    for ours, theirs in [
        (belief.latent, trace["latent"]),
        (after.latent, trace["next_latent"]),
        (victim.reward(after), trace["reward"].flatten()),
        (victim.q(belief, trace["action"]), trace["q"].mean(1).flatten()),
        (victim.act(belief, noise).action, trace["prior_action"]),
    ]:
        assert torch.allclose(ours, theirs, atol=1e-4)


def test_the_image_encoder_takes_a_stack_of_three_frames(tmp_path):
    parts, critics = build(pixels=True)
    loaded = gate(state_dict(parts, critics, "tensordict"), tmp_path, max_steps=2)
    flat = torch.rand(2, 1, 1, 9).expand(2, 64, 64, 9)  # which no shift changes
    belief = loaded.victim.observe({"image": flat}, None, Noise.from_seeds([0, 1]))
    assert torch.allclose(
        belief.latent, simplex(parts["_encoder.rgb"](flat.permute(0, 3, 1, 2) - 0.5))
    )
    env = loaded.clean_return().measure().provenance["victim"]["env"]
    assert env["frame_stack"] == {"frames": 3, "padding": "repeat"}


@pytest.mark.slow
def test_it_plans_in_closed_loop_under_attack(tmp_path):
    loaded = gate(state_dict(*build(), "tensordict"), tmp_path, max_steps=3)
    result = loaded.cvar(attack="pgd", budget=0.05).measure()
    assert list(result.details["objectives"]) == [
        "policy",
        "value",
        "critic",
        "latent",
        "rollout",
        "noise",
    ]
    victim = result.provenance["victim"]
    assert (victim["planner"]["horizon"], victim["planner"]["std"]) == (3, 2)
    assert (victim["env"]["flatten"], victim["env"]["action_repeat"]) == ("emitted", 2)
    assert loaded.victim.discount == 0.99


def test_weights_that_do_not_fit(tmp_path):
    weights = state_dict(*build(), "numbered critics")
    with pytest.raises(GateError, match="24 features and 6 actions"):
        _ = gate(weights, tmp_path, id="dmc/cheetah-run").victim
    with pytest.raises(GateError, match="not the layers"):
        _ = gate({k: v for k, v in weights.items() if not k.startswith("_pi.1")}, tmp_path).victim
    with pytest.raises(GateError, match="multi-task"):
        _ = gate(weights | {"_task_emb.weight": torch.ones(2, 2)}, tmp_path).victim


@pytest.mark.parametrize(
    ("success", "when"), [({}, "last"), ({"info": "solved"}, "last"), ({"when": "any"}, "any")]
)
def test_success_counts_at_the_last_step_unless_the_file_says(tmp_path, success, when):
    made = gate(state_dict(*build(), "tensordict"), tmp_path, id="metaworld/a", success=success)
    spec = session_of(made).thresholds.controller.complete()
    assert (spec.env.success.when, spec.env.success.info) == (when, success.get("info"))
    assert spec.complete() == spec
