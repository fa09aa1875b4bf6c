"""`fuzz`: search an envelope on some episodes, then judge the suspects on others.

A pass needs every suspect to pass, so each may spend the whole error. Any one can make the check
fail, so a failure must be shown with the error shared among them all.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

import yaml
from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo, model_validator

from robustgate.checks.base import CHECKS, ClosedLoop, Reason, Requirement, Setup, Workload
from robustgate.checks.closed_loop import THREAT_KEYS, AtOneBudget, Metric, held_check
from robustgate.checks.details import Chart, Details, EpisodeDetails, Outcome
from robustgate.checks.fuzz.envelope import Envelope, Scenario, Space
from robustgate.checks.judge import judge, require_runnable
from robustgate.checks.looks import Judged
from robustgate.checks.ratios import CurveDetails, Retention, refuse_retention
from robustgate.checks.wording import own_env, score_name
from robustgate.config.base import Count, KeyFault
from robustgate.envs.robot.commands import as_written
from robustgate.stats.decision import Verdict
from robustgate.threats.model import spelt_for

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Ledger, Runner

_EXAMPLES, _EPISODES = (50, 512), (8, 1)  # without `holds`, and with it
_AUDITED_EPISODES = (8, 32)
_LISTED = 50


class FuzzDetails(CurveDetails):
    """With the details of the worst suspect."""

    examples: int = 0
    suspects: int = 0
    requirement: str = ""
    """That suspect, to paste into a thresholds file."""
    tried: list[dict[str, object]] = []
    """The most dangerous examples, with what each scored in the search."""
    holds: str | None = None
    """The check under `holds`, which words the result."""
    suspect: dict[str, Any] = {}
    """Its settings under the worst suspect."""

    @property
    def _held(self) -> Details:
        return CHECKS[self.holds or "retention"].DETAILS.model_validate(self.to_dict())

    def _as_held(self, outcome: Outcome) -> Outcome:
        names = ("id", "victim", "value", "episodes", "min", "max", "passed")
        own = {"check": self.holds, "params": self.suspect} if self.holds else {}
        kept = {name: getattr(outcome, name) for name in (*names, "check", "params")}
        return cast(Outcome, SimpleNamespace(**kept | own))

    def sentence(self, outcome: Outcome) -> str | None:
        if not self.holds:
            return super().sentence(outcome)
        found = self._held.sentence(self._as_held(outcome))
        which = "the worst" if outcome.passed else "one"
        return found and f"{found} That is {which} of the cases in a search of {self.examples}."

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        kept = f"it kept {value} of its clean {score_name(outcome.params)}"
        tried = f"the {self.examples} mixes of threats that the fuzzer tried"
        which = "the worst" if outcome.passed else "one"
        return f"Under {which} of {tried}{own_env(outcome.params)}, {kept}", "it must keep {}"

    def quantity(self, outcome: Outcome, value: float, digits: int = 3) -> str:
        return self._held.quantity(self._as_held(outcome), value, digits)

    def lead(self, check: str) -> str:
        return f"{check}: {self._held.lead(self.holds)}" if self.holds else check

    def lines(self, outcome: Outcome) -> Iterator[str]:
        return self._held.lines(self._as_held(outcome))

    def charts(self, outcome: Outcome) -> Iterator[Chart]:
        return self._held.charts(self._as_held(outcome))


def _holds(written: object, info: ValidationInfo) -> AtOneBudget:
    """Each scenario replaces the threat that it is read under."""
    return held_check(written, info, {"attack": "noise", "budget": 1}, "ranges")


class Fuzz(Envelope, Requirement):
    DETAILS: ClassVar[type[Details]] = FuzzDetails
    TAKES_ENV: ClassVar[bool] = True
    AXES: ClassVar[tuple[str, ...]] = ()
    SEVERITIES: ClassVar[tuple[str, ...]] = ()

    holds: Annotated[SerializeAsAny[AtOneBudget], BeforeValidator(_holds)] | None = None
    """What must hold everywhere. By default, that retention reaches `min`."""
    examples: Count = _EXAMPLES[False]
    """With `holds`, the default is 512 of one episode each."""
    episodes: Count = _EPISODES[False]
    """For each example. Suspects are judged again on the file's own."""
    metric: Metric = "return"
    reason: Reason = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        data, has_holds = super().expand(data), data.get("holds") is not None
        for key in sorted(data.keys() & {"min", "max", "metric"}) if has_holds else ():
            raise KeyFault(key, "belongs inside `holds`")
        return {"examples": _EXAMPLES[has_holds], "episodes": _EPISODES[has_holds], **data}

    @model_validator(mode="after")
    def _schedules_a_threat(self) -> Self:
        if not (self.attacks or self.corruptions or self.faults):
            for key in sorted(self.model_fields_set & {"temporal", "combine"}):
                raise KeyFault(key, "needs `attacks`, `corruptions` or `faults`")
        return self

    @property
    def may_lack_threats(self) -> bool:
        """The command alone can be searched."""
        return bool(self.holds and not type(self.holds).model_fields["attack"].is_required())

    @property
    def BOUND(self) -> str:  # type: ignore[override]
        return self.holds.BOUND if self.holds else "min"

    @property
    def threshold(self) -> float | None:
        return self.held.threshold

    @property
    def bounds(self) -> dict[str, float | None]:
        return self.held.bounds

    def refuse(self, threshold: float) -> str | None:
        return None if self.holds else refuse_retention(threshold)

    @property
    def held(self) -> AtOneBudget:
        """Return the check that every scenario must pass, as yet under no threat of theirs."""
        own = {"check": "retention", "metric": self.metric, "min": self.min}
        check = self.holds or Retention.model_construct(**own)  # type: ignore[arg-type]
        return check.model_copy(update={"reason": check.reason or self.reason})

    def held_as_written(self) -> dict[str, Any]:
        threat = {*THREAT_KEYS, "budget"}
        return self.held.model_dump(mode="json", exclude=threat, exclude_defaults=True)

    def id_parts(self) -> list[str]:
        unthreatened = self.held.model_copy(update={"attack": None, "budget": None})
        return [self.holds.check, *unthreatened.id_parts()] if self.holds else []

    def params(self) -> dict[str, Any]:
        own = self.model_dump(mode="json", exclude={"check", "min", "max", "holds"})
        if self.holds is None:
            return own
        holds = self.holds.model_dump(mode="json", exclude={*THREAT_KEYS, "budget"})
        return {key: value for key, value in own.items() if key != "metric"} | {"holds": holds}

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        """Each threat alone at its top is always judged. The search decides on the others."""
        tops = Space.of(self, ["policy"], aims=False).tops()
        return [scenario.applied_to(self.held) for scenario in tops]

    def workload(self, has_pixels: bool) -> Workload:
        load, searched = super().workload(has_pixels), self.examples * self.episodes
        return Workload(load.conditions + 2, load.training_steps, searched)

    def evaluate(self, setup: Setup) -> Judged:
        return _Hunt(self, setup).concluded()


class _Hunt:
    def __init__(self, fuzz: Fuzz, setup: Setup) -> None:
        from robustgate.checks.fuzz.search import Search
        from robustgate.threats.objectives import require_objective, supported_objectives

        self._fuzz, self._setup, runner = fuzz, setup, setup.runner()
        for objective in fuzz.objectives:
            require_objective(objective, runner.shipped)
        self._space = Space.of(fuzz, supported_objectives(runner.shipped), aims=False)
        for scenario in self._space.tops():
            require_runnable(scenario.applied_to(fuzz.held), runner)
        self._search = Search(fuzz.held, self._space, runner, fuzz.episodes)
        self._findings: dict[Scenario, Judged] = {}
        self._failed: dict[Scenario, Ledger] = {}
        self._runners: dict[tuple[float, ...], Runner] = {(): runner}
        self._steps = 0

    def concluded(self) -> Judged:
        fuzz, search, tops = self._fuzz, self._search, self._space.tops()
        search.explore(fuzz.examples)
        # A few episodes can miss a rare failure, so the tops get a bound in any case.
        suspects = list(dict.fromkeys([*search.suspects(), *tops]))
        culprit, weakness = self._gravest(suspects), None
        if self._findings[culprit].verdict == Verdict.PASS and self._setup.sampling.audit:
            weakness = search.weakness(_AUDITED_EPISODES[bool(fuzz.holds)])
        if weakness and not fuzz.holds:  # its pass then rests on the corners, and on no search
            suspects = list(dict.fromkeys([*suspects, *self._space.corners()]))
            culprit, weakness = self._gravest(suspects), None
        if self._findings[culprit].verdict == Verdict.FAIL:
            culprit = self._mildest(culprit)
        finding, pasteable = self._findings[culprit], self._pasteable(culprit)
        summary = {
            Verdict.PASS: (
                f"the fuzzer tried {len(search.tried)} threats, and cleared {len(suspects)} with a "
                "bound, among them the worst found and each part alone at its top. It claims "
                "nothing of the others."
            ),
            Verdict.FAIL: f"the mildest failure found, to paste into the thresholds:\n{pasteable}",
        }.get(finding.verdict, f"this suspect was neither cleared nor confirmed:\n{pasteable}")
        if weakness:
            finding = replace(finding, verdict=Verdict.UNRELIABLE, notes=(), obstructed=True)
            summary = (
                f"{weakness}. Bound a signal that shows how near a failure is, widen the ranges, "
                "or judge random draws without `fuzz`."
            )
        if (ledger := self._runner(culprit).failed) is not None:
            ledger += self._failed.get(culprit, [])
        if culprit.command:  # so that its worst episode is played again under its own command
            self._setup.ran_on(self._runner(culprit))
        details = self._details(culprit, finding.details, len(suspects))
        steps = self._steps + search.steps
        return replace(finding, notes=(*finding.notes, summary), details=details, env_steps=steps)

    def _env(self, scenario: Scenario) -> dict[str, object]:
        schedule = self._search.schedule(scenario)
        return {} if schedule is None else {"command": as_written(schedule)}

    def _runner(self, scenario: Scenario) -> Runner:
        if scenario.command not in self._runners:
            self._runners[scenario.command] = self._setup.runner_under(self._env(scenario))
        return self._runners[scenario.command]

    def _judged(self, scenario: Scenario, runner: Runner, **how: Any) -> Judged:
        finding = judge(scenario.applied_to(self._fuzz.held), runner, **how)
        self._steps += finding.env_steps
        if runner.failed:  # only the case that the result is about gets rows in the reports
            self._failed.setdefault(scenario, runner.failed.copy())
            runner.failed.clear()
        return finding

    def _gravest(self, suspects: Sequence[Scenario]) -> Scenario:
        """Judge them in turn, up to the first whose failure is confirmed."""
        waiting, judged = list(suspects), []
        while waiting:
            judged.append(scenario := waiting.pop(0))
            if scenario not in self._findings:
                self._findings[scenario] = self._among(scenario, len(suspects))
            if self._findings[scenario].verdict == Verdict.FAIL:
                return scenario
            if self._findings[scenario].is_hollow and (rest := self._less_idle_parts(scenario)):
                waiting.insert(0, rest)
                judged.pop()
        tops, sign = self._space.tops(), 1 if self._fuzz.BOUND == "min" else -1

        def shows_nothing(scenario: Scenario) -> bool:
            """A mild threat may round away, and its source is judged at its top too."""
            finding, limit = self._findings[scenario], self._fuzz.threshold
            if scenario in tops or not (finding.is_hollow and finding.interval):
                return False
            return limit is None or sign * (finding.interval.value - limit) >= 0

        def gravity(scenario: Scenario) -> tuple[int, float]:
            finding = self._findings[scenario]
            edges = (finding.interval.low, finding.interval.high) if finding.interval else ()
            return finding.verdict.rank, min((sign * edge for edge in edges), default=-math.inf)

        return min((x for x in judged if not shows_nothing(x)), key=gravity)

    def _less_idle_parts(self, scenario: Scenario) -> Scenario | None:
        """A part that changed nothing ends a suspect's looks, though the others may fail it."""
        runner, check = self._runner(scenario), scenario.applied_to(self._fuzz.held)
        condition = check.adversaries(runner.shipped)[0].at(check.budget)
        records = runner.records([condition], runner.sampling.episodes.min)[condition]
        changes = zip(*([*x.changed_by_after, x.changed_steps] for x in records), strict=True)
        parts = tuple(compress(scenario.parts, map(any, changes)))
        return replace(scenario, parts=parts) if 0 < len(parts) < len(scenario.parts) else None

    def _among(self, scenario: Scenario, suspects: int) -> Judged:
        runner = self._runner(scenario)
        finding = self._judged(scenario, runner)
        if finding.verdict == Verdict.FAIL:
            stricter = runner.resampled(confidence=1 - (1 - runner.sampling.confidence) / suspects)
            stricter.failed = None
            again = judge(scenario.applied_to(self._fuzz.held), stricter, has_controls=False)
            self._steps += max(again.env_steps - finding.env_steps, 0)
            if again.verdict == Verdict.FAIL:
                return finding
            doubt = (
                f"it fails on its own, but as one of {suspects} suspects that could be chance. "
                "Raise `episodes.max`, or judge it alone."
            )
        elif finding.verdict == Verdict.PASS and scenario.is_aimed and self._recurs(scenario):
            doubt = "the search's own draws failed on fresh episodes, and `aim: worst` lost them."
        else:
            return finding
        return replace(finding, verdict=Verdict.INCONCLUSIVE, notes=(doubt,))

    def _recurs(self, scenario: Scenario) -> bool:
        return self._search.fails_afresh(scenario, _AUDITED_EPISODES[True])

    def _mildest(self, failing: Scenario) -> Scenario:
        """Shrink it on the search's episodes, and keep the last step of that which really fails.

        The verdict is settled, so no step gets more episodes than that took.
        """
        most, steps = self._findings[failing].episodes, self._search.shrinking(failing)
        how = {"gives_up": lambda finding: finding.episodes >= most, "has_controls": False}
        index = len(steps) - 1
        while steps:
            scenario = steps[index]
            finding = self._findings[scenario] = self._judged(
                scenario, self._runner(scenario), **how
            )
            if finding.verdict == Verdict.FAIL:
                failing, steps = scenario, steps[index + 1 :]
            else:
                steps = steps[:index]
            index = len(steps) // 2
        return failing

    def _pasteable(self, scenario: Scenario) -> str:
        held = self._fuzz.held_as_written()
        data = {"check": held.pop("check"), **scenario.settings(), **held}
        if env := {**self._setup.own_env, **self._env(scenario)}:
            # Given in Python, it may hold paths and tuples, which YAML cannot write.
            data["env"] = json.loads(json.dumps(env, default=str))
        if scenario.parts:
            data = spelt_for(scenario.parts[-1].threat, data)
        line = yaml.safe_dump(data, default_flow_style=True, sort_keys=False, width=math.inf)
        return f"- {line.strip()}"

    def _details(self, culprit: Scenario, found: EpisodeDetails, suspects: int) -> FuzzDetails:
        fuzz, search, own = self._fuzz, self._search, dict[str, Any]()
        if fuzz.holds:
            env = {**self._setup.own_env, **self._env(culprit)}
            params = culprit.applied_to(fuzz.held).params() | ({"env": env} if env else {})
            own = {"holds": fuzz.holds.check, "suspect": params}
        score = "retention" if fuzz.held.check == "retention" else "score"
        tried = [
            {**x.scenario.unaimed().settings(), **self._env(x.scenario), score: search.value(x)}
            for x in search.tried[:_LISTED]
        ]
        return FuzzDetails(
            **{key: entry for key, entry in found.to_dict().items() if key != "by_episode"},
            **own,
            examples=len(search.tried),
            suspects=suspects,
            requirement=self._pasteable(culprit),
            tried=tried,
        )
