"""Measure a trusted checkpoint, and write a quick gate and a release gate that it passes."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.cli import calibrate_screen
from robustgate.core.errors import GateError
from robustgate.core.output import write_whole


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("victim", type=Path, help="a victim file")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: thresholds/NAME.yaml")
    parser.add_argument("--episodes", type=int, default=64, help="more give tighter thresholds")
    parser.add_argument(
        "--no-release", action="store_true", help="skip the release gate, which takes minutes"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    calibrate_screen.add_arguments(parser)


def run(arguments: Namespace) -> int:
    if arguments.screen:
        return calibrate_screen.run(arguments)
    for option in calibrate_screen.OPTIONS:
        if getattr(arguments, option):
            raise GateError(
                f"--{option} is for the ACPC screen: name its checkpoints with --screen"
            )
    return _closed_loop(arguments)


def _closed_loop(arguments: Namespace) -> int:
    from robustgate.api.gate import Gate
    from robustgate.tools.calibration import Calibration, calibrated_file

    gate = Gate(arguments.victim, device=arguments.device, episodes=arguments.episodes)
    path = arguments.out or Path("thresholds", f"{gate.name}.yaml")
    if path.exists():
        raise GateError(f"{path} exists; remove it, or name another file with --out")

    def write(calibration: Calibration, file: Path) -> None:
        victim = Path(os.path.relpath(arguments.victim, file.parent)).as_posix()
        text = calibrated_file(calibration, victim)
        write_whole({file: text})
        print(f"{text}\nwrote {file}; its gate takes about {calibration.seconds:.0f} CPU-seconds")

    print(f"measuring {gate.name} on {arguments.episodes} episodes a condition", flush=True)
    runner, release = gate._session.runner, path.parent / "release" / path.name
    runner.announce = _show_rounds
    write(quick := Calibration.of(runner), path)
    if release.exists():
        print(f"kept {release}; remove it as well to calibrate it again")
    elif not arguments.no_release:
        print("measuring the release gate, which trains an adversary", flush=True)
        write(quick.for_release(), release)
    return 0


def _show_rounds(activity: str) -> None:
    if "training, round" in activity:
        print(activity, flush=True)
