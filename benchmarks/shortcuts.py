"""What each of the three shortcuts gains, against the same block of episodes without it."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measuring import ROOT, Figure

_TIMED = """
import time
from robustgate import Gate
from robustgate.core import isolation
from robustgate.evaluation.records import Condition
from robustgate.policy import convolutions
from robustgate.threats import losses
{patch}
runner = Gate("fixtures/{victim}/victim.yaml", device="cpu")._session.runner
threat = dict(attack="pgd", objective="policy", temporal="full", budget=0.03)
started = time.process_time()
runner.watch(Condition(threat=threat), range(32))
print(time.process_time() - started)
"""
_WITHOUT = {
    "The numpy gradient": ("lander_ppo", "losses.DenseNetwork.behind = lambda _: None"),
    "The convolution's gradient": ("reacher_robust", "convolutions._applies = lambda _: False"),
    "`mallopt`": ("reacher_robust", "isolation._reuse_freed_memory = lambda: None"),
}


def seconds(victim: str, patch: str = "") -> float:
    """In a process of its own, since `mallopt` cannot be undone."""
    script = _TIMED.format(victim=victim, patch=patch)
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT))


def figures() -> Iterator[Figure]:
    for name, (victim, patch) in _WITHOUT.items():
        kept, dropped = seconds(victim), seconds(victim, patch)
        yield Figure(f"{name} on {victim}", dropped / kept, 1.1, basis=f"{kept:.1f} s with it")
