"""The guards' short cuts: each gives what the long way gives, and catches a fault planted late."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import PPO

from robustgate import Gate, GateError, Noise
from robustgate.checks.returns import Cvar
from robustgate.envs.batch import Environment
from robustgate.envs.camera import Camera
from robustgate.envs.dmc_suite import DmcEpisode
from robustgate.envs.settings import env_from
from robustgate.envs.traces import Trace, identities
from robustgate.evaluation import blocks
from robustgate.evaluation.open_loop import play, play_again
from robustgate.evaluation.records import CLEAN, RECKLESS, STILL
from robustgate.policy.controller import Controller
from robustgate.policy.trees import tensors_of
from tests.inside import runner_of
from tests.project import ROOT
from tests.toys import toy

PIXELS = {"id": "dmc/cartpole-swingup_sparse", "pixels": {"profile": "cheap"}, "max_steps": 20}


@pytest.fixture
def calls(monkeypatch):
    """Return a function that lists, from then on, the arguments of each call of a method."""

    def listed(owner, name):
        made, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(given) or original(*given))
        return made

    return listed


def robot(**env):
    folder = ROOT / "fixtures/quadruped"
    terms = ["base_lin_vel", "base_ang_vel", "projected_gravity", "velocity_commands"]
    env = {
        "id": "robot",
        "scene": folder / "scene.xml",
        "control_dt": 0.02,
        "default_pose": "home",
        "action_scale": 0.4,
        "observations": [*terms, "joint_pos_rel", "joint_vel_rel", "last_action"],
        "command": [0.5, 0, 0],
        "max_steps": 10,
        **env,
    }
    victim = {"format": "onnx", "checkpoint": folder / "policy.onnx", "env": env}
    return runner_of(Gate(victim, episodes=4))


def under(runner, **threat):
    (trial,) = Cvar(check="cvar", **threat).plan(runner.shipped).trials
    return trial.conditions[0]


def test_recorded_actions_stand_in_for_a_known_victim_until_its_task_changes(
    tmp_path, monkeypatch, calls
):
    PPO("MlpPolicy", "CartPole-v1", seed=0).save(tmp_path / "model.zip")
    victim = {"format": "sb3", "checkpoint": tmp_path / "model.zip", "env": "CartPole-v1"}
    runner = runner_of(Gate(victim))
    first, steps = runner.fingerprint, calls(Controller, "deliberate")
    assert runner.on(runner.loaded, runner.sampling).fingerprint.digest == first.digest
    assert not steps
    step = CartPoleEnv.step

    def pays_less_at_the_end(self, action):
        seen, reward, terminated, *rest = step(self, action)
        return seen, reward - terminated, terminated, *rest

    monkeypatch.setattr(CartPoleEnv, "step", pays_less_at_the_end)
    changed = runner.on(runner.loaded, runner.sampling).fingerprint
    assert changed.digest == runner_of(Gate(victim)).fingerprint.digest != first.digest
    assert changed.canary[0].signals[-1, 1] == 0


def test_the_state_shows_a_change_between_frames(monkeypatch, calls):
    environment, frames = Environment.open(env_from(PIXELS)), calls(Camera, "draw")
    (trace,) = play(environment, [0], 20)
    assert len(frames) == 2 and not play_again(environment, trace).departure_from(trace)
    step = DmcEpisode.step

    def nudged(self, action):
        return step(self, action + 0.5 * (self.env._step_count == 18))

    monkeypatch.setattr(DmcEpisode, "step", nudged)
    again = play_again(environment, trace)
    assert again.departure_from(trace) == "the state at step 19 differs"
    assert identities([again]) != identities([trace])


def test_a_trace_of_an_earlier_release_is_compared_on_the_frames_that_both_have():
    environment = Environment.open(env_from(PIXELS))
    (trace,) = play(environment, [0], 20)
    signals = np.nan_to_num(trace.signals[:, :3], nan=trace.signals[0, 2])
    stored = Trace.from_dict(replace(trace, signals=signals).to_dict())
    assert not trace.departure_from(stored) and not trace.drift_from(stored)
    stored.signals[16, 2] *= 0.9
    assert trace.departure_from(stored) == "the image at step 16 differs"


def test_a_stand_in_plays_the_same_episodes_without_the_victim(calls):
    runner = robot()
    pushed = STILL.model_copy(update={"threat": under(runner, attack="push", budget=1).threat})
    late = RECKLESS.model_copy(update={"handover": (2, 4)})
    for condition, decisions in ((pushed, 0), (late, 4)):
        watched = runner.watch(condition, range(2), lambda _: None)
        steps = calls(Controller, "deliberate")
        blind = runner.watch(condition, range(2))
        assert [replace(row, start=0) for row in blind] == [replace(x, start=0) for x in watched]
        assert len(steps) == decisions


def test_one_start_takes_two_episodes_unless_something_draws(calls):
    runner = robot(deterministic=True)
    loaded, _ = under(runner, attack="payload", budget=1), runner.notes
    steps = calls(Controller, "deliberate")
    assert runner.is_exact(loaded) and len(steps) == 2 * 10
    aimed = under(runner, attack={"name": "push", "at": 0.04, "direction": 90}, budget=1)
    assert runner.is_exact(aimed)
    rare = under(runner, attack="stuck_action", budget=0.02)
    stuck = [record.changed_steps for record in runner.watch(rare, range(40))]
    assert not any(stuck[:12]) and any(stuck)
    assert not runner.is_exact(rare)
    assert runner.first_episodes(STILL, 2)[1].signals == runner.watch(STILL, range(1, 2))[0].signals


@pytest.mark.parametrize("varied", [{"command": [[0.4, 0.5], 0, 0]}, {"start_noise": 1e-3}])
def test_a_robot_whose_start_varies_is_not_deterministic(varied):
    with pytest.raises(GateError, match="Remove the key"):
        robot(deterministic=True, **varied).is_exact(CLEAN)


def test_every_kind_of_draw_is_counted():
    noise, chances = Noise.from_seeds([0]), torch.ones(1, 2) / 2
    for draw in (noise.uniform, noise.normal, lambda: noise.fork("x").one_hot(chances)):
        before = Noise.numbers_drawn
        draw()
        assert Noise.numbers_drawn > before


def test_the_audit_takes_its_states_from_the_first_episodes(calls):
    alone, runner = robot(deterministic=True), robot(deterministic=True)
    expected, _ = alone.states(()), runner.fingerprint
    steps = calls(Controller, "deliberate")
    found = runner.states(())
    pairs = zip(*(tensors_of((x.clean, x.memory)) for x in (expected, found)), strict=True)
    assert not steps and all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("episodes", [4, {"min": 16, "max": 64}, 32])
def test_a_costly_victims_own_clean_episodes_give_its_deviations(monkeypatch, calls, episodes):
    seen = []
    runner_of(Gate(toy())).watch(CLEAN, range(16), lambda step: seen.append(step.timestep.clean))
    monkeypatch.setattr(blocks, "_MANY_WEIGHTS", 0)
    runner = runner_of(Gate(toy(), episodes=episodes))
    first = runner.sampling.episodes.min
    _, steps = runner.notes, calls(Controller, "deliberate")
    runner.records([CLEAN], runner.blocks[0].stop)
    assert runner.deviations() == pytest.approx(torch.cat(seen).double().std(0, correction=0))
    runner.records([CLEAN], first)
    assert sum(len(rows) for _, rows, *_ in steps) == 10 * (first if first >= 16 else first + 16)


def test_an_edit_to_a_librarys_task_changes_the_fingerprint(tmp_path, monkeypatch):
    from dm_control import suite

    def taken():
        return runner_of(
            Gate(ROOT / "fixtures/reacher_plain/victim.yaml", device="cpu")
        ).fingerprint

    monkeypatch.setattr(suite, "__path__", [*suite.__path__, str(tmp_path)])
    (tmp_path / "rewards.py").write_text("BONUS = 0")
    before = taken()
    (tmp_path / "rewards.py").write_text("BONUS = 1")
    after = taken()
    assert (after.behaviour, after.digest != before.digest) == (before.behaviour, True)
