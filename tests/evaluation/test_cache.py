import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from robustgate import Gate
from robustgate.cli.main import main
from robustgate.core import sources
from robustgate.core.project import Project
from robustgate.evaluation import fingerprint
from robustgate.evaluation.store import FolderStore, prune
from tests.inside import runner_of
from tests.toys import REASON, toy

CHECK = {
    "check": "retention",
    "attack": "fgsm",
    "objective": "policy",
    "budget": 0.1,
    "min": 0.6,
    "reason": REASON,
}
POLICY = """\
import os
from pathlib import Path
import helpers.gains
from tests.toys import linear

def load(checkpoint):
    extra = float(Path(__file__).with_name("extra.txt").read_text())
    return linear(checkpoint, helpers.gains.GAIN + extra)
"""
CONFTEST = """\
import os, sys, gymnasium
sys.path.insert(0, os.path.dirname(__file__))
from tests.toys import Track

class Mine(Track):
    def __init__(self):
        super().__init__(shift=float(os.environ.get("SHIFT", 0)))

gymnasium.register("Mine-v0", Mine)
"""


def reused(outcome):
    (check,) = outcome.results["checks"]
    assert check["verdict"] != "error", outcome.output
    return check["provenance"]["cache"]["reused"], check["provenance"]["cache"]["blocks"]


def numbers(outcome):
    return [(each["value"], each["low"], each["high"]) for each in outcome.results["checks"]]


def test_a_threshold_edit_reruns_nothing_and_changes_no_number(project):
    resets = project.folder / "resets.log"
    project.thresholds(CHECK, victim=toy(marker=str(resets)))
    first = project.run()
    resets.unlink()
    project.thresholds(CHECK | {"min": 0.65}, victim=toy(marker=str(resets)))
    again = project.run()
    assert (reused(first), reused(again)) == ((0, 8), (8, 8))
    assert set(resets.read_text().split()) == set("0123")  # those of the fingerprint
    assert "cache: 8 of 8" in again.output
    uncached = project.run("--robust-no-cache")
    assert reused(uncached) == (0, 8)
    assert numbers(first) == numbers(again) == numbers(uncached)


def test_changing_any_one_input_misses(project):
    victim = {
        "format": "python",
        "factory": "policy.py:load",
        "checkpoint": "bias.txt",
        "env": "Mine-v0",
        "data": "extra.txt",
        "self_contained": True,
    }
    files = {
        "conftest.py": (CONFTEST, CONFTEST + "# edited\n"),
        "thresholds/policy.py": (POLICY, POLICY + "# edited\n"),
        "thresholds/bias.txt": ("0", "0.0"),
        "thresholds/extra.txt": ("0", "0.01"),
        "helpers/gains.py": ("GAIN = 1\n", "GAIN = 1  # edited\n"),
    }
    for name, (text, _) in files.items():
        project.write(name, text)
    project.thresholds(CHECK, victim=victim)
    project.run()
    assert reused(project.run()) == (8, 8)
    for name, (_, edited) in files.items():
        project.write(name, edited)
        assert reused(project.run())[0] == 0, name
    assert reused(project.run(SHIFT="0.5"))[0] == 0
    project.thresholds(CHECK, victim=victim, seed=1)
    assert reused(project.run())[0] == 1  # that the environment follows its seed
    project.thresholds(CHECK, victim=victim | {"defense": "normalize_clip"})
    assert reused(project.run())[0] == 0
    project.thresholds(CHECK | {"budget": 0.11}, victim=victim)
    assert reused(project.run()) == (5, 8)  # all but the attack and its audit


def test_libraries_our_own_code_and_the_device_are_in_the_key(tmp_path, monkeypatch):
    runner = runner_of(Gate(toy(), device="cpu"))

    def key():
        fingerprint.software.cache_clear()
        return runner.on(runner.loaded, runner.sampling).fingerprint.digest

    keys = [key(), key()]
    (tmp_path / "simulator-2.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    keys.append(key())
    (tmp_path / "__init__.py").write_text("")
    monkeypatch.setattr(sources, "_OURS", tmp_path)
    keys.append(key())
    monkeypatch.setattr(fingerprint.platform, "machine", lambda: "another")
    keys.append(key())
    fingerprint.software.cache_clear()
    assert (keys[0], len(set(keys))) == (keys[1], 4)


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-3], lambda x: x.replace(b"250", b"950"), lambda x: b"\xff"]
)
def test_a_damaged_entry_is_measured_again(tmp_path, damage):
    FolderStore(tmp_path).fetch("key", lambda: [250.5])
    (entry,) = tmp_path.glob("*.json")
    assert FolderStore(tmp_path).fetch("key", lambda: ["again"]) == [250.5]
    entry.write_bytes(damage(entry.read_bytes()))
    assert FolderStore(tmp_path).fetch("key", lambda: ["again"]) == ["again"]


def test_a_cache_that_cannot_be_written_gives_a_warning_and_a_verdict(project):
    project.thresholds(CHECK)
    project.write(".robustgate_cache", "a file in the folder's place")
    outcome = project.run()
    assert outcome.results["verdict"] == "pass"
    assert "cannot store episodes" in outcome.output


def test_pruning_keeps_what_was_used_last_and_clearing_only_what_is_not_ours(tmp_path, monkeypatch):
    store = FolderStore(tmp_path)
    for key in "ab":
        store.fetch(key, lambda: ["x" * 1000])
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    store.fetch("a", list)
    prune(tmp_path, max(path.stat().st_size for path in tmp_path.iterdir()) + 100)
    assert ("a" in store, "b" in store) == (True, False)
    theirs = {"results.json", f"{'a' * 64}.json", f"{'b' * 64}.lock", "robustgate-notes.json"}
    for name in theirs:
        (tmp_path / name).touch()
    monkeypatch.setenv("ROBUSTGATE_CACHE", str(tmp_path))
    assert main(["cache", "clear"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == theirs


def test_an_entry_that_a_full_disk_cut_short_is_never_believed(tmp_path, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    store = FolderStore(tmp_path)
    with monkeypatch.context() as full, pytest.warns(UserWarning, match="No space left"):
        full.setattr(Path, "write_text", write_half)
        assert store.fetch("key", lambda: [1, 2]) == store.fetch("key", list) == [1, 2]
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
    assert FolderStore(tmp_path).fetch("key", lambda: ["again"]) == ["again"]


def test_what_only_shows_late_or_behind_a_defense_misses_too(project):
    registers = "import gymnasium\ngymnasium.register('Long-v0', 'tests.toys:Track', "
    project.write("conftest.py", registers + "max_episode_steps=20, kwargs={'length': 99})")
    project.write("offset.txt", "0")
    project.write("thresholds/own.py", "def shift(x): return x + float(open('offset.txt').read())")
    project.thresholds(victim=toy() | {"env": "Long-v0", "defense": "own.py:shift"})
    values = [numbers(project.run())[0][0]]
    project.write("conftest.py", registers + "max_episode_steps=14, kwargs={'length': 99})")
    values.append(numbers(project.run())[0][0])
    project.write("offset.txt", "1")
    assert [*values, numbers(project.run())[0][0]] == pytest.approx([20, 14, 14 * 0.6])


def test_the_progress_report_of_a_long_run_is_no_input(project):
    project.write(
        "conftest.py",
        "import time, tests.toys, robustgate.plugin.recorder as recorder\n"
        "recorder._PERIOD_SECONDS = 0.02\n"
        "tests.toys.Track.misbehave = lambda _, *given: time.sleep(0.003) or given\n",
    )
    project.thresholds(CHECK)
    assert "1 done;" in project.run().output
    assert reused(project.run()) == (8, 8)


@pytest.mark.parametrize(
    "count",
    [
        "len(glob.glob('levels/*.txt'))",
        "Path('levels/new.txt').exists()",
    ],
)
def test_a_new_file_that_code_looks_for_late_misses(project, count):
    project.write(
        "conftest.py",
        "import glob, os, tests.toys\nfrom pathlib import Path\n"
        "class Late(tests.toys.Track):\n"
        "    def step(self, action):\n"
        f"        self.shift = -0.5 * {count} if self.steps >= 18 else 0\n"
        "        return super().step(action)\n"
        "tests.toys.gymnasium.register('Late-v0', Late, kwargs={'length': 20})",
    )
    (project.folder / "levels").mkdir()
    project.thresholds(victim=toy() | {"env": "Late-v0", "data": "../levels"})
    before = project.run()
    project.write("README.md", "")
    assert reused(project.run())[0] == reused(before)[1] > 0
    project.write("levels/new.txt", "")
    assert [numbers(x)[0][0] for x in (before, project.run())] == pytest.approx([20, 19])


def test_declared_data_is_an_input_although_git_ignores_it(project):
    subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True)
    project.write(".gitignore", "meshes\nscratch\n")
    project.write("meshes/arm/link.stl", "1")
    project.thresholds(CHECK, victim=toy() | {"data": "../meshes"})
    project.run()
    project.write("scratch/notes.txt", "")
    assert reused(project.run()) == (8, 8)
    project.write("meshes/arm/link.stl", "2")
    assert reused(project.run()) == (0, 8)


def test_a_checkout_elsewhere_shares_the_cache(project, tmp_path_factory):
    project.write("own.py", "from tests.toys import Track\nclass Mine(Track): pass")
    project.thresholds(CHECK, victim=toy() | {"env": "../own.py:Mine"})
    project.run()
    project.folder = shutil.copytree(project.folder, tmp_path_factory.mktemp("other") / "copy")
    assert reused(project.run()) == (8, 8)


UNSEEN = """\
import os
from pathlib import Path
from tests.toys import Track

def server():
    return float(Path(__file__).with_name(".server").read_text())

class Harsh(Track):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward - server() * (reward < 0.95), *rest

class Rare(Track):
    def reset(self, *, seed=None, options=None):
        self.shift = -float(os.environ["GUST"]) * (seed % 8 == 7)
        return super().reset(seed=seed)

def drift(observation, severity, noise):
    return observation + severity + server()
"""


@pytest.mark.parametrize(
    ("env", "threat"),
    [
        ("Harsh", {}),
        ("Rare", {}),
        ("Track", {"attack": {"name": "../own.py:drift", "kind": "corruption"}}),
    ],
)
def test_what_no_file_shows_is_caught_by_behaviour_or_by_its_name(project, env, threat):
    project.write("own.py", UNSEEN)
    check = {"check": "cvar", "alpha": 0.5, "budget": 0.1, "min": 6}
    check |= threat or {"attack": "fgsm", "objective": "policy"}
    project.thresholds(check, victim=toy() | {"env": f"../own.py:{env}"}, worst_return=0)
    project.write(".server", "0")
    assert project.run(GUST="0").results["verdict"] == "pass"
    project.write(".server", "0" if env == "Rare" else "3")
    assert project.run(GUST="3" if env == "Rare" else "0").results["verdict"] == "fail"


def test_shards_compare_the_files_that_code_may_read(tmp_path):
    inputs = {"env.py", "scene.xml", "levels/1.txt", ".env"}
    others = {"README.md", "docs/conf.py", "venv/pyvenv.cfg", "venv/lib/x.py", "run.log", "out/x"}
    others |= {f"shard/{name}" for name in ("results.json", "junit.xml", "summary.md")}
    for name in inputs | others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("<mujoco/>")
    (tmp_path / "pytest.xml").write_text('<?xml version="1.0"?><testsuites/>')
    assert Project.at(tmp_path, [tmp_path / "out"]).files.keys() == inputs
