"""One victim, loaded at most once, and the results of judging requirements on it."""

import copy
import json
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import JsonValue

from robustgate.api.illustration import illustration
from robustgate.api.thresholds import Thresholds
from robustgate.checks.base import ClosedLoop, Kept
from robustgate.checks.baselines import own_functions
from robustgate.checks.cases import Case, EnvOverride
from robustgate.checks.judge import judge
from robustgate.checks.looks import Judged
from robustgate.config.document import Document
from robustgate.core.devices import choose_device
from robustgate.core.errors import GateError, at, located
from robustgate.core.imports import import_object
from robustgate.core.isolation import isolated
from robustgate.core.project import Project
from robustgate.core.sources import objects_named_in
from robustgate.envs.robot.task import split_of
from robustgate.envs.traces import Trace, departure
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.fingerprint import patch_in, undeclared
from robustgate.evaluation.measurements import Cluster
from robustgate.evaluation.runner import Ledger, Runner
from robustgate.evaluation.store import MemoryStore, Store
from robustgate.formats.base import ChatSpec, VictimSpec
from robustgate.formats.load import LoadedVictim, completed_victim, load_completed, load_controller
from robustgate.formats.reading import read_victim
from robustgate.policy.behaviour import behaviour_of
from robustgate.policy.controller import Controller
from robustgate.report.failures import for_others
from robustgate.report.reading import read_run
from robustgate.report.result import Result, blank_result, plain, portable
from robustgate.stats.decision import Verdict
from robustgate.threats.traits import lacking


class Session:
    def __init__(
        self,
        thresholds: Thresholds,
        device: str,
        worker: int = 0,
        store: Store | None = None,
        announce: Callable[[str], None] = lambda _: None,
        cluster: Cluster | None = None,
        project: Project | None = None,
        env: EnvOverride | None = None,
    ) -> None:
        self.thresholds, self._project, self._env = thresholds, project, env
        self._overridden: dict[tuple[object, ...], Session] = {}
        """One for each `env` that a requirement has of its own. They share only the store."""
        self._may_have_changed = True
        """Whether code of the team's may have run since the last check."""
        self._is_stock_test = False
        self._first_canary: tuple[Trace, ...] = ()
        self._patched: GateError | None = None
        """Set if a library's task was patched before the body of the running test began."""
        self._as_loaded = ""
        self._device = cluster.local_device if cluster else device
        self._worker, self._cluster = worker, cluster
        self._store, self._announce = store or MemoryStore(), announce
        self._loaded: Runner | GateError | None = None
        self._kept: dict[str, Any] = {}
        self._failed: Ledger = []
        """The failed episodes of the check under way."""

    @property
    def runner(self) -> Runner:
        """A victim that failed to load is not tried again: its error is raised again."""
        if self._loaded is None:
            try:
                self._loaded = self._load()
            except GateError as error:
                self._loaded = error
        if isinstance(self._loaded, GateError):
            raise self._loaded
        return self._loaded

    def note_foreign_code(self) -> None:
        for session in (self, *self._overridden.values()):
            session._may_have_changed = True

    def _under(self, env: EnvOverride | None) -> "Session":
        if env is None:
            return self
        key = (repr(env.keys), repr(env.over(self.thresholds.controller).env))
        if key not in self._overridden:
            shared = (self._worker, self._store, self._announce, self._cluster, self._project)
            self._overridden[key] = Session(self.thresholds, self._device, *shared, env)
            self._overridden[key]._overridden = self._overridden
        self._overridden[key]._is_stock_test = self._is_stock_test
        # Its own first canary may come only after a test has changed the task.
        if self._is_stock_test and self._first_canary:
            self._require_task_as_at_first(self._runner_for(None)[0])
        return self._overridden[key]

    def begin_test(self, *, is_stock: bool, has_fixtures: bool) -> None:
        """A stock test only calls `verify`, and so must meet the task as the first test did."""
        self._is_stock_test = is_stock
        # Any other test may change what the task reads, for episodes that no canary plays.
        self._store.scope = self._store.run if is_stock else uuid.uuid4().hex
        self._patched = None
        if not (is_stock or has_fixtures):
            with suppress(GateError):  # the test's own check will report it
                runner = self.runner
                self._first_canary = self._first_canary or runner.fingerprint.canary
                self._patched = patch_in(runner.loaded.environment, runner.project)

    def _require_task_as_at_first(self, runner: Runner) -> None:
        self._first_canary = self._first_canary or runner.fingerprint.canary
        if how := departure(runner.fingerprint.canary, self._first_canary):
            raise GateError(
                f"an earlier test changed the victim or its task, and did not undo that: {how} "
                "from before. Make such changes with `monkeypatch`."
            )

    def lend_victim(self) -> object:
        """A copy, so that nothing done to it reaches another test or the cache."""
        if isinstance(self.thresholds.victim, ChatSpec):
            from robustgate.vlm.models.toolbox import open_chat

            with at(self.thresholds.victim_source):
                return open_chat(self.thresholds.victim, self._chosen_device())
        loaded = self.runner.loaded
        with isolated(0):
            try:
                return copy.deepcopy(loaded.controller.victim)
            except Exception:  # it holds a session or a lock, and each kind raises its own error
                device = loaded.controller.device
                return load_controller(loaded.spec, loaded.environment, device)[0].victim

    def _runner_for(self, lent: object) -> tuple[Runner, tuple[str, ...]]:
        """With the notes that all its results carry."""
        self._require_as_loaded()
        if self._may_have_changed:  # a new runner takes a new fingerprint
            self._loaded = self.runner.on(self.runner.loaded, self.runner.sampling)
            if self._is_stock_test:
                self._patched = patch_in(self.runner.loaded.environment, self.runner.project)
        if self._patched:
            raise self._patched
        runner, self._may_have_changed = self.runner, not self._is_stock_test
        loaded, own, runner.failed = runner.loaded, runner.loaded.controller, self._failed
        if lent is None:
            return runner, loaded.spec.notes
        planner = own.planner and replace(own.planner, model=lent)
        changed = replace(loaded, controller=replace(own, victim=lent, planner=planner))
        if _behaviour(changed) == self._as_loaded:
            return runner, loaded.spec.notes
        note = "this was measured on the victim as the test had changed it, not on the checkpoint."
        runner = Runner(changed, runner.sampling, MemoryStore())
        runner.failed = self._failed
        return runner, (*loaded.spec.notes, note)

    def _require_as_loaded(self) -> None:
        if _behaviour(self.runner.loaded) != self._as_loaded:
            raise GateError(
                "the victim is no longer the checkpoint that was loaded. If it adapts as it "
                "plays, keep that in its state, and not on `self`. If its factory loads "
                "all checkpoints into one shared network, have it build a new one each time. If a "
                "test changes it, change only the copy that the `victim` fixture gives, or use "
                "`monkeypatch`."
            )

    def _loaded_victim(self, victim: VictimSpec, source: str) -> LoadedVictim:
        device = self._chosen_device()
        with at(source), isolated(0):
            completed = completed_victim(victim)
        if self._env:  # only now, or a format or a candidate's run could overwrite it
            completed, source = self._env.over(completed), self._env.source
        with at(source), isolated(0):
            return load_completed(completed, device)

    def _load(self) -> Runner:
        thresholds = self.thresholds
        loaded = self._loaded_victim(thresholds.controller, thresholds.victim_source)
        with at(thresholds.victim_source):
            self._as_loaded = _behaviour(loaded)
            shared = (self._store, self._announce, self._cluster, self._project)
            return Runner(loaded, thresholds.sampling, *shared)

    def illustrated(self, result: Result) -> Result:
        """With a video and pictures of its worst episode, or why there are none."""
        episode = result.details["worst_episode"] | illustration(
            self._runner_behind(result), result
        )
        return replace(result, details=result.details | {"worst_episode": episode})

    def _runner_behind(self, result: Result) -> Runner:
        victim = result.provenance["victim"]
        for runner in (each._loaded for each in self._overridden.values()):
            if isinstance(runner, Runner) and _provenance(runner)["victim"] == victim:
                return runner
        return self.runner

    def judge(self, case: Case, lent: object = None, *, with_failures: bool = False) -> Result:
        """Never raises a `GateError`: that becomes the verdict `error`.

        `lent` is a copy of the victim, to be judged in its place if it has been changed. Only a
        report needs the result `with_failures`, which plays the failed episodes again.
        """
        requirement, started = case.requirement, time.perf_counter()
        result, origins = blank_result(self.thresholds.name, case), self._store.origins
        origins.clear()
        calls_before = Controller.calls
        for session in (self, *self._overridden.values()):
            session._failed.clear()
        setup = _Setup(self, case, lent)
        try:
            self.thresholds.require_fitting(case)
            setup = _Setup(self._under(case.env), case, lent)
            finding = requirement.evaluate(setup)
            notes, learnt = setup.conclude(finding.verdict)
        except GateError as error:
            # An error from before the victim had loaded names its own place.
            note = located(case.source if setup.provenance else "", error)
            return replace(result, notes=[note], provenance=setup.provenance)
        if case.if_no_effect and finding.is_hollow and finding.verdict == Verdict.UNRELIABLE:
            top = self.judge(case.if_no_effect, lent, with_failures=with_failures)
            note = "the level that was drawn had no effect, so the top of its range was judged."
            return replace(top, notes=[*top.notes, note])
        unjudged = requirement.threshold is None and finding.verdict == Verdict.INCONCLUSIVE
        cache = {"blocks": len(origins), "reused": sum(origins.values()), **setup.cache_advice()}
        failures = self._failure_rows() if with_failures else []
        counted = {"failures": len(failures)} if failures else {}
        if calls := Controller.calls - calls_before:
            counted["calls"] = calls
        if calls and getattr(finding.details, "gradient_free", False):
            notes = (*notes, f"{result.id} took {calls:,} calls to the victim from this machine.")
        return replace(
            result,
            **plain(vars(finding.interval) if finding.interval else {}),
            verdict=None if unjudged else str(finding.verdict),
            episodes=finding.episodes,
            env_steps=finding.env_steps,
            notes=[*finding.notes, *notes],
            details=portable(plain(finding.details.to_dict())),
            provenance=setup.provenance | plain(learnt) | {"cache": cache} | counted,
            failures=failures,
            seconds=time.perf_counter() - started,
        )

    def _failure_rows(self) -> list[dict[str, Any]]:
        """Return one for each failed episode of the last check, however often it read that."""
        rows = []
        for session in (self, *self._overridden.values()):
            env = {"env": session._env.keys} if session._env else {}
            for runner, failed in session._failed:
                rows += [for_others(plain(row | env)) for row in runner.failure_rows(failed)]
        # The sessions stand in the order in which earlier checks happened to need them.
        rows.sort(key=lambda row: json.dumps(row.get("env")))
        return list({json.dumps(row): row for row in rows}.values())

    def _chosen_device(self) -> torch.device:
        return choose_device(self._device, self._worker)


class _Setup:
    """What one check is given, and a record of what it ran on."""

    def __init__(self, session: Session, case: Case, lent: object) -> None:
        self._session, self._requirement, self._lent = session, case.requirement, lent
        thresholds = session.thresholds
        self.name, self.victim, self.sampling = (
            thresholds.name,
            thresholds.victim,
            thresholds.sampling,
        )
        self.source, self.requirement_source = thresholds.victim_source, case.source
        self.own_env = case.env.keys if case.env else {}
        self.store, self.worker, self.announce = session._store, session._worker, session._announce
        self.provenance: dict[str, Any] = {}
        self._remarks: tuple[str, ...] = ()
        self._judged: Runner | None = None

    @property
    def device(self) -> torch.device:
        return self._session._chosen_device()

    def runner(self, *, is_judged: bool = True) -> Runner:
        if not is_judged:
            return self._session.runner
        if self._judged is None:
            self._judged, self._remarks = self._session._runner_for(self._lent)
            self.provenance = _provenance(self._judged)
            self._import_own_functions(self._judged.loaded.spec.env.step_timeout)
        return self._judged

    def _import_own_functions(self, seconds: float) -> None:
        """Now, under a watchdog. One that fails is reported by whatever needs it."""
        for name in objects_named_in(json.dumps(self._requirement.model_dump(), default=str)):
            with Watchdog(seconds, name), suppress(GateError):
                import_object(name)

    def cache_advice(self) -> dict[str, str]:
        """What would have to be declared for a later run to reuse these measurements."""
        runner = self._judged
        if runner is None or not runner.shipped.capabilities.is_seedable:
            return {}
        part = undeclared(runner.loaded, runner.fingerprint)
        return {"undeclared": part} if part else {}

    def judge(self, requirement: ClosedLoop) -> Judged:
        return judge(requirement, self.runner())

    def runner_of(self, victim_file: Path) -> Runner:
        loaded = self._session._loaded_victim(*read_victim(victim_file))
        self._session._require_as_loaded()
        other = self.runner().on(loaded, self.sampling)
        other.failed = None  # its failures are not the victim's
        return other

    def runner_under(self, env: Mapping[str, object]) -> Runner:
        own = self._session._env or EnvOverride({}, Document({}), ())
        session = self._session._under(replace(own, keys={**own.keys, **env}))
        return session._runner_for(self._lent)[0]

    def ran_on(self, victim: Runner | Mapping[str, JsonValue]) -> None:
        if isinstance(victim, Runner):
            self.provenance, self._remarks = _provenance(victim), victim.loaded.spec.notes
        else:
            self.provenance = portable(plain(victim))

    def kept(self, key: str, make: Callable[[], Kept]) -> Kept:
        if key not in self._session._kept:
            self._session._kept[key] = make()
        return self._session._kept[key]

    def stored_results(self, path: Path) -> list[dict[str, object]]:
        return [each.to_dict() for each in read_run(path).results]

    def conclude(self, verdict: Verdict) -> tuple[tuple[str, ...], dict[str, object]]:
        """The notes on what the check ran on, and what running it adds to the provenance."""
        if (runner := self._judged) is None:
            return self._remarks, {}
        if verdict != Verdict.FAIL:  # a failure stands, and may show where the victim changed
            if runner.shipped.capabilities.is_remote:  # a control takes any error for a failure
                runner.shipped.victim.require_unchanged()
            self._session._require_as_loaded()
        if self._session._is_stock_test:
            self._session._require_task_as_at_first(runner)
        measured = self._requirement.main_part() or self._requirement
        return (*runner.notes, *self._remarks), {
            "fingerprint": runner.fingerprint.to_dict(),
            "own_functions": own_functions(measured.params()),
        }


def _behaviour(loaded: LoadedVictim) -> str:
    with isolated(0):
        return behaviour_of(loaded.controller, loaded.examples)


def _provenance(runner: Runner) -> dict[str, object]:
    loaded = runner.loaded
    return {
        "device": runner.site.device,
        "sha256": loaded.hashes,
        "victim": portable(plain(loaded.spec.model_dump())),
        "lacks": lacking(loaded.controller, loaded.environment.simulator),
        **runner.sampling.model_dump(mode="json"),
        **({"robot": robot.to_dict()} if (robot := split_of(loaded.environment)) else {}),
    }
