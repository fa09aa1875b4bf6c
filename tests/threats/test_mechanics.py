"""Loads and weak motors on models with compensation, muscles, constraints and newer actuators."""

import gymnasium
import numpy as np
import pytest
from pytest import approx

from robustgate import Gate, GateError
from robustgate.envs.anatomy import actuators_of, base_of
from robustgate.envs.mechanics import (
    add_mass,
    motors_of,
    require_weight_is_felt,
    weaken_mocap,
    weaken_motors,
)
from robustgate.envs.physics import Physics
from tests.bodies import body, mujoco

LIFT = (
    '<body name="lift" {lift}><joint name="z" type="slide" axis="0 0 1" {joint}/>'
    '<geom size=".1" mass="2" contype="0"/><site name="grip"/>'
    '<body name="tool"><geom size=".01" mass="1e-9" contype="0"/></body></body>'
    '<body name="crate" pos="1 0 0"><freejoint/><geom size=".1" contype="0"/></body>'
    '<body name="target" mocap="true"><site name="target"/></body>'
)
needs_new_actuators = pytest.mark.skipif(
    not hasattr(mujoco, "mjtCtrlInput"), reason="this MuJoCo has no <pid> or <dcmotor> inputs"
)


def lift(rest="", lift="", joint=""):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><option gravity="0 0 -10"/><worldbody>'
        f"{LIFT.format(lift=lift, joint=joint)}</worldbody>{rest}</mujoco>"
    )
    return Physics(model, mujoco.MjData(model), None, 0.01)


def motor_force(physics, control=0.7, speed=0.3):
    data = physics.data
    data.qpos[0], data.qvel[0], data.ctrl[:], data.act[:] = 0.1, speed, control, 0.5
    mujoco.mj_forward(physics.model, data)
    return data.qfrc_actuator[0]


@pytest.mark.parametrize(("share", "joint"), [(1, ""), (0.5, ""), (1, 'actuatorgravcomp="true"')])
def test_gravity_compensation_carries_none_of_a_load(share, joint):
    physics = lift('<actuator><motor joint="z"/></actuator>', f'gravcomp="{share}"', joint)
    add_mass(physics.model, 1, 6)
    mujoco.mj_forward(physics.model, physics.data)
    assert physics.data.qacc[0] == approx(10 * (2 * share - 8) / 8)


def test_a_load_leaves_a_muscle_as_strong_as_it_was():
    physics = lift('<actuator><muscle joint="z" lengthrange="-1 1" scale="50"/></actuator>')
    unloaded = motor_force(physics)
    add_mass(physics.model, 1, 18)
    assert motor_force(physics) == approx(unloaded) != 0


@pytest.mark.parametrize(
    ("constraint", "refused"),
    [
        ('<weld body1="target" body2="lift"/>', ["lift", "tool"]),
        ('<connect site1="grip" site2="target"/>', ["lift", "tool"]),
        (
            '<weld body1="crate" body2="tool"/><weld body1="target" body2="lift"/>',
            ["lift", "tool", "crate"],
        ),
        ('<weld body1="crate"/>', ["crate"]),
        ('<joint joint1="z"/>', ["lift", "tool"]),
        ('<weld body1="target" body2="lift" active="false"/>', []),
        ('<weld body1="crate" body2="tool"/>', []),
    ],
)
def test_a_body_that_a_constraint_carries_takes_no_payload(constraint, refused):
    physics, found = lift(f"<equality>{constraint}</equality>"), []
    for name in ("lift", "tool", "crate"):
        try:
            require_weight_is_felt(physics, physics.model.body(name).id)
        except GateError:
            found.append(name)
    assert found == refused


def test_a_weld_between_sites_is_weakened_too():
    def sag(factor):
        physics = lift('<equality><weld site1="grip" site2="target"/></equality>')
        weaken_mocap(physics.model, factor)
        physics.model.eq_solimp[0, :2] = 0.9
        mujoco.mj_step(physics.model, physics.data, 1000)
        return physics.data.qpos[0]

    assert sag(0.25) == approx(4 * sag(1), rel=0.01)


@pytest.mark.parametrize("speed", [0, 0.3])
@pytest.mark.parametrize(
    "actuator",
    [
        '<motor joint="z"/>',
        '<muscle joint="z" lengthrange="-1 1"/>',
        '<intvelocity joint="z" kp="9" kv="2" actrange="-1 1"/>',
        *(
            pytest.param(actuator, marks=needs_new_actuators)
            for actuator in (
                '<dcmotor joint="z" motorconst="0.5" resistance="2"/>',
                '<dcmotor joint="z" motorconst="0.5" resistance="2" input="pos" controller="9"/>',
                '<pid joint="z" kp="9" kv="2"/><motor joint="z"/>',
            )
        ),
    ],
)
def test_every_kind_of_motor_loses_its_share(actuator, speed):
    physics = lift(f"<actuator>{actuator}</actuator>")
    full = motor_force(physics, speed=speed)
    weaken_motors(physics.model, motors_of(physics.model, ("z",)), 0.4)
    assert motor_force(physics, speed=speed) == approx(0.4 * full) != 0
    assert base_of(physics.model) == 1


@pytest.mark.skipif(mujoco.mj_version() < 332, reason="tendons have no limit of their own")
def test_a_tendons_limit_is_weakened():
    physics = lift(
        '<tendon><fixed name="rope" actuatorfrclimited="true" actuatorfrcrange="-1 1">'
        '<joint joint="z" coef="1"/></fixed></tendon><actuator><motor tendon="rope"/></actuator>'
    )
    weaken_motors(physics.model, actuators_of(physics.model).tolist(), 0.4)
    assert motor_force(physics, control=50) == approx(0.4)


def test_motors_that_compensate_gravity_lose_that_share_too():
    motor = '<actuator><motor joint="z"/></actuator>'
    physics = lift(motor, lift='gravcomp="1"', joint='actuatorgravcomp="true"')
    weaken_motors(physics.model, [0], 0.25)
    assert motor_force(physics, control=0) == approx(5)


class Stiff(gymnasium.Env):
    """Its spring is far too stiff for its time step, and its `MjData` has a name of its own."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        physics = lift(joint='stiffness="1e9"')
        self.mj_model, self.mj_data = physics.model, physics.data
        return self.np_random.random(3, np.float32), {}

    def step(self, action):
        mujoco.mj_step(self.mj_model, self.mj_data, 20)
        return self.np_random.random(3, np.float32), 1.0, False, False, {}


def stiff_batch(num_envs):
    return gymnasium.vector.SyncVectorEnv([Stiff] * num_envs)


@pytest.mark.parametrize("task", ["Stiff", "stiff_batch"])
def test_physics_that_diverges_is_refused_without_a_fault(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a divergence to a file
    victim = body() | {"env": {"id": f"{__name__}:{task}", "max_steps": 5}}
    with pytest.raises(GateError, match="the physics diverged"):
        Gate(victim, episodes=2).clean_return().measure()
