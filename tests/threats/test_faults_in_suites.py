"""Faults in the simulators that other packages supply."""

import copy

import numpy as np
import pytest
from pytest import approx

from robustgate import Gate
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.lens import Lens
from robustgate.envs.mechanics import add_mass
from robustgate.envs.model_fields import ModelFields
from robustgate.envs.settings import env_from
from robustgate.evaluation.records import CLEAN, Condition
from tests.bodies import mujoco
from tests.inside import runner_of

PICTURE = {"id": "dmc/cartpole-swingup", "pixels": {"profile": "cheap", "size": 32}}


def runner_in(env, inputs, outputs):
    kwargs = {"inputs": inputs, "outputs": outputs, "action": 0.5}
    victim = {"format": "python", "factory": "tests.bodies:constant", "kwargs": kwargs}
    return runner_of(Gate(victim | {"env": {"max_steps": 8, **env}}, device="cpu"))


def seen(runner, fault=None, severity=0, block=range(2), temporal="full"):
    threat = {"attack": fault, "objective": None, "temporal": temporal, "budget": severity}
    steps = []
    runner.watch(Condition(threat=threat) if fault else CLEAN, block, steps.append)
    return np.array([step.received.numpy() for step in steps])


@pytest.mark.parametrize(
    ("env", "inputs", "outputs", "body"),
    [
        ({"id": "dmc/cheetah-run", "flatten": "sorted"}, 17, 6, None),
        ({"id": "metaworld/push-v3", "flatten": "sorted"}, 39, 4, "hand"),
        ({"id": "HalfCheetah-v5"}, 17, 6, None),
    ],
)
def test_each_fault_acts_and_stays_in_its_episode(env, inputs, outputs, body):
    runner = runner_in(env, inputs, outputs)
    clean = seen(runner)
    loads = [{"name": name, "body": body and "obj"} for name in ("payload", "force")]
    for fault in [{"name": "push", "body": body}, *loads, "friction", "slope", "weak_motors"]:
        assert (seen(runner, fault, 0.9) != clean).any(axis=(0, 2)).all(), fault
    assert (seen(runner, "latency", 30) != clean).any()
    assert (seen(runner, "latency", 0.1) == clean).all()
    # Each episode draws its own slope, and its own steps.
    mixed = {"name": "slope", "after": {"weak_motors": 0.5, "latency": 20}}
    together = seen(runner, mixed, 20, temporal="random")
    assert (together[:, 1:] == seen(runner, mixed, 20, range(1, 2), "random")).all()
    assert (seen(runner) == clean).all()


@pytest.mark.parametrize(
    ("env", "base"),
    [
        ("dmc/walker-walk", "torso"),
        ("dmc/point_mass-easy", "pointmass"),
        ("dmc/ball_in_cup-catch", "cup"),
        ("dmc/reacher-easy", None),
        ("Ant-v5", "torso"),
        ("Hopper-v5", "torso"),
        ("Pusher-v5", None),
    ],
)
def test_the_base_is_what_travels_with_the_motors(env, base):
    with EpisodeBatch(Environment.open(env_from({"id": env})), [0]) as batch:
        physics = batch.physics(0)
        assert (physics.base and physics.model.body(physics.base).name) == base


def test_a_delay_of_whole_steps_is_the_same_actions_later():
    environment = Environment.open(env_from({"id": "dmc/walker-walk"}))
    script = np.random.default_rng(0).uniform(-1, 1, (6, 6))
    later = np.vstack([np.zeros((2, 6)), script[:-2]])
    with EpisodeBatch(environment, [3, 3]) as batch:
        batch.physics(0).delay(0.05)
        for both in zip(script, later, strict=True):
            batch.step(np.array(both))
        assert (batch.observe()[0] == batch.observe()[1]).all()


def test_a_payload_gives_the_model_that_the_compiler_would():
    def compiled(mass):
        inertial = f'<inertial pos="0 0 .1" mass="{mass}" diaginertia=".1 .1 .1"/>'
        return mujoco.MjModel.from_xml_string(
            f'<mujoco><statistic extent="7"/><worldbody><body><freejoint/>{inertial}<body>'
            '<joint name="knee"/><geom size=".1" pos=".3 0 0"/></body></body></worldbody>'
            '<actuator><motor joint="knee"/></actuator></mujoco>'
        )

    loaded = copy.copy(compiled(1))
    add_mass(loaded, 1, 4)
    ours = ModelFields(loaded).read()
    strength = {"actuator_acc0": compiled(1).actuator_acc0}  # which a load must leave alone
    for name, values in (ModelFields(compiled(5)).read() | strength).items():
        assert ours[name] == approx(values), name


def test_a_lens_draws_what_a_moved_camera_and_other_lights_would():
    environment = Environment.open(env_from(PICTURE))
    with EpisodeBatch(environment, [0]) as batch:
        clean, model = batch.observe(), batch.physics(0).model
        dim = batch.observe_through([0], [Lens(light=0.5)])
        turned = batch.observe_through([0], [Lens(turn=0.3)])
        assert (batch.observe() == clean).all()
        for kind in ("ambient", "diffuse", "specular"):
            getattr(model, f"light_{kind}")[:] *= 0.5
            getattr(model.vis.headlight, kind)[:] *= 0.5
        assert np.abs(batch.observe() - dim).mean() < 1e-4 < 0.01 < np.abs(clean - dim).mean()
    with EpisodeBatch(environment, [0]) as batch:
        physics = batch.physics(0)
        data, middle = physics.data, physics.model.stat.center[1]
        away, cos, sin = middle - data.cam_xpos[0, 1], np.cos(0.3), np.sin(0.3)  # it looks along y
        data.cam_xpos[0, :2] = away * sin, middle - away * cos
        data.cam_xmat[0] = (
            [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]] @ data.cam_xmat[0].reshape(3, 3)
        ).ravel()
        assert np.abs(batch.observe() - turned).mean() < 1e-3 < np.abs(clean - turned).mean()


class Glance:
    def observe(self, observation, state, noise):
        return observation["image"].flatten(1).mean(1, keepdim=True)

    def act(self, belief, noise):
        from robustgate import Decision

        return Decision(belief)


@pytest.mark.parametrize("fault", ["camera_shift", "lighting"])
def test_a_camera_fault_is_in_the_first_picture_and_under_a_corruption(fault):
    victim = {"format": "python", "factory": f"{__name__}:Glance"}
    runner = runner_of(Gate(victim | {"env": PICTURE | {"max_steps": 2}}, device="cpu"))
    severity = 0.5 if fault == "lighting" else 18
    clean, alone = seen(runner)[0], seen(runner, fault, severity)[0]
    assert (alone != clean).any(1).all()
    outer = seen(runner, {"name": fault, "after": {"blur": 1}}, severity)[0]
    inner = seen(runner, {"name": "blur", "after": {fault: severity}}, 1)[0]
    assert (outer == inner).all() and (outer != alone).any()
    assert (seen(runner)[0] == clean).all()
