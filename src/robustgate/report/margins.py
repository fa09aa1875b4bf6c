"""How near a result came to its threshold, as a figure and as a bar."""

import math
from dataclasses import dataclass, replace

from robustgate.checks.bracket import BracketDetails
from robustgate.checks.details import Details, Figure, limit_of
from robustgate.checks.rates import RateDetails
from robustgate.checks.screen.details import ScreenDetails
from robustgate.checks.wording import highest_severity, severity_text
from robustgate.report.result import Result, details_of

_PADDING = 0.08


@dataclass(frozen=True, order=True)
class Margin:
    share: float
    """From the threshold to the confidence bound that decides, as a share of the threshold."""
    said: str = ""


def _share(bound: Figure, limit: float, is_min: bool, value: Figure = None) -> float:
    if bound is None:
        return -math.inf
    return (bound - limit if is_min else limit - bound) / (abs(limit) or abs(value or 0) or 1.0)


def _of_bracket(result: Result, details: BracketDetails, required: float) -> Margin:
    """A climb that never broke has no nearest severity, so its highest level's figure counts."""
    held, level = details.held or 0.0, details.level_at(details.held)
    share = _share(held, required, True)
    if details.held_throughout and level and details.limit is not None:
        is_min = result.params["holds"].get("max") is None
        bound = level.low if is_min else level.high
        share = max(share, _share(bound, details.limit, is_min, level.value))
    passed, needed = (severity_text(result.params, amount) for amount in (held, required))
    return Margin(share, f"It passed up to {passed}, and {needed} is required.")


def _room(result: Result) -> float:
    bound = result.high if result.min is None else result.low
    bound = result.value if bound is None else bound
    return _share(bound, limit_of(result) or 0.0, result.min is not None, result.value)


def _deciding(result: Result) -> tuple[str, Result, Details]:
    """Return a name, figures and their units. A screen has two limits, and the nearer counts."""
    details = details_of(result)
    if not isinstance(details, ScreenDetails):
        return "", result, details
    sr = details.sr
    separation = replace(result, value=sr.value, low=sr.low, high=sr.high, min=sr.min, max=None)
    if sr.min and sr.value is not None and _room(separation) < _room(result):
        return "SR", separation, RateDetails()
    return "IR", result, details


def margin(result: Result) -> Margin:
    name, result, details = _deciding(result)
    limit, is_min = limit_of(result), result.min is not None
    if limit is None or result.value is None:
        return Margin(math.inf if result.passed else -math.inf)
    if isinstance(details, BracketDetails):
        return _of_bracket(result, details, limit)
    if (bound := result.low if is_min else result.high) is None or result.low == result.high:
        return Margin(_room(result))
    return Margin(
        _room(result),
        f"{name or 'The true figure'} may be as {'low' if is_min else 'high'} as "
        f"{details.beside(result, bound, limit)}, against a limit of "
        f"{details.quantity(result, limit, 6)}.",
    )


@dataclass(frozen=True)
class Gauge:
    """Places are in percent of the bar. An interval with no end runs to the bar's."""

    low: float
    value: float
    high: float
    limit: float
    fails_below: bool
    span: str
    required: str


def gauge(result: Result) -> Gauge | None:
    name, result, details = _deciding(result)
    value, limit = result.value, limit_of(result)
    if value is None or limit is None or isinstance(details, BracketDetails):
        return None
    known = [x for x in (0.0, result.low, value, result.high, limit) if x is not None]
    first, reach = min(known), (max(known) - min(known)) or 1.0

    def place(figure: float) -> float:
        return round(100 * (_PADDING + (1 - 2 * _PADDING) * (figure - first) / reach), 1)

    return Gauge(
        low=0.0 if result.low is None else place(result.low),
        value=place(value),
        high=100.0 if result.high is None else place(result.high),
        limit=place(limit),
        fails_below=result.min is not None,
        span=f"{name} {details.span(result, result.low, result.high)}".strip(),
        required=details.quantity(result, limit, 6),
    )


@dataclass(frozen=True)
class Bar:
    """A breaking point: it passed up to `held`, and failed from `broke`, in percent."""

    held: float
    broke: float
    required: float | None
    caption: str


def bar(result: Result) -> Bar | None:
    details = details_of(result)
    if not (isinstance(details, BracketDetails) and details.levels):
        return None
    levels = [level.severity for level in details.levels]
    top = 1.1 * (max(*levels, result.min or 0, highest_severity(result.params)) or 1.0)
    needed = f"; needs {severity_text(result.params, result.min)}" if result.min else ""
    return Bar(
        held=round(100 * (details.held or 0) / top, 1),
        broke=100.0 if details.broke is None else round(100 * details.broke / top, 1),
        required=result.min and round(100 * result.min / top, 1),
        caption=f"{details.threat}: {details.bracket()}{needed}",
    )
