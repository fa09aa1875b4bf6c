"""How long `latency` takes a step to be, and what a task receives before the first action."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from pytest import approx

from robustgate import GateError
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.rest import rest_action
from tests.bodies import Body, body
from tests.robots import opened, stool
from tests.threats.test_faults import actions, speeds


class Joint(gymnasium.Env):
    """It shows its angle, its speed and the last action. Its `dt` is a tenth of a decision."""

    dt = 0.002
    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-3, 3, (1,))

    def __init__(self, takes):
        self.takes = takes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.speed = self.np_random.uniform(1, 2), 0.0
        return np.float32([self.angle, 0, 0]), {}

    def step(self, action):
        (asked,) = action
        speeds = {
            "angle": 5 * (asked - self.angle),
            "speed": asked,
            "torque": 0.8 * self.speed + asked,
        }
        self.speed = speeds[self.takes]
        self.angle += 0.02 * self.speed
        return np.float32([self.angle, self.speed, asked]), 1.0, False, False, {}


class SlowPendulum(PendulumEnv):
    def step(self, action):
        super().step(action)
        return super().step(action)


class Displaced(Body):
    def reset_model(self):
        self.data.qpos[:] = 0.5
        return super().reset_model()


def driving(**env):
    return body() | {"kwargs": {"outputs": 1}, "env": {"max_steps": 60, **env}}


def joint(takes):
    return driving(id=f"{__name__}:Joint", kwargs={"takes": takes})


@pytest.mark.parametrize("victim", [joint("speed"), driving(id=f"{__name__}:SlowPendulum")])
def test_the_dt_of_a_teams_own_task_is_not_taken_for_its_step(victim):
    with pytest.raises(GateError, match="step_ms: 20"):
        actions(victim, "latency", 100)


def test_the_step_of_a_known_task_allows_for_skipped_frames():
    victim = driving(id="Pendulum-v1", wrappers="tests.bodies:EveryOther")
    assert actions(victim, "latency", 200)[:4, 0, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("takes", "keys", "resting"),
    [("angle", {}, 1), ("speed", {}, 0), ("torque", {}, 0), ("angle", {"rest": 1.5}, 1.5)],
)
def test_a_task_rests_as_suits_its_actions(takes, keys, resting):
    late = actions(joint(takes), {"name": "latency", "step_ms": 20, **keys}, 40)
    assert late[:3, 0, 0].tolist() == [resting, resting, 1]


@pytest.mark.parametrize("rest", [4, [0, 0]])
def test_a_rest_must_be_an_action(rest):
    with pytest.raises(GateError, match=r"`rest` is .* no action"):
        actions(joint("angle"), {"name": "latency", "step_ms": 20, "rest": rest}, 40)


def test_a_servo_holds_its_place_until_its_first_target():
    moving = speeds(body("servo", env={"id": f"{__name__}:Displaced"}), "latency", 100)[:, 0]
    assert moving[:6] == approx(0) and (moving[6] > 0).all()


def test_a_robot_with_absolute_actions_rests_in_its_default_pose(tmp_path):
    env = stool(tmp_path, default_pose=0.05, action_offset=0, deterministic=True)
    environment = opened(env)
    assert rest_action(environment) == approx([0.1] * 4)
    with EpisodeBatch(environment, [0]) as batch:
        batch.physics(0).delay(0.1)
        batch.step(np.ones((1, 4)))
        assert batch.physics(0).data.ctrl == approx([0.05] * 4)
