"""The outcome of one check and of a whole run, as plain data, and a result in words."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic.json_schema import SkipJsonSchema

import robustgate.vlm  # noqa: F401  (it registers its check)
from robustgate.checks.base import model_of
from robustgate.checks.cases import Case
from robustgate.checks.details import Details, limit_of
from robustgate.checks.wording import capitalised
from robustgate.core.errors import GateError, number
from robustgate.core.output import OWED, one_line
from robustgate.core.secrets import hidden

_GRAVITY = ("fail", "error", "unreliable", "inconclusive")


def plain(value: object) -> Any:
    """Only what strict JSON holds: a numpy scalar in a test report kills an xdist worker."""
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def portable(value: object) -> Any:
    """Plain data with its paths made relative to the working directory, for another machine."""
    if isinstance(value, dict):
        return {key: portable(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [portable(entry) for entry in value]
    return value.removeprefix(os.path.join(os.getcwd(), "")) if isinstance(value, str) else value


@dataclass(frozen=True)
class Result:
    name: str = field(default="", kw_only=True)
    """The requirement's `name`, if it has one."""
    id: str
    victim: str
    check: str
    verdict: str | None
    """`pass`, `fail`, `inconclusive`, `unreliable` or `error`; None if there was no threshold."""
    params: dict[str, Any] = field(default_factory=dict)
    value: float | None = None
    low: float | None = None
    high: float | None = None
    min: float | None = None
    max: float | None = None
    episodes: int = 0
    env_steps: int = 0
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    rerun: str = ""
    failures: SkipJsonSchema[list[dict[str, Any]]] = field(default_factory=list, repr=False)
    """Its rows of `failures.jsonl`, which `results.json` does not hold."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def gravity(self) -> int:
        """A report puts the lowest first: failures, then other red verdicts, and last passes."""
        return _GRAVITY.index(self.verdict) if self.verdict in _GRAVITY else 4 + self.passed

    @property
    def title(self) -> str:
        """What a report calls it. Names may repeat, and ids do not."""
        return f"{self.name}: {self.id}" if self.name else self.id

    @property
    def subject(self) -> str:
        """The victim, with any `env` of the requirement's own."""
        env = self.params.get("env")
        return f"{self.victim} with env {json.dumps(env)}" if env else self.victim

    def to_dict(self) -> dict[str, Any]:
        return plain({key: value for key, value in vars(self).items() if key != "failures"})

    def for_recorder(self) -> dict[str, Any]:
        """Return all of it, as plain data without secrets."""
        return hidden(self.to_dict()) | {"failures": self.failures}

    def without_secrets(self) -> Self:
        return replace(self, **hidden(self.to_dict()))

    def __bool__(self) -> bool:
        if self.verdict is None:
            raise GateError(
                "a measurement has no verdict, so it is not true or false. Call .require(...) in "
                "place of .measure(), or compare its `low` or `high` with a limit."
            )
        return self.passed

    def __str__(self) -> str:
        return message(self.without_secrets())


def details_of(result: Result) -> Details:
    """As its check's model. Those of a check that this release lacks say nothing."""
    check = model_of(result.check, result.params)
    if check and result.details:
        with suppress(ValidationError):  # in a stored file, anything
            return check.DETAILS.model_validate(result.details)
    return Details()


def interval(result: Result) -> str:
    if result.value is None:
        return "-"
    return f"[{number(result.low, '-inf')}, {number(result.high, 'inf')}]"


def threshold(result: Result) -> str:
    bounds = {"min": result.min, "max": result.max}
    return (
        ", ".join(f"{key} {limit:g}" for key, limit in bounds.items() if limit is not None) or "-"
    )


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
        return f"The episodes do not decide this: the true figure may be {span}."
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
        victim.get(key) or _without_a_file(victim),
        victim.get("revision") and f"revision {victim['revision']}",
        victim.get("url") and f"served at {victim['url']}, so with no hash",
        hashes.get(key) and f"sha256 {hashes[key]}",
    ]
    return ", ".join(map(str, filter(None, facts)))


def _without_a_file(victim: dict[str, Any]) -> str:
    if "protocol" not in victim:
        return f"none, built by {victim.get('factory') or victim.get('format')}"
    unnamed = "" if victim.get("revision") else ", with no `revision` to name it"
    return f"a policy behind {victim['protocol']}{unnamed}"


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


def replay_path(folder: Path, check_id: str, suffix: str = ".gif") -> Path:
    return folder / (re.sub(r"[^\w.-]+", "_", check_id).strip("_") + suffix)


def blank_result(victim: str, case: Case) -> Result:
    """What is known of a case before it is judged. Until it is, it counts as an error."""
    requirement = case.requirement
    return Result(
        name=case.name,
        id=f"{requirement.check}[{'-'.join([victim, *case.id_parts()])}]",
        victim=victim,
        check=requirement.check,
        verdict="error",
        params=portable(plain(case.params())),
        min=requirement.bounds["min"],
        max=requirement.bounds["max"],
        source=case.source,
    )


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    gate: str
    """A digest that the shards of one gate share."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each of the project's files."""


_GREEDY_ONLY = "only greedy attacks stand behind the adversarial passes of"
_PLANNING = "An adversary that plans can do far more harm, so gate a release with `attack: auto`."


def _is_greedy(result: Result) -> bool:
    """A screen runs no episodes to plan over."""
    is_aimed = result.params.get("objective") or result.params.get("attacks")
    return bool(is_aimed) and "worst_episode" in result.details


def _tried_in_closed_loop(result: Result) -> bool:
    """Tell whether the check put a threat to the victim while it ran."""
    threats = ("attack", "attacks", "corruptions", "faults")
    return result.check != "acpc_screen" and any(map(result.params.get, threats))


@dataclass(frozen=True)
class Run:
    results: tuple[Result, ...] = ()
    problems: tuple[str, ...] = ()
    """What went wrong with the run as a whole."""
    left_out: int = 0
    """How many gate tests, requirements and files of either the run left out."""
    provenance: dict[str, Any] = field(default_factory=dict)
    shard: Shard | None = None
    notes: tuple[str, ...] = ()
    """What its reader should know of the run as a whole."""

    def without_secrets(self) -> Self:
        results = tuple(result.without_secrets() for result in self.results)
        problems, provenance, notes = hidden((self.problems, plain(self.provenance), self.notes))
        return replace(self, results=results, problems=problems, provenance=provenance, notes=notes)

    @property
    def greedy_note(self) -> tuple[str, ...]:
        planned = {result.victim for result in self.results if result.details.get("training")}
        greedy = {result.victim for result in self.results if result.passed and _is_greedy(result)}
        victims = ", ".join(sorted(greedy - planned))
        return (f"{_GREEDY_ONLY} {victims}. {_PLANNING}",) if victims else ()

    @property
    def owed(self) -> tuple[str, ...]:
        """The testing that its passes ask for before a release.

        It follows from the results and notes, so merged shards say only what holds of them all.
        """
        passes = [result for result in self.results if result.passed]
        screened = {result.victim for result in passes if result.check == "acpc_screen"}
        screened -= {result.victim for result in self.results if _tried_in_closed_loop(result)}
        owed = [note.removeprefix(OWED) for note in self.notes if note.startswith(OWED)]
        owed += self.greedy_note
        if screened:
            owed.append(
                f"only a screen on logs has tried a threat on {', '.join(sorted(screened))}. It "
                "can pass a fragile model, so add a closed-loop requirement, such as `retention`, "
                "before a release."
            )
        for result in passes:
            debts = (note.removeprefix(OWED) for note in result.notes if note.startswith(OWED))
            owed += [f"{result.victim}: {debt}" for debt in debts]
        return tuple(dict.fromkeys(owed))

    @property
    def is_partial(self) -> bool:
        return bool(self.left_out or (self.shard and self.shard.count > 1))

    @property
    def verdict(self) -> str:
        verdicts = {result.verdict for result in self.results}
        if self.problems or not verdicts:
            verdicts.add("error")
        if verdicts - {"pass", "fail", "unreliable", "inconclusive"}:  # in a stored file, anything
            verdicts.add("error")
        for grave in _GRAVITY:
            if grave in verdicts:
                return grave
        return "partial" if self.is_partial else "pass"

    @property
    def is_red(self) -> bool:
        return self.verdict not in ("pass", "partial")
