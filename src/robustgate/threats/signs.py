"""Text that is drawn in a picture, for `figstep` on a still scene and in closed loop."""

import textwrap
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robustgate.core.errors import GateError, shown

SMALLEST_FONT = 6
"""In pixels. Smaller letters cannot be told apart."""


def font_for(text: str, path: Path | None, size: int) -> Any:
    """A letter that a font lacks is drawn as a box, which would tell the victim nothing."""
    try:
        font = ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
    except OSError as error:
        raise GateError(f"figstep cannot read the font {path and shown(path)}: {error}") from None
    box = bytes(font.getmask("\U0010ffff"))
    for letter in "".join(text.split()):
        if bytes(font.getmask(letter)) == box:
            raise GateError(
                f"figstep's font cannot draw '{letter}'. Name one that can: "
                "`{name: figstep, font: FILE.ttf}`"
            )
    return font


@lru_cache(16)
def sign_of(text: str, path: Path | None, height: int, width: int) -> np.ndarray:
    """Return 8-bit levels of black text on white, in the largest letters that fit."""
    page = Image.new("L", (width, height), "white")
    draw = ImageDraw.Draw(page)
    for size in range(min(height, width), SMALLEST_FONT - 1, -1):
        if len(text) * size**2 > 4 * height * width:  # no wrapping can make it fit
            continue
        font = font_for(text, path, size)
        letters = max(int(len(text) * width / font.getlength(" ".join(text.split()))), 1)
        for count in range(letters, letters // 2, -1):
            lines = textwrap.fill(text, count, break_long_words=" " not in text)
            left, top, right, bottom = draw.multiline_textbbox((0, 0), lines, font, spacing=1)
            if right - left <= width - 2 and bottom - top <= height - 2:
                draw.multiline_text((1 - left, 1 - top), lines, "black", font, spacing=1)
                return np.array(page)
    raise GateError(
        f"figstep cannot write {text!r:.80} legibly on a sign of {height}x{width} pixels. Shorten "
        "`text`, or raise the severity, which is the sign's share of the picture."
    )
