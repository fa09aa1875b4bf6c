"""No report holds a secret, wherever it came from. All of these are made up."""

import json
from dataclasses import replace

import pytest

from robustgate.checks.cases import expand
from robustgate.cli.main import main
from robustgate.config.document import Document
from robustgate.core.secrets import hidden
from robustgate.report.files import write_reports
from tests.plugin.test_status import GREEN
from tests.toys import toy

CONFTEST = """
def pytest_addoption(parser):
    for name in ("--sim-token", "--login", "--db-password", "--site"):
        parser.addoption(name)
    parser.addini("sim_secret", "")
"""
FACTORY = """
from tests.toys import linear

def load(api_key, service):
    assert (api_key, service["headers"]["Authorization"]) == ("from-kwargs", "from-headers")
    return linear()
"""
LEAKY = """
import os

def test_leaks(gate, pytestconfig):
    options = [pytestconfig.getoption(x) for x in ("--sim-token", "--login", "--db-password")]
    more = [pytestconfig.getini("sim_secret"), os.environ["SIM_API_KEY"], "from-" + "kwargs"]
    raise ConnectionError(f"refused {options} {more}")
"""
SECRETS = (
    *("two-words", "x9k2m4q7w1z8", "from-addopts", "from-override", "from-variable"),
    *("from-kwargs", "from-headers", "from-url", "pittsburgh"),
)


def test_a_run_with_secrets_everywhere(project, monkeypatch):
    project.write("conftest.py", CONFTEST)
    project.write("thresholds/own.py", FACTORY)
    project.write("robustness_tests/test_own.py", LEAKY)
    service = {"url": "https://me:from-url@sim.test", "headers": {"Authorization": "from-headers"}}
    victim = toy("own.py:load", victim={"api_key": "from-kwargs", "service": service})
    project.thresholds(victim=victim, episodes=8, worst_return=0)
    outcome = project.run(
        *("--sim-token", "two-words", "--login=x9k2m4q7w1z8", "--site", "pittsburgh"),
        *("-o", "sim_secret=from-override", "--junitxml=reports/own.xml", "--robust-device=cpu"),
        PYTEST_ADDOPTS="--db-password=from-addopts",
        SIM_API_KEY="from-variable",
        GITHUB_STEP_SUMMARY=str(project.folder / "reports/job.md"),
    )
    assert outcome.verdicts == {"test_clean_return[toy]": "pass", "test_leaks[toy]": "error"}
    assert outcome.results["provenance"]["arguments"] == ["robustness_tests", "--robust-device=cpu"]
    texts = {path.name: path.read_text() for path in (project.folder / "reports").glob("[!.]*")}
    assert len(texts) == 7
    assert [(name, x) for name, text in texts.items() for x in SECRETS if x in text] == []
    monkeypatch.chdir(project.folder)
    assert main(["replay", "clean_return"]) == 0  # the factory asserts that it has the real ones


@pytest.mark.parametrize(
    "text",
    [
        "pytest '--robust-ray=ray://ci:hunter2@head:10001'",
        "pytest --robust-ray=ci:hunter2@head:6379",
        "cannot reach ray://head:10001?token=hunter2&x=1",
        "Command '['sim', '--password', 'hunter2']' returned 1",
        "sim --api-key hunter2 failed",
        "expected a mapping, not [{'accessToken': 'hunter2'}]",
        "401 for Authorization: Bearer hunter2abcdef",
    ],
)
def test_a_secret_is_known_by_its_form(text):
    assert "hunter2" not in hidden(text)
    assert hidden(hidden(text)) == hidden(text)


def test_a_secret_in_a_requirements_env_is_in_no_id_or_setting():
    variables = [{"name": "SIM_TOKEN", "value": "made-up-one"}]
    kwargs = {"api_key": "made/up+two==", "login": {"pass": "made-up-three"}, "env": variables}
    requirement = {"check": "clean_return", "min": 1, "env": {"kwargs": kwargs}}
    (case,) = expand(Document(requirement), requirement)
    assert "made" not in str([case.id_parts(), hidden(case.params())])


def test_settings_that_only_sound_like_secrets_stay():
    settings = {
        "obs_key": "robot0_eef_position",
        "max_tokens": 64,
        "tokenizer": "models/gpt2",
        "api_key_env": "SIM_KEY",
        "low_pass": "butterworth",
        "files": {"secret.yaml": "0a1b2c3d4e5f6a7b"},
        "notes": ["victim.yaml:3: token: this key is required", "see http://localhost:8000/v1"],
    }
    assert hidden(settings) == settings


def test_merging_drops_the_command_line_that_an_earlier_release_stored(tmp_path):
    arguments = ["robustness_tests", "--login", "somebody", "--robust-shard=1/1"]
    write_reports(replace(GREEN, provenance={"arguments": arguments}), tmp_path)
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
    (shard,) = json.loads((tmp_path / "results.json").read_text())["provenance"]["shards"].values()
    assert shard["arguments"] == ["--robust-shard=1/1"]
