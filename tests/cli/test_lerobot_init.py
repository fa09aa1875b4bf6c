"""`init` and `rank` on LeRobot's folders, and what is said where LeRobot is missing."""

import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import yaml

from robustgate import Gate
from robustgate.cli.main import main
from robustgate.core.errors import GateError
from robustgate.formats.lerobot.folder import model_folder
from robustgate.tools.ranking.discovery import find_checkpoints
from tests.formats.lerobot_toys import GOAL, STATE, bench, save

needs_lerobot = pytest.mark.skipif(not find_spec("lerobot"), reason="LeRobot needs Python 3.12")
PUSHT = {"type": "pusht", "task": "PushT-v0", "episode_length": 8}


def run_folder(folder, write):
    """As lerobot-train leaves it, with `last` on a step that is not the highest."""
    for step in ("000900", "002000", "010000"):
        (saved := folder / "checkpoints" / step / "pretrained_model").mkdir(parents=True)
        (saved.parent / "training_state").mkdir()
        (saved.parent / "training_state/optimizer_state.safetensors").touch()
        write(saved, int(step))
    (folder / "checkpoints/last").symlink_to("002000")
    return folder


@pytest.fixture
def empty_run(tmp_path):
    return run_folder(tmp_path / "run", lambda saved, _: (saved / "config.json").write_text("{}"))


def test_a_run_means_its_last_checkpoint(empty_run):
    steps = empty_run / "checkpoints"
    for path in (empty_run, steps, steps / "last", steps / "last/pretrained_model/config.json"):
        assert model_folder(path).resolve() == steps / "002000/pretrained_model"
    (steps / "last").unlink()
    assert model_folder(empty_run) == steps / "010000/pretrained_model"


@pytest.mark.parametrize("like", ["", "checkpoints/last/pretrained_model", "elsewhere"])
def test_rank_finds_each_step_once(empty_run, like):
    found, _ = find_checkpoints([str(empty_run)], empty_run / like)
    assert [checkpoint.step for checkpoint in found] == [900, 2000, 10000]


@pytest.mark.parametrize(
    ("python", "advice"), [((3, 11, 9), "needs Python 3.12"), ((3, 12, 1), "none is installed")]
)
def test_without_lerobot_it_says_what_to_install(empty_run, python, advice):
    spec = Gate({"format": "lerobot", "checkpoint": str(empty_run)})._session.thresholds.controller
    with (
        patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError),
        patch.object(sys, "version_info", python),
        pytest.raises(GateError, match=rf"{advice}.*pip install '/path/to/robustgate\[lerobot\]'"),
    ):
        spec.complete()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def write(saved, step):
        save(saved, features={GOAL: (16,), STATE: (2,)}, seed=step, run=PUSHT)

    return run_folder(tmp_path_factory.mktemp("run"), write)


def written(folder, name):
    return yaml.safe_load((folder / name).read_text())


@needs_lerobot
@pytest.mark.parametrize("source", ["run", "team/pushing"])
def test_init_takes_the_task_from_the_run(run, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run", symlinks=True)
    last = "run/checkpoints/002000/pretrained_model"
    with patch("huggingface_hub.snapshot_download", return_value=str(tmp_path / last)):
        assert main(["init", source]) == 0
    assert written(tmp_path, "fixtures/pusht_lerobot/victim.yaml") == {
        "format": "lerobot",
        "checkpoint": f"../../{last}" if source == "run" else "hf://team/pushing",
        "env": {"id": "gym_pusht/PushT-v0"},
    }
    asked = written(tmp_path, "thresholds/pusht_lerobot.yaml")["requirements"]
    assert {requirement["check"] for requirement in asked} == {"success_rate"}
    assert [requirement.get("fault") for requirement in asked[:2]] == [None, "inference_delay"]
    workflow = (tmp_path / ".github/workflows/robustness.yml").read_text()
    assert '"3.11"' not in workflow and "[pusht,lerobot]" in workflow
    assert main(["validate", "thresholds/pusht_lerobot.yaml"]) == 0


@needs_lerobot
def test_rank_orders_a_runs_checkpoints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_folder(tmp_path / "run", lambda saved, step: save(saved, seed=step))
    victim = {"format": "lerobot", "checkpoint": "run", "env": bench()}
    requirements = [{"check": "clean_return", "min": 9.9}]
    thresholds = {"victim": victim, "worst_return": 0, "requirements": requirements}
    (tmp_path / "gate.yaml").write_text(yaml.safe_dump(thresholds))
    main(["rank", "gate.yaml", "run"])
    table = capsys.readouterr().out
    assert all(f"{step}/pretrained_model" in table for step in ("000900", "002000", "010000"))
    assert "last/" not in table and "error" not in table, table
