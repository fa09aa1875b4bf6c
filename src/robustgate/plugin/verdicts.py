"""Holds one gate test to its verdicts, whatever it did with them."""

import ast
import inspect
import textwrap
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pytest

from robustgate.core.errors import GateError, RequirementNotMet
from robustgate.core.secrets import hidden
from robustgate.plugin.collection import target_of
from robustgate.report.result import Result, headline
from robustgate.report.text import described

if TYPE_CHECKING:
    from robustgate.api.gate import Gate


@dataclass
class GateTest:
    item: pytest.Item
    blank: Result
    """Stands in the report if the test yields no result of its own."""
    late: list[str]
    """For red verdicts that come when the test has no report left to carry them."""
    gate: "Gate | None" = None
    """The fixture."""
    own_gates: "dict[Gate, int]" = field(default_factory=dict)
    """The others that its body used, each with the number of checks that it had before."""
    judges: "dict[str, Gate | None]" = field(default_factory=dict)
    """The gate behind each result, by its id."""
    results: list[Result] = field(default_factory=list)
    _reported: int = 0
    _is_over: bool = False

    def record(self, result: Result, judge: "Gate | None" = None) -> None:
        number = len(self.results) + 1
        name = self.blank.id if number == 1 else f"{self.blank.id}-{number}"
        self.results.append(replace(result, id=name, rerun=self.blank.rerun))
        self.judges[name] = judge or self.gate
        if self._is_over and not result.passed:
            self.late.append(hidden(f"{name}, after the test ended: {headline(result)}"))

    def settle(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """Make pytest's outcome and our results agree, each as red as the other."""
        self._is_over = False
        is_ours = isinstance(error, GateError | RequirementNotMet)
        red = [result for result in self.results if not result.passed]
        if error is not None and not report.skipped:
            if not (is_ours and red) and not any(x.notes == [described(error)] for x in red):
                verdict = "fail" if isinstance(error, AssertionError) else "error"
                self.record(replace(self.blank, verdict=verdict, notes=[described(error)]))
        elif not (red and report.passed) and (problem := self._hollow(report)):
            self.record(replace(self.blank, notes=[problem]))
        elif not self.results and report.when == "call":
            self.record(self._on_its_own_word(report))
        # A failure that the test's own report has shown is not its teardown's too.
        self._is_over = report.when == "teardown"
        red = [x for x in self.results[self._reported * self._is_over :] if not x.passed]
        self._reported = len(self.results)
        if red and (is_ours or not report.failed):
            report.outcome, report.longrepr = "failed", "\n\n".join(map(str, red))
            vars(report).pop("wasxfail", None)

    @property
    def _gates(self) -> "dict[Gate, int]":
        return self.own_gates | ({self.gate: 0} if self.gate else {})

    def _on_its_own_word(self, report: pytest.TestReport) -> Result:
        note = f"{self.item.name} rests on its own assertions, and on no confidence bound."
        notes = [note] if any(gate._measurements for gate in self._gates) else []
        return replace(self.blank, verdict="pass", seconds=report.duration, notes=notes)

    def _hollow(self, report: pytest.TestReport) -> str | None:
        """Why a test that raised nothing has still shown nothing."""
        gate, target = self.gate, target_of(self.item)
        if not report.passed:
            return "a gate test must not be skipped, expected to fail, or failed by a plugin"
        if any(used._calls_in_progress for used in self._gates):
            return "the test ended while a check still ran in another thread: wait for its verdict"
        if forgotten := [x for used, start in self._gates.items() for x in used._forgotten(start)]:
            return f"gate.{forgotten[0]}(...) checked nothing: call .require(...) on it"
        if report.when == "teardown":
            return None
        if target and target.case and all(x.source != self.blank.source for x in self.results):
            return (
                f"{self.blank.source}: the test took this requirement and never called "
                "gate.verify()"
            )
        takes_gate = "gate" in getattr(self.item, "fixturenames", ())
        if takes_gate and not self.results and not (gate and gate._was_read and self._asserts()):
            return (
                f"{self.item.nodeid} took `gate` and checked nothing: call .require(...) on a "
                "check, compare a measurement with a limit, or take `victim` alone"
            )
        has_measured = any(used._measurements for used in self.own_gates)
        if has_measured and not self.results and not self._asserts():
            return (
                f"{self.item.nodeid} measured with a Gate and checked nothing: call .require(...) "
                "on a check, or compare a measurement's `low` or `high` with a limit"
            )
        return None

    def _asserts(self) -> bool:
        """Whether the test has a way of its own to fail on what it read."""
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(self.item.function)))  # type: ignore[attr-defined]
        except (OSError, TypeError, SyntaxError, AttributeError):
            return False
        return any(map(_can_fail, ast.walk(tree)))


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        return "assert" in name or name == "pytest.fail"
    if isinstance(node, ast.Assert):
        return not _holds_of_any_measurement(node.test)
    return isinstance(node, ast.Raise)


def _holds_of_any_measurement(claim: ast.expr) -> bool:
    """Tell the slips that are true however poor the victim is, such as `assert measured.value`."""
    match claim:
        case ast.BoolOp(op=operator, values=parts):
            combined = any if isinstance(operator, ast.Or) else all
            return combined(map(_holds_of_any_measurement, parts))
        case ast.Constant(value=value):
            return bool(value)
        case ast.Tuple() | ast.List() | ast.ListComp() | ast.GeneratorExp() | ast.JoinedStr():
            return True
        case ast.Attribute(attr=name):
            return name in Result.__dataclass_fields__
        case ast.Compare(left=ast.Attribute(attr="verdict"), ops=[ast.NotEq() | ast.NotIn()]):
            return True
        case ast.Compare(ops=[ast.IsNot() | ast.NotEq()], comparators=[ast.Constant(value=None)]):
            return True
    return False
