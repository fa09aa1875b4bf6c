"""What a candidate is compared with: another victim, or a stored run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from robustgate.checks.base import ClosedLoop, Requirement
from robustgate.checks.controllers import (
    attack_of,
    exchange_rate,
    require_comparable,
    under,
    with_attack,
    without_terms,
)
from robustgate.checks.details import ByEpisode, EpisodeDetails
from robustgate.checks.judge import measure
from robustgate.core.errors import GateError
from robustgate.core.output import OWED
from robustgate.core.secrets import hidden
from robustgate.core.sources import definitions_digest
from robustgate.envs.robot.task import Split, split_of
from robustgate.envs.wrapper_roles import Role, role_of
from robustgate.evaluation.fingerprint import Fingerprint
from robustgate.evaluation.open_loop import play_again
from robustgate.evaluation.runner import Runner
from robustgate.threats.base import Threat

_NOT_THE_TASK = ("flatten", "frame_stack", "step_timeout", "action_masks", "deploy")
_MEASURE_AGAIN = "Measure the released checkpoint again, or name its victim file as the `baseline`."


@dataclass(frozen=True)
class Baseline:
    measured: Requirement
    """For the candidate, with the very attack that the baseline faced."""
    rate: float = 1.0
    """Turns the candidate's value into the baseline's units."""
    notes: tuple[str, ...] = ()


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


def changed_keys(
    ours: Mapping[str, object], theirs: Mapping[str, object], at: str = ""
) -> Iterator[tuple[str, object, object]]:
    """Yield each dotted key whose values differ, with our value and theirs."""
    for key in dict.fromkeys([*ours, *theirs]):
        here, there = ours.get(key), theirs.get(key)
        if isinstance(here, Mapping) and isinstance(there, Mapping):
            yield from changed_keys(here, there, f"{at}{key}.")
        elif _without_folders(hidden({key: here})) != _without_folders(hidden({key: there})):
            yield f"{at}{key}", here, there


def _differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    changes = changed_keys(ours, theirs)
    return [f"{key} is {here} here and {there} there" for key, here, there in changes]


def task_setting(env: Mapping[str, Any], seed: int, floor: Any) -> dict[str, object]:
    task = {"deterministic": False} | {x: env[x] for x in env if x not in _NOT_THE_TASK}
    task["wrappers"] = [x for x in env["wrappers"] if role_of(x["name"]) is not Role.VIEW]
    return {"env": json.loads(json.dumps(task, default=str)), "seed": seed, "floor": floor}


def _setting_of(runner: Runner, robot: Split | None) -> dict[str, object]:
    env = robot.task if robot else runner.loaded.spec.env.model_dump()
    return task_setting(env, runner.sampling.seed, runner.sampling.floor)


def _robots(candidate: Runner, theirs: Split | None) -> tuple[Split, Split] | tuple[None, None]:
    """Only if both are robots. Results from before robots were split are compared whole."""
    ours = split_of(candidate.loaded.environment)
    return (ours, theirs) if ours and theirs else (None, None)


def _stored_robot(check: Mapping[str, Any]) -> Split | None:
    stored = check["provenance"].get("robot")
    return stored and Split(**{key: stored[key] for key in Split.__dataclass_fields__})


def _fitted(
    measured: Requirement, candidate: Runner, ours: Split | None, theirs: Split | None
) -> tuple[Requirement, float, tuple[str, ...]]:
    """The candidate's check, the rate of its value, and a note on how the controllers differ."""
    if not (ours and theirs):
        return measured, 1.0, ()
    require_comparable(measured, candidate, ours, theirs)
    notes, rate = [], exchange_rate(measured, ours, theirs)
    if keys := [x for x, value in ours.controller.items() if value != theirs.controller.get(x)]:
        notes.append(f"the baseline's controller differs in env.{', env.'.join(keys)}.")
    if abs(rate - 1) > 1e-9:
        notes.append(
            f"the candidate decides at another rate, so its return counts {rate:.4g} times, as if "
            "it had the baseline's number of steps."
        )
    return without_terms(measured, theirs.keys - ours.keys), rate, tuple(notes)


def _require_same(differences: list[str]) -> None:
    if differences:
        raise GateError(f"the baseline was measured otherwise: {'; '.join(differences)}")


def _require_same_task(
    candidate: Runner, theirs: Fingerprint, name: str, robots: tuple[Split | None, Split | None]
) -> None:
    """By its code, and by what it now makes of the actions that the baseline took."""
    ours, environment = candidate.fingerprint, candidate.loaded.environment
    prefix, (robot, other) = f"{name} was measured on another task:", robots
    if robot and other and robot.controller != other.controller:
        # Its actions mean something else now. Its task is all in its settings and the simulator.
        for change in _differences(robot.software, other.software):
            raise GateError(f"{prefix} the version of {change}. {_MEASURE_AGAIN}")
        return
    # The only code that a team gives a robot is that of its observations.
    if ours.task_code != theirs.task_code and not robot:
        raise GateError(f"{prefix} the code of {environment.spec.id} differs. {_MEASURE_AGAIN}")
    observed = ours.features == theirs.features and ours.task_code == theirs.task_code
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


def _scale_of(attack: Threat | None) -> object:
    return getattr(attack, "scale", None)


@dataclass(frozen=True, kw_only=True)
class LiveBaseline(Baseline):
    own: Requirement
    """The same check, for what the baseline observes."""
    runner: Runner

    @classmethod
    def beside(cls, candidate: Runner, measured: Requirement, runner: Runner) -> LiveBaseline:
        ours, theirs = robots = _robots(candidate, split_of(runner.loaded.environment))
        _require_same(_differences(_setting_of(candidate, ours), _setting_of(runner, theirs)))
        _require_same_task(candidate, runner.fingerprint, "the baseline", robots)
        attack = attack_of(measured)
        square = attack and attack.without_gradients()
        if square and not candidate.shipped.has_gradients:
            measured = with_attack(measured, square)
        fitted, rate, notes = _fitted(measured, candidate, ours, theirs)
        own = without_terms(measured, ours.keys - theirs.keys) if ours and theirs else measured
        if _scale_of(attack) == "std":
            scale = _fitting(runner.deviations(), candidate)
            fitted, own = under(fitted, scale=scale), under(own, scale=scale)
        return cls(fitted, rate, notes, own=own, runner=runner)

    @property
    def most_episodes(self) -> int:
        return self.runner.sampling.episodes.max

    def by_episode(self, episodes: int) -> Mapping[str, ByEpisode]:
        assert isinstance(self.own, ClosedLoop)
        finding = measure(self.own, self.runner, episodes)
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


@dataclass(frozen=True, kw_only=True)
class StoredBaseline(Baseline):
    details: EpisodeDetails

    @classmethod
    def of(
        cls, check: dict[str, Any], asked: Requirement, candidate: Runner, file: str
    ) -> StoredBaseline:
        details = EpisodeDetails.model_validate(check["details"])
        given, robots = check["provenance"], _robots(candidate, _stored_robot(check))
        measured, rate, notes = _fitted(asked, candidate, *robots)
        attack = attack_of(measured)
        if check["verdict"] != "pass":  # or a retry against the last run would turn green
            raise GateError(f"{check['id']} in {file} did not pass, so it is no baseline")
        square = attack and attack.without_gradients()
        has_gradients = candidate.shipped.has_gradients
        if square and not has_gradients and not details.gradient_free:
            raise GateError(
                f"the candidate has no gradients, so it would face a weaker attack than {file} "
                "did. Name the baseline's victim file, and both face `square`."
            )
        # Earlier releases gave no ONNX graph any gradients, and their results must still serve.
        is_graph = candidate.loaded.spec.format == "onnx"
        if square and details.gradient_free and has_gradients and is_graph:
            measured = with_attack(measured, square)
            notes += (f"{OWED}{file} had no gradients, so both faced `square`. {_MEASURE_AGAIN}",)
        if "fingerprint" not in given:
            return cls(measured, rate, notes + _without_fingerprint(attack, file), details=details)
        if given["own_functions"] != own_functions(asked.params()):
            raise GateError(
                f"{file} was measured with other code of your own attack, defense or metric. "
                f"{_MEASURE_AGAIN}"
            )
        _require_same_task(candidate, Fingerprint.from_dict(given["fingerprint"]), file, robots)
        if _scale_of(attack) == "std":
            measured = under(measured, scale=_fitting(details.deviations, candidate))
        data = {x: entry for x, entry in given["sha256"].items() if x.startswith("data[")}
        same_data = data.items() <= candidate.loaded.hashes.items()
        note = f"the files under `data:` are not those of {file}. A few episodes showed no effect."
        return cls(measured, rate, notes if same_data else (*notes, note), details=details)

    @property
    def most_episodes(self) -> int:
        return min(len(side.values) for side in self.details.by_episode.values())

    def by_episode(self, episodes: int) -> Mapping[str, ByEpisode]:
        return self.details.by_episode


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
    measured: Requirement,
    candidate: Runner,
    file: str,
    baseline_victim: str | None,
    name: str,
) -> dict[str, Any]:
    """Return the stored check that measured the same thing, on the most episodes."""
    usable = [stored for stored in checks if stored["details"].keys() & {"by_episode", "held"}]
    usable = [stored for stored in usable if _measured(stored)[0] == measured.check]
    victims = sorted({stored["victim"] for stored in usable})
    victim = baseline_victim or (victims[0] if len(victims) == 1 else name)
    if victim not in victims:
        others = f" It has one of {', '.join(victims)}: set `baseline_victim`." if victims else ""
        raise GateError(f"{file} holds no {measured.check} result of {victim}.{others}")

    own = split_of(candidate.loaded.environment)

    def differences(check: dict[str, Any]) -> list[str]:
        given, robot = check["provenance"], own and _stored_robot(check)
        env = robot.task if robot else given["victim"]["env"]
        theirs = task_setting(env, given["seed"], given["floor"])
        asked, stored = (_as_it_acts(x, robot) for x in (measured.params(), _measured(check)[1]))
        threat = _differences(asked, stored)
        return _differences(_setting_of(candidate, robot and own), theirs) + threat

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
    params = {key: entry for key, entry in inner["params"].items() if key != "env"}
    if inner["check"] == "signal":  # its bound may have chosen how it is summed up
        params["over"] = check["details"]["signal"].partition(" ")[0]
    return inner["check"], params


def _as_it_acts(params: dict[str, Any], robot: Split | None) -> dict[str, Any]:
    """On the baseline's episodes. Those of a signal serve any quantile, from either side."""
    params = {key: value for key, value in params.items() if key not in ("quantile", "worse")}
    if robot and isinstance(scale := params.get("scale"), dict):
        params["scale"] = {key: size for key, size in scale.items() if key in robot.keys}
    if robot and "mask" in params:
        params["mask"] = [x for x in params["mask"] if isinstance(x, int) or x in robot.keys]
    return params
