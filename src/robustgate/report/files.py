"""Writes the reports folder."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import JsonValue

from robustgate.core.errors import GateError
from robustgate.core.output import CannotWrite, is_ours, require_ours, withdraw, write_whole
from robustgate.report.ci import junit_document, markdown_document, with_verdict
from robustgate.report.failures import FAILURES_FILE, failures_document
from robustgate.report.html import html_document
from robustgate.report.result import Result, Run, Shard, plain, replay_path

SCHEMA = 1

_PACKAGES = (
    *("robustgate", "torch", "numpy", "scipy", "gymnasium", "pytest"),
    *("box2d", "mujoco", "dm_control", "metaworld", "envpool"),
)


@dataclass(frozen=True, kw_only=True)
class ResultsFile:
    """robustgate's `results.json`. Later releases add keys and remove none."""

    schema: int
    verdict: str
    partial: bool = False
    left_out: int
    shard: Shard | None
    problems: tuple[str, ...]
    notes: tuple[str, ...] = ()
    owed: tuple[str, ...] = ()
    provenance: dict[str, JsonValue]
    checks: list[Result]
    fingerprints: dict[str, JsonValue] = field(default_factory=dict)


def software() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"created": created, "platform": platform.platform(), "versions": versions}


def results_document(run: Run) -> str:
    checks, fingerprints = [Result(**result.to_dict()) for result in run.results], {}
    for provenance in (check.provenance for check in checks):
        if "fingerprint" in provenance:  # bulky, and the same for all results of a victim
            text = json.dumps(provenance["fingerprint"], sort_keys=True)
            digest = hashlib.sha256(text.encode()).hexdigest()
            fingerprints[digest], provenance["fingerprint"] = provenance["fingerprint"], digest
    document = ResultsFile(
        schema=SCHEMA,
        verdict=run.verdict,
        partial=run.is_partial,
        left_out=run.left_out,
        shard=run.shard,
        problems=run.problems,
        notes=(*run.notes, *run.greedy_note),
        owed=run.owed,
        provenance=run.provenance,
        checks=checks,
        fingerprints=fingerprints,
    )
    data = asdict(document) | {"checks": [check.to_dict() for check in checks]}
    return json.dumps(plain(data), indent=1, allow_nan=False) + "\n"


def _renderers(folder: Path) -> dict[Path, Callable[[Run], str]]:
    return {
        folder / "junit.xml": junit_document,
        folder / "summary.md": markdown_document,
        folder / "index.html": partial(html_document, folder=folder),
        folder / FAILURES_FILE: failures_document,
        folder / "results.json": results_document,
    }


_UNFINISHED = Run(problems=("the run started and did not finish",))
_REPLAYS = (".gif", ".webm")
LOCK_FILE = ".robustgate.lock"


def write_reports(run: Run, folder: Path, granted: Collection[Path] = ()) -> None:
    run = run.without_secrets()
    reports = {path: render(run) for path, render in _renderers(folder).items()}
    write_whole(reports, granted=granted)


def add_to_job_summary(run: Run) -> None:
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), Path(summary).open("a", encoding="utf-8") as file:
            file.write(f"\n{markdown_document(run.without_secrets())}")


class ReportsFolder:
    """Belongs to one run at a time, and is red from when that starts until it has a verdict."""

    def __init__(
        self, folder: Path, pytests_junit: Path | None = None, option: str = "--out"
    ) -> None:
        """`option` is how the user names another folder."""
        self._folder, self._lock = folder, FileLock(folder / LOCK_FILE, timeout=0)
        self._cure = f"name another folder with {option}"
        self._renderers = _renderers(folder)
        self._pytests_junit, self._granted = pytests_junit, list[Path]()
        if pytests_junit:  # the user has told pytest to replace this file
            if pytests_junit.resolve() == (folder / "junit.xml").resolve():
                self._pytests_junit, pytests_junit = None, folder / "junit.xml"
            self._renderers[pytests_junit], self._granted = junit_document, [pytests_junit]

    def claim(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._remove_replays()
            require_ours(sorted(self._renderers.keys() - self._granted), self._cure)
            self._turn_red(_UNFINISHED)  # which may also make room on a full disk
            write_reports(_UNFINISHED, self._folder, self._granted)
        except Timeout:
            raise GateError(
                f"another run is writing its reports to {self._folder}. Wait for it, or give each "
                "run a folder of its own."
            ) from None
        except (OSError, GateError) as error:
            refused = self._give_up(Run(), error)
            add_to_job_summary(refused)
            self.release()
            raise GateError(" ".join(refused.problems)) from None

    def release(self) -> None:
        with suppress(OSError):
            self._lock.release()

    def publish(self, run: Run) -> Run:
        """Return the run as it then stands: red, if its reports could not be written."""
        try:
            write_reports(run, self._folder, self._granted)
        except GateError as error:
            run = self._give_up(run, error)
        return run.without_secrets()

    def amend_pytests_junit(self, run: Run) -> None:
        if (path := self._pytests_junit) and path.is_file():
            try:
                text = with_verdict(path.read_text("utf-8"), run)
            except (OSError, SyntaxError):
                text = junit_document(run)
            _replace_by_any_means(path, [text, junit_document(run)])

    def _give_up(self, run: Run, error: Exception) -> Run:
        cause = error.args[0] if isinstance(error, CannotWrite) else error
        problem = f"cannot write the reports: {cause}"
        if not problem.endswith("."):
            problem += f". Make room or allow writing there, or {self._cure}."
        run = replace(run, problems=(*run.problems, problem))
        if stale := self._turn_red(run, Run(problems=(problem,))):
            warning = f"Left from an earlier run, and no verdict on this one: {', '.join(stale)}."
            run = replace(run, problems=(*run.problems, warning))
        return run

    def _turn_red(self, *runs: Run) -> list[str]:
        """Put the first of the runs that fits in each report, and name those that stay."""
        runs, stale = tuple(run.without_secrets() for run in runs), []
        for path, render in self._renderers.items():
            is_free = path in self._granted or is_ours(path) or not os.path.lexists(path)
            if is_free and not _replace_by_any_means(path, [render(run) for run in runs]):
                stale.append(str(path))
        return stale

    def _remove_replays(self) -> None:
        """Remove the pictures that `robustgate replay` drew of earlier runs, and no others."""
        replays = {path for end in _REPLAYS for path in self._folder.glob(f"test_*{end}")}
        with suppress(OSError, ValueError, KeyError, TypeError):
            checks = json.loads((self._folder / "results.json").read_bytes())["checks"]
            replays |= {replay_path(self._folder, x["id"], end) for x in checks for end in _REPLAYS}
        withdraw(path for path in replays if path.is_file() and path.stat().st_size)


def _replace_by_any_means(path: Path, texts: list[str]) -> bool:
    """Put the first text that fits in the file, or else nothing. Tell whether the old one is gone.

    A full disk still lets a file go, and a read-only folder may let one be rewritten in place.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/null
        return True
    with suppress(OSError):
        path.unlink()
    for text in texts:
        with suppress(GateError):
            write_whole({path: text}, granted=[path])
            return True
    if not os.path.exists(path):
        return True
    for text in (*texts, ""):
        with suppress(OSError):
            path.write_text(text, encoding="utf-8")
            return True
    return False
