import gymnasium
import numpy as np
import pytest
import torch

from robustgate import Decision, Gate, Noise
from robustgate.evaluation.records import CLEAN
from tests.inside import runner_of
from tests.project import ROOT
from tests.threats.watching import watch
from tests.toys import Valued, toy


def test_an_episode_that_ends_early_stops_earning():
    records = watch(toy(length=0)).records
    assert [record.total_reward for record in records] == pytest.approx([3, 4, 5, 6])


def test_a_recurrent_state_advances_once_a_step_under_pgd():
    watched = watch(toy("Counter", length=0), "pgd", 0.1)
    assert len(watched.steps) == 6
    for step in watched.steps:
        assert step.actions == pytest.approx(step.timestep.step, abs=0.01)


def test_one_victim_call_a_step_for_the_whole_batch(monkeypatch):
    runner, batches = runner_of(Gate(toy("Valued", length=5))), []
    monkeypatch.setattr(Valued, "observe", lambda _, x, *__: batches.append(len(x)) or x)
    runner.watch(CLEAN, range(16))
    assert batches == [16] * 5


def test_the_lockstep_batch_equals_gymnasiums_own_loop():
    gate = Gate(ROOT / "fixtures/lander_ppo/victim.yaml", seed=3, episodes=4, device="cpu")
    returns = []
    for index in range(4):
        env = gymnasium.make("LunarLander-v3")
        (observation, _), ended = env.reset(seed=3 * 10007 + index), False
        returns.append(0.0)
        while not ended:
            belief = gate.victim.observe(torch.tensor(observation)[None], None, None)
            action = gate.victim.act(belief, None).action.item()
            observation, reward, *ends, _ = env.step(action)
            returns[-1], ended = returns[-1] + reward, any(ends)
    assert gate.clean_return().measure().value == pytest.approx(np.mean(returns))


def test_a_large_seed_reaches_the_environment_wrapped_around(tmp_path):
    runner = runner_of(Gate(toy(marker=str(tmp_path / "seeds")), seed=300_000))
    runner.watch(CLEAN, range(2))
    assert (tmp_path / "seeds").read_text().split()[-2:] == ["854616352", "854616353"]


def test_an_episodes_noise_does_not_depend_on_its_batch():
    together, alone = Noise.from_seeds([7, 8, 9]).fork(1), Noise.from_seeds([8]).fork(1)
    assert torch.equal(together.normal(5)[1], alone.normal(5)[0])


class Gambler:
    """Acts on the first feature times a draw of its own."""

    def observe(self, observation, state, noise):
        return observation[:, :1] * noise.normal(1), observation

    def act(self, belief, noise):
        return Decision(belief[0])

    def value(self, belief):
        return belief[0][:, 0]


def test_the_attacker_does_not_know_the_victims_draws():
    """One who knew would lower the value at every step, and one who guesses at half of them."""
    steps = watch(toy(f"{__file__}:Gambler"), "fgsm", 0.1, "value", episodes=64).steps
    draws = np.concatenate([step.actions / step.received[:, :1].numpy() for step in steps])
    pushes = np.concatenate([(step.received - step.timestep.clean)[:, :1] for step in steps])
    assert np.abs(pushes) == pytest.approx(0.1, abs=1e-5)
    assert (draws * pushes < 0).mean() == pytest.approx(0.5, abs=0.07)


def test_action_repeat_and_max_steps():
    victim = toy(env="Script", rewards=[1, 2, 4, 8, 16], flags=[0] * 5)
    victim["env"] |= {"action_repeat": 2, "max_steps": 2}
    record = watch(victim).records[0]
    assert (record.total_reward, record.steps) == (15, 2)
