"""Motion trackers, on a stool that sits down by splaying its legs."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from scipy.spatial.transform import Rotation

from robustgate.core.errors import GateError
from robustgate.envs.batch import EpisodeBatch
from tests.robots import SCENE, opened, stool

LIMBER = SCENE.replace('range="-1 1"', 'range="-2 2"').replace('"-3 3"', '"-30 30"')
FRAMES = 100
SPLAY = np.linspace(0, 3.2, FRAMES).clip(max=1.6)
ANGLES = np.outer(SPLAY, [-1, -1, 1, 1])
POSITIONS = np.outer(0.03 + 0.27 * np.cos(SPLAY).clip(min=0), [0, 0, 1]) + np.array([5, 6, 0])
XYZW = np.tile(Rotation.from_euler("z", 2).as_quat(), (FRAMES, 1))
TABLE = np.hstack([POSITIONS, XYZW, ANGLES])
ARRAYS = {
    "joint_pos": ANGLES,
    "joint_vel": np.diff(ANGLES, axis=0, append=ANGLES[-1:]) * 50,
    "body_pos_w": POSITIONS[:, None],
    "body_quat_w": XYZW[:, None, [3, 0, 1, 2]],
}


def tracker(folder, table=TABLE, **motion):
    np.savetxt(folder / "sit.csv", table, delimiter=",")
    terms = ["motion_command", "motion_anchor_ori_b", "motion_anchor_pos_b"]
    motion = {"file": str(folder / "sit.csv"), "fps": 50} | motion
    facts = {"command": None, "seconds": None, "action_scale": 1, "deterministic": True}
    return stool(folder, LIMBER, motion=motion, observations=terms, **facts)


def played(env, act=lambda seen: seen[:, :4]):
    with EpisodeBatch(opened(env), [0]) as batch:
        inputs = []
        while len(batch):
            inputs.append(batch.observe())
            batch.step(act(inputs[-1]))
    return np.concatenate(inputs), batch.episode_stats[0]


def test_a_motion_may_sit_down_where_a_walker_would_have_fallen(tmp_path):
    inputs, stats = played(tracker(tmp_path))
    assert (stats.steps, stats.terminated) == (FRAMES, False)
    assert stats.summary("base_height", "last") < 0.04
    assert inputs[0, 8:] == pytest.approx([1, 0, 0, 1, 0, 0, 0, 0, 0], abs=0.005)
    assert stats.summary("joint_error", "mean") < 0.08 and stats.total_reward > 0.85 * FRAMES


def test_sitting_down_while_the_motion_stands_is_a_fall(tmp_path):
    _, stats = played(tracker(tmp_path, TABLE[:1].repeat(FRAMES, 0)), lambda _: ANGLES[-1:])
    assert stats.terminated


def test_a_robot_that_ignores_the_motion_has_its_mean_distance_as_error(tmp_path):
    _, stats = played(tracker(tmp_path), lambda _: np.zeros((1, 4)))
    assert stats.summary("joint_error", "mean") == pytest.approx(SPLAY.mean(), abs=0.02)
    assert stats.summary("position_error", "last") == pytest.approx(0.27, abs=0.01)


def test_a_turn_of_the_motion_is_seen_and_measured(tmp_path):
    table = TABLE[:1].repeat(FRAMES, 0)
    table[1:, 3:7] = Rotation.from_euler("z", 2 + np.pi / 2).as_quat()
    inputs, stats = played(tracker(tmp_path, table))
    assert inputs[9, 8:14] == pytest.approx([0, -1, 1, 0, 0, 0], abs=0.005)
    assert stats.summary("facing_error", "last") == pytest.approx(90, abs=0.5)


def as_graph(path):
    tables = [numpy_helper.from_array(values, f"all_{name}") for name, values in ARRAYS.items()]
    nodes = [helper.make_node("Gather", [f"all_{name}", "time_step"], [name]) for name in ARRAYS]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ARRAYS]
    onnx.save(helper.make_model(helper.make_graph(nodes, "tracker", [], outputs, tables)), path)


def as_typed(path):
    rows = [
        ";".join(map(repr, row.tolist())).replace(".", ",")
        for row in TABLE[:, [*range(7), 10, 9, 8, 7]]
    ]
    lines = ["Take 3", "x;y;z;qx;qy;qz;qw;rr;rl;fr;fl", *rows[:9], ";;;", *rows[9:], ""]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))


@pytest.mark.parametrize(
    ("name", "write", "fps"),
    [
        ("sit.npz", lambda path: np.savez(path, fps=[50], **ARRAYS), None),
        ("policy.onnx", as_graph, None),
        ("typed.CSV", as_typed, 50),
        ("half.csv", lambda path: np.savetxt(path, TABLE[::2]), 25),
    ],
)
def test_every_kind_of_file_gives_the_same_motion(tmp_path, name, write, fps):
    write(tmp_path / name)
    plain = opened(tracker(tmp_path)).simulator.rig.reference
    other = opened(tracker(tmp_path, file=str(tmp_path / name), fps=fps)).simulator.rig.reference
    assert other.decisions == FRAMES
    assert other.qpos[:40] == pytest.approx(plain.qpos[:40], abs=2e-4)
    assert other.speeds[:40] == pytest.approx(plain.speeds[:40])


def test_a_damaged_first_row_is_not_taken_for_a_header(tmp_path):
    env, file = tracker(tmp_path), tmp_path / "sit.csv"
    file.write_text(f"n/a,{file.read_text().partition(',')[2]}")
    with pytest.raises(GateError, match="line 1 holds something other than numbers"):
        opened(env)


@pytest.mark.parametrize(
    ("motion", "cause"),
    [
        ({"file": "lost.csv"}, "lost.csv: there is no such file"),
        ({"fps": None}, "sit.csv.*env.motion.fps"),
        ({"table": TABLE[:, :-1]}, "sit.csv: it has 3 joints, and not 4"),
        ({"table": TABLE * np.where(np.arange(11) > 6, 57.3, 1)}, "sit.csv.*not in radians"),
        ({"table": TABLE[:, ::-1]}, "no unit quaternions"),
        ({"anchor": "torso"}, "motion.anchor.*torso"),
        ({"start": 9}, "it lasts 2 s"),
    ],
)
def test_a_bad_motion_names_its_file_and_key(tmp_path, motion, cause):
    with pytest.raises(GateError, match=cause):
        opened(tracker(tmp_path, **motion))
