"""A stool with four hinged legs, which stands if left alone, and the three published robots."""

import numpy as np
import torch
import yaml

from robustgate import Gate
from robustgate.envs.batch import Environment
from robustgate.envs.settings import env_from
from robustgate.evaluation.rollout import roll_out
from tests.inside import runner_of

LEGS = {"fl": "0.2 0.2", "fr": "0.2 -0.2", "rl": "-0.2 0.2", "rr": "-0.2 -0.2"}
BODIES = "".join(
    f'<body pos="{at} 0"><joint name="{name}" axis="0 1 0" range="-1 1" armature="0.02"/>'
    '<geom type="sphere" size="0.03" pos="0 0 -0.27" mass="0.2"/></body>'
    for name, at in LEGS.items()
)
MOTORS = "".join(f'<motor joint="{name}" gear="2" ctrlrange="-3 3"/>' for name in LEGS)
SCENE = f"""<mujoco><compiler angle="radian"/><option timestep="0.005"/>
<worldbody><geom type="plane" size="0 0 1"/>
<body name="seat" pos="0 0 0.3"><freejoint/><geom type="box" size="0.2 0.2 0.02" mass="3"/>
<site name="imu"/>{BODIES}</body></worldbody>
<actuator>{MOTORS}</actuator><sensor><gyro name="gyro" site="imu"/></sensor></mujoco>"""
FACTS = {
    "id": "robot",
    "control_dt": 0.02,
    "stiffness": 40,
    "damping": 1,
    "action_scale": 0.5,
    "command": [0, 0, 0],
    "seconds": 0.2,
    "observations": ["base_ang_vel", "velocity_commands", "joint_pos_rel", "last_action"],
}
DEPLOY = """\
joint_ids_map: [2, 0, 3, 1]
step_dt: 0.02
stiffness: [10, 20, 30, 40]
damping: [0.1, 0.2, 0.3, 0.4]
default_joint_pos: [0.01, 0.02, 0.03, 0.04]
commands: {base_velocity: {ranges: {lin_vel_x: [0, 0], lin_vel_y: [0, 0], ang_vel_z: [0, 0]}}}
actions:
  JointPositionAction:
    scale: [1, 2, 3, 4]
    offset: [0.01, 0.02, 0.03, 0.04]
    clip: null
    joint_ids: !!python/object/apply:builtins.slice [null, null, null]
observations:
  joint_pos_rel: {params: {}, clip: null, scale: [1, 1, 1, 1], history_length: 2}
"""


def stool(folder, xml=SCENE, **facts):
    (folder / "scene.xml").write_text(xml)
    env = {**FACTS, "scene": str(folder / "scene.xml"), **facts}
    return {key: each for key, each in env.items() if each is not None}


def deployed(folder, config=DEPLOY, **facts):
    (folder / "deploy.yaml").write_text(config)
    return stool(folder, **dict.fromkeys(FACTS.keys() - {"id", "seconds"}) | facts) | {
        "deploy": str(folder / "deploy.yaml")
    }


def opened(env):
    return Environment.open(env_from(env))


class Steady(torch.nn.Module):
    def forward(self, observation):
        return observation.sum(1, keepdim=True) * 0.01 + torch.tensor([0.1, 0.05, -0.05, -0.1])


def victim(env):
    return {"format": "python", "factory": f"{__name__}:Steady", "env": env}


def published(name, external, **env):
    folder = external / "robots" / name
    if name == "go1":  # as the manual has it
        from tests.test_docs import blocks

        written = yaml.safe_load(blocks("docs/robots.md", "yaml")[1])
        env = written["env"] | env
        written["checkpoint"] = str(folder / "policy.onnx")
    elif name == "g1":
        written = {"format": "torchscript", "checkpoint": str(folder / "motion.pt"), "trust": True}
        env = {"deploy": str(folder / "g1.yaml"), **env}
    else:
        written = {"format": "onnx", "checkpoint": str(folder / "exported/policy.onnx")}
        env = {"deploy": str(folder / "params/deploy.yaml"), "command": [0.5, 0, 0], **env}
    return written | {"env": env | {"id": "robot", "scene": str(folder / "scene.xml")}}


def first_episode(written):
    """Its steps, what the network was given at each, and its record."""
    runner, steps, inputs = runner_of(Gate(written, episodes=2)), [], []
    policy, environment = runner.shipped.victim, runner.loaded.environment
    observe = policy.observe
    policy.observe = lambda seen, *rest: inputs.append(seen[0]) or observe(seen, *rest)
    (record,) = roll_out(
        environment, runner.shipped, [0], watchers=[steps.append], with_states=True
    )
    return steps, np.array(inputs), record
