"""Every objective and schedule, the pixel defenses and the ACPC screen, on trained world models.

    python -m benchmarks.world_model_study OUT RUN=BUDGET ... [--episodes 32] [--plot FILE]

RUN is a run folder or a victim file. BUDGET is in pixel levels, as in 4/255, or for a state in each
feature's deviations. OUT keeps the returns of each run, so that it is played only once.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from scipy.stats import t as student

from robustgate import Gate
from robustgate.config.base import parse_number
from robustgate.evaluation.records import CLEAN, RANDOM, Condition
from robustgate.threats.bounded import OBJECTIVES
from robustgate.threats.objectives import supported_objectives
from robustgate.tools.scaffold.recognition import recognise
from robustgate.tools.screen_cases import returns
from tests.inside import runner_of

SCHEDULES = ("full", "first_half", "second_half", "sparse")
DEFENSES = ("blur", "spatial_median", "jpeg", "random_shift")
PIXEL_SHIFTS = {"gaussian_noise": (0.02, 0.08), "blur": (0.6, 1.2), "jitter": (1,), "jpeg": (0.25,)}
STATE_SHIFTS = {"gaussian_noise": (0.2, 0.6), "bias": (0.2, 0.6)}
CONTRASTS = {
    "`value` less `policy`": ("value full", "policy full"),
    "`critic` less `policy`": ("critic full", "policy full"),
    "`latent` less `policy`": ("latent full", "policy full"),
    "`persistent` less `pgd`": ("policy full", "pgd full"),
    "`first_half` less `second_half`": ("mean first_half", "mean second_half"),
    "`full` less `sparse`": ("mean full", "mean sparse"),
}

Study = dict[str, Any]
"""Of one run: `returns` by condition, an episode each, and the screen's `ir` by shift."""


def conditions(gate: Gate, budget: float) -> Iterator[tuple[str, Condition]]:
    controller = runner_of(gate).shipped
    has_pixels = bool(controller.sensors.images)

    def under(name: str, level: float, aim: str | None, schedule: str, **keys: Any) -> Condition:
        attack = {"name": name} if has_pixels else {"name": name, "scale": "std"}
        threat = {"attack": attack, "objective": aim, "temporal": schedule, "budget": level}
        return Condition.model_validate({"threat": threat, **keys})

    yield from {"clean": CLEAN, "random": RANDOM}.items()
    yield "noise full", under("noise", budget, None, "full")
    yield "pgd full", under("pgd", budget, "policy", "full")
    for objective in supported_objectives(controller):
        for schedule in SCHEDULES:
            yield f"{objective} {schedule}", under("persistent", budget, objective, schedule)
    for name in DEFENSES if has_pixels else ():
        yield f"{name} clean", Condition.model_validate({"defense": [name]})
        for attacker, ignores in (("oblivious", 1), ("adaptive", 0)):
            keys = {"defense": [name], "ignores": ignores}
            yield f"{name} {attacker}", under("persistent", budget, "policy", "full", **keys)
    for name, severities in (PIXEL_SHIFTS if has_pixels else STATE_SHIFTS).items():
        for severity in severities:
            yield f"shift {name} {severity}", under(name, severity, None, "full")


def measure(run: Path, budget: float, episodes: int) -> Study:
    victim = {"format": recognise(run).format, "checkpoint": run} if run.is_dir() else run
    gate, study = Gate(victim, episodes=episodes), {"returns": {}, "ir": {}}
    for name, condition in conditions(gate, budget):
        study["returns"][name] = returns(gate, condition, episodes).tolist()
        print(f"{run}, {name}: {np.mean(study['returns'][name]):.0f}", flush=True)
        if name.startswith("shift") and (threat := condition.threat):
            screen = gate.acpc_screen(
                shift=threat.attack.written(), severity=threat.budget, episodes=episodes
            )
            study["ir"][name] = screen.measure().value
    return study


def played(study: Study, name: str) -> np.ndarray | None:
    """`mean SCHEDULE` is each episode's mean over the objectives."""
    kind, _, schedule = name.partition(" ")
    names = [f"{objective} {schedule}" for objective in OBJECTIVES] if kind == "mean" else [name]
    rows = [study["returns"][key] for key in names if key in study["returns"]]
    return np.mean(rows, 0) if rows else None


def share(study: Study, name: str, less: str | None = None) -> tuple[float, float] | None:
    """Return a mean over the clean one, and half its paired 95% interval by the delta method."""
    top, other, clean = played(study, name), played(study, less or name), played(study, "clean")
    if top is None or other is None or clean is None:
        return None
    top = top - other if less else top
    value, count = top.mean() / clean.mean(), len(clean)
    error = (top - value * clean).std(ddof=1) / np.sqrt(count) / clean.mean()
    return value, student.ppf(0.975, count - 1) * error


def cell(study: Study, name: str, less: str | None = None) -> str:
    found = share(study, name, less)
    return f"{found[0]:.2f} ± {found[1]:.2f}" if found else ""


def table(head: Sequence[str], rows: Iterator[Sequence[str]] | Sequence[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def report(studies: dict[str, Study]) -> None:
    def across(title: str, text: Callable[[Study], str]) -> list[str]:
        return [title, *map(text, studies.values())]

    def line(title: str, *names: str) -> list[str]:
        return across(title, lambda study: cell(study, *names))

    grid = [
        line(f"`{aim}`, `{schedule}`", f"{aim} {schedule}")
        for aim in OBJECTIVES
        for schedule in SCHEDULES
    ]
    controls = [line(f"`{name}`", f"{name} full") for name in ("pgd", "noise")]
    clean = across("Clean return", lambda study: f"{np.mean(study['returns']['clean']):.0f}")
    table(["Retention", *studies], [clean, line("Random actions", "random"), *controls, *grid])
    table(["Difference", *studies], [line(title, *pair) for title, pair in CONTRASTS.items()])
    states = ("clean", "oblivious", "adaptive")
    table(
        ["Victim", "Defense", *states],
        [
            [name, f"`{defense}`", *(cell(study, f"{defense} {state}") for state in states)]
            for name, study in studies.items()
            for defense in DEFENSES
            if f"{defense} clean" in study["returns"]
        ],
    )
    cases = [
        (name, shift, ir, np.mean(study["returns"][shift]) / np.mean(study["returns"]["clean"]))
        for name, study in studies.items()
        for shift, ir in study["ir"].items()
    ]
    table(
        ["Victim", "Shift", "IR", "Retention"],
        [[name, shift, f"{ir:.2f}", cell(studies[name], shift)] for name, shift, ir, _ in cases],
    )
    for name in (*studies, None):
        ir, kept = np.array([case[2:] for case in cases if name in (case[0], None)]).T
        print(
            f"Rank correlation of IR and retention, {name or 'all'}: {spearmanr(ir, kept)[0]:.2f}"
        )


def plot(studies: dict[str, Study], path: Path) -> None:
    figure = Figure((3 * len(studies), 3.4), layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for axes, (name, study) in zip(panels, studies.items(), strict=True):
        for index, schedule in enumerate(SCHEDULES):
            found = {
                place + 0.17 * (index - 1.5): share(study, f"{objective} {schedule}")
                for place, objective in enumerate(OBJECTIVES)
            }
            points = np.array([(place, *value) for place, value in found.items() if value])
            axes.errorbar(*points.T, fmt="os^v"[index], markersize=4, label=schedule)
        random = np.mean(study["returns"]["random"]) / np.mean(study["returns"]["clean"])
        axes.axhline(random, color="grey", linestyle=":", label="random actions")
        axes.set_xticks(range(len(OBJECTIVES)), OBJECTIVES, rotation=45, ha="right")
        axes.set_title(name, fontsize=10)
    panels[0].set_ylabel("retention, with its 95% interval")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="+", metavar="RUN=BUDGET")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--plot", type=Path)
    options, studies = parser.parse_args(), {}
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    for written in options.runs:
        path, _, budget = written.rpartition("=")
        name = Path(path).stem
        saved = options.out / f"{name} at {parse_number(budget):.4g}.json"
        if not saved.exists():
            study = measure(Path(path), parse_number(budget), options.episodes)
            saved.write_text(json.dumps(study))
        studies[name] = json.loads(saved.read_text())
    report(studies)
    if options.plot:
        plot(studies, options.plot)


if __name__ == "__main__":
    main()
