"""What the page tells someone who signs a release."""

import base64
import io
import re
from dataclasses import replace
from typing import ClassVar

import av
import numpy as np
import pytest
from lxml import html

from robustgate import Gate
from robustgate.checks.wording import apart, budget_text, percent
from robustgate.core.output import OWED, is_ours
from robustgate.evaluation.film.video import pace
from robustgate.evaluation.pictures import feature_labels
from robustgate.evaluation.replay import Replay
from robustgate.report.ci import markdown_document
from robustgate.report.coverage import tried, untested
from robustgate.report.felling import felling_charts
from robustgate.report.files import write_reports
from robustgate.report.html import as_svg
from robustgate.report.reading import read_run
from robustgate.report.result import Run, sentence
from robustgate.report.text import listing
from robustgate.threats.base import THREATS, Threat
from robustgate.vlm.settings import VLM_ATTACKS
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
            assert debt[1:] in text and "May ship" not in text
    training = {"adversary": "a", "score": "return", "clean": 1, "steps": [1], "scores": [1]}
    training |= {"kept": 1, "mover": "fgsm", "stopped": "it stalled"}
    planned = replace(kept, id="planned", details=kept.details | {"training": [training]})
    assert page_of(tmp_path, kept, planned).findtext(".//h1").startswith("May ship")
    assert "**May ship.**" in (tmp_path / "summary.md").read_text()


def test_a_partial_run_may_not_ship(tmp_path, kept):
    write_reports(Run((kept,), left_out=1), tmp_path)
    assert "May ship" not in (tmp_path / "index.html").read_text()


def gaps(*results):
    return {name for names in untested(results).values() for name in names}


@pytest.mark.parametrize(
    "change",
    [
        {"verdict": "error"},
        {"verdict": "unreliable"},
        {"check": "acpc_screen"},
        {"params": {"attack": "fgsm", "budget": 0}},
    ],
)
def test_a_threat_that_may_not_have_struck_was_not_tested(kept, change):
    assert gaps(replace(kept, **change)) - gaps(kept) == {"fgsm"}


def test_one_threat_hides_none_of_its_family(kept):
    late = replace(kept, params={"attack": "latency", "budget": 20, "after": {"bias": 1}})
    assert gaps(kept) - gaps(late) == {"latency", "bias"}
    assert {"delay", "inference_delay", "pgd", "learned"} <= gaps(late) & gaps(kept)


def test_an_attack_that_had_a_stand_in_was_not_tested(kept):
    met = tried([replace(kept, details=kept.details | {"gradient_free": True})])
    assert met == ["square at 2/255"]


def test_a_tested_threat_has_its_highest_severity_in_each_unit(kept):
    met = [
        {"attack": "latency", "budget": 40, "after": {"payload": 3}},
        {"attack": "latency", "budget": 20},
        {"attack": "noise", "budgets": [0.1, 0.2]},
        {"attack": "noise", "budget": 2, "scale": "std"},
    ]
    unsound = replace(kept, params={"attack": "latency", "budget": 90}, verdict="unreliable")
    assert tried([unsound, *(replace(kept, params=params) for params in met)]) == [
        "latency at 40 ms",
        "noise at 0.2 and at 2 standard deviations",
        "payload at 3 kg",
    ]


def test_a_severity_that_failed_does_not_read_as_withstood(kept):
    shoved = replace(kept, params={"attack": "push", "budget": 2})
    assert tried([replace(shoved, verdict="fail"), shoved]) == ["push at 2 m/s (failed)"]
    bounds = {"value": 0, "low": 0, "high": 1, "episodes": 32}
    levels = [bounds | {"severity": x, "verdict": y} for x, y in [(0.5, "pass"), (1.5, "fail")]]
    bracket = replace(shoved, check="breaking_point", details={"levels": levels, "held": 0.5})
    assert tried([bracket]) == ["push at 0.5 m/s"]


def test_only_what_cannot_apply_is_left_out(kept):
    assert not {"blur", "push", "stairs", "typos", "colours", "start_pose"} & gaps(kept)
    seeing = Gate(toy("viewer", "Screen"), worst_return=0).clean_return().measure()
    assert "blur" in gaps(seeing)
    assert gaps(replace(kept, provenance={})) == set(THREATS) - {"fgsm"}
    stored = replace(kept, provenance={"victim": {"env": {"id": "robot"}}})  # as releases did
    assert {"stairs", "push"} <= gaps(stored) and "blur" not in gaps(stored)


def test_a_new_threat_is_listed_and_explained_by_itself(tmp_path, kept, monkeypatch):
    class Hail(Threat):
        PHRASE: ClassVar[str] = "in {amount} of hail"

    monkeypatch.setitem(THREATS, "hail", Hail)
    page = page_of(tmp_path, kept).getroot()
    assert "Other threats: hail." in page.get_element_by_id("untested").text_content()
    assert page.get_element_by_id("w-hail").findtext("dd") == "In X of hail."


def test_the_closest_pass_is_the_one_whose_confidence_bound_is_nearest(tmp_path, kept):
    certain = replace(kept, name="certain", value=0.9, low=0.89, high=0.91, min=0.8)
    vague = replace(kept, name="vague", value=0.11, low=0.0, high=0.279, min=None, max=0.3)
    closest = page_of(tmp_path, certain, vague).getroot().get_element_by_id("closest")
    assert [link.text for link in closest.iter("a")] == ["vague", "certain"]
    assert "as high as 27.9%, against a limit of 30%" in closest.text_content()


def test_the_terminal_and_the_summary_have_the_grid_and_each_red_cell(kept):
    def cell(objective, temporal, value):
        params = kept.params | {"objective": objective, "temporal": temporal}
        verdict, name = "pass" if value > 0.5 else "fail", "a\n::error::\x1b[2J\u202e"
        figures = {"value": value, "low": value - 0.1, "high": value + 0.1}
        return replace(kept, name=name, id=objective, params=params, verdict=verdict, **figures)

    cells = [cell("value", "first_half", 0.9), cell("value", "full", 0.2)]
    lines = [line for line, _ in listing([*cells, cell("policy", "full", 0.8)])]
    assert lines[1].endswith("Each must be at least 50%.")
    assert [line.split() for line in lines[2:5]] == [
        ["full", "first_half"],
        ["policy", "80%", "-"],
        ["value", "20%", "fail", "*", "90%"],
    ]
    assert "The worst is value, full: 20% (from 10% to 30%)." in lines[5]
    assert sentence(cells[1]) in lines[6] and len(lines) == 8
    assert all(line.isprintable() for line in lines)
    summary = markdown_document(Run((*cells, cell("policy", "full", 0.8))))
    assert "\n".join(line[8:] for line in lines[2:6]) in summary and "\n::" not in summary


def test_a_figure_without_an_interval_is_not_called_a_bound(tmp_path, kept):
    page = page_of(tmp_path, replace(kept, value=0.9, low=0.9, high=0.9))
    closest = page.getroot().get_element_by_id("closest").text_content()
    assert "kept 90%" in closest and "true figure" not in closest and "from 90%" not in closest


def test_a_push_of_one_size_is_not_called_the_smallest(kept):
    blow = {"blow": {"fault": "push", "towards": 90, "severity": 6}}
    shoved = replace(kept, params={"attack": "push", "budget": 6}, failures=[blow])
    (chart,) = felling_charts(shoved)
    said = chart.title + as_svg([chart]).decode()
    assert "Only 6 m/s was tried" in said and "smallest" not in said.lower()


def test_a_breaking_point_says_what_was_measured(kept):
    holds = {"check": "violation_rate", "max": 0.2, "violation": {"terminated": True}}
    levels = [
        {"severity": kg, "value": share, "low": 0, "high": 1, "verdict": verdict, "episodes": 32}
        for kg, share, verdict in [(8, 0, "pass"), (12, 0.75, "fail")]
    ]
    details = {"levels": levels, "held": 8, "broke": 12, "limit": 0.2, "ending": "fell"}
    params = {"attack": "payload", "holds": holds}
    result = replace(kept, check="breaking_point", params=params, details=details, value=8, min=4)
    assert sentence(result) == (
        "Carrying 8 kg, it fell in 0 of 32 episodes, but at 12 kg it fell in 24 of 32 episodes; "
        "up to 4 kg, at most 20% may."
    )


@pytest.mark.parametrize(
    ("frames", "steps", "seconds", "said"),
    [(100, 100, 0.02, "slowed 3.3 times"), (120, 1200, 0.02, "sped up 3 times")],
)
def test_a_video_says_how_fast_it_plays(frames, steps, seconds, said):
    assert pace(frames, steps, seconds) == said


@pytest.mark.parametrize("release", ["1bbcc78", "74e8974"])
def test_an_earlier_releases_results_still_make_a_page(tmp_path, external, release):
    stored = read_run(external / "released" / release / "project/releases/v1")
    text = page_of(tmp_path, *stored.results).getroot().text_content()
    assert all(sentence(result) in text for result in stored.results)
    assert "None of this ran on a real robot" in text


def test_a_pass_on_a_screen_alone_says_so_first(tmp_path, kept):
    screen = replace(kept, id="screen", check="acpc_screen", details={})
    first_screen = page_of(tmp_path, screen).getroot().text_content().partition("With its")[0]
    assert "Only a screen on logs" in first_screen
    assert "a screen on logs" not in page_of(tmp_path, screen, kept).getroot().text_content()


def test_a_vision_language_model_has_gaps_of_its_own(kept):
    signed = replace(kept, check="attack_success_rate", params={"attack": "figstep"}, details={})
    assert gaps(signed) == set(VLM_ATTACKS) - {"figstep"}


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_fall_is_filmed_though_the_victim_has_no_camera(project):
    episode, page = fallen(project)
    with av.open(io.BytesIO(base64.b64decode(episode["video"]))) as video:
        frames = [each.to_ndarray(format="gray") for each in video.decode(video=0)]
    assert 10 < len(frames) <= 140
    assert abs(frames[0].astype(int) - frames[-1]).mean() > 2
    (project.folder / "film.webm").write_bytes(base64.b64decode(episode["video"]))
    assert is_ours(project.folder / "film.webm")  # or a second `replay` could not replace it
    assert re.search(r"it fell at \d\.\d\d s.*The push of 4 m/s came at \d\.\d\d s from", page)
    assert "step" not in episode["story"] and "Playback: slowed " in page
    with av.open(io.BytesIO(base64.b64decode(episode["video"]))) as video:
        views = [frame.to_ndarray(format="rgb24")[30:255] for frame in video.decode(video=0)]
    is_arrow = (np.array(views) > [220, 190, -1]).all(-1) & (np.array(views)[..., 2] < 110)
    clean, threatened = is_arrow[..., :316].sum((1, 2)), is_arrow[..., 328:632].sum((1, 2))
    assert threatened[0] == 0 and threatened.max() > 50 > clean.max()
    assert "<video" in page


@pytest.mark.slow
def test_without_an_encoder_the_page_says_so(project):
    project.write("conftest.py", "import sys\nsys.modules['av'] = None\n")
    episode, page = fallen(project)
    assert "video" not in episode
    assert "<video" not in page
    assert "no video" in page.lower()


def test_a_robots_features_are_named_by_term_and_joint():
    runner = Gate(ROOT / "fixtures/quadruped/victim.yaml")._session.runner
    simulator = runner.loaded.environment.simulator
    labels = feature_labels(Replay(None, None, runner.shipped.sensors, simulator.feature_names))
    assert labels[:2] == ["base_lin_vel: x", "base_lin_vel: y"]
    assert labels[12] == f"joint_pos_rel: {simulator.action_names[0]}"
    assert labels[-1] == f"last_action: {simulator.action_names[-1]}"


def test_a_landers_step_is_known_though_its_reset_takes_one():
    from gymnasium.envs.box2d.lunar_lander import FPS

    runner = Gate(ROOT / "fixtures/lander_ppo/victim.yaml")._session.runner
    assert runner.loaded.environment.simulator.control_dt == 1 / FPS
