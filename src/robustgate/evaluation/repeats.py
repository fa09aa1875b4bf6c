"""Compares single episodes, to find those that repeat and the threats that change nothing."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from robustgate.core.errors import GateError
from robustgate.envs.traces import Trace, Tracer, identities
from robustgate.evaluation.open_loop import play
from robustgate.evaluation.playing import Playing
from robustgate.evaluation.records import Condition, EpisodeRecord
from robustgate.evaluation.rollout import Step

_REPEATS_TO_BE_EXACT, _SEEDS_TO_SHOW_ONE_START = 12, 64


class _Diverged(BaseException):
    """Ends an episode that has shown enough. An `Exception` would be blamed on the victim."""


class Repeats(Playing):
    def is_exact(self, condition: Condition) -> bool:
        """Whether a task that declares one start has only one episode under this condition."""
        if not self.loaded.spec.env.deterministic or condition.stand_in:
            return False
        if len(set(self._courses(condition, range(_SEEDS_TO_SHOW_ONE_START)))) > 1:
            raise GateError(
                f"env.deterministic is true, but {self.loaded.spec.env.id} gives other episodes "
                "on other seeds, so one of them proves nothing. Remove the key."
            )

        def measure() -> list[bool]:
            """One at a time, since the rows of a batch may round differently."""
            first = self._alone(condition, 0).checksum
            others = (self._alone(condition, index) for index in range(1, _REPEATS_TO_BE_EXACT))
            return [all(each.checksum == first for each in others)]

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
        block, what = range(index, index + 1), "course as seen" if as_seen else "course"

        def course(condition: Condition, other: Sequence[int] = ()) -> list[int]:
            checksums: list[int] = []

            def note(step: Step) -> None:
                seen = step.received if as_seen else step.timestep.clean
                outcome = repr((step.rewards, step.going, step.stats[0].totals)).encode()
                checksums.append(zlib.crc32(seen.cpu().numpy().tobytes() + outcome))
                if other and checksums[-1] != other[len(checksums) - 1]:
                    raise _Diverged

            with suppress(_Diverged):
                self.watch(condition, block, note)
            return checksums

        def measure() -> list[bool]:
            theirs = self.shared(what, block, partial(course, second), condition=second)
            return [course(first, theirs) != theirs]

        other = self._key(what, block, second)
        return self.shared(f"differs from {other}", block, measure, condition=first)[0]

    def _alone(self, condition: Condition, index: int) -> Trace:
        """Of what the victim received and did, and what the task paid."""
        tracer = Tracer(self.shipped.sensors, 1)

        def note(step: Step) -> None:
            tracer.add(
                step.timestep.episodes, step.received.cpu().numpy(), step.actions, step.rewards
            )

        return tracer.traces(self.watch(condition, range(index, index + 1), note))[0]

    def _courses(self, condition: Condition, block: range) -> list[str]:
        """How each episode goes when all take the actions of one under this condition."""

        def measure() -> list[str]:
            script = self._alone(condition, 0).actions
            steps = 2 * max(len(script), *(len(each.actions) for each in self.fingerprint.canary))
            return identities(play(self.loaded.environment, self.seeds(block), steps, script))

        return self.shared("courses", block, measure, condition=condition)

    def _identify(self, condition: Condition) -> object:
        return identities([self._alone(condition, 0)])
