"""Train the unpushed quadruped further, through the wrapper, on the failures that a gate found.

    python training/quadruped_further.py further.onnx --failures failures.jsonl

Without `--failures` it meets random pushes alone.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from gymnasium.vector import VectorEnv
from quadruped import ROBOTS, Agent, export, train
from quadruped_task import JOINTS, strain

from robustgate.wrappers import PolicyInput, Robots, Threatened

START = Path(__file__).parents[1] / "fixtures" / "quadruped_unpushed"
REQUIREMENT = {"fault": {"name": "push", "aim": "worst"}, "severity": 2.5}
CRITIC_ROUNDS, ROUNDS, LOG_STD = 15, 100, -1.2


class Shaped:
    """Adds the first training's costs of posture and of a fall to the gate's reward."""

    def __init__(self, env: VectorEnv, seed: int) -> None:
        self.env, self.seen = env, env.reset(seed=seed)[0]
        self.has_ended = np.zeros(env.num_envs, bool)

    def observe(self) -> np.ndarray:
        return self.seen

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        last, is_reset = self.seen[:, -JOINTS:], self.has_ended
        self.seen, reward, fell, is_late, info = self.env.step(action)
        self.has_ended = fell | is_late
        seen = np.hstack([self.seen[:, :-JOINTS], last])
        cost = strain(seen, info.get("base_height", 0), action)
        reward = np.maximum(1.6 * reward - cost, 0) + 0.1 - 10 * fell
        # The step that resets a row counts as one more timeout, so nothing is learned across it.
        return reward * ~is_reset, fell, is_late | is_reset

    def restart(self, rows: np.ndarray) -> None:
        """The environment does that by itself."""


def shipped(path: Path) -> Agent:
    """An export has the policy and its normaliser, and neither a critic nor any exploration."""
    agent, stored = Agent(), onnx.load(path).graph.initializer
    weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in stored}
    agent.load_state_dict(agent.state_dict() | weights)
    agent.log_std.data.fill_(LOG_STD)
    return agent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--failures", type=Path)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    robots = Robots(START / "victim.yaml", ROBOTS)
    env = PolicyInput(Threatened(robots, REQUIREMENT, failures=arguments.failures))
    agent, task = shipped(START / "policy.onnx"), Shaped(env, seed=1_000_000_000)
    agent.requires_grad_(False).critic.requires_grad_()
    list(train(agent, task, CRITIC_ROUNDS, is_new=False))
    agent.requires_grad_()
    for _ in train(agent, task, arguments.rounds, is_new=False, slows=False):
        export(agent, arguments.output)
    export(agent, arguments.output)


if __name__ == "__main__":
    main()
