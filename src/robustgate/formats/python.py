"""Format `python`: the team's factory returns a victim or a plain `torch.nn.Module`.

Decoys prove that the factory builds its victim from the checkpoint that it is given.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pydantic import Field

from robustgate.config.base import ImportPath
from robustgate.core.errors import GateError, blame, shown
from robustgate.core.imports import import_object, listening
from robustgate.core.project import sha256
from robustgate.formats.base import VictimSpec
from robustgate.formats.candidates import counterpart
from robustgate.formats.keys import ModuleSpec

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment

Behaviour = Callable[[Path], str]
"""A digest of the victim that the factory makes of a checkpoint. It raises if there is none."""


def behaviour_on_decoy(checkpoint: Path, behaviour: Behaviour) -> str | None:
    """On junk under the checkpoint's name, among its neighbours. None if the factory notices."""
    with TemporaryDirectory(prefix="robustgate-") as folder:
        with suppress(OSError):  # without links, the factory has no neighbour to read instead
            for neighbour in set(checkpoint.parent.iterdir()) - {checkpoint}:
                Path(folder, neighbour.name).symlink_to(neighbour)
        decoy = Path(folder, checkpoint.name)
        decoy.mkdir() if checkpoint.is_dir() else decoy.write_bytes(b"\0\xffnot a checkpoint")
        with suppress(GateError):
            return behaviour(decoy)
    return None


def behaviour_on_other(checkpoint: Path, other: Path | None, behaviour: Behaviour) -> str | None:
    with suppress(GateError, OSError):
        if other and sha256(other) != sha256(checkpoint):
            return behaviour(other)
    return None


@contextmanager
def reading_own_run(spec: VictimSpec, factory: str) -> Iterator[None]:
    """Refuses a factory that opens a file of the replaced run where the candidate has its own."""
    released, candidate = spec.replaces.checkpoint if spec.replaces else None, spec.checkpoint
    if released is None or candidate is None or released == candidate:
        yield
        return
    opened: set[Path] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not (isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY):
            opened.add(Path(os.fsdecode(arguments[0])).resolve())

    with listening(note):
        yield
    old = released if released.is_dir() else released.parent
    for file in sorted(opened):
        if not (file.is_relative_to(old) and file.is_file()) or file.suffix in (".py", ".pyc"):
            continue
        own = counterpart(file, released, candidate)
        # One config may overlay another. A checkpoint that is not read at all, the decoy shows.
        is_mixed = own in opened if file == released else own not in opened
        if is_mixed and own.is_file() and sha256(own) != sha256(file):
            raise GateError(
                f"the factory {factory} reads {shown(file)}, and the candidate has its own "
                f"{shown(own)}. Have it find that file beside the checkpoint that it is given."
            )


def partly_random(factory: str, checkpoint: Path) -> GateError:
    return GateError(
        f"the factory {factory} makes another victim of {shown(checkpoint)} under another random "
        "seed, so some weights stay as they were initialised. Have it load all of them, strictly."
    )


def ignored(factory: str, checkpoint: Path) -> GateError:
    return GateError(
        f"the factory {factory} ignores its checkpoint: given junk in place of "
        f"{shown(checkpoint)}, it returns the same victim. Have it load the path that it is "
        "given, or remove `checkpoint:` and name what it reads under `data:`."
    )


def unchanged(factory: str, candidate: Path, released: Path) -> GateError:
    return GateError(
        f"the factory {factory} makes the same victim of the candidate {shown(candidate)} as of "
        f"{shown(released)}, although the files differ. Have it load all weights, strictly, from "
        "the path that it is given. If the weights really are the same, gate without a candidate."
    )


class PythonSpec(ModuleSpec):
    factory: ImportPath
    kwargs: dict[str, Any] = Field(default_factory=dict)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.module_setup import as_victim

        factory = import_object(self.factory)
        arguments = [] if self.checkpoint is None else [self.checkpoint]
        with reading_own_run(self, self.factory), blame(f"the factory {self.factory} failed"):
            made = factory(*arguments, **self.kwargs)
        return as_victim(made, self, environment, f"the factory {self.factory} returned", {})
