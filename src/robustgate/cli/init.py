"""Recognise a checkpoint, try it, and write a gate for it in this folder."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustgate.core.errors import GateError, blame
from robustgate.core.output import write_whole

if TYPE_CHECKING:
    from robustgate.tools.scaffold.robot_files import RobotFiles


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a run folder or hf://owner/repo/file")
    parser.add_argument("--env", metavar="ID", help="needed unless the checkpoint's folder tells")
    parser.add_argument("--scene", metavar="FILE", help="a robot's MJCF, unless its folder has one")
    parser.add_argument("--name", help="of the victim; default: its task and algorithm")
    parser.add_argument("--trust", action="store_true", help="let a checkpoint run its own code")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any key of the victim file, such as env.max_steps=500, with a YAML value; repeatable",
    )


def _asked_for_env() -> str:
    if not sys.stdin.isatty():
        raise GateError("the checkpoint does not say which environment it is for: add --env ID")
    return input("Environment id, such as CartPole-v1 or dmc/walker-walk: ").strip()


def run(arguments: Namespace) -> int:
    from robustgate.tools.scaffold.settings import with_options

    try:
        return _initialise(arguments)
    except GateError as error:
        raise GateError(with_options(str(error))) from error


def _initialise(arguments: Namespace) -> int:
    from robustgate.config.base import is_on_hub, merged, path_from
    from robustgate.core.registry import canonical
    from robustgate.formats.base import FORMATS, Recognised
    from robustgate.formats.files import downloaded
    from robustgate.tools.scaffold.handwritten import plan_by_hand
    from robustgate.tools.scaffold.project import default_name, plan
    from robustgate.tools.scaffold.recognition import living_id, recognise
    from robustgate.tools.scaffold.settings import parsed

    source, settings = path_from(Path.cwd(), arguments.checkpoint), parsed(arguments.set)
    with blame("cannot read the checkpoint"):
        robot = _robot(source, arguments, settings)
        source, folder = robot.policy if robot else source, source
        if robot:
            given = settings.get("env", {})
            settings["env"] = robot.env(given) | given | {"scene": str(robot.scene)}
        if kind := str(settings.get("format", "")):
            found = Recognised(kind, f"a checkpoint, given as {kind}", downloaded(source))
            model = FORMATS.get(canonical(kind))
            if arguments.trust and model and "trust" in model.model_fields:
                settings["trust"] = True
        else:
            found = recognise(downloaded(source))
    print(f"found {found.description}", flush=True)
    if found.needs_trust and not (arguments.trust or settings.get("trust") is True):
        raise GateError("such a file holds code. If you trust its source, add --trust")
    env = settings.get("env")
    given = arguments.env or (isinstance(env, dict) and env.get("id")) or found.env_id
    if not given and found.format != "r2dreamer":
        given = _asked_for_env()
    env_id = given and living_id(given)
    if env_id != given:
        print(f"{given} is retired, so this uses {env_id}, whose dynamics may differ a little")
    name = arguments.name or (_name_of(folder) if robot else default_name(found, env_id))
    if not re.fullmatch(r"\w[\w-]*", name):
        raise GateError(f"--name takes letters, digits, _ and -, not '{name}'")
    for path in (Path("fixtures", name, "victim.yaml"), Path("thresholds", f"{name}.yaml")):
        if path.exists():
            raise GateError(f"{path} exists. To add another victim, give it a --name.")
    settings = merged(settings, {"env": {"id": env_id}} if env_id else {})
    is_by_hand = found.format == "python" and "factory" not in settings
    checkpoint = source if is_on_hub(source) else found.checkpoint
    scaffold = (plan_by_hand if is_by_hand else plan)(found, checkpoint, settings, name)
    print("\n".join(scaffold.remarks))
    has_tests = any(Path("robustness_tests").glob("test_*.py"))
    for path, text in scaffold.files.items():
        if os.path.lexists(path) or (has_tests and path.parts[0] == "robustness_tests"):
            print(f"kept {path if path.exists() else path.parent}")
        else:
            write_whole({path: text})
            print(f"wrote {path}")
    if scaffold.left_to_do:
        print(scaffold.left_to_do)
        return 1
    print("before a release: pytest robustness_tests/ --robust-thresholds thresholds/release")
    print("next: pytest robustness_tests/")
    return 0 if scaffold.works else 1


def _robot(source: Path, arguments: Namespace, settings: dict[str, Any]) -> "RobotFiles | None":
    from robustgate.config.base import path_from
    from robustgate.tools.scaffold.robot_files import find_robot

    env = settings.get("env", {})
    if not isinstance(env, dict) or (arguments.env or env.get("id", "robot")) != "robot":
        if arguments.scene:
            raise GateError("--scene is for a robot, so leave out the other environment")
        return None
    named = (arguments.scene or env.get("scene"), env.get("deploy"))
    scene, deploy = (path_from(Path.cwd(), each) if each else None for each in named)
    return find_robot(source, scene, deploy) if source.exists() else None


def _name_of(source: Path) -> str:
    return (
        re.sub(r"\W+", "_", source.name if source.is_dir() else source.stem).strip("_") or "robot"
    )
