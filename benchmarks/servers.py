"""How often a sampling server that is just under its threshold passes.

python -m benchmarks.servers RUNS [wire]

Each run is a whole sequential verdict, on new seeds and new draws of the server's. Opening sockets
is most of the cost, so without `wire` a function call takes the place of each connection.
"""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium import spaces

from robustgate import Gate
from robustgate.checks.cases import expand
from robustgate.checks.judge import judge
from robustgate.config.document import Document
from robustgate.formats.server.wire import PROTOCOLS, OpenPi
from robustgate.stats.intervals import rate_interval
from tests.formats.servers import openpi, served, state_of
from tests.inside import runner_of

RATE = {"check": "success_rate", "min": 0.6}
KEPT = {"check": "retention", "corruption": "bias", "severity": 0.01, "metric": "success"}
CASES = {
    "success 0.59, min 0.6": (RATE, False, 0.59, 0.59),
    "success 0.79, min 0.8, on a task with one start": (RATE | {"min": 0.8}, True, 0.79, 0.79),
    "retention 0.59, min 0.6": (KEPT | {"min": 0.6}, False, 0.95, 0.95 * 0.59),
    "success 0.85, min 0.6, which should pass": (RATE, False, 0.85, 0.85),
}
"""The requirement, whether the task has one start, and the clean and the threatened chance."""


class Point(gymnasium.Env):
    """One step, which succeeds if the action is the first feature. The second is always 0."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-9, 9, (1,))

    def __init__(self, has_one_start: bool) -> None:
        self.has_one_start = has_one_start

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        super().reset(seed=seed)
        self.goal = 1.5 if self.has_one_start else self.np_random.uniform(1, 2)
        return np.array([self.goal, 0], np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        is_hit = bool(abs(action[0] - self.goal) < 0.05)
        return np.zeros(2, np.float32), float(is_hit), False, True, {"success": is_hit}


class Direct(OpenPi):
    """A connection that calls the policy itself."""

    is_open = True
    policy: Callable

    def __init__(self, *_: object) -> None:
        self.closing, self.metadata = ExitStack(), {}

    def begin(self, task: str) -> None:
        pass

    def ask(self, observation: dict) -> None:
        self.reply = self.policy(observation, {})

    def answer(self) -> np.ndarray:
        return self.reply


def verdicts(case: str, runs: int, is_wired: bool) -> Counter[str]:
    requirement, has_one_start, clean, threatened = CASES[case]
    random = np.random.default_rng(0)

    def policy(request: dict, memory: dict) -> np.ndarray:
        goal, bias = state_of(request)
        return np.array([goal + 0.2 * (random.random() > (threatened if bias else clean))])

    env = {"id": f"{__file__}:Point", "kwargs": {"has_one_start": has_one_start}}
    (parsed,) = expand(Document(requirement), requirement)
    direct = (
        {} if is_wired else {"openpi": type("Bound", (Direct,), {"policy": staticmethod(policy)})}
    )
    with openpi(policy) as url, patch.dict(PROTOCOLS, direct):
        victim = served(url, env=env | {"deterministic": has_one_start})
        runner = runner_of(Gate(victim, device="cpu", episodes={"max": 64}))
        return Counter(
            str(judge(parsed.requirement, runner.resampled(seed=seed)).verdict)
            for seed in range(runs)
        )


if __name__ == "__main__":
    total = int(sys.argv[1])
    for name in CASES:
        runs = -(-total // 10) if "should pass" in name else total
        found = verdicts(name, runs, "wire" in sys.argv)
        high = rate_interval(found["pass"], runs, 0.05).high
        print(f"{name}: {dict(found)}; the chance of a pass is under {high:.1%}", flush=True)
