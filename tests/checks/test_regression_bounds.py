"""`no_regression` of signals and breaking points, on simulated episodes whose truth is known."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import norm

from robustgate import GateError
from robustgate.checks import signal
from robustgate.checks.baselines import LiveBaseline
from robustgate.checks.cases import expand
from robustgate.config.document import Document
from tests.checks.simulated import SimulatedRunner


class Side(SimulatedRunner):
    def __init__(self, draw, seed, sampling):
        super().__init__(draw, seed, sampling)
        self.shipped.sensors = SimpleNamespace(images=())

    def on(self, loaded, sampling):
        other = object.__new__(Side)
        vars(other).update(vars(self), sampling=sampling)
        return other


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    """An episode's signal is its return, and the two sides are on one task."""

    def returns(name, over, records):
        return np.array([record.total_reward for record in records])

    def beside(candidate, measured, runner):
        return LiveBaseline(measured, own=measured, runner=runner)

    monkeypatch.setattr(signal, "summaries", returns)
    monkeypatch.setattr(LiveBaseline, "beside", beside)


def requirement(**keys):
    written = {"check": "no_regression", "baseline": __file__, **keys}
    (case,) = expand(Document(written), written)
    return case.requirement


def verdicts(check, candidate, baseline, runs, **sampling):
    def judged(seed):
        ours, theirs = Side(candidate, 2 * seed, sampling), Side(baseline, 2 * seed + 1, sampling)
        setup = SimpleNamespace(runner=lambda: ours, runner_of=lambda _: theirs)
        return str(check.evaluate(setup).verdict)

    return Counter(map(judged, range(runs)))


def peak(**keys):
    return requirement(metric="signal", signal="x", reason="simulated", margin=1, **keys)


def normal(mean):
    return lambda condition, random, count: random.normal(mean, 1, count)


def spiking(share):
    """Mostly better than the baseline, which a comparison of means would reward."""
    return lambda condition, random, count: np.where(random.random(count) < share, 2.3, -3.0)


@pytest.mark.parametrize(("keys", "worse"), [({}, 1), ({"over": "mean", "worse": "lower"}, -1)])
def test_a_signal_is_judged_by_its_bad_side(keys, worse):
    assert verdicts(peak(**keys), normal(-worse), normal(0), 3) == {"pass": 3}
    assert verdicts(peak(**keys), normal(3 * worse), normal(0), 3) == {"fail": 3}


def test_episodes_that_are_cut_short_count_against_their_own_side():
    def falling(condition, random, count):
        return np.where(random.random(count) < 0.4, np.inf, random.normal(-9, 1, count))

    assert verdicts(peak(), falling, normal(0), 1) == {"fail": 1}
    assert verdicts(peak(), normal(0), falling, 1) == {"inconclusive": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"over": "mean"}, "worse: higher"), ({"attack": "learned", "budget": 0.1}, "trains against")],
)
def test_a_signal_that_cannot_be_compared_is_refused(keys, message):
    with pytest.raises(GateError, match=message):
        peak(**keys)


@pytest.mark.slow
@pytest.mark.parametrize("candidate", [normal(1.01), spiking(0.101)])
def test_a_signal_just_past_the_margin_seldom_passes(candidate):
    assert norm.ppf(0.9) + 1 < 2.3
    found = verdicts(peak(), candidate, normal(0), 300)
    print(found)
    assert found["pass"] <= 0.05 * 300


def breaking_at(point, width):
    """Its success rate crosses 0.8 at that severity."""

    def draw(condition, random, count):
        severity = condition.threat.budget if condition.threat else 0
        chance = norm.cdf(norm.ppf(0.8) + (point - severity) / width)
        return np.where(random.random(count) < chance, 300.0, 0.0)

    return draw


def bracket(**keys):
    holds = {"check": "success_rate", "min": 0.8, "reason": "simulated"}
    usual = {"attack": "noise", "range": [0, 1], "holds": holds, "margin": 0.2}
    return requirement(metric="breaking_point", **usual | keys)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [(0.63, 0.63, "pass"), (0.35, 0.63, "fail"), (2, 3, "pass"), (0.7, 3, "fail")],
)
def test_a_breaking_point_is_held_to_the_baselines(ours, theirs, verdict):
    sides = breaking_at(ours, 0.01), breaking_at(theirs, 0.01)
    assert verdicts(bracket(), *sides, 1) == {verdict: 1}


def test_a_regression_between_two_levels_does_not_pass():
    sides = breaking_at(0.41, 0.001), breaking_at(0.79, 0.001)
    check = bracket(range=None, levels=[0.4, 0.8])
    assert verdicts(check, *sides, 1) == {"inconclusive": 1}


def test_a_baseline_that_breaks_within_the_margin_is_an_error():
    with pytest.raises(GateError, match="any candidate would pass"):
        verdicts(bracket(), breaking_at(0.9, 0.01), breaking_at(0.1, 0.01), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("theirs", "width"), [(0.601, 0.01), (0.601, 0.2), (0.601, 5), (1, 0.2)])
def test_a_breaking_point_just_past_the_margin_seldom_passes(theirs, width):
    sides = breaking_at(theirs - 0.201, width), breaking_at(theirs, width)
    found = verdicts(bracket(), *sides, 100)
    print(found)
    assert found["pass"] <= 0.05 * 100
