from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pydantic import TypeAdapter, ValidationError

from robustgate.core.errors import GateError
from robustgate.envs.sensors import sensors_of
from robustgate.formats.inputs import Inputs, Wiring

SPACE = spaces.Dict(
    state=spaces.Box(-9, 9, (6,)),
    goal=spaces.Box(-9, 9, (2,)),
    top=spaces.Box(0, 255, (4, 5, 3), np.uint8),
)


def wired(inputs, space=SPACE, flatten=None):
    spec = SimpleNamespace(frame_stack=None)
    environment = SimpleNamespace(sensors=sensors_of(space, flatten), spec=spec)
    return Wiring(TypeAdapter(Inputs).validate_python(inputs), environment)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("state", [0, 1, 2, 3, 4, 5]),
        ("state[0:2]", [0, 1]),
        (" state [ 4 : ] ", [4, 5]),
        ("state[:-4]", [0, 1]),
        ("state[0]", [0]),
        ("state[-1]", [5]),
        (["goal", "state[2]"], [7, 8, 2]),
    ],
)
def test_a_source_is_read_as_python_would(source, expected):
    wiring = wired({"x": source})
    read = wiring({"state": torch.arange(6.0)[None], "goal": torch.tensor([[7.0, 8.0]])})
    assert read["x"].tolist() == [expected] and wiring.features["x"].shape == (len(expected),)


@pytest.mark.parametrize(("space", "flatten"), [(SPACE["state"], None), (SPACE, ["goal", "state"])])
def test_a_single_array_is_called_observation(space, flatten):
    wiring = wired({"x": "observation[1:3]"}, space, flatten)
    assert wiring(torch.arange(8.0)[None])["x"].tolist() == [[1, 2]]


def test_the_note_names_what_is_read_and_what_is_not():
    wiring = wired({"camera": "top", "x": "state[:2]"})
    assert wiring.features["camera"].is_image and wiring.features["camera"].shape == (4, 5, 3)
    assert (
        wiring.note == "The policy reads camera from top, x from state[:2]. It is not given goal."
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("stat", "Did you mean 'state'"),
        ("state[4:7]", "state has 6 numbers"),
        ("state[6]", "state has 6 numbers"),
        ("state[3:3]", "state has 6 numbers"),
        ("top[0:2]", "is a picture"),
    ],
)
def test_a_source_that_the_task_lacks_is_refused(source, cause):
    with pytest.raises(GateError, match=cause):
        wired({"x": source})


@pytest.mark.parametrize("source", ["state[]", "state[0:4:2]", "state[0", "state[1 2]", "", []])
def test_a_malformed_source_is_refused(source):
    with pytest.raises(ValidationError):
        wired({"x": source})
