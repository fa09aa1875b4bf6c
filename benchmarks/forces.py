"""Published walking policies under one size of force: drawn, aimed and steered.

python -m benchmarks.forces [ROBOT:COMMAND:NEWTONS[:full] ...]

With `:full`, the adversary trains for its default number of steps.
"""

import sys
import time

import torch

from benchmarks.robots import victim
from robustgate import Gate

COMMANDS = {"fixed": [0.5, 0, 0], "ranges": [[-0.5, 0.8], [-0.3, 0.3], [-0.5, 0.5]]}
CASES = (
    *("go1:fixed:72", "go1:fixed:78", "g1:fixed:25"),
    *("playground_bh:fixed:14", "playground_bh:fixed:16", "playground_bh:ranges:13"),
    *("go1:fixed:72:full", "playground_bh:ranges:13:full"),
)
EPISODES, SECONDS, TRAIN_STEPS = 32, 5, 100_000
AIMS = ({}, {"aim": "worst"}, {"aim": "learned"})


def row(case: str) -> str:
    name, command, newtons, *full = case.split(":")
    written, task = victim(name), {"seconds": SECONDS, "command": COMMANDS[command]}
    gate, cells = Gate(written | {"env": written["env"] | task}, episodes=EPISODES), []
    for keys in AIMS:
        started, fault = time.process_time(), {"name": "force", **keys}
        if keys is AIMS[-1] and not full:
            fault["train_steps"] = TRAIN_STEPS
        check = gate.violation_rate(violation="terminated", fault=fault, severity=float(newtons))
        found = check.measure()
        # `aim: learned` gives the worse of its two forces, and this column is the steered one's.
        rate = found.details["objectives"]["steered"]["value"] if keys is AIMS[-1] else found.value
        cells.append(f"{round(rate * EPISODES)} ({time.process_time() - started:.0f} s)")
        print(found, found.details.get("training", ""), file=sys.stderr, flush=True)
    return f"| `{name}` | {command} | {newtons} N | {' | '.join(cells)} |"


def main() -> None:
    torch.set_num_threads(1)
    for case in sys.argv[1:] or CASES:
        print(row(case), flush=True)


if __name__ == "__main__":
    main()
