"""Real clusters, on the loopback address."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import nullcontext

import pytest
import yaml

from robustgate import Gate, GateError
from robustgate.cli.main import main
from robustgate.evaluation.cluster import connection, shipment, twin
from robustgate.evaluation.cluster.connection import starting_privately
from tests.inside import runner_of
from tests.project import ROOT
from tests.swing import swing
from tests.toys import toy

POLICY = """\
from pathlib import Path
from helpers.gains import GAIN
from tests.toys import linear

def load(checkpoint):
    return linear(checkpoint, GAIN + float(Path(__file__).with_name("extra.txt").read_text()))

def shift(observation):
    return observation + float(open("offset.txt").read())
"""
CONFTEST = """\
import os, sys, time, gymnasium
sys.path.insert(0, os.path.dirname(__file__))
from tests.toys import Track

class Mine(Track):
    def __init__(self, **settings):
        super().__init__(shift=float(os.environ.get("SHIFT", 0)), **settings)

    def reset(self, *, seed=None, options=None):
        if "RAY_RAYLET_PID" in os.environ and seed == 40:
            import helpers.gains, ray
            node = ray.get_runtime_context().get_node_id()
            with open(LOG, "a") as log:
                print(node, helpers.gains.__file__, file=log)
            while os.path.exists(LOG + ".hold"):
                time.sleep(0.1)
        return super().reset(seed=seed)

gymnasium.register("Mine-v0", Mine)
"""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": connection._TOKEN}
ATTACK = {"attack": "pgd", "objective": "policy", "min": 0.6}
CHECKS = [
    {"check": "nauc", "budgets": [0.05, 0.1, 0.2], **ATTACK, "temporal": ["full", "first_half"]},
    {"check": "defense_cost", "defense": "policy.py:shift", "max": 0.5},
]


def numbers(outcome):
    assert outcome.results["verdict"] == "pass", outcome.output
    keys = ("value", "low", "high", "env_steps")
    return {name: [check[key] for key in keys] for name, check in outcome.checks.items()}


@pytest.fixture
def team(project):
    project.write("conftest.py", f"LOG = {str(project.folder / 'nodes.log')!r}\n{CONFTEST}")
    project.write("helpers/gains.py", "GAIN = 1\n")
    project.write("thresholds/policy.py", POLICY)
    project.write("offset.txt", "0.02")
    project.write("thresholds/extra.txt", "0.01")
    project.write("weights/bias.txt", "0.03")
    victim = {"format": "policy.py:load", "checkpoint": "../weights/bias.txt", "env": "Mine-v0"}
    victim["data"] = ["extra.txt", "../offset.txt"]
    project.thresholds(*CHECKS, victim=victim, episodes={"min": 48, "max": 256})
    return project


@pytest.fixture
def client_port():
    return None


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory, client_port):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_TMPDIR", tempfile.gettempdir())  # its sockets need a short path
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("node")))
    monkeypatch.setenv("RAY_health_check_initial_delay_ms", "0")
    monkeypatch.setenv("RAY_health_check_period_ms", "1000")
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # its handlers can kill a proxy's child
    with starting_privately():
        head = {"num_cpus": 1, "include_dashboard": False}
        head["ray_client_server_port"] = client_port and client_port()
        nodes = Cluster(True, head_node_args=head)
        nodes.client_address = f"ray://127.0.0.1:{head['ray_client_server_port']}"
        try:
            yield nodes
        finally:
            nodes.shutdown()


def test_failed_episodes_have_the_same_rows_as_without_ray(project, cluster):
    victim = str(ROOT / "fixtures/quadruped_unpushed/victim.yaml")
    shoved = {
        "check": "violation_rate",
        "violation": "terminated",
        "fault": "push",
        "severity": 1.5,
    }
    project.thresholds(shoved | {"max": 0.95, "reason": "a test"}, victim=victim, episodes=8)
    project.run()
    local = (project.folder / "reports/failures.jsonl").read_text()
    assert "on Ray" in project.run(f"--robust-ray={cluster.address}", **LOOPBACK).output
    assert '"qpos"' in local
    assert (project.folder / "reports/failures.jsonl").read_text() == local


def test_two_nodes_give_the_local_numbers_although_one_is_killed_midway(team, cluster):
    local = numbers(team.run())
    second = cluster.add_node(num_cpus=1)
    log, hold = team.write("nodes.log", ""), team.write("nodes.log.hold", "")
    process = team.start(f"--robust-ray={cluster.address}", **LOOPBACK)
    deadline = time.monotonic() + 120
    while second.node_id not in log.read_text():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.1)
    cluster.remove_node(second, allow_graceful=False)
    hold.unlink()
    remote = team.finish(process)
    assert numbers(remote) == local
    assert "device: cpu on Ray" in remote.output
    modules = {line.split()[1] for line in log.read_text().splitlines()}
    assert not any(name.startswith(str(team.folder)) for name in modules)  # but from a copy


@pytest.mark.parametrize("client_port", [free_port])
def test_a_client_off_the_cluster_refuses_a_worker_whose_environment_differs(team, cluster):
    local, option = numbers(team.run()), f"--robust-ray={cluster.client_address}"
    assert numbers(team.run(option, **LOOPBACK)) == local
    unlike = team.run(option, SHIFT="0.5", **LOOPBACK)
    assert unlike.is_red
    assert "have other episodes than here" in unlike.output


@pytest.mark.parametrize(("deaths", "is_joined"), [(3, True), (4, False)])
def test_a_proxy_whose_server_dies_as_it_starts_is_asked_again(
    tmp_path, monkeypatch, deaths, is_joined
):
    tries = []

    def init(address, runtime):
        tries.append(address)
        if len(tries) <= deaths:
            raise ConnectionAbortedError("Initialization failure from server")

    monkeypatch.setattr(connection, "_init", init)
    monkeypatch.setattr(connection, "_patience", lambda address: 5)
    shipment.stage(set(), tmp_path / "files.zip")
    outcome = nullcontext() if is_joined else pytest.raises(GateError, match="failure from server")
    with socket.create_server(("127.0.0.1", 0)) as proxy, outcome:
        connection.connect(f"ray://127.0.0.1:{proxy.getsockname()[1]}", tmp_path / "files.zip")
    assert len(tries) == 4


TERRAIN = """\
from pathlib import Path
from tests.toys import Track

LEVELS, SLOPE = Path(__file__).with_name("levels"), 0

class Terrain(Track):
    drag = 0

    def __init__(self):
        super().__init__(length=20)
        self.levels = sorted(LEVELS.glob("*.txt"))

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        if self.seed > 5:  # unseen by what runs on the driver
            level = float(self.levels[self.seed % len(self.levels)].read_text())
            self.shift = -(SLOPE + self.drag + level + Path("ice").exists() / 16)
        self.shift -= late() * (self.steps == 18)
        return super().step(action)

def late():
    return 0
"""


def test_a_worker_has_the_same_settings_and_files_or_is_refused(project, cluster):
    conftest = (
        "import os, sys, gymnasium\nsys.path.insert(0, os.path.dirname(__file__))\n"
        "import terrain\nterrain.SLOPE, terrain.Terrain.drag = 0.125, 0.25\n"
        "gymnasium.register('Terrain-v0', 'terrain:Terrain')\n"
    )
    for name, text in {"terrain.py": TERRAIN, "levels/a.txt": "0", "levels/b.txt": ".1"}.items():
        project.write(name, text)
    project.write("conftest.py", conftest)
    project.write("ice", "")
    project.write(".gitignore", "ice\n")
    subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True)

    def remotely():
        return project.run(f"--robust-ray={cluster.address}", **LOOPBACK)

    project.thresholds(victim=toy() | {"env": "Terrain-v0"})
    unsent = remotely()
    assert unsent.is_red and "which was not sent" in unsent.output and "`data:`" in unsent.output
    project.thresholds(victim=toy() | {"env": "Terrain-v0", "data": ["../ice", "../levels"]})
    assert numbers(remotely()) == numbers(project.run())
    project.write("conftest.py", conftest + "def pytest_configure(): terrain.late = lambda: 1")
    patched = remotely()
    assert patched.is_red and "other episodes" in patched.output


NOSY = """\
import os
from pathlib import Path
from tests.toys import Track

HERE = Path(__file__).parent

class Nosy(Track):
    def reset(self, *, seed=None, options=None):
        self.shift = float((HERE / ".venv/shift.txt").read_text())
        if "RAY_RAYLET_PID" in os.environ:
            Path(SEEN).write_text(" ".join(x for _, _, names in os.walk(HERE) for x in names))
        if seed == 50 and (HERE / "storm.txt").exists():
            self.shift = -9
        return super().reset(seed=seed)
"""


def test_a_worker_gets_what_is_named_and_tells_what_it_missed_on_one_seed(project, cluster):
    seen = project.folder / "seen.log"
    project.write("nosy.py", f"SEEN = {str(seen)!r}\n{NOSY}")
    project.write(".venv/shift.txt", "0")  # Ray leaves such a folder out of a directory
    for name in ("credentials.json", "id_rsa", ".netrc", "deploy/server.pem", "tokens.py"):
        project.write(name, "made_up = 1")
    subprocess.run("git init -q && git add .", shell=True, cwd=project.folder, check=True)
    victim = toy() | {"env": "../nosy.py:Nosy", "data": "../.venv"}
    project.thresholds(victim=victim, episodes=64)
    numbers(project.run(f"--robust-ray={cluster.address}", **LOOPBACK))
    assert {x for x in seen.read_text().split() if ".pyc" not in x} == {"nosy.py", "shift.txt"}
    project.write("storm.txt", "")
    missed = project.run(f"--robust-ray={cluster.address}", "--robust-no-cache", **LOOPBACK)
    assert missed.is_red and "looked for storm.txt, which was not sent" in missed.output


def test_files_past_rays_limit_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_max_grpc_message_size", str(2**20))
    (weights := tmp_path / "weights.bin").write_bytes(os.urandom(2**21))
    with pytest.raises(GateError, match=r"2 MiB, and Ray takes 1 MiB.*weights\.bin"):
        shipment.stage({weights}, tmp_path / "files.zip")


def test_a_local_cluster_keeps_to_loopback_and_the_quota_under_uv_run(tmp_path, monkeypatch):
    import ray

    uv = "ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline"
    monkeypatch.setattr(uv, lambda: ["uv", "run", "pytest"])
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: 1)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)  # imported earlier
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", pytest.fail)
    shipment.stage(set(), tmp_path / "files.zip")
    try:
        connection.connect("local", tmp_path / "files.zip")
        assert ray.cluster_resources()["CPU"] == 1
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    finally:
        ray.shutdown()


def test_a_cluster_of_our_own_asks_no_cloud_where_it_runs(monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    with starting_privately():  # what Ray's UsageStatsHead does as it starts
        usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    assert not asked
    usage_lib.get_cluster_config_to_report("absent")
    assert asked


def test_a_local_cluster_runs_a_pixel_victim_a_training_and_a_sweep(tmp_path, monkeypatch):
    import ray

    sweep = {
        "victims": {"toy": toy(), "reacher": str(ROOT / "fixtures/reacher_plain/victim.yaml")},
        **{"attacks": ["fgsm"], "objectives": ["policy"], "budgets": [0.02], "episodes": 2},
    }
    trains = {"name": "learned", "train_steps": 300}
    sweep["victims"]["swing"] = {"victim": swing(), "attacks": trains}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    command = ["sweep", str(tmp_path / "sweep.yaml"), "--out"]
    assert main([*command, str(tmp_path / "here")]) == 0
    monkeypatch.setattr("robustgate.threats.learned.Learned.fit", None)  # only workers may train
    try:
        assert main([*command, str(tmp_path / "there"), "--ray", "local"]) == 0
        assert main([*command, str(tmp_path / "gpu"), "--ray", "local", "--device", "cuda"]) == (
            0 if ray.cluster_resources().get("GPU") else 1
        )
    finally:
        ray.shutdown()
    here, there = ((tmp_path / name / "episodes.csv").read_text() for name in ("here", "there"))
    assert here == there


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_cluster_is_an_error_within_30_seconds(project, listens):
    project.thresholds(*({"check": "clean_return", "min": bar} for bar in range(3)))
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        started = time.monotonic()
        address = f"--robust-ray=127.0.0.1:{mute.getsockname()[1]}"
        outcome = project.run(address, **LOOPBACK)
    assert time.monotonic() - started < 30
    assert set(outcome.verdicts.values()) == {"error"}
    assert "cannot reach the Ray cluster" in outcome.output


def test_a_worker_with_another_library_or_other_weights_is_refused():
    with pytest.raises(GateError, match=r"this machine 1\.0"):
        twin.require_same_libraries(twin.libraries() | {"torch": "1.0"})
    ours, theirs = (runner_of(Gate(toy() | {"kwargs": {"gain": gain}})) for gain in (1, 2))
    with pytest.raises(GateError, match="other weights"):
        twin.Reference.of(ours).require_of(theirs)
