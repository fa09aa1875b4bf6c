"""`robustgate rank`, on checkpoints whose true order is planted."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robustgate import Gate
from robustgate.cli.main import main
from robustgate.envs.batch import Environment
from robustgate.tools.ranking.entrant import Margin, is_clearly_behind
from tests import toys
from tests.inside import session_of
from tests.toys import toy

RETURN = {"check": "clean_return", "min": 6}
KEPT = {"check": "retention", "attack": "fgsm", "budget": 0.1, "min": 0.7}
ATTACKED = {"check": "cvar", "alpha": 1, "attack": "fgsm", "budget": 0.1, "min": 6}
SAMPLING = {"worst_return": 0}
# Each is off by this share of the right action, and overreacts to an attack by as much.
EXCESS = [2.5, 1.6, 1.1, 0.8, 0.5, 0.3, 0.1, 0.2, 0.6, 1.2]


def overreacting(checkpoint):
    return toys.linear(gain=1 + float(checkpoint.read_text()))


def victim(checkpoint):
    return toy(f"{__file__}:overreacting") | {"checkpoint": str(Path(checkpoint).absolute())}


@pytest.fixture
def rank(project, monkeypatch, capsys):
    """Gives the exit status, the CSV's rows by checkpoint, and what was printed."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # As on a registered task. A team's own costs each gate more, which would flatter the ranking.
    monkeypatch.setattr(Environment, "is_own", False)

    def run(files, *options, requirements=(RETURN, ATTACKED), **keys):
        released = project.write("released.txt", "0.05")
        project.thresholds(*requirements, **{"victim": victim(released), **SAMPLING, **keys})
        for name, content in files.items():
            project.write(f"run/{name}", str(content))
        status = main(["rank", "thresholds/toy.yaml", "run", "--no-cache", *options])
        table = Path("reports/rankings/toy/ranking.csv")
        rows = csv.DictReader(table.read_text().splitlines(True) if table.exists() else [])
        return status, {row["checkpoint"]: row for row in rows}, "".join(capsys.readouterr())

    return run


def column(rows, key):
    return {name: row[key] for name, row in rows.items()}


@pytest.mark.slow
def test_it_finds_the_best_of_ten_at_under_half_the_cost_of_gating_each(rank, monkeypatch):
    steps, step = [], toys.Track.step
    monkeypatch.setattr(toys.Track, "step", lambda *given: steps.append(1) or step(*given))
    files = {f"model_{100 * place}.txt": each for place, each in enumerate(EXCESS, 1)}
    # The attack's random direction hides the third best's gap of 0.2 on 32 episodes.
    status, rows, _ = rank(files, "--episodes=64")
    ranking_cost, gated = len(steps), {}
    for name in files:
        gate = Gate(victim(f"run/{name}"), requirements=[RETURN, ATTACKED], **SAMPLING)
        session_of(gate).begin_test(is_stock=True, has_fixtures=False)  # as pytest runs it
        gated[name] = {session_of(gate).judge(x).verdict for x in session_of(gate).thresholds.cases}
    assert ranking_cost < (len(steps) - ranking_cost) / 2
    best, *others = rows.values()
    assert (status, best["step"], best["place"], best["verdict"]) == (0, "700", "best", "pass")
    assert {row["step"] for row in others if row["place"] != "worse"} <= {"800"}  # the runner-up
    for row in others:
        assert row["verdict"] in {"not judged", *gated[row["checkpoint"]]} - {"pass"}
    assert Image.open("reports/rankings/toy/ranking.png").width > 600


@pytest.mark.slow
def test_copies_tie_and_a_broken_one_stops_nothing_and_names_stay_text(rank):
    files = {"=1+1.txt": 0.1, "copy\x1b.txt": 0.1, "cut.txt": "half a file", "poor.txt": 0.9}
    status, rows, output = rank(files)
    places = {"'=1+1.txt": "best", "copy\x1b.txt": "tied", "poor.txt": "worse", "cut.txt": "broken"}
    assert (status, column(rows, "place")) == (0, places)
    assert list(column(rows, "verdict").values()) == ["pass", "not judged", "not judged", "error"]
    assert "cannot be told apart from it: copy\\x1b.txt." in output
    assert "cut.txt: " in output
    assert "\x1b" not in output


@pytest.mark.slow
def test_the_best_has_the_widest_narrowest_margin_and_can_still_fail(rank):
    """Doing less than is right earns less, and an attack then moves it less."""
    files = {"exact.txt": 0, "timid.txt": -0.5}
    strict = KEPT | {"budget": 0.3, "min": 0.99}
    status, rows, output = rank(files, requirements=(RETURN, strict))
    assert (status, rows["timid.txt"]["place"], rows["timid.txt"]["verdict"]) == (1, "best", "fail")
    assert float(rows["exact.txt"]["margin"]) == pytest.approx((0.7 - 0.99) / 0.99, abs=1e-4)
    assert "may not ship" in output


class Flattering(toys.Track):
    """Pays on any episodes but the gate's own."""

    def reset(self, *, seed=None, options=None):
        self.shift = 0 if (seed or 0) > 10_000 else -0.5
        return super().reset(seed=seed)


@pytest.mark.slow
def test_only_fresh_episodes_make_a_pass(rank):
    task = victim("released.txt") | {"env": {"id": f"{__file__}:Flattering"}}
    status, rows, _ = rank({"a.txt": 0, "b.txt": 0.1}, requirements=[RETURN], victim=task)
    assert float(rows["a.txt"]["margin"]) == pytest.approx(4 / 6, abs=1e-4)
    assert (status, column(rows, "verdict")) == (1, {"a.txt": "fail", "b.txt": "not judged"})


@pytest.mark.slow
def test_several_confirmations_share_the_error(rank):
    """No failure in 32 episodes shows a rate under 10% at 5%, and not at 2.5%."""
    safe = {"check": "violation_rate", "violation": {"info": "far"}, "max": 0.1}
    files, keys = {"a.txt": 0, "b.txt": 0.1}, {"requirements": [safe], "episodes": 32}
    assert rank(files, **keys)[0] == 0
    status, rows, _ = rank(files, "--confirm", "2", **keys)
    assert (status, set(column(rows, "verdict").values())) == (1, {"inconclusive"})


@pytest.mark.slow
def test_a_breaking_point_orders_by_its_required_level(rank):
    holds = {"check": "cvar", "alpha": 1, "min": 4}
    point = {
        "check": "breaking_point",
        "attack": "fgsm",
        "levels": [0.2],
        "holds": holds,
        "min": 0.2,
    }
    status, rows, _ = rank({"a.txt": 0.5, "b.txt": 0}, requirements=[point])
    assert (status, column(rows, "place")) == (0, {"b.txt": "best", "a.txt": "worse"})
    assert float(rows["b.txt"]["value of breaking_point"]) == pytest.approx(8, abs=1e-3)


@pytest.mark.slow
def test_a_refusal_leaves_no_earlier_pass(rank):
    assert rank({"a_1.txt": 0.1})[0] == 0
    status, rows, _ = rank({}, "--device", "cuda:99")
    assert (status, rows) == (1, {})


@pytest.mark.slow
def test_with_nothing_to_play_it_is_red(rank):
    status, rows, output = rank({"a.txt": "?"})
    assert (status, column(rows, "verdict")) == (1, {"a.txt": "error"})
    shutil.rmtree("run")
    status, _, output = rank({"notes.md": ""})
    assert (status, "found no checkpoint like released.txt" in output) == (1, True)


def test_noise_alone_is_rarely_called_worse_and_a_real_gap_is():
    def margins(rows):
        return [
            Margin(x, row.mean(), by_episode=row, distinct=tuple(range(8)))
            for x, row in enumerate(rows)
        ]

    generator, equal, apart = np.random.default_rng(0), 0, 0
    for _ in range(500):
        ours, theirs = generator.normal(size=(2, 1, 8)) + np.zeros((2, 4, 8))
        ours = ours + generator.normal(size=(4, 8))
        equal += is_clearly_behind(margins(ours), margins(theirs), 0.05)
        apart += is_clearly_behind(margins(ours - 3), margins(theirs), 0.05)
    assert (equal <= 25, apart > 475) == (True, True)
