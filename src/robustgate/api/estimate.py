"""What a gate will cost, and what its YAML alone shows that it cannot do."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import mean, median
from typing import TYPE_CHECKING

from robustgate.api.thresholds import Thresholds
from robustgate.checks.base import Requirement
from robustgate.checks.cases import Case
from robustgate.config.base import is_on_hub
from robustgate.config.sampling import Episodes, Sampling
from robustgate.core.errors import GateError, at, located, shown
from robustgate.core.pace import duration
from robustgate.envs.settings import EnvSpec
from robustgate.evaluation.records import CLEAN, Condition
from robustgate.formats.base import ChatSpec, VictimSpec
from robustgate.stats.decision import flawless_needed
from robustgate.threats.model import require_fit_for_pixels
from robustgate.threats.schedules import Temporal

if TYPE_CHECKING:
    from robustgate.evaluation.rollout import Step
    from robustgate.evaluation.runner import Runner


_MOST_STEPS, _MOST_SECONDS = 12, 1.0  # of a probed block


def _count_scenes(case: Case) -> int:
    with at(case.source):
        return case.requirement.count_scenes() or 0


def _require_files(victim: VictimSpec | ChatSpec, source: str) -> None:
    for path in (*victim.files().values(), *getattr(victim, "data", ())):
        if not is_on_hub(path) and not path.exists():
            raise GateError(located(source, f"no such file: {shown(path)}"))


def _env_of(thresholds: Thresholds, case: Case) -> EnvSpec | None:
    victim = thresholds.victim_of(case)
    return victim.env if isinstance(victim, VictimSpec) else None


def require_runnable(thresholds: Thresholds) -> None:
    victim = thresholds.victim
    _require_files(victim, thresholds.victim_source)
    if isinstance(victim, ChatSpec):
        for case in thresholds.cases:
            _count_scenes(case)
        return
    for case in thresholds.cases:
        if case.env:
            _require_files(thresholds.victim_of(case), case.source)
        if not ((env := _env_of(thresholds, case)) and env.pixels):
            continue
        for threat, budget in case.requirement.threats(has_pixels=True):
            with at(case.source):
                require_fit_for_pixels(threat, budget)


def require_showable(thresholds: Thresholds) -> None:
    """Refuse a bound that even a flawless victim could not be shown to meet."""
    problems = (
        located(case.source, problem)
        for case in thresholds.cases
        if not ((env := _env_of(thresholds, case)) and env.deterministic)
        for part in case.requirement.parts() or (case.requirement,)
        if (problem := _why_never_shown(case, part, thresholds.sampling))
    )
    if text := "\n".join(dict.fromkeys(problems)):
        raise GateError(text)


def _why_never_shown(case: Case, requirement: Requirement, sampling: Sampling) -> str | None:
    episodes, error = sampling.episodes, 1 - sampling.confidence
    threshold = requirement.threshold
    rate = None if threshold is None else requirement.rate_to_rule_out(threshold, sampling)
    if rate is None or rate >= 1:
        return None
    bound = f"{requirement.check} with `{requirement.BOUND}: {requirement.threshold:g}`"
    if rate <= 0:
        return f"{bound} can never pass: no number of episodes shows that all succeed. Lower it."

    def needed(looks: int) -> int:
        return flawless_needed(rate, error / looks)

    if requirement.VICTIM is ChatSpec:
        cap, enough, unit, cure = _count_scenes(case), needed(1), "scenes", "Add scenes"
    else:
        cap = enough = episodes.max
        is_fixed = episodes.min == episodes.max
        unit, cure = "episodes", f"Raise `{'episodes' if is_fixed else 'episodes.max'}`"
        while True:  # a higher cap has more looks, which share the error
            raised = Episodes.model_construct(min=enough if is_fixed else episodes.min, max=enough)
            if enough >= (more := needed(1 if requirement.IS_A_COUNT else len(raised.looks))):
                break
            enough = more
    if cap >= enough:
        return None
    return (
        f"{bound} can never pass on {cap} {unit}: even if all are flawless, showing it takes "
        f"{enough} {unit}. {cure}, or loosen the bound."
    )


def describe_work(thresholds: Thresholds) -> str:
    tests = "1 test" if len(thresholds.cases) == 1 else f"{len(thresholds.cases)} tests"
    if isinstance(thresholds.victim, ChatSpec):
        return f"{tests}; up to {3 * sum(map(_count_scenes, thresholds.cases))} questions"
    envs = (_env_of(thresholds, case) for case in thresholds.cases)
    episodes, limits = thresholds.sampling.episodes, [env.max_steps for env in envs if env]
    limit = max(filter(None, limits), default=None) if all(limits) else None
    tasks = len({case.env and case.env.label for case in thresholds.cases})
    has_pixels = bool(thresholds.victim.env.pixels)
    loads = [case.requirement.workload(has_pixels) for case in thresholds.cases]
    conditions = 2 * tasks + sum(load.conditions for load in loads)
    length = f" of up to {limit} steps" if limit else ""
    text = (
        f"{tests}; up to {conditions} conditions, each of {episodes.min} to {episodes.max} "
        f"episodes{length}; about {conditions * episodes.min} episodes if all is clear"
    )
    if training := sum(load.training_steps for load in loads):
        text += f"; up to {training:,} steps to train adversaries"
    return text


class _Enough(BaseException):
    """Ends a probed block. An `Exception` would be taken for a crash of the victim."""


@dataclass(frozen=True)
class Estimate:
    first_look: float
    every_look: float
    left_out: tuple[str, ...]
    """The checks that it does not cover."""

    def __str__(self) -> str:
        besides = f", and {', '.join(self.left_out)}" if self.left_out else ""
        if not self.every_look:
            return f"no estimate for {', '.join(self.left_out)}"
        return (
            f"on one worker, about {duration(self.first_look)} if all is clear, and "
            f"{duration(self.every_look)} if every check needs all its episodes; audits{besides} "
            "come on top"
        )


def _conditions(requirement: Requirement, runner: Runner) -> list[Condition]:
    parts = requirement.parts(bool(runner.shipped.sensors.images))
    trials = (trial for part in parts for trial in part.plan(runner.shipped).trials)
    return list(dict.fromkeys(condition for trial in trials for condition in trial.conditions))


def _is_in_deviations(condition: Condition) -> bool:
    return getattr(condition.threat and condition.threat.attack, "scale", None) == "std"


def _share(temporal: Temporal, steps: float) -> float:
    """Of the steps that it picks."""
    return {
        "full": 1.0,
        "sparse": 1 / temporal.every,
        "random": temporal.probability,
        "strategic": temporal.share,
        "window": min((temporal.length or 0) / steps, 1),
    }.get(temporal.name, 0.5)


class _Prober:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._step = runner, cache(self._seconds_a_step)
        # Whole episodes of a slow victim take minutes, so they are played only for their length.
        self._fixed_steps = runner.loaded.spec.env.fixed_steps
        self._steps = self._fixed_steps or mean(
            len(trace.actions) for trace in runner.fingerprint.canary[:2]
        )
        self._budgets: dict[object, float] = {}

    def _seconds_a_step(self, condition: Condition) -> float:
        """Of one episode, in a block of the size that the gate will use."""
        block, times = self._runner.blocks[0], list[float]()

        def note(step: Step) -> None:
            if step.threatened is not None:
                step.threatened.drop_twin()  # only an episode's first steps have one
            times.append(time.perf_counter())
            if len(times) > _MOST_STEPS or times[-1] - times[0] > _MOST_SECONDS:
                raise _Enough

        started = time.perf_counter()
        with suppress(_Enough):
            self._runner.watch(condition, block, note)
        gaps = [b - a for a, b in pairwise(times)] or [times[0] - started]
        return median(gaps) / len(block)

    def step(self, condition: Condition) -> float:
        clean, threat = self._step(Condition(defense=condition.defense)), condition.threat
        if threat is None or (probed := threat.of_equal_cost()) is None:
            return clean
        budget = self._budgets.setdefault(probed.attack, threat.budget)  # which changes no cost
        probed = probed.model_copy(update={"budget": budget})
        if _is_in_deviations(condition):  # which would take whole episodes to measure
            unscaled = probed.attack.model_copy(update={"scale": None})
            probed = probed.model_copy(update={"attack": unscaled})
        attacked = self._step(condition.model_copy(update={"threat": probed}))
        return clean + max(attacked - clean, 0) * _share(threat.temporal, self._steps)

    def episode(self, condition: Condition) -> float:
        return self._steps * self.step(condition)

    def guards(self, conditions: Iterable[Condition]) -> float:
        """Return the seconds of the guards' clean episodes that the probe has not played itself."""
        from robustgate.evaluation.blocks import SURVEYED_EPISODES

        runner = self._runner
        episodes = len(runner.canary_seeds) if self._fixed_steps else 0
        if any(map(_is_in_deviations, conditions)) and not runner.survey_blocks:
            episodes += SURVEYED_EPISODES
        return episodes * self.episode(CLEAN)

    def before_judging(self, requirement: Requirement) -> float:
        """Return the seconds that it spends on training adversaries and on searching."""
        load = requirement.workload(bool(self._runner.shipped.sensors.images))
        conditions = _conditions(requirement, self._runner)
        trained = next((x for x in conditions if x.threat and x.threat.goal), CLEAN)
        searching = load.search_episodes * mean(map(self.episode, conditions))
        return searching + load.training_steps * self.step(trained)


def probe(thresholds: Thresholds, device: str) -> Estimate:
    """Time the workload as if nothing were cached, and no episode ended before a clean one."""
    from robustgate.api.session import Session

    requirements = [case.requirement for case in thresholds.cases]
    covered = [requirement for requirement in requirements if requirement.parts()]
    left_out = tuple(dict.fromkeys(x.check for x in requirements if not x.parts()))
    if not covered:
        return Estimate(0, 0, left_out)
    started = time.perf_counter()
    runner = Session(thresholds, device).runner
    prober = _Prober(runner)
    once = time.perf_counter() - started + sum(map(prober.before_judging, covered))
    conditions = {CLEAN, *(x for requirement in covered for x in _conditions(requirement, runner))}
    once += prober.guards(conditions)
    per_episode, episodes = sum(map(prober.episode, conditions)), thresholds.sampling.episodes
    return Estimate(once + per_episode * episodes.min, once + per_episode * episodes.max, left_out)
