"""The tutorials, followed word for word: each file saved, each command run, its output compared."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import ROOT

NUMBER = re.compile(r"(?<![\w./])\d+(?:\.\d+)?(?![\w/])")


def shape(line):
    """Physics differs in its last digits between processors, and the figures with it."""
    return line if line.startswith("verdict") else NUMBER.sub("#", line)


def sessions(block):
    for each in block.split("$ ")[1:]:
        command, *shown = each.splitlines()
        yield shlex.split(command), [line for line in shown if line != "..."]


def output_of(command, folder):
    program = Path(sys.executable).with_name(command[0])
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GITHUB_"))}
    done = subprocess.run(
        [program, *command[1:]], cwd=folder, env=variables, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def followed(page, tmp_path, section=None):
    """Return the verdicts of the runs on the page, or in one section of it."""
    text, verdicts = (ROOT / f"docs/{page}.md").read_text(), []
    if section:
        text = text.split(f"### {section}\n")[1].split("\n##")[0]
    for language, block in re.findall(r"^```(yaml|python|console)\n(.*?)^```", text, re.S | re.M):
        if language != "console":
            file = tmp_path / block.splitlines()[0].removeprefix("# ")
            file.parent.mkdir(exist_ok=True)
            file.write_text(block)
            continue
        for command, shown in sessions(block):
            output = output_of(command, tmp_path)
            printed = map(shape, output.splitlines())  # consumed in order
            assert all(shape(line) in printed for line in shown), output
            verdicts += re.findall(r"^verdict: (\w+)", output, re.M)
    return verdicts


@pytest.mark.parametrize("page", ["tutorial-robot", "tutorial-pixels"])
def test_a_tutorial_prints_what_it_shows(tmp_path, page):
    verdicts = followed(page, tmp_path)
    assert (verdicts[0], verdicts[-1]) == ("fail", "pass")


def test_the_lerobot_tutorial_needs_no_clone(tmp_path):
    pytest.importorskip("lerobot")
    assert followed("tutorial-lerobot", tmp_path) == ["fail"]


def test_the_example_of_the_victim_protocol_passes_its_gate(tmp_path):
    assert followed("victims", tmp_path, "The victim protocol") == ["pass"]


def test_the_readme_shows_the_first_tutorials_file_and_run():
    readme, tutorial = ((ROOT / x).read_text() for x in ("README.md", "docs/tutorial-robot.md"))
    shown = re.findall(r"^```(?:yaml|console)\n(.*?)^```", readme, re.S | re.M)
    assert len(shown) == 2
    assert all(block in tutorial for block in shown)
