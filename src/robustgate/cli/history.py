"""`history` and `comment`, which set stored runs side by side."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError
from robustgate.core.output import one_line, write_whole

_STORED = "a reports folder, a results.json, or a folder of reports folders"


def history_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help=_STORED)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("reports"),
        metavar="DIR",
        help="the folder for history.html and history.md; default: reports",
    )


def run_history(arguments: Namespace) -> int:
    """Draw each requirement across stored runs, and say what got worse or changed."""
    from robustgate.report.history.documents import findings, history_markdown, history_page
    from robustgate.report.history.timeline import history_of, read_runs

    runs, remarks = read_runs(arguments.folders)
    if not runs:
        raise GateError("\n".join(["there is no run to draw.", *remarks]))
    history = history_of(runs, remarks)
    page, table = arguments.out / "history.html", arguments.out / "history.md"
    write_whole({page: history_page(history), table: history_markdown(history)})
    lines = [f"note: {remark}" for remark in history.remarks]
    lines += [f"{kind}: {series.full_title}: {text}" for kind, series, text in findings(history)]
    print(*map(one_line, [*lines, history.headline, f"wrote {page} and {table}"]), sep="\n")
    return 0


def comment_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the reports of a run")
    parser.add_argument(
        "--beside",
        nargs="*",
        type=Path,
        default=[],
        metavar="DIR",
        help=f"earlier runs, of which each victim's newest is compared; each is {_STORED}",
    )


def run_comment(arguments: Namespace) -> int:
    """Print a run's summary beside the last release's figures, for a pull request."""
    from robustgate.report.history.documents import comment

    sys.stdout.buffer.write(comment(arguments.folder, arguments.beside).encode())
    return 0
