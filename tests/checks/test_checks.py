"""The Python API on victims whose results have a closed form."""

import numpy as np
import pytest
import torch

from robustgate import Gate, GateError, RequirementNotMet
from tests.checks.simulated import simulate
from tests.toys import REASON, toy


def test_retention_is_the_closed_form():
    result = Gate(toy(), episodes=32, worst_return=0).retention(attack="pgd", budget=0.2).measure()
    assert result.value == pytest.approx(0.8, abs=1e-5)
    assert result.low < result.value <= result.high
    assert result.details["worst_objective"] == "policy"
    assert result.env_steps == 32 * 10 * 3  # clean, policy and noise


def test_nauc_is_the_closed_form_and_stops_at_the_first_look():
    check = Gate(toy(), worst_return=0).nauc(attack="fgsm", budgets=[0.1, 0.4], reason=REASON)
    result = check.require(min=0.5)
    assert (result.value, result.episodes) == (pytest.approx(0.8, abs=1e-5), 32)
    assert result.details["sensitivity"] == pytest.approx(-1, abs=1e-4)
    assert result.details["normalised_drop"] == pytest.approx(0.4, abs=1e-4)


def test_worst_names_the_objective_that_hurts_most():
    result = (
        Gate(toy("Valued"), episodes=32, worst_return=0)
        .retention(attack="fgsm", budget=0.2)
        .measure()
    )
    values = {name: each["value"] for name, each in result.details["objectives"].items()}
    assert values["value"] == pytest.approx(0.98, abs=1e-5)
    assert values["critic"] == pytest.approx(0.8, abs=1e-5)
    assert result.value == min(values.values()) < values["noise"]


def test_a_failure_gives_its_sentence_and_then_its_numbers():
    said = r"^fail: .* it kept 50% of its clean return; it must keep at least 90%\.\n"
    with pytest.raises(RequirementNotMet, match=said + r"retention 0\.500 \[.*\] against min 0\.9"):
        Gate(toy(), worst_return=0).retention(attack="pgd", budget=0.5).require(min=0.9)


def test_a_mean_above_the_threshold_is_not_enough():
    with pytest.raises(RequirementNotMet, match=r"(?s)inconclusive.*about \d+ would"):
        Gate(toy(), episodes=32, worst_return=0).retention(attack="pgd", budget=0.2).require(
            min=0.79
        )


def test_negative_returns_ask_for_a_floor():
    with pytest.raises(GateError, match="set `floor:`"):
        Gate(toy(shift=-2), worst_return=0).retention(attack="pgd", budget=0.2).require(min=0.5)
    gate = Gate(toy(shift=-2), floor=-20, episodes=32, worst_return=0)
    assert gate.retention(attack="pgd", budget=0.2).measure().value == pytest.approx(0.8, abs=1e-5)


def test_the_floor_can_be_that_of_random_actions():
    gate = Gate(toy(shift=-2), floor="random", episodes=64, worst_return=0)
    # A random action misses by 1.025 on average, and the attacked one by 0.2.
    kept = gate.retention(attack="pgd", budget=0.2).measure().value
    assert kept == pytest.approx(1 - 0.2 / 1.025, abs=0.015)


def test_a_useless_controller_keeps_its_value_and_cannot_pass():
    useless = toy(victim={"gain": 0.01, "bias": 1.9}, shift=5)
    with pytest.raises(RequirementNotMet, match=r"^fail: .* kept 100% .*random actions"):
        Gate(useless, worst_return=0).retention(attack="pgd", budget=0.01).require(min=0.5)


def test_the_running_minimum_must_clear_the_threshold_too():
    def dip(condition, random, count):
        is_small = condition.threat and condition.threat.budget == 0.01
        return random.normal(0 if is_small else 250, 5, count)

    requirement = {"check": "nauc", "attack": "noise", "budgets": [0.01, 0.02, 0.2], "min": 0.7}
    (finding,) = simulate(requirement, dip, [0])
    assert finding.interval.value > 0.9
    assert finding.verdict == "fail"


def test_cvar_and_rates_under_attack():
    gate = Gate(toy(), episodes=32, worst_return=0)
    assert gate.cvar(attack="fgsm", budget=0.3).measure().value == pytest.approx(7, abs=1e-4)
    assert gate.success_rate().measure().value == 1
    assert gate.success_rate(attack="pgd", objective="policy", budget=0.1).measure().value == 0
    far = gate.violation_rate(violation={"info": "far"}, attack="pgd", budget=[0.4]).measure()
    assert far.value == 0
    assert far.high == pytest.approx(1 - 0.05 ** (1 / 32))


@pytest.mark.parametrize(("when", "rate"), [("any", 1), ("last", 0)])
def test_success_follows_the_declared_rule(when, rate):
    victim = toy(env="Script", flags=[0, 1, 0])
    victim["env"]["success"] = when
    assert Gate(victim, episodes=2, worst_return=0).success_rate().measure().value == rate


@pytest.mark.parametrize(
    ("violation", "env", "rate"),
    [
        ("terminated", {"terminates": True}, 1),
        ("terminated", {"terminates": False}, 0),
        ({"info": "success"}, {}, 1),
        ({"reward_below": -1}, {"rewards": [5, -2, 5]}, 1),
        ({"reward_below": -2}, {"rewards": [5, -2, 5]}, 0),
    ],
)
def test_violation_rules(violation, env, rate):
    gate = Gate(toy(env="Script", **env), episodes=2, worst_return=0)
    assert gate.violation_rate(violation=violation).measure().value == rate


def test_a_misspelt_flag_is_no_perfect_record():
    with pytest.raises(GateError, match="Did you mean 'far'"):
        Gate(toy(), worst_return=0).violation_rate(violation={"info": "farr"}).require(max=0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "pgd", "temporal": {"name": "window", "start": 50, "length": 5}},
        {"attack": {"name": "pgd", "mask": [0, 1, 2, 3]}},
        {"attack": {"name": "noise", "scale": [0, 0, 0, 0]}},
    ],
)
def test_an_attack_that_never_happened_gives_no_pass(settings):
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*never happened"):
        Gate(toy(), worst_return=0).retention(budget=0.5, **settings).require(min=0.5)


def test_an_objective_that_the_victim_lacks():
    with pytest.raises(GateError, match="needs a value head"):
        Gate(toy(), worst_return=0).retention(attack="pgd", objective="value", budget=0.1).require(
            min=0.5
        )


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (toy(fault="observation"), "NaN or infinite observation at step 2"),
        (toy(fault="reward"), "NaN or infinite reward"),
        (toy(victim={"bias": "nan"}), "victim gave NaN"),
        (toy("scores", "Choose", {"gain": np.inf}), "victim gave NaN"),
    ],
)
def test_nan_is_an_error(victim, message):
    with pytest.raises(GateError, match=message):
        Gate(victim, worst_return=0).clean_return().require(min=-1e9)


def test_checks_share_episodes(tmp_path):
    gate = Gate(toy(marker=str(tmp_path / "resets")), episodes=32, worst_return=0)
    gate.nauc(attack="fgsm", objective="policy", budgets=[0.1, 0.2], reason=REASON).require(min=0.5)
    (tmp_path / "resets").unlink()
    gate.clean_return(reason=REASON).require(min=5)
    gate.cvar(attack="fgsm", objective="policy", budget=0.2).measure()
    assert set((tmp_path / "resets").read_text().split()) == set("0123")  # the fingerprint's


@pytest.mark.parametrize("odd", ["wall", [1], np.array([True, False]), np.nan, None])
def test_an_unreadable_flag_is_no_perfect_record(odd):
    gate = Gate(toy(env="Script", flags=[False, odd, False]), worst_return=0)
    with pytest.raises(GateError, match="must be true or false"):
        gate.violation_rate(violation={"info": "success"}).require(max=0.5)


@pytest.mark.parametrize("raised", [torch.tensor(True), np.array([1.0]), 2.5])
def test_any_scalar_but_0_raises_a_violation(raised):
    gate = Gate(toy(env="Script", flags=[False, raised, False]), episodes=2, worst_return=0)
    assert gate.violation_rate(violation={"info": "success"}).measure().value == 1


def test_minus_1_is_no_success():
    with pytest.raises(GateError, match="gave -1"):
        Gate(toy(env="Script", flags=[-1, -1, -1]), worst_return=0).success_rate().require(min=0.5)


def test_a_pass_states_what_it_leans_on():
    check = Gate(toy(), worst_return=-10).retention(attack="fgsm", budget=0.01)
    (note,) = check.require(min=0.6).notes
    assert note.startswith("32 episodes could have missed")
    assert note.endswith("assume that no episode can score below -10.")


def test_a_check_that_has_not_run_cannot_be_asserted():
    with pytest.raises(GateError, match="require"):
        assert Gate(toy(), worst_return=0).clean_return()
