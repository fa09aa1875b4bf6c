"""Whole pytest runs that should end well, and what they report."""

import hashlib
import shlex
from collections import Counter

import jsonschema
import pytest
from lxml import etree

from robustgate.api.schema import results_schema
from robustgate.report.reading import read_run
from tests.toys import toy

GRID = {
    "check": "nauc",
    "attack": "pgd",
    "objective": ["policy", "value"],
    "temporal": ["full", "first_half", "random"],
    "budgets": [0.1, 0.2],
    "min": 0.6,
}
MISSED = {"check": "retention", "attack": "pgd", "objective": "policy", "budget": 0.5, "min": 0.9}


def numbers(outcome):
    keys = ("value", "low", "high", "episodes", "env_steps")
    return {name: [check[key] for key in keys] for name, check in outcome.checks.items()}


def test_a_green_run_and_its_report(project):
    weights = project.write("thresholds/bias.txt", "0")
    project.thresholds(GRID | {"objective": "policy"}, victim=toy() | {"checkpoint": "bias.txt"})
    outcome = project.run("--robust-device", "cpu")
    assert (outcome.status, outcome.results["verdict"], outcome.results["schema"]) == (0, "pass", 1)
    jsonschema.validate(outcome.results, results_schema())
    check = outcome.checks["test_nauc[toy-pgd-policy-first_half]"]
    assert check["value"] == pytest.approx(0.95, abs=1e-5)
    assert (check["victim"], check["check"], check["min"]) == ("toy", "nauc", 0.6)
    assert check["params"]["temporal"] == "first_half"
    assert check["details"]["attacked_share"] == 0.5
    provenance = check["provenance"]
    assert provenance["sha256"]["checkpoint"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    assert (provenance["device"], provenance["seed"]) == ("cpu", 0)
    assert "torch" in outcome.results["provenance"]["versions"]
    assert "verdict: pass (3 pass)" in outcome.output


def test_workers_and_selection_change_no_number_and_repeat_no_episode(project):
    resets = project.folder / "resets.log"
    project.thresholds(GRID, victim=toy("Valued", marker=str(resets)), episodes=41)
    alone = project.run("-n", "0")
    episodes = Counter(resets.read_text().split())["40"]
    resets.unlink()
    assert numbers(project.run("-n", "2", "--robust-no-cache")) == numbers(alone)
    assert Counter(resets.read_text().split())["40"] == episodes == 15
    selected = project.run("-k", "value and random", "--robust-no-cache")
    assert len(selected.checks) == 1
    assert numbers(selected).items() <= numbers(alone).items()
    assert (selected.status, selected.results["verdict"]) == (0, "partial")
    assert "partial run" in selected.output


def test_a_failure_ends_with_the_command_that_reruns_it(project):
    project.thresholds(MISSED, {"check": "clean_return", "min": 5})
    outcome = project.run()
    assert outcome.is_red
    failure = etree.parse(project.folder / "reports/junit.xml").find(".//failure")
    first, second, *_, last = failure.text.splitlines()
    assert first.startswith("fail: ") and "it kept 50%" in first
    assert second.startswith("retention 0.500 [")
    assert first == failure.get("message")
    again = project.run(*shlex.split(last.removeprefix("Rerun: pytest ")))
    assert (again.status, again.results) == (1, outcome.results) and last in outcome.output
    (rerun,) = read_run(project.folder / "reports/rerun").results
    assert (rerun.id, rerun.verdict) == ("test_retention[toy-pgd-policy-full-0.5]", "fail")


def test_only_the_release_gate_clears_a_project_that_has_one(project):
    project.thresholds()
    project.thresholds(name="release/toy")
    quick = project.run()
    (debt,) = quick.results["owed"]
    assert "--robust-thresholds thresholds/release" in debt and quick.output.count(debt) == 1
    assert quick.status == 0 and "Not cleared yet" in quick.output
    assert read_run(project.folder / "reports").owed == (debt,)
    assert "May ship" in project.run("--robust-thresholds", "thresholds/release").output


def test_junit_validates_whatever_the_verdicts(project, external):
    project.thresholds(MISSED, {"check": "clean_return", "min": 5})
    project.thresholds(name="broken", victim=toy("absent"))
    schema = etree.XMLSchema(etree.parse(external / "junit/junit-10.xsd"))
    for arguments, counts in [((), ["3", "1", "1"]), (("-k", "toy and clean"), ["2", "0", "0"])]:
        project.run(*arguments)
        report = etree.parse(project.folder / "reports/junit.xml")
        schema.assertValid(report)
        assert [report.getroot().get(key) for key in ("tests", "failures", "errors")] == counts


def test_a_candidate_replaces_the_files_checkpoint(project):
    project.write("thresholds/bias.txt", "0")
    project.write("candidate.txt", "0.9")
    project.thresholds(victim=toy() | {"checkpoint": "bias.txt"})
    outcome = project.run("--robust-checkpoint", "toy=candidate.txt")
    assert outcome.is_red
    assert outcome.checks["test_clean_return[toy]"]["value"] == pytest.approx(1, abs=1e-4)


def test_a_teams_own_test_is_reported(project):
    project.thresholds()
    project.write(
        "robustness_tests/test_own.py",
        "def test_own(gate, victim):\n"
        "    assert victim.module.in_features == 4\n"
        "    gate.retention(attack='fgsm', budget=0.1).require(min=0.6)\n",
    )
    outcome = project.run()
    assert outcome.status == 0
    assert outcome.checks["test_own[toy]"]["value"] == pytest.approx(0.9, abs=1e-5)


def test_an_unrelated_run_writes_no_reports(project):
    project.write("robustness_tests_not/test_a.py", "def test_a():\n    assert 1 + 1 == 2\n")
    outcome = project.run("robustness_tests_not")
    assert (outcome.status, outcome.results) == (0, None)
