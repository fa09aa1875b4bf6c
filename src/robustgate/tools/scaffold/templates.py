"""The text of the files that a new project starts with."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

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
{victim}\
"""
_RELEASE = """\
# yaml-language-server: $schema=../schema.json
# The gate for releases. `auto` trains an adversary, which takes minutes. Run it with:
#   pytest robustness_tests/ --robust-thresholds thresholds/release
{victim}\
"""
_EPISODES = "{max: 128}"
_COSTLY_EPISODES = "{min: 16, max: 128}  # each is slow here, and 16 can show a clear pass"
_THRESHOLDS = """\
episodes: {episodes}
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
  # The limit is only above every episode of either. Replace it with what your task needs.
  - {{check: clean_return, min: {least:.4g}}}
"""
_UNMEASURED = """\
episodes: {episodes}
floor: random  # the return that counts as total failure
{worst_return}
requirements:
  # Its return is not known yet. Until you add the one that you expect, the gate only requires
  # that the clean controller is clearly better than a useless one. For example:
  # - {{check: clean_return, min: 200}}
"""
_NO_WORST = "# worst_return: -100  # how bad one episode can be. No mean passes until you state it"
_RETENTION = """\
  - check: retention
    attack: {attack}
    budget: {budget}
    min: 0.6
"""


def header(victim: Path, is_for_release: bool) -> str:
    template, folder = (
        (_RELEASE, "thresholds/release") if is_for_release else (_QUICK, "thresholds")
    )
    path = Path(os.path.relpath(victim, folder)).as_posix()
    return template.format(victim=yaml.safe_dump({"victim": path}, allow_unicode=True))


def requirements(
    is_for_release: bool,
    *,
    has_pixels: bool,
    attacks: Sequence[str],
    clean: np.ndarray,
    random: np.ndarray,
    is_better: bool,
    is_costly: bool,
    **sampling: object,
) -> str:
    if is_better:
        template, least = _BETTER, random.mean() + 0.75 * (clean.mean() - random.mean())
    else:
        both = np.concatenate([clean, random])
        template, least = _NO_BETTER, both.max() + (max(np.ptp(both), abs(both.max())) / 4 or 1)
    figures = {"clean": clean.mean(), "random": random.mean(), "least": least, **sampling}
    retention = _retention(is_for_release, has_pixels, attacks)
    episodes = _COSTLY_EPISODES if is_costly else _EPISODES
    return (_THRESHOLDS + template).format(episodes=episodes, **figures) + retention


def unmeasured(
    is_for_release: bool,
    *,
    has_pixels: bool,
    attacks: Sequence[str] = ("pgd",),
    worst_return: float | None = None,
    is_costly: bool = False,
) -> str:
    """The requirements of a victim whose return is not known."""
    worst = _NO_WORST if worst_return is None else f"worst_return: {worst_return:g}"
    episodes = _COSTLY_EPISODES if is_costly else _EPISODES
    settings = _UNMEASURED.format(episodes=episodes, worst_return=worst)
    return settings + _retention(is_for_release, has_pixels, attacks)


def _retention(is_for_release: bool, has_pixels: bool, attacks: Sequence[str]) -> str:
    names = ["auto"] if is_for_release else attacks
    written = [name if has_pixels else f"{{name: {name}, scale: std}}" for name in names]
    budget = "2/255" if has_pixels else "0.01  # of each feature's standard deviation"
    return "".join(_RETENTION.format(attack=attack, budget=budget) for attack in written)
