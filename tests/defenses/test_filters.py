import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from scipy import ndimage
from torch import nn

from robustgate import Gate, GateError, Noise
from robustgate.config.defense import DEFENSES, Defense
from robustgate.defenses.chain import filters_of
from robustgate.envs.sensors import sensors_of
from robustgate.policy.controller import Controller
from tests.toys import toy

NUMBER = spaces.Box(-1.5, 1.5, (1,))
IMAGE = spaces.Box(0, 255, (8, 6, 3), np.uint8)


def filtered(chain, steps, space=NUMBER, seeds=None):
    """The outputs for inputs shaped (step, episode, feature)."""
    steps, sensors = torch.as_tensor(steps, dtype=torch.float32), sensors_of(space)
    specs = [Defense.model_validate(each) for each in chain]
    filters = filters_of(specs, sensors, torch.rand(2, sensors.size))
    controller = Controller(None, sensors, NUMBER, steps.device, filters=filters)
    noise, states, outputs = Noise.from_seeds(seeds or range(steps.shape[1])), (), []
    for step, rows in enumerate(steps):
        output, states = controller.filter(rows, states, noise.fork(step))
        outputs.append(output)
    return torch.stack(outputs)


def here(name):
    return f"{__file__}:{name}"


@pytest.mark.parametrize(
    ("chain", "given", "expected"),
    [
        (["normalize_clip"], [-3, 0.5, 2], [-1, 0.5, 1]),
        ([{"name": "normalize_clip", "low": 0, "high": 2.5}], [-3, 2, 3], [0, 2, 2.5]),
        (["temporal_smoothing"], [3, 6, 0, 9], [3, 4.5, 3, 5]),
        (["median_smoothing"], [1, 9, 2, 8, 3, 7], [1, 5, 2, 5, 3, 7]),
        (["feature_squeezing"], [-9, -1.41, 0.05, 0.21], [-1.5, -1.5, 0.1, 0.3]),
        ([{"name": "feature_squeezing", "bits": 1, "low": 0, "high": 1}], [0.4, 0.6], [0, 1]),
        # Median 2 and deviation 1, then median 4 and deviation 2.
        ([{"name": "outlier_clip", "window": 3}], [1, 2, 4, 50, -50], [1, 2, 4, 6, -4]),
        (
            [{"name": "adversarial_detector", "window": 3}],
            [0, 0.02, 0.04, 1, 1.01, 1.02],
            [0, 0.02, 0.04, 0.04, 0.04, 1.02],
        ),
        (["normalize_clip", "temporal_smoothing"], [0, 4], [0, 0.5]),
        (["temporal_smoothing", "normalize_clip"], [0, 4], [0, 1]),
        ([{"name": here("Exponential"), "keep": 0.75}], [4, 8, 1], [4, 5, 4]),
        ([{"name": here("coarse"), "step": 2}], [0.9, 1.1], [0, 2]),
    ],
)
def test_values_worked_out_by_hand(chain, given, expected):
    outputs = filtered(chain, np.reshape(given, (-1, 1, 1)))
    assert outputs.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_outlier_clip_with_a_warmup_gives_what_road_rl_does():
    warmup = [[0.1, 1.4, 0], [0.3, 1.2, 0], [-0.2, 1.1, 0], [0.7, 0.9, 0]]
    later = [[0.4, 0.5, 1], [2, 0.1, 1], [-3, 1.3, -1], [0.9, 3, 0]]
    # Recorded from road-rl 0.0.2's OutlierClipDefense(k=2, warmup=4).
    theirs = [[0.4, 0.85, 2e-6], [0.7, 0.85, 2e-6], [-0.3, 1.3, -2e-6], [0.7, 1.45, 0]]
    chain, space = [{"name": "outlier_clip", "k": 2, "warmup": 4}], spaces.Box(-9, 9, (3,))
    ours = filtered(chain, np.array(warmup + later)[:, None], space)
    np.testing.assert_allclose(ours[:, 0], warmup + theirs, rtol=1e-6)


def test_outlier_clip_follows_road_rl_itself_over_whole_episodes():
    library = pytest.importorskip("road_rl.defenses.outlier_clip")
    walks = np.random.default_rng(0).normal(size=(60, 3, 8)).cumsum(0).astype(np.float32)
    ours = filtered([{"name": "outlier_clip", "warmup": 20}], walks, spaces.Box(-99, 99, (8,)))
    defense = library.OutlierClipDefense()
    for episode in range(3):
        context = library.StepContext(step=0, episode=episode, seed=0, epsilon=0, info={})
        theirs = [defense.apply(step, context) for step in walks[:, episode]]
        assert (theirs != walks[:, episode]).any()
        np.testing.assert_allclose(ours[:, episode], theirs, atol=1e-5)


@pytest.mark.parametrize("steps", ["window", "warmup"])
def test_outlier_clip_stores_only_the_setting_in_use(steps):
    """Baselines are matched by these, and older ones know no `warmup`."""
    defense = Defense.model_validate({"name": "outlier_clip", steps: 20})
    assert defense.settings() == {"k": 4, steps: 20}
    assert Defense.model_validate(defense.model_dump()) == defense


def test_gaussian_noise_has_its_deviation():
    assert filtered(["gaussian_noise"], np.zeros((50, 100, 1))).std() == pytest.approx(
        0.01, rel=0.05
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("blur", lambda x: ndimage.gaussian_filter(x, (1, 1, 0), mode="nearest", truncate=3)),
        ("spatial_median", lambda x: ndimage.median_filter(x, (3, 3, 1), mode="nearest")),
        ("jpeg", lambda x: jpeg_by_pillow(x, 75)),
    ],
)
def test_pixel_filters_match_a_library(name, reference):
    image = np.random.default_rng(0).integers(0, 256, IMAGE.shape) / 255
    ours = filtered([name], image.reshape(1, 1, -1), IMAGE).reshape(IMAGE.shape)
    np.testing.assert_allclose(ours, reference(image), atol=1e-5)


def jpeg_by_pillow(image, quality):
    file = io.BytesIO()
    Image.fromarray((image * 255).round().astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)) / 255


def test_random_shift_moves_a_dot_by_up_to_two_pixels():
    dot = np.zeros((1, 300, *IMAGE.shape))
    dot[:, :, 4, 3] = 1
    shifted = filtered(["random_shift"], dot.reshape(1, 300, -1), IMAGE).reshape(300, 8, 6, 3)
    assert shifted.sum((1, 2, 3)).eq(3).all()
    assert shifted.any(0)[..., 0].nonzero().tolist() == [
        [y, x] for y in range(2, 7) for x in range(1, 6)
    ]


@pytest.mark.parametrize("name", [*DEFENSES, here("Exponential")])
def test_episode_2_is_the_same_with_or_without_episode_1(name):
    steps = torch.rand(25, 2, 144, generator=torch.Generator().manual_seed(0))
    together, alone = (
        filtered([name], steps, IMAGE, [1, 2]),
        filtered([name], steps[:, 1:], IMAGE, [2]),
    )
    assert torch.allclose(together[:, 1:], alone, atol=1e-6)


class Exponential:
    def __init__(self, keep=0.5):
        self.keep = keep

    def filter(self, observation, state, noise):
        mean = observation if state is None else self.keep * state + (1 - self.keep) * observation
        return mean, mean


class Hoarder(nn.Module):
    last = 0

    def forward(self, observation):
        self.last = 0.5 * self.last + observation
        return self.last


def coarse(observation, step=0.01):
    return np.round(observation.numpy() / step) * step


def narrower(observation):
    return observation[:, :2]


def late_nan(observation):
    return observation / (observation[:, :1] < 0.97)


@pytest.mark.parametrize(
    ("defense", "message"),
    [
        (here("narrower"), r"changed the shape from \(2, 4\) to \(2, 2\)"),
        (here("late_nan"), "the defense late_nan gave NaN"),
        (here("Hoarder"), "two answers to one observation"),
        ({"name": here("coarse"), "stpe": 1}, "unexpected keyword"),
        ("blur", "is for pixels"),
        ("feature_squeezing", "give `low` and `high`"),
        ({"name": "temporal_smoothing", "window": 0}, "window: should be greater"),
        ({"name": "normalize_clip", "low": 1, "high": -1}, "must be below `high`"),
        ({"name": "normalize_clip", "low": 2}, "must be below `high`"),
        ({"name": "normalize_clip", "low": [0, 0]}, "2 entries for 4 features"),
        ({"name": "blur", "window": 3}, "does not apply"),
        ({"name": "outlier_clip", "window": 3, "warmup": 3}, "window: does not apply"),
        ({"name": "median_smoothing", "warmup": 3}, "warmup: does not apply"),
        ("temporal_smothing", "Did you mean 'temporal_smoothing'"),
        ([], "empty"),
    ],
)
def test_a_bad_defense_is_explained(defense, message):
    with pytest.raises(GateError, match=message):
        Gate(toy(), worst_return=0).defense_cost(defense=defense).require(max=0.5)
