"""A DreamerV3 run folder: where its weights are, and what its config says of task and agent."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium
import yaml

from robustgate.config.document import InertLoader
from robustgate.core.errors import GateError, shown
from robustgate.formats.base import Recognised
from robustgate.formats.files import fetched_beside
from robustgate.formats.keys import WithConfig, completed_env

CONFIG = "config.yaml"
_SINGLE_FILES = ("agent.pkl", "checkpoint.pkl", "checkpoint.ckpt")
_OPENING_BYTES = 1000
"""Of a checkpoint, among which is the name of its first array."""
_DMC_STEPS = 1000
_DMC_KEYS = {"size", "repeat", "camera", "image", "proprio", "render"}

_CHOICES: dict[str, tuple[object, ...]] = {
    "act": ("silu", "swish", "relu", "elu", "gelu", "mish"),
    "norm": ("rms", "layer", "none"),
    "cell": ("blockgru",),
    "block_norm": (False,),
    "initial": ("learned", "zeros"),
    "action_clip": (1,),
    "cnn": ("resnet",),
    "cnn_blocks": (0,),
    "resize": ("stride",),
    "inputs": (["deter", "stoch"],),
}
"""What can be rebuilt, for an option of that name in any network's section."""
_FREE = {
    # The loader reads these.
    *("layers", "mlp_layers", "imglayers", "obslayers", "dynlayers", "mults", "minres", "bins"),
    *("deter", "stoch", "classes", "unimix", "absolute", "minstd", "maxstd", "mlp_keys"),
    *("cnn_keys", "symlog", "symlog_inputs", "outer", "debug_outer", "strided"),
    # The shapes of the weights tell these.
    *("units", "mlp_units", "hidden", "depth", "cnn_depth", "kernel", "blocks"),
    # These serve training alone.
    *("winit", "fan", "block_fans", "outscale", "outnorm", "unroll", "free_nats"),
}


@dataclass(frozen=True)
class Generation:
    """Where one generation of the code keeps its settings."""

    name: str
    sections: Mapping[str, str]
    """The config's section for each network."""
    horizon: str
    precision: str
    choices: Mapping[str, tuple[object, ...]]
    """What can be rebuilt, by dotted key."""


def _sections(*keys: str) -> dict[str, str]:
    return dict(zip(("rssm", "encoder", "actor", "value", "reward"), keys, strict=True))


OF_2023 = Generation(
    "2023",
    _sections("rssm", "encoder", "actor", "critic", "reward_head"),
    "horizon",
    "jax.precision",
    {
        "task_behavior": ("Greedy",),
        "critic_type": ("vfunction",),
        "actor_dist_disc": ("onehot",),
        "actor_dist_cont": ("normal",),
        "actor.symlog_inputs": (False,),
        "critic.symlog_inputs": (False,),
        "critic.dist": ("symlog_disc",),
        "reward_head.dist": ("symlog_disc",),
        "wrapper.discretize": (0,),
        "wrapper.reset": (True,),
    },
)
OF_2024 = Generation(
    "April 2024",
    _sections("dyn.rssm", "enc.simple", "actor", "critic", "rewhead"),
    "horizon",
    "jax.compute_dtype",
    {
        "random_agent": (False,),
        "dyn.typ": ("rssm",),
        "enc.typ": ("simple",),
        "actor_dist_disc": ("onehot",),
        "actor_dist_cont": ("normal",),
        "critic.dist": ("symexp_twohot",),
        "rewhead.dist": ("symexp_twohot",),
        "valnorm.impl": ("off", False),  # YAML 1.1 reads `off` as false
        "jax.param_dtype": ("float32", "float16"),
        "wrapper.discretize": (0,),
        "wrapper.reset": (True,),
    },
)
CURRENT = Generation(
    "December 2024 or later",
    _sections("agent.dyn.rssm", "agent.enc.simple", "agent.policy", "agent.value", "agent.rewhead"),
    "agent.horizon",
    "jax.compute_dtype",
    {
        "random_agent": (False,),
        "agent.dyn.typ": ("rssm",),
        "agent.enc.typ": ("simple",),
        "agent.policy_dist_disc": ("categorical",),
        "agent.policy_dist_cont": ("bounded_normal",),
        "agent.value.output": ("symexp_twohot",),
        "agent.rewhead.output": ("symexp_twohot",),
        "agent.valnorm.impl": ("none",),
    },
)
_MARKS = {"agent.dyn": CURRENT, "dyn.typ": OF_2024, "task_behavior": OF_2023}


class Config:
    def __init__(self, path: Path) -> None:
        self.name = shown(path)
        try:
            self._data = yaml.load(path.read_bytes(), InertLoader)
        except yaml.YAMLError as error:
            raise GateError(f"{self.name} is not valid YAML: {error}") from None

    def get(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key."""
        try:
            return reduce(getitem, key.split("."), self._data)
        except (KeyError, TypeError):
            return default

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise GateError(f"{self.name} lacks {key}, which every DreamerV3 run's config has")
        return value

    @property
    def is_dreamers(self) -> bool:
        return any(self.get(key) for key in _MARKS)

    @property
    def generation(self) -> Generation:
        for key, generation in _MARKS.items():
            if self.get(key):
                return generation
        raise GateError(f"{self.name} is not the config of a run of danijar/dreamerv3")

    def of(self, network: str, key: str) -> Any:
        return self[f"{self.generation.sections[network]}.{key}"]

    def has_set(self, network: str, *keys: str) -> bool:
        """For a flag that generations name differently, or that only some have."""
        return any(self.get(f"{self.generation.sections[network]}.{key}") for key in keys)

    def reads(self, key: str, is_image: bool) -> bool:
        """Whether the encoder takes the observation key, if the environment gives it."""
        if re.fullmatch("reward|is_(first|last|terminal)", key):
            return False
        if self.generation is CURRENT:
            return not key.startswith("log/")
        patterns = "encoder.cnn_keys" if is_image else "encoder.mlp_keys"
        pattern = self["enc.spaces" if self.generation is OF_2024 else patterns]
        return not key.startswith("log_") and bool(re.match(pattern, key))

    @property
    def suite(self) -> str:
        return self["task"].partition("_")[0]

    def require_rebuildable(self) -> None:
        choices = self.generation.choices
        for key, allowed in choices.items():
            self._require(key, allowed)
        for section in self.generation.sections.values():
            for option in self[section]:
                key = f"{section}.{option}"
                if option in _CHOICES:
                    self._require(key, _CHOICES[option])
                elif option not in _FREE and key not in choices:
                    raise self._unknown(key)
        if not self.of("rssm", "classes"):
            raise GateError(
                f"the run has a Gaussian latent ({self.generation.sections['rssm']}.classes: 0), "
                "and only a categorical one can be rebuilt. Load it with `format: python`."
            )

    def _require(self, key: str, allowed: tuple[object, ...]) -> None:
        if self[key] not in allowed:
            names = " or ".join(map(str, allowed[:1] if "off" in allowed else allowed))
            raise GateError(
                f"the run has {key}: {self[key]}, and only {names} can be rebuilt. "
                "Load it with `format: python`."
            )

    def _unknown(self, key: str) -> GateError:
        return GateError(
            f"the run has {key}: {self.get(key)}, an option that danijar/dreamerv3 does not have, "
            "so it comes from a fork that cannot be rebuilt. Load it with `format: python`."
        )

    def environment(self, env_id: str = "") -> dict[str, Any]:
        """The `env:` mapping of training, or as much of it as we can build. `env_id` overrides."""
        task, length = self["task"].partition("_")[2], self.get("wrapper.length")
        if self.suite == "dmc" and not task.startswith(("manip_", "locom_", "rodent_")):
            return self._dm_control(*task.split("_", 1), length=length)
        trained: dict[str, Any] = {}
        if self.suite == "gym" and re.fullmatch(r"[\w/-]+", task):  # an id with a colon runs code
            given = self.get("env.gym", {}).items()
            kwargs = {key: value for key, value in given if key not in ("obs_key", "act_key")}
            trained = {"id": task, "kwargs": kwargs}
        if length:  # training kept the task's own limit too, which `max_steps` replaces
            own = getattr(gymnasium.registry.get(env_id or task), "max_episode_steps", None)
            own = self.get("env.gym.max_episode_steps", own)
            trained |= {"action_repeat": 1, "max_steps": min(length, own or length)}
        return trained

    def _dm_control(self, domain: str, task: str = "", *, length: int | None) -> dict[str, Any]:
        for option in self["env.dmc"].keys() - _DMC_KEYS:
            raise self._unknown(f"env.dmc.{option}")
        repeat, camera = self["env.dmc.repeat"], self["env.dmc.camera"]
        # Otherwise the task's own limit ends an episode, within the last repeat if need be.
        limits = [_DMC_STEPS // repeat] if domain != "lqr" and not _DMC_STEPS % repeat else []
        limits += [length] if length and (domain == "lqr" or length * repeat < _DMC_STEPS) else []
        renders = self.get("env.dmc.image", self.get("env.dmc.render", True))
        view = (2 if domain == "quadruped" else 0) if camera == -1 else camera
        pixels = {"size": self["env.dmc.size"], "camera": view}
        return {
            "id": f"dmc/{'ball_in_cup' if domain == 'cup' else domain}-{task}",
            "action_repeat": repeat,
            **({"max_steps": min(limits)} if limits else {}),
            "pixels": pixels if renders and self.reads("image", True) else None,
            "state": self.get("env.dmc.proprio", True) and not self._reads_only_images(),
        }

    def _reads_only_images(self) -> bool:
        return self.get("enc.spaces", self.get("encoder.mlp_keys")) in ("image", "$^", "^$")


def weights_in(path: Path) -> Path | None:
    """The file that a run folder, its `ckpt` folder or one save stands for."""
    if not path.is_dir():
        return path
    saves = path if "ckpt" in (path.name, path.parent.name) else path / "ckpt"
    for folder in (saves, saves / "agent"):  # the second is the parallel trainer's
        if (folder / "latest").is_file():
            save = (folder / "latest").read_text(errors="replace").strip()
            if not (re.fullmatch(r"\w[\w.-]*", save) and (folder / save / "agent.pkl").is_file()):
                raise GateError(
                    f"{shown(folder / 'latest')} names the save {save[:80]!r}, and there is no "
                    "such folder with an agent.pkl beside it. Name the checkpoint itself."
                )
            return folder / save / "agent.pkl"
    return next((path / name for name in _SINGLE_FILES if (path / name).is_file()), None)


def config_for(path: Path) -> Path:
    """Where the config of a run's weights or folder belongs, whether or not it is there."""
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        above = (folder, *folder.parents[:2])
        folder = next((saves.parent for saves in above if saves.name == "ckpt"), folder)
    return fetched_beside(folder / CONFIG, CONFIG)


def recognise(path: Path) -> Recognised | None:
    """It keeps `path` as the checkpoint, since training deletes each save after the next."""
    weights = weights_in(path)
    if weights is None or weights.suffix not in (".pkl", ".ckpt") or zipfile.is_zipfile(weights):
        return None
    if (place := config_for(path)).is_file() and (config := Config(place)).is_dreamers:
        config.require_rebuildable()
        description = f"a run of DreamerV3 in JAX, from {config.generation.name}"
        return Recognised("dreamerv3", description, path, config.environment().get("id"))
    with weights.open("rb") as file:
        start = file.read(_OPENING_BYTES)
    if re.search(rb"(agent/[\w/]+|con/head/logit)/bias", start):
        return Recognised("dreamerv3", "a checkpoint of DreamerV3 in JAX", path)
    return None


def complete(spec: WithConfig, named: Path | None) -> WithConfig:
    weights, path = weights_in(spec.checkpoint), named or config_for(spec.checkpoint)
    if weights is None:
        raise GateError(
            f"{shown(spec.checkpoint)} has no ckpt/latest, {', '.join(_SINGLE_FILES[:-1])} or "
            f"{_SINGLE_FILES[-1]}, so it is no run folder of danijar/dreamerv3"
        )
    if not path.is_file():
        raise GateError(
            f"the run's config, {shown(path)}, is missing. Copy the whole run folder, or name the "
            "file under `config:`."
        )
    if spec.env.flatten or spec.env.frame_stack:
        raise GateError(
            "DreamerV3 takes a dict of single frames; remove env.flatten and frame_stack"
        )
    config, notes = Config(path), []
    config.require_rebuildable()
    trained = config.environment(spec.env.id)
    if "id" not in trained:
        if not spec.env.id:
            raise GateError(f"the run's task {config['task']} needs `env: {{id: ...}}`")
        if settings := config.get(f"env.{config.suite}"):
            notes.append(
                f"The run's task {config['task']} is not built from its config, so the "
                f"environment must apply these settings itself: {settings}."
            )
    if (precision := config[config.generation.precision]) != "float32":
        notes.append(f"The run computed in {precision}, and is rebuilt in float32.")
    update = {"checkpoint": weights, "config": path, "env": completed_env(spec.env, trained)}
    return spec.model_copy(update=update).noting(*notes)
