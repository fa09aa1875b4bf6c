"""Writes a sweep's tables and plots."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustgate.core.output import MAKER, write_whole
from robustgate.core.secrets import hidden
from robustgate.report.result import plain
from robustgate.tools.sweep.tables import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _cell(value: object) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def sweep_files(folder: Path, victims: Iterable[str]) -> list[Path]:
    """Return every file that a sweep of these victims may write."""
    names = ("episodes.csv", "episodes.json", "summary.csv", "summary.json")
    return [*(folder / name for name in names), *(_plot_path(folder, name) for name in victims)]


def write_sweep(folder: Path, episodes: Iterable[Row], summary: Sequence[Row]) -> None:
    tables = as_tables(folder / "episodes", episodes) | as_tables(folder / "summary", summary)
    write_whole(tables | dict(_plots(folder, summary)))


def as_png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110, metadata={"Software": MAKER})
    return file.getvalue()


def as_tables(stem: Path, rows: Iterable[Row]) -> dict[Path, bytes]:
    """Return the rows as a CSV file and as a JSON file."""
    table, text = hidden(plain(list(rows))), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([table[0]] if table else [])
    writer.writerows(map(_cell, row.values()) for row in table)
    lines = ",\n".join(map(json.dumps, table))
    return {
        stem.with_suffix(".csv"): text.getvalue().encode(errors="replace"),
        stem.with_suffix(".json"): f"[\n{lines}\n]\n".encode(),
    }


def _grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def _plot_path(folder: Path, victim: str) -> Path:
    return folder / (re.sub(r"[^\w-]", "_", victim) + ".png")


def _plots(folder: Path, summary: Sequence[Row]) -> Iterator[tuple[Path, bytes]]:
    """A figure for each victim: a panel an attack, a colour a defense, dashed if adaptive."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    for (victim,), rows in _grouped(summary, "victim").items():
        panels, defenses = (
            _grouped(rows, "attack", "objective", "temporal"),
            _grouped(rows, "defense"),
        )
        columns = min(len(panels), 3)
        height = -(-len(panels) // columns)
        with rc_context({"text.parse_math": False}):
            figure = Figure((4.2 * columns + 3.4, 3.8 * height), layout="constrained")
            grid = figure.subplots(height, columns, sharey=True, squeeze=False).ravel()
            lines = {}
            for axes, (title, points) in zip(grid, panels.items(), strict=False):
                for (defense, attacker), curve in _grouped(points, "defense", "attacker").items():
                    colour = (
                        "black" if defense == "none" else f"C{[*defenses].index((defense,)) - 1}"
                    )
                    style = {"adaptive": "x--", "bare": "+:"}.get(attacker, "o-")
                    budgets, means = ([row[key] for row in curve] for key in ("budget", "mean"))
                    label = f"{defense}, {attacker}" if attacker else defense
                    (lines[label],) = axes.plot(budgets, means, style, color=colour, markersize=3)
                axes.set_title(", ".join(filter(None, title)), fontsize="small")
                axes.set(xlabel="budget", ylabel="mean return")
            for axes in grid[len(panels) :]:
                axes.remove()
            figure.suptitle(victim)
            figure.legend(lines.values(), lines, loc="outside right upper", fontsize="x-small")
            picture = as_png(figure)
        yield _plot_path(folder, victim), picture
