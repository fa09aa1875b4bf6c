"""Every speed and memory target, as a Markdown table. Run it on an idle machine.

python -m benchmarks.speed [--avx2] [PART ...]
"""

import os
import sys

from benchmarks import lander, pixels, scaling, shortcuts
from benchmarks.measuring import AVX2_ONLY

PARTS = {
    "pixels": pixels.figures,  # first, since it reads this process's peak memory
    "gpu": pixels.gpu_figures,
    "lander": lander.figures,
    "shortcuts": shortcuts.figures,
    "growth": scaling.growth,
    "gate": scaling.default_gate,
}


def main() -> None:
    if "--avx2" in sys.argv:  # torch reads these as it loads
        parts = [each for each in sys.argv[1:] if each != "--avx2"]
        command = [sys.executable, "-m", "benchmarks.speed", *parts]
        os.execve(sys.executable, command, os.environ | AVX2_ONLY)
    print("| Work | Result | Target | From |\n|---|---|---|---|")
    missed = False
    for part in sys.argv[1:] or PARTS:
        for figure in PARTS[part]():
            print(figure, flush=True)
            missed |= figure.misses
    sys.exit(missed)


if __name__ == "__main__":
    main()
