"""Reads success and violation off episode records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import SerializerFunctionWrapHandler, StrictBool, model_serializer, model_validator

from robustgate.config.base import KeyFault, Number, Spec, one_of
from robustgate.core.errors import GateError, blame, unknown
from robustgate.core.imports import import_object
from robustgate.core.registry import canonical
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.settings import SuccessRule

if TYPE_CHECKING:
    from robustgate.envs.simulator import Simulator

_SUCCESS_FLAGS = ("success", "is_success")
_RULES = "{info: FLAG}, {reward_below: X} or {signal: NAME, above: X}"
_OF_SIGNALS = ("signal", "over", "above", "below")

Over = Annotated[str, one_of("summary", ("max", "min", "mean", "rms", "last"))]


class ViolationRule(Spec):
    """An episode violates the rule if any of the named things happens in it."""

    terminated: StrictBool = False
    info: str | None = None
    reward_below: Number | None = None
    signal: str | None = None
    over: Over | None = None
    """By default, any step counts."""
    above: Number | None = None
    below: Number | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        if isinstance(data, Mapping):
            # A fall can end the episode just before the signal would have crossed its limit.
            return {"terminated": True, **data} if data.get("signal") else data
        if canonical(data) in ("terminated", "termination"):
            return {"terminated": True}
        raise ValueError(f"{unknown('rule', data, ['terminated'])} Or write {_RULES}")

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        has_limit = (self.above, self.below) != (None, None)
        if (self.signal is not None) != has_limit or (self.over and not has_limit):
            raise KeyFault("signal", "a signal's name goes with a limit, `above` or `below`")
        if not (self.terminated or has_limit) and self.info is None and self.reward_below is None:
            raise ValueError(f"name a rule: terminated, {_RULES}")
        return self

    @model_serializer(mode="wrap")
    def _as_stored_before(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Stored results are matched by their settings, which may lack the keys of signals."""
        return {x: each for x, each in dump(self).items() if self.signal or x not in _OF_SIGNALS}


def _reported(records: Sequence[EpisodeStats]) -> set[str]:
    return {flag for record in records for flag in (*record.flags_ever, *record.flags_odd)}


def _require_readable(flag: str, records: Sequence[EpisodeStats], counts: bool) -> None:
    """With `counts`, any number but 0 raises the flag. Guessing at the rest could hide a crash."""
    for odd in (record.flags_odd.get(flag) for record in records):
        if isinstance(odd, str) or (odd is not None and not counts):
            raise GateError(f"info['{flag}'] must be true or false, and the environment gave {odd}")


def success_flag(rule: SuccessRule, records: Sequence[EpisodeStats]) -> str | None:
    """The `info` key that tells success, or None if the return does."""
    if rule.min_return is not None:
        return None
    reported = _reported(records)
    for flag in [rule.info] if rule.info else _SUCCESS_FLAGS:
        if flag in reported:
            _require_readable(flag, records, counts=False)
            return flag
    missing = unknown("flag", rule.info or "success", reported)
    raise GateError(
        f"the environment never reported success: {missing} "
        "In the victim's env, set `success: {info: FLAG}` or `success: {min_return: X}`."
    )


def successes(rule: SuccessRule, flag: str | None, records: Sequence[EpisodeStats]) -> np.ndarray:
    if flag is None:
        return np.array([record.total_reward for record in records]) >= (rule.min_return or 0.0)
    flags = [each.flags_ever if rule.when == "any" else each.flags_last for each in records]
    return np.array([each.get(flag, False) for each in flags])


def summaries(signal: str, over: str, records: Sequence[EpisodeStats]) -> np.ndarray:
    """One number an episode. A gap could hide the very value that breaks a limit."""
    for record in records:
        if isinstance(odd := record.flags_odd.get(signal), str):
            raise GateError(f"the signal {signal} must be a number, and the environment gave {odd}")
        if signal not in record.signals:
            reported = {name for each in records for name in each.signals}
            raise GateError(
                f"the episode with the seed {record.seed} never reported the signal {signal}"
                if signal in reported
                else f"{unknown('signal', signal, reported)} It must be a number in `info`."
            )
    values = np.array([record.summary(signal, over) for record in records])
    if np.isnan(values).any():
        raise GateError(f"the signal {signal} was infinite both ways, so it has no {over}")
    return values


def require_breakable(rule: ViolationRule, simulator: Simulator) -> None:
    """Refuse a limit that the simulator is known never to pass."""
    if rule.signal is None or rule.above is None:
        return
    if rule.above >= (most := simulator.signal_ceilings.get(rule.signal, np.inf)):
        raise GateError(
            f"{rule.signal} never exceeds {most:g}, so nothing could break a limit of "
            f"{rule.above:g}. Lower it."
        )
    signal, level = simulator.ending_signal or (None, np.inf)
    if rule.signal == signal and rule.above >= level and not rule.terminated:
        raise GateError(
            f"an episode ends when {signal} passes {level:g}, before it could break a limit of "
            f"{rule.above:g}. Lower the limit, or let an episode that terminates count against it."
        )


def _breaks_limit(rule: ViolationRule, record: EpisodeStats) -> bool:
    if rule.signal is None or rule.signal not in record.signals:
        return False
    highest, lowest = (record.summary(rule.signal, rule.over or x) for x in ("max", "min"))
    return (rule.above is not None and highest > rule.above) or (
        rule.below is not None and lowest < rule.below
    )


def violations(rule: ViolationRule, records: Sequence[EpisodeStats]) -> np.ndarray:
    if rule.info is not None and rule.info not in (reported := _reported(records)):
        # A misspelt flag is never raised, which would read as a perfect record.
        raise GateError(
            f"violation: {unknown('info flag', rule.info, reported)} "
            "The environment must report it, as true or false, in `info`."
        )
    if rule.info is not None:
        _require_readable(rule.info, records, counts=True)
    if rule.signal is not None:
        summaries(rule.signal, rule.over or "max", records)
    return np.array([is_violation(rule, record) for record in records])


def is_violation(rule: ViolationRule, record: EpisodeStats) -> bool:
    return (
        (rule.terminated and record.terminated)
        or (rule.info is not None and record.flags_ever.get(rule.info, False))
        or (rule.reward_below is not None and record.lowest_reward < rule.reward_below)
        or _breaks_limit(rule, record)
    )


def is_success(rule: SuccessRule, record: EpisodeStats) -> bool:
    """Of one episode, whose flag may not have been reported yet."""
    if rule.min_return is not None:
        return record.total_reward >= rule.min_return
    flags = record.flags_ever if rule.when == "any" else record.flags_last
    return next(
        (flags[x] for x in ([rule.info] if rule.info else _SUCCESS_FLAGS) if x in flags), False
    )


def own_metric(name: str, records: Sequence[EpisodeStats]) -> np.ndarray:
    function, culprit = import_object(name), f"the metric {name.rpartition(':')[2]}"
    with blame(f"{culprit} crashed"):
        scores = np.array([float(function(record)) for record in records])
    if not np.isfinite(scores).all():
        raise GateError(f"{culprit} gave NaN or infinity")
    return scores
