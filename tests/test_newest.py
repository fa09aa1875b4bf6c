"""Whole gates on the packages that a user gets today. `make test-newest` runs them there."""

import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

from robustgate import Gate
from robustgate.cli import setting_up
from tests.project import ROOT

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="this torch brings no triton")

OUR_CONTEXT = """
env = {"id": "dmc/reacher-easy", "action_repeat": 4, "max_steps": 12}
victim = {
    "format": "fixtures/world_model.py:load",
    "checkpoint": "fixtures/reacher_plain/weights.pt",
    "env": env | {"pixels": {"size": 64, "profile": "cheap"}},
}
gate = Gate(victim, episodes=2, floor=0, audit=False, device="cpu")
assert gate.clean_return().measure().value > 10
"""


def run_alone(code):
    """In a new process, since the order in which libraries load is what matters."""
    command = [sys.executable, "-X", "faulthandler", "-c", f"from robustgate import Gate\n{code}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@needs_triton
def test_an_adversary_trains_against_a_pixel_victim():
    run_alone(
        OUR_CONTEXT
        + """
attack = {"name": "learned", "train_steps": 1}
attacked = gate.cvar(attack=attack, budget=16 / 255).measure()
assert attacked.value < gate.cvar().measure().value
"""
    )


@needs_triton
def test_triton_loads_after_a_context_that_the_team_opened():
    run_alone(
        """
from robustgate.envs.gl import import_simulator
from tests.toys import toy
mujoco = import_simulator("mujoco")
mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()
Gate(toy(), episodes=2, device="cpu").clean_return().measure()
import triton
"""
    )


@needs_triton
def test_a_pixel_victim_may_import_torchvision():
    pytest.importorskip("torchvision")
    run_alone(OUR_CONTEXT + "import torchvision, triton")


@pytest.mark.slow
def test_a_robot_walks_and_a_hard_shove_fells_it():
    gate = Gate(ROOT / "fixtures/quadruped/victim.yaml", episodes=4)
    assert gate.clean_return().measure().value > 250  # standing still earns about 170
    shoved = gate.violation_rate(violation="terminated", fault="push", severity=6)
    assert shoved.measure().value >= 0.5


@pytest.mark.parametrize(("other", "fits"), [("no-such-simulator", True), ("numpy", False)])
def test_doctor_holds_versions_only_to_the_extras_in_use(monkeypatch, capsys, other, fits):
    extra = [f'{line}; extra == "old"' for line in (other, "mujoco<1")]
    monkeypatch.setattr(metadata, "requires", lambda _: ["pytest>=1", *extra])
    assert setting_up._versions_fit() == fits
    assert ("pip install 'mujoco<1'" not in capsys.readouterr().out) == fits
