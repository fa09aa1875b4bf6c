"""`parity` on exports that are right, and on ones with a planted fault."""

import copy
import shutil

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from torch import nn

from robustgate import Decision, Gate, GateError, RequirementNotMet
from tests.formats.anywhere import Anywhere, victim
from tests.formats.recurrent import InPlace, Recurrent, as_onnx, scripted

pytestmark = pytest.mark.filterwarnings("ignore")


class Commanded(Anywhere):
    """Its last feature never varies, and its episodes differ in length."""

    def __init__(self, acts="wide", gain=1.0, length=None):
        super().__init__(acts=acts)
        self.observation_space = gymnasium.spaces.Box(-9, 9, (3,))
        self.gain, self.fixed = gain, length

    def reset(self, *, seed=None, options=None):
        self.length = self.fixed or 3 + seed % 3
        return super().reset(seed=seed)

    def _seen(self):
        return super()._seen() * np.float32([1, 1, 0])

    def step(self, action):
        return super().step(self.gain * action)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def saved(tmp_path):
    """Makes the settings of a module as TorchScript, or of a file."""

    def save(module, name="policy", env=None, **keys):
        is_file = not isinstance(module, nn.Module)
        path = module if is_file else scripted(module, tmp_path / f"{name}.pt")
        spec = victim("onnx" if path.suffix == ".onnx" else "torchscript", path, **keys)
        return spec | {"env": {"id": f"{__name__}:Commanded", "kwargs": env or {}}}

    return save


@pytest.fixture
def parity(tmp_path):
    def compare(spec, reference, **keys):
        (file := tmp_path / "reference.yaml").write_text(yaml.safe_dump(reference))
        return Gate(spec).parity(reference=file, episodes=4, **keys)

    return compare


def judged(check, bound=1e-4):
    (case,) = check._cases(bounded=True, max=bound)
    return check._gate._judge(case)


def changed(module, change):
    with torch.no_grad():
        change(module := copy.deepcopy(module))
    return module


def test_a_recurrent_export_acts_like_its_source(tmp_path, saved, parity):
    network = Recurrent()
    export = saved(as_onnx(network, tmp_path / "policy.onnx"))
    result = parity(export, saved(InPlace(network), "source")).require(max=1e-5)
    assert (result.episodes, result.details["first"]) == (8, None)
    assert result.details["steps"] == 1.5 * result.env_steps


def test_the_value_is_the_largest_difference(saved, parity):
    source = nn.Sequential(nn.Linear(3, 2), nn.Softsign())
    shifted = nn.Sequential(*source, nn.Linear(2, 2))
    shifted[2].load_state_dict({"weight": torch.eye(2), "bias": torch.tensor([0.0, 0.25])})
    keys = {"action_range": "env"}
    check = parity(saved(shifted, **keys), saved(source, "source", **keys))
    measured = check.measure()
    assert (measured.verdict, measured.value) == (None, pytest.approx(0.25))
    assert check.require(max=0.26).passed
    with pytest.raises(RequirementNotMet, match=r"first differs .* step 0, action 1: the victim"):
        check.require(max=0.24)


def test_a_lost_normaliser_and_swapped_joints_fail(saved, parity, monkeypatch):
    monkeypatch.setattr("robustgate.envs.simulator.Simulator.action_names", ("hip", "knee"))
    source = nn.Linear(3, 2)
    reference = saved(source, "source", normalize={"mean": 0.1, "std": 1.0})
    assert judged(parity(saved(source), reference)).verdict == "fail"
    swapped = changed(source, lambda x: [each.copy_(each.flip(0)) for each in x.parameters()])
    result = judged(parity(saved(swapped), saved(source, "source")))
    assert result.verdict == "fail" and "step 0, hip" in result.notes[0]


class Forgetful(InPlace):
    def forward(self, x):
        x, (h, _) = self.rnn(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        return self.head(x.squeeze(0))


class Summing:
    """With `leaks`, an episode starts from the last state that any reached."""

    def __init__(self, leaks):
        self.leaks, self.left = leaks, torch.zeros(1, 2)

    def initial_state(self, batch):
        return self.left.repeat(batch, 1)

    def observe(self, observation, state, noise):
        return state + observation[:, :2] / 100

    def act(self, belief, noise):
        return Decision(belief)

    def advance(self, belief, action):
        self.left = belief[:1].clone() if self.leaks else self.left
        return belief


@pytest.mark.slow
def test_faults_of_memory_fail(tmp_path, saved, parity):
    network = Recurrent()
    reference = saved(InPlace(network), "source")
    used = changed(InPlace(network), lambda module: module(torch.ones(1, 3)))
    crossed = as_onnx(network, tmp_path / "policy.onnx", outputs=("c_out", "h_out"))
    for export, step in ((used, 0), (Forgetful(network), 1), (crossed, 1)):
        result = judged(parity(saved(export), reference))
        assert (result.verdict, result.details["first"]["step"]) == ("fail", step)
    leaking, sound = (
        {"format": f"{__name__}:Summing", "kwargs": {"leaks": each}, "env": reference["env"]}
        for each in (True, False)
    )
    assert judged(parity(leaking, sound)).verdict == "fail"


def test_a_fault_behind_a_feature_that_never_varies_fails(saved, parity):
    source = nn.Linear(3, 2)
    wrong = changed(source, lambda module: module.weight[:, 2].neg_())
    result = judged(parity(saved(wrong), saved(source, "source")))
    assert (result.verdict, result.details["by_condition"]["clean"]) == ("fail", 0)


class Unbounded(Commanded):
    """It declares no bounds, and its first two features stay between 2 and 6."""

    def __init__(self, **keys):
        super().__init__(**keys)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def _seen(self):
        return np.float32([*np.random.default_rng([self.seed, self.steps]).uniform(2, 6, 2), 0])


def unbounded(spec):
    return spec | {"env": spec["env"] | {"id": f"{__name__}:Unbounded"}}


class Limited(nn.Module):
    def __init__(self, low, high):
        super().__init__()
        self.low, self.high = torch.tensor(low), torch.tensor(high)

    def forward(self, x):
        return x.clamp(self.low, self.high)


@pytest.mark.slow
@pytest.mark.parametrize("acts", ["wide", "two"])
@pytest.mark.parametrize(
    "limits", [(-6.5, 6.5), (-30.0, 30.0), ([-1e9, 1.0, -1e9], [1e9, 1e9, 1e9])]
)
def test_a_clip_beyond_the_observed_range_must_be_on_both_sides(saved, parity, acts, limits):
    network, env = nn.Sequential(nn.Linear(3, 16), nn.ELU(), nn.Linear(16, 2)), {"acts": acts}
    clipping = nn.Sequential(Limited(*limits), network)
    bare, clipped, again = (
        unbounded(saved(module, name, env, action_range="env" if acts == "wide" else None))
        for name, module in dict(a=network, b=clipping, c=nn.Sequential(clipping)).items()
    )
    for export, reference in ((bare, clipped), (clipped, bare)):
        result = judged(parity(export, reference))
        assert (result.verdict, result.details["first"]["condition"]) == ("fail", "stretched")
    assert not any(judged(parity(again, clipped)).details["by_condition"].values())


def test_a_normaliser_that_lost_its_limit_fails(saved, parity):
    source, statistics = nn.Linear(3, 2), {"mean": 4.0, "std": 1.0}
    export = unbounded(saved(source, normalize=statistics | {"clip": 1e9}))
    reference = unbounded(saved(source, "source", normalize=statistics | {"clip": 10}))
    assert judged(parity(export, reference)).verdict == "fail"


class Rooted(nn.Linear):
    def forward(self, x):
        return nn.functional.linear((x + 1).sqrt(), self.weight, self.bias)


@pytest.mark.parametrize("first", [nn.Linear, Rooted])
def test_rounding_and_a_shared_nan_far_away_do_not_fail_a_sound_export(
    tmp_path, saved, parity, first
):
    source = nn.Sequential(first(3, 256), nn.ELU(), nn.Linear(256, 2))
    torch.onnx.export(source, (torch.ones(1, 3),), export := tmp_path / "a.onnx", dynamo=False)
    pair = (unbounded(saved(made, "source", clip_actions=False)) for made in (export, source))
    assert parity(*pair).require(max=3e-6).passed


def test_discrete_choices_differ_by_one_or_not_at_all(saved, parity):
    source, keys = nn.Linear(3, 2), {"env": {"acts": "two"}}
    reference = saved(source, "source", **keys)
    doubled = changed(source, lambda x: [each.mul_(2) for each in x.parameters()])
    assert parity(saved(doubled, **keys), reference).require(max=0).value == 0
    check = parity(saved(changed(source, lambda x: x.weight.neg_()), **keys), reference)
    assert (judged(check, 0.5).verdict, judged(check, 1).verdict) == ("fail", "unreliable")


@pytest.mark.slow
def test_agreement_that_shows_nothing_is_unreliable(tmp_path, saved, parity):
    def doubt(spec, reference, bound=1e-4):
        result = judged(parity(spec, reference), bound)
        assert result.verdict == "unreliable"
        return result.notes[0]

    reference = saved(source := nn.Linear(3, 2), "source")
    twin = shutil.copy(tmp_path / "source.pt", tmp_path / "twin.pt")
    assert "the same checkpoint" in doubt(saved(twin), reference)
    assert "a constant action would meet" in doubt(saved(nn.Linear(3, 2)), reference, 100)
    high, higher = (changed(source, lambda x, by=by: x.bias[0].add_(by)) for by in (50, 60))
    assert "clipping hides" in doubt(saved(high), saved(higher, "higher"))
    network, short = Recurrent(), {"env": {"length": 1}}
    pair = saved(Forgetful(network), **short), saved(InPlace(network), "lstm", **short)
    assert "after one step" in doubt(*pair)


class Breaking(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + 0 * x[:, 2:].sqrt()


def test_what_cannot_be_compared_is_an_error(tmp_path, saved, parity):
    source = nn.Linear(3, 2)
    (breaking := Breaking(3, 2)).load_state_dict(source.state_dict())
    reference = saved(source, "source")
    for spec, cause in [
        (saved(breaking, "nan"), "the victim gave NaN"),
        (saved(source, env={"acts": "unit"}), "the victim's actions are"),
        (saved(source, env={"gain": 2}), "environment is not that of"),
        (victim("torchscript", scripted(nn.Linear(3, 2), tmp_path / "b.pt")), "is not that of"),
    ]:
        with pytest.raises(GateError, match=cause):
            parity(spec, reference).require(max=1)
    for file, cause in (("none.yaml", "expected a victim file"), ("source.pt", "which is YAML")):
        with pytest.raises(GateError, match=cause):
            Gate(reference).parity(reference=tmp_path / file)


@pytest.mark.slow
def test_a_gate_sees_a_new_reference_through_its_cache(project, saved):
    source, file = nn.Linear(3, 2), project.folder / "source.yaml"
    export = project.folder / "policy.onnx"
    torch.onnx.export(source, (torch.zeros(1, 3),), export, dynamo=False)
    file.write_text(yaml.safe_dump(saved(source, "source")))
    requirement = {"check": "parity", "reference": str(file), "episodes": 2, "max": "1e-4"}
    project.thresholds(requirement, victim=saved(export))
    assert project.run().results["checks"][0]["verdict"] == "pass"
    saved(nn.Linear(3, 2), "source")
    outcome = project.run()
    assert outcome.results["checks"][0]["verdict"] == "fail"
    assert "first differs" in outcome.output
