"""Hypothesis climbs towards the lowest retention, and a confirmed failure is then made mild."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st

from robustgate.checks.fuzz.envelope import LEVELS, Part, Scenario, Source, Space
from robustgate.threats.schedules import Temporal

_DRAWS_AN_EXAMPLE = 2  # different draws can be one scenario, which is measured only once


class _Spent(BaseException):
    """Ends the search at once. Hypothesis would take an `Exception` for a failure to replay."""


def scenarios_in(space: Space) -> st.SearchStrategy[Scenario]:
    mixes = list(space.mixes())

    def scenario(mix: tuple[Source, ...], levels: tuple[int, ...], temporal: Temporal) -> Scenario:
        parts = (
            Part(source, level * len(source.strengths) // LEVELS)
            for source, level in zip(mix, levels, strict=False)
        )
        return Scenario(tuple(parts), temporal)

    # A fixed number of small integers, which `target` can climb one at a time.
    levels = st.tuples(*[st.integers(0, LEVELS - 1)] * len(mixes[-1]))
    return st.builds(scenario, st.sampled_from(mixes), levels, st.sampled_from(space.temporal))


def explore(
    space: Space, retention: Callable[[Scenario], float], examples: int, seed: int
) -> dict[Scenario, float]:
    """The retention under each of up to `examples` different scenarios."""
    corners = space.corners()
    chosen = random.Random(seed).sample(corners, min(len(corners), -(-3 * examples // 4)))
    tried = {scenario: retention(scenario) for scenario in chosen}
    crashes: list[Exception] = []

    # Every setting is given, so that no profile, CI variable or saved example changes the search.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        parent=hypothesis.settings.get_profile("default"),
        max_examples=examples * _DRAWS_AN_EXAMPLE,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        derandomize=False,
        database=None,
        deadline=None,
    )
    @hypothesis.given(scenarios_in(space))
    def search(scenario: Scenario) -> None:
        if scenario not in tried:
            if len(tried) == examples:
                raise _Spent
            try:
                tried[scenario] = retention(scenario)
            except Exception as error:
                crashes.append(error)
                raise _Spent from error
        hypothesis.target(-tried[scenario])

    with suppress(_Spent):
        search()
    if crashes:
        raise crashes[0]
    return tried


def shrink(scenario: Scenario, space: Space, fails: Callable[[Scenario], bool]) -> Scenario:
    """The fewest parts, then the mildest levels, that still fail.

    Hypothesis cannot shrink from a scenario that was confirmed after its search ended.
    """
    for index in reversed(range(len(scenario.parts))):
        if len(scenario.parts) > 1 and fails(scenario.without(index)):
            scenario = scenario.without(index)
    if scenario.temporal.name != "full":  # the simplest to read and to reason about
        plain = [replace(scenario, temporal=mode) for mode in space.temporal if mode.name == "full"]
        scenario = next(filter(fails, plain), scenario)
    for index in range(len(scenario.parts)):
        passes = -1
        while passes + 1 < (level := scenario.parts[index].level):
            milder = scenario.at_level(index, (passes + level) // 2)
            if fails(milder):
                scenario = milder
            else:
                passes = milder.parts[index].level
    return scenario
