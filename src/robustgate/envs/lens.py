"""What a fault may do to one rendered frame."""

from dataclasses import dataclass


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
