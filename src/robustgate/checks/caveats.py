"""What a verdict rests on: the worst episode that is assumed, and how many episodes differ."""

import math
from collections.abc import Sequence
from dataclasses import replace

from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import left_alone
from robustgate.checks.plan import Obstacle, Reading
from robustgate.core.output import OWED
from robustgate.stats.decision import Verdict
from robustgate.stats.influence import Influence
from robustgate.stats.intervals import Interval


def unknown_worst(evidence: Evidence) -> Obstacle | None:
    """A bound on a mean holds only if no unseen episode can be worse than it assumes."""
    if evidence.knows_worst:
        return None
    key = "worst_return" if evidence.metric == "return" else "worst_metric"
    return Obstacle(
        Verdict.INCONCLUSIVE,
        "a mean cannot pass until the thresholds say how bad one episode can be, since a rare "
        f"catastrophe may be in no sample. Add the line `{key}: {math.floor(evidence.worst)}`, "
        "with a lower number if the task allows a worse episode.",
    )


def refuted_worst_return(evidence: Evidence) -> list[str]:
    declared = evidence.sampling.worst_return
    if evidence.metric != "return" or declared is None or evidence.lowest_seen >= declared:
        return []
    return [
        f"{OWED}an episode returned {evidence.lowest_seen:.4g}, below the declared `worst_return` "
        f"of {declared:g}, so the bound uses that return instead. Worse ones may exist: lower it."
    ]


def of_any_pass(evidence: Evidence) -> list[str]:
    unaudited = f"{OWED}the attacks were not audited. Run once without `audit: false`."
    return ["" if evidence.sampling.audit else unaudited, left_alone(evidence.records)]


def of_a_mean(evidence: Evidence, episodes: int) -> str:
    """`episodes` are those that differ."""
    rarest = 1 - (1 - evidence.sampling.confidence) ** (1 / episodes)
    return (
        f"{episodes} episodes could have missed a failure that comes once in {1 / rarest:.0f} "
        "episodes or less often. The intervals allow for that, but assume that no episode "
        f"can score below {evidence.worst:.4g}."
    )


EXACT = (
    "the task is declared deterministic, so this verdict is exact for its one episode, and says "
    "nothing of any other start."
)
ONE_START = (
    "the task is declared deterministic, so the bound is over the random draws of the victim, the "
    "threat or the floor alone, and says nothing of any other start."
)


def failed_early(episodes: int) -> str:
    return (
        f"the failure was clear after {episodes} episodes, so no more were played. For a closer "
        "figure, set `episodes` to one number."
    )


def not_measured(objectives: Sequence[str]) -> str:
    return (
        "this failure ended the check, and these were not measured, though they may do more harm: "
        f"{', '.join(objectives)}."
    )


def one_episode(env_id: str, episodes: int) -> Obstacle:
    return Obstacle(
        Verdict.UNRELIABLE,
        f"all {episodes} episodes of {env_id} are the same episode, which bounds nothing. If it "
        "ignores its seed, have `reset` call `super().reset(seed=seed)` and draw from "
        "`self.np_random`. If the task really has one start, declare `deterministic: true` under "
        "`env:` in the victim's YAML.",
    )


def few_episodes(env_id: str, distinct: int, episodes: int) -> str:
    return (
        f"only {distinct} of {episodes} episodes of {env_id} differ, and a repeat counts once. If "
        "it should have more starts, check how `reset` uses its seed."
    )


def hull(whole: Interval, distinct: Interval) -> Interval:
    """Dropping repeats alone would flatter a victim whose failures are the episodes that repeat."""
    return Interval(whole.value, min(whole.low, distinct.low), max(whole.high, distinct.high))


def counted_once(whole: Reading, distinct: Reading) -> Reading:
    if whole.interval is None or distinct.interval is None:
        return distinct if whole.interval else whole
    obstacle = whole.obstacle or distinct.obstacle
    return replace(whole, interval=hull(whole.interval, distinct.interval), obstacle=obstacle)


def made_exact(reading: Reading) -> Reading:
    if reading.interval is None or reading.influence is None:
        return reading
    value, values = reading.interval.value, reading.influence.values
    least = reading.second.value if reading.second else value
    return replace(
        reading,
        interval=Interval(value, min(value, least), value),
        influence=Influence(values, float(values[0]), float(values[0])),
        second=reading.second and Interval(least, least, least),
    )
