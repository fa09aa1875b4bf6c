"""Splits the gate's tests over CI jobs."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest

from robustgate.checks.base import Requirement
from robustgate.core.errors import GateError
from robustgate.core.project import Project, digest, sha256
from robustgate.core.sources import digest_of, own_code, users_files
from robustgate.formats.base import ChatSpec, VictimSpec
from robustgate.formats.reading import read_victim
from robustgate.plugin.collection import Target, target_of
from robustgate.report.files import software
from robustgate.report.result import Shard, plain


def split(
    text: str, items: Sequence[pytest.Item], project: Project
) -> tuple[Shard, set[pytest.Item]]:
    """This shard, and the gate tests that belong to others."""
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise GateError(f"--robust-shard: expected I/N with I from 1 to N, not '{text}'")
    index, count = int(match[1]), int(match[2])
    targets = {item: target for item in items if (target := target_of(item))}
    if count > len(targets) > 0:
        raise GateError(f"--robust-shard: {len(targets)} gate tests cannot fill {count} shards")
    ordered = sorted(targets, key=lambda item: item.nodeid)  # whatever order a plugin runs them in
    others = {item for place, item in enumerate(ordered) if place % count != index - 1}
    gate = _digest([(x.nodeid, targets[x]) for x in ordered], project)
    return Shard(index, count, gate, dict(project.files)), others


def _digest(tests: list[tuple[str, Target]], project: Project) -> str:
    """Of all that the shards of one gate must agree on and can tell without loading a victim."""
    versions = {
        x: each.partition("+")[0] for x, each in software()["versions"].items() if x != "python"
    }
    described: list[object] = [own_code(), versions]
    for each in {id(t.thresholds): t.thresholds for _, t in tests if t.thresholds}.values():
        described += [_victim(each.victim), each.sampling.model_dump()]
    for name, target in tests:
        described += [name, target.case and _requirement(target.case.requirement)]
        if target.thresholds and target.case and target.case.env:
            described.append(_victim(target.thresholds.victim_of(target.case)))
    text = json.dumps(plain(described))
    return digest(project.relative(text), digest_of(users_files(text)))


def _victim(victim: VictimSpec | ChatSpec) -> list[object]:
    named = (*victim.files().values(), *getattr(victim, "data", ()))
    return [victim.model_dump(), [sha256(path) for path in named if path.exists()]]


def _requirement(requirement: Requirement) -> list[object]:
    """With the baseline, reference or log that it names."""
    described: list[object] = [requirement.model_dump()]
    for path in (value for _, value in requirement if isinstance(value, Path)):
        described.append(sha256(path))
        if path.suffix.lower() in (".yaml", ".yml"):
            with suppress(GateError):  # the check itself reports it
                described.append(_victim(read_victim(path)[0]))
    return described
