import csv
import json
import os
import subprocess
import sys
import time

import pytest
import yaml
from PIL import Image

from robustgate.cli.main import main
from tests.project import ROOT
from tests.toys import toy

IDENTITY = {"name": "normalize_clip", "low": -9, "high": 9}


@pytest.fixture
def sweep(tmp_path):
    def write(**settings):
        data = {"victims": {"toy": toy()}, "attacks": "fgsm", "budgets": [0.1, 0.4], "episodes": 4}
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump(data | settings, sort_keys=False))
        return ["sweep", str(tmp_path / "grid.yaml"), "--out", str(tmp_path / "out")]

    return write


def table(tmp_path, name):
    return json.loads((tmp_path / "out" / f"{name}.json").read_text())


def test_the_tables_hold_the_closed_forms(sweep, tmp_path):
    victims = {"=toy": toy()}
    assert (
        main(sweep(victims=victims, defenses=[IDENTITY], seeds=[0, 1], violation={"info": "far"}))
        == 0
    )
    episodes, summary = table(tmp_path, "episodes"), table(tmp_path, "summary")
    assert len(episodes) == 3 * 3 * 2 * 4
    assert {row["reset_seed"] for row in episodes} == {0, 1, 2, 3, 10007, 10008, 10009, 10010}
    expected = {
        **dict(budget=0.4, episodes=8, mean=6, median=6, cvar=6, success_rate=0, violation_rate=0),
        **dict(retention=0.6, normalised_drop=0.4, nauc=0.8, sensitivity=-1, attacked_share=1),
        **dict(defense_cost=0, defense_recovery=0, relative_gain=0, adaptive_gap=0),
    }
    assert summary[-1]["attacker"] == "adaptive"
    assert {key: summary[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    with (tmp_path / "out/summary.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["victim"], float(last["nauc"])) == ("'=toy", summary[-1]["nauc"])
    assert Image.open(tmp_path / "out/_toy.png").convert("L").getextrema() == (0, 255)


def test_negative_returns_give_no_ratio(sweep, tmp_path):
    assert main(sweep(victims={"toy": toy(shift=-2)})) == 0
    assert {row["nauc"] for row in table(tmp_path, "summary")} == {None}


def test_a_killed_sweep_keeps_what_it_finished(sweep, tmp_path):
    resets = tmp_path / "resets"
    arguments = sweep(
        victims={"toy": toy(marker=str(resets), length=60)}, attacks=["pgd", "square"], episodes=33
    )
    command = [sys.executable, "-m", "robustgate", *arguments]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        while process.poll() is None and len(list(tmp_path.glob("out/blocks/*.json"))) < 4:
            time.sleep(0.01)
        process.kill()
    finished = len(list(tmp_path.glob("out/blocks/*.json"))) - 1  # one is the test of seeding
    resets.unlink()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert resets.read_text().split().count("32") == 7 - finished < 5
    assert len(table(tmp_path, "summary")) == 6


def test_a_time_limit_writes_what_there_is(sweep, tmp_path, capsys):
    main(sweep())
    assert main([*sweep(attacks=["fgsm", "pgd"]), "--minutes", "0"]) == 1
    assert "unfinished: 2 conditions" in capsys.readouterr().out
    assert {row["attack"] for row in table(tmp_path, "summary")} == {"fgsm"}


def test_a_changed_victim_is_measured_again(sweep, tmp_path):
    for bias, clean in [("0", 10), ("0.5", 5)]:
        (tmp_path / "bias.txt").write_text(bias)
        main(sweep(victims={"toy": toy() | {"checkpoint": "bias.txt"}}))
        assert table(tmp_path, "summary")[0]["mean"] == pytest.approx(clean)


def test_one_broken_victim_leaves_the_others(sweep, tmp_path, capsys):
    assert main(sweep(victims={"broken": toy("absent"), "toy": toy()})) == 1
    assert "broken: " in capsys.readouterr().err
    assert {row["victim"] for row in table(tmp_path, "summary")} == {"toy"}


def test_a_typo_names_its_line(sweep, tmp_path, capsys):
    assert main(sweep(victims={"toy": {"attacks": "pdg", "victim": toy()}})) == 1
    assert "grid.yaml:3: attacks.name: unknown attack 'pdg'" in capsys.readouterr().err


def misleading(observation):
    return 2 * observation.detach() - observation


def test_a_shipped_defense_is_also_attacked_by_ignoring_it(sweep, tmp_path):
    victim = toy("Valued") | {"defense": f"{__file__}:misleading"}
    main(sweep(victims={"toy": victim}, objectives="value"))
    assert {row["attacker"] for row in table(tmp_path, "summary")} == {"", "bare"}
