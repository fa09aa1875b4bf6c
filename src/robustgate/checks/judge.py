"""Samples in growing looks until every trial has passed, one has not, or the cap is reached."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from robustgate.checks import caveats, repeats
from robustgate.checks.base import Finding
from robustgate.checks.controls import Controls
from robustgate.checks.details import ByEpisode, ByObjective, EpisodeDetails
from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import (
    attacked_share,
    failed_audit,
    hollow_threat,
    missing_attack,
    weak_threat,
    worst_episode,
)
from robustgate.checks.plan import Obstacle, Plan, Reading, Trial
from robustgate.checks.training import is_trained, short_training, training_curves
from robustgate.config.base import is_import_path
from robustgate.core.imports import import_object
from robustgate.envs.outcomes import require_breakable
from robustgate.evaluation.records import CLEAN, RANDOM, Condition, Records
from robustgate.stats.decision import Verdict, decide, episodes_needed, error_per_look
from robustgate.stats.intervals import Interval
from robustgate.threats.gradient import GradientAttack

if TYPE_CHECKING:
    from robustgate.checks.closed_loop import ClosedLoop
    from robustgate.evaluation.runner import Runner


Judged = Finding[EpisodeDetails]


def judge(
    requirement: ClosedLoop,
    runner: Runner,
    gives_up: Callable[[Judged], bool] | None = None,
    *,
    has_controls: bool = True,
) -> Judged:
    """With no threshold, this measures once, on the largest number of episodes.

    `gives_up` may end it at any look that is inconclusive, which can only forgo a verdict.
    `has_controls` is false for a step towards a stricter claim, whose own controls cover it.
    """
    looks = runner.sampling.episodes.looks
    looks = looks[-1:] if requirement.threshold is None else looks
    return _SequentialTest(requirement, runner, looks, has_controls=has_controls).conclude(gives_up)


def measure(
    requirement: ClosedLoop, runner: Runner, episodes: int, limit: float | None = None
) -> Judged:
    """Measure at one of the looks. With a `limit`, report all that stands against meeting it."""
    return _SequentialTest(requirement, runner, (episodes,), limit).conclude()


def require_runnable(requirement: ClosedLoop, runner: Runner) -> Plan:
    """Raises whatever refusal needs no episode."""
    plan = requirement.plan(runner.shipped)
    if is_import_path(plan.metric):
        import_object(plan.metric)
    if plan.rule:
        require_breakable(plan.rule, runner.loaded.environment.simulator)
    for condition in dict.fromkeys(x for trial in plan.trials for x in trial.conditions):
        runner.require_runnable(condition)
    return plan


class _SequentialTest:
    def __init__(
        self,
        requirement: ClosedLoop,
        runner: Runner,
        looks: tuple[int, ...],
        limit: float | None = None,
        has_controls: bool = True,
    ) -> None:
        self._requirement, self._runner = requirement, runner
        self._limit, self._has_controls = limit, has_controls
        self._plan = require_runnable(requirement, runner)
        self._looks = looks
        self._error = error_per_look(runner.sampling.confidence, len(self._looks))
        self._seen: Records = {}
        self._attack = getattr(requirement, "attack", None)
        self._excused: set[Condition] = set()
        """Gradient attacks of an ensemble that proved weak. They must still be withstood."""

    def conclude(self, gives_up: Callable[[Judged], bool] | None = None) -> Judged:
        findings: dict[str | None, Judged] = {}
        for episodes in self._looks:
            if obstacle := self._precheck(episodes):
                findings = {None: self._blocked(obstacle, episodes)}
            else:
                findings = self._look(episodes, findings)
            settled = [each.verdict for each in findings.values() if each.final]
            if len(settled) == len(findings) or set(settled) - {Verdict.PASS}:
                break
            so_far = self._worst_of(findings)
            if gives_up and so_far.verdict == Verdict.INCONCLUSIVE and gives_up(so_far):
                break
        worst = self._worst_of(findings)
        if curves := training_curves(self._seen, self._runner):
            worst = replace(worst, details=worst.details.having(training=curves))
        return replace(worst, env_steps=self._env_steps())

    def _look(self, episodes: int, earlier: dict[str | None, Judged]) -> dict[str | None, Judged]:
        passed = {name: each for name, each in earlier.items() if each.final}
        if self._attack and self._attack.is_ensemble:
            self._widen_if_gradients_mislead(episodes)
            if not earlier and (failed := self._cheap_failure(episodes)):
                return failed

        def open_trials() -> list[Trial]:
            trials = [trial for trial in self._plan.trials if trial.name not in passed]
            self._gather([each for trial in trials for each in trial.conditions], episodes)
            return trials

        trials = open_trials()
        # A pass that assumed no episode to be as bad as one of these is tried again.
        if self._plan.metric == "return":
            lowest = self._lowest_seen()
            assumed = {x: each.details.worst_return for x, each in passed.items()}
            passed = {x: passed[x] for x, each in assumed.items() if each is None or each <= lowest}
            trials = open_trials()
        return passed | {trial.name: self._try(trial, episodes) for trial in trials}

    def _widen_if_gradients_mislead(self, episodes: int) -> None:
        assert self._attack is not None
        conditions = (each for trial in self._plan.trials for each in trial.conditions)
        greedy = [x for x in conditions if x.threat and isinstance(x.threat.attack, GradientAttack)]
        if not greedy or not (wider := self._attack.without_trust_in_gradients()):
            return
        is_audited = self._runner.sampling.audit
        if missing_attack(self._gather(greedy, episodes)) or (
            is_audited and failed_audit(greedy, self._runner)
        ):
            self._attack, self._excused = wider, set(greedy)
            widened = self._requirement.model_copy(update={"attack": wider})
            self._plan = widened.plan(self._runner.shipped)

    def _cheap_failure(self, episodes: int) -> dict[str | None, Judged]:
        """The findings of the members that need no training, if one of them has failed."""
        cheap = [x for x in self._plan.trials if not any(map(is_trained, x.conditions))]
        self._gather([each for trial in cheap for each in trial.conditions], episodes)
        findings = {trial.name: self._try(trial, episodes) for trial in cheap}
        if all(each.verdict != Verdict.FAIL for each in findings.values()):
            return {}
        note = "this failure ended the check, so `learned` was not trained. It may do more harm."
        return {name: replace(each, notes=(*each.notes, note)) for name, each in findings.items()}

    def _gather(self, conditions: list[Condition], episodes: int) -> Records:
        wanted = conditions + [RANDOM] * self._plan.needs_random
        missing = [each for each in wanted if len(self._seen.get(each, ())) < episodes]
        self._seen |= self._runner.records(missing, episodes)
        return {condition: self._seen[condition][:episodes] for condition in wanted}

    def _lowest_seen(self) -> float:
        own = (rows for condition, rows in self._seen.items() if condition != RANDOM)
        return min(record.total_reward for rows in own for record in rows)

    def _evidence(self, conditions: list[Condition], episodes: int) -> Evidence:
        records, runner = self._gather(conditions, episodes), self._runner
        return Evidence(
            records,
            runner.sampling,
            runner.loaded.environment.spec.success,
            self._plan.metric,
            self._error,
            self._lowest_seen(),
            frozenset(filter(runner.is_exact, records)),
            episodes == self._looks[-1],
        )

    def _distinct(self, evidence: Evidence) -> list[int]:
        """Under the condition that reaches furthest into the task: the last that is not random."""
        condition = next(each for each in reversed(evidence.records) if each != RANDOM)
        return self._runner.distinct(condition, evidence.records[condition])

    def _precheck(self, episodes: int) -> Obstacle | None:
        if (precheck := self._plan.precheck) is None:
            return None
        evidence = self._evidence([CLEAN], episodes)
        distinct = self._distinct(evidence)
        has_repeats = 1 < len(distinct) < episodes
        return precheck(evidence) or (precheck(evidence.only(distinct)) if has_repeats else None)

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
            return repeats.made_exact(reading), repeats.EXACT
        if len(distinct) == episodes:
            return reading, repeats.ONE_START * env.deterministic
        if len(distinct) == 1:
            return replace(reading, obstacle=repeats.one_episode(env.id, episodes)), ""
        note = repeats.few_episodes(env.id, len(distinct), episodes)
        return repeats.counted_once(reading, trial.read(evidence.only(distinct))), note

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

    def _try(self, trial: Trial, episodes: int) -> Judged:
        evidence = self._evidence(list(trial.conditions), episodes)
        distinct, is_exact = self._distinct(evidence), self._is_exact(evidence)
        reading, counting = self._read(trial, evidence, distinct)
        if reading.interval is None:
            assert reading.obstacle is not None
            return self._blocked(reading.obstacle, episodes)
        verdict = self._by_interval(reading, reading.interval)
        final, notes = verdict != Verdict.INCONCLUSIVE, [reading.note] * (verdict != Verdict.PASS)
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
            tuple(filter(None, notes + always + if_passed * (verdict == Verdict.PASS))),
            final=final,
            obstructed=bool(obstacle),
            is_hollow=bool(obstacle and obstacle.is_hollow),
            distinct=tuple(distinct),
            if_passed=tuple(filter(None, always + if_passed)),
        )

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
        return any(is_trained(each) for trial in self._plan.trials for each in trial.conditions)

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
        threats = [each.threat for each in trial.conditions if each.threat]
        if any(each.objective for each in threats) and not runner.shipped.has_gradients:
            details["gradient_free"] = True
        if any(getattr(each.attack, "scale", None) == "std" for each in threats):
            details["deviations"] = runner.deviations()
        blocks = [range(1)] * bool(evidence.exact.issuperset(trial.conditions)) + runner.blocks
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

    def _worst_of(self, findings: dict[str | None, Judged]) -> Judged:
        """The gravest trial speaks for the check, and the bound to be cleared covers them all."""
        if len(findings) == 1:
            return next(iter(findings.values()))
        sign = 1 if self._requirement.BOUND == "min" else -1

        def gravity(name: str | None) -> tuple[int, float]:
            each = findings[name]
            return each.verdict.rank, sign * each.interval.value if each.interval else -math.inf

        name = min(findings, key=gravity)
        worst, interval = findings[name], findings[name].interval
        intervals = {key: each.interval for key, each in findings.items() if each.interval}
        if interval and sign > 0:
            interval = replace(interval, low=min(each.low for each in intervals.values()))
        elif interval:
            interval = replace(interval, high=max(each.high for each in intervals.values()))
        objectives = {
            key: ByObjective(
                **vars(x), verdict=findings[key].verdict, episodes=findings[key].episodes
            )
            for key, x in intervals.items()
        }
        details = worst.details.having(worst_objective=name, objectives=objectives)
        if own := worst.details.by_episode:
            others = {
                x: y for each in findings.values() for x, y in each.details.by_episode.items()
            }
            details = details.having(by_episode=own | others)
        episodes = max(each.episodes for each in findings.values())
        obstructed = any(each.obstructed for each in findings.values())
        return replace(
            worst, interval=interval, details=details, episodes=episodes, obstructed=obstructed
        )

    def _env_steps(self) -> int:
        counted = self._seen.keys() - ({RANDOM} - self._in_value())
        rows = (self._seen[x][:1] if self._runner.is_exact(x) else self._seen[x] for x in counted)
        return sum(record.steps for each in rows for record in each)
