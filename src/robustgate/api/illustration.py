"""What a report shows of a failed result's worst episode. No picture is worth a verdict."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from robustgate.checks.details import limit_of
from robustgate.checks.wording import severity_text, whence
from robustgate.envs.simulator import Simulator
from robustgate.evaluation.film import video
from robustgate.evaluation.film.plot import Focus, story
from robustgate.evaluation.pictures import still
from robustgate.evaluation.replay import Footage, replay
from robustgate.evaluation.runner import Runner
from robustgate.report.result import Result
from robustgate.report.text import described


def focus_of(result: Result, simulator: Simulator) -> Focus:
    """The signal that the requirement limits, or else the one that shows an episode's end."""
    params = result.params.get("holds") or result.params
    rule, focus = params.get("violation") or {}, Focus(ending=simulator.ending)
    if params.get("signal"):
        limit = result.details.get("limit", limit_of(result)) or 0.0
        label = f"limit on its {params.get('over') or 'value'}"
        focus = replace(focus, signal=params["signal"], limits=(limit,), limit_label=label)
    elif rule.get("signal"):
        limits = tuple(rule[x] for x in ("above", "below") if rule.get(x) is not None)
        label = f"limit on its {rule['over']}" if rule.get("over") else "limit"
        focus = replace(focus, signal=rule["signal"], limits=limits, limit_label=label)
    elif rule.get("terminated") and simulator.ending_signal:
        signal, level = simulator.ending_signal
        focus = replace(focus, signal=signal, limits=(level,))
    return replace(focus, unit=simulator.signal_units.get(focus.signal or "", ""))


@contextmanager
def _or_else(drawn: dict[str, str], excuse: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        drawn[excuse] = described(error)


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _push(footage: Footage) -> str:
    """Say when and from where a push came, if the episode had one."""
    if (push := footage.push) is None:
        return ""
    before = [degrees for step, degrees in footage.headings.items() if step <= push.step]
    amount = severity_text({"attack": push.fault}, push.severity)
    side = whence(push.towards, before[-1] if before else None)
    return f"The {push.fault} of {amount} came at {footage.time(push.step)} {side}."


def illustration(runner: Runner, result: Result) -> dict[str, str]:
    """Keys for the result's `worst_episode`."""
    episode, drawn = result.details["worst_episode"], dict[str, str]()
    with _or_else(drawn, "no_picture"):
        focus = focus_of(result, runner.loaded.environment.simulator)
        again = replay(runner, episode, filmed=True, signal=focus.signal)
        assert again.clean.footage and again.attacked.footage
        footage = again.attacked.footage
        drawn["story"] = story(again.clean.footage, footage, focus, _push(footage))
        if not math.isclose(again.attacked.total, episode["return"], rel_tol=1e-6, abs_tol=1e-9):
            drawn["story"] += (
                f" This replay is not quite the judged episode, whose return was "
                f"{episode['return']:.6g} and not {again.attacked.total:.6g}."
            )
        with _or_else(drawn, "no_video"):
            film = video.film(again, focus)
            drawn["frames"] = _encoded(video.as_jpeg(film.sheet))
            drawn["pace"] = film.pace
            drawn["video"] = _encoded(video.as_webm(film.frames))
        drawn["picture"] = _encoded(still(again))
    return drawn
