"""What the page tells someone who signs a release."""

import base64
import io
from dataclasses import replace

import av
import pytest
from lxml import html

from robustgate import Gate
from robustgate.checks.wording import apart, budget_text, percent
from robustgate.core.output import OWED, is_ours
from robustgate.report.files import write_reports
from robustgate.report.html import untested
from robustgate.report.result import Run, sentence
from robustgate.vlm.requirements import SceneDetails
from tests.project import ROOT
from tests.toys import toy

SHOVED = {"check": "violation_rate", "violation": "terminated", "fault": "push", "severity": 4}


@pytest.fixture(scope="module")
def kept():
    gate = Gate(toy(), worst_return=0)
    return gate.retention(attack="fgsm", objective="policy", budget=2 / 255).require(min=0.5)


def page_of(folder, *results):
    write_reports(Run(results), folder)
    return html.parse(folder / "index.html")


@pytest.mark.parametrize(("budget", "text"), [(2 / 255, "2/255"), (0.2, "0.2"), (0.0078, "0.0078")])
def test_a_budget_reads_as_it_was_written(budget, text):
    assert budget_text(budget) == text


def test_a_near_miss_does_not_read_as_the_limit():
    assert apart(0.79996, 0.8, percent) == "79.996%"


def test_every_report_has_the_same_sentence(tmp_path, kept):
    red = replace(kept, verdict="fail", min=0.999)
    said = sentence(red)
    assert said == (
        "With its observations moved up to 2/255 by fgsm (objective policy), it kept 99.2% of its "
        "clean return; it must keep at least 99.9%."
    )
    assert said in page_of(tmp_path, red).getroot().text_content()
    assert said in (tmp_path / "junit.xml").read_text()
    assert said in (tmp_path / "summary.md").read_text().replace("\\", "")


@pytest.mark.parametrize("verdict", ["fail", "inconclusive", "unreliable", "error"])
def test_only_a_pass_may_ship(tmp_path, kept, verdict):
    kept = replace(kept, params={"attack": "noise", "budget": 0.1})
    assert page_of(tmp_path, kept).findtext(".//h1").startswith("May ship")
    other = replace(kept, id="other", verdict=verdict, notes=["why"])
    assert page_of(tmp_path, kept, other).findtext(".//h1").startswith("Do not ship")


def test_a_pass_that_asks_for_more_testing_may_not_ship_yet(tmp_path, kept):
    noisy = replace(kept, id="noisy", params={"attack": "noise", "budget": 0.1})
    screen = replace(noisy, check="acpc_screen", details={})
    unthreatened = replace(noisy, id="tail", check="cvar", params={"attack": None})
    indebted = replace(noisy, notes=[f"{OWED}Measure it again."])
    for results, debt in [
        ((kept, noisy), "only greedy attacks"),
        ((screen, unthreatened), "only a screen"),
        ((indebted,), "Measure it again."),
    ]:
        page = page_of(tmp_path, *results)
        assert page.findtext(".//h1").startswith("Not cleared yet")
        assert page.findtext(".//h2") == "Still owed"
        for name in ("index.html", "summary.md", "junit.xml", "results.json"):
            text = (tmp_path / name).read_text()
            assert debt in text and "May ship" not in text
    training = {"adversary": "a", "score": "return", "clean": 1, "steps": [1], "scores": [1]}
    training |= {"kept": 1, "mover": "fgsm", "stopped": "it stalled"}
    planned = replace(kept, id="planned", details=kept.details | {"training": [training]})
    assert page_of(tmp_path, kept, planned).findtext(".//h1").startswith("May ship")
    assert "**May ship.**" in (tmp_path / "summary.md").read_text()


def test_a_partial_run_may_not_ship(tmp_path, kept):
    write_reports(Run((kept,), left_out=1), tmp_path)
    assert "May ship" not in (tmp_path / "index.html").read_text()


def test_a_threat_that_ended_in_an_error_was_not_tested(kept):
    attacker = "an attacker on its observations"
    assert attacker not in untested([kept])
    assert "an attacker that plans ahead" in untested([kept])
    assert attacker in untested([replace(kept, verdict="error")])


def test_a_pass_on_a_screen_alone_says_so_first(tmp_path, kept):
    screen = replace(kept, id="screen", check="acpc_screen", details={})
    first_screen = page_of(tmp_path, screen).getroot().text_content().partition("closest passes")[0]
    assert "only a screen on logs" in first_screen
    assert "only a screen" not in page_of(tmp_path, screen, kept).getroot().text_content()


def test_a_vision_language_model_has_gaps_of_its_own(kept, monkeypatch):
    monkeypatch.setattr(
        "robustgate.report.html.details_of", lambda _: SceneDetails.model_construct()
    )
    gaps = untested([replace(kept, params={"attack": "figstep"})])
    assert "a note in the question" in gaps and "text in the image" not in gaps


def test_a_thousand_requirements_make_a_small_page(tmp_path, kept):
    verdicts = ("pass", "fail")
    page_of(tmp_path, *(replace(kept, id=f"t{n}", verdict=verdicts[n % 2]) for n in range(1000)))
    assert (tmp_path / "index.html").stat().st_size < 5e6


def fallen(project):
    victim = str(ROOT / "fixtures/quadruped_unpushed/victim.yaml")
    project.thresholds(SHOVED | {"max": 0.3}, victim=victim, episodes=8)
    (check,) = project.run().results["checks"]
    assert check["verdict"] == "fail"
    return check["details"]["worst_episode"], (project.folder / "reports/index.html").read_text()


def test_a_fall_is_filmed_though_the_victim_has_no_camera(project):
    episode, page = fallen(project)
    with av.open(io.BytesIO(base64.b64decode(episode["video"]))) as video:
        frames = [each.to_ndarray(format="gray") for each in video.decode(video=0)]
    assert 10 < len(frames) <= 140
    assert abs(frames[0].astype(int) - frames[-1]).mean() > 2
    (project.folder / "film.webm").write_bytes(base64.b64decode(episode["video"]))
    assert is_ours(project.folder / "film.webm")  # or a second `replay` could not replace it
    assert "it fell at step" in episode["story"]
    assert "<video" in page


def test_without_an_encoder_the_page_says_so(project):
    project.write("conftest.py", "import sys\nsys.modules['av'] = None\n")
    episode, page = fallen(project)
    assert "video" not in episode
    assert "<video" not in page
    assert "no video" in page.lower()
