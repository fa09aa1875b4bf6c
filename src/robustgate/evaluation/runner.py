"""Measures conditions on one victim, in fixed blocks of episodes, here or on a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

from robustgate.config.sampling import Sampling
from robustgate.core.errors import GateError
from robustgate.core.pace import Pace
from robustgate.envs.outcomes import ViolationRule
from robustgate.evaluation.blocks import blocks_of
from robustgate.evaluation.failures import Failed, Row, failure_goal, rows_of, traced, untraced
from robustgate.evaluation.records import HABIT, STILL, Condition, EpisodeRecord, Records
from robustgate.evaluation.repeats import Repeats
from robustgate.formats.load import LoadedVictim

Ledger = list[tuple["Runner", Failed]]


class Runner(Repeats):
    failed: Ledger | None = None
    """Gathers the failed episodes of the check under way, unless this is not its victim."""

    def resampled(self, **changes: object) -> "Runner":
        runner = self.on(self.loaded, self.sampling.model_copy(update=changes))
        runner.fingerprint = self.fingerprint
        return runner

    def on(self, loaded: LoadedVictim, sampling: Sampling) -> "Runner":
        """Another runner that shares this one's store."""
        runner = Runner(loaded, sampling, self._store, self.announce, self._cluster, self.project)
        runner.failed = self.failed
        return runner

    def note_failures(self, records: Records, rule: ViolationRule | None, metric: str) -> None:
        """`records` are the first episodes of each condition, which a check reads by the others."""
        goal = failure_goal(rule, metric, self.loaded.environment)
        if self.failed is None or goal is None:
            return
        success = self.loaded.environment.spec.success
        for condition, rows in ((x, rows) for x, rows in records.items() if not x.stand_in):
            for block in [range(1)] if self.is_exact(condition) else self.blocks:
                own = enumerate(rows[block.start : block.stop])
                if bad := {place: row for place, row in own if goal.has_failed(row, success)}:
                    self.failed.append((self, Failed(condition, goal, block, bad)))

    def failure_rows(self, failed: Failed) -> list[Row]:
        """Return a row of `failures.jsonl` for each of these episodes."""

        def measure() -> list[Row]:
            self.announce(f"{failed.condition.label}: playing its failed episodes again")
            if self._cluster:
                return self._cluster.job(self, failed.condition, failed)()
            return traced(self, failed)

        what = (
            f"failures {self.project.relative(failed.goal.model_dump_json())} {[*failed.records]}"
        )
        try:
            details = self.shared(what, failed.block, measure, condition=failed.condition)
        except GateError:  # the verdict stands, and the records tell the rest
            details = untraced(failed)
        return list(rows_of(self, failed, details))

    def records(self, conditions: Iterable[Condition], episodes: int) -> Records:
        """The first `episodes` episodes under each condition. The count must be a look."""
        conditions = list(dict.fromkeys(conditions))
        exact = {x: self._block(x, range(1)) * episodes for x in conditions if self.is_exact(x)}
        found = exact | self._sampled([x for x in conditions if x not in exact], episodes)
        return {condition: found[condition] for condition in conditions}

    def first_episodes(self, condition: Condition, count: int) -> list[EpisodeRecord]:
        """Return fewer episodes than a look has, which are played apart from it."""
        if condition in (STILL, HABIT) and self.has_one_start:
            return self._block(condition, range(1)) * count
        blocks = blocks_of([count], self.site.largest_block)
        return [record for block in blocks for record in self._block(condition, block)]

    def _sampled(self, conditions: list[Condition], episodes: int) -> Records:
        blocks = [block for block in self.blocks if block.stop <= episodes]
        jobs = [(condition, block) for block in blocks for condition in conditions]
        if self._cluster:
            remote = self.remote_jobs(conditions, episodes)
            for done_so_far, _ in enumerate(self._cluster.finish(remote), 1):
                self.announce(f"{done_so_far} of {len(remote)} blocks are back from the cluster")
        # First whatever no other worker has begun, and only then wait for the rest.
        done = {}
        with self._paced(sum(len(block) for _, block in jobs)) as pace:
            for condition, block in jobs:
                is_new = self._key("episodes", block, condition) not in self._store
                done[condition, block] = found = self._block(condition, block, wait=False)
                pace.advance(len(block), is_typical=bool(is_new and found and condition.threat))
        return {
            condition: [
                record
                for block in blocks
                for record in done[condition, block] or self._block(condition, block)
            ]
            for condition in conditions
        }

    @contextmanager
    def expecting(self, conditions: Sequence[Condition], episodes: int) -> Iterator[None]:
        """For a caller that will ask for these in turn, and may stop before the last.

        The time left covers them all. A cluster plays them all now, as its workers would be idle.
        """
        if self._cluster:
            self.records(conditions, episodes)
        with self._paced(len(conditions) * episodes):
            yield

    @contextmanager
    def _paced(self, episodes: int) -> Iterator[Pace]:
        if self._pace:
            yield self._pace
            return
        self._pace = Pace(episodes)
        try:
            yield self._pace
        finally:
            self._pace = Pace(0)

    def remote_jobs(
        self, conditions: Sequence[Condition], episodes: int
    ) -> list[Callable[[], object]]:
        """One for each block that is not stored. They may be called from any thread."""
        assert self._cluster is not None
        jobs: list[Callable[[], Any]] = []
        for condition, block in product(conditions, self.blocks):
            key = self._key("episodes", block, condition)
            if block.stop <= episodes and key not in self._store:
                measure = self._cluster.job(self, condition, block)
                jobs.append(partial(self._store.fetch, key, measure))
        return jobs

    def has(self, condition: Condition) -> bool:
        """Whether all of the condition's episodes are stored."""
        return all(self._key("episodes", each, condition) in self._store for each in self.blocks)
