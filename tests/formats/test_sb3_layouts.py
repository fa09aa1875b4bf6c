"""Each checkpoint gets its own statistics and settings, or a question."""

import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecNormalize

from robustgate import GateError
from robustgate.formats.builtin import Sb3Spec
from robustgate.formats.load import load_victim
from tests.formats.sb3_toys import (
    ENV,
    our_return,
    policy_for,
    sb3,
    subject_of,
    their_return,
    vectorised,
    write_settings,
    zoo_run,
)

SETTINGS = {PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, SAC: {"buffer_size": 50}}


@pytest.fixture(params=[PPO, SAC])
def trained(request, tmp_path):
    """`run/` holds the zips of steps 8 and 16, each with its statistics."""
    env = VecNormalize(vectorised(), norm_reward=False)
    model = policy_for(env, request.param, **SETTINGS[request.param])
    model.learn(16, CheckpointCallback(8, tmp_path / "run", save_vecnormalize=True))
    return tmp_path / "run"


def zip_of(run, step):
    return run / f"rl_model_{step}_steps.zip"


def statistics_of(run, step):
    return run / f"rl_model_vecnormalize_{step}_steps.pkl"


def copied(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


def as_candidate(victim, candidate):
    spec = Sb3Spec.model_validate(victim).with_checkpoint(candidate)
    return load_victim(spec, torch.device("cpu")).spec


def test_each_step_has_its_own_statistics(trained):
    for step in (8, 16):
        spec = subject_of(sb3(zip_of(trained, step))).spec
        assert (spec.vecnormalize, spec.notes) == (statistics_of(trained, step), ())
    with pytest.raises(GateError, match="belongs to another checkpoint"):
        subject_of(sb3(zip_of(trained, 16)) | {"vecnormalize": str(statistics_of(trained, 8))})
    statistics_of(trained, 16).unlink()
    with pytest.raises(GateError, match=r"rl_model_16_steps_vecnormalize\.pkl"):
        subject_of(sb3(zip_of(trained, 16)))


def test_one_file_among_several_zips_goes_to_the_zip_of_its_step(trained):
    statistics_of(trained, 8).unlink()
    shared = statistics_of(trained, 16).rename(trained / "vecnormalize.pkl")
    assert subject_of(sb3(zip_of(trained, 16))).spec.vecnormalize == shared
    with pytest.raises(GateError, match="may or may not be its own"):
        subject_of(sb3(zip_of(trained, 8)))
    (note,) = subject_of(sb3(zip_of(trained, 8)) | {"vecnormalize": str(shared)}).spec.notes
    assert "saved after 8" in note


@pytest.mark.parametrize("place", ["best/stats.pkl", "vecnormalize.pkl"])
def test_statistics_under_another_name_or_above_are_a_question(trained, tmp_path, place):
    best = copied(zip_of(trained, 8), tmp_path / "logs/best/best_model.zip")
    copied(statistics_of(trained, 16), tmp_path / "logs" / place)
    with pytest.raises(GateError, match="set `vecnormalize:`"):
        subject_of(sb3(best))


@pytest.mark.parametrize("said", ["nothing", "false", "a path"])
def test_a_candidate_gets_its_own_statistics(trained, tmp_path, said):
    keys = {"false": False, "a path": str(statistics_of(trained, 8))}
    victim = sb3(zip_of(trained, 8)) | {"vecnormalize": keys.get(said)}
    assert as_candidate(victim, zip_of(trained, 16)).vecnormalize == statistics_of(trained, 16)
    copied(zip_of(trained, 16), tmp_path / "next/model.zip")
    if said != "false":
        with pytest.raises(GateError, match="of its own"):
            as_candidate(victim, tmp_path / "next")
    own = copied(statistics_of(trained, 16), tmp_path / "next/vec_normalize.pkl")
    assert as_candidate(victim, tmp_path / "next").vecnormalize == own


def test_a_candidate_never_gets_the_file_that_the_yaml_names(trained, tmp_path):
    for step, name in ((8, "old.zip"), (16, "new.zip")):
        copied(zip_of(trained, step), tmp_path / "flat" / name)
    named = copied(statistics_of(trained, 8), tmp_path / "flat/stats.pkl")
    victim = sb3(tmp_path / "flat/old.zip") | {"vecnormalize": str(named)}
    with pytest.raises(GateError, match="may or may not be its own"):
        as_candidate(victim, tmp_path / "flat/new.zip")
    moved = copied(zip_of(trained, 16), tmp_path / "next/new.zip")
    own = copied(statistics_of(trained, 16), tmp_path / "next/stats.pkl")
    assert as_candidate(victim, moved).vecnormalize == own


def test_a_zoo_runs_statistics_serve_its_own_zips_alone(trained, tmp_path):
    run = tmp_path / f"{ENV}_1"
    write_settings(run / ENV / "config.yml", normalize=True)
    final, best = (copied(zip_of(trained, 16), run / f"{x}.zip") for x in (ENV, "best_model"))
    own = copied(statistics_of(trained, 16), run / ENV / "vecnormalize.pkl")
    assert subject_of(sb3(run)).spec.checkpoint == final
    assert subject_of(sb3(best)).spec.vecnormalize == own
    with pytest.raises(GateError, match="may or may not be its own"):
        subject_of(sb3(copied(zip_of(trained, 8), run / "retrained.zip")))


@pytest.fixture
def published(tmp_path):
    """A repository of the Hub, and the return of its policy."""
    repo = tmp_path / "repo"
    env = VecNormalize(vectorised(pay=3), norm_reward=False, training=False)
    env.obs_rms.mean += 1
    model = policy_for(env, SAC, buffer_size=10)
    write_settings(repo / "config.yml", normalize="dict(norm_obs=True, norm_reward=False)")
    write_settings(repo / "args.yml", algo="sac", env=ENV, env_kwargs=None)
    (repo / "env_kwargs.yml").write_text("pay: 3\n")
    model.save(repo / f"sac-{ENV}.zip")
    env.save(repo / "vec_normalize.pkl")
    shutil.make_archive(repo / "train_eval_metrics", "zip", repo, "args.yml")
    return repo, pytest.approx(their_return(model, env), abs=1e-3)


def test_the_hubs_layout_and_its_cache(published, tmp_path):
    repo, expected = published
    assert our_return(sb3(repo)) == expected
    assert "env_kwargs.yml" in subject_of(sb3(repo)).hashes
    snapshot = tmp_path / "cache/snapshots/abc"
    snapshot.mkdir(parents=True)
    for index, file in enumerate(repo.iterdir()):
        (snapshot / file.name).symlink_to(copied(file, tmp_path / f"cache/blobs/{index}"))
    assert our_return(sb3(snapshot / f"sac-{ENV}.zip")) == expected


@pytest.mark.parametrize("missing", [EntryNotFoundError, LocalEntryNotFoundError])
def test_a_download_brings_the_companions(published, tmp_path, monkeypatch, missing):
    def download(repository, name, revision):
        if not (published[0] / name).is_file():
            raise missing(name)
        return copied(published[0] / name, tmp_path / "snapshot" / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    victim = sb3(f"hf://team/agent/sac-{ENV}.zip")
    assert our_return(victim) == published[1]
    assert bool(subject_of(victim).spec.notes) == (missing is LocalEntryNotFoundError)


def test_a_config_that_may_be_anothers_is_a_question(tmp_path):
    env = vectorised(pay=2)
    model = policy_for(env)
    for name in ("a", "b"):
        model.save(tmp_path / f"{name}.zip")
    write_settings(tmp_path / "config.yml", env_kwargs={"pay": 2})
    victim, expected = sb3(tmp_path / "a.zip"), their_return(model, env)
    with pytest.raises(GateError, match=r"config\.yml near it.*`config:`"):
        our_return(victim)
    assert our_return(victim | {"config": str(tmp_path / "config.yml")}) == pytest.approx(expected)
    assert our_return(victim | {"config": False}) == pytest.approx(expected / 2)


def test_the_command_lines_kwargs_replace_the_configs(tmp_path):
    victim = zoo_run(tmp_path, policy_for(vectorised()), env_kwargs={"pay": 2})
    write_settings(tmp_path / ENV / "args.yml", env_kwargs={"pay": 5, "render_mode": "human"})
    assert subject_of(victim).spec.env.kwargs == {"pay": 5}
