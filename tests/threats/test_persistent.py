"""The attack that carries its perturbation, on victims whose worst case has a closed form."""

import numpy as np
import pytest
import torch
import yaml

from robustgate import Decision, Gate
from robustgate.cli.main import main
from robustgate.evaluation.records import Condition
from robustgate.threats.gradient import Persistent
from tests.inside import runner_of
from tests.project import ROOT
from tests.threats.test_chunks import STEPS, Still
from tests.toys import toy

BUDGET, KEEP = 0.1, 0.8
STACK = {"frame_stack": {"frames": 4, "padding": "repeat"}}


class Direct:
    def observe(self, observation, state, noise):
        return observation

    def act(self, belief, noise):
        return Decision(belief)


class MeanFrame(Direct):
    def observe(self, observation, state, noise):
        return observation.mean(1, keepdim=True)


class Leaky(Direct):
    def initial_state(self, batch):
        return torch.zeros(batch, 1)

    def observe(self, observation, state, noise):
        return KEEP * state + (1 - KEEP) * observation

    def advance(self, belief, action):
        return belief

    def latent(self, belief):
        return belief

    def predict(self, belief, action, noise):
        return belief


class Differencing(Direct):
    def observe(self, observation, state, noise):
        return observation[:, 1:] - 0.9 * observation[:, :1]


class Ragged(Still):
    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.steps >= STEPS - (self.pay > 1) * 7, info


def victim_of(policy, task="Still", **env):
    factory = f"{__file__}:{policy.__name__}"
    return {"format": "python", "factory": factory, "env": {"id": f"{__file__}:{task}", **env}}


def gate_of(policy, **env):
    return Gate(victim_of(policy, **env), device="cpu", episodes=16, worst_return=0)


def kept(gate, attack="persistent", objective="policy", **keys):
    return gate.retention(attack=attack, objective=objective, budget=BUDGET, **keys).measure().value


def leaky_optimum(attacked):
    belief, lost = 0, 0
    for step in range(STEPS):
        belief = KEEP * belief + (1 - KEEP) * BUDGET * attacked(step)
        lost += belief
    return 1 - lost / STEPS


def test_a_frame_stack_does_not_average_it_away():
    gate = gate_of(MeanFrame, **STACK)
    assert kept(gate) == pytest.approx(1 - BUDGET, abs=1e-3)
    assert kept(gate, "pgd") > 0.93


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("objective", ["policy", "latent", "rollout"])
def test_it_reaches_the_optimum_on_a_leaky_memory(objective, norm):
    found = kept(gate_of(Leaky), {"name": "persistent", "norm": norm}, objective)
    assert found == pytest.approx(leaky_optimum(lambda step: True), abs=1e-3)


@pytest.mark.parametrize(
    ("temporal", "attacked"),
    [
        ("first_half", lambda step: step < STEPS / 2),
        ("second_half", lambda step: step >= STEPS / 2),
        ("sparse", lambda step: step % 4 == 0),
    ],
)
def test_it_keeps_its_side_under_every_schedule(temporal, attacked):
    found = kept(gate_of(Leaky), temporal=temporal)
    assert found == pytest.approx(leaky_optimum(attacked), abs=1e-3)


def test_it_changes_sides_against_a_victim_that_takes_differences():
    gate = gate_of(Differencing, frame_stack={"frames": 2, "padding": "zeros"})
    lost = BUDGET + 1.9 * BUDGET * (STEPS - 1)
    assert kept(gate) == pytest.approx(1 - lost / STEPS, abs=1e-3)


def test_it_crosses_the_whole_budget_in_one_step():
    """The side that flips a linear classifier changes at random from step to step."""
    gate = Gate(toy("scores", "Choose"), episodes=32, worst_return=0)
    assert kept(gate) == kept(gate, "fgsm") < 0.95


def test_it_passes_through_smoothing_whole():
    victim = victim_of(Direct) | {"defense": "temporal_smoothing"}
    assert kept(Gate(victim, episodes=16, worst_return=0)) == pytest.approx(1 - BUDGET, abs=1e-3)


@pytest.mark.parametrize("temporal", ["full", {"name": "random", "probability": 0.6}])
def test_its_loss_counts_the_harm_of_earlier_steps(temporal, monkeypatch):
    """The truth is always 0, so an honest memory is too, and the loss is the squared belief."""
    losses, search = [], Persistent.search

    def recording(self, problem, noise):
        found = search(self, problem, noise)
        losses.append(found.found.loss)
        return found

    monkeypatch.setattr(Persistent, "search", recording)
    threat = {"attack": "persistent", "objective": "policy", "budget": BUDGET, "temporal": temporal}
    runner_of(gate_of(Leaky, task="Ragged")).watch(Condition(threat=threat), range(8), lambda _: 0)
    assert len({len(loss) for loss in losses}) > 1
    largest, one_step = float(torch.cat(losses).max().sqrt()), (1 - KEEP) * BUDGET
    assert 3 * one_step < largest <= BUDGET * (1 - KEEP**STEPS) + 1e-6


def test_an_earlier_schedule_does_not_change_it():
    victim = yaml.safe_load((ROOT / "fixtures/reacher_plain/victim.yaml").read_text())
    victim |= {x: f"{ROOT}/fixtures/reacher_plain/{victim[x]}" for x in ("factory", "checkpoint")}
    victim["env"]["max_steps"] = 6
    runner = runner_of(Gate(victim, device="cpu", episodes=2))

    def received(runner, temporal):
        threat = {"attack": "persistent", "objective": "policy", "budget": 0.03}
        steps = []
        runner.watch(Condition(threat=threat | {"temporal": temporal}), range(2), steps.append)
        return torch.stack([step.received for step in steps])

    fresh = received(runner.on(runner.loaded, runner.sampling), "full")
    received(runner, "first_half")
    assert torch.equal(received(runner, "full"), fresh)


@pytest.mark.slow
def test_the_fuzzer_finds_with_it_what_pgd_misses():
    gate = gate_of(MeanFrame, **STACK)
    found = gate.fuzz(attacks=["pgd", "persistent"], budget=BUDGET, examples=3).measure()
    assert found.value == pytest.approx(1 - BUDGET, abs=1e-3)
    assert "persistent" in found.details["requirement"]


class Holding(Still):
    """The best action is the observation, which is drawn once an episode."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-3, 3, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        _, reward, *ends = super().step(action - self.goal)
        return self.goal, reward, *ends


@pytest.mark.slow
def test_calibrate_writes_it_where_it_is_the_stronger(tmp_path):
    victim, path = tmp_path / "victim.yaml", tmp_path / "thresholds.yaml"
    victim.write_text(yaml.safe_dump(victim_of(MeanFrame, "Holding", **STACK)))
    assert main(["calibrate", str(victim), "--out", str(path), "--no-release"]) == 0
    assert yaml.safe_load(path.read_text())["requirements"][-1]["attack"]["name"] == "persistent"
