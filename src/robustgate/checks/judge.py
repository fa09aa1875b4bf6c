"""Plays a check's trials, look by look, until all have passed, one has not, or the cap is reached.

A check ends at its first failure, which a small look before the others may already show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from robustgate.checks import caveats
from robustgate.checks.base import ClosedLoop
from robustgate.checks.details import ByObjective
from robustgate.checks.examiner import Examiner, TooFew
from robustgate.checks.exposure import (
    failed_audit,
    missing_attack,
    training_curves,
    with_goals,
)
from robustgate.checks.looks import Judged, Look, take_looks
from robustgate.checks.plan import Plan, Trial
from robustgate.config.base import is_import_path
from robustgate.core.imports import import_object
from robustgate.envs.outcomes import require_breakable
from robustgate.evaluation.records import Condition
from robustgate.stats.decision import (
    Verdict,
    error_of_early_look,
)

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


def judge(
    requirement: ClosedLoop,
    runner: Runner,
    gives_up: Callable[[Judged], bool] | None = None,
    *,
    has_controls: bool = True,
) -> Judged:
    """`has_controls` is false for a step towards a stricter claim, whose own controls cover it."""
    test = _SequentialTest(requirement, runner, has_controls=has_controls)
    return test.judge(gives_up)


def measure(
    requirement: ClosedLoop,
    runner: Runner,
    episodes: int,
    limit: float | None = None,
    *,
    without: str = "",
) -> Judged:
    """Measure every trial at one of the looks, except that a failure spares any training.

    With a `limit`, report all that stands against meeting it. The trial that `without` names is
    left out, if there are others.
    """
    return _SequentialTest(requirement, runner, limit).measure(episodes, without)


def require_runnable(requirement: ClosedLoop, runner: Runner) -> Plan:
    """Raises whatever refusal needs no episode."""
    plan = requirement.plan(runner.shipped)
    if is_import_path(plan.metric):
        import_object(plan.metric)
    if plan.rule:
        require_breakable(plan.rule, runner.loaded.environment.simulator)
    for condition in _conditions_of(plan.trials):
        runner.require_runnable(condition)
    return plan


def _conditions_of(trials: Iterable[Trial]) -> list[Condition]:
    return list(dict.fromkeys(condition for trial in trials for condition in trial.conditions))


class _SequentialTest:
    def __init__(
        self,
        requirement: ClosedLoop,
        runner: Runner,
        limit: float | None = None,
        has_controls: bool = True,
    ) -> None:
        self._requirement, self._runner = requirement, runner
        plan = require_runnable(requirement, runner)
        self._examiner = Examiner(requirement, plan, runner, limit, has_controls)
        self._findings: dict[str | None, Judged] = {}
        self._attack = next((threat for threat, _ in requirement.threats()), None)
        self._tried: dict[str | None, Judged] = {}
        """Each trial's last finding, when it was tried for a failure alone."""

    def judge(self, gives_up: Callable[[Judged], bool] | None) -> Judged:
        counts = self._runner.sampling.episodes.looks
        if self._requirement.threshold is None:
            return self.measure(counts[-1])
        self._examiner.looks = counts
        return self._concluded(self._early_failure() or self._take_looks(counts, gives_up))

    def measure(self, episodes: int, without: str = "") -> Judged:
        if others := tuple(trial for trial in self._examiner.plan.trials if trial.name != without):
            self._examiner.plan = replace(self._examiner.plan, trials=others)
        return self._concluded(self._take_looks([episodes]))

    def _take_looks(
        self, counts: Sequence[int], gives_up: Callable[[Judged], bool] | None = None
    ) -> Judged:
        confidence, threshold = self._runner.sampling.confidence, self._requirement.threshold
        return take_looks(counts, confidence, threshold, self._attempt, gives_up)

    def _concluded(self, worst: Judged) -> Judged:
        self._runner.note_failures(
            self._examiner.seen, self._examiner.plan.rule, self._examiner.plan.metric
        )
        if curves := training_curves(self._examiner.seen, self._runner):
            worst = replace(worst, details=worst.details.having(training=curves))
        return replace(worst, env_steps=self._examiner.env_steps())

    def _early_failure(self) -> Judged | None:
        if not (episodes := self._runner.early_look):
            return None
        error = error_of_early_look(self._runner.sampling.confidence)
        self._examiner.look = Look(episodes, error, is_last=False, is_early=True)
        with suppress(TooFew):
            trials = self._untrained or self._examiner.plan.trials
            if not self._examiner.precheck(episodes) and self._any_fails(trials, episodes):
                found = self._worst_of(self._tried)
                note = [] if found.details.exact else [caveats.failed_early(episodes)]
                return replace(found, notes=(*found.notes, *note))
        return None

    def _attempt(self, look: Look) -> tuple[Judged, bool]:
        self._examiner.look = look
        findings: dict[str | None, Judged]
        if obstacle := self._examiner.precheck(look.episodes):
            self._findings = {None: self._examiner.blocked(obstacle, look.episodes)}
            return self._findings[None], obstacle.final
        self._findings = findings = self._try_all(look.episodes)
        settled = [finding.verdict for finding in findings.values() if finding.final]
        is_settled = len(settled) == len(findings) or bool(set(settled) - {Verdict.PASS})
        return self._worst_of(findings), is_settled

    @property
    def _untrained(self) -> list[Trial]:
        return [trial for trial in self._examiner.plan.trials if not with_goals(trial.conditions)]

    @property
    def _passed(self) -> dict[str | None, Judged]:
        """At earlier looks. A pass lapses once an episode is worse than it assumed possible."""
        lowest = (
            self._examiner.lowest_seen() if self._examiner.plan.metric == "return" else math.inf
        )
        return {
            name: finding
            for name, finding in self._findings.items()
            if finding.verdict == Verdict.PASS
            and ((assumed := finding.details.worst_return) is None or assumed <= lowest)
        }

    def _open(self, trials: Sequence[Trial]) -> list[Trial]:
        passed = self._passed
        return [trial for trial in trials if trial.name not in passed]

    def _try_all(self, episodes: int) -> dict[str | None, Judged]:
        if failed := self._first_failure(episodes):
            return failed
        trials: list[Trial] = []
        while trials != (trials := self._open(self._examiner.plan.trials)):
            self._examiner.gather(_conditions_of(trials), episodes)
        passed = self._passed
        return passed | {trial.name: self._examiner.examine(trial, episodes) for trial in trials}

    def _first_failure(self, episodes: int) -> dict[str | None, Judged]:
        """If a trial fails before all have been played and audited, return what was found."""
        if not self._examiner.looks:
            self._widen_if_gradients_mislead(episodes)
            return self._failure_before_training(episodes)
        if len(self._examiner.plan.trials) == 1:
            return {}
        first = self._open(self._untrained)
        if not self._any_fails(first, episodes):
            self._widen_if_gradients_mislead(episodes)
            names = {trial.name for trial in first}
            rest = [
                trial for trial in self._open(self._examiner.plan.trials) if trial.name not in names
            ]
            if not self._any_fails(rest, episodes):
                return {}
        return self._tried | self._passed

    def _any_fails(self, trials: Sequence[Trial], episodes: int) -> bool:
        """Play them in turn until one does: the lowest so far first, and any training last."""

        def order(trial: Trial) -> tuple[bool, float]:
            found = self._tried.get(trial.name)
            return bool(with_goals(trial.conditions)), self._standing(found) if found else math.inf

        untrained = (trial for trial in trials if not with_goals(trial.conditions))
        with self._runner.expecting(
            self._examiner.missing(_conditions_of(untrained), episodes), episodes
        ):
            for trial in sorted(trials, key=order):
                finding = self._examiner.examine(trial, episodes, may_pass=False)
                if self._examiner.look.is_early and finding.obstructed:
                    continue  # so few episodes decide nothing but a plain failure
                self._tried[trial.name] = finding
                if finding.verdict == Verdict.FAIL:
                    return True
        return False

    def _failure_before_training(self, episodes: int) -> dict[str | None, Judged]:
        if not 0 < len(cheap := self._untrained) < len(self._examiner.plan.trials):
            return {}
        self._examiner.gather(_conditions_of(cheap), episodes)
        findings = {trial.name: self._examiner.examine(trial, episodes) for trial in cheap}
        return findings if any(x.verdict == Verdict.FAIL for x in findings.values()) else {}

    def _widen_if_gradients_mislead(self, episodes: int) -> None:
        if not (wider := self._attack and self._attack.without_trust_in_gradients()):
            return
        conditions = _conditions_of(self._examiner.plan.trials)
        greedy = [x for x in conditions if x.threat and x.threat.attack.without_gradients()]
        if not greedy:
            return
        is_audited = self._runner.sampling.audit
        if missing_attack(self._examiner.gather(greedy, episodes)) or (
            is_audited and failed_audit(greedy, self._runner)
        ):
            self._attack, self._examiner.excused = wider, set(greedy)
            widened = self._requirement.model_copy(update={"attack": wider})
            self._examiner.plan = widened.plan(self._runner.shipped)

    def _standing(self, finding: Judged) -> float:
        """Lower is worse."""
        sign = 1 if self._requirement.BOUND == "min" else -1
        return sign * finding.interval.value if finding.interval else -math.inf

    def _worst_of(self, findings: dict[str | None, Judged]) -> Judged:
        """The gravest trial speaks for the check, and the bound to be cleared covers them all."""
        names = [trial.name for trial in self._examiner.plan.trials]
        if len(names) == 1:
            return findings[names[0]]
        unmeasured = [name or "" for name in names if name not in findings]
        findings = {name: findings[name] for name in names if name in findings}

        def gravity(name: str | None) -> tuple[int, float]:
            return findings[name].verdict.rank, self._standing(findings[name])

        name = min(findings, key=gravity)
        worst, interval = findings[name], findings[name].interval
        intervals = {key: finding.interval for key, finding in findings.items() if finding.interval}
        if interval and self._requirement.BOUND == "min":
            interval = replace(interval, low=min(bounds.low for bounds in intervals.values()))
        elif interval:
            interval = replace(interval, high=max(bounds.high for bounds in intervals.values()))
        objectives = {
            key: ByObjective(
                **vars(x), verdict=findings[key].verdict, episodes=findings[key].episodes
            )
            for key, x in intervals.items()
        }
        details = worst.details.having(worst_objective=name, objectives=objectives)
        if unmeasured:
            details = details.having(unmeasured=unmeasured)
            worst = replace(worst, notes=(*worst.notes, caveats.not_measured(unmeasured)))
        if own := worst.details.by_episode:
            others = {
                x: y for finding in findings.values() for x, y in finding.details.by_episode.items()
            }
            details = details.having(by_episode=own | others)
        episodes = max(finding.episodes for finding in findings.values())
        obstructed = any(finding.obstructed for finding in findings.values())
        return replace(
            worst, interval=interval, details=details, episodes=episodes, obstructed=obstructed
        )
