"""Stands in for the simulator alone: the real judge runs on returns drawn from a distribution."""

from contextlib import nullcontext
from copy import copy
from types import SimpleNamespace

import numpy as np

from robustgate.checks.cases import expand
from robustgate.checks.judge import judge
from robustgate.config.document import Document
from robustgate.config.sampling import Sampling
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import Simulator
from robustgate.evaluation.records import EpisodeRecord
from robustgate.policy.protocol import Capabilities
from tests.toys import Valued

ENV = EnvSpec(id="simulated", success={"min_return": 200})


class SimulatedRunner:
    def __init__(self, draw, seed, sampling):
        """`draw(condition, random, count)` gives the returns under a condition."""
        self.sampling = Sampling(**sampling, audit=False)
        self.early_look = 8
        self.blocks = [range(self.sampling.episodes.max)]
        self.shipped = SimpleNamespace(
            victim=Valued(), filters=(), has_gradients=True, is_discrete=False, plan_length=1
        )
        self.shipped.capabilities = Capabilities.of(self.shipped.victim)
        self.loaded = SimpleNamespace(environment=SimpleNamespace(spec=ENV, simulator=Simulator()))
        self._draw, self._random, self._records = draw, np.random.default_rng(seed), {}

    def records(self, conditions, episodes):
        for condition in conditions:
            if condition not in self._records:
                returns = self._returns(condition, self.sampling.episodes.max)
                self._records[condition] = [
                    EpisodeRecord(
                        0,
                        each,
                        0,
                        1,
                        False,
                        scheduled_steps=1,
                        changed_steps=1,
                        onset=0,
                        swayed=True,
                    )
                    for each in returns.tolist()
                ]
        return {condition: self._records[condition][:episodes] for condition in conditions}

    def resampled(self, **changes):
        """On episodes of its own."""
        other = copy(self)
        other.sampling, other._records = self.sampling.model_copy(update=changes), {}
        other.early_look = None
        return other

    def first_episodes(self, condition, count):
        return self.records([condition], count)[condition]

    def expecting(self, conditions, episodes):
        return nullcontext()

    def differ(self, *conditions, as_seen):
        return True

    def require_runnable(self, condition):
        pass

    def note_failures(self, records, rule, metric):
        pass

    def is_exact(self, condition):
        return False

    def distinct(self, condition, records):
        return list(range(len(records)))

    def _returns(self, condition, count):
        if condition.stand_in:  # as on LunarLander
            return self._random.normal(-180, 110, count)
        return self._draw(condition, self._random, count)


def simulate(requirement, draw, seeds, **sampling):
    (case,) = expand(Document(requirement), requirement)
    return [judge(case.requirement, SimulatedRunner(draw, seed, sampling)) for seed in seeds]
