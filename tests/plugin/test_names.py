"""`name:` on a requirement, and `fault:` in the place of `attack:`."""

from xml.etree import ElementTree

import pytest
import yaml

from robustgate import Gate, GateError
from robustgate.api.thresholds import read_thresholds
from tests.toys import toy

KEPT = {"check": "retention", "attack": "fgsm", "objective": "policy", "budget": 0.1, "min": 0.5}


def names(project, **keys):
    return [x.name for x in read_thresholds(project.thresholds(KEPT | keys)).cases]


def test_every_report_leads_with_the_name_as_text(project):
    name = "<b>Stays</b> | *up* & \x1b[2J $x$"
    shown = name.replace("\x1b", "\ufffd")
    project.thresholds(KEPT | {"name": name, "min": 0.99}, {"check": "clean_return", "min": 5})
    outcome, reports = project.run(), project.folder / "reports"
    test = "test_retention[toy-fgsm-policy-full-0.1]"
    assert {x: each["name"] for x, each in outcome.checks.items()} == {
        test: name,
        "test_clean_return[toy]": "",
    }
    assert f"  fail  {shown}: With its observations moved up to 0.1" in outcome.output
    assert f"\n{shown}: fail: With" in outcome.output
    cases = ElementTree.parse(reports / "junit.xml").iter("testcase")
    assert f"{shown}: {test}" in [each.get("name") for each in cases]
    assert r"\<b\>Stays\</b\> \| \*up\* \&" in (reports / "summary.md").read_text()
    page = (reports / "index.html").read_text()
    assert "<h3>&lt;b&gt;Stays" in page
    assert "<b>Stays" not in page


def test_a_name_changes_nothing_else():
    plain, named = Gate(
        toy(), requirements=[KEPT, KEPT | {"name": "a: b"}], worst_return=0
    ).verify()
    for key in ("id", "params", "value", "low", "details"):
        assert getattr(plain, key) == getattr(named, key)
    assert plain.provenance["fingerprint"] == named.provenance["fingerprint"]


def test_the_cases_of_one_name_are_told_apart(project):
    assert names(project, name="Keeps\n  on\n") == ["Keeps on"]
    assert names(project, name="K", budget=[0.1, 0.2]) == ["K (0.1)", "K (0.2)"]
    alike = [{"name": "fgsm", "mask": [0]}, {"name": "fgsm", "mask": [1]}]
    assert len(set(names(project, name="K", attack=alike))) == 2


@pytest.mark.parametrize("name", [" ", 5, ["a"], True])
def test_a_name_is_text(project, name):
    with pytest.raises(GateError, match=r"toy.yaml:\d+: name: expected a few words"):
        names(project, name=name)


def test_a_fault_stands_where_an_attack_does(project):
    gate, baseline = Gate(toy(), episodes=8), project.write("old.yaml", yaml.safe_dump(toy()))
    attacked = gate.retention(attack="bias", budget=0.1).measure()
    faulty = gate.retention(fault="bias", severity=0.1, name="Biased").measure()
    assert (faulty.name, faulty.id, faulty.value) == ("Biased", attacked.id, attacked.value)
    compared = gate.no_regression(baseline=baseline, metric="retention", fault="bias", severity=0.1)
    assert compared.measure().details["candidate"] == pytest.approx(attacked.value)
    with pytest.raises(GateError, match="two spellings"):
        gate.retention(fault="bias", attack="pgd", severity=0.1)


def test_an_unknown_fault_is_blamed_on_its_line(project):
    path = project.thresholds({"check": "retention", "severity": 1, "fault": "psuh", "min": 0.5})
    line = path.read_text().splitlines().index("  fault: psuh") + 1
    with pytest.raises(GateError, match=rf"toy.yaml:{line}: .*psuh"):
        read_thresholds(path)
