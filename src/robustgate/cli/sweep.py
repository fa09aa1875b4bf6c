"""Measure a grid of victims, attacks, defenses and budgets, with no thresholds."""

import json
import math
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from robustgate.core.output import one_line, require_ours
from robustgate.core.secrets import hidden


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: reports/sweeps/NAME")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster; `local` starts one")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start nothing new after this long"
    )


def run(arguments: Namespace) -> int:
    from robustgate.tools.sweep.settings import read_sweep

    victims = read_sweep(arguments.file)  # before torch is imported, so that a typo shows at once

    from robustgate.tools.sweep.output import sweep_files
    from robustgate.tools.sweep.run import Sweep
    from robustgate.tools.sweep_summary import summary_lines

    folder = arguments.out or Path("reports", "sweeps", arguments.file.stem)
    require_ours(sweep_files(folder, victims))
    sweep = Sweep(victims, folder, arguments.device, arguments.ray, [arguments.file])
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            sweep.measure(60 * arguments.minutes)
    finally:
        signal.signal(signal.SIGTERM, previous)
    sweep.write()
    for line in summary_lines(json.loads((folder / "summary.json").read_bytes())):
        print(line)
    for problem in dict.fromkeys(sweep.problems):
        print(one_line(hidden(f"robustgate: {problem}")), file=sys.stderr)
    print(f"wrote episodes, summary and plots to {folder}")
    if sweep.left:
        print(
            f"unfinished: {sweep.left} conditions are left. Run the command again to resume. Code "
            "of your own resumes only if its victim says `self_contained: true`."
        )
    return int(bool(sweep.left or sweep.problems))
