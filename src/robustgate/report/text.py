"""What every report says of a whole run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from robustgate.core.errors import GateError, RequirementNotMet, number
from robustgate.core.output import OWED, one_line
from robustgate.report.grids import Grid, gridded
from robustgate.report.result import Result, Run, checkpoint, details_of, interval, sentence

_ANSWERS = {
    "pass": ("May ship", "Every requirement passed, in the tests that ran."),
    "owing": ("Not cleared yet", "Every requirement passed, but more testing is owed."),
    "fail": ("Do not ship", "It does not meet all its requirements."),
    "error": ("Do not ship", "The gate could not judge all that it was asked to."),
    "unreliable": ("Do not ship", "A result cannot be trusted, as its test may be too weak."),
    "inconclusive": ("Do not ship yet", "The episodes were too few to decide a requirement."),
    "partial": ("Not cleared", "All that ran has passed, but only a part of the gate ran."),
}


def described(error: BaseException) -> str:
    is_ours = isinstance(error, GateError | RequirementNotMet)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def reference(result: Result) -> str:
    """The test's id, with the figures behind its sentence."""
    if result.value is None:
        return result.id
    episodes = f", {result.episodes} episodes" if result.episodes else ""
    qualifier = details_of(result).qualifier()
    return f"{result.id} {number(result.value)} {interval(result)}{episodes}{qualifier}"


def by_victim(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.victim, []).append(result)
    return groups


def _listed(entry: Result | Grid) -> Iterator[tuple[object, str, dict[str, bool]]]:
    """Yield the verdict, the text and the style of each line. A grid's red cells get their own."""
    result = entry.worst if isinstance(entry, Grid) else entry
    finding = entry.caption if isinstance(entry, Grid) else sentence(entry)
    said = ": ".join(filter(None, [one_line(result.name), finding]))
    yield result.verdict, said, {"green" if result.passed else "red": True}
    if isinstance(entry, Grid):
        yield from (("", line, {}) for line in entry.lines())
    if result.passed or result is entry:
        yield "", reference(result), {"light": True}
    for cell in entry.results if isinstance(entry, Grid) else ():
        if not cell.passed:
            yield from _listed(cell)


def listing(results: Sequence[Result]) -> Iterator[tuple[str, dict[str, bool]]]:
    """Lines for a terminal, each with its style."""
    width = max((len(str(result.verdict)) for result in results), default=0)
    for victim, own in by_victim(results).items():
        yield one_line(victim), {"bold": True}
        for entry in gridded(own):
            for verdict, said, style in _listed(entry):
                yield one_line(f"  {verdict!s:{width}}  {said}"), style


def _once_each(kind: str, said: Iterable[tuple[str, str | None]]) -> list[str]:
    """From (victim, text) pairs: each distinct text, after the victims that it applies to."""
    victims: dict[str, dict[str, None]] = {}
    for victim, text in said:
        if text:
            victims.setdefault(text, {})[victim] = None
    return [f"{kind}: {', '.join(names)}: {text}" for text, names in victims.items()]


def partiality(run: Run) -> list[str]:
    """Why the run clears no release, even if all that it judged passes."""
    lines = []
    if run.left_out:
        lines.append(
            f"partial run: {run.left_out} of the gate's tests or files were not selected, so it "
            "clears no release"
        )
    if run.shard and run.shard.count > 1:
        lines.append(
            f"partial run: shard {run.shard.index}/{run.shard.count} clears no release until "
            "`robustgate report` has merged it with the others"
        )
    return lines


def standing(run: Run) -> str:
    """The verdict, or `owing` for a pass that asks for more testing."""
    return "owing" if run.verdict == "pass" and run.owed else run.verdict


def answer(run: Run) -> tuple[str, str]:
    """Whether the checkpoint may ship, and why."""
    return _ANSWERS[standing(run)]


def debts(run: Run) -> list[str]:
    return [one_line(OWED + debt) for debt in run.owed]


def when(run: Run) -> str:
    """When the run ended, by which a reader tells an old report from a current one."""
    created = str(run.provenance.get("created") or "")
    return one_line(created.replace("T", " ").replace("+00:00", " UTC"))


class Closing(NamedTuple):
    """The last lines of a report, by kind."""

    errors: list[str]
    checkpoints: list[str]
    asides: list[str]
    partiality: list[str]
    debts: list[str]
    verdict: list[str]


def _asides(run: Run) -> Iterator[str]:
    yield from (f"note: {note}" for note in run.notes if not note.startswith(OWED))
    notes = (
        (result.victim, note) for result in run.results if result.passed for note in result.notes
    )
    yield from _once_each("note", (pair for pair in notes if not pair[1].startswith(OWED)))
    provenances = [result.provenance for result in run.results if result.provenance]
    if devices := sorted({provenance["device"] for provenance in provenances}):
        yield f"device: {', '.join(devices)}"
    uses = [provenance["cache"] for provenance in provenances if "cache" in provenance]
    if reused := sum(use["reused"] for use in uses):
        blocks = sum(use["blocks"] for use in uses)
        yield f"cache: {reused} of {blocks} measurements came from earlier runs"
    if calls := sum(result.provenance.get("calls", 0) for result in run.results):
        yield f"calls: {calls:,} from this machine, to victims that cannot be seeded"
    if parts := sorted({use["undeclared"] for use in uses if "undeclared" in use}):
        yield (
            f"cache: later runs will measure again whatever involves {', '.join(parts)}. If your "
            "code reads only what the victim's YAML names, add `self_contained: true` there."
        )


def closing_by_kind(run: Run) -> Closing:
    errors = [
        result.notes[0] for result in run.results if result.verdict == "error" and result.notes
    ]
    counts = Counter(result.verdict for result in run.results)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    kinds = (
        [f"error: {error}" for error in dict.fromkeys([*errors, *run.problems])],
        _once_each("checkpoint", ((result.victim, checkpoint(result)) for result in run.results)),
        _asides(run),
        partiality(run),
        debts(run),
        [f"verdict: {run.verdict} ({tally or 'nothing was checked'})"],
    )
    return Closing(*(list(map(one_line, lines)) for lines in kinds))


def closing(run: Run) -> list[str]:
    """Each distinct error and note once, the checkpoints and devices, and last the verdict."""
    return [line for lines in closing_by_kind(run) for line in lines]
