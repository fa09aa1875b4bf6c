"""Starts or joins a Ray cluster, or says within half a minute why it cannot."""

import logging
import os
import secrets
import site
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from robustgate.core.errors import GateError, blame

_KNOCK_SECONDS, _JOIN_SECONDS, _PROXY_SECONDS = 5, 15, 120
_PROXY_TRIES = 4
_SLOWEST_UPLOAD = 2**20  # bytes a second
_TOKEN = secrets.token_hex(32)
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@cache
def _launchers_home() -> TemporaryDirectory[str]:
    """Kept until the process ends, since Ray reads it only after it has started."""
    home = TemporaryDirectory(prefix="ray-home-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return home


@contextmanager
def starting_privately() -> Iterator[None]:
    """For a cluster of our own: on the loopback address, and talking to nobody.

    Even with usage statistics off, Ray asks the cloud providers' metadata services where it runs,
    unless the home folder holds a launcher's config. So its own processes get such a home.
    """
    variables = {
        "HOME": _launchers_home().name,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback, on Linux too
        "RAY_worker_niceness": "0",  # at Ray's 15, other tests on the machine starve its workers
    }
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = _TOKEN  # which Ray would otherwise keep in that home
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        # Ray reads the choice of loopback on import, which the team's code may already have done.
        with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def connect(address: str, archive: Path) -> None:
    """As a new job, whose workers each unpack a copy of the archive."""
    if find_spec("ray") is None:
        raise GateError("running on Ray needs robustgate's [ray] extra")
    runtime: dict[str, object] = {"working_dir": str(archive)}
    with blame(f"cannot reach the Ray cluster at {address}"):
        if address != "local":
            upload_seconds = archive.stat().st_size // _SLOWEST_UPLOAD
            # A ray:// proxy forks a server for each client while its gRPC threads run, and that
            # server often dies at once. The proxy then aborts the connection, and stays usable.
            for _ in range(_PROXY_TRIES - 1):
                with suppress(ConnectionAbortedError):
                    return _join(address, runtime, upload_seconds)
            return _join(address, runtime, upload_seconds)
        runtime["env_vars"] = {"HOME": str(Path.home())}
        with starting_privately():
            import ray

            ray.shutdown()
            _init("local", runtime, num_cpus=_cores(), include_dashboard=False)


def _cores() -> int:
    """Within a container's quota. Each xdist worker starts its own cluster, so they share."""
    from ray._private.utils import get_num_cpus

    cores = int(get_num_cpus(override_docker_cpu_warning=True))
    return max(cores // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)


def _init(address: str, runtime: dict[str, object], **settings: Any) -> None:
    """Under `uv run`, Ray would want the whole project sent, to install it on each node."""
    import ray

    with patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True):
        ray.init(address, runtime_env=runtime, **_QUIET, **settings)


def _patience(address: str) -> int:
    """A client's proxy that answers must still start a server of its own and take our files."""
    if address.startswith("ray://"):
        import grpc

        with suppress(grpc.FutureTimeoutError), grpc.insecure_channel(address[6:]) as channel:
            grpc.channel_ready_future(channel).result(_KNOCK_SECONDS)
            return _PROXY_SECONDS
    return _JOIN_SECONDS


def _join(address: str, runtime: dict[str, object], upload_seconds: int) -> None:
    """Left to itself, Ray would retry for minutes."""
    import ray

    if address != "auto":
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise GateError(
                f"a Ray address is local, auto, HOST:PORT or ray://HOST:PORT, not '{address}'"
            )
        try:
            socket.create_connection((place.hostname, place.port), _KNOCK_SECONDS).close()
        except OSError as error:
            raise GateError(f"cannot reach the Ray cluster at {address}: {error}") from None
    ray.shutdown()
    outcome: list[BaseException | None] = []

    def join() -> None:
        try:
            _init(address, runtime)
            outcome.append(None)
        except BaseException as error:
            outcome.append(error)

    seconds = _patience(address) + upload_seconds
    thread = threading.Thread(target=join, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        raise GateError(
            f"cannot reach the Ray cluster at {address}: no answer in {seconds} s. From a "
            "machine that is not one of its nodes, use ray://HOST:10001."
        )
    if outcome[0] is not None:
        raise outcome[0]
