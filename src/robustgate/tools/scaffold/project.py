"""Tries a checkpoint, and only then plans the files of its gate."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robustgate.api.gate import Gate
from robustgate.api.schema import thresholds_schema
from robustgate.api.session import Session
from robustgate.config.base import merged
from robustgate.core.errors import shown
from robustgate.evaluation.blocks import is_costly
from robustgate.formats.base import Recognised, VictimSpec
from robustgate.tools.calibration import sampling_from
from robustgate.tools.scaffold import templates, trial, workflow
from robustgate.tools.scaffold.attack import starter_attacks
from robustgate.tools.scaffold.manipulation import manipulation_gate
from robustgate.tools.scaffold.portable import as_yaml, portable_victim


@dataclass(frozen=True)
class Scaffold:
    files: dict[Path, str | bytes]
    remarks: list[str]
    works: bool
    left_to_do: str = ""
    next_steps: tuple[str, ...] = ()
    """What to do before the gate's first run."""


def default_name(found: Recognised, env_id: str | None) -> str:
    task = re.sub(r"-v\d+$", "", (env_id or found.checkpoint.parent.name).rpartition("/")[2])
    is_sb3 = found.description.startswith("Stable-Baselines3")
    kind = found.description.split()[1] if is_sb3 else found.format.rpartition(":")[2]
    return re.sub(r"[^a-z0-9]+", "_", f"{task.rpartition(':')[2]} {kind}".lower()).strip("_")


def plan(
    found: Recognised,
    checkpoint: Path | None,
    settings: dict[str, object],
    name: str,
    clock: trial.Clock,
) -> Scaffold:
    """The victim file of a checkpoint, and its gate."""
    trust = {"trust": True} if found.needs_trust else {}
    weights = {"checkpoint": str(checkpoint)} if checkpoint else {}
    victim = merged({"format": found.format, **weights, **trust}, settings)
    session, file = Gate(victim, episodes=trial.EPISODES)._session, victim_file(name)
    scaffold = _tried(session, file, name, clock)
    if instruction := session.runner.loaded.spec.env.instruction:
        victim = merged(victim, {"env": {"instruction": instruction}})
    text = as_yaml(portable_victim(victim, session.thresholds.controller, file.parent))
    return replace(scaffold, files={file: text} | scaffold.files)


def plan_gate(file: Path, name: str, clock: trial.Clock) -> Scaffold:
    """The gate of a victim file that exists."""
    return _tried(Gate(file, episodes=trial.EPISODES)._session, Path(shown(file)), name, clock)


def victim_file(name: str) -> Path:
    return Path("fixtures", name, "victim.yaml")


def _tried(session: Session, file: Path, name: str, clock: trial.Clock) -> Scaffold:
    clock.say("loading it, and playing its first episodes")
    runner = clock.timing(session.runner)
    spec = runner.loaded.spec
    if spec.env.suite == "robot":
        from robustgate.tools.scaffold.robot_plan import try_robot  # it needs mujoco

        gate, remarks = try_robot(runner, file, clock.say)
        files = gate_files(name, file, spec, gate.requirements)
        return Scaffold(files, [*_findings(spec), *remarks], gate.walk.went_well)
    tried = trial.Trial(runner, clock)
    tried.run()
    attacks, why = starter_attacks(tried)
    remarks = [*_findings(spec), *tried.remarks(), f"attack: {' and '.join(attacks)}, {why}"]
    if starter := manipulation_gate(tried, attacks):
        files = gate_files(name, file, spec, starter.requirements)
        return Scaffold(files, [*remarks, starter.remark], works=True, next_steps=(_probe(name),))
    files = gate_files(name, file, spec, _requirements(tried, attacks))
    return Scaffold(files, remarks, works=True, next_steps=_next_steps(tried, name))


def gate_files(
    name: str, victim: Path, spec: VictimSpec, requirements: Callable[[bool], str]
) -> dict[Path, str | bytes]:
    return {
        Path("thresholds", f"{name}.yaml"): templates.header(victim, False) + requirements(False),
        Path("thresholds/release", f"{name}.yaml"): templates.header(victim, True)
        + requirements(True),
        Path("thresholds/schema.json"): json.dumps(thresholds_schema(), indent=1) + "\n",
        Path("robustness_tests/test_gate.py"): templates.TESTS,
        **workflow.files(spec),
    }


def _requirements(tried: trial.Trial, attacks: tuple[str, ...]) -> Callable[[bool], str]:
    """Return the text of the requirements, for the quick gate or for a release."""
    known = tried.runner.sampling.worst_return
    has_pixels = bool(tried.runner.shipped.sensors.images)
    victim: dict[str, Any] = {"has_pixels": has_pixels, "is_costly": is_costly(tried.runner.loaded)}
    if tried.outcome == "unknown":
        return partial(templates.unmeasured, **victim, attacks=attacks, worst_return=known)
    clean, random = np.array(tried.clean), np.array(tried.random)
    return partial(
        templates.requirements,
        clean=clean,
        random=random,
        is_better=tried.outcome == "better",
        attacks=attacks,
        **victim,
        **sampling_from(clean, random, known),
    )


def _probe(name: str) -> str:
    command = f"robustgate validate --probe thresholds/{name}.yaml"
    return f"{command}, which estimates how long the gate will take"


def _next_steps(tried: trial.Trial, name: str) -> tuple[str, ...]:
    file = f"thresholds/{name}.yaml"
    add = f"add the return that your task needs to {file}, as its comment shows"
    if tried.outcome == "unknown":
        return add, _probe(name)
    return (_probe(name),) if len(tried.clean) < trial.EPISODES else ()


def _findings(spec: VictimSpec) -> list[str]:
    env, files = spec.env, spec.files()
    normaliser = files.get("vecnormalize") or files.get("normalize")
    otherwise = "the checkpoint's own" if spec.IS_FOLDER else "none beside the checkpoint"
    otherwise = "the server's own" if spec.format == "server" else otherwise
    wrappers = [each.name.rpartition(":")[2] for each in env.wrappers]
    wrappers += [f"a stack of {env.frame_stack.frames} frames"] if env.frame_stack else []
    return [
        f"environment: {env.id}",
        *(f"{key}: {shown(value)}" for key, value in env if isinstance(value, Path)),
        f"normaliser: {shown(normaliser) if normaliser else otherwise}",
        f"wrappers: {', '.join(wrappers) or 'none'}",
        *(f"note: {each}" for each in spec.notes),
        *workflow.remarks(spec),
    ]
