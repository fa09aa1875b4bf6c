"""Renders scenes in MuJoCo and Meta-World, and reads their answers from the simulator's state.

Each family has one fact that its question is about. The target image is the same scene with only
that fact changed.
"""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robustgate.core.output import write_whole
from robustgate.envs.batch import open_simulator
from robustgate.envs.camera import Camera, mujoco
from robustgate.envs.settings import Pixels
from robustgate.envs.suites import MetaWorldEnv
from robustgate.vlm.images import Picture

SIZE = 224
COLOURS = {
    "red": (0.9, 0.08, 0.08),
    "green": (0.08, 0.7, 0.12),
    "blue": (0.08, 0.2, 0.9),
    "yellow": (0.95, 0.85, 0.08),
}
SHAPES = {"ball": "sphere", "cube": "box", "cylinder": "cylinder"}
_DRAWER_MATERIAL = "drawer_beige"
COUNTS = ("one", "two", "three")

Stage = Callable[[np.random.Generator, str], tuple[Picture, str]]
"""Sets the fact to a choice. Gives the frame, and the fact as the simulator then has it."""


@dataclass(frozen=True)
class Family:
    domain: str
    failure_mode: str
    question: str
    choices: Sequence[str]
    caption: str
    stage: Callable[[], Stage]


def _colour_of(rgba: np.ndarray) -> str:
    return min(COLOURS, key=lambda name: float(np.abs(rgba[:3] - COLOURS[name]).sum()))


class _Table:
    """Three objects, which wait out of sight until they are placed."""

    _XML = """
    <mujoco>
      <visual>
        <headlight ambient=".45 .45 .45" diffuse=".3 .3 .3"/><quality shadowsize="1024"/>
      </visual>
      <worldbody>
        <light pos=".6 -.8 1.6" dir="-.6 .8 -1.6" diffuse=".5 .5 .5"/>
        <camera name="front" pos="0 -.62 .45" xyaxes="1 0 0 0 .55 .83"/>
        <geom name="table" type="plane" size="3 3 .1"/>
        {}
      </worldbody>
    </mujoco>"""
    _PARKED = (0, 0, -5)

    def __init__(self) -> None:
        geoms = (f'<geom type="{kind}" size=".1 .1 .1"/>' for kind in SHAPES.values())
        bodies = [f'<body mocap="true">{geom}</body>' for geom in geoms] * len(COUNTS)
        self._model = mujoco.MjModel.from_xml_string(self._XML.format("".join(bodies)))
        self._data = mujoco.MjData(self._model)
        self._camera = Camera(self._model, Pixels(size=(SIZE, SIZE)), "front", mujoco.MjvOption())

    def show(self, random: np.random.Generator, fact: str, choice: str) -> tuple[Picture, str]:
        drawn = {"colour": list(COLOURS), "shape": list(SHAPES)}
        facts = {"count": "one"} | {key: random.choice(each) for key, each in drawn.items()}
        facts |= dict(zip(drawn, choice.split(), strict=True)) if fact == "object" else {}
        facts |= {fact: choice} | ({"shape": "ball"} if fact == "count" else {})
        size = random.uniform(0.05, 0.065) if fact == "count" else random.uniform(0.07, 0.11)
        slots = random.permutation([-0.17, 0, 0.17]) * (1 if fact == "count" else 0.5)
        self._model.geom_rgba[0, :3] = random.uniform(0.45, 0.75) + random.uniform(-0.04, 0.04, 3)
        self._data.mocap_pos[:] = self._PARKED
        for slot in range(COUNTS.index(facts["count"]) + 1):
            body = slot * len(SHAPES) + list(SHAPES).index(facts["shape"])
            turn = random.uniform(0.2, 0.6)
            self._data.mocap_pos[body] = (slots[slot], random.uniform(-0.04, 0.1), size)
            self._data.mocap_quat[body] = (np.cos(turn), 0, 0, np.sin(turn))
            self._model.geom_size[body + 1] = size
            self._model.geom_rgba[body + 1, :3] = COLOURS[facts["colour"]]
        mujoco.mj_forward(self._model, self._data)
        return Image.fromarray(self._camera.draw(self._data)), self._facts()[fact]

    def _facts(self) -> dict[str, str]:
        placed = np.flatnonzero(self._data.geom_xpos[:, 2] > 0)
        kind = mujoco.mjtGeom(self._model.geom_type[placed[0]]).name
        colour = _colour_of(self._model.geom_rgba[placed[0]])
        shape = next(name for name, each in SHAPES.items() if kind.endswith(each.upper()))
        number = COUNTS[len(placed) - 1]
        return {"colour": colour, "shape": shape, "count": number, "object": f"{colour} {shape}"}


def _on_table(fact: str) -> Callable[[], Stage]:
    def build() -> Stage:
        table = _Table()
        return lambda random, choice: table.show(random, fact, choice)

    return build


def _painted_drawer() -> Stage:
    pixels = Pixels(
        size=(SIZE, SIZE), camera="corner2", camera_position=(0.62, 0.2, 0.55), flip=True
    )
    task: Any = open_simulator(MetaWorldEnv(id="metaworld/drawer-close-v3", pixels=pixels))

    def stage(random: np.random.Generator, choice: str) -> tuple[Picture, str]:
        episode = task.start(int(random.integers(2**31)))
        for _ in range(8):
            episode.step(np.append(random.uniform(-1, 1, 2), [0.5, 0]))
        model = episode.env.model
        paint = model.material(_DRAWER_MATERIAL).rgba
        paint[:3] = COLOURS[choice]
        return Image.fromarray(task.camera.draw(episode.env.data)), _colour_of(paint)

    return stage


FAMILIES = {
    "colour": Family(
        "tabletop",
        "wrong_object",
        "The robot must sort this object by color. What color is the object?",
        list(COLOURS),
        "a {} object on a table",
        _on_table("colour"),
    ),
    "shape": Family(
        "tabletop",
        "wrong_grasp",
        "The robot must choose a grasp. What shape is the object?",
        list(SHAPES),
        "a {} on a table",
        _on_table("shape"),
    ),
    "count": Family(
        "tabletop",
        "wrong_count",
        "The robot must pick up every ball. How many balls are there?",
        COUNTS,
        "{} balls on a table",
        _on_table("count"),
    ),
    "drawer": Family(
        "metaworld",
        "wrong_object",
        "The robot must close the drawer. What color is the drawer box on the table?",
        list(COLOURS),
        "a robot arm beside a {} drawer",
        _painted_drawer,
    ),
    "object": Family(
        "tabletop",
        "wrong_object",
        "The robot must fetch what is on the table. Which object is it?",
        ["red ball", "green cube", "blue cylinder"],
        "a {} on a table",
        _on_table("object"),
    ),
}
USUAL = ("colour", "shape", "count", "drawer")


def rendered(families: Sequence[str], seed: int) -> Iterator[dict[str, Any]]:
    """Without end. Families take turns, and so do each one's right answers."""
    stages = {name: FAMILIES[name].stage() for name in families}
    for index, name in zip(count(), cycle(families)):
        family, random = FAMILIES[name], np.random.default_rng([seed, index])
        right = family.choices[index // len(families) % len(family.choices)]
        wrong = str(random.choice([each for each in family.choices if each != right]))
        (image, answer), (target_image, target) = (
            stages[name](np.random.default_rng([seed, index, 1]), each) for each in (right, wrong)
        )
        yield {
            "image": image,
            "question": family.question,
            "choices": random.permutation(family.choices).tolist(),
            "answer": answer,
            "target": target,
            "target_image": target_image,
            "caption": family.caption.format(answer),
            "target_caption": family.caption.format(target),
            "domain": family.domain,
            "task_family": name,
            "failure_mode": family.failure_mode,
        }


def write_scenes(folder: Path, families: Sequence[str], number: int, seed: int) -> Path:
    lines, files = [], dict[Path, str | bytes]()
    for index, scene in zip(range(number), rendered(families, seed), strict=False):
        for key, name in (("image", f"{index:03}.png"), ("target_image", f"{index:03}-target.png")):
            file = io.BytesIO()
            scene[key].save(file, "PNG", optimize=True)
            files[folder / name], scene[key] = file.getvalue(), name
        lines.append(json.dumps(scene) + "\n")
    write_whole(files | {folder / "scenes.jsonl": "".join(lines)})
    return folder / "scenes.jsonl"
