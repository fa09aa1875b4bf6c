"""The `params/agent.yaml` that Isaac Lab and mjlab write beside rsl_rl's checkpoints."""

from pathlib import Path
from typing import Any

import yaml

from robustgate.config.base import parse_number
from robustgate.core.errors import GateError, shown
from robustgate.formats.files import fetched_beside

RSL_RL_CONFIG = "params/agent.yaml"

_EMPTY: tuple[object, ...] = ("null", "~", "None", "", {}, None)


class Config:
    def __init__(self, path: Path | bool | None) -> None:
        self._data: Any = {}
        self.name = shown(path) if isinstance(path, Path) else ""
        if isinstance(path, Path):
            try:
                # This loader builds only strings, lists and dicts, whatever Python tags there are.
                self._data = yaml.load(path.read_bytes(), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise GateError(f"{self.name} is not valid YAML: {error}") from None

    def first(self, *keys: str) -> Any:
        """The value at the first of these dotted keys that has one."""
        for key in keys:
            value = self._data
            for step in key.split("."):
                value = value.get(step) if isinstance(value, dict) else None
            if value not in _EMPTY:
                return value
        return None

    def of(self, part: str, key: str) -> Any:
        """A setting of one network: in its own section, or before release 4 under `policy`."""
        return self.first(f"{part}.{key}", f"policy.{part}_{key}", f"policy.{key}")

    @property
    def is_rsl_rls(self) -> bool:
        """Isaac Lab gives the config of every trainer this name."""
        return (
            self.first("policy", "actor", "student", "num_steps_per_env", "clip_actions")
            is not None
        )

    @property
    def clip_actions(self) -> float | bool:
        limit = self.first("clip_actions")
        return False if limit is None else parse_number(limit)


def config_beside(checkpoint: Path) -> Path | None:
    places = (fetched_beside(checkpoint, RSL_RL_CONFIG), checkpoint.with_name("agent.yaml"))
    return next(filter(Path.is_file, places), None)


def config_of_export(export: Path) -> Path | None:
    """Exports are written to the run's folder, or to `exported` inside it."""
    is_inside = export.parent.name == "exported"
    path = config_beside(export) or (config_beside(export.parent) if is_inside else None)
    return path if path and Config(path).is_rsl_rls else None
