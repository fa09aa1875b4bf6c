"""Turns the thresholds files into the parameters of gate tests, each with its candidate."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from robustgate.api.estimate import require_runnable
from robustgate.api.thresholds import Thresholds, distinctly_named, find_thresholds, read_thresholds
from robustgate.checks.base import CHECKS
from robustgate.checks.cases import Case
from robustgate.config.base import as_list, path_from
from robustgate.core.errors import GateError, located, shown, unknown
from robustgate.core.output import OWED, one_line
from robustgate.plugin.options import Options

_ARGUMENTS = ("victim", "others")


def read_candidates(options: Options, names: set[str]) -> dict[str, Path]:
    candidates: dict[str, Path] = {}
    for text in options.checkpoints:
        name, _, written = text.partition("=")
        if not written:
            raise GateError(f"expected NAME=PATH, not '{text}'")
        if name not in names:
            raise GateError(unknown("victim", name, names))
        path = path_from(options.checkpoints_folder, written)
        if candidates.setdefault(name, path) != path:
            raise GateError(f"{name} is given two candidates")
    return candidates


def with_candidates(
    loaded: Sequence[Thresholds], candidates: Mapping[str, Path]
) -> tuple[list[Thresholds], list[str]]:
    """The thresholds with their candidates in place, and notes on who faces which."""
    named = [file for file in loaded if file.name in candidates]
    faced = {file.name: _candidate_of(file, named, candidates) for file in loaded}
    notes = []
    for path in dict.fromkeys(faced.values()) if candidates else ():
        names = ", ".join(name for name, faced_path in faced.items() if faced_path == path)
        what = (
            f"the candidate {shown(path)}" if path else "the checkpoint of its YAML, no candidate"
        )
        notes.append(f"{names}: judged on {what}")
    return [x.with_checkpoint(path) if (path := faced[x.name]) else x for x in loaded], notes


def for_own_gate(
    thresholds: Thresholds,
    name: str | None,
    loaded: Sequence[Thresholds],
    candidates: Mapping[str, Path],
) -> Thresholds:
    """Give its candidate to the victim of a `Gate` that a test built, or to the one it names."""
    by_name = {file.name: file for file in loaded}
    if name is not None and name not in by_name:
        raise GateError(f"candidate: {unknown('victim', name, by_name)}")
    named = [file for file in loaded if file.name in candidates]
    if path := _candidate_of(by_name[name] if name else thresholds, named, candidates):
        return thresholds.with_checkpoint(path)
    weights = _weights(thresholds)
    is_known = any(file.victim_source == thresholds.victim_source for file in loaded)
    if name or is_known or (weights and weights in {*map(_weights, loaded), *candidates.values()}):
        return thresholds
    first = next(iter(candidates))
    problem = (
        f"cannot tell whether the candidate for {first} is meant for this Gate, whose victim no "
        f'thresholds file has. If it is, write `Gate(..., candidate="{first}")`. For a reference '
        "that keeps its checkpoint, write `Gate(..., candidate=False)`."
    )
    raise GateError(located(thresholds.victim_source, problem))


def _candidate_of(
    thresholds: Thresholds, named: Sequence[Thresholds], candidates: Mapping[str, Path]
) -> Path | None:
    """That of its victim file. Failing that, that of a victim with the same checkpoint."""
    weights = _weights(thresholds)
    same_victim = [file for file in named if file.victim_source == thresholds.victim_source]
    twins = [file for file in named if weights and _weights(file) == weights]
    paths = {candidates[file.name] for file in same_victim or twins}
    if len(paths) > 1:
        names = " and ".join(file.name for file in same_victim or twins)
        shared, cure = (
            (f"the victim {thresholds.victim_source}", "Give one, and all its files face it")
            if same_victim
            else (f"their checkpoint with {thresholds.name}", "Name a candidate for that too")
        )
        raise GateError(f"{names} share {shared}, and are given different candidates. {cure}.")
    return paths.pop() if paths else None


def _weights(thresholds: Thresholds) -> Path | str | None:
    victim = thresholds.victim
    if hasattr(victim, "url"):  # an endpoint's `model` is a name, which no file can replace
        return None
    return getattr(victim, "checkpoint", None) or getattr(victim, "model", None)


@dataclass(frozen=True, eq=False)
class Target:
    """What one gate test is about: a victim, and perhaps one of its requirements."""

    label: str
    thresholds: Thresholds | None = None
    case: Case | None = None


NOTHING = Target("nothing")
"""For a test that no requirement needs. pytest would skip it; we drop it."""


def target_of(item: pytest.Item) -> Target | None:
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((node for node in parameters if isinstance(node, Target)), None)


def takes_others(test: pytest.Item) -> bool:
    """Whether it is for the requirements that no other test takes."""
    return any(marker.kwargs.get("others") for marker in test.iter_markers("robust"))


def id_of(target: Target, test: pytest.Item) -> str:
    """With the check, where the test's own name cannot tell it."""
    if target.case and takes_others(test):
        return f"{target.case.requirement.check}-{target.label}"
    return target.label


@dataclass(frozen=True)
class Fault:
    subject: str
    message: str
    victim: str = ""
    """Whose section of the report it goes to, if that is not the subject."""


class FaultItem(pytest.Item):
    """A fault in the configuration as a test that fails, first, and that `-k` cannot hide."""

    fault: Fault

    @classmethod
    def of(cls, session: pytest.Session, fault: Fault, number: int) -> "FaultItem":
        name = one_line(f"configuration[{number}-{fault.subject}]")
        item = cls.from_parent(session, name=name, nodeid=f"robustgate::{name}")
        item.fault = fault
        return item

    def runtest(self) -> None:
        raise GateError(self.fault.message)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name


class Catalogue:
    """Everything that the thresholds files ask for, and what is wrong with them."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.files = self._files()
        self._as_written, self._candidates = self._read(), dict[str, Path]()
        loaded = self._with_candidates(self._as_written)
        self.refusals = {file.name: why for file in loaded if (why := _refusal(file))}
        """By victim: why it can run no episode, so that none of its tests tries."""
        self._victims = _labelled([(file.name, file, None) for file in loaded])
        self.requirements = [
            target
            for check in CHECKS
            for target in _labelled(
                [
                    ("-".join([file.name, *case.id_parts()]), file, case)
                    for file in loaded
                    for case in file.cases
                    if case.requirement.check == check
                ]
            )
        ]
        self.standing_files: list[Path] = []
        for path in options.standing_thresholds:
            with suppress(GateError):
                self.standing_files += find_thresholds(path)
        self._names = {file.stem for file in (*self.files, *self.standing_files)}
        self.notes += self._release_debts()

    def _release_debts(self) -> Iterator[str]:
        """A project that has a release gate is cleared only by a run of all that gate's files."""
        read = {file.resolve() for file in self.files}
        for folder in (path / "release" for path in self._options.standing_thresholds):
            with suppress(GateError):
                if any(file.resolve() not in read for file in find_thresholds(folder)):
                    option = shlex.join(["--robust-thresholds", shown(folder)])
                    yield (
                        f"{OWED}this run is not the project's whole release gate. Before a "
                        f"release, run pytest with `{option}`, and read that run's report."
                    )

    def _files(self) -> list[Path]:
        files: list[Path] = []
        for path in self._options.thresholds:
            try:
                files += find_thresholds(path)
            except GateError as error:
                self.faults.append(Fault(path.name, str(error)))
        return list(dict.fromkeys(files))

    def _read(self) -> list[Thresholds]:
        files, collisions = distinctly_named(self.files)
        self.faults += [Fault(*collision) for collision in collisions.items()]
        loaded = []
        for file in files:
            try:
                loaded.append(read_thresholds(file))
            except GateError as error:
                self.faults.append(Fault(file.stem, str(error)))
        return loaded

    def _with_candidates(self, loaded: list[Thresholds]) -> list[Thresholds]:
        """None at all if a candidate is wrong: gating the old checkpoint would only mislead."""
        try:
            candidates = read_candidates(self._options, {file.stem for file in self.files})
            loaded, self.notes = with_candidates(loaded, candidates)
        except GateError as error:
            self.faults.append(Fault("checkpoint", f"--robust-checkpoint: {error}"))
            return []
        self._candidates = candidates
        return loaded

    def with_candidate(self, thresholds: Thresholds, name: str | None) -> Thresholds:
        """For a `Gate` that a test built, in a run that was given a candidate."""
        if not self._candidates:
            raise GateError("--robust-checkpoint was refused, so this Gate has nothing to judge")
        return for_own_gate(thresholds, name, self._as_written, self._candidates)

    def name_of(self, thresholds: Thresholds) -> str:
        """Return what the reports call the victim of a `Gate` that a test built."""
        names = [x.name for x in self._as_written if x.victim == thresholds.victim]
        return names[0] if names and thresholds.name not in names else thresholds.name

    def targets_for(self, test: pytest.Item) -> list[Target]:
        markers = list(test.iter_markers("robust"))
        checks = [check for marker in markers for check in marker.args]
        settings = {key: value for marker in markers[::-1] for key, value in marker.kwargs.items()}
        names = as_list(settings["victim"]) if settings.get("victim") else []
        problems = [
            *(unknown("argument", key, _ARGUMENTS) for key in settings if key not in _ARGUMENTS),
            *(unknown("check", check, CHECKS) for check in checks if check not in CHECKS),
            *(unknown("victim", name, self._names) for name in names if name not in self._names),
        ]
        self.faults += [Fault(test.name, f"{test.nodeid}: {problem}") for problem in problems]
        targets = [
            target
            for target in (self.requirements if checks or takes_others(test) else self._victims)
            if not checks or (target.case and target.case.requirement.check in checks)
            if not names or (target.thresholds and target.thresholds.name in names)
        ]
        return targets or [NOTHING]


def _refusal(thresholds: Thresholds) -> str | None:
    try:
        require_runnable(thresholds)
    except GateError as error:
        return str(error)
    return None


def _labelled(entries: list[tuple[str, Thresholds, Case | None]]) -> list[Target]:
    """Number the repeats of a label here, so that ids do not depend on which tests exist."""
    seen: Counter[str] = Counter()
    targets = []
    for label, thresholds, case in entries:
        seen[label] += 1
        suffix = f"-{seen[label]}" if seen[label] > 1 else ""
        targets.append(Target(label + suffix, thresholds, case))
    return targets
