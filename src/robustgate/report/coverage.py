"""Which of the registered threats a victim's requirements tried, and which they did not."""

from collections.abc import Iterator, Mapping, Sequence

from robustgate.checks.base import model_of
from robustgate.checks.bracket import BracketDetails
from robustgate.checks.details import EpisodeDetails
from robustgate.checks.fuzz import FuzzDetails
from robustgate.checks.wording import Params, highest_severity, parts_after, severity_text
from robustgate.report.result import Result, details_of
from robustgate.threats.base import THREATS
from robustgate.threats.traits import lacking_by_settings
from robustgate.vlm.requirements import OnScenes
from robustgate.vlm.settings import VLM_ATTACKS

_SOUND = ("pass", "inconclusive", "fail")
"""Under any other verdict, the threat may have been too weak or may not have happened."""
_UNLESS_PASSED = {"inconclusive": " (undecided)", "fail": " (failed)"}
_NO_CLOSED_LOOP = ("acpc_screen", "parity")


def _is_on_scenes(result: Result) -> bool:
    check = model_of(result.check, result.params)
    return check is not None and issubclass(check, OnScenes)


def _names(written: object) -> Iterator[str]:
    """Yield the threats of a list, or those of a mapping whose severity is not 0."""
    for entry in written if isinstance(written, list | dict) else ():
        level = written[entry] if isinstance(written, dict) else None
        if isinstance(level, dict):
            level = level.get("severity", level.get("max"))
        if level != 0:
            yield str(entry.get("name", entry.get("attack")) if isinstance(entry, dict) else entry)


def _named_in(params: Params) -> set[str]:
    keys = ("after", "attacks", "corruptions", "faults")
    own = [str(params["attack"])] if params.get("attack") else []
    return {*own, *(name for key in keys for name in _names(params.get(key)))}


def _tried_by(result: Result) -> set[str]:
    params, details = result.params, details_of(result)
    if result.verdict not in _SOUND or result.check in _NO_CLOSED_LOOP:
        return set()
    if _is_on_scenes(result):
        return _named_in(params)
    if isinstance(details, FuzzDetails):  # a failure may end it before every threat was judged
        names = _named_in(params if result.passed else details.suspect)
    elif isinstance(details, BracketDetails):
        has_struck = any(level.severity and level.verdict in _SOUND for level in details.levels)
        names = _named_in(params) if has_struck else set()
    else:
        names = _named_in(params) if highest_severity(params) else set()
    if names and isinstance(details, EpisodeDetails):
        # An ensemble's members stand under names such as "pgd on policy".
        names |= {member.partition(" ")[0] for member in details.objectives} & THREATS.keys()
        if details.gradient_free:
            replaced = {x for x in names & THREATS.keys() if "gradients" in THREATS[x].NEEDS}
            names = names - replaced | {"square"}
    return names


def _severities(result: Result) -> Iterator[tuple[str, Params, float, str]]:
    """Yield each threat that was met at a stated severity, with its settings and the verdict."""
    params, details, names = result.params, details_of(result), _tried_by(result)
    if not names or _is_on_scenes(result) or isinstance(details, FuzzDetails):
        return
    severity, verdict = highest_severity(params), str(result.verdict)
    if isinstance(details, BracketDetails):  # which passes although its highest levels fail
        struck = [level for level in details.levels if level.severity and level.verdict in _SOUND]
        level = next((level for level in struck if level.severity == details.held), struck[0])
        severity, verdict = level.severity, level.verdict
    earlier = {part["attack"]: part for part in parts_after(params)}
    for name in names:
        part = earlier.get(name)
        yield name, part or params, part["severity"] if part else severity, verdict


def tried(results: Sequence[Result]) -> list[str]:
    """Return the threats that the victim really met, each at its highest severity in each unit.

    A user's own threat goes by its function's name.
    """
    highest: dict[str, dict[str, str]] = {x: {} for result in results for x in _tried_by(result)}
    met = (found for result in results for found in _severities(result))
    for name, params, severity, verdict in sorted(met, key=lambda x: (x[2], _SOUND.index(x[3]))):
        said = f" at {severity_text(params, severity)}{_UNLESS_PASSED.get(verdict, '')}"
        highest[name][severity_text(params, 1)] = said
    return sorted(
        name.rpartition(":")[2] + " and".join(units.values()) for name, units in highest.items()
    )


def _lacking(provenance: Mapping[str, object]) -> set[str]:
    victim, recorded = provenance.get("victim"), provenance.get("lacks")
    env = victim.get("env") if isinstance(victim, dict) else None
    by_settings = lacking_by_settings(env) if isinstance(env, dict) and "id" in env else []
    return {*by_settings, *(recorded if isinstance(recorded, list) else ())}


def untested(results: Sequence[Result]) -> dict[str, list[str]]:
    """Return by family each threat that could apply to one victim, and that it did not meet."""
    met = {name for result in results for name in _tried_by(result)}
    if any(map(_is_on_scenes, results)):
        left = [name for name in VLM_ATTACKS if name not in met]
        return {"Attacks on its images and questions": left} if left else {}
    known = [_lacking(result.provenance) for result in results if result.provenance]
    lacks = set.intersection(*known) if known else set()
    families: dict[str, list[str]] = {threat.FAMILY: [] for threat in THREATS.values()}
    for name, threat in THREATS.items():
        if name not in met and lacks.isdisjoint(threat.NEEDS):
            families[threat.FAMILY].append(name)
    return {family: names for family, names in families.items() if names}
