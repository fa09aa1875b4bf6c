"""A requirement's `env:`. A step of Track pays 1 + shift, so every return is known."""

import json
from dataclasses import replace

import pytest

from robustgate import Gate, GateError
from robustgate.api.estimate import require_showable
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from robustgate.formats.python import PythonSpec
from robustgate.report.files import results_document
from robustgate.report.reading import merged
from robustgate.report.result import Run, Shard
from tests.toys import WEIGHTS, toy

CLEAN = {"check": "clean_return", "min": 1}
RICH = {"kwargs": {"shift": 1}}


def judged(thresholds):
    session = Session(thresholds, "cpu")
    return [session.judge(case) for case in thresholds.cases]


def test_it_merges_and_reaches_no_other_requirement():
    envs = [{}, {"env": RICH}, {}, {"env": {"Max-Steps": 2}}, {"env": RICH}]
    results = Gate(
        toy(length=4), requirements=[CLEAN | each for each in envs], worst_return=0
    ).verify()
    assert [each.value for each in results] == pytest.approx([4, 8, 4, 2, 8])
    assert [each.id for each in results[:2]] == [
        "clean_return[victim]",
        "clean_return[victim-env_shift_1]",
    ]
    assert ("env" in results[0].params, results[1].params["env"]) == (False, RICH)
    assert 'victim with env {"kwargs": {"shift": 1}}' in str(results[1])


def test_nested_arguments_merge_and_paths_follow_the_file(project):
    project.write(
        "thresholds/own.py",
        "from tests.toys import Track\ndef make(given): return Track(**given)\n",
    )
    env = {"id": "own.py:make", "kwargs": {"given": {"shift": 2}}}
    path = project.thresholds(CLEAN | {"env": env}, victim=toy(given={"length": 3}))
    assert judged(read_thresholds(path))[0].value == pytest.approx(9)


def test_clean_and_random_episodes_come_from_it_too():
    threat = {"attack": "fgsm", "objective": "policy", "budget": 0.2}
    for floor in (0, "random"):
        gate, twin = (
            Gate(x, floor=floor, episodes=8, worst_return=0) for x in (toy(), toy(shift=1))
        )
        gate.retention(**threat).measure()
        own = gate.retention(**threat, env=RICH).measure()
        assert own.value == twin.retention(**threat).measure().value


def test_neither_a_format_nor_a_candidate_overwrites_it(project, monkeypatch):
    def complete(spec):
        trained = {"kwargs": {"length": 5 if spec.checkpoint.name == "old" else 7, "shift": 0}}
        return spec.model_copy(update={"env": spec.env.model_copy(update=trained)})

    monkeypatch.setattr(PythonSpec, "complete", complete)
    victim = toy() | {"checkpoint": str(project.write("old", "0"))}
    thresholds = read_thresholds(project.thresholds(CLEAN | {"env": RICH}, victim=victim))
    assert judged(thresholds)[0].value == pytest.approx(5 * 2)
    candidate = thresholds.with_checkpoint(project.write("new", "0.5"))
    assert judged(candidate)[0].value == pytest.approx(5 * 1.5)


@pytest.mark.slow
def test_a_baseline_is_on_the_same_task(project):
    def stored(*requirements):
        run = Run(tuple(Gate(toy(), requirements=requirements, worst_return=0).verify()))
        return project.write(f"{len(requirements)}.json", results_document(run))

    def compared(baseline, **env):
        check = Gate(toy(), worst_return=0).no_regression(
            baseline=baseline, metric="clean_return", **env
        )
        return check.measure().details["baseline"]

    both, live = stored(CLEAN, CLEAN | {"env": RICH}), project.write("a.yaml", json.dumps(toy()))
    found = [compared(both), compared(both, env=RICH), compared(live, env=RICH)]
    assert found == pytest.approx([10, 20, 20])
    with pytest.raises(GateError, match=r"measured otherwise: env\.kwargs\.shift"):
        compared(stored(CLEAN), env=RICH)
    with pytest.raises(GateError, match=r"measured otherwise: env\.kwargs\.shift"):
        compared(stored(CLEAN | {"env": RICH}))


def test_shards_may_end_on_different_environments():
    results = Gate(toy(), requirements=[CLEAN, CLEAN | {"env": RICH}], worst_return=0).verify()
    runs = {
        str(index): Run((replace(each, source="toy.yaml:1"),), shard=Shard(index, 2, "gate"))
        for index, each in enumerate(results, 1)
    }
    assert merged(runs, []).verdict == "pass"


@pytest.mark.parametrize(
    ("env", "line", "said"),
    [
        ({"max_step": 3}, "    max_step: 3", "env.max_step: unknown key.*'max_steps'"),
        ({"max_steps": 0}, "    max_steps: 0", "env.max_steps: should be greater"),
        ("Other-v0", "  env: Other-v0", "env: expected the keys that differ"),
        ({}, "  env: {}", "env: expected the keys that differ"),
    ],
)
def test_a_bad_one_is_blamed_on_its_line(project, env, line, said):
    path = project.thresholds(CLEAN | {"env": env})
    number = path.read_text().splitlines().index(line) + 1
    with pytest.raises(GateError, match=f"toy.yaml:{number}: {said}"):
        read_thresholds(path)


def test_a_check_that_cannot_use_it_refuses_it():
    with pytest.raises(GateError, match="acpc_screen takes no `env`"):
        Gate(toy(), worst_return=0).acpc_screen(env=RICH)


def test_validate_goes_by_it(project):
    victim = toy()
    victim["env"]["deterministic"] = True
    rare = {"check": "success_rate", "min": 0.999, "env": {"deterministic": False}}
    with pytest.raises(GateError, match="can never pass"):
        require_showable(read_thresholds(project.thresholds(rare, victim=victim)))


@pytest.mark.slow
def test_an_edit_is_measured_again_and_its_worst_episode_replays(project, capsys):
    for shift, verdict in ((1, "pass"), (0.25, "fail")):
        project.thresholds(
            {"check": "clean_return", "env": {"kwargs": {"shift": shift}}, "min": 14}
        )
        assert project.run().verdicts == {f"test_clean_return[toy-env_shift_{shift}]": verdict}
    assert main(["replay", "env_shift", "--reports", str(project.folder / "reports")]) == 0
    assert "return 12.5" in capsys.readouterr().out


def test_a_task_that_an_earlier_test_changed_is_noticed_under_it(project, monkeypatch):
    thresholds = read_thresholds(project.thresholds(CLEAN | {"env": {"max_steps": 2}}))
    session = Session(thresholds, "cpu")
    session.begin_test(is_stock=False, has_fixtures=False)
    monkeypatch.setattr("tests.toys.WEIGHTS", 0.9 * WEIGHTS)
    session.note_foreign_code()
    session.begin_test(is_stock=True, has_fixtures=False)
    result = session.judge(thresholds.cases[0])
    assert result.verdict == "error"
    assert "an earlier test changed" in result.notes[0]
