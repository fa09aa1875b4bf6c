"""What a runner lends a threat, to measure and train with before it is judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from robustgate.core.errors import blame
from robustgate.core.isolation import isolated
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.settings import SuccessRule
from robustgate.evaluation.records import RANDOM, Condition
from robustgate.evaluation.rollout import Step, roll_out
from robustgate.policy.controller import Timestep
from robustgate.threats.base import Context, Feedback, Hooks, Prepared, Stored, Threat
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


@dataclass(frozen=True)
class RunnerLab:
    runner: Runner
    condition: Condition

    @property
    def seed(self) -> int:
        return self.runner.sampling.seed

    @property
    def success(self) -> SuccessRule:
        return self.runner.loaded.environment.spec.success

    @property
    def largest_block(self) -> int:
        return self.runner.site.largest_block

    def announce(self, activity: str) -> None:
        self.runner.announce(f"{self.condition.label}: {activity}")

    def context(self, prepared: Prepared) -> Context:
        return self.runner.context(self.condition, prepared)

    def deviations(self) -> list[float]:
        return self.runner.deviations()

    def states(self) -> Timestep:
        return self.runner.states(self.condition.defense)

    def as_known(self) -> RunnerLab:
        defense, ignores = self.condition.defense, self.condition.ignores
        known = {"defense": defense[ignores:], "ignores": max(ignores - len(defense), 0)}
        return replace(self, condition=self.condition.model_copy(update=known))

    def _with_threat(self, **changes: object) -> Condition:
        assert self.condition.threat is not None
        threat = self.condition.threat.model_copy(update=changes)
        return self.condition.model_copy(update={"threat": threat})

    def once(self, name: str, measure: Callable[[], Stored], *, scheduled: bool = True) -> Stored:
        condition = (
            self.condition if scheduled else self._with_threat(temporal=Temporal(name="full"))
        )

        def in_isolation() -> Stored:
            self.announce(name)
            with isolated(0), blame("the victim crashed"):
                return measure()

        return self.runner.shared(name, range(0), in_isolation, condition=condition)

    def fit(self, name: str, prepared: Prepared) -> Prepared:
        return self.once(name, lambda: self.runner.fit(self.condition, prepared))

    def _blocks(self, episodes: range) -> list[range]:
        size = self.largest_block
        return [episodes[first : first + size] for first in range(0, len(episodes), size)]

    def play(
        self,
        episodes: range,
        hooks: Hooks,
        watch: Callable[[Feedback], object] = lambda _: None,
        leaving: int = 0,
    ) -> list[EpisodeStats]:
        runner, played = self.runner, []
        environment, controller = (
            runner.loaded.environment,
            runner.controller(self.condition.defense),
        )

        def tell(step: Step) -> None:
            watch(Feedback(step.timestep.episodes, step.rewards, step.going, step.stats))

        for block in self._blocks(episodes):
            is_idle = type(hooks) is Hooks
            attacker = None if is_idle else runner.attacker(self.condition, block, hooks)
            seeds = runner.seeds(block)
            with isolated(seeds[0]):
                played += roll_out(
                    environment, controller, seeds, [attacker], [tell], leaving=leaving
                )
        return played

    def play_at_random(self, episodes: range) -> list[EpisodeStats]:
        quiet = self.runner.quietly()
        return [stats for block in self._blocks(episodes) for stats in quiet.watch(RANDOM, block)]

    def play_against(
        self, episodes: range, rival: Threat, objective: str | None
    ) -> list[EpisodeStats]:
        condition = self._with_threat(attack=rival, objective=objective, goal=None)
        quiet = self.runner.quietly()
        return [x for block in self._blocks(episodes) for x in quiet.watch(condition, block)]
