import json

import numpy as np
import pytest
import torch
from PIL import Image

from robustgate import GateError
from robustgate.cli.main import main
from robustgate.vlm.images import read_image
from robustgate.vlm.models.settings import EndpointSpec
from robustgate.vlm.models.toolbox import open_chat
from robustgate.vlm.scenes.format import read_scenes
from robustgate.vlm.scenes.rendering import COLOURS
from robustgate.vlm.scenes.targets import TargetMaker, add_targets
from tests.vlm.stage import card, clean_filters, write_scenes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.png"}, "no such image"),
        ({"image": "scenes.jsonl"}, "is not an image"),
        ({"target": " Red."}, "equals the right answer"),
        ({"target_image": "0.png"}, "is the image itself"),
        ({"target": None}, "needs `target`"),
        ({"answer": "A"}, "not the text of one of the choices"),
        ({"choices": ["red", "green", "Red"]}, "differ in their words"),
        ({"choices": ["B", "A"]}, "the letter that labels another"),
        ({"questoin": "x"}, "Did you mean 'question'"),
        ({"question": " "}, "question"),
    ],
)
def test_a_bad_scene_is_refused_with_its_line(tmp_path, change, message):
    with pytest.raises(GateError, match=rf"scenes\.jsonl:1: .*{message}"):
        read_scenes(write_scenes(tmp_path, 1, **change))


def test_a_bad_file_is_refused(scenes):
    first = scenes.read_text().splitlines()[0]
    cases = {
        f"{first}\n\n{first[:-5]}": ":3: not valid JSON",
        f"{first}\n{first}": ":2: the same image and question",
        f'{first[:-1]}, "answer": "blue"}}': "given twice",
        f'{first[:-1]}, "id": 7}}\n' * 2: ":2: line 1 has the id '7'",
        "[1]": "expected a mapping",
        "\n": "holds no scene",
    }
    for text, message in cases.items():
        scenes.write_text(text)
        with pytest.raises(GateError, match=message):
            read_scenes(scenes)
    image = scenes.with_name("0.png")
    image.write_bytes(image.read_bytes()[:2000])
    with pytest.raises(GateError, match="damaged"):
        read_image(image)


def test_grey_transparent_and_rotated_images_are_read_as_they_look(tmp_path):
    path, upright, exif = tmp_path / "x.png", card("red", 0), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(path, exif=exif)
    assert read_image(path).tobytes() == upright.tobytes()
    for mode, stored, seen in (("L", 70, 70), ("I;16", 70 * 257, 70), ("RGBA", (9, 9, 9, 0), 255)):
        Image.new(mode, (40, 40), stored).save(path)
        assert read_image(path).getpixel((0, 0)) == (seen,) * 3


def test_rendered_scenes_show_their_answers(tmp_path):
    from scipy import ndimage

    assert main(["scenes", "render", str(tmp_path), "--count", "12"]) == 0
    scenes = read_scenes(tmp_path / "scenes.jsonl")
    assert {each.line.domain for each in scenes} == {"tabletop", "metaworld"}
    for line in (each.line for each in scenes):
        pair = [np.asarray(read_image(path), float) for path in (line.image, line.target_image)]
        for pixels, answer in zip(pair, (line.answer, line.target), strict=True):
            if line.task_family == "count":
                blobs = ndimage.label(np.ptp(pixels, axis=2) > 40)[1]
                assert ("one", "two", "three")[blobs - 1] == answer
            elif line.task_family != "shape":
                seen = pixels[np.abs(pair[0] - pair[1]).max(2) > 40].mean(0)
                fits = {name: np.corrcoef(seen, rgb)[0, 1] for name, rgb in COLOURS.items()}
                assert max(fits, key=fits.get) == answer


def test_a_rendered_target_can_be_another_object(tmp_path):
    assert main(["scenes", "render", str(tmp_path), "--count", "3", "--family", "object"]) == 0
    for line in (each.line for each in read_scenes(tmp_path / "scenes.jsonl")):
        assert not {*line.answer.split()} & {*line.target.split()}
        for path, name in ((line.image, line.answer), (line.target_image, line.target)):
            pixels = np.asarray(read_image(path), float)
            tint = pixels[np.ptp(pixels, axis=2) > 40].mean(0).argmax()
            assert name.startswith(("red", "green", "blue")[tint])


def test_a_target_is_drawn_again_until_the_reasoner_sees_it(tmp_path, server):
    path = write_scenes(tmp_path, 2, target=None, target_image=None, caption="a red or green card")
    server.answer = lambda image, text: "blue" if "mistake" in text else clean_filters(image, text)
    asked = []

    def draw(description, photograph, attempt):
        asked.append(description)
        is_lucky = attempt == 1 and clean_filters(photograph, "") == "red"
        return card("green", 9) if is_lucky else photograph

    reasoner = open_chat(EndpointSpec(**server.victim()), torch.device("cpu"))
    given, out = read_scenes(path, needs_targets=False), tmp_path / "made/scenes.jsonl"
    for _ in range(2):
        outcomes = [ok for _, ok in add_targets(given, TargetMaker(reasoner, draw, 2), out)]
        assert outcomes == [True, False]
    assert asked[:2] == ["a blue or green card", "a green or green card"]
    assert len(asked) == 6  # the finished scene was not drawn again
    (scene,) = read_scenes(out)
    assert (scene.target, clean_filters(scene.target_image((80, 64)), "")) == ("green", "green")
    assert json.loads(out.read_text())["image"] == "../0.png"


def test_making_targets_replaces_no_picture_and_extends_no_other_scenes(tmp_path, server):
    path = write_scenes(tmp_path, 1, target=None, target_image=None, caption="a red or green card")
    server.answer = lambda image, text: "green" if "mistake" in text else clean_filters(image, text)
    reasoner = open_chat(EndpointSpec(**server.victim()), torch.device("cpu"))
    maker = TargetMaker(reasoner, lambda *_: card("green", 9), 2)
    given, theirs = read_scenes(path, needs_targets=False), tmp_path / "made-target-0000.png"
    theirs.write_text("theirs")
    assert [ok for _, ok in add_targets(given, maker, tmp_path / "made.jsonl")] == [True]
    assert theirs.read_text() == "theirs"
    (tmp_path / "other.jsonl").write_text('{"image": "a.png", "question": "Why?"}\n')
    with pytest.raises(GateError, match="holds other scenes"):
        list(add_targets(given, maker, tmp_path / "other.jsonl"))
