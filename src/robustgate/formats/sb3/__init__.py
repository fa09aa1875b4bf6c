"""Format `sb3`: Stable-Baselines3 and sb3-contrib, alone or in the RL Zoo's layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robustgate.formats.base import Recognised, SavedFile, VictimSpec
from robustgate.formats.keys import Sb3Keys

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class Sb3Spec(Sb3Keys):
    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        from robustgate.formats.sb3.loader import recognise

        is_ours = "policy.pth" in file.members or file.path.suffix.lower() == ".zip"
        return recognise(file.path) if is_ours else None

    def complete(self) -> VictimSpec:
        from robustgate.formats.sb3.loader import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.sb3.loader import load

        return load(self, environment)
