"""Whether two stored results measured the same thing, by the rules of `no_regression`."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from robustgate.checks.base import CHECKS, model_of
from robustgate.checks.baselines import changed_keys, task_setting
from robustgate.envs import ENVIRONMENTS
from robustgate.envs.traces import Trace
from robustgate.report.result import Result
from robustgate.threats import THREATS
from robustgate.threats.base import STEPS
from robustgate.threats.model import threats_of_kind
from robustgate.threats.schedules import Temporal
from robustgate.vlm.settings import VlmAttack

_THRESHOLDS = ("margin", "max_ir", "max_relative_ir", "min_sr")
_NOT_MEASURED = ("reason", "trust", "min", "max")
_WITHOUT_FLOOR = ("clean_return", "cvar", "success_rate", "violation_rate", "signal", "acpc_screen")
_LONGEST_VALUE = 60


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _with_defaults(value: Any, *models: type[BaseModel] | None) -> Any:
    """Fill in the keys that a later release added, so that they are no change.

    Releases have also written an empty setting both as a list and as a mapping.
    """
    if isinstance(value, list):
        return [_with_defaults(entry, *models) for entry in value]
    if not isinstance(value, dict) or not any(models):
        return value
    named = [CHECKS.get(str(value.get("check"))), THREATS.get(str(value.get("name")))]
    filled = dict(value)
    for model in filter(None, [*models, *named]):
        for key, field in model.model_fields.items():
            if key not in filled and not field.is_required():
                default = field.get_default(call_default_factory=True)
                if isinstance(default, BaseModel):
                    default = default.model_dump(mode="json")
                filled[key] = to_jsonable_python(default, fallback=str)
            if key in filled:
                filled[key] = _with_defaults(filled[key], *_models_in(field.annotation))
    return {key: {} if entry == [] else entry for key, entry in filled.items()}


def _inner_check(result: Result) -> str:
    holds = result.params.get("holds") or {}
    compared = result.params.get("metric") if result.check == "no_regression" else None
    return str(holds.get("check") or compared or result.check)


def requirement_of(result: Result) -> dict[str, Any]:
    """Return the settings that decide what the figure is. A threshold is not among them."""
    params = dict(result.params)
    attack = VlmAttack if "scenes" in params else THREATS.get(str(params.get("attack")))
    models = [model_of(result.check, params), attack]
    if result.check == "no_regression":
        models.append(CHECKS.get(params["metric"]))
    params = _with_defaults(params, *models, Temporal if "temporal" in params else None)
    if result.check == "fuzz" and params["holds"]:  # under `breaking_point` it defines the figure
        params["holds"] = {x: y for x, y in params["holds"].items() if x not in _NOT_MEASURED}
    if params.get("baseline"):  # each release's file has the same name, so its folder counts
        params["baseline"] = params["baseline"].replace("\\", "/").split("/")[-2:]
    left_out = (*_THRESHOLDS, *_NOT_MEASURED)
    return {key: value for key, value in params.items() if key not in left_out} | {
        "check": result.check,
        # Which keys are given chooses the quantity that is reported, or its side.
        "threshold": [key for key, _ in thresholds_of(result).items() if key != "min_sr"],
    }


def thresholds_of(result: Result) -> dict[str, float]:
    own = {key: result.params.get(key) for key in _THRESHOLDS}
    bounds = own if any(own.values()) else {"min": result.min, "max": result.max}
    return {key: value for key, value in bounds.items() if value is not None}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    def said(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        if value in (None, {}):
            return "unset"
        text = value if isinstance(value, str) else json.dumps(value)
        return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."

    for key, before, after in changed_keys(old, new):
        yield f"{key} went from {said(before)} to {said(after)}"


def requirement_changes(old: Result, new: Result) -> list[str]:
    is_fault = new.params.get("attack") in threats_of_kind("fault", "corruption")
    words = {"attack": "fault", "budget": "severity", "budgets": "severities"} if is_fault else {}
    before, after = (
        {words.get(key, key): value for key, value in requirement_of(result).items()}
        for result in (old, new)
    )
    changes = list(_changes(before, after))
    codes = {result.provenance.get("own_functions") for result in (old, new)}
    if not changes and len(codes - {None}) > 1:
        changes.append("the code of your own attack, defense or metric differs")
    if not changes and old.episodes == new.episodes and _baseline_moved(old, new):
        changes.append("the baseline has another score")
    return changes


def _baseline_moved(old: Result, new: Result) -> bool:
    before, after = (x.details.get("baseline") for x in (old, new))
    if new.check != "no_regression" or before is None or after is None:
        return False
    return not math.isclose(before, after, rel_tol=1e-3, abs_tol=1e-6)


def _task_of(result: Result, is_robot: bool) -> dict[str, Any]:
    """Another seed is another sample of the same task, which the intervals allow for."""
    given = result.provenance
    env = given["robot"]["task"] if is_robot else given.get("victim", {}).get("env")
    if not env:
        return {}
    kind = ENVIRONMENTS.get(env["id"].partition("/")[0], ENVIRONMENTS["gymnasium"])
    floor = None if _inner_check(result) in _WITHOUT_FLOOR else given.get("floor")
    return task_setting(_with_defaults(env, kind), 0, floor)


def task_changes(old: Result, new: Result) -> list[str]:
    robots = [result.provenance.get("robot") for result in (old, new)]
    changes = list(_changes(_task_of(old, all(robots)), _task_of(new, all(robots))))
    if all(robots):
        changes += _controller_changes(new, *robots)
    if changes or not (has_fingerprint(old) and has_fingerprint(new)):
        return changes
    before, after = (result.provenance["fingerprint"] for result in (old, new))
    is_same_code = before["task_code"] == after["task_code"]
    if not is_same_code and not all(robots):  # a robot's only code is that of its observations
        return ["the code of the environment differs"]
    is_observed = is_same_code and before["features"] == after["features"]
    for one, other in _same_actions(old, new):
        how = one.departure_from(other, observed=is_observed)
        if not how and is_observed and before["machine"] == after["machine"]:
            how = one.drift_from(other)
        if how:
            return [f"with the same seed and actions, {how}"]
    return []


def _controller_changes(result: Result, old: Any, new: Any) -> Iterator[str]:
    """Yield the changes to a robot's controller that give the requirement another meaning."""
    params, threat = result.params, THREATS.get(str(result.params.get("attack")))
    names = json.dumps(params)
    goes_by_steps = (
        _inner_check(result) not in ("violation_rate", "signal")
        or params.get("temporal", "full") != "full"
        or params.get("after")
        or params.get("corruptions")
        or (threat and threat.UNIT == STEPS)
    )
    matters = {"control_dt": goes_by_steps, "action_scale": '"action_noise"' in names}
    sides = [robot["controller"] | {"control_dt": robot["control_dt"]} for robot in (old, new)]
    yield from _changes(*({key: side[key] for key in matters if matters[key]} for side in sides))
    scale, mask = params.get("scale"), params.get("mask") or ()
    by_place = (scale and not isinstance(scale, dict)) or any(isinstance(x, int) for x in mask)
    if by_place and (old["terms"], old["joints"]) != (new["terms"], new["joints"]):
        yield "the attack goes by features, and the robot observes other features"
    if keys := [key for key, _, _ in changed_keys(old.get("unused", {}), new.get("unused", {}))]:
        yield f"the deploy configs differ in {', '.join(keys)}, which the gate does not model"


def has_fingerprint(result: Result) -> bool:
    return "fingerprint" in result.provenance


def _same_actions(old: Result, new: Result) -> Iterator[tuple[Trace, Trace]]:
    """Yield pairs of stored episodes, for as long as both took the same actions from one seed.

    Each fingerprint has episodes of random actions, which do not depend on the checkpoint.
    """
    robots = [result.provenance.get("robot") or {} for result in (old, new)]
    if all(robots) and any(changed_keys(*(robot["controller"] for robot in robots))):
        return  # the same actions mean something else
    before, after = (
        list(map(Trace.from_dict, x.provenance["fingerprint"]["canary"])) for x in (old, new)
    )
    for one in before:
        for other in (trace for trace in after if trace.seed == one.seed):
            steps = min(len(one.actions), len(other.actions))
            if np.array_equal(one.actions[:steps], other.actions[:steps]):
                is_whole = one.ending and other.ending
                yield (one, other) if is_whole else (_begun(one, steps), _begun(other, steps))


def _begun(trace: Trace, steps: int) -> Trace:
    return replace(trace, signals=trace.signals[:steps], ending="", flags={})


def doubt(old: Result, new: Result) -> str:
    """Say why two results with no known difference may still be unlike, if they may."""
    if not (has_fingerprint(old) and has_fingerprint(new)):
        return "a result records only the task's settings, and not its code or behaviour"
    if _baseline_moved(old, new):
        return "the baseline has another score, on another number of episodes"
    before, after = (
        {key: digest for key, digest in x.provenance["sha256"].items() if key.startswith("data[")}
        for x in (old, new)
    )
    if any(changed_keys(before, after)):
        return "the files under data differ"
    robots = [result.provenance.get("robot") for result in (old, new)]
    is_same_simulator = all(robots) and not any(changed_keys(*(x["software"] for x in robots if x)))
    if not is_same_simulator and not any(_same_actions(old, new)):
        return "no stored episode has the same actions in both runs"
    return ""
