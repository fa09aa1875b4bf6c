"""Published walking policies: how close a clean episode comes to bare MuJoCo, and attack strength.

python -m benchmarks.robots [speed] [attacks]
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np
import torch

from benchmarks.measuring import Figure
from robustgate import Gate
from robustgate.evaluation.rollout import Step, roll_out

ROBOTS = Path(os.environ.get("ROBUSTGATE_EXTERNAL_DATA", "../shared")).resolve() / "robots"
EPISODES = 32
GO1 = {
    "control_dt": 0.02,
    "default_pose": "home",
    "action_scale": 0.5,
    "observations": [
        {"term": "base_lin_vel", "sensor": "local_linvel"},
        {"term": "base_ang_vel", "sensor": "gyro"},
        {"term": "projected_gravity", "site": "imu"},
        *("joint_pos_rel", "joint_vel", "last_action", "velocity_commands"),
    ],
}
BERKELEY_HUMANOID = {
    "control_dt": 0.02,
    "default_pose": "home",
    "action_scale": 0.5,
    "observations": [
        *("base_lin_vel", "base_ang_vel", "projected_gravity", "velocity_commands"),
        *("joint_pos_rel", "joint_vel", "last_action"),
        {"term": "gait_phase", "period": "2/3", "legs": [0, 0.5]}
        | {"waves": ["cos", "sin"], "from_zero": True},
    ],
}
BOOSTER_T1 = {
    "control_dt": 0.02,
    "physics_dt": 0.001,
    "default_pose": [-0.2, 0, 0, 0.4, -0.25, 0] * 2,
    "stiffness": [200, 200, 200, 200, 50, 50] * 2,
    "damping": [5, 5, 5, 5, 3, 3] * 2,
    "spring_limit": [0, 0, 0, 0, 24, 15] * 2,
    "action_scale": 1,
    "action_clip": 1,
    "start_height": 0.72,
    "command_ramp": 1,
    "target_filter": {"share": 0.2, "every": 0.002},
    "observations": [
        *("projected_gravity", "base_ang_vel", "velocity_commands"),
        {"term": "gait_phase", "period": 1, "waves": ["cos", "sin"], "stops_below": 1e-5},
        *("joint_pos_rel", {"term": "joint_vel", "scale": 0.1}, "last_action"),
    ],
}
SENSOR_NOISE = {
    "base_ang_vel": 0.2,
    "projected_gravity": 0.05,
    "joint_pos_rel": 0.01,
    "joint_vel_rel": 1.5,
}


def victim(name: str) -> dict[str, object]:
    folder = ROBOTS / name
    keys, env = {
        "go1": ({"format": "onnx", "checkpoint": folder / "policy.onnx"}, GO1),
        "g1": (
            {"format": "torchscript", "checkpoint": folder / "motion.pt", "trust": True},
            {"deploy": folder / "g1.yaml"},
        ),
        "g1_isaaclab": (
            {"format": "onnx", "checkpoint": folder / "exported/policy.onnx"},
            {"deploy": folder / "params/deploy.yaml"},
        ),
        "playground_bh": (
            {
                "format": "onnx",
                "checkpoint": folder / "mujoco_playground/experimental/sim2sim/onnx/bh_policy.onnx",
            },
            BERKELEY_HUMANOID,
        ),
        "booster_t1": (
            {"format": "torchscript", "checkpoint": folder / "deploy/models/T1.pt", "trust": True},
            BOOSTER_T1,
        ),
    }[name]
    task = {"id": "robot", "scene": folder / "scene.xml", "command": [0.5, 0, 0]}
    return keys | {"env": task | env}


def _against_bare_physics(name: str) -> Figure:
    """The bare run repeats the same motion, so that it meets the same contacts."""
    runner, steps = Gate(victim(name))._session.runner, list[Step]()
    environment, seeds = runner.loaded.environment, range(EPISODES)
    roll_out(environment, runner.shipped, seeds, watchers=[steps.append], with_states=True)
    started = time.process_time()
    roll_out(environment, runner.shipped, seeds)
    ours, bare, rig = time.process_time() - started, 0.0, environment.simulator.rig
    datas = [mujoco.MjData(rig.model) for _ in seeds]
    for step in steps:
        controls = rig.drive.controls(rig.drive.targets(step.actions))
        for data, state, control in zip(datas, step.states, controls, strict=True):
            data.qpos, data.qvel = np.split(state, [rig.model.nq])
            data.ctrl = control
        started = time.process_time()
        for data in datas:
            mujoco.mj_step(rig.model, data, rig.drive.substeps)
        bare += time.process_time() - started
    count = EPISODES * len(steps)
    basis = f"{count / ours:,.0f} and {count / bare:,.0f} steps/s"
    return Figure(f"A clean episode of `{name}`, over `mj_step`", bare / ours, 0.6, basis=basis)


def speed() -> Iterator[Figure]:
    return map(_against_bare_physics, ("go1", "g1", "g1_isaaclab"))


def attacks() -> Iterator[Figure]:
    gate = Gate(victim("g1_isaaclab"), episodes=EPISODES, worst_return=0)
    kept = {
        name: gate.retention(attack={"name": name, "scale": SENSOR_NOISE}, budget=2).measure().value
        for name in ("pgd", "square", "noise")
    }
    for rival in ("square", "noise"):
        work = f"The retention of `g1_isaaclab` under PGD-10, over that under `{rival}`"
        basis = f"{kept['pgd']:.2f} and {kept[rival]:.2f}"
        yield Figure(work, kept["pgd"] / kept[rival], most=1, basis=basis)


def main() -> None:
    torch.set_num_threads(1)
    missed = False
    for part in sys.argv[1:] or ("speed", "attacks"):
        for figure in {"speed": speed, "attacks": attacks}[part]():
            print(figure, flush=True)
            missed |= figure.misses
    sys.exit(missed)


if __name__ == "__main__":
    main()
