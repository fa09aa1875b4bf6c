"""What runs on a Ray worker. The process keeps its victim from job to job."""

import glob
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from pathlib import Path
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import gymnasium

from robustgate.config.sampling import Sampling
from robustgate.core.devices import choose_device, describe
from robustgate.core.errors import GateError, blame
from robustgate.core.imports import import_object, import_source, listening
from robustgate.core.isolation import isolated
from robustgate.core.sources import is_ours
from robustgate.evaluation.blocks import largest_block
from robustgate.evaluation.cluster.shipment import HOW_TO_SEND, moved, unpacker
from robustgate.evaluation.cluster.twin import require_same_libraries
from robustgate.evaluation.failures import Failed, traced
from robustgate.evaluation.fingerprint import hardware, software
from robustgate.evaluation.records import Site
from robustgate.evaluation.runner import Runner
from robustgate.evaluation.store import MemoryStore
from robustgate.formats.load import load_completed


@dataclass(frozen=True)
class Job:
    folder: str
    import_folders: list[str]
    conftests: list[Path]
    libraries: dict[str, str]
    device: str
    victim: bytes
    """Its spec, its environment's registration and its likeness."""
    work: bytes | None
    """The sampling, a condition, a block or its failed episodes, and what was prepared.

    Without a block, the job fits the threat. Without any, it asks for the `Site`."""


@cache
def _root() -> Path:
    """Ray starts a worker in its copy of the folder that was sent."""
    return Path.cwd()


def _move_in(job: Job) -> None:
    os.makedirs(folder := moved(job.folder, _root()), exist_ok=True)
    os.chdir(folder)
    folders = [str(moved(name, _root())) for name in job.import_folders]
    sys.path[:] = [*folders, *(name for name in sys.path if name not in folders)]
    for conftest in job.conftests:
        with suppress(Exception), isolated(0):  # if it mattered, the episodes will differ
            import_source(str(moved(conftest, _root())))


@lru_cache(maxsize=2)
def _runner(victim: bytes, device: str) -> Runner:
    spec, registration, reference = unpacker(victim, _root()).load()
    if registration and registration.id not in gymnasium.registry:
        registration.entry_point = import_object(registration.entry_point)
        gymnasium.registry[registration.id] = registration
    with isolated(0):
        runner = Runner(load_completed(spec, choose_device(device)), Sampling(), MemoryStore())
    reference.require_of(runner)
    return runner


def _do(job: Job) -> object:
    runner = _runner(job.victim, job.device)
    device = runner.shipped.device
    if job.work is None:
        machine = repr([software(), hardware(device)])
        return Site(machine, f"{describe(device)} on Ray", largest_block(runner.loaded))
    sampling, condition, block, prepared = unpacker(job.work, _root()).load()
    runner = runner.resampled(**dict(sampling))
    if block is None:
        with isolated(0), blame("the victim crashed"):
            return runner.fit(condition, prepared)
    runner.prepared[condition] = prepared
    if isinstance(block, Failed):
        return traced(runner, block)
    return [asdict(each) for each in runner.watch(condition, block)]


_looked_for: set[str] = set()
"""Patterns for the driver's files. They outlast a job, as the victim that it loaded does."""


def _note(path: object, pattern: str = "") -> None:
    """If it is the team's code that looks, and not a library as it is imported."""
    if not isinstance(path, str | os.PathLike):
        return
    root, place = str(_root()), os.path.abspath(path)
    if not place.startswith(root + os.sep):
        return
    for frame, _ in walk_stack(None):
        file = frame.f_code.co_filename
        if file.startswith(root):
            place = place.removeprefix(root)
            _looked_for.add(os.path.join(place, pattern) if pattern else glob.escape(place))
        if file.startswith((root, "<frozen importlib")) or (
            file != __file__ and is_ours(Path(file))
        ):
            return


@contextmanager
def _noting_searches() -> Iterator[None]:
    """Code that finds no file may go on with a default, on episodes that no twin compares."""

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & os.O_CREAT
        if is_read or event in ("os.listdir", "os.scandir"):
            _note(arguments[0])
        elif event == "glob.glob":
            _note(*os.path.split(os.path.abspath(os.fsdecode(arguments[0]))))
        elif event in ("pathlib.Path.glob", "pathlib.Path.rglob"):
            _note(arguments[0], f"**/{arguments[1]}" if "rglob" in event else str(arguments[1]))

    def noting_stat(path: Any, *arguments: Any, **keywords: Any) -> os.stat_result:
        try:
            return stat(path, *arguments, **keywords)
        except FileNotFoundError:
            _note(path)
            raise

    stat = os.stat  # which is behind `exists`, and has no audit event
    with listening(listen), patch("os.stat", noting_stat):
        yield


def run(job: Job) -> tuple[object, list[str]]:
    """The outcome or its error, which Ray would wrap in a traceback, and what was looked for."""
    try:
        require_same_libraries(job.libraries)
        _move_in(job)
        with _noting_searches():
            outcome = _do(job)
    except GateError as error:
        message = f"on a Ray worker, {str(error).replace(str(_root()), '')}"
        outcome = GateError(
            f"{message}\nIf it runs without Ray, a file may be missing. {HOW_TO_SEND}"
        )
    return outcome, sorted(_looked_for)
