"""Progress on long runs. Workers leave a line in a file, and the controlling process prints it."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from robustgate.core.output import one_line
from robustgate.core.secrets import hidden

_PERIOD_SECONDS = 15.0


class Reporter:
    def __init__(self, scratch: Path, worker: int) -> None:
        self._file, self._test = scratch / f"progress-{worker}.txt", ""

    def begin(self, test: str) -> None:
        self._test = test
        self.doing("starting")

    def doing(self, activity: str) -> None:
        with suppress(OSError):
            self._file.write_text(one_line(f"{self._test}: {activity}"), encoding="utf-8")

    def end(self) -> None:
        self._file.unlink(missing_ok=True)


class Printer:
    def __init__(self, scratch: Path, descriptor: int, count: Callable[[], str]) -> None:
        """`descriptor` is a copy of the real standard error, which pytest does not capture."""
        self._scratch, self._descriptor, self._count = scratch, descriptor, count
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        started = time.monotonic()
        while not self._stopped.wait(_PERIOD_SECONDS):
            with suppress(OSError):
                files = sorted(self._scratch.glob("progress-*.txt"))
                activities = hidden([file.read_text(encoding="utf-8") for file in files])
                prefix = f"robustgate {time.monotonic() - started:.0f} s, {self._count()}"
                lines = "".join(f"\n{prefix}; {activity}" for activity in activities if activity)
                os.write(self._descriptor, f"{lines} ".encode() if lines else b"")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
