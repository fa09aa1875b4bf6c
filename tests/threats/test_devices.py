"""On torch's `meta` device, a tensor made on the CPU or a value read back to the host raises."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from robustgate import Gate, Noise
from robustgate.config.defense import Defense
from robustgate.defenses.chain import Smoothing
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.policy.controller import Timestep
from robustgate.policy.player import Player
from robustgate.threats.base import Context
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.model import threat_from
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.threatened import Threatened
from tests.inside import runner_of
from tests.project import ROOT

META = torch.device("meta")


def on_meta(name):
    controller = runner_of(Gate(ROOT / "fixtures" / name / "victim.yaml", device="cpu")).shipped
    smoothing = Smoothing(Defense(name="median_smoothing"))
    controller = replace(
        controller, victim=controller.victim.to(META), device=META, filters=(smoothing,)
    )
    rows, noise = (
        torch.zeros(2, controller.sensors.size, device=META),
        Noise.from_seeds([0, 1], META),
    )
    return controller, Timestep(0, np.arange(2), rows, controller.initial_memory(2), (), noise)


@pytest.fixture(scope="module")
def victims():
    return {name: on_meta(name) for name in ("lander_dqn", "lander_sac", "reacher_plain")}


@pytest.mark.parametrize(
    ("victim", "attack", "objective"),
    [
        *(("reacher_plain", {"name": "fgsm"}, objective) for objective in OBJECTIVES),
        ("reacher_plain", {"name": "square", "queries": 3, "norm": "l2"}, "policy"),
        ("lander_dqn", {"name": "pgd", "steps": 2, "momentum": 0.5, "restarts": 2}, "critic"),
        ("lander_dqn", {"name": "jsma", "steps": 2}, "policy"),
        ("lander_sac", {"name": "pgd", "steps": 2, "norm": "l2"}, "critic"),
        ("lander_sac", {"name": "square", "queries": 3}, "policy"),
    ],
)
def test_an_attack_stays_on_the_victims_device(victims, victim, attack, objective):
    controller, timestep = victims[victim]
    hooks = threat_from(attack).reset(Context(0.03, objective, controller), timestep.noise)
    with torch.no_grad():
        point = hooks.observation(timestep)
    assert (point.device, point.shape) == (META, timestep.clean.shape)


@pytest.mark.parametrize(
    "name", ["gaussian_noise", "bias", "dropout", "jitter", "occlusion", "brightness"]
)
def test_a_corruption_stays_on_the_victims_device(victims, name):
    controller, timestep = victims["reacher_plain"]
    hooks = threat_from(name).reset(Context(1, None, controller), timestep.noise)
    assert hooks.observation(timestep).device == META


def attack_one_step(controller, timestep):
    """The batch is a stand-in, since a simulator's observations always start on the host."""
    rows = np.zeros(timestep.clean.shape, np.float32)
    environment = SimpleNamespace(sensors=controller.sensors, actions=controller.actions)
    stats = [EpisodeStats(0), EpisodeStats(1)]
    batch = SimpleNamespace(
        environment=environment, episode_stats=stats, rows=[0, 1], observe=lambda _: rows
    )
    threat, schedule = (
        threat_from({"name": "pgd", "steps": 2}),
        Schedule(Temporal(name="full"), list),
    )
    victim, context = Player(controller, [0, 1]), Context(0.03, "policy", controller)
    return torch.no_grad()(
        Threatened(batch, threat, 0.03, schedule, victim, context=context).observe
    )


def test_a_whole_attacked_step_reads_nothing_back(victims):
    assert attack_one_step(*victims["reacher_plain"])().device == META


@pytest.mark.cuda
def test_an_attacked_step_never_waits_for_the_gpu():
    gate = Gate(ROOT / "fixtures/reacher_robust/victim.yaml", device="cuda", episodes=8)
    controller, rows = runner_of(gate).shipped, runner_of(gate).loaded.examples
    noise = Noise.from_seeds([0, 1], controller.device)
    timestep = Timestep(0, np.arange(2), rows, controller.initial_memory(2), (), noise)
    step = attack_one_step(controller, timestep)
    step()  # cuDNN's first call may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gate.retention(attack="fgsm", objective="policy", budget=4 / 255).measure().value > 0.8
