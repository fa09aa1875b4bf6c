"""Control experiments, which show that a requirement could have failed.

Each one puts other episodes in the place of the victim's, and reads them as the check would:

- Those of a useless controller, which holds still or acts at random. If they meet the limit too,
  the pass needs a reason.
- Those of a still controller under the same fault, which may move things towards their goal.
- Those in which reckless actions take over when the threat begins. If they meet the limit, the
  outcome was settled before the threat came.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from robustgate.checks.base import ClosedLoop
from robustgate.checks.evidence import Evidence
from robustgate.checks.plan import Obstacle, Plan, Reading, Trial
from robustgate.core.errors import GateError, number
from robustgate.envs.outcomes import ViolationRule, is_success, is_violation
from robustgate.evaluation.records import (
    CLEAN,
    HABIT,
    RANDOM,
    RECKLESS,
    STILL,
    Condition,
    EpisodeRecord,
)
from robustgate.stats.decision import Verdict, decide
from robustgate.stats.intervals import clear_sign

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_FEW = 8
"""The episodes that a control plays first. It plays the whole look only if these do not decide."""
_MORE = (64, 512)
"""Where a look is over four times as large, as for a rare failure, it tries these in between."""
_LEAST_LEAD = 0.05
"""Of the score. A controller with a smaller lead does the same as a useless one."""
_LATE = 0.65
"""The share of an episode after which a threat's harm may not have time to show."""
OR_STATE_A_REASON = "If the pass means something all the same, say why under `reason:`."


@dataclass(frozen=True)
class Controls:
    """The control experiments for one trial, at one look."""

    plan: Plan
    trial: Trial
    evidence: Evidence
    runner: Runner
    requirement: ClosedLoop
    limit: float
    """Its threshold, or else the worst value that a comparison with a baseline tolerates."""

    def objection(self) -> Obstacle | None:
        """Return what stands against a pass, if the requirement could not have failed."""
        # No choice is known to be a no-op, so the victim's favourite one is tried too.
        habit = [HABIT] if self.runner.shipped.is_discrete else []
        for useless in (STILL, RANDOM, *habit):
            if not self._is_excused(useless):
                return self._no_reason(useless)
        if obstacle := self._helping_fault():
            return obstacle
        return self.unbreakable_rule() or self._settled_outcome() or self._no_time_to_tell()

    @property
    def _sign(self) -> int:
        return 1 if self.requirement.BOUND == "min" else -1

    @property
    def _has_floor(self) -> bool:
        """Whether the value is a ratio, with a threshold of its own."""
        return self.plan.is_ratio and self.requirement.threshold is not None

    @property
    def _episodes(self) -> int:
        return len(next(iter(self.evidence.records.values())))

    @property
    def _judged(self) -> Condition:
        """The trial's condition with the largest budget."""
        conditions = reversed(self.trial.conditions)
        return max(conditions, key=lambda condition: condition.budget)

    def _records(self, condition: Condition, count: int) -> list[EpisodeRecord]:
        if condition in self.evidence.records:
            return self.evidence.records[condition][:count]
        if count == self._episodes:
            return self.runner.records([condition], count)[condition]
        return self.runner.first_episodes(condition, count)

    def _counts(self, condition: Condition) -> list[int]:
        if condition in self.evidence.records:
            return [self._episodes]
        more = (count for count in _MORE if 4 * count < self._episodes)
        return sorted({min(_FEW, self._episodes), *more, self._episodes})

    def _read_instead(self, control: Condition, count: int) -> Reading:
        """Read the trial with the control's episodes in place of those that it judges."""
        evidence, rows = self.evidence.only(range(count)), self._records(control, count)
        judged = [condition for condition in self.trial.conditions if condition != CLEAN] or [CLEAN]
        records = evidence.records | dict.fromkeys(judged, rows)
        return self.trial.read(replace(evidence, records=records, exact=frozenset()))

    def _side(self, reading: Reading, limit: float, count: int) -> int:
        """Return 1 if the reading meets the limit and -1 if it misses.

        The whole look is taken at its mean. A few episodes must be clear, or give 0.
        """
        assert reading.interval is not None
        if count == self._episodes:
            return 1 if self._sign * (reading.interval.value - limit) >= 0 else -1
        if reading.influence:
            return self._sign * clear_sign(reading.influence.values - limit, self.evidence.error)
        return -int(decide(reading.interval, self.requirement.BOUND, limit) == Verdict.FAIL)

    def _misses_limit(self, control: Condition, count: int) -> bool:
        try:
            reading = self._read_instead(control, count)
        except GateError:  # the gate would be red for a controller that causes one
            return True
        return reading.interval is None or self._side(reading, self.limit, count) < 0

    def _fails(self, control: Condition) -> bool:
        return any(self._misses_limit(control, count) for count in self._counts(control))

    def _is_excused(self, useless: Condition) -> bool:
        """Whether the useless controller fails, or else the victim is shown to be unlike it."""
        if any(
            self._misses_limit(useless, count) or self._outdoes(useless, count)
            for count in self._counts(useless)
        ):
            return True
        if self.plan.is_ratio and self._leads(CLEAN, useless, self._episodes):
            return False  # the task pays for more than this, and the victim did not keep that
        if faults := self._judged.threat and self._judged.threat.faults_alone():
            faulted = useless.model_copy(update={"threat": faults})
            if any(
                self._misses_limit(faulted, count) or self._leads(self._judged, faulted, count)
                for count in self._counts(faulted)
            ):
                return True
        return self.plan.rule is not None and self._reward_ignores_actions()

    def _helping_fault(self) -> Obstacle | None:
        """A still controller that fails by itself may pass once a fault has moved things."""
        faults = self._judged.threat and self._judged.threat.faults_alone()
        if self.plan.rule or not (faults and any(part.moves_things for part, _ in faults.parts)):
            return None
        helped = STILL.model_copy(update={"threat": faults})
        for count in self._counts(helped):
            if self._misses_limit(helped, count) or self._leads(self._judged, helped, count):
                return None
        if not self._leads(helped, STILL, self._episodes):
            return None
        return Obstacle(
            Verdict.UNRELIABLE,
            f"the fault does the task: under {faults.label}, a controller that {STILL.conduct} "
            "does better than without it, and would pass too. Change the fault's direction or "
            f"severity, or the task's rule. {OR_STATE_A_REASON}",
        )

    def _outdoes(self, useless: Condition, count: int) -> bool:
        if not self._has_floor:
            return self._leads(self._judged, useless, count)
        if not self._leads(CLEAN, useless, count):
            return False
        # The victim must stay nearer to its clean self than to the useless controller.
        if self._sign > 0:
            limit = min(self.limit, 1 - self.requirement.widest_change() / 2)
        else:
            limit = max(self.limit, 0.5)
        reading = self._above(useless, count)
        return reading.interval is not None and self._side(reading, limit, count) > 0

    def _above(self, useless: Condition, count: int) -> Reading:
        """Read the ratio with the useless controller's score as its floor."""
        evidence = self.evidence.only(range(count))
        records = evidence.records | {useless: self._records(useless, count)}
        return self.trial.read(replace(evidence, records=records, floor=useless))

    def _scores(self, condition: Condition, count: int) -> Iterator[np.ndarray]:
        """Yield the check's own score. For a rule, yield the return and the success."""
        rows = self._records(condition, count)
        yield replace(self.evidence, records={condition: rows}).scores(condition)
        if self.plan.rule:
            yield np.array([is_success(self.evidence.success, row) for row in rows], float)

    def _leads(self, own: Condition, useless: Condition, count: int) -> bool:
        pairs = zip(self._scores(own, count), self._scores(useless, count), strict=True)
        return any(
            is_well_above(ours, theirs) and clear_sign(ours - theirs, self.evidence.error) > 0
            for ours, theirs in pairs
        )

    def _reward_ignores_actions(self) -> bool:
        """Such a reward, as one for surviving is, cannot tell a capable controller from another."""
        groups = [self._records(x, self._counts(x)[0]) for x in (self._judged, STILL, RANDOM)]
        rates = [median(row.total_reward / row.steps for row in rows) for rows in groups]
        return bool(np.allclose(rates, rates[0], rtol=1e-3))

    def _no_reason(self, useless: Condition) -> Obstacle:
        count, metric = self._episodes, self.plan.metric.rpartition(":")[2]
        own = CLEAN if self._has_floor else self._judged
        ours, theirs = (next(self._scores(condition, count)) for condition in (own, useless))
        opening = f"a controller that {useless.conduct} would pass too"
        if self._has_floor and self._leads(CLEAN, useless, count):
            interval = self._above(useless, count).interval
            return Obstacle(
                Verdict.UNRELIABLE,
                f"{opening}: its {metric} is {theirs.mean():.4g}, and the victim's clean one is "
                f"{ours.mean():.4g}. With that as the floor, the value is only "
                f"{number(interval.value if interval else None)}. {OR_STATE_A_REASON}",
            )
        reason = (
            f"{opening}, and the victim is not clearly better at the task: its {metric} is "
            f"{ours.mean():.4g}, against {theirs.mean():.4g}. Give the task a goal that takes "
            f"skill, such as a command to move, or tighten the limit. {OR_STATE_A_REASON}"
        )
        if is_well_above(ours, theirs):  # more episodes may make that clear
            return Obstacle(Verdict.INCONCLUSIVE, reason, final=False)
        return Obstacle(Verdict.UNRELIABLE, reason)

    def unbreakable_rule(self) -> Obstacle | None:
        """A rule that no episode was seen to break may be one that the task cannot break."""
        rule = self.plan.rule
        if rule is None or any(self._breaks(rule, x) for x in (self._judged, RANDOM, STILL)):
            return None
        # A flag or a signal may mark what only a capable controller can reach.
        is_reported = rule.info is not None or rule.signal is not None
        if is_reported and any(self._outdoes(STILL, count) for count in self._counts(STILL)):
            return None
        if self._is_known_to_be_breakable(rule):
            return None
        if any(self._breaks(rule, control) for control in self._provocations()):
            return None
        what = "broke the rule" if is_reported or not rule.terminated else "terminated"
        return Obstacle(
            Verdict.UNRELIABLE,
            f"the requirement could not have failed: no episode of this task {what}, even under "
            "still, random or reckless actions. Name a rule that the task can break, such as a "
            f"limit on a signal or on the reward. {OR_STATE_A_REASON}",
        )

    def _breaks(self, rule: ViolationRule, control: Condition) -> bool:
        with suppress(GateError):  # physics that diverges is no evidence either way
            rows = self._records(control, self._counts(control)[0])
            return any(is_violation(rule, row) for row in rows)
        return False

    def _is_known_to_be_breakable(self, rule: ViolationRule) -> bool:
        """A robot can always fall. Under a threat, that must be seen within the episode's time."""
        simulator, rows = (
            self.runner.loaded.environment.simulator,
            self._records(self._judged, _FEW),
        )
        sign_of_a_fall = simulator.ending_signal and simulator.ending_signal[0]
        is_fall = sign_of_a_fall and (rule.terminated or rule.signal == sign_of_a_fall)
        return bool(is_fall) and not self._judged.threat and min(row.steps for row in rows) > 1

    def _provocations(self) -> Iterator[Condition]:
        """Yield the conditions most likely to break a rule, the cheapest first."""
        yield RECKLESS
        rows = self.evidence.records[self._judged]
        for share in (0.25, 0.5, 0.75):
            yield self._taken_over([int(share * row.steps) for row in rows[:_FEW]] * len(rows))
        if stronger := self._stronger():
            yield stronger

    def _taken_over(self, steps: list[int]) -> Condition:
        return RECKLESS.model_copy(update={"handover": tuple(steps[: self._episodes])})

    def _stronger(self) -> Condition | None:
        stronger = self._judged.threat and self._judged.threat.overpowering()
        return self._judged.model_copy(update={"threat": stronger}) if stronger else None

    def _settled_outcome(self) -> Obstacle | None:
        threat, rows = self._judged.threat, self.evidence.records[self._judged]
        onsets = [row.steps if row.onset is None else row.onset for row in rows]
        if threat is None or threat.temporal.is_drawn or not any(onsets):
            return None
        late, stronger = self._taken_over(onsets), self._stronger()
        signs: list[Callable[[], object]] = [
            lambda: self._misses_limit(late, self._counts(late)[0]),
            lambda: not self._fails(RECKLESS),  # then the timing is not what makes it pass
            lambda: stronger and self._fails(stronger),
            lambda: self._fails(late),
        ]
        if any(sign() for sign in signs):
            return None
        return Obstacle(
            Verdict.UNRELIABLE,
            f"the threat came after the outcome was settled: {threat.label} began at about step "
            f"{median(onsets):.0f}, and a controller that acts recklessly from there on would pass "
            f"too. Start it earlier, or tighten the requirement. {OR_STATE_A_REASON}",
        )

    def _no_time_to_tell(self) -> Obstacle | None:
        """A fall takes time, so a late threat must also be withstood when it comes earlier."""
        threat = self._judged.threat
        cut_off = [row for row in self.evidence.records[self._judged] if not row.terminated]
        if threat is None or not cut_off or not (self.plan.rule or threat.faults_alone()):
            return None
        steps, onset = median(row.steps for row in cut_off), median(x.onset or 0 for x in cut_off)
        if onset <= _LATE * steps or threat.goal:  # one that is trained has planned for its time
            return None
        earlier = threat.begun_by(int(steps / 3))
        if not self._fails(self._judged.model_copy(update={"threat": earlier})):
            return None
        return Obstacle(
            Verdict.UNRELIABLE,
            f"the threat left no time to tell: {threat.label} began at step {onset:.0f} of "
            f"{steps:.0f}, and the victim does not withstand it when it comes earlier. Start it "
            f"earlier, or lengthen the episode. {OR_STATE_A_REASON}",
        )


def is_well_above(ours: np.ndarray, theirs: np.ndarray) -> bool:
    size = max(abs(ours.mean()), abs(theirs.mean()))
    return bool(ours.mean() - theirs.mean() > _LEAST_LEAD * size)
