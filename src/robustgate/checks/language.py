"""The control experiments for a pass under a threat to the instruction."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress

import numpy as np

from robustgate.checks.controls import OR_STATE_A_REASON, Controls, is_well_above
from robustgate.checks.plan import Obstacle
from robustgate.core.errors import GateError, at, number
from robustgate.evaluation.records import Condition
from robustgate.stats.decision import Verdict
from robustgate.stats.intervals import clear_sign
from robustgate.threats.model import ThreatModel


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
        if len(groups) == 1 or np.isnan(self.limit):
            return None
        for wording, episodes in groups.items():
            if wording is None or len(episodes) == 1:
                continue
            if reading := self._harm_among(episodes):
                return Obstacle(
                    Verdict.UNRELIABLE,
                    f"the mean hides a bad wording: in the {len(episodes)} episodes with "
                    f"{json.dumps(wording, ensure_ascii=False)}, the value is {reading}.",
                )
        return None

    def _harm_among(self, episodes: list[int]) -> str | None:
        """Return their value if it misses the limit, and they went clearly better unharmed."""
        interval = self.trial.read(self.evidence.only(episodes)).interval
        if interval is None or self._sign * (interval.value - self.limit) >= 0:
            return None
        pairs = zip(
            *(self._scores(x, self._episodes) for x in (self._own, self._judged)), strict=True
        )
        signs = (clear_sign((own - told)[episodes], self.evidence.error) for own, told in pairs)
        return number(interval.value) if max(signs) > 0 else None
