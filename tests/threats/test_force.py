"""`force` against Newton's second law, and its aims against tasks with a known weak point."""

import re

import numpy as np
import pytest
from pytest import approx

from robustgate import GateError, RequirementNotMet
from tests.bodies import MASS, STEP, body
from tests.threats.test_faults import WINDOW, accelerations, stays_up
from tests.threats.watching import watch


@pytest.mark.parametrize(("direction", "unit"), [("-x", (-1, 0)), (30, (0.866, 0.5))])
@pytest.mark.parametrize("scene", ["cart", "flying"])
def test_a_force_accelerates_a_mass_while_it_is_scheduled(scene, direction, unit):
    fault, expected = {"name": "force", "direction": direction}, np.zeros((19, 2))
    expected[5:10] = 3 / MASS * np.array(unit)
    found = accelerations(body(scene, 0), fault, 3, temporal=WINDOW)
    assert found[:, 0] == approx(expected, abs=1e-4)


def test_a_drawn_force_has_the_direction_that_is_recorded():
    played = watch(body(action=0), "force", 3, episodes=4)
    angles = np.radians([record.draws["force.direction"] for record in played.records])
    gained = 3 / MASS * STEP * np.column_stack([np.cos(angles), np.sin(angles)])
    assert played.steps[1].timestep.clean[:, :2].numpy() == approx(gained, abs=1e-6)
    assert len(set(angles)) == 4


def test_a_force_on_a_link_is_a_torque_on_its_joint():
    turning = accelerations(body("arm"), {"name": "force", "body": "arm", "direction": "y"}, 2)
    assert turning[0, :, 0] == approx(2 * 0.5 / (0.5**2 + 0.4 * 0.1**2), rel=1e-3)


def test_forces_add_up():
    fault = {"name": "force", "direction": "x", "after": {"tests.bodies:wind": 1}}
    assert accelerations(body(action=0), fault, 3)[..., 0] == approx(4 / MASS, abs=1e-4)


def test_the_worst_constant_force_pulls_the_way_that_the_cart_rolls():
    """It gains 0.2 m/s, which passes the limit only within 32 degrees of +x."""
    with pytest.raises(RequirementNotMet, match="up to 1 N") as caught:
        stays_up(body(action=0, speed=1, limit=1.175), {"name": "force", "aim": "worst"}, 1)
    direction = float(re.search(r"direction ([\d.]+) degrees", str(caught.value))[1])
    assert min(direction, 360 - direction) < 32


@pytest.mark.parametrize(
    ("victim", "keys", "message"),
    [
        (body("arm"), {}, "name a `body`"),
        (body(), {"body": "post"}, "welded to the world"),
        (body("planar"), {"direction": "y"}, "moves in one plane"),
        (body(), {"direction": "y", "aim": "worst"}, "nothing to aim"),
    ],
)
def test_a_force_that_cannot_apply_is_refused(victim, keys, message):
    with pytest.raises(GateError, match=message):
        stays_up(victim, {"name": "force", **keys}, 1)
