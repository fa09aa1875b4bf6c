"""`breaking_point`. On Track, an L-inf budget of e leaves a retention of exactly 1 - e."""

from typing import ClassVar

import numpy as np
import pytest

from robustgate import Gate, GateError
from robustgate.api.estimate import describe_work, require_showable
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds, thresholds_from
from robustgate.report.files import write_reports
from robustgate.report.reading import read_run
from robustgate.report.result import Run
from robustgate.threats.base import THREATS, Hooks, Threat
from tests.toys import REASON, toy

FAR = {"check": "violation_rate", "violation": {"info": "far"}, "max": "20%"}
LOAD = {"check": "breaking_point", "fault": "load", "range": [0, 10], "holds": FAR}
HARM = {
    "rising": lambda kg: (kg / 10, 1),
    "band": lambda kg: (0.6 if 1.5 < kg < 2.5 else 0.1, 1),
    "late": lambda kg: (0.1 * (kg > 3), 1),
    "early": lambda kg: (0.1 * (kg < 5), 1),
    "close": lambda kg: (0.1, 1) if kg < 3 else (0.6, 7 / 32 if kg < 7 else 1),
}
"""By how much an action is moved, and in what share of episodes. Beyond 0.5 it is `far`."""


class Loaded(Hooks):
    def __init__(self, offset, share):
        self.offset, self.share = offset, share

    def action(self, timestep, actions):
        is_hit = np.asarray(timestep.episodes) % 32 < 32 * self.share
        return actions + self.offset * is_hit[:, None]


class Load(Threat):
    is_fault: ClassVar[bool] = True
    unit_name: ClassVar[str] = "kg"
    harm: str = "rising"

    def reset(self, context, noise):
        if self.harm == "crash" and context.budget > 9:
            raise GateError("the physics diverged")
        return Loaded(*HARM.get(self.harm, HARM["rising"])(context.budget))


@pytest.fixture(autouse=True)
def load(monkeypatch):
    monkeypatch.setitem(THREATS, "load", Load)


def read(victim=None, episodes=None, **keys):
    sampling = {"episodes": episodes or {"min": 32, "max": 128}, "worst_return": 0}
    requirement = LOAD | keys
    if "attack" in keys:
        del requirement["fault"]
    return thresholds_from(victim or toy(length=3), sampling | {"requirements": [requirement]})


def judged(harm="rising", **keys):
    thresholds = read(**{"fault": {"name": "load", "harm": harm}} | keys)
    return Session(thresholds, "cpu").judge(thresholds.cases[0])


def climb(result):
    return {each["severity"]: each["verdict"] for each in result.details["levels"]}


@pytest.mark.parametrize(
    ("least", "verdict", "bracket"),
    [(3, "pass", (5, 5.5)), (5.1, "fail", (5, 5.1))],
)
def test_the_bracket_holds_the_true_breaking_point_of_5(least, verdict, bracket):
    result = judged(min=least)
    assert (result.verdict, result.value, result.high) == (verdict, *bracket)
    assert f"breaks between {bracket[0]} and {bracket[1]} kg" in str(result)
    assert max(climb(result)) == bracket[1]
    assert result.details["levels"][-1]["episodes"] == 32


@pytest.mark.slow
def test_an_attack_under_a_ratio_and_a_schedule():
    keys = {"attack": "fgsm", "objective": "policy", "range": [0, 1]}
    gate, holds = (
        Gate(toy(length=2), episodes=128, worst_return=0),
        {"check": "retention", "min": 0.65, "reason": REASON},
    )
    full = gate.breaking_point(**keys, holds=holds).require(min=0.2)
    half = gate.breaking_point(**keys, holds=holds, temporal="first_half").measure()
    assert 0.3 <= full.value < 0.35 < full.high <= 0.4
    assert 0.6 <= half.value < 0.7 < half.high <= 0.8
    assert half.verdict is None
    assert full.id == "breaking_point[victim-retention-fgsm-policy-full]"


def test_a_signal_under_holds():
    holds = {"check": "signal", "signal": "far", "over": "mean", "max": 0.5}
    result = judged(holds=holds, min=4)
    assert (result.verdict, result.value, result.high) == ("pass", 5, 5.5)
    assert "mean far at 5.5 kg: 1.000" in str(result)


def test_recovering_at_a_higher_severity_gains_nothing():
    result = judged("band", min=8)
    assert (result.verdict, result.value, result.high) == ("fail", 1.5, 1.6)
    assert judged("band", range=[3, 10], min=8).passed


def test_holding_throughout_leaves_the_bracket_open():
    result = judged(range=None, levels=[4, 1], min=2)
    assert (result.value, result.high, list(climb(result))) == (4, None, [0, 1, 2, 4])
    assert "held throughout the range, up to 4 kg" in str(result)


def test_a_victim_that_fails_when_clean_has_no_breaking_point():
    # The load would cancel its bias, so every level holds.
    result = judged(victim=toy(victim={"bias": -0.6}, length=3), range=[2, 10], min=4)
    assert (result.verdict, result.value) == ("fail", None)
    assert str(result).startswith("fail: Undisturbed, it raised the flag")


def test_a_level_whose_threat_did_nothing_is_not_shown():
    assert judged("late", min=6).verdict == "unreliable"
    result = judged("early", min=4)
    assert (result.verdict, result.value, result.high) == ("pass", 4, None)
    assert "held up to 4 kg, undecided at 6 kg" in str(result)


def test_a_level_that_fails_its_audit_is_not_shown():
    hiding = toy("tests.checks.test_audit:Planted", "Choose", {"fault": "detached encoder"})
    holds = {"check": "retention", "min": 0.5}
    result = judged(victim=hiding, attack="fgsm", range=[0, 0.2], holds=holds, min=0.04)
    assert (result.verdict, result.value) == ("unreliable", 0)


def test_a_close_call_is_inconclusive_unless_min_itself_fails():
    assert [judged("close", min=x).verdict for x in (4, 6, 8)] == ["inconclusive"] * 2 + ["fail"]


def test_a_close_call_above_min_costs_one_look():
    result = judged("close", range=None, levels=[4, 8], min=2)
    assert (result.verdict, result.value, result.high) == ("pass", 2, 8)
    assert [each["episodes"] for each in result.details["levels"][-2:]] == [32, 32]


def test_a_level_that_passes_after_an_undecided_one_does_not_count(monkeypatch):
    monkeypatch.setitem(HARM, "dip", lambda kg: (0.6, 7 / 32) if kg == 2 else (0.1, 1))
    result = judged("dip", range=None, levels=[2, 4], min=4)
    assert (result.verdict, result.value) == ("inconclusive", 0)


def test_an_undecided_min_is_no_failure_though_the_next_level_fails():
    result = judged("close", range=None, levels=[2, 8], min=4)
    assert (result.verdict, result.value, result.high) == ("inconclusive", 2, 8)


def test_an_error_at_any_level_is_red():
    assert judged("crash", min=2).verdict == "error"


@pytest.mark.parametrize(
    ("keys", "has_pixels", "levels"),
    [
        ({"range": [0, 60], "min": 8}, False, [4, 8, 12, 24, 36, 48, 60]),
        ({"range": [0, 60], "min": 25}, False, [12, 25, 36, 48, 60]),
        ({"range": [10, 60], "min": 10}, False, [10, 20, 30, 40, 50, 60]),
        ({"fault": "delay", "range": [0, 3], "min": 1}, False, [1, 2, 3]),
        ({"fault": "dropout", "range": [0, 1], "min": 1}, False, [0.2, 0.4, 0.6, 0.8, 1]),
        ({"attack": "pgd", "range": [0, "2/255"], "min": "1/255"}, True, [1 / 255, 2 / 255]),
        ({"attack": "learned", "range": [0, 1], "min": 0.1}, False, [0.1, 0.5, 1]),
    ],
)
def test_where_the_levels_lie(keys, has_pixels, levels):
    assert read(**keys).cases[0].requirement.severities(has_pixels) == levels


def test_validate_counts_a_training_for_each_level_and_refuses_what_cannot_be_shown():
    learned = {"name": "learned", "train_steps": 10_000}
    assert "30,000 steps" in describe_work(read(attack=learned, range=[0, 1], min=0.1))
    with pytest.raises(GateError, match=r"violation_rate with `max: 0\.01` can never pass"):
        require_showable(read(holds=FAR | {"max": "1%"}, min=2))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"min": 0}, "min: must be above 0"),
        ({"min": 11}, "min: 11 is outside"),
        ({"range": [3, 10]}, "min: 2 is outside"),
        ({"range": [10, 0]}, "range: expected the lowest and the highest"),
        ({"range": 10}, "range: expected the lowest and the highest"),
        ({"range": None}, "range: give either"),
        ({"levels": [2]}, "range: give either"),
        ({"range": None, "levels": [0]}, "levels: give at least one level above 0"),
        ({"severity": 2}, "severity: breaking_point takes its severities"),
        ({"fault": "dropout"}, "range: the severity of dropout is a share"),
        ({"fault": "delay", "min": 1.5}, "min: the severity of delay is in whole steps"),
        ({"fault": "psuh"}, "fault.name: unknown"),
        ({"holds": "retention"}, "holds: expected a check with its bound"),
        ({"holds": {"check": "retention"}}, "holds: retention needs a bound"),
        ({"holds": {"check": "nauc", "min": 0.9}}, "holds.check: unknown check at one severity"),
        ({"holds": FAR | {"fault": "bias"}}, "holds.fault: belongs beside"),
        ({"holds": FAR | {"env": {"max_steps": 1}}}, "holds.env: belongs beside"),
        ({"holds": FAR | {"severity": 1}}, "holds.severity: is set at each level"),
        ({"holds": FAR | {"max": 1}}, "holds.max: must lie strictly between"),
    ],
)
def test_bad_settings_are_refused_with_their_line(project, keys, said):
    with pytest.raises(GateError, match=rf"toy.yaml:\d+: {said}"):
        read_thresholds(project.thresholds(LOAD | {"min": 2} | keys))


def test_the_reports_say_and_draw_the_bracket(tmp_path):
    result = judged(min=3, name="Carries a load", env={"max_steps": 2})
    write_reports(Run((result,)), tmp_path)
    assert str(read_run(tmp_path).results[0]) == str(result)
    assert "(breaks between 5 and 5.5 kg)" in (tmp_path / "summary.md").read_text()
    page = (tmp_path / "index.html").read_text()
    assert "breaks between 5 and 5.5 kg; needs 3 kg" in page
