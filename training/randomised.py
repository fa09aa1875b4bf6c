"""Train the sibling of `button_press` that withstands the scene faults, by domain randomisation.

    python -m training.randomised fixtures/button_press/weights.pt \
        fixtures/button_press_robust/weights.pt

It goes on from the plain victim's weights, with the same teacher and the same loss. Each episode
has its own start, camera and distractors. Rendering is the cost, so each step is drawn once in its
own colours and once repainted, and every update mixes the two anew and changes the light.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fixtures.world_model import LATENT, MEMORY, SmallWorldModel, load, mlp
from robustgate import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.lens import Distractor, Lens, Paint
from robustgate.envs.physics import Start
from training.teachers import LESSONS
from training.world_model import FIRST_SEED, Replay, loss_of, sample

LESSON = LESSONS["button"]
EPISODES_A_ROUND, UPDATES_A_ROUND, STEPS = 48, 900, 18
COLOURS, LIGHTING, DEGREES, DISTRACTORS, METRES, POSE = 0.7, 0.4, 8, 10, 0.08, 0.4
"""The most of each. An episode has each fault with a chance of two in three."""


def level(most: float) -> float:
    return most * max(np.random.uniform(-0.5, 1), 0)


def drawn_start() -> Start:
    angle, metres = np.random.uniform(0, 2 * np.pi), level(METRES)
    pose = level(POSE) * np.random.choice([-1, 1], 3) * np.random.uniform(0.3, 1, 3)
    return Start((metres * np.cos(angle), metres * np.sin(angle)), tuple(pose))


def drawn_lens() -> Lens:
    distractors = tuple(Distractor(*row) for row in np.random.rand(round(level(DISTRACTORS)), 7))
    towards = np.random.uniform(0, 2 * np.pi)
    return Lens(np.radians(level(DEGREES)), towards, distractors=distractors)


def mixed(own: Tensor, painted: Tensor) -> Tensor:
    """Return frames under `colours` and `lighting`. A row shares one severity of each.

    The painted frames with their planes in another order are those of another palette.
    """
    shape = (len(own),) + (1,) * (own.ndim - 1)
    share = COLOURS * (1.25 * torch.rand(shape) - 0.25).clamp(min=0)
    light = 1 + LIGHTING * (2 * torch.rand(shape) - 1) * (torch.rand(shape) < 0.5)
    other = torch.stack([painted[..., plane] for plane in torch.randperm(3).tolist()], -1)
    return own.float().lerp_(other.float(), share).mul_(light / 255).clamp_(max=1)


@torch.no_grad()
def collect(model: SmallWorldModel, env: Environment, seeds: range, teacher_share: float) -> Replay:
    steps, lenses = [], [drawn_lens() for _ in seeds]
    memory, noise = model.initial_state(len(seeds)), Noise.from_seeds(seeds)
    by_teacher = torch.rand(len(seeds), 1) < teacher_share
    exploration = 0.7 * torch.rand(len(seeds), 1) ** 2

    def frames(lenses: list[Lens]) -> Tensor:
        rows = torch.from_numpy(batch.observe_through(range(len(seeds)), lenses))
        return (env.sensors.unflatten(rows)["image"] * 255).round().byte()

    with EpisodeBatch(env, seeds) as batch:
        for episode in batch.copies():
            episode.begin(drawn_start())
        for _ in range(STEPS):
            paints = [Paint(1, tuple(np.random.rand(96))) for _ in seeds]
            image = frames(lenses)
            painted = frames([replace(x, paint=y) for x, y in zip(lenses, paints, strict=True)])
            taught = zip(*map(LESSON.teach, batch.copies()), strict=True)
            advice, facts = (torch.tensor(np.array(part), dtype=torch.float32) for part in taught)
            belief = model.observe({"image": mixed(image, painted)}, memory, noise)
            action = torch.where(by_teacher, advice, model.act(belief).action)
            action = (action + exploration * torch.randn_like(action)).clamp(-1, 1)
            rewards = torch.from_numpy(batch.step(action.numpy())[0]).float()
            step = dict(image=image, painted=painted, memory=memory, advice=advice, facts=facts)
            steps.append({**step, "action": action, "reward": rewards})
            memory = model.advance(belief, action)
    return {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}


def train(plain: Path, rounds: int, path: Path) -> None:
    env = Environment.open(LESSON.env)
    model = load(plain).to(memory_format=torch.channels_last)
    probe = mlp(MEMORY + LATENT, LESSON.facts)
    parameters = [*model.parameters(), *probe.parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 1.5e-3, total_steps=rounds * UPDATES_A_ROUND, pct_start=0.05
    )
    replay: list[Replay] = []
    for index in range(rounds):
        first = 2 * FIRST_SEED + index * EPISODES_A_ROUND
        seeds = range(first, first + EPISODES_A_ROUND)
        replay.append(collect(model, env, seeds, teacher_share=0.8 - 2 * index / rounds))
        for _ in range(UPDATES_A_ROUND):
            batch = sample(replay)
            images = mixed(batch["image"], batch["painted"])
            loss = loss_of(model, probe, batch, images, LESSON.highest_reward)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
            schedule.step()
        torch.save(model.state_dict(), path)
        print(f"round {index}: loss {loss:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    train(arguments.plain, arguments.rounds, arguments.output)


if __name__ == "__main__":
    main()
