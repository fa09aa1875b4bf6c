"""A restored batch against the first continuation, and against a batch that was never saved."""

import copy
import itertools

import gymnasium
import numpy as np
import pytest

from robustgate import GateError
from robustgate.envs.batch import EpisodeBatch
from tests.robots import opened, stool

STEPS = 14
WRAPPERS = [
    "robustgate.envs.wrappers:ActionSmoothing",
    {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 3},
    f"{__name__}:shaky",
]
TASKS = [
    {"id": "robot", "seconds": None},
    {"id": "dmc/cheetah-run", "action_repeat": 2},
    {"id": "dmc/reacher-easy", "pixels": {"size": 16, "profile": "cheap"}, "state": True},
    {"id": "metaworld/push-v3"},
    {"id": "Ant-v5"},
    {"id": "Hopper-v5", "wrappers": WRAPPERS},
]


def shaky(env):
    """Keeps a count in a closure, and draws from the task's generator."""
    steps = 0

    def shaken(observation):
        nonlocal steps
        steps += 1
        return observation + steps + env.np_random.normal()

    return gymnasium.wrappers.TransformObservation(env, shaken, env.observation_space)


def counting(env):
    env.count = itertools.count()
    return env


def play(batch, steps):
    """Faults begin at step 3 and grow at step 7, differently in each episode."""
    history, shape = [], batch.environment.actions.shape
    for step in steps:
        if not len(batch):
            break
        for row in range(len(batch)) if step in (3, 7) else ():
            physics = batch.physics(row)
            physics.model.body_mass[1:] *= 1.2 + row / 10
            physics.model.opt.gravity[0] += 1
            physics.delay(physics.control_dt * (step / 3 + row / 2))
        seen = batch.observe(np.arange(len(batch)) != step % 2)
        actions = np.random.default_rng(step).uniform(-1, 1, (len(batch), *shape))
        rewards, _ = batch.step(actions.astype(np.float32))
        states = [state.tobytes() for state in batch.states() if state is not None]
        history.append((seen.tobytes(), rewards.tobytes(), states, batch.rows))
    return history, copy.deepcopy(batch.episode_stats)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task["id"])
def test_a_restored_batch_continues_to_the_last_bit(task, tmp_path):
    task = stool(tmp_path, **task) if task["id"] == "robot" else task
    environment, moments = opened(task | {"max_steps": STEPS}), (0, 4, 9)
    with EpisodeBatch(environment, [3, 4]) as batch:
        history, stats = play(batch, range(STEPS))
    with EpisodeBatch(environment, [3, 4]) as batch:
        saved = {}
        for step in range(STEPS):
            if step in moments:
                saved[step] = batch.save()
            assert play(batch, [step])[0] == history[step : step + 1]
        assert not len(batch)
        for step in (4, 0, 9, 4):
            batch.restore(saved[step])
            assert play(batch, range(step, STEPS)) == (history[step:], stats)


def test_an_edit_just_before_saving_is_kept_and_one_just_after_is_undone(tmp_path):
    with EpisodeBatch(opened(stool(tmp_path)), [0, 1]) as batch:
        batch.physics(1).model.body_mass[1] = 7
        saved = batch.save()
        batch.physics(1).model.body_mass[1] = 9
        batch.restore(saved)
        assert [batch.physics(row).model.body_mass[1] for row in (1, 0)] == [7, pytest.approx(3)]


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ({"id": "CartPole-v1"}, "CartPole-v1 cannot be saved"),
        ({"id": "Hopper-v5", "wrappers": [f"{__name__}:counting"]}, "type itertools.count"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(task, named):
    with EpisodeBatch(opened(task), [0]) as batch, pytest.raises(GateError, match=named):
        batch.save()


def test_a_batch_refuses_what_another_saved(tmp_path):
    environment = opened(stool(tmp_path))
    with (
        EpisodeBatch(environment, [0]) as one,
        EpisodeBatch(environment, [0]) as other,
        pytest.raises(ValueError, match="saved itself"),
    ):
        other.restore(one.save())
