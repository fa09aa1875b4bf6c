"""Format `r2dreamer`: DreamerV3, R2-Dreamer, InfoNCE and DreamerPro, from one trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import SerializeAsAny

from robustgate.config.base import FilePath
from robustgate.envs.settings import EnvOverrides
from robustgate.formats.base import VictimSpec
from robustgate.formats.keys import WithConfig

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class R2DreamerSpec(WithConfig):
    WEIGHT_NAMES: ClassVar[str | None] = r"\brssm\._deter_net\."
    USUAL_CONFIG = ".hydra/config.yaml"

    config: FilePath | None = None
    env: SerializeAsAny[EnvOverrides] = EnvOverrides()

    def complete(self) -> VictimSpec:
        from robustgate.formats.r2dreamer.loader import complete

        return complete(self, self.config)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.r2dreamer.loader import load

        assert self.config is not None
        return load(self.checkpoint, self.config, environment)
