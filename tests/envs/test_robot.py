import re

import mujoco
import numpy as np
import pytest
import torch

from robustgate import Gate, GateError
from robustgate.envs.batch import EpisodeBatch
from tests.inside import runner_of
from tests.robots import (
    MOTORS,
    SCENE,
    deployed,
    first_episode,
    opened,
    stool,
    victim,
)
from tests.threats.watching import watch


def test_the_physics_is_that_of_a_pd_loop_in_the_models_order(tmp_path):
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (8, 4))
    with EpisodeBatch(opened(deployed(tmp_path, deterministic=True)), [0]) as batch:
        for action in actions:
            batch.step(action[None])
        ours, record = batch.states()[0], batch.episode_stats[0]
    model, order = mujoco.MjModel.from_xml_string(SCENE), [2, 0, 3, 1]
    data, gains, target = mujoco.MjData(model), np.array([10, 20, 30, 40]), np.zeros(4)
    data.qpos[7:][order] = pose = np.array([0.01, 0.02, 0.03, 0.04])
    for action in (np.zeros(4), *actions):
        target[order] = pose + action * [1, 2, 3, 4]
        for _ in range(4):
            data.ctrl = (gains * (target - data.qpos[7:]) - gains / 100 * data.qvel[6:]) / 2
            mujoco.mj_step(model, data)
    assert np.allclose(ours, [*data.qpos, *data.qvel], atol=1e-9)
    assert record.summary("torque", "max") == pytest.approx(6)  # the gear times the control's limit
    assert record.summary("torque_use", "max") == pytest.approx(1)
    jumps = np.diff([np.zeros(4), *actions], axis=0) * [1, 2, 3, 4]
    assert record.summary("action_rate", "max") == pytest.approx(np.abs(jumps).max() / 0.02)


def test_signals_of_a_body_that_slides_and_of_one_that_turns_over(tmp_path):
    icy = SCENE.replace("<worldbody>", '<default><geom condim="1"/></default><worldbody>')
    env = stool(tmp_path, icy, command=[1, 0, 0], deterministic=True, seconds=1)
    with EpisodeBatch(opened(env), [0, 1]) as batch:
        batch.physics(0).data.qvel[:2] = 0.6, 0.3
        flying = batch.physics(1).data
        flying.qpos[2], flying.qvel[3] = 10, 2
        while len(batch):
            batch.step(np.zeros((len(batch), 4)))
    slid, flew = batch.episode_stats
    last = {name: slid.summary(name, "last") for name in slid.signals}
    speed = np.hypot(0.6, 0.3)
    expected = {"speed_error": 0.5, "foot_slip": speed, "distance": speed, "base_height": 0.3}
    assert {name: last[name] for name in expected} == pytest.approx(expected, abs=0.002)
    assert slid.total_reward == pytest.approx(50 * (2 * np.exp(-1) + 1) / 3, rel=1e-3)
    assert (slid.steps, slid.terminated, flew.terminated) == (50, False, True)
    assert flew.steps == np.ceil(np.radians(60) / 2 / 0.02)
    assert flew.summary("foot_slip", "max") == 0


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, [10, 20, 20, 4, 5]),
        ({"history_order": "by_frame"}, [10, 20, 4, 20, 5]),
        ({"history_order": "newest_frame_first"}, [20, 5, 20, 4, 10]),
        ({"clip_after_scale": True}, [2, 2, 2, 4, 5]),
    ],
)
def test_terms_are_clipped_scaled_and_laid_out(tmp_path, facts, expected):
    terms = [
        {"term": "joint_pos", "joints": "fl", "history": 3, "scale": 10, "clip": 2},
        {"term": "joint_vel", "joints": "fl", "history": 2},
    ]
    layout = opened(stool(tmp_path, observations=terms, **facts)).sensors.layout
    assert layout.packed(torch.tensor([[[1.0, 3], [2, 4], [3, 5]]]))[0].tolist() == expected


def test_a_sensor_threat_moves_the_named_terms_alone(tmp_path):
    written = victim(stool(tmp_path))
    for attack, moved in [
        ({"name": "bias"}, [1] * 3 + [0] * 3 + [1] * 4 + [0] * 4),
        ({"name": "bias", "mask": "base_ang_vel"}, [0] * 6 + [1] * 4 + [0] * 4),
        ({"name": "pgd", "scale": {"base_ang_vel": 2}}, [2] * 3 + [0] * 11),
        (
            {"name": "bias", "scale": [1, 2, 3, 4, 5, 6, 7]},
            [1, 2, 3, 0, 0, 0, 4, 5, 6, 7] + [0] * 4,
        ),
    ]:
        steps = watch(written, attack, 0.1).steps
        change = (steps[3].received - steps[3].timestep.clean)[0].abs()
        assert change.tolist() == pytest.approx(0.1 * np.array(moved), abs=1e-6)
    gate = Gate(written, episodes=2)
    with pytest.raises(GateError, match="last_action comes from no sensor"):
        gate.retention(attack={"name": "bias", "scale": {"last_action": 1}}, budget=1).measure()


def test_the_last_action_is_the_policys_own_under_a_fault(tmp_path):
    with EpisodeBatch(opened(stool(tmp_path)), [0]) as batch:
        batch.intend(np.full((1, 4), 0.25))
        batch.step(np.full((1, 4), -0.5))
        assert batch.observe()[0, -4:].tolist() == [0.25] * 4


def test_an_episode_follows_from_its_seed_and_from_no_other_episode(tmp_path):
    environment = opened(stool(tmp_path, command=[[0.2, 0.4], 0, 0.1]))

    def last_seen(seeds, meddle=False):
        with EpisodeBatch(environment, seeds) as batch:
            if meddle:
                batch.physics(0).model.opt.gravity[0] = 3
            batch.step(np.zeros((len(seeds), 4)))
            return batch.observe()

    before, beside, after = last_seen([5, 6]), last_seen([5, 6], True), last_seen([5])
    assert (before[0] == after[0]).all() and (before[1] == beside[1]).all()
    assert (before[0] != beside[0]).any() and (before[0, 6:10] != before[1, 6:10]).all()
    assert len({0.2, 0.4, *before[:, 3]}) == 4 and (np.abs(before[:, 3] - 0.3) < 0.1).all()


def test_a_bare_robot_gets_a_floor_and_motors_and_is_set_down(tmp_path):
    bare = SCENE.replace(MOTORS, "").replace('<geom type="plane" size="0 0 1"/>', "")
    steps, _, record = first_episode(victim(stool(tmp_path, bare.replace("0 0 0.3", "0 0 0"))))
    assert (len(steps), record.summary("base_height", "last")) == (10, pytest.approx(0.3, abs=0.01))


def test_a_changed_include_changes_the_hash(tmp_path):
    def hashed(mass):
        (tmp_path / "robot.xml").write_text(SCENE.replace('mass="3"', f'mass="{mass}"'))
        env = stool(tmp_path, '<mujoco><include file="robot.xml"/></mujoco>')
        return runner_of(Gate(victim(env))).loaded.hashes["env"]

    assert hashed(3) == hashed(3) != hashed(3.001)


MESHED = SCENE.replace("<worldbody>", '<asset><mesh file="foot.stl"/></asset><worldbody>')


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"observations": ["base_ang_vell"]}, "base_ang_vell.*base_ang_vel"),
        ({"observations": [{"sensor": "gyros"}]}, "gyros.*gyro"),
        ({"observations": [{"term": "joint_pos", "scale": [1, 2]}]}, "4 numbers, and 2 scales"),
        ({"observations": ["gait_phase"]}, "gait_period"),
        ({"joints": ["fl", "fr", "rl", "knee"]}, "joint 'knee'"),
        ({"joints": ["fl", "fl", "rl", "rr"]}, "fl is listed twice"),
        ({"stiffness": [1, 2, 3]}, "3 numbers for 4 joints"),
        ({"stiffness": {"f.": 1}}, "gives rl 0 values"),
        ({"stiffness": None, "damping": None}, "no position actuators"),
        ({"control_dt": 0.012, "physics_dt": 0.005}, "no whole number of physics steps"),
        ({"command": [1, 0]}, "forward, sideways, turn"),
        ({"kwargs": {"mass": 2}}, "directly under"),
        ({"xml": MESHED}, "foot.stl"),
        ({"xml": '<robot name="stool"><link name="seat"/></robot>'}, "URDF"),
        ({"xml": SCENE.replace("<freejoint/>", "")}, "seat, has no free joint"),
        ({"xml": SCENE.replace(' ctrlrange="-3 3"', ""), "damping": 500}, "physics diverged"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, monkeypatch, facts, cause):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file
    with pytest.raises(GateError, match=cause):
        Gate(victim(stool(tmp_path, **facts)), episodes=2).clean_return().measure()


@pytest.mark.parametrize("limit", ["motor", "joint"])
def test_a_saturated_motor_delivers_its_limit_under_an_implicit_integrator(tmp_path, limit):
    def speeds(integrator):
        xml = SCENE.replace("<option", f'<option gravity="0 0 0" integrator="{integrator}"')
        if limit == "joint":
            xml = xml.replace(' ctrlrange="-3 3"', "").replace(
                "arma", 'actuatorfrcrange="-1 1" arma'
            )
        env = stool(tmp_path, xml.replace("0 0 0.3", "0 0 0.35"), stiffness=900, damping=9)
        with EpisodeBatch(opened(env | {"deterministic": True}), [0]) as batch:
            batch.step(np.ones((1, 4)))
            return batch.states()[0][-4:]

    assert speeds("implicitfast") == pytest.approx(speeds("Euler"), rel=1e-3)


@pytest.mark.skipif(not hasattr(mujoco, "mjtCtrlInput"), reason="this MuJoCo has no <pid>")
def test_actuators_with_two_controls_drive_a_robot(tmp_path):
    def last_state(kind):
        motors = re.sub(r"motor (\S+) [^/]*", rf'{kind} \1 kp="40" kv="1"', MOTORS)
        env = stool(tmp_path, SCENE.replace(MOTORS, motors), stiffness=None, damping=None)
        return first_episode(victim(env))[0][-1].states[0]

    assert last_state("pid") == pytest.approx(last_state("position"))


def test_terms_that_do_not_add_up_to_the_input_are_listed(tmp_path):
    torch.jit.script(torch.nn.Linear(9, 4)).save(tmp_path / "policy.pt")
    written = {"format": "torchscript", "trust": True, "checkpoint": tmp_path / "policy.pt"}
    with pytest.raises(GateError, match=r"add up to 8 numbers \(joint_pos_rel 4 x 2\)"):
        Gate(written | {"env": deployed(tmp_path)}).clean_return().measure()
