"""Compares single episodes, to find those that repeat and the threats that change nothing."""

import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from robustgate.core.errors import GateError
from robustgate.core.isolation import seeded
from robustgate.core.noise import Noise
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.generators import next_draws
from robustgate.envs.traces import Trace, Tracer, identities
from robustgate.evaluation.open_loop import play
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.records import Condition, EpisodeRecord
from robustgate.evaluation.rollout import Step

_SEEDS_TO_SHOW_ONE_START = 64
_REPEATS_TO_BE_EXACT, _REPEATS_WITHOUT_CHANCE = 12, 2
_OPENING, _BEGIN_AT_ONCE = 16, ("full", "first_half", "sparse", "random")


class _Alone(NamedTuple):
    """An episode that was played with no other beside it."""

    trace: Trace
    """Of what the victim received and did, and what the task paid."""
    has_drawn: bool
    """Whether the victim, a defense or the threat took a random number from a known source."""


class _Diverged(BaseException):
    """Ends an episode that has shown enough. An `Exception` would be blamed on the victim."""


class Repeats(Playing):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._first_alone = cache(partial(self._alone, index=0))

    @cached_property
    def has_one_start(self) -> bool:
        """Whether the simulator itself shows that any given actions have only one episode."""
        is_declared = self.loaded.spec.env.deterministic
        return is_declared and len(set(self._starts(range(_SEEDS_TO_SHOW_ONE_START)))) == 1

    def is_exact(self, condition: Condition) -> bool:
        """Whether a task that declares one start has only one episode under this condition."""
        if not self.loaded.spec.env.deterministic or condition.stand_in:
            return False
        if len(set(self._courses(condition, range(_SEEDS_TO_SHOW_ONE_START)))) > 1:
            raise GateError(
                f"env.deterministic is true, but {self.loaded.spec.env.id} gives other episodes "
                "on other seeds, so one of them proves nothing. Remove the key."
            )
        if not self.shipped.capabilities.is_seedable:  # a rare draw may show in no repeat
            return False

        def measure() -> list[bool]:
            """One at a time, since the rows of a batch may round differently."""
            first, has_drawn = self._first_alone(condition)
            if has_drawn:  # a rare draw may show in none of the repeats
                return [False]
            may_vary = self.has_unknown_code or condition.runs_own_code
            repeats = _REPEATS_TO_BE_EXACT if may_vary else _REPEATS_WITHOUT_CHANCE
            others = (self._alone(condition, index).trace for index in range(1, repeats))
            return [all(trace.checksum == first.checksum for trace in others)]

        return self.shared("is exact", range(0), measure, condition=condition)[0]

    def distinct(self, condition: Condition, records: Sequence[EpisodeRecord]) -> list[int]:
        """Of the first episodes, those that no earlier one repeats. Draws of the victim's or the
        attacker's own do not make the task's episode a new one.
        """
        starts = [record.start for record in records]
        if len(set(starts)) == len(starts) or self.loaded.spec.env.deterministic:
            return list(range(len(starts)))
        blocks = [block for block in self.blocks if block.stop <= len(starts)]
        courses = [each for block in blocks for each in self._courses(condition, block)]
        return sorted({key: index for index, key in reversed(list(enumerate(courses)))}.values())

    def differ(self, first: Condition, second: Condition, index: int, *, as_seen: bool) -> bool:
        """Whether one episode goes otherwise under the two conditions, to the last bit.

        With `as_seen`, it is enough that the victim received something else.
        """
        if not self.shipped.capabilities.is_seedable:  # its own noise would always differ
            if not as_seen:
                return True
            first, second = (x.model_copy(update={"random_actions": True}) for x in (first, second))
            (record,) = self._block(first, range(index, index + 1))
            if not all([record.changed_steps, *record.changed_by_after]):
                return True  # random actions ended the episode too soon to tell
        block, what = range(index, index + 1), "course as seen" if as_seen else "course"

        def course(condition: Condition, other: Sequence[int] = (), most: int = 0) -> list[int]:
            checksums: list[int] = []

            def note(step: Step) -> None:
                seen = step.received if as_seen else step.timestep.clean
                outcome = repr((step.rewards, step.going, step.stats[0].totals)).encode()
                checksums.append(zlib.crc32(seen.cpu().numpy().tobytes() + outcome))
                if len(checksums) == most or (other and checksums[-1] != other[len(checksums) - 1]):
                    raise _Diverged

            with suppress(_Diverged):
                self.watch(condition, block, note)
            return checksums

        def measure() -> list[bool]:
            """Most threats show at once. Only whole episodes can show that one never does."""
            if first.threat and first.threat.temporal.name in _BEGIN_AT_ONCE:
                opening = course(second, most=_OPENING)
                if course(first, opening, _OPENING) != opening:
                    return [True]
            theirs = self.shared(what, block, partial(course, second), condition=second)
            return [course(first, theirs) != theirs]

        other = self._key(what, block, second)
        return self.shared(f"differs from {other}", block, measure, condition=first)[0]

    def _alone(self, condition: Condition, index: int) -> _Alone:
        tracer, block = Tracer(self.shipped.sensors, 1), range(index, index + 1)
        self.threatening(condition, block)  # what it measures or trains first is no part of this
        with seeded(self.seeds(block)[0]):
            unused = next_draws()
        drawn_before, has_drawn = Noise.numbers_drawn, False

        def note(step: Step) -> None:
            nonlocal has_drawn
            tracer.add(
                step.timestep.episodes, step.received.cpu().numpy(), step.actions, step.rewards
            )
            if not step.going.any():
                has_drawn = Noise.numbers_drawn != drawn_before or next_draws() != unused

        return _Alone(tracer.traces(self.watch(condition, block, note))[0], has_drawn)

    def _starts(self, block: range) -> list[str]:
        """Return the episodes' starts if they settle which episodes are the same, or else none."""
        environment, seeds = self.loaded.environment, self.seeds(block)
        known = [start for seed in seeds if (start := environment.simulator.start_of(seed))]
        if known and not self.has_unknown_code:
            return [hashlib.sha256(start).hexdigest() for start in known]
        if not environment.draws_its_state:
            return []
        with EpisodeBatch(environment, seeds) as batch:
            states = [repr(np.asarray(state).tolist()) for state in batch.states()]
        return states if len(set(states)) == len(seeds) > 1 else []

    def _courses(self, condition: Condition, block: range) -> list[str]:
        """How each episode goes when all take the actions of one under this condition."""

        def measure() -> list[str]:
            if found := self._starts(block):
                return found
            script = self._first_alone(condition).trace.actions
            steps = 2 * max(len(script), *(len(each.actions) for each in self.fingerprint.canary))
            return identities(play(self.loaded.environment, self.seeds(block), steps, script))

        return self.shared("courses", block, measure, condition=condition)

    def _identify(self, condition: Condition) -> object:
        return identities([self._first_alone(condition).trace])
