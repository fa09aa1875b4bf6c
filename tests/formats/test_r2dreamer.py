import shutil

import numpy as np
import pytest
import torch
import yaml

from robustgate import Gate, GateError, Noise
from robustgate.api.thresholds import read_thresholds
from robustgate.formats.dreamer import symlog
from robustgate.formats.r2dreamer import Config
from tests.inside import runner_of
from tests.project import ROOT


def dreamer(folder, **env):
    return {"format": "r2dreamer", "checkpoint": str(folder), "env": env}


@pytest.fixture
def run(external, tmp_path):
    copy = shutil.copytree(external / "r2dreamer/vision", tmp_path / "run")
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o755)
    return copy


def edit_weights(run, edit):
    weights = torch.load(run / "latest.pt", weights_only=True)["agent_state_dict"]
    torch.save({"agent_state_dict": edit(weights)}, run / "latest.pt")


@pytest.mark.parametrize("name", ["vision", "proprio"])
def test_the_traces_of_the_original_implementation(external, name):
    folder = external / "r2dreamer" / name
    victim, noise = Gate(dreamer(folder), device="cpu").victim, Noise.from_seeds([0, 1])
    trace = {key: torch.tensor(array) for key, array in np.load(folder / "trace.npz").items()}
    state = victim.initial_state(2)
    for step in range(5):
        now = {key: array[step] for key, array in trace.items()}
        observation = {key[4:]: now[key] for key in now if key.startswith("obs.")}
        observation["image"] = observation.get("image", 0) / 255
        belief = victim.observe(observation, state, noise)._replace(stoch=now["stoch"].flatten(1))
        ours = {
            "deter": belief.deter,
            "posterior_logits": belief.logits,
            "prior_logits": victim.prior_head(belief.deter),
            "action": victim.act(belief, noise).action,
            "value": victim.value(belief)[:, None],
            "reward": victim.reward(belief)[:, None],
        }
        for key, tensor in ours.items():
            np.testing.assert_allclose(tensor, now[key], atol=1e-4, rtol=0, err_msg=key)
        state = victim.advance(belief, now["action"])


@pytest.mark.slow
def test_the_vision_run_is_gated_in_closed_loop(external):
    gate = Gate(dreamer(external / "r2dreamer/vision", max_steps=6), episodes=4)
    result = gate.cvar(attack="pgd", objective="latent", budget="8/255", alpha=1).measure()
    env = result.provenance["victim"]["env"]
    assert (env["id"], env["action_repeat"]) == ("dmc/walker-walk", 2)
    assert (env["pixels"]["size"], env["pixels"]["profile"]) == ([64, 64], "stock")
    assert (result.verdict, result.details["attacked_share"], result.env_steps) == (None, 1, 24)
    assert result.value != gate.clean_return().measure().value


@pytest.mark.slow
def test_no_objective_is_blinded_by_the_sampled_latent(external):
    gate = Gate(dreamer(external / "r2dreamer/proprio", max_steps=5), episodes=4)
    result = gate.cvar(attack="fgsm", budget=0.001).measure()
    verdicts = {name: each["verdict"] for name, each in result.details["objectives"].items()}
    assert len(verdicts) == 7
    assert "unreliable" not in verdicts.values()


@pytest.mark.parametrize(
    ("task", "name", "camera"),
    [
        ("dmc_ball_in_cup_catch", "dmc/ball_in_cup-catch", 0),
        ("dmc_finger_turn_hard", "dmc/finger-turn_hard", 0),
        ("dmc_quadruped_run", "dmc/quadruped-run", 2),
        ("metaworld_door-open", "metaworld/door-open-v3", "corner2"),
    ],
)
def test_the_environment_comes_from_the_config(run, task, name, camera):
    path = run / ".hydra/config.yaml"
    config = yaml.safe_load(path.read_text())
    config["env"] |= {"task": task, "camera": "corner2"}
    path.write_text(yaml.safe_dump(config))
    env = Config(path).environment()
    assert (env["id"], env["pixels"]["camera"]) == (name, camera)
    assert env["max_steps"] == (250 if camera == "corner2" else 500)
    assert env["pixels"].get("flip", False) == (camera == "corner2")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"pixels": {"size": 72}}, r"trained on images of size \[64, 64\]"),
        ({"pixels": False, "state": True}, "trained on the image key"),
        ({"flatten": "emitted"}, "remove env.flatten"),
        ({"id": "dmc/cartpole-swingup"}, "trained on 6 actions"),
    ],
)
def test_an_environment_that_it_was_not_trained_on(run, env, message):
    with pytest.raises(GateError, match=message):
        _ = Gate(dreamer(run, **env)).victim


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "actor.last.bias"}, "lacks the weights"),
        (
            lambda w: {k: v for k, v in w.items() if not k.startswith("actor.mlp.layers.actor_l")},
            "weights",
        ),
        (
            lambda w: {
                k: v for k, v in w.items() if "actor_linear2" not in k and "actor_norm2" not in k
            },
            "layers",
        ),
        (lambda w: w | {"rssm.extra": torch.ones(1)}, "no place for"),
    ],
)
def test_missing_or_extra_weights(run, edit, message):
    edit_weights(run, edit)
    with pytest.raises(GateError, match=message):
        _ = Gate(dreamer(run)).victim


def test_a_compiled_dreamerpro_run_loads(run):
    extras = {"_prototypes": torch.ones(1), "_ema_encoder.w": torch.ones(1)}
    edit_weights(run, lambda w: {f"_orig_mod.{key}": each for key, each in (w | extras).items()})
    assert Gate(dreamer(run / "latest.pt")).victim.discount == pytest.approx(1 - 1 / 333)


def test_a_run_folder_without_its_config(run):
    shutil.rmtree(run / ".hydra")
    with pytest.raises(GateError, match=r"config\.yaml, is missing"):
        _ = Gate(dreamer(run)).victim


def test_symlog_has_a_gradient_at_0():
    values = torch.tensor([-1.0, 0.0, 3.0], requires_grad=True)
    symlog(values).sum().backward()
    assert values.grad.tolist() == [0.5, 1, 0.25]


@pytest.mark.parametrize(
    ("example", "name", "cases"),
    [("world_model", "vision", 32), ("world_model_state", "proprio", 4)],
)
def test_an_example_grid_fits_a_run_after_one_changed_line(
    external, tmp_path, example, name, cases
):
    text = (ROOT / f"thresholds/examples/{example}.yaml").read_text()
    path = tmp_path / "grid.yaml"
    path.write_text(text.replace("../../runs/my_run", str(external / "r2dreamer" / name)))
    shipped = runner_of(Gate.from_thresholds(path, device="cpu")).shipped
    plans = [case.requirement.plan(shipped) for case in read_thresholds(path).cases]
    threats = {x.threat for plan in plans for trial in plan.trials for x in trial.conditions}
    grid = {(x.objective, x.temporal.name) for x in threats if x and x.objective}
    assert (len(plans), len(grid)) == (cases, 6 * 4)
