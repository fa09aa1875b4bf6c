"""Compares sequential bounds on simulated returns, and counts the gate's false failures.

python -m benchmarks.bounds
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special, stats

from robustgate.stats.dirichlet import chance_not_positive
from robustgate.stats.intervals import cvar
from robustgate.stats.spending import chance_to_rule_out, exact_level
from tests.checks.simulated import simulate
from tests.checks.test_false_passes import (
    NOISE,
    crashes,
    lander,
    population,
    right_skewed,
    successes,
    under_attack,
)

Draw = Callable[[np.random.Generator, int], np.ndarray]

LOOKS, ALLOWED, SCALE = (32, 64, 128, 256), 0.05, 250
RETURNS: dict[str, tuple[Draw, float]] = {  # each with its worst return
    "Steady": (lambda random, count: random.normal(250, 5, count), 0),
    "Skewed low, as a lander's": (lambda random, count: lander(random, count).clip(-250), -250),
    "Skewed high": (right_skewed, 0),
    "80% succeed": (successes, 0),
    "3% crash": (crashes(-250), -250),
}
# Shares of its capital that each gambler stakes, spread as in Cover's universal portfolio.
STAKES = np.sin((np.arange(24) + 0.5) / 24 * np.pi / 2) ** 2


def pocock_level(looks: tuple[int, ...]) -> float:
    """The error of each look, if the running sum were Gaussian."""
    correlation = np.sqrt(np.minimum.outer(looks, looks) / np.maximum.outer(looks, looks))
    joint = stats.multivariate_normal(cov=correlation, seed=0)
    edge = optimize.brentq(lambda z: joint.cdf([z] * len(looks)) - 1 + ALLOWED, 1, 4, xtol=1e-4)
    return float(special.ndtr(-edge))


def passes(returns: np.ndarray, worst: float, limit: float, pocock: float) -> np.ndarray:
    """By rule and look: the even split, Pocock's level, betting, and exact spending for a rate."""
    gaps, counts = returns - limit, np.array(LOOKS)
    doubts = np.array([chance_not_positive(np.append(gaps[:n], worst - limit)) for n in LOOKS])
    capital = np.cumprod(1 + gaps[:, None] * STAKES / (limit - worst), 0).mean(1)
    has_won = np.maximum.accumulate(capital)[counts - 1] >= 1 / ALLOWED
    rules = [doubts <= ALLOWED / len(LOOKS), doubts <= pocock, has_won]
    if set(returns) <= {0, SCALE}:
        share, bad = 1 - limit / SCALE, np.cumsum(returns == 0)[counts - 1]
        rules.append(special.bdtr(bad, counts, share) <= exact_level(LOOKS, share, ALLOWED))
    return np.array(rules)


def compare() -> None:
    random, pocock = np.random.default_rng(0), pocock_level(LOOKS)
    print("| Returns | Even split | Pocock's level | Betting | Exact spending |")
    for name, (draw, worst) in RETURNS.items():
        mean = population(draw).mean()
        unsound, sound = (
            np.array([passes(draw(random, LOOKS[-1]), worst, x, pocock) for x in limits])
            for limits in ([mean + 0.1] * 3000, mean - SCALE * np.linspace(0.05, 0.25, 1000))
        )
        episodes = np.where(sound, LOOKS, LOOKS[-1]).min(2).mean(0)
        cells = map("{:.1%}; {:.0f}".format, unsound.any(2).mean(0), episodes)
        print(f"| {name} | {' | '.join(cells)} |")
    for looks in (LOOKS, (64, 128)):
        level = pocock_level(looks)
        edges = [special.betaincinv(x + 1, n - x, 1 - level) for n in looks for x in range(n)]
        most, rate = max((chance_to_rule_out(looks, x + 1e-7, level), x) for x in edges)
        print(f"Pocock's level at {looks} passes {most:.2%} if {rate:.1%} of episodes crash")


def false_failures() -> None:
    """Of the judge itself, with the victim exactly at its threshold."""
    print("| Returns | `clean_return`, any look | Its early look | `retention`'s | `cvar`'s |")
    skewed = {name: entry for name, entry in RETURNS.items() if name.startswith("Skewed")}
    for name, (draw, worst) in skewed.items():
        returns, cells = population(draw), []
        for requirement in (
            {"check": "clean_return", "min": returns.mean()},
            {"check": "retention", **NOISE, "min": returns.mean() / SCALE},
            {"check": "cvar", **NOISE, "alpha": 0.25, "min": cvar(returns, 0.25)},
        ):
            is_clean = requirement["check"] == "clean_return"
            drawn = (lambda _, *rest, draw=draw: draw(*rest)) if is_clean else under_attack(draw)
            episodes = {} if is_clean else 9  # the simulated runner always takes an early look
            runs = simulate(requirement, drawn, range(300), worst_return=worst, episodes=episodes)
            failed = [finding.episodes for finding in runs if finding.verdict == "fail"]
            counts = [len(failed), failed.count(8)] if is_clean else [failed.count(8)]
            cells += [f"{count / len(runs):.1%}" for count in counts]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    compare()
    false_failures()
