"""Estimates of time, on a clock that only the task's steps move."""

import time

import pytest
import yaml

from robustgate.api.estimate import probe
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from tests.toys import Track, toy

NAUC = {"check": "nauc", "attack": "fgsm", "objective": "policy", "budgets": [0.1, 0.2, 0.3]}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Each step takes a second, and an episode has ten."""
    now, step = [0.0], Track.step

    def slow(self, action):
        now[0] += 1
        return step(self, action)

    monkeypatch.setattr(Track, "step", slow)
    for clock in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, clock, lambda: now[0])
    written = {"victim": toy(), "episodes": {"min": 32, "max": 128}, "worst_return": 0}
    path = tmp_path / "toy.yaml"
    path.write_text(yaml.safe_dump(written | {"requirements": [NAUC | {"min": 0.2}]}))
    return path


def test_a_probe_counts_each_condition_once(file, capsys):
    estimate = probe(read_thresholds(file), "cpu")
    assert estimate.every_look - estimate.first_look == 4 * (128 - 32) * 10
    assert estimate.first_look == pytest.approx(4 * 32 * 10, rel=0.15)  # and the loading
    assert main(["validate", "--probe", str(file)]) == 0
    assert "min if all is clear" in capsys.readouterr().out


def test_a_check_says_how_long_its_look_has_left(file):
    thresholds, said = read_thresholds(file), []
    Session(thresholds, "cpu", announce=said.append).judge(thresholds.cases[0])
    (line,) = [each for each in said if "at 0.2" in each and "episodes 1 to 32" in each]
    assert line.endswith("about 11 min until this look is judged")  # two blocks of 320 s
