"""Measures a trusted checkpoint, and proposes thresholds that it will pass on other seeds."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import yaml

from robustgate.checks.closed_loop import closed_loop_checks
from robustgate.checks.judge import measure
from robustgate.config.base import parse_number
from robustgate.core.errors import GateError
from robustgate.envs.outcomes import success_flag
from robustgate.evaluation.records import CLEAN, RANDOM
from robustgate.evaluation.runner import Runner
from robustgate.stats.curves import trapezoid_weights
from robustgate.stats.intervals import clear_sign

# At four times the episodes the bound's reach halves, and the two estimates differ by up to about
# 1.15 reaches (2.3 standard errors). The rest is slack.
_CAP, _MARGIN = 4, 1.75
_LOOKS = 3
_PIXEL_BUDGETS = [[f"{level}/255" for level in each] for each in ([2, 4, 8], [1, 2], [1])]
_VECTOR_BUDGETS = [[top / 4, top / 2, top] for top in (0.1, 0.02, 0.004)]
_LEAST_LEAD_OVER_COLLAPSE = 0.15
_FOR_OTHER_TRAININGS, _UNCALIBRATED_MIN = 0.1, 0.6


@dataclass(frozen=True)
class Proposal:
    requirement: dict[str, Any] | None
    comment: str
    seconds: float = 0.0
    measured: float = -math.inf


def _rounded_down(value: float, scale: float) -> float:
    digits = 1 - math.floor(math.log10(max(scale, 1e-9)))
    return round(math.floor(value * 10**digits) / 10**digits, max(digits, 0))


def _propose(
    runner: Runner, settings: dict[str, Any], least: float = -math.inf, slack: float = 0.0
) -> Proposal:
    started, episodes = time.process_time(), runner.sampling.episodes.max
    finding = measure(closed_loop_checks()[settings["check"]](**settings), runner, episodes)
    seconds, interval = time.process_time() - started, finding.interval
    if finding.obstructed or interval is None:
        raise GateError(f"cannot calibrate {settings['check']}: {finding.notes[0]}")
    reach = interval.value - interval.low
    threshold = _rounded_down(interval.value - _MARGIN * reach - slack, reach + slack)
    comment = f"Measured {interval.value:.4g}, with a lower bound of {interval.low:.4g}."
    if threshold <= least:
        return Proposal(None, f"No {settings['check']}: {comment} That is too low to hold it to.")
    check = closed_loop_checks()[settings["check"]](**settings, min=threshold)
    if (held := measure(check, runner, episodes, threshold)).obstructed:
        return Proposal(
            None, f"No {settings['check']}: with a `min` of {threshold:g}, {held.notes[0]}"
        )
    return Proposal({**settings, "min": threshold}, comment, seconds, interval.value)


def _robustness(runner: Runner) -> Proposal:
    """Under the stronger attack, at the largest budgets that leave enough to hold it to."""
    has_pixels = bool(runner.shipped.sensors.images)
    names = ("persistent", "pgd") if runner.shipped.has_gradients else ("pgd",)
    attacks = [name if has_pixels else {"name": name, "scale": "std"} for name in names]
    ladder: list[Any] = _PIXEL_BUDGETS if has_pixels else _VECTOR_BUDGETS
    for budgets in ladder:
        collapse = trapezoid_weights((0, *map(parse_number, budgets)))[0]
        proposals = []
        for attack in attacks:
            settings = {"check": "nauc", "attack": attack, "budgets": [0, *budgets]}
            proposal = _propose(runner, settings, collapse + _LEAST_LEAD_OVER_COLLAPSE)
            if not proposal.requirement:
                break
            proposals.append(proposal)
        else:
            return min(proposals, key=lambda candidate: candidate.measured)
    raise GateError(
        f"the victim is too fragile to calibrate. At budgets {budgets}: {proposal.comment}"
    )


def _proposals(runner: Runner) -> Iterator[Proposal]:
    yield _propose(runner, {"check": "clean_return"})
    clean = runner.records([CLEAN], runner.sampling.episodes.max)[CLEAN]
    try:
        success_flag(runner.loaded.spec.env.success, clean)
    except GateError:
        pass  # the task has no notion of success
    else:
        yield _propose(runner, {"check": "success_rate"}, least=0)
    yield _robustness(runner)


def sampling_for(runner: Runner) -> dict[str, Any]:
    """A floor and a worst return that suit the victim's returns."""
    records = runner.records([CLEAN, RANDOM], runner.sampling.episodes.max)
    clean, random = (np.array([row.total_reward for row in rows]) for rows in records.values())
    return sampling_from(clean, random, runner.sampling.worst_return)


def sampling_from(clean: np.ndarray, random: np.ndarray, known: float | None) -> dict[str, Any]:
    """`known` is the task's worst return, if its simulator knows one."""
    is_positive = clear_sign(clean, 0.01) > 0 and random.mean() < 0.5 * clean.mean()
    lowest, spread = min(clean.min(), random.min()), abs(clean.mean() - random.mean())
    worst = _rounded_down(min(lowest, 0) if is_positive else lowest, spread)
    return {
        "floor": 0 if is_positive else "random",
        "worst_return": worst if known is None else known,
    }


def _for_release(runner: Runner, greedy: dict[str, Any]) -> Proposal:
    """At the least budget of the quick gate's curve, or else a quarter: each takes a training."""
    has_pixels, least = bool(runner.shipped.sensors.images), greedy["budgets"][1]
    attack = "auto" if has_pixels else {"name": "auto", "scale": "std"}
    for budget in dict.fromkeys([least, "1/255" if has_pixels else least / 4]):
        settings = {"check": "retention", "attack": attack, "budget": budget}
        try:
            proposal = _propose(runner, settings, _LEAST_LEAD_OVER_COLLAPSE, _FOR_OTHER_TRAININGS)
        except GateError as error:
            proposal = Proposal(None, " ".join(str(error).split()))
            break
        if proposal.requirement:
            return proposal
    comment = f"Not calibrated, and this checkpoint will not pass it. {proposal.comment}"
    return Proposal({**settings, "min": _UNCALIBRATED_MIN}, comment, proposal.seconds)


@dataclass(frozen=True)
class Calibration:
    runner: Runner
    proposals: tuple[Proposal, ...]
    survey_seconds: float

    @classmethod
    def of(cls, runner: Runner) -> Self:
        started, sampling = time.process_time(), sampling_for(runner)
        seconds = time.process_time() - started
        runner = runner.resampled(**sampling, confidence=1 - 0.05 / _LOOKS)
        return cls(runner, tuple(_proposals(runner)), seconds)

    @property
    def seconds(self) -> float:
        """The CPU-seconds that its gate usually takes."""
        return self.survey_seconds + sum(each.seconds for each in self.proposals)

    def for_release(self) -> Self:
        """With `auto` in place of the greedy attack."""
        *clean, greedy = self.proposals
        assert greedy.requirement is not None
        return replace(self, proposals=(*clean, _for_release(self.runner, greedy.requirement)))


def calibrated_file(calibration: Calibration, victim: str) -> str:
    sampling, seconds = calibration.runner.sampling, calibration.seconds
    episodes = sampling.episodes.max
    floor = sampling.floor if sampling.floor == "random" else f"{sampling.floor:g}"
    lines = [
        f"# Calibrated on {episodes} episodes. Each `min` leaves room for other seeds, and records",
        "# what this checkpoint does: raise it, or the budgets, to what your application needs.",
        f"# The gate takes about {seconds:.0f} CPU-seconds; a close call, {_CAP} times that.",
        yaml.safe_dump({"victim": victim}, allow_unicode=True, width=math.inf).strip(),
        f"episodes: {{min: {episodes}, max: {_CAP * episodes}}}",
        f"floor: {floor}  # the return that counts as total failure",
        f"worst_return: {sampling.worst_return:g}  # lower it if an episode can be worse",
        "requirements:",
    ]
    for proposal in calibration.proposals:
        lines.append(f"  # {proposal.comment}")
        if proposal.requirement:
            flow = yaml.safe_dump(
                proposal.requirement, default_flow_style=True, sort_keys=False, width=math.inf
            )
            lines.append(f"  - {flow.strip()}")
    return "\n".join(lines) + "\n"
