"""What every report says of a result and of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic import ValidationError

import robustgate.vlm  # noqa: F401  (it registers its check)
from robustgate.checks.base import model_of
from robustgate.checks.details import Details, limit_of
from robustgate.checks.wording import capitalised
from robustgate.core.errors import GateError, RequirementNotMet, number
from robustgate.core.output import OWED, one_line

if TYPE_CHECKING:
    from robustgate.report.result import Result, Run


_ANSWERS = {
    "pass": ("May ship", "Every requirement was shown to hold, in the tests that ran."),
    "owing": ("Not cleared yet", "Every requirement was shown to hold, but more testing is owed."),
    "fail": ("Do not ship", "It does not meet all its requirements."),
    "error": ("Do not ship", "The gate could not judge all that it was asked to."),
    "unreliable": ("Do not ship", "A result cannot be trusted, as its test may be too weak."),
    "inconclusive": ("Do not ship yet", "The episodes were too few to decide a requirement."),
    "partial": ("Not cleared", "All that ran has passed, but only a part of the gate ran."),
}


def details_of(result: Result) -> Details:
    """As its check's model. Those of a check that this release lacks say nothing."""
    check = model_of(result.check, result.params)
    if check and result.details:
        with suppress(ValidationError):  # in a stored file, anything
            return check.DETAILS.model_validate(result.details)
    return Details()


def described(error: BaseException) -> str:
    is_ours = isinstance(error, GateError | RequirementNotMet)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def interval(result: Result) -> str:
    if result.value is None:
        return "-"
    return f"[{number(result.low, '-inf')}, {number(result.high, 'inf')}]"


def threshold(result: Result) -> str:
    bounds = {"min": result.min, "max": result.max}
    return ", ".join(f"{key} {each:g}" for key, each in bounds.items() if each is not None) or "-"


def sentence(result: Result) -> str:
    """What was done, what came of it and what was required, as every report says it."""
    details = details_of(result)
    try:
        said = details.sentence(result) if result.verdict != "error" else None
        doubt = _doubt(result, details) if said else ""
    except (LookupError, TypeError, ValueError, AttributeError):  # in a stored file, anything
        said = None
    if said:
        return one_line(f"{said} {doubt}".rstrip())
    if result.value is None:
        return one_line(result.notes[0] if result.notes else result.id)
    return one_line(figures(result))


def _doubt(result: Result, details: Details) -> str:
    """Why a result is red, where the sentence alone might read as a pass."""
    limit = limit_of(result)
    if result.passed or result.value is None or limit is None:
        return ""
    edge = result.high if result.min is None else result.low
    is_cleared = edge is not None and (edge <= limit if result.min is None else edge >= limit)
    is_open = result.verdict == "inconclusive" and not is_cleared
    if is_open and (span := details.span(result, result.low, result.high)):
        return f"That is not shown either way: the true figure may be {span}."
    is_within = result.value <= limit if result.min is None else result.value >= limit
    has_other_cause = is_within or result.verdict == "unreliable"
    return capitalised(result.notes[0]) if has_other_cause and result.notes else ""


def headline(result: Result) -> str:
    """The name and the finding first: CI systems cut a message near 500 characters."""
    return one_line(": ".join(filter(None, [result.name, result.verdict, sentence(result)])))


def figures(result: Result) -> str:
    judged = f" against {threshold(result)}: {result.verdict}" if result.verdict else ""
    details = details_of(result)
    return (
        f"{details.lead(result.check)} {number(result.value)} {interval(result)}{judged} "
        f"({result.subject}, {details.basis(result.episodes)})"
    )


def checkpoint(result: Result) -> str | None:
    """The weights that were judged, and their hash. None if the victim never loaded."""
    victim, hashes = result.provenance.get("victim"), result.provenance.get("sha256", {})
    if not victim:
        return None
    key = "checkpoint" if "checkpoint" in victim else "model"
    facts = [
        victim.get(key) or f"none, built by {victim.get('factory') or victim.get('format')}",
        victim.get("revision") and f"revision {victim['revision']}",
        victim.get("url") and f"served at {victim['url']}, so with no hash",
        hashes.get(key) and f"sha256 {hashes[key]}",
    ]
    return ", ".join(map(str, filter(None, facts)))


def message(result: Result) -> str:
    lines = [headline(result)]
    if result.value is not None:
        lines.append(figures(result))
    lines += [capitalised(x) for x in result.notes if one_line(x[1:]) not in lines[0]]
    lines += details_of(result).lines(result)
    if weights := checkpoint(result):
        lines.append(f"Checkpoint: {weights}")
    if result.source and result.source not in lines[0]:
        lines.append(f"Requirement: {result.source}")
    if result.rerun:
        lines.append(f"Rerun: {result.rerun}")
    return "\n".join(map(one_line, lines))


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


def listing(results: Sequence[Result]) -> Iterator[tuple[str, dict[str, bool]]]:
    """Lines for a terminal, each with its style."""
    width = max((len(str(each.verdict)) for each in results), default=0)
    for victim, own in by_victim(results).items():
        yield one_line(victim), {"bold": True}
        for each in own:
            said = ": ".join(filter(None, [one_line(each.name), sentence(each)]))
            yield f"  {each.verdict!s:{width}}  {said}", {"green" if each.passed else "red": True}
            yield f"  {'':{width}}  {one_line(reference(each))}", {"light": True}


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


def closing(run: Run) -> list[str]:
    """Each distinct error and note once, the checkpoints and devices, and last the verdict."""
    errors = [each.notes[0] for each in run.results if each.verdict == "error" and each.notes]
    lines = [f"error: {error}" for error in dict.fromkeys([*errors, *run.problems])]
    lines += _once_each("checkpoint", ((each.victim, checkpoint(each)) for each in run.results))
    lines += [f"note: {note}" for note in run.notes]
    passes = (each for each in run.results if each.passed)
    notes = ((x.victim, note) for x in passes for note in x.notes if not note.startswith(OWED))
    lines += _once_each("note", notes)
    if devices := sorted({each.provenance["device"] for each in run.results if each.provenance}):
        lines.append(f"device: {', '.join(devices)}")
    uses = [each.provenance["cache"] for each in run.results if "cache" in each.provenance]
    if reused := sum(each["reused"] for each in uses):
        blocks = sum(each["blocks"] for each in uses)
        lines.append(f"cache: {reused} of {blocks} measurements came from earlier runs")
    if parts := sorted({use["undeclared"] for use in uses if "undeclared" in use}):
        lines.append(
            f"cache: later runs will measure again whatever involves {', '.join(parts)}. If your "
            "code reads only what the victim's YAML names, add `self_contained: true` there."
        )
    lines += [*partiality(run), *debts(run)]
    counts = Counter(result.verdict for result in run.results)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    lines.append(f"verdict: {run.verdict} ({tally or 'nothing was checked'})")
    return list(map(one_line, lines))
