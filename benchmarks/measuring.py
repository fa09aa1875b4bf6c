"""What the benchmarks share."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[1]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    least: float | None = None
    most: float | None = None
    basis: str = ""

    @property
    def misses(self) -> bool:
        return not (self.least or 0) <= self.value <= (self.most or self.value)

    def __str__(self) -> str:
        target = f"at least {self.least:g}" if self.least else f"at most {self.most:g}"
        mark = ", missed" if self.misses else ""
        return f"| {self.work} | {self.value:.3g} | {target}{mark} | {self.basis} |"


@dataclass(frozen=True)
class GateRun:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    """The peak of the largest process."""
    checks: list[dict[str, Any]]


def run_gate(*arguments: str, cache: Path | None = None, thresholds: Any = None) -> GateRun:
    """The whole pytest process, with a cold cache unless one is given."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        if thresholds:
            (folder / "victim.yaml").write_text(json.dumps(thresholds))
            arguments = (*arguments, f"--robust-thresholds={folder / 'victim.yaml'}")
        command = ["-m", "pytest", "robustness_tests", f"--robust-reports={folder}", *arguments]
        variables = os.environ | ONE_THREAD | {"ROBUSTGATE_CACHE": str(cache or folder / "cache")}
        variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
        )
        started = time.perf_counter()
        launch = [sys.executable, "-c", _LAUNCHER, sys.executable, *command]
        usage = subprocess.check_output(launch, cwd=ROOT, env=variables).split()
        seconds = time.perf_counter() - started
        checks = json.loads((folder / "results.json").read_text())["checks"]
    if errors := [check["notes"] for check in checks if check["verdict"] == "error"]:
        raise RuntimeError(f"the gate gave errors, so its time means nothing: {errors[0]}")
    return GateRun(seconds, float(usage[0]), int(usage[1]) * 1024 / 1e9, checks)


def steps_a_cpu_second(work: Callable[[], int]) -> float:
    """`work` returns the number of environment steps that it took."""
    started = time.process_time()
    steps = work()
    return steps / (time.process_time() - started)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
