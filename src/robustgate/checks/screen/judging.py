"""Finds a screen's histories, bounds IR and SR on them, and holds those against its thresholds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from robustgate.checks.base import Finding, Setup
from robustgate.checks.screen.details import ScreenDetails
from robustgate.checks.screen.measuring import Measured, Screening, require_dynamics
from robustgate.checks.screen.recording import record_once
from robustgate.checks.screen.settings import Screen
from robustgate.core.errors import GateError, at, located
from robustgate.core.isolation import isolated
from robustgate.envs.logs.reading import Windows, cut_windows, open_log, reading
from robustgate.envs.logs.stand_in import StandIn
from robustgate.evaluation.runner import Runner
from robustgate.evaluation.store import MemoryStore
from robustgate.formats.base import VictimSpec
from robustgate.formats.load import load_victim
from robustgate.formats.reading import as_controller, read_victim
from robustgate.stats.acpc import TINY
from robustgate.stats.clusters import effective_size, quantile_interval, share_interval
from robustgate.stats.decision import Verdict, decide
from robustgate.stats.intervals import Interval


def sources_of(screen: Screen, setup: Setup) -> tuple[Runner, Windows, Runner | None]:
    """The victim, the histories, and any reference."""
    path = screen.log or _recorded(setup, screen.episodes)
    with at(setup.requirement_source), reading(path):
        log, length = open_log(path, screen.trust), screen.context + screen.horizon
        keys = screen.state if screen.protocol == "normalized" else ()
        windows = cut_windows(log, screen.histories, length, keys, setup.sampling.seed)
    device = setup.device

    def on_log(victim: VictimSpec, source: str) -> Runner:
        """Loaded with no simulator."""
        try:
            with isolated(0):
                loaded = load_victim(victim, device, partial(StandIn, windows, log.actions))
            return Runner(loaded, setup.sampling, MemoryStore())
        except GateError as error:
            hint = f"screened on a log with the actions {log.actions}: {error}"
            raise GateError(located(source, hint)) from error

    runner = on_log(*as_controller(setup.victim, setup.source))
    return runner, windows, on_log(*read_victim(screen.reference)) if screen.reference else None


def _recorded(setup: Setup, episodes: int) -> Path:
    runner = setup.runner(is_judged=False)
    require_dynamics(runner.shipped)
    folder = setup.kept("logs", partial(TemporaryDirectory, prefix="robustgate-"))
    path = Path(folder.name, f"{episodes}-episodes.npz")
    if not path.exists():
        record_once(runner, episodes, path)
    return path


@dataclass(frozen=True)
class _Radius:
    measured: Measured
    raw: Interval
    """In the units that SR compares with."""
    gated: Interval
    """In units that shrinking the latents does not change."""


def _divided(top: Interval, bottom: Interval) -> Interval:
    def ratio(above: float, below: float) -> float:
        return above / below if below > 0 else math.inf

    low = ratio(top.low, bottom.high) if bottom.high > 0 else 0.0
    return Interval(ratio(top.value, bottom.value), low, ratio(top.high, bottom.low))


def _radius(screen: Screen, runner: Runner, windows: Windows, error: float) -> _Radius:
    def against(ignores: int) -> _Radius:
        measured = Screening(runner, screen, windows, ignores).measure()
        values = measured.by_history["acpc"]
        if screen.protocol == "normalized":
            values = values / measured.by_history["motion"]
        raw = quantile_interval(values, windows.episodes, screen.quantile, error)
        if screen.protocol == "normalized":
            return _Radius(measured, raw, raw)
        anchors = windows.episodes[measured.pairs[:, 0]]
        typical = quantile_interval(measured.pair_distances, anchors, 0.5, error)
        return _Radius(measured, raw, _divided(raw, typical))

    ignorable = screen.attack.ignorable(len(runner.shipped.filters))
    return max(map(against, ignorable), key=lambda radius: radius.raw.value)


def _separation(screen: Screen, radius: _Radius, windows: Windows, error: float) -> Interval:
    measured = radius.measured
    distances = measured.pair_distances
    if screen.protocol == "normalized":
        distances = distances / measured.by_history["motion"][measured.pairs[:, 0]]

    def share(ir: float) -> Interval:
        is_basic = screen.protocol == "basic"
        apart = distances > (screen.kappa * max(ir, TINY) if is_basic else ir + screen.margin)
        # Pairs share histories, and histories share episodes, on both sides of a pair.
        sizes = [
            effective_size(values, windows.episodes[side])
            for values in (distances, apart)
            for side in measured.pairs.T
        ]
        return share_interval(apart, min(*sizes, len(windows.episodes)), error)

    ir = radius.raw
    return Interval(share(ir.value).value, share(ir.high).low, share(ir.low).high)


def _unreliable(screen: Screen, measured: Measured) -> str | None:
    exposure = measured.exposure
    if screen.budget and not exposure.changed:
        return "the shift never happened: it changed no observation."
    moved, apart = measured.by_history["acpc"].max(), np.median(measured.pair_distances)
    if screen.budget and moved < 1e-6 * apart:
        return (
            "the shift could not have mattered: it changed observations, and moved no latent. "
            "Check its `mask`, `scale` and severity, and the victim's filters."
        )
    if exposure.blind > exposure.steps / 2:
        return "the attack was blind: its gradients were zero or not finite on most steps."
    return measured.weakness and f"the attack failed its audit: {measured.weakness}"


def _diagnostics(measured: Measured, windows: Windows) -> dict[str, object]:
    figures = measured.by_history
    return {
        "acpc_by_step": figures["acpc_by_step"].mean(0),
        "winner_certified": figures["winner_certified"].mean(),
        "elites_certified": figures["elites_certified"].mean(),
        "pairs": len(measured.pairs),
        "histories": {
            "episode": windows.episodes.tolist(),
            "start": windows.starts.tolist(),
            **{
                x: figures[x].tolist()
                for x in ("acpc", "error_change", "cost_change", "cost_bound")
            },
        },
    }


def judge_screen(
    screen: Screen, runner: Runner, windows: Windows, reference: Runner | None
) -> Finding[ScreenDetails]:
    # Both bounds must hold for a pass, so each may take the whole error, split among its parts.
    parts = (2 if screen.protocol == "basic" else 1) * (2 if reference else 1)
    error = (1 - runner.sampling.confidence) / max(parts, 2)
    radius = _radius(screen, runner, windows, error)
    sr, ir = _separation(screen, radius, windows, error), radius.gated
    details: dict[str, object] = {
        "ir": vars(ir),
        "raw_ir": float(np.quantile(radius.measured.by_history["acpc"], screen.quantile)),
        "sr": {**vars(sr), "min": screen.min_sr},
        **_diagnostics(radius.measured, windows),
    }
    if reference:
        yardstick = _radius(screen, reference, windows, error).gated
        if not 0 < yardstick.value < math.inf:
            raise GateError(
                f"the reference has an IR of {yardstick.value:g}, so a relative IR has no value. "
                "Name a reference that the shift affects, or use `max_ir`."
            )
        ir, details["reference_ir"] = _divided(ir, yardstick), vars(yardstick)
    episodes = len(np.unique(windows.episodes))
    finding = Finding(Verdict.INCONCLUSIVE, ir, episodes, ScreenDetails.model_validate(details))
    if screen.threshold and screen.min_sr:
        finding = _decided(finding, screen, ir, sr)
    if finding.verdict != Verdict.FAIL and (reason := _unreliable(screen, radius.measured)):
        return replace(finding, verdict=Verdict.UNRELIABLE, notes=(reason,))
    return finding


def _decided(
    finding: Finding[ScreenDetails], screen: Screen, ir: Interval, sr: Interval
) -> Finding[ScreenDetails]:
    assert screen.threshold is not None and screen.min_sr is not None
    verdicts = {"IR": decide(ir, "max", screen.threshold), "SR": decide(sr, "min", screen.min_sr)}
    verdict, notes = min(verdicts.values(), key=lambda each: each.rank), []
    if verdicts["SR"] == Verdict.FAIL:
        notes.append(
            f"SR is {sr.value:.3g}: different states lie no further apart than the shift moves "
            "one. The model is fragile, or has collapsed."
        )
    if verdict == Verdict.INCONCLUSIVE:
        open_ones = " and ".join(name for name, found in verdicts.items() if found != Verdict.PASS)
        notes.append(
            f"Histories from {finding.episodes} episodes do not decide {open_ones}. Use more "
            "`histories`, from a log with more episodes."
        )
    if verdict == Verdict.PASS and screen.quantile == 1:
        notes.append("a maximum has no confidence bound, so that IR covers only these histories.")
    margins = (1 - ir.value / screen.threshold, sr.value / screen.min_sr - 1)
    details = finding.details.having(score=min(margins))
    return replace(finding, verdict=verdict, notes=tuple(notes), details=details)
