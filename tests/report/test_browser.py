"""The page in Chromium, for each kind of run, at a desktop's and a phone's width."""

import shlex
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from robustgate.cli.main import main
from robustgate.report.files import write_reports
from robustgate.report.reading import read_run
from tests.project import Project

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)> it's $(rm x) & {{ 7*7 }} " + 80 * "w"
GRID = {
    "check": "retention",
    "attack": "fgsm",
    "budget": 0.1,
    "objective": "policy",
    "temporal": ["full", "first_half", "second_half", "sparse", "random"],
    "min": 0.5,
}
MISSED = GRID | {"name": HOSTILE, "budget": 0.5, "temporal": "full", "min": 0.8}
ANSWERS = {
    "red": "Do not ship",
    "green": "May ship",
    "owing": "Not cleared yet",
    "partial": "Not cleared",
    "inconclusive": "Do not ship yet",
    "error": "Do not ship",
}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """One real run has every verdict, and each other kind of run is a part of its results."""
    project = Project(tmp_path_factory.mktemp("gate"))
    project.thresholds(GRID, MISSED, name="first")
    noisy = {"check": "retention", "attack": "gaussian_noise", "budget": 0.01, "min": 0.5}
    project.thresholds(noisy, name="second")
    project.thresholds({"check": "clean_return", "min": 9.99}, name="vague", episodes=8)
    project.thresholds(name="broken", victim={"format": "onnx", "checkpoint": "absent.onnx"})
    project.run("--robust-reports=my reports")
    run = read_run(project.folder / "my reports")
    passes = tuple(result for result in run.results if result.passed)
    green = tuple(result for result in passes if result.victim == "second")
    runs = {
        "green": replace(run, results=green, problems=()),
        "owing": replace(run, results=passes, problems=()),
        "partial": replace(run, results=green, problems=(), left_out=1),
    }
    for verdict in ("inconclusive", "error"):
        own = tuple(result for result in run.results if result.verdict == verdict)
        runs[verdict] = replace(run, results=green + own, problems=())
    for kind, part in runs.items():
        write_reports(part, project.folder / kind)
    return project


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (program := next(found, None)) is None:
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, gated):
    """Open a kind of run's page. The page must log nothing, raise no dialog and request nothing."""
    page, complaints = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, complaints.append)

    def note(request):
        if not (request.url.startswith("data:") or request.is_navigation_request()):
            complaints.append(request.url)

    def opened(kind):
        page.goto((gated.folder / {"red": "my reports"}.get(kind, kind) / "index.html").as_uri())
        return page

    page.on("request", note)
    yield opened
    page.close()
    assert complaints == []


@pytest.mark.parametrize("kind", ANSWERS)
def test_each_kind_of_run_reads_rightly_at_either_width(visit, kind):
    page = visit(kind)
    assert page.inner_text("h1").partition(":")[0] == ANSWERS[kind]
    assert page.locator("#broke").count() == ANSWERS[kind].startswith("Do not ship")
    assert "None of this ran on a real robot" in page.inner_text("#untested")
    assert ("partial run" in page.inner_text("body")) == (kind == "partial")
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert "`" not in page.inner_text("body")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    targets = "[...document.links].map(link => document.getElementById(link.hash.slice(1)))"
    assert page.evaluate(f"{targets}.every(Boolean)")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_teams_text_stays_text(visit):
    assert visit("red").locator("#broke h3").first.inner_text() == f"{HOSTILE} (first)"


def test_a_controllers_link_leads_to_its_grid_and_the_worst_cell_to_its_chart(visit):
    page = visit("owing")
    page.click("#controllers >> text=first")
    worst = page.locator(".grid .worst")
    assert 0 < worst.bounding_box()["y"] < 300
    assert page.locator(".grid td").first.inner_text().startswith("90% worst")
    assert "Each must be at least 50%" in page.inner_text("article:has(.grid)")
    worst.locator("a").click()
    assert page.locator(":target .chart img").is_visible()


def test_each_controller_has_its_own_untested_threats_and_each_is_explained(visit):
    page = visit("owing")
    first, second = (
        page.locator(f".controller:has(h2:text('{name}:')) .untested a").all_inner_texts()
        for name in ("first", "second")
    )
    assert set(first) ^ set(second) == {"fgsm", "gaussian noise"}
    assert {*first, "confidence interval", "objective"} <= {*page.locator("dt").all_inner_texts()}


def copied(page, command):
    """Return what one click selects, which is what a reader then copies."""
    page.set_viewport_size({"width": 360, "height": 740})
    page.locator(command).first.click()
    return shlex.split(page.evaluate("getSelection().toString()"))


def test_the_printed_commands_run_and_leave_the_report_alone(visit, gated, monkeypatch, capsys):
    page, reports = visit("red"), gated.folder / "my reports"
    before = {path: path.read_bytes() for path in reports.iterdir()}
    monkeypatch.chdir(gated.folder)
    program, *arguments = copied(page, "#broke .replay")
    assert (program, main(arguments)) == ("robustgate", 0)
    (written,) = set(reports.iterdir()) - set(before)
    assert Image.open(written).n_frames > 1 and "return 5" in capsys.readouterr().out

    page.locator("#broke summary:text('Figures of')").first.click()
    program, *arguments = copied(page, "#broke .rerun")
    assert (program, gated.run(*arguments).status) == ("pytest", 1)
    assert HOSTILE in {result.name for result in read_run(reports / "rerun").results}
    assert {path: path.read_bytes() for path in before} == before
