"""One look's episodes as a table of paired scores, with the assumed worst and best episode."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from robustgate.config.sampling import Sampling
from robustgate.envs.outcomes import own_metric, success_flag, successes
from robustgate.envs.settings import SuccessRule
from robustgate.evaluation.records import RANDOM, Condition, Records
from robustgate.stats.intervals import Linear, Paired
from robustgate.stats.spending import exact_level


@dataclass(frozen=True)
class Evidence:
    records: Records
    sampling: Sampling
    success: SuccessRule
    metric: str
    error: float
    """The chance that one bound at this look is wrong."""
    lowest_seen: float = np.inf
    """The lowest return of the victim anywhere in this check."""
    exact: frozenset[Condition] = frozenset()
    """The conditions that have only one episode, which leaves none to imagine."""
    is_last: bool = True
    """Whether no later look will bring more episodes."""
    floor: Condition | None = None
    """Episodes whose scores take the place of the file's `floor`."""
    looks: tuple[int, ...] = ()
    """All the counts at which the check may pass, if these episodes are one of its looks."""
    early_look: int | None = None
    """One more count, at which it may only fail."""
    as_seen: frozenset[Condition] = frozenset()
    """The conditions under which no episode is imagined to be worse than those seen."""

    def only(self, episodes: Sequence[int]) -> "Evidence":
        records = {key: [rows[x] for x in episodes] for key, rows in self.records.items()}
        return replace(self, records=records, looks=())

    def errors_of_a_count(self, bad_share: float) -> tuple[float, float]:
        """For the bounds that pass and that fail, if at most this share of episodes may be bad."""
        if not self.looks:
            return self.error, self.error
        allowed, early = 1 - self.sampling.confidence, filter(None, [self.early_look])
        return (
            exact_level(self.looks, bad_share, allowed),
            exact_level((*early, *self.looks), 1 - bad_share, allowed),
        )

    @cached_property
    def _flag(self) -> str | None:
        return success_flag(self.success, [row for rows in self.records.values() for row in rows])

    def scores(self, condition: Condition) -> np.ndarray:
        records = self.records[condition]
        if self.metric == "success":
            return successes(self.success, self._flag, records).astype(float)
        if self.metric == "return":
            return np.array([record.total_reward for record in records])
        return own_metric(self.metric, records)

    @cached_property
    def worst(self) -> float:
        """How bad one episode is assumed able to be."""
        if self.metric == "success":
            return 0.0
        if self.metric != "return":
            stated = self.sampling.worst_metric or 0.0
            return min(stated, *(float(self.scores(condition).min()) for condition in self.records))
        if self.sampling.worst_return is not None:
            return min(self.sampling.worst_return, self.lowest_seen)
        floor = np.inf if self.sampling.floor == "random" else self.sampling.floor
        return min(floor, self.lowest_seen, float(self.scores(RANDOM).min()))

    @property
    def knows_worst(self) -> bool:
        """Whether `worst` is a fact. No sample can show how bad an unseen episode can be."""
        if self.metric == "return":
            return self.sampling.worst_return is not None
        scores = np.concatenate([self.scores(condition) for condition in self.records])
        is_share = bool(((scores >= 0) & (scores <= 1)).all())
        return is_share or self.sampling.worst_metric is not None

    @cached_property
    def sample(self) -> Paired:
        scores = np.stack([self.scores(condition) for condition in self.records], axis=1)
        is_random = np.array([bool(condition.stand_in) for condition in self.records])
        best = 1.0 if self.metric == "success" else scores[:, ~is_random].max()
        worst = np.minimum(self.worst, scores.min(axis=0))
        is_seen = [condition in self.as_seen for condition in self.records]
        worst = np.where(is_seen, scores.min(axis=0), worst)
        is_exact = np.array([condition in self.exact for condition in self.records])
        own_best = np.where(is_random | is_exact, scores.max(axis=0), best)
        return Paired(scores, np.where(is_exact, scores[0], worst), own_best)

    def mix(self, terms: Iterable[tuple[float, Condition]]) -> Linear:
        """The weighted sum of an episode's scores under these conditions."""
        columns, weights = list(self.records), np.zeros(len(self.records))
        for weight, condition in terms:
            weights[columns.index(condition)] += weight
        return Linear(weights)

    def score(self, condition: Condition) -> Linear:
        return self.mix([(1.0, condition)])

    def above_floor(self, form: Linear) -> Linear:
        if self.floor or self.sampling.floor == "random":
            return form.minus(1.0, self.score(self.floor or RANDOM))
        floor = 0.0 if self.metric != "return" else self.sampling.floor
        return Linear(form.weights, form.constant - floor)
