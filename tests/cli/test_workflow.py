"""The workflow that `init` writes, linted, and run step by step with a stand-in for GitHub."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from robustgate import Gate
from robustgate.tools.scaffold import templates, workflow
from tests.project import ROOT
from tests.toys import toy

SERVED = {"format": "server", "protocol": "openpi", "env": "metaworld/reach-v3"}
# It keeps a pull request's comments in a file, and filters with jq as gh does.
GH = """
import json, os, shutil, subprocess, sys
from pathlib import Path

words, hub = sys.argv[1:], Path(os.environ["HUB"])
option = lambda name: words[words.index(name) + 1]
comments = json.loads((hub / "comments.json").read_text())
assert os.environ["GH_TOKEN"]
if words[:2] == ["run", "download"]:
    shutil.copytree(hub / "release", option("--dir"))
elif "--jq" in words:
    runs = [{"databaseId": 7}] if (hub / "release").exists() else []
    data = json.dumps(runs if words[0] == "run" else comments)
    subprocess.run(["jq", "-r", option("--jq")], input=data, text=True, check=True)
elif (hub / "read-only").exists():
    sys.exit("HTTP 403")
else:
    body = Path(option("--field").removeprefix("body=@")).read_text()
    address = words[words.index("--method") + 2]
    if option("--method") == "POST":
        assert address == "repos/team/robot/issues/5/comments"
        comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}})
    place = -1 if option("--method") == "POST" else int(address.split("/issues/comments/")[1])
    comments[place]["body"] = body
    (hub / "comments.json").write_text(json.dumps(comments))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def spec_of(victim):
    return Gate(victim)._session.thresholds.controller


def write(files):
    for path, content in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def steps_of(text):
    return yaml.safe_load(text)["jobs"]["gate"]["steps"]


PACKED = f"./.github/robustgate/robustgate-{metadata.version('robustgate')}-py3-none-any.whl[box2d]"
GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (
            {"url": "https://a.test/r.git", **GIT},
            "robustgate[box2d] @ git+https://a.test/r.git@abc",
        ),
        (
            {"url": "https://a.test/r", "subdirectory": "s", **GIT},
            "robustgate[box2d] @ git+https://a.test/r@abc#subdirectory=s",
        ),
        ({"url": "https://a.test/r.whl"}, "robustgate[box2d] @ https://a.test/r.whl"),
        ({"url": "FOLDER/tracked.whl"}, "./tracked.whl[box2d]"),
        ({"url": "FOLDER/untracked.whl"}, PACKED),
        ({"url": "file:///elsewhere/r.whl"}, PACKED),
        ({"url": "https://me:secret@a.test/r.git", **GIT}, PACKED),
        ({"url": "https://a.test/r.whl?token=secret"}, PACKED),
        ({"url": "ssh://git@a.test/r.git", **GIT}, PACKED),
        ({}, PACKED),
    ],
)
def test_robustgate_comes_from_a_place_that_a_runner_reaches(folder, monkeypatch, origin, expected):
    write({"tracked.whl": "", "untracked.whl": ""})
    subprocess.run("git init -q && git add tracked.whl", shell=True, check=True)
    read, said = metadata.PathDistribution.read_text, json.dumps(origin)
    monkeypatch.setattr(
        metadata.PathDistribution,
        "read_text",
        lambda self, name: (
            said.replace("FOLDER", folder.as_uri()) if "direct_url" in name else read(self, name)
        ),
    )
    monkeypatch.setattr(workflow, "_own_wheel", bytes)
    files = workflow.files(spec_of(toy() | {"env": "LunarLander-v3"}))
    assert f"pip install '{expected}'\n" in files[workflow.WORKFLOW]
    assert len(files) == (2 if expected == PACKED else 1)


def test_a_kept_workflow_that_lacks_an_extra_is_named(folder):
    write({workflow.WORKFLOW: "run: pip install './r.whl[server]'"})
    spec = spec_of(SERVED | {"url": "wss://a.test", "api_key_env": "KEY"})
    assert list(workflow.files(spec)) == [workflow.WORKFLOW]
    lacking, secret = workflow.remarks(spec)
    assert lacking.endswith("[metaworld]") and secret.endswith("KEY")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_each_workflow(folder):
    victims = [toy(), SERVED | {"url": "ws://localhost:8000", "api_key_env": "KEY"}]
    texts = [workflow.files(spec_of(victim))[workflow.WORKFLOW] for victim in victims]
    assert ["libegl1" in text for text in texts] == [False, True]
    documented = re.findall(
        r"^```yaml\n(on:.*?)^```", (ROOT / "docs/ci.md").read_text(), re.S | re.M
    )
    for text in (*texts, *documented):
        linted = subprocess.run(["actionlint", "-"], input=text, text=True, capture_output=True)
        assert (linted.returncode, linted.stdout) == (0, "")


class Runner:
    """Runs a job's shell steps as GitHub does, for a pull request."""

    def __init__(self, home, text):
        self.home, self.steps, self.jobs = home, steps_of(text), 0
        pip = f'exec {sys.executable} -m pip "$@" -q --no-deps --no-index --target {home}/site'
        write({home / "bin/gh": f"#!{sys.executable}{GH}", home / "bin/pip": f"#!/bin/sh\n{pip}"})
        for program in (home / "bin").iterdir():
            program.chmod(0o755)
        quoted = {"id": 0, "user": {"login": "somebody"}, "body": "<!-- robustgate comment -->"}
        write({home / "comments.json": json.dumps([quoted])})

    @property
    def comments(self):
        return [said["body"] for said in json.loads((self.home / "comments.json").read_text())[1:]]

    def run(self, only=""):
        """Return the job's status, and the names of the steps that ran."""
        self.jobs, status, outcomes, self.log = self.jobs + 1, "success", {}, ""
        (temporary := self.home / f"job {self.jobs}").mkdir()
        variables = {x: y for x, y in os.environ.items() if not x.startswith(("PYTEST", "GITHUB"))}
        variables |= {
            "PATH": f"{self.home}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{self.home}/site:{ROOT}",
            "RUNNER_TEMP": str(temporary),
            "HUB": str(self.home),
            "GITHUB_REPOSITORY": "team/robot",
        }
        for step in self.steps:
            name = step.get("name") or step["uses"].partition("@")[0]
            context = {
                "github.token": "token",
                "github.repository": "team/robot",
                "github.event.pull_request.number": "5",
                "github.event.pull_request.head.sha": "abc",
                "job.status": status,
            }
            conditions = {
                None: status == "success",
                "github.event_name != 'pull_request'": False,
                "always() && steps.gate.outcome != 'skipped'": "Run the gate" in outcomes,
                "always() && github.event_name == 'pull_request'": True,
            }
            if not (conditions[step.get("if")] and re.match(only, name)):
                continue
            assert "${{" not in step.get("run", "")
            own = {key: context[value[4:-3]] for key, value in step.get("env", {}).items()}
            command = ["bash", "-eo", "pipefail", "-c", step.get("run", "")]
            done = subprocess.run(command, env=variables | own, capture_output=True, text=True)
            outcomes[name], self.log = done.returncode, self.log + done.stdout + done.stderr
            if done.returncode and not step.get("continue-on-error"):
                status = "failure"
        return status, outcomes


needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")


@needs_jq
@pytest.mark.slow
def test_the_steps_run_in_a_clean_folder(folder, monkeypatch):
    def thresholds(victim):
        name = "@team $(touch expanded) `touch expanded`"
        asked = [{"name": name, "check": "clean_return", "min": 8}]
        gate = {"victim": victim, "worst_return": 0, "episodes": 32, "requirements": asked}
        return {"thresholds/toy.yaml": yaml.safe_dump(gate)}

    monkeypatch.setattr(workflow, "_reachable_source", lambda: None)
    files = workflow.files(spec_of(toy()))
    write(files | thresholds(toy()) | {"robustness_tests/test_gate.py": templates.TESTS})
    runner = Runner(folder.parent, files[workflow.WORKFLOW])
    status, outcomes = runner.run()
    assert (status, set(outcomes.values())) == ("success", {0}), runner.log
    assert (folder.parent / "site/robustgate/report/page/style.css").exists()
    (comment,) = runner.comments
    assert "**success**" in comment and "verdict: pass" in comment

    shutil.move("reports", folder.parent / "release")
    write(thresholds(toy("LinearWorld", victim={"spread": 2.0})))
    status, outcomes = runner.run(only="(?!Install)")
    assert status == "failure" and {"actions/cache/save", "actions/upload-artifact"} < {*outcomes}
    (comment,) = runner.comments
    assert "verdict: fail" in comment and "**Clearly worse:**" in comment, runner.log
    assert "in last-release" in comment and Path("reports/history.html").exists()
    assert list(Path(".robustgate_cache").iterdir()) and not list(folder.parent.rglob("expanded"))

    (folder.parent / "read-only").touch()
    assert runner.run(only="Comment")[0] == "success" and "::warning::" in runner.log
    assert runner.comments == [comment]

    (folder.parent / "read-only").unlink()
    write({folder.parent / "bin/pip": "#!/bin/sh\nexit 1"})
    assert runner.run()[0] == "failure"
    (comment,) = runner.comments
    assert "no verdict" in comment and "verdict: fail" not in comment


@pytest.mark.slow
def test_a_local_policy_server_is_started_and_waited_for(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = workflow.files(spec_of(SERVED | {"url": f"ws://127.0.0.1:{port}"}))[workflow.WORKFLOW]
    runner, script = Runner(folder.parent, text), ".github/robustgate/serve.sh"
    assert runner.run(only="Start")[0] == "failure" and f"Write {script}" in runner.log
    write({script: "echo no weights; exit 1"})
    assert runner.run(only="Start")[0] == "failure" and "no weights" in runner.log
    serve = f"import socket; s = socket.create_server(('127.0.0.1', {port})); s.settimeout(60)"
    write({script: f'sleep 1; python -c "{serve}; s.accept()"'})
    assert runner.run(only="Start")[0] == "success"
