"""Which measurements may serve a later run, and which only the run that made them."""

import shutil
import sys

import gymnasium
import pytest
from stable_baselines3 import PPO

from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.core.project import Project
from robustgate.core.sources import already_run, is_users
from robustgate.evaluation.store import FolderStore
from tests.project import ROOT
from tests.toys import toy

RETURN = {"check": "clean_return", "min": 1}
NOISE = {"check": "retention", "attack": "noise", "budget": 0.01, "min": 0.1}
RARE = """\
from pathlib import Path
from tests.toys import Track

GUST = 0

class Rare(Track):
    def reset(self, *, seed=None, options=None):
        self.shift = -(GUST + float(Path(OUTSIDE).read_text())) * (seed >= 40)
        return super().reset(seed=seed)
"""


def judged(project, victim, *requirements, setup_code=(), is_stock=True):
    """As one run, on the project's cache."""
    path = project.thresholds(*requirements, victim=victim, episodes=64, worst_return=-99)
    thresholds, store = read_thresholds(path), FolderStore(project.folder / "cache")
    checkout = Project(project.folder, frozenset(setup_code))
    session = Session(thresholds, "cpu", store=store, project=checkout)
    session.begin_test(is_stock=is_stock, has_fixtures=False)
    return [session.judge(case) for case in thresholds.cases]


def second_run(*arguments, **keywords):
    judged(*arguments, **keywords)
    (result,) = judged(*arguments, **keywords)
    assert result.verdict != "error", result.notes
    return result.provenance["cache"]


@pytest.fixture
def cartpole(project):
    PPO("MlpPolicy", "CartPole-v1", seed=0).save(project.folder / "model.zip")
    return {"format": "sb3", "checkpoint": "../model.zip", "env": {"id": "CartPole-v1"}}


@pytest.fixture
def rare(project, tmp_path_factory):
    """A task that reads a file outside the project, on seeds that no canary plays."""
    outside = tmp_path_factory.mktemp("outside") / "gust"
    outside.write_text("0")
    project.write("rare.py", f"OUTSIDE = {str(outside)!r}\n{RARE}")
    return toy() | {"env": "../rare.py:Rare", "self_contained": False}, outside


def test_own_code_is_measured_again_in_each_run_and_once_within_it(project, rare):
    victim, outside = rare
    first, second = judged(project, victim, RETURN, RETURN | {"min": 2})
    outside.write_text("8")
    (later,) = judged(project, victim, RETURN)
    assert [first.value, second.value, later.value] == pytest.approx([10, 10, 10 - 80 * 24 / 64])
    assert later.provenance["cache"]["undeclared"] == "rare.py"
    blocks = [run.provenance["cache"]["blocks"] for run in (first, later)]
    assert len(list(project.folder.glob("cache/*.json"))) == sum(blocks)


def test_declared_code_is_reused_until_its_data_changes(project, rare):
    victim, outside = rare
    victim |= {"self_contained": True, "data": str(outside)}
    cache = second_run(project, victim, RETURN)
    assert cache["reused"] == cache["blocks"] > 0
    outside.write_text("8")
    assert judged(project, victim, RETURN)[0].verdict == "fail"


def test_a_test_that_patches_the_task_shares_nothing_with_the_others(project, rare):
    project.thresholds(RETURN, victim=rare[0], episodes=64, worst_return=-99)
    project.write(
        "robustness_tests/test_z.py",
        "from robustgate.core.imports import import_source\n"
        "def test_gale(gate, monkeypatch):\n"
        f"    monkeypatch.setattr(import_source({str(project.folder / 'rare.py')!r}), 'GUST', 8)\n"
        "    gate.clean_return().require(min=1)\n",
    )
    assert project.run().verdicts == {"test_clean_return[toy]": "pass", "test_gale[toy]": "fail"}


@pytest.mark.slow
def test_known_libraries_need_no_declaration_but_an_own_defense_does(project, cartpole):
    cache = second_run(project, cartpole, NOISE)
    assert cache["reused"] == cache["blocks"] > 0 and "undeclared" not in cache
    project.write("own.py", "def same(observation): return observation")
    cache = second_run(
        project, cartpole, {"check": "defense_cost", "defense": "../own.py:same", "max": 0.5}
    )
    assert 0 < cache["reused"] < cache["blocks"]  # only the episodes without it


def test_a_conftest_ends_reuse_and_the_stock_tests_do_not(project, cartpole, monkeypatch):
    conftest = project.write("conftest.py", "import os\nos.environ.setdefault('A', '1')")
    stock = project.folder / "robustness_tests/test_cvar.py"
    for file in (conftest, stock):
        monkeypatch.setitem(sys.modules, f"loaded_{file.stem}", type(sys)(file.stem))
        sys.modules[f"loaded_{file.stem}"].__file__ = str(file)
    assert already_run() & {conftest, stock} == {conftest}
    cache = second_run(project, cartpole, RETURN, setup_code=[conftest])
    assert (cache["reused"], cache["undeclared"]) == (0, "conftest.py")


def test_an_installed_package_is_no_source_of_the_teams_and_no_known_library(
    project, cartpole, monkeypatch
):
    factory = "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1').unwrapped"
    installed = project.write("libs/plant/__init__.py", factory)
    project.write("libs/plant-1.0.dist-info/RECORD", "plant/__init__.py,,\n")
    assert not is_users(installed) and is_users(project.write("libs/own.py", ""))
    monkeypatch.syspath_prepend(project.folder / "libs")
    entry = gymnasium.envs.registration.EnvSpec("Plant-v0", "plant:make", max_episode_steps=50)
    monkeypatch.setitem(gymnasium.registry, "Plant-v0", entry)
    assert second_run(project, cartpole | {"env": "Plant-v0"}, RETURN)["reused"] == 0


def test_a_file_that_a_scene_includes_is_an_input(project, tmp_path):
    stock = (ROOT / gymnasium.__file__).parent / "envs/mujoco/assets/inverted_pendulum.xml"
    scene = project.write(
        "scene.xml", stock.read_text().replace("</mujoco>", '<include file="far.xml"/></mujoco>')
    )
    wall = '<mujoco><worldbody><geom size="0.1" pos="{} 5 0"/></worldbody></mujoco>'
    project.write("far.xml", wall.format(5))
    PPO("MlpPolicy", "InvertedPendulum-v5", seed=0).save(project.folder / "model.zip")
    env = {"id": "InvertedPendulum-v5", "kwargs": {"xml_file": str(scene)}, "max_steps": 5}
    victim = {"format": "sb3", "checkpoint": "../model.zip", "env": env}
    assert second_run(project, victim, RETURN)["reused"] > 0
    project.write("far.xml", wall.format(6))  # which no episode touches
    assert judged(project, victim, RETURN)[0].provenance["cache"]["reused"] == 0


def test_a_robot_needs_no_declaration_wherever_it_is_checked_out(project):
    def digest(folder):
        victim = shutil.copytree(ROOT / "fixtures/quadruped", folder / "robot") / "victim.yaml"
        thresholds = read_thresholds(project.thresholds(victim=str(victim)))
        fingerprint = Session(thresholds, "cpu", project=Project(folder)).runner.fingerprint
        assert not fingerprint.opaque
        return fingerprint.digest

    assert digest(project.folder / "here") == digest(project.folder / "elsewhere")


@pytest.mark.parametrize(
    ("env", "name", "value"),
    [
        ("CartPole-v1", "classic_control.cartpole.CartPoleEnv.step", None),
        ("LunarLander-v3", "box2d.lunar_lander.MAIN_ENGINE_POWER", 20.0),
    ],
)
def test_a_librarys_task_that_a_conftest_patched_is_refused(project, monkeypatch, env, name, value):
    PPO("MlpPolicy", env, seed=0).save(project.folder / "model.zip")
    victim = {"format": "sb3", "checkpoint": "../model.zip", "env": {"id": env, "max_steps": 3}}
    conftest = project.write("conftest.py", f"PATCHES = {name!r}")
    assert judged(project, victim, RETURN, setup_code=[conftest])[0].verdict != "error"
    step = gymnasium.make(env).unwrapped.step.__func__
    monkeypatch.setattr(f"gymnasium.envs.{name}", value or (lambda *given: step(*given)))
    for is_stock in (True, False):
        (note,) = judged(project, victim, RETURN, setup_code=[conftest], is_stock=is_stock)[0].notes
        assert name.rpartition(".")[2] in note and f"no longer {env}" in note
