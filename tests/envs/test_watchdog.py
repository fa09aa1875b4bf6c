"""Starts and steps that hang, and ones that are only slow."""

import faulthandler
import signal
import sys
import time
from pathlib import Path

import pytest

from robustgate import Gate, GateError
from robustgate.envs import watchdog
from robustgate.envs.watchdog import Watchdog
from tests.toys import toy

OWN = """\
import time
from tests.toys import Track, linear

def connect(*_):
    while True:
        try:
            time.sleep(60)
        except Exception:
            pass

class Remote(Track):
    __init__ = connect

"""


@pytest.fixture
def impatient(monkeypatch):
    """A victim whose start gets 1.5 s."""
    monkeypatch.setattr(watchdog, "_START_SECONDS", 1)
    victim = toy()
    victim["env"]["step_timeout"] = 0.5
    return victim


@pytest.mark.parametrize("fault", ["hang", "hang and swallow"])
def test_an_episode_that_hangs_is_an_error(tmp_path, fault):
    victim = toy(fault=fault, marker=str(tmp_path / "resets"))
    victim["env"]["step_timeout"] = 0.5
    with pytest.raises(GateError, match=r"took more than 0\.5 s"):
        Gate(victim).clean_return().require(min=0)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.parametrize(
    ("part", "culprit"),
    [
        ("constructor", r"the environment \S*own\.py:Remote"),
        ("factory", "the victim"),
        ("import", r"\S*stuck\.py:score"),
    ],
)
def test_a_start_that_retries_for_ever_is_an_error_at_its_line(tmp_path, impatient, part, culprit):
    (own := tmp_path / "own.py").write_text(OWN)
    (stuck := tmp_path / "stuck.py").write_text("from .own import connect\nconnect()\n")
    settings = {"metric": f"{stuck}:score"} if part == "import" else {}
    if part == "constructor":
        impatient["env"]["id"] = f"{own}:Remote"
    elif part == "factory":
        impatient |= {"factory": f"{own}:connect", "checkpoint": str(own)}
    with pytest.raises(GateError, match=rf"starting {culprit} took more than 1\.5 s.*own\.py:7"):
        Gate(impatient).retention(attack="noise", budget=0.1, **settings).require(min=0.5)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts the bytes")
def test_a_start_that_keeps_downloading_outlasts_its_limit(tmp_path, impatient):
    with Watchdog(0.1, "the victim"), (tmp_path / "weights").open("wb") as file:
        for _ in range(25):
            file.write(bytes(2**17))
            time.sleep(0.1)
    with pytest.raises(GateError, match="starting the victim"), Watchdog(0.1, "the victim"):
        time.sleep(2.5)


def test_faulthandlers_own_timer_survives(tmp_path):
    with (tmp_path / "dump").open("w") as dump:
        faulthandler.dump_traceback_later(0.3, file=dump)
        with Watchdog(10, "the task") as watched:
            watched.feed()
        time.sleep(0.6)
    assert "Timeout" in (tmp_path / "dump").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX")
def test_a_hang_in_native_code_ends_the_run_red(project):
    project.write(
        "conftest.py",
        "import itertools, tests.toys, robustgate.envs.watchdog as watchdog\n"
        "watchdog._GRACE_SECONDS = watchdog._START_SECONDS = 2\n"
        "tests.toys.Track.misbehave = lambda *_: sum(itertools.repeat(0))\n",
    )
    victim = toy()
    victim["env"]["step_timeout"] = 0.5
    project.thresholds(victim=victim)
    outcome = project.run()
    assert (outcome.status, outcome.results["verdict"]) == (signal.SIGALRM, "error")
    assert outcome.results["problems"] == ["the run started and did not finish"]
