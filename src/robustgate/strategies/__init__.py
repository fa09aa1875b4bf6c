"""Hypothesis strategies for a team's own `@given` tests."""

from typing import Any

from hypothesis import strategies as st

from robustgate.checks.fuzz.envelope import LEVELS, Envelope, Part, Scenario, Source, Space
from robustgate.config.document import Document
from robustgate.threats.schedules import Temporal

__all__ = ["temporal_modes", "threats"]


def threats(**envelope: Any) -> st.SearchStrategy[dict[str, Any]]:
    """Keyword arguments for `gate.retention` and its kin, from the envelope of a `fuzz` check.

    Without `objectives`, attacks aim at `policy`. Without `combine`, a draw has at most two parts.
    """
    envelope = {"combine": 2, **envelope}
    space = Space.of(Document(envelope).validate(Envelope, envelope), ["policy"])
    mixes = [mix for size in range(1, space.combine + 1) for mix in space.mixes(size)]
    levels = st.tuples(*[st.integers(0, LEVELS - 1)] * space.combine)
    drawn = st.builds(_scenario, st.sampled_from(mixes), levels, st.sampled_from(space.temporal))
    return drawn.map(_keywords)


def _scenario(mix: tuple[Source, ...], levels: tuple[int, ...], temporal: Temporal) -> Scenario:
    parts = (
        Part(source, source.strengths[level * len(source.strengths) // LEVELS])
        for source, level in zip(mix, levels, strict=False)
    )
    return Scenario(tuple(parts), temporal)


def _keywords(scenario: Scenario) -> dict[str, Any]:
    """Only the task can tell that a mild level rounds to nothing, so a draw brings its top too."""
    drawn, top = scenario.settings(), scenario.at_top().settings()
    higher = {key: value for key, value in top.items() if value != drawn[key]}
    return drawn | {"if_no_effect": higher} if higher else drawn


def temporal_modes(longest: int = 100) -> st.SearchStrategy[dict[str, Any]]:
    """Values for `temporal`: every mode, with settings that suit episodes of this many steps."""
    steps, shares = st.integers(1, longest), st.integers(1, 20).map(lambda each: each / 20)
    settings: dict[str, dict[str, st.SearchStrategy]] = {
        "full": {},
        "first_half": {},
        "second_half": {},
        "sparse": {"every": steps},
        "random": {"probability": shares},
        "window": {"start": st.integers(0, longest - 1), "length": steps},
        "strategic": {"share": shares},
    }
    return st.one_of(
        [st.fixed_dictionaries({"name": st.just(name), **each}) for name, each in settings.items()]
    )
