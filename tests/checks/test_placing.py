"""Where `breaking_point` puts its levels, on simulated episodes whose truth is known."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import norm

from robustgate.checks.cases import expand
from robustgate.checks.placing import rungs_of, under_the_worst_aim
from robustgate.config.document import Document
from robustgate.stats.decision import Verdict
from robustgate.threats.goal import Lead
from tests.checks.simulated import SimulatedRunner

HOLDS = {"check": "success_rate", "min": 0.9, "reason": "simulated"}


def brackets(failing, runs, most=256, **keys):
    """`failing` gives the true share of failures at a severity. The limit is 0.1."""
    written = {"check": "breaking_point", "attack": "noise", "range": [0, 10], "holds": HOLDS}
    written |= {"min": 0.1} | keys
    (case,) = expand(Document(written), written)

    def draw(condition, random, count):
        share = failing(condition.budget) if condition.budget else 0
        return np.where(random.random(count) < share, 0.0, 300.0)

    def found(seed):
        runner = SimulatedRunner(draw, seed, {"episodes": {"min": 32, "max": most}})
        runner.shipped.sensors = SimpleNamespace(images=())
        return case.requirement.evaluate(SimpleNamespace(runner=lambda: runner))

    return [found(seed) for seed in range(runs)]


def gradual(point, width):
    return lambda severity: norm.cdf(norm.ppf(0.1) + (severity - point) / width)


def test_round_levels_are_within_a_tenth_of_each_other():
    rungs = rungs_of(0, 60, float)
    assert (rungs[0], rungs[-1]) == (0.065, 55)
    assert all(high <= 1.1 * low + 1e-12 for low, high in pairwise(rungs))


@pytest.mark.parametrize("point", [0.123, 1.97, 2.01, 4.9, 9.7])
def test_a_sharp_break_is_bracketed_to_a_tenth(point):
    (found,) = brackets(lambda severity: severity > point, 1)
    assert found.interval.low < point < found.interval.high <= 1.1 * found.interval.low
    assert len(found.details.levels) <= 9


def test_whole_steps_close_to_one_step_and_none_under_min_is_skipped():
    (found,) = brackets(lambda steps: steps > 7, 1, attack="delay", range=[0, 40], min=5)
    assert [level.severity for level in found.details.levels] == [0, 1, 2, 3, 4, 5, 7, 8]


def test_a_stretch_that_no_episodes_decide_is_no_break():
    for found in brackets(lambda x: 0 if x < 3 else 0.1 if x < 6.2 else 1, 3, min=4):
        assert found.verdict == "inconclusive"
        assert found.details.broke > 6.2


FALSE = {
    "just over the limit from 3 on": (lambda x: 0.101 * (x >= 3), lambda x: x >= 3),
    "just over it everywhere": (lambda x: 0.101, lambda x: x > 0),
    "a slow rise": (gradual(3, 20), lambda x: x > 3),
    "a quick rise": (gradual(3, 0.5), lambda x: x > 3),
    "a band, and a break": (lambda x: 0.101 * (3 <= x <= 5) + (x > 8), lambda x: x >= 3),
    "a comb": (lambda x: 0.101 * (x >= 2 and int(x) % 2 == 0), lambda x: x >= 2),
}
"""The true share of failures, and the claims that are false."""


@pytest.mark.slow
@pytest.mark.parametrize("harm", FALSE)
def test_a_false_claim_is_as_rare_as_the_confidence_says(harm):
    failing, is_false = FALSE[harm]
    false = sum(is_false(found.details.held) for found in brackets(failing, 100))
    print(harm, false)
    assert false <= 9  # the 97th percentile of a true 5%


def test_an_aim_is_carried_down_and_few_searches_are_made():
    """Each search finds an aim that fells it from 70% of its level on, and none does under 1.13."""
    searched = []

    def search(level, start):
        searched.append(level)
        return Lead(draws=(("least", max(0.7 * level, 1.13)),), levels=(level,))

    def outlook(aim, level):
        return Verdict.FAIL if level >= aim.draws[0][1] else Verdict.PASS

    order = under_the_worst_aim([*rungs_of(0, 3, float), 3], [0.5], search, outlook, outlook)
    assert (order.upward, order.downward, len(searched) <= 6) == ([0.5, 1.1], [1.2], True)
    order = under_the_worst_aim([*rungs_of(0, 3, float), 3], [1.5], search, outlook, outlook)
    assert (order.upward, order.downward) == ([1.1], [1.2])
