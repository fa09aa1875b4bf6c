"""Plays all checkpoints on the same episodes in growing rounds, and then gates the best afresh."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from robustgate.api.estimate import require_runnable
from robustgate.api.session import Session
from robustgate.api.thresholds import Thresholds, find_thresholds, read_thresholds
from robustgate.config.document import read_document
from robustgate.config.sampling import Episodes
from robustgate.core.errors import GateError
from robustgate.core.registry import canonical
from robustgate.report.result import Result
from robustgate.tools.columns import printable
from robustgate.tools.ranking.discovery import Checkpoint
from robustgate.tools.ranking.entrant import (
    Criterion,
    Entrant,
    Examiner,
    Standing,
    criteria_of,
    is_clearly_behind,
)

_FIRST_ROUND = 8
_SEED_OFFSET = 7919
"""The rounds stay off the gate's own episodes, which are then fresh here and in a later gate."""


@dataclass(frozen=True)
class Ranking:
    thresholds: Thresholds
    criteria: Sequence[Criterion]
    entrants: Sequence[Entrant]
    """The best first, then its equals, then the dropped, and the broken last."""

    @property
    def best(self) -> Entrant | None:
        return None if self.entrants[0].error else self.entrants[0]

    @property
    def equals(self) -> list[Entrant]:
        return [
            entrant for entrant in self.entrants[1:] if not (entrant.is_dropped or entrant.error)
        ]

    @property
    def is_green(self) -> bool:
        results = self.entrants[0].confirmation
        return bool(results) and all(result.passed for result in results)


@dataclass(frozen=True)
class Race:
    thresholds: Thresholds
    open_session: Callable[[Thresholds], Session]
    announce: Callable[[str], None] = lambda _: None
    others: Sequence[Thresholds] = ()
    """The other files of the same victim. A winner must pass these too."""

    def run(self, checkpoints: Sequence[Checkpoint], episodes: int, confirmed: int) -> Ranking:
        criteria, entrants = criteria_of(self.thresholds), list(map(Entrant, checkpoints))
        self._compare(entrants, criteria, Episodes(min=min(_FIRST_ROUND, episodes), max=episodes))
        entrants.sort(key=_place, reverse=True)
        best, *others = entrants
        hopeful = [entrant for entrant in others if not (entrant.error or entrant.standing.shown)]
        chosen = [] if best.error else [best, *hopeful][:confirmed]
        for entrant in chosen:
            self.announce(f"gating {printable(entrant.checkpoint.name)} on fresh episodes")
            entrant.confirmation = self._gated(entrant.checkpoint, len(chosen))
        cases = tuple(case for file in (self.thresholds, *self.others) for case in file.cases)
        return Ranking(replace(self.thresholds, cases=cases), criteria, entrants)

    def _session(self, file: Thresholds, checkpoint: Checkpoint, **changes: object) -> Session:
        candidate = file.with_checkpoint(checkpoint.path)
        require_runnable(candidate)  # what the plugin refuses must not pass here
        sampling = candidate.sampling.model_copy(update=changes)
        return self.open_session(replace(candidate, sampling=sampling))

    def _compare(
        self, entrants: list[Entrant], criteria: list[Criterion], rounds: Episodes
    ) -> None:
        sampling, count = self.thresholds.sampling, len(entrants)
        error = (1 - sampling.confidence) / len(rounds.looks) / count
        examiner = Examiner(criteria, error)
        changes = {"seed": sampling.seed + _SEED_OFFSET, "episodes": rounds, "audit": False}
        running = []
        for entrant in entrants:
            with _fault_noted(entrant):
                running.append(
                    (entrant, self._session(self.thresholds, entrant.checkpoint, **changes))
                )
        for episodes in rounds.looks:
            self.announce(f"playing {len(running)} of {count} checkpoints on {episodes} episodes")
            for entrant, session in running:
                with _fault_noted(entrant):
                    entrant.standing = examiner.standing(session, episodes)
            # Luck picks the leader, so every ordered pair counts as a comparison.
            _drop_losers([x for x, _ in running if not x.error], error / max(count - 1, 1))
            running = [(x, session) for x, session in running if not (x.error or x.is_dropped)]
            if len(running) < 2:
                break
        if not running:
            _readmit(entrants)

    def _gated(self, checkpoint: Checkpoint, attempts: int) -> tuple[Result, ...]:
        """Each checkpoint that is gated is a chance to pass wrongly, so they share the error.

        The gate as written comes first: it may stop on a failure that a stricter one plays past.
        """
        results = self._judged(checkpoint, 1)
        if attempts == 1 or not all(result.passed for result in results):
            return results
        return self._judged(checkpoint, attempts)

    def _judged(self, checkpoint: Checkpoint, attempts: int) -> tuple[Result, ...]:
        results: list[Result] = []
        for file in (self.thresholds, *self.others):
            error = (1 - file.sampling.confidence) / attempts
            stricter = {"confidence": 1 - error} if attempts > 1 else {}
            session = self._session(file, checkpoint, **stricter)
            session.begin_test(is_stock=True, has_fixtures=False)
            results += map(session.judge, file.cases)
        return tuple(results)


def other_files(path: Path, thresholds: Thresholds) -> list[Thresholds]:
    """Return the thresholds files beside this one that a candidate for it would face too."""

    def names_a_victim(file: Path) -> bool:
        data = read_document(file).data
        return isinstance(data, Mapping) and "victim" in map(canonical, data)

    beside = [file for file in find_thresholds(path.parent) if not file.samefile(path)]
    checkpoint = thresholds.controller.checkpoint
    files = map(read_thresholds, filter(names_a_victim, beside))
    return [file for file in files if getattr(file.victim, "checkpoint", None) == checkpoint]


@contextmanager
def _fault_noted(entrant: Entrant) -> Iterator[None]:
    """One broken checkpoint must not stop the rest."""
    try:
        yield
    except GateError as fault:
        entrant.standing, entrant.error = Standing(), str(fault)


def _place(entrant: Entrant) -> tuple[object, ...]:
    return not entrant.error, not entrant.is_dropped, entrant.standing.merit


def _drop_losers(entrants: Sequence[Entrant], error: float) -> None:
    leader = max((x.standing for x in entrants), key=lambda x: x.merit, default=Standing())
    for entrant in entrants:
        own = entrant.standing
        is_hopeless = own.shown is not None and (
            leader.looks_sound or len(own.obstacles) > len(leader.obstacles)
        )
        entrant.is_dropped = own is not leader and (
            is_hopeless or is_clearly_behind(own.margins, leader.margins, error)
        )


def _readmit(entrants: Sequence[Entrant]) -> None:
    """Those who lost to a checkpoint that then broke have lost to nobody."""
    for entrant in entrants:
        entrant.is_dropped = False
