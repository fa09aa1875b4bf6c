"""A threatened batch is a batch: levels by episode, draws on record, and saving."""

from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx

from robustgate import Decision, Gate, GateError, RequirementNotMet
from robustgate.envs.batch import EpisodeBatch
from robustgate.policy.player import Player
from robustgate.threats.model import threat_from
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.threatened import Threatened
from tests.bodies import MASS, STEP, body
from tests.inside import runner_of
from tests.robots import published
from tests.threats.watching import watch
from tests.toys import WEIGHTS, Track, toy


def threatened(written, threat, levels, *, is_played=False, length=20, **keys):
    runner, seeds = runner_of(Gate(written)), range(len(levels))
    player = Player(runner.shipped, seeds) if is_played else None
    schedule = Schedule(Temporal(name="full"), lambda: np.full(len(levels), length))
    batch = EpisodeBatch(runner.loaded.environment, seeds)
    return Threatened(batch, threat_from(threat), levels, schedule, player, **keys), player


def speeds_after(batch, steps, action=1.0):
    for _ in range(steps):
        batch.observe()
        batch.step(np.full((len(batch), 2), action, np.float32))
    return batch.observe()[:, :2]


def test_each_episode_has_its_own_level():
    loads = np.array([0, 1, 6, 1])
    batch, _ = threatened(body(), "payload", loads)
    assert speeds_after(batch, 1)[:, 0] == approx(STEP / (MASS + loads), rel=1e-4)
    batch, _ = threatened(body(), "latency", [0, 20, 40])
    assert speeds_after(batch, 3)[:, 0] == approx(np.array([3, 2, 1]) * STEP / MASS, rel=1e-4)
    batch, _ = threatened(toy(), "bias", [0.1, 0, 0.3])
    offsets = batch.observe() - batch.timestep.clean.numpy()
    assert np.abs(offsets) == approx(np.outer([0.1, 0, 0.3], np.ones(4)), abs=1e-6)
    assert np.sign(offsets[2]) == approx(np.sign(batch.draws[2]["bias.sides"]))


def test_a_record_keeps_the_draws_that_acted():
    pushed = watch(body(action=0), "push", 2.0)
    for record, speed in zip(pushed.records, pushed.steps[-1].timestep.clean, strict=True):
        angle = np.radians(record.draws["push.direction"])
        assert speed.numpy()[:2] == approx([2 * np.cos(angle), 2 * np.sin(angle)], abs=1e-5)
        assert record.onset == int(19 * record.draws["push.moment"])


def test_draws_can_be_given():
    given = [
        {"push.direction": 90, "push.moment": 0.2},
        {"push.direction": 180, "push.moment": 0.6},
    ]
    batch, _ = threatened(body(), "push", [1, 3], draws=given)
    assert speeds_after(batch, 5, action=0) == approx(np.array([[0, 1], [0, 0]]), abs=1e-6)
    assert speeds_after(batch, 8, action=0) == approx(np.array([[0, 1], [-3, 0]]), abs=1e-6)
    assert batch.draws == given


def test_an_attack_needs_a_victim():
    with pytest.raises(GateError, match="pgd needs a victim"):
        threatened(toy(), "pgd", [0.1])


def played(batch, player, steps):
    seen = []
    while len(batch) and len(seen) < steps:
        observations = batch.observe()
        rewards, going = batch.step(
            player.controller.for_environment(player.select_action(observations))
        )
        player.keep(going)
        seen.append((observations.numpy().tobytes(), rewards.tobytes()))
    return seen, batch.evidence()


@pytest.mark.parametrize("robot", ["g1", "g1_isaaclab"], ids=["an LSTM", "histories"])
def test_a_saved_episode_repeats_to_the_last_bit(external, robot):
    after = {"latency": 30, "payload": 2, "delay": 1, "gaussian_noise": 0.01, "stuck_action": 0.2}
    written, push = published(robot, external, seconds=1.2), {"name": "push", "after": after}
    batch, player = threatened(written, push, [0.5, 6], is_played=True, length=60)
    played(batch, player, 8)
    saved = batch.save()
    first = played(batch, player, 60)
    assert not len(batch) and all(episode["onset"] > 8 for episode in first[1])
    for _ in range(2):
        batch.restore(saved)
        assert played(batch, player, 60) == first


class Server:
    """Reads all features but the last, and adds noise of its own that nobody can seed."""

    is_seedable = False

    def __init__(self):
        self._draw = partial(np.random.default_rng(0).normal, 0, 0.01)

    def observe(self, observation, state, noise):
        return observation[:, :3] @ torch.tensor(WEIGHTS[:3, None])

    def act(self, belief, noise):
        return Decision(belief + torch.tensor(self._draw(belief.shape)).float())


def test_noise_of_its_own_is_no_sign_that_a_threat_reached_a_victim():
    check = Gate(toy(f"{__name__}:Server"), episodes=32, worst_return=0).retention
    result = check(corruption="bias", severity=0.02).require(min=0.8)
    assert any("cannot be seeded" in note for note in result.notes)
    with pytest.raises(RequirementNotMet, match="could not have mattered"):
        check(corruption={"name": "bias", "mask": [0, 1, 2]}, severity=9).require(min=0.8)
    deaf = Gate(toy(f"{__name__}:Server") | {"env": f"{__name__}:Deaf"}, episodes=32)
    fault = {"name": "tests.bodies:offset", "kind": "action_fault"}
    with pytest.raises(RequirementNotMet, match="same to the last bit"):
        deaf.violation_rate(violation="terminated", fault=fault, severity=1).require(max=0.2)


class Deaf(Track):
    def step(self, action):
        return super().step([0])
