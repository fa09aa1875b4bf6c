"""A requirement's threat and figures, in words and in the user's own units.

It reads a result's `params` alone, so that a stored result of any release has a sentence.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from robustgate.threats.base import PIXELS, SHARE, STEPS, THREATS, Threat

Params = Mapping[str, Any]
Quantity = Callable[[float, int], str]
"""A value with its unit, to so many digits."""

_LEVELS = 255
_WHOLE_UNITS = {STEPS: "steps", PIXELS: "pixels"}
_SINGULAR = {"steps": "step", "pixels": "pixel", "degrees": "degree"}
_SAID_ELSEWHERE = ("name", "kind", "norm", "scale", "after")
_SIDES = (
    *("ahead", "ahead and to its left", "its left", "behind and to its left"),
    *("behind", "behind and to its right", "its right", "ahead and to its right"),
)
_QUARTERS = ("+x", "+x +y", "+y", "-x +y", "-x", "-x -y", "-y", "+x -y")
_WHEN = {
    "first_half": "in the first half of each episode",
    "second_half": "in the second half of each episode",
    "sparse": "at one step in {every}",
    "random": "at a random {probability} of the steps",
    "window": "for {length} steps from step {start}",
    "strategic": "at the {share:.0%} of the steps that matter most",
}


def figure(value: float, digits: int = 3) -> str:
    return f"{value:z,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:z.{digits}g}"


def percent(value: float, digits: int = 3) -> str:
    return f"{figure(round(100 * value, digits - 1), digits)}%"


def in_unit(unit: str) -> Quantity:
    return lambda value, digits: f"{figure(value, digits)} {unit}".strip()


def apart(value: float, limit: float | None, quantity: Quantity) -> str:
    """With as many digits as it takes not to read as the limit, which it may have missed."""
    if limit is None:
        return quantity(value, 3)
    shown = (x for x in range(3, 8) if quantity(value, x) != quantity(limit, x))
    return quantity(value, next(shown, 3))


def budget_text(budget: float) -> str:
    """A budget on pixels is written in 255ths."""
    levels = budget * _LEVELS
    is_in_levels = round(budget, 5) != budget and abs(levels - round(levels, 2)) < 1e-6
    return f"{levels:.4g}/{_LEVELS}" if is_in_levels else figure(budget, 4)


def _model(name: object) -> type[Threat]:
    return THREATS.get(str(name), Threat)


def unit_of(model: type[Threat]) -> str:
    return model.unit_name or _WHOLE_UNITS.get(model.UNIT, "")


def severity_text(params: Params, severity: float) -> str:
    model = _model(params.get("attack"))
    if unit := unit_of(model):
        return f"{figure(severity, 4)} {_SINGULAR.get(unit, unit) if severity == 1 else unit}"
    if model.UNIT == SHARE:
        return percent(severity, 4)
    scale = params.get("scale")
    scaled = " standard deviations" if scale == "std" else " times their scale" if scale else ""
    norm = " in L2 norm" if params.get("norm") == "l2" else ""
    return budget_text(severity) + scaled + norm


def _plainly(value: object) -> str:
    if isinstance(value, float):
        return budget_text(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _listed(settings: Params, *first: str) -> str:
    said = ", ".join([*first, *(f"{key} {_plainly(entry)}" for key, entry in settings.items())])
    return f" ({said})" if said else ""


@cache
def _defaults(model: type[Threat], steps: int | None) -> dict[str, object]:
    """The default `step_size` follows from the `steps` that were chosen."""
    settings = model.model_construct(name="").settings()
    if "camera" in model.model_fields:
        settings["camera"] = None
    if steps and "step_size" in settings:
        settings["step_size"] = model.model_construct(name="", steps=steps).settings()["step_size"]
    return {key: entry for key, entry in settings.items() if key not in _SAID_ELSEWHERE}


def _phrase(params: Params, amount: str) -> str:
    name = str(params["attack"])
    defaults = _defaults(_model(name), params.get("steps"))
    chosen = {x: params[x] for x, entry in defaults.items() if params.get(x, entry) != entry}
    if (objective := params.get("objective")) not in (None, "worst"):
        chosen = {"objective": str(objective).rpartition(":")[2], **chosen}
    if params.get("kwargs"):
        chosen |= params["kwargs"]
    model = _model(name)
    drawn = " and ".join(x for x, key in model.DRAWN.items() if params.get(key or "") is None)
    how = [f"random {drawn}"] if drawn else []
    if params.get("aim") == "worst":
        amount, how = f"up to {amount}", [f"the worst {drawn or 'draws'} that a search found"]
    if params.get("aim") == "learned":
        amount, how = (
            f"up to {amount}",
            ["constant, or steered by a trained adversary"],
        )
    phrase = model.PHRASE.format_map(
        defaults | chosen | {"amount": amount, "name": name.rpartition(":")[2]}
    )
    return phrase.replace("up to up to", "up to") + _listed(chosen, *how)


def parts_after(params: Params) -> Iterator[Params]:
    """Yield the settings of each threat under `after`, with its `attack` and its `severity`."""
    for name, written in (params.get("after") or {}).items():
        own = {"attack": name} | (written if isinstance(written, dict) else {"severity": written})
        if "scale" in _model(name).model_fields:
            own.setdefault("scale", params.get("scale"))
        yield own


def highest_severity(params: Params) -> float:
    return max(params.get("budgets") or [params.get("budget") or 0])


def circumstance(params: Params, severity: float | None = None) -> str:
    """What was done to the victim, as a sentence begins."""
    severity = highest_severity(params) if severity is None else severity
    said = "undisturbed"
    if params.get("attack") and severity:
        chance = {"probability": percent(params.get("probability") or 0, 4)}
        when = _WHEN.get(params.get("temporal", ""), "").format_map({**params, **chance})
        parts = [*((part, part["severity"]) for part in parts_after(params)), (params, severity)]
        threats = [_phrase(part, severity_text(part, level)) for part, level in parts]
        said = f"{' and '.join(threats)} {when}".strip()
    return capitalised(said) + own_env(params)


def own_env(params: Params) -> str:
    return f", in its own env{_listed(params['env'])}" if params.get("env") else ""


def whence(towards: float, facing: float | None = None) -> str:
    """Say where a shove came from. `facing` is the robot's heading at that moment."""
    origin, way = round(towards + 180) % 360, f"(towards {round(towards) % 360} degrees)"
    if facing is not None:
        return f"from {_SIDES[round((origin - facing) / 45) % 8]} {way}"
    return f"from the world's {_QUARTERS[round(origin / 45) % 8]} side {way}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def score_name(params: Params) -> str:
    metric = str(params.get("score", params.get("metric", "return")))
    return "success rate" if metric == "success" else metric.rpartition(":")[2]
