"""Samples in growing looks until every trial has passed, one has not, or the cap is reached.

A check ends at its first failure, which a small look before the others may already show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from robustgate.checks import caveats
from robustgate.checks.base import ClosedLoop, Finding
from robustgate.checks.controls import Controls
from robustgate.checks.details import ByEpisode, ByObjective, EpisodeDetails
from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import (
    aim_of,
    attacked_share,
    failed_audit,
    hollow_threat,
    missing_attack,
    short_training,
    training_curves,
    weak_threat,
    with_goals,
    worst_episode,
)
from robustgate.checks.plan import Obstacle, Plan, Reading, Trial
from robustgate.config.base import is_import_path
from robustgate.core.errors import GateError
from robustgate.core.imports import import_object
from robustgate.envs.outcomes import require_breakable
from robustgate.evaluation.records import CLEAN, RANDOM, Condition, Records
from robustgate.stats.decision import (
    Verdict,
    decide,
    episodes_needed,
    error_of_early_look,
    error_per_look,
)
from robustgate.stats.intervals import Interval

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


Judged = Finding[EpisodeDetails]


class Look(NamedTuple):
    """One of the episode counts at which a verdict is tried."""

    episodes: int
    error: float
    """The chance that one bound at this look is wrong. All looks share the file's error."""
    is_last: bool
    is_early: bool = False
    """Whether it comes before `episodes.min`. It can only fail, so it risks no false pass."""


def take_looks(
    counts: Sequence[int],
    confidence: float,
    threshold: float | None,
    attempt: Callable[[Look], tuple[Judged, bool]],
    gives_up: Callable[[Judged], bool] | None = None,
) -> Judged:
    """Call `attempt` at each count, until it says that its finding settles the check.

    With no threshold, this measures once, on the largest number of episodes. `gives_up` may end it
    at any look that is inconclusive, which can only forgo a verdict.
    """
    counts = counts[-1:] if threshold is None else counts
    error = error_per_look(confidence, len(counts))
    for episodes in counts:
        finding, is_settled = attempt(Look(episodes, error, episodes == counts[-1]))
        is_open = finding.verdict == Verdict.INCONCLUSIVE
        if is_settled or (is_open and gives_up and gives_up(finding)):
            break
    return finding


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


class _TooFew(Exception):
    """The early look's episodes cannot be read."""


class _SequentialTest:
    def __init__(
        self,
        requirement: ClosedLoop,
        runner: Runner,
        limit: float | None = None,
        has_controls: bool = True,
    ) -> None:
        self._requirement, self._runner = requirement, runner
        self._limit, self._has_controls = limit, has_controls
        self._plan = require_runnable(requirement, runner)
        self._findings: dict[str | None, Judged] = {}
        self._seen: Records = {}
        self._attack = next((threat for threat, _ in requirement.threats()), None)
        self._excused: set[Condition] = set()
        """Gradient attacks of an ensemble that proved weak. They must still be withstood."""
        self._looks: tuple[int, ...] = ()
        """Those of a verdict. A measurement has none."""
        self._tried: dict[str | None, Judged] = {}
        """Each trial's last finding, when it was tried for a failure alone."""

    def judge(self, gives_up: Callable[[Judged], bool] | None) -> Judged:
        counts = self._runner.sampling.episodes.looks
        if self._requirement.threshold is None:
            return self.measure(counts[-1])
        self._looks = counts
        return self._concluded(self._early_failure() or self._take_looks(counts, gives_up))

    def measure(self, episodes: int, without: str = "") -> Judged:
        if others := tuple(trial for trial in self._plan.trials if trial.name != without):
            self._plan = replace(self._plan, trials=others)
        return self._concluded(self._take_looks([episodes]))

    def _take_looks(
        self, counts: Sequence[int], gives_up: Callable[[Judged], bool] | None = None
    ) -> Judged:
        confidence, threshold = self._runner.sampling.confidence, self._requirement.threshold
        return take_looks(counts, confidence, threshold, self._attempt, gives_up)

    def _concluded(self, worst: Judged) -> Judged:
        self._runner.note_failures(self._seen, self._plan.rule, self._plan.metric)
        if curves := training_curves(self._seen, self._runner):
            worst = replace(worst, details=worst.details.having(training=curves))
        return replace(worst, env_steps=self._env_steps())

    def _early_failure(self) -> Judged | None:
        if not (episodes := self._runner.early_look):
            return None
        error = error_of_early_look(self._runner.sampling.confidence)
        self._look = Look(episodes, error, is_last=False, is_early=True)
        with suppress(_TooFew):
            trials = self._untrained or self._plan.trials
            if not self._precheck(episodes) and self._any_fails(trials, episodes):
                found = self._worst_of(self._tried)
                note = [] if found.details.exact else [caveats.failed_early(episodes)]
                return replace(found, notes=(*found.notes, *note))
        return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A flag that the first few episodes never report may yet come in the others."""
        try:
            yield
        except GateError:
            if self._look.is_early:
                raise _TooFew from None
            raise

    def _attempt(self, look: Look) -> tuple[Judged, bool]:
        self._look = look
        findings: dict[str | None, Judged]
        if obstacle := self._precheck(look.episodes):
            self._findings = {None: self._blocked(obstacle, look.episodes)}
            return self._findings[None], obstacle.final
        self._findings = findings = self._try_all(look.episodes)
        settled = [finding.verdict for finding in findings.values() if finding.final]
        is_settled = len(settled) == len(findings) or bool(set(settled) - {Verdict.PASS})
        return self._worst_of(findings), is_settled

    @property
    def _untrained(self) -> list[Trial]:
        return [trial for trial in self._plan.trials if not with_goals(trial.conditions)]

    @property
    def _passed(self) -> dict[str | None, Judged]:
        """At earlier looks. A pass lapses once an episode is worse than it assumed possible."""
        lowest = self._lowest_seen() if self._plan.metric == "return" else math.inf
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
        while trials != (trials := self._open(self._plan.trials)):
            self._gather(_conditions_of(trials), episodes)
        passed = self._passed
        return passed | {trial.name: self._try(trial, episodes) for trial in trials}

    def _first_failure(self, episodes: int) -> dict[str | None, Judged]:
        """If a trial fails before all have been played and audited, return what was found."""
        if not self._looks:
            self._widen_if_gradients_mislead(episodes)
            return self._failure_before_training(episodes)
        if len(self._plan.trials) == 1:
            return {}
        first = self._open(self._untrained)
        if not self._any_fails(first, episodes):
            self._widen_if_gradients_mislead(episodes)
            names = {trial.name for trial in first}
            rest = [trial for trial in self._open(self._plan.trials) if trial.name not in names]
            if not self._any_fails(rest, episodes):
                return {}
        return self._tried | self._passed

    def _any_fails(self, trials: Sequence[Trial], episodes: int) -> bool:
        """Play them in turn until one does: the lowest so far first, and any training last."""

        def order(trial: Trial) -> tuple[bool, float]:
            found = self._tried.get(trial.name)
            return bool(with_goals(trial.conditions)), self._standing(found) if found else math.inf

        untrained = (trial for trial in trials if not with_goals(trial.conditions))
        with self._runner.expecting(self._missing(_conditions_of(untrained), episodes), episodes):
            for trial in sorted(trials, key=order):
                finding = self._try(trial, episodes, may_pass=False)
                if self._look.is_early and finding.obstructed:
                    continue  # so few episodes decide nothing but a plain failure
                self._tried[trial.name] = finding
                if finding.verdict == Verdict.FAIL:
                    return True
        return False

    def _failure_before_training(self, episodes: int) -> dict[str | None, Judged]:
        if not 0 < len(cheap := self._untrained) < len(self._plan.trials):
            return {}
        self._gather(_conditions_of(cheap), episodes)
        findings = {trial.name: self._try(trial, episodes) for trial in cheap}
        return findings if any(x.verdict == Verdict.FAIL for x in findings.values()) else {}

    def _widen_if_gradients_mislead(self, episodes: int) -> None:
        if not (wider := self._attack and self._attack.without_trust_in_gradients()):
            return
        conditions = _conditions_of(self._plan.trials)
        greedy = [x for x in conditions if x.threat and x.threat.attack.without_gradients()]
        if not greedy:
            return
        is_audited = self._runner.sampling.audit
        if missing_attack(self._gather(greedy, episodes)) or (
            is_audited and failed_audit(greedy, self._runner)
        ):
            self._attack, self._excused = wider, set(greedy)
            widened = self._requirement.model_copy(update={"attack": wider})
            self._plan = widened.plan(self._runner.shipped)

    def _wanted(self, conditions: list[Condition]) -> list[Condition]:
        """A ratio reads random episodes, and so does a mean whose worst episode is unknown."""
        plan, is_stated = self._plan, self._runner.sampling.worst_return is not None
        is_spared = is_stated and plan.metric == "return" and not plan.is_ratio
        return [*conditions, RANDOM] if plan.needs_random and not is_spared else conditions

    def _missing(self, conditions: list[Condition], episodes: int) -> list[Condition]:
        return [x for x in self._wanted(conditions) if len(self._seen.get(x, ())) < episodes]

    def _gather(self, conditions: list[Condition], episodes: int) -> Records:
        self._seen |= self._runner.records(self._missing(conditions, episodes), episodes)
        return {x: self._seen[x][:episodes] for x in self._wanted(conditions)}

    def _lowest_seen(self) -> float:
        own = (rows for condition, rows in self._seen.items() if condition != RANDOM)
        return min((record.total_reward for rows in own for record in rows), default=math.inf)

    def _evidence(self, conditions: list[Condition], episodes: int) -> Evidence:
        records, runner = self._gather(conditions, episodes), self._runner
        # Against a ratio's failure, the imaginary episode is a clean crash that goes perfectly
        # under the threat. It would outweigh total collapse in all of a few real episodes.
        is_lenient = self._look.is_early and self._plan.is_ratio
        return Evidence(
            records,
            runner.sampling,
            runner.loaded.environment.spec.success,
            self._plan.metric,
            self._look.error,
            self._lowest_seen(),
            frozenset(filter(runner.is_exact, records)),
            self._look.is_last,
            looks=self._looks,
            early_look=runner.early_look,
            as_seen=frozenset([CLEAN, RANDOM] if is_lenient else []),
        )

    def _distinct(self, evidence: Evidence) -> list[int]:
        """Under the condition that reaches furthest into the task: the last that is not random."""
        condition = next(
            condition for condition in reversed(evidence.records) if condition != RANDOM
        )
        return self._runner.distinct(condition, evidence.records[condition])

    def _precheck(self, episodes: int) -> Obstacle | None:
        if (precheck := self._plan.precheck) is None:
            return None
        evidence = self._evidence([CLEAN], episodes)
        distinct = self._distinct(evidence)
        has_repeats = 1 < len(distinct) < episodes
        with self._reading():
            obstacle = precheck(evidence)
            return obstacle or (precheck(evidence.only(distinct)) if has_repeats else None)

    def _is_exact(self, evidence: Evidence) -> bool:
        return evidence.records.keys() - evidence.exact <= ({RANDOM} - self._in_value())

    def _in_value(self) -> set[Condition]:
        """Random episodes are part of the value only where they are the floor."""
        is_floor = self._plan.is_ratio and self._runner.sampling.floor == "random"
        return {RANDOM} if is_floor else set()

    def _read(self, trial: Trial, evidence: Evidence, distinct: list[int]) -> tuple[Reading, str]:
        """With a note on how its episodes were counted."""
        reading, env = trial.read(evidence), self._runner.loaded.environment.spec
        episodes = len(next(iter(evidence.records.values())))
        if self._is_exact(evidence):
            return caveats.made_exact(reading), caveats.EXACT
        if len(distinct) == episodes:
            return reading, caveats.ONE_START if env.deterministic else ""
        if len(distinct) == 1:
            return replace(reading, obstacle=caveats.one_episode(env.id, episodes)), ""
        note = caveats.few_episodes(env.id, len(distinct), episodes)
        return caveats.counted_once(reading, trial.read(evidence.only(distinct))), note

    @staticmethod
    def _blocked(obstacle: Obstacle, episodes: int) -> Judged:
        return Finding(
            obstacle.verdict,
            None,
            episodes,
            EpisodeDetails(),
            (obstacle.reason,),
            final=obstacle.final,
            obstructed=True,
        )

    def _try(self, trial: Trial, episodes: int, *, may_pass: bool = True) -> Judged:
        """Unless it `may_pass`, this spares the audits and controls that only a pass needs."""
        evidence = self._evidence(list(trial.conditions), episodes)
        distinct, is_exact = self._distinct(evidence), self._is_exact(evidence)
        with self._reading():
            reading, counting = self._read(trial, evidence, distinct)
        if reading.interval is None:
            assert reading.obstacle is not None
            return self._blocked(reading.obstacle, episodes)
        verdict = self._by_interval(reading, reading.interval)
        is_hasty = verdict == Verdict.FAIL and not is_exact and self._is_hasty(reading)
        if is_hasty or (verdict == Verdict.PASS and not may_pass):
            verdict = Verdict.INCONCLUSIVE
        final = verdict != Verdict.INCONCLUSIVE
        notes = [] if verdict == Verdict.PASS else [reading.note]
        trusted = {x: rows for x, rows in evidence.records.items() if x not in self._excused}
        obstacle = missing_attack(trusted) or reading.obstacle
        if verdict == Verdict.PASS or self._requirement.threshold is None:
            obstacle = obstacle or weak_threat(trusted, self._seen, self._runner)
        obstacle = obstacle or hollow_threat(self._seen)
        if not obstacle and (verdict == Verdict.PASS or self._limit is not None):
            obstacle = self._against_a_pass(trial, evidence)
            if obstacle and verdict != Verdict.PASS and self._requirement.threshold is not None:
                obstacle = replace(obstacle, final=False)  # more episodes may show a failure
        if obstacle:
            notes.insert(0, obstacle.reason)
            if verdict != Verdict.FAIL:
                verdict, final = obstacle.verdict, obstacle.final
        elif not final:
            notes.append(self._how_many_more(reading.interval, len(distinct)))
        always, if_passed = [counting], caveats.of_any_pass(evidence)
        if_passed.append(short_training(trial.conditions, self._runner))
        if self._plan.needs_random and not is_exact:
            always += caveats.refuted_worst_return(evidence)
            if_passed.append(caveats.of_a_mean(evidence, len(distinct)))
        if reason := self._requirement.reason:
            if_passed.append(f"it was not shown that this could fail. Its stated reason: {reason}")
        details = self._details(trial, evidence, reading)
        if details.gradient_free:
            greedy = "its greedy attacks are" if self._has_training else "it was attacked by"
            always.append(f"the victim has no gradients, so {greedy} `square` alone.")
        if self._excused:
            always.append("the victim's gradients proved weak, so `square` joined the ensemble.")
        return Finding(
            verdict,
            reading.interval,
            1 if is_exact else len(distinct),
            details.having(exact=True) if is_exact else details,
            tuple(filter(None, notes + always + (if_passed if verdict == Verdict.PASS else []))),
            final=final,
            obstructed=bool(obstacle),
            is_hollow=bool(obstacle and obstacle.is_hollow),
            distinct=tuple(distinct),
            if_passed=tuple(filter(None, always + if_passed)),
        )

    def _is_hasty(self, reading: Reading) -> bool:
        """Whether an early failure of a mean rests on no episode being better than those seen."""
        plan, threshold = self._plan, self._requirement.threshold
        is_open_mean = plan.needs_random and plan.metric != "success"
        if not (self._look.is_early and is_open_mean and threshold is not None):
            return False
        if (influence := reading.influence) is None:
            return True
        if self._requirement.BOUND == "max":
            influence, threshold = -influence, -threshold
        # A ratio's bound already imagines an episode as good as the best clean one.
        error = self._look.error * (2 if plan.is_ratio else 1)
        return not influence.is_clearly_under(threshold, error)

    def _against_a_pass(self, trial: Trial, evidence: Evidence) -> Obstacle | None:
        requirement = self._requirement
        limit = requirement.threshold if self._limit is None else self._limit
        assert limit is not None
        is_bounded_mean = self._plan.needs_random and not self._is_exact(evidence)
        if is_bounded_mean and (unknown := caveats.unknown_worst(evidence)):
            return unknown
        if requirement.reason or not self._has_controls:
            return None
        return Controls(self._plan, trial, evidence, self._runner, requirement, limit).objection()

    @property
    def _has_training(self) -> bool:
        return any(with_goals(trial.conditions) for trial in self._plan.trials)

    def _details(self, trial: Trial, evidence: Evidence, reading: Reading) -> EpisodeDetails:
        details, runner = dict[str, object](), self._runner
        if (share := attacked_share(evidence.records)) is not None:
            details["attacked_share"] = share
        if self._plan.needs_random:
            details["worst_return"] = evidence.worst
        if rule := self._plan.rule:
            simulator = runner.loaded.environment.simulator
            details["unit"] = simulator.signal_units.get(rule.signal or "", "")
            details["ending"] = simulator.ending
        threats = [condition.threat for condition in trial.conditions if condition.threat]
        if any(each.objective for each in threats) and not runner.shipped.has_gradients:
            details["gradient_free"] = True
        if any(getattr(each.attack, "scale", None) == "std" for each in threats):
            details["deviations"] = runner.deviations()
        if aim := aim_of(trial.conditions, evidence.records, runner):
            details["aim"] = aim
        is_exact = evidence.exact.issuperset(trial.conditions)
        blocks = [range(1), *runner.blocks] if is_exact else runner.blocks
        details["worst_episode"] = worst_episode(evidence.records, runner, blocks, reading.culprits)
        if reading.influence:
            details["by_episode"] = {trial.name or "": ByEpisode(**vars(reading.influence))}
        return reading.details.having(**details)

    def _by_interval(self, reading: Reading, interval: Interval) -> Verdict:
        threshold = self._requirement.threshold
        if threshold is None:
            return Verdict.INCONCLUSIVE
        if reading.second and reading.second.high < threshold:
            return Verdict.FAIL
        return decide(interval, self._requirement.BOUND, threshold)

    def _how_many_more(self, interval: Interval, episodes: int) -> str:
        threshold = self._requirement.threshold
        if threshold is None:
            return ""
        needed = episodes_needed(interval, threshold, episodes)
        if needed is None and self._plan.rule and math.isinf(interval.high - interval.low):
            return f"{episodes} episodes are too few to bound it. Raise `episodes.max`."
        if needed is None:
            return f"{episodes} episodes do not separate the value from the threshold."
        return (
            f"{episodes} episodes do not decide it; about {needed} would, if the value stays. "
            "Raise `episodes.max`."
        )

    def _standing(self, finding: Judged) -> float:
        """Lower is worse."""
        sign = 1 if self._requirement.BOUND == "min" else -1
        return sign * finding.interval.value if finding.interval else -math.inf

    def _worst_of(self, findings: dict[str | None, Judged]) -> Judged:
        """The gravest trial speaks for the check, and the bound to be cleared covers them all."""
        names = [trial.name for trial in self._plan.trials]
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

    def _env_steps(self) -> int:
        counted = self._seen.keys() - ({RANDOM} - self._in_value())
        rows = (self._seen[x][:1] if self._runner.is_exact(x) else self._seen[x] for x in counted)
        return sum(record.steps for row in rows for record in row)
