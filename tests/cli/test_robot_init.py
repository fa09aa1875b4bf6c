import shutil

import pytest
import torch
import yaml

from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from tests.envs.test_robot import LEGGED_GYM
from tests.robots import DEPLOY, SCENE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def empty(project, monkeypatch):
    shutil.rmtree(project.folder / "robustness_tests")
    monkeypatch.chdir(project.folder)
    return project


def export(path, inputs):
    network = torch.nn.Linear(inputs, 4, bias=False)
    torch.nn.init.constant_(network.weight, -1e-3)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.script(network).save(path)


def test_an_isaac_lab_folder_gets_a_gate_that_gives_verdicts(empty, capsys):
    empty.write("run 1/params/deploy.yaml", DEPLOY)
    empty.write("models/stool.xml", SCENE)
    export(empty.folder / "run 1/exported/policy.pt", 8)
    assert main(["init", "run 1", "--trust"]) != 0
    assert "--scene FILE" in capsys.readouterr().err
    options = ["--trust", "--scene", "models/stool.xml", "--set", "env.seconds=1"]
    assert main(["init", "run 1", *options]) == 1  # it only stands
    assert "fell in 0" in capsys.readouterr().out
    env = yaml.safe_load((empty.folder / "fixtures/run_1/victim.yaml").read_text())["env"]
    assert (env["scene"], env["deploy"]) == (
        "../../models/stool.xml",
        "../../run 1/params/deploy.yaml",
    )
    assert len(read_thresholds(empty.folder / "thresholds/release/run_1.yaml").cases) == 7
    outcome = empty.run()
    assert env["command"] == [0.5, 0, 0]
    assert "libegl1" in (empty.folder / ".github/workflows/robustness.yml").read_text()
    assert len(outcome.checks) == 8, outcome.output
    assert set(outcome.verdicts.values()) == {"fail", "unreliable"}, outcome.output


def test_a_robot_that_does_not_walk_is_told_the_usual_causes(empty, capsys):
    config = LEGGED_GYM.replace("/policy.pt", "/trained/stool.pt") + 'xml_path: "{ROOT}/a/b.xml"\n'
    empty.write("legged/deploy/configs/stool.yaml", config)
    empty.write("legged/a/b.xml", SCENE)
    export(empty.folder / "legged/trained/stool.pt", 23)
    assert main(["init", "legged", "--trust", "--set", "env.seconds=1"]) == 1
    output = capsys.readouterr().out
    assert "cannot walk" in output and "1. Joint order" in output and "fl, fr, rl, rr" in output
    outcome = empty.run("-k", "speed_error")
    assert list(outcome.verdicts.values()) == ["fail"]
