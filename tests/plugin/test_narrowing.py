"""What a run leaves out."""

import shutil

import pytest

CLEAN, OWN = "robustness_tests/test_clean_return.py", "robustness_tests/own/test_own.py"
# Stands in for the episodes, which have no say in what is selected.
INSTANT = """
from dataclasses import replace
from types import SimpleNamespace
import sys
from robustgate.report.result import blank_result

class Session:
    def __init__(self, thresholds, *_, **__):
        self.thresholds = thresholds

    def begin_test(self, **_):
        pass

    def note_foreign_code(self):
        pass

    def judge(self, case, lent, **_):
        return replace(blank_result(self.thresholds.name, case), verdict="pass")

sys.modules["robustgate.api.session"] = SimpleNamespace(Session=Session)
"""
CHECK = "gate.cvar().require(min=1)"
TESTS = f"def test_a(gate): {CHECK}\nclass TestB:\n def test_b(self, gate): {CHECK}\n"


@pytest.fixture
def gated(project):
    project.thresholds()
    project.thresholds(name="other")
    project.write(OWN, TESTS)
    project.write("conftest.py", INSTANT)
    return project


def says(project, verdict):
    texts = [(project.folder / "reports" / x).read_text() for x in ("summary.md", "index.html")]
    return all(f"verdict: {verdict}" in each for each in texts)


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ([CLEAN], {}),
        (["robustness_tests/own"], {}),
        (["--ignore-glob=*/own"], {}),
        ([], {"PYTEST_ADDOPTS": f"--ignore={CLEAN}"}),
        (["--robust-thresholds=thresholds/toy.yaml"], {}),
        (["-o", "robust_thresholds=thresholds/toy.yaml"], {}),
        (["-o", "python_functions=test_clean test_b"], {}),
    ],
)
def test_a_narrowed_run_is_partial(gated, arguments, variables):
    outcome = gated.run(*arguments, "--junitxml=own.xml", **variables)
    assert (outcome.status, outcome.results["verdict"]) == (0, "partial"), outcome.output
    assert says(gated, "partial")
    for name in ("own.xml", "reports/junit.xml"):
        assert "clears no release" in (gated.folder / name).read_text()


def test_a_node_id_passes_over_a_class(gated):
    files = [f"robustness_tests/{x.name}" for x in gated.folder.glob("robustness_tests/test_*.py")]
    assert gated.run(*files, OWN).results["verdict"] == "pass"
    assert gated.run(*files, f"{OWN}::test_a").results["verdict"] == "partial"


def test_the_last_failed_alone_are_partial(gated):
    gated.write(OWN, f"def test_a(gate): assert 0\ndef test_b(gate): {CHECK}")
    stopped = gated.run("-x")
    assert stopped.is_red
    assert stopped.results["partial"]
    gated.write(OWN, f"def test_a(gate): {CHECK}\ndef test_b(gate): {CHECK}")
    outcome = gated.run("--lf")
    assert (outcome.status, outcome.results["verdict"]) == (0, "partial")


@pytest.mark.parametrize(
    ("ini", "conftest", "verdict"),
    [
        ("addopts = -k 'not clean'", "", "error"),
        ("addopts = --robust-thresholds thresholds/toy.yaml", "", "error"),
        ("addopts = --collect-only", "", "error"),
        ("", f"collect_ignore = ['{CLEAN}']", "error"),
        ("", f"collect_ignore = ['{OWN}']", "partial"),
        ("robust_thresholds = thresholds/toy.yaml", "collect_ignore = ['notebooks']", "pass"),
    ],
)
def test_standing_settings(gated, ini, conftest, verdict):
    (gated.folder / "robustness_tests/test_other_checks.py").unlink()
    gated.write("pytest.ini", f"[pytest]\n{ini}\n")
    gated.write("conftest.py", INSTANT + conftest)
    outcome = gated.run("--ignore=notebooks")
    assert (outcome.status != 0, outcome.results["verdict"]) == (verdict == "error", verdict)


def test_a_gate_in_a_folder_of_another_name(gated):
    shutil.move(gated.folder / "robustness_tests", gated.folder / "robustness_tests_2")
    assert gated.run("robustness_tests_2").results["verdict"] == "pass"
    assert gated.run("robustness_tests_2", "--ignore-glob=*own").results["verdict"] == "partial"
