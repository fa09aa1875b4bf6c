"""The side of a Ray run that sends jobs and waits for them."""

import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from robustgate.core.devices import choose_device
from robustgate.core.errors import GateError
from robustgate.evaluation.cluster import shipment
from robustgate.evaluation.cluster.connection import connect
from robustgate.evaluation.cluster.twin import Reference, libraries
from robustgate.evaluation.cluster.worker import Job, run
from robustgate.evaluation.failures import Failed
from robustgate.evaluation.records import Condition, Site
from robustgate.evaluation.runner import Runner
from robustgate.threats.base import Prepared

_RETRIES, _MOST_IN_FLIGHT, _SECONDS_WITHOUT_NODES = 3, 256, 25


class RayCluster:
    """Connects when it is first needed. A cluster that could not be reached is not tried again."""

    def __init__(self, address: str, device: str) -> None:
        self._address, self._device = address, device
        self._resource: str | GateError | None = None
        self._sent: set[Path] = set()
        self._sites: dict[str, Site] = {}
        self._references: dict[str, Reference] = {}
        self._libraries = cache(libraries)
        self._given_up = threading.Event()

    @property
    def local_device(self) -> str:
        """For the victim here, which plans and audits. The GPUs asked for are the cluster's."""
        return "cpu" if self._device == "cpu" else "auto"

    def _needs(self, files: set[Path]) -> str:
        """`CPU` or `GPU`. Ray takes files only as a job begins, so new ones begin another."""
        if self._resource is None or not (
            isinstance(self._resource, GateError) or files <= self._sent
        ):
            try:
                self._sent |= files
                self._resource = self._connect()
            except GateError as error:
                self._resource = error
        if isinstance(self._resource, GateError):
            raise self._resource
        return self._resource

    def _connect(self) -> str:
        if not self._device.startswith("cuda"):
            choose_device(self._device)  # refuses a misspelt one
        with TemporaryDirectory(prefix="robustgate-") as folder:
            shipment.stage(self._sent, archive := Path(folder, "files.zip"))
            connect(self._address, archive)
        import ray

        offered = ray.cluster_resources()
        uses_gpu = self._device != "cpu" and (self._device != "auto" or offered.get("GPU"))
        resource = "GPU" if uses_gpu else "CPU"
        if not offered.get(resource):
            raise GateError(f"the Ray cluster at {self._address} has no node with a {resource}")
        return resource

    def site(self, runner: Runner) -> Site:
        if runner.fingerprint.digest not in self._sites:
            self._sites[runner.fingerprint.digest] = self._job(runner, "", None)()
        return self._sites[runner.fingerprint.digest]

    def job(self, runner: Runner, condition: Condition, block: range | Failed) -> Callable[[], Any]:
        work = (runner.sampling, condition, block, runner.prepare(condition))
        return self._job(runner, condition.model_dump_json(), work)

    def fitting(
        self, runner: Runner, condition: Condition, prepared: Prepared
    ) -> Callable[[], Prepared]:
        work = (runner.sampling, condition, None, prepared)
        return self._job(runner, condition.model_dump_json(), work)

    def _job(self, runner: Runner, condition: str, work: object) -> Callable[[], Any]:
        code, spec, key = (
            shipment.code_for(runner, condition),
            runner.loaded.spec,
            runner.fingerprint.digest,
        )
        conftests = shipment.conftests() if code else []
        files = shipment.files_for(runner, [*code, *conftests])
        resource = self._needs(files)
        if key not in self._references:
            self._references[key] = Reference.of(runner)
        victim = (spec, shipment.registration_of(spec.env.id), self._references[key])
        job = Job(
            os.getcwd(),
            shipment.import_folders(),
            conftests,
            self._libraries(),
            "cuda" if resource == "GPU" else "cpu",
            shipment.pack(victim, files),
            shipment.pack(work, files) if work else None,
        )
        return partial(self._run, resource, job)

    def _run(self, resource: str, job: Job) -> Any:
        import ray

        try:
            outcome, looked_for = self._await(_task(resource).remote(job), resource)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError):
            raise GateError(
                f"a block ran {_RETRIES + 1} times on Ray, and its worker died each time. Run it "
                "without Ray to see a crash, or read session_latest/logs in Ray's folder there."
            ) from None
        except (ray.exceptions.RayError, ConnectionError) as error:
            last = str(error).strip().splitlines()[-1:]
            raise GateError(
                f"a job failed on Ray: {type(error).__name__}: {''.join(last)}"
            ) from None
        shipment.require_sent(looked_for, self._sent)
        if isinstance(outcome, GateError):
            raise outcome
        return outcome

    def _await(self, pending: Any, resource: str) -> Any:
        """Ray would wait for ever for a node to replace the last one."""
        import ray

        deadline = time.monotonic() + _SECONDS_WITHOUT_NODES
        while not ray.wait([pending], timeout=1)[0]:
            if ray.cluster_resources().get(resource):
                deadline = time.monotonic() + _SECONDS_WITHOUT_NODES
            elif time.monotonic() > deadline:
                self._resource = GateError(f"the Ray cluster at {self._address} has lost its nodes")
                raise self._resource
            if self._given_up.is_set():
                ray.cancel(pending)
                raise GateError("the job was cancelled")
        return ray.get(pending)

    def finish(self, jobs: Sequence[Callable[[], object]]) -> Generator[Any]:
        """One thread for each job, which holds its cache entry's lock and stores it at once."""
        self._given_up.clear()
        pool = ThreadPoolExecutor(_MOST_IN_FLIGHT)
        try:
            for future in as_completed([pool.submit(job) for job in jobs]):
                yield future.result()
        finally:
            self._given_up.set()
            pool.shutdown(cancel_futures=True)
            self._given_up.clear()


@cache
def _task(resource: str) -> Any:
    import ray

    # Ray ends a GPU worker after each task unless told otherwise, and the victim would load again.
    options = {"num_gpus": int(resource == "GPU"), "max_retries": _RETRIES, "max_calls": 0}
    return ray.remote(num_cpus=1, **options)(run)  # type: ignore[call-overload]
