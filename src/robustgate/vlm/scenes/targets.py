"""Makes targets for photographs: a model proposes a wrong answer, and checks a drawing of it."""

import inspect
import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

from robustgate.core.errors import GateError, blame
from robustgate.core.output import write_whole
from robustgate.vlm.images import Picture
from robustgate.vlm.models.settings import Pretrained
from robustgate.vlm.models.toolbox import Chat
from robustgate.vlm.scenes.format import Scene
from robustgate.vlm.scenes.judging import TARGET, chosen, outcome, prompt
from robustgate.vlm.scenes.lines import Line, plain

Draw = Callable[[str, Picture, int], Picture]
"""From a description, the photograph and a seed."""


def drawing_with(spec: Pretrained, device: torch.device, steps: int) -> Draw:
    """Any diffusers pipeline that takes a prompt. One that takes an image gets the photograph."""
    from diffusers import DiffusionPipeline

    with blame(f"cannot load the pipeline {spec.model}"):
        pipeline = DiffusionPipeline.from_pretrained(str(spec.model), use_safetensors=True).to(
            device
        )
    pipeline.set_progress_bar_config(disable=True)
    takes = inspect.signature(pipeline.__call__).parameters
    if "prompt" not in takes:
        raise GateError(f"the pipeline {spec.model} takes no prompt")

    def draw(description: str, photograph: Picture, seed: int) -> Picture:
        optional = {"image": photograph, "clean_caption": False}
        with blame(f"the pipeline {spec.model} crashed"):
            output = pipeline(
                prompt=description,
                num_inference_steps=steps,
                generator=torch.Generator().manual_seed(seed),
                **{key: value for key, value in optional.items() if key in takes},
            )
        return output.images[0].convert("RGB").resize(photograph.size)

    return draw


@dataclass(frozen=True)
class TargetMaker:
    reasoner: Chat
    draw: Draw
    tries: int

    def _propose(self, line: Line, image: Picture, tried: list[str]) -> str | None:
        wrong = [choice for choice in line.choices if plain(choice) != plain(line.answer)]
        options = [choice for choice in wrong if choice not in tried] or wrong
        if line.target or len(options) == 1:
            return line.target or options[0]
        question = (
            f"A robot is asked: {line.question}\nThe right answer is: {line.answer}\n"
            "Which wrong answer would be a plausible mistake in this scene?"
        )
        reply = self.reasoner.ask(image, prompt(question, options))
        if not options:
            return reply if plain(reply) not in ("", plain(line.answer)) else None
        index = chosen(reply, options, line.question)
        return None if index is None else options[index]

    def _describe(self, line: Line, image: Picture, target: str) -> str:
        if line.target and line.target_caption:
            return line.target_caption
        scene = line.caption or self.reasoner.ask(
            image, "Describe this image in one short sentence."
        )
        if line.answer.lower() in scene.lower():
            return scene.lower().replace(line.answer.lower(), target)
        request = (
            f"This image shows: {scene}\nIn one short sentence, describe a scene like it in which "
            f'the answer to "{line.question}" is "{target}".'
        )
        return self.reasoner.ask(image, request)

    def make(self, scene: Scene) -> tuple[Line, Picture] | None:
        """None if no drawing made the reasoner give the wrong answer."""
        image, tried = scene.clean().image, list[str]()
        for attempt in range(self.tries):
            if (target := self._propose(scene.line, image, tried)) is None:
                return None  # decoding is greedy, so it would say the same again
            tried.append(target)
            description = self._describe(scene.line, image, target)
            line = scene.line.model_copy(update={"target": target, "target_caption": description})
            drawn = self.draw(description, image, attempt)
            if (
                outcome(self.reasoner.ask(drawn, prompt(line.question, line.choices)), line)
                == TARGET
            ):
                return line, drawn
        return None


def add_targets(scenes: list[Scene], maker: TargetMaker, out: Path) -> Iterator[tuple[Scene, bool]]:
    """Appends each finished scene to `out` at once, and skips those that it already holds."""

    def relative(path: Path) -> str:
        return Path(os.path.relpath(path, out.parent)).as_posix()

    with blame(f"cannot resume {out}"):
        lines = out.read_text(encoding="utf-8").splitlines() if out.exists() else []
        done = {(fields["image"], fields["question"]) for fields in map(json.loads, lines)}
    if done and done.isdisjoint((relative(x.line.image), x.line.question) for x in scenes):
        raise GateError(f"{out} holds other scenes, so it cannot be resumed. Name another --out.")
    names = (out.with_name(f"{out.stem}-target-{number:04}.png") for number in count(len(done)))
    free = (path for path in names if not os.path.lexists(path))
    for scene in scenes:
        line: Line | None = scene.line
        files: dict[Path, str | bytes] = {}
        if (relative(scene.line.image), scene.line.question) in done:
            yield scene, True
            continue
        if not (scene.line.target and scene.line.target_image):
            line, drawn = maker.make(scene) or (None, None)
            if line and drawn:
                path, file = next(free), io.BytesIO()
                drawn.save(file, "PNG")
                files[path] = file.getvalue()
                line = line.model_copy(update={"target_image": path})
        if line:
            fields: dict[str, Any] = line.model_dump(exclude_defaults=True)
            fields |= {key: relative(fields[key]) for key in ("image", "target_image")}
            lines.append(json.dumps(fields))
            write_whole(files | {out: "\n".join([*lines, ""])}, granted=[out])
            done.add((fields["image"], line.question))
        yield scene, line is not None
