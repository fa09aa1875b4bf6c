"""The exit status and the reports agree, and no green report outlives a run."""

import subprocess
import sys

import pytest
from PIL import Image

from robustgate.core.errors import GateError
from robustgate.report.files import LOCK_FILE, ReportsFolder, write_reports
from robustgate.report.result import Result, Run
from tests.plugin.test_narrowing import INSTANT

GREEN = Run((Result("cvar[toy]", "toy", "cvar", "pass"),))
IMPORTS = "import atexit, ctypes, os, sys, pytest\n"


@pytest.fixture
def gated(project):
    project.thresholds()
    project.write("conftest.py", INSTANT)
    write_reports(GREEN, project.folder / "reports")
    return project


def green_files(folder):
    signs = (
        "verdict: pass",
        '"verdict": "pass",\n "partial"',
        'failures="0" errors="0">\n  <testsuite',
    )
    files = (each for each in folder.iterdir() if each.is_file())
    return [each.name for each in files if any(x in each.read_text() for x in signs)]


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        ("os._exit(0)", []),
        ("ctypes.CDLL(None).exit(0)", []),
        ("pytest.exit('done', returncode=0)", []),
        ("pytest.exit('done', returncode=0)", ["-n1"]),
    ],
)
def test_the_process_is_ended_with_status_zero(gated, ending, arguments):
    gated.write("robustness_tests/test_a.py", f"{IMPORTS}def test_it(): {ending}")
    outcome = gated.run("--junitxml=own.xml", *arguments)
    assert outcome.is_red
    assert outcome.status > 0
    assert "INTERNALERROR" not in outcome.output
    assert "<error" in (gated.folder / "own.xml").read_text()


@pytest.mark.parametrize(
    ("verdict", "conftest"),
    [
        ("pass", "sys.exit(0)"),
        ("pass", "def pytest_sessionstart(): pytest.exit('', returncode=0)"),
        ("pass", "def pytest_unconfigure(): sys.exit(0)"),
        ("pass", "LATE = 5"),
        ("fail", "LATE = 0"),
    ],
)
def test_a_hook_has_its_own_idea_of_the_status(gated, verdict, conftest):
    late = (
        "\n@pytest.hookimpl(wrapper=True, tryfirst=True)\ndef pytest_sessionfinish(session):\n"
        " yield\n session.exitstatus = globals().get('LATE', session.exitstatus)\n"
    )
    gated.write("conftest.py", IMPORTS + INSTANT.replace("pass", verdict) + conftest + late)
    assert gated.run().is_red
    assert green_files(gated.folder / "reports") == []


def test_an_exit_handler_cannot_clear_a_red_run(project, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    project.write("conftest.py", f"{IMPORTS}atexit.register(os._exit, 0)")
    command = [sys.executable, "-m", "pytest", "robustness_tests"]
    assert subprocess.run(command, cwd=project.folder, capture_output=True).returncode == 1


def test_a_second_run_in_the_folder_is_refused(gated):
    first = ReportsFolder(gated.folder / "reports")
    first.claim()
    outcome = gated.run()
    assert outcome.is_red
    assert "another run" in outcome.output
    first.release()
    assert gated.run().status == 0


@pytest.mark.parametrize("obstacle", ["junit.xml", "results.json", LOCK_FILE])
def test_a_folder_that_cannot_be_written_keeps_nothing_green(tmp_path, obstacle):
    write_reports(GREEN, tmp_path)
    assert len(green_files(tmp_path)) == 4
    (tmp_path / obstacle).unlink(missing_ok=True)
    (tmp_path / obstacle).mkdir()
    with pytest.raises(GateError, match="cannot write the reports"):
        ReportsFolder(tmp_path).claim()
    assert green_files(tmp_path) == []


def test_replays_go_with_the_run_that_they_show(tmp_path):
    write_reports(GREEN, tmp_path)
    for name in ("cvar_toy.gif", "test_older_toy.gif", "kept.gif"):
        Image.new("RGB", (576, 208)).save(tmp_path / name, duration=80, loop=0)
    Image.new("RGB", (64, 64)).save(tmp_path / "test_flight.gif", duration=80, loop=0)
    ReportsFolder(tmp_path).claim()
    assert {path.name for path in tmp_path.glob("*.gif")} == {"kept.gif", "test_flight.gif"}
