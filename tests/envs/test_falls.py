"""A fall is judged against the ground under the robot, and by what touches it."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from pytest import approx

from robustgate import GateError
from robustgate.envs.batch import EpisodeBatch
from tests.robots import SCENE, first_episode, opened, stool, victim

QUADRUPED = Path(__file__).parents[2] / "fixtures" / "quadruped"
FLOOR = '<geom type="plane" size="0 0 1"/>'
SEAT = '<geom type="box" size="0.2 0.2 0.02" mass="3"/>'
FIELD = '<asset><hfield name="hill" nrow="3" ncol="3" size="9 9 0.15 1" elevation="{}"/></asset>'
# Each has its top at 0.15 m, where the robot stands.
GROUNDS = {
    "landing": FLOOR + '<geom type="box" size="1 1 0.075" pos="0 0 0.075"/>',
    "hidden": '<geom type="plane" size="0.1 0.1 1" pos="5 0 0.15" rgba="0 0 0 0" group="4"/>',
    "field": '<geom type="hfield" hfield="hill"/>',
    "pallet": FLOOR
    + '<body pos="0 0 0.075"><freejoint/><geom type="box" size="1 1 0.075"/></body>',
}


def played(folder, xml, action=(0, 0, 0, 0), **facts):
    env = stool(folder, xml, **{"deterministic": True, "seconds": 1, "action_scale": 1} | facts)
    with EpisodeBatch(opened(env), [0]) as batch:
        while len(batch):
            batch.step(np.array([action], float))
    return batch.episode_stats[0]


def spread(angle):
    """The action that slides the feet outwards, and leaves the seat 0.03 + 0.27 cos(angle) high."""
    return (-angle, -angle, angle, angle)


def slippery(xml):
    xml = xml.replace('range="-1 1"', 'range="-2 2"')
    return xml.replace("<worldbody>", '<default><geom condim="1"/></default><worldbody>')


def with_part(part, xml=SCENE):
    return slippery(xml.replace(SEAT, SEAT + part))


@pytest.mark.parametrize("ground", GROUNDS)
def test_height_is_above_the_ground_under_the_robot(tmp_path, ground):
    xml = slippery(SCENE.replace(FLOOR, GROUNDS[ground]).replace("0 0 0.3", "0 0 0.45"))
    xml = xml.replace("<default>", FIELD.format("0 1 1 1 1 1 1 1 1") + "<default>")
    crouched = played(tmp_path, xml, spread(0.7))
    height = crouched.summary("base_height", "last")
    assert not crouched.terminated and height == approx(0.03 + 0.27 * np.cos(0.7), abs=0.02)
    assert played(tmp_path, xml, spread(1.3)).terminated


def test_the_origin_of_the_base_does_not_matter(tmp_path):
    at_soles = SCENE.replace('pos="0 0 0.3"><freejoint/>', '><freejoint/><frame pos="0 0 0.3">')
    at_soles = slippery(at_soles.replace("</body></worldbody>", "</frame></body></worldbody>"))
    assert played(tmp_path, at_soles, spread(0.7)).steps == 50
    usual = played(tmp_path, slippery(SCENE), spread(1.3))
    assert played(tmp_path, at_soles, spread(1.3)).steps == usual.steps < 50


def test_a_robot_that_drops_off_the_world_has_fallen(tmp_path):
    ledge = '<geom type="box" size="1 1 0.1" pos="5 0 -0.1"/>'
    record = played(tmp_path, SCENE.replace(FLOOR, ledge))
    assert record.terminated and record.summary("tilt", "max") < 1


def test_a_post_between_the_legs_is_not_the_ground(tmp_path):
    post = '<geom type="box" size="0.03 0.03 0.11" pos="0 0 0.11"/>'
    record = played(tmp_path, SCENE.replace(FLOOR, FLOOR + post))
    assert not record.terminated and record.summary("base_height", "min") == approx(0.3, abs=0.01)


ARM = '<body name="arm"><geom name="hand" size="0.03" pos="0.1 0 -0.18" mass="0.01"/></body>'


def test_a_hand_on_the_ground_is_a_fall_unless_the_team_says_otherwise(tmp_path):
    xml = with_part(ARM)
    assert not played(tmp_path, xml, spread(0.5)).terminated
    assert played(tmp_path, xml, spread(1)).terminated
    assert not played(tmp_path, xml, spread(1), fall={"contacts": []}).terminated
    assert played(tmp_path, xml, spread(1), fall={"contacts": "ha.d"}).terminated
    assert played(tmp_path, xml, spread(0.7), fall={"height": "90%"}).terminated
    assert played(tmp_path, xml, (-0.7, -0.7, 0, 0), fall={"tilt": 3}).terminated


@pytest.mark.parametrize(
    "beside",
    [
        '<geom type="box" size="0.01 1 1" pos="0.2095 0 0.3" contype="2" conaffinity="0"/>',
        '<body pos="0 0 0.4"><freejoint/><geom type="box" size=".05 .05 .05" mass="2"/></body>',
    ],
)
def test_a_wall_or_a_parcel_on_its_back_is_no_fall(tmp_path, beside):
    xml = SCENE.replace(FLOOR, FLOOR + beside).replace('mass="3"', 'mass="3" conaffinity="3"')
    assert not played(tmp_path, xml).terminated
    assert played(tmp_path, xml, fall={"contacts": "seat"}).terminated


def test_a_wheel_is_a_foot_all_the_way_round(tmp_path):
    xml = SCENE.replace('0"><joint', '-0.15"><joint').replace(' range="-1 1"', "")
    xml = xml.replace('size="0.03" pos="0 0 -0.27"', 'size="0.15"')
    record = played(tmp_path, xml, (np.pi,) * 4, stiffness=2, damping=0.5, seconds=3)
    assert not record.terminated and record.summary("distance", "last") > 0.3


@pytest.mark.parametrize(
    ("fall", "cause"),
    [
        ({"contacts": "seet"}, "env.fall.contacts.*seet.*seat"),
        ({"contacts": "("}, "no regular expression"),
        ({"height": 50}, "height"),
    ],
)
def test_a_bad_rule_names_its_cause(tmp_path, fall, cause):
    with pytest.raises(GateError, match=cause):
        opened(stool(tmp_path, fall=fall))


def quadruped(folder, *edits, **env):
    xml = (QUADRUPED / "scene.xml").read_text()
    for old, new in edits:
        assert old in xml
        xml = xml.replace(old, new)
    (folder / "scene.xml").write_text(xml)
    written = yaml.safe_load((QUADRUPED / "victim.yaml").read_text())
    env = written["env"] | {"scene": str(folder / "scene.xml"), "deterministic": True} | env
    return written | {"checkpoint": str(QUADRUPED / "policy.onnx"), "env": env}


SOLID_LEGS = ('<geom contype="0"', '<geom contype="1"')


@pytest.mark.parametrize("edits", [(), (SOLID_LEGS,)])
def test_a_quadruped_on_its_knees_has_fallen_whatever_its_height(tmp_path, edits):
    def kneels(**env):
        wide = ('range="-2.5 -0.2"', 'range="-2.5 2.5"')
        written = quadruped(tmp_path, wide, *edits, action_scale=1, seconds=3, **env)
        # The thighs point down, and the shins fold to just above the horizontal.
        change = np.array([0, -0.6, -0.6] * 2 + [0, -0.6, 3] * 2)
        crouch = np.array([0, 0, 0] * 2 + [0, -1.2, 2.4] * 2)
        pose = {"front.*pitch": 0.6, "front.*knee": -1.2, "rear.*pitch": -0.6, "rear.*knee": 1.2}
        env = written["env"] | {"default_pose": pose}
        with EpisodeBatch(opened(env), [0]) as batch:
            for share in np.linspace(0, 3, 150).clip(max=1):
                if len(batch):
                    batch.step(share * (change - crouch)[None])
        return batch.episode_stats[0]

    upright = kneels(fall={"contacts": [], "height": 0})
    assert not upright.terminated
    assert kneels(fall={"height": 0}).terminated


def test_a_quadruped_walks_down_steps(tmp_path):
    steps = "".join(
        f'<geom type="box" size="0.3 2 1" pos="{0.6 * step} 0 {-1 - 0.04 * step}" conaffinity="1"/>'
        for step in range(10)
    )
    floor = ('<geom name="floor"', f'{steps}<geom name="floor" pos="0 0 -3"')
    seen, _, record = first_episode(quadruped(tmp_path, floor, SOLID_LEGS, command=[0.6, 0, 0]))
    assert not record.terminated and seen[-1].states[0][2] < 0.352 / 2


def test_the_rule_reaches_a_verdict(tmp_path):
    assert first_episode(victim(stool(tmp_path, fall={"tilt": 1e-3})))[2].terminated
