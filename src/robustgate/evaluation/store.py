"""Where finished measurements wait for the next check, or the next run, that needs them."""

import hashlib
import json
import os
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

MOST_CACHE_BYTES = 2**30
_ABANDONED_SECONDS = 7 * 24 * 3600
_PREFIX, _KINDS = "robustgate-", (".json", ".draft", ".lock")


class Store(Protocol):
    origins: dict[str, bool]
    """For each key fetched since this was last cleared, whether an earlier run measured it."""
    run: str
    scope: str
    """Part of the key of what may rest on unknown inputs: the run, or one test in it."""

    def __contains__(self, key: str) -> bool: ...

    def fetch(self, key: str, measure: Callable[[], Any], *, wait: bool = True) -> Any:
        """The plain data for `key`, measured now if nobody has.

        Without `wait`, None if another process is measuring it.
        """


class MemoryStore:
    run = scope = ""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self.origins: dict[str, bool] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def fetch(self, key: str, measure: Callable[[], Any], *, wait: bool = True) -> Any:
        if key not in self._entries:
            self._entries[key] = measure()
        return self._entries[key]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class FolderStore:
    """Shared between processes. A lock dies with its holder, and a write is all or nothing."""

    def __init__(self, folder: Path, run: str | None = None) -> None:
        """`run` is the same for the workers of one run."""
        self._folder, self._unsaved = folder, MemoryStore()
        self.run = self.scope = run or uuid.uuid4().hex
        self.origins: dict[str, bool] = {}
        self._has_warned = False

    def _path(self, key: str) -> Path:
        return self._folder / f"{_PREFIX}{_digest(key)}.json"

    def __contains__(self, key: str) -> bool:
        return key in self._unsaved or self._read(key) is not None

    def _read(self, key: str) -> dict[str, Any] | None:
        """None for an entry that is missing, damaged or another key's."""
        with suppress(OSError, ValueError):
            checksum, _, body = self._path(key).read_text(encoding="ascii").partition("\n")
            if checksum == _digest(key + body):
                with suppress(OSError):
                    os.utime(self._path(key))  # pruning goes by last use
                return json.loads(body)
        return None

    def fetch(self, key: str, measure: Callable[[], Any], *, wait: bool = True) -> Any:
        entry = self._read(key)
        if entry is None and key not in self._unsaved:
            lock = FileLock(self._path(key).with_suffix(".lock"))
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=-1 if wait else 0)
            except Timeout:
                return None
            except OSError as error:
                self._warn(error)
            try:
                entry = self._read(key) or self._write(key, measure())
            finally:
                lock.release()
        entry = entry or self._unsaved.fetch(key, measure)
        self.origins[key] = entry["run"] != self.run
        return entry["data"]

    def _write(self, key: str, data: object) -> dict[str, object]:
        body = json.dumps({"run": self.run, "data": data})
        entry, draft = json.loads(body), self._path(key).with_suffix(f".{os.getpid()}.draft")
        try:
            draft.write_text(f"{_digest(key + body)}\n{body}", encoding="ascii")
            draft.replace(self._path(key))
        except OSError as error:
            self._warn(error)
            self._unsaved.fetch(key, lambda: entry)
            with suppress(OSError):
                draft.unlink()
        return entry

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            with suppress(UserWarning):  # a project that makes warnings errors still gets verdicts
                warnings.warn(
                    f"robustgate cannot store episodes in {self._folder}: {error}", stacklevel=1
                )


def prune(folder: Path, most_bytes: int = MOST_CACHE_BYTES) -> int:
    """Remove the entries that were used longest ago, and return the bytes that this freed."""
    files = []
    for path in folder.glob(_PREFIX + "[0-9a-f]" * 64 + ".*"):
        with suppress(OSError):
            files += [(path, path.stat())] if path.suffix in _KINDS else []
    kept = freed = 0
    for path, status in sorted(files, key=lambda each: -each[1].st_mtime):
        kept += status.st_size
        is_abandoned = not most_bytes or time.time() - status.st_mtime > _ABANDONED_SECONDS
        if kept > most_bytes if path.suffix == ".json" else is_abandoned:
            with suppress(OSError):
                path.unlink()
                freed += status.st_size
    return freed


def cache_folder(project: Path) -> Path:
    return Path(os.environ.get("ROBUSTGATE_CACHE") or project / ".robustgate_cache")


def open_cache(project: Path, run: str) -> FolderStore:
    folder = cache_folder(project)
    with suppress(OSError):  # the store warns when it first cannot write
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / ".gitignore").write_text("*\n")
    prune(folder)
    return FolderStore(folder, run)
