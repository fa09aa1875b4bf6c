"""`calibrate` and `record`, which derive thresholds and logs from a trusted checkpoint."""

from __future__ import annotations

import os
import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from robustgate.config.base import parse_number
from robustgate.core.errors import GateError
from robustgate.core.output import replacing, write_whole
from robustgate.core.pace import Stage

if TYPE_CHECKING:
    from robustgate.api.gate import Gate
    from robustgate.tools.screen_calibration import Case

_SCREEN_OPTIONS = ("shift", "reference", "log", "labels", "keep")
_KEEP, _FIRST_LOOK, _LOGGED_EPISODES = 0.8, 32, 64
_YAML = (".yaml", ".yml")


def calibrate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("victim", type=Path, help="a victim file")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: thresholds/NAME.yaml")
    parser.add_argument("--episodes", type=int, default=64, help="more give tighter thresholds")
    parser.add_argument(
        "--no-release", action="store_true", help="skip the release gate, which takes minutes"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    _add_screen_arguments(parser)


def run_calibrate(arguments: Namespace) -> int:
    """Measure a trusted checkpoint, and write a quick gate and a release gate that it passes."""
    if arguments.screen:
        return _calibrate_screen(arguments)
    for option in _SCREEN_OPTIONS:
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
    if isinstance(activity, Stage):
        print(activity, flush=True)


def _add_screen_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("to calibrate the ACPC screen instead").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--screen", type=Path, metavar="SIBLING", help="victim files or checkpoints", **many)
    add("--shift", type=_shift, metavar="NAME=SEVERITY", help="such as blur=2", **many)
    add("--reference", type=Path, metavar="VICTIM", help="bound IR relative to this victim's")
    add("--log", type=Path, help="default: record the victim, beside the thresholds")
    add("--labels", type=int, metavar="COORDINATE", help="use `protocol: normalized`", **many)
    add("--keep", type=_share, metavar="SHARE", help=f"what a robust case keeps; default: {_KEEP}")


def _shift(text: str) -> tuple[str, float]:
    name, _, severity = text.partition("=")
    try:
        return name, parse_number(severity)
    except ValueError:
        raise ArgumentTypeError(f"expected NAME=SEVERITY, such as blur=2, not {text!r}") from None


def _share(text: str) -> float:
    try:
        if 0 < (share := parse_number(text)) < 1:
            return share
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a share between 0 and 1, not {text!r}")


def _calibrate_screen(arguments: Namespace) -> int:
    """Find the ACPC screen's bounds from siblings of a trusted checkpoint."""
    from robustgate.checks.screen.recording import record
    from robustgate.tools import screen_calibration as tool

    if not arguments.shift:
        raise GateError("--screen needs a --shift, such as --shift blur=2")
    gates, keep = _gates(arguments), arguments.keep or _KEEP
    trusted = gates[str(arguments.victim)]
    path = arguments.out or Path("thresholds", f"{trusted.name}_screen.yaml")
    log = arguments.log or path.with_name(f"{path.stem}_log.npz")
    for file in [path] if arguments.log else [path, log]:
        if file.exists():
            raise GateError(f"{file} exists; remove it, or name another file with --out")
    for screen in _screens(arguments, arguments.log):
        tool.require_corruption(trusted, screen)
    tool.require_siblings(gates)
    with TemporaryDirectory(prefix="robustgate-") as folder:  # a refusal leaves nothing behind
        draft = arguments.log or Path(folder, log.name)
        if not arguments.log:
            print(f"recording {_LOGGED_EPISODES} episodes of {arguments.victim}", flush=True)
            record(trusted._session.runner, _LOGGED_EPISODES, draft)
        cases = _cases(gates, trusted, _screens(arguments, draft), keep)
        calibration = tool.ScreenCalibration.of(cases)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not arguments.log:
            shutil.move(draft, log)
    screens = _screens(arguments, log)
    text = tool.screen_file(calibration, screens, arguments.victim, keep, path.parent)
    write_whole({path: text})
    print(f"\n{text}\nwrote {path}" + ("" if arguments.log else f" and {log}"))
    return 0


def _gates(arguments: Namespace) -> dict[str, Gate]:
    """The trusted victim first. A reference is one of the cases too."""
    from robustgate.api.gate import Gate
    from robustgate.api.session import Session
    from robustgate.api.thresholds import thresholds_from

    sampling = {
        "episodes": {"min": min(_FIRST_LOOK, arguments.episodes), "max": arguments.episodes}
    }
    trusted = thresholds_from(arguments.victim, sampling)
    paths: dict[Path, Path] = {}
    for path in filter(None, [arguments.victim, arguments.reference, *arguments.screen]):
        paths.setdefault(path.resolve(), path)
    gates = {}
    for path in paths.values():
        is_victim = path in (arguments.victim, arguments.reference) or path.suffix in _YAML
        thresholds = thresholds_from(path, sampling) if is_victim else trusted.with_checkpoint(path)
        gates[str(path)] = Gate._on(Session(thresholds, arguments.device), ())
    return gates


def _screens(arguments: Namespace, log: Path | None) -> list[dict[str, Any]]:
    shared = {"log": log, "reference": arguments.reference}
    if arguments.labels:
        shared |= {"protocol": "normalized", "labels": arguments.labels}
    given = {key: value for key, value in shared.items() if value}
    return [{"shift": x, "severity": level, **given} for x, level in dict.fromkeys(arguments.shift)]


def _cases(
    gates: dict[str, Gate], trusted: Gate, screens: list[dict[str, Any]], keep: float
) -> list[Case]:
    from robustgate.tools.screen_calibration import Case
    from robustgate.tools.screen_cases import label, screened

    cases = []
    for screen in screens:
        shift, severity = screen["shift"], screen["severity"]
        for name, gate in gates.items():
            figures = screened(gate, screen)  # first, since it finds a bad log in a second
            labelled = label(gate, trusted, shift, severity, keep)
            cases.append(Case(name, f"{shift} {severity:g}", labelled, figures))
            print(cases[-1], flush=True)
    return cases


def record_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("victim", type=Path, help="a victim file")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: log.npz beside it")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run_record(arguments: Namespace) -> int:
    """Record a victim's clean episodes as a log for the ACPC screen."""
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
