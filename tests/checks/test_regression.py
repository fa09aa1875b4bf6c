import json

import numpy as np
import pytest
import yaml

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.stats.influence import Influence, improvement
from tests.project import ROOT
from tests.toys import toy

THREAT = {"attack": "fgsm", "budget": 0.2}
IDENTITY = {"name": "normalize_clip", "low": -9, "high": 9}
METRICS = {
    "clean_return": {},
    "success_rate": {},
    "nauc": {"attack": "fgsm", "budgets": [0.1, 0.2]},
    "retention": THREAT,
    "cvar": {**THREAT, "alpha": 0.5},
    "violation_rate": {**THREAT, "violation": {"info": "far"}},
    "defense_cost": {"defense": IDENTITY},
    "adaptive_gap": {**THREAT, "defense": IDENTITY},
}


@pytest.fixture
def baseline(tmp_path):
    def write(victim):
        (tmp_path / "baseline.yaml").write_text(yaml.safe_dump(victim))
        return tmp_path / "baseline.yaml"

    return write


@pytest.mark.parametrize("metric", METRICS)
def test_a_victim_passes_against_itself(baseline, metric):
    check = Gate(toy(), worst_return=0).no_regression(
        baseline=baseline(toy()), metric=metric, **METRICS[metric]
    )
    result = check.require(margin=2 if metric in ("clean_return", "cvar") else 0.2)
    assert result.value == 0
    own = getattr(Gate(toy(), episodes=result.episodes, worst_return=0), metric)(
        **METRICS[metric]
    ).measure()
    assert result.details["candidate"] == pytest.approx(own.value)


def test_the_value_is_the_difference_and_more_violations_are_worse(baseline):
    gate, sound = Gate(toy(victim={"bias": 0.35}), worst_return=0), baseline(toy())
    assert gate.no_regression(
        baseline=sound, metric="clean_return"
    ).measure().value == pytest.approx(-3.5)
    check = gate.no_regression(baseline=sound, metric="violation_rate", **METRICS["violation_rate"])
    with pytest.raises(RequirementNotMet, match=r"\nno_regression (-0\.9|-1)"):
        check.require(margin=0.2)


def test_a_candidate_that_hides_its_gradients_does_not_pass(baseline):
    hiding = toy("tests.checks.test_audit:Planted", "Choose", {"fault": "detached encoder"})
    check = Gate(hiding, worst_return=0).no_regression(
        baseline=baseline(toy("scores", "Choose")), metric="retention", **THREAT
    )
    with pytest.raises(RequirementNotMet, match="unreliable"):
        check.require(margin=0.2)


def test_a_candidate_with_rare_crashes_just_outside_the_margin():
    random = np.random.default_rng(0)

    def passes():
        theirs = random.normal(250, 10, 64)
        ours = np.where(random.random(64) < 0.03, -250, theirs)
        gain = improvement(Influence(ours, -250, 300), Influence(theirs, -250, 300), 0.05)
        return gain.low >= -0.03 * 500 + 0.1

    assert np.mean([passes() for _ in range(200)]) <= 0.05


def test_another_environment_is_refused(baseline):
    check = Gate(toy(), worst_return=0).no_regression(
        baseline=baseline(toy(length=5)), metric="clean_return"
    )
    with pytest.raises(GateError, match=r"env\.kwargs\.length is None here and 5 there"):
        check.require(margin=1)


def test_a_stored_run_as_the_baseline(project):
    clean = {"check": "clean_return", "min": 5}
    project.thresholds({"check": "retention", **THREAT, "min": 0.75}, clean, episodes=128)
    project.run()
    stored = project.folder / "reports/results.json"

    def against(gate, **changes):
        return gate.no_regression(baseline=stored, metric="retention", **THREAT | changes)

    assert against(Gate(toy(), worst_return=0)).require(margin=0.2).value == pytest.approx(
        0, abs=1e-5
    )
    with pytest.raises(RequirementNotMet, match=": fail"):
        worse = Gate(toy(victim={"bias": 0.3}), worst_return=0)
        worse.no_regression(baseline=stored, metric="clean_return").require(margin=1)
    with pytest.raises(GateError, match=r"budget is 0\.1 here and 0\.2 there"):
        against(Gate(toy(), worst_return=0), budget=0.1).require(margin=0.2)
    with pytest.raises(GateError, match="seed is 1 here and 0 there"):
        against(Gate(toy(), seed=1, worst_return=0)).require(margin=0.2)
    stored.write_text(stored.read_text().replace('"pass"', '"fail"'))
    with pytest.raises(GateError, match="did not pass"):
        against(Gate(toy(), worst_return=0)).require(margin=0.2)
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"schema": 2}))
    with pytest.raises(GateError, match="has schema 2"):
        against(Gate(toy(), worst_return=0)).require(margin=0.2)


@pytest.mark.slow
def test_the_plain_sibling_regresses_from_the_robust_one():
    plain, robust = (ROOT / f"fixtures/reacher_{name}/victim.yaml" for name in ("plain", "robust"))
    threat = {"attack": "fgsm", "objective": "policy", "budget": "8/255"}
    check = Gate(plain, episodes=16, worst_return=0).no_regression(
        baseline=robust, metric="retention", **threat
    )
    with pytest.raises(RequirementNotMet, match=": fail"):
        check.require(margin=0.15)
