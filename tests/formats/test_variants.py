"""Relatives of Dreamer and TD-MPC2, in the layouts that their trainers write, are named."""

import pickle

import numpy as np
import pytest
import torch
import yaml

from robustgate import Gate, GateError
from robustgate.cli.main import main
from robustgate.tools.scaffold.recognition import recognise
from tests.formats.test_other_formats import dreamer_weights

FORMATS = ("dreamerv3", "dreamerv3_torch", "r2dreamer", "tdmpc2")


def named(*names):
    return {f"{name}.weight": torch.ones(2, 2) for name in names}


def assert_refused(path, name):
    message = f"is {name}.*, which robustgate cannot rebuild"
    with pytest.raises(GateError, match=message):
        recognise(path)
    for kind in FORMATS:
        with pytest.raises(GateError, match=message):
            _ = Gate({"format": kind, "checkpoint": str(path), "env": "Pendulum-v1"}).victim


@pytest.fixture
def sheeprl(tmp_path):
    path = tmp_path / "run/version_0/checkpoint/ckpt_1000_0.ckpt"
    path.parent.mkdir(parents=True)
    config = {"algo": {"name": "dreamer_v3"}, "fabric": {"devices": 1}}
    (path.parent.parent / "config.yaml").write_text(yaml.safe_dump(config))
    state = {"world_model": named("rssm.recurrent_model.rnn.linear"), "actor": named("model")}
    torch.save(state | {"iter_num": 1, "last_log": 0, "last_checkpoint": 0}, path)
    return path


def test_a_sheeprl_run(sheeprl, tmp_path):
    for path in (sheeprl, *sheeprl.parents[:3]):
        assert_refused(path, r"a sheeprl run \(dreamer_v3\)")
    # With its replay buffer, which is an object, it is no file of plain tensors.
    torch.save(torch.load(sheeprl) | {"rb": np.random.default_rng()}, tmp_path / "alone.ckpt")
    assert_refused(tmp_path / "alone.ckpt", "a sheeprl checkpoint")


def test_init_writes_nothing_and_offers_a_factory(sheeprl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "run"])
    assert "--set format=python" in "".join(capsys.readouterr())
    assert not (tmp_path / "fixtures").exists()


def test_dreamerv2_in_tensorflow(tmp_path):
    (tmp_path / "variables.pkl").write_bytes(pickle.dumps((np.ones(2), np.ones((2, 2)))))
    assert_refused(tmp_path, "a DreamerV1 or DreamerV2 run")
    (tmp_path / "config.yaml").write_text("{pred_discount: true, rssm: {discrete: 32}}")
    assert_refused(tmp_path, "a DreamerV2 run")
    assert_refused(tmp_path / "variables.pkl", "a DreamerV2 run")


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ({"model": named("_Qs.params.0", "_dynamics.0", "_task_emb")}, "a multi-task TD-MPC2"),
        ({"model": named("_Qs.params.0", "_dynamics.0", "_termination.0")}, "an episodic TD-MPC2"),
        ({"model": named("_Q1.0", "_dynamics.0", "_pi.0")}, "a checkpoint of the first TD-MPC"),
        (named("_wm.dynamics._inp_layers.0"), "a checkpoint of dreamer-torch"),
        ({"model_state_dict": named("wm.core.cell.z_mlp")}, "a PyDreamer"),
    ],
)
def test_variants_in_torch(tmp_path, saved, name):
    torch.save(saved, tmp_path / "latest.pt")
    assert_refused(tmp_path / "latest.pt", name)
    assert_refused(tmp_path, name)


def test_a_teams_own_weights_with_one_such_name_are_left_to_a_factory(tmp_path):
    torch.save(named("_task_emb", "_termination.0") | {"last_log": 1}, tmp_path / "own.pt")
    assert recognise(tmp_path / "own.pt").format == "python"


def test_dreamerv3_torch_with_a_gaussian_latent(tmp_path):
    weights = dreamer_weights() | {"_wm.dynamics._obs_stat_layer.bias": torch.ones(128)}
    torch.save({"agent_state_dict": weights}, tmp_path / "latest.pt")
    with pytest.raises(GateError, match="Gaussian latent"):
        _ = Gate({"format": "dreamerv3_torch", "checkpoint": tmp_path, "env": "Pendulum-v1"}).victim
