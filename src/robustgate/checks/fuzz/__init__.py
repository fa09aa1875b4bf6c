"""`fuzz`: search on a few episodes, then judge the suspects on others with the usual bound."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Annotated, ClassVar

import yaml
from pydantic import Field

from robustgate.checks.base import ClosedLoop, Reason, Requirement, Setup, Workload
from robustgate.checks.closed_loop import Metric
from robustgate.checks.details import Details, Outcome
from robustgate.checks.fuzz.envelope import Envelope, Scenario, Space
from robustgate.checks.judge import Judged, judge, require_runnable
from robustgate.checks.ratios import CurveDetails, Retention, refuse_retention
from robustgate.checks.wording import own_env, score_name
from robustgate.config.base import Count
from robustgate.config.sampling import Episodes
from robustgate.core.errors import GateError
from robustgate.stats.decision import Verdict
from robustgate.threats.model import spelt_for

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner


_SEARCH_SEED_OFFSET = 100_003  # far from the file's episodes, which then confirm without bias


class FuzzDetails(CurveDetails):
    """With the details of the worst suspect."""

    examples: int = 0
    suspects: int = 0
    requirement: str = ""
    """That suspect, to paste into a thresholds file."""
    tried: list[dict[str, object]] = []

    def clauses(self, outcome: Outcome, value: str) -> tuple[str, str]:
        kept = f"it kept {value} of its clean {score_name(outcome.params)}"
        tried = f"the {self.examples} mixes of threats that the fuzzer tried"
        which = "the worst" if outcome.passed else "one"
        return f"Under {which} of {tried}{own_env(outcome.params)}, {kept}", "it must keep {}"


class Fuzz(Envelope, Requirement):
    DETAILS: ClassVar[type[Details]] = FuzzDetails
    TAKES_ENV: ClassVar[bool] = True
    AXES: ClassVar[tuple[str, ...]] = ()
    SEVERITIES: ClassVar[tuple[str, ...]] = ()

    examples: Count = 50
    episodes: Annotated[Count, Field(ge=2)] = 8
    """For each example. Suspects are judged again on the file's own."""
    metric: Metric = "return"
    reason: Reason = None

    def refuse(self, threshold: float) -> str | None:
        return refuse_retention(threshold)

    def parts(self, has_pixels: bool = False) -> list[ClosedLoop]:
        """Each threat alone at its top is always judged. The search decides on the others."""
        return [
            Retention.model_construct(
                check="retention",
                attack=part.source.attack,
                objective=part.source.objective or "policy",
                temporal=scenario.temporal,
                budget=part.strength,
                metric=self.metric,
                min=self.min,
            )
            for scenario in Space.of(self, ["policy"]).tops()
            for part in scenario.parts
        ]

    def workload(self, has_pixels: bool) -> Workload:
        training_steps = super().workload(has_pixels).training_steps
        return Workload(self.examples, training_steps, self.examples * self.episodes)

    def evaluate(self, setup: Setup) -> Judged:
        return _search(self, setup.runner(), setup.own_env)


def _as_requirement(fuzz: Fuzz, scenario: Scenario, least: float | None) -> dict:
    metric = {} if fuzz.metric == "return" else {"metric": fuzz.metric}
    reason = {"reason": fuzz.reason} if fuzz.reason else {}
    return {"check": "retention", **scenario.settings(), **metric, "min": least, **reason}


def _pasteable(fuzz: Fuzz, scenario: Scenario, env: Mapping[str, object]) -> str:
    data = _as_requirement(fuzz, scenario, fuzz.min)
    if env:  # given in Python, it may hold paths and tuples, which YAML cannot write
        data["env"] = json.loads(json.dumps(env, default=str))
    data = spelt_for(scenario.parts[-1].source.attack, data)
    return (
        "- "
        + yaml.safe_dump(data, default_flow_style=True, sort_keys=False, width=math.inf).strip()
    )


def _search(fuzz: Fuzz, runner: Runner, env: Mapping[str, object]) -> Judged:
    from robustgate.checks.fuzz.search import explore, shrink
    from robustgate.threats.objectives import require_objective, supported_objectives

    for objective in fuzz.objectives:
        require_objective(objective, runner.shipped)
    space, seed = Space.of(fuzz, supported_objectives(runner.shipped)), runner.sampling.seed
    for scenario in space.tops():
        require_runnable(Retention(**_as_requirement(fuzz, scenario, None)), runner)
    few = Episodes(min=fuzz.episodes, max=fuzz.episodes)
    scout = runner.resampled(seed=seed + _SEARCH_SEED_OFFSET, episodes=few, audit=False)
    findings: list[Judged] = []

    def judged(scenario: Scenario, on: Runner, least: float | None) -> Judged:
        findings.append(judge(Retention(**_as_requirement(fuzz, scenario, least)), on))
        return findings[-1]

    def retention(scenario: Scenario) -> float:
        finding = judged(scenario, scout, None)
        if finding.interval is None:
            raise GateError(f"{finding.notes[0]} Or raise this check's `episodes`.")
        return finding.interval.value

    @cache
    def confirmed(scenario: Scenario) -> Judged:
        return judged(scenario, runner, fuzz.min)

    tried = explore(space, retention, fuzz.examples, seed)
    lowest, *rest = sorted(tried, key=tried.__getitem__)
    # A few episodes can miss a rare failure, so the lowest and the tops get a bound in any case.
    under = [scenario for scenario in rest if tried[scenario] < (fuzz.min or 0)]
    suspects = list(dict.fromkeys([lowest, *under, *space.tops()]))
    failing = next(
        (scenario for scenario in suspects if confirmed(scenario).verdict == Verdict.FAIL), None
    )
    if failing:
        culprit = shrink(failing, space, lambda each: confirmed(each).verdict == Verdict.FAIL)
    else:
        # A mild part may round away. That shows nothing, and its source is judged at its top too.
        tops = space.tops()
        real = [
            scenario
            for scenario in suspects
            if scenario in tops or not confirmed(scenario).is_hollow
        ]
        culprit = min(real, key=lambda each: _gravity(confirmed(each)))
    finding, pasteable = confirmed(culprit), _pasteable(fuzz, culprit, env)
    summary = {
        Verdict.PASS: (
            f"the fuzzer tried {len(tried)} threats on {fuzz.episodes} episodes each, and cleared "
            f"{len(suspects)} with a bound: the worst found, and each part alone at its top. It "
            "claims nothing of the others."
        ),
        Verdict.FAIL: f"the mildest failure found, to paste into the thresholds:\n{pasteable}",
    }.get(finding.verdict, f"this suspect was neither cleared nor confirmed:\n{pasteable}")
    details = FuzzDetails(
        **{key: entry for key, entry in finding.details.to_dict().items() if key != "by_episode"},
        examples=len(tried),
        suspects=len(suspects),
        requirement=pasteable,
        tried=[{**scenario.settings(), "retention": value} for scenario, value in tried.items()],
    )
    steps = sum(finding.env_steps for finding in findings)
    return replace(finding, notes=(*finding.notes, summary), details=details, env_steps=steps)


def _gravity(finding: Judged) -> tuple[int, float]:
    return finding.verdict.rank, finding.interval.low if finding.interval else -math.inf
