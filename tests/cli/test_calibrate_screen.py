"""On world models that are alike on clean observations, and magnify a shift by a known gain."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from torch import nn

from robustgate import Decision, Gate, RequirementNotMet
from robustgate.cli import calibrating
from robustgate.cli.main import main
from robustgate.stats.screen_bounds import ScreenBounds, balanced_accuracy, propose_bounds
from tests.toys import LinearWorld, Track, toy

SHIFT = ["--shift", "bias=0.05"]


class Brittle(LinearWorld):
    """Track's observations come in steps of 0.25 here, and it magnifies whatever lies between."""

    def __init__(self, checkpoint):
        super().__init__()
        self.gain, self.sight = map(nn.Buffer, torch.tensor(np.loadtxt(checkpoint)).float())

    def observe(self, observation, state, noise):
        grid = (4 * observation).round() / 4
        return self.sight * (grid + self.gain * (observation - grid))

    def act(self, belief, noise):
        return Decision(self.policy(belief).clamp(-2, 2))


class Stepped(Track):
    def draw(self):
        self.state = np.round(4 * super().draw()) / 4
        return self.state


gymnasium.register("SteppedTrack-v0", Stepped)


@pytest.fixture(autouse=True)
def siblings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {"good": "1 1", "fair": "2 1", "poor": "20 1", "bad": "30 1", "fine": "0.5 1"}
    for name, text in (models | {"collapsed": "1 0", "copy": "1 1"}).items():
        Path(name).write_text(text)
        victim = toy(f"{__name__}:Brittle", length=12) | {"checkpoint": name}
        victim["env"]["id"] = f"{__name__}:SteppedTrack-v0"
        Path(f"{name}.yaml").write_text(yaml.safe_dump(victim))


def calibrate(*arguments, victim="good.yaml"):
    return main(["calibrate", victim, "--out", "gate/screen.yaml", "--screen", *arguments])


@pytest.mark.slow
def test_the_bounds_sort_checkpoints_that_they_were_not_set_on(capsys):
    assert calibrate("fair", "collapsed", *SHIFT, "--reference", "bad.yaml") == 0
    out, path = capsys.readouterr().out, Path("gate/screen.yaml")
    assert "is rejected: collapsed, bias 0.05: fragile" in out
    assert "Warning: only 2 of the checkpoints gave a robust case" in out
    # Gains of 2 and 30 give relative IRs of 2/30 and 1, so the slack of a half sets the bound.
    (requirement,) = yaml.safe_load(path.read_text())["requirements"]
    assert requirement["max_relative_ir"] == pytest.approx(1.5 * 2 / 30, rel=0.3)
    path.write_text(f"{path.read_text()}seed: 1\n")
    Path("good").write_text("1.5 1")
    assert Gate.from_thresholds(path).verify()[0].verdict == "pass"
    Path("good").write_text("15 1")
    with pytest.raises(RequirementNotMet, match=": fail"):
        Gate.from_thresholds(path).verify()


@pytest.mark.parametrize(
    ("victim", "arguments", "cause"),
    [
        ("good", ["fair", "fine", *SHIFT], "no case is clearly fragile"),
        ("poor", ["bad", "collapsed", *SHIFT], "no case is clearly robust"),
        ("good", ["bad", "good.yaml", *SHIFT], "2 different checkpoints are too few"),
        ("good", ["bad", "copy", *SHIFT], "copy is the same model as good.yaml"),
        ("good", ["bad", "other.yaml", *SHIFT], "differ in env.kwargs"),
        ("good", ["bad", "fair", "--shift", "pgd=0.1"], "takes a corruption"),
        ("good", ["bad", "fair"], "needs a --shift"),
        ("contrary", ["bad", "fair", *SHIFT], "not clearly better than random actions"),
    ],
)
def test_checkpoints_that_support_no_bound_are_refused(
    victim, arguments, cause, capsys, monkeypatch
):
    monkeypatch.setattr(calibrating, "_LOGGED_EPISODES", 4)
    text = Path("fair.yaml").read_text()
    Path("other.yaml").write_text(text.replace("length: 12", "length: 13"))
    Path("contrary.yaml").write_text(text.replace("checkpoint: fair", "checkpoint: contrary"))
    Path("contrary").write_text("1 -9")
    assert calibrate(*arguments, victim=f"{victim}.yaml") == 1
    assert cause in capsys.readouterr().err
    assert not Path("gate").exists()


def test_a_screens_option_is_not_ignored_without_a_screen(capsys):
    assert main(["calibrate", "good.yaml", *SHIFT]) == 1
    assert "--shift is for the ACPC screen" in capsys.readouterr().err


def test_bounds_lie_halfway_to_the_nearest_fragile_case():
    ir, sr = np.array([0.1, 0.2, 0.288, 0.01]), np.array([1, 0.96, 1, 0.84])
    robust = np.array([True, True, False, False])
    assert propose_bounds(ir, sr, robust, strict=True) == ScreenBounds(0.24, 0.9)
    assert propose_bounds(ir[::2], sr[::2], robust[::-2], strict=False) is None


@pytest.mark.parametrize("seed", range(2))
def test_no_bounds_on_a_fine_grid_do_better(seed):
    random = np.random.default_rng(seed)
    ir, sr = random.integers(1, 20, (2, 40)) / 20
    robust = sr - ir + random.normal(0, 0.3, 40) > 0
    levels = np.arange(1, 41) / 40
    grid = [ScreenBounds(x, y).passes(ir, sr) for x in levels for y in levels]
    for strict in (False, True):
        allowed = [each for each in grid if not (strict and each[~robust].any())]
        passes = propose_bounds(ir, sr, robust, strict=strict).passes(ir, sr)
        best = max(balanced_accuracy(each, robust) for each in allowed)
        assert balanced_accuracy(passes, robust) == pytest.approx(best)
        assert not (strict and passes[~robust].any())
