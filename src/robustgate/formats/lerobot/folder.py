"""What a LeRobot checkpoint's files say, read as plain JSON and without LeRobot."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from robustgate.core.errors import GateError, shown

MODEL_FOLDER = "pretrained_model"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
RENAMING = "rename_observations_processor"
_WITHOUT_LANGUAGE = ("act", "diffusion", "vqbet", "tdmpc", "gaussian_actor")


class PolicyFeature(NamedTuple):
    shape: tuple[int, ...]
    """Channels first, for a picture."""
    is_image: bool

    def __str__(self) -> str:
        if self.is_image:
            channels, height, width = self.shape
            return f"a picture of {height}x{width} with {channels} channels"
        return f"{'x'.join(map(str, self.shape))} numbers"


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise GateError(f"{shown(path)} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise GateError(f"{shown(path)} must hold a JSON object")
    return content


def _is_saved_policy(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and (
        folder.name == MODEL_FOLDER
        or (folder / PREPROCESSOR).is_file()
        or b'"input_features"' in config.read_bytes()
    )


def model_folder(path: Path) -> Path | None:
    """Return the saved policy that a path names: in a run, `last` or else the highest step."""
    if path.is_file():
        is_part = re.fullmatch(r"model\.safetensors|(train_)?config\.json", path.name)
        return path.parent if is_part and _is_saved_policy(path.parent) else None
    places = [path, path / MODEL_FOLDER]
    for run in (path / "checkpoints", path):
        steps = [step for step in run.glob("[0-9]*") if step.name.isdecimal()]
        steps.sort(key=lambda step: -int(step.name))
        places += [step / MODEL_FOLDER for step in (run / "last", *steps)]
    return next((place.resolve() for place in places if _is_saved_policy(place)), None)


@dataclass(frozen=True)
class SavedPolicy:
    """A `pretrained_model` folder."""

    folder: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        return _read(self.folder / "config.json")

    @property
    def kind(self) -> str:
        return str(self.config.get("type"))

    @property
    def reads_language(self) -> bool:
        return self.kind not in _WITHOUT_LANGUAGE

    @property
    def resizes_pictures(self) -> bool:
        return any(map(self.config.get, ("resize_imgs_with_padding", "image_resolution")))

    @cached_property
    def features(self) -> dict[str, PolicyFeature]:
        """Return the inputs, less the blank cameras that a policy adds for itself."""
        if not (declared := self.config.get("input_features")):
            raise GateError(f"{shown(self.folder / 'config.json')} lists no input_features")
        return {
            name: PolicyFeature(tuple(feature["shape"]), feature["type"] == "VISUAL")
            for name, feature in declared.items()
            if not re.search(r"\.empty_camera_\d+$", name)
        }

    def steps(self, pipeline: str) -> list[dict[str, Any]]:
        if not (self.folder / pipeline).is_file():
            raise GateError(
                f"{shown(self.folder)} has no {pipeline}, which holds its normalisation. If an "
                "older LeRobot saved it, convert it with `python -m "
                "lerobot.processor.migrate_policy_normalization --pretrained-path FOLDER`."
            )
        return _read(self.folder / pipeline).get("steps", [])

    @cached_property
    def renamed(self) -> dict[str, str]:
        """Return the feature for each key of the training data that has another name."""
        steps = [step for step in self.steps(PREPROCESSOR) if step.get("registry_name") == RENAMING]
        return dict(steps[0].get("config", {}).get("rename_map") or {}) if steps else {}

    @property
    def foreign_code(self) -> list[str]:
        """Return the processor steps that would run code from outside LeRobot."""
        return [
            str(step.get("registry_name") or step.get("class"))
            for step in (*self.steps(PREPROCESSOR), *self.steps(POSTPROCESSOR))
            if step.get("config", {}).get("trust_remote_code")
            or not ("registry_name" in step or str(step.get("class")).startswith("lerobot."))
        ]

    @cached_property
    def trained_on(self) -> dict[str, Any]:
        """Return the `env` of the run that trained it. A run on recorded data alone has none."""
        path = self.folder / "train_config.json"
        return (_read(path).get("env") or {}) if path.is_file() else {}
