"""A baseline counts only for the task, code and attack that made it."""

import json
import shutil

import pytest
import yaml

from robustgate import Gate
from tests.project import Project
from tests.toys import Track, toy

TASK = '''\
import os
from pathlib import Path
from tests.toys import Track, linear

class Bonus(Track):
    """Pays a bonus that random actions never earn."""

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self.streak = getattr(self, "streak", 0) * (self.steps > 1) + (reward > 0.9)
        bonus = float(Path(__file__).with_name("bonus.txt").read_text())
        rare = 0 if self.np_random.random() < 1e-9 else 0
        return seen, reward + rare + bonus * (self.streak == 10), *rest

def load(checkpoint):
    return linear(checkpoint)

def total(episode):
    return episode.total_reward
'''
VICTIM = {"format": "../task.py:load", "checkpoint": "../bias.txt", "env": "../task.py:Bonus"}
MEASURED = {"metric": "../task.py:total"}
AGAINST = {
    "check": "no_regression",
    "baseline": "../released/results.json",
    "metric": "clean_return",
    "score": MEASURED["metric"],
    "margin": 2,
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("released"))
    for name, text in {"task.py": TASK, "bonus.txt": "1", "bias.txt": "0.01"}.items():
        project.write(name, text)
    project.thresholds(
        {"check": "clean_return", "min": 5, **MEASURED}, victim=VICTIM, episodes=64, worst_metric=0
    )
    assert project.run("--robust-reports=released").status == 0
    project.thresholds(AGAINST, victim=VICTIM, episodes=64, worst_metric=0)
    return project.folder


@pytest.fixture
def moved(released, project):
    shutil.copytree(released, project.folder, dirs_exist_ok=True)
    return project


@pytest.mark.slow
def test_it_serves_in_another_folder_with_a_new_comment_and_a_new_factory(moved):
    edited = TASK.replace("linear(checkpoint)", "linear(checkpoint, 1.001)  # retuned")
    moved.write("task.py", edited.replace("Pays a", "Gives a"))
    assert moved.run().results["verdict"] == "pass"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("bonus.txt", "5", "the reward at step 9 differs"),
        ("task.py", TASK.replace("rare = 0 if", "rare = 9 if"), "the code of"),
        ("task.py", TASK.replace("episode.total", "2 * episode.total"), "your own attack, defense"),
    ],
)
def test_it_is_refused_after_a_change_that_could_flatter_the_candidate(moved, name, text, cause):
    moved.write(name, text)
    outcome = moved.run()
    assert outcome.is_red and cause in outcome.output


def test_one_with_no_fingerprint_serves_with_a_note(moved):
    path = moved.folder / "released/results.json"
    stored = json.loads(path.read_text())
    del stored["fingerprints"], stored["checks"][0]["provenance"]["fingerprint"]
    del stored["checks"][0]["provenance"]["victim"]["env"]["deterministic"]
    path.write_text(json.dumps(stored))
    outcome = moved.run()
    assert outcome.results["verdict"] == "pass" and "has no fingerprint" in outcome.output


class Echo(Track):
    """Shows the last action as its last feature, so each victim has deviations of its own."""

    def step(self, action):
        seen, *rest = super().step(action)
        seen[3] = 10 * action[0]
        return seen, *rest


@pytest.mark.parametrize("is_stored", [False, True])
def test_both_sides_face_the_baselines_deviations(project, is_stored):
    def victim(gain):
        return toy(victim={"gain": gain}) | {"env": f"{__name__}:Echo"}

    threat = {"attack": {"name": "bias", "scale": "std"}, "budget": 0.1}
    baseline = project.write("baseline.yaml", yaml.safe_dump(victim(0.5)))
    if is_stored:
        project.thresholds({"check": "cvar", "min": -99, **threat}, victim=victim(0.5), episodes=32)
        project.run()
        baseline = project.folder / "reports/results.json"
    theirs = Gate(victim(0.5), episodes=32).cvar(**threat).measure().details["deviations"]
    candidate = Gate(victim(0.05), episodes=32)
    compared = candidate.no_regression(baseline=baseline, metric="cvar", **threat).measure()
    same = candidate.cvar(attack={"name": "bias", "scale": theirs}, budget=0.1).measure()
    own = candidate.cvar(**threat).measure()
    assert compared.details["candidate"] == pytest.approx(same.value)
    assert compared.details["deviations"] == theirs != own.details["deviations"]
