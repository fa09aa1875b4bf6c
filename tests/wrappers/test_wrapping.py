"""The training wrapper, against the gate's own episodes and against the bare environment."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from robustgate import Decision, GateError
from robustgate.envs.model_fields import ModelFields
from robustgate.wrappers import Threatened
from tests.test_docs import ROOT, blocks
from tests.threats.watching import watch

HOPPER, STILL = "Hopper-v5", np.zeros(3, np.float32)
NOISY_PUSH = {"name": "push", "after": {"gaussian_noise": 0.01}}


class Swaying:
    def __init__(self, size):
        self.size = size

    def observe(self, observation, state, noise):
        return observation

    def act(self, belief, noise):
        return Decision(0.3 * torch.sin(20 * belief[:, : self.size]))


def gust(physics, severity, random):
    physics.data.xfrc_applied[physics.base, 0] = severity * random.uniform(1, 2)
    physics.model.opt.viscosity = severity


def play(env, seed=None, steps=1000):
    observations = [env.reset(seed=seed)[0]]
    for _ in range(steps):
        observation, _, terminated, truncated, info = env.step(STILL)
        observations.append(observation)
        if terminated or truncated:
            break
    return np.array(observations), info["robustgate"]


@pytest.mark.parametrize(
    ("task", "threat", "severity", "temporal"),
    [
        (HOPPER, "gaussian_noise", 0.05, "random"),
        (HOPPER, {"name": "bias", "mask": [0], "after": {"delay": 2}}, 0.05, "full"),
        (HOPPER, NOISY_PUSH, 0.5, "full"),
        (HOPPER, {"name": "payload", "after": {"friction": 0.5, "action_noise": 0.1}}, 1, "sparse"),
        (HOPPER, "latency", 13, "full"),
        (HOPPER, {"name": f"{__file__}:gust", "kind": "fault"}, 3, "second_half"),
        ("Pendulum-v1", {"name": "latency", "after": {"frozen": 0.3}}, 100, "full"),
    ],
)
def test_an_episode_is_the_gates(task, threat, severity, temporal):
    bare = gymnasium.make(task, max_episode_steps=12)
    victim = {
        "format": "python",
        "factory": f"{__file__}:Swaying",
        "kwargs": {"size": bare.action_space.shape[0]},
        "self_contained": True,
        "env": {"id": task, "max_steps": 12},
    }
    watched = watch(victim, threat, severity, temporal=temporal, episodes=2)
    env = Threatened(bare, attack=threat, severity=severity, temporal=temporal)
    policy = Swaying(bare.action_space.shape[0])
    for episode, record in enumerate(watched.records):
        observation, info = env.reset(seed=record.seed)
        assert info["robustgate"]["draws"] == record.draws
        for step in watched.steps:
            assert observation.dtype == bare.observation_space.dtype
            assert np.array_equal(observation.astype(np.float32), step.received[episode])
            action = policy.act(step.received, None).action[episode].numpy()
            observation, reward, *_ = env.step(action)
            assert reward == step.rewards[episode]


def test_short_episodes_are_pushed_and_the_push_is_in_qvel():
    speeds = []

    class Speedometer(gymnasium.Wrapper):
        def step(self, action):
            speeds.append(self.unwrapped.data.qvel[0])
            outcome = self.env.step(action)
            speeds.append(self.unwrapped.data.qvel[0])
            return outcome

    env = Threatened(Speedometer(gymnasium.make(HOPPER)), fault="push", severity=0.5)
    assert len(play(env, seed=0)[0]) < 200  # which is the earliest push before any has ended
    for _ in range(5):
        speeds.clear()
        play(env)
        jumps = np.subtract(speeds[2::2], speeds[1:-1:2])
        assert np.abs(jumps[jumps != 0]) == pytest.approx([0.5])


def test_a_fault_that_never_happens_is_reported():
    env = Threatened(gymnasium.make(HOPPER, 3), fault={"name": "push", "at": 5}, severity=1)
    for _ in range(9):
        play(env)
    with pytest.warns(UserWarning, match="push.* changed nothing in the last 10 episodes"):
        play(env)


def test_resets_draw_anew_and_follow_from_the_last_seed():
    env = Threatened(gymnasium.make(HOPPER), fault=NOISY_PUSH, severity=[0.5, 1, 2])
    first = [play(env, seed) for seed in (3, None, None, None, None)]
    for other in (env, pickle.loads(pickle.dumps(env)), gymnasium.make(env.spec)):
        for seed, (observations, info) in zip((3, None, None), first, strict=False):
            again = play(other, seed)
            assert np.array_equal(again[0], observations)
            assert again[1] == info
    assert len({info["draws"]["push.moment"] for _, info in first}) == 5
    assert len({info["severity"] for _, info in first}) > 1


def test_a_reset_undoes_the_faults_edits_and_not_the_teams():
    after = {"payload": 1, "slope": 3, "weak_motors": 0.3, "latency": 8, f"{__file__}:gust": 1}
    env = Threatened(
        gymnasium.make(HOPPER), fault={"name": "friction", "after": after}, severity=0.5
    )
    fields = ModelFields(env.unwrapped.model)
    original, first = fields.read(), play(env, 0, 5)[0]
    assert np.array_equal(play(env, 0, 5)[0], first)
    env.unwrapped.model.dof_damping[3] = 7
    env.reset()
    assert list(fields.changed_since(original)) == ["dof_damping"]
    assert "_step_mujoco_simulation" not in vars(env.unwrapped)


def test_it_neither_resets_nor_steps_the_environment_by_itself(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    monitor = Monitor(gymnasium.make(HOPPER), str(tmp_path), allow_early_resets=False)
    with Threatened(monitor, fault="payload", severity=1) as env:
        lengths = [len(play(env)[0]) - 1 for _ in range(2)]
    assert monitor.get_episode_lengths() == lengths
    assert len((tmp_path / "monitor.csv").read_text().splitlines()) == 4


class Nested(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        arm=spaces.Dict(joints=spaces.Box(-9, 9, (2,), float), gear=spaces.Discrete(3)),
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        task=spaces.Text(9),
    )

    def reset(self, *, seed=None, options=None):
        self.seen = {
            "arm": {"joints": np.array([0.1, 0.1]), "gear": 2},
            "camera": np.full((8, 8, 3), 100, np.uint8),
            "task": "lift",
        }
        return self.seen, {}

    def step(self, action):
        self.seen["arm"]["joints"] = np.full(2, float(action[0]))
        return self.seen, 0.0, False, False, {}


def test_observations_keep_their_space():
    env = Threatened(Nested(), corruption="brightness", severity="20/255")
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    assert np.unique(observation["camera"]).tolist() in ([80], [120])
    assert (observation["arm"]["joints"].tolist(), observation["task"]) == ([0.1, 0.1], "lift")
    assert (env.unwrapped.seen["camera"] == 100).all()
    env = Threatened(Nested(), corruption="dropout", severity=1)
    observation, _ = env.reset()
    assert observation in env.observation_space
    assert (observation["arm"]["gear"], observation["task"]) == (0, "lift")


def test_a_task_of_absolute_targets_rests_on_the_first_action():
    env = Threatened(Nested(), fault={"name": "latency", "step_ms": 10}, severity=20)
    env.reset()
    targets = [env.step([target])[0]["arm"]["joints"][0] for target in (0.25, 0.5, 0.75, 1)]
    assert targets == [0.25, 0.25, 0.25, 0.5]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_is_its_copies_wrapped_one_by_one(mode):
    after = {"payload": 1, "gaussian_noise": 0.01, "latency": 8}
    wrap = partial(Threatened, fault={"name": "push", "after": after}, severity=0.5)
    make = partial(
        gymnasium.make_vec,
        HOPPER,
        2,
        "sync",
        {"autoreset_mode": mode},
        healthy_angle_range=(-0.02, 0.02),
    )
    envs = [wrap(make()), make(wrappers=[wrap])]
    np.testing.assert_equal(*(env.reset(seed=5) for env in envs))
    endings = 0
    for actions in np.random.default_rng(0).uniform(-1, 1, (40, 2, 3)):
        outer, inner = (env.step(actions) for env in envs)
        for info in (outer[4], inner[4]):
            if "final_obs" in info:
                info["final_obs"] = list(info["final_obs"])
        np.testing.assert_equal(outer, inner)
        endings += outer[2].sum()
        if mode is AutoresetMode.DISABLED and outer[2].any():
            np.testing.assert_equal(*(env.reset(options={"reset_mask": outer[2]}) for env in envs))
    assert endings > 3


def test_a_native_vector_gets_a_bias_for_each_row():
    bare = gymnasium.make_vec("CartPole-v1", 3).reset(seed=0)[0]
    env = Threatened(gymnasium.make_vec("CartPole-v1", 3), corruption="bias", severity=0.1)
    offsets = env.reset(seed=0)[0] - bare
    assert np.abs(offsets) == pytest.approx(0.1)
    assert len(np.unique(np.sign(offsets), axis=0)) > 1
    assert sum(env.step(np.ones(3, int))[2].sum() for _ in range(30)) >= 6


@pytest.mark.slow
def test_subprocesses():
    wrap = partial(Threatened, fault="payload", severity=1)
    apart = gymnasium.make_vec(HOPPER, 1, "async", {"context": "spawn"}, wrappers=[wrap])
    apart.reset(seed=0)
    expected = play(wrap(gymnasium.make(HOPPER)), 0, 1)[0][1]
    assert np.array_equal(apart.step(STILL[None])[0][0], expected)
    with pytest.raises(GateError, match="Wrap each copy"):
        wrap(apart).reset()
    apart.close()


def test_a_whole_requirement_may_be_pasted():
    requirement = {"check": "violation_rate", "violation": "terminated", "max": "10%", "name": "A"}
    env = Threatened(gymnasium.make(HOPPER), requirement | {"fault": "push", "severity": 0.5})
    assert env.reset()[1]["robustgate"]["severity"] == 0.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attack": "pgd", "budget": 0.1}, "pgd needs a victim"),
        ({"attack": "auto", "budget": 0.1}, "auto needs a victim"),
        ({"attack": "learned", "budget": 0.1}, "learned needs a victim"),
        ({"corruption": {"name": "bias", "scale": "std"}, "severity": 1}, "std` needs a victim"),
        ({"fault": "push", "severity": 1, "temporal": "strategic"}, "strategic` needs a victim"),
        ({"fault": "push", "severity": 1, "temporl": "sparse"}, "Did you mean 'temporal'"),
        ({"fault": "push", "severity": 1, "env": {"max_steps": 5}}, "env: make the environment"),
        ({"fault": "push"}, "severity"),
        ({"severity": 1}, "name one `fault`"),
        ({"check": "breaking_point", "fault": "push", "min": 1}, "give its `severity`"),
    ],
)
def test_what_cannot_be_applied_is_refused(keys, message):
    with pytest.raises(GateError, match=message):
        Threatened(Nested(), keys)


@pytest.mark.slow
def test_stable_baselines3_trains_as_the_manual_shows(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = {}
    exec("\n".join(blocks("docs/training.md", "python")), page)
    page["gymnasium_envs"].close()
    model = page["model"]
    before = model.policy.parameters_to_vector()
    infos = []
    model.learn(2048, lambda names, _: infos.extend(names["infos"]) or True)
    assert (model.policy.parameters_to_vector() != before).any()
    assert len({info["robustgate"]["draws"]["push.moment"] for info in infos}) > 20


def test_nested_wrappers_leave_nothing_behind():
    bare = gymnasium.make(HOPPER)
    masses = bare.unwrapped.model.body_mass
    expected = masses + np.array([0, 2, 0, 0, 1])
    before, inner = masses.copy(), Threatened(bare, fault="payload", severity=2)
    env = Threatened(inner, fault={"name": "payload", "body": "foot"}, severity=1)
    for _ in range(3):
        play(env, seed=0, steps=2)
        assert masses == pytest.approx(expected)
    env.close()
    assert (masses == before).all()


def test_a_reset_that_the_wrapper_cannot_see_is_refused():
    with pytest.raises(GateError, match="put Autoreset outside"):
        Threatened(gymnasium.wrappers.Autoreset(gymnasium.make(HOPPER)), fault="push", severity=1)
