"""`replay` and `report`, which work on the reports of earlier runs."""

import math
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustgate.core.errors import GateError, unknown
from robustgate.core.output import one_line, require_ours, write_whole
from robustgate.core.secrets import HIDDEN, restored

if TYPE_CHECKING:
    from robustgate.report.result import Result, Run


def replay_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", help="a check's id in results.json, or a part that only it has")
    parser.add_argument("--reports", type=Path, default=Path("reports"), metavar="DIR")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .gif, or a .webm to film the simulator; default: a GIF in the reports folder",
    )


def run_replay(arguments: Namespace) -> int:
    """Rerun a check's worst episode, and write a GIF of what it received or a video of it."""
    from robustgate.report.reading import read_run
    from robustgate.report.result import replay_path

    if arguments.out and arguments.out.suffix.lower() not in (".gif", ".webm"):
        raise GateError(f"--out must end in .gif or .webm, and {arguments.out.name} does not")
    stored = read_run(arguments.reports)
    results = {result.id: result for result in stored.results}
    names = [arguments.id] if arguments.id in results else [x for x in results if arguments.id in x]
    if len(names) > 1:
        raise GateError(f"'{arguments.id}' is part of several ids: {', '.join(names)}")
    if not names:
        raise GateError(unknown("check", arguments.id, results))
    result = results[names[0]]
    episode, given = result.details.get("worst_episode"), result.provenance
    if episode is None:
        raise GateError(f"{result.id} ran no closed-loop episode to replay")
    path = arguments.out or replay_path(arguments.reports, result.id)
    require_ours([path])

    from robustgate.api.gate import Gate
    from robustgate.api.illustration import focus_of
    from robustgate.evaluation.film.video import as_webm, film
    from robustgate.evaluation.pictures import as_gif
    from robustgate.evaluation.replay import replay

    sampling = {key: given[key] for key in ("seed", "episodes")}
    device = "auto" if given["device"].startswith("cuda") else "cpu"
    runner = Gate(_victim_of(result, stored), device=device, **sampling)._session.runner
    if changed := [
        key for key, digest in given["sha256"].items() if runner.loaded.hashes.get(key) != digest
    ]:
        raise GateError(f"the victim's {' and '.join(changed)} changed since that run")
    if path.suffix.lower() == ".webm":
        focus = focus_of(result, runner.loaded.environment.simulator)
        again = replay(runner, episode, filmed=True, signal=focus.signal)
        write_whole({path: as_webm(film(again, focus).frames)})
    else:
        again = replay(runner, episode)
        write_whole({path: as_gif(again)})
    label = one_line(episode["label"])
    print(f"{label}, episode seed {episode['seed']}: return {again.attacked.total:.6g}")
    print(f"clean: {again.clean.total:.6g}\nwrote {path}")
    if not math.isclose(again.attacked.total, episode["return"], rel_tol=1e-6, abs_tol=1e-9):
        if not runner.shipped.capabilities.is_seedable:
            print(
                f"note: the run recorded a return of {episode['return']:.6g}. The victim cannot be "
                "seeded, so this is another episode from the same start."
            )
            return 0
        raise GateError(
            f"the run recorded a return of {episode['return']:.6g}, so this is another episode. "
            "The code, libraries or machine differ, or the environment ignores its seed."
        )
    return 0


def _victim_of(result: "Result", stored: "Run") -> dict[str, Any]:
    """Return the victim as it was judged. A report holds no secret, so those come from its YAML."""
    from robustgate.api.thresholds import find_thresholds, read_thresholds
    from robustgate.report.result import plain

    victim = result.provenance["victim"]
    places = [result.source.rpartition(":")[0], *stored.provenance.get("thresholds", ())]
    for place in filter(None, [*places, "thresholds"]) if HIDDEN in str(victim) else ():
        with suppress(GateError):
            for file in (x for x in find_thresholds(Path(place)) if x.stem == result.victim):
                thresholds = read_thresholds(file)
                own = [
                    thresholds.victim_of(x) for x in thresholds.cases if x.source == result.source
                ]
                victim = restored(victim, plain([*own, thresholds.victim][0].model_dump()))
    if HIDDEN in str([victim, result.details["worst_episode"]["condition"]]):
        raise GateError(
            f"the report hides a secret among the settings of {result.id}, and no thresholds file "
            f"named {result.victim} gives it. Run this from the folder that the gate ran in."
        )
    return victim


def report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("reports"), metavar="DIR")


def run_report(arguments: Namespace) -> int:
    """Merge the reports of a gate's shards into one verdict."""
    from robustgate.report.failures import with_failures
    from robustgate.report.files import ReportsFolder, add_to_job_summary
    from robustgate.report.reading import merged, read_run
    from robustgate.report.text import answer, closing, listing

    runs, problems = {}, []
    for number, folder in enumerate(arguments.folders, 1):
        try:
            name = f"{folder} (#{number})" if str(folder) in runs else str(folder)
            runs[name] = with_failures(read_run(folder), folder)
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
