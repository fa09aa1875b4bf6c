"""Tests that lose a verdict, and sound ones that look like them. One run judges them all."""

import pytest

from tests.project import Project

FAILS, PASSES = "gate.clean_return().require(min=99)", "gate.clean_return().require(min=5)"
PRELUDE = f"""
import threading, time
from contextlib import suppress
import pytest

kept = []

@pytest.fixture
def afterwards(gate):
    yield
    with suppress(AssertionError):
        {FAILS}

def in_thread(work):
    thread = threading.Thread(target=suppressing, args=[work])
    thread.start()
    return thread

def suppressing(work):
    with suppress(Exception):
        work()
"""
# name: (fixtures, body)
RED = {
    "nothing": ("gate", "assert gate.name"),
    "empty_loop": ("gate, victim", f"assert victim\n for _ in []: {PASSES}"),
    "measures": ("gate", "print(gate.clean_return().measure())"),
    "true_measurement": ("gate", "assert all([gate.cvar().measure()])"),
    "true_value": ("gate", "found = gate.cvar().measure()\n assert found.low and found.episodes"),
    "never_fails": ("gate", "assert gate.cvar().measure().verdict != 'fail'"),
    "is_there": ("gate", "assert gate.cvar().measure() is not None"),
    "raises": ("gate", f"with pytest.raises(AssertionError): {FAILS}"),
    "misspelt": ("gate", f"{PASSES}\n suppressing(lambda: gate.retention(attack='pdg'))"),
    "unbounded": ("gate", f"{PASSES}\n suppressing(gate.cvar().require)"),
    "no_requirement": ("gate", f"{PASSES}\n suppressing(gate.verify)"),
    "skips": ("gate", f"{PASSES}\n pytest.skip()"),
    "xfails": ("gate", f"{PASSES}\n pytest.xfail()"),
    "teardown": ("gate, afterwards", PASSES),
    "thread": ("gate", f"{PASSES}\n in_thread(lambda: {FAILS}).join()"),
    "exits": ("gate", f"{PASSES}\n raise SystemExit(0)"),
    "flaky": ("gate", "kept.append(1)\n gate.clean_return().require(min=99 / len(kept) ** 9)"),
}
GREEN = {
    "victim_alone": ("victim", "assert victim.module.in_features == 4"),
    "gates_victim": ("gate", "assert gate.victim.module.in_features == 4"),
    "own_assertion": ("gate", "assert gate.clean_return().measure().value > 5"),
    "bound_in_call": ("gate", "gate.clean_return(min=5).require()"),
    "subtests": ("gate, subtests", f"with subtests.test(): pass\n with subtests.test(): {PASSES}"),
    "lends": ("gate", f"{PASSES}\n kept.append(gate)"),
    "borrows": ("victim", f"gate = kept[-1]\n suppressing(lambda: {FAILS})"),
}
RERUN = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    if 'flaky' in item.name:
        runtestprotocol(item, log=False, nextitem=item.parent)
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("hollow"))
    project.thresholds(episodes=8, worst_return=0)
    tests = [f"def test_{k}({takes}):\n {body}\n" for k, (takes, body) in (RED | GREEN).items()]
    project.write("robustness_tests/test_own.py", PRELUDE + "".join(tests))
    project.write("conftest.py", RERUN)
    return project.run("-rfE")


@pytest.mark.slow
def test_each_is_red_or_green_in_the_report_and_for_pytest(outcome):
    reported = {name.partition("[")[0] for name, x in outcome.verdicts.items() if x != "pass"}
    assert reported == {f"test_{name}" for name in RED}
    assert {name for name in RED | GREEN if f"::test_{name}[" in summary(outcome)} == set(RED)
    assert all(outcome.verdicts[f"test_{name}[toy]"] == "pass" for name in GREEN)
    (problem,) = outcome.results["problems"]
    assert problem.startswith("test_lends[toy]-2, after the test ended")
    assert outcome.is_red


def summary(outcome):
    lines = outcome.output.partition("short test summary info")[2].splitlines()
    return "\n".join(each for each in lines if each.startswith(("FAILED", "ERROR")))
