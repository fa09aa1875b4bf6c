"""Where a `breaking_point` puts its levels.

Only scouting episodes have a say, and none of them is judged. The order of the levels is therefore
fixed before the first verdict, and placing them spends no error.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING

from robustgate.checks.closed_loop import AtOneBudget
from robustgate.checks.judge import judge
from robustgate.config.sampling import Episodes
from robustgate.core.errors import at
from robustgate.stats.decision import Verdict, decide, flawless_needed
from robustgate.threats.goal import Lead

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_PARTS, _PARTS_IF_COSTLY = 5, 2
_ROUND_NUMBERS = (*range(10, 20), *range(20, 50, 2), *range(50, 100, 5))
"""Of one decade. Each is within a tenth of the one before."""
_FINEST = 1e-3  # of the range's top
_MOST_RUNGS, _MOST_SEARCHES = 12, 7
_SEED_OFFSET, _FEWEST_SCOUTED = 20_000, 16
_GLANCE, SURE, PLAIN = 0.8, 0.95, 0.99  # the confidence of a scout


def rising(levels: Iterable[float | None]) -> list[float]:
    return sorted(set(filter(None, levels)))


def spread(
    low: float,
    high: float,
    required: float | None,
    rungs: Sequence[float],
    *,
    is_costly: bool,
) -> list[float]:
    """Return rungs evenly over a range, with both ends and the `required` level, and without 0."""
    parts = _PARTS_IF_COSTLY if is_costly else _PARTS
    step = (high - low) / parts
    given = rising([low, required, high])
    inner = [low + step * index for index in range(1, parts)]
    inner = [x for x in inner if required is None or abs(x - required) > step / 4]
    # Harm need not be monotone, so a pass should rest on more than the required level alone.
    if required and not (low or is_costly or any(each < required for each in inner)):
        inner.append(required / 2)
    nearest = (min(rungs, key=lambda rung: abs(rung - x), default=None) for x in inner)
    return rising([*given, *nearest])


def rungs_of(low: float, high: float, rounded: Callable[[float], float]) -> list[float]:
    """Return the round numbers inside a range, as levels that the threat can take."""
    low = max(low, _FINEST * high)
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)))
    numbers = (float(f"{digits}e{decade}") for decade in decades for digits in _ROUND_NUMBERS)
    return rising(level for level in map(rounded, numbers) if low < level < high)


@dataclass(frozen=True)
class Order:
    """The levels to judge."""

    upward: Sequence[float]
    """These are judged for as long as they are shown."""
    downward: Sequence[float] = ()
    """Unless one of those failed, these are then judged for as long as they fail."""
    starts: Mapping[float, Lead | None] = field(default_factory=dict)
    """Under `aim: worst`, the aim from which each upward level's search starts."""
    felling: Lead | None = None
    """The aim with which the downward levels strike. To refute a level needs no search."""


def scouting(
    holds: AtOneBudget, runner: Runner, confidence: float = _GLANCE, times: int = 1
) -> Callable[[AtOneBudget], Verdict]:
    """Return what says, from one look at other episodes, how a level is likely to fare.

    The look has so many `times` the fewest episodes that can tell anything.
    """
    sampling, threshold = runner.sampling, holds.threshold
    assert threshold is not None
    rate = holds.rate_to_rule_out(threshold, sampling) or 1
    flawless = flawless_needed(rate, 1 - _GLANCE) if 0 < rate < 1 else 0
    count = min(times * max(_FEWEST_SCOUTED, flawless), sampling.episodes.max)
    scout = runner.resampled(
        seed=sampling.seed + _SEED_OFFSET,
        episodes=Episodes(min=count, max=count),
        confidence=confidence,
        audit=False,
    )
    scout.failed = None  # the report lists only episodes that were judged

    def outlook(level: AtOneBudget) -> Verdict:
        with at(f"at the level {level.budget:.4g}"):
            found = judge(level, scout, has_controls=False)
        if found.verdict == Verdict.FAIL or found.interval is None:
            return Verdict.FAIL if found.verdict == Verdict.FAIL else Verdict.INCONCLUSIVE
        return decide(found.interval, holds.BOUND, threshold)

    return outlook


def _last_clear(levels: Sequence[float], outlook: Callable[[float], Verdict]) -> float:
    """Bisect for a level that looks clear while the next does not. Return 0 if there is none."""
    edge = bisect_left(levels, True, key=lambda level: outlook(level) != Verdict.PASS)
    return levels[edge - 1] if edge else 0.0


def around_the_break(
    coarse: Sequence[float],
    rungs: Sequence[float],
    required: float | None,
    outlook: Callable[[float], Verdict],
    plainly: Callable[[float], Verdict],
) -> Order:
    """Add to the `coarse` levels the rungs between the last clear one and the first broken one.

    The downward order starts at a level that `plainly` fails, since it ends at one that does not.
    """
    outlook, levels = cache(outlook), rising([*coarse, *rungs])
    broken = next((level for level in coarse if outlook(level) == Verdict.FAIL), coarse[-1])
    clear = max((x for x in coarse if x <= broken and outlook(x) == Verdict.PASS), default=0.0)
    if clear == broken:
        return Order(coarse)
    clear = _last_clear([x for x in levels if clear < x < broken], outlook) or clear
    above = [level for level in levels if clear < level <= broken]
    # Gallop, since the first broken level is often the very next one.
    ends = (end for end in (1, 3, 7) if end < len(above))
    above = above[: next((end for end in ends if outlook(above[end - 1]) == Verdict.FAIL), None)]
    doubtful = bisect_left(above[:-1], True, key=lambda level: outlook(level) == Verdict.FAIL)
    # So few episodes place a gradual break only roughly, so the ladder is longer at both ends.
    first, spare = levels.index(above[0]), min(2 * doubtful, 4)
    ladder = levels[max(first - 1 - spare, 0) : first + doubtful + max(spare, 1) + 1]
    ladder = ladder[:: math.ceil(len(ladder) / (_MOST_RUNGS + spare))]
    if required and required <= clear:
        ladder = [level for level in ladder if level > required]
    highest = max([*ladder, above[doubtful]])
    tops = rising([above[doubtful], highest, *(x for x in coarse if x > highest)])
    top = next((x for x in tops if plainly(x) == Verdict.FAIL), highest)
    upward = rising([*coarse, *ladder, top])
    return Order(upward, [x for x in reversed(upward) if x <= top])


def under_the_worst_aim(
    levels: Sequence[float],
    required: Sequence[float],
    search: Callable[[float, Lead | None], Lead],
    glance: Callable[[Lead, float], Verdict],
    look: Callable[[Lead, float], Verdict],
) -> Order:
    """Bisect with few searches, each of which covers all the severities under its level.

    An aim that does harm is carried down, with no search, to the level at which it stops doing so.
    The next search is made under that level, and starts from that aim.
    """
    glance, look = cache(glance), cache(look)
    cleared: dict[float, Lead | None] = {}
    harmful: list[tuple[float, Lead]] = []
    level = ceiling = levels[-1]
    start: Lead | None = None
    for _ in range(_MOST_SEARCHES):
        aim = search(level, start)
        struck = aim.levels[-1]
        if glance(aim, struck) == Verdict.PASS and look(aim, struck) == Verdict.PASS:
            cleared[level] = start
        else:
            under = [x for x in levels if x < struck]
            # Harm comes in bands, so the aim is followed down its own before the rest is bisected.
            ceiling, start = _last_clear_from_above(under, partial(glance, aim)), aim
            harmful.append((struck, aim))
            cleared = {x: lead for x, lead in cleared.items() if x <= ceiling}
        floor = max(cleared, default=0.0)
        if not (between := [x for x in levels if floor < x <= ceiling]):
            break
        owed = [x for x in required if x in between]
        level = owed[-1] if owed else next(x for x in between if 3 * x >= floor + 2 * between[-1])
    tries = (
        (aim, x)
        for struck, aim in reversed(harmful)
        for x in rising([*[x for x in levels if ceiling < x < struck][:3], struck])
    )
    felling, top = next((x for x in tries if look(*x) == Verdict.FAIL), (None, math.inf))
    upward = rising([max(cleared, default=0.0), *(x for x in required if x < top)])
    downward = rising([top, *(x for x in levels if ceiling < x < top)])[::-1] if felling else []
    upward = upward or ([] if felling else [level])
    return Order(upward, downward, {x: cleared.get(x, start) for x in upward}, felling)


def _last_clear_from_above(levels: Sequence[float], outlook: Callable[[float], Verdict]) -> float:
    """Step down in growing strides to a clear level, and bisect the last stride."""
    top, stride = len(levels), 1
    while top:
        index = max(top - stride, 0)
        if outlook(levels[index]) == Verdict.PASS:
            return _last_clear(levels[index + 1 : top], outlook) or levels[index]
        top, stride = index, 2 * stride
    return 0.0
