import pytest
import torch
import yaml
from hypothesis import settings

from robustgate import Decision, Gate, GateError, RequirementNotMet
from tests.toys import REASON, toy

ENVELOPE = {
    "corruptions": {"gaussian_noise": 0.02, "delay": 3, "bias": 0.08, "frozen": 0.05},
    "attacks": "fgsm",
    "objectives": "policy",
    "budget": [0, 0.01],
    "temporal": ["full", "sparse"],
    "examples": 16,
    "episodes": 4,
    "reason": REASON,
}


class Clock:
    """On Dial it needs no sensor. It panics if the clock runs both late and off the hour."""

    def __init__(self, weak):
        self.weak = weak

    def initial_state(self, batch):
        return torch.zeros(batch)

    def observe(self, observation, state, noise):
        return observation, state + 1

    def advance(self, belief, action):
        return belief[1]

    def act(self, belief, noise):
        seen, step = belief
        late, off = step - seen[:, 0] > 1.5, (seen - seen.round()).abs().amin(1) > 0.045
        return Decision((2.0 * (late & off & self.weak) + 1e-3 * seen.sum(1))[:, None])


def clock(weak, seed=0):
    return Gate(
        toy(f"{__file__}:Clock", "Dial", {"weak": weak}), device="cpu", seed=seed, worst_return=-10
    )


def test_the_planted_weakness_passes_what_a_team_would_list():
    for name, severity in ENVELOPE["corruptions"].items():
        assert (
            clock(True)
            .retention(attack=name, severity=severity, reason=REASON)
            .require(min=0.6)
            .passed
        )


def failure(gate, **envelope):
    check = gate.fuzz(**ENVELOPE | envelope)
    result = gate._judge(*check._cases(bounded=True, min=0.6))
    assert not result.passed
    return result


def test_the_pasted_requirement_keeps_the_env_that_it_failed_in():
    result = failure(clock(True), env={"max_steps": 9})
    (pasted,) = yaml.safe_load(result.details["requirement"])
    assert pasted["env"] == {"max_steps": 9}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_it_is_found_and_shrunk_and_fails_when_pasted(seed):
    result = failure(clock(True, seed))
    (pasted,) = yaml.safe_load(result.details["requirement"])
    assert (result.verdict, result.details["requirement"] in str(result)) == ("fail", True)
    assert pasted["attack"] == {"name": "bias", "after": {"delay": 2}}
    assert (pasted.pop("check"), pasted["budget"], pasted["temporal"]) == (
        "retention",
        0.05,
        "full",
    )
    with pytest.raises(RequirementNotMet, match=": fail"):
        clock(True, seed).retention(**pasted).require()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_sound_victim_passes_and_the_pass_says_how_much_was_searched(seed):
    result = clock(False, seed).fuzz(**ENVELOPE).require(min=0.6)
    assert 8 < result.details["examples"] <= 16
    assert f"tried {result.details['examples']} threats" in result.notes[-1]


@pytest.mark.slow
def test_the_search_follows_the_seed_alone(monkeypatch):
    def tried(seed):
        return clock(False, seed).fuzz(**ENVELOPE).measure().details["tried"]

    first = tried(1)
    assert tried(2) != first
    monkeypatch.setenv("CI", "true")
    before = settings.get_current_profile_name()
    settings.register_profile("hostile", max_examples=1, deadline=1, derandomize=True)
    settings.load_profile("hostile")
    try:
        assert tried(1) == first
    finally:
        settings.load_profile(before)


def test_a_suspect_that_is_neither_cleared_nor_confirmed():
    gate = Gate(toy(), episodes=32, worst_return=0)
    with pytest.raises(RequirementNotMet, match=r"(?s)inconclusive.*neither cleared nor confirmed"):
        gate.fuzz(attacks="fgsm", budget=0.2, examples=4).require(min=0.79)


def test_a_blind_attack_is_noticed_though_it_is_never_the_worst():
    victim = toy("tests.checks.test_audit:Planted", "Choose", {"fault": "detached encoder"})
    check = Gate(victim, worst_return=0).fuzz(
        attacks="fgsm", budget=0.01, corruptions={"dropout": 0.1}, combine=1, examples=6
    )
    with pytest.raises(RequirementNotMet, match="unreliable"):
        check.require(min=0.6)


@pytest.mark.parametrize(
    ("envelope", "message"),
    [
        ({}, "the envelope is empty"),
        ({"corruptions": {}}, "the envelope is empty"),
        ({"attacks": [], "budget": 1}, "the list is empty"),
        ({"attacks": "pgd"}, "need a range"),
        ({"attacks": "pgd", "budget": [0.2, 0.1]}, "holds nothing"),
        ({"corruptions": {"bias": 0}}, "holds nothing"),
        ({"corruptions": {"bais": 1}}, "Did you mean 'bias'"),
        ({"corruptions": {"delay": 1.5}}, "whole steps"),
        ({"corruptions": {"blur": 1}}, "observes no image"),
    ],
)
def test_a_bad_envelope(envelope, message):
    with pytest.raises(GateError, match=message):
        Gate(toy(), worst_return=0).fuzz(**envelope).require(min=0.5)


def test_no_part_of_the_envelope_escapes_a_small_search():
    faults = {"gaussian_noise": 0.01, "bias": 0.01, "delay": 1}
    with pytest.raises(RequirementNotMet, match=r"(?s): fail.*delay"):
        Gate(toy(), worst_return=0).fuzz(corruptions=faults, combine=1, examples=1).require(min=0.8)
    late = {"name": "window", "start": 100, "length": 3}
    with pytest.raises(RequirementNotMet, match="never happened"):
        Gate(toy(), worst_return=0).fuzz(
            corruptions={"bias": 0.01}, temporal=["full", late]
        ).require(min=0.6)
