"""Faults on robots, and the levels at which three published ones are known to fall."""

import numpy as np
import pytest

from robustgate import Gate
from robustgate.evaluation.records import Condition
from tests.inside import runner_of
from tests.robots import SCENE, published, stool, victim
from tests.threats.watching import watch

PUSH = {"name": "push", "at": 3, "direction": "y"}
# The last level survived and the first that fells it. The floor's friction is 1, and go1's 0.6.
LEVELS = {
    "go1": [(4, 6), (20, 40), (20, 40), (0.5, 0.6), (1 - 0.02 / 0.6, None)],
    "g1": [(1.5, 2), (10, 20), (60, 80), (0.3, 0.4), (0.8, 0.9)],
    "g1_isaaclab": [(1, 1.5), (20, 40), (80, 120), (0.3, 0.4), (0.8, 0.9)],
}


@pytest.mark.parametrize("name", LEVELS)
def test_a_published_robot_breaks_where_it_is_known_to(external, name):
    runner = runner_of(Gate(published(name, external, deterministic=True), episodes=2))

    def falls(fault, severity):
        threat = {"attack": fault, "objective": None, "temporal": "full", "budget": severity}
        return runner.watch(Condition(threat=threat), range(1))[0].terminated

    faults = [PUSH, "payload", "latency", "weak_motors", "friction"]
    found = [
        (falls(fault, mild), harsh is None or falls(fault, harsh))
        for fault, (mild, harsh) in zip(faults, LEVELS[name], strict=True)
    ]
    assert found == [(False, True)] * 5


def test_a_robot_at_rest_reads_the_slope_and_its_own_action(tmp_path):
    env = stool(tmp_path, observations=["projected_gravity", "last_action"], deterministic=True)
    fault = {"name": "slope", "direction": "y", "after": {"action_noise": 0.01}}
    last = watch(victim(env), fault, 10, episodes=2).steps[-2:]
    seen, slope = last[1].timestep.clean[0].numpy(), np.radians(10)
    assert seen[:3] == pytest.approx([0, -np.sin(slope), -np.cos(slope)], abs=0.02)
    assert 0 < np.abs(seen[3:] - last[0].actions[0]).max() < 0.05


def test_sensors_in_the_worlds_frame_feel_a_slope(tmp_path):
    sensors = (
        '<frameyaxis name="side" objtype="site" objname="imu"/>'
        '<frameyaxis name="relative" objtype="site" objname="imu" reftype="site" refname="imu"/>'
    )
    xml, terms = SCENE.replace("<sensor>", "<sensor>" + sensors), ["side", "relative"]
    env = stool(tmp_path, xml, observations=[{"sensor": name} for name in terms])
    last = watch(victim(env), {"name": "slope", "direction": "y"}, 10, episodes=2).steps[-1]
    slope = np.radians(10)
    expected = [0, np.cos(slope), np.sin(slope), 0, 1, 0]
    assert last.timestep.clean[0].numpy() == pytest.approx(expected, abs=0.02)


def test_a_go1_that_drags_a_knee_after_a_shove_has_not_fallen(external):
    runner = runner_of(Gate(published("go1", external, seconds=3), episodes=2))
    threat = {"attack": {"name": "push", "at": 1}, "objective": None, "temporal": "full"}
    records = runner.watch(Condition(threat=threat | {"budget": 3.5}), range(4))
    assert not any(record.terminated for record in records)
