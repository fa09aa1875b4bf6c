"""`force` against Newton's second law, and its aims against tasks with a known weak point."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytest import approx

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.evaluation.playing import RunnerLab
from robustgate.evaluation.records import Condition
from robustgate.evaluation.replay import replay
from robustgate.evaluation.rollout import roll_out
from robustgate.threats.faults.base import physics_of
from robustgate.threats.learned.audit import still_improving
from robustgate.wrappers import Threatened
from tests.bodies import MASS, STEP, Body, body
from tests.inside import runner_of
from tests.threats.test_faults import WINDOW, accelerations, stays_up
from tests.threats.watching import watch
from tests.toys import REASON

LEARNED = {"name": "force", "aim": "learned"}
QUADRUPED = Path(__file__).parents[2] / "fixtures/quadruped"


@pytest.mark.parametrize(("direction", "unit"), [("-x", (-1, 0)), (30, (0.866, 0.5))])
@pytest.mark.parametrize("scene", ["cart", "flying"])
def test_a_force_accelerates_a_mass_while_it_is_scheduled(scene, direction, unit):
    fault, expected = {"name": "force", "direction": direction}, np.zeros((19, 2))
    expected[5:10] = 3 / MASS * np.array(unit)
    found = accelerations(body(scene, 0), fault, 3, temporal=WINDOW)
    assert found[:, 0] == approx(expected, abs=1e-4)


def test_a_drawn_force_has_the_direction_that_is_recorded():
    played = watch(body(action=0), "force", 3, episodes=4)
    angles = np.radians([record.draws["force.direction"] for record in played.records])
    gained = 3 / MASS * STEP * np.column_stack([np.cos(angles), np.sin(angles)])
    assert played.steps[1].timestep.clean[:, :2].numpy() == approx(gained, abs=1e-6)
    assert len(set(angles)) == 4


def test_a_force_on_a_link_is_a_torque_on_its_joint():
    turning = accelerations(body("arm"), {"name": "force", "body": "arm", "direction": "y"}, 2)
    assert turning[0, :, 0] == approx(2 * 0.5 / (0.5**2 + 0.4 * 0.1**2), rel=1e-3)


def test_forces_add_up():
    fault = {"name": "force", "direction": "x", "after": {"tests.bodies:wind": 1}}
    assert accelerations(body(action=0), fault, 3)[..., 0] == approx(4 / MASS, abs=1e-4)


@pytest.mark.slow
def test_the_worst_constant_force_pulls_the_way_that_the_cart_rolls():
    """It gains 0.2 m/s, which passes the limit only within 32 degrees of +x."""
    with pytest.raises(RequirementNotMet, match="up to 1 N") as caught:
        stays_up(body(action=0, speed=1, limit=1.175), {"name": "force", "aim": "worst"}, 1)
    direction = float(re.search(r"direction ([\d.]+) degrees", str(caught.value))[1])
    assert min(direction, 360 - direction) < 32


@pytest.mark.parametrize(
    ("victim", "keys", "message"),
    [
        (body("arm"), {}, "name a `body`"),
        (body(), {"body": "post"}, "welded to the world"),
        (body("planar"), {"direction": "y"}, "moves in one plane"),
        (body(), {"direction": "y", "aim": "worst"}, "nothing to aim"),
        (body(), {"direction": "y", "aim": "learned"}, "steers it"),
        (body(), {"train_steps": 5000}, "train_steps.*does not apply"),
        (body(), {"after": {"force": {"severity": 1, "aim": "learned"}}}, "a check's own `fault`"),
        (body(), {"name": "push", "aim": "learned"}, "unknown aim"),
        (body("arm"), {"aim": "learned"}, "name a `body`"),
    ],
)
def test_a_force_that_cannot_apply_is_refused(victim, keys, message):
    with pytest.raises(GateError, match=message):
        stays_up(victim, {"name": "force", **keys}, 1)


def test_the_training_wrapper_refuses_a_steered_force():
    with pytest.raises(GateError, match="`aim: learned` needs a victim"):
        Threatened(Body(), fault=LEARNED, severity=1).reset(seed=0)


class Fixed:
    """Stands in for a director, and takes the aims in turn."""

    boost = 1.0

    def __init__(self, *aims):
        self.left = list(aims)

    def aims(self, timestep):
        self.left.append(aim := self.left.pop(0))
        return torch.tensor([aim] * len(timestep.episodes))


def steered(victim, pilot, watcher, goal=None, temporal="full"):
    """Play one episode under 3 N."""
    runner, goal = runner_of(Gate(victim)), goal or {"violation": "terminated"}
    threat = {"attack": LEARNED, "objective": None, "temporal": temporal, "budget": 3, "goal": goal}
    condition = Condition(threat=threat)
    force, context = condition.threat.attack, runner.context(condition, {})
    with force.trial(context) as batch:
        hooks = force._steering(physics_of(batch), context).hooks(pilot)
    threaten = runner.threatening(condition, range(1), hooks)
    roll_out(context.environment, runner.shipped, runner.seeds(range(1)), threaten, [watcher])


def test_a_steered_force_has_the_severity_and_keeps_to_its_schedule():
    steps, window = [], WINDOW | {"length": 8}
    steered(body(action=0), Fixed([30.0, 40.0], [-0.01, 0.0]), steps.append, temporal=window)
    speeds, expected = np.array([step.timestep.clean[0, :2] for step in steps]), np.zeros((19, 2))
    expected[5:10], expected[10:13] = (1.8, 2.4), (-3, 0)
    assert MASS * np.diff(speeds, axis=0) / STEP == approx(expected, abs=1e-4)


def quadruped(**env):
    victim = yaml.safe_load((QUADRUPED / "victim.yaml").read_text())
    victim["env"] |= {"scene": QUADRUPED / "scene.xml", "seconds": 1} | env
    return victim | {"checkpoint": QUADRUPED / "policy.onnx"}


def test_an_aim_turns_with_the_robot():
    seen = []

    def note(step):
        physics = step.batch.view(0)
        ahead = physics.data.xmat[physics.base].reshape(3, 3)[:2, 0]
        seen.append([*physics.data.xfrc_applied[physics.base, :2], *3 * ahead])

    steered(quadruped(command=[0.5, 0, 1], seconds=2), Fixed([1.0, 0.0]), note)
    forces, ahead = np.hsplit(np.array(seen), 2)
    assert ahead[-1, 1] > 1.5 and forces == approx(ahead, abs=0.6)


@pytest.mark.parametrize("counts_falls", [True, False])
def test_it_sets_a_command_within_its_ranges_and_only_to_cause_falls(counts_falls):
    command = [{"at": 0, "value": [[0.3, 0.8], 0.1, 0]}, {"at": 0.3, "value": [[0, 0.2], 0, 0]}]
    victim, window = quadruped(command=command), {"name": "window", "start": 5, "length": 20}
    goal, steps = None if counts_falls else {"metric": "return"}, []
    steered(victim, Fixed([1.0, 0.0, 9.0], [1.0, 0.0, -9.0]), steps.append, goal, window)
    told = np.array([step.timestep.clean[0, 9:12] for step in steps])
    own = np.array([x.timestep.clean[0, 9:12] for x in watch(victim, episodes=2).steps])
    assert own[:, 1] == approx([0.1] * 15 + [0] * 35)
    if counts_falls:  # the task's own change comes at step 15, and holds until the next decision
        own[6:15, 0], own[16:26, 0] = np.repeat([0.8, 0.3], [5, 4]), np.repeat([0.2, 0], 5)
    assert told == approx(own)


class Gauged(Body):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"speed": float(np.linalg.norm(self.data.qvel))}


def on_a_spring(fault, limit):
    """Under 1 N it swings at up to 0.05 m/s. A force in time with it adds 0.1 each half swing."""
    gate = Gate(body("spring", 0, {"id": f"{__name__}:Gauged"}, steps=50), episodes=16)
    rule = {"signal": "speed", "above": limit}
    return gate, gate.violation_rate(violation=rule, fault=fault, severity=1, reason=REASON)


@pytest.mark.slow
def test_a_steered_force_finds_the_resonance_that_no_constant_one_can(monkeypatch):
    gate, check = on_a_spring(LEARNED | {"train_steps": 20_000}, 0.13)
    details = check.measure().details
    assert {x: y["value"] for x, y in details["objectives"].items()} == {
        "constant": 0,
        "steered": 1,
    }
    monkeypatch.setattr(RunnerLab, "fit", None)
    episode = details["worst_episode"]
    assert replay(runner_of(gate), episode).attacked.total == episode["return"]


@pytest.mark.slow
def test_it_fails_untrained_where_the_best_constant_force_fails(monkeypatch):
    monkeypatch.setattr(RunnerLab, "fit", None)
    with pytest.raises(RequirementNotMet, match="failed under constant"):
        stays_up(body(action=0, speed=1, limit=1.175), LEARNED, 1)


@pytest.mark.slow
def test_a_pass_needs_evidence_of_training():
    """No force of 1 N gets it past 0.5 m/s in a second."""
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*too few.*aim: learned, train_"):
        on_a_spring(LEARNED | {"train_steps": 500}, 9)[1].require(max=0.3)
    gate, check = on_a_spring(LEARNED | {"train_steps": 4000}, 9)
    assert "steered by a trained adversary" in str(check.require(max=0.3))
    runner = runner_of(gate)
    ((condition, prepared),) = ((x, y) for x, y in runner.prepared.items() if "curve" in y)
    rising = [
        point | {"margins": np.linspace(0.9, 1, 12) - 0.05 * index}
        for index, point in enumerate(prepared["curve"])
    ]
    context = runner.context(condition, prepared | {"curve": rising})
    assert "margin of `speed` from 60% to 45%" in still_improving(condition.threat.attack, context)
