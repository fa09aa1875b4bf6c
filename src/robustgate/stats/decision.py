"""From an interval to a verdict, over several looks at a growing sample."""

import math
from enum import StrEnum

from robustgate.stats.intervals import Interval


class Verdict(StrEnum):
    """Gravest first. Only `PASS` is green."""

    FAIL = "fail"
    ERROR = "error"
    UNRELIABLE = "unreliable"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


def error_per_look(confidence: float, looks: int) -> float:
    """Every look is a chance to pass wrongly, so they share the allowed error."""
    return (1 - confidence) / looks


def error_of_early_look(confidence: float) -> float:
    """It can only fail, and takes about what the other looks leave unused by their overlap."""
    return (1 - confidence) / 5


def decide(interval: Interval, bound: str, threshold: float) -> Verdict:
    sign = 1 if bound == "min" else -1
    margins = [sign * (edge - threshold) for edge in (interval.low, interval.high)]
    if all(margin >= 0 for margin in margins):
        return Verdict.PASS
    return Verdict.FAIL if all(margin < 0 for margin in margins) else Verdict.INCONCLUSIVE


def episodes_needed(interval: Interval, threshold: float, episodes: int) -> int | None:
    """Roughly how many episodes would decide, if the estimate stayed where it is."""
    edge = interval.low if interval.value > threshold else interval.high
    margin, width = abs(interval.value - threshold), abs(interval.value - edge)
    if margin < 1e-3 * width or not margin or not math.isfinite(width):
        return None
    return max(math.ceil(episodes * (width / margin) ** 2), episodes + 1)


def flawless_needed(rate: float, error: float) -> int:
    """With no bad episode in n, a rate r is ruled out once (1 - r)^n is below the error."""
    return math.ceil(math.log(error) / math.log1p(-rate) - 1e-9)
