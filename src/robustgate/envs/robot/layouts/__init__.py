"""Reads the files that a legged policy is published with, as data. Each layout has one reader."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from robustgate.config.document import Document
from robustgate.core.errors import GateError, shown
from robustgate.core.project import digest
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.layouts.configs import Config, Section, load_config

if TYPE_CHECKING:
    from robustgate.envs.robot.scene import Scene


class Layout(NamedTuple):
    reader: str
    """A module of this package, with a function `read(config, reading)` that returns facts."""
    title: str
    signs: tuple[str, ...]
    """Keys by which its configs are known. A `*` stands for any one section."""


LAYOUTS = (
    Layout("unitree", "Unitree's deploy.yaml", ("joint_ids_map",)),
    Layout("legged_gym", "legged-gym's deploy config", ("kps",)),
    Layout("isaac_lab", "Isaac Lab's env.yaml", ("sim.dt", "scene.*.actuators", "actions")),
    Layout("rl_sar", "rl_sar's config.yaml", ("*.rl_kp", "*.model_name")),
    Layout("booster_gym", "booster_gym's deploy config", ("common.default_qpos", "policy")),
    Layout("mjlab", "mjlab's or BeyondMimic's ONNX file", ("joint_names", "observation_names")),
    Layout("holosoma", "holosoma's ONNX file", ("dof_names", "kp")),
)


@dataclass(frozen=True)
class Deploy:
    facts: Description
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each key of `env` that no file gives, what to give and where the project keeps it."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """A digest of each key that was not used, and is not known to leave the controller alone."""


def _under(config: object, dotted: str) -> list[Any]:
    found = [config]
    for key in dotted.split("."):
        sections = [each for each in found if isinstance(each, dict)]
        found = [value for each in sections for name, value in each.items() if key in ("*", name)]
    return found


def _layout_of(config: Config) -> Layout | None:
    return next((x for x in LAYOUTS if all(_under(config, sign) for sign in x.signs)), None)


def configs_among(paths: Iterable[Path]) -> dict[Path, Config]:
    """Return those of a known layout. A run's deploy.yaml is what ships, and not its env.yaml."""
    found = {}
    for path in paths:
        with suppress(GateError):
            if not (path.name == "env.yaml" and path.with_name("deploy.yaml").is_file()):
                found[path] = require_known(path)[0]
    return found


def policy_named_in(config: Config) -> str:
    """Return the path of its policy as it is written, or nothing."""
    keys = ("policy_path", "policy.policy_path", "*.model_name")
    return next((str(x).replace("\\", "/") for key in keys for x in _under(config, key)), "")


def require_known(path: Path) -> tuple[Config, Layout]:
    config = load_config(path)
    if (layout := _layout_of(config)) is None:
        known = "; ".join(f"{x.title}, with `{x.signs[0].removeprefix('*.')}`" for x in LAYOUTS)
        raise GateError(
            f"{shown(path)}: it is no deploy config of a known layout. The known layouts are: "
            f"{known}. For any other, write the same facts under `env`."
        )
    return config, layout


def read_deploy(path: Path, written: Mapping[str, Any], scene: Scene) -> Deploy:
    """Return its facts, under those that the victim file has `written`."""
    from robustgate.envs.robot.layouts.reading import Reading

    config, layout = require_known(path)
    section, reading = Section(config), Reading(path, written, scene)
    try:
        found = import_module(f"{__name__}.{layout.reader}").read(section, reading)
        facts = {**found, **written, "motion": reading.motion_over(found.get("motion"))}
        description = Document(facts).validate(Description, facts)
    except GateError as error:
        raise GateError(f"{shown(path)}: {error}") from None
    if unused := {key: digest(repr(value))[:12] for key, value in section.unused()}:
        reading.notes.append(f"these keys of the deploy config were not used: {', '.join(unused)}.")
    missing = {key: why for key, why in reading.missing.items() if key not in written}
    return Deploy(description, tuple(reading.notes), (path, *reading.files), missing, unused)


def require_same_unused(ours: Mapping[str, str], theirs: Mapping[str, str], whose: str) -> None:
    """Two releases that differ only there would play the same episodes."""
    if keys := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
        raise GateError(
            f"{whose} differ in {', '.join(keys)}, which robustgate does not model, so no episode "
            "would show that change. If it does not reach the deployed controller, give both "
            "configs the same there. If it does, state its effect under `env` or as a fault, such "
            "as `latency`, and gate the candidate by a victim file of its own."
        )
