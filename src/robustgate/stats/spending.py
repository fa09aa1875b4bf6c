"""The error that each look may spend, where the verdict rests on a count of episodes.

Later looks hold the episodes of earlier ones, so they tend to be wrong together, and a count comes
in whole steps. An even split therefore leaves much of the allowed error unused. For a binomial
count the true total can be computed, by following its distribution from look to look.
"""

from bisect import bisect_right
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import scipy  # its submodules load on first use, which `validate` never makes


def _convolved(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    size = len(first) + len(second) - 1
    padded = 1 << size.bit_length()
    return np.fft.irfft(np.fft.rfft(first, padded) * np.fft.rfft(second, padded), padded)[:size]


def _at_most(trials: int, share: float) -> np.ndarray:
    """The chance of each number of events or fewer, which is also that number's p-value."""
    return scipy.special.bdtr(np.arange(trials + 1), trials, share)


def chance_to_rule_out(looks: tuple[int, ...], share: float, level: float) -> float:
    """That at some look, an exact upper bound at `level` lies under the true rate `share`."""
    running, total = np.ones(1), 0.0
    for before, count in pairwise((0, *looks)):
        running = _convolved(running, np.diff(_at_most(count - before, share), prepend=0))
        is_out = _at_most(count, share) <= level
        total += running[is_out].sum()
        running[is_out] = 0
    return float(total)


@lru_cache
def exact_level(looks: tuple[int, ...], share: float, allowed: float) -> float:
    """The error of each look's upper bound, such that all together rule out a true rate of
    `share` with a chance of at most `allowed`. They rule out a higher one less often.

    A look that is too small to rule it out spends nothing.
    """
    even = allowed / len(looks)
    values = np.concatenate([_at_most(count, share) for count in looks])
    edges = np.unique([even, allowed, *values[(values > even) & (values < allowed)]])
    # All levels between two p-values give the same verdicts. The middle one is safe from rounding.
    middles = [(low + high) / 2 for low, high in pairwise(edges) if high - low > 1e-9 * high]
    fitting = bisect_right(middles, allowed, key=partial(chance_to_rule_out, looks, share))
    return float(middles[fitting - 1]) if fitting else even
