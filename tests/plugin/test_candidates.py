"""Which thresholds files face a candidate, and what is refused before any episode."""

import hashlib

import pytest
import yaml

from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from robustgate.core.errors import GateError
from robustgate.plugin.collection import with_candidates
from tests.toys import toy


@pytest.fixture
def family(project):
    for name, bias in {"old": "0", "own": "0.01", "new": "0.3"}.items():
        project.write(f"{name}.txt", bias)
    project.write("victim.yaml", yaml.safe_dump(toy() | {"checkpoint": "old.txt"}))
    victims = {
        "a": "../victim.yaml",
        "b": "../thresholds/../victim.yaml",
        "twin": toy(length=11) | {"checkpoint": "../old.txt"},
        "stranger": toy() | {"checkpoint": "../own.txt"},
    }
    return {k: read_thresholds(project.thresholds(name=k, victim=x)) for k, x in victims.items()}


@pytest.mark.slow
def test_a_candidate_reaches_every_file_and_every_report(project, family):
    outcome = project.run("--robust-checkpoint=a=new.txt")
    values = {each["victim"]: each["value"] for each in outcome.results["checks"]}
    assert values == pytest.approx({"a": 7, "b": 7, "twin": 7.7, "stranger": 9.9}, abs=1e-4)
    assert "a, b, twin: judged on the candidate new.txt" in outcome.results["notes"]
    reports = [project.folder / "reports" / x for x in ("junit.xml", "summary.md", "index.html")]
    for text in (outcome.output, *(each.read_text() for each in reports)):
        assert f"new.txt, sha256 {hashlib.sha256(b'0.3').hexdigest()}" in text
        assert f"own.txt, sha256 {hashlib.sha256(b'0.01').hexdigest()}" in text


def test_only_a_twin_may_have_another_candidate(project, family):
    new, own = project.folder / "new.txt", project.folder / "own.txt"
    faced, _ = with_candidates([*family.values()], {"a": new, "twin": own})
    assert [each.victim.checkpoint for each in faced] == [new, new, own, own]
    with pytest.raises(GateError, match="a and b share the victim"):
        with_candidates([*family.values()], {"a": new, "b": own})


@pytest.mark.parametrize("name", ["thresholds/toy.yml", "thresholds/TOY.yaml", "more/toy.yaml"])
def test_names_that_collide(project, name, capsys):
    first = project.thresholds()
    second = project.write(name, first.read_text())
    assert main(["validate", str(first.parent), str(second.parent)]) == 1
    assert "the same name, 'toy'" in capsys.readouterr().err
    assert main(["validate", str(first), str(first)]) == 0


def test_refusals_come_before_any_episode(project):
    resets = project.folder / "resets"
    project.write("thresholds/A.yml", project.thresholds(name="a").read_text())
    project.thresholds(name="b", victim=toy(marker=str(resets)))
    project.thresholds(name="c", victim=toy() | {"checkpoint": "absent.pt"})
    outcome = project.run("--maxfail=2")
    assert outcome.is_red
    assert "the same name" in outcome.output
    assert "no such file: thresholds/absent.pt" in outcome.output
    assert not resets.exists()
