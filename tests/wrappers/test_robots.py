"""A victim file's robot as a `VectorEnv`, against the gate's own episodes."""

import numpy as np
import pytest
import torch

from robustgate import GateError
from robustgate.wrappers import PolicyInput, Robots, Threatened
from tests.envs.test_tracking import tracker
from tests.robots import Steady, opened, stool, victim
from tests.threats.watching import watch

TIMED = {
    "command": [{"at": 0, "value": [[0, 1], 0, 0]}, {"at": 0.06, "value": [0, 1, 0]}],
    "command_ramp": 5,
    "gait_period": 0.5,
    "observations": [
        {"term": "base_ang_vel", "scale": 0.25, "history": 3},
        *("velocity_commands", "gait_phase", "joint_pos_rel", "last_action"),
    ],
}


def acted(inputs):
    return Steady()(torch.from_numpy(inputs)).numpy()


@pytest.mark.parametrize(
    ("threat", "severity"),
    [
        ("push", 0.5),
        ({"name": "latency", "after": {"payload": 1, "action_noise": 0.2, "bias": 0.1}}, 30),
    ],
)
def test_a_seeded_episode_is_the_gates(tmp_path, threat, severity):
    written = victim(stool(tmp_path, **TIMED))
    records = watch(written, threat, severity, episodes=3).records
    env = PolicyInput(Threatened(Robots(written, 3), fault=threat, severity=severity))
    for _ in range(2):  # the second time shows that no fault was left behind
        (inputs, _), returns, steps, truncated = env.reset(seed=0), 0, 0, np.zeros(3)
        while not truncated.all():
            inputs, rewards, _, truncated, info = env.step(acted(inputs))
            returns, steps = returns + rewards, steps + 1
        assert [steps] * 3 == [record.steps for record in records]
        assert returns == pytest.approx([record.total_reward for record in records], rel=1e-6)
        assert info["tilt"] == pytest.approx([x.summary("tilt", "last") for x in records], rel=1e-4)


@pytest.mark.parametrize("task", [lambda folder: stool(folder, **TIMED), tracker])
def test_an_episode_that_waited_for_others_goes_as_it_would_alone(tmp_path, task):
    robot, actions = opened(task(tmp_path)).simulator, np.random.default_rng(0).random((9, 4))
    alone, together = robot.reset([7]), robot.reset([3, 7])
    for action in actions[:4]:
        together.step([0], action[None])
    alone.physics(0).delay(0.03)
    together.physics(1).delay(0.03)
    for action in actions[4:]:
        assert together.observe([0, 1])[1] == pytest.approx(alone.observe([0])[0])
        _, (*ending, signals) = together.step([0, 1], np.tile(action, (2, 1)))
        [(*own_ending, own_signals)] = alone.step([0], action[None])
        assert ending == pytest.approx(own_ending) and signals == pytest.approx(own_signals)


def test_a_row_that_falls_starts_again_while_the_other_goes_on(tmp_path):
    robots = Robots(victim(stool(tmp_path, **TIMED)), 2)
    env, ends = PolicyInput(robots), []
    env.reset(seed=0)
    robots.physics(1).data.qpos[2:7] = 1, 0, 1, 0, 0
    for step in range(13):
        inputs, rewards, terminated, truncated, info = env.step(np.full((2, 4), 0.1))
        ends += [(step, row, terminated[row]) for row in np.flatnonzero(terminated | truncated)]
        if step == 1:
            assert rewards[1] == 0 and info["_tilt"].tolist() == [True, False]
            assert inputs[:, -1] == pytest.approx([0.1, 0])
            assert np.ptp(inputs[1, :9].reshape(3, 3), axis=0).max() == 0  # its history is new
    assert ends == [(0, 1, True), (9, 0, False), (11, 1, False)]
    assert inputs in env.observation_space


def test_misuse_is_refused(tmp_path):
    robots = Robots(victim(stool(tmp_path)), 2)
    with pytest.raises(GateError, match="id: robot"):
        Robots(victim({"id": "Pendulum-v1"}), 2)
    with pytest.raises(GateError, match="at least 1"):
        Robots(victim(stool(tmp_path)), 0)
    with pytest.raises(GateError, match="outside Threatened"):
        Threatened(PolicyInput(robots), fault="push", severity=1)
    robots.reset()
    with pytest.raises(GateError, match="must be finite"):
        robots.step(np.full((2, 4), np.nan))
