"""Ways in which a run could be green by accident."""

import os
import signal
import time

import pytest

from robustgate.report.files import write_reports
from tests.plugin.test_status import GREEN
from tests.toys import toy

OWN = "robustness_tests/test_own.py"
CLEAN = "robustness_tests/test_clean_return.py"
MARKED = "import pytest\n@pytest.mark.robust('clean_return')\n"


def test_an_empty_thresholds_folder(project):
    outcome = project.run()
    assert outcome.is_red
    assert "holds no thresholds file" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--robust-checkpoint", "tyo=a.zip"], "Did you mean 'toy'"),
        (["--robust-checkpoint", "a.zip"], "expected NAME=PATH"),
        (["--robust-thresholds", "absent"], "no such thresholds"),
        (["--robust-device", "cuda:99"], "was asked for"),
        (["-k", "nothing_has_this_name"], "no gate test ran"),
        (["--robust-typo"], "unrecognized"),
        (["--setup-only"], "verdict: error"),
    ],
)
def test_a_bad_command_line_replaces_a_green_report(project, arguments, message):
    project.thresholds()
    write_reports(GREEN, project.folder / "reports")
    outcome = project.run(*arguments)
    assert outcome.is_red
    assert message in outcome.output


def test_one_broken_file_or_victim_leaves_the_others_their_verdicts(project):
    project.thresholds()
    project.thresholds(name="missing", victim=toy() | {"checkpoint": "absent.pt"})
    project.thresholds({"check": "nuac"}, name="typo")
    outcome = project.run()
    assert outcome.is_red
    assert outcome.verdicts == {
        "configuration[1-typo]": "error",
        "test_clean_return[missing]": "error",
        "test_clean_return[toy]": "pass",
    }
    assert outcome.output.index("typo.yaml:") < outcome.output.index("test_clean_return.py")


@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        (CLEAN, "", "no test picks up"),
        (CLEAN, f"{MARKED}def test_it(gate): pass", "never called gate.verify"),
        (CLEAN, f"{MARKED}def test_it(gate): pytest.skip()", "must not be skipped"),
        (CLEAN, f"{MARKED}@pytest.mark.skip\ndef test_it(gate): pass", "must not be skipped"),
        (OWN, "import pytest\npytest.importorskip('absent')", "was skipped"),
        (OWN, "def test_it(gate): gate.clean_return()", "checked nothing"),
        (OWN, "def test_it(gate):\n try: gate.clean_return().require(min=99)\n except: pass", "99"),
        (
            OWN,
            "import pytest\n@pytest.mark.xfail\ndef test_it(gate): gate.cvar().require(min=99)",
            "against min 99",
        ),
        (OWN, "import absent", "could not be collected"),
        ("conftest.py", "def pytest_collection_modifyitems(items): items.clear()", "hook removed"),
    ],
)
def test_a_test_that_shows_nothing(project, file, source, message):
    project.thresholds()
    project.write(file, source)
    (project.folder / "robustness_tests/test_other_checks.py").unlink()
    outcome = project.run()
    assert outcome.is_red
    assert message in outcome.output


@pytest.mark.slow
def test_a_dead_worker(project):
    project.thresholds()
    project.thresholds(name="fatal", victim=toy(fault="die"))
    outcome = project.run("-n", "2")
    assert outcome.is_red
    assert outcome.verdicts["test_clean_return[fatal]"] == "error"
    assert any("died" in problem for problem in outcome.results["problems"])


@pytest.mark.slow
def test_a_numpy_scalar_in_a_report_under_xdist(project):
    project.thresholds()
    project.write(
        OWN,
        "import numpy\ndef test_it(gate, record_property):\n"
        "    record_property('x', numpy.float32(1))\n    assert False\n",
    )
    assert project.run("-n", "1").is_red


@pytest.mark.parametrize(
    ("how", "problem"), [(signal.SIGINT, "interrupted"), (signal.SIGKILL, "did not finish")]
)
def test_a_run_that_is_stopped_midway(project, how, problem):
    project.thresholds(victim=toy(fault="hang", marker=str(project.folder / "resets")))
    write_reports(GREEN, project.folder / "reports")
    process = project.start()
    while process.is_alive() and not (project.folder / "resets.hanging").exists():
        time.sleep(0.05)
    os.kill(process.pid, how)
    outcome = project.finish(process)
    assert outcome.is_red
    assert problem in " ".join(outcome.results["problems"])
    assert problem in (project.folder / "reports/junit.xml").read_text()
