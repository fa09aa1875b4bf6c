"""One checkpoint in a ranking: how it is measured, and how far it lies from each limit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from robustgate.api.session import Session
from robustgate.api.thresholds import Thresholds
from robustgate.checks.base import ClosedLoop
from robustgate.checks.cases import Case
from robustgate.checks.judge import measure
from robustgate.checks.looks import Judged
from robustgate.checks.rates import SuccessRate
from robustgate.core.errors import GateError, at
from robustgate.evaluation.records import RANDOM, RECKLESS, STILL, Condition, EpisodeRecord, Records
from robustgate.evaluation.runner import Runner
from robustgate.report.result import Result
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import clear_sign
from robustgate.threats.bounded import CONTROL
from robustgate.tools.ranking.discovery import Checkpoint

_ROUNDING = 1e-6


def _margin(requirement: ClosedLoop, values: Sequence[float]) -> np.ndarray:
    """As a share of the limit. 90% successes are 10% failures, and get the same margins."""
    limit, sign = requirement.threshold, 1 if requirement.BOUND == "min" else -1
    assert limit is not None
    size = 1 - limit if isinstance(requirement, SuccessRate) else abs(limit)
    return sign * (np.array(values, float) - limit) / (size or 1)


@dataclass(frozen=True)
class Margin:
    """On one requirement, under one of its adversaries."""

    requirement: int
    value: float
    low: float = -math.inf
    high: float = math.inf
    by_episode: np.ndarray | None = None
    """Numbers whose mean is the value. One with none is compared by its bounds."""
    distinct: tuple[int, ...] = ()
    """The episodes that no earlier one repeats."""

    @classmethod
    def each_of(cls, index: int, requirement: ClosedLoop, finding: Judged) -> list[Self]:
        if finding.interval is None:
            return []
        value, *ends = _margin(requirement, list(vars(finding.interval).values())).tolist()
        rows = [_margin(requirement, x.values) for x in finding.details.by_episode.values()]
        if not rows or finding.details.exact:
            return [cls(index, value, min(ends), max(ends))]
        return [cls(index, x.mean(), by_episode=x, distinct=finding.distinct) for x in rows]

    def is_clearly_under(self, other: "Margin", error: float) -> bool:
        if self.value >= other.value - _ROUNDING:
            return False
        if self.by_episode is None and other.by_episode is None:
            return self.requirement != other.requirement or self.high < other.low
        if self.by_episode is None or other.by_episode is None:
            return True  # of two requirements, which cannot be paired: their estimates decide
        distinct = sorted({*self.distinct} & {*other.distinct})
        leads = (other.by_episode - self.by_episode)[distinct]
        return len(leads) > 1 and clear_sign(leads, error) > 0


def is_clearly_behind(ours: Sequence[Margin], leaders: Sequence[Margin], error: float) -> bool:
    """Whether one of our margins is under every one of the leader's, and so under its narrowest.

    Any of ours may show it, so they share the error. All of the leader's must, so they need not.
    """
    compared = {margin.requirement for margin in leaders}
    return any(
        all(own.is_clearly_under(margin, error / len(ours)) for margin in leaders)
        for own in ours
        if own.requirement in compared
    )


_OF_THE_TASK = (RANDOM, STILL, RECKLESS)


class Rival(Runner):
    """Random episodes, and showing that a task follows its seed, would cost most of a round."""

    def __init__(self, own: Runner, first: Runner, confidence: float) -> None:
        sampling = own.sampling.model_copy(update={"confidence": confidence})
        super().__init__(own.loaded, sampling, own._store, project=own.project)
        self.fingerprint, self.prepared, self.notes = own.fingerprint, own.prepared, first.notes
        self._first = first

    def records(self, conditions: Iterable[Condition], episodes: int) -> Records:
        wanted = list(conditions)
        found = super().records(
            [condition for condition in wanted if condition not in _OF_THE_TASK], episodes
        )
        found |= self._first.records(
            [condition for condition in wanted if condition in _OF_THE_TASK], episodes
        )
        return {condition: found[condition] for condition in wanted}

    def first_episodes(self, condition: Condition, count: int) -> list[EpisodeRecord]:
        if condition in _OF_THE_TASK:
            return self._first.first_episodes(condition, count)
        return super().first_episodes(condition, count)


@dataclass(frozen=True)
class Criterion:
    """A requirement, as the one figure by which it orders checkpoints."""

    label: str
    case: Case
    figure: ClosedLoop


def labels_of(cases: Sequence[Case]) -> list[str]:
    """Short where that is enough, and never the same twice."""
    short = [case.name or case.requirement.check for case in cases]
    labels = [
        label if short.count(label) == 1 else " ".join([label, *case.id_parts()])
        for label, case in zip(short, cases, strict=True)
    ]
    return [x if labels.count(x) == 1 else f"{x} #{place}" for place, x in enumerate(labels, 1)]


def criteria_of(thresholds: Thresholds) -> list[Criterion]:
    criteria = []
    for label, case in zip(labels_of(thresholds.cases), thresholds.cases, strict=True):
        if (figure := case.requirement.main_part()) and figure.threshold is not None:
            criteria.append(Criterion(label, case, figure))
    if not criteria:
        raise GateError(
            f"no requirement of {thresholds.name} can order checkpoints. Add one that is a figure "
            "of episodes, such as `clean_return`, `retention` or `violation_rate`."
        )
    return criteria


@dataclass(frozen=True)
class Standing:
    """What one round showed of one checkpoint."""

    episodes: int = 0
    margins: tuple[Margin, ...] = ()
    values: dict[str, float | None] = field(default_factory=dict)
    """By criterion, in the requirement's own units."""
    obstacles: tuple[str, ...] = ()
    """Why a value may mean nothing, as the retention of a controller that is useless anyway."""
    shown: Verdict | None = None
    """A verdict other than a pass, if one holds even after all the comparisons."""
    reason: str = ""

    @property
    def narrowest(self) -> Margin | None:
        return min(self.margins, key=lambda each: each.value, default=None)

    @property
    def merit(self) -> tuple[int, list[float]]:
        """Higher is better. Of two with the same narrowest margin, the next narrowest decides."""
        return -len(self.obstacles), sorted(round(margin.value, 9) for margin in self.margins)

    @property
    def looks_sound(self) -> bool:
        return not self.obstacles and all(margin.value >= 0 for margin in self.margins)


@dataclass
class Entrant:
    checkpoint: Checkpoint
    standing: Standing = field(default_factory=Standing)
    is_dropped: bool = False
    error: str = ""
    confirmation: tuple[Result, ...] = ()
    """Of the whole gate, on episodes that had no part in the choice."""


class Examiner:
    """Measures checkpoints on the same episodes, without ever finding that one passes."""

    def __init__(self, criteria: Sequence[Criterion], error: float) -> None:
        """`error` is the chance that one checkpoint is wrongly said to fail in one round."""
        self._criteria, self._confidence = criteria, 1 - error / len(criteria)
        self._firsts: dict[str, Runner] = {}

    def standing(self, session: Session, episodes: int) -> Standing:
        standing = Standing(episodes)
        for index, criterion in enumerate(self._criteria):
            runner = self._runner(session, criterion.case)
            with at(criterion.case.source):
                standing = self._with(standing, index, runner)
        return standing

    def _runner(self, session: Session, case: Case) -> Runner:
        session = session._under(case.env)
        session._require_as_loaded()  # a factory may have loaded a rival into the same network
        return session.runner

    def _measure(
        self, figure: ClosedLoop, runner: Runner, episodes: int, confidence: float
    ) -> Judged:
        task = repr(runner.loaded.spec.env)
        rival = Rival(runner, self._firsts.get(task, runner), confidence)
        self._firsts.setdefault(task, runner)  # only now, since a broken one raises above
        return measure(figure, rival, episodes, figure.threshold, without=CONTROL)

    def _with(self, standing: Standing, index: int, runner: Runner) -> Standing:
        criterion, episodes = self._criteria[index], standing.episodes
        finding = strict = self._measure(
            criterion.figure, runner, episodes, runner.sampling.confidence
        )
        is_against = finding.final and finding.verdict != Verdict.PASS
        if is_against or not finding.details.by_episode:
            strict = self._measure(criterion.figure, runner, episodes, self._confidence)
        bounded = finding if finding.details.by_episode or not strict.interval else strict
        value = finding.interval.value if finding.interval else None
        obstacles = [f"{criterion.label}: {x}" for x in finding.notes[:1] if finding.obstructed]
        standing = replace(
            standing,
            margins=(*standing.margins, *Margin.each_of(index, criterion.figure, bounded)),
            values=standing.values | {criterion.label: value},
            obstacles=(*standing.obstacles, *obstacles),
        )
        if standing.shown or not strict.final or strict.verdict == Verdict.PASS:
            return standing
        why = strict.notes[0] if strict.obstructed else "its value is clearly past the limit."
        return replace(standing, shown=strict.verdict, reason=f"{criterion.label}: {why}")
