"""Follows each requirement through stored runs, in time order."""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter

from robustgate.checks.bracket import BracketDetails
from robustgate.checks.signal import SignalDetails
from robustgate.checks.wording import percent
from robustgate.core.errors import GateError, shown
from robustgate.report.history import likeness
from robustgate.report.reading import read_run
from robustgate.report.result import Result, Run, details_of, message
from robustgate.report.text import closing

DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
"""What a stored file that holds the wrong things may cause."""

_CHANCE = 0.005
"""About the chance that two 95% intervals of one quantity lie apart."""

WORSE, BETTER = "Clearly worse", "Clearly better"
VERDICT, GONE, NEW = "Verdict changed", "No longer checked", "New requirement"
REQUIREMENT, TASK, THRESHOLD = "Requirement changed", "Task changed", "Threshold changed"
KINDS = (WORSE, VERDICT, GONE, TASK, REQUIREMENT, THRESHOLD, NEW, BETTER)
"""What can happen to a requirement in a run, with the gravest first."""


@dataclass(frozen=True)
class Stored:
    label: str
    run: Run
    created: datetime | None

    @property
    def date(self) -> str:
        return f"{self.created:%Y-%m-%d %H:%M} UTC" if self.created else "no date"

    @property
    def victims(self) -> set[str]:
        return {result.victim for result in self.run.results}

    def covers(self, victim: str) -> bool:
        """Tell whether a requirement of this victim that the run lacks was not in its gate."""
        own = [result for result in self.run.results if result.victim == victim]
        # A thresholds file that cannot be read leaves an error with no settings.
        is_read = all(result.params for result in own)
        return bool(own) and is_read and not (self.run.is_partial or self.run.problems)


@dataclass
class Series:
    """One requirement of one victim. Its mappings go by the place of a run in time order."""

    results: dict[int, Result] = field(default_factory=dict)
    events: dict[int, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    joined: dict[int, int] = field(default_factory=dict)
    """The earlier run with a like figure, for each run that has one."""
    doubts: dict[int, str] = field(default_factory=dict)

    @property
    def latest(self) -> Result:
        return self.results[max(self.results)]

    @property
    def title(self) -> str:
        return self.latest.name.strip() or self.latest.id

    @property
    def full_title(self) -> str:
        return self.latest.title

    def stretch(self, place: int) -> list[int]:
        """Return this run and the earlier ones with like figures, from the newest."""
        places = [place]
        while places[-1] in self.joined:
            places.append(self.joined[places[-1]])
        return places


@dataclass(frozen=True)
class History:
    runs: Sequence[Stored]
    series: Sequence[Series]
    remarks: Sequence[str]

    @property
    def worse(self) -> list[Series]:
        return [series for series in self.series if WORSE in series.events[len(self.runs) - 1]]

    @property
    def headline(self) -> str:
        last, newest = len(self.runs) - 1, self.runs[-1]
        compared = sum(last in series.joined for series in self.series)
        edits = [
            f"{kind}: {count}."
            for kind in (GONE, TASK, REQUIREMENT, THRESHOLD)
            if (count := sum(kind in series.events[last] for series in self.series))
        ]
        if not compared:
            said = f"No figure of {newest.label} can be compared with an earlier run."
            return " ".join([said, *edits])
        others = len(newest.run.results) - compared
        rest = f", and {others} more cannot be compared" if others else ""
        said = f"Requirements that are clearly worse in {newest.label}: {len(self.worse)} of"
        return " ".join([f"{said} {compared}{rest}.", *edits])


def read_stored(path: Path, label: str) -> Stored:
    try:
        run = read_run(path).without_secrets()
        results = TypeAdapter(tuple[Result, ...]).validate_python([*map(vars, run.results)])
        run = replace(run, results=results)
        closing(run)  # whatever cannot be put in words is damaged
        for result in results:
            message(result), likeness.requirement_of(result)
            [f"{limit:g}" for limit in likeness.thresholds_of(result).values()]
    except DAMAGE:
        raise GateError(f"{shown(path.absolute())} is not a whole results.json") from None
    created = None
    with suppress(*DAMAGE):
        written = datetime.fromisoformat(run.provenance["created"])
        created = written.replace(tzinfo=written.tzinfo or UTC).astimezone(UTC)
    return Stored(label, run, created)


def _labels(files: Sequence[Path]) -> list[str]:
    """Name each run by the parts of its path that tell it from those whose paths end alike."""
    paths = [
        (file.parent if file.name == "results.json" else file).absolute().parts for file in files
    ]
    labels = []
    for path in paths:
        alike = [other for other in paths if other[-1] == path[-1] and other != path]
        telling = next(
            (n for n in range(1, len(path)) if all(path[-n:] != other[-n:] for other in alike)),
            len(path),
        )
        parts = path[-telling:]
        labels.append("/".join(parts if telling < 3 else (parts[0], "...", parts[-1])))
    return labels if len(set(labels)) == len(labels) else [shown(Path(*path)) for path in paths]


def read_runs(paths: Iterable[Path]) -> tuple[list[Stored], list[str]]:
    """Return the runs in time order, and a remark on each path that gave none."""
    files: list[Path] = []
    for path in paths:
        own = path / "results.json" if path.is_dir() else path
        inner = [] if own.exists() else sorted(path.glob("*/results.json"))
        files += inner or [own]
    files = list({file.resolve(): file for file in reversed(files)}.values())[::-1]
    runs, remarks = list[Stored](), []
    for file, label in zip(files, _labels(files), strict=True):
        try:
            stored = read_stored(file, label)
        except GateError as error:
            remarks.append(f"{str(error).rstrip('.')}. It is left out.")
            continue
        if not stored.run.results:
            why = "; ".join(stored.run.problems) or "nothing was checked"
            remarks.append(f"{label} has no results, and is left out: {why}")
        elif twin := next((other for other in runs if other.run == stored.run), None):
            remarks.append(f"{label} is a copy of {twin.label}, and is left out.")
        else:
            runs.append(stored)
    undated = datetime.min.replace(tzinfo=UTC)
    return sorted(runs, key=lambda stored: stored.created or undated), remarks


def history_of(runs: Sequence[Stored], remarks: Sequence[str] = ()) -> History:
    by_victim: dict[str, list[Series]] = defaultdict(list)
    for place, stored in enumerate(runs):
        for victim in sorted(stored.victims):
            results = [result for result in stored.run.results if result.victim == victim]
            _extend(by_victim[victim], results, runs, place)
    # The newest run's victims come first.
    victims = sorted(by_victim, key=lambda victim: (victim not in runs[-1].victims, victim))
    every = [series for victim in victims for series in by_victim[victim]]
    return History(runs, every, [*remarks, *_remarks(runs), *_doubts(runs, every)])


def _bare_id(result: Result) -> str:
    """Return the id without the name of the test, which a team may change."""
    return re.sub(rf"^[^\[]*\[({re.escape(result.check)}-)?", f"{result.check}[", result.id)


def _measurement(result: Result) -> str:
    settings = likeness.requirement_of(result)
    return json.dumps({x: y for x, y in settings.items() if y is not None}, sort_keys=True)


_SAME: tuple[Callable[[Result], Hashable], ...] = (
    lambda result: (_measurement(result), result.name, result.min, result.max),
    lambda result: (_measurement(result), result.name),
    _measurement,
    _bare_id,
)
_EDITED: tuple[Callable[[Result], Hashable], ...] = (
    lambda result: (result.check, result.name.strip() or id(result)),
    lambda result: (
        result.check,
        *(str(result.params.get(key)) for key in ("attack", "objective", "temporal", "signal")),
    ),
)


def _extend(known: list[Series], results: list[Result], runs: Sequence[Stored], place: int) -> None:
    """Give each of a victim's results to the series that it continues, or to a new one."""
    victim = results[0].victim
    whole = [earlier for earlier in range(place) if runs[earlier].covers(victim)]
    is_whole = runs[place].covers(victim)
    standing = [series for series in known if max(series.results) >= max(whole, default=0)]
    for key in (*_SAME, *(_EDITED if is_whole and whole else ())):
        candidates, arrivals = defaultdict(list), defaultdict(list)
        for series in (known if key in _SAME else standing) if results else ():
            if place not in series.results:
                candidates[key(series.latest)].append(series)
        for result in results:
            arrivals[key(result)].append(result)
        results = []
        for value, group in arrivals.items():
            is_clear = key in _SAME or len(group) == len(candidates[value]) == 1
            pairs = list(zip(candidates[value], group, strict=False)) if is_clear else []
            for series, result in pairs:
                if whole and max(series.results) < whole[-1]:
                    series.events[place][NEW] = f"it was not in {runs[whole[-1]].label}"
                _add(series, result, runs, place)
            results += group[len(pairs) :]
    for series in standing if is_whole else ():
        if place not in series.results:
            series.events[place][GONE] = f"it was last in {runs[max(series.results)].label}"
    for result in results:
        known.append(Series({place: result}))
        if whole:
            known[-1].events[place][NEW] = f"it was not in {runs[whole[-1]].label}"


def _add(series: Series, new: Result, runs: Sequence[Stored], place: int) -> None:
    events, last = series.events[place], series.latest
    measured = [earlier for earlier, result in series.results.items() if _has_figure(result)]
    series.results[place] = new
    if last.verdict != new.verdict:
        events[VERDICT] = f"from {last.verdict} to {new.verdict}"
    if likeness.thresholds_of(last) != likeness.thresholds_of(new):
        events[THRESHOLD] = f"from {limits(last)} to {limits(new)}"
    if not (measured and (_has_figure(new) or new.verdict == "fail")):
        return
    old = series.results[measured[-1]]
    stretch = [series.results[earlier] for earlier in series.stretch(measured[-1])]
    # A run with no fingerprint must not join two runs whose fingerprints differ.
    witness = next(filter(likeness.has_fingerprint, stretch), old)
    try:
        changes = {REQUIREMENT: likeness.requirement_changes(old, new)}
        changes[TASK] = likeness.task_changes(old, new)
        if witness is not old and not changes[TASK]:
            changes[TASK] = likeness.task_changes(witness, new)
        doubt = likeness.doubt(old, new)
    except (*DAMAGE, zlib.error):
        changes = {TASK: ["a record of the task is damaged, so the task may differ"]}
    if any(changes.values()):
        events |= {kind: "; ".join(found) for kind, found in changes.items() if found}
        return
    series.joined[place] = measured[-1]
    if doubt:
        series.doubts[place] = doubt
    # Against every like figure, since a slow decline is clear between no two neighbours.
    for earlier in series.stretch(measured[-1]):
        if _is_clearly_worse(new, series.results[earlier]):
            events[WORSE] = _comparison(series, runs, earlier, place)
            break
    if WORSE not in events and _has_figure(new) and _is_clearly_worse(old, new):
        events[BETTER] = _comparison(series, runs, measured[-1], place)


def _has_figure(result: Result) -> bool:
    return result.value is not None and math.isfinite(result.value)


def _is_clearly_worse(result: Result, other: Result) -> bool:
    """Tell whether its whole interval is on the side of the other's that the threshold forbids."""
    if result.verdict == "fail" and other.passed:
        # A failure can be too grave to have a figure, as a signal is when the robot falls.
        is_same_limit = likeness.thresholds_of(result) == likeness.thresholds_of(other)
        if is_same_limit or not _has_figure(result):
            return True
    if result.min is None and result.max is None:
        return False
    if result.check == "parity":  # the largest difference seen has no interval and no sample
        return False
    if (own := _sample_behind(result)) and (others := _sample_behind(other)):
        return _exceeds(own, others)
    top, bottom = (result.high, other.low) if result.min is not None else (other.high, result.low)
    if top is None or bottom is None:
        return False
    if math.isclose(top, bottom, rel_tol=1e-6, abs_tol=1e-12):
        # One broke at the very severity at which the other held.
        return isinstance(details_of(result), BracketDetails) and result.value != other.value
    return top < bottom


def _sample_behind(result: Result) -> list[float]:
    """Return how bad each episode was, if the figure is the worst one and so has no interval."""
    details, sign = details_of(result), 1 if result.min is None else -1
    if not isinstance(details, SignalDetails) or details.shown is None:
        return []
    samples = ([sign * value for value in side.values] for side in details.by_episode.values())
    worst_first = [sorted(sample, reverse=True) for sample in samples]
    return max(worst_first) if worst_first else []


def _exceeds(sample: Sequence[float], other: Sequence[float]) -> bool:
    """Apply Rosenbaum's test: too many episodes to be chance are beyond the other's worst."""
    worst = max(other)
    beyond = sum(badness > worst for badness in sample)
    return math.comb(len(sample), beyond) / math.comb(len(sample) + len(other), beyond) < _CHANCE


def _comparison(series: Series, runs: Sequence[Stored], earlier: int, place: int) -> str:
    before, after = (figure(series.results[at]) for at in (earlier, place))
    is_doubted = any(earlier < at <= place for at in series.doubts)
    caveat = ", if the task was the same" if is_doubted else ""
    after = after if _has_figure(series.results[place]) else "a failure with no figure"
    return f"{after}, against {before} in {runs[earlier].label}{caveat}"


def amount(result: Result, value: float | None, digits: int = 3) -> str:
    """Return a figure of this result in its unit."""
    if value is None or not math.isfinite(value):
        return "unbounded"
    with suppress(*DAMAGE):
        return details_of(result).quantity(result, value, digits)
    return f"{value:.{digits}g}"


def figure(result: Result) -> str:
    if not _has_figure(result):
        return "no figure"
    value, low, high = (amount(result, x) for x in (result.value, result.low, result.high))
    return value if result.low == result.value == result.high else f"{value} [{low}, {high}]"


def limits(result: Result) -> str:
    words = {"min": "at least", "max": "at most"}
    said = [
        f"{words[key]} {amount(result, limit, 6)}" if key in words else f"{key} {limit:g}"
        for key, limit in likeness.thresholds_of(result).items()
    ]
    return " and ".join(said) or "none"


def _remarks(runs: Sequence[Stored]) -> Iterator[str]:
    newest = runs[-1]
    for stored in runs:
        label, run = stored.label, stored.run
        if not stored.created:
            yield f"{label} has no date, so it stands first."
        if run.shard and run.shard.count > 1:
            yield (
                f"{label} is only shard {run.shard.index}/{run.shard.count}. Merge a run's shards "
                "with robustgate report."
            )
        if run.left_out:
            yield f"{label} is a partial run: it left out {run.left_out} tests or files."
        for problem in run.problems:
            yield f"{label} may be incomplete: {problem}"
        only = [
            f"only {one.label} has {', '.join(sorted(one.victims - other.victims))}"
            for one, other in ((stored, newest), (newest, stored))
            if one.victims - other.victims and not other.run.is_partial
        ]
        if only:
            yield f"{label} and {newest.label} do not have the same victims: {'; '.join(only)}."
    levels = {x.provenance.get("confidence") for stored in runs for x in stored.run.results}
    if len(named := sorted(percent(x) for x in levels if isinstance(x, float))) > 1:
        yield f"The intervals have different confidence levels: {', '.join(named)}."


def _doubts(runs: Sequence[Stored], every: Sequence[Series]) -> Iterator[str]:
    doubted: dict[tuple[str, str], set[int]] = defaultdict(set)
    for series in every:
        for place, doubt in series.doubts.items():
            doubted[series.latest.victim, doubt] |= {series.joined[place], place}
    for (victim, doubt), places in doubted.items():
        *labels, last = (runs[place].label for place in sorted(places))
        yield (
            f"{', '.join(labels)} and {last} cannot say whether the task of {victim} was the "
            f"same: {doubt}."
        )
