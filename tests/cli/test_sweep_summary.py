import pytest
import yaml

from robustgate.cli.main import main
from tests.toys import toy


@pytest.mark.slow
def test_a_sweep_prints_each_curve(tmp_path, capsys):
    """On Track, a budget of e costs e of each of ten steps."""
    grid = {"victims": {"toy": toy()}, "attacks": "fgsm", "budgets": [0.1, 0.4], "episodes": 4}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid))
    assert main(["sweep", str(tmp_path / "grid.yaml"), "--out", str(tmp_path / "out")]) == 0
    title, heading, curve, *_ = capsys.readouterr().out.splitlines()
    assert title == "toy: mean return at each budget, over 4 episodes"
    assert " ".join(heading.split()).startswith("attack objective at 0 at 0.1 at 0.4 nAUC")
    attack, objective, *figures = curve.split()[:6]
    assert (attack, objective, list(map(float, figures))) == ("fgsm", "policy", [10, 9, 6, 0.8])
