"""Names that a YAML file may use, what each stands for, and the pytest runs of this process."""

from typing import Any, TypeVar

from robustgate.core.errors import unknown

Entry = TypeVar("Entry")


def canonical(name: Entry) -> Entry | str:
    """A name or key as we spell it: people type any letter case, and `-` for `_`."""
    if not isinstance(name, str):
        return name
    spelt = name.strip().lower().replace("-", "_")
    return "colours" if spelt == "colors" else spelt


class Registry(dict[str, Entry]):
    """Validation, `robustgate list`, the JSON Schema and `init` all read these."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def find(self, written: object) -> Entry:
        """Raises a `ValueError` that lists the near names."""
        if not isinstance(written, str) or canonical(written) not in self:
            raise ValueError(unknown(self.kind, written, self))
        return self[canonical(written)]


# How the plugin, which must not import torch, reaches a `Gate` that a test builds.
RUNS: list[Any] = []
"""The `OwnGates` of each pytest run in this process, the innermost last."""
HAS_CANDIDATE = "ROBUSTGATE_RUN_HAS_CANDIDATE"
"""An environment variable, for the processes that a test starts."""
