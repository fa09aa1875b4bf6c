"""Reads a stored `results.json`, and merges those of shards."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from robustgate.core.errors import GateError, shown
from robustgate.envs.traces import Trace, departure
from robustgate.report.files import SCHEMA
from robustgate.report.result import Result, Run, Shard


def read_run(path: Path) -> Run:
    """From the file, or from the reports folder that holds it."""
    path = (path / "results.json" if path.is_dir() else path).absolute()
    try:
        data = json.loads(path.read_bytes())
        if data["schema"] > SCHEMA:
            raise GateError(
                f"{shown(path)} has schema {data['schema']}, and this robustgate reads up to "
                f"{SCHEMA}. Upgrade it."
            )
        known = {field.name for field in fields(Result)}
        for provenance in (check.get("provenance", {}) for check in data["checks"]):
            if "fingerprint" in provenance and "fingerprints" in data:
                provenance["fingerprint"] = data["fingerprints"][provenance["fingerprint"]]
        results = [
            Result(**{k: v for k, v in check.items() if k in known}) for check in data["checks"]
        ]
        shard = Shard(**data["shard"]) if data["shard"] else None
        problems = tuple(data["problems"])
        derived = {*data.get("owed", ()), *Run(tuple(results)).greedy_note}
        notes = tuple(note for note in data.get("notes", ()) if note not in derived)
        provenance = _without_foreign_options(data["provenance"])
        return Run(tuple(results), problems, data["left_out"], provenance, shard, notes)
    except OSError as error:
        raise GateError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise GateError(f"{shown(path)} is not a whole results.json") from None


def _without_foreign_options(provenance: dict[str, Any]) -> dict[str, Any]:
    """A file from an earlier release holds pytest's whole command line."""
    kept = dict(provenance)
    if "shards" in kept:
        kept["shards"] = {name: _without_foreign_options(x) for name, x in kept["shards"].items()}
    words = kept.get("arguments", [])
    if any(word.startswith("-") and not word.startswith("--robust-") for word in words):
        kept["arguments"] = [word for word in words if word.startswith("--robust-")]
    return kept


def merged(runs: Mapping[str, Run], problems: list[str]) -> Run:
    """`runs` are named by where they came from. A fault in the set becomes a problem of the run."""
    problems = [*problems, *_faults(runs)]
    problems += [f"{name}: {problem}" for name, run in runs.items() for problem in run.problems]
    # Every shard repeats the faults of the configuration.
    results = {
        (result.id, result.verdict): result for run in runs.values() for result in run.results
    }
    left_out = max((run.left_out for run in runs.values()), default=0)
    # A merged report is as old as its oldest part, however recently it was merged.
    dates = [str(run.provenance["created"]) for run in runs.values() if "created" in run.provenance]
    shards = {name: run.provenance for name, run in runs.items()}
    provenance = {"created": min(dates, default=None), "shards": shards}
    notes = tuple(dict.fromkeys(note for run in runs.values() for note in run.notes))
    return Run(tuple(results.values()), tuple(problems), left_out, provenance, notes=notes)


def _faults(runs: Mapping[str, Run]) -> list[str]:
    shards = {name: run.shard for name, run in runs.items() if run.shard}
    if len(runs) > 1 and len(shards) < len(runs):
        return [f"{name} is not a finished shard" for name in runs if name not in shards]
    if not shards:
        return []
    first, (count, gate) = next(iter(shards)), next((x.count, x.gate) for x in shards.values())
    faults = [
        f"{name} is a shard of another gate than {first}: their shard counts, tests, thresholds, "
        "checkpoints, code or robustgate versions differ"
        for name, shard in shards.items()
        if (shard.count, shard.gate) != (count, gate)
    ]
    faults = faults or [*_changed_files(shards), *_changed_victims(runs)]
    seen = Counter(shard.index for shard in shards.values())
    for index in range(1, count + 1):
        if seen[index] != 1:
            faults.append(f"shard {index}/{count} is {'repeated' if seen[index] else 'missing'}")
    return faults


def _changed_files(shards: Mapping[str, Shard]) -> Iterator[str]:
    """A file that only some shards have may be the output of another."""
    (first, ours), *others = shards.items()
    for name, theirs in others:
        if changed := [
            x for x, digest in ours.files.items() if theirs.files.get(x, digest) != digest
        ]:
            yield (
                f"{name} ran on another {changed[0]} than {first}. Run all shards on one checkout, "
                "and have git ignore any file that a run writes."
            )


def _changed_victims(runs: Mapping[str, Run]) -> Iterator[str]:
    """By what each shard loaded, and by the episodes that it began with."""
    seen: dict[str, tuple[str, dict[str, Any]]] = {}
    for name, run in runs.items():
        taken = {
            x.subject: x.provenance
            for x in run.results
            if x.source and "fingerprint" in x.provenance
        }
        for victim, provenance in taken.items():
            first, ours = seen.setdefault(victim, (name, theirs := provenance["fingerprint"]))
            canaries = (
                list(map(Trace.from_dict, fingerprint["canary"])) for fingerprint in (theirs, ours)
            )
            how = "its files differ" if ours["files"] != theirs["files"] else departure(*canaries)
            if how:
                yield (
                    f"{name} ran {victim} as another victim or on another task than {first}: "
                    f"{how}. Look for a changed file, environment variable or server."
                )
