"""A victim just under its threshold must pass at most 5% of the time."""

import numpy as np
import pytest

from robustgate.stats.intervals import cvar
from tests.checks.simulated import simulate

RUNS = range(200)
NOISE = {"attack": "noise", "budget": 0.1}


def lander(random, count):
    """Skewed like PPO's returns under attack: most episodes land, and some hover or tip over."""
    landed = random.random(count) < 0.85
    return np.where(landed, random.normal(250, 25, count), random.normal(60, 70, count))


def successes(random, count):
    return 250.0 * (random.random(count) < 0.8)


def crashes(depth):
    def draw(random, count):
        return np.where(random.random(count) < 0.03, depth, random.normal(250, 10, count))

    return draw


DISTRIBUTIONS = {
    "lander": lander,
    "success rate 0.8": successes,
    "3% crash to the floor": crashes(0),
    "3% crash below the floor": crashes(-250),
}


def population(draw):
    return draw(np.random.default_rng(1), 2_000_000)


def under_attack(draw):
    def returns(condition, random, count):
        return draw(random, count) if condition.threat else random.normal(250, 10, count)

    return returns


def pass_rate(requirement, returns, runs=RUNS, **sampling):
    return np.mean(
        [each.verdict == "pass" for each in simulate(requirement, returns, runs, **sampling)]
    )


@pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
class TestJustUnderTheThreshold:
    def test_retention(self, draw):
        requirement = {"check": "retention", **NOISE, "min": population(draw).mean() / 250 + 0.001}
        assert pass_rate(requirement, under_attack(draw)) <= 0.05

    def test_clean_return_with_a_declared_worst(self, draw):
        requirement = {"check": "clean_return", "min": population(draw).mean() + 0.2}
        assert pass_rate(requirement, lambda _, *rest: draw(*rest), worst_return=-250) <= 0.05

    def test_cvar(self, draw):
        requirement = {"check": "cvar", **NOISE, "min": cvar(population(draw), 0.1) + 0.5}
        assert pass_rate(requirement, under_attack(draw)) <= 0.05


def test_nauc_just_under_the_threshold():
    draw = crashes(-250)
    area = 0.25 + 0.75 * population(draw).mean() / 250
    requirement = {"check": "nauc", "attack": "noise", "budgets": [0.1, 0.2], "min": area + 0.001}
    assert pass_rate(requirement, under_attack(draw), range(100)) <= 0.05


def test_success_rate_just_under_the_threshold():
    requirement = {"check": "success_rate", **NOISE, "min": 0.801}
    assert pass_rate(requirement, under_attack(successes), range(1000)) <= 0.05


@pytest.mark.parametrize("draw", [lander, crashes(-250)])
def test_a_victim_well_above_the_threshold_passes_and_stops_early(draw):
    requirement = {"check": "retention", **NOISE, "min": population(draw).mean() / 250 - 0.15}
    findings = simulate(requirement, under_attack(draw), range(40), worst_return=-250)
    assert all(finding.verdict == "pass" for finding in findings)
    assert np.median([finding.episodes for finding in findings]) <= 256 / 2


def right_skewed(random, count):
    return random.exponential(250, count)


@pytest.mark.parametrize("draw", [lander, right_skewed])
@pytest.mark.parametrize("check", ["clean_return", "retention", "cvar"])
def test_the_early_look_seldom_fails_a_victim_at_its_threshold(check, draw):
    returns = population(draw)
    requirement = {
        "clean_return": {"min": returns.mean()},
        "retention": {**NOISE, "min": returns.mean() / 250},
        "cvar": {"alpha": 0.5, "min": cvar(returns, 0.5)},
    }[check] | {"check": check}
    drawn = under_attack(draw) if check == "retention" else lambda _, *rest: draw(*rest)
    sampling = {"worst_return": -250, "episodes": {"min": 16, "max": 16}}
    findings = simulate(requirement, drawn, range(100), **sampling)
    assert np.mean([finding.episodes == 8 for finding in findings]) <= 0.03
