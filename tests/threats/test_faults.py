"""Each fault against a closed form, and what must never pass."""

import json
import re

import numpy as np
import pytest
import yaml
from pytest import approx

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.cli.main import main
from robustgate.evaluation.replay import replay
from robustgate.threats.model import threat_from
from tests.bodies import GRAVITY, MASS, STEP, body
from tests.inside import runner_of
from tests.test_docs import blocks
from tests.threats.watching import watch
from tests.toys import REASON, toy

WINDOW = {"name": "window", "start": 5, "length": 5}


def speeds(victim, fault, severity, **more):
    """By step, episode and axis, before the step."""
    steps = watch(victim, fault, severity, **{"episodes": 2, **more}).steps
    return np.array([step.timestep.clean[:, :2].numpy() for step in steps])


def accelerations(*arguments, **more):
    return np.diff(speeds(*arguments, **more), axis=0) / STEP


def actions(victim, fault=None, severity=0.0, **more):
    return np.array([step.actions for step in watch(victim, fault, severity, **more).steps])


def stays_up(victim, fault, severity, **more):
    gate = Gate(victim, episodes=16)
    check = gate.violation_rate(
        violation="terminated", fault=fault, severity=severity, reason=REASON, **more
    )
    return check.require(max=0.3)


@pytest.mark.parametrize(
    ("direction", "unit"), [("y", (0, 1)), ("-x", (-1, 0)), (30, (0.866, 0.5))]
)
@pytest.mark.parametrize("scene", ["cart", "flying"])
def test_a_push_changes_the_speed_once(scene, direction, unit):
    fault = {"name": "push", "at": 0.1, "direction": direction}
    expected = np.zeros((19, 2))
    expected[5] = 1.5 * np.array(unit)
    assert accelerations(body(scene, 0), fault, 1.5)[:, 0] * STEP == approx(expected, abs=1e-4)


@pytest.mark.parametrize("env", [{"action_repeat": 2}, {"wrappers": "tests.bodies:EveryOther"}])
def test_seconds_allow_for_repeated_actions(env):
    gains = accelerations(body(action=0, env=env), {"name": "push", "at": 0.2}, 1)
    assert np.flatnonzero(gains[:, 0].any(1)).tolist() == [5]


@pytest.mark.parametrize(
    ("temporal", "first", "last"),
    [("full", 4, 11), ("second_half", 11, 15), (WINDOW, 6, 7), ("sparse", 4, 8), ("random", 4, 19)],
)
def test_a_drawn_push_comes_within_its_schedule(temporal, first, last):
    gains = STEP * accelerations(body(action=0), "push", 1, temporal=temporal, episodes=8)
    sizes = np.linalg.norm(gains, axis=2)
    assert sizes.sum(0) == approx(1) and sizes.max(0) == approx(1)
    assert first <= sizes.argmax(0).min() < sizes.argmax(0).max() <= last
    assert len(np.unique(gains.sum(0)[:, 0])) == 8


def test_a_drawn_push_finds_episodes_of_any_length():
    records = watch(body(action=0, steps=60, vary=True), "push", 1, episodes=8).records
    assert len({each.steps for each in records}) > 4
    assert [each.changed_steps for each in records] == [1] * 8


def test_a_planar_root_is_pushed_in_its_plane():
    final = speeds(body("planar"), "push", 2, episodes=8)[-1]
    assert set(final[:, 0].round(4)) == {-2, 2}
    assert final[:, 1] == approx(-GRAVITY * 19 * STEP)


def test_a_named_body_gains_the_speed():
    turning = speeds(body("arm"), {"name": "push", "body": "arm", "direction": "y"}, 1)[-1, :, 0]
    assert turning == approx(1 / 0.5)


def test_a_payload_adds_to_the_mass():
    assert accelerations(body(), "payload", 3) == approx(1 / (MASS + 3), abs=1e-5)


@pytest.mark.parametrize(("scene", "grip"), [("sliding", 0.8), ("priority", 0.8), ("pair", 0.6)])
def test_a_box_slides_with_the_friction_that_is_left(scene, grip):
    sliding = speeds(body(scene, speed=2, steps=51), "friction", 0.9)[:, 0, 0]
    assert (sliding[0] - sliding[-1]) / (50 * STEP) == approx(0.1 * grip * GRAVITY, rel=0.03)


def test_a_cart_rolls_down_a_slope():
    rolling = accelerations(body(action=0), {"name": "slope", "direction": "y"}, 30)
    assert rolling[..., 0] == approx(0, abs=1e-5)
    assert rolling[..., 1] == approx(-GRAVITY / 2, abs=1e-4)
    falling = accelerations(body("planar"), "slope", 60, episodes=8)
    assert np.abs(falling) / [3**0.5, 1] == approx(GRAVITY / 2, abs=1e-3)


def test_weak_motors_lose_their_share():
    assert accelerations(body(), "weak_motors", 0.4) == approx(0.6 / MASS, abs=1e-5)
    one = accelerations(body(), {"name": "weak_motors", "joints": "y"}, 1)
    assert one[3, 0] == approx([1 / MASS, 0], abs=1e-5)


def test_a_weak_servo_has_less_gain_and_a_lower_limit():
    moving, rate = speeds(body("servo"), "weak_motors", 0.5)[:, 0], (25 / MASS) ** 0.5
    times = STEP * np.arange(20)
    assert moving[:, 0] == approx(rate * np.sin(rate * times), abs=2e-3)
    assert moving[:, 1] == approx(0.5 / MASS * times, abs=1e-5)


@pytest.mark.parametrize(("latency", "given"), [(28, 0.028), (25, 0.028), (60, 0.06)])
def test_latency_is_on_the_physics_step_and_never_less_than_asked(latency, given):
    expected = np.maximum(STEP * np.arange(20) - given, 0) / MASS
    assert speeds(body(), "latency", latency)[:, 0, 0] == approx(expected, abs=1e-6)


def test_a_latency_that_comes_on_finds_its_queue_full():
    assert accelerations(body(), "latency", 40, temporal=WINDOW) == approx(1 / MASS, abs=1e-5)


def test_latency_queues_whole_steps_elsewhere():
    fault, clean = {"name": "latency", "step_ms": 10}, actions(toy())
    late = actions(toy(), fault, 20)
    assert (late[2:] == clean[:-2]).all() and not late[:2].any()
    scheduled = actions(toy(), fault, 20, temporal=WINDOW)
    assert (scheduled[:5] == clean[:5]).all() and (scheduled[5:] == clean[3:8]).all()
    chooser = toy("scores", "Choose")
    assert (actions(chooser, fault, 20) == actions(chooser)[[0, 0, *range(8)]]).all()


def test_latency_takes_the_step_of_a_task_that_we_know():
    victim = body() | {"kwargs": {"outputs": 1}, "env": {"id": "Pendulum-v1", "max_steps": 4}}
    assert actions(victim, "latency", 100)[:, 0, 0].tolist() == [0, 0, 1, 1]


def test_action_noise_is_a_share_of_the_half_range():
    victim = toy(length=200)
    assert (actions(victim, "action_noise", 0.1) - actions(victim)).std() == approx(0.2, rel=0.08)
    assert np.abs(actions(victim, "action_noise", 1)).max() == 2


def test_a_stuck_step_repeats_the_last_action():
    victim = toy(length=200)
    clean, stuck = actions(victim)[1:], actions(victim, "stuck_action", 0.3)
    is_stuck = stuck[1:] != clean
    assert is_stuck.mean() == approx(0.3, abs=0.05)
    assert (stuck[1:][is_stuck] == stuck[:-1][is_stuck]).all()


@pytest.mark.parametrize(
    ("fault", "severity", "during"),
    [
        ("payload", 2, 0.25),
        ("weak_motors", 0.2, 0.4),
        ({"name": "slope", "direction": "-x"}, 30, 5.5),
        ({"name": "tests.bodies:wind", "kind": "fault"}, 3, 2),
        ({"name": "tests.bodies:offset", "kind": "action_fault"}, 3, 2),
        ({"name": "payload", "after": {"payload": 1, "weak_motors": 0.5}}, 2, 0.1),
        ({"name": "bias", "after": {"tests.bodies:wind": {"severity": 1, "axis": 0}}}, 1, 1),
    ],
)
def test_a_fault_lasts_as_long_as_its_schedule(fault, severity, during):
    expected = [0.5] * 5 + [during] * 5 + [0.5] * 9
    assert accelerations(body(), fault, severity, temporal=WINDOW)[:, 1, 0] == approx(
        expected, abs=1e-4
    )


def test_a_fault_decides_a_verdict():
    victim = body(action=0, limit=1)
    assert stays_up(victim, "push", 0.9).passed
    with pytest.raises(RequirementNotMet, match="fail"):
        stays_up(victim, "push", 1.1)


def test_a_sensor_threat_acts_under_a_fault():
    fault = {"name": "payload", "after": {"bias": {"severity": 0.5, "mask": [0, 1]}}}
    clean, received = watch(body(), fault, 1).observations
    assert np.abs(received - clean) == approx(np.tile([0, 0, 0.5], (80, 1)), abs=1e-6)


@pytest.mark.parametrize(
    ("victim", "fault", "severity", "why"),
    [
        (body(), {"name": "push", "at": 1}, 1, "never happened: push.*no time to fall"),
        (body(), {"name": "push", "at": 0.38}, 1, "left no time to fall"),
        (body(vary=True), {"name": "push", "at": 0.2}, 1, r"left \d+ of 16 episodes alone"),
        (
            body(),
            {"name": "payload", "after": {"push": {"severity": 1, "at": 1}}},
            1,
            "never happened: push.*no time to fall",
        ),
        (body("flying"), "friction", 0.5, "nothing touched"),
        (body(), "latency", 1, "rounds to nothing"),
        (toy(), {"name": "latency", "step_ms": 20}, 9, "rounds to nothing"),
        (body(), {"name": "payload", "after": {"latency": 1}}, 1, "part of the fault never"),
        (body(), {"name": "bias", "after": {"payload": 1}}, 1, "could not have mattered"),
        (body(), "stuck_action", 0.5, "changed no action"),
        (body(), "tests.bodies:idle", 1, "never happened"),
        (body(), "tests.bodies:repaint", 1, "without repaint.*same to the last bit"),
        (body(), {"name": "payload", "after": {"tests.bodies:repaint": 1}}, 1, "without repaint"),
        (body(), {"name": "tests.bodies:repaint", "after": {"payload": 1}}, 1, "without repaint"),
    ],
)
def test_a_fault_that_did_not_happen_is_no_pass(victim, fault, severity, why):
    with pytest.raises(RequirementNotMet, match=why):
        stays_up(victim, fault, severity)


@pytest.mark.parametrize(
    ("victim", "fault", "severity", "why"),
    [
        (toy(), "push", 1, "push cannot apply to .*Track-v0: it has no MuJoCo model"),
        (toy(), {"name": "bias", "after": {"slope": 1}}, 1, "slope cannot apply"),
        (toy(), "latency", 20, "step_ms"),
        (body(), {"name": "latency", "step_ms": 5}, 20, "its step takes 20 ms"),
        (toy("scores", "Choose"), "action_noise", 0.1, "actions are discrete"),
        (body(), "camera_shift", 9, "sees no picture"),
        (body("arm"), "push", 1, "name a `body`: arm"),
        (body("planar"), {"name": "push", "direction": "y"}, 1, "`direction` is 0 or 180"),
        (body("planar"), {"name": "slope", "direction": "y"}, 1, "`direction` is 0 or 180"),
        (body(), {"name": "push", "direction": "up"}, 1, "expected degrees"),
        (body(), {"name": "payload", "body": "kart"}, 1, "kart.*cart"),
        (body(), {"name": "payload", "body": "post"}, 1, "welded to the world"),
        (body(), {"name": "weak_motors", "joints": ["x", "knee"]}, 0.1, "unknown joint"),
        (body("planar"), {"name": "weak_motors", "joints": "pitch"}, 0.1, "no motor drives"),
        (body("flying"), "weak_motors", 0.1, "no actuators"),
        (body("shared"), "payload", 1, "share one MuJoCo model"),
        (body(), "push", 1e12, "the physics diverged"),
        (body(), "friction", 1.5, "a share up to 1"),
        (body(), "slope", 91, "up to 90"),
        (body(), "payload", "20%", "20% is a share, and this is in kg"),
        (body(), {"name": "push", "after": {"slope": "30%"}}, 1, "in degrees"),
        (body(), {"name": "push", "at": "50%"}, 1, "in seconds"),
        (body(), {"name": "push", "after": {"weak_motors": 2}}, 1, "a share up to 1"),
        (body(), {"name": "push", "after": {"pgd": 2}}, 1, "unknown corruption or fault"),
        (body(), {"name": "latency", "after": {"latency": 2}}, 1, "give one latency"),
    ],
)
def test_bad_input_names_its_cause(victim, fault, severity, why, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a divergence to a file
    with pytest.raises((GateError, RequirementNotMet), match=why):
        stays_up(victim, fault, severity)


@pytest.mark.parametrize(
    "keys",
    [
        {"check": "nauc", "fault": "latency", "severities": [4, "50%"]},
        {"check": "fuzz", "faults": {"payload": [0, "20%"]}},
        {"check": "breaking_point", "fault": "payload", "levels": [0.1, 1], "min": "10%"},
    ],
)
def test_an_amount_is_never_a_percentage(keys):
    holds = {"holds": {"check": "retention", "min": 0.5}} if "levels" in keys else {}
    with pytest.raises(GateError, match="% is a share"):
        Gate(body(), requirements=[{"min": 0.5} | keys | holds]).verify()


@pytest.mark.parametrize("fault", ["payload", "action_noise"])
def test_a_fault_in_the_last_moments_is_no_pass(fault):
    assert stays_up(body(), fault, 1, temporal=WINDOW).passed
    with pytest.raises(RequirementNotMet, match="left no time to fall"):
        stays_up(body(), fault, 1, temporal=WINDOW | {"start": 19})


def test_a_fault_of_ones_own_that_acts_can_pass():
    assert stays_up(body(), "tests.bodies:blow", 1).passed


def test_a_curve_over_a_fault_starts_from_the_clean_episode():
    curve = Gate(toy(), episodes=4).nauc(
        fault={"name": "tests.bodies:offset", "kind": "action_fault"}, severities=[0.1, 0.4]
    )
    assert curve.measure().value == approx(0.8, abs=1e-5)


@pytest.mark.slow
def test_a_sweep_takes_faults_and_severities(tmp_path):
    grid = {"victims": {"cart": body(action=0, limit=1, steps=5)}, "episodes": 2}
    grid |= {"faults": ["push", "tests.bodies:wind"], "severities": [0.5, 2]}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid | {"violation": "terminated"}))
    assert main(["sweep", str(tmp_path / "grid.yaml"), "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    fallen = [(row["attack"], row["budget"]) for row in summary if row["violation_rate"]]
    assert fallen == [("push", 2)]


@pytest.mark.slow
def test_the_fuzzer_finds_two_faults_that_fell_it_only_together():
    # In 0.2 s, the wind gives at most 0.8 m/s and the slope 0.68, and the limit is 1.
    faults = {"tests.bodies:wind": 8, "slope": {"max": 20, "direction": "-x"}}
    victim = body(action=0, limit=1, steps=10)
    gate = Gate(victim, episodes=16, worst_return=0)
    with pytest.raises(RequirementNotMet) as raised:
        gate.fuzz(faults=faults, examples=1, episodes=2).require(min=0.8)
    (found,) = yaml.safe_load(re.search(r"- \{check.*", str(raised.value))[0])
    assert found["fault"]["name"] == "slope" and "tests.bodies:wind" in found["fault"]["after"]
    with pytest.raises(RequirementNotMet, match=r"^fail: "):
        Gate(victim, episodes=32, worst_return=0, requirements=[found]).verify()


def test_the_worst_episode_is_replayed_with_its_faults():
    gate = Gate(body(action=0, limit=1), episodes=4)
    fault = {"name": "push", "after": {"payload": {"severity": 1, "body": "cart"}}}
    worst = gate.retention(fault=fault, severity=2).measure().details["worst_episode"]
    replayed = replay(runner_of(gate), json.loads(json.dumps(worst)))
    assert replayed.attacked.total == worst["return"] < replayed.clean.total == 20


def test_the_members_of_auto_all_act_under_its_fault():
    auto = threat_from({"name": "auto", "after": {"stuck_action": 0.1}})
    members = auto.variants("worst", runner_of(Gate(toy())).shipped)
    assert all(each.after == auto.after for each, _ in members)


def test_the_faults_of_the_manual(tmp_path):
    (tmp_path / "faults.py").write_text(blocks("docs/faults.md", "python")[0])
    blown = accelerations(
        body(action=0), {"name": f"{tmp_path}/faults.py:wind", "kind": "fault"}, 1
    )
    assert blown[-1] == approx(blown[0], abs=1e-4) and (blown[0, 0] != blown[0, 1]).all()
    dead = {"name": f"{tmp_path}/faults.py:dead_band", "kind": "action_fault"}
    assert not actions(body(action=0.1), dead, 0.2).any()
