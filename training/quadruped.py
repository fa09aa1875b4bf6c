"""Train the quadruped by PPO, and export it to ONNX with its normaliser inside.

    python training/quadruped.py walk walker.pt
    python training/quadruped.py pushed walker.pt fixtures/quadruped
    python training/quadruped.py unpushed walker.pt fixtures/quadruped_unpushed

The first command teaches a walker without pushes. Both siblings continue from it for the same
number of steps, and differ only in whether they are pushed.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from quadruped_task import JOINTS, OBSERVATIONS, Herd
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

ROBOTS, HORIZON, EPOCHS, BATCHES = 256, 24, 4, 4
WALK_ROUNDS, SIBLING_ROUNDS, PUSH = 300, 1000, 2.8
DISCOUNT, TRACE_DECAY, CLIP, DIVERGENCE, ENTROPY = 0.98, 0.95, 0.2, 0.015, 0.003


def network(outputs: int) -> nn.Sequential:
    hidden = nn.Linear(OBSERVATIONS, 128), nn.ELU(), nn.Linear(128, 64), nn.ELU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.critic = network(JOINTS), network(1)
        self.policy[-1].weight.data *= 0.05
        self.log_std = nn.Parameter(torch.full((JOINTS,), -0.9))
        self.register_buffer("mean", torch.zeros(OBSERVATIONS))
        self.register_buffer("std", torch.ones(OBSERVATIONS))

    def forward(self, observations: Tensor) -> Tensor:
        return self.policy((observations - self.mean) / self.std)

    def choice(self, observations: Tensor) -> Normal:
        return Normal(self(observations), self.log_std.exp(), validate_args=False)

    def value(self, observations: Tensor) -> Tensor:
        return self.critic((observations - self.mean) / self.std).squeeze(-1)

    def normalise_by(self, observations: Tensor, weight: float) -> None:
        self.mean.lerp_(observations.mean(0), weight)
        self.std.lerp_(observations.std(0) + 0.05, weight)


class Task(Protocol):
    def observe(self) -> np.ndarray: ...

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...

    def restart(self, rows: np.ndarray) -> None: ...


class Experience(NamedTuple):
    observations: Tensor
    actions: Tensor
    advantages: Tensor
    returns: Tensor


def tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).float()


@torch.no_grad()
def collect(agent: Agent, herd: Task) -> tuple[Experience, float, int]:
    """Also returns the mean reward and the number of falls."""
    steps = []
    for _ in range(HORIZON):
        seen = tensor(herd.observe())
        action = agent.choice(seen).sample()
        reward, fell, is_late = herd.step(action.numpy())
        steps.append((seen, action, tensor(reward), tensor(fell), tensor(is_late & ~fell)))
        herd.restart(np.flatnonzero(fell | is_late))
    seen, actions, rewards, fell, is_late = map(torch.stack, zip(*steps, strict=True))
    values = agent.value(torch.cat([seen, tensor(herd.observe())[None]]))
    goes_on = DISCOUNT * (1 - fell - is_late)
    future = goes_on * values[1:] + DISCOUNT * is_late * values[:-1]
    advantages = 0.05 * rewards + future - values[:-1]  # the scale keeps values near 1
    for step in reversed(range(HORIZON - 1)):
        advantages[step] += TRACE_DECAY * goes_on[step] * advantages[step + 1]
    standard = (advantages - advantages.mean()) / advantages.std()
    columns = seen, actions, standard, advantages + values[:-1]
    return Experience(*(x.flatten(0, 1) for x in columns)), rewards.mean().item(), int(fell.sum())


def improve(agent: Agent, optimiser: torch.optim.Optimizer, experience: Experience) -> float:
    """Returns how far the policy moved, as a divergence."""
    seen, actions, advantages, returns = experience
    with torch.no_grad():
        before = agent.choice(seen)
        log_chances = before.log_prob(actions).sum(1)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(seen)).chunk(BATCHES):
            choice, advantage = agent.choice(seen[rows]), advantages[rows]
            ratio = (choice.log_prob(actions[rows]).sum(1) - log_chances[rows]).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            error = (agent.value(seen[rows]) - returns[rows]).square()
            optimiser.zero_grad()
            (error.mean() - gain.mean() - ENTROPY * agent.log_std.sum()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimiser.step()
    with torch.no_grad():
        return kl_divergence(before, agent.choice(seen)).sum(1).mean().item()


def export(agent: Agent, path: Path) -> None:
    torch.onnx.export(
        agent,
        (torch.zeros(1, OBSERVATIONS),),
        path,
        input_names=["observations"],
        output_names=["actions"],
        dynamic_axes={"observations": {0: "batch"}, "actions": {0: "batch"}},
        dynamo=False,
    )


def train(
    agent: Agent, herd: Task, rounds: int, is_new: bool, slows: bool = True
) -> Iterator[None]:
    """Yields whenever it is worth saving the agent. `slows` lowers the rate towards the end."""
    optimiser, rate = torch.optim.Adam(agent.parameters()), 5e-4
    for done in range(1, rounds + 1):
        experience, reward, falls = collect(agent, herd)
        if is_new and done <= 50:
            agent.normalise_by(experience.observations, 1 / done)
        share = min(1, 0.1 + 3 * (1 - done / rounds)) if slows else 1
        optimiser.param_groups[0]["lr"] = rate * share
        moved = improve(agent, optimiser, experience)
        rate = float(np.clip(rate * (1.2 if moved < DIVERGENCE else 1 / 1.2), 1e-4, 2e-3))
        if done % 25 == 0:
            steps, noise = done * ROBOTS * HORIZON, agent.log_std.exp().mean().item()
            print(f"{steps} steps: reward {reward:.2f}, {falls} falls, SD {noise:.2f}", flush=True)
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("walk", "pushed", "unpushed"))
    parser.add_argument("walker", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent = Agent()
    if arguments.kind == "walk":
        for _ in train(agent, Herd(ROBOTS, push=0, seed=0), WALK_ROUNDS, is_new=True):
            torch.save(agent.state_dict(), arguments.walker)
        return
    agent.load_state_dict(torch.load(arguments.walker, weights_only=True))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    herd = Herd(ROBOTS, push=PUSH if arguments.kind == "pushed" else 0, seed=1)
    for _ in train(agent, herd, SIBLING_ROUNDS, is_new=False):
        export(agent, arguments.folder / "policy.onnx")


if __name__ == "__main__":
    main()
