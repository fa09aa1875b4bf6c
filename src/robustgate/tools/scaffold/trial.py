"""The first episodes of a new victim, as many as fit in the time, and what they say about it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Literal

import gymnasium
import numpy as np
import torch
from scipy.stats import t as student

from robustgate.core.errors import GateError
from robustgate.core.pace import duration
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.settings import EnvSpec
from robustgate.envs.traces import Trace
from robustgate.evaluation.canary import play_traced
from robustgate.evaluation.records import CLEAN, RANDOM
from robustgate.evaluation.rollout import Step
from robustgate.evaluation.runner import Runner
from robustgate.evaluation.seeding import require_seeded

EPISODES, _FIRST_EPISODES = 8, 2
SECONDS = 105
"""From the start of the command. The rest of two minutes is for its last step and the files."""
_SECONDS_A_REPORT, _SECONDS_TO_SHOW_A_PACE = 5, 3
_MOST_STEPS, _MOST_SECONDS = 10_000, 40  # of an episode with no declared limit
_CLEARLY_LONGER = 1.25
_LEAST_LEAD, _ERROR = 0.05, 0.025


class _OutOfTime(BaseException):
    """An `Exception` would be blamed on the victim."""


class Clock:
    """Reports progress, and ends any episodes that outlast the time."""

    def __init__(self, started: float, say: Callable[[str], None]) -> None:
        self._started, self.say, self._said = started, say, started
        self._activity, self._steps, self._deadline = "", 0, math.inf

    @property
    def left(self) -> float:
        return self._started + SECONDS - time.monotonic()

    def timing(self, runner: Runner) -> Runner:
        """Return a runner whose every step comes past this clock."""
        environment = replace(runner.loaded.environment, on_step=self._tick)
        timed = runner.on(replace(runner.loaded, environment=environment), runner.sampling)
        timed.announce = self._begin
        return timed

    @contextmanager
    def limited(self, seconds: float = math.inf) -> Iterator[None]:
        """Leave the block, with no error, at the first step after the time is up."""
        self._deadline = time.monotonic() + min(seconds, self.left)
        try:
            with suppress(_OutOfTime):
                yield
        finally:
            self._deadline = math.inf

    def _begin(self, activity: str) -> None:
        self._activity, self._steps = activity, 0

    def _tick(self) -> None:
        now, self._steps = time.monotonic(), self._steps + 1
        if now - self._said >= _SECONDS_A_REPORT:
            self._said = now
            self.say(f"{now - self._started:4.0f} s  {self._activity}: step {self._steps}")
        if now > self._deadline:
            raise _OutOfTime


def _has_time_limit(env: EnvSpec) -> bool:
    registered = gymnasium.registry.get(env.id.rpartition(":")[2])
    declared = env.max_steps or env.kwargs.get("max_episode_steps")
    return bool(declared or env.suite != "gymnasium" or getattr(registered, "max_episode_steps", 0))


@dataclass
class Trial:
    runner: Runner
    clock: Clock
    clean: list[float] = field(default_factory=list)
    random: list[float] = field(default_factory=list)
    """The returns of whole episodes."""
    episodes: list[EpisodeStats] = field(default_factory=list)
    """The victim's."""
    seconds_a_step: float = math.nan
    seconds_an_episode: float = math.inf
    """Of the victim."""
    _traces: list[Trace] = field(default_factory=list)

    def run(self) -> None:
        """Play two episodes of each kind, and then as many more as their pace allows."""
        runner, clock = self.runner, self.clock
        with clock.limited():
            self._play_victim(_FIRST_EPISODES)
            random_seconds = self._play_random(_FIRST_EPISODES)
            self._play_random(self._fitting(random_seconds, 0.25))
            self._play_victim(self._fitting(self.seconds_an_episode, 0.75))
            # The gate checks these too, so nothing is lost if the time ends first.
            runner.announce("checking that the environment follows its seed")
            require_seeded(runner.loaded.environment, self._traces[:4])
            runner.is_exact(CLEAN)

    def _fitting(self, seconds_an_episode: float, share_of_time: float) -> int:
        more = share_of_time * self.clock.left / max(seconds_an_episode, 1e-9)
        return int(min(max(more, 0), EPISODES - _FIRST_EPISODES))

    def _blocks(self, first: int, count: int) -> list[range]:
        episodes, size = range(first, first + count), min(self.runner.site.largest_block, EPISODES)
        return [episodes[start : start + size] for start in range(0, count, size)]

    def _play_random(self, count: int) -> float:
        """Return the seconds that an episode took."""
        started = time.monotonic()
        for block in self._blocks(len(self.random), count):
            self.random += [record.total_reward for record in self.runner.watch(RANDOM, block)]
        return (time.monotonic() - started) / max(count, 1)

    def _play_victim(self, count: int) -> None:
        runner = self.runner
        for block in self._blocks(len(self.clean), count):
            runner.announce(f"clean, episodes {block.start + 1} to {block.stop}")
            started, seeds = time.monotonic(), runner.seeds(block)
            traces, episode_stats = play_traced(
                runner.loaded.environment, runner.shipped, seeds, self._pacer(block)
            )
            self._traces += traces
            self.episodes += episode_stats
            self.clean += [stats.total_reward for stats in episode_stats]
            self.seconds_an_episode = (time.monotonic() - started) / len(block)

    def _pacer(self, block: range) -> Callable[[Step], None]:
        """Return a watcher that gives up on episodes which will not end in time, or ever."""
        env, times = self.runner.loaded.spec.env, list[float]()
        has_limit = _has_time_limit(env)

        def watch(step: Step) -> None:
            times.append(time.monotonic())
            seconds = times[-1] - times[0]
            is_slow = not block.start and seconds > _MOST_SECONDS
            if not has_limit and (is_slow or step.timestep.step >= _MOST_STEPS):
                raise GateError(
                    f"{env.id} declares no time limit, and an episode was still running after "
                    f"{step.timestep.step} steps. Set `env.max_steps` to the length of the task."
                )
            if self.clean or len(times) < 3 or seconds < _SECONDS_TO_SHOW_A_PACE:
                return
            pace = median(later - earlier for earlier, later in pairwise(times[-100:]))
            self.seconds_a_step = pace / len(block)
            steps_left = (env.fixed_steps or 0) - len(times)
            if pace * steps_left > _CLEARLY_LONGER * max(self.clock.left, 0):
                raise _OutOfTime

        return watch

    @property
    def outcome(self) -> Literal["better", "no better", "unknown"]:
        """How the victim compares with random actions."""
        clean, random = np.array(self.clean), np.array(self.random)
        if min(len(clean), len(random)) < _FIRST_EPISODES:
            return "unknown"
        lead = clean.mean() - random.mean()
        if lead <= _LEAST_LEAD * max(abs(clean.mean()), abs(random.mean())):
            return "no better"
        if lead > _welch_margin(clean, random):
            return "better"
        return "no better" if len(clean) == len(random) == EPISODES else "unknown"

    def remarks(self) -> list[str]:
        env, clean = self.runner.loaded.spec.env, np.array(self.clean)
        if not self.clean:
            whole = self.seconds_a_step * (env.fixed_steps or math.nan)
            pace = f": each takes about {duration(whole)}" if math.isfinite(whole) else ""
            return [f"two whole episodes do not fit in the two minutes that init takes{pace}"]
        random = f"{np.mean(self.random):.4g}" if self.random else "not measured"
        remarks = [
            f"clean return over {len(clean)} episodes: {clean.mean():.4g} (SD {clean.std():.3g}); "
            f"random actions: {random}"
        ]
        if self.outcome == "no better":
            remarks.append(
                "warning: that is no better than random, so the gate will fail. Check the "
                "environment and wrappers."
            )
        elif self.outcome == "unknown":
            remarks.append("warning: so few episodes do not show that it is better than random.")
        starts = self.runner.loaded.examples
        is_alike = len(clean) > 1 and torch.equal(starts[0], starts[1]) and not np.ptp(clean)
        if is_alike and not env.deterministic:
            remarks.append(
                "warning: the episodes were all alike, so they count as one. Make the environment "
                "use its seed. If the task really has one start, set `env.deterministic: true` in "
                "the victim file, as --set env.deterministic=true does."
            )
        return remarks


def _welch_margin(first: np.ndarray, second: np.ndarray) -> float:
    """Return the difference of means that chance exceeds only rarely."""
    sizes = np.array([len(first), len(second)])
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / sizes
    if not variances.any():
        return 0.0
    freedom = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()
    return float(student.ppf(1 - _ERROR, freedom) * np.sqrt(variances.sum()))
