"""How surely `fuzz` finds a planted weakness, and the weak corner of a published humanoid.

python -m benchmarks.fuzzing [needle] [humanoid]
"""

import math
import sys
import time
from collections.abc import Iterator

import torch

from benchmarks.measuring import Figure
from benchmarks.robots import ROBOTS
from robustgate import Gate
from tests.envs.test_published_robots import found
from tests.fuzz.needle import FAULTS, HOLDS, needle, verdict_of

SEEDS = range(20)
AT_RANDOM = math.ceil(math.log(0.1) / math.log(0.999))
"""The random episodes that meet a thousandth of the envelope nine times in ten."""
ENVELOPE = {
    "faults": {"push": 0.5, "payload": 3, "friction": "50%", "latency": 20},
    "env": {"command": [[-0.5, 1], [-0.3, 0.3], [-0.5, 0.5]]},
    "holds": {"check": "violation_rate", "violation": "terminated", "max": "10%"},
}


def planted() -> Iterator[Figure]:
    """An episode of this task is one step, so `env_steps` counts episodes."""
    results = [verdict_of(needle(seed), faults=FAULTS, holds=HOLDS) for seed in SEEDS]
    spent = sorted(result.env_steps for result in results if result.verdict == "fail")
    share = sum(episodes < AT_RANDOM for episodes in spent) / len(SEEDS)
    basis = f"{spent[0]} to {spent[-1]} episodes, median {spent[len(spent) // 2]}"
    yield Figure(f"Share found in under {AT_RANDOM} episodes", share, least=0.9, basis=basis)
    sound = (needle(seed, clearance=0.13) for seed in SEEDS[:10])
    passes = [verdict_of(gate, faults=FAULTS, holds=HOLDS).passed for gate in sound]
    yield Figure("Share of sound tasks passed", sum(passes) / len(passes), least=1)


def humanoid() -> Iterator[Figure]:
    in_time = 0
    for seed in range(5):
        started = time.process_time()
        result = verdict_of(Gate(found(ROBOTS.parent, "playground_bh"), seed=seed), **ENVELOPE)
        seconds = time.process_time() - started
        in_time += result.verdict == "fail" and seconds <= 300
        basis = f"{result.verdict} at {result.value}: {result.details.get('requirement')}"
        yield Figure(f"CPU-seconds on seed {seed}", seconds, most=300, basis=basis)
    yield Figure("Seeds that failed in time", in_time, least=4)


def main() -> None:
    torch.set_num_threads(1)
    missed = False
    for part in sys.argv[1:] or ("needle", "humanoid"):
        for figure in {"needle": planted, "humanoid": humanoid}[part]():
            print(figure, flush=True)
            missed |= figure.misses
    sys.exit(missed)


if __name__ == "__main__":
    main()
