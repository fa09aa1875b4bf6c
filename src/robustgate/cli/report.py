"""Merge the reports of a gate's shards into one verdict."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("reports"), metavar="DIR")


def run(arguments: Namespace) -> int:
    from robustgate.report.files import ReportsFolder, add_to_job_summary
    from robustgate.report.reading import merged, read_run
    from robustgate.report.text import answer, closing, listing

    runs, problems = {}, []
    for number, folder in enumerate(arguments.folders, 1):
        try:
            runs[f"{folder} (#{number})" if str(folder) in runs else str(folder)] = read_run(folder)
        except GateError as error:
            problems.append(str(error))
    reports = ReportsFolder(arguments.out)
    reports.claim()  # only now, since it may be one of the folders to read
    try:
        whole = reports.publish(merged(runs, problems))
    finally:
        reports.release()
    add_to_job_summary(whole)
    *remarks, verdict = closing(whole)
    results = [line for line, _ in listing(whole.results)]
    print(*results, *remarks, ". ".join(answer(whole)), verdict, sep="\n")
    return int(whole.verdict != "pass")
