"""What a fault may do to one rendered frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Paint:
    share: float
    """How far each surface goes from its own colour and texture to its new colour."""
    palette: tuple[float, ...]
    """Red, green and blue of each colour. The geoms take them in turn, and the sky the last."""
    spared: tuple[str, ...] = ()
    """The bodies, geoms and sites that keep their looks."""


@dataclass(frozen=True)
class Distractor:
    """Each number is from 0 to 1."""

    across: float
    up: float
    size: float
    shape: float
    red: float
    green: float
    blue: float


@dataclass(frozen=True)
class Lens:
    turn: float = 0.0
    """Radians, about the point that the camera looks at."""
    towards: float = 0.0
    """Where the camera goes as it turns, in radians from the picture's right towards its top."""
    light: float = 1.0
    """A factor on the strength of every light."""
    is_capped: bool = False
    """Whether the frame is left black, which takes no rendering."""
    paint: Paint | None = None
    distractors: tuple[Distractor, ...] = ()
    by_camera: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By a picture's observation key, the fields that differ for that camera."""

    def of(self, key: str) -> Self:
        """Return the lens of one camera."""
        return replace(self, **self.by_camera.get(key, {}), by_camera={})

    def changed_for(self, key: str, **fields: Any) -> Self:
        own = {**self.by_camera.get(key, {}), **fields}
        return replace(self, by_camera={**self.by_camera, key: own})
