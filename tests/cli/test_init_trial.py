"""What `init` writes, for victims that are slow, useless, or weak to one attack."""

import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml

from robustgate import Decision
from robustgate.cli.main import main
from robustgate.policy.controller import Controller
from robustgate.tools.scaffold import attack

STEPS = 10


class Copy(gymnasium.Env):
    """Pays for repeating the observation. `cost` says which errors count."""

    observation_space = action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, cost="each"):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.errors = [0.0]
        return self.draw(), {}

    def draw(self):
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target

    def step(self, action):
        self.errors.append(float(action[0] - self.target[0]))
        loss = {
            "each": self.errors[-1],
            "drift": sum(self.errors),
            "jerk": self.errors[-1] - self.errors[-2],
            # The victim never errs, which is worth little beside chance.
            "luck": self.np_random.uniform(0, 0.1) * (1 + 0.05 * bool(self.errors[-1])) ** 2,
        }[self.cost]
        return self.draw(), 1 - 10 * abs(loss), False, False, {}


class Newest:
    def observe(self, observation, state, noise):
        return observation[:, -1:]

    def act(self, belief, noise):
        return Decision(belief)


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def requirements(**env):
        Path("weights").touch()
        keys = {"format": "python", "factory": f"{__name__}:load"}
        keys["env"] = {"id": f"{__name__}:Copy", "max_steps": STEPS, **env}
        options = [word for key in keys for word in ("--set", f"{key}={keys[key]}")]
        assert main(["init", "weights", "--name", "it", *options]) == main(["validate"]) == 0
        written = yaml.safe_load(Path("thresholds/it.yaml").read_text())["requirements"]
        return {requirement["check"]: requirement for requirement in written}

    return requirements


def load(checkpoint):
    assert not Path(checkpoint).read_bytes()
    return Newest()


@pytest.mark.parametrize(("seconds_a_decision", "episodes"), [(0.5, 8), (1.5, 5), (6, 0)])
def test_a_slow_victim_plays_the_whole_episodes_that_fit(
    init, monkeypatch, capsys, seconds_a_decision, episodes
):
    now, step = [0.0], Controller.deliberate

    def slow(self, rows, *others):
        now[0] += seconds_a_decision * len(rows)
        return step(self, rows, *others)

    monkeypatch.setattr(Controller, "deliberate", slow)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    written, output = init(), capsys.readouterr().out
    assert now[0] <= 120 and "clean, episodes" in output
    if episodes:
        assert f"clean return over {episodes} episodes: {STEPS} " in output
        assert written["clean_return"]["min"] < STEPS
    else:
        assert set(written) == {"retention"} and "next: add the return" in output


def test_a_lead_that_chance_explains_gets_a_limit_that_fails(init, capsys):
    limit, output = init(kwargs={"cost": "luck"})["clean_return"]["min"], capsys.readouterr().out
    line = next(line for line in output.splitlines() if line.startswith("clean return"))
    clean, random = float(line.split()[5]), float(line.split()[-1])
    assert limit > clean > random and "no better than random" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "stronger"),
    [
        ({"kwargs": {"cost": "drift"}}, "persistent"),
        ({"kwargs": {"cost": "jerk"}, "frame_stack": {"frames": 2, "padding": "repeat"}}, "pgd"),
    ],
)
def test_the_attack_that_does_more_harm_is_written_whatever_the_memory(init, env, stronger):
    assert init(**env)["retention"]["attack"]["name"] == stronger


def test_both_attacks_are_required_if_there_is_no_time_to_compare_them(init, monkeypatch):
    monkeypatch.setattr(attack, "_MOST_SECONDS", 0)
    init(frame_stack={"frames": 2, "padding": "repeat"})
    written = yaml.safe_load(Path("thresholds/it.yaml").read_text())["requirements"]
    assert [each["attack"]["name"] for each in written[1:]] == ["pgd", "persistent"]


def test_a_victim_file_gets_a_gate_that_points_at_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attack, "_MOST_SECONDS", 0)
    env = {"id": f"{__name__}:Copy", "max_steps": STEPS}
    Path("a: b.yaml").write_text(
        text := yaml.safe_dump({"format": f"{__name__}:Newest", "env": env})
    )
    assert main(["init", "a: b.yaml", "--set", "env.max_steps=5"]) == 1
    assert "does not change a victim file" in capsys.readouterr().err
    assert main(["init", "a: b.yaml"]) == main(["validate", "thresholds/release"]) == 0
    assert yaml.safe_load(Path("thresholds/a_b.yaml").read_text())["victim"] == "../a: b.yaml"
    assert Path("a: b.yaml").read_text() == text and not Path("fixtures").exists()
