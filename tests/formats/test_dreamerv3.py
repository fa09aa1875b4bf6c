"""Run folders of the JAX original, against a reference in numpy and the original's own traces."""

import os
import pickle
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from robustgate import Gate, GateError, Noise
from robustgate.cli.main import main
from robustgate.formats.dreamerv3.run import Config, weights_in
from robustgate.formats.load import completed_victim
from robustgate.formats.reading import read_victim
from robustgate.formats.weights import unpickled
from robustgate.policy.controller import Timestep
from robustgate.threats.losses import loss_at
from robustgate.threats.objectives import supported_objectives
from robustgate.tools.scaffold.recognition import recognise
from tests.formats.jax_dreamer import GENERATIONS, Reference, config_of
from tests.inside import runner_of

STEPS = 3
WALKER = {"orientations": (14,), "height": (), "velocity": (9,)}  # not in sorted order
SIGHTS = {"image": (16, 16, 3)}
CARTPOLE, PENDULUM = "gym_CartPole-v1", "gym_Pendulum-v1"


def written(folder, config, shapes=None, size=None, seed=0, layout=None):
    """Write a run, and return what the reference computes on made-up steps."""
    shapes = shapes or {"image": (4 if config["task"] == CARTPOLE else 3,)}
    size = size or {CARTPOLE: 2, PENDULUM: 1}.get(config["task"], 6)
    draw, reference = np.random.default_rng(1), Reference(config, seed=seed)
    observations = {
        key: draw.integers(256, size=(STEPS, 2, *shape), dtype=np.uint8)
        if len(shape) == 3
        else draw.normal(0, 3, (STEPS, 2, *shape)).astype(np.float32)
        for key, shape in shapes.items()
    }
    stoch = np.eye(5, dtype=np.float32)[draw.integers(5, size=(STEPS, 2, 3))]
    action = draw.normal(size=(STEPS, 2, size)).astype(np.float32)
    action = action.argmax(2) if config["task"] == CARTPOLE else action
    trace = reference.trace(observations, stoch, action, size)
    reference.save(folder, layout)
    seen = {f"obs.{key}": array for key, array in observations.items()}
    return trace | seen | {"stoch": stoch, "action": action}


def dreamer(checkpoint, **keys):
    return {"format": "dreamerv3", "checkpoint": str(checkpoint), **keys}


def victim_of(checkpoint, **keys):
    return Gate(dreamer(checkpoint, **keys), device="cpu").victim


def assert_follows(victim, trace):
    state, units, drawn_from = victim.initial_state(2), victim.units, []
    for step in range(len(trace["deter"])):
        now = {key: torch.tensor(array[step]) for key, array in trace.items()}
        seen = {key[4:]: array for key, array in now.items() if key.startswith("obs.")}
        seen = {key: x / 255 if x.dtype == torch.uint8 else x for key, x in seen.items()}
        seen = seen["image"] if victim.vector_keys == [""] else seen
        belief = victim.observe(seen, state, Noise.from_seeds([0, 1]))
        belief = belief._replace(stoch=now["stoch"].flatten(1))
        ours = {
            "deter": belief.deter,
            "posterior_logits": victim.posterior(belief).base_dist.probs.log(),
            "prior_logits": victim.prior(belief).base_dist.probs.log(),
            "value": victim.value(belief),
            "reward": victim.reward(belief),
        }
        if units is None:
            victim.act(belief, SimpleNamespace(one_hot=lambda x: drawn_from.append(x) or x))
            ours["action_chances"] = drawn_from[-1]
        else:
            draws = ((now["action"] - now["action_mean"]) / now["action_std"]).float()
            decision = victim.act(belief, SimpleNamespace(normal=lambda _, draws=draws: draws))
            ours["action_mean"] = units.to_model(decision.mean)
            ours["action"], now["action"] = (
                units.to_model(decision.action),
                now["action"].clip(-1, 1),
            )
        for key, tensor in ours.items():
            np.testing.assert_allclose(tensor, now[key], atol=1e-4, rtol=0, err_msg=key)
        state = victim.advance(belief, now["action"] if units is None else decision.action)


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("task", ["dmc_walker_walk", CARTPOLE, PENDULUM])
def test_each_generation_follows_the_reference(tmp_path, generation, task):
    shapes = WALKER | SIGHTS if task.startswith("dmc") else None
    trace = written(tmp_path, config_of(generation, task), shapes)
    assert_follows(victim_of(tmp_path), trace)


@pytest.mark.parametrize(
    ("generation", "changes", "shapes"),
    [
        (
            "current",
            "{env: {dmc: {proprio: false}}, agent: {value: {act: mish, bins: 64}, policy: {norm: "
            "none, act: relu, minstd: 0.3}, enc: {simple: {strided: true, outer: true, norm: "
            "layer}}, dyn: {rssm: {absolute: true, dynlayers: 2, act: gelu, unimix: 0.2}}}}",
            SIGHTS,
        ),
        (
            "2024",
            "{enc: {spaces: vel|ori, simple: {symlog: false}}, env: {dmc: {image: false}}, "
            "critic: {bins: 64, norm: layer}}",
            {"orientations": (14,), "velocity": (9,)},
        ),
        (
            "2023",
            "{encoder: {cnn_keys: $^}, rssm: {initial: zeros, norm: none, act: elu}}",
            WALKER,
        ),
    ],
    ids=GENERATIONS[::-1],
)
def test_the_configs_options_are_followed(tmp_path, generation, changes, shapes):
    trace = written(tmp_path, config_of(generation, **yaml.safe_load(changes)), shapes)
    assert_follows(victim_of(tmp_path), trace)


@pytest.mark.slow
def test_the_traces_of_the_original_implementation(external):
    """Both the loader and the reference that stands in for the original in the other tests."""
    paths = sorted(external.glob("dreamerv3/*/trace.npz"))
    if not paths:
        pytest.skip("the external data has no dreamerv3/")
    for path in paths:
        trace, victim = dict(np.load(path)), victim_of(path.parent)
        assert_follows(victim, trace)
        saved = unpickled(weights_in(path.parent))
        saved = saved.get("agent", saved)
        config = yaml.safe_load(path.with_name("config.yaml").read_text())
        read = {key or "image" for key in victim.image_keys + victim.vector_keys}
        seen = {key[4:]: trace[key] for key in trace if key[4:] in read}
        reference = Reference(config, saved.get("params", saved))
        outputs = reference.trace(seen, trace["stoch"], trace["action"], victim.action_size)
        for key, array in outputs.items():
            np.testing.assert_allclose(array, trace[key], atol=1e-4, rtol=0, err_msg=key)


@pytest.mark.parametrize("task", [CARTPOLE, PENDULUM])
def test_actions_are_drawn_as_the_original_draws_them(tmp_path, task):
    trace = written(tmp_path, config_of("current", task))
    victim, noise = victim_of(tmp_path), Noise.from_seeds(range(4000))
    seen = torch.tensor(trace["obs.image"][0, :1]).expand(len(noise), -1)
    belief = victim.observe(seen, victim.initial_state(len(noise)), noise)
    stoch = torch.tensor(trace["stoch"][0, :1]).flatten(1).expand(len(noise), -1)
    actions = victim.act(belief._replace(stoch=stoch), noise).action.numpy()
    if task == CARTPOLE:
        assert actions.mean() == pytest.approx(trace["action_chances"][0, 0, 1], abs=0.03)
        return
    mean, std = trace["action_mean"][0, 0], trace["action_std"][0, 0]
    torques = 2 * np.random.default_rng(0).normal(mean, std, 10**5).clip(-1, 1)
    assert (actions.mean(), actions.std()) == pytest.approx(
        (torques.mean(), torques.std()), abs=0.06
    )
    assert np.abs(actions).max() == 2


@pytest.mark.parametrize(("generation", "task"), [("2023", CARTPOLE), ("current", PENDULUM)])
def test_all_objectives_have_gradients(tmp_path, generation, task):
    written(tmp_path, config_of(generation, task))
    controller = runner_of(Gate(dreamer(tmp_path), device="cpu")).shipped
    rows = torch.linspace(-1, 1, 2 * controller.sensors.size).reshape(2, -1)
    memory, noise = controller.initial_memory(2), Noise.from_seeds([0, 1])
    timestep, step = Timestep(0, np.arange(2), rows, memory, (), noise), 0.01
    objectives = supported_objectives(controller)
    assert len(objectives) == 6
    for objective in objectives:
        loss, point = loss_at(timestep, controller, objective, horizon=2), rows + 0.3
        gradient = loss.with_gradient(point)[1]
        uphill = step * gradient.sign()
        slope = (loss(point + uphill) - loss(point - uphill)) / (2 * step)
        assert (slope > 0).all(), objective
        if objective != "critic":  # whose gradient goes through the action's clip
            np.testing.assert_allclose(gradient.abs().sum(1), slope, rtol=0.05, err_msg=objective)


@pytest.mark.slow
def test_a_vision_run_is_attacked_and_screened(tmp_path):
    written(tmp_path, config_of("current", env={"dmc": {"proprio": False}}), SIGHTS)
    gate = Gate(dreamer(tmp_path, env={"max_steps": 16}), episodes=2, audit=False)
    result = gate.cvar(attack="fgsm", objective="latent", budget="32/255", alpha=1).measure()
    assert (result.verdict, result.details["attacked_share"]) == (None, 1)
    assert result.value != gate.clean_return().measure().value
    screen = gate.acpc_screen(shift="gaussian_noise", severity=0.1, episodes=2).measure()
    assert max(screen.details["histories"]["acpc"]) > 0


@pytest.mark.parametrize("generation", GENERATIONS)
def test_it_stays_on_its_device(tmp_path, generation):
    written(tmp_path, config_of(generation, PENDULUM))
    victim, noise = victim_of(tmp_path).to("meta"), Noise.from_seeds([0, 1], "meta")
    belief = victim.observe(torch.zeros(2, 3, device="meta"), victim.initial_state(2), noise)
    after = victim.predict(belief, victim.act(belief, noise).action, noise)
    assert (victim.value(after) + victim.reward(after)).is_meta


def task_of(tmp_path, generation, task, **changes):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_of(generation, task, **changes)))
    return Config(tmp_path / "config.yaml").environment()


def test_the_task_comes_from_the_config(tmp_path):
    assert task_of(tmp_path, "current", "dmc_cup_catch", env={"dmc": {"proprio": False}}) == {
        "id": "dmc/ball_in_cup-catch",
        "action_repeat": 2,
        "max_steps": 500,
        "pixels": {"size": [16, 16], "camera": 0},
        "state": False,
    }
    assert task_of(tmp_path, "2023", "dmc_quadruped_run")["pixels"]["camera"] == 2
    env = task_of(tmp_path, "2024", "dmc_finger_turn_hard", env={"dmc": {"camera": 1, "repeat": 3}})
    assert (env["id"], env["pixels"]["camera"]) == ("dmc/finger-turn_hard", 1)
    assert "max_steps" not in env  # 333 or 334 decisions of 3 steps would be another episode
    assert "id" not in task_of(tmp_path, "current", "gym_os:system")


@pytest.mark.parametrize(
    ("task", "length", "steps"),
    [("dmc_walker_walk", 90, 90), ("dmc_walker_walk", 900, 500), (CARTPOLE, 900, 500)],
)
def test_the_shorter_time_limit_holds(tmp_path, task, length, steps):
    assert task_of(tmp_path, "2024", task, wrapper={"length": length})["max_steps"] == steps


def test_another_suite_needs_an_id_and_results_say_what_was_left_out(tmp_path):
    config = config_of("current", CARTPOLE, jax={"compute_dtype": "bfloat16"})
    written(tmp_path, config)
    config |= {"task": "bsuite_cartpole/0", "env": {"bsuite": {"repeat": 4}}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(GateError, match="bsuite_cartpole/0 needs `env"):
        victim_of(tmp_path)
    spec = completed_victim(read_victim(dreamer(tmp_path, env={"id": "CartPole-v1"}))[0])
    assert re.search("'repeat': 4.*bfloat16, and is rebuilt in float32", " ".join(spec.notes))


@pytest.mark.parametrize(
    "layout", ["ckpt/20250101T0F1-000100", "ckpt/agent/20250101T0", "checkpoint.pkl", "agent.pkl"]
)
def test_any_part_of_a_run_names_its_checkpoint(tmp_path, layout):
    written(tmp_path, config_of("current", CARTPOLE), layout=layout)
    (weights,) = tmp_path.rglob("*.pkl")
    for path in (weights, *(each for each in weights.parents if each.is_relative_to(tmp_path))):
        found, spec = recognise(path), completed_victim(read_victim(dreamer(path))[0])
        assert (found.format, found.checkpoint, found.env_id) == ("dreamerv3", path, "CartPole-v1")
        assert spec.files() == {"checkpoint": weights, "config": tmp_path / "config.yaml"}
    assert victim_of(tmp_path).discount == pytest.approx(1 - 1 / 333)


def test_latest_chooses_the_save_and_cannot_leave_its_folder(tmp_path):
    config = config_of("current", CARTPOLE)
    written(tmp_path, config, layout="ckpt/3")
    trace = written(tmp_path, config, seed=1, layout="ckpt/2")
    assert_follows(victim_of(tmp_path), trace)
    for name in ("4", "../ckpt/2", ""):
        (tmp_path / "ckpt/latest").write_text(name)
        with pytest.raises(GateError, match="latest names the save"):
            victim_of(tmp_path)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_weights_without_their_config(tmp_path, generation):
    written(tmp_path, config_of(generation, CARTPOLE))
    moved = (tmp_path / "config.yaml").rename(tmp_path / "kept.yaml")
    assert recognise(tmp_path).format == "dreamerv3"
    with pytest.raises(GateError, match=r"config\.yaml, is missing"):
        victim_of(tmp_path)
    assert victim_of(tmp_path, config=str(moved))


@pytest.mark.parametrize("names_config", [False, True])
def test_a_candidate_is_built_from_its_own_config(tmp_path, names_config):
    old, new = tmp_path / "old", tmp_path / "new"
    written(old, config_of("2023", CARTPOLE))
    written(new, config_of("current", CARTPOLE, agent={"policy": {"act": "relu"}}))
    keys = {"config": str(old / "config.yaml")} if names_config else {}
    for candidate in (new, weights_in(new)):
        spec = completed_victim(read_victim(dreamer(old, **keys))[0].with_checkpoint(candidate))
        assert spec.files() == {"checkpoint": weights_in(new), "config": new / "config.yaml"}


def test_the_config_is_part_of_the_fingerprint(tmp_path):
    def measured(act):
        written(tmp_path, config_of("current", PENDULUM, agent={"policy": {"act": act}}))
        gate = Gate(dreamer(tmp_path, env={"max_steps": 3}), episodes=2, audit=False)
        return weights_in(tmp_path).read_bytes(), gate.clean_return().measure()

    (weights, first), (same_weights, second) = measured("silu"), measured("relu")
    assert weights == same_weights
    assert first.value != second.value
    assert first.provenance["sha256"]["config"] != second.provenance["sha256"]["config"]


@pytest.mark.slow
def test_init_writes_a_gate_for_a_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "run", config_of("current", CARTPOLE))
    main(["init", "run", "--name", "pole"])
    assert "found a run of DreamerV3 in JAX" in capsys.readouterr().out
    victim = yaml.safe_load((tmp_path / "fixtures/pole/victim.yaml").read_text())
    assert (victim["format"], victim["checkpoint"]) == ("dreamerv3", "../../run")


@pytest.mark.parametrize(
    ("generation", "key", "value"),
    [
        ("2023", "rssm.classes", 0),
        ("2023", "rssm.action_clip", 0.0),
        ("2023", "encoder.cnn_blocks", 2),
        ("2023", "encoder.resize", "max"),
        ("2023", "task_behavior", "Hierarchy"),
        ("2023", "wrapper.discretize", 5),
        ("2023", "critic.inputs", ["deter"]),
        ("2024", "dyn.rssm.cell", "mgu"),
        ("2024", "dyn.rssm.block_norm", True),
        ("2024", "actor_dist_cont", "trunc_normal"),
        ("2024", "jax.param_dtype", "bfloat16"),
        ("current", "agent.enc.simple.act", "swiglu"),
        ("current", "agent.dyn.rssm.norm", "rms1em6"),
        ("current", "agent.valnorm.impl", "meanstd"),
        ("current", "agent.policy_dist_cont", "normal_logstd"),
        ("current", "agent.policy.temperature", 0.5),
        ("current", "env.dmc.distractors", True),
    ],
)
def test_an_option_that_cannot_be_rebuilt_is_named(tmp_path, generation, key, value):
    changes = value
    for step in reversed(key.split(".")):
        changes = {step: changes}
    Reference(config_of(generation, **changes)).save(tmp_path)
    for read in (recognise, victim_of):
        with pytest.raises(GateError, match=re.escape(f"{key}: {value}")):
            read(tmp_path)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"pixels": {"size": 17}}, r"images of size \[16, 16\]"),
        ({"pixels": False, "state": True}, "3 image channels and 0 state features"),
        ({"flatten": "sorted"}, "remove env.flatten"),
        ({"id": "dmc/cartpole-swingup"}, "trained on 6 continuous actions"),
    ],
)
def test_an_environment_that_it_was_not_trained_on(tmp_path, env, message):
    written(tmp_path, config_of("current", env={"dmc": {"proprio": False}}), SIGHTS)
    with pytest.raises(GateError, match=message):
        victim_of(tmp_path, env=env)


@pytest.fixture
def saved(tmp_path):
    written(tmp_path, config_of("current", CARTPOLE))
    return weights_in(tmp_path)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("pol/mlp/(linear|norm)1", {}, "lacks the weights pol/mlp/linear1"),
        ("dyn/obs0/bias", {}, "lacks the weights dyn/obs0/bias"),
        ("$", {"adapter/kernel": np.ones((2, 2))}, "no place for, such as adapter/kernel"),
        ("$", {"pol/head/grip/logits/kernel": np.ones((12, 2))}, r"actions \(action, grip\)"),
        ("$", {"dyn/obs0/bias": np.full(12, np.nan)}, "NaN"),
        ("$", {"dyn/obslogit/kernel": np.ones((12, 20))}, "3 latents of 5 classes"),
    ],
)
def test_missing_or_extra_weights(saved, dropped, added, message):
    data = pickle.loads(saved.read_bytes())
    kept = {key: array for key, array in data["params"].items() if not re.match(dropped, key)}
    saved.write_bytes(pickle.dumps(data | {"params": kept | added}))
    with pytest.raises(GateError, match=message):
        victim_of(saved)


def test_an_unknown_entry_or_a_damaged_file(saved):
    whole = saved.read_bytes()
    for data, message in (
        (pickle.dumps(pickle.loads(whole) | {"obs_stats": 1}), "the entry 'obs_stats'"),
        (whole[: len(whole) // 2], "truncated"),
        (pickle.dumps(7), "holds no DreamerV3 agent"),
    ):
        saved.write_bytes(data)
        with pytest.raises(GateError, match=message):
            victim_of(saved)


class Planted:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_pickle_and_a_config_run_nothing(saved, tmp_path):
    mark, data = tmp_path / "ran", pickle.loads(saved.read_bytes())
    data["params"]["opt/state/0"] = Planted(mark)
    saved.write_bytes(pickle.dumps(data))
    with (tmp_path / "config.yaml").open("a") as config:
        config.write(f"logdir: !!python/object/apply:os.mkdir ['{mark}']\n")
    assert recognise(tmp_path).format == "dreamerv3"
    assert victim_of(tmp_path)
    data["params"]["dyn/obs0/bias"] = Planted(mark)
    saved.write_bytes(pickle.dumps(data))
    with pytest.raises(GateError, match=r"dyn/obs0/bias .* is not an array"):
        victim_of(tmp_path)
    assert not mark.exists()
    pickle.loads(pickle.dumps(Planted(mark)))
    assert mark.exists()


@pytest.mark.parametrize("kind", ["r2dreamer", "dreamerv3_torch"])
def test_another_dreamer_format_names_this_one(saved, tmp_path, kind):
    with pytest.raises(GateError, match="Set `format: dreamerv3`"):
        victim_of(tmp_path, format=kind, env={"id": "CartPole-v1"})
    shutil.rmtree(tmp_path / "ckpt")
    with pytest.raises(GateError, match="has no ckpt/latest"):
        victim_of(tmp_path)
