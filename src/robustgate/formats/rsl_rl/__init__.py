"""Format `rsl_rl`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import AfterValidator

from robustgate.config.base import FilePath
from robustgate.core.errors import GateError
from robustgate.core.registry import canonical
from robustgate.formats.base import VictimSpec
from robustgate.formats.keys import Clip, WithConfig
from robustgate.formats.rsl_rl.config import RSL_RL_CONFIG, Config, config_beside

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment

_OWN_CLASSES = r"(.*[.:])?((ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model)"


class RslRlSpec(WithConfig):
    WEIGHT_NAMES: ClassVar[str | None] = r"\b(model|actor|student)_state_dict\b"
    USUAL_CONFIG = RSL_RL_CONFIG

    config: Literal[False] | FilePath | None = None
    activation: Annotated[str | None, AfterValidator(canonical)] = None
    clip_actions: Clip = None

    def _own_config(self) -> Path | None:
        """One that was only found counts too: without it, a candidate would take the defaults."""
        usual = self.checkpoint.parent / self.USUAL_CONFIG
        return usual if self.config is None and usual.is_file() else super()._own_config()

    def load(self, environment: Environment) -> object:
        from robustgate.formats.rsl_rl.loader import load

        config = Config(self.config)
        return load(self.checkpoint, config, environment, self.activation, self.clip_actions)

    def complete(self) -> VictimSpec:
        from robustgate.formats.rsl_rl.loader import read_weights

        path = config_beside(self.checkpoint) if self.config is None else self.config
        config, part = Config(path), read_weights(self.checkpoint)[1]
        if path and not config.is_rsl_rls:
            raise GateError(
                f"{config.name} is not rsl_rl's. Name that under `config`, or set `config: false`."
            )
        notes, kind = [], config.of(part, "class_name")
        if not (self.activation or config.of(part, "activation")):
            notes.append(
                f"No {RSL_RL_CONFIG} gives the activation, so it is rsl_rl's default, elu."
            )
        if self.clip_actions is None and not path:
            notes.append(
                "Actions are not clipped, as in rsl_rl. Set `clip_actions` if training did."
            )
        if kind and not re.fullmatch(_OWN_CLASSES, str(kind)):
            notes.append(
                f"The run's class {kind} is not rsl_rl's own, and is taken to act as those do."
            )
        return self.model_copy(update={"config": path}).noting(*notes)
