"""Our batches against each simulator's own loop."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from robustgate import GateError
from robustgate.envs import dmc_suite, metaworld_suite, suites
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.settings import env_from

SEEDS = [3, 4]


def environment(task, **settings):
    return Environment.open(env_from({"id": task, **settings}))


def play(env, actions, seeds=SEEDS):
    """For each step: the observations before it, and the rewards."""
    steps = []
    with EpisodeBatch(env, seeds) as batch:
        for action in actions:
            seen = env.sensors.unflatten(batch.observe())
            steps.append((seen, batch.step(np.stack([action] * len(seeds)))[0]))
    return steps


def random_actions(env, steps=3):
    return np.random.default_rng(0).uniform(-1, 1, (steps, *env.actions.shape)).astype(np.float32)


def levels(image):
    return (image * 255).round().astype(np.uint8)


@pytest.mark.parametrize(
    "task", ["cartpole-swingup", "cheetah-run", "walker-walk", "finger-spin", "reacher-easy"]
)
def test_dm_control_equals_its_own_loop(task):
    env = environment(f"dmc/{task}", pixels=True, state=True, action_repeat=2)
    actions = random_actions(env)
    ours = play(env, actions)
    for row, seed in enumerate(SEEDS):
        theirs = dmc_suite.suite.load(*task.split("-"), task_kwargs={"random": seed})
        step = theirs.reset()
        for action, (seen, rewards) in zip(actions, ours, strict=True):
            assert list(seen) == [*step.observation, "image"]
            for key, array in step.observation.items():
                assert np.array_equal(seen[key][row], np.ravel(array).astype(np.float32))
            frame = theirs.physics.render(64, 64, camera_id=0)
            assert np.array_equal(levels(seen["image"][row]), frame)
            first, step = theirs.step(action), theirs.step(action)
            assert rewards[row] == first.reward + step.reward
        theirs.physics.free()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["reach-v3", "button-press-v3"])
def test_meta_world_equals_its_own_loop(task):
    import metaworld

    env = environment(f"metaworld/{task}", pixels=True, state=True)
    actions = random_actions(env, 2)
    ours, benchmark = play(env, actions), metaworld.MT1(task, seed=0)
    for row, seed in enumerate(SEEDS):
        view = {"render_mode": "rgb_array", "camera_name": "corner2", "width": 64, "height": 64}
        theirs = benchmark.train_classes[task](**view)
        theirs.set_task(benchmark.train_tasks[0])
        theirs._freeze_rand_vec, theirs.seeded_rand_vec = False, True
        theirs.seed(seed)
        state, _ = theirs.reset()
        for action, (seen, rewards) in zip(actions, ours, strict=True):
            assert np.array_equal(seen["state"][row], state.astype(np.float32))
            assert np.array_equal(levels(seen["image"][row]), theirs.render())
            state, reward, *_ = theirs.step(action)
            assert rewards[row] == reward
        theirs.close()


@pytest.mark.parametrize(
    "task",
    [
        *(f"dmc/{name}" for name in dmc_suite.TASKS),
        *(f"metaworld/{name}" for name in metaworld_suite.TASKS),
    ],
)
def test_every_task_builds_and_steps(task):
    env = environment(task)
    ((seen, rewards),) = play(env, np.zeros((1, *env.actions.shape), np.float32), [0])
    assert np.isfinite(rewards).all()
    assert sum(array.size for array in seen.values()) == env.sensors.size


def test_meta_world_has_one_goal_for_each_seed_in_any_order():
    env = environment("metaworld/reach-v3")

    def goals(seeds):
        return play(env, np.zeros((2, 4)), seeds)[1][0]["state"][:, -3:]

    forwards = goals([0, 1, 2, 3, 4])
    assert len(np.unique(forwards, axis=0)) == 5
    assert np.array_equal(goals([4, 3, 2, 1, 0])[::-1], forwards)
    assert np.all((env.sensors.low[-3:] <= forwards) & (forwards <= env.sensors.high[-3:]))


def test_closing_one_camera_leaves_another_unchanged():
    def frame(env):
        return play(env, random_actions(env, 1))[0][0]["image"]

    first = environment("dmc/cartpole-swingup", pixels=True)
    before = frame(first)
    frame(environment("dmc/walker-walk", pixels={"size": 32}))
    gc.collect()
    assert before.any()
    assert np.array_equal(frame(first), before)


def test_keys_are_joined_in_the_declared_order():
    def keys(order):
        return [part.key for part in environment("dmc/walker-walk", flatten=order).sensors.parts]

    assert keys("emitted") == ["orientations", "height", "velocity"]
    assert keys("sorted") == ["height", "orientations", "velocity"]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("dmc/walker-wlak", {}, "Did you mean 'walker-walk'"),
        ("metaworld/reach", {}, "Did you mean 'reach-v3'"),
        ("dmc/walker-walk", {"pixels": {"camera": "sid"}}, "Did you mean 'side'"),
        ("dmc/walker-walk", {"pixels": {"camera": 7}}, "unknown camera"),
    ],
)
def test_an_unknown_task_or_camera(task, settings, message):
    with pytest.raises(GateError, match=message):
        environment(task, **settings)


@pytest.mark.parametrize("task", ["dmc/cheetah-run", "metaworld/reach-v3"])
def test_physics_that_diverges(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    env = environment(task)
    with EpisodeBatch(env, [0]) as batch, pytest.raises(GateError, match="physics diverged"):
        inner = batch.copies()[0].env
        getattr(inner, "physics", inner).data.qvel[:] = 1e12
        batch.step(random_actions(env, 1))


def test_a_simulator_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(suites, "find_spec", lambda name: None)
    with pytest.raises(GateError, match=r"\[dmc\] extra"):
        environment("dmc/walker-walk")


@pytest.mark.parametrize(("back_end", "output"), [("disable", "apt-get install"), ("", "")])
def test_a_fresh_process_renders_and_exits_cleanly_or_names_the_cure(back_end, output):
    code = (
        "from robustgate.envs.batch import Environment\n"
        "from robustgate.envs.suites import DmcEnv\n"
        "env = Environment.open(DmcEnv(id='dmc/cartpole-balance', pixels=True))"
    )
    variables = os.environ | {"MUJOCO_GL": back_end}
    run = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )
    assert output in run.stderr
    assert ("Traceback" in run.stderr) == bool(output)
