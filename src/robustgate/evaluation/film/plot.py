"""The signal that a requirement limits, along both episodes, in a chart and in words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from robustgate.evaluation.replay import Footage

CLEAN, THREATENED, MOMENT = "#0969da", "#cf222e", "#f59f00"
_HEIGHT, _DPI, _MOST_MOMENTS = 170, 100, 4


@dataclass(frozen=True)
class Focus:
    """What to watch. Without a signal, it is the return so far."""

    signal: str | None = None
    unit: str = ""
    limits: tuple[float, ...] = ()
    limit_label: str = "limit"
    ending: str = "terminated"


def moments(footage: Footage) -> list[tuple[int, int]]:
    """The first and the last step of each stretch in which the threat changed something."""
    edges = np.flatnonzero(np.diff([False, *footage.threatened, False]))
    return [(int(start) + 1, int(stop)) for start, stop in edges.reshape(-1, 2)]


def chart(
    clean: Footage, threatened: Footage, focus: Focus, steps: int, width: int
) -> tuple[Image.Image, Callable[[int], float]]:
    """With the column at which it draws a step."""
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    unit = threatened.step_seconds or 1
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((width / _DPI, _HEIGHT / _DPI), _DPI, layout="constrained")
        canvas, axes = FigureCanvasAgg(figure), figure.subplots()
        for footage, colour, name in (
            (clean, CLEAN, "clean"),
            (threatened, THREATENED, "threatened"),
        ):
            values = footage.values[:steps]
            axes.plot(unit * np.arange(1, len(values) + 1), values, color=colour, label=name)
        for index, limit in enumerate(focus.limits):
            label = None if index else focus.limit_label
            axes.axhline(limit, color="black", ls="--", lw=1, label=label)
        for index, (start, stop) in enumerate(moments(threatened)):
            label = None if index else "threat acts"
            axes.axvspan(unit * (start - 1), unit * stop, color=MOMENT, alpha=0.3, label=label)
        name = (focus.signal or "return so far") + (f"\n({focus.unit})" if focus.unit else "")
        clock = "time (s)" if threatened.step_seconds else "step"
        axes.set(xlabel=clock, ylabel=name, xlim=(0, unit * steps))
        figure.legend(loc="outside upper center", ncols=4, frameon=False, borderpad=0)
        canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    return picture, lambda step: float(axes.transData.transform((unit * step, 0))[0])


def _when(footage: Footage) -> str:
    stretches, count, steps = moments(footage), sum(footage.threatened), len(footage.values)
    if not stretches:
        return ""
    if count == steps:
        return "The threat acted throughout."
    # A step begins when those before it have passed, and without a clock steps count from 1.
    lead = 1 if footage.step_seconds else 0
    if len(stretches) > _MOST_MOMENTS:
        first = footage.time(stretches[0][0] - lead)
        return f"The threat acted at {count} of the {steps} steps, first at {first}."
    said = [
        f"at {footage.time(first - lead)}"
        if first == last
        else f"from {footage.time(first - lead)} to {footage.time(last)}"
        for first, last in stretches
    ]
    return f"The threat acted {' and '.join(said)}."


def _course(footage: Footage, focus: Focus) -> str:
    steps, values = len(footage.values), footage.values
    if footage.terminated:
        end = f"it {focus.ending} at {footage.time(steps)}"
    else:
        end = f"it ran for {footage.time(steps) if footage.step_seconds else f'{steps} steps'}"
    if not focus.signal:
        return f"{end}, with a return of {values[-1]:.4g}"
    span = f"between {np.nanmin(values):.3g} and {np.nanmax(values):.3g} {focus.unit}"
    return f"{end}, with its {focus.signal} {span.rstrip()}"


def story(clean: Footage, threatened: Footage, focus: Focus, push: str = "") -> str:
    """`push` says when and from where one came, which is all there is to say of a single one."""
    is_said = push and sum(threatened.threatened) == 1
    when = "" if is_said else _when(threatened)
    said = [f"In the worst episode {_course(threatened, focus)}.", push, when]
    if clean is not threatened:
        said.append(f"From the same start and undisturbed, {_course(clean, focus)}.")
    return " ".join(filter(None, said))
