"""The hardest shove that published robots take, at random and aimed at their weakest moment.

python -m benchmarks.breaking_points [ROBOT ...]
"""

import sys
import time

from benchmarks.robots import victim
from robustgate import Gate

ROBOTS = ("playground_bh", "booster_t1", "g1")
FALLS = {"check": "violation_rate", "violation": "terminated", "max": "10%"}
PUSHES = {"aimed": {"name": "push", "aim": "worst"}, "random": "push"}


def measure(name: str) -> None:
    written = victim(name)
    written["env"] |= {"seconds": 5}
    gate = Gate(written, episodes={"min": 32, "max": 128})
    for kind, push in PUSHES.items():
        started = time.process_time()
        result = gate.breaking_point(fault=push, range=[0, 3], holds=FALLS).measure()
        print(
            f"{name}, {kind}, {time.process_time() - started:.0f} CPU-seconds:", result, flush=True
        )


if __name__ == "__main__":
    for robot in sys.argv[1:] or ROBOTS:
        measure(robot)
