"""Discrete observations, MultiBinary actions, action masks and ARS, beside the library's loop."""

import numpy as np
import pytest
import torch
from sb3_contrib import ARS, MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecFrameStack

from robustgate import Gate, GateError
from robustgate.checks.screen.recording import record
from robustgate.envs.logs.own import OwnLog
from tests.formats.sb3_toys import (
    ENV,
    our_return,
    policy_for,
    sb3,
    subject_of,
    their_return,
    vectorised,
)
from tests.inside import runner_of
from tests.threats.watching import watch


def watched_return(victim):
    return np.mean([each.total_reward for each in watch(victim, episodes=2).records])


@pytest.fixture
def saved(tmp_path):
    def save(algorithm=PPO, env_id=ENV, settings=None, **kwargs):
        env = vectorised(env_id=env_id, **kwargs)
        model = policy_for(env, algorithm, **settings or {})
        model.save(tmp_path / "model.zip")
        return sb3(tmp_path / "model.zip", env_id, kwargs=kwargs), model, env

    return save


@pytest.mark.parametrize(
    ("algorithm", "sees", "acts", "settings"),
    [
        *((PPO, sees, "box", {}) for sees in ("room", "rooms", "switches", "mixed")),
        (DQN, "mixed", "one", {"buffer_size": 10}),
        (DQN, "room", "one", {"buffer_size": 10}),
        (PPO, "vector", "bits", {}),
        (PPO, "vector", "signed", {}),
        (ARS, "vector", "box", {}),
        (ARS, "room", "one", {}),
        (ARS, "vector", "box", {"policy": {"net_arch": [], "with_bias": False}}),
        (ARS, "vector", "box", {"policy": {"squash_output": False}}),
        (ARS, "vector", "box", {"kind": "LinearPolicy", "policy": {}}),
        (ARS, "vector", "box", {"kind": "LinearPolicy", "policy": {"squash_output": True}}),
    ],
)
def test_returns_equal_those_of_predict(saved, algorithm, sees, acts, settings):
    victim, model, env = saved(algorithm, settings=settings, sees=sees, acts=acts)
    assert our_return(victim) == pytest.approx(their_return(model, env), abs=1e-3)


def test_a_start_that_training_did_not_have_is_refused(saved):
    victim = saved(sees="room")[0]
    victim["env"]["kwargs"] = {"sees": "floor"}
    with pytest.raises(GateError, match="categories that start at"):
        our_return(victim)


def test_a_category_that_would_crash_the_library_is_refused(saved):
    victim, model, _ = saved(sees="floor")
    with pytest.raises(RuntimeError):
        model.predict(np.array(5))
    with pytest.raises(GateError, match="ignores the `start`"):
        our_return(victim)


@pytest.mark.parametrize("attack", ["pgd", "square"])
def test_an_attack_flips_bits(saved, attack):
    victim = saved(acts="bits")[0]
    clean, attacked, noisy = (
        np.array([step.actions for step in watch(victim, each, 0.5, episodes=16).steps])
        for each in (None, attack, "noise")
    )
    assert (attacked != clean).mean() > 1.5 * (noisy != clean).mean() > 0


@pytest.mark.parametrize("attack", ["pgd", "square", "gaussian_noise", "bias"])
def test_a_budget_moves_numbers_and_no_category(saved, attack):
    clean, received = watch(saved(sees="mixed")[0], attack, 2.0, episodes=2).observations
    assert (clean != received).any(0).tolist() == [False] * 5 + [True] * 3


def test_an_attack_on_categories_alone_is_refused_and_a_fault_is_not(saved):
    victim = saved(sees="room")[0]
    with pytest.raises(GateError, match="observation is discrete"):
        watch(victim, "pgd", 0.5)
    late, clean = (watch(victim, *threat).steps for threat in (("delay", 1), ()))
    np.testing.assert_allclose(late[5].actions, clean[4].actions)


def test_smoothing_does_not_average_categories(saved):
    victim = saved(sees="rooms")[0]
    assert our_return(victim | {"defense": "temporal_smoothing"}) == our_return(victim)


@pytest.mark.parametrize(
    ("sees", "acts"), [("vector", "one"), ("mixed", "many"), ("room", "one"), ("goal", "bits")]
)
def test_masked_returns_equal_those_of_predict(saved, sees, acts):
    victim, model, env = saved(MaskablePPO, "Ruled-v0", sees=sees, acts=acts)
    assert watched_return(victim) == pytest.approx(their_return(model, env, masked=True))


def test_a_frame_stack_leaves_the_mask_single(tmp_path):
    env = VecFrameStack(vectorised(env_id="Ruled-v0", acts="one"), 3)
    model = policy_for(env, MaskablePPO)
    model.save(tmp_path / "model.zip")
    stack = {"frames": 3, "padding": "zeros"}
    victim = sb3(tmp_path, "Ruled-v0", kwargs={"acts": "one"}, frame_stack=stack)
    assert watched_return(victim) == pytest.approx(their_return(model, env, masked=True))


@pytest.mark.parametrize(
    ("attack", "budget"), [({"name": "pgd", "scale": [1, 2, 1]}, 3), ("dropout", 1), ("delay", 1)]
)
def test_neither_a_threat_nor_a_defense_touches_the_mask(saved, attack, budget):
    victim = saved(MaskablePPO, "Ruled-v0", acts="one")[0] | {"defense": "median_smoothing"}
    clean, received = watch(victim, attack, budget).observations  # the task checks every action
    assert (clean != received).any(0).tolist() == [True] * 3 + [False] * 4


def test_a_task_without_masks_is_a_question(saved):
    victim, model, env = saved(MaskablePPO, acts="one")
    with pytest.raises(GateError, match=r"action_masks\(\).*action_masks: false"):
        our_return(victim)
    victim["env"]["action_masks"] = False
    assert our_return(victim) == pytest.approx(their_return(model, env))


def test_permitted_actions_are_uniform_over_those_allowed(saved):
    task = subject_of(saved(MaskablePPO, "Ruled-v0", acts="many")[0]).environment.simulator
    episode, counts = task.start(0), np.zeros(4)
    for step in range(600):
        for choice in range(4):
            action = episode.permitted(np.array([0, choice]))
            assert action[1] == choice or (choice + step) % 3 == 0
            counts[action[1]] += step % 3 == 1
        episode.step(action)
    assert counts == pytest.approx([267, 267, 0, 267], abs=25)


@pytest.mark.parametrize("acts", ["bits", "many"])
def test_a_log_holds_actions_with_several_axes(saved, tmp_path, acts):
    victim, _, env = saved(sees="mixed", acts=acts)
    record(runner_of(Gate(victim, device="cpu")), 2, tmp_path / "log.npz")
    log = OwnLog(tmp_path / "log.npz")
    assert (type(log.actions), log.actions.shape) == (
        type(env.action_space),
        env.action_space.shape,
    )
    assert (log.episode(0).action.sum() + log.episode(1).action.sum()) / 2 == our_return(victim)


def squashed_bits():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Sigmoid())


def test_probabilities_are_not_taken_for_logits():
    victim = {"format": f"{__name__}:squashed_bits", "env": {"id": ENV, "kwargs": {"acts": "bits"}}}
    with pytest.raises(GateError, match="look like probabilities"):
        our_return(victim)


def fixed_logits():
    layer = torch.nn.Linear(3, 4)
    layer.weight.data, layer.bias.data = torch.zeros(4, 3), torch.tensor([0.3, -2, 5, 0])
    return layer


def test_a_plain_module_sets_the_bits_whose_logits_are_positive():
    victim = {"format": f"{__name__}:fixed_logits", "env": {"id": ENV, "kwargs": {"acts": "bits"}}}
    assert watch(victim).steps[0].actions[0].tolist() == [1, 0, 1, 0]


def shifted(observation, severity, noise):
    return observation + severity


def first_room(observation):
    return observation * 0


def test_a_corruption_too_small_for_a_category_changes_no_step(saved):
    victim, attack = saved(sees="room")[0], {"name": f"{__name__}:shifted", "kind": "corruption"}
    small, whole = (watch(victim, attack, each).records[0].changed_steps for each in (0.3, 1))
    assert small == 0 < whole


def test_a_teams_own_defense_may_change_a_category(saved):
    victim, model, _ = saved(sees="room")
    actions = watch(victim | {"defense": f"{__name__}:first_room"}).steps[3].actions
    np.testing.assert_allclose(actions, model.predict(np.zeros(4), deterministic=True)[0], 1e-4)


def test_results_say_what_the_environment_keeps_and_what_no_budget_moves(saved):
    victim = saved(sees="mixed")[0]
    victim["env"]["wrappers"] = {"name": "gymnasium.wrappers:ClipReward", "max_reward": 1}
    kept, spared = subject_of(victim).spec.notes
    assert "ClipReward" in kept and "gear, lamps, place" in spared
