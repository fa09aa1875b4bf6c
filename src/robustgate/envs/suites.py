"""The kinds of environment that other packages supply. Each is imported when it is opened."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

from robustgate.core.errors import GateError
from robustgate.envs.settings import EnvSpec

if TYPE_CHECKING:
    from robustgate.envs.simulator import Simulator


def _require(package: str, spec: EnvSpec) -> None:
    if find_spec(package) is None:
        raise GateError(
            f"{spec.id} needs {package}, which is not installed. "
            f"Install robustgate with its [{spec.suite}] extra."
        )


class GymnasiumEnv(EnvSpec):
    TAKES: ClassVar[tuple[str, ...]] = ("pixels", "wrappers", "action_masks")

    def open(self) -> Simulator:
        from robustgate.envs.gymnasium_suite import open_task

        return open_task(self)


class DmcEnv(EnvSpec):
    TAKES: ClassVar[tuple[str, ...]] = ("pixels",)

    def open(self) -> Simulator:
        _require("dm_control", self)
        from robustgate.envs.dmc_suite import DmcTask

        return DmcTask(self)


class MetaWorldEnv(EnvSpec):
    TAKES: ClassVar[tuple[str, ...]] = ("pixels",)

    def open(self) -> Simulator:
        _require("metaworld", self)
        from robustgate.envs.metaworld_suite import MetaWorldTask

        return MetaWorldTask(self)


class EnvPoolEnv(EnvSpec):
    TAKES: ClassVar[tuple[str, ...]] = ("wrappers",)

    def open(self) -> Simulator:
        _require("envpool", self)
        from robustgate.envs.envpool_suite import Pool
        from robustgate.envs.vector import VectorTask

        return VectorTask(self, Pool.factory(self))
