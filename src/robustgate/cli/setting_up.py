"""`init`, `example` and `doctor`, which set up a gate and the machine that runs it."""

import os
import re
import shlex
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustgate.config.base import variable_name
from robustgate.core.errors import GateError, blame
from robustgate.core.output import write_whole
from robustgate.formats.server.keys import checked_address, is_address, require_server_extra
from robustgate.tools.example import EXAMPLES, copy_example

if TYPE_CHECKING:
    from robustgate.tools.scaffold.project import Scaffold
    from robustgate.tools.scaffold.robot_files import RobotFiles

_PROBE = """
import sys
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.settings import env_from
try:
    environment = Environment.open(env_from({"id": sys.argv[1], "pixels": sys.argv[2] == "pixels"}))
    with EpisodeBatch(environment, [0]) as batch:
        batch.observe()
        batch.step([environment.actions.sample()])
except Exception as error:
    sys.exit(str(error))
"""
_DEVICE = """
import torch
from robustgate.core.devices import choose_device, describe
device = choose_device("cuda" if torch.cuda.device_count() else "cpu")
print(describe(device) if torch.cuda.device_count() else "cpu; torch sees no GPU")
"""
_FILM = """
from robustgate.evaluation.film.video import as_webm
from robustgate.evaluation.film.viewer import mujoco, viewer
from robustgate.evaluation.replay import Pose
model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
data = mujoco.MjData(model)
pose = Pose(data.qpos, data.mocap_pos, data.mocap_quat, data.xfrc_applied[:, :3])
with viewer(model, None, pose) as draw:
    as_webm([draw(pose, None)])
"""
# extra: (module, a task to try)
_SIMULATORS = {
    "box2d": ("Box2D", "LunarLander-v3"),
    "mujoco": ("mujoco", "HalfCheetah-v5"),
    "highway": ("highway_env", "highway_env:highway-fast-v0"),
    "envpool": ("envpool", "envpool/CartPole-v1"),
    "dmc": ("dm_control", "dmc/cartpole-balance"),
    "metaworld": ("metaworld", "metaworld/reach-v3"),
}
_RENDERED = ("dmc", "metaworld")


def init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        help="a file, a run folder, hf://owner/repo[/file], ws://host:port or a victim file",
    )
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


def _asked_for_env(source: str = "checkpoint") -> str:
    if not sys.stdin.isatty():
        raise GateError(f"the {source} does not say which environment it is for: add --env ID")
    return input("Environment id, such as CartPole-v1 or dmc/walker-walk: ").strip()


def run_init(arguments: Namespace) -> int:
    """Recognise a checkpoint, try it, and write a gate for it in this folder."""
    started = time.monotonic()
    from robustgate.tools.scaffold.settings import with_options

    is_served = is_address(arguments.checkpoint)
    if not is_served and (scaffold := _for_victim_file(arguments, started)):
        return _write(scaffold)
    try:
        return _write((_for_server if is_served else _for_checkpoint)(arguments, started))
    except GateError as error:
        raise GateError(with_options(str(error))) from error


def _for_victim_file(arguments: Namespace, started: float) -> "Scaffold | None":
    """None if the source is anything else, such as a robot's deploy config."""
    from robustgate.config.base import path_from
    from robustgate.config.document import read_document
    from robustgate.tools.scaffold.project import plan_gate
    from robustgate.tools.scaffold.trial import Clock
    from robustgate.tools.scaffold.unfinished import require_filled_in

    file = path_from(Path.cwd(), arguments.checkpoint)
    if file.suffix.lower() not in (".yaml", ".yml") or not file.is_file():
        return None
    # By its text, so that a file with a slip in its YAML is still blamed as a victim file.
    if not re.search(rb"""(^|^\{.*)["']?format["']?\s*:""", file.read_bytes(), re.MULTILINE):
        return None
    if arguments.set or arguments.env or arguments.scene:
        raise GateError("init does not change a victim file, so write those settings in the file")
    require_filled_in(read_document(file))
    name = arguments.name or _name_of(file.parent if file.stem == "victim" else file)
    _require_free(name, Path("thresholds", f"{name}.yaml"))
    return plan_gate(file, name, Clock(started, partial(print, flush=True)))


def _require_free(name: str, *paths: Path) -> None:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise GateError(f"--name takes letters, digits, _ and -, not '{name}'")
    for path in paths:
        if path.exists():
            raise GateError(f"{path} exists. To add another victim, give it a --name.")


def _protocol_at(address: str, api_key_env: object) -> str:
    require_server_extra()
    from robustgate.formats.server.wire import protocol_at

    try:
        variable = variable_name(str(api_key_env)) if api_key_env else None
        return protocol_at(checked_address(address), variable)
    except ValueError as error:
        raise GateError(str(error)) from None


def _for_server(arguments: Namespace, started: float) -> "Scaffold":
    from robustgate.config.base import merged
    from robustgate.formats.base import Recognised
    from robustgate.tools.scaffold.project import default_name, plan, victim_file
    from robustgate.tools.scaffold.settings import parsed
    from robustgate.tools.scaffold.trial import Clock

    if arguments.scene or arguments.trust:
        raise GateError("--scene and --trust are for a checkpoint, and this is a server's address")
    url, settings = arguments.checkpoint, parsed(arguments.set)
    protocol = settings.get("protocol") or _protocol_at(url, settings.get("api_key_env"))
    found = Recognised("server", f"a policy server that speaks {protocol}", Path())
    print(f"found {found.description}", flush=True)
    env = settings.get("env")
    env_id = arguments.env or (isinstance(env, dict) and env.get("id")) or _asked_for_env("server")
    name = arguments.name or default_name(found, env_id)
    _require_free(name, victim_file(name), Path("thresholds", f"{name}.yaml"))
    settings = merged({"protocol": protocol, "url": url} | settings, {"env": {"id": env_id}})
    return plan(found, None, settings, name, Clock(started, partial(print, flush=True)))


def _for_checkpoint(arguments: Namespace, started: float) -> "Scaffold":
    from robustgate.config.base import is_on_hub, merged, path_from
    from robustgate.core.registry import canonical
    from robustgate.formats.base import FORMATS, Recognised
    from robustgate.formats.files import as_hub_address, downloaded, names_a_folder
    from robustgate.tools.scaffold.handwritten import plan_by_hand
    from robustgate.tools.scaffold.project import default_name, plan, victim_file
    from robustgate.tools.scaffold.recognition import living_id, recognise
    from robustgate.tools.scaffold.settings import parsed
    from robustgate.tools.scaffold.trial import Clock
    from robustgate.tools.scaffold.unfinished import plan_unfinished

    written, settings = arguments.checkpoint, parsed(arguments.set)
    if find_spec("lerobot"):  # whose users name a policy as owner/repo
        written = as_hub_address(written, Path.cwd())
    source = path_from(Path.cwd(), written)
    with blame("cannot read the checkpoint"):
        robot = _robot(source, arguments, settings)
        source, folder = robot.policy if robot else source, source
        if robot:
            print("".join(f"note: {each}\n" for each in robot.notes), end="")
            given = settings.get("env", {})
            settings["env"] = env = robot.env(given) | given | {"scene": str(robot.scene)}
            if "motion" in given:  # it plays its whole motion, and takes no command
                for key in {"command", "seconds"} - given.keys():
                    env.pop(key, None)
            elif not robot.deploy:
                env.setdefault("command", [0.5, 0, 0])
        local = downloaded(source, is_folder=names_a_folder(source))
        if kind := str(settings.get("format", "")):
            found = Recognised(kind, f"a checkpoint, given as {kind}", local)
            model = FORMATS.get(canonical(kind))
            if arguments.trust and model and "trust" in model.model_fields:
                settings["trust"] = True
        else:
            found = recognise(local)
    print(f"found {found.description}", flush=True)
    if found.needs_trust and not (arguments.trust or settings.get("trust") is True):
        raise GateError("such a file holds code. If you trust its source, add --trust")
    env = settings.get("env")
    given = arguments.env or (isinstance(env, dict) and env.get("id")) or found.env_id
    if not given and found.format != "r2dreamer":
        given, started = _asked_for_env(), time.monotonic()
    env_id = given and living_id(given)
    if env_id != given:
        print(f"{given} is retired, so this uses {env_id}, whose dynamics may differ a little")
    name = arguments.name or (_name_of(folder) if robot else default_name(found, env_id))
    _require_free(name, victim_file(name), Path("thresholds", f"{name}.yaml"))
    settings = merged(settings, {"env": {"id": env_id}} if env_id else {})
    is_by_hand = found.format == "python" and "factory" not in settings
    checkpoint = source if is_on_hub(source) else found.checkpoint
    if is_by_hand:
        return plan_by_hand(found, checkpoint, settings, name)
    if robot and (unfinished := plan_unfinished(found, checkpoint, settings, name)):
        return unfinished
    return plan(found, checkpoint, settings, name, Clock(started, partial(print, flush=True)))


def _write(scaffold: "Scaffold") -> int:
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
    for step in (*scaffold.next_steps, "pytest robustness_tests/"):
        print(f"next: {step}")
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
    scene, deploy = (path_from(Path.cwd(), path) if path else None for path in named)
    return find_robot(source, scene, deploy) if source.exists() else None


def _name_of(source: Path) -> str:
    return (
        re.sub(r"\W+", "_", source.name if source.is_dir() else source.stem).strip("_") or "robot"
    )


def example_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", choices=EXAMPLES, help="walking policies, or pixel world models")


def run_example(arguments: Namespace) -> int:
    """Copy a tutorial's controllers into fixtures/ in this folder, overwriting nothing."""
    for path, is_new in copy_example(arguments.name, Path("fixtures")).items():
        print(f"{'wrote' if is_new else 'kept'} {path}")
    return 0


def _try(name: str, cure: str, code: str, *arguments: str) -> bool:
    """In a process of its own, since a broken driver can take the interpreter down."""
    try:
        command = [sys.executable, "-W", "ignore", "-c", code, *arguments]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        print(f"FAULT    {name}: it hangs. {cure}")
        return False
    if run.returncode:
        cause = (run.stderr.strip().splitlines() or [f"it crashed with status {run.returncode}"])[
            -1
        ]
        print(f"FAULT    {name}: {cause} {cure}".rstrip(), flush=True)
    else:
        print(f"ok       {name}: {run.stdout.strip() if code == _DEVICE else 'works'}", flush=True)
    return not run.returncode


def _versions_fit() -> bool:
    """An extra's limits hold only where all of its packages are installed."""
    from packaging.requirements import Requirement

    needed = [Requirement(line) for line in metadata.requires("robustgate") or ()]
    found = {}
    for package in needed:
        with suppress(metadata.PackageNotFoundError):
            found[package.name] = metadata.version(package.name)
    unused = {package.marker for package in needed if package.name not in found} - {None}
    sound = True
    for package in needed:
        name, limits = package.name, package.specifier
        fits = name in found and limits.contains(found[name], prereleases=True)
        if not fits and package.marker not in unused:
            sound = False
            print(
                f"FAULT    {name}: {found.get(name, 'missing')}. Run: pip install '{name}{limits}'"
            )
    main = [f"{x} {found[x]}" for x in ("torch", "numpy", "gymnasium", "pytest") if x in found]
    print(f"{'ok' if sound else '':9}versions: Python {sys.version.split()[0]}, {', '.join(main)}")
    return sound


def doctor_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", help="a policy server to try instead: ws://host:port")
    parser.add_argument("--api-key-env", metavar="NAME", help="the variable that holds its key")


def run_doctor(arguments: Namespace) -> int:
    """Check the renderer, simulators, device and versions, and give the cure for each fault."""
    if arguments.address or arguments.api_key_env:
        protocol = _protocol_at(arguments.address or "", arguments.api_key_env)
        print(f"ok       server: it speaks {protocol}")
        key = f" --set api_key_env={arguments.api_key_env}" if arguments.api_key_env else ""
        print(f"next: robustgate init {shlex.quote(arguments.address)} --env ID{key}")
        return 0
    checks = [_versions_fit(), _try("device", "Reinstall torch for this machine.", _DEVICE)]
    pixel_task = None
    for extra, (module, task) in _SIMULATORS.items():
        cure = f"Install robustgate with its [{extra}] extra"
        if find_spec(module) is None:
            print(f"absent   {extra}: only needed for such tasks. {cure}.")
            continue
        checks.append(_try(extra, f"{cure} again, for versions that fit.", _PROBE, task, "state"))
        pixel_task = pixel_task or (task if checks[-1] and extra in _RENDERED else None)
    if pixel_task:
        checks.append(_try("renderer", "", _PROBE, pixel_task, "pixels"))
    if find_spec("mujoco"):
        checks.append(_try("videos of failures", "Verdicts do not need them.", _FILM))
    return int(not all(checks))
