"""The calls of a notebook, with the values that a notebook has."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from robustgate import Gate, GateError
from tests.project import ROOT
from tests.toys import toy

UNDER_INFERENCE_MODE = """
import torch
with torch.inference_mode():
    from robustgate import Gate
    from tests.toys import toy
    gate = Gate(toy(), device=torch.device("cpu", 0), episodes=4)
    assert not gate.victim.module.weight.is_inference()
    print(gate.retention(attack="pgd", objective="policy", budget=0.1).measure().value)
"""


@pytest.mark.slow
def test_everything_from_the_import_on_under_inference_mode():
    output = subprocess.check_output([sys.executable, "-c", UNDER_INFERENCE_MODE], cwd=ROOT)
    assert float(output) == pytest.approx(0.9, abs=1e-4)


def test_numpy_and_torch_values():
    gate = Gate(toy(), episodes=np.int64(16), audit=np.False_, worst_return=torch.tensor(0.0))
    attack = {"name": "fgsm", "scale": np.ones(4)}
    check = gate.retention(attack=attack, objective="policy", severity=np.linspace(0.05, 0.1, 2))
    assert check.require(min=np.float32(0.5)).value == pytest.approx(0.9, abs=1e-4)


def test_every_key_of_a_file(tmp_path):
    (tmp_path / "shared.yaml").write_text(
        "episodes: 8\nworst_return: 0\nrequirements: {check: clean_return, min: 2}"
    )
    gate = Gate(toy(), include=tmp_path / "shared.yaml")
    assert [each.episodes for each in gate.verify()] == [8]
    assert gate.clean_return(metric="success", min=0.5, reason="A toy.").require().value == 1
    with pytest.raises(GateError, match="cannot run the check 'cvar'"):
        gate.clean_return(check="cvar")
