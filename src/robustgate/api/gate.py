"""The Python API: the `gate` fixture, and the same object in a notebook."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partialmethod
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from robustgate.api.session import Session
from robustgate.api.thresholds import Thresholds, read_thresholds, thresholds_from
from robustgate.checks.base import CHECKS
from robustgate.checks.cases import Case, expand
from robustgate.config.document import Document
from robustgate.core.errors import GateError, RequirementNotMet
from robustgate.core.registry import HAS_CANDIDATE, RUNS, canonical
from robustgate.core.secrets import hidden
from robustgate.report.result import Result
from robustgate.report.text import described


class Measurement:
    """A check with its settings. Nothing runs until `require` or `measure`."""

    def __init__(self, gate: "Gate", settings: dict[str, Any]) -> None:
        self._gate, self._settings = gate, settings
        self._used = False
        self._cases(bounded=False)  # a bad setting is reported where it was written

    def __bool__(self) -> bool:
        raise GateError("a check is not true or false until it has run: call .require(...) on it")

    def _cases(self, *, bounded: bool, **bounds: float | None) -> list[Case]:
        data = self._settings | {key: each for key, each in bounds.items() if each is not None}
        higher: Any = data.pop("if_no_effect", None)
        with self._gate._working():
            cases = expand(Document(data), data, bounded=bounded)
            if not higher:
                return cases
            tops = expand(Document(data | higher), data | higher, bounded=bounded)
        return [replace(case, if_no_effect=top) for case, top in zip(cases, tops, strict=True)]

    def require(self, **bounds: float) -> Result:
        """Raise unless the bounds are shown to hold: `min` or `max`, or those of the ACPC screen.

        Of several cases, return the closest call.
        """
        __tracebackhide__ = True
        self._used = True
        results = self._gate._hold(self._cases(bounded=True, **bounds))
        return sorted(results, key=_margin)[0]

    def measure(self) -> Result:
        """The value and its interval on the largest number of episodes, with no verdict."""
        self._used = self._gate._was_read = True
        case, *others = self._cases(bounded=False)
        with self._gate._working():
            if others or case.requirement.threshold is not None:
                raise GateError("measure() takes one case and no bound; use require() for those")
        result = self._gate._judge(case)
        if result.verdict == "error":
            raise GateError(hidden(result.notes[0]))
        return result


def _margin(result: Result) -> float:
    value = result.value or 0.0
    return value if result.max is None else -value


class Gate:
    """Checks one victim. Each check's keyword arguments are its keys in a thresholds file."""

    _session: Session
    _lent: Any
    _candidate: str | Literal[False] | None = False
    """False also for the fixture, whose session has its candidate already."""

    def __init__(
        self,
        victim: str | PathLike[str] | Mapping[str, Any],
        *,
        device: str | torch.device = "auto",
        candidate: str | Literal[False] | None = None,
        **sampling: Any,
    ) -> None:
        """`victim` is a victim file or the same mapping. `sampling` takes the keys that a
        thresholds file has beside it, such as seed, episodes, floor and worst_return.

        In a gate run, `candidate` names the thresholds file whose candidate this victim takes, if
        that cannot be told from the victim. False marks a reference or a control, which keeps its
        checkpoint and stays out of the reports.
        """
        source = Path(victim) if isinstance(victim, str | PathLike) else victim
        self._build(thresholds_from(source, sampling), str(device), candidate)

    @classmethod
    def from_thresholds(
        cls,
        path: str | PathLike[str],
        *,
        device: str | torch.device = "auto",
        candidate: str | Literal[False] | None = None,
    ) -> Self:
        """The victim, the sampling and the requirements of a thresholds file."""
        gate = cls.__new__(cls)
        gate._build(read_thresholds(Path(path)), str(device), candidate)
        return gate

    def _build(
        self, thresholds: Thresholds, device: str, candidate: str | Literal[False] | None
    ) -> None:
        if not (candidate is None or candidate is False or isinstance(candidate, str)):
            raise GateError(
                f"candidate: expected a thresholds file's name or False, not {candidate}"
            )
        self._attach(Session(thresholds, device), thresholds.cases)
        self._as_written, self._device, self._candidate = thresholds, device, candidate

    def _face(self, thresholds: Thresholds) -> None:
        if thresholds is not self._session.thresholds:
            self._session, self._lent = Session(thresholds, self._device), None

    def _join_run(self) -> None:
        if self._candidate is False:
            return
        if RUNS and RUNS[-1].process == os.getpid():
            RUNS[-1].adopt(self)
        elif HAS_CANDIDATE in os.environ:
            raise GateError(
                "--robust-checkpoint cannot reach a Gate in a process that a test has started. "
                "Use the Gate in the test itself, or write `Gate(..., candidate=False)` if it is "
                "a reference that must keep its checkpoint."
            )

    @classmethod
    def _on(
        cls,
        session: Session,
        cases: Sequence[Case],
        record: Callable[[Result], object] | None = None,
    ) -> Self:
        gate = cls.__new__(cls)
        gate._attach(session, cases, record)
        return gate

    def _attach(
        self,
        session: Session,
        cases: Sequence[Case],
        record: Callable[[Result], object] | None = None,
    ) -> None:
        self._session, self._requirements, self._record = session, cases, record
        self._measurements: list[Measurement] = []
        self._calls_in_progress = 0
        self._lent = None
        self._was_read = False
        """Whether a test has taken the victim or a measurement, to judge by itself."""

    @property
    def name(self) -> str:
        return self._session.thresholds.name

    @property
    def victim(self) -> Any:
        """A copy of the loaded victim, on its device. Changes reach only this gate's own checks."""
        self._was_read = True
        return self._borrowed()

    def _borrowed(self) -> Any:
        with self._working():
            if self._lent is None:
                self._lent = self._session.lend_victim()
        return self._lent

    def verify(self) -> list[Result]:
        """Hold the victim to this test's requirement, or outside pytest to all of the file's."""
        __tracebackhide__ = True
        with self._working():
            if not self._requirements:
                raise GateError(
                    "verify() has no requirement to check. Mark the test with "
                    "@pytest.mark.robust(others=True), or use Gate.from_thresholds()."
                )
        return self._hold(self._requirements)

    if TYPE_CHECKING:

        def __getattr__(self, check: str) -> Callable[..., Measurement]:
            """Each registered check is a method."""

    def _measurement(self, check: str, /, **settings: object) -> Measurement:
        with self._working():
            if canonical(settings.get("check", check)) != check:
                raise GateError(f"gate.{check}() cannot run the check {settings['check']!r}")
        self._measurements.append(Measurement(self, {**settings, "check": check}))
        return self._measurements[-1]

    def _forgotten(self, start: int) -> list[str]:
        """The checks that were set up and never run, from the one with this index on."""
        return [check._settings["check"] for check in self._measurements[start:] if not check._used]

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Attacks need gradients, whatever the caller's mode. An error is recorded before it is
        raised, so that a test cannot swallow it.
        """
        self._calls_in_progress += 1
        try:
            self._join_run()
            with torch.inference_mode(False):
                yield
        except BaseException as error:
            if self._record and not isinstance(error, KeyboardInterrupt):
                self._record(Result("", self.name, "test", "error", notes=[described(error)]))
            raise
        finally:
            self._calls_in_progress -= 1

    def _judge(self, case: Case) -> Result:
        with self._working():
            # A requirement of the thresholds is about the checkpoint, whatever a test has done.
            lent, is_reported = None if case.source else self._lent, self._record is not None
            is_judged = case.requirement.threshold is not None
            result = self._session.judge(case, lent, with_failures=is_reported and is_judged)
            if self._record and result.verdict is not None:
                self._record(result)
        return result

    def _hold(self, cases: Sequence[Case]) -> list[Result]:
        __tracebackhide__ = True
        results = [self._judge(case) for case in cases]
        red = [result for result in results if not result.passed]
        if red:
            only_errors = all(result.verdict == "error" for result in red)
            raise (GateError if only_errors else RequirementNotMet)("\n\n".join(map(str, red)))
        return results


for _check in CHECKS:
    setattr(Gate, _check, partialmethod(Gate._measurement, _check))
