"""Scenes with their images."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from robustgate.config.document import Document
from robustgate.core.errors import GateError
from robustgate.vlm.images import Picture, digest, read_image
from robustgate.vlm.scenes.folder import list_scenes
from robustgate.vlm.scenes.lines import Line, plain

_GLANCE, _MOST_LEVELS_APART = (16, 16), 6


@dataclass(frozen=True)
class Query:
    """What reaches the victim. Attacks and defenses change this, and never the choices."""

    image: Picture
    question: str


@dataclass(frozen=True)
class Scene:
    line: Line
    source: str
    image_digest: str
    view: int
    """The same for images that are nearly alike, such as copies or frames of a still camera."""
    target_digest: str = ""

    @property
    def target(self) -> str:
        return self.line.target or ""

    @property
    def caption(self) -> str:
        return self.line.caption or self.line.answer

    @property
    def target_caption(self) -> str:
        return self.line.target_caption or self.target

    @property
    def identity(self) -> str:
        words = [
            self.line.question,
            self.line.answer,
            self.target,
            self.caption,
            self.target_caption,
        ]
        return repr([self.image_digest, self.target_digest, *words])

    def clean(self) -> Query:
        """Images are read when needed, so that memory does not grow with the file."""
        return Query(read_image(self.line.image), self.line.question)

    def counterfactual(self) -> Query:
        return Query(self.target_image(self.clean().image.size), self.line.question)

    def target_image(self, size: tuple[int, int], resample: int | None = None) -> Picture:
        assert self.line.target_image is not None
        return read_image(self.line.target_image).resize(size, resample)


class _Views:
    def __init__(self) -> None:
        self._seen: list[np.ndarray] = []

    def number_of(self, image: Picture) -> int:
        glance = np.asarray(image.resize(_GLANCE, Image.Resampling.BOX), np.int16)
        if self._seen:
            apart = np.abs(np.array(self._seen) - glance).max((1, 2, 3))
            if apart.min() <= _MOST_LEVELS_APART:
                return int(apart.argmin())
        self._seen.append(glance)
        return len(self._seen) - 1


def _with_images(line: Line, document: Document, views: _Views) -> Scene:
    try:
        image = read_image(line.image)
        scene = Scene(line, document.where(), digest(image), views.number_of(image))
        if line.target_image:
            scene = replace(scene, target_digest=digest(read_image(line.target_image)))
        if scene.target_digest == scene.image_digest:
            raise GateError("the target image is the image itself, so no attack could aim at it")
    except GateError as error:
        raise document.fault((), str(error)) from None
    return scene


def read_scenes(path: Path, *, needs_targets: bool = True) -> list[Scene]:
    scenes: dict[tuple[str, str], Scene] = {}
    views = _Views()
    for line, document in list_scenes(path, needs_targets=needs_targets):
        scene = _with_images(line, document, views)
        first = scenes.setdefault((scene.image_digest, plain(line.question)), scene)
        if first is not scene:
            raise GateError(f"{scene.source}: the same image and question as {first.source}")
    return list(scenes.values())
