"""The GitHub Actions workflow that a new project starts with."""

import base64
import hashlib
import io
import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import gymnasium
from jinja2 import Environment, PackageLoader, StrictUndefined

from robustgate.config.base import is_on_hub
from robustgate.formats.base import VictimSpec
from robustgate.formats.builtin import StableWorldModelSpec

WORKFLOW = Path(".github/workflows/robustness.yml")
_OWN_FOLDER = Path(".github/robustgate")
_SERVE = (_OWN_FOLDER / "serve.sh").as_posix()
_PLAIN = re.compile(r"[\w./:+%~ -]+")
"""Text that means nothing to a shell's single quotes or to GitHub, and holds no password."""


def files(spec: VictimSpec) -> dict[Path, str | bytes]:
    """Return the workflow, and robustgate's wheel if a runner could get this copy no other way."""
    extras, wheel = _extras(spec), dict[Path, str | bytes]()
    brackets = f"[{','.join(extras)}]" if extras else ""
    source = _reachable_source()
    if source is None:
        path = _OWN_FOLDER / f"robustgate-{metadata.version('robustgate')}-py3-none-any.whl"
        source = f"./{path.as_posix()}"
        if not WORKFLOW.exists():
            wheel[path] = _own_wheel()
    python = max(sys.version_info[:2], (3, 12) if "lerobot" in extras else (3, 11))
    templates = Environment(
        *("<%", "%>", "<<", ">>"),  # GitHub's expressions have Jinja's usual braces
        loader=PackageLoader("robustgate.tools.scaffold", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    host, port = _local_server(spec) or (None, None)
    text = templates.get_template("workflow.yml.jinja").render(
        python=".".join(map(str, python)),
        renders=spec.env.pixels or {"mujoco", "dmc", "metaworld"} & set(extras),  # videos too
        requirement=f"robustgate{brackets} @ {source}" if "://" in source else source + brackets,
        host=host,
        port=port,
        serve=_SERVE,
        secret=getattr(spec, "api_key_env", None),
    )
    return {WORKFLOW: text, **wheel}


def remarks(spec: VictimSpec) -> list[str]:
    """Return what the team must do before the workflow can run this victim."""
    steps = []
    with suppress(OSError):
        kept = WORKFLOW.read_text("utf-8", "replace")
        installed = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\[(.*?)\]", kept))))
        if lacking := [extra for extra in _extras(spec) if extra not in installed]:
            steps.append(f"have {WORKFLOW} install robustgate's extras [{','.join(lacking)}]")
    if (server := _local_server(spec)) and not Path(_SERVE).exists():
        steps.append(f"write {_SERVE}, which must serve the policy on port {server[1]}")
    if secret := getattr(spec, "api_key_env", None):
        steps.append(f"add the repository secret {secret}")
    return [f"for CI: {step}" for step in steps]


def _local_server(spec: VictimSpec) -> tuple[str, int] | None:
    """Return the host and port of a policy server that the runner itself must start."""
    address = urlsplit(getattr(spec, "url", ""))
    if not re.fullmatch(r"localhost|127[\d.]+|0\.0\.0\.0|::1", address.hostname or ""):
        return None
    return str(address.hostname), address.port or (443 if address.scheme == "wss" else 80)


def _extras(spec: VictimSpec) -> list[str]:
    registered = gymnasium.registry.get(spec.env.id.rpartition(":")[2])
    hints = f"{spec.env.suite} {registered.entry_point if registered else ''}"
    simulators = ("box2d", "mujoco", "highway", "envpool", "dmc", "metaworld", "pusht")
    needed = {extra: extra in hints for extra in simulators}
    needed["mujoco"] |= spec.env.suite == "robot"
    needed["box2d"] |= bool(spec.env.pixels) and "classic_control" in hints  # for its pygame
    needed |= {extra: spec.format == extra for extra in ("onnx", "lerobot", "server")}
    needed["stable-worldmodel"] = isinstance(spec, StableWorldModelSpec)
    needed["hub"] = any(isinstance(value, Path) and is_on_hub(value) for _, value in spec)
    return [extra for extra, is_needed in needed.items() if is_needed]


def _reachable_source() -> str | None:
    """Return where this copy came from, if that is an open address or is in the team's repository.

    The bare name is never an answer, since anybody may publish a package under it.
    """
    origin = json.loads(metadata.distribution("robustgate").read_text("direct_url.json") or "{}")
    url, folder = origin.get("url", ""), origin.get("subdirectory")
    if url.startswith("https://") and _PLAIN.fullmatch(f"{url}{folder or ''}"):
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        return f"{url}#subdirectory={folder}" if folder else url
    if url.startswith("file:") and "vcs_info" not in origin:
        with suppress(ValueError, OSError, subprocess.CalledProcessError):
            path = Path(url2pathname(urlsplit(url).path), folder or "").resolve()
            path = path.relative_to(Path.cwd().resolve())
            tracked = path / "pyproject.toml" if path.is_dir() else path
            command = ["git", "ls-files", "--error-unmatch", "--", str(tracked)]
            subprocess.run(command, check=True, capture_output=True)
            if _PLAIN.fullmatch(path.as_posix()):
                return f"./{path.as_posix()}"
    return None


def _own_wheel() -> bytes:
    """Pack the running copy, whose wheel or source folder may be gone. CI needs no examples."""
    distribution, package = metadata.distribution("robustgate"), Path(__file__).parents[2]
    info = f"robustgate-{distribution.version}.dist-info"
    contents = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("[!.]*"))
        if path.is_file() and not {"__pycache__", "examples"} & {*path.relative_to(package).parts}
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := distribution.read_text(name):
            contents[f"{info}/{name}"] = text.encode()
    contents[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: robustgate\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = ""
    for name, content in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(content)}\n"
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with ZipFile(packed := io.BytesIO(), "w") as wheel:
        for name, content in contents.items():
            wheel.writestr(ZipInfo(name), content, ZIP_DEFLATED)
    return packed.getvalue()
