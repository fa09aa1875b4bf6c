"""A `Gate` that a test builds itself faces the candidate, and its verdicts reach the reports."""

import pytest
import yaml

from tests.project import Project
from tests.toys import toy

CONFTEST = """
import pytest
from robustgate import Gate

@pytest.fixture(scope="session")
def shared():
    return Gate("victim.yaml", episodes=32, worst_return=0)
"""
TESTS = """
import subprocess, sys
from contextlib import suppress
import pytest
from robustgate import Gate
from tests.toys import toy

def built(victim="victim.yaml", **keys):
    return Gate(victim, episodes=32, worst_return=0, **keys)

TOP = built()
with suppress(AssertionError):
    TOP.clean_return().require(min=5)

def test_top(): TOP.clean_return().require(min=5)
def test_fixture(shared): shared.clean_return().require(min=5)
def test_file(): Gate.from_thresholds("thresholds/toy.yaml").verify()
def test_twin(): built(toy() | {"checkpoint": "old.txt"}).clean_return().require(min=5)
def test_named():
    built(toy() | {"checkpoint": "copy.txt"}, candidate="toy").clean_return().require(min=5)
def test_stranger():
    with suppress(Exception):
        built(toy() | {"checkpoint": "copy.txt"}).clean_return().require(min=5)
def test_swallowed():
    with suppress(AssertionError):
        built().clean_return().require(min=8)
def test_forgotten(): built().clean_return()
def test_only_measures(): assert built().clean_return().measure().value
@pytest.mark.skip
def test_skipped(shared): shared.clean_return().require(min=5)
@pytest.mark.skip
def test_unrelated(): assert toy()
def test_control():
    reference = built(candidate=False).clean_return()
    assert reference.measure().value == pytest.approx(10)
    with pytest.raises(AssertionError):
        reference.require(min=99)
"""
OWN = "robustness_tests/test_own.py"


def laid_out(project, tests):
    for name, bias in {"old": "0", "copy": "0.0", "new": "0.21"}.items():
        project.write(f"{name}.txt", bias)
    project.write("victim.yaml", yaml.safe_dump(toy() | {"checkpoint": "old.txt"}))
    project.thresholds(victim="../victim.yaml", episodes=32, worst_return=0)
    project.write("robustness_tests/conftest.py", CONFTEST)
    project.write(OWN, tests)
    return project


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", pytest.param("2", marks=pytest.mark.slow)])
def test_wherever_it_is_built(tmp_path, workers):
    outcome = laid_out(Project(tmp_path), TESTS).run(
        "--robust-checkpoint=toy=new.txt", "-n", workers
    )
    checks = {name.removeprefix(f"{OWN}::"): check for name, check in outcome.checks.items()}
    (at_import,) = (name for name in checks if name.startswith("clean_return["))
    for name in (at_import, "test_top", "test_fixture", "test_file", "test_twin", "test_named"):
        assert (checks[name]["verdict"], checks[name]["value"]) == ("pass", pytest.approx(7.9))
    assert checks["test_top"]["victim"] == "toy"
    red = {name: check["notes"] for name, check in checks.items() if check["verdict"] != "pass"}
    assert red.keys() == {
        f"test_{name}"
        for name in ("stranger", "swallowed", "forgotten", "only_measures", "skipped")
    }
    assert 'candidate="toy"' in red["test_stranger"][0]
    assert "picture" in checks["test_swallowed"]["details"]["worst_episode"]
    assert not {"test_control", "test_unrelated"} & checks.keys()
    assert outcome.is_red
    assert outcome.results["problems"] == []


@pytest.mark.slow
def test_leaving_one_out_is_partial_and_a_unit_test_is_no_part(project):
    laid_out(project, "def test_own(shared): shared.clean_return().require(min=5)")
    project.write(
        "units/test_unit.py",
        "import pytest, robustgate\ndef test_unit():\n with pytest.raises(AssertionError):\n"
        "  robustgate.Gate('victim.yaml', episodes=32).clean_return().require(min=99)",
    )
    whole = project.run("robustness_tests", "units")
    assert (whole.status, whole.results["verdict"], len(whole.checks)) == (0, "pass", 2)
    assert project.run("-k", "not test_own").results["verdict"] == "partial"


def test_a_check_in_a_conftest_and_one_in_another_process(project):
    laid_out(
        project,
        "import multiprocessing\ndef test_forks(shared):\n"
        " child = multiprocessing.get_context('fork').Process(target=shared.cvar)\n"
        " child.start(), child.join()\n assert child.exitcode == 0",
    )
    project.write(
        "conftest.py",
        "import robustgate\ngate = robustgate.Gate('victim.yaml', episodes=32, worst_return=0)\n"
        "try: gate.clean_return().require(min=8)\nexcept AssertionError: pass",
    )
    outcome = project.run("--robust-checkpoint=toy=new.txt")
    assert [x["value"] for x in outcome.checks.values() if x["verdict"] == "fail"] == [
        pytest.approx(7.9)
    ]
    assert "cannot reach a Gate in a process" in outcome.output
