"""Makes a `Gate` that a test builds itself a part of the run. Every pytest run imports this.

A gate joins when it is used and not when it is built, so one from a fixture, a module's top level
or a conftest.py reports to whichever test is running at the time.
"""

import inspect
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import pytest

from robustgate.core.errors import shown
from robustgate.core.registry import HAS_CANDIDATE, RUNS
from robustgate.plugin.options import GATE_FOLDER, Options

if TYPE_CHECKING:
    from robustgate.api.gate import Gate
    from robustgate.plugin.collection import Catalogue
    from robustgate.report.result import Result


class OwnGates:
    def __init__(self, config: pytest.Config, arguments: Namespace) -> None:
        self._config, self._arguments = config, arguments
        self.process = os.getpid()
        self.test_using: Callable[[Gate, str, pytest.Item], Callable[[Result], None]] | None = None
        """Set once this process has gate tests. It returns what takes a gate's results."""
        self.outbox: dict[str, list[str]] = {"results": [], "problems": []}
        """What no test's report can carry to the recorder. The results are in JSON."""
        self._item: pytest.Item | None = None
        self._place: Path | None = None
        RUNS.append(self)
        config.add_cleanup(partial(RUNS.remove, self))

    @property
    def _options(self) -> Options:
        return Options.of(self._config, self._arguments)

    @cached_property
    def catalogue(self) -> "Catalogue":
        from robustgate.plugin.collection import Catalogue

        return Catalogue(self._options)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._arguments = config.option
        getattr(config, "workeroutput", {})["robustgate"] = self.outbox  # xdist sends it at the end
        if self._options.checkpoints:
            variables = pytest.MonkeyPatch()
            variables.setenv(HAS_CANDIDATE, "1")
            config.add_cleanup(variables.undo)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        outer, self._place = self._place, collector.path
        try:
            return (yield)
        finally:
            self._place = outer

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._item, self._place = item, item.path
        try:
            return (yield)
        finally:
            self._item = self._place = None

    def covers(self, place: Path | None) -> bool:
        """Tell the gate's files from unit tests beside them, which may build any `Gate`."""
        has_folder = (self._config.rootpath / GATE_FOLDER).is_dir()
        is_inside = place is None or not has_folder or GATE_FOLDER in place.parts
        return is_inside or bool(self._options.checkpoints)

    def adopt(self, gate: "Gate") -> None:
        """Give the gate its candidate, and take its verdicts. It calls this before any work."""
        gate._record = None
        if (self._item and not self.test_using) or not self.covers(self._place):
            return
        name = self.catalogue.name_of(gate._as_written)
        if self._item and self.test_using:
            gate._record = partial(self._record, self.test_using(gate, name, self._item), name)
        else:
            gate._record = partial(self._record, self._record_outside_tests, name)
        if self._options.checkpoints and gate._session.thresholds is gate._as_written:
            gate._face(self.catalogue.with_candidate(gate._as_written, gate._candidate or None))

    @staticmethod
    def _record(record: Callable[["Result"], None], victim: str, result: "Result") -> None:
        record(replace(result, victim=victim))

    def _record_outside_tests(self, result: "Result") -> None:
        results, place = self.outbox["results"], shown(self._place) if self._place else "conftest"
        name = f"{place}::{result.id or result.check}-{len(results) + 1}"
        results.append(json.dumps(replace(result, id=name).for_recorder()))

    def is_used_by(self, item: pytest.Item) -> bool:
        """Tell from its code whether a test that has not run would have used a `Gate`."""
        if not isinstance(item, pytest.Function) or not self.covers(item.path):
            return False
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        waiting = [item.function, *(definitions[-1].func for definitions in fixtures)]
        waiting += item.callspec.params.values() if hasattr(item, "callspec") else ()
        gates = sys.modules.get("robustgate.api.gate")
        kinds, seen = (gates.Gate, gates.Measurement) if gates else (), set()
        while waiting:
            value = waiting.pop()
            if isinstance(value, kinds) or any(value is kind for kind in kinds):
                return getattr(value, "_candidate", None) is not False
            function = inspect.unwrap(value) if inspect.isroutine(value) else None
            code = getattr(function, "__code__", None)
            if code and code not in seen and _is_within(code, self._config.rootpath):
                seen.add(code)
                names = set(_names_in(code))
                if "Gate" in names:
                    return True
                waiting += map(getattr(function, "__globals__", {}).get, names)
        return False


def _is_within(code: CodeType, root: Path) -> bool:
    path = Path(code.co_filename)
    return path.is_relative_to(root) and "site-packages" not in path.parts


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
