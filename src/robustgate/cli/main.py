"""Parses the command line, and turns a `GateError` into one line and a status."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from robustgate.cli import (
    cache,
    calibrate,
    doctor,
    init,
    list,
    rank,
    record,
    replay,
    report,
    scenes,
    schema,
    sweep,
    validate,
)
from robustgate.core.errors import GateError
from robustgate.core.output import as_lines
from robustgate.core.secrets import hidden

_COMMANDS = (
    *(init, doctor, validate, list, schema),
    *(calibrate, rank, sweep, record, scenes, replay, report, cache),
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="robustgate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    sys.path.append(str(Path.cwd()))  # for `package.module:object`, as under `python -m pytest`
    try:
        return parsed.run(parsed)
    except (GateError, OSError) as error:
        print(as_lines(hidden(f"robustgate: {error}")), file=sys.stderr)
        return 1
