"""How long the rest of some work will take."""

import time


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Stage(str):
    """An announcement that a stage of an attacker's training begins."""


class Pace:
    def __init__(self, total: float) -> None:
        self._left, self._timed, self._seconds = total, 0.0, 0.0
        self._since = time.monotonic()

    def __bool__(self) -> bool:
        """Whether work is left."""
        return self._left > 0

    def advance(self, amount: float, *, is_typical: bool = True) -> None:
        """Work that came from the cache, or is much cheaper than the rest, is not typical."""
        now, self._left = time.monotonic(), self._left - amount
        if is_typical:
            self._timed, self._seconds = self._timed + amount, self._seconds + now - self._since
        self._since = now

    def time_left(self, until: str) -> str:
        """To follow an announcement. Nothing before some work has been timed."""
        if not self._timed or self._left <= 0:
            return ""
        return f"; about {duration(self._seconds / self._timed * self._left)} until {until}"
