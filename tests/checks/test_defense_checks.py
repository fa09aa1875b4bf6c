import numpy as np
import pytest
import torch

from robustgate import Gate, GateError, RequirementNotMet
from tests.checks.simulated import simulate
from tests.threats.watching import watch
from tests.toys import WEIGHTS, toy

IDENTITY = {"name": "normalize_clip", "low": -9, "high": 9}


def here(name):
    return f"{__file__}:{name}"


def rounded(observation):
    return (observation * 1000).round() / 1000


def in_numpy(observation):
    return np.round(observation.numpy(), 3)


def half_rounded(observation):
    return torch.cat([rounded(observation[:, :2]), observation[:, 2:]], 1)


def noisy(observation):
    return observation + 0.05 * torch.randn_like(observation)


def in_place(observation):
    return observation.mul_(1.0)


def reverse(observation):
    return observation.flip(1)


def wrecked(observation):
    return observation * 1e-3 + torch.tensor([4.0, 0, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("budgets", [{"budget": 0.2}, {"budgets": [0.1, 0.3]}])
@pytest.mark.parametrize("identity", [IDENTITY, here("in_place")])
def test_an_identity_has_no_cost_recovery_or_gap(identity, budgets):
    gate, threat = (
        Gate(toy("Valued"), episodes=16, worst_return=0),
        {"attack": "pgd", "defense": identity, **budgets},
    )
    assert gate.defense_cost(defense=identity).measure().value == 0
    assert gate.defense_recovery(**threat).measure().value == 0
    assert gate.adaptive_gap(**threat).measure().value == 0


@pytest.mark.slow
def test_the_three_values_follow_their_formulas():
    def returns(condition, random, count):
        if condition.threat is None:
            return np.full(count, 190.0 if condition.defense else 200.0)
        undefended, oblivious, adaptive = {"policy": (50, 170, 140), "value": (80, 160, 165)}.get(
            condition.threat.objective, (199, 189, 189)
        )
        defended = oblivious if condition.ignores else adaptive
        return np.full(count, float(defended if condition.defense else undefended))

    def finding(check, **settings):
        requirement = {"check": check, "defense": "blur", **settings}
        return simulate(requirement, returns, [0], floor=-50)[0]

    threat = {"attack": "pgd", "budget": 0.1}
    assert finding("defense_cost", max=0.5).interval.value == pytest.approx(10 / 250)
    recovery = finding("defense_recovery", **threat, min=0.1)
    assert recovery.interval.value == pytest.approx(90 / 150)
    assert recovery.details.relative_gain == pytest.approx(90 / 100)
    oblivious = finding("defense_recovery", **threat, attacker="oblivious", min=0.1)
    assert oblivious.interval.value == pytest.approx(110 / 150)
    assert finding("adaptive_gap", **threat, max=0.5).interval.value == pytest.approx(20 / 250)
    curve = finding("defense_recovery", attack="pgd", budgets=[0.1], min=0.1)
    assert curve.interval.value == pytest.approx((165 - 125) / (200 - 125))


@pytest.mark.parametrize(
    ("check", "bound"), [("defense_recovery", {"min": 0.501}), ("adaptive_gap", {"max": 0.199})]
)
@pytest.mark.slow
def test_picking_the_worst_objective_adds_no_false_passes(check, bound):
    def returns(condition, random, count):
        mean = 100 if not condition.defense else 225 if condition.ignores else 175
        return random.normal(
            mean if condition.threat and condition.threat.objective else 250, 40, count
        )

    requirement = {"check": check, "defense": "blur", "attack": "pgd", "budget": 0.1, **bound}
    findings = simulate(requirement, returns, range(25), episodes=64, worst_return=0)
    assert sum(finding.verdict == "pass" for finding in findings) <= 1


@pytest.mark.parametrize(
    "defense",
    [
        *map(here, ["rounded", "in_numpy", "half_rounded", "noisy"]),
        {"name": "feature_squeezing", "bits": 12, "low": -2, "high": 2},
        {"name": "gaussian_noise", "std": 0.05},
        [here("in_numpy"), "gaussian_noise", IDENTITY],
    ],
)
def test_the_adaptive_attacker_sees_through(defense):
    chain = defense if isinstance(defense, list) else [defense]
    clean, received = watch(toy("Valued"), "pgd", 0.2, "critic", defense=chain).observations
    assert (received - clean) @ WEIGHTS == pytest.approx(0.2, abs=2e-3)


def test_only_the_adaptive_attacker_knows_the_defense():
    for ignores, signs in [(0, np.sign(WEIGHTS[::-1])), (1, np.sign(WEIGHTS))]:
        settings = {"defense": [{"name": here("reverse")}], "ignores": ignores}
        clean, received = watch(toy("Valued"), "fgsm", 0.1, "critic", **settings).observations
        assert np.allclose(received - clean, 0.1 * signs, atol=1e-6)


def test_the_adaptive_attacker_builds_on_the_defenses_history():
    """Smoothing averages away lies that change sides, so the attack must keep to one."""
    watched = watch(toy(), "pgd", 0.1, defense=["temporal_smoothing"])
    pushes = np.stack(
        [(step.received - step.timestep.clean).numpy() @ WEIGHTS for step in watched.steps]
    )
    assert np.abs(pushes.mean(0)) == pytest.approx(0.1, abs=1e-6)


def test_a_shipped_defense_is_part_of_every_check():
    clipped = toy() | {"defense": {"name": "normalize_clip", "low": -0.001, "high": 0.001}}
    assert Gate(
        clipped, episodes=64, worst_return=0
    ).clean_return().measure().value == pytest.approx(7.4, abs=0.2)
    gate = Gate(toy() | {"defense": here("rounded")}, episodes=16, worst_return=0)
    result = gate.retention(attack="pgd", objective="policy", budget=0.2).measure()
    assert (result.value, result.verdict) == (pytest.approx(0.8, abs=1e-3), None)
    assert list(result.details["objectives"]) == ["policy", "policy, on the bare victim"]


def test_recovery_from_no_harm_has_no_value():
    check = Gate(toy("Valued"), episodes=32, worst_return=0).defense_recovery(
        attack={"name": "noise", "scale": [1e-9] * 4}, budget=0.1, defense=IDENTITY
    )
    with pytest.raises(GateError, match="did no clear harm"):
        check.require(min=0.5)


def test_a_defense_that_wrecks_the_controller_cannot_pass_the_gap():
    check = Gate(toy(), worst_return=0).adaptive_gap(
        attack="fgsm", budget=0.1, defense=here("wrecked")
    )
    with pytest.raises(RequirementNotMet, match="The defended return"):
        check.require(max=0.5)
