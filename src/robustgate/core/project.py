"""The team's checkout: the code that ran before the gate, and the files that shards compare."""

import hashlib
import json
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from robustgate.core.sources import already_run, files_behind

_PROSE_AND_OUTPUT = {".md", ".rst", ".log", ".pyc", ".gif", ".mp4", ".html"}
_NEVER_READ = {"docs", "__pycache__", "node_modules"}
_SIGNS_OF_A_TOOLS_FOLDER = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_REPORTS = ("results.json", "junit.xml", "summary.md")
_REPORT_TAGS = (b"<testsuite", b"<coverage")
_LARGE_FILE, _END = 2**24, 2**20


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def sha256(path: Path) -> str:
    """Return the digest of a file, or of all that a folder holds."""
    if path.is_dir():
        inside = sorted(each for each in path.iterdir() if each.name != "__pycache__")
        listing = [f"{each.name} {sha256(each)}" for each in inside]
        return hashlib.sha256("\n".join(listing).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _content(name: str, *_version: int) -> str:
    return sha256(Path(name))


def content_digest(path: str | Path) -> str:
    """A file is read again only once it has changed."""
    status = os.stat(path)
    return _content(os.fspath(path), status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@dataclass(frozen=True)
class Project:
    root: Path = field(default_factory=Path.cwd)
    setup_code: frozenset[Path] = frozenset()
    """The team's modules that ran before any victim was loaded, such as a conftest.py."""
    left_out: frozenset[Path] = frozenset()

    @classmethod
    def at(cls, root: Path, leave_out: Iterable[Path] = ()) -> "Project":
        left_out = frozenset(path.resolve() for path in leave_out)
        return cls(root.resolve(), frozenset(files_behind(already_run())), left_out)

    @cached_property
    def files(self) -> Mapping[str, str]:
        """A digest of each that git does not ignore, less reports, docs and those left out."""
        root, skipped = self.root, self.left_out

        @cache
        def counts(folder: Path) -> bool:
            return folder == root or (
                folder not in skipped and counts(folder.parent) and not _holds_no_input(folder)
            )

        files = {}
        for path in sorted(_listed_by_git(root) or _walked(root, counts)):
            if path not in skipped and counts(path.parent):
                with suppress(OSError):  # deleted, or unreadable to the team's code as well
                    if _may_be_input(path):
                        files[path.relative_to(root).as_posix()] = _glance(path)[:16]
        return files

    def relative(self, text: str) -> str:
        """With its paths from the root, so that a checkout elsewhere gives the same text."""
        return text.replace(json.dumps(os.path.join(self.root, ""))[1:-1], "")


def _listed_by_git(root: Path) -> list[Path]:
    """Empty outside a repository, and in a folder that it ignores."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        output = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    paths = [root / os.fsdecode(name) for name in output.split(b"\0") if name]
    # A submodule, or a repository inside this one, is listed as its folder.
    nested = [each for each in paths if (each / ".git").exists() and not each.is_symlink()]
    return paths + [path for folder in nested for path in _listed_by_git(folder)]


def _walked(root: Path, counts: Callable[[Path], bool]) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if counts(Path(folder, name))]
        yield from (Path(folder, name) for name in names)


def _holds_no_input(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.exists(folder / name)

    is_named_so = folder.name in _NEVER_READ or folder.name.startswith(".")
    return is_named_so or any(map(has, _SIGNS_OF_A_TOOLS_FOLDER)) or all(map(has, _REPORTS))


def _may_be_input(path: Path) -> bool:
    is_hidden = path.name.startswith(".") and not path.name.startswith(".env")
    if is_hidden or path.suffix.lower() in _PROSE_AND_OUTPUT or not path.is_file():
        return False
    if path.suffix.lower() != ".xml":
        return True
    with path.open("rb") as file:
        head = file.read(200)
    return not any(tag in head for tag in _REPORT_TAGS)


def _glance(path: Path) -> str:
    """Of a large file only the size and both ends, or a folder of old runs would take minutes."""
    size = path.stat().st_size
    if size <= _LARGE_FILE:
        return content_digest(path)
    with path.open("rb") as file:
        head = file.read(_END)
        file.seek(-_END, os.SEEK_END)
        return hashlib.sha256(head + file.read() + str(size).encode()).hexdigest()
