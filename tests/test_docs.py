"""The manual's examples, read out of its pages."""

import re
import runpy

import numpy as np
import pytest
import yaml

from robustgate import Gate
from robustgate.api.thresholds import read_thresholds
from robustgate.checks.base import CHECKS
from robustgate.formats.reading import read_victim
from robustgate.threats.base import THREATS
from robustgate.tools.sweep.settings import read_sweep
from tests.bodies import MASS, STEP, body
from tests.project import ROOT
from tests.threats.watching import watch
from tests.toys import toy

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.stem not in ("ci", "extending", "tutorial-lerobot")
        for number, text in enumerate(blocks(page, "yaml"))
    ],
)
def test_a_yaml_example_is_valid(tmp_path, text):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    path, keys = tmp_path / "thresholds/example.yaml", yaml.safe_load(text)
    path.parent.mkdir()
    path.write_text(text)
    reader = (
        read_sweep if "victims" in keys else read_victim if "format" in keys else read_thresholds
    )
    assert reader(path)


def test_the_ci_examples_are_yaml_that_merges_shards():
    assert [
        "robustgate report" in str(yaml.safe_load(x)) for x in blocks("docs/ci.md", "yaml")
    ] == [True] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_reference_is_what_the_registries_hold():
    written = runpy.run_path(ROOT / "scripts/write_reference.py")["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == written + "\n", "run `make schemas`"


@pytest.mark.slow
def test_the_test_examples_pass(project):
    project.thresholds(name="lander_ppo", victim=toy(length=200), worst_return=0)
    project.write("robustness_tests/test_own.py", blocks("docs/python.md", "python")[0])
    project.write("robustness_tests/test_property.py", blocks("docs/fuzzing.md", "python")[0])
    outcome = project.run()
    assert (outcome.status, len(outcome.checks)) == (0, 5)


def test_the_notebook_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(blocks("docs/python.md", "python")[1])
    assert capsys.readouterr().out.splitlines()[1].startswith("retention ")


def test_the_defense_examples(tmp_path):
    (tmp_path / "own.py").write_text(blocks("docs/defenses.md", "python")[0])
    for defense in ({"name": "dead_zone", "width": 0}, {"name": "Exponential", "keep": 0}):
        defense["name"] = f"{tmp_path}/own.py:{defense['name']}"
        assert Gate(toy(), episodes=4).defense_cost(defense=defense).measure().value == 0


@pytest.fixture
def extended(project):
    project.write("thresholds/own.py", "\n\n".join(blocks("docs/extending.md", "python")))
    project.write("thresholds/gains.json", "[0.4, -0.3, 0.2, 0.1]")
    project.write("thresholds/mine.yaml", blocks("docs/extending.md", "yaml")[0])
    return project


@pytest.mark.slow
def test_every_extension_works_under_xdist(extended):
    outcome = extended.run("-n", "2")
    assert outcome.status == 0, outcome.output
    values = {
        check["id"].partition("[")[2][:-1]: check["value"] for check in outcome.results["checks"]
    }
    assert values["mine-pgd-push_right-full-0.1"] == pytest.approx(0.9, abs=1e-4)
    assert values["mine-two_jumps-policy-full-0.1"] == pytest.approx(0.9, abs=1e-4)
    assert values["mine-weak_signal_corruption-full-0.2"] == pytest.approx(1 - 0.2 * 0.26, abs=0.01)
    assert len(values) == 5


def overspending(observation, loss, budget, noise):
    return observation + 100


def test_the_budget_is_enforced_on_a_teams_attack():
    clean, received = watch(
        toy(), {"name": f"{__file__}:overspending", "mask": [0]}, 0.1
    ).observations
    assert np.allclose(np.abs(received - clean), [0, 0.1, 0.1, 0.1], atol=1e-6)


def test_the_threat_and_the_check_of_the_architecture_page(monkeypatch):
    page = {}
    monkeypatch.setitem(THREATS, "cargo", None)  # so that the page's own entry is undone
    exec("\n".join(blocks("docs/architecture.md", "python")), page)
    loaded = watch(body(), "cargo", 2.0)
    for record, speed in zip(loaded.records, loaded.steps[1].timestep.clean[:, 0], strict=True):
        assert speed == pytest.approx(STEP / (MASS + 2 * record.draws["cargo.share"]), rel=1e-4)
    monkeypatch.setitem(THREATS, "drift", page["Drift"])
    monkeypatch.setitem(CHECKS, "early_end", page["EarlyEnd"])
    requirements = [
        {"check": "retention", "attack": {"name": "drift", "gain": 2}, "budget": 0.05, "min": 0.6},
        {"check": "early_end", "attack": "drift", "budget": 0.1, "before": 4, "max": 0.5},
    ]
    kept, early = Gate(toy(length=0), worst_return=0, requirements=requirements).verify()
    assert kept.value == pytest.approx(0.9, abs=1e-5)
    assert (early.value, early.details["shortest"]) == (7 / 32, 3)
