"""A check plays no more than its verdict needs, and says what it left out."""

from collections import Counter

import pytest
import torch

from robustgate import Gate
from robustgate.config.sampling import Episodes
from robustgate.evaluation.blocks import early_look
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.replay import replay
from tests.checks.simulated import simulate
from tests.toys import REASON, Track, linear, toy

COLLAPSE = {"attack": "fgsm", "objective": "policy", "budget": 0.9}  # Track keeps 1 - budget


def heavy():
    layer = linear()
    layer.register_buffer("ballast", torch.zeros(1000, 1000))
    return layer


class LateFlag(Track):
    """Reports its flag only when it is raised, which is never in the first 8 episodes."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"far": True} if 8 <= self.np_random_seed < 32 else {}


@pytest.fixture
def played(monkeypatch):
    """The episodes that were really played, by objective or else by label."""
    counts, watch = Counter(), Playing.watch

    def counted(self, condition, block, *watchers, **settings):
        counts[(condition.threat and condition.threat.objective) or condition.label] += len(block)
        return watch(self, condition, block, *watchers, **settings)

    monkeypatch.setattr(Playing, "watch", counted)
    return counts


def failure(check, **bound):
    (case,) = check._cases(bounded=True, **bound)
    result = check._gate._session.judge(case)
    assert result.verdict == "fail", result
    return result


@pytest.mark.parametrize(
    ("check", "keys", "bound"),
    [
        ("retention", {}, {"min": 0.6}),
        ("success_rate", {}, {"min": 0.8}),
        ("violation_rate", {"violation": {"info": "far"}}, {"max": 0.1}),
        ("cvar", {}, {"min": 5}),
    ],
)
def test_a_clear_failure_takes_8_episodes(played, check, keys, bound):
    result = failure(getattr(Gate(toy(), worst_return=0), check)(**COLLAPSE, **keys), **bound)
    assert result.episodes == played["policy"] == 8
    assert played["clean"] == (8 if check == "retention" else 0)
    assert len(played) == (3 if check == "retention" else 1)  # a ratio reads random actions too
    assert "clear after 8 episodes" in str(result)


@pytest.mark.parametrize(
    ("factory", "episodes", "expected"),
    [
        ("linear", {"max": 64}, 8),
        ("linear", {"min": 32, "max": 64}, 32),
        (f"{__name__}:heavy", {"min": 32, "max": 64}, 8),
        (f"{__name__}:heavy", 32, 32),
    ],
)
def test_a_stated_min_yields_only_to_a_costly_victim(played, factory, episodes, expected):
    gate = Gate(toy(factory), episodes=episodes)
    assert failure(gate.success_rate(**COLLAPSE), min=0.8).episodes == played["policy"] == expected


def test_a_gpu_keeps_its_first_block_whole():
    assert early_look(Episodes(), Gate(toy())._session.runner.loaded, "cuda:0") is None


def test_the_early_look_passes_nothing_and_wastes_nothing(played):
    mild = Gate(toy(), worst_return=0).retention(**COLLAPSE | {"budget": 0.01}, reason=REASON)
    assert mild.require(min=0.1).episodes == played["policy"] == 32


def test_a_flag_that_comes_after_the_early_look_is_no_error():
    victim = toy() | {"env": {"id": f"{__name__}:LateFlag"}}
    result = failure(Gate(victim).violation_rate(violation={"info": "far"}), max=0.1)
    assert (result.episodes, result.value) == (32, 24 / 32)


@pytest.mark.parametrize(("episodes", "needed"), [({}, 8), (32, 32)])
def test_one_failing_objective_ends_worst(played, episodes, needed):
    gate = Gate(toy("Valued"), worst_return=0, episodes=episodes)
    result = failure(gate.retention(attack="fgsm", budget=0.9), min=0.6)
    assert (played["policy"], played["value"], played["critic"]) == (needed, 0, 0)
    assert list(result.details["objectives"]) == ["policy"]
    assert result.details["unmeasured"] == ["value", "critic", "noise"]
    assert "failed under policy" in str(result)
    assert "may do more harm: value, critic, noise" in str(result)


def test_a_measurement_has_every_objective_whatever_failed_before():
    gate = Gate(toy("Valued"), worst_return=0, episodes={"max": 64})
    failure(gate.retention(attack="fgsm", budget=0.9), min=0.6)
    details = gate.retention(attack="fgsm", budget=0.9).measure().details
    counts = {name: found["episodes"] for name, found in details["objectives"].items()}
    assert counts == dict.fromkeys(["policy", "value", "critic", "noise"], 64)
    assert "unmeasured" not in details


def test_an_objective_that_was_never_audited_is_not_said_to_pass():
    def draw(condition, random, count):
        is_hurt = condition.threat and condition.threat.objective == "value"
        return random.normal(110 if is_hurt else 250, 10, count)

    requirement = {"check": "retention", "attack": "fgsm", "budget": 0.1, "min": 0.7}
    (finding,) = simulate(requirement, draw, [0], worst_return=0)
    verdicts = {name: found.verdict for name, found in finding.details.objectives.items()}
    assert (finding.episodes, verdicts.pop("value")) == (32, "fail")
    assert set(verdicts.values()) == {"inconclusive"}


def test_a_replay_plays_one_clean_twin(played):
    gate = Gate(toy(), episodes=32)
    episode = failure(gate.success_rate(**COLLAPSE), min=0.8).details["worst_episode"]
    again = replay(gate._session.runner, episode)
    assert played["clean"] == 1
    assert (again.clean.clean[0] == again.attacked.clean[0]).all()
    assert (again.clean.total, again.attacked.total) == pytest.approx((10, episode["return"]))
