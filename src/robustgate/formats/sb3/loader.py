"""Format `sb3`: finds what training used, and picks the policy's family."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from robustgate.core.errors import GateError, shown
from robustgate.envs.batch import Environment
from robustgate.envs.settings import env_from
from robustgate.formats.base import Recognised
from robustgate.formats.files import downloaded
from robustgate.formats.keys import Sb3Keys
from robustgate.formats.sb3.archive import Archive, SavedArray, read_archive
from robustgate.formats.sb3.normaliser import read_statistics
from robustgate.formats.sb3.pairing import Pairing
from robustgate.formats.sb3.policies import (
    ActorCritic,
    Inputs,
    MaskableActorCritic,
    QNetwork,
    RecurrentActorCritic,
    SearchedActor,
    SquashedActor,
)
from robustgate.formats.sb3.zoo import (
    ZooRun,
    as_trained,
    checkpoint_in,
    in_its_snapshot,
    unclaimed_settings,
)
from robustgate.formats.weights import Weights

_Family = tuple[type[ActorCritic | QNetwork | SquashedActor | SearchedActor], str]

# The algorithm's name is not stored, but the module of its policy class is. A subclass from
# elsewhere may compute anything with the same weights, so it is refused.
_FAMILIES: dict[str, _Family] = {
    "stable_baselines3.common.policies": (ActorCritic, "PPO, A2C or TRPO"),
    "sb3_contrib.common.recurrent.policies": (RecurrentActorCritic, "RecurrentPPO"),
    "sb3_contrib.common.maskable.policies": (MaskableActorCritic, "MaskablePPO"),
    "sb3_contrib.ars.policies": (SearchedActor, "ARS"),
    "stable_baselines3.dqn.policies": (QNetwork, "DQN"),
    "sb3_contrib.qrdqn.policies": (QNetwork, "QR-DQN"),
    "stable_baselines3.sac.policies": (SquashedActor, "SAC"),
    "stable_baselines3.td3.policies": (SquashedActor, "TD3 or DDPG"),
    "sb3_contrib.tqc.policies": (SquashedActor, "TQC"),
}
_OLD_ANT = {None: SavedArray((111,))}


def family_of(archive: Archive) -> _Family:
    """The policy's class, and the algorithms that have it."""
    if archive.policy_module not in _FAMILIES:
        raise GateError(
            f"the policy class comes from {archive.policy_module}, which `format: sb3` cannot "
            "rebuild. Load it with `format: python`."
        )
    return _FAMILIES[archive.policy_module]


def complete(spec: Sb3Keys) -> Sb3Keys:
    """Name the normaliser and wrappers that will be used, so that the report holds them."""
    checkpoint = _file_of(spec)
    archive, former = read_archive(checkpoint), spec.replaced
    with suppress(GateError):  # a candidate may be the YAML's own checkpoint, by its folder's name
        if former and _file_of(former) == checkpoint:
            spec, former = former.model_copy(update={"sha256": None}), None
    run, env = (
        _run_of(spec, checkpoint),
        {x: getattr(spec.env, x) for x in spec.env.model_fields_set},
    )
    env, notes = as_trained(run, spec.env) if run else (env, [])
    env, implied = _as_the_zip_implies(env, archive, run)
    pairing, statistics = Pairing(checkpoint, archive.data, run), spec.vecnormalize
    if statistics is None:
        statistics = _own_statistics(pairing, former)
    elif statistics:
        pairing.require_own(statistics)
    if spec.checkpoint.is_dir() and (checkpoint.parent / "best_model.zip").is_file():
        notes.append(f"Of the zips in the run's folder, {checkpoint.name} is tested.")
    if not run and (unread := sorted(checkpoint.parent.glob("config.y*ml"))):
        notes.append(f"{unread[0].name} lies beside the checkpoint, and is not read.")
    completed = {"checkpoint": checkpoint, "env": env_from(env)}
    return (
        spec.model_copy(update={**completed, "vecnormalize": statistics})
        .noting(*notes, *implied, *pairing.notes(statistics or None))
        .with_companions(*run.files if run else ())
    )


def _file_of(spec: Sb3Keys) -> Path:
    path = spec.checkpoint
    return checkpoint_in(path) if path.is_dir() else in_its_snapshot(path)


def _run_of(spec: Sb3Keys, checkpoint: Path) -> ZooRun | None:
    if spec.config is not None:
        return ZooRun.at(spec.config) if spec.config else None
    if run := ZooRun.beside(checkpoint):
        return run
    named = spec.replaced.config if spec.replaced else None
    for file in unclaimed_settings(checkpoint):
        if file != named:
            raise GateError(
                f"{shown(checkpoint)} has {shown(file)} near it, which may or may not be its own. "
                "Set `config:` to its RL Zoo config, or to `false` and describe the task under "
                "`env`. A candidate needs a folder of its own."
            )
    return ZooRun.at(downloaded(named)) if named else None


def _as_the_zip_implies(
    env: dict[str, Any], archive: Archive, run: ZooRun | None
) -> tuple[dict[str, object], list[str]]:
    notes, kwargs = [], env.get("kwargs", {})
    if family_of(archive)[0] is MaskableActorCritic:
        env = env | {"action_masks": env.get("action_masks") is not False}
        notes += [] if env["action_masks"] else ["MaskablePPO runs without action masks."]
    elif env.get("action_masks"):
        raise GateError(f"{family_of(archive)[1]} takes no masks: remove env.action_masks")
    trained_on = (run.settings.get("env") or run.folder.name) if run else None
    is_old_ant = trained_on in ("Ant-v2", "Ant-v3") or archive.observations == _OLD_ANT
    if env["id"] == "Ant-v4" and is_old_ant and kwargs.get("use_contact_forces", True):
        env = env | {"kwargs": kwargs | {"use_contact_forces": True}}
        notes.append("Ant-v4 runs with use_contact_forces, as earlier versions always did.")
    if archive.ignores_start:
        notes.append("Actions count from 0, as in training: Stable-Baselines3 ignores `start`.")
    return env, notes


def _own_statistics(pairing: Pairing, former: Sb3Keys | None) -> Path | None:
    """`former` is the victim that a candidate replaces, which tells what to expect."""
    said = former.vecnormalize if former else None
    before = _pairing_of(former) if former else None
    is_neighbour = before and before.checkpoint.parent == pairing.checkpoint.parent
    if said is False and is_neighbour and pairing.is_expected is False and not pairing.namesakes:
        return None  # the YAML has answered for the files of this folder
    if found := pairing.find(said or None):
        return found
    is_rewards_only = said is False and before and before.is_expected
    if pairing.is_expected and not is_rewards_only:
        raise pairing.asking("seems trained with VecNormalize, and has no statistics of its own")
    is_plain = pairing.is_expected is False and (pairing.run or pairing.data.get("num_timesteps"))
    if not is_plain and (said or (said is None and before and _has_statistics(before))):
        raise pairing.asking("replaces a checkpoint that has statistics, and has none of its own")
    return None


def _pairing_of(spec: Sb3Keys) -> Pairing | None:
    """None where the checkpoint is gone, which a candidate does not need."""
    with suppress(GateError):
        checkpoint = _file_of(spec)
        return Pairing(checkpoint, read_archive(checkpoint).data, _run_of(spec, checkpoint))
    return None


def _has_statistics(pairing: Pairing) -> bool:
    try:
        found = pairing.find()
    except GateError:
        return pairing.is_expected is not False
    return bool(found and read_statistics(found).moments)


def load(spec: Sb3Keys, environment: Environment) -> nn.Module:
    archive = read_archive(spec.checkpoint)
    family, _ = family_of(archive)
    archive.require_known_features()
    statistics = read_statistics(spec.vecnormalize) if spec.vecnormalize else None
    inputs, weights = Inputs(archive, environment, statistics), Weights(archive.weights)
    archive.require_actions(environment.actions)
    policy = family(archive, weights, inputs, environment.actions)
    policy.ignores_start = archive.ignores_start
    weights.finish()
    return policy


def recognise(path: Path) -> Recognised:
    algorithm, run = family_of(read_archive(path))[1], ZooRun.beside(path)
    env_id = str(run.settings.get("env") or run.folder.name) if run else None
    where = " in the RL Zoo's layout" if run else ""
    return Recognised("sb3", f"Stable-Baselines3 {algorithm}{where}", path, env_id)
