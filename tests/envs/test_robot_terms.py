"""A robot's commands, observation terms and drive, against values worked out by hand."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robustgate import Gate
from robustgate.core.errors import GateError
from robustgate.envs.batch import EpisodeBatch
from tests.inside import runner_of
from tests.robots import MOTORS, SCENE, first_episode, opened, stool, victim

STOP_AND_GO = [
    {"at": 0, "value": [1, 0, 0]},
    {"at": 0.06, "value": [0, 0, 0]},
    {"at": 0.12, "value": [0, 0, 0.5]},
]


def seen(folder, *terms, **facts):
    """What the policy is given at each of ten decisions."""
    return first_episode(victim(stool(folder, observations=list(terms), **facts)))[1]


def test_a_schedule_changes_the_command_and_what_is_judged(tmp_path):
    env = stool(tmp_path, command=STOP_AND_GO, observations=["command"], action_scale=0)
    _, inputs, record = first_episode(victim(env | {"deterministic": True}))
    assert inputs.tolist() == [[1, 0, 0]] * 3 + [[0, 0, 0]] * 3 + [[0, 0, 0.5]] * 4
    assert record.summary("speed_error", "mean") == pytest.approx(0.3, abs=0.01)
    assert record.summary("turn_error", "mean") == pytest.approx(0.2, abs=0.01)


def test_a_ramp_reaches_the_policy_and_not_the_reward(tmp_path):
    env = stool(tmp_path, command=[0.5, 0, 0], command_ramp=10, observations=["command"])
    _, inputs, record = first_episode(victim(env | {"action_scale": 0, "deterministic": True}))
    assert inputs[:4, 0] == pytest.approx([0.2, 0.4, 0.5, 0.5])
    assert record.summary("speed_error", "min") == pytest.approx(0.5, abs=0.01)


def test_a_drawn_command_keeps_to_its_ranges_its_period_and_its_share_of_standing(tmp_path):
    command = {"value": [[0.2, 1], 0, [-1, 1]], "every": [1, 2], "standing": "25%"}
    robot = opened(stool(tmp_path, command=command, seconds=1000)).simulator
    schedule, other = robot.drawn(0)[0], robot.drawn(1)[0]
    moving = schedule[schedule[:, 1] != 0]
    assert len(moving) / len(schedule) == pytest.approx(0.75, abs=0.05)
    assert [moving[:, 1].min(), moving[:, 3].max()] == pytest.approx([0.2, 1], abs=0.03)
    gaps = np.diff(schedule[:, 0])
    assert 1 <= gaps.min() < gaps.max() <= 2 and schedule[-1, 0] > 998
    assert (schedule[1] != other[1]).any()


def test_a_clock_of_two_legs_stands_and_starts_again(tmp_path):
    clock = {"term": "gait_phase", "period": 0.08, "legs": [0, 0.5], "waves": ["cos", "sin"]}
    stops = {"stops_below": 0.1, "stops_at": 0.5, "restarts": True}
    plain = {"term": "gait_phase", "period": 0.08, "stops_below": 0.1, "from_zero": True}
    inputs = seen(tmp_path, clock | stops, plain, clock | {"by_leg": True}, command=STOP_AND_GO)
    assert inputs[0] == pytest.approx([0, 0, 1, -1, 0, 1, 0, 1, 0, -1], abs=1e-6)
    assert inputs[4, :6] == pytest.approx([-1, -1, 0, 0, 0, 0], abs=1e-6)
    assert inputs[6, :6] == pytest.approx([1, -1, 0, 0, 0, -1], abs=1e-6)


def test_angles_and_quaternions_agree_with_scipy_in_any_order_of_parts(tmp_path):
    xml = SCENE.replace('name="seat"', 'name="seat" euler="0.1 0.15 2"')
    terms = [{"term": "base_euler"}, {"term": "base_quat", "parts": list("xyzw")}]
    terms += [{"term": "command", "parts": ["turn", 0]}, {"term": "constant", "value": 7}]
    steps, inputs, _ = first_episode(
        victim(stool(tmp_path, xml, observations=terms, command=[1, 2, 3]))
    )
    turn = Rotation.from_quat(steps[5].states[0][[4, 5, 6, 3]])
    assert inputs[5] == pytest.approx([*turn.as_euler("xyz"), *turn.as_quat(), 3, 1, 7], abs=1e-6)


@pytest.mark.parametrize(("y_first", "raised"), [(False, 2), (True, 6)])
def test_a_height_scan_turns_with_the_robot_and_sees_a_block(tmp_path, y_first, raised):
    """The robot faces +y, so a block at (1, 1) is ahead and to its right."""
    block = '<geom type="box" size="0.2 0.2 0.1" pos="1 1 0"/><body name="seat"'
    xml = SCENE.replace('<body name="seat"', f'{block} euler="0 0 {np.pi / 2}"')
    scan = {"term": "height_scan", "size": [2, 2], "resolution": 1, "offset": 0.5}
    heights = seen(tmp_path, scan | {"y_first": y_first}, xml=xml, deterministic=True)[0]
    expected = np.full(9, -0.2)
    expected[raised] = -0.3
    assert heights == pytest.approx(expected, abs=0.003)


def test_a_teams_own_term_keeps_a_state_is_attacked_and_is_in_the_fingerprint(tmp_path):
    (tmp_path / "terms.py").write_text(
        "def counter(robot):\n"
        "    robot.memory['n'] = robot.memory.get('n', 0) + 1\n"
        "    return [robot.memory['n'], robot.seconds, robot.command[0]]\n"
    )
    name = f"{tmp_path}/terms.py:counter"
    assert seen(tmp_path, name, command=[2, 0, 0])[3] == pytest.approx([4, 0.06, 2])
    runner = runner_of(Gate(victim(stool(tmp_path, observations=[name, "command"]))))
    assert runner.loaded.environment.sensors.is_sensed.tolist() == [True] * 3 + [False] * 3
    assert runner.loaded.environment.simulator.source_files == [tmp_path / "terms.py"]


def controls_after(folder, actions, **facts):
    with EpisodeBatch(opened(stool(folder, deterministic=True, seconds=1, **facts)), [0]) as batch:
        for action in actions:
            batch.step(np.full((1, 4), action))
        data = batch.physics(0).data
        return data.ctrl.copy(), data.qpos[7:].copy(), data.qvel[6:].copy()


def test_a_filtered_target_approaches_geometrically(tmp_path):
    smoothing = {"share": 0.2, "every": 0.01}
    controls, *_ = controls_after(tmp_path, [1, 1], target_filter=smoothing)
    assert controls == pytest.approx(np.full(4, 0.5 * (1 - 0.8**4)))


FLOATING = SCENE.replace("<option", '<option gravity="0 0 0"').replace("0 0 0.3", "0 0 0.39")
FLOATING = FLOATING.replace('mass="3"', 'mass="3000"')


def test_a_spring_limit_bounds_the_stiffness_alone(tmp_path):
    """Against a damping of 1, a spring of at most 0.5 N m settles at 0.5 rad/s."""
    *_, speeds = controls_after(tmp_path, [2] * 10, xml=FLOATING, spring_limit={"f.": 0.5})
    assert speeds[:2] == pytest.approx([0.5, 0.5], abs=0.03) and (abs(speeds[2:] - 0.5) > 0.2).all()


def test_a_wheel_turns_at_its_target_speed(tmp_path):
    facts = {"xml": FLOATING, "stiffness": {"f.": 40, "r.": 0}, "velocity_joints": ["rl", "rr"]}
    _, angles, speeds = controls_after(tmp_path, [1] * 10, **facts)
    assert [*angles[:2], *speeds[2:]] == pytest.approx([0.5] * 4, abs=0.03)


def test_sixty_hertz_gets_a_physics_step_that_divides_it(tmp_path):
    robot = opened(stool(tmp_path, control_dt=0.0167)).simulator
    assert robot.rig.control_dt == pytest.approx(0.0167) and "0.00417 s" in robot.notes[0]


def test_isaac_sims_order_is_level_by_level_and_alphabetical(tmp_path):
    knee = '<body><joint name="a_knee_joint"/><geom size="0.01"/></body>'
    xml = SCENE.replace('<joint name="fr"', f'{knee}<joint name="fr"').replace('"fl"', '"zz"')
    xml = xml.replace("<actuator>", '<actuator><motor joint="a_knee_joint"/>')
    orders = {
        "actuators": "a_knee_joint zz fr rl rr",
        "bodies": "zz fr a_knee_joint rl rr",
        "breadth_first": "fr rl rr zz a_knee_joint",
    }
    for order, names in orders.items():
        env = stool(tmp_path, xml, joints=order, stiffness={"a_knee": 1, "..": 40}, damping=0)
        assert opened(env).simulator.rig.joints.names == names.split()


def test_a_floor_that_we_add_has_mjlabs_friction(tmp_path):
    bare = SCENE.replace('<geom type="plane" size="0 0 1"/>', "")
    with EpisodeBatch(opened(stool(tmp_path, bare, start_height="floor")), [0]) as batch:
        batch.step(np.zeros((1, 4)))
        assert set(batch.physics(0).data.contact.friction[:, 0]) == {0.6}


def test_a_scene_under_another_suffix_finds_what_it_includes(tmp_path):
    (tmp_path / "robot.xml").write_text(SCENE)
    (tmp_path / "scene.MJCF").write_text('<mujoco><include file="robot.xml"/></mujoco>')
    env = stool(tmp_path, scene=str(tmp_path / "scene.MJCF"))
    assert opened(env).simulator.data_files == (tmp_path / "scene.MJCF", tmp_path / "robot.xml")


def test_a_base_on_three_slides_and_a_ball_moves_as_on_a_free_joint(tmp_path):
    slides = "".join(f'<joint type="slide" axis="{x}"/>' for x in ("1 0 0", "0 1 0", "0 0 1"))
    jointed = SCENE.replace("<freejoint/>", f'{slides}<joint type="ball"/>')
    assert (seen(tmp_path, "base_lin_vel", xml=jointed) == seen(tmp_path, "base_lin_vel")).all()


def test_an_actuator_with_a_lag_starts_settled(tmp_path):
    servos = MOTORS.replace("motor", 'position kp="40" timeconst="0.1"').replace('gear="2"', "")
    env = stool(tmp_path, SCENE.replace(MOTORS, servos), stiffness=None, damping=None)
    data = opened(env | {"default_pose": 0.1}).simulator.drawn(0)[1]
    assert data.act == pytest.approx([0.1] * 4)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"command": STOP_AND_GO[1:]}, "starts with an entry that has `at: 0`"),
        ({"command": [STOP_AND_GO[x] for x in (0, 2, 1)]}, "later than"),
        ({"command": STOP_AND_GO, "seconds": 0.1}, "changes at 0.12 s.*ends at 0.1 s"),
        ({"command": {"value": [1, 0, 0], "every": 1}}, "no range"),
        ({"observations": [{"term": "command", "parts": ["yaw"]}]}, "part 'yaw'"),
        ({"observations": [{"term": "command", "parts": [3]}]}, "parts 0 to 2"),
        ({"observations": [{"term": "joint_pos", "legs": [0]}]}, "does not apply"),
        ({"observations": ["joint_pos", "joint_pos"]}, "each a `name`"),
        ({"observations": ["motion_command"]}, "needs a motion"),
        ({"stiffness": 0}, "stiffness is 0 for every joint"),
        ({"xml": SCENE.replace(MOTORS, ""), "joints": [1, 0, 3, 2]}, "no actuators to number"),
        ({"xml": SCENE.replace(MOTORS, f'{MOTORS}<velocity joint="fl"/>')}, "second actuator"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, facts, cause):
    with pytest.raises(GateError, match=cause):
        opened(stool(tmp_path, **facts))
