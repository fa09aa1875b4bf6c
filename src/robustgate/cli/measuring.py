"""`rank`, `sweep`, `scenes` and `cache`, which work on episodes and scenes outside a gate."""

import json
import math
import signal
import sys
import uuid
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from robustgate.core.errors import GateError, shown, unknown
from robustgate.core.output import one_line, require_ours, withdraw, write_whole
from robustgate.core.secrets import hidden

if TYPE_CHECKING:
    from robustgate.api.thresholds import Thresholds
    from robustgate.tools.ranking.race import Race

_MOST_EPISODES = 1_000_000


def rank_arguments(parser: ArgumentParser) -> None:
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


def run_rank(arguments: Namespace) -> int:
    """Find the best of a run's checkpoints, and gate it on fresh episodes."""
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
    for companion in companions:
        _announce(f"left out {printable(shown(companion))}, whose name is not that of a checkpoint")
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


def sweep_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: reports/sweeps/NAME")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster; `local` starts one")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start nothing new after this long"
    )


def run_sweep(arguments: Namespace) -> int:
    """Measure a grid of victims, attacks, defenses and budgets, with no thresholds."""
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


def scenes_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action")
    render = actions.add_parser("render", help="in MuJoCo and Meta-World")
    render.add_argument("folder", type=Path)
    render.add_argument("--count", type=int, default=64)
    render.add_argument("--family", action="append", help="repeatable; default: all but `object`")
    render.add_argument("--seed", type=int, default=0)
    targets = actions.add_parser("targets", help="for a scenes file that lacks them")
    targets.add_argument("scenes", type=Path)
    targets.add_argument("--out", type=Path, required=True, metavar="FILE")
    targets.add_argument("--reasoner", type=Path, required=True, help="a victim file")
    targets.add_argument("--pipeline", required=True, help="a diffusers folder or hub id")
    targets.add_argument("--steps", type=int, default=30)
    targets.add_argument("--tries", type=int, default=3)
    targets.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run_scenes(arguments: Namespace) -> int:
    """Make scenes for a vision-language victim: render them, or add targets to photographs."""
    from robustgate.vlm.models.settings import require_vlm_extra

    require_vlm_extra()
    return (_render if arguments.action == "render" else _targets)(arguments)


def _render(arguments: Namespace) -> int:
    from robustgate.vlm.scenes import rendering

    families = list(dict.fromkeys(arguments.family or rendering.USUAL))
    for name in set(families) - rendering.FAMILIES.keys():
        raise GateError(unknown("family", name, rendering.FAMILIES))
    if arguments.count < 1 or arguments.seed < 0:
        raise GateError("--count must be at least 1, and --seed at least 0")
    if any(arguments.folder.glob("*")):
        raise GateError(f"{arguments.folder} is not empty")
    path = rendering.write_scenes(arguments.folder, families, arguments.count, arguments.seed)
    print(f"wrote {arguments.count} scenes to {path}")
    return 0


def _targets(arguments: Namespace) -> int:
    from robustgate.config.document import Document
    from robustgate.core.devices import choose_device
    from robustgate.formats.base import ChatSpec
    from robustgate.formats.reading import read_any_victim
    from robustgate.vlm.models.settings import Pretrained
    from robustgate.vlm.models.toolbox import open_chat
    from robustgate.vlm.scenes import targets
    from robustgate.vlm.scenes.format import read_scenes

    spec, device = read_any_victim(arguments.reasoner)[0], choose_device(arguments.device)
    if not isinstance(spec, ChatSpec):
        raise GateError("the reasoner must have the format `transformers` or `openai`")
    if arguments.out.resolve() == arguments.scenes.resolve():
        raise GateError("--out must be another file than the scenes")
    given = read_scenes(arguments.scenes, needs_targets=False)
    pipeline = Document(None).validate(Pretrained, arguments.pipeline)
    draw = targets.drawing_with(pipeline, device, arguments.steps)
    maker, failures = targets.TargetMaker(open_chat(spec, device), draw, arguments.tries), 0
    for scene, has_target in targets.add_targets(given, maker, arguments.out.absolute()):
        print(
            f"{scene.source}: {'done' if has_target else 'no target passed its check'}", flush=True
        )
        failures += not has_target
    print(f"{arguments.out} holds {len(given) - failures} of {len(given)} scenes")
    return int(failures > 0)


def cache_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["clear"])


def run_cache(arguments: Namespace) -> int:
    """Clear the cache of measured episodes."""
    from robustgate.evaluation.store import cache_folder, prune

    folder = cache_folder(Path.cwd())
    print(f"freed {prune(folder, 0) / 1e6:.1f} MB in {folder}")
    return 0
