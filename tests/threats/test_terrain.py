"""Stairs and rough ground."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import yaml

from robustgate import Gate
from robustgate.core.errors import GateError
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.robot.terrain import Bumps, Flight
from tests.robots import SCENE, opened, stool, victim

QUADRUPED = Path(__file__).parents[2] / "fixtures/quadruped/victim.yaml"
COURSES = {
    "up": lambda: Flight(0.7, 0.5, 0.1, 0.3, 1),
    "down": lambda: Flight(-2, 0.5, -0.1, 0.3, 1),
    "rough": lambda: Bumps(0.7, np.array([0.4, -2.0]), 0.08),
}
PAIRED = (
    SCENE.replace('type="plane"', 'name="floor" contype="0" conaffinity="0" type="plane"')
    .replace('<geom type="sphere"', '<geom name="foot#" type="sphere"')
    .replace("#", "{}")
    .format(*range(4))
    .replace(
        "<actuator>",
        "<contact>"
        + "".join(f'<pair geom1="floor" geom2="foot{x}" friction="0.7 0.7"/>' for x in range(4))
        + "</contact><actuator>",
    )
)


@pytest.mark.parametrize("xml", [SCENE, PAIRED], ids=["by masks", "by pairs"])
@pytest.mark.parametrize("name", COURSES)
def test_the_heights_are_those_that_mujoco_has_and_they_carry_the_robot(tmp_path, name, xml):
    course = COURSES[name]()
    with EpisodeBatch(opened(stool(tmp_path, xml, seconds=1)), [0, 1]) as batch:
        batch.physics(0).walk().lay(course)
        for _ in range(25):
            batch.step(np.zeros((2, 4)))
        assert batch.physics(1).data.qpos[2] == pytest.approx(0.3, abs=0.01)
        physics, hit = batch.physics(0), np.zeros(1, np.int32)
        feet = physics.data.geom_xpos[2:6]
        assert (feet[:, 2] - course.heights(feet[:, :2])).min() == pytest.approx(0.035, abs=0.015)
        assert set(physics.data.contact.friction[:, 0]) == {0.7 if xml is PAIRED else 1}
        points = np.random.default_rng(0).uniform(-2, 2, (200, 2))
        points, down = points[np.abs(points).max(1) > 0.4], np.array([0.0, 0, -1])
        drops = [
            mujoco.mj_ray(physics.model, physics.data, np.append(xy, 5), down, None, 1, -1, hit)
            for xy in points
        ]
    assert 5 - np.array(drops) == pytest.approx(course.heights(points), abs=1e-5)


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("stairs", [2, 0, 0]),
        ("rough", [0, 0, 1]),
        ({"name": "rough", "after": {"stairs": 0.1}}, [2, 0, 0]),
    ],
)
def test_a_robot_that_stays_up_and_gets_nowhere_fails_and_earns_nothing(tmp_path, fault, command):
    gate = Gate(victim(stool(tmp_path, command=command, seconds=1)), episodes=4)
    assert gate.violation_rate(violation="terminated").measure().value == 0
    stalls = gate.violation_rate(violation="terminated", fault=fault, severity=0.01)
    assert stalls.measure().value == 1
    assert gate.cvar(fault=fault, severity=0.01).measure().value == 0


@pytest.mark.slow
def test_walking_the_wrong_way_over_rough_ground_is_a_stall():
    written = yaml.safe_load(QUADRUPED.read_text())
    written["env"]["observations"][3] = {"term": "velocity_commands", "scale": -1}
    written["env"] |= {"scene": QUADRUPED.with_name("scene.xml"), "command": [-0.5, 0, 0]}
    gate = Gate(written | {"checkpoint": QUADRUPED.with_name("policy.onnx")}, episodes=2)
    assert gate.violation_rate(violation="terminated").measure().value == 0
    assert (
        gate.violation_rate(violation="terminated", fault="rough", severity=0.002).measure().value
        == 1
    )


@pytest.mark.parametrize(
    ("facts", "threat", "cause"),
    [
        ({}, {"fault": "stairs"}, "takes it 0.00 m.*a command that walks"),
        ({}, {"fault": "rough", "temporal": "second_half"}, "whole episode"),
        ({"xml": SCENE.replace("<body", '<geom size="1" pos="9 9 0"/><body', 1)}, {}, "own"),
        ({}, {"severity": 8}, "in m, up to 1"),
    ],
)
def test_terrain_that_would_not_be_met_is_refused(tmp_path, facts, threat, cause):
    gate = Gate(victim(stool(tmp_path, **facts)), episodes=2)
    with pytest.raises(GateError, match=cause):
        threat = {"fault": "rough", "severity": 0.01} | threat
        gate.violation_rate(violation="terminated", **threat).measure()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "easy", "hard"),
    [
        ({"name": "stairs", "direction": "up"}, 0.002, 0.15),
        ({"name": "stairs", "direction": "down"}, 0.02, 0.5),
        ("rough", 0.002, 0.25),
    ],
)
def test_the_quadruped_crosses_low_terrain_and_not_high(fault, easy, hard):
    gate = Gate(QUADRUPED, episodes=8)
    rates = [
        gate.violation_rate(violation="terminated", fault=fault, severity=metres).measure().value
        for metres in (easy, hard)
    ]
    assert rates[0] == 0 and rates[1] >= 0.75
