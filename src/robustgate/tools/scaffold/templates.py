"""The text of the files that a new project starts with."""

import json
from importlib import metadata

TESTS = '''\
"""The gate: one test for each requirement of the thresholds that no other test takes."""

import pytest


@pytest.mark.robust(others=True)
def test_requirement(gate):
    gate.verify()
'''

_QUICK = """\
# yaml-language-server: $schema=schema.json
# A starting point. `robustgate calibrate` proposes thresholds from a checkpoint that you trust.
victim: ../fixtures/{name}/victim.yaml
"""
_RELEASE = """\
# yaml-language-server: $schema=../schema.json
# The gate for releases. `auto` trains an adversary, which takes minutes. Run it with:
#   pytest robustness_tests/ --robust-thresholds thresholds/release
victim: ../../fixtures/{name}/victim.yaml
"""
_THRESHOLDS = """\
episodes: {{min: 32, max: 128}}
floor: {floor}  # the return that counts as total failure
worst_return: {worst_return:g}  # lower it if an episode can be worse
requirements:
"""
_BETTER = """\
  # Three quarters of the way from random actions ({random:.4g}) to this checkpoint ({clean:.4g}).
  - {{check: clean_return, min: {least:.4g}}}
"""
_NO_BETTER = """\
  # This checkpoint ({clean:.4g}) is no better than random actions ({random:.4g}), so it fails this.
  # Replace the limit with the return that your task needs.
  - {{check: clean_return, min: {least:.4g}}}
"""
_UNMEASURED = """\
episodes: {min: 32, max: 128}
floor: random  # the return that counts as total failure
# worst_return: -100  # how bad one episode can be. No mean passes until you state it
requirements:
  # Nothing has been measured yet. Add the return that you expect, as in:
  # - {check: clean_return, min: 200}
"""
_RETENTION = """\
  - check: retention
    attack: {attack}
    budget: {budget}
    min: 0.6
"""

_WORKFLOW = """\
name: robustness
on:
  pull_request:
  release: {{types: [published]}}
  workflow_dispatch:  # to try a release first
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with: {{lfs: true}}
      - uses: actions/setup-python@v6
        with: {{python-version: "3.11"}}
{renderer}      - run: {install}
      - run: pytest robustness_tests/
      - run: pytest robustness_tests/ --robust-thresholds thresholds/release \
--robust-reports reports/release
        if: github.event_name != 'pull_request'
      - uses: actions/upload-artifact@v7
        if: always()
        with: {{name: robustness-reports, path: reports}}
"""
_RENDERER = (
    "      - run: sudo apt-get update && sudo apt-get install -y libegl1 libgl1 libopengl0"
    " libgl1-mesa-dri\n"
)


def header(name: str, is_for_release: bool) -> str:
    return (_RELEASE if is_for_release else _QUICK).format(name=name)


def requirements(
    is_for_release: bool, *, has_pixels: bool, clean: float, random: float, **sampling: object
) -> str:
    if clean > random:
        template, least = _BETTER, random + 0.75 * (clean - random)
    else:
        template, least = _NO_BETTER, random + (max(0.75 * (random - clean), abs(random) / 4) or 1)
    figures = {"clean": clean, "random": random, "least": least, **sampling}
    return (_THRESHOLDS + template).format(**figures) + _retention(is_for_release, has_pixels)


def unmeasured(is_for_release: bool, *, has_pixels: bool) -> str:
    """The requirements of a victim that cannot be played yet."""
    return _UNMEASURED + _retention(is_for_release, has_pixels)


def _retention(is_for_release: bool, has_pixels: bool) -> str:
    attack = "auto" if is_for_release else "pgd"
    attack = attack if has_pixels else f"{{name: {attack}, scale: std}}"
    budget = "2/255" if has_pixels else "0.01  # of each feature's standard deviation"
    return _RETENTION.format(attack=attack, budget=budget)


def workflow(extras: list[str], *, renders: bool) -> str:
    """Installs robustgate from where this copy came, if that was a repository."""
    origin = json.loads(metadata.distribution("robustgate").read_text("direct_url.json") or "{}")
    package = f"robustgate[{','.join(extras)}]" if extras else "robustgate"
    install = f"pip install -r requirements.txt  # which must install {package}"
    # A URL with a password in it must not reach a committed file.
    if "vcs_info" in origin and "@" not in origin["url"] and not origin["url"].startswith("file:"):
        install = f"pip install '{package} @ git+{origin['url']}@{origin['vcs_info']['commit_id']}'"
    return _WORKFLOW.format(install=install, renderer=_RENDERER if renders else "")
