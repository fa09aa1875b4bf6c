"""Turns a start or a step that hangs into an error."""

import ctypes
import faulthandler
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Self

from robustgate.core.errors import GateError
from robustgate.core.sources import is_users

_START_SECONDS, _GRACE_SECONDS, _TICK_SECONDS, _STANDARD_ERROR = 15, 5, 0.25, 2
_LOADING_BYTES, _LONGEST_START = 2**16, 20
"""A start that moves this much in a tick is loading, and may take that many times its limit."""


class _Hang(BaseException):
    """No `Exception`, so that a loop which retries a connection cannot swallow it."""


class Watchdog:
    """Until it is first fed it times a start, and from then on each step.

    A start gets a little longer than a step, and its clock rests while the process reads or writes
    data. Of nested watchdogs the innermost counts. They need POSIX and the main thread.
    """

    def __init__(self, seconds: float, what: str) -> None:
        self._seconds, self._what = seconds, what
        self._is_entered, self._fault = False, ""
        self.restart()
        if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
            _watched.append(self)
            if len(_watched) == 1:
                _begin_watch()

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop()
        if isinstance(error, _Hang):
            raise GateError(str(error)) from None

    def restart(self) -> None:
        """Time another start."""
        self._began = self._fed = time.monotonic()
        self._is_starting = True

    def feed(self) -> None:
        if self._fault:  # and the code that hung has swallowed the error
            raise GateError(self._fault)
        self._fed, self._is_starting = time.monotonic(), False

    def stop(self) -> None:
        if self in _watched:
            self._fed = time.monotonic()
            if len(_watched) == 1:
                _watch.close()
            else:
                _watched[-2]._fed = time.monotonic()
            _watched.remove(self)

    @property
    def _limit(self) -> float:
        return self._seconds + (_START_SECONDS if self._is_starting else 0)

    def _seconds_left(self, is_loading: bool = False) -> float:
        now = time.monotonic()
        if is_loading and self._is_starting and now < self._began + _LONGEST_START * self._limit:
            self._fed = now
        return self._fed + self._limit - now

    def _bite(self, frame: FrameType | None) -> None:
        if self._fault or self._seconds_left() > 0:
            return
        lines = [(Path(at.f_code.co_filename), line) for at, line in walk_stack(frame)]
        own = (f" at {file}:{line}" for file, line in lines if file.suffix and is_users(file))
        what = f"starting {self._what}" if self._is_starting else f"one step of {self._what}"
        self._fault = (
            f"{what} took more than {self._limit:g} s, and was stopped{next(own, '')}. If it is "
            "only slow, raise env.step_timeout."
        )
        raise (_Hang if self._is_entered else GateError)(self._fault)


_watched: list[Watchdog] = []
_watch = ExitStack()


def _begin_watch() -> None:
    """A thread keeps the time, so that no signal interrupts code that is only slow."""
    before = signal.signal(signal.SIGVTALRM, _on_signal)
    _watch.callback(signal.signal, signal.SIGVTALRM, before or signal.SIG_DFL)
    can_end = not signal.getitimer(signal.ITIMER_REAL)[0]  # or pytest-timeout does, for one
    if can_end:
        _end_process_on_alarm()
    is_over = threading.Event()
    thread = threading.Thread(target=_keep_time, args=(is_over, can_end), daemon=True)
    thread.start()
    _watch.callback(thread.join)
    _watch.callback(is_over.set)


def _on_signal(_: int, frame: FrameType | None) -> None:
    if _watched:
        _watched[-1]._bite(frame)


def _end_process_on_alarm() -> None:
    """Native code that hangs lets no Python run, so the handler is C's own `_exit`.

    The reports then say that the run did not finish. faulthandler's timer would do the same, but a
    process has only one, and pytest's `faulthandler_timeout` needs it.
    """
    before = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _watch.callback(signal.signal, signal.SIGALRM, before or signal.SIG_DFL)
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGALRM), libc._exit)
    faulthandler.register(signal.SIGALRM, _STANDARD_ERROR, chain=True)
    _watch.callback(faulthandler.unregister, signal.SIGALRM)
    signal.setitimer(signal.ITIMER_REAL, _watched[-1]._limit + _GRACE_SECONDS)
    _watch.callback(signal.setitimer, signal.ITIMER_REAL, 0)


def _keep_time(is_over: threading.Event, can_end: bool) -> None:
    moved = _bytes_moved()
    while True:
        before, moved, watchdog = moved, _bytes_moved(), _watched[-1]
        left = watchdog._seconds_left(is_loading=moved - before > _LOADING_BYTES)
        if can_end:
            # A start may begin, and lock this thread out, before the next tick.
            alarm = (watchdog._seconds + _START_SECONDS if left > 0 else left) + _GRACE_SECONDS
            signal.setitimer(signal.ITIMER_REAL, max(alarm, 1e-3))
        if left <= 0:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
        if is_over.wait(_TICK_SECONDS):
            return


def _bytes_moved() -> int:
    """By this process, where Linux counts them."""
    with suppress(OSError, ValueError):
        return sum(map(int, Path("/proc/self/io").read_text().split()[1::2]))
    return 0
