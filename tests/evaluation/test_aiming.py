"""`aim: worst`, on a task whose weak spot is known, and on robots."""

import gymnasium
import numpy as np
import pytest
import torch

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.evaluation import aiming
from robustgate.evaluation.records import Condition
from robustgate.evaluation.scouting import Try
from robustgate.threats.goal import Goal
from robustgate.threats.model import ThreatModel
from tests.inside import runner_of
from tests.robots import published, stool, victim

AIMED = {"name": "push", "aim": "worst"}
FALLS = {"violation": "terminated"}


class Spot(gymnasium.Env):
    """One step, which says how near the action came to (0.3, 0.4)."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-2, 2, (2,))

    def __init__(self, has_slope=True):
        self.has_slope = has_slope

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        gap = float(np.hypot(*(action - [0.3, 0.4])))
        info = {"gap": gap if self.has_slope else 1.0}
        return np.zeros(1, np.float32), 1.0, False, True, info


class Decoy(Spot):
    """A pull to -x costs reward. One within a wedge around +y ends a share of the episodes."""

    def __init__(self, wedge, share):
        self.wedge, self.share = wedge, share

    def step(self, action):
        is_inside = abs(np.degrees(np.arctan2(*action))) < self.wedge / 2
        ends = bool(is_inside and self.np_random.uniform() < self.share)
        return np.zeros(1, np.float32), 2 + float(action[0]), ends, True, {}


class Idle(torch.nn.Module):
    def forward(self, observation):
        return observation.repeat(1, 2) * 1e-4


@pytest.fixture(autouse=True)
def _offset(monkeypatch):
    from robustgate.threats.base import THREATS, Draw, Hooks
    from robustgate.threats.faults.base import Fault

    class Shifting(Hooks):
        def __init__(self, shifts):
            self.shifts = shifts

        def action(self, timestep, actions):
            return actions + self.shifts[timestep.episodes]

    class Offset(Fault):
        def draws(self, context):
            return {"angle": Draw(0, 2 * np.pi, wraps=True)}

        def reset(self, context, noise):
            angles = self.drawn(context, noise)["angle"]
            return Shifting(context.budget * np.column_stack([np.cos(angles), np.sin(angles)]))

    monkeypatch.setitem(THREATS, "offset", Offset)


def near_misses(aim, limit, **kwargs):
    env = {"id": f"{__name__}:Spot", "kwargs": kwargs}
    gate = Gate({"format": "python", "factory": f"{__name__}:Idle", "env": env})
    fault, rule = {"name": "offset", **aim}, {"signal": "gap", "below": limit}
    return gate.violation_rate(violation=rule, fault=fault, severity=1, reason="it is a toy")


def test_a_failure_that_needs_half_the_severity_is_found():
    """At the full severity every offset is 0.5 or more from the spot, so random draws pass."""
    near_misses({}, 0.05).require(max=0.1)
    with pytest.raises(RequirementNotMet, match="worst draws that a search found"):
        near_misses({"aim": "worst"}, 0.05).require(max=0.1)
    found = near_misses({"aim": "worst"}, 0.05).measure().details["aim"]
    assert found["severities"] == {"offset": 0.5}
    assert found["draws"]["offset.angle"] == pytest.approx(np.arctan2(4, 3), abs=0.1)


def test_a_victim_with_no_weak_spot_passes_and_one_with_no_slope_does_not():
    near_misses({"aim": "worst"}, -1).require(max=0.1)
    with pytest.raises(RequirementNotMet, match=r"unreliable.*nothing steered it"):
        near_misses({"aim": "worst"}, -1, has_slope=False).require(max=0.1)


def falls_beside_a_decoy(seed, **kwargs):
    env = {"id": f"{__name__}:Decoy", "kwargs": kwargs}
    gate = Gate({"format": "python", "factory": f"{__name__}:Idle", "env": env}, seed=seed)
    fault = {"name": "offset", "aim": "worst"}
    return gate.violation_rate(**FALLS, fault=fault, severity=1, reason="it is a toy")


@pytest.mark.parametrize("seed", range(4))
def test_a_return_that_leads_away_does_not_hide_a_spot_that_fails_now_and_then(seed):
    with pytest.raises(RequirementNotMet):
        falls_beside_a_decoy(seed, wedge=40, share=0.25).require(max=0.1)


def test_an_aim_that_random_draws_outdo_on_the_judged_episodes_gives_no_pass(monkeypatch):
    search, away = aiming.search, {"levels": [1.0], "draws": {"offset.angle": np.pi}}
    monkeypatch.setattr(aiming, "search", lambda *given: search(*given).model_copy(update=away))
    monkeypatch.setattr(aiming, "weakness", lambda *_: None)
    with pytest.raises(RequirementNotMet, match="missed the worst: random draws failed"):
        falls_beside_a_decoy(0, wedge=120, share=0.5).require(max=0.3)


def test_an_aim_that_does_no_more_harm_than_random_draws_gives_no_pass(monkeypatch):
    search = aiming.search
    away = {"levels": [1.0], "draws": {"offset.angle": float(np.arctan2(-4, -3))}}
    monkeypatch.setattr(aiming, "search", lambda *given: search(*given).model_copy(update=away))
    with pytest.raises(RequirementNotMet, match="no more harm than random draws"):
        near_misses({"aim": "worst"}, -2).require(max=0.1)


@pytest.mark.parametrize(
    "fault",
    [{"name": "payload"}, {"name": "push", "at": 1, "direction": 0}, {"name": "gaussian_noise"}],
)
def test_a_fault_that_draws_nothing_cannot_be_aimed(tmp_path, fault):
    gate = Gate(victim(stool(tmp_path)), episodes=2)
    with pytest.raises(GateError, match="nothing to aim"):
        gate.violation_rate(**FALLS, fault=fault | {"aim": "worst"}, severity=1).measure()


def test_a_try_from_a_saved_state_is_the_episode_that_is_played_from_its_start(tmp_path):
    runner = runner_of(Gate(victim(stool(tmp_path, seconds=1)), episodes=2))
    attack = AIMED | {"after": {"latency": 30, "payload": 1}}
    keys = {"objective": None, "temporal": "full", "budget": 1, "goal": Goal(**FALLS)}
    condition = Condition(threat=ThreatModel(attack=attack, **keys))
    tries = [Try([30, 1, 1], {"push.moment": x, "push.direction": 40}) for x in (0.7, 0.5)]
    with runner.scout(condition, range(2), {}, Try([30, 1, 0])) as scout:
        scout.play(tries[::-1], 0.1)
        before, branched = scout.steps, scout.play(tries, 9)
        assert scout.steps - before < 70
    with runner.scout(condition, range(2), {}, Try([30, 1, 0])) as scout:
        scout._saved.clear()
        whole = scout.play(tries, 9)
    assert branched == whole and branched[0] != branched[1]


@pytest.mark.slow
def test_an_aimed_push_fells_a_published_humanoid_that_random_ones_do_not(external):
    gate = Gate(published("g1", external), episodes=8)
    rates = [gate.violation_rate(**FALLS, fault=x, severity=1.4).measure() for x in ("push", AIMED)]
    assert rates[0].value <= 0.125 and rates[1].value >= 0.75
    assert "random moment and direction" in str(rates[0])


def test_an_aimed_breaking_point_is_where_the_spot_comes_in_reach():
    """That is at 0.41. Beyond 0.59 the full severity overshoots the spot."""
    gate = Gate({"format": "python", "factory": f"{__name__}:Idle", "env": f"{__name__}:Spot"})
    holds = {"check": "violation_rate", "violation": {"signal": "gap", "below": 0.09}}
    holds |= {"max": 0.1, "reason": "it is a toy"}
    check = gate.breaking_point(fault={"name": "offset", "aim": "worst"}, range=[0, 1], holds=holds)
    result = check.require(min=0.2)
    assert (result.value, result.high) == (0.4, 0.42)
    with pytest.raises(RequirementNotMet, match=r"^fail.*but at 0\.42 "):
        check.require(min=0.9)
