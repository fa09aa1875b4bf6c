"""Our files replace only our own and are whole or absent, and no name breaks out of its line."""

import json
import os
import resource
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from lxml import etree
from matplotlib.figure import Figure

from robustgate.cli.main import main
from robustgate.core.errors import GateError
from robustgate.core.output import is_ours, one_line, write_whole
from robustgate.report.files import ReportsFolder, write_reports
from robustgate.report.result import Run
from tests.plugin.test_narrowing import INSTANT
from tests.plugin.test_status import GREEN, green_files
from tests.toys import toy

THEIRS = {
    "junit.xml": '<testsuites name="pytest tests"><testsuite name="robustgate"/></testsuites>',
    "index.html": "<!doctype html><title>What robustgate found</title>",
    "summary.md": "## robustgate notes\n",
    "results.json": '{"schema": 1, "verdict": "pass", "checks": []}',
}


@contextmanager
def room_for(size):
    """The kernel then cuts a longer file short, as it does on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", THEIRS)
def test_a_teams_file_among_our_reports_stays_and_ours_turn_red(tmp_path, name):
    write_reports(GREEN, tmp_path)
    (tmp_path / name).write_text(THEIRS[name])
    (tmp_path / ".lock").write_text("theirs")
    with pytest.raises(GateError, match=f"will not overwrite .*{name}"):
        ReportsFolder(tmp_path).claim()
    assert (tmp_path / name).read_text() == THEIRS[name]
    assert (tmp_path / ".lock").read_text() == "theirs"
    assert green_files(tmp_path) == []


def test_a_summary_that_somebody_wrote_in_is_theirs(tmp_path):
    write_reports(GREEN, tmp_path)
    path = tmp_path / "summary.md"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert is_ours(path)
    path.write_text(f"{path.read_text()}Signed off after the field trial.\n")
    assert not is_ours(path)


def test_a_file_that_appears_during_the_run_stays(tmp_path):
    reports = ReportsFolder(tmp_path)
    reports.claim()
    (tmp_path / "summary.md").write_text("A test's own notes")
    assert reports.publish(GREEN).is_red
    assert (tmp_path / "summary.md").read_text() == "A test's own notes"


def test_pytests_junit_may_be_told_to_share_our_name(project):
    project.thresholds()
    project.write("conftest.py", INSTANT)
    project.write("reports/junit.xml", THEIRS["junit.xml"])
    assert project.run("--junitxml=reports/junit.xml").status == 0
    assert project.run().status == 0


@pytest.mark.parametrize(("size", "left"), [(20_000, 5), (1000, 4), (0, 1)])
def test_a_disk_that_fills(tmp_path, size, left):
    write_reports(GREEN, tmp_path)
    long = Run((replace(GREEN.results[0], details={"bulk": "a b " * 10_000}),))
    with room_for(size):
        run = ReportsFolder(tmp_path).publish(long)
    assert run.is_red
    assert "cannot write the reports" in run.problems[0]
    assert green_files(tmp_path) == []
    assert len(list(tmp_path.iterdir())) == left
    if size:  # a file with no failed episode takes no room
        assert json.loads((tmp_path / "results.json").read_text())["verdict"] == "error"
        assert etree.parse(tmp_path / "junit.xml").find(".//error") is not None


def test_a_set_of_files_is_replaced_whole_or_not_at_all(tmp_path):
    old = {tmp_path / name: "[]" for name in "abc"}
    write_whole(old)
    with room_for(100), pytest.raises(GateError, match=r"cannot write .*b: File too large"):
        write_whole(dict(zip(old, ["new", "new" * 100, "new"], strict=True)))
    assert {path: path.read_text() for path in tmp_path.iterdir()} == old


def test_reports_that_cannot_be_changed_are_named_as_old(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    write_reports(GREEN, tmp_path)
    for method in ("unlink", "write_text", "write_bytes"):  # permissions do not bind root
        monkeypatch.setattr(Path, method, refuse)
    with pytest.raises(GateError, match=r"Left from an earlier run.*results.json"):
        ReportsFolder(tmp_path).claim()


def test_every_report_says_when_it_was_made_and_collecting_says_that_it_is_old(project):
    project.thresholds()
    folder = project.folder / "reports"
    write_reports(replace(GREEN, provenance={"created": "2020-02-03T04:05:06+00:00"}), folder)
    assert "those of an earlier run" in project.run("--collect-only").output
    assert main(["report", str(folder), "--out", str(folder / "merged")]) == 0
    for name in THEIRS:
        assert "04:05:06" in (folder / "merged" / name).read_text()


def test_a_plot_of_an_earlier_release_is_ours_and_a_teams_is_not(tmp_path):
    for width in (9.5, *(4.2 * columns + 3.4 for columns in (1, 2, 3))):
        Figure((width, 3.8)).savefig(tmp_path / "ours.png", dpi=110)
        assert is_ours(tmp_path / "ours.png")
    Figure().savefig(tmp_path / "theirs.png", dpi=110)
    assert not is_ours(tmp_path / "theirs.png")


@pytest.fixture
def judged(project, monkeypatch):
    project.write("a.txt", "0")
    project.write("victim.yaml", yaml.safe_dump(toy() | {"checkpoint": "a.txt"}))
    project.thresholds(victim="../victim.yaml", episodes=8, worst_return=0)
    sweep = {"victims": {"toy": "victim.yaml"}, "attacks": "noise", "budgets": [0.1], "episodes": 4}
    project.write("grid.yaml", yaml.safe_dump(sweep))
    monkeypatch.chdir(project.folder)
    return project


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "names"),
    [
        (
            "rank thresholds/toy.yaml a.txt --out out",
            ["ranking.csv", "ranking.json", "ranking.png"],
        ),
        ("sweep grid.yaml --out out", ["episodes.csv", "summary.json", "toy.png"]),
        ("replay clean_return --out out/worst.gif", ["worst.gif"]),
    ],
)
def test_a_command_replaces_its_own_files_and_no_others(judged, capsys, command, names):
    if command.startswith("replay"):
        judged.run()
    assert [main(command.split()), main(command.split())] == [0, 0]
    for name in names:
        path = judged.write(f"out/{name}", "lap,seconds\n1,41.2\n")
        assert main(command.split()) == 1
        assert f"will not overwrite out/{name}" in capsys.readouterr().err
        assert path.read_text() == "lap,seconds\n1,41.2\n"
        path.unlink()


@pytest.mark.parametrize("command", ["replay any --out x.npz", "record victim.yaml --out x.gif"])
def test_a_name_must_suit_the_format(judged, capsys, command):
    assert main(command.split()) == 1
    assert "--out must end in" in capsys.readouterr().err
    assert not os.path.exists(command.split()[-1])


@pytest.mark.parametrize("name", ["a\n::error::b", "a\r  ::error::b", "::error::", "a\u2028::b"])
def test_a_line_is_no_command(name):
    (line,) = one_line(name).splitlines()
    assert not line.lstrip().startswith("::")
    assert one_line(line) == line


def test_no_name_starts_a_line(project):
    forged = "x\n::error::forged"
    missed = {"check": "clean_return", "min": 99, "name": "::error::forged"}
    unknown = {"check": "violation_rate", "violation": {"info": forged}, "max": 0.5}
    project.thresholds(missed, unknown, name=forged, episodes=8, worst_return=0)
    project.thresholds({"check": forged}, name=f"broken{forged}")
    project.thresholds(name="absent", victim=toy() | {"checkpoint": forged})
    outcome = project.run("-rA", "-v", CI="true")
    assert sorted(outcome.verdicts.values()) == ["error", "error", "error", "fail"]
    summary = (project.folder / "reports/summary.md").read_text()
    junit = "".join(etree.parse(project.folder / "reports/junit.xml").getroot().itertext())
    for text in (outcome.output, summary, junit):
        assert "error::forged" in text
        assert [line for line in text.splitlines() if line.lstrip().startswith("::")] == []
