"""What a run was asked for: the options with their ini twins, and all that pytest collected.

Every pytest run imports this, so it is light.
"""

import os
import re
import shlex
from argparse import Namespace
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pytest

from robustgate.core.errors import shown
from robustgate.core.secrets import remember, remember_foreign

GATE_FOLDER = "robustness_tests"
GATE_TEST = re.compile(r"^\s*(@pytest\.mark\.robust\b|def test\w*\([^)]*\bgate\b)", re.M)
"""How a file that was never imported shows that it holds a gate test."""

# name: (metavar, whether it repeats, default, help)
_OPTIONS: dict[str, tuple[str, bool, Any, str]] = {
    "thresholds": ("PATH", True, ["thresholds"], "a thresholds file or folder (repeatable)"),
    "checkpoint": (
        "NAME=PATH",
        True,
        [],
        "gate this candidate in place of the file's (repeatable)",
    ),
    "device": ("DEVICE", False, "auto", "auto, cpu, cuda or cuda:N"),
    "reports": ("DIR", False, "reports", "where the reports go"),
    "ray": ("ADDRESS", False, "", "run the episodes on this Ray cluster; `local` starts one"),
    "shard": ("I/N", False, "", "run only the I-th of N parts of the gate"),
}
Place = tuple[Path, tuple[str, ...]]


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("robustgate")
    for name, (metavar, repeats, default, text) in _OPTIONS.items():
        action = "append" if repeats else "store"
        group.addoption(f"--robust-{name}", metavar=metavar, action=action, help=text)
        kind: Any = "linelist" if repeats else "string"
        parser.addini(f"robust_{name}", text, kind, default)
    text = "measure everything again, and store nothing"
    group.addoption("--robust-no-cache", action="store_true", help=text)
    parser.addini("robust_no_cache", text, "bool", False)


@dataclass(frozen=True)
class Options:
    thresholds: list[Path]
    standing_thresholds: list[Path]
    """Those of the ini file or the default, whatever the command line says."""
    checkpoints: list[str]
    checkpoints_folder: Path
    device: str
    reports: Path
    ray: str
    shard: str
    no_cache: bool
    given: list[str]
    """The options as they were given on the command line."""

    @classmethod
    def of(cls, config: pytest.Config, arguments: Namespace) -> Self:
        """Paths on the command line start from where pytest ran, and others from the ini file."""
        here = config.invocation_params.dir
        home = config.inipath.parent if config.inipath else here
        typed = {name: getattr(arguments, f"robust_{name}", None) for name in _OPTIONS}
        values = {name: typed[name] or config.getini(f"robust_{name}") for name in _OPTIONS}
        folders = {name: here if typed[name] else home for name in _OPTIONS}
        standing = [_path(home, path) for path in config.getini("robust_thresholds")]
        return cls(
            thresholds=[_path(folders["thresholds"], path) for path in values["thresholds"]],
            standing_thresholds=standing,
            checkpoints=values["checkpoint"],
            checkpoints_folder=folders["checkpoint"],
            device=values["device"],
            reports=_path(folders["reports"], values["reports"]),
            ray=values["ray"],
            shard=values["shard"],
            no_cache=getattr(arguments, "robust_no_cache", False)
            or config.getini("robust_no_cache"),
            given=[
                f"--robust-{name}={entry}"
                for name, value in typed.items()
                if value is not None and name != "shard"
                for entry in (value if isinstance(value, list) else [value])
            ],
        )

    def rerun_command(self, test: str) -> str:
        """It reports to a subfolder, or it would replace the reports that print it."""
        option = "--robust-reports="
        others = [word for word in self.given if not word.startswith(option)]
        return shlex.join(["pytest", test, *others, option + shown(self.reports / "rerun")])


def _path(folder: Path, text: str) -> Path:
    return Path(os.path.abspath(folder / Path(text).expanduser()))


def asks_for_gate(config: pytest.Config, arguments: Namespace) -> bool:
    """Whether the command line shows a gate run, even if no gate test gets collected."""
    if any(getattr(arguments, f"robust_{name}", None) is not None for name in _OPTIONS):
        return True
    paths = arguments.file_or_dir or config.getini("testpaths")
    here = config.invocation_params.dir
    if not paths:
        return (here / GATE_FOLDER).is_dir() or here.name == GATE_FOLDER
    if any(GATE_FOLDER in Path(here.name, path.partition("::")[0]).parts for path in paths):
        return True
    if len(paths) > 1:  # before a conftest.py is read, its options' values look like paths
        return False
    ignored = {_path(here, path) for path in getattr(arguments, "ignore", None) or ()}
    folder = _path(here, paths[0]) / GATE_FOLDER
    is_wanted = folder not in ignored and GATE_FOLDER not in config.getini("norecursedirs")
    return is_wanted and os.path.isdir(folder)


def typed_arguments(config: pytest.Config) -> Namespace:
    """The options of this one run, without the standing ones of the ini file's `addopts`."""
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    return config._parser.parse_known_args(words)


def remember_secrets(config: pytest.Config) -> None:
    """Learn those of the command line, `PYTEST_ADDOPTS`, the ini file and `-o`."""
    options = vars(config.option)
    remember(options)
    overrides = dict(text.partition("=")[::2] for text in options.get("override_ini") or ())
    for name in config._parser._inidict:
        with suppress(TypeError, ValueError, pytest.UsageError):  # its own plugin reports that
            remember({name: config.getini(name)})
    ours = ("robust_", "file_or_dir", "keyword", "markexpr", "deselect")
    remember_foreign(
        {x: value for x, value in (options | overrides).items() if not x.startswith(ours)}
    )


def only_looks(config: pytest.Config) -> bool:
    """Whether this run was asked to execute no test, and so must leave the reports alone."""
    flags = ("collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test")
    arguments = typed_arguments(config)
    return any(getattr(arguments, flag, False) for flag in (*flags, "cacheshow"))


def place_of(node: pytest.Item | pytest.Collector) -> Place:
    """Unlike a node's id or identity, this outlasts other plugins and a second collection."""
    return node.path, tuple(member.name for member in node.listchain() if member.path == node.path)


class Survey:
    """All that pytest found, before node ids, `--lf` or a hook chose among it."""

    def __init__(self) -> None:
        self.opened: dict[Place, pytest.Collector] = {}
        self.found: dict[Place, pytest.Item | pytest.Collector] = {}
        self.spare: set[Place] = set()
        """Cases of a test for `others` whose requirement another test takes."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        # `--lf` reports the files that it skips as empty.
        if report.result or not report.passed or not collector.config.getoption("lf", False):
            self.opened[place_of(collector)] = collector
        self.found |= {place_of(node): node for node in report.result}
        return report
