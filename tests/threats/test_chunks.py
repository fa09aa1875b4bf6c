"""Policies that read an observation, plan several actions and play them out."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from robustgate import Decision, Gate, GateError, RequirementNotMet
from robustgate.core.noise import Noise
from robustgate.policy.controller import Timestep
from robustgate.threats.losses import loss_at
from tests.inside import runner_of

LENGTH, STEPS = 5, 20
GAINS = torch.tensor([0.0, 1, 1, 1, 1])


class Still(gymnasium.Env):
    """The observation is always 0, and a step pays 1 less the size of the action."""

    observation_space = Box(-9, 9, (1,))

    def __init__(self, discrete=False):
        self.action_space = Discrete(2) if discrete else Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.pay = 0, self.np_random.uniform(0.99, 1.01)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = self.pay * (1 - float(np.abs(action).sum()))
        return np.zeros(1, np.float32), reward, False, self.steps >= STEPS, {}


class Chunks:
    """The first action ignores the observation, and the other four repeat it."""

    def chunk(self, observation):
        return observation[:, None] * GAINS[:, None]

    def initial_state(self, batch):
        return torch.zeros(batch, LENGTH, 1), torch.zeros(batch, dtype=torch.long)

    def observe(self, observation, state, noise):
        chunk, place = state
        return self.chunk(observation).where((place == 0)[:, None, None], chunk), place

    def act(self, belief, noise):
        chunk, place = belief
        return Decision(chunk[torch.arange(len(place)), place])

    def advance(self, belief, action):
        return belief[0], (belief[1] + 1) % LENGTH


class Declared(Chunks):
    def reads_observation(self, state):
        return state[1] == 0

    def plan_actions(self, belief, noise):
        return Decision(belief[0])


class Choosing(Chunks):
    def act(self, belief, noise):
        score = super().act(belief, noise).action
        logits = torch.cat([torch.full_like(score, 0.05), score], 1)
        return Decision(logits.argmax(1), logits=logits)


class Ensembling(Chunks):
    """It reads at every step, and adds up what its last five plans say about this one."""

    def initial_state(self, batch):
        return torch.zeros(batch, LENGTH, 1)

    def observe(self, observation, state, noise):
        return state + self.chunk(observation) / 4

    def act(self, belief, noise):
        return Decision(belief[:, 0])

    def advance(self, belief, action):
        return torch.cat([belief[:, 1:], torch.zeros_like(belief[:, :1])], 1)


class History(Ensembling):
    """An ordinary recurrent policy, whose state has the shape of a plan."""

    def observe(self, observation, state, noise):
        return torch.cat([state[:, 1:], observation[:, None]], 1)

    def act(self, belief, noise):
        return Decision(belief.mean(1))

    def advance(self, belief, action):
        return belief


class FlatEnsembling(Ensembling):
    """Its state does not have the shape of a plan."""

    def initial_state(self, batch):
        return torch.zeros(batch, LENGTH)

    def observe(self, observation, state, noise):
        return super().observe(observation, state[..., None], noise)

    def advance(self, belief, action):
        return super().advance(belief, action)[..., 0]


class Fading(History):
    """An ordinary recurrent policy, in which a reading lingers."""

    def initial_state(self, batch):
        return torch.zeros(batch, 1, 1)

    def observe(self, observation, state, noise):
        return 0.9 * state + observation[:, None]


class OlderFrame:
    def observe(self, observation, state, noise):
        return observation[:, :1]

    def act(self, belief, noise):
        return Decision(belief)


class RepeatedFirst(Declared):
    def plan_actions(self, belief, noise):
        return Decision(belief[0][:, :1].expand(-1, LENGTH, -1) + 1)


class ShortEnsemble(FlatEnsembling):
    def plan_actions(self, belief, noise):
        return Decision(belief[:, :1])


class Detached(Chunks):
    def chunk(self, observation):
        return super().chunk(observation.detach())


class Stacked(Declared):
    """It plans from the older of two frames, which comes at a step that it does not read."""

    def chunk(self, observation):
        return super().chunk(observation[:, :1])


class Peeking(Declared):
    def observe(self, observation, state, noise):
        return self.chunk(observation), state[1]


class FirstActionAsPlan(Declared):
    def plan_actions(self, belief, noise):
        return self.act(belief, noise)


class ShortPlan(Declared):
    def plan_actions(self, belief, noise):
        return Decision(belief[0][:, :1])


class Valued(Chunks):
    def q(self, belief, action):
        return -action.abs().sum(1)


class Unseeded:
    is_seedable = False

    def observe(self, observation, state, noise):
        draws = np.random.default_rng().normal(0, 1e-3, observation.shape)
        return observation + torch.from_numpy(draws).float()

    def act(self, belief, noise):
        return Decision(belief)


def gate_of(policy, **env):
    task = {"id": f"{__file__}:Still", "kwargs": {"discrete": policy is Choosing}, **env}
    victim = {"format": "python", "factory": f"{__file__}:{policy.__name__}", "env": task}
    return Gate(victim, device="cpu", episodes=16, worst_return=0)


def controller_of(policy):
    return runner_of(gate_of(policy)).shipped


def first_steps(controller):
    memory, rows, noise = controller.initial_memory(2), torch.zeros(2, 1), Noise.from_seeds([0, 1])
    for step in range(2 * LENGTH):
        yield Timestep(step, np.arange(2), rows, memory, (), noise)
        memory = controller.step(rows, memory, noise)[1]


@pytest.mark.parametrize("policy", [Chunks, Declared, Choosing])
def test_only_planning_steps_respond(policy):
    controller = controller_of(policy)
    responds = [controller.responds(timestep).tolist() for timestep in first_steps(controller)]
    assert controller.plan_length == LENGTH
    assert responds == [[step % LENGTH == 0] * 2 for step in range(2 * LENGTH)]


@pytest.mark.parametrize("policy", [History, Fading])
def test_a_history_is_no_plan(policy):
    assert controller_of(policy).plan_length == 1


@pytest.mark.parametrize("policy", [Chunks, Declared])
def test_the_loss_covers_the_whole_plan(policy):
    controller = controller_of(policy)
    loss = loss_at(next(first_steps(controller)), controller, "policy", 1)
    assert loss(torch.tensor([[0.5], [2.0]])).tolist() == [4 * 0.5**2, 4 * 2.0**2]


@pytest.mark.parametrize(("policy", "kept"), [(Chunks, 0.92), (Declared, 0.92), (Choosing, 0.2)])
def test_pgd_reaches_the_actions_after_the_first(policy, kept):
    result = gate_of(policy).retention(attack="pgd", objective="policy", budget=0.1).measure()
    assert result.value == pytest.approx(kept, abs=1e-3)
    assert result.verdict is None


def test_a_frame_stack_carries_a_reading_into_the_next_plan():
    gate = gate_of(Stacked, frame_stack={"frames": 2, "padding": "repeat"})
    result = gate.retention(attack="pgd", objective="policy", budget=0.1).measure()
    assert (result.value, result.verdict) == (pytest.approx(0.92, abs=1e-3), None)


def test_a_frame_that_is_only_read_later_is_attacked():
    gate = gate_of(OlderFrame, frame_stack={"frames": 2, "padding": "repeat"})
    result = gate.retention(attack="pgd", objective="policy", budget=0.1).measure()
    assert (result.value, result.verdict) == (pytest.approx(0.9, abs=1e-3), None)


@pytest.mark.parametrize("policy", [Ensembling, FlatEnsembling])
def test_an_ensembled_plan_is_attacked_as_a_whole(policy):
    controller = controller_of(policy)
    loss = loss_at(next(first_steps(controller)), controller, "policy", 1)
    assert loss(torch.tensor([[4.0], [0.0]])).tolist() == [4.0, 0.0]


@pytest.mark.parametrize("policy", [Ensembling, FlatEnsembling])
def test_ensembling_does_not_cancel_the_attack(policy):
    """The action grows by a quarter of a steady offset at each of the first four steps."""
    result = gate_of(policy).retention(attack="pgd", objective="policy", budget=0.1).measure()
    lost = sum(0.1 * min(step, 4) / 4 for step in range(STEPS)) / STEPS
    assert result.value == pytest.approx(1 - lost, abs=1e-3)


def test_a_plan_without_gradients_is_still_blind():
    with pytest.raises(RequirementNotMet, match="on 100% of the steps"):
        gate_of(Detached).retention(attack="pgd", budget=0.1).require(min=0.5)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Peeking, "`reads_observation` is false at step 1"),
        (FirstActionAsPlan, "the plan's steps"),
        (ShortPlan, "plays 5 actions after one reading"),
        (ShortEnsemble, "plays 5 actions after one reading"),
        (RepeatedFirst, "another action for step 1"),
    ],
)
def test_a_false_declaration_is_refused(policy, message):
    with pytest.raises(GateError, match=message):
        gate_of(policy).clean_return().measure()


def test_a_critic_cannot_judge_a_plan():
    with pytest.raises(GateError, match="plans 5 at a time"):
        gate_of(Valued).retention(attack="pgd", objective="critic", budget=0.1).measure()


def test_an_unseedable_victim_is_judged():
    result = gate_of(Unseeded).retention(attack="pgd", budget=0.1).measure()
    assert result.value == pytest.approx(0.9, abs=0.01)
