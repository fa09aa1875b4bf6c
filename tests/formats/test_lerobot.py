"""`format: lerobot` beside LeRobot itself. `make test-newest` runs these, on Python 3.12."""

import shutil
from contextlib import contextmanager
from itertools import chain
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch

from robustgate import Gate
from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.camera import Camera
from robustgate.evaluation.records import Condition
from robustgate.formats.lerobot.task import known_instruction
from robustgate.policy.player import Player
from robustgate.policy.trees import join_rows
from tests.formats.lerobot_toys import (
    CAMERAS,
    GOAL,
    STATE,
    TOP,
    WRIST,
    Bench,
    as_lerobot_loads,
    bench,
    edit,
    save,
)

pytest.importorskip("lerobot")
from lerobot.envs.utils import preprocess_observation

REACH = {"id": "metaworld/reach-v3", "max_steps": 100}
ENSEMBLED = {"temporal_ensemble_coeff": 0.3, "n_action_steps": 1}


def gate(checkpoint, env=None, episodes=2, **keys):
    victim = {"format": "lerobot", "checkpoint": str(checkpoint), **keys}
    return Gate(victim | ({"env": env} if env else {}), episodes=episodes, device="cpu")


def loaded(*arguments, **keys):
    return gate(*arguments, **keys)._session.runner.loaded


@torch.no_grad()
def played(victim, seeds):
    """Return the actions of each step, for episodes that run side by side."""
    controller, actions = victim.controller, []
    player = Player(controller, seeds)
    with EpisodeBatch(victim.environment, seeds) as batch:
        while len(batch):
            decision = player.select_action(batch.observe(controller.reads(player.memory)))
            actions.append(controller.for_environment(decision))
            player.keep(batch.step(actions[-1])[1])
    return np.stack(actions)


@contextmanager
def drawing(draws):
    """Give these numbers to whoever asks for normal ones, be it LeRobot or the episode's stream."""

    def draw(*_, **__):
        return torch.as_tensor(next(draws))

    with (
        patch.object(Noise, "normal", draw),
        patch.multiple(torch, randn=draw, normal=draw),
    ):
        yield


def some_draws(shape):
    generator = np.random.default_rng(0)
    return iter(generator.normal(size=(100, 1, *shape)).astype(np.float32))


def played_by_lerobot(parts, env, seed, steps, task=""):
    policy, preprocess, postprocess = parts
    observation, actions = env.reset(seed=seed)[0], []
    for _ in range(steps):
        batch = preprocess(preprocess_observation(observation) | {"task": [task]})
        actions.append(postprocess(policy.select_action(batch)).numpy())
        observation = env.step(actions[-1][0])[0]
    return np.stack(actions)


@pytest.fixture(scope="module")
def act(tmp_path_factory):
    return save(tmp_path_factory.mktemp("act"))


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    return save(tmp_path_factory.mktemp("diffusion"), "diffusion")


@pytest.fixture(scope="module")
def two_cameras(tmp_path_factory):
    return save(tmp_path_factory.mktemp("two_cameras"), features=CAMERAS)


@pytest.mark.parametrize("name", ["act_state", "diffusion_state", "act_two_cameras"])
def test_a_checkpoint_matches_its_trace(external, name):
    trace = dict(np.load(external / "lerobot" / name / "trace.npz"))
    inputs = {GOAL: "state[36:39]"} if GOAL in trace else {}
    victim = loaded(external / "lerobot" / name, REACH, inputs=inputs)
    keys = {"state": trace["metaworld_state"]} | {
        f"image.{key.rpartition('.')[2]}": frames for key, frames in trace.items() if "imag" in key
    }
    pairs = zip(trace.get("noise", ()), trace.get("step_noise", ()), strict=True)
    player = Player(victim.controller, [0, 1])
    with drawing(chain.from_iterable([first, *later] for first, later in pairs)), torch.no_grad():
        for step, expected in enumerate(trace["action"]):
            seen = [{key: value[step, row] for key, value in keys.items()} for row in (0, 1)]
            action = player.select_action(victim.controller.sensors.flatten(seen)).action
            np.testing.assert_allclose(action, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["act_state", "diffusion_state"])
def test_a_trained_checkpoint_succeeds(external, name):
    trained = gate(external / "lerobot" / name, REACH, 20, inputs={GOAL: "state[36:39]"})
    assert trained.success_rate().measure().value >= 19 / 20


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("act", {}),
        ("act", ENSEMBLED),
        ("diffusion", {}),
        ("diffusion", {"n_obs_steps": 3, "n_action_steps": 2}),
        ("diffusion", {"n_obs_steps": 1}),
    ],
)
def test_it_plays_as_lerobot_does(tmp_path, kind, settings):
    victim = loaded(save(tmp_path, kind, **settings), bench())
    theirs = as_lerobot_loads(tmp_path)
    with drawing(some_draws((8, 2))):
        ours = played(victim, [3])
    with drawing(some_draws((8, 2))):
        np.testing.assert_allclose(ours, played_by_lerobot(theirs, Bench(), 3, 10), atol=1e-4)


def test_each_camera_reaches_its_own_feature_and_gets_gradients(two_cameras):
    victim = loaded(two_cameras, bench(5, cameras=["wrist", "top"]))
    theirs = played_by_lerobot(as_lerobot_loads(two_cameras), Bench(["wrist", "top"]), 0, 5)
    np.testing.assert_allclose(played(victim, [0]), theirs, atol=1e-5)
    swapped = {TOP: "pixels.wrist", WRIST: "pixels.top"}
    other = played(loaded(two_cameras, bench(5, cameras=["wrist", "top"]), inputs=swapped), [0])
    assert np.abs(other - theirs).max() > 1e-4
    assert all(gradient_by_key(victim)[key] > 0 for key in ("pixels.top", "pixels.wrist"))
    assert (
        f"The policy reads {TOP} from pixels.top, {WRIST} from pixels.wrist, {STATE} from "
        "agent_pos. It is not given environment_state."
    ) in victim.spec.notes


def gradient_by_key(victim, steps_before=0):
    """Return how much each key of the observation moves the plan that an attack aims at."""
    controller, noise = victim.controller, Noise.from_seeds([0, 1])
    clean, memory = victim.examples, controller.initial_memory(2)
    with torch.no_grad():
        for _ in range(steps_before):
            memory = controller.step(clean, memory, noise)[1]
    rows = clean.clone().requires_grad_()
    plan = controller.plan(controller.perceive(rows, memory, noise), clean, noise).action
    assert plan.shape[1] == controller.plan_length
    (gradient,) = torch.autograd.grad(plan.sum(), rows)
    return {part.key: gradient[:, part.span].abs().sum() for part in controller.sensors.parts}


def test_an_attack_on_the_history_aims_at_the_next_plan(diffusion):
    assert gradient_by_key(loaded(diffusion, bench()), steps_before=3)["agent_pos"] > 0


@pytest.mark.parametrize(("kind", "whole"), [("act", 6), ("diffusion", 7)])
def test_the_plan_is_what_is_played_and_the_chunk_has_the_tail(request, kind, whole):
    victim = loaded(request.getfixturevalue(kind), bench())
    controller, noise = victim.controller, Noise.from_seeds([0, 1]).fork(0)
    belief = controller.perceive(victim.examples, controller.initial_memory(2), noise).belief
    plan = controller.victim.plan_actions(belief, noise).action
    chunk = controller.victim.predict_action_chunk(belief, noise)
    np.testing.assert_allclose(plan.transpose(0, 1), played(victim, [0, 1])[:4], atol=1e-6)
    assert chunk.shape == (2, whole, 2) and torch.equal(chunk[:, :4], plan)
    assert not torch.equal(chunk[:, -1], chunk[:, -2])


def test_an_ensembled_plan_moves_as_the_played_actions_do(tmp_path):
    victim = loaded(save(tmp_path, **ENSEMBLED), bench())
    controller, clean, noise = victim.controller, victim.examples, Noise.from_seeds([0, 1])
    memory = controller.initial_memory(2)
    for _ in range(2):
        memory = controller.step(clean, memory, noise)[1]

    def planned_and_played(rows):
        plan, later, actions = controller.perceive(rows, memory, noise), memory, []
        for step in range(6):
            decision, later = controller.step(clean if step else rows, later, noise)
            actions.append(decision.action)
        return torch.stack([controller.plan(plan, clean, noise).action, torch.stack(actions, 1)])

    planned, really = planned_and_played(clean + 1) - planned_and_played(clean)
    assert really.abs().min() > 0
    np.testing.assert_allclose(planned, really, atol=1e-6)


def test_sampling_follows_the_episodes_seed_alone(diffusion):
    victim = loaded(diffusion, bench())
    together = played(victim, [5, 6, 7])
    torch.manual_seed(1)
    np.testing.assert_allclose(played(victim, [7]), together[:, 2:], atol=1e-4)
    first = Player(victim.controller, [0, 1]).select_action(victim.examples[[0, 0]]).action
    assert not torch.allclose(*first, atol=1e-2)


def test_episodes_at_different_steps_share_a_batch(diffusion):
    victim = loaded(diffusion, bench())
    controller, rows, noise = victim.controller, victim.examples[:1], Noise.from_seeds([4])
    memories, alone = [controller.initial_memory(1)], []
    for step in range(6):
        decision, memory = controller.step(rows + step, memories[-1], noise)
        memories, alone = [*memories, memory], [*alone, decision.action]
    mixed = rows + torch.arange(6)[:, None]
    together = controller.step(mixed, join_rows(memories[:-1]), Noise.from_seeds([4] * 6))[0]
    np.testing.assert_allclose(together.action, torch.cat(alone), atol=1e-4)


def test_only_the_frames_that_are_read_are_rendered(tmp_path):
    features = {"observation.images.corner2": (3, 40, 40), STATE: (4,)}
    env = {"id": "metaworld/reach-v3", "max_steps": 10, "pixels": {"profile": "cheap"}}
    victim = loaded(save(tmp_path, "diffusion", features, actions=4), env)
    with patch.object(Camera, "draw", autospec=True, side_effect=Camera.draw) as draw:
        played(victim, [0])
    assert draw.call_count == len([0, 3, 4, 7, 8])


def test_a_policy_that_draws_choices_is_seeded_too(tmp_path):
    small = dict(gpt_n_layer=1, gpt_n_head=1, gpt_input_dim=8, gpt_output_dim=8, gpt_hidden_dim=8)
    settings = dict(n_obs_steps=2, action_chunk_size=2, crop_shape=None, bet_softmax_temperature=9)
    save(tmp_path, "vqbet", {TOP: (3, 32, 48), STATE: (2,)}, **small, **settings)
    with pytest.warns(UserWarning, match="Residual VQ"):
        victim = loaded(tmp_path, bench(4, cameras=["top"]))
        np.testing.assert_allclose(played(victim, [7]), played(victim, [6, 7])[:, 1:], atol=1e-5)


def test_a_policy_with_a_memory_of_its_own_is_refused(act):
    from lerobot.policies.act.modeling_act import ACTPolicy

    select_action = ACTPolicy.select_action

    def smoothed(policy, batch):
        policy.last = (getattr(policy, "last", 0) + select_action(policy, batch)) / 2
        return policy.last

    with (
        patch.object(ACTPolicy, "select_action", smoothed),
        pytest.raises(GateError, match="plays other actions than its chunks give"),
    ):
        loaded(act, bench())


@pytest.fixture(scope="module")
def smolvla(tmp_path_factory):
    """On a vision-language model of a few thousand weights, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    base = tmp_path_factory.mktemp("vlm")
    special = ["<pad>", "<unk>", "<fake_token_around_image>", "<image>", "<global-img>"]
    words = {word: index for index, word in enumerate([*special, "go", "left", "right"])}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    names = dict(fake_image_token=special[2], image_token=special[3], global_image_token=special[4])
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", extra_special_tokens=names
    )
    processors = transformers.SmolVLMImageProcessor(), fast, transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(*processors).save_pretrained(base)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    transformers.SmolVLMConfig(
        text_config=sizes | dict(vocab_size=16, num_key_value_heads=2, pad_token_id=0),
        vision_config=sizes | dict(image_size=32, patch_size=8),
        pad_token_id=0,
    ).save_pretrained(base)
    settings = dict(chunk_size=6, n_action_steps=4, num_steps=2, num_vlm_layers=2)
    return save(
        tmp_path_factory.mktemp("smolvla"),
        "smolvla",
        CAMERAS | {"observation.images.spare": (3, 32, 48)},
        vlm_model_name=str(base),
        resize_imgs_with_padding=(32, 32),
        **settings,
    )


def test_smolvla_goes_the_same_way(smolvla):
    def told(words):
        env = bench(6, cameras=["top", "wrist"], size=(40, 40)) | {"instruction": words}
        return loaded(smolvla, env, absent_cameras="observation.images.spare")

    victim, theirs = told("go left"), as_lerobot_loads(smolvla)
    with drawing(some_draws((6, 32))):
        ours = played(victim, [0])
    with drawing(some_draws((6, 32))):
        expected = played_by_lerobot(theirs, Bench(["top", "wrist"], (40, 40)), 0, 6, "go left")
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    np.testing.assert_allclose(played(victim, [7]), played(victim, [6, 7])[:, 1:], atol=1e-4)
    assert np.abs(played(told("go right"), [7]) - played(victim, [7])).max() > 1e-4
    assert all(gradient_by_key(victim)[key] > 0 for key in ("pixels.top", "pixels.wrist"))
    with pytest.raises(GateError, match="list it under `absent_cameras`"):
        loaded(smolvla, bench(cameras=["top", "wrist"]))
    with pytest.raises(GateError, match=r"reads an instruction.*Set `env.instruction`"):
        loaded(smolvla, bench(cameras=["top", "wrist", "spare"]))


def test_the_instruction_is_lerobots_own():
    from lerobot.envs.configs import PushtEnvConfig
    from lerobot.sim.integrations.metaworld import TASK_DESCRIPTIONS

    assert known_instruction("metaworld/reach-v3") == TASK_DESCRIPTIONS["reach-v3"]
    pushing = PushtEnvConfig().sim_settings()["kwargs"]["instruction"]
    assert known_instruction("gym_pusht/PushT-v0") == pushing


@pytest.mark.parametrize(
    ("features", "obs_type"),
    [
        ({"observation.image": (3, 96, 96), STATE: (2,)}, "pixels_agent_pos"),
        ({GOAL: (16,), STATE: (2,)}, "environment_state_agent_pos"),
    ],
)
def test_pusht_runs_as_lerobot_runs_it(tmp_path, features, obs_type):
    pytest.importorskip("gym_pusht")
    from lerobot.envs.configs import PushtEnvConfig

    run = {"type": "pusht", "task": "PushT-v0", "episode_length": 9, "obs_type": obs_type}
    pushing = gate(save(tmp_path, features=features, run=run))
    runner = pushing._session.runner
    config = PushtEnvConfig(episode_length=9, obs_type=obs_type)
    env = gymnasium.make(config.gym_id, **config.gym_kwargs)
    theirs = played_by_lerobot(as_lerobot_loads(tmp_path), env, 4, 9)
    victim, kind = runner.loaded, type(env.unwrapped)
    with patch.object(kind, "_render", autospec=True, side_effect=kind._render) as render:
        np.testing.assert_allclose(played(victim, [4]), theirs, atol=1e-4)
    assert render.call_count == (len([0, 4, 8]) if "pixels" in obs_type else 0)
    assert runner.loaded.environment.simulator.control_dt == pytest.approx(1 / config.fps)
    assert pushing.success_rate().measure().value == 0  # and no error: it finds the flag


def test_metaworld_looks_as_lerobot_shows_it(tmp_path):
    from lerobot.sim.integrations.metaworld import MetaworldEnv

    run = {"type": "metaworld", "task": "metaworld-reach-v3"}
    features = {"observation.image": (3, 480, 480), STATE: (4,)}
    folder = save(tmp_path, features=features, actions=4, run=run)
    spec = gate(folder)._session.thresholds.controller.complete()
    environment = Environment.open(spec.env)
    with EpisodeBatch(environment, [2]) as batch:
        ours = environment.sensors.unflatten(batch.observe())
    theirs = MetaworldEnv("reach-v3", obs_type="pixels_agent_pos").reset(seed=2)[0]
    np.testing.assert_allclose(ours["state"][0, :4], theirs["agent_pos"], atol=1e-6)
    assert np.abs(255 * ours["image"][0] - theirs["pixels"]).mean() < 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"env": bench(cameras=["top", "side"])},
            rf"reads {WRIST} \(a picture of 32x48.*gives agent_pos \(2 numbers\).*pixels.side",
        ),
        (
            {"env": bench(cameras=["top", "wrist"], size=(48, 32))},
            f"policy's {TOP} is a picture of 32x48.*task's pixels.top is a picture of 48x32",
        ),
        (
            {"env": bench(cameras=["top", "wrist"]), "inputs": {STATE: "environment_state"}},
            f"policy's {STATE} is 2 numbers, and the task's environment_state is 3 numbers",
        ),
        (
            {"env": bench(cameras=["top", "wrist"]), "inputs": {"observation.stat": "agent_pos"}},
            f"observation.stat.*{STATE}",
        ),
        ({"env": REACH}, rf"reads {TOP} .*reach-v3 gives state \(39 numbers\), image"),
        ({}, "train_config.json is missing. Set `env.id`"),
    ],
)
def test_a_mismatch_names_both_sides(two_cameras, keys, message):
    with pytest.raises(GateError, match=message):
        loaded(two_cameras, **keys)


def test_an_action_of_another_size_names_both_sides(tmp_path):
    with pytest.raises(GateError, match=r"action is 3 numbers, and .*Bench takes Box.*\(2,\)"):
        loaded(save(tmp_path, actions=3), bench())


def test_a_renamed_feature_is_found_under_its_name_in_the_data(tmp_path):
    folder = save(tmp_path, features={"observation.joints": (2,), STATE: (2,), GOAL: (3,)})
    renames = {"rename_map": {"observation.agent_pos": "observation.joints"}}
    edit(folder / "policy_preprocessor.json", lambda x: x["steps"][0].update(config=renames))
    assert "observation.joints from agent_pos" in " ".join(loaded(folder, bench()).spec.notes)


STEP = """
from pathlib import Path
from lerobot.processor import IdentityProcessorStep
Path(__file__).with_name("ran").touch()
class Step(IdentityProcessorStep): pass
"""


def test_a_checkpoints_code_runs_only_if_it_is_trusted(act, tmp_path, monkeypatch):
    (tmp_path / "their_step.py").write_text(STEP)
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(act, tmp_path / "policy")
    step = {"class": "their_step.Step"}
    edit(folder / "policy_preprocessor.json", lambda pipeline: pipeline["steps"].append(step))
    edit(folder / "config.json", lambda config: config.update(trust_remote_code=True))
    with pytest.raises(GateError, match=r"outside LeRobot: their_step.Step.*`trust: true`"):
        loaded(folder, bench())
    assert not (tmp_path / "ran").exists()
    loaded(folder, bench(), trust=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_encoder_layers": 2}, "Missing key"),
        ({"type": "their_policy"}, "policy type 'their_policy'.*plugin"),
    ],
)
def test_a_config_that_is_not_the_weights_is_refused(act, tmp_path, change, message):
    folder = shutil.copytree(act, tmp_path / "policy")
    edit(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(GateError, match=message):
        loaded(folder, bench() | {"instruction": "go"})


def test_a_checkpoint_from_a_gpu_loads_and_downloads_no_backbone(two_cameras, tmp_path):
    folder = shutil.copytree(two_cameras, tmp_path / "policy")
    trained = {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1", "device": "cuda"}
    edit(folder / "config.json", lambda config: config.update(trained))
    pipeline = folder / "policy_preprocessor.json"
    pipeline.write_text(pipeline.read_text().replace('"cpu"', '"cuda"'))
    with patch("torchvision.models._api.load_state_dict_from_url", side_effect=AssertionError):
        assert loaded(folder, bench(cameras=["top", "wrist"])).controller.plan_length == 4


@pytest.mark.parametrize("written", ["team/reach", "hf://team/reach", "hf://team/reach@v2"])
def test_a_hub_id_is_downloaded(act, tmp_path, monkeypatch, written):
    monkeypatch.chdir(tmp_path)
    with patch("huggingface_hub.snapshot_download", return_value=str(act)) as download:
        assert loaded(written, bench()).spec.checkpoint == act
    assert download.call_args.args == ("team/reach",)
    assert download.call_args.kwargs["revision"] == (written.partition("@")[2] or None)


def test_a_late_ensemble_is_what_lerobots_ensembler_held_for_that_step(tmp_path):
    runner, steps = gate(save(tmp_path, **ENSEMBLED), bench())._session.runner, []
    late = {"name": "inference_delay", "client": "async", "step_ms": 10}
    threat = {"attack": late, "objective": None, "temporal": "full", "budget": 20}
    runner.watch(Condition(threat=threat), range(1), steps.append)
    (policy, preprocess, postprocess), env = as_lerobot_loads(tmp_path), Bench()
    observation = env.reset(seed=0)[0]
    for now, later in zip(steps, steps[2:], strict=False):
        policy.select_action(preprocess(preprocess_observation(observation) | {"task": [""]}))
        held = postprocess(policy.temporal_ensembler.ensembled_actions[:, 1])
        np.testing.assert_allclose(later.actions, held, atol=1e-4)
        observation = env.step(now.actions[0])[0]
