import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.threats.observed import corruptions
from tests.threats.watching import watch
from tests.toys import toy

SHAPE = (16, 12, 3)
SCREEN = toy("viewer", "Screen")
OF_SENSORS = [name for name, kind in corruptions().items() if "instruction" not in kind.NEEDS]


def frames(name, severity, shape=SHAPE):
    """True and received frames in levels, shaped (step, episode, ...)."""
    watched = watch(toy("viewer", "Screen", shape=shape), name, severity)
    return [(each * 255).reshape(10, 4, *shape) for each in watched.observations]


def vectors(name, severity, length=10, **settings):
    watched = watch(toy(length=length), name, severity, **settings)
    return [each.reshape(length, 4, 4) for each in watched.observations]


@pytest.mark.parametrize("name", OF_SENSORS)
def test_pixels_change_and_stay_on_the_grid(name):
    clean, received = frames(name, 2 if name in ("jitter", "delay", "blur") else 0.3)
    assert np.abs(received - received.round().clip(0, 255)).max() < 1e-3
    assert np.abs(received - clean).mean() > 1


@pytest.mark.parametrize(("shape", "axes"), [(SHAPE, (2, 3)), ((3, 16, 12), (3, 4))])
def test_blur_is_scipys_in_either_axis_order(shape, axes):
    clean, received = frames("blur", 1.0, shape)
    expected = ndimage.gaussian_filter(clean, 1.0, mode="nearest", truncate=3, axes=axes)
    assert np.abs(received - expected).max() <= 0.51


def test_resize_is_pillows():
    clean, received = frames("resize", 0.5)
    plane = Image.fromarray(clean[0, 0, :, :, 0])
    expected = plane.resize((6, 8), Image.Resampling.BOX).resize(
        (12, 16), Image.Resampling.BILINEAR
    )
    assert np.abs(received[0, 0, :, :, 0] - np.asarray(expected)).max() <= 0.51


def test_jpeg_is_pillows():
    clean, received = frames("jpeg", 0.7)
    file = io.BytesIO()
    Image.fromarray(clean[3, 1].round().astype(np.uint8)).save(file, "JPEG", quality=30)
    assert np.array_equal(received[3, 1].round(), np.asarray(Image.open(file)))


def test_jitter_shifts_by_whole_pixels_up_to_its_severity():
    moves = [(down, right, 0) for down in (-1, 0, 1) for right in (-1, 0, 1)]
    seen = [
        [np.allclose(ndimage.shift(clean, move, order=0, mode="nearest"), got) for move in moves]
        for clean, got in zip(
            *(each.reshape(-1, *SHAPE) for each in frames("jitter", 1)), strict=True
        )
    ]
    assert np.all(np.sum(seen, 1) == 1)
    assert np.any(seen, 0).sum() >= 8


def test_brightness_and_contrast():
    clean, received = frames("brightness", 0.2)
    signs = np.sign((received - clean).mean((0, 2, 3, 4), keepdims=True))
    assert np.allclose(received, (clean + 51 * signs).clip(0, 255), atol=1e-3)
    clean, received = frames("contrast", 0.25)
    mean = clean.mean((2, 3, 4), keepdims=True)
    assert np.abs(received - (mean + 0.75 * (clean - mean))).max() <= 0.51


def test_occlusion_covers_one_place_for_a_whole_episode():
    covered = (frames("occlusion", 0.25)[1] == 0).all((0, 4))
    assert covered.mean((1, 2)).tolist() == [0.25] * 4
    assert len(np.unique(covered, axis=0)) > 1


def test_noise_bias_and_dropout():
    clean, received = vectors("gaussian_noise", 0.3, length=200)
    assert (received - clean).std() == pytest.approx(0.3, rel=0.05)
    clean, received = vectors({"name": "bias", "mask": [0]}, 0.3)
    assert np.allclose(received - clean, (received - clean)[0], atol=1e-6)
    assert np.allclose(np.abs(received - clean), [0, 0.3, 0.3, 0.3], atol=1e-6)
    clean, received = vectors("dropout", 0.3, length=200)
    assert (received == 0).mean() == pytest.approx(0.3, abs=0.03)
    assert np.array_equal(received[received != 0], clean[received != 0])


def test_delay_remembers_the_steps_that_it_did_not_attack():
    clean, received = vectors("delay", 2)
    assert np.array_equal(received, clean[[0, 0, 0, 1, 2, 3, 4, 5, 6, 7]])
    clean, received = vectors("delay", 2, temporal="sparse")
    assert np.array_equal(received, clean[[0, 1, 2, 3, 2, 5, 6, 7, 6, 9]])


def test_delay_follows_its_episode_when_others_end():
    steps = watch(toy(length=0), "delay", 1).steps
    assert np.array_equal(steps[5].received[0], steps[4].timestep.clean[-1])


def test_a_frozen_frame_repeats_the_last_one_delivered():
    clean, received = vectors("frozen", 0.4, length=200)
    stale = (received != clean).any(2)
    assert stale.mean() == pytest.approx(0.4, abs=0.05)
    assert np.array_equal(received[1:][stale[1:]], received[:-1][stale[1:]])


def test_a_corruption_is_gated_by_severity():
    result = Gate(toy(), episodes=64).retention(attack="dropout", severity=1).measure()
    assert result.params["objective"] is None
    assert result.value == pytest.approx(0.74, abs=0.02)  # 1 - E|WEIGHTS . observation|


def test_a_pixel_corruption_on_a_vector():
    with pytest.raises(GateError, match="observes no image"):
        Gate(toy()).retention(attack="blur", severity=1).require(min=0.5)


@pytest.mark.parametrize("attack", ["pgd", "noise", "brightness"])
def test_a_pixel_budget_that_rounds_to_nothing_gives_no_pass(attack):
    with pytest.raises(RequirementNotMet, match="never happened"):
        Gate(SCREEN, episodes=16, worst_return=0).cvar(attack=attack, budget=0.4 / 255).require(
            min=-1000
        )


def test_a_pixel_budget_in_levels_is_refused():
    with pytest.raises(GateError, match="did you mean 8/255"):
        Gate(SCREEN).cvar(attack="pgd", budget=8).require(min=0)
