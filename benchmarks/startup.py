"""The CPU time that the plugin adds to an unrelated pytest run, and that of `robustgate validate`.

python -m benchmarks.startup
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import ROOT

MOST_ADDED_SECONDS, MOST_VALIDATE_SECONDS = 0.1, 1.0


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fastest(folder: Path, *arguments: str) -> float:
    def once() -> float:
        started = children_cpu_seconds()
        subprocess.run(
            [sys.executable, "-m", *arguments], cwd=folder, capture_output=True, check=True
        )
        return children_cpu_seconds() - started

    return min(once() for _ in range(7))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_sum.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        added = fastest(folder, "pytest") - fastest(folder, "pytest", "-p", "no:robustgate")
    validate = fastest(ROOT, "robustgate", "validate")
    print(f"the plugin adds {added:.3f} s to an unrelated run\nvalidate takes {validate:.2f} s")
    sys.exit(added >= MOST_ADDED_SECONDS or validate >= MOST_VALIDATE_SECONDS)


if __name__ == "__main__":
    main()
