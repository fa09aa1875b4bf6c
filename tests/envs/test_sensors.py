"""Nested keys, text, a frame axis, several cameras, and rows that are not read."""

from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from robustgate import Decision, Gate, GateError
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.images import map_images, shifted
from robustgate.envs.sensors import sensors_of
from tests.robots import opened

VECTOR = spaces.Box(-9, 9, (2,))
TOLD = spaces.Dict(pose=VECTOR, said=spaces.Dict(task=spaces.Text(8)))


def test_nested_keys_are_joined_with_dots_and_flatten_as_gymnasium_does():
    space = spaces.Dict({"b": VECTOR, "a": spaces.Dict(y=VECTOR, x=spaces.Dict(z=VECTOR))})
    seen = {"b": [1, 2], "a": {"y": [3, 4], "x": {"z": [5, 6]}}}
    sensors = sensors_of(space)
    given = sensors.unflatten(sensors.flatten([seen]))
    assert {key: array[0].tolist() for key, array in given.items()} == {
        "b": [1, 2],
        "a.y": [3, 4],
        "a.x.z": [5, 6],
    }
    assert sensors_of(space, "emitted").flatten([seen]).tolist() == [
        spaces.flatten(space, seen).tolist()
    ]
    assert sensors_of(space, "sorted").flatten([seen]).tolist() == [[5, 6, 3, 4, 1, 2]]


def test_each_row_gets_its_own_text_back_and_none_of_it_is_sensed():
    sensors, texts = sensors_of(TOLD), ["", "pick up", "öffne 🚪\0"]
    rows = sensors.flatten([{"pose": [0, 1], "said": {"task": text}} for text in texts])
    assert sensors.unflatten(rows)["said.task"] == texts
    assert sensors.unflatten(torch.from_numpy(rows))["said.task"] == texts
    assert np.flatnonzero(sensors.is_sensed).tolist() == [0, 1]
    with pytest.raises(GateError, match="at most 8 characters"):
        sensors.flatten([{"pose": [0, 1], "said": {"task": "much too long"}}])


@pytest.mark.parametrize(
    ("space", "flatten", "message"),
    [
        (spaces.Dict({"a.b": VECTOR, "a": spaces.Dict(b=VECTOR)}), None, "both read a.b"),
        (TOLD, "sorted", "said.task is text"),
        (spaces.Text(4), None, "a Dict of those and Text"),
    ],
)
def test_what_has_no_flat_form_is_refused(space, flatten, message):
    with pytest.raises(GateError, match=message):
        sensors_of(space, flatten)


@pytest.mark.parametrize("picture", [(8, 6, 3), (8, 6, 1), (3, 8, 6)])
def test_each_frame_of_a_stack_is_changed_as_a_picture_alone_is(picture):
    frames = np.random.default_rng(0).integers(0, 256, (4, *picture), dtype=np.uint8)

    def moved(observations):
        sensors = sensors_of(spaces.Box(0, 255, observations.shape[1:], np.uint8))
        rows = torch.from_numpy(sensors.flatten(observations))
        draws = torch.full((len(rows), 2), 0.99)
        return sensors.unflatten(
            map_images(lambda planes: shifted(planes, draws, 2), rows, sensors)
        )

    assert torch.equal(moved(frames[None])[0], moved(frames))


@pytest.mark.parametrize(
    ("task", "cameras"),
    [("dmc/walker-walk", ["back", 0]), ("metaworld/reach-v3", ["corner2", "behindGripper"])],
)
def test_each_listed_camera_shows_what_it_shows_alone(task, cameras):
    def seen(camera):
        pixels = {"camera": camera, "size": 16, "profile": "cheap"}
        environment = opened({"id": task, "pixels": pixels})
        with EpisodeBatch(environment, [0]) as batch:
            return environment.sensors.unflatten(batch.observe())

    together = seen(cameras)
    assert list(together) == [f"image.{camera}" for camera in cameras]
    assert not np.array_equal(*together.values())
    for camera in cameras:
        assert np.array_equal(together[f"image.{camera}"], seen(camera)["image"])


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        ({"camera": []}, "at least one"),
        ({"camera": [0, 0]}, "only once"),
        ({"camera": [0, 1], "camera_position": [0, 0, 1]}, "moves one camera"),
    ],
)
def test_a_bad_list_of_cameras_is_refused(pixels, message):
    with pytest.raises(GateError, match=message):
        opened({"id": "dmc/walker-walk", "pixels": pixels})


def test_a_row_that_is_not_read_is_not_rendered_and_keeps_its_last_observation():
    environment = opened({"id": "dmc/walker-walk", "pixels": {"size": 16, "profile": "cheap"}})
    camera = environment.simulator.camera
    with EpisodeBatch(environment, [0, 1]) as batch:
        before = batch.observe(np.array([False, True]))  # a first observation is always read
        for _ in range(5):
            batch.step(np.ones((2, 6)))
        with patch.object(camera, "draw", wraps=camera.draw) as draw:
            mixed = batch.observe(np.array([False, True]))
        now = batch.observe()
    assert draw.call_count == 1
    assert np.array_equal(mixed, [before[0], now[1]])
    assert (before != now).any(1).all()


class Orders(gymnasium.Env):
    """Pays 1 for the number that its instruction spells. That is also the episode's length."""

    observation_space = spaces.Dict(
        pixels=spaces.Dict(top=spaces.Box(0, 255, (2, 8, 8, 3), np.uint8)), task=spaces.Text(9)
    )
    action_space = spaces.Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.left = int(self.np_random.integers(2, 7))
        return self.look(), {}

    def look(self):
        frames = self.np_random.integers(0, 256, (2, 8, 8, 3), np.uint8)
        return {"pixels": {"top": frames}, "task": f"say {self.number}"}

    def step(self, action):
        self.left -= 1
        reward = (abs(action[0] - self.number) < 0.5) / self.number
        return self.look(), reward, not self.left, False, {}


class Obeys(torch.nn.Module):
    def forward(self, seen):
        numbers = torch.tensor([[float(text.removeprefix("say "))] for text in seen["task"]])
        return numbers + 0.4 * seen["pixels.top"].flatten(1).mean(1, keepdim=True)


class Recalls:
    """Keeps the instruction in its state, from which the rows of ended episodes must leave."""

    def initial_state(self, batch):
        return None

    def observe(self, seen, state, noise):
        return seen | {"task": state or seen["task"]}

    def act(self, belief, noise):
        action = Obeys()(belief)
        return Decision(action, mean=action)

    def advance(self, belief, action):
        return belief["task"]


@pytest.mark.parametrize("factory", ["Obeys", "Recalls"])
@pytest.mark.parametrize(
    "threat",
    [
        {"corruption": "gaussian_noise", "severity": 0.3},
        {"corruption": "dropout", "severity": 0.5},
        {"attack": {"name": "square", "queries": 5}, "objective": "policy", "budget": 0.1},
    ],
)
def test_each_episode_keeps_its_instruction_under_a_threat(factory, threat):
    env = {"id": f"{__name__}:Orders", "frame_stack": {"frames": 2, "padding": "zeros"}}
    victim = {"format": "python", "factory": f"{__name__}:{factory}", "env": env}
    gate = Gate(victim, device="cpu", episodes=6, worst_return=0)
    assert gate.retention(**threat).measure().value == pytest.approx(1)


def test_made_up_rows_get_a_text_that_the_task_really_gives():
    environment = opened({"id": f"{__name__}:Orders"})
    rows = np.ones((2, environment.sensors.size))
    seen = environment.sensors.unflatten(environment.with_real_text(rows))
    assert seen["task"] == [Orders().reset(seed=0)[0]["task"]] * 2
    assert (seen["pixels.top"] == 1).all()
