"""The outcome of one check and of a whole run, as plain data."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from robustgate.core.errors import GateError
from robustgate.core.output import OWED
from robustgate.core.secrets import hidden

if TYPE_CHECKING:
    from robustgate.checks.cases import Case


def plain(value: object) -> Any:
    """Only what strict JSON holds: a numpy scalar in a test report kills an xdist worker."""
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def portable(value: object) -> Any:
    """Plain data with its paths made relative to the working directory, for another machine."""
    if isinstance(value, dict):
        return {key: portable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [portable(each) for each in value]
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

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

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
        return plain(asdict(self))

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
        from robustgate.report.text import message

        return message(self.without_secrets())


def blank_result(victim: str, case: "Case") -> Result:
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


GREEDY_ONLY = "only greedy attacks stand behind the adversarial passes of"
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
        return (f"{GREEDY_ONLY} {victims}. {_PLANNING}",) if victims else ()

    @property
    def owed(self) -> tuple[str, ...]:
        """The testing that its passes ask for before a release.

        It follows from the results, so merged shards say only what holds of them all.
        """
        passes = [result for result in self.results if result.passed]
        screened = {result.victim for result in passes if result.check == "acpc_screen"}
        screened -= {result.victim for result in self.results if _tried_in_closed_loop(result)}
        owed = list(self.greedy_note)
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
        for grave in ("fail", "error", "unreliable", "inconclusive"):
            if grave in verdicts:
                return grave
        return "partial" if self.is_partial else "pass"

    @property
    def is_red(self) -> bool:
        return self.verdict not in ("pass", "partial")
