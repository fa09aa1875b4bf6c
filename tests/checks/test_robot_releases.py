"""`no_regression` between two controllers of the quadruped."""

import json

import numpy as np
import pytest
import torch
import yaml

from robustgate import Gate, GateError
from robustgate.envs.robot.settings import RobotEnv
from robustgate.envs.robot.task import CONTROLLER, split_of
from robustgate.report.files import results_document
from robustgate.report.result import Run, sentence
from tests.envs.test_tracking import TABLE, opened, tracker
from tests.inside import runner_of
from tests.project import ROOT
from tests.robots import DEPLOY, deployed, victim
from tests.threats.watching import watch

pytestmark = pytest.mark.slow

FOLDER = ROOT / "fixtures/quadruped"
TERMS = yaml.safe_load((FOLDER / "victim.yaml").read_text())["env"]["observations"]


def release(**env):
    victim = yaml.safe_load((FOLDER / "victim.yaml").read_text())
    victim["env"] |= {"scene": str(FOLDER / "scene.xml"), "seconds": 0.4, **env}
    return victim | {"checkpoint": str(FOLDER / "policy.onnx")}


def still():
    layer = torch.nn.Linear(3, 12)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    return layer


def standing(**env):
    """Another format, which observes one term and holds the default pose."""
    env = release(**{"observations": ["base_ang_vel"], **env})["env"]
    return {"format": "python", "factory": f"{__name__}:still", "clip_actions": False, "env": env}


@pytest.fixture
def compared(tmp_path):
    def compare(candidate, baseline, metric="clean_return", *, stored=False, was=None, **keys):
        if stored:
            gate = Gate(baseline, episodes=4)
            result = getattr(gate, metric)(**(was or keys)).measure()
            document = json.loads(results_document(Run((result,))))
            document["checks"][0]["verdict"] = "pass"
        (path := tmp_path / ("results.json" if stored else "old.yaml")).write_text(
            json.dumps(document if stored else baseline)
        )
        check = Gate(candidate, episodes=4).no_regression(baseline=path, metric=metric, **keys)
        return check.measure()

    return compare


def test_every_key_of_the_controller_is_a_key():
    assert RobotEnv.model_fields.keys() >= CONTROLLER


@pytest.mark.parametrize("stored", [False, True])
def test_two_controllers_compare_by_their_own_returns(compared, stored):
    old, new = release(), standing(stiffness=30, damping=1, action_scale=0.1, target_filter=0.5)
    result = compared(new, old, stored=stored)
    ours, theirs = (Gate(x, episodes=4).clean_return().measure().value for x in (new, old))
    assert result.value == pytest.approx(ours - theirs) and result.value < 0
    assert "env.stiffness" in " ".join(result.notes)


@pytest.mark.parametrize("stored", [False, True])
def test_deciding_twice_as_often_earns_nothing(compared, stored):
    result = compared(standing(control_dt=0.01), standing(), stored=stored)
    assert abs(result.value) < 0.05 * result.details["baseline"]


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("command", [0.1, 0, 0], True),
        ("seconds", 0.2, False),
        ("fall", {"tilt": 80}, False),
        ("start_noise", 0.5, False),
        ("torque_limit", 99, True),
        ("armature", 0.5, False),
        ("physics_dt", 0.001, False),
        ("start_height", 1, False),
    ],
)
def test_another_task_is_refused_by_name(compared, key, value, stored):
    with pytest.raises(GateError, match=rf"measured otherwise: env\.{key}"):
        compared(standing(action_scale=0.1, **{key: value}), standing(), stored=stored)


@pytest.mark.parametrize("stored", [False, True])
def test_a_change_that_is_not_modelled_is_refused_by_name(compared, tmp_path, stored):
    def delayed(steps):
        (folder := tmp_path / str(steps)).mkdir(exist_ok=True)
        return victim(deployed(folder, f"{DEPLOY}delay: {steps}\nfilter: 1"))

    assert compared(delayed(0), delayed(0), stored=stored).value == 0
    with pytest.raises(GateError, match="differ in delay, which"):
        compared(delayed(20), delayed(0), stored=stored)


def test_a_scene_is_compared_by_what_it_holds(compared, tmp_path):
    text, copy = (FOLDER / "scene.xml").read_text(), tmp_path / "other.xml"
    copy.write_text(text)
    assert compared(standing(scene=str(copy), action_scale=0.1), standing()).value == 0
    (copy := tmp_path / "scene.xml").write_text(
        text.replace("</mujoco>", '<option gravity="0 0 -5"/></mujoco>')
    )
    with pytest.raises(GateError, match=r"measured otherwise: env\.scene"):
        compared(standing(scene=str(copy), action_scale=0.1), standing())


def noise(**keys):
    return {"metric": "cvar", "attack": {"name": "noise", **keys}, "budget": 1}


@pytest.mark.parametrize("stored", [False, True])
def test_each_side_faces_noise_on_the_terms_that_it_has(compared, stored):
    both, own = {"base_ang_vel": 0.2, "joint_vel_rel": 1.5}, {"base_ang_vel": 0.2}
    was = noise(scale=own)
    was.pop("metric")
    result = compared(
        release(),
        standing(),
        stored=stored,
        was=was,
        **noise(scale=dict.fromkeys(TERMS[:3] + TERMS[4:6], 0) | both),
    )
    keys = noise(scale=both)
    alone = getattr(Gate(release(), episodes=4), keys.pop("metric"))(**keys).measure()
    assert result.details["candidate"] == pytest.approx(alone.value)


@pytest.mark.parametrize(
    ("new", "keys", "message"),
    [
        (release(), noise(scale={"base_ang_vel": 1}), "observes base_lin_vel, joint_pos_rel"),
        (standing(observations=["base_lin_vel"]), noise(scale="std"), "other features"),
        (standing(), noise(scale={"base_ang_vel": 1, "gyro": 1}), "gyro"),
        (
            standing(action_scale=0.1),
            {"metric": "cvar", "fault": "action_noise", "budget": 0.1},
            "action_scale",
        ),
        (
            standing(control_dt=0.01),
            {"metric": "cvar", "corruption": "delay", "budget": 2},
            "`delay` goes by steps",
        ),
    ],
)
def test_a_threat_that_would_spare_the_candidate_is_refused(compared, new, keys, message):
    with pytest.raises(GateError, match=message):
        compared(new, standing(), **keys)


def test_a_pair_of_episodes_gets_one_command_and_one_push():
    sides = release(), standing(control_dt=0.01, joints="breadth_first")
    robots = [runner_of(Gate(side)).loaded.environment.simulator for side in sides]
    np.testing.assert_array_equal(*(robot.drawn(7)[0] for robot in robots))

    draws = [
        [x.draws for x in watch(side, attack="push", budget=1, episodes=3).records]
        for side in sides
    ]
    assert draws[0] == draws[1] and draws[0][0]


@pytest.mark.parametrize("stored", [False, True])
def test_a_signal_compares_by_its_quantile(compared, stored):
    keys = {"signal": "base_height", "over": "min"}
    soft = standing(stiffness=8, damping=0.5)
    result = compared(soft, standing(), "signal", stored=stored, **keys)
    alone = [
        Gate(x, episodes=4).signal(**keys, quantile=0.9).measure().value for x in (soft, standing())
    ]
    assert result.value == pytest.approx(alone[0] - alone[1]) and result.value < 0
    assert "or more in 90% of episodes" in sentence(result)


def test_a_motion_is_compared_by_its_frames(tmp_path):
    def task(name, table=TABLE, **motion):
        (tmp_path / name).mkdir()
        return split_of(opened(tracker(tmp_path / name, table, **motion))).task

    usual, moved = task("usual"), TABLE.copy()
    moved[-1, -1] += 0.01
    assert task("elsewhere") == usual
    assert task("moved", moved)["motion"]["file"] != usual["motion"]["file"]
    assert task("faster", fps=60)["motion"] != usual["motion"]
