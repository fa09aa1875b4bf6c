"""Check the renderer, simulators, device and versions, and give the cure for each fault."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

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
model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
pose = mujoco.MjData(model)
with viewer(model, None, pose) as draw:
    as_webm([draw(pose)])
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


def add_arguments(parser: ArgumentParser) -> None:
    pass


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


def run(arguments: Namespace) -> int:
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
