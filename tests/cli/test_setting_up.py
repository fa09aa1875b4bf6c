import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from robustgate import Gate
from robustgate.checks.base import CHECKS
from robustgate.cli import setting_up
from robustgate.cli.main import main
from robustgate.config.defense import DEFENSES
from robustgate.threats.base import THREATS
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.schedules import SCHEDULES
from robustgate.tools.scaffold import attack, trial
from robustgate.tools.scaffold.recognition import living_id
from tests.inside import runner_of
from tests.project import ROOT
from tests.toys import linear, toy

LANDER = str(ROOT / "fixtures/lander_ppo/model.zip")
OWN_ENV = "from tests.toys import Track\n\ndef make():\n    return Track(shift=-2)\n"
ENDLESS = """
from tests.toys import Track, linear

class Endless(Track):
    def reset(self, *, seed=None, options=None):
        self.seen = super().reset(seed=0)[0]
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action[0]), False, False, {}
"""


@pytest.fixture
def empty(project, monkeypatch):
    shutil.rmtree(project.folder / "robustness_tests")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return project


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_init_gives_verdicts_with_no_file_edited_and_overwrites_nothing(empty, capsys):
    torch.jit.script(linear()).save("policy.pt")
    empty.write("my env/task.py", OWN_ENV)
    command = ["init", "policy.pt", "--env", "my env/task.py:make"]
    assert main(command) == 1
    assert "add --trust" in capsys.readouterr().err
    workflow = empty.write(".github/workflows/robustness.yml", "mine")
    assert main([*command, "--trust"]) == 0
    assert "clean return over 8 episodes: -10 " in capsys.readouterr().out
    (path,) = empty.folder.glob("thresholds/*.yaml")
    assert (yaml.safe_load(path.read_text())["floor"], workflow.read_text()) == ("random", "mine")
    assert set(empty.run().verdicts.values()) == {"pass"}
    assert main([*command, "--trust"]) == 1
    with path.open("a") as file:
        file.write("  - {check: cvar, alpha: 1, min: 0}\n")
    assert empty.run().verdicts[f"test_requirement[cvar-{path.stem}]"] == "fail"


def test_init_asks_nothing_without_a_terminal_and_writes_nothing_on_a_fault(empty, capsys):
    assert main(["init", LANDER]) == 1
    assert "add --env ID" in capsys.readouterr().err
    assert main(["init", LANDER, "--env", "CartPole-v1"]) == 1
    assert main(["init", str(ROOT / "README.md"), "--env", "CartPole-v1"]) == 1
    assert not (empty.folder / "fixtures").exists()


def test_init_reads_a_zoo_folder(empty, external, capsys, monkeypatch):
    monkeypatch.setattr(attack, "_MOST_SECONDS", 0)
    assert main(["init", str(external / "zoo/ppo/LunarLander-v2_1")]) == 0
    assert "LunarLander-v2 is retired, so this uses LunarLander-v3" in capsys.readouterr().out
    steps = yaml.safe_load((empty.folder / ".github/workflows/robustness.yml").read_text())
    commands = [step.get("run", "") for step in steps["jobs"]["gate"]["steps"]]
    assert "pytest robustness_tests/" in commands
    (release,) = empty.folder.glob("thresholds/release/*.yaml")
    assert yaml.safe_load(release.read_text())["requirements"][1]["attack"]["name"] == "auto"
    assert "release" in steps[True]  # as YAML reads `on`
    assert any("--robust-thresholds thresholds/release " in command for command in commands)
    assert main(["validate"]) == main(["validate", "thresholds/release"]) == 0


def test_retired_ids():
    given = ["HalfCheetah-v3", "Pendulum-v0", "CartPole-v1", "Unknown-v1"]
    assert list(map(living_id, given)) == [
        "HalfCheetah-v4",
        "Pendulum-v1",
        "CartPole-v1",
        "Unknown-v1",
    ]


def test_validate_needs_no_torch_and_names_each_fault(project):
    pixels = toy() | {"env": {"id": "dmc/walker-walk", "pixels": True}}
    project.thresholds(
        {"check": "retention", "attack": "pgd", "budget": 8, "min": 0.5}, victim=pixels
    )
    project.thresholds(name="missing", victim=toy() | {"checkpoint": "absent.pt"})
    project.thresholds(
        {"check": "nauc", "attack": "noise", "budgets": [1, 2], "min": 0.9}, name="sound"
    )
    code = "import sys; from robustgate.cli.main import main\n"
    code += "print(main(['validate']), 'torch' in sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=project.folder, capture_output=True, text=True
    )
    assert run.stdout.endswith("1 False\n")
    assert "sound.yaml: 1 test; up to 4 conditions" in run.stdout
    assert "did you mean 8/255" in run.stderr
    assert "no such file" in run.stderr


def test_list_names_everything(capsys):
    assert main(["list"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert listed >= {*THREATS, *OBJECTIVES, *SCHEDULES, *DEFENSES, *CHECKS}


@pytest.mark.parametrize(("back_end", "status"), [("", 0), ("disable", 1)])
def test_doctor_gives_cures(monkeypatch, capsys, back_end, status):
    simulators = {"dmc": setting_up._SIMULATORS["dmc"], "box2d": ("not_installed", "")}
    monkeypatch.setattr(setting_up, "_SIMULATORS", simulators)
    monkeypatch.setitem(os.environ, "MUJOCO_GL", back_end)
    assert main(["doctor"]) == status
    output = capsys.readouterr().out
    assert "[box2d] extra" in output
    assert ("apt-get install" in output) == bool(status)


def test_a_zoo_folder_cannot_name_code_as_its_environment(empty, capsys):
    empty.write("run/agent/config.yml", "{}")
    empty.write("run/agent/args.yml", "env: run/payload.py:make")
    empty.write("run/payload.py", "open('ran', 'w')")
    shutil.copy(LANDER, "run/agent.zip")
    assert main(["init", "run"]) == 1
    assert "add --env ID" in capsys.readouterr().err
    assert not (empty.folder / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_init_has_an_option_for_what_it_advises(empty, capsys):
    torch.jit.script(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())).save("policy.pt")
    empty.write("obs_rms.json", '{"mean": [4, 4, 4], "var": [1, 1, 1]}')
    command = ["init", "policy.pt", "--trust", "--env", "tests.formats.anywhere:Anywhere"]
    command += ["--name", "arm", "--set", "env.kwargs.length=3"]
    for key in ("normalize=obs_rms.json", "action_range=[-1, 1]"):
        assert main(command) == 1
        command += shlex.split(capsys.readouterr().err.partition("With init, that is:")[2])[:2]
        assert command[-2:] == ["--set", key]
    assert main(command) == 0
    spec = runner_of(Gate("fixtures/arm/victim.yaml")).loaded.spec
    assert (spec.normalize, spec.env.kwargs) == (empty.folder / "obs_rms.json", {"length": 3})


def test_init_stops_on_a_task_without_end_and_notices_one_start(empty, capsys, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_STEPS", 50)
    empty.write("own.py", ENDLESS)
    empty.write("weights", "0")
    command = ["init", "weights", "--env", "own.py:Endless", "--name", "still"]
    command += ["--set", "format=python", "--set", "factory=own.py:linear"]
    assert main(command) == 1
    assert "--set env.max_steps=" in capsys.readouterr().err
    main([*command, "--set", "env.max_steps=5"])
    assert "--set env.deterministic=true" in "".join(capsys.readouterr())
    shutil.rmtree("fixtures", ignore_errors=True)
    command[5] = "once"
    assert main([*command, "--set", "env={max_steps: 5, deterministic: true}"]) == 0
    assert "all alike" not in capsys.readouterr().out
    assert Gate("fixtures/once/victim.yaml").victim
