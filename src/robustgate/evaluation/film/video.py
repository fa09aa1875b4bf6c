"""Both episodes side by side above their signal: as a WebM, and as a sheet for paper."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robustgate.core.errors import GateError
from robustgate.core.output import MAKER
from robustgate.evaluation.film.plot import CLEAN, MOMENT, THREATENED, Focus, chart
from robustgate.evaluation.pictures import received_image
from robustgate.evaluation.replay import PANEL, Footage, Pose, Replay

_MOST_FRAMES, _RATE, _SHEET_FRAMES = 120, 15, 4
_MOST_TRIANGLES, _FEWEST_FRAMES = 12_000_000, 30
"""Over all frames of an episode: without a GPU, a robot's meshes take most of the time."""
_ARROW_SECONDS = 0.6
"""A push takes one step, so its arrow stays for this long."""
_WIDTH, _CAPTION, _INSET = 2 * PANEL[0], 22, 84


@dataclass(frozen=True)
class Film:
    frames: list[Image.Image]
    sheet: Image.Image
    pace: str
    """How much slower or faster than the simulated time the frames play."""


def _steps(clean: Footage, threatened: Footage) -> list[int]:
    """Those that get a frame. The threatened episode's last one always does."""
    last = max(len(threatened.values), min(len(clean.values), clean.until + 1)) - 1
    triangles = threatened.model.nmeshface if threatened.model else 0
    count = np.clip(_MOST_TRIANGLES // max(triangles, 1), _FEWEST_FRAMES, _MOST_FRAMES)
    return sorted({*np.linspace(0, last, count).astype(int).tolist(), len(threatened.values) - 1})


def pace(frames: int, steps: int, step_seconds: float | None) -> str:
    if not step_seconds:
        return f"{_RATE * steps / frames:.0f} steps a second"
    speed = steps * step_seconds * _RATE / frames
    if (factor := f"{round(max(speed, 1 / speed), 1):g}") == "1":
        return "real time"
    return f"{'slowed' if speed < 1 else 'sped up'} {factor} times"


def _pushes_shown(footage: Footage, shots: Sequence[int]) -> set[int]:
    """Return the shots that get a push's arrow. The first after the push always does."""
    if (push := footage.push) is None or not footage.step_seconds:
        return set()
    later = sorted(step for step in shots if step >= push.step)
    last = push.step + _ARROW_SECONDS / footage.step_seconds
    return {*later[:1], *(step for step in later if step <= last)}


def _views(footage: Footage, steps: Sequence[int]) -> list[Image.Image]:
    taken = [footage.latest(step) for step in steps]
    shots = {at: footage.shots[at] for at in taken}
    pictures = {at: shot for at, shot in shots.items() if isinstance(shot, Image.Image)}
    if poses := {at: shot for at, shot in shots.items() if isinstance(shot, Pose)}:
        from robustgate.evaluation.film.viewer import viewer

        pushed = _pushes_shown(footage, list(poses))
        with viewer(footage.model, footage.base, poses[0]) as draw:
            for at, pose in poses.items():
                pictures[at] = draw(pose, footage.push if at in pushed else None)
    return [pictures[at] for at in taken]


def _state(footage: Footage, step: int, focus: Focus) -> str:
    if step < len(footage.values) - 1:
        return footage.time(step + 1)
    ending = focus.ending if footage.terminated else "ended"
    return f"{ending} at {footage.time(len(footage.values))}"


def _captioned(view: Image.Image, caption: str, colour: str) -> Image.Image:
    panel = Image.new("RGB", (view.width, view.height + _CAPTION), colour)
    panel.paste(view, (0, _CAPTION))
    font = ImageFont.load_default(15 if view.size == PANEL else 13)
    ImageDraw.Draw(panel).text((5, 2), caption, "white", font)
    return panel


def _marked(replay: Replay, view: Image.Image, since: int, step: int) -> Image.Image:
    """With a border if the threat has acted since the last frame, and what a camera delivered."""
    view, track = view.copy(), replay.attacked
    if replay.sensors.images:
        seen = track.received[min(step, len(track.received) - 1)]
        corner = (PANEL[0] - _INSET - 4, PANEL[1] - _INSET - 4)
        view.paste(received_image(replay.sensors, seen, _INSET), corner)
        ImageDraw.Draw(view).text((corner[0] + 2, corner[1]), "it received", "white")
    if track.footage and any(track.footage.threatened[since + 1 : step + 1]):
        ImageDraw.Draw(view).rectangle((0, 0, PANEL[0] - 1, PANEL[1] - 1), None, MOMENT, 4)
    return view


def _stacked(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    whole = Image.new("RGB", (_WIDTH, sum(row[0].height for row in rows)), "white")
    top = 0
    for row in rows:
        for column, part in enumerate(row):
            whole.paste(part, (column * row[0].width, top))
        top += row[0].height
    return whole


def _telling(threatened: Footage, steps: Sequence[int]) -> list[int]:
    """The frames for the sheet: from when the threat first acts to the episode's end."""
    first = int(np.argmax([*threatened.threatened, True])) % len(threatened.values)
    first = threatened.push.step if threatened.push else first
    start, stop = np.searchsorted(steps, [first, len(threatened.values) - 1])
    return np.linspace(start, stop, _SHEET_FRAMES).round().astype(int).tolist()


def film(replay: Replay, focus: Focus) -> Film:
    clean, threatened = replay.clean.footage, replay.attacked.footage
    assert clean is not None and threatened is not None
    if cause := clean.no_shots or threatened.no_shots:
        raise GateError(cause)
    steps = _steps(clean, threatened)
    marked = zip(_views(threatened, steps), [-1, *steps], steps, strict=False)
    sides = [
        ("Clean", CLEAN, clean, _views(clean, steps)),
        ("Threatened", THREATENED, threatened, [_marked(replay, *shot) for shot in marked]),
    ]
    plot, column_of = chart(clean, threatened, focus, steps[-1] + 1, _WIDTH)
    speed = pace(len(steps), steps[-1] + 1, threatened.step_seconds)

    def frame(index: int, step: int) -> Image.Image:
        timed, column = plot.copy(), column_of(step + 1)
        ImageDraw.Draw(timed).line((column, 22, column, timed.height - 40), "black", 2)
        panels = [
            _captioned(views[index], f"{name}: {_state(footage, step, focus)}", colour)
            for name, colour, footage, views in sides
        ]
        corner, font = (PANEL[0] - 6, 4), ImageFont.load_default(13)
        ImageDraw.Draw(panels[0]).text(corner, speed, "white", font, anchor="ra")
        return _stacked([panels, [timed]])

    small = (_WIDTH // _SHEET_FRAMES, _WIDTH // _SHEET_FRAMES * PANEL[1] // PANEL[0])
    rows = [
        [
            _captioned(views[index].resize(small), _state(footage, steps[index], focus), colour)
            for index in _telling(threatened, steps)
        ]
        for _, colour, footage, views in sides
    ]
    frames = [frame(index, step) for index, step in enumerate(steps)]
    return Film(frames, _stacked([*rows, [plot]]), speed)


def as_webm(frames: Sequence[Image.Image]) -> bytes:
    """VP9, which browsers play without a licensed codec. The last frame stays for a second."""
    import av

    file = io.BytesIO()
    options = {"crf": "38", "b": "0", "deadline": "realtime", "cpu-used": "7"}
    with av.open(file, "w", format="webm") as container:
        container.metadata["comment"] = MAKER
        stream = container.add_stream("libvpx-vp9", _RATE, options)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in [*frames, *[frames[-1]] * _RATE]:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def as_jpeg(sheet: Image.Image) -> bytes:
    file = io.BytesIO()
    sheet.save(file, "JPEG", quality=85)
    return file.getvalue()
