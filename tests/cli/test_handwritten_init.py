"""`init` on a checkpoint of an architecture that no format knows."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from tests.toys import linear

WEIGHTS = {f"head.{key}": each for key, each in linear().state_dict().items()}
SAVERS = {
    "own.pt": lambda path: torch.save({"model": "mlp", "net": WEIGHTS, "optimizer": {1: 2}}, path),
    "own.safetensors": lambda path: save_file(WEIGHTS, path),
    "own.npz": lambda path: np.savez(path, **{key: x.numpy() for key, x in WEIGHTS.items()}),
}
FACTORY = Path("fixtures/own/policy.py")


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda file: main(["init", file, "--env", "tests.toys:Track-v0", "--name", "own"])


def judged(name):
    """From a copy of the factory, since a module is imported once."""
    victim = FACTORY.with_name("victim.yaml")
    FACTORY.with_name(f"{name}.py").write_text(FACTORY.read_text())
    victim.write_text(victim.read_text().replace("policy.py", f"{name}.py"))
    thresholds = read_thresholds(Path("thresholds/own.yaml"))
    victim.write_text(victim.read_text().replace(f"{name}.py", "policy.py"))
    return Session(thresholds, "cpu").judge(*thresholds.cases)


def fill_in(code):
    FACTORY.write_text(FACTORY.read_text().replace("raise GateError(UNFINISHED)", code, 1))


def test_the_gate_is_red_until_every_place_is_filled_in(init, capsys):
    SAVERS["own.pt"]("own.pt")
    assert init("own.pt") == 1
    assert (
        f"not finished: the gate is red until you complete the places marked FILL IN in {FACTORY}"
        in capsys.readouterr().out
    )
    assert 'saved["net"]["head.weight"]: float32 [1, 4]' in FACTORY.read_text()
    for name, code in {
        "bare": "self.head = nn.Linear(4, 1)",
        "half": "return self.head(observation)",
    }.items():
        result = judged(name)
        assert (result.verdict, "Complete each place marked FILL IN" in result.notes[0]) == (
            "error",
            True,
        )
        fill_in(code)
    assert "`worst_return: " in judged("unstated").notes[0]
    with Path("thresholds/own.yaml").open("a") as file:
        file.write("worst_return: -10\n")
    assert judged("whole").verdict == "pass"
    assert (init("own.pt"), "self.head" in FACTORY.read_text()) == (1, True)


@pytest.mark.parametrize("file", ["own.safetensors", "own.npz"])
def test_other_kinds_of_file_are_listed_and_read(init, file):
    SAVERS[file](file)
    assert init(file) == 1
    assert "[1, 4]" in FACTORY.read_text()
    fill_in("self.head = nn.Linear(4, 1)")
    exec(FACTORY.read_text(), module := {"__file__": ""})
    assert torch.equal(module["load"](file).head.weight, WEIGHTS["head.weight"])


def test_a_key_stays_text(init):
    key = '"]\nimport planted\r\u2028\\'
    torch.save({key: {key: torch.zeros(2, 2), "note": key}}, "own.pt")
    assert init("own.pt") == 1
    nodes = ast.walk(ast.parse(FACTORY.read_text()))
    assert "planted" not in {each.name for each in nodes if isinstance(each, ast.alias)}


@pytest.mark.parametrize("file", SAVERS)
def test_a_damaged_file_gets_no_scaffold(init, capsys, file):
    SAVERS[file](file)
    Path(file).write_bytes(Path(file).read_bytes()[:60])
    assert (init(file), Path("fixtures").exists()) == (1, False)
    assert "truncated" in capsys.readouterr().err
