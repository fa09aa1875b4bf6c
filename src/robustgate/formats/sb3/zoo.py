"""The RL Baselines3 Zoo's folders, and the task that a run's settings describe.

A run is `ALGO/ENV_1/ENV.zip`, with its settings in `ENV_1/ENV/`. On the Hub they lie beside
`ALGO-ENV.zip`.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from robustgate.config.document import ORDERED_DICT, Code, InertLoader
from robustgate.core.errors import GateError, shown
from robustgate.envs.settings import EnvSpec, Wrapper
from robustgate.envs.wrapper_roles import Role, class_name, role_of, training_switches
from robustgate.formats.sb3.archive import checkpoints_in

_EVALUATION_KEYS = ("env_wrapper", "vec_env_wrapper", "normalize", "frame_stack", "env_kwargs")
# The config came with the checkpoint, so it may name only these modules, under any of their names.
_MODULES = {
    r"gym(nasium)?\.wrappers": "gymnasium.wrappers",
    r"stable_baselines3\.common\.atari_wrappers": "stable_baselines3.common.atari_wrappers",
    r"stable_baselines3\.common\.(vec_env|monitor)": "stable_baselines3.common.vec_env",
    r"sb3_contrib\.common\.wrappers": "sb3_contrib.common.wrappers",
    r"(rl_zoo3|utils)\.wrappers": "rl_zoo3.wrappers",
}
_REBUILT = {
    "TimeFeatureWrapper": "TimeFeature",
    "HistoryWrapper": "History",
    "HistoryWrapperObsDict": "History",
    "FrameSkip": "FrameSkip",
    "ActionSmoothingWrapper": "ActionSmoothing",
}
_INSIDE_THE_VICTIM = ("VecFrameStack", "VecNormalize", "VecTransposeImage")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.load(path.read_bytes(), InertLoader) or {}) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise GateError(
            f"{shown(path)} is not a mapping of settings, as the RL Zoo writes. Restore it, or set "
            "`config: false` and describe the task under `env`."
        ) from error


def holds_code(value: object) -> bool:
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return any(map(holds_code, inside)) if isinstance(inside, list) else isinstance(value, Code)


def checkpoint_in(folder: Path) -> Path:
    """Of a run's zips, the final one: that which the zoo publishes."""
    zips = sorted(folder.glob("*.zip"))
    for chosen in (
        zips,
        [path for path in zips if (path.with_suffix("") / "config.yml").is_file()],
        [path for path in zips if path.with_suffix("").is_dir()],
        list(checkpoints_in(folder)),
    ):
        if len(chosen) == 1:
            return chosen[0]
    raise GateError(f"{shown(folder)} holds {len(zips)} zip files; name the checkpoint itself")


def in_its_snapshot(checkpoint: Path) -> Path:
    """The Hub's cache links a snapshot's files to nameless blobs, and paths come resolved."""
    if checkpoint.parent.name != "blobs":
        return checkpoint
    zips = checkpoint.parent.parent.glob("snapshots/**/*.zip")
    links = [path for path in zips if path.resolve() == checkpoint]
    return max(links, key=lambda link: link.lstat().st_mtime, default=checkpoint)


def is_interim(checkpoint: Path) -> bool:
    """Whether EvalCallback or CheckpointCallback named it."""
    return bool(re.match(r"best_model|rl_model_|.*_\d+_steps$", checkpoint.stem))


def _is_the_zoos(config: Path) -> bool:
    text = config.read_text(errors="replace") if config.is_file() else ""
    has_its_keys = all(re.search(f"(?m)^{key}:", text) for key in ("policy", "n_timesteps"))
    has_arguments = config.with_name("args.yml").is_file()
    return bool(text) and (ORDERED_DICT in text or has_its_keys or has_arguments)


def _configs_near(checkpoint: Path) -> list[Path]:
    """Those of the runs that this folder holds."""
    nested = [
        path
        for path in sorted(checkpoint.parent.glob("*/config.yml"))
        if Path(f"{path.parent}.zip").is_file() or is_interim(checkpoint)
    ]
    return nested + list(filter(_is_the_zoos, [checkpoint.with_name("config.yml")]))


def unclaimed_settings(checkpoint: Path) -> list[Path]:
    """For a checkpoint that is of no run: the files beside it that could change its evaluation."""
    folders = (checkpoint.parent, checkpoint.with_suffix(""))
    names = ("config.yml", "config.yaml", "args.yml", "env_kwargs.yml")
    telling = re.compile(rf"(?m)^[ -]*({'|'.join(_EVALUATION_KEYS)})\b")
    return _configs_near(checkpoint) + [
        path
        for path in (folder / name for folder in folders for name in names)
        if path.is_file()
        and (path.name == "env_kwargs.yml" or telling.search(path.read_text(errors="replace")))
    ]


@dataclass(frozen=True)
class ZooRun:
    config: Path
    settings: dict[str, Any]

    @classmethod
    def at(cls, config: Path) -> Self:
        trained, arguments, published = map(_read, _files_of(config))
        # As the zoo evaluates: the command line's replace the config's.
        kwargs = arguments.get("env_kwargs") or trained.get("env_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise GateError(f"env_kwargs in {shown(config)} must be a mapping, not {kwargs!r}")
        return cls(config, arguments | trained | {"env_kwargs": kwargs | published})

    @classmethod
    def beside(cls, checkpoint: Path) -> Self | None:
        """Every zip in a run's folder, such as `best_model.zip`, has the final one's settings."""
        own = checkpoint.with_suffix("") / "config.yml"
        configs = [own] if own.is_file() else _configs_near(checkpoint)
        if len(configs) != 1:
            return None
        run = cls.at(configs[0])
        if run.folder != checkpoint.parent or is_interim(checkpoint):
            return run
        published = f"{run.settings.get('algo')}-{run.settings.get('env')}".replace("/", "-")
        others = [path for path in checkpoints_in(run.folder) if path != checkpoint]
        return run if checkpoint.stem == published or all(map(is_interim, others)) else None

    @property
    def folder(self) -> Path:
        return self.config.parent

    @property
    def files(self) -> list[Path]:
        return list(filter(Path.is_file, _files_of(self.config)))

    def listed(self, key: str) -> list[tuple[str, dict[str, Any]]]:
        """The dotted name and the arguments of each wrapper, innermost first."""
        given, found = self.settings.get(key) or [], []
        for entry in given if isinstance(given, list) else [given]:
            pairs = entry.items() if isinstance(entry, dict) else [(entry, None)]
            found += [(str(name), kwargs or {}) for name, kwargs in pairs]
        return found

    @property
    def normalises(self) -> bool | None:
        """Whether VecNormalize scaled observations. None if the config does not mention it."""
        wrappers = self.listed("vec_env_wrapper")
        uses = [kwargs for name, kwargs in wrappers if name.endswith(".VecNormalize")]
        uses += filter(None, [self.settings.get("normalize")])
        return not re.search(r"norm_obs['\"]?\s*[:=]\s*False", str(uses)) if uses else None


def _files_of(config: Path) -> list[Path]:
    return [config, config.with_name("args.yml"), config.with_name("env_kwargs.yml")]


def _import_path(dotted: str) -> str:
    module, _, name = dotted.rpartition(".")
    homes = (home for known, home in _MODULES.items() if re.fullmatch(rf"{known}(\.\w+)*", module))
    return f"{next(homes, '')}:{name}"


def as_trained(run: ZooRun, env: EnvSpec) -> tuple[dict[str, object], list[str]]:
    """The keys of `env:`, with those of the YAML over training's, and notes on the difference."""
    given, notes = {key: getattr(env, key) for key in env.model_fields_set}, []
    try:
        wrappers, left_out = _wrappers(run)
    except GateError:
        if "wrappers" not in given:
            raise
        wrappers, left_out = None, []
    if "wrappers" in given and list(env.wrappers) != wrappers:
        names = [name for key in ("env_wrapper", "vec_env_wrapper") for name, _ in run.listed(key)]
        notes += [f"env.wrappers replaces training's: {', '.join(names)}."] if names else []
    elif left_out:
        notes.append(f"Left out, as they only serve training: {', '.join(left_out)}.")
    trained_on = str(run.settings.get("env") or env.id)
    if trained_on != env.id.rpartition(":")[2]:
        notes.append(f"The policy was trained on {trained_on}, and runs on {env.id}.")
    trained: dict[str, Any] = {"wrappers": wrappers or ()}
    if "frame_stack" not in given and (frames := _frames(run)) > 1:
        trained["frame_stack"] = {"frames": frames, "padding": "zeros"}
    return trained | given | {"kwargs": _kwargs(run, env.kwargs)}, notes


def _kwargs(run: ZooRun, given: dict[str, object]) -> dict[str, object]:
    trained = run.settings["env_kwargs"]
    evaluated = run.settings.get("eval_env_kwargs") or trained
    for key in [key for key in trained | evaluated if key not in (*given, "render_mode")]:
        if holds_code(trained.get(key)):
            fault = f"gave the environment's {key} as a Python object, which is not loaded"
        elif trained.get(key) != evaluated.get(key):
            fault = f"has one {key} under env_kwargs, and another under eval_env_kwargs"
        else:
            continue
        raise GateError(f"the run of {shown(run.config)} {fault}. Set {key} under env.kwargs.")
    return (
        dict(setting for setting in trained.items() if setting != ("render_mode", "human")) | given
    )


def _frames(run: ZooRun) -> int:
    wrappers = run.listed("vec_env_wrapper")
    stacks = [kwargs for name, kwargs in wrappers if name.endswith(".VecFrameStack")]
    if (frames := run.settings.get("frame_stack") or 1) > 1:
        stacks.append({"n_stack": frames})
    if len(stacks) > 1 or any(stack.get("channels_order") for stack in stacks):
        raise GateError(
            f"{shown(run.config)} has a VecFrameStack that is doubled or has a `channels_order`, "
            "and cannot be rebuilt. Load the policy with `format: python`."
        )
    return int(stacks[0]["n_stack"]) if stacks else 1


def _wrappers(run: ZooRun) -> tuple[list[Wrapper], list[str]]:
    """Those to rebuild, in order, and the names of what is left out."""
    kept, left_out = [], []
    for dotted, kwargs in run.listed("env_wrapper"):
        path = _import_path(dotted)
        name, role = class_name(path) or "", role_of(path)
        if role in (Role.SIGNAL, Role.RECORD):
            left_out.append(name)
            continue
        if role not in (Role.VIEW, Role.TASK) or holds_code(kwargs):
            raise _cannot_place(run, dotted, role)
        off = dict.fromkeys(training_switches(path, kwargs), False)
        left_out += [f"{name}'s {key}" for key in off]
        path = f"robustgate.envs.wrappers:{_REBUILT[name]}" if name in _REBUILT else path
        kept.append(Wrapper(name=path, kwargs=kwargs | off))
    normalisers = int(bool(run.settings.get("normalize")))
    for dotted, _ in run.listed("vec_env_wrapper"):
        path = _import_path(dotted)
        normalisers += class_name(path) == "VecNormalize"
        if role_of(path) is Role.RECORD:
            left_out.append(path.rpartition(":")[2])
        elif class_name(path) not in _INSIDE_THE_VICTIM or normalisers > 1:
            raise _cannot_place(run, dotted, None)
    return kept, left_out


def _cannot_place(run: ZooRun, dotted: str, role: Role | None) -> GateError:
    cure = (
        "no file holds its statistics. Under env.wrappers, list a wrapper of your own that "
        "restores them, and freezes them with `update_running_mean = False`."
        if role is Role.STATISTICS
        else "it cannot be rebuilt from here. Under env.wrappers, list the wrappers that the "
        "policy or the task needs, or `[]`."
    )
    return GateError(f"training used the wrapper {dotted}, says {shown(run.config)}, and {cure}")
