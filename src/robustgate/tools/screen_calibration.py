"""Proposes the ACPC screen's bounds from a few checkpoints and their closed-loop results."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from robustgate.api.gate import Gate
from robustgate.checks.screen import AcpcScreen
from robustgate.checks.screen.measuring import require_dynamics
from robustgate.core.errors import GateError, at
from robustgate.stats.screen_bounds import ScreenBounds, propose_bounds
from robustgate.tools.screen_cases import Label, Screened

_FEWEST_CHECKPOINTS, _FEW_OF_A_KIND, _LOW_SR = 3, 3, 0.5


def require_siblings(gates: Mapping[str, Gate]) -> None:
    if len(gates) < _FEWEST_CHECKPOINTS:
        raise GateError(
            f"{len(gates)} different checkpoints are too few to place a bound. Give at least "
            f"{_FEWEST_CHECKPOINTS}: some that withstand the shift, and some that do not."
        )
    seen: dict[str, str] = {}
    envs = {}
    for name, gate in gates.items():
        runner = gate._session.runner
        with at(name):
            require_dynamics(runner.shipped)
        if (twin := seen.setdefault(gate._session._as_loaded, name)) != name:
            raise GateError(f"{name} is the same model as {twin}; give each once")
        envs[name] = runner.loaded.spec.env.model_dump(exclude={"frame_stack"})
    (first, task), *others = envs.items()
    for name, env in others:
        if keys := sorted(key for key in task | env if env.get(key) != task.get(key)):
            raise GateError(
                f"{name} and {first} differ in env.{keys[0]}, so their returns do not compare"
            )


def require_corruption(gate: Gate, settings: dict[str, Any]) -> None:
    (case,) = gate.acpc_screen(**settings)._cases(bounded=False)
    screen = case.requirement
    assert isinstance(screen, AcpcScreen)
    if screen.aim:
        raise GateError(
            f"--shift takes a corruption, and {screen.attack.name} is an attack, whose strength "
            "in closed loop depends on its objective"
        )
    if not screen.budget:
        raise GateError("--shift needs a severity above 0")


@dataclass(frozen=True)
class Case:
    checkpoint: str
    shift: str
    label: Label
    screened: Screened

    @property
    def kind(self) -> str:
        return ("fragile", "robust")[self.label.is_robust] if self.label.is_clear else "unclear"

    def passes(self, bounds: ScreenBounds) -> bool:
        return bool(bounds.passes(np.array(self.screened.ir_high), np.array(self.screened.sr_low)))

    def __str__(self) -> str:
        label, screened = self.label, self.screened
        return (
            f"{self.checkpoint}, {self.shift}: {self.kind}, keeps {label.kept:.2f} on "
            f"{label.episodes} episodes; IR {screened.ir:.3g} (at most {screened.ir_high:.3g}), "
            f"SR {screened.sr:.3g} (at least {screened.sr_low:.3g})"
        )


@dataclass(frozen=True)
class ScreenCalibration:
    cases: Sequence[Case]
    bounds: ScreenBounds

    @classmethod
    def of(cls, cases: Sequence[Case]) -> Self:
        """An unclear case counts as fragile: it has not been shown to deserve a pass."""
        _require_both_kinds(cases)
        ir, sr = np.array([(case.screened.ir_high, case.screened.sr_low) for case in cases]).T
        robust = np.array([case.kind == "robust" for case in cases])
        if np.isinf(ir[robust]).all():
            raise GateError(
                "no robust case has an upper bound on its IR. Give a --log with more episodes, "
                "and a shift that moves the model's latents."
            )
        if (bounds := propose_bounds(ir, sr, robust, strict=True)) is None:
            raise GateError(
                "any bounds that pass a robust case also pass one that is not, so the screen "
                "cannot stand in for the closed loop here. Try one --shift at a time, or more "
                "--episodes if a case is unclear, or else gate on `retention`."
            )
        return cls(cases, bounds)

    def warnings(self) -> Iterator[str]:
        for kind in ("robust", "fragile"):
            count = len({each.checkpoint for each in self.cases if each.kind == kind})
            if count < _FEW_OF_A_KIND:
                yield f"only {count} of the checkpoints gave a {kind} case: the bounds are rough."
        for each in self.cases:
            if each.kind == "unclear":
                yield (
                    f"{each.checkpoint} under {each.shift} is unclear, and counted as fragile. "
                    "More --episodes may decide it."
                )
            if each.kind == "robust" and not each.passes(self.bounds):
                yield f"{each.checkpoint} is robust under {each.shift}, and will not pass."
        if self.bounds.min_sr < _LOW_SR:
            yield "so low a `min_sr` may pass a model that has partly collapsed."


def _require_both_kinds(cases: Sequence[Case]) -> None:
    kinds = {case.kind for case in cases}
    undecided = " More --episodes may decide the unclear ones." if "unclear" in kinds else ""
    if "robust" not in kinds:
        raise GateError(
            "no case is clearly robust, so nothing shows what a pass looks like. Add a checkpoint "
            f"that withstands the shift, or lower the severity.{undecided}"
        )
    if "fragile" not in kinds:
        raise GateError(
            "no case is clearly fragile, so nothing shows where a bound must lie. Add a checkpoint "
            f"that the shift breaks, or raise the severity.{undecided}"
        )


def screen_file(
    calibration: ScreenCalibration,
    screens: Sequence[dict[str, Any]],
    victim: Path,
    keep: float,
    folder: Path,
) -> str:
    def flow(data: dict[str, Any]) -> str:
        written = {
            key: Path(os.path.relpath(entry, folder)).as_posix()
            if isinstance(entry, Path)
            else entry
            for key, entry in data.items()
        }
        return yaml.safe_dump(
            written, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
        ).strip()

    bounds = calibration.bounds
    lines = [
        f"# A case is robust if, under the shift, it keeps {keep:g} of this victim's clean lead",
        "# over random actions. The bounds were fitted to these cases, and cover models like them:",
        *(
            f"#   {'passes' if each.passes(bounds) else 'is rejected'}: {each}"
            for each in calibration.cases
        ),
        *(f"# Warning: {each}" for each in calibration.warnings()),
        flow({"victim": victim})[1:-1],
        "requirements:",
    ]
    for screen in screens:
        key = "max_relative_ir" if "reference" in screen else "max_ir"
        requirement = {"check": "acpc_screen", **screen, key: bounds.max_ir}
        lines.append(f"  - {flow(requirement | {'min_sr': bounds.min_sr})}")
    return "\n".join(lines) + "\n"
