"""Simple MuJoCo bodies, whose motion has a closed form, and faults of a team's own."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

from robustgate.envs.gl import import_simulator

mujoco = import_simulator("mujoco")
MujocoEnv = import_simulator("gymnasium.envs.mujoco").MujocoEnv

MASS, GRAVITY, STEP, TIMESTEP = 2.0, 10.0, 0.02, 0.004
_BOX = f'<geom name="box" type="box" size=".2 .2 .02" mass="{MASS}" friction="0.5"/>'
_SLIDES = '<joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>'
_MOTORS = '<actuator><motor joint="x"/><motor joint="y"/></actuator>'
_STIFF = ' stiffness="200"/>'
_FREE = f'<body name="box" pos="0 0 .02"><freejoint/>{_BOX}</body>'
_FLOOR = '<geom name="floor" type="plane" size="9 9 1" friction="0.8" {}/>'
SCENES = {
    "cart": (f'<body name="cart">{_SLIDES}{_BOX}</body><body name="post"/>', _MOTORS),
    "servo": (
        f'<body name="cart">{_SLIDES}{_BOX}</body>',
        '<actuator><position joint="x" kp="50"/><position joint="y" kp="900" forcerange="-1 1"/>'
        "</actuator>",
    ),
    "spring": (
        f'<body name="cart">{_SLIDES.replace("/>", _STIFF)}{_BOX}</body>',
        _MOTORS,
    ),
    "planar": (
        '<body><joint name="x" type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>'
        f'<joint name="pitch" axis="0 1 0"/>{_BOX}</body>',
        "",
    ),
    "arm": (
        '<body name="arm"><joint axis="0 0 1"/><geom size=".1" pos=".5 0 0" mass="1"/></body>',
        "",
    ),
    "flying": (_FREE, ""),
    "sliding": (_FLOOR.format("") + _FREE, ""),
    "priority": (_FLOOR.format('priority="1"') + _FREE, ""),
    "pair": (
        _FLOOR.format("") + _FREE,
        '<contact><pair geom1="floor" geom2="box" friction=".6 .6"/></contact>',
    ),
}


def model_of(scene):
    bodies, rest = SCENES[scene]
    return mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{TIMESTEP}" gravity="0 0 {-GRAVITY}" cone="elliptic"/>'
        f"<worldbody>{bodies}</worldbody>{rest}</mujoco>"
    )


class Body(MujocoEnv):
    """Shows its first two speeds. Each step pays 1, unless it is faster than `limit`."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"]}
    SHARED = model_of("cart")

    def __init__(self, scene="cart", steps=20, speed=0.0, limit=np.inf, vary=False):
        self.scene, self.steps, self.speed, self.limit, self.vary = scene, steps, speed, limit, vary
        super().__init__(__file__, round(STEP / TIMESTEP), spaces.Box(-np.inf, np.inf, (3,)))
        self.action_space = spaces.Box(-1, 1, (2,))

    def _initialize_simulation(self):
        model = self.SHARED if self.scene == "shared" else model_of(self.scene)
        return model, mujoco.MjData(model)

    def reset_model(self):
        self.data.qvel[0], self.tag = self.speed, self.np_random.uniform()
        self.left = int(self.steps * (self.tag if self.vary else 1)) + self.vary
        return self.seen()

    def seen(self):
        return np.append(np.resize(self.data.qvel, 2), self.tag).astype(np.float32)

    def step(self, action):
        self.do_simulation(action[: self.model.nu], self.frame_skip)
        self.left -= 1
        fell = bool(np.linalg.norm(self.data.qvel[:2]) > self.limit)
        return self.seen(), float(not fell), fell, self.left == 0, {}


class EveryOther(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def constant(inputs=3, outputs=2, action=1.0):
    layer = nn.Linear(inputs, outputs)
    layer.weight.data.zero_()
    layer.bias.data.fill_(action)
    return layer


def body(scene="cart", action=1.0, env=None, **kwargs):
    """A victim that always takes the same action."""
    return {
        "format": "python",
        "factory": "tests.bodies:constant",
        "kwargs": {"action": action},
        "env": {"id": "tests.bodies:Body", "kwargs": {"scene": scene, **kwargs}, **(env or {})},
    }


def wind(physics, severity, rng, axis=0):
    physics.data.xfrc_applied[physics.base, axis] += severity


def idle(physics, severity, rng):
    pass


def offset(actions, severity, noise):
    return actions + severity


def repaint(physics, severity, rng):
    physics.model.geom_rgba[:, 0] = 0.123


def blow(physics, severity, rng):
    physics.data.xfrc_applied[physics.base, 0] = severity
