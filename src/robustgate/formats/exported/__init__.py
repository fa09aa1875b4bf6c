"""Formats that hold a whole network: `torchscript`, `torch_export`, `torch_module`, `onnx`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, model_validator

from robustgate.config.base import FilePath
from robustgate.formats.base import Recognised, SavedFile, VictimSpec
from robustgate.formats.keys import NetworkFileSpec, require_trust

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


# An exporter that was given no names numbers its tensors.
_Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]

_ARCHIVES = {
    "torch_export": (
        "a torch.export program",
        ("archive_format", "serialized_exported_program.json"),
    ),
    "torchscript": ("a TorchScript module", ("constants.pkl",)),
}


class ExportedSpec(NetworkFileSpec):
    @model_validator(mode="after")
    def _is_trusted(self) -> Self:
        require_trust(self.trust or self.format == "onnx", f"a {self.format} file holds code")
        return self

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        description, endings = _ARCHIVES.get(name, ("", ()))
        if any(member.endswith(endings) for member in file.members):
            return Recognised(name, description, file.path, needs_trust=True)
        return None

    def complete(self) -> VictimSpec:
        from robustgate.formats.exported.torch_files import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.exported.torch_files import load

        return load(self, environment)


class OnnxSpec(ExportedSpec):
    data_file: FilePath | None = None
    state: dict[_Name, _Name] | None = None

    def with_checkpoint(self, candidate: Path) -> Self:
        """Two graphs of one architecture can be the same bytes, with all that differs in here."""
        spec = super().with_checkpoint(candidate)
        return spec if candidate == self.checkpoint else spec.model_copy(update={"data_file": None})

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        found = Recognised(name, "an ONNX graph", file.path)
        return found if file.path.suffix.lower() == ".onnx" else None

    def complete(self) -> VictimSpec:
        from robustgate.formats.exported.onnx_file import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.exported.onnx_file import load

        return load(self, environment, self.state)
