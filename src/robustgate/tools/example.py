"""The tutorials' controllers, which `robustgate example` copies into a project.

In the repository, `examples/` holds links into `fixtures/`. A wheel holds the files themselves.
Python files there end in `.data`, so that nothing takes them for modules of this package.
"""

import os
from pathlib import Path

from robustgate.core.errors import GateError
from robustgate.core.output import write_whole

_SOURCE = Path(__file__).with_name("examples")
EXAMPLES = {
    "quadruped": ("quadruped/*", "quadruped_unpushed/*"),
    "reacher": ("reacher_plain/*", "reacher_robust/*", "world_model.py.data"),
}


def copy_example(name: str, folder: Path) -> dict[Path, bool]:
    """Copy an example's files into the folder, and return whether each had to be written.

    If a file is there with other content, nothing is written, since the parts would not match.
    """
    files = {}
    for pattern in EXAMPLES[name]:
        sources = sorted(filter(Path.is_file, _SOURCE.glob(pattern)))
        if not sources:
            raise GateError(
                f"this installation lacks the example's {pattern}. Install robustgate from a whole "
                "copy of its repository, with fixtures/ and the symbolic links to that folder."
            )
        for source in sources:
            copy = folder / str(source.relative_to(_SOURCE)).removesuffix(".data")
            files[copy] = source.read_bytes()
    new = {path: content for path, content in files.items() if not os.path.lexists(path)}
    for path, content in files.items():
        if path not in new and not (path.is_file() and path.read_bytes() == content):
            raise GateError(
                f"{path} exists and differs from the example's file, so nothing was written. "
                "Move that file, or use an empty folder."
            )
    write_whole(new)
    return {path: path in new for path in files}
