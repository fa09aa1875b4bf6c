"""Parses the command line, and turns a `GateError` into one line and a status."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from robustgate.cli import calibrating, describing, history, measuring, reporting, setting_up
from robustgate.core.errors import GateError
from robustgate.core.output import as_lines
from robustgate.core.secrets import hidden

_COMMANDS = {
    "init": (setting_up.run_init, setting_up.init_arguments),
    "example": (setting_up.run_example, setting_up.example_arguments),
    "doctor": (setting_up.run_doctor, setting_up.doctor_arguments),
    "validate": (describing.run_validate, describing.validate_arguments),
    "list": (describing.run_list, None),
    "schema": (describing.run_schema, describing.schema_arguments),
    "calibrate": (calibrating.run_calibrate, calibrating.calibrate_arguments),
    "rank": (measuring.run_rank, measuring.rank_arguments),
    "sweep": (measuring.run_sweep, measuring.sweep_arguments),
    "record": (calibrating.run_record, calibrating.record_arguments),
    "scenes": (measuring.run_scenes, measuring.scenes_arguments),
    "replay": (reporting.run_replay, reporting.replay_arguments),
    "report": (reporting.run_report, reporting.report_arguments),
    "history": (history.run_history, history.history_arguments),
    "comment": (history.run_comment, history.comment_arguments),
    "cache": (measuring.run_cache, measuring.cache_arguments),
}
"""Each function's docstring is its command's help."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="robustgate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, add_arguments) in _COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        if add_arguments:
            add_arguments(command)
        command.set_defaults(run=run)
    parsed = parser.parse_args(arguments)
    sys.path.append(str(Path.cwd()))  # for `package.module:object`, as under `python -m pytest`
    try:
        return parsed.run(parsed)
    except (GateError, OSError) as error:
        print(as_lines(hidden(f"robustgate: {error}")), file=sys.stderr)
        return 1
