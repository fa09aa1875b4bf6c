"""The side of the plugin that gathers verdicts, writes the reports and sets the exit status.

Every pytest run creates a ledger, so it imports little and does nothing until `begin`.
"""

import atexit
import ctypes
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from robustgate.core.errors import GateError
from robustgate.core.output import is_ours, one_line
from robustgate.core.secrets import hidden
from robustgate.plugin.options import (
    GATE_FOLDER,
    GATE_TEST,
    Options,
    asks_for_gate,
    only_looks,
    remember_secrets,
)

if TYPE_CHECKING:
    from robustgate.report.files import ReportsFolder
    from robustgate.report.result import Result, Run

_ENDED_EARLY = (
    b"\nrobustgate: the process was ended before the gate had passed, so the run is red\n"
)
_PERIOD_SECONDS = 15.0
PLAN_FILE = "plan.json"
SCRATCH_KEY = "robustgate_scratch"
RESULTS_ATTRIBUTE = "robustgate_results"


class ExitGuard:
    """For `os._exit`, and under glibc for C's `exit`. Both skip all of Python's cleanup.

    Nothing in the process can catch C's `_exit`. The reports stay red even then.
    """

    def __init__(self, descriptor: int) -> None:
        """`descriptor` is a copy of the real standard error, which pytest does not capture."""
        self._descriptor, self._exit = descriptor, os._exit
        self._process: int | None = None
        self._libc: ctypes.CDLL | None = None

    def arm(self) -> None:
        self._process, os._exit = os.getpid(), self._leave
        with suppress(OSError, AttributeError, TypeError):  # another C library
            libc = ctypes.CDLL(None)
            libc.gnu_get_libc_version()
            self._handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._at_c_exit)
            libc["__cxa_atexit"](self._handler, None, ctypes.c_void_p(id(self)))
            self._libc = libc
        atexit.register(self.disarm)  # C must not call back into an interpreter that has gone

    def disarm(self) -> None:
        self._process = None
        if os._exit == self._leave:
            os._exit = self._exit
        if self._libc:  # this runs the handlers of one owner, and forgets them
            self._libc["__cxa_finalize"](ctypes.c_void_p(id(self)))
        atexit.unregister(self.disarm)

    def _leave(self, status: int) -> NoReturn:
        if self._process == os.getpid():  # a forked child's status is its own
            status = status % 256 or 1
            with suppress(OSError):
                os.write(self._descriptor, _ENDED_EARLY)
        self._exit(status)

    def _at_c_exit(self, _: object) -> None:
        if self._process == os.getpid():
            self._leave(1)


class Reporter:
    """A worker leaves a line on its progress in a file, which the `Printer` reads."""

    def __init__(self, scratch: Path, worker: int) -> None:
        self._file, self._test = scratch / f"progress-{worker}.txt", ""

    def begin(self, test: str) -> None:
        self._test = test
        self.doing("starting")

    def doing(self, activity: str) -> None:
        with suppress(OSError):
            self._file.write_text(one_line(f"{self._test}: {activity}"), encoding="utf-8")

    def end(self) -> None:
        self._file.unlink(missing_ok=True)


class Printer:
    def __init__(self, scratch: Path, descriptor: int, count: Callable[[], str]) -> None:
        """`descriptor` is a copy of the real standard error, which pytest does not capture."""
        self._scratch, self._descriptor, self._count = scratch, descriptor, count
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        started = time.monotonic()
        while not self._stopped.wait(_PERIOD_SECONDS):
            with suppress(OSError):
                files = sorted(self._scratch.glob("progress-*.txt"))
                activities = hidden([file.read_text(encoding="utf-8") for file in files])
                prefix = f"robustgate {time.monotonic() - started:.0f} s, {self._count()}"
                lines = "".join(f"\n{prefix}; {activity}" for activity in activities if activity)
                os.write(self._descriptor, f"{lines} ".encode() if lines else b"")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


class RunRecorder:
    def __init__(self, config: pytest.Config, outbox: dict[str, list[str]]) -> None:
        self._config, self._outboxes = config, [outbox]
        self._passed_over: Path | None = None
        """The reports folder of a run that executes no test."""
        self.scratch = Path(tempfile.gettempdir()) / f"robustgate-{os.urandom(12).hex()}"
        self._stderr = os.dup(2)
        config.add_cleanup(self._clean_up)
        self._reports: ReportsFolder | None = None
        self._folder: Path | None = None
        self.will_conclude = False
        self._guard = ExitGuard(self._stderr)
        self._printer: Printer | None = None
        self._planned: dict[str, dict[str, Any]] = {}
        self._left_out = 0
        self._notes: list[str] = []
        self._shard: dict[str, Any] | None = None
        self._arrived: dict[str, list[dict[str, Any]]] = {}
        self._crashed: set[str] = set()
        self._skipped_files: list[str] = []
        self._problems: list[str] = []
        self._run: Run | None = None

    @property
    def _options(self) -> Options:
        return Options.of(self._config, self._config.option)

    @property
    def has_begun(self) -> bool:
        return self._reports is not None

    def begin(self, arguments: Namespace | None = None) -> None:
        """Replace earlier reports with red ones, which stay if this process is killed."""
        arguments, junit = arguments or self._config.option, None
        folder = Options.of(self._config, arguments).reports  # which a conftest.py may change
        if only_looks(self._config):
            self._passed_over = folder
        if folder in (self._folder, self._passed_over):
            return
        from robustgate.report.files import ReportsFolder

        if written := getattr(arguments, "xmlpath", None):
            here = self._config.invocation_params.dir
            junit = here / os.path.expanduser(os.path.expandvars(written))
        reports = ReportsFolder(
            folder, junit, "--robust-reports or `robust_reports` in the ini file"
        )
        try:
            reports.claim()
        except GateError as error:
            raise pytest.UsageError(one_line(f"robustgate: {error}")) from None
        if self._reports:
            self._reports.release()
        else:
            self._guard.arm()
        self._folder, self._reports = folder, reports

    def pytest_sessionstart(self) -> None:
        if asks_for_gate(self._config, self._config.option):
            self.begin()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[SCRATCH_KEY] = str(self.scratch)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self.pytest_collection_finish()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        if self._planned or not (self.scratch / PLAN_FILE).exists():
            return
        self.begin()
        plan = json.loads((self.scratch / PLAN_FILE).read_text(encoding="utf-8"))
        self._planned, self._left_out = plan["tests"], plan["left_out"]
        self._shard, self._notes = plan["shard"], plan["notes"]
        self._printer = self._printer or Printer(
            self.scratch,
            self._stderr,
            lambda: f"{len(self._arrived.keys() & self._planned)}/{len(self._planned)} done",
        )
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        refusals = (note for test in self._planned.values() for note in test["notes"])
        for refusal in dict.fromkeys(refusals):
            if terminal:
                terminal.write_line(one_line(f"robustgate: {refusal}"), red=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        if report.failed:
            self._problems.append(f"{report.nodeid or 'the tests'} could not be collected")
        else:
            self._skipped_files.append(report.nodeid)
        if self._holds_gate_test(report.nodeid):
            with suppress(pytest.UsageError):
                self.begin()

    def _holds_gate_test(self, name: str) -> bool:
        path = self._config.rootpath / name
        return path.is_file() and bool(GATE_TEST.search(path.read_text(errors="replace")))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RESULTS_ATTRIBUTE):
            self._receive(report.nodeid, json.loads(getattr(report, RESULTS_ATTRIBUTE)))
        elif report.failed and report.nodeid in self._planned:
            self._crashed.add(report.nodeid)
        elif report.failed:
            self._problems.append(f"{report.nodeid} failed")

    def _receive(self, test: str, results: list[dict[str, Any]]) -> None:
        """However often and wherever a test is run again, what was red stays red."""
        known = {result["id"]: result for result in self._arrived.get(test, ())}
        red = {name: result for name, result in known.items() if result["verdict"] != "pass"}
        latest = known | {result["id"]: result for result in results} | red
        self._arrived[test] = list(latest.values())

    def pytest_keyboard_interrupt(self) -> None:
        """Also for `pytest.exit`, which may ask for the status 0."""
        self._problems.append("the run was interrupted")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if outbox := getattr(node, "workeroutput", {}).get("robustgate"):
            self._outboxes.append(outbox)
        if error:
            self._problems.append(f"the worker {node.gateway.id} died")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._reports is None:
            return
        self._run = self._reports.publish(self._close(exitstatus or session.exitstatus))
        if self._run.is_red and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def conclude(self, status: int) -> int:
        """Once every other hook has had its say, make the status and the reports agree."""
        if self._reports is None:
            os.close(self._stderr)
            return status
        from robustgate.report.files import add_to_job_summary
        from robustgate.report.text import closing

        run = self._run
        if run is None or (status and not run.is_red):
            problem = f"pytest ended with status {int(status)}" if run else "the run did not finish"
            run = run or self._close(status)
            run = self._reports.publish(replace(run, problems=(*run.problems, problem)))
            print(f"robustgate: {problem}\n{closing(run)[-1]}", file=sys.stderr)
        self._reports.amend_pytests_junit(run)
        add_to_job_summary(run)
        self._reports.release()
        # A simulator's `atexit` handler can still end the process. Under `pytest.main()`, though,
        # the status is the caller's business.
        if not (run.is_red and self._config.invocation_params.args == tuple(sys.argv[1:])):
            self._guard.disarm()
            os.close(self._stderr)
        return status or int(run.is_red)

    def _close(self, exitstatus: int) -> "Run":
        from robustgate.report.files import software
        from robustgate.report.result import Run, Shard

        remember_secrets(self._config)
        problems = [*self._problems, *self._skipped_gate_files()]
        for outbox in self._outboxes:
            problems += outbox["problems"]
            self._receive("", list(map(json.loads, outbox["results"])))
        tests = [*self._planned, *sorted(self._arrived.keys() - self._planned)]
        results = tuple(result for nodeid in tests for result in self._results_of(nodeid))
        if not results:
            problems.append("no gate test ran")
        elif exitstatus and not problems and all(result.passed for result in results):
            problems.append(f"pytest ended with status {int(exitstatus)}")
        provenance = {
            **software(),
            "arguments": [*getattr(self._config, "args", ()), *self._options.given],
            "thresholds": self._options.thresholds,
        }
        shard = Shard(**self._shard) if self._shard else None
        never_run = {name for name in self._planned if not self._arrived.get(name)} - self._crashed
        left_out, notes = self._left_out + len(never_run), tuple(self._notes)
        return Run(results, tuple(dict.fromkeys(problems)), left_out, provenance, shard, notes)

    def _results_of(self, nodeid: str) -> list["Result"]:
        from robustgate.report.result import Result

        results = [Result(**fields) for fields in self._arrived.get(nodeid, ())]
        if nodeid in self._planned and (nodeid in self._crashed or not results):
            why = "its worker died" if nodeid in self._crashed else "the run ended before it did"
            blank = self._planned[nodeid]
            results.append(Result(**{**blank, "notes": blank["notes"] or [f"no verdict: {why}"]}))
        return results

    def _skipped_gate_files(self) -> list[str]:
        folders = {Path(nodeid.partition("::")[0]).parent for nodeid in self._planned}
        return [
            f"{name} was skipped, and a gate test must not be"
            for name in self._skipped_files
            if Path(name).parent in folders
            or GATE_FOLDER in Path(name).parts
            or self._holds_gate_test(name)
        ]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._passed_over and is_ours(self._passed_over / "results.json"):
            terminalreporter.write_line(
                one_line(
                    f"robustgate: nothing was judged. The reports in {self._passed_over} are "
                    "those of an earlier run, and say nothing of this one."
                ),
                yellow=True,
            )
        if self._run is None:
            return
        from robustgate.report.text import answer, closing, listing

        run = self._run
        terminalreporter.section("robustgate")
        for line, style in listing(run.results):
            terminalreporter.write_line(line, **style)
        *lines, verdict = closing(run)
        for line in [*lines, one_line(f"reports: {self._folder}"), ". ".join(answer(run))]:
            terminalreporter.write_line(line)
        terminalreporter.write_line(verdict, bold=True, red=run.is_red, green=run.verdict == "pass")

    def _clean_up(self) -> None:
        if self._printer:
            self._printer.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self._reports and not self.will_conclude:  # the command line or a conftest.py is broken
            self._reports.release()
            self._guard.disarm()
