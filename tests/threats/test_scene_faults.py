"""The faults that change a scene's looks or its start, and those of several cameras."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pytest import approx

from robustgate import Decision, Gate
from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.camera import mujoco
from robustgate.envs.physics import Start
from robustgate.envs.settings import env_from
from robustgate.threats.model import threat_from
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.threatened import Threatened
from robustgate.tools.scaffold.manipulation import _applies
from robustgate.wrappers import Threatened as Wrapper

TABLE = """
<mujoco>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="16" height="16" rgb1="0 0 0"/>
    <material name="tiles" texture="tiles" texrepeat="3 3"/>
  </asset>
  <worldbody>
    <camera name="top" pos="0 0 1.2"/>
    <camera name="side" pos="0 -1.2 0.5" xyaxes="1 0 0 0 0.3 1"/>
    <geom type="plane" size="1 1 0.1" material="tiles"/>
    <site name="goal" size="0.04" rgba="0 1 0 1"/>
    <body name="hand" pos="-0.3 0 0.05">
      <joint name="x" type="slide" axis="1 0 0" range="-0.5 0.7" damping="5"/>
      <joint name="y" type="slide" axis="0 1 0" range="-0.4 0.4" damping="5"/>
      <geom size="0.04" rgba="0 0 1 1"/>
    </body>
    <body name="cube" pos="-0.2 0 0.04">
      <freejoint/><geom type="box" size="0.04 0.04 0.04" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x" gear="10"/><motor joint="y" gear="10"/></actuator>
</mujoco>
"""
OWN = {"id": f"{__name__}:Table", "max_steps": 12}
FILMED = OWN | {"pixels": {"camera": ["top", "side"], "size": 48, "profile": "cheap"}}


class Table(gymnasium.Env):
    """A team's task, which keeps a copy of its goal's position for its rule."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float64)
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(TABLE)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.goal = self.np_random.uniform((-0.35, 0.2), (-0.25, 0.25))
        self.model.site("goal").pos[:2] = self.goal
        self.model.site_sameframe[:] = 0
        mujoco.mj_forward(self.model, self.data)
        return self._get_obs(), {}

    def _get_obs(self):
        places = self.data.body("hand"), self.data.body("cube"), self.data.site("goal")
        return np.concatenate([place.xpos[:2] for place in places])

    def step(self, action):
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, 40)
        gap = np.linalg.norm(self.data.body("hand").xpos[:2] - self.goal)
        return self._get_obs(), np.exp(-10 * gap), False, False, {"success": gap < 0.02}


class Reacher:
    def __init__(self, looks=True):
        self.looks = looks

    def observe(self, observation, state, noise):
        goal = observation[:, 4:] if self.looks else observation.new_tensor([-0.3, 0.225])
        return goal - observation[:, :2]

    def act(self, belief, noise):
        return Decision((3 * belief).clamp(-1, 1))


def Rote():
    return Reacher(looks=False)


@pytest.fixture(scope="module")
def filmed():
    return Environment.open(env_from(FILMED))


def first_seen(environment, fault="colours", severity=0, seeds=(0, 1), temporal="full", draws=None):
    schedule = Schedule(Temporal(name=temporal), lambda: np.full(len(seeds), 9))
    with EpisodeBatch(environment, seeds) as batch:
        world = Threatened(batch, threat_from(fault), severity, schedule, draws=draws)
        return environment.sensors.unflatten(world.observe()), world


def test_colours_fade_textures_and_the_sky_into_the_drawn_colours(filmed):
    grey = [{"colours.palette": [0.2] * 93 + [1, 0, 1]}] * 2
    clean = first_seen(filmed)[0]
    half, full = (first_seen(filmed, "colours", level, draws=grey)[0] for level in (0.5, 1))
    floor = np.s_[0, 36:, 8:-8]
    edges = [np.abs(np.diff(seen["image.top"][floor], axis=0)).max() for seen in (clean, full)]
    assert edges[1] < edges[0] / 8
    assert full["image.side"][0, 0, 0].tolist() == [1, 0, 1]
    for key, picture in half.items():
        assert picture == approx((clean[key] + full[key]) / 2, abs=1 / 255)


def test_colours_keep_what_is_named(filmed):
    clean = first_seen(filmed)[0]["image.top"]
    kept = first_seen(filmed, {"name": "Colors", "keep": "cube"}, 1)[0]["image.top"]
    is_cube = (clean[..., 0] > 0.3) & (clean[..., 1] < 0.2)
    assert is_cube.any() and (kept[is_cube] == clean[is_cube]).all()
    assert (kept != clean).any(-1).mean() > 0.9
    with pytest.raises(GateError, match=r"colours.keep: .*cube"):
        first_seen(filmed, {"name": "colours", "keep": "cub"}, 1)


def test_distractors_are_in_every_view_and_hide_nothing_of_the_task(filmed):
    clean, seeds = first_seen(filmed, seeds=range(4))[0], range(4)
    one, many = (first_seen(filmed, "distractors", level, seeds)[0] for level in (0.01, 1))
    for key, picture in clean.items():
        is_task = np.ptp(picture, axis=-1) > 0.2  # all else is grey
        few, lots = ((seen[key] != picture).any(-1) for seen in (one, many))
        assert few.any((1, 2)).all() and (lots.sum((1, 2)) > 3 * few.sum((1, 2))).all()
        assert is_task.any() and not lots[is_task].any()


@pytest.mark.parametrize("fault", ["colours", "distractors", "object_shift", "start_pose"])
def test_a_scene_fault_reaches_no_other_episode_of_a_shared_model(fault, reacher):
    clean = first_seen(reacher)[0]["image"]
    alone = first_seen(reacher, fault, 0.5, seeds=[0])[0]["image"]
    mixed = first_seen(reacher, fault, [0.5, 0])[0]["image"]
    assert (mixed[0] == alone[0]).all() and (mixed[0] != clean[0]).any()
    assert (mixed[1] == clean[1]).all() and (first_seen(reacher)[0]["image"] == clean).all()


@pytest.fixture(scope="module")
def reacher():
    return Environment.open(env_from({"id": "dmc/reacher-easy", "pixels": {"profile": "cheap"}}))


def test_a_target_is_never_shifted_out_of_an_arms_reach(reacher):
    with EpisodeBatch(reacher, range(12)) as batch:
        for row, episode in enumerate(batch.copies()):
            before = batch.physics(row).data.geom("target").xpos.copy()
            assert batch.begin(row, Start((0.1, 0)))
            data = batch.physics(row).data
            target, finger = data.geom("target").xpos, data.geom("finger").xpos
            assert np.linalg.norm(target - before) == approx(0.1)
            assert np.linalg.norm(target[:2]) < 0.26
            assert episode.state[2:4] == approx((target - finger)[:2])


@pytest.mark.parametrize(
    ("fault", "draw"), [("camera_shift", "direction"), ("occlusion", "down"), ("blur", None)]
)
def test_a_camera_fault_strikes_each_camera_or_the_named_one(filmed, fault, draw):
    clean, severity = first_seen(filmed)[0], 9 if fault == "camera_shift" else 0.6
    both, world = first_seen(filmed, fault, severity)
    assert all((both[key] != clean[key]).any() for key in clean)
    assert draw is None or len(set(world.draws[0][f"{fault}.{draw}"])) == 2
    one = first_seen(filmed, {"name": fault, "camera": "side"}, severity)[0]
    assert (one["image.top"] == clean["image.top"]).all()
    assert (one["image.side"] != clean["image.side"]).any()
    with pytest.raises(GateError, match=r"camera: .*wrist"):
        first_seen(filmed, {"name": fault, "camera": "wrist"}, severity)


def test_objects_take_their_goal_along_and_never_land_in_the_robot():
    table = Environment.open(env_from(OWN))
    clean = first_seen(table)[0]
    draws = [{"object_shift.direction": degrees} for degrees in (90, 180)]
    moved = first_seen(table, "object_shift", 0.8, draws=draws)[0]
    assert moved - clean == approx(
        np.array([[0, 0, 0, 8, 0, 8], [0, 0, 8, 0, 8, 0]]) / 100, abs=1e-6
    )
    stuck, world = first_seen(table, {"name": "object_shift", "direction": "-x"}, 0.8)
    assert (stuck == clean).all() and not world.counts[0, :, 1].any()


class Delivery(Table):
    """The cube must pass a line that is a constant in the code, and so never moves."""

    def step(self, action):
        observation = super().step(action)[0]
        is_over = observation[3] > 0.05
        return observation, float(is_over), False, False, {"success": is_over}


DELIVERY = OWN | {"id": f"{__name__}:Delivery"}


class Idle(Reacher):
    def act(self, belief, noise):
        return Decision(0 * belief)


def test_a_start_that_solves_a_teams_task_is_not_used():
    task, draws = Environment.open(env_from(DELIVERY)), [{"object_shift.direction": 90}] * 2
    assert first_seen(task, "object_shift", 1, draws=draws)[0][:, 3] == approx(-0.1)
    stuck, world = first_seen(task, {"name": "object_shift", "direction": "y"}, 1)
    assert stuck[:, 3] == approx(0) and not world.counts[0, :, 1].any()


def test_a_fault_that_does_the_task_gives_no_pass():
    gate = Gate({"format": "python", "factory": f"{__name__}:Idle", "env": DELIVERY}, episodes=8)
    wind = {"name": "force", "body": "cube", "direction": "y"}
    with pytest.raises(AssertionError, match=r"(?s)unreliable.*fault does the task"):
        gate.success_rate(fault=wind, severity=6).require(min=0.5)


def test_init_asks_only_for_the_starts_that_a_task_can_have():
    table, pole = (Environment.open(env_from(env)) for env in (OWN, {"id": "InvertedPendulum-v5"}))
    assert _applies("object_shift", table) and _applies("start_pose", pole)
    assert not _applies("object_shift", pole)


def test_a_start_pose_is_a_share_of_half_of_each_range():
    table, draws = Environment.open(env_from(OWN)), [{"start_pose.offsets": [-1, 0] * 8}] * 2
    moved = first_seen(table, "start_pose", 0.5, draws=draws)[0] - first_seen(table)[0]
    assert moved[0] == approx([-0.3, 0.1, 0, 0, 0, 0], abs=1e-6)
    with pytest.raises(GateError, match="leave out `temporal`"):
        first_seen(table, "start_pose", 0.5, temporal="second_half")


def test_the_training_wrapper_moves_the_start_and_takes_it_back():
    task = Table()
    env = Wrapper(task, fault={"name": "object_shift", "direction": "x"}, severity=0.5)
    for _ in range(2):
        observation, _ = env.reset(seed=0)
        assert observation[2] == approx(-0.15) and observation[4:] == approx(task.goal)
    env.close()
    assert task.reset(seed=0)[0][2] == approx(-0.2)


@pytest.mark.parametrize(
    ("env", "fault", "message"),
    [
        ({"id": "Pendulum-v1"}, "start_pose", "it needs dm_control"),
        ({"id": "dmc/cartpole-balance"}, "object_shift", "no object"),
        (OWN, "colours", "sees no picture"),
        ({"id": "Pendulum-v1", "pixels": True}, "colours", "keeps none"),
    ],
)
def test_a_scene_fault_that_cannot_apply_is_refused(env, fault, message):
    with pytest.raises(GateError, match=message):
        first_seen(Environment.open(env_from(env)), fault, 0.3)


@pytest.mark.slow
def test_a_victim_that_learned_the_goals_place_by_rote_fails_where_one_that_looks_passes():
    def judged(victim, fault):
        gate = Gate({"format": "python", "factory": f"{__name__}:{victim}", "env": OWN})
        return gate.success_rate(fault=fault, severity=1).require(min=0.8)

    assert judged("Reacher", "object_shift").verdict == "pass"
    with pytest.raises(AssertionError, match=r"fail: With its objects moved by 100% of 0.1 m"):
        judged("Rote", "object_shift")
    with pytest.raises(AssertionError, match="never happened"):
        judged("Reacher", {"name": "object_shift", "direction": "-x"})


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Reacher-v5", "Hopper-v5"])
def test_our_picture_of_a_gymnasium_task_is_its_own(task):
    ours = first_seen(Environment.open(env_from({"id": task, "pixels": True})), seeds=[3])[0]
    with gymnasium.make(task, render_mode="rgb_array", width=64, height=64) as env:
        env.reset(seed=3)
        assert np.abs(ours["image"][0] * 255 - env.render()).mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("task", ["button-press-wall", "sweep-into", "drawer-close"])
@pytest.mark.parametrize("fault", ["object_shift", "start_pose"])
def test_a_scripted_expert_still_succeeds_and_a_still_robot_does_not(task, fault):
    from benchmarks.scenes import expert_outcomes

    environment = Environment.open(env_from({"id": f"metaworld/{task}-v3", "max_steps": 250}))
    assert expert_outcomes(environment, fault, 0.3, 2) == (2, 2)
    assert expert_outcomes(environment, fault, 0.3, 2, is_still=True) == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["reach", "hand-insert", "sweep-into"])
def test_meta_world_reports_a_shifted_goal_beyond_its_usual_bounds(task):
    environment = Environment.open(env_from({"id": f"metaworld/{task}-v3"}))
    with EpisodeBatch(environment, [0, 0]) as batch:
        assert batch.begin(0, Start((0.25, 0)))
        batch.step(np.zeros((2, 4)))
        moved, clean = batch.observe()
    assert (moved - clean)[[4, 5, 36, 37]] == approx([0.25, 0, 0.25, 0], abs=1e-3)


@pytest.mark.slow
def test_cameras_of_two_simulators_are_released_without_a_traceback():
    code = (
        "from robustgate.envs.settings import env_from\n"
        "ids = 'InvertedPendulum-v5', 'dmc/cartpole-balance'\n"
        "kept = [env_from({'id': name, 'pixels': True}).open() for name in ids]"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Traceback" not in run.stderr
