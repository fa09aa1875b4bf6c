"""Check thresholds files and estimate their work, without loading any model unless asked."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError
from robustgate.core.output import as_lines, one_line
from robustgate.core.secrets import hidden


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="default: thresholds/")
    parser.add_argument("--probe", action="store_true", help="load each victim, and time the gate")
    parser.add_argument("--device", default="auto", help="for --probe: auto, cpu, cuda or cuda:N")


def run(arguments: Namespace) -> int:
    from robustgate.api.estimate import describe_work, require_runnable, require_showable
    from robustgate.api.thresholds import distinctly_named, find_thresholds, read_thresholds
    from robustgate.core.errors import shown

    paths = arguments.paths or [Path("thresholds")]
    files, collisions = distinctly_named(x for p in paths for x in find_thresholds(p.absolute()))
    faults = list(collisions.values())
    for file in files:
        try:
            thresholds = read_thresholds(file)
            require_runnable(thresholds)
            require_showable(thresholds)
            print(as_lines(f"{one_line(shown(file))}: {describe_work(thresholds)}"), flush=True)
            if arguments.probe:
                from robustgate.tools.probe import probe

                print(f"  {probe(thresholds, arguments.device)}", flush=True)
        except GateError as error:
            faults.append(str(error))
    for fault in faults:
        print(as_lines(hidden(fault)), file=sys.stderr)
    return int(bool(faults))
