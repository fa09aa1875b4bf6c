"""`validate`, `list` and `schema`, which describe thresholds files and what they may name."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError, shown
from robustgate.core.output import as_lines, one_line
from robustgate.core.secrets import hidden


def validate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="default: thresholds/")
    parser.add_argument("--probe", action="store_true", help="load each victim, and time the gate")
    parser.add_argument("--device", default="auto", help="for --probe: auto, cpu, cuda or cuda:N")


def run_validate(arguments: Namespace) -> int:
    """Check thresholds files and estimate their work, without loading any model unless asked."""
    from robustgate.api.estimate import describe_work, probe, require_runnable, require_showable
    from robustgate.api.thresholds import distinctly_named, find_thresholds, read_thresholds

    paths = arguments.paths or [Path("thresholds")]
    files, collisions = distinctly_named(x for p in paths for x in find_thresholds(p.absolute()))
    faults = list(collisions.values())
    for file in files:
        try:
            thresholds = read_thresholds(file)
            require_runnable(thresholds)
            require_showable(thresholds)
            print(as_lines(f"{one_line(shown(file))}: {describe_work(thresholds)}"), flush=True)
            if arguments.probe:
                print(f"  {probe(thresholds, arguments.device)}", flush=True)
        except GateError as error:
            faults.append(str(error))
    for fault in faults:
        print(as_lines(hidden(fault)), file=sys.stderr)
    return int(bool(faults))


def registries() -> dict[str, dict[str, str]]:
    """Each kind of thing, with its names and what each takes."""
    from robustgate.checks.base import CHECKS
    from robustgate.config.defense import DEFENSES
    from robustgate.envs.settings import ENVIRONMENTS
    from robustgate.formats.base import FORMATS
    from robustgate.threats.bounded import OBJECTIVES, WORST
    from robustgate.threats.members import faults
    from robustgate.threats.model import threats_of_kind
    from robustgate.threats.observed import corruptions
    from robustgate.threats.schedules import SCHEDULES
    from robustgate.vlm.settings import VLM_ATTACKS, VLM_DEFENSES

    return {
        "attacks": {
            name: ", ".join(key for key in threat.model_fields if key != "name")
            for name, threat in threats_of_kind("attack").items()
        },
        "objectives": dict.fromkeys((*OBJECTIVES, WORST), ""),
        "schedules": {name: ", ".join(keys) for name, keys in SCHEDULES.items()},
        "corruptions": {
            name: f"severity is {threat.UNIT}" for name, threat in corruptions().items()
        },
        "faults": {name: f"severity is {threat.UNIT}" for name, threat in faults().items()},
        "defenses": {name: ", ".join(keys) for name, keys in DEFENSES.items()},
        "vision-language attacks": {name: ", ".join(keys) for name, keys in VLM_ATTACKS.items()},
        "vision-language defenses": {name: ", ".join(keys) for name, keys in VLM_DEFENSES.items()},
        "checks": {
            name: f"bound: {model.BOUND if isinstance(model.BOUND, str) else 'min or max'}"
            for name, model in CHECKS.items()
        },
        "formats": dict.fromkeys(sorted(FORMATS), ""),
        "environments": dict.fromkeys(ENVIRONMENTS, ""),
    }


def run_list(arguments: Namespace) -> int:
    """Name each attack, objective, schedule, corruption, fault, defense, check, format and env."""
    for title, entries in registries().items():
        print(
            f"{title}:",
            *(f"  {name:22}{text}".rstrip() for name, text in entries.items()),
            sep="\n",
        )
    return 0


def schema_arguments(parser: ArgumentParser) -> None:
    kinds = ("thresholds", "victim", "results")
    parser.add_argument("kind", nargs="?", choices=kinds, default="thresholds")


def run_schema(arguments: Namespace) -> int:
    """Print the JSON Schema of thresholds files, victim files or results.json."""
    from robustgate.api.schema import results_schema, thresholds_schema, victim_schema

    makers = {"thresholds": thresholds_schema, "victim": victim_schema, "results": results_schema}
    print(json.dumps(makers[arguments.kind]()))
    return 0
