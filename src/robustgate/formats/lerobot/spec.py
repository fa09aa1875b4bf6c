"""The keys of a LeRobot victim file."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from packaging.version import Version
from pydantic import BeforeValidator, Field, SerializeAsAny, StrictBool, ValidationInfo

from robustgate.config.base import FilePath, Listed, folder_of
from robustgate.core.errors import GateError, shown
from robustgate.envs.settings import EnvOverrides
from robustgate.formats.base import Recognised, SavedFile, VictimSpec
from robustgate.formats.files import as_hub_address, require_sound
from robustgate.formats.inputs import Inputs
from robustgate.formats.lerobot.folder import MODEL_FOLDER, SavedPolicy, model_folder
from robustgate.formats.lerobot.task import completed_task, trained_task, wanted_inputs, wired

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment

_OLDEST = "0.7.1"
_INSTALL = "pip install '/path/to/robustgate[lerobot]'"


def require_lerobot() -> None:
    try:
        found = metadata.version("lerobot")
    except metadata.PackageNotFoundError:
        found = None
    if found and Version(found) >= Version(_OLDEST):
        return
    if sys.version_info < (3, 12):
        raise GateError(
            "LeRobot needs Python 3.12 or newer, and this is Python 3.11. Make an environment "
            f"with `python3.12 -m venv`, and in it run: {_INSTALL}"
        )
    raise GateError(
        f"this format needs LeRobot {_OLDEST} or newer, and {found or 'none'} is installed. "
        f"Run: {_INSTALL}"
    )


def _or_hub_id(written: object, info: ValidationInfo) -> object:
    return as_hub_address(written, folder_of(info)) if isinstance(written, str) else written


class LeRobotSpec(VictimSpec):
    IS_FOLDER: ClassVar[bool] = True

    checkpoint: Annotated[FilePath, BeforeValidator(_or_hub_id)]
    env: SerializeAsAny[EnvOverrides] = EnvOverrides()
    inputs: Inputs = Field(default_factory=dict)
    absent_cameras: Annotated[tuple[str, ...], Listed] = ()
    """Those of its config that it was trained without, as a fine-tuned base model may be."""
    trust: StrictBool = False

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        if (folder := model_folder(file.path)) is None:
            return None
        require_lerobot()
        saved = SavedPolicy(folder)
        description = f"a LeRobot policy of the type {saved.kind!a}"
        return Recognised(name, description, folder, trained_task(saved), bool(saved.foreign_code))

    def complete(self) -> VictimSpec:
        require_lerobot()
        saved = SavedPolicy(folder := self._folder())
        if saved.foreign_code and not self.trust:
            raise GateError(
                f"the processors of {shown(folder)} would run code from outside LeRobot: "
                f"{', '.join(saved.foreign_code)}. If you trust its source, add `trust: true`."
            )
        wanted, inputs = wanted_inputs(saved, self.inputs, self.absent_cameras)
        env, notes = completed_task(self.env, saved, wanted, inputs)
        if not folder.is_relative_to(self.checkpoint) or folder == self.checkpoint:
            chosen = []
        else:
            chosen = [f"The checkpoint is {folder.relative_to(self.checkpoint).as_posix()}."]
        # A pin names the weights' file, and was verified before this.
        completed = self.model_copy(update={"checkpoint": folder, "env": env, "sha256": None})
        return completed.noting(*chosen, *notes).with_companions(folder / "config.json")

    def _folder(self) -> Path:
        if (folder := model_folder(self.checkpoint)) is None:
            raise GateError(
                f"{shown(self.checkpoint)} holds no LeRobot policy. Name a {MODEL_FOLDER} folder, "
                "with its config.json, or a run's folder, with checkpoints/ in it."
            )
        for weights in folder.glob("*.safetensors"):
            require_sound(weights)
        return folder

    def load(self, environment: Environment) -> object:
        saved = SavedPolicy(self.checkpoint)
        wanted, inputs = wanted_inputs(saved, self.inputs, self.absent_cameras)
        wiring = wired(saved, wanted, inputs, environment)  # before LeRobot's slow import
        from robustgate.formats.lerobot.victim import load

        return load(saved, wiring, environment, self.trust)
