"""Turns the thresholds files into the parameters of gate tests."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from robustgate.api.estimate import require_runnable
from robustgate.api.thresholds import Thresholds, distinctly_named, find_thresholds, read_thresholds
from robustgate.checks.base import CHECKS
from robustgate.checks.cases import Case
from robustgate.config.base import as_list
from robustgate.core.errors import GateError, unknown
from robustgate.core.output import one_line
from robustgate.plugin.candidates import for_own_gate, read_candidates, with_candidates
from robustgate.plugin.options import Options

_ARGUMENTS = ("victim", "others")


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
    return next((each for each in parameters if isinstance(each, Target)), None)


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
        self.refusals = {each.name: why for each in loaded if (why := _refusal(each))}
        """By victim: why it can run no episode, so that none of its tests tries."""
        self._victims = _labelled([(each.name, each, None) for each in loaded])
        self.requirements = [
            target
            for check in CHECKS
            for target in _labelled(
                [
                    ("-".join([each.name, *case.id_parts()]), each, case)
                    for each in loaded
                    for case in each.cases
                    if case.requirement.check == check
                ]
            )
        ]
        self.standing_files: list[Path] = []
        for path in options.standing_thresholds:
            with suppress(GateError):
                self.standing_files += find_thresholds(path)
        self._names = {file.stem for file in (*self.files, *self.standing_files)}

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
        self.faults += [Fault(*each) for each in collisions.items()]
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
        settings = {key: each for marker in markers[::-1] for key, each in marker.kwargs.items()}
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
