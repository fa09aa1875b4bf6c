import json
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import yaml
from gymnasium import spaces

from robustgate import Gate, GateError
from robustgate.cli.main import main
from robustgate.envs import suites
from robustgate.envs.logs.episodes import LoggedEpisode
from robustgate.envs.logs.own import write_log
from robustgate.envs.logs.reading import cut_windows, open_log
from tests.project import ROOT
from tests.toys import WEIGHTS, toy

BOX = spaces.Box(-1, 1, (2,))
REACHER = ROOT / "fixtures/reacher_plain/victim.yaml"


def assert_actions_follow(log, answer):
    windows = cut_windows(log, 10, 3, (), 0)
    (observations,) = windows.observation.values()
    assert np.allclose(windows.action[..., 0], answer(observations), atol=1e-6)


def test_our_log_holds_the_action_taken_after_each_observation(tmp_path):
    (tmp_path / "victim.yaml").write_text(yaml.safe_dump(toy(length=0)))
    assert main(["record", str(tmp_path / "victim.yaml"), "--episodes", "3"]) == 0
    log = open_log(tmp_path / "log.npz")
    assert log.lengths == [3, 4, 5]
    assert_actions_follow(log, lambda observations: observations @ WEIGHTS)
    with np.load(tmp_path / "log.npz") as arrays:
        assert arrays["robustgate_log"] == 1
        assert np.array_equal(arrays["2/state"], arrays["2/observation"])
    assert main(["record", str(tmp_path / "victim.yaml")]) == 1


def test_a_dreamer_action_comes_before_the_observation_of_its_row(tmp_path):
    seen = np.linspace(0, 0.9, 8)[:, None]
    for name in "ab":
        flags = {"is_first": np.arange(8) == 0, "reward": np.zeros(8), "logprob": np.zeros(8)}
        np.savez(
            tmp_path / f"{name}.npz", position=seen, action=np.vstack([[0], -seen[:-1]]), **flags
        )
    assert_actions_follow(open_log(tmp_path), lambda observations: -observations[..., 0])


@pytest.mark.parametrize("kind", ["continuous", "index", "one-hot"])
def test_the_chunks_of_a_dreamerv3_replay_become_episodes(tmp_path, kind):
    step = np.arange(14)
    seen, choice = step[:, None] / 10, step % 3
    action = {"continuous": -seen, "index": choice, "one-hot": np.eye(3)[choice]}[kind]
    is_last = np.isin(step, (7, 13))
    action[is_last] = 0
    arrays = {"position": seen, "action": action, "is_first": step % 8 == 0, "is_last": is_last}
    arrays |= {"dyn/deter": np.ones((14, 4)), "stepid": np.ones((14, 20), np.uint8)}
    # The second is saved twice, and as in 2023 with its unfilled rows.
    for time, own, following, start, length in ("1ab05", "2b053", "2b059"):
        rows = {key: array[int(start) :] for key, array in arrays.items()}
        name = f"20250101T00000{time}F1-{own * 22}-{following * 22}-{length}"
        np.savez(tmp_path / f"{name}.npz", **rows)
    log = open_log(tmp_path)
    assert log.lengths == [7, 5]
    for index, rows in enumerate((step[:7], step[8:13])):
        episode = log.episode(index)
        assert list(episode.observation) == ["position"]
        np.testing.assert_array_equal(episode.observation["position"], seen[rows])
        expected = (-seen).clip(-1, 1) if kind == "continuous" else choice
        np.testing.assert_array_equal(episode.action, expected[rows])
    assert log.actions == (spaces.Box(-1, 1) if kind == "continuous" else spaces.Discrete(3))


def write_minari(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=seen,
            actions=seen[:-1] @ WEIGHTS[:, None],
            rewards=[0.0] * 10,
            terminations=[False] * 10,
            truncations=[False] * 9 + [True],
        )
        for seen in np.random.default_rng(0).uniform(-1, 1, (3, 11, 4)).astype(np.float32)
    ]
    minari.create_dataset_from_buffers("track-v0", episodes, env="Track-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_written_by_minari(tmp_path, monkeypatch):
    write_minari(tmp_path, monkeypatch)
    assert_actions_follow(
        open_log(tmp_path / "track-v0"), lambda observations: observations @ WEIGHTS
    )
    screen = Gate(toy("LinearWorld")).acpc_screen(
        shift="bias", severity=0.1, log=tmp_path / "track-v0"
    )
    assert screen.measure().details["raw_ir"] == pytest.approx(0.2 * 31 / 32 / 5, rel=1e-4)


def images(path, size=64, actions=BOX, count=2, length=12):
    frames = np.random.default_rng(0).integers(0, 256, (count, length, size, size, 3), np.uint8)
    episodes = (
        LoggedEpisode({"image": each}, np.zeros((length, *actions.shape))) for each in frames
    )
    write_log(path, actions, episodes)


def screen(log, **settings):
    return Gate(REACHER).acpc_screen(shift="blur", severity=1, log=log, **settings).measure()


def test_a_log_needs_no_simulator(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "find_spec", lambda name: None)
    images(tmp_path / "log.npz")
    assert screen(tmp_path / "log.npz").value > 0


def uneven(path):
    arrays = {
        "0/observation/image": np.zeros((11, 64, 64, 3), np.uint8),
        "0/action": np.zeros((12, 2)),
    }
    np.savez(path, robustgate_log=1, action_bounds=[BOX.low, BOX.high], **arrays)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: images(path, count=0), "it is empty"),
        (lambda path: path.mkdir(), "it is empty"),
        (lambda path: images(path, length=5), "longest episode has 5 steps"),
        (lambda path: images(path, size=32), r"\(64, 64, 3\).*the log has \(32, 32, 3\)"),
        (
            lambda path: images(path, actions=spaces.Box(-1, 1, (6,))),
            r"a log with the actions.*\(6,\)",
        ),
        (uneven, "11 rows of image for 12 actions"),
        (lambda path: path.write_bytes(b"PK\3\4 half"), "damaged"),
        (lambda path: np.savez(path, robustgate_log=2), "upgrade robustgate"),
        (lambda path: np.savez(path, image=[1]), "name their folder"),
    ],
)
def test_a_log_that_does_not_fit(tmp_path, write, message):
    write(tmp_path / "log.npz")
    with pytest.raises(GateError, match=message):
        screen(tmp_path / "log.npz")


def test_normalized_without_labels_in_the_log(tmp_path):
    images(tmp_path / "log.npz", length=20)
    with pytest.raises(GateError, match="needs state labels"):
        screen(tmp_path / "log.npz", protocol="normalized", labels=0)


@pytest.mark.parametrize("installed", [True, False])
def test_a_log_in_other_units_would_shrink_the_shift(tmp_path, monkeypatch, installed):
    if not installed:
        monkeypatch.setattr(suites, "find_spec", lambda name: None)
    frames, still = np.full((12, 64, 64, 3), 200), np.zeros((12, 2))
    for image, action, message in [
        (frames.astype(np.float32), still, "float32"),
        (frames.astype(np.uint8), still + 50, "units differ"),
    ]:
        write_log(tmp_path / "log.npz", BOX, [LoggedEpisode({"image": image}, action)])
        with pytest.raises(GateError, match=message):
            screen(tmp_path / "log.npz")


def test_a_dreamer_folder_feeds_a_victim_that_takes_one_array(tmp_path):
    for name, seen in zip("ab", np.random.default_rng(0).normal(size=(2, 12, 4)), strict=True):
        np.savez(tmp_path / f"{name}.npz", obs=seen, action=np.zeros((12, 1)))
    check = Gate(toy("LinearWorld")).acpc_screen(shift="bias", severity=0.1, log=tmp_path)
    assert check.measure().details["raw_ir"] == pytest.approx(0.2 * 31 / 32 / 5, rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("unlisted", [None, "observation_space", "action_space"])
def test_a_minari_dataset_runs_no_code_without_trust(tmp_path, monkeypatch, unlisted):
    write_minari(tmp_path, monkeypatch)
    module, file = f"planted_{unlisted}", tmp_path / "track-v0/data/metadata.json"
    (tmp_path / f"{module}.py").write_text("from tests.toys import Track")
    monkeypatch.syspath_prepend(tmp_path)
    described = json.loads(file.read_text().replace("tests.toys:", f"{module}:"))
    file.write_text(json.dumps({key: x for key, x in described.items() if key != unlisted}))
    screen = partial(
        Gate(toy("LinearWorld")).acpc_screen, shift="bias", severity=0.1, log=file.parents[1]
    )
    with pytest.raises(GateError, match="trust: true") if unlisted else nullcontext():
        screen().measure()
    assert module not in sys.modules
    assert screen(trust=True).measure().value > 0
    assert (module in sys.modules) == bool(unlisted)
