"""Measures a sweep. Each finished block is stored at once, so a later run resumes from there."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from tqdm import tqdm

from robustgate.api.session import Session
from robustgate.checks.controls import Controls
from robustgate.checks.evidence import Evidence
from robustgate.checks.exposure import missing_attack, weak_threat, with_goals
from robustgate.checks.rates import ViolationRate
from robustgate.core.errors import GateError
from robustgate.core.project import Project
from robustgate.envs.outcomes import require_breakable
from robustgate.evaluation.cluster.driver import RayCluster
from robustgate.evaluation.records import RANDOM, STILL, Condition, Records
from robustgate.evaluation.runner import Runner
from robustgate.evaluation.store import FolderStore
from robustgate.tools.sweep.output import write_sweep
from robustgate.tools.sweep.settings import Curve, Grid, SweptVictim, curves_of
from robustgate.tools.sweep.tables import Findings

_Job = tuple[Findings, Runner, Condition]


def _doubt(grid: Grid, curve: Curve, measured: Records, runner: Runner) -> str:
    """Return why the gate would not trust a curve, if it would not."""
    records = {point: measured[point] for point in map(curve.adversary.at, grid.budgets)}
    obstacle = missing_attack(records) or weak_threat(records, records, runner)
    if grid.violation and not obstacle:
        check = ViolationRate(check="violation_rate", violation=grid.violation)
        plan, success = check.plan(runner.shipped), runner.loaded.environment.spec.success
        evidence = Evidence(records, runner.sampling, success, "return", error=0.05)
        trial = replace(plan.trials[0], conditions=tuple(records))
        obstacle = Controls(plan, trial, evidence, runner, check, limit=0).unbreakable_rule()
    return obstacle.reason if obstacle else ""


class Sweep:
    def __init__(
        self,
        victims: Mapping[str, SweptVictim],
        folder: Path,
        device: str,
        ray: str | None = None,
        leave_out: Sequence[Path] = (),
    ) -> None:
        self._cluster = RayCluster(ray, device) if ray else None
        self.problems: list[str] = []
        self._progress: tqdm | None = None
        self._folder, self._findings = folder, list[Findings]()
        store, queues = FolderStore(folder / "blocks"), []
        project = Project.at(Path.cwd(), leave_out=[folder, *leave_out])
        for name, swept in victims.items():
            try:
                runners = [
                    Session(
                        run,
                        device,
                        store=store,
                        announce=self._show,
                        cluster=self._cluster,
                        project=project,
                    ).runner
                    for run in swept.runs
                ]
                queues.append(self._plan(name, swept, runners))
            except GateError as error:
                self.problems.append(f"{name}: {error}")
        # Victims take turns, so that a sweep which is cut short says something of each.
        self._jobs = [job for turn in zip_longest(*queues) for job in turn if job]
        self.left = len(self._jobs)

    def _show(self, activity: str) -> None:
        if self._progress is not None:
            self._progress.set_postfix_str(activity, refresh=False)
            self._progress.update(0)

    def _plan(self, name: str, swept: SweptVictim, runners: list[Runner]) -> list[_Job]:
        _ = runners[0].site  # a cluster that cannot run this victim shows now
        grid, success = swept.grid, runners[0].loaded.environment.spec.success
        curves = curves_of(grid, runners[0].shipped)
        if grid.violation:
            require_breakable(grid.violation, runners[0].loaded.environment.simulator)
        for defense in grid.defenses:
            runners[0].controller(defense)  # a bad one shows now, and not an hour in
        findings = Findings(
            name,
            grid,
            runners[0].sampling,
            success,
            curves,
            {run.sampling.seed: {} for run in runners},
        )
        self._findings.append(findings)
        points = [curve.adversary.at(budget) for curve in curves for budget in grid.budgets]
        conditions = dict.fromkeys([RANDOM, STILL, *points])
        return [(findings, runner, condition) for condition in conditions for runner in runners]

    def measure(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if self._cluster:
            self._spread(self._cluster, deadline)
        with tqdm(self._jobs, unit="condition", mininterval=2, miniters=0, smoothing=0) as progress:
            for findings, runner, condition in progress:
                is_late = time.monotonic() > deadline
                if is_late and not runner.has(condition):
                    continue
                # Only training takes long enough to report its own progress.
                self._progress = progress if with_goals([condition]) else None
                progress.set_postfix_str(f"{findings.name}: {condition.label}", refresh=False)
                try:
                    records = runner.records([condition], findings.grid.episodes)
                    measured = findings.by_seed[runner.sampling.seed] | records
                    for curve in findings.curves_ended_by(condition, measured):
                        findings.doubts[curve] = findings.doubts.get(curve) or _doubt(
                            findings.grid, curve, measured, runner
                        )
                except GateError as error:
                    self.problems.append(f"{findings.name}: {error}")
                    continue
                findings.by_seed[runner.sampling.seed] |= records
                self.left -= 1

    def _spread(self, cluster: RayCluster, deadline: float) -> None:
        """Fill the store from the cluster. A block that fails is tried again, and reported then."""

        def attempt(job: Callable[[], object]) -> None:
            with suppress(GateError):
                job()

        jobs: list[Callable[[], object]] = []
        for findings, runner, condition in self._jobs:
            with suppress(GateError):
                jobs += runner.remote_jobs([condition], findings.grid.episodes)
        with closing(cluster.finish([partial(attempt, job) for job in jobs])) as finished:
            for _ in tqdm(finished, total=len(jobs), unit="block", mininterval=2):
                if time.monotonic() > deadline:
                    break

    def write(self) -> None:
        episodes = (row for finding in self._findings for row in finding.episode_rows())
        summary = [row for finding in self._findings for row in finding.summary_rows()]
        write_sweep(self._folder, episodes, summary)
