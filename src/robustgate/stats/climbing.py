"""A search for the highest point of a rugged, noisy function on the unit cube, in large batches."""

import numpy as np
from scipy.stats import qmc

_FINEST, _COARSEST = 0.002, 0.2  # steps, as shares of a side
_PARENTS, _FRESH = 8, 0.125
_MOST_SOBOL_AXES = 64


class Climb:
    """It spreads points evenly at first, and then steps away from the best ones at all scales.

    Only the order of the values matters, so they may be in any unit.
    """

    def __init__(self, wraps: np.ndarray, seed: int) -> None:
        """`wraps` says for each axis whether its two ends meet, as those of an angle do."""
        self._wraps, self._draws = wraps, np.random.default_rng(seed)

    def spread(self, count: int) -> np.ndarray:
        if (axes := len(self._wraps)) > _MOST_SOBOL_AXES:
            return self._draws.uniform(size=(count, axes))
        sobol = qmc.Sobol(axes, seed=self._draws)
        return sobol.random_base2((count - 1).bit_length())[:count]

    def near(self, best_first: np.ndarray, count: int) -> np.ndarray:
        """Return points near the first few of these, and a few from anywhere."""
        parents, draws = best_first[:_PARENTS], self._draws
        weights = 1 / np.arange(1, len(parents) + 1)
        points = parents[draws.choice(len(parents), count, p=weights / weights.sum())]
        sizes = np.exp(draws.uniform(np.log(_FINEST), np.log(_COARSEST), points.shape))
        points = points + sizes * draws.normal(size=points.shape)
        points = np.where(self._wraps, points % 1, points.clip(0, 1))
        fresh = int(_FRESH * count)
        points[:fresh] = draws.uniform(size=(fresh, len(self._wraps)))
        return points


def on_few_levels(values: np.ndarray, count: int) -> np.ndarray:
    """Move each value to the nearest of at most `count`, which lie closest where most values do."""
    levels = np.quantile(values, np.linspace(0, 1, count), method="nearest")
    return levels[np.abs(values[:, None] - levels).argmin(1)]
