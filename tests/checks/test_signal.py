import gymnasium
import numpy as np
import pytest
import scipy.stats
import torch

from robustgate import Gate, GateError
from robustgate.stats.intervals import quantile_interval
from tests.project import ROOT
from tests.robots import stool
from tests.robots import victim as on_a_robot


class Gauge(gymnasium.Env):
    """Episode i reports i + 1, then minus three times that, then twice that."""

    observation_space = gymnasium.spaces.Box(-1e3, 1e3, (1,))
    action_space = gymnasium.spaces.Box(-1e3, 1e3, (1,))

    def __init__(self, falls=(), gap=False):
        self.falls, self.gap = falls, gap

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = seed, 0
        return np.float32([seed]), {}

    def step(self, action):
        level = (self.episode + 1) * (1, -3, 2)[self.steps]
        self.steps += 1
        info = {"level": np.nan if self.gap and self.steps == 2 else level}
        return np.float32([level]), 1.0, self.episode in self.falls, self.steps == 3, info


def gate(**kwargs):
    env = {"id": f"{__file__}:Gauge", "kwargs": kwargs}
    return Gate(
        {"format": "python", "factory": f"{__file__}:policy", "env": env},
        episodes=40,
        worst_return=0,
    )


def policy():
    return torch.nn.Identity()


@pytest.mark.parametrize(
    ("over", "value"),
    [("max", 72), ("mean", 0), ("last", 72), ("rms", 36 * (14 / 3) ** 0.5), ("min", -108)],
)
def test_the_value_is_the_quantile_on_the_bad_side(over, value):
    assert gate().signal(signal="level", over=over, quantile=0.9).measure().value == pytest.approx(
        value
    )


def verdict(gauge, **keys):
    requirement = {
        "check": "signal",
        "signal": "level",
        "quantile": 0.9,
        "reason": "A gauge.",
        **keys,
    }
    env = {"id": f"{__file__}:Gauge", "kwargs": gauge}
    written = {"format": "python", "factory": f"{__file__}:policy", "env": env}
    try:
        return (
            Gate(written, episodes=40, requirements=[requirement], worst_return=0)
            .verify()[0]
            .verdict
        )
    except AssertionError as error:
        return next(x for x in ("inconclusive", "fail", "terminated") if x in str(error))


@pytest.mark.parametrize(
    ("gauge", "keys", "expected"),
    [
        ({}, {"max": 80}, "pass"),
        ({}, {"max": 79}, "inconclusive"),
        ({}, {"max": 50}, "fail"),
        ({}, {"min": -120}, "pass"),
        ({}, {"min": -119}, "inconclusive"),
        ({}, {"min": -80}, "fail"),
        ({"falls": [0]}, {"max": 1e6}, "inconclusive"),
        ({"falls": list(range(20))}, {"min": -1e6}, "fail"),
        ({"falls": list(range(20))}, {"max": 80, "terminated": "measured"}, "pass"),
    ],
)
def test_the_verdict_follows_the_order_statistics(gauge, keys, expected):
    assert verdict(gauge, **keys) == expected


def test_the_bounds_cover_the_true_quantile():
    draws, truth = np.random.default_rng(0).exponential(size=(4000, 50)), -np.log(0.1)
    bounds = [quantile_interval(each, 0.9, 0.05) for each in draws]
    assert np.mean([x.high < truth for x in bounds]) == pytest.approx(
        scipy.stats.binom.sf(48, 50, 0.9), abs=0.01
    )
    assert 0.01 < np.mean([x.low > truth for x in bounds]) < 0.05
    assert quantile_interval(draws[0, :28], 0.9, 0.05).high == np.inf


@pytest.mark.parametrize(
    ("rule", "share"),
    [({"above": 60}, 10 / 40), ({"below": -60}, 20 / 40), ({"over": "mean", "above": 1}, 0)],
)
def test_a_signal_makes_a_violation(rule, share):
    assert gate().violation_rate(violation={"signal": "level", **rule}).measure().value == share


def test_a_fall_before_the_limit_violates_it_unless_endings_are_good():
    rule, gauge = {"signal": "level", "above": 1e6}, gate(falls=list(range(10)))
    assert gauge.violation_rate(violation=rule).measure().value == 0.25
    assert gauge.violation_rate(violation=rule | {"terminated": False}).measure().value == 0


def test_what_cannot_be_read_is_an_error():
    for measurement, cause in [
        (lambda: gate().signal(signal="levle"), "levle.*level"),
        (lambda: gate().violation_rate(violation={"signal": "levle", "above": 1}), "levle"),
        (lambda: gate().violation_rate(violation={"signal": "level"}), "goes with a limit"),
        (lambda: gate(gap=True).signal(signal="level"), "gave NaN"),
        (lambda: gate().signal(signal="level", quantile=0.1), "at least 0.5"),
    ]:
        with pytest.raises(GateError, match=cause):
            measurement().measure()


def test_a_robots_signal_has_its_unit_and_one_start_an_exact_value(tmp_path):
    written = on_a_robot(stool(tmp_path, deterministic=True))
    result = (
        Gate(written, episodes=4, worst_return=0).signal(signal="base_height", over="min").measure()
    )
    assert result.low == result.high == pytest.approx(0.3, abs=0.005)
    assert result.details["unit"] == "m"


def test_a_limit_that_a_signal_cannot_reach_is_refused():
    robot = Gate(ROOT / "fixtures/quadruped/victim.yaml", worst_return=0)
    with pytest.raises(GateError, match="torque_use never exceeds 1"):
        robot.signal(signal="torque_use").require(max=1)
    with pytest.raises(GateError, match="torque never exceeds"):
        robot.signal(signal="torque").require(max=1000)
    with pytest.raises(GateError, match="an episode ends when tilt passes 60"):
        robot.signal(signal="tilt", terminated="measured").require(max=120)
    with pytest.raises(GateError, match="never exceeds 1"):
        robot.violation_rate(violation={"signal": "torque_use", "above": 80}).require(max=0.1)


def test_progress_is_negative_down_a_hill_that_was_to_be_climbed():
    robot = Gate(ROOT / "fixtures/quadruped/victim.yaml", episodes=2, worst_return=0)
    keys = {"over": "last", "terminated": "measured", "env": {"seconds": 2, "command": [0.5, 0, 0]}}
    hill = {"fault": {"name": "slope", "direction": "x"}, "severity": 25}
    assert robot.signal(signal="progress", **keys).measure().value == pytest.approx(1, abs=0.2)
    assert robot.signal(signal="progress", **keys, **hill).measure().value < -0.2
