"""Retention and CPU time under `persistent` and under PGD-10, on the objective `policy`.

ROBUSTGATE_EXTERNAL_DATA=FOLDER python -m benchmarks.persistent [VICTIM ...]
"""

import os
import sys
import time
from pathlib import Path

import torch

from benchmarks.robots import SENSOR_NOISE, victim
from robustgate import Gate
from tests.zoo import zoo


def main() -> None:
    torch.set_num_threads(1)
    external = Path(os.environ["ROBUSTGATE_EXTERNAL_DATA"])
    rows = {
        "reacher_plain": ("fixtures/reacher_plain/victim.yaml", "1/255", {}, 64),
        "reacher_robust": ("fixtures/reacher_robust/victim.yaml", "24/255", {}, 64),
        "dqn": (zoo(external, "dqn LunarLander"), 0.025, {}, 64),
        "ppo": (zoo(external, "ppo LunarLander"), 0.05, {}, 64),
        "g1_isaaclab": (victim("g1_isaaclab"), 2, {"scale": SENSOR_NOISE}, 16),
    }
    for name in sys.argv[1:] or rows:
        spec, budget, keys, episodes = rows[name]
        gate = Gate(spec, episodes=episodes, device="cpu")
        gate.clean_return().measure()
        for attack in ("pgd", "persistent"):
            started = time.process_time()
            check = gate.retention(
                attack={"name": attack, **keys}, objective="policy", budget=budget
            )
            kept = check.measure()
            print(
                f"{name}, {attack}: {kept.value:.2f} [{kept.low:.2f}, {kept.high:.2f}] "
                f"in {time.process_time() - started:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
