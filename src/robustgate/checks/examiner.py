"""Gathers the episodes of one look, and turns one trial's reading of them into a finding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from robustgate.checks import caveats
from robustgate.checks.base import ClosedLoop, Finding
from robustgate.checks.controls import Controls
from robustgate.checks.details import ByEpisode, EpisodeDetails
from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import (
    aim_of,
    attacked_share,
    hollow_threat,
    missing_attack,
    short_training,
    weak_threat,
    with_goals,
    worst_episode,
)
from robustgate.checks.language import LanguageControls
from robustgate.checks.looks import Judged, Look
from robustgate.checks.plan import Obstacle, Plan, Reading, Trial
from robustgate.core.errors import GateError
from robustgate.evaluation.records import CLEAN, RANDOM, Condition, Records
from robustgate.stats.decision import (
    Verdict,
    decide,
    episodes_needed,
    flawless_needed,
)
from robustgate.stats.intervals import Interval

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


class TooFew(Exception):
    """The early look's episodes cannot be read."""


class Examiner:
    look: Look
    """The one that is being taken."""

    def __init__(
        self,
        requirement: ClosedLoop,
        plan: Plan,
        runner: Runner,
        limit: float | None,
        has_controls: bool,
    ) -> None:
        """With a `limit`, a finding reports all that stands against meeting it."""
        self._requirement, self.plan, self._runner = requirement, plan, runner
        self._limit, self._has_controls = limit, has_controls
        self.seen: Records = {}
        self.excused: set[Condition] = set()
        """Gradient attacks of an ensemble that proved weak. They must still be withstood."""
        self.looks: tuple[int, ...] = ()
        """Those of a verdict. A measurement has none."""

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A flag that the first few episodes never report may yet come in the others."""
        try:
            yield
        except GateError:
            if self.look.is_early:
                raise TooFew from None
            raise

    def _wanted(self, conditions: list[Condition]) -> list[Condition]:
        """A ratio reads random episodes, and so does a mean whose worst episode is unknown."""
        plan, is_stated = self.plan, self._runner.sampling.worst_return is not None
        is_spared = is_stated and plan.metric == "return" and not plan.is_ratio
        return [*conditions, RANDOM] if plan.needs_random and not is_spared else conditions

    def missing(self, conditions: list[Condition], episodes: int) -> list[Condition]:
        return [x for x in self._wanted(conditions) if len(self.seen.get(x, ())) < episodes]

    def gather(self, conditions: list[Condition], episodes: int) -> Records:
        missing = self.missing(conditions, episodes)
        self.seen |= {x: [] for x in missing if x in self.seen}  # so as not to hold them twice
        self.seen |= self._runner.records(missing, episodes)
        return {x: self.seen[x][:episodes] for x in self._wanted(conditions)}

    def lowest_seen(self) -> float:
        own = (rows for condition, rows in self.seen.items() if condition != RANDOM)
        return min((record.total_reward for rows in own for record in rows), default=math.inf)

    def _evidence(self, conditions: list[Condition], episodes: int) -> Evidence:
        records, runner = self.gather(conditions, episodes), self._runner
        # Against a ratio's failure, the imaginary episode is a clean crash that goes perfectly
        # under the threat. It would outweigh total collapse in all of a few real episodes.
        is_lenient = self.look.is_early and self.plan.is_ratio
        return Evidence(
            records,
            runner.sampling,
            runner.loaded.environment.spec.success,
            self.plan.metric,
            self.look.error,
            self.lowest_seen(),
            frozenset(filter(runner.is_exact, records)),
            self.look.is_last,
            looks=self.looks,
            early_look=runner.early_look,
            as_seen=frozenset([CLEAN, RANDOM] if is_lenient else []),
        )

    def _distinct(self, evidence: Evidence) -> list[int]:
        """Under the condition that reaches furthest into the task: the last that is not random."""
        condition = next(
            condition for condition in reversed(evidence.records) if condition != RANDOM
        )
        return self._runner.distinct(condition, evidence.records[condition])

    def precheck(self, episodes: int) -> Obstacle | None:
        if (precheck := self.plan.precheck) is None:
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
        is_floor = self.plan.is_ratio and self._runner.sampling.floor == "random"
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
    def blocked(obstacle: Obstacle, episodes: int) -> Judged:
        return Finding(
            obstacle.verdict,
            None,
            episodes,
            EpisodeDetails(),
            (obstacle.reason,),
            final=obstacle.final,
            obstructed=True,
        )

    def examine(self, trial: Trial, episodes: int, *, may_pass: bool = True) -> Judged:
        """Unless it `may_pass`, this spares the audits and controls that only a pass needs."""
        evidence = self._evidence(list(trial.conditions), episodes)
        distinct, is_exact = self._distinct(evidence), self._is_exact(evidence)
        with self._reading():
            reading, counting = self._read(trial, evidence, distinct)
        if reading.interval is None:
            assert reading.obstacle is not None
            return self.blocked(reading.obstacle, episodes)
        verdict = self._by_interval(reading, reading.interval)
        is_hasty = verdict == Verdict.FAIL and not is_exact and self._is_hasty(reading)
        if is_hasty or (verdict == Verdict.PASS and not may_pass):
            verdict = Verdict.INCONCLUSIVE
        final = verdict != Verdict.INCONCLUSIVE
        notes = [] if verdict == Verdict.PASS else [reading.note]
        trusted = {x: rows for x, rows in evidence.records.items() if x not in self.excused}
        obstacle = missing_attack(trusted) or reading.obstacle
        if verdict == Verdict.PASS or self._requirement.threshold is None:
            obstacle = obstacle or weak_threat(trusted, self.seen, self._runner)
        obstacle = obstacle or hollow_threat(self.seen)
        of_language = ""
        is_measured = self._requirement.threshold is None or self._limit is not None
        if not obstacle and (verdict == Verdict.PASS or is_measured):
            obstacle, of_language = self._against_language(trial, evidence)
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
        always, if_passed = [counting, of_language], caveats.of_any_pass(evidence)
        if_passed.append(short_training(trial.conditions, self._runner))
        if self.plan.needs_random and not is_exact:
            always += caveats.refuted_worst_return(evidence)
            if_passed.append(caveats.of_a_mean(evidence, len(distinct)))
        if reason := self._requirement.reason:
            if_passed.append(
                f"nothing established that this could fail. Its stated reason: {reason}"
            )
        details = self._details(trial, evidence, reading)
        if details.gradient_free:
            greedy = "its greedy attacks are" if self._has_training else "it was attacked by"
            always.append(f"the victim has no gradients, so {greedy} `square` alone.")
        if self.excused:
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
        plan, threshold = self.plan, self._requirement.threshold
        is_open_mean = plan.needs_random and plan.metric != "success"
        if not (self.look.is_early and is_open_mean and threshold is not None):
            return False
        if (influence := reading.influence) is None:
            return True
        if self._requirement.BOUND == "max":
            influence, threshold = -influence, -threshold
        # A ratio's bound already imagines an episode as good as the best clean one.
        error = self.look.error * (2 if plan.is_ratio else 1)
        return not influence.is_clearly_under(threshold, error)

    def _against_a_pass(self, trial: Trial, evidence: Evidence) -> Obstacle | None:
        requirement = self._requirement
        limit = requirement.threshold if self._limit is None else self._limit
        assert limit is not None
        is_bounded_mean = self.plan.needs_random and not self._is_exact(evidence)
        if is_bounded_mean and (unknown := caveats.unknown_worst(evidence)):
            return unknown
        if requirement.reason or not self._has_controls:
            return None
        return Controls(self.plan, trial, evidence, self._runner, requirement, limit).objection()

    def _against_language(self, trial: Trial, evidence: Evidence) -> tuple[Obstacle | None, str]:
        """With a `reason`, a policy that ignores its instruction gets a note and may pass."""
        if not any(x.threat and x.threat.language_controls() for x in trial.conditions):
            return None, ""
        requirement = self._requirement
        limit = requirement.threshold if self._limit is None else self._limit
        controls = LanguageControls(
            self.plan,
            trial,
            evidence,
            self._runner,
            requirement,
            math.nan if limit is None else limit,
        )
        if (ignored := controls.ignored_instruction()) and not requirement.reason:
            return ignored, ""
        return controls.hidden_wording(), ignored.reason if ignored else ""

    @property
    def _has_training(self) -> bool:
        return any(with_goals(trial.conditions) for trial in self.plan.trials)

    def _details(self, trial: Trial, evidence: Evidence, reading: Reading) -> EpisodeDetails:
        details, runner = dict[str, object](), self._runner
        if (share := attacked_share(evidence.records)) is not None:
            details["attacked_share"] = share
        if self.plan.needs_random:
            details["worst_return"] = evidence.worst
        if rule := self.plan.rule:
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
        rate = self._requirement.rate_to_rule_out(threshold, self._runner.sampling)
        if self._requirement.IS_A_COUNT and rate and interval.value in (0, 1):
            # The bound on a count of none falls as 1 / n, far faster than that on a mean.
            flawless = flawless_needed(rate, 1 - self._runner.sampling.confidence)
            needed = flawless if flawless > episodes else needed
        if needed is None and self.plan.rule and math.isinf(interval.high - interval.low):
            return f"{episodes} episodes are too few to bound it. Raise `episodes.max`."
        if needed is None:
            return f"{episodes} episodes do not separate the value from the threshold."
        return (
            f"{episodes} episodes do not decide it; about {needed} would, if the value stays. "
            "Raise `episodes.max`."
        )

    def env_steps(self) -> int:
        counted = self.seen.keys() - ({RANDOM} - self._in_value())
        rows = (self.seen[x][:1] if self._runner.is_exact(x) else self.seen[x] for x in counted)
        return sum(record.steps for row in rows for record in row)
