"""What a verdict rests on, in words."""

import math

from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import left_alone
from robustgate.checks.plan import Obstacle
from robustgate.core.output import OWED
from robustgate.stats.decision import Verdict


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
