"""Decides which thresholds files face each `--robust-checkpoint`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from robustgate.api.thresholds import Thresholds
from robustgate.config.base import path_from
from robustgate.core.errors import GateError, located, shown, unknown
from robustgate.plugin.options import Options


def read_candidates(options: Options, names: set[str]) -> dict[str, Path]:
    candidates: dict[str, Path] = {}
    for text in options.checkpoints:
        name, _, written = text.partition("=")
        if not written:
            raise GateError(f"expected NAME=PATH, not '{text}'")
        if name not in names:
            raise GateError(unknown("victim", name, names))
        path = path_from(options.checkpoints_folder, written)
        if candidates.setdefault(name, path) != path:
            raise GateError(f"{name} is given two candidates")
    return candidates


def with_candidates(
    loaded: Sequence[Thresholds], candidates: Mapping[str, Path]
) -> tuple[list[Thresholds], list[str]]:
    """The thresholds with their candidates in place, and notes on who faces which."""
    named = [each for each in loaded if each.name in candidates]
    faced = {each.name: _candidate_of(each, named, candidates) for each in loaded}
    notes = []
    for path in dict.fromkeys(faced.values()) if candidates else ():
        names = ", ".join(name for name, each in faced.items() if each == path)
        what = (
            f"the candidate {shown(path)}" if path else "the checkpoint of its YAML, no candidate"
        )
        notes.append(f"{names}: judged on {what}")
    return [x.with_checkpoint(path) if (path := faced[x.name]) else x for x in loaded], notes


def for_own_gate(
    thresholds: Thresholds,
    name: str | None,
    loaded: Sequence[Thresholds],
    candidates: Mapping[str, Path],
) -> Thresholds:
    """Give its candidate to the victim of a `Gate` that a test built, or to the one it names."""
    by_name = {file.name: file for file in loaded}
    if name is not None and name not in by_name:
        raise GateError(f"candidate: {unknown('victim', name, by_name)}")
    named = [file for file in loaded if file.name in candidates]
    if path := _candidate_of(by_name[name] if name else thresholds, named, candidates):
        return thresholds.with_checkpoint(path)
    weights = _weights(thresholds)
    is_known = any(file.victim_source == thresholds.victim_source for file in loaded)
    if name or is_known or (weights and weights in {*map(_weights, loaded), *candidates.values()}):
        return thresholds
    first = next(iter(candidates))
    problem = (
        f"cannot tell whether the candidate for {first} is meant for this Gate, whose victim no "
        f'thresholds file has. If it is, write `Gate(..., candidate="{first}")`. For a reference '
        "that keeps its checkpoint, write `Gate(..., candidate=False)`."
    )
    raise GateError(located(thresholds.victim_source, problem))


def _candidate_of(
    thresholds: Thresholds, named: Sequence[Thresholds], candidates: Mapping[str, Path]
) -> Path | None:
    """That of its victim file. Failing that, that of a victim with the same checkpoint."""
    weights = _weights(thresholds)
    same_victim = [each for each in named if each.victim_source == thresholds.victim_source]
    twins = [each for each in named if weights and _weights(each) == weights]
    paths = {candidates[each.name] for each in same_victim or twins}
    if len(paths) > 1:
        names = " and ".join(each.name for each in same_victim or twins)
        shared, cure = (
            (f"the victim {thresholds.victim_source}", "Give one, and all its files face it")
            if same_victim
            else (f"their checkpoint with {thresholds.name}", "Name a candidate for that too")
        )
        raise GateError(f"{names} share {shared}, and are given different candidates. {cure}.")
    return paths.pop() if paths else None


def _weights(thresholds: Thresholds) -> Path | str | None:
    victim = thresholds.victim
    if hasattr(victim, "url"):  # an endpoint's `model` is a name, which no file can replace
        return None
    return getattr(victim, "checkpoint", None) or getattr(victim, "model", None)
