"""Published policies against traces from plain loops that follow each project's deploy code."""

from importlib.metadata import version

import numpy as np
import pytest
import yaml

from robustgate.tools.scaffold.robot_files import find_robot
from tests.robots import first_episode, published

GIVEN = {
    "playground_bh": """
control_dt: 0.02
default_pose: home
action_scale: 0.5
observations:
  - base_lin_vel
  - base_ang_vel
  - projected_gravity
  - velocity_commands
  - joint_pos_rel
  - joint_vel
  - last_action
  - {term: gait_phase, period: 2/3, legs: [0, 0.5], waves: [cos, sin], from_zero: true}
""",
    "holosoma_g1": """
default_pose: {.*hip_pitch: -0.312, .*knee: 0.669, .*ankle_pitch: -0.363, .*elbow: 0.6,
  .*shoulder_pitch: 0.2, left_shoulder_roll: 0.2, right_shoulder_roll: -0.2}
observations:
  - last_action
  - {term: base_ang_vel, scale: 0.25}
  - {term: velocity_commands, parts: [turn, forward, sideways]}
  - {term: gait_phase, legs: [0, 0.5], waves: cos, stops_below: 0.01, stops_at: 0.5, restarts: true}
  - joint_pos_rel
  - {term: joint_vel, scale: 0.05}
  - projected_gravity
  - {term: gait_phase, legs: [0, 0.5], waves: sin, stops_below: 0.01, stops_at: 0.5, restarts: true}
""",
    "booster_k1_dance": """
joints: breadth_first
control_dt: 0.02
physics_dt: 0.002
start_height: 0.57
motion: tasks/beyond_mimic/motions/k1_mj2_seg1.npz
default_pose: {Left_Shoulder_Roll: -1.3, Right_Shoulder_Roll: 1.3}
stiffness: {.*Head.*: 10, .*(Shoulder|Elbow).*: 4, .*(Hip|Knee).*: 80, .*Ankle.*: 30}
damping: {.*(Head|Hip|Knee|Ankle).*: 2, .*(Shoulder|Elbow).*: 1}
action_scale: {.*Head.*: 0.15, .*(Shoulder|Elbow).*: 0.875, .*Hip_Pitch: 7.5/80,
  .*Hip_Roll: 8.75/80, .*Hip_Yaw: 5/80, .*Knee.*: 10/80, .*Ankle.*: 5/30}
observations: [motion_command, motion_anchor_ori_b, base_ang_vel, joint_pos_rel, joint_vel,
  last_action]
""",
}
"""All that a victim file adds to the files that `init` finds. The other robots need nothing."""


def found(external, source, **more):
    name = source.partition("/")[0]
    if name == "go1":
        return published(name, external, **more)
    files = find_robot(external / "robots" / source, None, None)
    env = {
        "id": "robot",
        "scene": str(files.scene),
        **yaml.safe_load(GIVEN.get(name, "{}")),
        **more,
    }
    env |= {"deploy": str(files.deploy)} if files.deploy else {}
    env |= {} if "dance" in name else {"command": [0.5, 0, 0]}
    if "motion" in env:
        env["motion"] = str(external / "robots" / name / env["motion"])
    kind = {"format": "torchscript", "trust": True} if files.policy.suffix == ".pt" else {}
    return {"format": "onnx", **kind, "checkpoint": str(files.policy), "env": env}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("go1", 4.92),
        ("g1", 4.59),
        ("g1_isaaclab", 4.72),
        ("playground_bh", 4.29),
        ("booster_t1", 4.39),
        ("rl_sar_go2", 4.31),
        ("rl_sar_go2/policy/go2/himloco", 4.21),
        ("holosoma_g1", 3.99),
        ("isaaclab_h1", 4.56),
        ("rl_sar_g1_dance", 0.063),
        ("booster_k1_dance", 0.087),
    ],
)
def test_a_published_robot_follows_its_trace(external, source, expected):
    file = "trace_himloco.npz" if "himloco" in source else "trace.npz"
    trace = np.load(external / "robots" / source.partition("/")[0] / file)
    steps, inputs, record = first_episode(found(external, source, deterministic=True))
    size = trace["qpos"].shape[1]
    # The traces are from MuJoCo 3.3.0. Newer ones step three scenes otherwise, and those must walk.
    if version("mujoco") == "3.3.0" or source not in ("go1", "playground_bh", "isaaclab_h1"):
        assert np.abs(inputs[:50] - trace["observation"]).max() < 1e-3
        assert np.allclose([step.states[0][:size] for step in steps[:50]], trace["qpos"], atol=1e-4)
        assert np.allclose([step.actions[0] for step in steps[:50]], trace["action"], atol=1e-3)
    assert not record.terminated
    signal = ("joint_error", "mean") if "dance" in source else ("distance", "last")
    assert record.summary(*signal) == pytest.approx(expected, rel=0.05)
