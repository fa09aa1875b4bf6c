"""Training on a gate's failures, and on a requirement that aims."""

import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest

from robustgate import Gate, GateError
from robustgate.wrappers import PolicyInput, Robots, Threatened
from tests.robots import stool, victim

UNPUSHED = Path(__file__).parents[2] / "fixtures" / "quadruped_unpushed"
MILD, STILL = {"corruption": "bias", "severity": 1e-3}, np.zeros(6, np.float32)
ROW = {
    "id": "a-case",
    "victim": "cheetah",
    "seed": 5,
    "threat": {"fault": "push", "severity": 20, "temporal": "full"},
    "draws": {"push.moment": 0.5, "push.direction": 180.0},
    "command": None,
    "onset_step": 3,
    "onset_seconds": 0.15,
    "state": {"qpos": [0] * 9},
}
BIASED = ROW | {"threat": {"corruption": "bias", "severity": 1}, "draws": {}, "state": None}


def cheetah(requirement=MILD, **keys):
    return Threatened(gymnasium.make("HalfCheetah-v5"), requirement, **keys)


@pytest.mark.parametrize("temporal", ["full", "second_half"])
def test_a_replayed_push_comes_at_its_step_whatever_the_episodes_length(temporal):
    row = ROW | {"threat": ROW["threat"] | {"temporal": temporal}}
    env = pickle.loads(pickle.dumps(cheetah(failures=iter([row]), replay=1)))
    assert env.reset()[1]["robustgate"]["replayed"] == 1
    speeds = [env.step(STILL)[4]["x_velocity"] for _ in range(4)]
    assert np.abs(speeds[:3]).max() < 1 and speeds[3] < -10


def test_the_share_of_replays_is_spread_over_the_rows(tmp_path):
    path = tmp_path / "failures.jsonl"
    path.write_text(f"{json.dumps(BIASED)}\n\n{json.dumps(BIASED | {'threat': {}})}\n")
    env = Threatened(gymnasium.make_vec("CartPole-v1", 300), MILD, failures=path, replay="40%")
    facts = env.reset(seed=0)[1]["robustgate"]
    assert np.bincount(facts["replayed"]) / 300 == pytest.approx([0.6, 0.2, 0, 0.2], abs=0.07)
    assert facts["severity"].tolist() == [[1e-3, 1, None, 0][row] for row in facts["replayed"]]


def test_the_command_reaches_a_robot_and_a_task_that_takes_one(tmp_path):
    command = [{"at": 0, "value": [0.25, 0, 0]}, {"at": 0.04, "value": [0, 0.5, 0]}]
    keys = {"failures": [BIASED | {"command": command}], "replay": 1}
    env = Threatened(Robots(victim(stool(tmp_path)), 1), MILD, **keys)
    env.reset()
    told = [env.step(np.zeros((1, 4)))[0]["velocity_commands"][0].tolist() for _ in range(2)]
    assert told == [change["value"] for change in command]
    own, taken = gymnasium.make("Pendulum-v1"), []
    own.unwrapped.set_command = taken.append
    Threatened(own, MILD, **keys).reset()
    assert taken == [command]


def test_an_aimed_requirement_draws_from_all_that_the_search_covers():
    env = cheetah({"fault": {"name": "push", "aim": "worst", "after": {"bias": 1}}, "severity": 2})
    facts = [env.reset(seed=seed)[1]["robustgate"] for seed in range(60)]
    assert {each["severity"] for each in facts} == {tenths / 5 for tenths in range(1, 11)}
    moments = [each["draws"]["push.moment"] for each in facts]
    assert min(moments) < 0.1 and max(moments) > 0.9


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"state": {"qpos": [0] * 19}}, "another task, whose size of qpos is 19"),
        ({"task": {"id": "Walker2d-v4"}}, "another task, whose id is Walker2d"),
        ({"onset_step": 1000}, "after the time limit"),
        ({"draws": {"slope.direction": 1}}, "slope.direction does not fit"),
        ({"draws": {"push.direction": [1, 2]}}, "push.direction does not fit"),
        ({"threat": {"attack": "pgd", "budget": 0.1}}, "pgd needs a victim"),
        ({"threat": {"fault": {"name": "push", "body": "wing"}, "severity": 1}}, "wing"),
    ],
)
def test_rows_that_cannot_be_replayed_are_named(change, why):
    with pytest.warns(UserWarning, match=f"rows 1, 3: .*{why}"):
        env = cheetah(failures=[ROW | change, ROW, ROW | change], replay=1)
    assert {env.reset()[1]["robustgate"]["replayed"] for _ in range(6)} == {2}
    with pytest.raises(GateError, match=f"no row of failures can be .*\n  row 1: .*{why}"):
        cheetah(failures=[ROW | change])


@pytest.mark.parametrize(
    "line",
    [b'{"seed": 3, "thr', b"\xff\xfe", b"[]", b"{}", json.dumps(ROW | {"seed": -1}).encode()],
)
def test_a_damaged_line_is_named(tmp_path, line):
    (path := tmp_path / "failures.jsonl").write_bytes(json.dumps(ROW).encode() + b"\n" + line)
    with pytest.raises(GateError, match=r"row 2 of .*failures.jsonl is damaged"):
        cheetah(failures=path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"replay": 0.5}, "give those"),
        ({"failures": [ROW], "replay": 25}, "from 0 to 1"),
        ({"failures": ROW}, "list of its rows"),
        ({"failures": "nowhere.jsonl"}, "cannot read nowhere.jsonl"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(GateError, match=message):
        cheetah(**keys)


@pytest.mark.slow
def test_a_gates_failures_fall_again_at_the_same_step(tmp_path):
    gate = Gate(UNPUSHED / "victim.yaml", episodes=8)
    push = {"name": "push", "after": {"payload": 1, "gaussian_noise": 0.01}}
    check = gate.violation_rate(violation="terminated", fault=push, severity=3)
    rows = gate._session.judge(*check._cases(bounded=False), with_failures=True).failures
    policy = onnxruntime.InferenceSession(UNPUSHED / "policy.onnx")
    assert len(rows) > 2
    with pytest.raises(GateError, match="another task, whose set of joints"):
        Threatened(Robots(victim(stool(tmp_path)), 1), MILD, failures=[rows[0] | {"state": None}])
    for row in rows[:3]:
        robots = Robots(UNPUSHED / "victim.yaml", 1)
        env = PolicyInput(Threatened(robots, MILD, failures=[row], replay=1))
        inputs, falls = env.reset(seed=row["seed"])[0], []
        for _ in range(row["failed_step"]):
            inputs, _, fell, _, _ = env.step(policy.run(None, {"observations": inputs})[0])
            falls += fell.tolist()
        assert falls == [False] * (row["failed_step"] - 1) + [True]
