"""`inference_delay` against closed forms, on a clock that the victim stamps on its plans."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from robustgate import Decision, Gate, GateError
from robustgate.evaluation.records import Condition
from robustgate.evaluation.scouting import Try
from robustgate.threats.goal import Goal
from tests.inside import runner_of
from tests.threats.watching import watch

STEPS, PLAYED, LENGTH, REST = 24, 4, 6, -1


class Clock(gymnasium.Env):
    """It shows the step. An episode fails if an action was made from too old an observation."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1e5, 1e5, (1,))

    def __init__(self, oldest=99, uneven=False):
        self.oldest, self.uneven = oldest, uneven

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now, self.is_fresh, self.mark = 0, True, self.np_random.uniform()
        self.last = STEPS - self.uneven * (seed % 7)
        return np.float32([0, self.mark]), {}

    def step(self, action):
        age = 0 if action[0] == REST else self.now - action[0] // 100
        self.is_fresh &= 0 <= age <= self.oldest
        self.now += 1
        is_over = self.now == self.last
        info = {"success": bool(is_over and self.is_fresh)}
        return (
            np.float32([self.now, self.mark + action[0]]),
            float(self.is_fresh / (1 + abs(age))),
            False,
            is_over,
            info,
        )


class Stamping:
    """Action k of the plan that it makes at step t is 100 t + k."""

    calls = 0

    def initial_state(self, batch):
        return torch.zeros(batch, LENGTH, 1), torch.zeros(batch, dtype=torch.long)

    def observe(self, observation, state, noise):
        chunk, place = state
        Stamping.calls += int((place == 0).sum())
        new = 100 * observation[:, None, :1] + torch.arange(LENGTH)[:, None]
        return new.where((place == 0)[:, None, None], chunk), place

    def act(self, belief, noise):
        return Decision(belief[0][torch.arange(len(belief[1])), belief[1]])

    def advance(self, belief, action):
        return belief[0], (belief[1] + 1) % PLAYED


class Planning(Stamping):
    def reads_observation(self, state):
        return state[1] == 0

    def plan_actions(self, belief, noise):
        return Decision(belief[0][:, :PLAYED])


class Tailed(Planning):
    def predict_action_chunk(self, belief, noise):
        places = (belief[1][:, None] + torch.arange(LENGTH)).clamp(max=LENGTH - 1)
        return belief[0].take_along_dim(places[..., None], 1)


class WithHistory(Tailed):
    """It also reads at the step before it plans, as Diffusion Policy does."""

    def reads_observation(self, state):
        return (state[1] == 0) | (state[1] == PLAYED - 1)


class Served(Tailed):
    is_seedable = has_gradients = False


class OneStep:
    def observe(self, observation, state, noise):
        return 100 * observation[:, :1]

    def act(self, belief, noise):
        return Decision(belief)


class Averaging:
    """It plays the mean of all that its last LENGTH plans say about this step."""

    def initial_state(self, batch):
        return torch.zeros(batch, LENGTH, 1), torch.zeros(batch, LENGTH, 1)

    def observe(self, observation, state, noise):
        new = 100 * observation[:, None, :1] + torch.arange(LENGTH)[:, None]
        return state[0] + new, state[1] + 1, new

    def act(self, belief, noise):
        return Decision((belief[0] / belief[1])[:, 0])

    def advance(self, belief, action):
        return tuple(torch.cat([x[:, 1:], torch.zeros_like(x[:, :1])], 1) for x in belief[:2])


class NewestPlan(Averaging):
    def plan_actions(self, belief, noise):
        return Decision(belief[2])


class Ensembled(NewestPlan):
    def predict_action_chunk(self, belief, noise):
        return belief[0] / belief[1]


class Flat(Tailed):
    def predict_action_chunk(self, belief, noise):
        return belief[0].flatten()


def victim(factory, **kwargs):
    env = {"id": f"{__name__}:Clock", "kwargs": kwargs}
    return {"format": "python", "factory": f"{__name__}:{factory}", "env": env}


def fault(client=None, **keys):
    return {"name": "inference_delay", "step_ms": 10, "rest": REST, "client": client, **keys}


def played(factory, threat, milliseconds, episode=0, **more):
    steps = watch(victim(factory, uneven=True), threat, milliseconds, **more).steps
    return [x.actions[x.timestep.episodes == episode].item() for x in steps if episode in x.places]


def asynchronous(step, delay, every, length):
    made = (step - delay) // every * every
    return REST if step < delay else 100 * made + min(step - made, length - 1)


def synchronous(step, delay, every):
    cycle, place = divmod(step - delay, every + delay)
    return REST if step < delay else 100 * cycle * (every + delay) + min(place, every - 1)


@pytest.mark.parametrize(("milliseconds", "delay"), [(2, 1), (21, 3), (70, 7)])
@pytest.mark.parametrize(
    ("factory", "every", "length"),
    [
        ("Tailed", PLAYED, LENGTH),
        ("WithHistory", PLAYED, LENGTH),
        ("Planning", PLAYED, PLAYED),
        ("Stamping", PLAYED, PLAYED),
        ("OneStep", 1, 1),
    ],
)
def test_both_clients_match_their_closed_form(factory, every, length, milliseconds, delay):
    assert played(factory, fault("async"), milliseconds) == [
        asynchronous(step, delay, every, length) for step in range(STEPS)
    ]
    assert played(factory, fault("sync"), milliseconds) == [
        synchronous(step, delay, every) for step in range(STEPS)
    ]


def test_an_ensemble_averages_only_the_plans_that_have_arrived():
    def mean(step):
        return np.mean([99 * made + step for made in range(max(step - LENGTH + 1, 0), step - 1)])

    expected = [REST, REST, *map(mean, range(2, STEPS))]
    assert played("Ensembled", fault("async"), 20) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("factory", "message"),
    [("Averaging", "revises its plan"), ("NewestPlan", "does not begin"), ("Flat", "must return")],
)
def test_a_plan_that_cannot_be_known_is_asked_for(factory, message):
    with pytest.raises(GateError, match=message):
        played(factory, fault("async"), 20)


def test_only_the_plans_of_scheduled_steps_are_late():
    window = {"name": "window", "start": 4, "length": 1}
    assert played("Tailed", fault("async"), 30, temporal=window)[:9] == [
        0,
        1,
        2,
        3,
        4,
        5,
        5,
        403,
        800,
    ]
    assert played("Tailed", fault("sync"), 20, temporal=window)[:11] == [
        *(0, 1, 2, 3, 3, 3, 400, 401, 402, 403, 1000)
    ]


@pytest.mark.parametrize("factory", ["Tailed", "OneStep"])
def test_an_episode_waits_alike_whatever_the_others_in_its_batch_do(factory):
    sometimes = {"temporal": {"name": "random", "probability": 0.5}}
    alone = played(factory, fault("sync"), 20, episodes=2, **sometimes)
    assert played(factory, fault("sync"), 20, episodes=6, **sometimes) == alone
    assert alone not in (played(factory, None, 0), played(factory, fault("sync"), 20))


def test_the_delay_comes_before_any_other_fault_of_the_actions():
    latency = {"severity": 10, "step_ms": 10, "rest": REST}
    late = played("Tailed", fault("async", after={"latency": latency}), 30)
    assert late == [REST, *played("Tailed", fault("async"), 30)[:-1]]


@pytest.mark.parametrize(("client", "plans"), [("async", 6), ("sync", 4)])
def test_a_served_victim_is_called_once_for_each_plan(client, plans):
    runner = runner_of(Gate(victim("Served"), episodes=4))
    threat = {"attack": fault(client), "objective": None, "temporal": "full", "budget": 20}
    before = Stamping.calls
    runner.watch(Condition(threat=threat), range(4))
    assert Stamping.calls - before == 4 * plans


def gate(oldest):
    return Gate(victim("Tailed", oldest=oldest), episodes=16)


@pytest.mark.slow
def test_without_a_client_both_must_hold_also_under_after():
    """The oldest action is D + 3 steps old under `async`, and 2 D + 3 under `sync`."""
    keys = {"step_ms": 10, "rest": REST}
    outer = {"name": "bias", "mask": [0], "after": {"inference_delay": {"severity": 20, **keys}}}
    for threat, severity in [(fault(), 20), (outer, 0.1)]:
        result = gate(5).success_rate(fault=threat, severity=severity).measure()
        values = {name: x["value"] for name, x in result.details["objectives"].items()}
        assert {name.removeprefix("bias, "): value for name, value in values.items()} == {
            "async client": 1,
            "sync client": 0,
        }


@pytest.mark.parametrize(("client", "held"), [("async", 130), (None, 60)])
@pytest.mark.slow
def test_a_breaking_point_skips_no_whole_step(client, held):
    holds = {"check": "success_rate", "min": 0.6}
    check = gate(16).breaking_point(fault=fault(client), range=[0, 200], holds=holds)
    details = check.require(min=20).details
    assert (details["held"], details["broke"]) == (held, held + 10)
    assert [level["severity"] for level in details["levels"]] == list(range(0, held + 11, 10))


@pytest.mark.slow
def test_fuzz_finds_the_client_that_breaks():
    faults = {"inference_delay": {"max": 30, "step_ms": 10, "rest": REST}}
    holds = {"check": "success_rate", "min": 0.6}
    assert gate(9).fuzz(faults=faults, holds=holds).require().verdict == "pass"
    with pytest.raises(AssertionError, match="inference_delay"):
        gate(6).fuzz(faults=faults, holds=holds).require()


@pytest.mark.slow
def test_a_search_plays_each_episode_at_its_own_delay():
    runner = runner_of(gate(7))
    threat = {"attack": fault("sync"), "objective": None, "temporal": "full", "budget": 30}
    tries = [Try([level], episode=0) for level in (0, 10, 20, 30)]
    found = runner.sweep(Condition(threat=threat), Goal(metric="success"), range(1), tries)
    assert [score for _, score in found] == [1, 1, 1, 0]
