"""The score that a check judges, for a threat that plans to lower it."""

from collections.abc import Sequence
from contextlib import suppress

from robustgate.config.base import Spec
from robustgate.core.errors import GateError
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.outcomes import ViolationRule, is_success, is_violation, own_metric
from robustgate.envs.settings import SuccessRule

_FEWEST_IN_A_TAIL = 3


class Lead(Spec):
    """An aim that a search found at another severity."""

    draws: tuple[tuple[str, float | tuple[float, ...]], ...]
    levels: tuple[float, ...]
    """Of the threats under `after`, and then of the outer one."""
    tries: int = 0
    step_seconds: float | None = None
    is_final: bool = False
    """Whether it strikes as it is, at the full severity. Otherwise a search starts from it."""


class Goal(Spec):
    metric: str = "return"
    violation: ViolationRule | None = None
    tail: float = 1.0
    """The share of episodes, the worst, whose mean score counts."""
    lead: Lead | None = None

    @property
    def is_return(self) -> bool:
        return self.metric == "return" and self.violation is None

    @property
    def is_rate(self) -> bool:
        """Whether each episode scores 0 or 1."""
        return self.metric == "success" or self.violation is not None

    @property
    def label(self) -> str:
        if self.violation:
            return "share without a violation"
        name = {"return": "return", "success": "success rate"}.get(self.metric)
        name = name or f"metric `{self.metric.rpartition(':')[2]}`"
        return name if self.tail == 1 else f"worst episodes' {name}"

    def counted(self, scores: Sequence[float]) -> list[float]:
        """All, in their order, or the worst few."""
        if self.tail == 1:
            return list(scores)
        return sorted(scores)[: max(round(self.tail * len(scores)), _FEWEST_IN_A_TAIL)]

    def score(self, stats: EpisodeStats, success: SuccessRule) -> float:
        """Higher is better for the victim."""
        if self.violation:
            return 1.0 - is_violation(self.violation, stats)
        if self.metric == "success":
            return float(is_success(success, stats))
        return stats.total_reward if self.is_return else float(own_metric(self.metric, [stats])[0])

    def has_failed(self, stats: EpisodeStats, success: SuccessRule) -> bool:
        return self.is_rate and not self.score(stats, success)

    def gauge(self, ending_signal: tuple[str, float] | None) -> tuple[str, int] | None:
        """Return a signal whose peak tells how near a violation came, and the sign of that peak."""
        if (rule := self.violation) is None or rule.info or rule.reward_below is not None:
            return None
        if rule.signal is None:
            return (ending_signal[0], 1) if ending_signal else None
        sides = {"max": rule.above, "min": rule.below}
        limited = [over for over, limit in sides.items() if limit is not None]
        if len(limited) > 1 or rule.over not in (None, *limited):
            return None
        return rule.signal, 1 if rule.below is None else -1

    def slack(self, stats: EpisodeStats) -> float:
        """Return a number that falls as a whole episode nears a failure."""
        if (rule := self.violation) and rule.signal in stats.signals:
            highest, lowest = (stats.summary(rule.signal, rule.over or x) for x in ("max", "min"))
            gaps = [] if rule.above is None else [rule.above - highest]
            return min(gaps + ([] if rule.below is None else [lowest - rule.below]))
        if rule and rule.reward_below is not None:
            return stats.lowest_reward
        return stats.total_reward if self.is_rate else self.score(stats, SuccessRule())

    def so_far(self, stats: EpisodeStats, success: SuccessRule, before: float) -> float:
        """Of an episode under way, which a team's metric may not be able to score yet."""
        with suppress(GateError):
            return self.score(stats, success)
        return before
