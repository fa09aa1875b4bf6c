"""A metric as the mean of one number an episode, so that any two can be compared in pairs."""

from dataclasses import dataclass

import numpy as np

from robustgate.stats.dirichlet import chance_not_positive
from robustgate.stats.intervals import Interval, Linear, Paired, mean_interval, quantile_interval


@dataclass(frozen=True)
class Influence:
    values: np.ndarray
    lowest: float
    """That of the imaginary episode at each extreme."""
    highest: float

    @classmethod
    def of_mean(cls, sample: Paired, form: Linear) -> "Influence":
        return cls(form.each(sample), form.least(sample), -(-form).least(sample))

    @classmethod
    def of_ratio(cls, sample: Paired, numerator: Linear, denominator: Linear) -> "Influence":
        """Linearised at the estimate: the delta method."""
        size = denominator.mean(sample)
        ratio = numerator.mean(sample) / size
        excess = numerator.minus(ratio, denominator)
        return cls.of_mean(sample, Linear(excess.weights / size, ratio + excess.constant / size))

    @classmethod
    def of_cvar(cls, returns: np.ndarray, alpha: float, worst: float) -> "Influence":
        pivot = np.quantile(returns, alpha, method="inverted_cdf")
        values = pivot - np.maximum(pivot - np.append(returns, worst), 0) / alpha
        return cls(values[:-1], float(values[-1]), float(pivot))

    def is_clearly_under(self, limit: float, error: float) -> bool:
        """Even with an imaginary episode as far above the limit as any lies from it.

        A few episodes say little of how high a score can be, so the highest seen will not do.
        """
        gaps = limit - self.values
        return chance_not_positive(np.append(gaps, -np.abs(gaps).max())) <= error

    def __neg__(self) -> "Influence":
        return Influence(-self.values, -self.highest, -self.lowest)


def improvement(candidate: Influence, baseline: Influence, error: float) -> Interval:
    """In the imaginary episode one of the two is at its worst, and the other at its best seen."""
    ours, theirs = candidate.values, baseline.values[: len(candidate.values)]
    differences = ours - theirs
    worst = min(candidate.lowest - theirs.max(), differences.min())
    best = max(ours.max() - baseline.lowest, differences.max())
    sample = Paired(differences[:, None], np.array([worst]), np.array([best]))
    return mean_interval(sample, Linear(np.ones(1)), error)


def low_quantile(side: Influence, share: float, error: float) -> Interval:
    """Of the value that this share of episodes reach or exceed."""
    bounds = quantile_interval(-side.values, share, error)
    return Interval(-bounds.value, max(-bounds.high, side.lowest), min(-bounds.low, side.highest))


def quantile_improvement(
    share: float, candidate: Influence, baseline: Influence, error: float
) -> Interval:
    """Each bound takes one order statistic of either side, so it holds however they are paired."""
    ours, theirs = (low_quantile(side, share, error / 2) for side in (candidate, baseline))
    return Interval(ours.value - theirs.value, ours.low - theirs.high, ours.high - theirs.low)
