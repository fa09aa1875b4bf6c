"""The files that a job needs, and settings whose paths follow them to another machine.

Ray's `runtime_env` carries one archive. It holds each file at its whole path from here, so that
files find one another as they do here.
"""

import glob
import io
import os
import pickle
import sys
from collections.abc import Iterable
from dataclasses import replace
from inspect import getfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from robustgate.core.errors import GateError, blame, shown
from robustgate.core.sources import files_behind, is_users, users_files
from robustgate.evaluation.fingerprint import code_behind, files_in_arguments
from robustgate.evaluation.runner import Runner

HOW_TO_SEND = (
    "Ray is sent only the modules that your code imports and the files that the victim's YAML "
    "names. List any other file or folder there under `data:`."
)
_RAYS_LIMIT = 512 * 2**20


def code_for(runner: Runner, condition: str) -> set[Path]:
    return code_behind(runner.loaded) | users_files(condition)


def conftests() -> list[Path]:
    """Those that pytest has loaded, outermost first. They register and set up environments."""
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    found = {Path(str(each)) for each in files if str(each).endswith(f"{os.sep}conftest.py")}
    return sorted(filter(is_users, found), key=lambda each: (len(each.parts), each))


def files_for(runner: Runner, code: Iterable[Path]) -> set[Path]:
    """This code, and what the victim names. Nothing goes merely because it lies in the project."""
    loaded, spec = runner.loaded, runner.loaded.spec
    named = [*spec.files().values(), *spec.companions, *spec.data]
    named += loaded.environment.simulator.data_files
    named += filter(Path.is_file, files_in_arguments(loaded))  # a folder may be one for output
    inside = {file for path in named for file in (path, *path.rglob("*"))}
    return files_behind(code) | set(filter(Path.is_file, inside))


def require_sent(patterns: Iterable[str], sent: set[Path]) -> None:
    """The team's code looked for these on a worker, and may have carried on without them."""
    folders = {folder for file in sent for folder in file.parents}
    for pattern in patterns:
        for path in map(Path, sorted(glob.glob(pattern, recursive=True))):
            is_input = "__pycache__" not in path.parts
            if is_input and path not in sent and path not in folders:
                raise GateError(
                    f"on a Ray worker, your code looked for {shown(path)}, which was not sent. "
                    f"{HOW_TO_SEND}"
                )


def moved(path: str | Path, root: Path) -> Path:
    return Path(f"{root}{path}")


def stage(files: set[Path], archive: Path) -> None:
    """From a folder, Ray would leave out all under a `.venv`, and all that a `.gitignore` names."""
    with blame("cannot pack the files for Ray"), ZipFile(archive, "w") as packed:
        packed.writestr(ZipInfo("sent-by-robustgate"), "")  # or Ray strips a lone top folder
        for file in sorted(files):
            packed.writestr(ZipInfo(file.as_posix()[1:]), file.read_bytes(), ZIP_DEFLATED, 1)
    size, limit = archive.stat().st_size, os.environ.get("RAY_max_grpc_message_size", _RAYS_LIMIT)  # noqa: SIM112
    if size >= int(limit):
        largest = max(files, key=os.path.getsize)
        raise GateError(
            f"the victim's files pack into {size / 2**20:.0f} MiB, and Ray takes "
            f"{int(limit) / 2**20:.0f} MiB at most. The largest is {shown(largest)}."
        )


def registration_of(env_id: str) -> Registration | None:
    """With its entry point by name, for a worker to import. None for one that has no name."""
    registered = gymnasium.registry.get(env_id)
    if registered is None or not callable(entry := registered.entry_point):
        return registered
    if "<" in (name := getattr(entry, "__qualname__", "<")):
        return None
    file = Path(getfile(entry))
    return replace(registered, entry_point=f"{file if is_users(file) else entry.__module__}:{name}")


def pack(contents: object, files: set[Path]) -> bytes:
    names = set(map(str, files))
    places = names | {str(folder) for file in files for folder in file.parents[:-1]}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[bool, bytes] | None:
            if isinstance(value, Path) and str(value) in places:
                return True, os.fsencode(value)
            if type(value) is str and {value, value.rpartition(":")[0]} & names:
                return False, os.fsencode(value)
            return None

    stream = io.BytesIO()
    Packer(stream).dump(contents)
    return stream.getvalue()


def unpacker(packed: bytes, root: Path) -> pickle.Unpickler:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, value: tuple[bool, bytes]) -> str | Path:
            path = moved(os.fsdecode(value[1]), root)
            return path if value[0] else str(path)

    return Unpacker(io.BytesIO(packed))


def import_folders() -> list[str]:
    return [name for name in map(os.path.abspath, sys.path) if is_users(Path(name))]
