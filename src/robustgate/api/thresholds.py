"""A thresholds file: one victim, how to sample it, and what must hold."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from robustgate.checks.base import CHECKS, SCENE_CHECKS
from robustgate.checks.cases import MOST_CASES, Case, expand
from robustgate.config.base import FilePath, Listed, path_from
from robustgate.config.document import Document, read_document
from robustgate.config.sampling import Sampling
from robustgate.core.errors import GateError, located, shown
from robustgate.formats.base import ChatSpec, VictimSpec
from robustgate.formats.reading import (
    as_controller,
    read_any_victim,
    victim_in,
)


class _SharedFile(Sampling):
    """What several victims' files can include."""

    include: Annotated[tuple[FilePath, ...], Listed] = ()
    requirements: Annotated[tuple[Any, ...], Listed] = ()

    @classmethod
    def expand(cls, data: object) -> Any:
        """A key that starts with `x-` or `.` is free, to hold anchors."""
        if not isinstance(data, Mapping):
            return data
        return {key: entry for key, entry in data.items() if not str(key).startswith(("x-", "."))}


class _ThresholdsFile(_SharedFile):
    victim: Any


@dataclass(frozen=True)
class Thresholds:
    name: str
    victim: VictimSpec | ChatSpec
    victim_source: str
    sampling: Sampling
    cases: tuple[Case, ...] = ()

    def __post_init__(self) -> None:
        unused = self.sampling.model_fields_set & {"episodes", "floor", "worst_return"}
        if unused and isinstance(self.victim, ChatSpec):
            problem = "does not apply to a vision-language victim, which is judged on every scene"
            raise GateError(located(self.victim_source, f"`{min(unused)}` {problem}"))
        for case in self.cases:
            self.require_fitting(case)

    def require_fitting(self, case: Case) -> None:
        if not isinstance(self.victim, case.requirement.VICTIM):
            every = (*CHECKS.items(), *SCENE_CHECKS.items())
            fitting = [name for name, x in every if isinstance(self.victim, x.VICTIM)]
            problem = (
                f"{case.requirement.check} does not apply to the format {self.victim.format}, "
                f"which takes {', '.join(fitting)}"
            )
            if case.requirement.check in fitting:
                problem = "`scenes` goes with a vision-language victim, and each needs the other"
            raise GateError(located(case.source, problem))
        self.victim_of(case)

    def victim_of(self, case: Case) -> VictimSpec | ChatSpec:
        """With the case's own `env`, as far as the YAML tells."""
        return case.env.over(self.controller) if case.env else self.victim

    @property
    def controller(self) -> VictimSpec:
        return as_controller(self.victim, self.victim_source)[0]

    def with_checkpoint(self, candidate: Path) -> Self:
        try:
            victim = self.victim.with_checkpoint(path_from(Path.cwd(), candidate))
        except ValueError as error:
            raise GateError(f"cannot gate a candidate for {self.name}: {error}") from None
        return replace(self, victim=victim)


def read_thresholds(path: Path) -> Thresholds:
    document = read_document(path)
    file = document.validate(_ThresholdsFile, document.data)
    victim, source = victim_in(document, file.victim, ("victim",))
    cases, settings = _gathered(document, file, {path.resolve()})
    if not cases:
        raise document.fault((), "requirements: this key is required")
    return Thresholds(path.stem, victim, source, Sampling(**settings), tuple(cases))


def thresholds_from(victim: Path | Mapping[str, object], keys: Mapping[str, object]) -> Thresholds:
    """From a victim, and the other keys of a thresholds file as Python gives them."""
    document = Document(keys)
    cases, settings = _gathered(document, document.validate(_SharedFile, keys), set())
    name = victim.resolve().parent.name if isinstance(victim, Path) else "victim"
    return Thresholds(name, *read_any_victim(victim), Sampling(**settings), tuple(cases))


def _gathered(
    document: Document, file: _SharedFile, seen: set[Path]
) -> tuple[list[Case], dict[str, Any]]:
    """The cases and sampling of a file and those that it includes. Its own settings win."""
    cases: list[Case] = []
    settings: dict[str, Any] = {}
    for path in file.include:
        if path in seen or not os.path.isfile(path):
            problem = "is included twice, or includes itself" if path in seen else "no such file"
            raise document.fault(("include",), f"include: {shown(path)}: {problem}")
        seen.add(path)
        shared = read_document(path)
        theirs, their_settings = _gathered(shared, shared.validate(_SharedFile, shared.data), seen)
        if not theirs and not their_settings:
            raise shared.fault((), "holds nothing to include")
        cases, settings = cases + theirs, settings | their_settings
    for index, requirement in enumerate(file.requirements):
        cases += expand(document, requirement, ("requirements", index))
        if len(cases) > MOST_CASES:
            raise document.fault(("requirements", index), f"over the limit of {MOST_CASES} cases")
    own = file.model_fields_set & Sampling.model_fields.keys()
    return cases, settings | {key: getattr(file, key) for key in own}


def find_thresholds(path: Path) -> list[Path]:
    """The file itself, or the YAML files directly in a folder. Subfolders run only when named."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise GateError(f"{shown(path)}: no such thresholds file or folder")
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in (".yaml", ".yml") and not file.name.startswith(".")
    )
    if not files:
        raise GateError(f"{shown(path)}: holds no thresholds file (*.yaml), so nothing is gated")
    return files


def distinctly_named(files: Iterable[Path]) -> tuple[list[Path], dict[str, str]]:
    """The files whose victim's name is theirs alone, and a complaint for each shared name."""
    by_name: dict[str, dict[Path, Path]] = {}
    for file in files:
        by_name.setdefault(file.stem.casefold(), {}).setdefault(file.resolve(), file)
    groups = {name: list(each.values()) for name, each in by_name.items()}
    complaints = {
        name: f"{' and '.join(map(shown, group))} give their victims the same name, '{name}', so "
        "reports and candidates could not tell them apart. Rename one, or run them apart."
        for name, group in groups.items()
        if len(group) > 1
    }
    return [group[0] for group in groups.values() if len(group) == 1], complaints
