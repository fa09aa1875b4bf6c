"""How our output leaves the process: files that are whole and replace only ours, and safe lines."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from robustgate.core.errors import GateError

MAKER = "robustgate"
"""For the metadata of a picture or a video, by which `is_ours` knows it."""
OWED = "still owed: "
"""Leads a note that asks for more testing. A report with one does not say "May ship"."""

# A file is known by how it begins, so this holds wherever it was copied and whichever release wrote
# it. A mark on its folder would not: a team may later put a file of its own under the same name.
_BEGINNINGS = (
    rb'\{\s*"schema":\s*\d+,\s*"verdict":\s*"\w+",\s*"partial":\s*\w+,\s*"left_out"',
    rb'<testsuites name="robustgate"',
    rb"## robustgate verdict: \w+ \(",
    rb"<!-- robustgate history -->",
    rb"\s*<!doctype html>.{0,400}<title>robustgate: \w+</title>",
    rb"victim,attack,objective,temporal,defense,attacker,budget,",
    rb'\[\s*\{"victim": [^\n]*"temporal": [^\n]*"attacker": ',
    rb'\{"id": "[^\n]*", "victim": "[^\n]*", "seed": \d+, "threat": \{',
    rb"checkpoint,step,place,verdict,margin,narrowest,",
    rb'\[\s*\{"checkpoint": [^\n]*"place": [^\n]*"narrowest": ',
    rb"\[\s*\]\s*\Z|\Z",  # a table without rows, or nothing at all to lose
    rb"(\x89PNG|\x1aE\xdf\xa3).{0,600}" + MAKER.encode(),
    rb"GIF89a\x40\x02\xd0\x00",  # a replay's 576 by 208 pixels
    # The first releases' plots have no maker. They have 110 dpi, and one of four widths.
    rb"\x89PNG.{14}(\x03[\x43\x44]|\x04\x15|\x05[\x11\x12]|\x06[\xdf\xe0])"
    rb".{0,40}Matplotlib.{0,80}pHYs\0\0\x10\xeb",
)
_OURS = re.compile(b"|".join(_BEGINNINGS), re.S)
_SEAL = re.compile(rb"<!-- robustgate wrote this: (\w+) -->")
_LINE_BREAK = re.compile(r"(?<!\s)\s*[\n\r\x85\u2028\u2029]\s*")
_NOT_TEXT = re.compile(
    "[^\t\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]"
    "|[\u202a-\u202e\u2066-\u2069]"  # these reverse the text that follows
)
_CI_COMMAND = re.compile(r"(^\s*:(?=:)|#(?=#(?:vso)?\[))")


def one_line(text: str) -> str:
    """Return text that cannot start another line, steer a terminal, or be a command to a CI runner.

    Control characters and lone surrogates go too, since XML and UTF-8 cannot hold them.
    """
    return _CI_COMMAND.sub(r"\1 ", _NOT_TEXT.sub("\ufffd", _LINE_BREAK.sub(" ", text)))


def as_lines(text: str) -> str:
    """Return text whose line breaks are ours, with each line made safe."""
    return "\n".join(map(one_line, text.split("\n")))


def sealed(markdown: str) -> str:
    """Add a digest of the text, so that the file is no longer ours once somebody writes in it."""
    return f"{markdown}\n<!-- robustgate wrote this: {_digest(markdown.encode())} -->\n"


def _digest(text: bytes) -> str:
    """Without white space, which git and editors change by themselves."""
    return hashlib.sha256(b"".join(text.split())).hexdigest()[:16]


def is_ours(path: Path) -> bool:
    """Tell whether robustgate wrote the file that is at this path."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if not _OURS.match(beginning := file.read(4096)):
                    return False
                content = beginning + file.read() if path.suffix == ".md" else b""
            seals = list(_SEAL.finditer(content))
            return not seals or seals[-1][1].decode() == _digest(content.replace(seals[-1][0], b""))
    return False


def require_ours(paths: Iterable[Path], cure: str = "name another place with --out") -> None:
    """Refuse to go on if writing to these paths would replace something that is not ours."""
    if theirs := [str(path) for path in paths if os.path.lexists(path) and not is_ours(path)]:
        them = "them" if len(theirs) > 1 else "it"
        raise GateError(
            f"will not overwrite {' and '.join(theirs)}, since robustgate did not write {them}. "
            f"Move {them}, or {cure}."
        )


class CannotWrite(GateError):
    """Its argument is the path, with the reason."""

    def __str__(self) -> str:
        return f"cannot write {self.args[0]}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if the block ends well."""
    draft = path.with_name(f".robustgate-{os.urandom(6).hex()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise CannotWrite(f"{path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(files: Mapping[Path, str | bytes], *, granted: Collection[Path] = ()) -> None:
    """Write all the files whole, or none. Only those `granted` may replace what is not ours."""
    require_ours(path for path in files if path not in granted)
    with ExitStack() as drafts:
        for path, content in reversed(list(files.items())):  # they are put in place last to first
            draft = drafts.enter_context(replacing(path))
            draft.write_bytes(content.encode() if isinstance(content, str) else content)


def withdraw(paths: Iterable[Path]) -> None:
    """Remove those of the files that are ours, so that none is taken for the result of this run."""
    for path in filter(is_ours, paths):
        try:
            path.unlink()
        except OSError as error:
            raise GateError(f"cannot remove {path}, which is out of date: {error}") from None
