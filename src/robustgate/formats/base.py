"""The seam through which every checkpoint format enters: its keys, its files and its loading."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, StrictBool, model_validator

from robustgate.config.base import Count, FilePath, KeyFault, Spec, as_list
from robustgate.config.defense import OptionalChain
from robustgate.config.planner import PlannerSpec
from robustgate.core.errors import GateError, shown
from robustgate.core.registry import Registry
from robustgate.envs.settings import AnyEnv

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text.lower()):
        raise ValueError("expected 64 hexadecimal digits")
    return text.lower()


def _none_or_listed(value: object) -> object:
    return () if value in ([], ()) else as_list(value)


@dataclass(frozen=True)
class SavedFile:
    """A file of unknown format, looked at without running any of it."""

    path: Path

    @cached_property
    def members(self) -> list[str]:
        """Of a zip, which is what torch writes too."""
        if not zipfile.is_zipfile(self.path):
            return []
        with zipfile.ZipFile(self.path) as archive:
            return archive.namelist()

    @cached_property
    def weight_names(self) -> str:
        """Joined by spaces. Raises if the file is not plain weights."""
        from robustgate.formats.weights import load_tensors, plain_names

        try:
            saved = load_tensors(self.path, shown(self.path), objects_beside_weights=True)
        except GateError as error:
            if not any(name.endswith("data.pkl") for name in self.members):
                raise
            raise GateError(
                f"{error}. If it is a whole module from a source that you trust, set "
                "`format: torch_module` and `trust: true`."
            ) from error
        top = saved[0] if isinstance(saved, tuple | list) and saved else saved
        top = top if isinstance(top, Mapping) else {}
        inner = top.get("agent_state_dict") or top.get("model") or top.get("model_weights") or top
        return " ".join(plain_names({str(name): value for name, value in dict(inner).items()}))


@dataclass(frozen=True)
class Recognised:
    format: str
    description: str
    checkpoint: Path
    env_id: str | None = None
    """Where the checkpoint's surroundings tell."""
    needs_trust: bool = False


class FormatSpec(Spec):
    """A subclass is a format, and its fields are the keys of its victim files."""

    format: str

    def files(self) -> dict[str, Path]:
        """The files that make up the victim, by the key that names them."""
        return {key: value for key, value in self if isinstance(value, Path)}


class ChatSpec(FormatSpec):
    """A model that answers in words."""

    system: str | None = None
    max_tokens: Count = 64

    def with_checkpoint(self, candidate: Path) -> Self:
        raise ValueError("an endpoint has no checkpoint for a candidate to replace")


class VictimSpec(FormatSpec):
    """A controller in an environment."""

    TAKES_TEXT: ClassVar[bool] = True
    """Whether a victim of this format can be given `env.instruction`."""
    WEIGHT_NAMES: ClassVar[str | None] = None
    """A pattern that only this format's weights match, for `recognise`."""
    IS_FOLDER: ClassVar[bool] = False
    """Whether its checkpoint is a folder, which is downloaded whole from the Hub."""

    checkpoint: FilePath | None = None
    sha256: Annotated[str, AfterValidator(_digest)] | None = None
    env: AnyEnv
    defense: OptionalChain = ()
    planner: PlannerSpec | None = None
    max_batch: Count | None = None
    data: Annotated[tuple[FilePath, ...], BeforeValidator(_none_or_listed)] = ()
    self_contained: StrictBool = False
    """The team's word that its code reads only its modules, the checkpoint and `data`."""
    _notes: tuple[str, ...] = PrivateAttr(())
    _companions: tuple[Path, ...] = PrivateAttr(())
    _replaces: VictimSpec | None = PrivateAttr(None)

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        """For `init`: whether this is a file of the format that is registered under `name`."""
        if cls.WEIGHT_NAMES and re.search(cls.WEIGHT_NAMES, file.weight_names):
            return Recognised(name, f"a checkpoint of the format {name}", file.path)
        return None

    def complete(self) -> VictimSpec:
        """With what the checkpoint and its surroundings say, before the environment is built."""
        return self

    def load(self, environment: Environment) -> object:
        """An object that meets `robustgate.Victim`, or is a world model."""
        raise NotImplementedError

    @property
    def notes(self) -> tuple[str, ...]:
        """What loading derived or left out, which every result then says."""
        return self._notes

    def noting(self, *notes: str) -> Self:
        copy = self.model_copy()
        copy._notes = tuple(dict.fromkeys((*self._notes, *notes)))
        return copy

    @property
    def companions(self) -> tuple[Path, ...]:
        """Files that loading found beside the checkpoint and reads, and that no key names."""
        return self._companions

    def with_companions(self, *paths: Path) -> Self:
        copy = self.model_copy()
        copy._companions = tuple(dict.fromkeys((*self._companions, *paths)))
        return copy

    @model_validator(mode="after")
    def _pins_something(self) -> Self:
        if self.sha256 and self.checkpoint is None:
            raise KeyFault("sha256", "there is no `checkpoint` to pin")
        return self

    def with_checkpoint(self, candidate: Path) -> Self:
        """A pin belongs to the file's own checkpoint, so a candidate has none."""
        if self.checkpoint is None:
            raise ValueError("its YAML has no `checkpoint:` for a candidate to replace")
        copy = self.model_copy(update={"checkpoint": candidate, "sha256": None})
        copy._replaces = self.model_copy(update={"sha256": None})
        return copy

    @property
    def replaces(self) -> VictimSpec | None:
        """For a candidate, the victim as its file has it."""
        return self._replaces


FORMATS: Registry[type[VictimSpec] | type[ChatSpec]] = Registry("format")


def controller_formats() -> dict[str, type[VictimSpec]]:
    return {name: model for name, model in FORMATS.items() if issubclass(model, VictimSpec)}
