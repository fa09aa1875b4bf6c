"""The side of the plugin that collects and runs tests: in each xdist worker, or the one process."""

import json
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from robustgate.core.errors import GateError
from robustgate.core.output import write_whole
from robustgate.core.project import Project
from robustgate.core.secrets import hidden
from robustgate.plugin.collection import (
    NOTHING,
    Catalogue,
    Fault,
    FaultItem,
    Target,
    takes_others,
    target_of,
)
from robustgate.plugin.narrowing import Narrowing, narrowing, split
from robustgate.plugin.options import Options, Survey, only_looks, place_of, remember_secrets
from robustgate.plugin.own_gates import OwnGates
from robustgate.plugin.recorder import (
    PLAN_FILE,
    RESULTS_ATTRIBUTE,
    SCRATCH_KEY,
    Reporter,
    RunRecorder,
)
from robustgate.plugin.verdicts import GateTest
from robustgate.report.failures import has_failure_to_show
from robustgate.report.result import Result, Shard, blank_result

if TYPE_CHECKING:
    from robustgate.api.gate import Gate
    from robustgate.api.session import Session
    from robustgate.evaluation.measurements import Cluster

_MOST_PICTURES = 8  # each reruns a block of episodes, twice
_OUR_FIXTURES = {"gate", "victim", "request", "_robust_target"}


class Worker:
    def __init__(
        self,
        config: pytest.Config,
        recorder: RunRecorder | None,
        survey: Survey,
        own_gates: OwnGates,
    ) -> None:
        remember_secrets(config)
        self._own_gates = own_gates
        self._config, self._options = config, Options.of(config, config.option)
        inputs: dict[str, Any] = getattr(config, "workerinput", {})
        self._scratch = recorder.scratch if recorder else Path(inputs[SCRATCH_KEY])
        self._index = int(inputs.get("workerid", "gw0").removeprefix("gw"))
        self._progress = Reporter(self._scratch, self._index)
        self._sessions: dict[int, Session] = {}
        self._tests: dict[str, GateTest] = {}
        self._ids: set[str] = set()
        self._survey, self._is_collected = survey, False
        self._running: pytest.Item | None = None
        self._was_interrupted = False
        self._shard: Shard | None = None
        self._pictures_left = _MOST_PICTURES
        if recorder:
            with suppress(pytest.UsageError):  # raised again once the collection is over
                recorder.begin()
        self.catalogue = own_gates.catalogue = Catalogue(self._options)
        own_gates.test_using = self.test_using

    def before_selection(self, items: list[pytest.Item]) -> None:
        found = [node for node in self._survey.found.values() if isinstance(node, pytest.Item)]
        taken = {target_of(item) for item in found if not takes_others(item)}
        spare = {place_of(x) for x in found if takes_others(x) and target_of(x) in taken}
        self._survey.spare = spare
        items[:] = [x for x in items if target_of(x) is not NOTHING and place_of(x) not in spare]
        for item in items:
            if (target := target_of(item)) and target.case and target.case.name:
                item.extra_keyword_matches.add(target.case.name)
        self._is_collected = True

    def _after_selection(self, session: pytest.Session) -> Narrowing:
        items = session.items
        found = narrowing(
            self._config, self._survey, self.catalogue, items, self._own_gates.is_used_by
        )
        faults = [*self.catalogue.faults, *found.faults]
        if self._options.shard:
            faults += self._keep_own_shard(items)
        items.sort(key=lambda item: not self._refusal(target_of(item)))
        distinct = {fault.message: fault for fault in faults}.values()
        items[:0] = [FaultItem.of(session, fault, n) for n, fault in enumerate(distinct, 1)]
        return found

    def _refusal(self, target: Target | None) -> str | None:
        thresholds = target.thresholds if target else None
        return self.catalogue.refusals.get(thresholds.name) if thresholds else None

    def _keep_own_shard(self, items: list[pytest.Item]) -> list[Fault]:
        try:
            self._shard, others = split(self._options.shard, items, self._project)
        except GateError as error:
            items.clear()
            return [Fault("shard", str(error))]
        self._config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
        return []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Tell the recorder what to expect, so that it notices a verdict that never comes."""
        found = self._after_selection(session) if self._is_collected else Narrowing()
        for item in session.items:
            if test := self._describe(item):
                self._tests[item.nodeid] = test
        if only_looks(self._config):
            return
        if self._tests:
            _ = self._project  # before any test can write a file
        plan = {
            "tests": hidden({nodeid: test.blank.to_dict() for nodeid, test in self._tests.items()}),
            "left_out": found.left_out,
            "notes": [*self.catalogue.notes, *found.notes],
            "shard": self._shard and vars(self._shard),
        }
        path = self._scratch / PLAN_FILE
        try:
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            write_whole({path: json.dumps(plan)}, granted=[path])
        except (OSError, GateError) as error:
            raise pytest.UsageError(f"robustgate: {error}. Make room, or set TMPDIR.") from None

    def _describe(self, item: pytest.Item) -> GateTest | None:
        target = target_of(item)
        if isinstance(item, FaultItem):
            victim = item.fault.victim or item.fault.subject
            blank = Result("", victim, "configuration", "error", notes=[item.fault.message])
        elif target is None or target.thresholds is None:
            return None
        elif target.case is None:
            blank = Result("", target.thresholds.name, "test", "error")
        else:
            blank = blank_result(target.thresholds.name, target.case)
        if refusal := self._refusal(target):
            blank = replace(blank, notes=[refusal])
        name = item.nodeid.partition("::")[2]
        if name in self._ids:
            name = item.nodeid
        self._ids.add(name)
        return self._gate_test(item, replace(blank, id=name))

    def _gate_test(self, item: pytest.Item, blank: Result) -> GateTest:
        blank = replace(blank, rerun=self._options.rerun_command(_address(item)))
        return GateTest(item, blank, self._own_gates.outbox["problems"])

    def _unplanned(self, item: pytest.Item, victim: str) -> GateTest:
        if item.nodeid not in self._tests:
            blank = Result(item.nodeid, victim, "test", "error")
            self._tests[item.nodeid] = self._gate_test(item, blank)
        return self._tests[item.nodeid]

    def test_using(self, gate: "Gate", victim: str, item: pytest.Item) -> Callable[[Result], None]:
        """Make a gate test of one that uses its own `Gate`, and return what takes the results."""
        test = self._unplanned(item, victim)
        if self._running is item:
            test.own_gates.setdefault(gate, len(gate._measurements))
        return partial(test.record, judge=gate)

    @cached_property
    def _project(self) -> Project:
        """Less the thresholds, so that editing one measures nothing again."""
        options = self._options
        named = [*options.thresholds, *options.standing_thresholds]
        files = [file for path in named for file in (path, *path.rglob("*.y*ml")) if file.is_file()]
        thresholds = [file for file in files if b"requirements" in file.read_bytes().lower()]
        cases = [target.case for target in self.catalogue.requirements if target.case]
        included = {Path(case.source.rpartition(":")[0]) for case in cases}
        return Project.at(self._config.rootpath, [*thresholds, *included, options.reports])

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_notes_foreign_code(self, item: pytest.Item) -> None:
        if not _is_stock(item) or set(getattr(item, "fixturenames", ())) - _OUR_FIXTURES:
            for session in self._sessions.values():
                session.note_foreign_code()

    @cached_property
    def _cluster(self) -> "Cluster | None":
        if not self._options.ray:
            return None
        from robustgate.evaluation.cluster.driver import RayCluster

        return RayCluster(self._options.ray, self._options.device)

    def gate_for(self, item: pytest.Item, target: Target) -> "Gate":
        from robustgate.api.gate import Gate
        from robustgate.api.session import Session
        from robustgate.evaluation.store import FolderStore, open_cache

        test, thresholds = self._tests[item.nodeid], target.thresholds
        assert thresholds is not None
        if refusal := self._refusal(target):
            raise GateError(refusal)
        if id(thresholds) not in self._sessions:
            run = self._scratch.name
            if self._options.no_cache:  # the workers of this run still share their episodes
                store = FolderStore(self._scratch / "episodes", run)
            else:
                store = open_cache(self._config.rootpath, run)
            self._sessions[id(thresholds)] = Session(
                thresholds,
                self._options.device,
                self._index,
                store,
                self._progress.doing,
                self._cluster,
                self._project,
            )
        if test.gate is None:
            session = self._sessions[id(thresholds)]
            has_fixtures = bool(set(getattr(item, "fixturenames", ())) - _OUR_FIXTURES)
            session.begin_test(is_stock=_is_stock(item), has_fixtures=has_fixtures)
            test.gate = Gate._on(session, [target.case] if target.case else [], test.record)
        self._progress.begin(test.blank.id)
        return test.gate

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self._running = item
        try:
            return (yield)
        finally:
            self._running = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and self._own_gates.is_used_by(item):
            self._unplanned(item, item.path.stem)
        test = self._tests.get(item.nodeid)
        if test is None:
            return report
        if call.when == "teardown":
            self._progress.end()
        is_subtest = self._running is item
        if report.passed and (call.when == "setup" or is_subtest):
            return report
        test.settle(report, call.excinfo.value if call.excinfo else None)
        test.results[:] = [self._illustrated(test, result) for result in test.results]
        # As one string: only plain data may cross to the controlling process.
        results = [result.for_recorder() for result in test.results]
        setattr(report, RESULTS_ATTRIBUTE, json.dumps(results))
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self._was_interrupted = True

    def pytest_sessionfinish(self) -> None:
        """xdist takes a worker that `pytest.exit` gave the status 0 for one that ran its tests."""
        if self._was_interrupted and hasattr(self._config, "workeroutput"):
            self._config.workeroutput["exitstatus"] = int(pytest.ExitCode.INTERRUPTED)

    def _illustrated(self, test: GateTest, result: Result) -> Result:
        episode, gate = result.details.get("worst_episode"), test.judges.get(result.id)
        if not (has_failure_to_show(result) and gate and episode):
            return result
        if episode.keys() & {"picture", "no_picture"}:
            return result
        self._pictures_left -= 1
        return gate._session.illustrated(result) if self._pictures_left >= 0 else result


def _address(item: pytest.Item) -> str:
    """The argument that selects this test, from where pytest ran."""
    path: Path = item.path
    here = item.config.invocation_params.dir
    if isinstance(item, FaultItem):
        return " ".join(item.config.args[:1])
    shown = path.relative_to(here) if path.is_relative_to(here) else path
    return f"{shown.as_posix()}::{item.nodeid.partition('::')[2]}"


def _is_stock(item: pytest.Item) -> bool:
    """Whether the test is nothing but `gate.verify()`."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    return code is not None and (code.co_names, code.co_varnames) == (("verify",), ("gate",))
