"""The format `server`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Self

from robustgate.formats.server.keys import ServerKeys, require_server_extra

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class ServerSpec(ServerKeys):
    def with_checkpoint(self, candidate: Path) -> Self:
        raise ValueError(
            "a server has no checkpoint for a candidate to replace. Serve the candidate, and give "
            "its `url` and `revision`"
        )

    def load(self, environment: Environment) -> object:
        require_server_extra()
        from robustgate.formats.server.victim import load_served

        return load_served(self, environment)
