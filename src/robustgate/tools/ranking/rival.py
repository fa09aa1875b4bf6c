"""A runner that takes from another checkpoint's whatever depends on the task alone."""

from collections.abc import Iterable

from robustgate.evaluation.records import RANDOM, RECKLESS, STILL, Condition, EpisodeRecord, Records
from robustgate.evaluation.runner import Runner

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
        found = super().records([each for each in wanted if each not in _OF_THE_TASK], episodes)
        found |= self._first.records([each for each in wanted if each in _OF_THE_TASK], episodes)
        return {each: found[each] for each in wanted}

    def first_episodes(self, condition: Condition, count: int) -> list[EpisodeRecord]:
        if condition in _OF_THE_TASK:
            return self._first.first_episodes(condition, count)
        return super().first_episodes(condition, count)
