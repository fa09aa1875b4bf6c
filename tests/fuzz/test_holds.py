"""`fuzz` with `holds`: the search, its audit, the command, and what it prints to paste."""

import numpy as np
import pytest
import torch
import yaml

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.checks.fuzz.envelope import Part, Scenario
from robustgate.checks.fuzz.search import Search
from robustgate.envs.robot.commands import RangedCommand, Redrawn, _command, as_written
from robustgate.evaluation.scouting import Scout
from robustgate.stats.climbing import on_few_levels
from tests.fuzz.needle import FAULTS, HOLDS, RADIUS, needle, verdict_of
from tests.robots import stool, victim
from tests.toys import REASON, toy


def pasted(gate, result):
    """Return the printed requirement, after judging it as a team would."""
    (written,) = yaml.safe_load(result.details["requirement"])
    assert result.verdict == verdict_of(gate, **written).verdict == "fail"
    return written


@pytest.mark.slow
def test_a_thousandth_of_the_envelope_is_found_and_fails_when_pasted():
    centre = [0.3, 0.7, 0.45, 0.2]
    result = verdict_of(needle(centre=centre), faults=FAULTS, holds=HOLDS)
    written = pasted(needle(centre=centre), result)
    levels = [*(x["severity"] for x in written["fault"]["after"].values()), written["severity"]]
    assert np.linalg.norm(np.subtract(levels, centre)) < RADIUS + 0.005
    assert (result.max, result.value > 0.1, result.env_steps < 2302) == (0.1, True, True)
    assert "its gap went below 0.119" in str(result)


@pytest.mark.slow
def test_needless_parts_are_shrunk_away_and_a_second_search_is_cached(monkeypatch):
    gate = needle(centre=[0, 0.6, 0, 0])
    holds = {"check": "signal", "signal": "gap", "min": 0.3, "reason": REASON}
    result = verdict_of(gate, faults=FAULTS, holds=holds)
    written = pasted(gate, result)
    # On the grid of eighths, 0.375 is the first within 0.3 of the centre.
    assert written["fault"] == {"name": "tests.fuzz.needle:second", "kind": "action_fault"}
    assert 0.295 < written["severity"] <= 0.375
    monkeypatch.delattr(Scout, "sweep")
    assert verdict_of(gate, faults=FAULTS, holds=holds).details == result.details


@pytest.mark.slow
def test_combine_limits_the_parts():
    gate, keys = needle(centre=[0.5, 0.5, 0.5, 0]), {"faults": FAULTS, "holds": HOLDS}
    assert verdict_of(gate, **keys, combine=2, examples=128).verdict == "pass"
    assert verdict_of(gate, **keys, combine=3).verdict == "fail"


@pytest.mark.parametrize(
    ("task", "verdict", "note"),
    [
        ({}, "pass", "the fuzzer tried 32 threats"),
        ({"slope": 0, "noise": 0}, "unreliable", "nothing steered it"),
        ({"slope": 0}, "unreliable", "no more harm than random draws"),
    ],
)
def test_a_pass_needs_a_search_that_was_steered(task, verdict, note):
    faults = dict(list(FAULTS.items())[:2])
    result = verdict_of(needle(clearance=0.2, **task), faults=faults, holds=HOLDS, examples=32)
    assert (result.verdict, note in result.notes[-1]) == (verdict, True)


def test_a_failure_that_could_be_chance_among_the_suspects_is_no_alarm(monkeypatch):
    """7 of 32 against 10% has a chance of 3.6%: under 5%, and over any share of that."""
    from robustgate.checks.rates import ViolationRate

    monkeypatch.setattr(ViolationRate, "events", lambda *_: np.arange(32) < 7)
    gate = needle(sampling={"episodes": 32})
    result = verdict_of(gate, faults=FAULTS, holds=HOLDS, examples=4)
    assert (result.verdict, "could be chance" in result.notes[0]) == ("inconclusive", True)
    (written,) = yaml.safe_load(result.details["requirement"])
    assert verdict_of(gate, **written).verdict == "fail"


def dead_band(actions, severity, noise):
    return actions + (severity > 0.99) * np.eye(4)[0]


@pytest.mark.slow
def test_a_part_that_rounds_away_does_not_hide_a_weak_failure(monkeypatch):
    """At the centre, a fifth of the episodes fail, which the first look cannot confirm."""
    gate = needle(centre=[0, 0.6, 0, 0], clearance=RADIUS + 0.003, noise=0.005)
    names = (f"{__name__}:dead_band", "tests.fuzz.needle:second")
    faults = {name: {"max": 1, "kind": "action_fault"} for name in names}

    def suspects(search):
        space = search._space
        return [Scenario(tuple(Part(x, 0.6) for x in space.corruptions), space.temporal[0])]

    monkeypatch.setattr(Search, "suspects", suspects)
    result = verdict_of(gate, faults=faults, holds=HOLDS, examples=16)
    assert "dead_band" not in str(pasted(gate, result))


class Touchy(torch.nn.Module):
    """It kicks when told to go backwards and turn left, and otherwise nearly stands."""

    def forward(self, observation):
        forward, _, turn = observation[:, 3:6].T
        return (0.01 + (-forward).clamp(min=0) * turn.clamp(min=0))[:, None].repeat(1, 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_victims_own", [False, True])
def test_the_command_alone_is_searched_and_pasted_under_env(tmp_path, is_victims_own):
    ranges = {"command": [[-1, 1], [-0.5, 0.5], [-1, 1]]}
    env = stool(tmp_path, **(ranges if is_victims_own else {}))
    gate = Gate(victim(env) | {"factory": f"{__name__}:Touchy"})
    # Its targets move by half its action in 20 ms.
    holds = {"check": "signal", "signal": "action_rate", "max": 24, "reason": REASON}
    keys = {"holds": holds, "examples": 32} | ({} if is_victims_own else {"env": ranges})
    result = verdict_of(gate, **keys)
    assert pasted(gate, result)["env"] == {"command": [-1, 0, 1]}
    case = gate.fuzz(**keys)._cases(bounded=True)[0]
    rows = gate._session.judge(case, with_failures=True).failures
    assert {str(row["command"]) for row in rows} == {str([{"at": 0.0, "value": [-1.0, 0.0, 1.0]}])}
    drawn = gate._session.illustrated(result).details["worst_episode"]
    assert "not quite" not in drawn["story"]


@pytest.mark.slow
def test_a_push_is_pasted_with_its_moment_and_direction(tmp_path):
    gate = Gate(victim(stool(tmp_path, seconds=0.6)))
    holds = {"check": "signal", "signal": "speed_error", "max": 0.6, "reason": REASON}
    faults = {"push": 1.5, "payload": 0.1}
    written = pasted(gate, verdict_of(gate, faults=faults, holds=holds, examples=16))
    assert written["fault"].keys() == {"name", "at", "direction"}
    assert 0 <= written["fault"]["at"] < 0.6 and written["severity"] < 1.5


@pytest.mark.slow
def test_a_draw_with_no_key_is_pasted_as_aimed(monkeypatch):
    from robustgate.threats.base import THREATS, Draw, Hooks
    from robustgate.threats.faults.base import Fault

    class Shifting(Hooks):
        def __init__(self, shifts):
            self.shifts = shifts

        def action(self, timestep, actions):
            return actions + self.shifts[timestep.episodes]

    class Offset(Fault):
        def draws(self, context):
            return {"angle": Draw(0, 2 * np.pi, wraps=True)}

        def reset(self, context, noise):
            angles = self.drawn(context, noise)["angle"]
            circle = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles, 0 * angles])
            return Shifting(context.budget * circle)

    monkeypatch.setitem(THREATS, "offset", Offset)
    gate = needle(centre=[-0.6, 0.6, 0, 0])
    written = pasted(gate, verdict_of(gate, faults={"offset": 1}, holds=HOLDS))
    assert written["fault"] == {"name": "offset", "aim": "worst"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"holds": HOLDS}, "the envelope has no range"),
        ({"holds": HOLDS, "corruptions": {"delay": [1, 1]}}, "the envelope has no range"),
        ({"holds": {"check": "retention", "min": 0.5}}, "the envelope is empty"),
        ({"holds": HOLDS, "temporal": "sparse"}, "temporal: needs"),
        ({"holds": HOLDS, "faults": FAULTS, "max": 0.1}, "max: belongs inside `holds`"),
        ({"holds": HOLDS | {"max": None}, "faults": FAULTS}, "needs a bound"),
        ({"holds": HOLDS | {"fault": "push"}, "faults": FAULTS}, "belongs beside `holds`"),
    ],
)
def test_bad_input(keys, message):
    with pytest.raises(GateError, match=message):
        needle().fuzz(**keys).require()


@pytest.mark.slow
def test_an_attack_that_trains_is_searched_too():
    attack = {"name": "learned", "train_steps": 2000}
    check = Gate(toy(), worst_return=0).fuzz(attacks=attack, budget=0.5, examples=1)
    with pytest.raises(RequirementNotMet, match=r"(?s): fail.*name: learned"):
        check.require(min=0.9)


def test_a_schedule_is_searched_within_its_ranges():
    changes = [{"at": 0, "value": [[0, 1], 0, 0]}, {"at": [2, 4], "value": [0.5, [-1, 3], 0]}]
    ranged = RangedCommand(_command(changes), 10)
    assert ranged.at([1, 0.5, 0]).tolist() == [[0, 1, 0, 0], [3, 0.5, -1, 0]]
    assert ranged.at(ranged.milder([1, 0.5, 0], 1)).tolist() == [[0, 1, 0, 0], [3, 0.5, 0, 0]]


def test_a_redrawn_command_alternates_and_may_stand():
    ranged = RangedCommand(Redrawn(value=[[0.5, 1], 0, 0], every=[1, 3], standing=0.1), 6)
    schedule = ranged.at([0, 1, 0, 1, 1, 1])
    assert schedule[:, :2].tolist() == [[0, 1], [1, 0], [4, 1], [5, 0]]
    assert len(_command(as_written(schedule))) == 4


def test_few_levels_keep_the_ends_and_follow_the_crowd():
    values = np.concatenate([[0, 1], np.linspace(0.4, 0.41, 100)])
    snapped = on_few_levels(values, 8)
    assert len(set(snapped)) == 8 and np.abs(snapped - values).max() < 0.002
