"""A replay as an animation, and as one still picture for the report."""

import io

import numpy as np
import torch
from PIL import Image, ImageDraw

from robustgate.envs.sensors import Sensors
from robustgate.evaluation.replay import Replay

_PANEL, _CAPTION, _MOST_FRAMES = 192, 16, 300
_STILL_FRAMES, _STILL_FEATURES = 8, 7
_ROWS = ("clean", "attacked", "difference")


def received_image(sensors: Sensors, row: np.ndarray, size: int) -> Image.Image:
    """The newest frame of the first camera."""
    planes = sensors.images[0].planes_of(torch.from_numpy(row)[None])[0]
    planes = planes[-3:] if len(planes) % 3 == 0 else planes[-1:].expand(3, -1, -1)
    levels = (planes.permute(1, 2, 0).clamp(0, 1) * 255).round().byte().numpy()
    return Image.fromarray(levels).resize((size, size), Image.Resampling.NEAREST)


class _Painter:
    """Draws a row of observations: its first image, or one bar a feature."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._images = replay, replay.sensors.images
        self._clean, self._received = (
            np.array(replay.clean.clean),
            np.array(replay.attacked.received),
        )
        self._change = self._received - np.array(replay.attacked.clean)
        self._largest = max(float(np.abs(self._change).max()), 1e-12)
        self._reach = np.abs(np.vstack([self._clean, self._received])).max(0).clip(1e-12)

    def panels(self, step: int, size: int) -> list[Image.Image]:
        clean, received, change = (
            rows[min(step, len(rows) - 1)] for rows in (self._clean, self._received, self._change)
        )
        if self._images:
            rows = [clean, received, 0.5 + change / self._largest / 2]
            return [received_image(self._replay.sensors, row, size) for row in rows]
        rows = [clean / self._reach, received / self._reach, change / self._largest]
        return [_bars(row, size) for row in rows]

    def captions(self, step: int) -> list[str]:
        tracks = (self._replay.clean, self._replay.attacked)
        clean, attacked = (sum(track.rewards[: step + 1]) for track in tracks)
        difference = f"difference, up to {self._largest:.3g}"
        return [f"step {step}, clean: {clean:.1f}", f"attacked: {attacked:.1f}", difference]


def _bars(values: np.ndarray, size: int) -> Image.Image:
    picture = Image.new("RGB", (size, size), "white")
    draw, height, middle = ImageDraw.Draw(picture), size / len(values), size / 2
    for index, value in enumerate(values):
        left, right = sorted((middle, middle * (1 + 0.95 * value)))
        draw.rectangle((left, (index + 0.1) * height, right, (index + 0.9) * height), "steelblue")
    return picture


def feature_labels(replay: Replay) -> list[str]:
    """Name each number of a flat observation by its key, and its joint, axis or place."""
    labels = []
    for part in replay.sensors.parts:
        size, names = part.low.size, replay.feature_names.get(part.key, ())
        key = part.key or "observation"
        if len(names) == size:
            labels += [f"{key}: {name}" for name in names]
        else:
            labels += [f"{key}[{place}]" for place in range(size)] if size > 1 else [key]
    return labels


def _most_changed(replay: Replay) -> list[int]:
    """Return the features that strayed furthest from the clean episode, for their range there."""
    clean, received = np.array(replay.clean.received), np.array(replay.attacked.received)
    shared = min(len(clean), len(received))
    change = np.abs(received[:shared] - clean[:shared]).max(0)
    shares = change / (np.ptp(clean, axis=0) + change).clip(1e-12)
    order = np.argsort(-shares, kind="stable")
    return sorted(order[~replay.sensors.is_text[order]][:_STILL_FEATURES].tolist())


def _time(replay: Replay, step: int) -> str:
    footage = replay.attacked.footage
    return footage.time(step) if footage else f"step {step}"


def _length(replay: Replay) -> int:
    return max(len(replay.clean.clean), len(replay.attacked.clean))


def as_gif(replay: Replay) -> bytes:
    """`core.output` knows a replay by its size in pixels."""
    painter, frames, file = _Painter(replay), [], io.BytesIO()
    for step in np.unique(np.linspace(0, _length(replay) - 1, _MOST_FRAMES).astype(int)):
        frame = Image.new("RGB", (3 * _PANEL, _PANEL + _CAPTION), "white")
        parts = zip(painter.panels(step, _PANEL), painter.captions(step), strict=True)
        for column, (panel, caption) in enumerate(parts):
            frame.paste(panel, (column * _PANEL, _CAPTION))
            ImageDraw.Draw(frame).text((column * _PANEL + 3, 2), caption, "black")
        frames.append(frame)
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=80, loop=0)
    return file.getvalue()


def still(replay: Replay) -> bytes:
    """A PNG: frames along the episode for pixels, and traces otherwise."""
    file = io.BytesIO()
    (_strip if replay.sensors.images else _traces)(replay, file)
    return file.getvalue()


def _strip(replay: Replay, file: io.BytesIO) -> None:
    painter, size, margin = _Painter(replay), 128, 64
    steps = np.unique(np.linspace(0, _length(replay) - 1, _STILL_FRAMES).astype(int))
    sheet = Image.new("RGB", (margin + len(steps) * (size + 2), _CAPTION + 3 * (size + 2)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, step in enumerate(steps):
        draw.text((margin + column * (size + 2), 2), _time(replay, step), "black")
        for row, panel in enumerate(painter.panels(step, size)):
            sheet.paste(panel, (margin + column * (size + 2), _CAPTION + row * (size + 2)))
    for row, name in enumerate(_ROWS):
        draw.text((2, _CAPTION + row * (size + 2) + size // 2), name, "black")
    sheet.save(file, "PNG")


def _traces(replay: Replay, file: io.BytesIO) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 4), layout="constrained")
    first, *panels = figure.subplots(2, 4, sharex=True).ravel()
    features, labels = _most_changed(replay), feature_labels(replay)
    seconds = replay.attacked.footage and replay.attacked.footage.step_seconds
    tracks = (("clean", replay.clean, "C0"), ("threatened", replay.attacked, "C3"))
    for name, track, colour in tracks:
        times, received = np.arange(len(track.rewards)) * (seconds or 1), np.array(track.received)
        first.plot(times, np.cumsum(track.rewards), color=colour, label=name)
        for axes, feature in zip(panels, features, strict=False):
            axes.plot(times, received[:, feature], color=colour, linewidth=0.8)
            axes.set_title(labels[feature], fontsize="small", parse_math=False)
    for axes in panels[len(features) :]:
        axes.set_visible(False)
    first.set_title("return so far", fontsize="small")
    first.legend(fontsize="small")
    figure.supxlabel("time (s)" if seconds else "step", fontsize="small")
    figure.savefig(file, format="png", dpi=90)
