"""What is judged under --robust-checkpoint, and what a test can do to a victim."""

import shutil
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml
from stable_baselines3 import PPO

from robustgate import Gate, GateError
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from tests.toys import linear, toy

SHARED = linear()


def beside(checkpoint):
    assert checkpoint.exists()
    return linear(checkpoint.with_name("old.txt"))


def reads_and_drops(checkpoint):
    float(checkpoint.read_text())
    return linear()


def forgiving(checkpoint):
    try:
        return linear(checkpoint)
    except ValueError:
        return linear()


def shared():
    return SHARED


def judged(project, victim, candidate=None):
    thresholds = read_thresholds(project.thresholds(victim=victim, episodes=8))
    thresholds = thresholds.with_checkpoint(project.folder / candidate) if candidate else thresholds
    return Session(thresholds, "cpu").judge(thresholds.cases[0])


@pytest.mark.parametrize(
    ("factory", "new", "cause"),
    [
        ("beside", "0.9", "ignores its checkpoint"),
        ("reads_and_drops", "0.9", "the same victim of the candidate"),
        ("forgiving", "half a download", "ignores its checkpoint"),
    ],
)
def test_a_factory_that_does_not_use_the_candidate_is_an_error(project, factory, new, cause):
    project.write("old.txt", "0.1")
    project.write("new.txt", new)
    victim = toy(f"{__name__}:{factory}") | {"checkpoint": "../old.txt"}
    result = judged(project, victim, "new.txt")
    assert result.verdict == "error" and cause in result.notes[0]


def test_a_factory_that_reads_it_serves_a_copy_and_a_new_one(project):
    victim = toy(f"{__name__}:forgiving") | {"checkpoint": "../old.txt"}
    for name, text in {"old.txt": "0.1", "copy.txt": "0.1", "new.txt": "0.2"}.items():
        project.write(name, text)
    values = [judged(project, victim, name).value for name in ("copy.txt", "new.txt")]
    assert values == pytest.approx([9, 8])


@pytest.fixture
def runs(project):
    model = PPO("MlpPolicy", gymnasium.make("Track-v0"), n_steps=64)
    configs = {
        "old": {},
        "easy": {"env_kwargs": {"shift": 5}},
        "skipping": {"env_wrapper": "stable_baselines3.common.atari_wrappers.MaxAndSkipEnv"},
    }
    for name, config in configs.items():
        project.write(f"{name}/Track/config.yml", yaml.safe_dump(config | {"policy": "MlpPolicy"}))
        model.save(project.folder / name / "Track.zip")
    return {"format": "sb3", "checkpoint": "../old", "env": "Track-v0"}


def test_a_candidate_is_judged_on_the_task_of_the_checkpoint_that_it_replaces(project, runs):
    easy = judged(project, runs, "easy")
    assert easy.value == judged(project, runs).value
    assert any("was trained with env.kwargs" in note for note in easy.notes)
    assert "other wrappers" in judged(project, runs, "skipping").notes[0]
    shutil.rmtree(project.folder / "old")
    assert "State env.kwargs" in judged(project, runs, "easy").notes[0]


def test_a_changed_victim_is_judged_for_its_own_gate_alone():
    gate = Gate(toy(), episodes=8)
    assert gate.clean_return().measure().value == pytest.approx(10)
    next(x for x in gate.victim.parameters() if x.ndim == 1).data += 0.5
    changed = gate.clean_return().measure()
    assert changed.value == pytest.approx(5) and "as the test had changed it" in changed.notes[-1]


def test_a_change_to_a_module_that_the_factory_shares_is_an_error(monkeypatch):
    gate = Gate(toy(f"{__name__}:shared"), episodes=8)
    gate.clean_return().measure()
    monkeypatch.setattr(SHARED.bias, "data", SHARED.bias.data + 1)
    with pytest.raises(GateError, match="no longer the checkpoint"):
        gate.clean_return().measure()


OWN_TESTS = """\
import pytest, tests.toys

def test_cures_the_victim(gate, victim):
    victim.module.bias.data.zero_()
    gate.clean_return().require(min=8)

def test_in_a_gale(gate, monkeypatch):
    monkeypatch.setattr(tests.toys.Track, "misbehave", lambda _, seen, reward: (seen, reward - 3))
    gate.clean_return().require(min=-9)
"""


def test_what_a_test_changes_reaches_no_other_and_not_the_cache(project):
    project.thresholds({"check": "clean_return", "min": 8}, victim=toy(victim={"bias": 0.5}))
    project.write("robustness_tests/test_a.py", OWN_TESTS)
    values = {name: round(x["value"]) for name, x in project.run().checks.items()}
    assert values == {
        "test_cures_the_victim[toy]": 10,
        "test_in_a_gale[toy]": 2,
        "test_clean_return[toy]": 5,
    }
    assert project.run("-k", "clean_return").verdicts == {"test_clean_return[toy]": "fail"}


def test_a_patch_that_a_test_leaves_behind_makes_the_requirements_red(project):
    project.thresholds({"check": "clean_return", "min": 8}, victim=toy(victim={"bias": 0.5}))
    project.write(
        "robustness_tests/test_a.py",
        "import tests.toys\ndef test_forgetful(gate):\n"
        "    tests.toys.Track.misbehave = lambda _, seen, reward: (seen, reward + 9)\n"
        "    gate.clean_return().require(min=0)\n",
    )
    outcome = project.run()
    assert outcome.verdicts["test_clean_return[toy]"] == "error"
    assert "did not undo" in outcome.output


def into_one_network(checkpoint):
    SHARED.bias.data.fill_(float(checkpoint.read_text()))
    return SHARED


def test_a_baseline_that_overwrites_the_candidate_is_an_error(project):
    old, new = (
        toy(f"{__name__}:into_one_network") | {"checkpoint": str(project.write(f"{x}.txt", x))}
        for x in ("0", "0.9")
    )
    baseline = project.write("old.yaml", yaml.safe_dump(old))
    with pytest.raises(GateError, match="one shared network"):
        Gate(new).no_regression(baseline=baseline, metric="clean_return").require(margin=2)


def leniently(checkpoint):
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    network.load_state_dict(torch.load(checkpoint), strict=False)
    return network


def test_a_factory_that_leaves_a_layer_as_initialised_is_an_error(project):
    weights = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).state_dict()
    victim = toy(f"{__name__}:leniently") | {"checkpoint": "../weights.pt"}
    torch.save(weights, project.folder / "weights.pt")
    assert judged(project, victim).verdict != "error"
    renamed = {name.replace("0.", "encoder."): value for name, value in weights.items()}
    torch.save(renamed, project.folder / "weights.pt")
    assert "stay as they were initialised" in judged(project, victim).notes[0]


def with_first_runs_gain(checkpoint):
    return linear(checkpoint, float(Path("v1/gain").read_text()))


def with_own_gain(checkpoint):
    return linear(checkpoint, float(checkpoint.with_name("gain").read_text()))


def test_a_factory_that_reads_the_replaced_runs_file_is_an_error(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name, text in {"v1/w": "0", "v1/gain": "1", "v2/w": "0.1", "v3/w": "0.1"}.items():
        project.write(name, text)
    project.write("v2/gain", "9")
    fixed, own = (
        toy(f"{__name__}:{factory}") | {"checkpoint": "../v1/w"}
        for factory in ("with_first_runs_gain", "with_own_gain")
    )
    assert "reads v1/gain, and the candidate has its own" in judged(project, fixed, "v2/w").notes[0]
    assert judged(project, fixed, "v3/w").value == pytest.approx(9)  # it has none of its own
    assert judged(project, own, "v2/w").verdict == "fail"


def with_statistics(checkpoint, statistics):
    return linear(checkpoint)


def test_a_candidate_does_not_borrow_the_file_that_kwargs_name(project):
    for name, text in {"v1/w": "0", "v1/rms": "1", "v2/w": "0.1", "v2/rms": "9"}.items():
        project.write(name, text)
    victim = toy(
        f"{__name__}:with_statistics", victim={"statistics": str(project.folder / "v1/rms")}
    )
    assert "has its own" in judged(project, victim | {"checkpoint": "../v1/w"}, "v2/w").notes[0]
