"""Exact spending for counts, against sampled sequences and closed forms."""

import numpy as np
import pytest

from robustgate.stats.intervals import rate_interval
from robustgate.stats.spending import chance_to_rule_out, exact_level


def sampled_passes(looks, rate, limit, level):
    """The share of runs in which the gate's own bound clears the limit at some look."""
    steps = np.random.default_rng(0).binomial(np.diff([0, *looks]), rate, (400_000, len(looks)))
    most = [sum(rate_interval(x, n, level).high <= limit for x in range(n + 1)) - 1 for n in looks]
    return (steps.cumsum(1) <= most).any(1).mean()


@pytest.mark.parametrize("looks", [(32, 64, 128, 256), (64, 128), (8, 32, 64, 100)])
@pytest.mark.parametrize("limit", [0.053, 0.2, 0.85])
def test_a_rate_at_its_limit_passes_at_most_as_often_as_allowed(looks, limit):
    level = exact_level(looks, limit, 0.05)
    total = chance_to_rule_out(looks, limit, level)
    assert total == pytest.approx(sampled_passes(looks, limit, limit, level), abs=1e-3)
    assert total <= 0.05
    assert 0.05 / len(looks) < level < 0.05


def test_looks_that_cannot_pass_cost_nothing():
    """0.999 ** 2995 is the first power under 0.05. An even split would take 5,191 episodes."""
    for cap, passes in [(2995, True), (2994, False)]:
        level = exact_level((32, 64, 128, 256, 512, 1024, 2048, cap), 0.001, 0.05)
        assert (rate_interval(0, cap, level).high <= 0.001) == passes


def test_one_look_has_the_whole_error():
    assert exact_level((64,), 0.1, 0.05) == 0.05
