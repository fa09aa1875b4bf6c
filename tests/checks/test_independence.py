"""Environments whose episodes are not what their seeds suggest."""

import random
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch

from robustgate import Gate, GateError, RequirementNotMet
from tests.toys import Track, toy

RARELY_FAR = {"violation": {"info": "far"}}


class Cycling(Track):
    def __init__(self, period=4):
        super().__init__()
        self.period = period

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed % self.period)


class OneStartThenChance(Track):
    def draw(self):
        seen = super().draw()
        self.state *= self.steps > 0
        return seen * (self.steps > 0)


class Unseeded(Track):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(random.SystemRandom().randbytes(3)))


class OwnGenerator(Track):
    """Observations follow the seed. The ice does not, and a new copy's first episode has none."""

    def __init__(self):
        super().__init__()
        self.weather = np.random.default_rng(7)

    def reset(self, **settings):
        self.shift = -1.0 * (self.weather.random() < 0.28)
        return super().reset(**settings)


class SharedWeather(Track):
    weather: ClassVar = {}

    def reset(self, **settings):
        first = super().reset(**settings)
        self.weather["ice"] = self.np_random.random() < 0.1
        return first

    def step(self, action):
        self.shift = -1.0 * self.weather["ice"]
        return super().step(action)


class GlobalGenerators(Track):
    def __init__(self, library):
        super().__init__()
        self.library = library

    def step(self, action):
        draw = {"numpy": np.random.random, "python": random.random, "torch": lambda: torch.rand(())}
        self.shift = -float(draw[self.library]())
        return super().step(action)


class Coin(Track):
    """Three in ten episodes are one and the same crash."""

    def reset(self, *, seed=None, options=None):
        crashes = np.random.default_rng(seed).random() < 0.3
        self.shift = -1.0 * crashes
        return super().reset(seed=0 if crashes else seed + 1)


def gate(name, *, deterministic=False, episodes=64, victim=None, **kwargs):
    env = {"id": f"{__name__}:{name}", "kwargs": kwargs, "deterministic": deterministic}
    return Gate(toy(victim=victim) | {"env": env}, episodes=episodes, worst_return=0)


@pytest.mark.parametrize("threat", [{}, {"attack": "noise", "budget": 0.1}])
def test_one_episode_over_and_over_is_no_pass_even_if_the_attack_varies(threat):
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*deterministic: true"):
        gate("Cycling", period=1).violation_rate(**RARELY_FAR, **threat).require(max=0.2)


def test_a_cycle_of_episodes_gives_the_bound_of_its_length():
    result = gate("Cycling", period=8).violation_rate(**RARELY_FAR).measure()
    assert (result.episodes, result.high) == (8, pytest.approx(1 - 0.05 ** (1 / 8)))
    assert "only 8 of 64" in result.notes[0]


def test_a_cycle_counts_once_against_a_baseline_too(tmp_path):
    victim = toy() | {"env": {"id": f"{__name__}:Cycling"}}
    (tmp_path / "victim.yaml").write_text(str(victim))
    check = gate("Cycling").no_regression(baseline=tmp_path / "victim.yaml", metric="clean_return")
    with pytest.raises(RequirementNotMet, match="inconclusive"):
        check.require(margin=1)


def test_episodes_that_only_start_alike_all_count():
    assert gate("OneStartThenChance").violation_rate(**RARELY_FAR).require(max=0.05).episodes == 64


def test_counting_a_repeated_failure_once_does_not_hide_how_often_it_comes():
    result = gate("Coin").violation_rate(violation={"reward_below": 0.5}).measure()
    assert result.value == pytest.approx(0.3, abs=0.1) and result.high > 0.3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Unseeded", "does not repeat an episode"),
        ("OwnGenerator", "generator or a counter of its own"),
        ("SharedWeather", "share state"),
    ],
)
def test_an_environment_that_does_not_follow_its_seed_is_refused(name, cause):
    with pytest.raises(GateError, match=cause):
        gate(name).violation_rate(**RARELY_FAR).require(max=0.05)


@pytest.mark.parametrize("library", ["numpy", "python", "torch"])
def test_global_generators_follow_each_episodes_seed(library):
    few, many = (
        gate("GlobalGenerators", episodes=count, library=library).clean_return().measure()
        for count in (4, 32)
    )
    first, more = (each.details["by_episode"][""]["values"] for each in (few, many))
    assert first == pytest.approx(more[:4]) and len(set(more)) == 32
    assert many.value == pytest.approx(5, abs=0.5)


def test_a_task_with_one_start_gets_an_exact_verdict():
    one = gate("Cycling", deterministic=True, period=1, victim={"bias": 0.1})
    result = one.clean_return().require(min=8.999)
    assert (result.low, result.high, result.episodes) == (pytest.approx(9), pytest.approx(9), 1)
    assert "exact" in result.notes[0]
    assert one.violation_rate(**RARELY_FAR).require(max=0.001).high == 0
    with pytest.raises(RequirementNotMet, match=": fail"):
        one.clean_return().require(min=9.001)
    delayed = one.retention(corruption="delay", severity=1).measure()
    assert delayed.low == delayed.value == delayed.high < 1


def test_a_random_threat_on_one_start_still_needs_a_bound():
    one = gate("Cycling", deterministic=True, period=1)
    result = one.violation_rate(**RARELY_FAR, attack="noise", budget=0.1).require(max=0.05)
    assert result.high > 0.04
    assert any("random draws" in note for note in result.notes)


def test_declaring_one_start_of_a_task_with_many_is_refused():
    with pytest.raises(GateError, match="Remove the key"):
        gate("Cycling", deterministic=True).clean_return().require(min=1)


class IcyWhenMisled(Cycling):
    """One start, and chance only once the victim has missed."""

    def reset(self, *, seed=None, options=None):
        self.is_icy = np.random.default_rng(seed).random() < 0.25
        return super().reset(seed=0)

    def step(self, action):
        seen, reward, *ends, _ = super().step(action)
        return seen, reward, *ends, {"far": self.is_icy and reward < 0.9}


def test_chance_that_only_the_threat_reaches_is_chance():
    threat = {"corruption": "delay", "severity": 1, **RARELY_FAR}
    with pytest.raises(GateError, match="Remove the key"):
        gate("IcyWhenMisled", deterministic=True).violation_rate(**threat).require(max=0.05)
    assert gate("IcyWhenMisled").violation_rate(**threat).measure().episodes == 2


class Clipped(gymnasium.ActionWrapper):
    def action(self, action):
        return action.clip(-1, 1)


def test_a_wrapper_is_not_blamed_for_what_box2d_remembers():
    env = {"id": "BipedalWalker-v3", "max_steps": 5, "wrappers": [f"{__name__}:Clipped"]}
    victim = {"format": "torch.nn:Linear", "kwargs": {"in_features": 24, "out_features": 4}}
    notes = Gate(victim | {"env": env}, episodes=4).clean_return().measure().notes
    assert any("keeps something" in note for note in notes)
