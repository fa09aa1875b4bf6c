"""The growing samples at which a verdict is tried, and their shares of the error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from robustgate.checks.base import Finding
from robustgate.checks.details import EpisodeDetails
from robustgate.stats.decision import (
    Verdict,
    error_per_look,
)

if TYPE_CHECKING:
    pass


Judged = Finding[EpisodeDetails]


class Look(NamedTuple):
    """One of the episode counts at which a verdict is tried."""

    episodes: int
    error: float
    """The chance that one bound at this look is wrong. All looks share the file's error."""
    is_last: bool
    is_early: bool = False
    """Whether it comes before `episodes.min`. It can only fail, so it risks no false pass."""


def take_looks(
    counts: Sequence[int],
    confidence: float,
    threshold: float | None,
    attempt: Callable[[Look], tuple[Judged, bool]],
    gives_up: Callable[[Judged], bool] | None = None,
) -> Judged:
    """Call `attempt` at each count, until it says that its finding settles the check.

    With no threshold, this measures once, on the largest number of episodes. `gives_up` may end it
    at any look that is inconclusive, which can only forgo a verdict.
    """
    counts = counts[-1:] if threshold is None else counts
    error = error_per_look(confidence, len(counts))
    for episodes in counts:
        finding, is_settled = attempt(Look(episodes, error, episodes == counts[-1]))
        is_open = finding.verdict == Verdict.INCONCLUSIVE
        if is_settled or (is_open and gives_up and gives_up(finding)):
            break
    return finding
