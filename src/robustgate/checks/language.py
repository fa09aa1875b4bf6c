"""The control experiments for a pass under a threat to the instruction."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from robustgate.checks.controls import OR_STATE_A_REASON, Controls, is_well_above
from robustgate.checks.plan import Obstacle
from robustgate.core.errors import GateError, at, number
from robustgate.evaluation.records import Condition
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import clear_sign
from robustgate.threats.model import ThreatModel

_FEWEST_WITH_A_WORDING = 8


class LanguageControls(Controls):
    """Its `limit` is NaN for a measurement, which has none."""

    def ignored_instruction(self) -> Obstacle | None:
        """A policy that does as well when told something else withstands any wording."""
        threat = self._judged.threat
        assert threat is not None
        idle: dict[str, Condition] = {}
        for what, wrong in threat.language_controls().items():
            told = ThreatModel(attack=wrong, objective=None, temporal=threat.temporal, budget=1)
            control = Condition(threat=told, defense=self._judged.defense)
            # A victim may refuse an empty text, and has then read it.
            with suppress(GateError) if getattr(wrong, "text", None) == "" else at(f"with {what}"):
                if not any(self._does_worse(control, count) for count in self._counts(control)):
                    idle[what] = control
        if not idle:
            return None
        own, *others = (
            next(self._scores(condition, self._episodes))
            for condition in (self._own, *idle.values())
        )
        scores = " and ".join(
            f"{theirs.mean():.4g} with {what}" for what, theirs in zip(idle, others, strict=True)
        )
        figures = f"its {self.plan.metric.rpartition(':')[2]} is {own.mean():.4g} with its own"
        if threat.temporal.name != "full":
            scores += f" at the steps of {threat.temporal.label}"
        if all(is_well_above(own, theirs) for theirs in others):
            reason = (
                f"it is not yet clear that the policy follows language: {figures}, and {scores}."
            )
            return Obstacle(Verdict.INCONCLUSIVE, reason, final=False)
        reason = (
            f"the policy does as well without its instruction: {figures}, and {scores}. A pass "
            "under a threat to the text therefore proves nothing about language."
        )
        if not self.requirement.reason:
            reason += (
                " Test it in a scene that allows several tasks, and name one of the others under "
                f"`other`. {OR_STATE_A_REASON}"
            )
        return Obstacle(Verdict.UNRELIABLE, reason)

    @property
    def _own(self) -> Condition:
        return Condition(defense=self._judged.defense)

    def _does_worse(self, control: Condition, count: int) -> bool:
        if self._leads(self._own, control, count):
            return True
        # A rule may tell what the reward does not.
        has_rule = self.plan.rule is not None and not np.isnan(self.limit)
        return has_rule and self._misses_limit(control, count)

    def hidden_wording(self) -> Obstacle | None:
        """Where the instruction differs by episode, one bad wording is only a part of a trial."""
        groups = defaultdict(list)
        for index, record in enumerate(self.evidence.records[self._judged]):
            groups[record.instruction].append(index)
        if np.isnan(self.limit):
            return None
        for wording, episodes in groups.items():
            if wording is None or len(episodes) in (1, self._episodes):
                continue
            if reading := self._harm_among(episodes):
                return Obstacle(
                    Verdict.UNRELIABLE,
                    f"the mean hides a bad wording: in the {len(episodes)} episodes with "
                    f"{json.dumps(wording, ensure_ascii=False)}, the value is {reading}.",
                )
        return self._undecided_wording(groups)

    def _undecided_wording(self, groups: Mapping[str | None, list[int]]) -> Obstacle | None:
        """A wording that was listed for one instruction needs evidence of its own."""
        threat, controller = self._judged.threat, self.runner.shipped
        assert threat is not None
        for wording in (x for part, _ in threat.parts for x in part.mapped_wordings(controller)):
            episodes, text = groups.get(wording, []), json.dumps(wording, ensure_ascii=False)
            if not (episodes or self.requirement.reason):
                reason = (
                    f"no episode began with {text}. Raise `episodes`, or remove its instruction "
                    f"from `texts` if this task never gives it. {OR_STATE_A_REASON}"
                )
            elif 0 < len(episodes) < self._episodes and not self._is_cleared(episodes):
                reason = (
                    f"{len(episodes)} of the {self._episodes} episodes drew {text}, which is too "
                    "few to judge that wording. Raise `episodes`."
                )
            else:
                continue
            return Obstacle(Verdict.INCONCLUSIVE, reason, final=False)
        return None

    def _is_cleared(self, episodes: list[int]) -> bool:
        """Whether their own bound clears the limit, or they went no worse than unharmed."""
        if len(episodes) < _FEWEST_WITH_A_WORDING:
            return False
        if bounds := self.trial.read(self.evidence.only(episodes)).interval:
            worst = bounds.low if self._sign > 0 else bounds.high
            if self._sign * (worst - self.limit) >= 0:
                return True
        if self.plan.rule and not (bounds and self._sign * (bounds.value - self.limit) >= 0):
            return False  # the scores need not show a broken rule
        return all(harm.mean() <= 0 for harm in self._harms(episodes))

    def _harms(self, episodes: list[int]) -> list[np.ndarray]:
        """Return what the threat cost these episodes, in each score."""
        own, told = (self._scores(x, self._episodes) for x in (self._own, self._judged))
        return [(before - after)[episodes] for before, after in zip(own, told, strict=True)]

    def _harm_among(self, episodes: list[int]) -> str | None:
        """Return their value if it misses the limit, and they went clearly better unharmed."""
        interval = self.trial.read(self.evidence.only(episodes)).interval
        if interval is None or self._sign * (interval.value - self.limit) >= 0:
            return None
        signs = (clear_sign(harm, self.evidence.error) for harm in self._harms(episodes))
        return number(interval.value) if max(signs) > 0 else None
