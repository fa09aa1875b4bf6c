"""Runs one block of episodes under a threat, and keeps all that the victim saw and did."""

from dataclasses import dataclass

import numpy as np

from robustgate import Gate
from robustgate.evaluation.records import Condition
from robustgate.threats.model import threat_from
from tests.inside import runner_of


@dataclass
class Watched:
    steps: list
    records: list

    @property
    def observations(self):
        """The true and the received observations of all steps and episodes."""
        clean = np.concatenate([step.timestep.clean for step in self.steps])
        return clean, np.concatenate([step.received for step in self.steps])

    def attacked_steps(self, episode):
        return [
            step.timestep.step
            for step in self.steps
            for row in np.flatnonzero(step.timestep.episodes == episode)
            if (step.timestep.clean[row] != step.received[row]).any()
        ]


def watch(victim, attack=None, budget=0.0, objective="policy", temporal="full", episodes=4, **more):
    runner, steps = runner_of(Gate(victim, episodes=episodes, device="cpu")), []
    threat = None
    if attack:
        objective = objective if threat_from(attack).has_objective else None
        threat = {"attack": attack, "objective": objective, "temporal": temporal, "budget": budget}
    records = runner.watch(Condition(threat=threat, **more), range(episodes), steps.append)
    return Watched(steps, records)
