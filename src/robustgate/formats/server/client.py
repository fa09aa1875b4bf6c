"""All connections to one server. An episode has its own, and other questions never share it."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from getpass import getuser
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Self
from urllib.parse import urlsplit

import numpy as np
from filelock import FileLock

from robustgate.core.errors import GateError
from robustgate.core.project import digest
from robustgate.formats.server.keys import ServerKeys
from robustgate.formats.server.wire import LOOPBACK, PROTOCOLS, Connection, LineFault, quoted
from robustgate.policy.controller import Controller

Request = Mapping[str, Any]

_USUAL_BATCH = 16
_PAUSES = (0.05, 0.25)  # a server that takes one client may not have let go of the last
NO_QUESTIONS = (
    "the server keeps a memory of its episode, which a trial observation would corrupt, so it "
    "cannot face {what}. Faults, corruptions and `attack: noise` work. If that memory is only a "
    "queue of actions, have the server send whole chunks (in vla-eval, `chunk_size: null`), and "
    "set `n_action_steps`."
)


def _lock_of(url: str) -> Any:
    parts, user = urlsplit(url), ""
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getuser()
    name = digest(user, "" if parts.hostname in LOOPBACK else parts.hostname, parts.port)
    path = Path(gettempdir(), f"robustgate-server-{name}.lock")
    return FileLock(path, thread_local=False, is_singleton=True)


def _close_all(connections: list[Connection]) -> None:
    while connections:
        connections.pop().close()


class Client:
    def __init__(self, spec: ServerKeys, task: str) -> None:
        self.spec, self._task = spec, task
        self.is_stateful, self.is_exclusive = bool(spec.stateful), spec.max_batch == 1
        """An exclusive server gets one connection at a time, from all processes of this machine."""
        self.lock = _lock_of(spec.url)
        self._revision = spec.revision
        """The stated one, or else the first that the server named."""
        self.fault: LineFault | None = None
        """The line's failure. Later checks end with it at once, and do not each wait again."""
        self.playing: weakref.WeakSet[Connection] = weakref.WeakSet()
        """The connections of the running episodes."""
        self._spare: list[Connection] = []
        weakref.finalize(self, _close_all, self._spare)

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def max_batch(self) -> int:
        return 1 if self.is_exclusive else self.spec.max_batch or _USUAL_BATCH

    def connect(self, patience: float | None = None) -> Connection:
        """Begin an episode on a new connection, and wait at most `patience` for its greeting."""
        spec = self.spec
        seconds = min(patience or spec.timeout, spec.timeout)
        with ExitStack() as undo:
            if self.is_exclusive:
                undo.enter_context(self.lock.acquire(poll_interval=0.005))
            for pause in (*_PAUSES, None):
                started = time.monotonic()
                try:
                    connection = self._begun(seconds)
                    break
                except LineFault:
                    if pause is None or time.monotonic() - started >= seconds:
                        raise
                    time.sleep(pause)
            # The lock is released last, once the server has seen the connection close.
            undo.push(connection.closing.pop_all())
            connection.closing.push(undo.pop_all())
        connection.timeout = spec.timeout
        return connection

    def _begun(self, seconds: float) -> Connection:
        connection = PROTOCOLS[self.spec.protocol](self.spec.url, self.spec.api_key_env, seconds)
        with ExitStack() as undo:
            undo.callback(connection.close)
            connection.begin(self._task)
            self._require_revision(connection)
            undo.pop_all()
        return connection

    def _require_revision(self, connection: Connection) -> None:
        if "revision" not in connection.metadata:
            return
        served = str(connection.metadata["revision"])
        self._revision = self._revision or served
        if served != self._revision:
            tense = "is" if self.spec.revision else "was at first"
            raise GateError(
                f"`revision` {tense} {quoted(self._revision)}, and the server at {self.spec.url} "
                f"says that it serves {quoted(served)}"
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self.fault:
            raise LineFault(str(self.fault))
        try:
            yield
        except BaseException as error:
            if isinstance(error, LineFault):
                self.fault = LineFault(str(error))
            _close_all(self._spare)  # their replies may still be on the way
            raise

    def open(self, count: int) -> list[Connection]:
        """Begin this many episodes."""
        with self._guarded(), ExitStack() as undo:
            connections = []
            for _ in range(count):
                try:
                    connections.append(undo.enter_context(closing(self.connect())))
                except LineFault as error:
                    if not (held := len(connections) + len(self._spare) + len(self.playing)):
                        raise
                    raise LineFault(
                        f"{error} {held} other connections were open. If the server limits their "
                        "number, set `max_batch` to half of its limit."
                    ) from None
            undo.pop_all()
        return connections

    def exchange(
        self, connections: Sequence[Connection], requests: Sequence[Request]
    ) -> list[np.ndarray]:
        """Send every request before waiting for a reply, so that the server can batch them."""
        with self._guarded():
            for connection, request in zip(connections, requests, strict=True):
                connection.ask(request)
                Controller.calls += 1
            return [connection.answer() for connection in connections]

    def ask_aside(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Return the replies to observations that are no step of any running episode."""
        replies = []
        for first in range(0, len(requests), self.max_batch):
            some = requests[first : first + self.max_batch]
            with self._aside(len(some)) as connections:
                replies += self.exchange(connections, some)
        return replies

    @contextmanager
    def _aside(self, count: int) -> Iterator[list[Connection]]:
        if self.playing and self.is_stateful:
            raise GateError(NO_QUESTIONS.format(what="`temporal: strategic` or `parity`"))
        if self.playing and self.is_exclusive:
            yield list(self.playing)
        elif self.is_stateful or self.is_exclusive:
            with ExitStack() as stack:
                yield [stack.enter_context(closing(fresh)) for fresh in self.open(count)]
        else:
            if not all(connection.is_open for connection in self._spare):  # left idle too long
                _close_all(self._spare)
            self._spare += self.open(count - len(self._spare))
            yield self._spare[:count]
