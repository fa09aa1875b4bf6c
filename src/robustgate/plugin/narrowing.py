"""Splits the gate into shards, and tells a run narrowed on purpose from one that loses tests.

What the command line or `PYTEST_ADDOPTS` leaves out makes a run partial. A requirement that the
ini file or a conftest.py hides would never be checked by anyone, and makes it red.
"""

import inspect
import json
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import pytest

from robustgate.checks.base import Requirement
from robustgate.core.errors import GateError, shown
from robustgate.core.project import Project, digest, sha256
from robustgate.core.sources import digest_of, own_code, users_files
from robustgate.formats.base import ChatSpec, VictimSpec
from robustgate.formats.reading import read_victim
from robustgate.plugin.collection import NOTHING, Catalogue, Fault, Target, target_of
from robustgate.plugin.options import GATE_FOLDER, GATE_TEST, Survey, place_of, typed_arguments
from robustgate.report.files import software
from robustgate.report.result import Shard, plain

_BY_NAME = ("keyword", "markexpr", "deselect", "stepwise", "stepwise_skip", "stepwise_reset", "lf")
_MOST_NAMED = 5


@dataclass(frozen=True)
class Narrowing:
    left_out: int = 0
    faults: Sequence[Fault] = ()
    notes: Sequence[str] = ()


def narrowing(
    config: pytest.Config,
    survey: Survey,
    catalogue: Catalogue,
    selected: Sequence[pytest.Item],
    uses_own_gate: Callable[[pytest.Item], bool],
) -> Narrowing:
    typed, kept = typed_arguments(config), {*map(place_of, selected), *survey.spare}
    items = [node for node in survey.found.values() if isinstance(node, pytest.Item)]
    tests = [item for item in items if target_of(item) not in (None, NOTHING)]
    dropped = [item for item in tests if place_of(item) not in kept]
    unselected = (item for item in items if place_of(item) not in kept and not target_of(item))
    dropped += filter(uses_own_gate, unselected)
    claimed, judged = set(map(target_of, tests)), set(map(target_of, selected))
    unclaimed = [target for target in catalogue.requirements if target not in claimed]
    files = _unopened_files(config, survey, [item.path for item in items if target_of(item)])
    by_path = _picks_inside_files(typed) or any(_is_typed_out(config, typed, x) for x in files)

    faults = [] if by_path else [_nobody_checks(target, files) for target in unclaimed]
    if not by_path and not _selects_by_name(typed):
        is_standing = _selects_by_name(config.option)
        culprit = "the ini file's `addopts`" if is_standing else "a hook"
        faults += [
            Fault(item.name, f"{culprit} removed {item.nodeid}, so it never runs. Let it run.")
            for item in dropped
            if not is_standing or target_of(item) in set(catalogue.requirements) - judged
        ]
    unread = _unread_thresholds(typed, catalogue)
    if unread and not _names_thresholds(typed):
        problem = "the ini file's `addopts` hides it. List the gate's files in `robust_thresholds`."
        faults += [Fault(path.stem, f"{shown(path)}: {problem}") for path in unread]

    names = [*map(shown, [*unread, *files]), *_unopened_tests(survey)]
    names += [item.nodeid for item in dropped]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    notes = [f"left out: {', '.join(names[:_MOST_NAMED])}{more}"] if names else []
    return Narrowing(len(names) + len(unclaimed) * by_path, faults, notes)


def _selects_by_name(arguments: Namespace) -> bool:
    return any(getattr(arguments, name, None) for name in _BY_NAME)


def _picks_inside_files(typed: Namespace) -> bool:
    overrides = any(entry.startswith("python_") for entry in typed.override_ini or ())
    return overrides or any("::" in path for path in typed.file_or_dir)


def _names_thresholds(typed: Namespace) -> bool:
    return bool(typed.robust_thresholds) or _overrides_thresholds(typed)


def _overrides_thresholds(typed: Namespace) -> bool:
    return any(entry.startswith("robust_thresholds") for entry in typed.override_ini or ())


def _unread_thresholds(typed: Namespace, catalogue: Catalogue) -> list[Path]:
    """The rest of the standing set, if the run takes a part of it. Another set is another gate."""
    standing, read = catalogue.standing_files, {file.resolve() for file in catalogue.files}
    if _overrides_thresholds(typed):  # which hides the standing set from us
        standing = [x for file in standing for x in file.parent.glob("[!.]*.y*ml")]
    unread = [file for file in dict.fromkeys(standing) if file.resolve() not in read]
    return unread if any(file.resolve() in read for file in standing) else []


def _is_typed_out(config: pytest.Config, typed: Namespace, file: Path) -> bool:
    here = config.invocation_params.dir
    paths = typed.file_or_dir or ["."]
    return (
        getattr(typed, "lf", False)
        or not any(file.is_relative_to((here / path).resolve()) for path in paths)
        or any(file.is_relative_to((here / path).resolve()) for path in typed.ignore or ())
        or any(
            fnmatch(str(path), str(here.resolve() / pattern))
            for pattern in typed.ignore_glob or ()
            for path in (file, *file.parents)
        )
    )


def _unopened_files(config: pytest.Config, survey: Survey, seen: list[Path]) -> list[Path]:
    """The gate's test files that pytest did not collect.

    Those are all in the gate's folder, or in a project without one, those that show a gate test.
    """
    above = {folder for path in seen for folder in path.parents if folder.name == GATE_FOLDER}
    folders = [folder for folder in above or {config.rootpath / GATE_FOLDER} if folder.is_dir()]
    opened = {path.resolve() for path, _ in survey.opened}

    def is_gates(file: Path) -> bool:
        is_test = any(map(file.match, config.getini("python_files")))
        if is_test and folders:
            return True
        is_test = is_test or file.match("test_*.py") or file.match("*_test.py")
        return is_test and bool(GATE_TEST.search(file.read_text(errors="replace")))

    skipped = [".*"] if folders else config.getini("norecursedirs")
    files = (x for folder in folders or [config.rootpath] for x in _python_files(folder, skipped))
    return sorted({file for file in files if file.resolve() not in opened and is_gates(file)})


def _python_files(top: Path, skipped: list[str]) -> Iterator[Path]:
    for folder, folders, names in os.walk(top.resolve()):
        folders[:] = [folder for folder in folders if not any(fnmatch(folder, x) for x in skipped)]
        if "pyvenv.cfg" in names:
            folders.clear()
        paths = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, paths)


def _unopened_tests(survey: Survey) -> Iterator[str]:
    """In files that were collected: classes that a node id passed over, and hidden functions."""
    for place, node in survey.found.items():
        if isinstance(node, pytest.Class) and place not in survey.opened:
            yield node.nodeid
    found = {(x.path, getattr(x, "originalname", x.name)) for x in survey.found.values()}
    for module in survey.opened.values():
        members = getattr(getattr(module, "_obj", None), "__dict__", {})
        for name, member in members.items() if isinstance(module, pytest.Module) else ():
            is_test = name.startswith("test") and inspect.isfunction(member)
            is_hidden = is_test and (module.path, name) not in found
            if is_hidden and inspect.signature(member).parameters.keys() & {"gate", "victim"}:
                yield f"{module.nodeid}::{name}"


def _nobody_checks(target: Target, hidden: list[Path]) -> Fault:
    assert target.case is not None and target.thresholds is not None
    check = target.case.requirement.check
    hint = (
        f" The ini file or a conftest.py hides {', '.join(map(shown, hidden))}." if hidden else ""
    )
    return Fault(
        target.label,
        f"{target.case.source}: no test picks up this {check} requirement.{hint} Add one "
        "for all such: `@pytest.mark.robust(others=True)` above "
        "`def test_requirement(gate): gate.verify()`.",
        target.thresholds.name,
    )


def split(
    text: str, items: Sequence[pytest.Item], project: Project
) -> tuple[Shard, set[pytest.Item]]:
    """This shard, and the gate tests that belong to others."""
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise GateError(f"--robust-shard: expected I/N with I from 1 to N, not '{text}'")
    index, count = int(match[1]), int(match[2])
    targets = {item: target for item in items if (target := target_of(item))}
    if count > len(targets) > 0:
        raise GateError(f"--robust-shard: {len(targets)} gate tests cannot fill {count} shards")
    ordered = sorted(targets, key=lambda item: item.nodeid)  # whatever order a plugin runs them in
    others = {item for place, item in enumerate(ordered) if place % count != index - 1}
    gate = _digest([(x.nodeid, targets[x]) for x in ordered], project)
    return Shard(index, count, gate, dict(project.files)), others


def _digest(tests: list[tuple[str, Target]], project: Project) -> str:
    """Of all that the shards of one gate must agree on and can tell without loading a victim."""
    versions = {
        x: version.partition("+")[0]
        for x, version in software()["versions"].items()
        if x != "python"
    }
    described: list[object] = [own_code(), versions]
    for file in {id(t.thresholds): t.thresholds for _, t in tests if t.thresholds}.values():
        described += [_victim(file.victim), file.sampling.model_dump()]
    for name, target in tests:
        described += [name, target.case and _requirement(target.case.requirement)]
        if target.thresholds and target.case and target.case.env:
            described.append(_victim(target.thresholds.victim_of(target.case)))
    text = json.dumps(plain(described))
    return digest(project.relative(text), digest_of(users_files(text)))


def _victim(victim: VictimSpec | ChatSpec) -> list[object]:
    named = (*victim.files().values(), *getattr(victim, "data", ()))
    return [victim.model_dump(), [sha256(path) for path in named if path.exists()]]


def _requirement(requirement: Requirement) -> list[object]:
    """With the baseline, reference or log that it names."""
    described: list[object] = [requirement.model_dump()]
    for path in (value for _, value in requirement if isinstance(value, Path)):
        described.append(sha256(path))
        if path.suffix.lower() in (".yaml", ".yml"):
            with suppress(GateError):  # the check itself reports it
                described.append(_victim(read_victim(path)[0]))
    return described
