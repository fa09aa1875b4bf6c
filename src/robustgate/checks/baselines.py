"""What a candidate is compared with: another victim, or a stored run."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol

from robustgate.checks.base import ClosedLoop
from robustgate.checks.details import ByEpisode, EpisodeDetails
from robustgate.checks.judge import measure
from robustgate.core.errors import GateError
from robustgate.core.output import OWED
from robustgate.core.secrets import hidden
from robustgate.core.sources import definitions_digest
from robustgate.envs.wrapper_roles import Role, role_of
from robustgate.evaluation.fingerprint import Fingerprint
from robustgate.evaluation.open_loop import play_again
from robustgate.evaluation.runner import Runner
from robustgate.threats.base import Threat

_NOT_THE_TASK = ("flatten", "frame_stack", "step_timeout", "action_masks", "deploy")
_MEASURE_AGAIN = "Measure the released checkpoint again, or name its victim file as the `baseline`."


class Baseline(Protocol):
    @property
    def measured(self) -> ClosedLoop:
        """With the very attack that the baseline faced."""

    @property
    def most_episodes(self) -> int: ...

    @property
    def notes(self) -> tuple[str, ...]: ...

    def by_episode(self, episodes: int) -> Mapping[str, ByEpisode]: ...


def own_functions(params: Mapping[str, object]) -> str:
    """A digest of the team's attacks, defenses and metrics that a check names."""
    return definitions_digest(json.dumps(params, default=str))


def _without_folders(value: Any) -> object:
    """A checkout may lie anywhere. What a file holds is compared by other means."""
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(entry) for key, entry in value.items()}
    is_path = isinstance(value, str) and re.search(r"\.py:|^/|^[A-Z]:\\|[/\\].*\.\w+$", value)
    return PurePath(value).name if is_path else value


def _differences(
    ours: Mapping[str, object], theirs: Mapping[str, object], at: str = ""
) -> list[str]:
    found = []
    for key in dict.fromkeys([*ours, *theirs]):
        here, there = ours.get(key), theirs.get(key)
        if isinstance(here, Mapping) and isinstance(there, Mapping):
            found += _differences(here, there, f"{at}{key}.")
        elif _without_folders(hidden({key: here})) != _without_folders(hidden({key: there})):
            found.append(f"{at}{key} is {here} here and {there} there")
    return found


def _setting(env: Mapping[str, Any], seed: int, floor: Any) -> dict[str, object]:
    task = {"deterministic": False} | {x: env[x] for x in env if x not in _NOT_THE_TASK}
    task["wrappers"] = [x for x in env["wrappers"] if role_of(x["name"]) is not Role.VIEW]
    return {"env": json.loads(json.dumps(task, default=str)), "seed": seed, "floor": floor}


def _setting_of(runner: Runner) -> dict[str, object]:
    sampling = runner.sampling
    return _setting(runner.loaded.spec.env.model_dump(), sampling.seed, sampling.floor)


def _require_same(differences: list[str]) -> None:
    if differences:
        raise GateError(f"the baseline was measured otherwise: {'; '.join(differences)}")


def _require_same_task(candidate: Runner, theirs: Fingerprint, name: str) -> None:
    """By its code, and by what it now makes of the actions that the baseline took."""
    ours, environment = candidate.fingerprint, candidate.loaded.environment
    prefix = f"{name} was measured on another task:"
    if ours.task_code != theirs.task_code:
        raise GateError(f"{prefix} the code of {environment.spec.id} differs. {_MEASURE_AGAIN}")
    observed = ours.features == theirs.features
    for trace in theirs.canary:
        again = play_again(environment, trace)
        how = again.departure_from(trace, observed=observed)
        if not how and observed and ours.machine == theirs.machine:
            how = again.drift_from(trace)
        if how:
            raise GateError(
                f"{prefix} with the seed {trace.seed} and the same actions as then, {how}. Look "
                f"for a changed data file, environment variable or library. {_MEASURE_AGAIN}"
            )


def _attack_of(measured: ClosedLoop) -> Threat | None:
    return next((threat for threat, _ in measured.threats()), None)


def _under(measured: ClosedLoop, **changes: object) -> ClosedLoop:
    attack = _attack_of(measured)
    return measured.model_copy(update={"attack": attack and attack.model_copy(update=changes)})


def _scale_of(attack: Threat | None) -> object:
    return getattr(attack, "scale", None)


@dataclass(frozen=True)
class LiveBaseline:
    measured: ClosedLoop
    runner: Runner
    notes: tuple[str, ...] = ()

    @classmethod
    def beside(cls, candidate: Runner, measured: ClosedLoop, runner: Runner) -> LiveBaseline:
        _require_same(_differences(_setting_of(candidate), _setting_of(runner)))
        _require_same_task(candidate, runner.fingerprint, "the baseline")
        attack = _attack_of(measured)
        square = attack and attack.without_gradients()
        if square and not candidate.shipped.has_gradients:
            measured = measured.model_copy(update={"attack": square})
        if _scale_of(attack) == "std":
            measured = _under(measured, scale=_fitting(runner.deviations(), candidate))
        return cls(measured, runner)

    @property
    def most_episodes(self) -> int:
        return self.runner.sampling.episodes.max

    def by_episode(self, episodes: int) -> Mapping[str, ByEpisode]:
        finding = measure(self.measured, self.runner, episodes)
        if not finding.details.by_episode:
            raise GateError(f"the baseline has no value: {finding.notes[0]}")
        return finding.details.by_episode


def _fitting(deviations: list[float], candidate: Runner) -> tuple[float, ...]:
    if len(deviations) != candidate.shipped.sensors.size:
        raise GateError(
            "the candidate and the baseline observe other features, so `scale: std` cannot be one "
            "attack on both. Compare them without a `scale`."
        )
    return tuple(deviations)


@dataclass(frozen=True)
class StoredBaseline:
    measured: ClosedLoop
    stored: Mapping[str, ByEpisode]
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls, check: dict[str, Any], measured: ClosedLoop, candidate: Runner, file: str
    ) -> StoredBaseline:
        details = EpisodeDetails.model_validate(check["details"])
        given, attack = check["provenance"], _attack_of(measured)
        if check["verdict"] != "pass":  # or a retry against the last run would turn green
            raise GateError(f"{check['id']} in {file} did not pass, so it is no baseline")
        square = attack and attack.without_gradients()
        has_gradients = candidate.shipped.has_gradients
        if square and not has_gradients and not details.gradient_free:
            raise GateError(
                f"the candidate has no gradients, so it would face a weaker attack than {file} "
                "did. Name the baseline's victim file, and both face `square`."
            )
        notes: tuple[str, ...] = ()
        # Earlier releases gave no ONNX graph any gradients, and their results must still serve.
        is_graph = candidate.loaded.spec.format == "onnx"
        if square and details.gradient_free and has_gradients and is_graph:
            measured = measured.model_copy(update={"attack": square})
            notes = (f"{OWED}{file} had no gradients, so both faced `square`. {_MEASURE_AGAIN}",)
        if "fingerprint" not in given:
            return cls(measured, details.by_episode, (*notes, *_without_fingerprint(attack, file)))
        if given["own_functions"] != own_functions(measured.params()):
            raise GateError(
                f"{file} was measured with other code of your own attack, defense or metric. "
                f"{_MEASURE_AGAIN}"
            )
        _require_same_task(candidate, Fingerprint.from_dict(given["fingerprint"]), file)
        if _scale_of(attack) == "std":
            measured = _under(measured, scale=_fitting(details.deviations, candidate))
        data = {x: entry for x, entry in given["sha256"].items() if x.startswith("data[")}
        same_data = data.items() <= candidate.loaded.hashes.items()
        note = f"the files under `data:` are not those of {file}. A few episodes showed no effect."
        return cls(measured, details.by_episode, notes if same_data else (*notes, note))

    @property
    def most_episodes(self) -> int:
        return min(len(side.values) for side in self.stored.values())

    def by_episode(self, episodes: int) -> Mapping[str, ByEpisode]:
        return self.stored


def _without_fingerprint(attack: Threat | None, file: str) -> tuple[str, ...]:
    """What release 0.1.0 stored."""
    if attack and any(_scale_of(each) for each, _ in attack.earlier):
        raise GateError(f"in {file}, `after` did not follow `scale`. {_MEASURE_AGAIN}")
    scale = ", nor the deviations behind `scale: std`" if _scale_of(attack) == "std" else ""
    return (
        f"{file} has no fingerprint, so only its settings were compared: the code, data and "
        f"behaviour of its task could not be{scale}.",
    )


def nearest(
    checks: list[dict[str, Any]],
    measured: ClosedLoop,
    candidate: Runner,
    file: str,
    baseline_victim: str | None,
    name: str,
) -> dict[str, Any]:
    """Return the stored check that measured the same thing, on the most episodes."""
    usable = [stored for stored in checks if "by_episode" in stored["details"]]
    usable = [stored for stored in usable if _measured(stored)[0] == measured.check]
    victims = sorted({stored["victim"] for stored in usable})
    victim = baseline_victim or (victims[0] if len(victims) == 1 else name)
    if victim not in victims:
        others = f" It has one of {', '.join(victims)}: set `baseline_victim`." if victims else ""
        raise GateError(f"{file} holds no {measured.check} result of {victim}.{others}")

    def differences(check: dict[str, Any]) -> list[str]:
        given = check["provenance"]
        theirs = _setting(given["victim"]["env"], given["seed"], given["floor"])
        threat = _differences(measured.params(), _measured(check)[1])
        return _differences(_setting_of(candidate), theirs) + threat

    def distance(check: dict[str, Any]) -> tuple[int, bool, int]:
        """Two requirements' own scenes or deploy configs may differ only in what they hold."""
        files = check["provenance"].get("sha256", {}).get("env")
        has_other_files = files != candidate.loaded.hashes.get("env")
        return len(differences(check)), has_other_files, -check["episodes"]

    found = min((stored for stored in usable if stored["victim"] == victim), key=distance)
    _require_same(differences(found))
    return found


def _measured(check: dict[str, Any]) -> tuple[str, dict[str, object]]:
    """A stored `no_regression` holds its candidate's episodes, so it can be the next baseline."""
    inner = check["details"].get("measured", check)
    # A requirement's own `env` is compared as part of the environment that it led to.
    return inner["check"], {key: entry for key, entry in inner["params"].items() if key != "env"}
