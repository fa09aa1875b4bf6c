"""A user's repository in a temporary folder, with pytest run in a process of its own."""

import gc
import json
import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.toys import toy

ROOT = Path(__file__).parents[1]

# Forking from a server that has imported torch saves seconds in every test.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch", "scipy.optimize", "scipy.stats", "gymnasium", "pytest", "matplotlib.figure"),
        *("robustgate.evaluation.runner", "robustgate.report.files"),
    ]
)


def _pytest_in(folder, arguments, variables):
    gc.freeze()  # a collection would copy every page of the server's heap
    os.chdir(folder)
    for name in [
        name for name in os.environ if name.startswith(("PYTEST_", "GITHUB_", "ROBUSTGATE_CACHE"))
    ]:
        del os.environ[name]
    os.environ.update(PYTHONPATH=str(ROOT), COLUMNS="200", **variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open("output.log", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.exit(int(pytest.main(arguments)))


@dataclass
class Outcome:
    status: int
    output: str
    results: dict | None

    @property
    def checks(self):
        return {check["id"]: check for check in self.results["checks"]}

    @property
    def verdicts(self):
        return {name: check["verdict"] for name, check in self.checks.items()}

    @property
    def is_red(self):
        return self.status != 0 and self.results["verdict"] not in ("pass", "partial")


class Project:
    def __init__(self, folder):
        self.folder = folder
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "robustness_tests", folder / "robustness_tests", ignore=ignore)
        (folder / "thresholds").mkdir()
        options = "--import-mode=importlib -p no:anyio -p no:hydra_pytest"
        options += " -W ignore::pytest.PytestAssertRewriteWarning"  # the server imported the plugin
        self.write("pytest.ini", f"[pytest]\naddopts = {options}\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def thresholds(self, *requirements, name="toy", victim=None, **settings):
        requirements = list(requirements) or [{"check": "clean_return", "min": 5}]
        if not (isinstance(victim, dict) and "url" in victim):
            settings.setdefault("worst_return", 0)  # a vision-language victim takes none
        data = {"victim": victim or toy(), **settings, "requirements": requirements}
        return self.write(f"thresholds/{name}.yaml", yaml.safe_dump(data, sort_keys=False))

    def start(self, *arguments, **variables):
        if not any(each.startswith("robustness_tests") for each in arguments):
            arguments = ("robustness_tests", *arguments)
        process = _CONTEXT.Process(target=_pytest_in, args=(self.folder, [*arguments], variables))
        process.start()
        return process

    def finish(self, process):
        process.join(300)
        process.kill()
        report = self.folder / "reports/results.json"
        results = json.loads(report.read_text()) if report.exists() else None
        return Outcome(process.exitcode, (self.folder / "output.log").read_text(), results)

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))
