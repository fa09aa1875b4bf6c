"""Keys that do not fit their threat, and the checks that `parts()` shows to the guards."""

import pytest
import yaml

from robustgate import GateError
from robustgate.api.estimate import describe_work, require_runnable
from robustgate.api.thresholds import thresholds_from
from robustgate.tools.sweep.settings import read_sweep
from tests.toys import toy

KEPT = {"check": "retention", "severity": 0.1, "min": 0.5}
BREAKS = {
    "check": "breaking_point",
    "levels": [1],
    "min": 1,
    "holds": {"check": "retention", "min": 0.5},
}
FUZZ = {"check": "fuzz", "budget": 0.1, "min": 0.5}
RECOVERY = KEPT | {"check": "defense_recovery", "defense": "tests.toys:linear"}


def read(requirement, victim=None):
    return thresholds_from(victim or toy(), {"requirements": [requirement]})


def sweep(folder, **grid):
    path = folder / "grid.yaml"
    path.write_text(yaml.safe_dump({"victims": {"toy": toy()}, "budgets": [1], **grid}))
    return read_sweep(path)


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        (KEPT | {"fault": "psuh"}, "unknown fault 'psuh'. Did you mean 'push'"),
        (KEPT | {"corruption": "bais"}, "unknown corruption 'bais'"),
        (KEPT | {"fault": ["push", "PGD"]}, "pgd is an attack, and no fault"),
        (KEPT | {"corruption": {"name": "noise"}}, "noise is an attack, and no corruption"),
        (KEPT | {"fault": {"name": "tests.bodies:idle", "kind": "attack"}}, "fault.kind: a fault"),
        (KEPT | {"fault": "push", "severity": 0}, "severity: the fault needs a severity above 0"),
        (KEPT | {"fault": "push", "direction": "x"}, "direction: belongs to the fault"),
        (KEPT | {"fault": "push", "objective": "value"}, "objective: .* to the fault push"),
        (KEPT | {"attack": "auto", "objective": "value"}, "objective: .* to the attack auto"),
        (BREAKS | {"corruption": "delay", "objective": "value"}, "objective: .* corruption delay"),
        (FUZZ | {"attacks": "noise", "objectives": "value"}, "objectives: .* the attack noise"),
        (RECOVERY | {"fault": "push", "attacker": "oblivious"}, "attacker: .* the fault push"),
    ],
)
def test_a_key_that_does_not_fit_its_threat_is_refused_in_that_threats_words(requirement, message):
    with pytest.raises(GateError, match=message):
        read(requirement)


def test_an_objective_needs_only_one_attack_of_a_list_that_uses_it():
    cases = read(KEPT | {"attack": ["fgsm", "noise"], "objective": "policy"}).cases
    assert [case.params()["objective"] for case in cases] == ["policy", None]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"faults": "pgd"}, "pgd is an attack, and no fault"),
        ({"faults": "push", "objectives": "value"}, r"grid.yaml:\d+: objectives: does not apply"),
        ({"attacks": "bias", "seeds": [3, 1], "episodes": 20_015}, "episode 20014 of seed 1"),
        ({"attacks": "bias", "seeds": [0, 2**31]}, "seeds: episode 0 of seed"),
    ],
)
def test_a_sweep_refuses_what_it_would_not_measure_as_written(tmp_path, grid, message):
    with pytest.raises(GateError, match=message):
        sweep(tmp_path, **grid)


def test_seeds_may_meet_without_overlapping(tmp_path):
    assert len(sweep(tmp_path, attacks="bias", seeds=[0, 1], episodes=10_007)["toy"].runs) == 2


@pytest.mark.parametrize("check", ["fuzz", "no_regression", "breaking_point"])
def test_a_wrapped_check_meets_the_guard_on_pixel_budgets(tmp_path, check):
    (baseline := tmp_path / "results.json").write_text("{}")
    compared = {"baseline": str(baseline), "metric": "retention", "margin": 0.1}
    keys = {
        "fuzz": FUZZ | {"attacks": "pgd", "budget": 8},
        "no_regression": compared | {"check": check, "attack": "pgd", "budget": 8},
        "breaking_point": BREAKS | {"attack": "pgd", "levels": [8]},
    }[check]
    victim = toy() | {"env": {"id": "dmc/reacher-easy", "pixels": {"size": 64}}}
    with pytest.raises(GateError, match="did you mean 8/255"):
        require_runnable(read(keys, victim))


def test_the_estimate_counts_the_adversaries_that_a_fuzzer_must_train():
    fuzz = FUZZ | {"attacks": {"name": "learned", "train_steps": 5_000}}
    assert "5,000 steps to train" in describe_work(read(fuzz))
