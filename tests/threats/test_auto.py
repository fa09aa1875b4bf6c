"""The ensemble, and training as a part of a pytest run."""

import json
import os
import signal
import time

import pytest
import yaml

from robustgate import Gate, RequirementNotMet
from robustgate.cli.main import main
from robustgate.evaluation.playing import RunnerLab
from robustgate.threats import learned
from tests.swing import swing
from tests.toys import REASON, toy

LEARNED = {"name": "learned", "train_steps": 4000}


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(learned, "DEFAULT_STEPS", 4000)


def test_it_is_its_worst_member_and_names_it():
    gate = Gate(swing(), episodes=32, worst_return=0)
    assert gate.retention(attack="pgd", budget=0.1, reason=REASON).require(min=0.8).value > 0.9
    alone, auto = (gate.retention(attack=x, budget=0.1).measure() for x in ("learned", "auto"))
    assert (auto.value, auto.details["worst_objective"]) == (alone.value, "learned")
    assert list(auto.details["objectives"]) == [
        "noise",
        "pgd on policy",
        "persistent on policy",
        "learned",
    ]
    with pytest.raises(
        RequirementNotMet, match=r": fail .*worst under learned|worst under learned.*fail"
    ):
        gate.retention(attack="auto", budget=0.1).require(min=0.9)


def test_a_cheap_failure_trains_nothing(monkeypatch):
    monkeypatch.setattr(RunnerLab, "fit", None)
    with pytest.raises(
        RequirementNotMet,
        match=r"(?s)failed under \w+ on policy.*more harm: learned",
    ):
        Gate(toy(), worst_return=0).retention(attack="auto", budget=0.5).require(min=0.7)


def test_square_joins_where_gradients_are_hidden():
    gate = Gate(swing("tests.threats.test_learned:Rounding"), episodes=32, worst_return=0)
    result = gate.retention(attack="auto", budget=0.1, reason=REASON).require(min=0.3)
    assert {"square on policy", "pgd on policy"} < result.details["objectives"].keys()
    assert result.value < 0.8


def numbers(outcome):
    checks = outcome.results["checks"]
    assert outcome.results["verdict"] == "pass", outcome.output
    return [(x["id"], x["value"], x["low"], x["details"]["training"]) for x in checks]


CONFTEST = """\
import os, time
from robustgate.threats.learned import Learned
fit = Learned.fit

def noting(attack, context, lab):
    done = len(context.prepared.get("curve", ()))
    with open("rounds.log", "a") as log:
        print(done, file=log)
    while done == 5 and os.path.exists("hold.log"):
        time.sleep(0.1)
    return fit(attack, context, lab)

Learned.fit = noting
"""


def test_workers_the_cache_and_a_kill_change_no_number_and_repeat_no_round(project):
    threat = {"attack": LEARNED, "budget": 0.1, "reason": REASON}
    checks = [
        {"check": "retention", **threat, "min": 0.3},
        {"check": "cvar", **threat, "min": 1, "alpha": 1},
    ]
    project.thresholds(*checks, victim=swing(), episodes=32, worst_return=0)
    project.write("conftest.py", CONFTEST)
    log, everything = project.write("rounds.log", ""), list(map(str, range(11)))

    def rounds():
        done = log.read_text().split()
        log.write_text("")
        return done

    shared = project.run("-n", "2", "--robust-no-cache")
    assert rounds() == everything
    assert "only greedy" not in shared.output
    assert "Training the adversary" in (project.folder / "reports/index.html").read_text()
    hold, process = project.write("hold.log", ""), project.start()
    while "5" not in log.read_text():
        assert process.is_alive()
        time.sleep(0.1)
    os.kill(process.pid, signal.SIGKILL)
    project.finish(process)
    hold.unlink()
    assert numbers(project.run()) == numbers(shared)
    assert rounds() == everything[:6] + everything[5:]
    assert (numbers(project.run()), rounds()) == (numbers(shared), [])
    for entry in project.folder.glob(".robustgate_cache/*.json"):
        if "its steps ran out" in (text := entry.read_text()):
            entry.write_text(text.replace('"director": "', '"director": "AAAA'))
    assert (numbers(project.run()), rounds()) == (numbers(shared), ["10"])


def test_a_run_on_greedy_attacks_alone_says_so_once(project):
    greedy = {"check": "retention", "attack": ["pgd", "fgsm", "noise"], "budget": 0.1, "min": 0.6}
    project.thresholds(greedy)
    outcome = project.run()
    assert outcome.output.count("only greedy attacks") == len(outcome.results["notes"]) == 1
    project.thresholds(greedy | {"attack": "noise"})
    assert "only greedy" not in project.run().output


def test_a_sweep_has_a_curve_for_each_member(tmp_path):
    grid = {"victims": {"swing": swing()}, "attacks": "auto", "budgets": [0.1], "episodes": 4}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid))
    assert main(["sweep", str(tmp_path / "grid.yaml"), "--out", str(tmp_path / "out")]) == 0
    rows = json.loads((tmp_path / "out/summary.json").read_text())
    kept = {row["attack"]: row["retention"] for row in rows if row["budget"]}
    assert kept["learned"] < 0.8 < 0.9 < kept["pgd"] < kept["noise"]
