"""What a rare failure costs: the episodes that are played, and the peak of memory.

python -m benchmarks.rare EPISODES [local]

A stool is shoved, and must fall in under 3 of so many episodes. `local` plays them on Ray.
"""

import resource
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from robustgate.api.session import Session
from robustgate.api.thresholds import thresholds_from
from robustgate.evaluation.cluster.driver import RayCluster
from robustgate.evaluation.store import FolderStore
from tests.robots import stool, victim


def measure(episodes: int, address: str | None, folder: Path) -> None:
    falls = {"check": "violation_rate", "violation": "terminated", "max": 3 / episodes}
    falls |= {"fault": "push", "severity": 0.2, "reason": "A stool stands."}
    written = {"episodes": {"max": episodes}, "requirements": [falls]}
    thresholds = thresholds_from(victim(stool(folder, seconds=0.4)), written)
    played = Counter[str]()

    def count(activity: str) -> None:
        label, _, block = activity.partition(", episodes ")
        if block:
            first, _, last = block.replace(",", " ").replace(";", " ").split()[:3]
            played[label] += int(last) - int(first) + 1

    cluster = RayCluster(address, "cpu") if address else None
    store = FolderStore(folder / "cache")
    session = Session(thresholds, "cpu", store=store, announce=count, cluster=cluster)
    result = session.judge(thresholds.cases[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(result, f"Played in this process: {dict(played)}", sep="\n")
    print(f"{peak:.0f} MB at the peak, {time.process_time():.0f} CPU-seconds")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure(int(sys.argv[1]), next(iter(sys.argv[2:]), None), Path(scratch))
