import json
from dataclasses import replace

import pytest
from lxml import etree, html

from robustgate.report.files import write_reports
from robustgate.report.reading import read_run
from robustgate.report.result import Result, Run
from tests.toys import toy

HOSTILE = "=1|<script>alert(1)</script>]]>```\x00\x1b\ud800$\\frac$"
GRID = {
    "check": "nauc",
    "attack": "fgsm",
    "budgets": [0.2],
    "temporal": ["full", "sparse"],
    "min": 0.93,
}
SCREEN = {"check": "acpc_screen", "shift": "bias", "severity": 0.1, "max_ir": 0.3, "min_sr": 0.8}
GAP = {
    "check": "adaptive_gap",
    "attack": "fgsm",
    "budget": 0.1,
    "defense": "gaussian_noise",
    "max": 0.5,
}


def test_names_and_messages_stay_text(tmp_path):
    result = Result(
        HOSTILE, HOSTILE, "test", "fail", notes=[HOSTILE], provenance={"device": HOSTILE}
    )
    result = replace(result, name=HOSTILE)
    write_reports(Run((result,), (HOSTILE,)), tmp_path)
    page = html.parse(tmp_path / "index.html")
    assert not page.findall(".//script")
    assert page.findtext(".//h3").startswith("=1|<script>alert(1)</script>]]>")
    assert etree.parse(tmp_path / "junit.xml").find(".//failure").text.startswith("=1|<script>")
    summary = (tmp_path / "summary.md").read_text()
    outside, fenced, _ = summary.split("````")
    assert "=1\\|\\<script\\>" in outside
    assert "<script>" not in outside
    assert "```" in fenced
    assert json.loads((tmp_path / "results.json").read_text())["checks"][0]["id"] == HOSTILE


def test_a_chart_that_cannot_be_drawn_loses_no_verdict(tmp_path, monkeypatch):
    point = {"budget": 0, "retention": 1, "low": 1, "high": 1}
    details = {"curve": [point, point | {"budget": 1, "retention": None}]}
    result = Result("a", "toy", "nauc", "pass", {"attack": "pgd"}, value=1.0, details=details)
    monkeypatch.setattr("robustgate.report.html.as_svg", lambda _: 1 / 0)
    write_reports(Run((result,)), tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert "verdict: pass" in page
    assert "Retention against budget: no picture" in page


def test_a_picture_that_cannot_be_drawn_changes_no_verdict(project):
    project.thresholds({"check": "clean_return", "min": 99})
    project.write("conftest.py", "import robustgate.api.illustration as x\nx.still = None\n")
    (check,) = project.run().results["checks"]
    assert (check["verdict"], check["value"]) == ("fail", pytest.approx(10))
    assert "TypeError" in check["details"]["worst_episode"]["no_picture"]


@pytest.fixture
def reported(project):
    project.thresholds(
        GRID | {"objective": "policy"},
        SCREEN,
        GAP | {"objective": "policy"},
        victim=toy("LinearWorld", length=20),
    )
    project.write("job.md", "earlier\n")
    project.run(GITHUB_STEP_SUMMARY=str(project.folder / "job.md"))
    return project.folder


@pytest.mark.slow
def test_the_page_and_the_summary(reported):
    page = html.parse(reported / "reports/index.html")
    assert page.findtext(".//h1") == "Do not ship: toy"
    assert [each.text for each in page.findall(".//h2")] == [
        *("What broke", "Still owed", "The closest passes", "Not tested", "toy: 3 of 4 passed"),
        *("Notes", "Words used here", "Provenance"),
    ]
    charts = {
        article.find(".//details[last()]/summary").text.split()[2].partition("[")[0]: caption.text
        for article in page.iter("article")
        for caption in article.findall(".//figure[@class='chart']/figcaption")
    }
    assert charts == {
        "test_nauc": "Retention against budget",
        "test_acpc_screen": "IR against SR",
        "test_adaptive_gap": "With and without the defense",
    }
    summary = (reported / "reports/summary.md").read_text()
    assert (reported / "job.md").read_text() == f"earlier\n\n{summary}"


def test_fingerprints_and_notes_are_given_once(tmp_path):
    served = {"model": "seer", "url": "http://localhost:1/v1"}
    provenance = {"device": "cpu", "victim": served, "fingerprint": {"files": {"bulky.py": "1"}}}
    results = tuple(
        Result(name, name[0], "cvar", "pass", value=1.0, notes=["rare"], provenance=provenance)
        for name in ("a1", "a2", "b1")
    )
    write_reports(Run(results), tmp_path)
    assert (tmp_path / "results.json").read_text().count("bulky.py") == 1
    assert read_run(tmp_path).results == results
    page = (tmp_path / "index.html").read_text()
    assert "bulky.py" not in page
    assert (page.count("rare"), page.count("note: a, b: rare")) == (1, 1)
    assert "Checkpoint: seer, served at http://localhost:1/v1" in page
