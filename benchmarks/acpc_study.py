"""Does the ACPC screen predict which world models withstand a shift in closed loop?

    python -m benchmarks.acpc_study FOLDER [--plot FILE]

Trains and measures whatever FOLDER lacks. No case is ever judged by bounds that it helped to set.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from scipy.stats import t as student

from fixtures.taught_jepa import ARCHITECTURES
from robustgate import Gate
from robustgate.checks.screen.recording import record
from robustgate.evaluation.records import CLEAN, RANDOM
from robustgate.stats.screen_bounds import ScreenBounds, balanced_accuracy, propose_bounds
from robustgate.tools.screen_cases import Label, Screened, label, returns, screened
from training.jepa_siblings import SHIFTS, SIBLINGS, train_family
from training.suite_teachers import TASKS

REFERENCE, KEEP, LOGGED_EPISODES = "unaugmented", 0.8, 64
FIRST_LOOK, LAST_LOOK = 16, 128
LABELS = {
    "cartpole-swingup": [0, 1, 2],  # the cart's place, and the pole's quadrant
    "finger-spin": [0, 2, 3],  # the first joint, and the spinner's quadrant
    "cheetah-run": [2, 5],  # both thighs
    "walker-walk": [3, 9],
}


@dataclass(frozen=True)
class Case:
    """One checkpoint under one shift."""

    task: str
    architecture: str
    sibling: str
    shift: str
    random: float
    reference: float
    """The clean return of the unaugmented sibling."""
    label: Label
    normalized: Screened
    basic: Screened

    @property
    def family(self) -> tuple[str, str, str]:
        return self.task, self.architecture, self.shift


def measure_family(task: str, architecture: str, folder: Path) -> Iterator[Case]:
    @cache
    def gate(sibling: str) -> Gate:
        victim = folder / architecture / sibling / "victim.yaml"
        return Gate(victim, episodes={"min": FIRST_LOOK, "max": LAST_LOOK})

    def measure(sibling: str, shift: str) -> Case:
        if not (log := folder / architecture / "log.npz").exists():
            record(gate(REFERENCE)._session.runner, LOGGED_EPISODES, log)
        basic = {"shift": shift, "severity": SHIFTS[shift], "log": log}
        normalized = basic | {"protocol": "normalized", "labels": LABELS[task]}
        if shift != "jitter":  # all draws of the others are the same
            normalized["draws"] = 1
        return Case(
            *(task, architecture, sibling, shift),
            *(float(returns(gate(REFERENCE), each, FIRST_LOOK).mean()) for each in (RANDOM, CLEAN)),
            label(gate(sibling), gate(REFERENCE), shift, SHIFTS[shift], KEEP),
            *(screened(gate(sibling), each) for each in (normalized, basic)),
        )

    for sibling in SIBLINGS:
        for shift in SHIFTS:
            if not (saved := folder / architecture / sibling / f"{shift}.json").exists():
                saved.write_text(json.dumps(asdict(measure(sibling, shift))))
            data = json.loads(saved.read_text())
            screens = {key: Screened(**data[key]) for key in ("normalized", "basic")}
            yield Case(**data | screens | {"label": Label(**data["label"])})


@dataclass(frozen=True)
class Trial:
    """One way to screen, to label and to hold cases out. The defaults are the headline."""

    protocol: str = "normalized"
    is_relative: bool = True
    is_gated: bool = False
    """As `calibrate` and the gate do it: on confidence bounds, with no false pass in the fit."""
    recovery: bool = False
    """The paper's label: 80% of the way from the unaugmented sibling's return to the best one's."""
    only: Callable[[Case], bool] = lambda case: True
    sets: Callable[[Case, Case], bool] = lambda case, tested: case.task != tested.task

    def figures(self, case: Case, cases: list[Case]) -> tuple[float, float, bool]:
        family = {each.sibling: each for each in cases if each.family == case.family}
        own, base = (getattr(each, self.protocol) for each in (case, family[REFERENCE]))
        is_robust = case.label.is_robust
        if self.recovery:
            start, best = family[REFERENCE].label.kept, max(x.label.kept for x in family.values())
            is_robust = case.label.kept >= start + KEEP * (best - start)
        if self.is_gated:
            return own.ir_high, own.sr_low, is_robust and case.label.is_clear
        return own.ir / (base.ir if self.is_relative else 1), own.sr, is_robust

    def held_out(self, cases: list[Case]) -> "Outcome":
        kept = list(filter(self.only, cases))
        ir, sr, robust = map(np.array, zip(*(self.figures(x, cases) for x in kept), strict=True))

        @cache
        def bounds_from(rows: tuple[int, ...]) -> ScreenBounds | None:
            chosen = ir[list(rows)], sr[list(rows)], robust[list(rows)]
            return propose_bounds(*chosen, strict=self.is_gated) if not chosen[2].all() else None

        bounds = [
            bounds_from(tuple(row for row, each in enumerate(kept) if self.sets(each, tested)))
            for tested in kept
        ]
        passes = [bool(x and x.passes(ir[row], sr[row])) for row, x in enumerate(bounds)]
        return Outcome(kept, ir, robust, np.array(passes), bounds)


@dataclass(frozen=True)
class Outcome:
    cases: list[Case]
    ir: np.ndarray
    robust: np.ndarray
    passes: np.ndarray
    bounds: list[ScreenBounds | None]

    def rows(self, field: str, value: str) -> np.ndarray:
        return np.array([getattr(case, field) == value for case in self.cases])

    def accuracy(self, rows: np.ndarray) -> float:
        return balanced_accuracy(self.passes[rows], self.robust[rows])

    def counts(self, rows: np.ndarray) -> str:
        robust, fragile = self.passes[rows & self.robust], self.passes[rows & ~self.robust]
        return f"{robust.sum()} of {len(robust)} | {fragile.sum()} of {len(fragile)}"

    def __str__(self) -> str:
        """A task's cases share data and weights, so the interval is a jackknife over tasks."""
        everything = np.ones(len(self.cases), bool)
        without = [self.accuracy(~self.rows("task", x)) for x in {x.task for x in self.cases}]
        freedom, value = len(without) - 1, self.accuracy(everything)
        reach = student.ppf(0.975, freedom) * np.sqrt(freedom * np.var(without))
        low, high = np.clip([value - reach, value + reach], 0, 1)
        return f"{value:.2f} [{low:.2f}, {high:.2f}] | {self.counts(everything)}"


def _other_architecture(case: Case, tested: Case) -> bool:
    return case.task == tested.task and case.architecture != tested.architecture


_CALIBRATED = Trial("basic", is_relative=False, is_gated=True)
TRIALS = {
    "The paper's screen": Trial(),
    "On clear labels only": Trial(only=lambda case: case.label.is_clear),
    "Without the collapsed models": Trial(only=lambda case: case.sibling != "collapsed"),
    "With the paper's label": Trial(recovery=True),
    "Absolute IR": Trial(is_relative=False),
    "`basic`, relative IR": Trial("basic"),
    "`basic`, absolute IR": Trial("basic", is_relative=False),
    "`calibrate`'s defaults": _CALIBRATED,
    "The same, set on the task's other architecture": replace(
        _CALIBRATED, sets=_other_architecture
    ),
}


def report(cases: list[Case]) -> None:
    print("| Screen | Balanced accuracy | Robust cases passed | Fragile cases passed |")
    for name, trial in TRIALS.items():
        print(f"| {name} | {trial.held_out(cases)} |")
    outcome = Trial().held_out(cases)
    for field in ("task", "architecture", "shift", "sibling"):
        for value in dict.fromkeys(getattr(case, field) for case in cases):
            print(f"| {value} | | {outcome.counts(outcome.rows(field, value))} |")
    for task in dict.fromkeys(case.task for case in cases):
        rows = np.flatnonzero(outcome.rows("task", task))
        clean = " and ".join(dict.fromkeys(f"{cases[row].reference:.0f}" for row in rows))
        print(
            f"{task}: clean {clean}, random {cases[rows[0]].random:.0f}, {outcome.bounds[rows[0]]}"
        )
    sound = ~outcome.rows("sibling", "collapsed")
    kept = np.array([case.label.kept for case in cases])
    print(f"rank correlation, uncollapsed: {spearmanr(outcome.ir[sound], kept[sound])[0]:.2f}")
    print(f"{sum(not case.label.is_clear for case in cases)} of {len(cases)} labels are unclear")


def plot(outcome: Outcome, path: Path) -> None:
    figure, tasks = Figure((11, 3.2), layout="constrained"), dict.fromkeys(LABELS)
    kept = np.array([case.label.kept for case in outcome.cases])
    collapsed = outcome.rows("sibling", "collapsed")
    panels = figure.subplots(1, len(tasks), sharex=True, sharey=True)
    for axes, task in zip(panels, tasks, strict=True):
        own = outcome.rows("task", task)
        for colour, shift in enumerate(SHIFTS):
            rows = own & outcome.rows("shift", shift) & ~collapsed
            faces = np.where(outcome.passes[rows], f"C{colour}", "none")
            axes.scatter(outcome.ir[rows], kept[rows], 24, faces, edgecolors=f"C{colour}")
            axes.plot([], [], "o", color=f"C{colour}", label=shift)
        rows = own & collapsed
        axes.plot(outcome.ir[rows], kept[rows], "x", color="grey", label="collapsed")
        if bounds := outcome.bounds[own.argmax()]:
            axes.axvline(bounds.max_ir, color="grey", linestyle="--")
        axes.axhline(KEEP, color="grey", linestyle=":")
        axes.set(title=task, xlabel="relative IR (filled: passed)", xscale="log")
    panels[0].set_ylabel("share of the margin above random actions")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments, cases = parser.parse_args(), []
    torch.set_num_threads(1)
    for name, task in TASKS.items():
        train_family(task, folder := arguments.folder.resolve() / name)
        for architecture in ARCHITECTURES:
            cases += measure_family(name, architecture, folder)
    report(cases)
    if arguments.plot:
        plot(Trial().held_out(cases), arguments.plot)


if __name__ == "__main__":
    main()
