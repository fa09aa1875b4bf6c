"""`aim: worst`: searches what a threat draws, and its severity, for the victim's weakest point.

The search, its audit and the verdict each have episodes of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

from robustgate.evaluation.scouting import Danger, Scout, Try, has_slope, mean_danger
from robustgate.stats.directions import mildest_by_direction
from robustgate.threats.base import AIM_EPISODES, Context, Draw
from robustgate.threats.goal import Lead
from robustgate.threats.model import ThreatModel

SEARCHED, AUDITED = (range(first, first + AIM_EPISODES) for first in (7_000_000, 8_000_000))
_GLANCE, _LOOK = 1.5, 3.0  # seconds after a blow, to explore and to confirm
_USUAL_STEPS, _MOST_STRETCH = 500, 4  # a longer episode has more moments to try
_MILDER = 1 / 3  # the share of a severity's axis that lies under the full severity
_FINALISTS = 3


class Aim(BaseModel):
    """What the search found. It is stored with the result."""

    levels: list[float]
    draws: dict[str, float | list[float]]
    tries: int
    failed: float
    """The share of the search's own episodes that it failed."""
    has_slope: bool
    steps: int
    step_seconds: float | None
    felled: dict[str, list[tuple[float, float]]] = {}
    """For each aimed part with a direction: the mildest that failed an episode, by direction."""

    def as_lead(self) -> Lead:
        draws = tuple(
            (key, tuple(x) if isinstance(x, list) else x) for key, x in self.draws.items()
        )
        return Lead(
            draws=draws, levels=tuple(self.levels), tries=self.tries, step_seconds=self.step_seconds
        )


class _Axes:
    """Maps the unit cube to the severities and the draws of a threat's aimed parts."""

    def __init__(self, threat: ThreatModel, context: Context) -> None:
        self._parts = threat.parts
        self._aimed = [place for place, (part, _) in enumerate(self._parts) if part.is_aimed]
        self._draws: dict[str, Draw] = {
            f"{part.short_name}.{name}": draw
            for part, _ in self._parts
            if part.is_aimed
            for name, draw in part.searched_draws(context).items()
        }
        wraps = [draw.wraps for draw in self._draws.values() for _ in range(draw.size or 1)]
        self.wraps = np.array([*wraps, *[False] * len(self._aimed)])
        self.drawn = len(wraps)
        self.at_random = Try([level for _, level in self._parts])
        self.undisturbed = Try([0 if part.is_aimed else level for part, level in self._parts])

    def at(self, point: np.ndarray) -> Try:
        draws, levels, first = {}, list(self.at_random.levels), 0
        for key, draw in self._draws.items():
            values = draw.low + (draw.high - draw.low) * point[first : first + (draw.size or 1)]
            draws[key], first = (
                values.tolist() if draw.size else float(values[0]),
                first + len(values),
            )
        for place, share in zip(self._aimed, point[first:], strict=True):
            if (tenths := math.ceil(max(9 * share / _MILDER, 1))) < 10:
                part, top = self._parts[place]
                levels[place] = min(part.rounded(top * tenths / 10, digits=3) or top, top)
        return Try(levels, draws)

    def point_of(self, lead: Lead) -> np.ndarray:
        """Return the point with these draws, at the full severities."""
        given = dict(lead.draws)
        shares = [
            (np.ravel(given[key]) - draw.low) / (draw.high - draw.low or 1)
            for key, draw in self._draws.items()
        ]
        return np.concatenate([*shares, np.ones(len(self._aimed))])


@dataclass
class _Candidate:
    point: np.ndarray
    dangers: list[Danger] = field(default_factory=list)

    @property
    def is_confirmed(self) -> bool:
        return len(self.dangers) > 1

    @property
    def mean(self) -> Danger:
        return mean_danger(self.dangers)


def search(
    threat: ThreatModel, context: Context, scouting: Callable[[Try], Scout], seed: int
) -> Aim:
    from robustgate.stats.climbing import Climb

    lead = threat.goal and threat.goal.lead
    if lead and lead.is_final:
        given = {**lead.model_dump(mode="json"), "draws": dict(lead.draws)}
        given["levels"][-1] = threat.budget
        return Aim(**given, failed=0, has_slope=False, steps=0)
    axes, candidates = _Axes(threat, context), list[_Candidate]()
    climb = Climb(axes.wraps, seed)
    with scouting(axes.undisturbed) as scout:

        def explore(points: np.ndarray) -> None:
            points = points[points[:, 0].argsort()]  # a moment comes first, and is played in order
            dangers = scout.play(list(map(axes.at, points)), _GLANCE)
            candidates.extend(map(_Candidate, points, ([danger] for danger in dangers)))

        def confirm(count: int) -> bool:
            """Play the best on all episodes. Return whether one fails nearly all of them."""
            for candidate in [x for x in _best_first(candidates) if not x.is_confirmed][:count]:
                candidate.dangers = scout.play([axes.at(candidate.point)] * AIM_EPISODES, _LOOK)
                if candidate.mean.failed >= 1 - 1 / AIM_EPISODES:
                    return True
            return False

        stretch = int(np.clip(round(scout.length / _USUAL_STEPS), 1, _MOST_STRETCH))
        first, later, rounds = 128 * stretch, 48, 4
        if axes.drawn == 1 and not scout.is_in_the_dark:
            first, later, rounds = 48, 16, 2
        if lead:
            start = axes.point_of(lead)[None]
            explore(np.concatenate([start, climb.near(start, later - 1)]))
        if not (any(x.mean.failed for x in candidates) and confirm(1)):
            explore(climb.spread(first))
            for _ in range(rounds):
                if confirm(1 + any(x.mean.failed == 1 and not x.is_confirmed for x in candidates)):
                    break
                points = climb.near(np.array([x.point for x in _best_first(candidates)]), later)
                if scout.is_in_the_dark and not any(x.mean.failed for x in candidates):
                    points[later // 2 :] = climb.spread(later // 2)
                explore(points)
            else:
                confirm(_FINALISTS)
    best = max((x for x in candidates if x.is_confirmed), key=lambda candidate: candidate.mean)
    found = axes.at(best.point)
    return Aim(
        levels=list(found.levels),
        draws=dict(found.draws),
        tries=len(candidates),
        failed=best.mean.failed,
        has_slope=has_slope([candidate.mean for candidate in candidates]),
        steps=scout.steps,
        step_seconds=scout.step_seconds,
        felled=_felled(threat, [axes.at(x.point) for x in candidates if x.mean.failed]),
    )


def _felled(threat: ThreatModel, tries: Sequence[Try]) -> dict[str, list[tuple[float, float]]]:
    return {
        part.short_name: mildest_by_direction((x.draws[key], x.levels[place]) for x in tries)
        for place, (part, _) in enumerate(threat.parts)
        if tries and isinstance(tries[0].draws.get(key := f"{part.short_name}.direction"), float)
    }


def _best_first(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.mean, reverse=True)


def weakness(
    threat: ThreatModel, context: Context, scouting: Callable[[Try], Scout], aim: Aim
) -> str | None:
    """Return why the search cannot stand for the worst case, if there is a sign of that."""
    cure = "Remove `aim` to judge random draws, or bound a signal that shows how near a failure is."
    if not aim.has_slope:
        return f"all {aim.tries} tries of its search went alike, so nothing steered it. {cure}"
    axes = _Axes(threat, context)
    with scouting(axes.undisturbed) as scout:
        tries = (Try(aim.levels, aim.draws), axes.at_random)
        aimed, drawn = (
            mean_danger(scout.play([attempt] * AIM_EPISODES, _LOOK)) for attempt in tries
        )
    if aimed <= drawn:
        return (
            "on fresh episodes, its aim did no more harm than random draws. If the task draws a "
            f"command, fix it under `env`, or search it with `fuzz`. {cure}"
        )
    return None
