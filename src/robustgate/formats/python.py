"""Format `python`: the user's factory returns a victim or a plain `torch.nn.Module`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from robustgate.config.base import ImportPath
from robustgate.core.errors import blame
from robustgate.core.imports import import_object
from robustgate.formats.decoys import reading_own_run
from robustgate.formats.keys import ModuleSpec

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class PythonSpec(ModuleSpec):
    factory: ImportPath
    kwargs: dict[str, Any] = Field(default_factory=dict)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.module_setup import as_victim

        factory = import_object(self.factory)
        arguments = [] if self.checkpoint is None else [self.checkpoint]
        with reading_own_run(self, self.factory), blame(f"the factory {self.factory} failed"):
            made = factory(*arguments, **self.kwargs)
        return as_victim(made, self, environment, f"the factory {self.factory} returned", {})
