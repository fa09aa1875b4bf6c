import gc
import os

import pytest
import torch

from tests.project import ROOT, Project

torch.set_num_threads(1)
# torch 2.16 hides what writes TorchScript. `load` stays hidden, as it is for users.
vars(torch.jit).setdefault("script", torch.jit._script.script)
vars(torch.jit).setdefault("trace", torch.jit._trace.trace)
vars(torch.jit).setdefault("save", torch.jit._serialization.save)
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only; Ray reads it on import

# They start clusters or many processes, train, or play thousands of episodes.
# `make test-slow` runs them.
SLOW_FILES = {
    *("test_ray.py", "test_tutorials.py", "test_zoo.py", "test_reference_victims.py"),
    *("test_false_passes.py", "test_real_model.py", "test_faults_on_robots.py"),
    *("test_calibrate.py", "test_auto.py", "test_learned.py", "test_cache.py", "test_runs.py"),
    *("test_setting_up.py", "test_robot_init.py", "test_replay_and_shards.py", "test_sweep.py"),
}


@pytest.fixture
def external():
    """Checkpoints and schemas from other projects, which this repository does not carry."""
    folder = os.environ.get("ROBUSTGATE_EXTERNAL_DATA")
    if not folder:
        pytest.skip("ROBUSTGATE_EXTERNAL_DATA is not set")
    return (ROOT / folder).resolve()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def gpu():
    """The CPU stands in for it when `benchmarks.gpu` is rehearsed."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in SLOW_FILES:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the test modules imported


def pytest_runtest_setup(item):
    is_rehearsed = os.environ.get("ROBUSTGATE_REHEARSAL") and "gpu" in item.fixturenames
    if item.get_closest_marker("cuda") and not (torch.cuda.is_available() or is_rehearsed):
        pytest.skip("no GPU")
