"""`failures.jsonl`: a line for each failed episode."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustgate.core.errors import shown
from robustgate.core.secrets import hidden
from robustgate.report.result import Result, Run

FAILURES_FILE = "failures.jsonl"
_OPENING = dict.fromkeys(("id", "victim", "seed", "threat"))
"""The first keys of a line, by which `is_ours` knows the file."""
_SETTINGS = ("task", "threat", "defense", "env")


def _relative(value: object) -> object:
    if isinstance(value, dict):
        return {_relative(key): _relative(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_relative, value))
    return os.path.relpath(value) if isinstance(value, str) and os.path.isabs(value) else value


def for_others(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row whose settings have no secret and no absolute path. The rest is numbers."""
    return row | hidden({key: _relative(row[key]) for key in _SETTINGS if key in row})


def failures_document(run: Run) -> str:
    """By id, since the order of the results depends on how a run was split."""
    return "".join(
        json.dumps(_OPENING | {"id": result.id, "victim": result.victim} | row) + "\n"
        for result in sorted(run.results, key=lambda result: result.id)
        for row in result.failures
    )


def with_failures(run: Run, path: Path) -> Run:
    """Add the rows that lie beside a stored run's `results.json`. No verdict rests on them."""
    path, rows = (path if path.is_dir() else path.parent) / FAILURES_FILE, defaultdict(list)
    with suppress(OSError, ValueError, LookupError, TypeError):
        for row in map(json.loads, path.read_bytes().splitlines()):
            del row["victim"]
            rows[row.pop("id")].append(row)
    if any(len(rows[x.id]) != x.provenance.get("failures", 0) for x in run.results):
        note = f"{shown(path)} is missing, damaged or another run's, so its rows were left out."
        return replace(run, notes=(*run.notes, note))
    results = (replace(result, failures=rows[result.id]) for result in run.results)
    return replace(run, results=tuple(results))


def has_failure_to_show(result: Result) -> bool:
    """Tell whether it failed, or saw an episode fail and could not rule that out as rare enough."""
    return result.verdict == "fail" or (result.verdict == "inconclusive" and bool(result.failures))
