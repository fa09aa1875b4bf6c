"""Find the best of a run's checkpoints, and gate it on fresh episodes."""

import sys
import uuid
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from robustgate.core.errors import GateError, shown
from robustgate.core.output import one_line, require_ours, withdraw, write_whole
from robustgate.core.secrets import hidden

if TYPE_CHECKING:
    from robustgate.api.thresholds import Thresholds
    from robustgate.tools.ranking.race import Race

_MOST_EPISODES = 1_000_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("thresholds", type=Path, help="a thresholds file")
    parser.add_argument("checkpoints", nargs="+", metavar="checkpoint", help="or a run's folder")
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="of the last round; default: `episodes.min`"
    )
    parser.add_argument(
        "--confirm", type=int, default=1, metavar="N", help="gate the first N, not only the best"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: reports/rankings/NAME")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--no-cache", action="store_true", help="reuse no earlier episodes")


def run(arguments: Namespace) -> int:
    from robustgate.api.thresholds import read_thresholds
    from robustgate.tools.columns import printable
    from robustgate.tools.ranking.discovery import find_checkpoints

    folder = arguments.out or Path("reports", "rankings", arguments.thresholds.stem)
    files = [folder / f"ranking.{suffix}" for suffix in ("csv", "json", "png")]
    withdraw(files)  # a run that ends early must leave no earlier pass
    require_ours(files)
    thresholds = read_thresholds(arguments.thresholds)
    episodes = (
        thresholds.sampling.episodes.min if arguments.episodes is None else arguments.episodes
    )
    if not 2 <= episodes <= _MOST_EPISODES or arguments.confirm < 1:
        raise GateError(f"--episodes takes 2 to {_MOST_EPISODES}, and --confirm at least 1")
    if (own := thresholds.controller.checkpoint) is None:
        raise GateError(f"the victim of {thresholds.name} has no `checkpoint:` to replace")
    checkpoints, companions = find_checkpoints(arguments.checkpoints, own)
    for each in companions:
        _announce(f"left out {printable(shown(each))}, whose name is not that of a checkpoint")
    folder.mkdir(parents=True, exist_ok=True)  # now, so that a fault shows before the work

    from robustgate.core.devices import choose_device
    from robustgate.tools.ranking.chart import draw
    from robustgate.tools.ranking.table import lines_of, rows_of
    from robustgate.tools.sweep.output import as_tables

    choose_device(arguments.device)  # or every checkpoint would be blamed for it
    ranking = _race(thresholds, arguments, folder).run(checkpoints, episodes, arguments.confirm)
    print(*map(one_line, hidden(list(lines_of(ranking)))), sep="\n")
    tables = as_tables(folder / "ranking", rows_of(ranking))
    write_whole(tables | {folder / "ranking.png": draw(ranking)})
    print(f"wrote ranking.csv, ranking.json and ranking.png to {folder}")
    return 0 if ranking.is_green else 1


def _announce(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)


def _race(thresholds: "Thresholds", arguments: Namespace, folder: Path) -> "Race":
    from robustgate.api.session import Session
    from robustgate.core.project import Project
    from robustgate.evaluation.store import MemoryStore, open_cache
    from robustgate.tools.ranking.race import Race, other_files

    root = Path.cwd()
    store = MemoryStore() if arguments.no_cache else open_cache(root, uuid.uuid4().hex)
    project = Project.at(root, leave_out=[folder, arguments.thresholds])
    session = partial(Session, device=arguments.device, store=store, project=project)
    return Race(thresholds, session, _announce, other_files(arguments.thresholds, thresholds))
