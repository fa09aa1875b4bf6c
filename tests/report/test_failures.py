"""`failures.jsonl`, and what the page says of a blow."""

import base64
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.checks.wording import whence
from robustgate.cli.main import main
from robustgate.core.errors import GateError
from robustgate.evaluation import failures
from robustgate.report.failures import for_others, with_failures
from robustgate.report.felling import felling_charts
from robustgate.report.files import ReportsFolder, write_reports
from robustgate.report.html import as_svg
from robustgate.report.reading import read_run
from robustgate.report.result import Result, Run
from robustgate.stats.directions import mildest_by_direction
from tests.bodies import MASS, STEP, body
from tests.project import ROOT
from tests.test_docs import blocks
from tests.toys import toy

FALLS = {"check": "violation_rate", "violation": "terminated", "max": 0.9, "reason": "a test"}
SHOVED = FALLS | {"fault": "push", "severity": 1}
DRIFTING = body(action=0.0, speed=0.5, limit=1.2)
"""A shove of 1 m/s takes it over its limit if the direction's cosine is above 0.19."""


def judged(project, requirement, victim, episodes=8):
    thresholds = read_thresholds(project.thresholds(requirement, victim=victim, episodes=episodes))
    return Session(thresholds, "cpu").judge(thresholds.cases[0], with_failures=True)


def rows_in(folder):
    return [json.loads(line) for line in (folder / "failures.jsonl").read_text().splitlines()]


def test_a_passed_requirement_lists_each_fall_with_the_state_before_its_push(project):
    result = judged(project, SHOVED, DRIFTING, 16)
    assert result.passed
    assert len(result.failures) == result.details["events"] > 0
    for row in result.failures:
        angle, (push,) = math.radians(row["draws"]["push.direction"]), row["pushes"]
        assert math.cos(angle) > 0.19
        assert push["velocity"] == pytest.approx([math.cos(angle), math.sin(angle), 0])
        assert row["blow"]["towards"] == pytest.approx(math.degrees(angle))
        assert row["threat"] == {"fault": "push", "severity": 1, "temporal": "full"}
        assert row["state"]["step"] == push["step"] == row["onset_step"] == row["failed_step"] - 1
        assert row["state"]["qvel"] == pytest.approx([0.5, 0])
        assert row["state"]["qpos"] == pytest.approx([0.5 * row["onset_seconds"], 0])
        assert row["start"]["qpos"] == [0, 0]


def test_without_a_blow_the_state_leads_the_failure(project):
    pulled = FALLS | {"fault": {"name": "force", "direction": "y"}, "severity": 1}
    row = judged(project, pulled, body(action=0.0, steps=120, limit=0.995), 2).failures[0]
    assert row["failed_seconds"] == pytest.approx(MASS * 1.0)
    assert row["state"]["seconds"] == pytest.approx(0.5)
    assert row["state"]["qvel"] == pytest.approx([0, 0.5 / MASS])
    assert row["forces"] == [{"step": 0, "body": 1, "xfrc_applied": [0, 1, 0, 0, 0, 0]}]


def test_a_planar_body_is_shoved_along_its_plane_whatever_was_drawn(project):
    rows = judged(project, SHOVED, body("planar", action=0.0, limit=3)).failures
    ways = {(row["blow"]["towards"], round(row["pushes"][0]["velocity"][0])) for row in rows}
    assert ways == {(0, 1), (180, -1)}


def test_a_task_without_mujoco_has_the_step_and_no_state(project):
    far = FALLS | {"violation": {"info": "far"}}
    rows = judged(project, far, toy(victim={"bias": 1})).failures
    assert len(rows) == 8
    assert {(x["failed_step"], x["state"], x["terminated"]) for x in rows} == {(1, None, False)}
    rows = judged(project, {"check": "success_rate", "min": 0.5}, toy(victim={"bias": 1})).failures
    assert [(row["threat"], row["failed_step"]) for row in rows] == [({}, 10)] * 8


def test_a_low_return_is_no_failed_episode(project):
    result = judged(project, {"check": "clean_return", "min": 9}, toy(victim={"bias": 1}))
    assert (result.verdict, result.failures) == ("fail", [])


@pytest.mark.slow
def test_every_level_of_a_breaking_point_has_its_rows(project):
    levels = {"check": "breaking_point", "fault": "push", "levels": [0.5, 1, 3], "min": 0.5}
    result = judged(project, levels | {"holds": FALLS}, DRIFTING, 32)
    assert {1, 3} <= {row["threat"]["severity"] for row in result.failures}
    assert min(row["threat"]["severity"] for row in result.failures) > 0.7


def test_an_episode_that_goes_otherwise_alone_is_played_among_its_block(project, monkeypatch):
    def roll_out(environment, controller, seeds, *arguments, **keywords):
        records = original(environment, controller, seeds, *arguments, **keywords)
        sizes.append(len(seeds))
        records[0].steps += len(seeds) < 8
        return records

    original, sizes = failures.roll_out, []
    expected = judged(project, SHOVED, DRIFTING).failures
    monkeypatch.setattr(failures, "roll_out", roll_out)
    assert judged(project, SHOVED, DRIFTING).failures == expected
    assert sizes == [len(expected), 8]


def test_a_row_has_no_secret_and_no_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault = {"name": f"{tmp_path.parent}/own.py:wind", "kwargs": {"token": "hunter2hunter2"}}
    assert for_others({"seed": 1, "threat": {"fault": fault}}) == {
        "seed": 1,
        "threat": {"fault": {"name": "../own.py:wind", "kwargs": {"token": "***"}}},
    }


def stored(folder):
    rows = [{"state": {"qpos": [0.123456789]}, "threat": {}, "seed": 3}]
    provenance = {"device": "cpu", "failures": 1}
    result = Result("a", "v", "test", "fail", provenance=provenance, failures=rows)
    write_reports(Run((result,)), folder)
    return result


def test_rows_stay_out_of_results_json_and_end_with_their_run(tmp_path):
    result = stored(tmp_path)
    assert "123456789" not in (tmp_path / "results.json").read_text()
    assert with_failures(read_run(tmp_path), tmp_path).results == (result,)
    reports = ReportsFolder(tmp_path)
    reports.claim()
    reports.release()
    assert rows_in(tmp_path) == []


@pytest.mark.parametrize("text", ["", "{", "[1]\n", '{"id": "b", "victim": "v"}\n'])
def test_a_merge_names_a_file_that_lacks_its_rows(tmp_path, text):
    stored(tmp_path)
    (tmp_path / "failures.jsonl").write_text(text)
    assert "missing, damaged" in with_failures(read_run(tmp_path), tmp_path).notes[0]


def test_a_teams_own_failures_are_not_overwritten(tmp_path):
    (tmp_path / "failures.jsonl").write_text(theirs := '{"id": "ticket-7", "seed": 1}\n')
    with pytest.raises(GateError, match=r"will not overwrite .*failures\.jsonl"):
        ReportsFolder(tmp_path).claim()
    assert (tmp_path / "failures.jsonl").read_text() == theirs


@pytest.mark.parametrize(
    ("towards", "facing", "side"),
    [(180, 0, "ahead"), (270, 0, "its left"), (0, 90, "its left"), (90, None, "the world's -y")],
)
def test_a_blow_comes_from_the_side_opposite_its_direction(towards, facing, side):
    assert whence(towards, facing).startswith(f"from {side} ")


def test_the_mildest_blow_of_each_sector_is_kept():
    assert mildest_by_direction([(358, 2), (3, 1), (5, 3), (90, 4)]) == [(3, 1), (90, 4)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_an_aim_gives_its_rows_and_its_chart(project):
    aimed = FALLS | {"fault": {"name": "push", "aim": "worst"}, "severity": 1}
    result = judged(project, aimed, DRIFTING)
    aim = result.details["aim"]
    assert {row["threat"]["fault"] for row in result.failures} == {"push"}
    assert {row["threat"]["severity"] for row in result.failures} == {aim["severities"]["push"]}
    ways, levels = np.array(aim["felled"]["push"]).T
    assert (np.abs(0.5 + levels * np.exp(1j * np.radians(ways))) > 1.2).all()
    svg = as_svg(list(felling_charts(result))).decode()
    assert "upper bound" in svg
    assert f"Smallest: {levels.min():g} m/s" in svg


@pytest.mark.slow
def test_the_rows_are_the_same_however_the_gate_ran(project, monkeypatch):
    own = SHOVED | {"env": {"kwargs": {"speed": 0.6, "limit": 1.2}}}
    project.thresholds(SHOVED, own, victim=DRIFTING | {"self_contained": True}, episodes=16)
    project.run()
    first = rows_in(project.folder / "reports")
    assert {"env" in row for row in first} == {True, False}
    for options in ([], ["-n2", "--robust-no-cache"]):
        project.run(*options)
        assert rows_in(project.folder / "reports") == first
    for shard in "12":
        project.run(f"--robust-shard={shard}/2", f"--robust-reports={shard}")
    monkeypatch.chdir(project.folder)
    main(["report", "2", "1", "--out", "merged"])
    assert rows_in(project.folder / "merged") == first


@pytest.mark.slow
def test_an_inconclusive_fall_is_filmed_and_falls_again_in_the_manuals_loop(project):
    (project.folder / "fixtures").symlink_to(ROOT / "fixtures")
    shoved = FALLS | {"fault": "push", "severity": 2.5, "max": 0.4}
    tilted = {"check": "signal", "signal": "tilt", "max": 30, "quantile": 0.5}
    victim = "../fixtures/quadruped/victim.yaml"
    project.thresholds(shoved, victim=victim, episodes=8)
    (check,) = project.run().results["checks"]
    episode, rows = check["details"]["worst_episode"], rows_in(project.folder / "reports")
    (row,) = (row for row in rows if row["seed"] == episode["seed"])
    assert check["verdict"] == "inconclusive"
    assert base64.b64decode(episode["video"])
    assert f"The push of 2.5 m/s came at {row['onset_seconds']:.2f} s from " in episode["story"]

    (loop,) = blocks("docs/reports.md", "python")
    loop += "        print(row['seed'], row['failed_seconds'], seconds_until_fall(row, 'start'))\n"
    loop += "import sys; assert 'robustgate' not in sys.modules\n"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = subprocess.check_output(
        [sys.executable, "-c", loop], cwd=project.folder, env=variables
    )
    _, ours, theirs = np.loadtxt(printed.splitlines()).T
    assert len(ours) == 2 * len(rows) > 0
    assert theirs == pytest.approx(ours, abs=2 * STEP)

    crossed = judged(project, tilted | {"fault": "push", "severity": 2.5}, victim).failures
    later = {row["seed"]: row["failed_step"] for row in crossed}
    assert all(row["onset_step"] < later[row["seed"]] < row["failed_step"] for row in rows)
