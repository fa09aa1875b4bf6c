"""Record a victim's clean episodes as a log for the ACPC screen."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError
from robustgate.core.output import replacing


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("victim", type=Path, help="a victim file")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: log.npz beside it")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run(arguments: Namespace) -> int:
    from robustgate.api.gate import Gate
    from robustgate.checks.screen.recording import record

    path = arguments.out or arguments.victim.with_name("log.npz")
    if path.suffix.lower() != ".npz":
        raise GateError(f"--out must end in .npz, the format of a log, and {path.name} does not")
    if os.path.lexists(path):
        raise GateError(f"{path} exists; remove it, or name another file with --out")
    sampling = {"episodes": arguments.episodes, "seed": arguments.seed}
    runner = Gate(arguments.victim, device=arguments.device, **sampling)._session.runner
    with replacing(path) as draft:
        record(runner, arguments.episodes, draft)
    print(f"wrote {arguments.episodes} episodes to {path}")
    return 0
