"""Format `dreamerv3_torch`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from robustgate.config.base import Count, Share
from robustgate.formats.base import VictimSpec
from robustgate.formats.keys import WithoutConfig

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class DreamerV3TorchSpec(WithoutConfig):
    WEIGHT_NAMES: ClassVar[str | None] = r"\b_wm\.dynamics\."

    classes: Count = 32
    discount: Share = 0.997

    def complete(self) -> VictimSpec:
        from robustgate.formats.dreamerv3_torch.loader import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.dreamerv3_torch.loader import load

        return load(self.checkpoint, environment, self.classes, self.discount)
