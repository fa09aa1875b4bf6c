"""The `pytest11` entry point. It imports its machinery only once a gate test needs it."""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from robustgate.plugin.options import Survey, add_options, asks_for_gate
from robustgate.plugin.own_gates import OwnGates
from robustgate.plugin.recorder import RunRecorder

if TYPE_CHECKING:
    from robustgate.api.gate import Gate
    from robustgate.plugin.collection import Target
    from robustgate.plugin.worker import Worker

TARGET_FIXTURE = "_robust_target"

_WORKER = pytest.StashKey["Worker"]()
_RECORDER = pytest.StashKey[RunRecorder]()
_OWN_GATES = pytest.StashKey[OwnGates]()
_SURVEY = pytest.StashKey[Survey]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def _own_gates(config: pytest.Config) -> OwnGates:
    if _OWN_GATES not in config.stash:
        config.stash[_OWN_GATES] = OwnGates(config, config.known_args_namespace)
    return config.stash[_OWN_GATES]


def _recorder(config: pytest.Config) -> RunRecorder:
    if _RECORDER not in config.stash:
        config.stash[_RECORDER] = RunRecorder(config, _own_gates(config).outbox)
    return config.stash[_RECORDER]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """A broken conftest.py or a mistyped option ends the run before any later hook."""
    arguments = early_config.known_args_namespace
    _own_gates(early_config)  # a conftest.py may use a Gate as it is imported
    if "PYTEST_XDIST_WORKER" in os.environ or not asks_for_gate(early_config, arguments):
        return (yield)
    _recorder(early_config).begin(arguments)
    try:
        return (yield)
    except SystemExit as error:
        raise pytest.UsageError(f"robustgate: a conftest.py ended the run: {error!r}") from error


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """This is around every other hook, so it has the last word on the exit status."""
    if hasattr(config, "workerinput"):
        return (yield)
    recorder = _recorder(config)
    recorder.will_conclude = True
    try:
        status = yield
    except BaseException as error:
        recorder.conclude(pytest.ExitCode.INTERNAL_ERROR)
        if isinstance(error, SystemExit) and recorder.has_begun:
            return pytest.ExitCode.TESTS_FAILED
        raise
    return recorder.conclude(status)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "robust(*checks, victim=None, others=False): run this test for each requirement with one "
        "of these `check:` names, or with `others` for each that no other test takes; and only on "
        "the named victims",
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_recorder(config), "robustgate-recorder")
    config.pluginmanager.register(_own_gates(config), "robustgate-own-gates")
    config.stash[_SURVEY] = Survey()
    config.pluginmanager.register(config.stash[_SURVEY], "robustgate-survey")


def _worker(config: pytest.Config) -> "Worker":
    if _WORKER not in config.stash:
        from robustgate.plugin.worker import Worker

        recorder = config.stash.get(_RECORDER, None)
        config.stash[_WORKER] = Worker(config, recorder, config.stash[_SURVEY], _own_gates(config))
        config.pluginmanager.register(config.stash[_WORKER], "robustgate-worker")
    return config.stash[_WORKER]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if TARGET_FIXTURE in metafunc.fixturenames:
        from robustgate.plugin.collection import id_of

        targets = _worker(metafunc.config).catalogue.targets_for(metafunc.definition)
        labels = [id_of(target, metafunc.definition) for target in targets]
        metafunc.parametrize(TARGET_FIXTURE, targets, indirect=True, ids=labels)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    if _WORKER in config.stash or asks_for_gate(config, config.option):
        _worker(config).before_selection(items)
    return (yield)


@pytest.fixture(name=TARGET_FIXTURE)
def _target(request: pytest.FixtureRequest) -> "Target":
    if not hasattr(request, "param"):
        pytest.fail("ask for `gate` or `victim` as an argument of a test function", pytrace=False)
    return request.param


@pytest.fixture
def gate(request: pytest.FixtureRequest, _robust_target: "Target") -> "Gate":
    """Runs checks on one victim of the thresholds files. A test runs once for each victim."""
    return _worker(request.config).gate_for(request.node, _robust_target)


@pytest.fixture
def victim(request: pytest.FixtureRequest, _robust_target: "Target") -> Any:
    """The victim itself, on its device: this test's own copy of it."""
    return _worker(request.config).gate_for(request.node, _robust_target)._borrowed()
