import numpy as np
import pytest
import yaml
from hypothesis import find, given, settings

from robustgate import Gate, RequirementNotMet
from robustgate.checks.plan import Adversary
from robustgate.checks.ratios import Retention
from robustgate.evaluation.records import CLEAN
from robustgate.strategies import temporal_modes, threats
from tests.threats.test_corruptions import OF_SENSORS
from tests.threats.watching import watch
from tests.toys import toy

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)
ATTACKS = [{"name": name, "mask": [1]} for name in ("noise", "fgsm", "pgd", "jsma")]
BOUNDED = threats(
    attacks=[*ATTACKS, {"name": "square", "mask": [1], "queries": 5}],
    norms=["linf", "l2"],
    budget="16/255",
)
MIXED = threats(
    attacks=ATTACKS,
    budget="16/255",
    corruptions={name: 2 if name in ("delay", "jitter") else 0.5 for name in OF_SENSORS},
    combine=3,
)
SCREEN = toy("viewer", "Screen", length=6)


def run(victim, threat, temporal="full"):
    return watch(victim, threat["attack"], threat["budget"], temporal=temporal, episodes=2)


@pytest.mark.parametrize("victim", [toy(length=4), SCREEN], ids=["vector", "pixels"])
@SEEDED
@given(threat=BOUNDED)
def test_attacks_stay_in_budget_and_off_masked_features(victim, threat):
    clean, received = run(victim, threat).observations
    order = 2 if threat["attack"].get("norm") == "l2" else np.inf
    assert np.linalg.norm(received - clean, order, axis=1).max() <= threat["budget"] + 1e-6
    assert threat["budget"] <= 16 / 255
    assert np.array_equal(received[:, 1], clean[:, 1])


@pytest.mark.slow
@SEEDED
@given(threat=MIXED, temporal=temporal_modes(6))
def test_mixtures_stay_in_range_and_on_schedule(threat, temporal):
    watched = run(SCREEN, threat, temporal)
    clean, received = watched.observations
    assert np.abs(received * 255 - (received * 255).round().clip(0, 255)).max() < 1e-3
    if "mask" in threat["attack"]:
        assert np.array_equal(received[:, 1], clean[:, 1])
    scheduled = watch(SCREEN, "noise", 0.5, temporal=temporal, episodes=2).attacked_steps(0)
    if temporal["name"] != "strategic":  # which follows the episode as it goes
        assert set(watched.attacked_steps(0)) <= set(scheduled)


@pytest.mark.slow
@SEEDED
@given(threat=MIXED, temporal=temporal_modes())
def test_a_threat_survives_yaml_and_is_clean_at_budget_0(threat, temporal):
    data = {"check": "retention", **threat, "temporal": temporal}
    data.pop("if_no_effect", None)
    requirement = Retention(**data)
    assert Retention(**yaml.safe_load(yaml.safe_dump(data, sort_keys=False))) == requirement
    assert Adversary(requirement.attack, "policy", requirement.temporal).at(0) == CLEAN


def mildest(**envelope):
    return find(threats(**envelope), lambda _: True, settings=SEEDED)


@pytest.mark.parametrize(
    ("victim", "envelope", "top"),
    [
        (toy(), {"faults": {"latency": {"max": 20, "step_ms": 20}}}, 20),
        (SCREEN, {"attacks": "noise", "budget": "2/255"}, 2 / 255),
    ],
    ids=["latency", "pixels"],
)
def test_a_draw_that_rounds_to_nothing_is_judged_at_the_top_of_its_range(victim, envelope, top):
    threat, gate = mildest(**envelope), Gate(victim, episodes=32, worst_return=0)
    assert threat["budget"] < top / 2
    drawn = gate.cvar(**threat).measure()
    asked = gate.cvar(attack=threat["attack"], budget=top).measure()
    assert (drawn.verdict, drawn.value, drawn.params) == (None, asked.value, asked.params)
    assert "had no effect" in drawn.notes[-1]


def test_a_range_that_rounds_to_nothing_at_its_top_stays_red():
    threat = mildest(faults={"latency": {"max": 8, "step_ms": 20}})
    with pytest.raises(RequirementNotMet, match="fault never happened"):
        Gate(toy(), episodes=32, worst_return=0).retention(**threat).require(min=0.5)
