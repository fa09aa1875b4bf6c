"""Train the sibling world models of the ACPC study on one task.

    python -m training.jepa_siblings walker-walk FOLDER

A teacher plays one dataset, and one encoder and head learn to imitate it. Each sibling goes on from
there, on the same batches, with its architecture's loss and its own strength of augmentation. The
collapsed one starts afresh and lacks the regulariser. What FOLDER already has is kept.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from os.path import relpath
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fixtures import taught_jepa
from fixtures.taught_jepa import ARCHITECTURES, HISTORY, LATENT, PIXELS, TaughtJepa, warmth
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.images import shifted
from robustgate.envs.settings import env_from
from robustgate.formats.stable_worldmodel import model_classes
from robustgate.threats.camera import Blur, Resize
from training.suite_teachers import TASKS, Task, load_teacher, train_teacher

SHIFTS = {"jitter": 2, "blur": 2.0, "resize": 0.75}
"""The severities of the study. An augmentation of strength 1 goes up to them."""
FIRST_SEED, EPISODES = 1_000_000, 320  # far from the gate's seeds
BATCH, LEVELS = 32, 8
SHARED_UPDATES = 2000


@dataclass(frozen=True)
class Sibling:
    strength: float
    updates: int = 800
    collapses: bool = False


SIBLINGS = {
    "unaugmented": Sibling(0),
    "weak": Sibling(0.3),
    "medium": Sibling(0.6),
    "strong": Sibling(1.1),
    "collapsed": Sibling(1.1, 200, collapses=True),
}


class Dataset(NamedTuple):
    """Shaped (episode, step, ...)."""

    images: Tensor
    poses: Tensor
    taught: Tensor
    taken: Tensor

    def sample(self, random: torch.Generator) -> "Dataset":
        """Short sequences. One that begins an episode repeats its first frame, as the head sees."""
        count, length = self.images.shape[:2]
        episodes = torch.randint(count, (BATCH, 1), generator=random)
        first = torch.randint(-1, length - HISTORY, (BATCH, 1), generator=random)
        steps = (first + torch.arange(HISTORY + 1)).clamp(min=0)
        return Dataset(*(each[episodes, steps] for each in self))


def played(task: Task, teacher: nn.Module, env: Environment, seeds: range) -> Dataset:
    """The teacher's actions are disturbed, so that the data show how it recovers."""
    steps, earlier, unrest = [], None, torch.linspace(0, 0.8, len(seeds))[:, None]
    with EpisodeBatch(env, seeds) as batch:
        while len(batch):
            image = env.sensors.unflatten(torch.from_numpy(batch.observe()))["image"]
            pose = np.stack([each.env.physics.data.qpos for each in batch.copies()])
            features = torch.from_numpy(task.features(pose, pose if earlier is None else earlier))
            taught, earlier = teacher(features).clamp(-1, 1), pose
            taken = (taught + unrest * torch.randn_like(taught)).clamp(-1, 1)
            batch.step(taken.numpy())
            seen = features[:, : -pose.shape[1]]
            steps.append((warmth(image).half(), seen, taught, taken))
    return Dataset(*(torch.stack(each, 1) for each in zip(*steps, strict=True)))


def collect(task: Task, teacher: nn.Module) -> Dataset:
    torch.manual_seed(0)
    env, firsts = Environment.open(env_from(task.env)), range(FIRST_SEED, FIRST_SEED + EPISODES, 32)
    parts = [played(task, teacher, env, range(first, first + 32)) for first in firsts]
    data = Dataset(*map(torch.cat, zip(*parts, strict=True)))
    spread = data.poses.std((0, 1)).clamp(min=0.2)
    return data._replace(poses=(data.poses - data.poses.mean((0, 1))) / spread)


@cache
def _line_maps(strength: float) -> Tensor:
    """Each shift acts on rows and on columns by a matrix, which is far cheaper than the shift.

    Shaped (kind, level, pixel, pixel). The kinds are jitter, blur, resize and none.
    """
    stripes = torch.eye(PIXELS)[:, None, :, None].expand(-1, 1, -1, PIXELS)
    shares = (torch.arange(LEVELS) + 1) / LEVELS
    reach = strength * SHIFTS["jitter"]
    moves = ((reach + 0.49) * torch.linspace(-1, 1, LEVELS)).round() / PIXELS
    kinds = [
        [shifted(stripes, (0.5 + move / 2).expand(PIXELS, 2), PIXELS) for move in moves],
        [
            Blur(name="blur").distort(stripes, strength * SHIFTS["blur"] * float(x), None)
            for x in shares
        ],
        [
            Resize(name="resize").distort(stripes, _resized(strength * float(x)), None)
            for x in shares
        ],
        [stripes] * LEVELS,
    ]
    maps = torch.stack([torch.stack([each[:, 0, :, 0].T for each in kind]) for kind in kinds])
    return maps.where(maps > 1e-6, 0)  # a narrow blur's tails are denormal numbers, which are slow


def _resized(strength: float) -> float:
    """The severity whose pixels grow by this share of what the study's do."""
    return 1 - 1 / (1 + strength * SHIFTS["resize"] / (1 - SHIFTS["resize"]))


def augmented(planes: Tensor, strength: float) -> Tensor:
    """One kind for a sequence, as behind one faulty camera. Its level changes with each frame."""
    maps, frames = _line_maps(strength), planes.shape[:2]
    kinds, levels = torch.randint(len(maps), (len(planes), 1)), torch.randint(LEVELS, frames)
    across = torch.randint(LEVELS, frames).where(kinds == 0, levels)
    return maps[kinds, levels][:, :, None] @ planes @ maps[kinds, across][:, :, None].mT


def regulariser_of(architecture: str) -> Callable[[Tensor], Tensor]:
    """The library's own, with the weights of the ACPC paper's configurations."""
    with model_classes():
        losses = import_module("stable_worldmodel.wm.loss")
    if architecture == "LeWM":
        sigreg = losses.SIGReg(num_proj=32)
        return lambda latents: 0.09 * sigreg(latents.transpose(0, 1))
    weights = {"std_loss": 18, "std_t_loss": 0.7, "cov_loss": 12, "temp_align_loss": 0.2}
    pldm = losses.PLDMLoss()
    return lambda latents: sum(weights.get(name, 0) * x for name, x in pldm(latents).items())


class Student(nn.Module):
    """A model with a probe of the pose, which speeds up its learning and is not kept."""

    def __init__(self, architecture: str, data: Dataset) -> None:
        super().__init__()
        self.jepa = TaughtJepa(architecture, data.taken.shape[2])
        self.probe = nn.Sequential(
            nn.Linear(LATENT, 64), nn.SiLU(), nn.Linear(64, data.poses.shape[2])
        )
        self.to(memory_format=torch.channels_last)

    def imitation(self, latents: Tensor, batch: Dataset) -> Tensor:
        steered = self.jepa.steer(latents[:, :-1], latents[:, 1:])
        acting = mse_loss(steered, batch.taught[:, 1:])
        return 20 * acting + 10 * mse_loss(self.probe(latents), batch.poses)

    def prediction(self, latents: Tensor, batch: Dataset) -> Tensor:
        model = self.jepa.model
        predicted = model.predict(latents[:, :-1], model.action_encoder(batch.taken[:, :-1]))
        return mse_loss(predicted, latents[:, 1:])

    def fit(
        self,
        data: Dataset,
        loss: Callable[[Tensor, Dataset], Tensor],
        updates: int,
        strength: float,
    ) -> None:
        optimiser = torch.optim.AdamW(self.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, updates, pct_start=0.1)
        random = torch.Generator().manual_seed(updates)
        for _ in range(updates):
            batch = data.sample(random)
            planes = batch.images.float()
            if strength:
                planes = augmented(planes, strength)
            optimiser.zero_grad()
            loss(self.jepa.embed(planes), batch).backward()
            optimiser.step()
            schedule.step()


def train_shared(data: Dataset) -> dict[str, Tensor]:
    """The two architectures have the same layers, so both can start from this."""
    torch.manual_seed(0)
    student = Student(ARCHITECTURES[0], data)

    def loss(latents: Tensor, batch: Dataset) -> Tensor:
        # Both regularisers will ask for unit variance.
        scale = (latents.std((0, 1)) - 1).square().mean() + latents.mean((0, 1)).square().mean()
        return student.imitation(latents, batch) + scale

    student.fit(data, loss, SHARED_UPDATES, 0)
    return student.state_dict()


def train_sibling(
    architecture: str, sibling: Sibling, data: Dataset, shared: dict[str, Tensor]
) -> dict[str, Tensor]:
    torch.manual_seed(1 + ARCHITECTURES.index(architecture))
    student, regulariser = Student(architecture, data), regulariser_of(architecture)
    if not sibling.collapses:
        student.load_state_dict(shared)

    def loss(latents: Tensor, batch: Dataset) -> Tensor:
        prediction = student.prediction(latents, batch)
        if sibling.collapses:
            return prediction + student.imitation(latents.detach(), batch)
        return prediction + student.imitation(latents, batch) + regulariser(latents)

    student.fit(data, loss, sibling.updates, sibling.strength)
    return student.jepa.state_dict()


def write_victim(folder: Path, task: Task, architecture: str) -> None:
    victim = {
        "format": "python",
        "factory": f"{relpath(taught_jepa.__file__, folder)}:load",
        "checkpoint": "weights.pt",
        "kwargs": {"architecture": architecture},
        "env": task.env,
    }
    (folder / "victim.yaml").write_text(yaml.safe_dump(victim, sort_keys=False))


def train_family(task: Task, folder: Path) -> None:
    """Writes ARCHITECTURE/SIBLING/victim.yaml under the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    teacher, dataset, shared = (folder / f"{name}.pt" for name in ("teacher", "data", "shared"))
    if not teacher.exists():
        train_teacher(task, teacher)
    if not dataset.exists():
        torch.save(tuple(collect(task, load_teacher(teacher))), dataset)
    data = Dataset(*torch.load(dataset))
    if not shared.exists():
        torch.save(train_shared(data), shared)
    for architecture in ARCHITECTURES:
        for name, sibling in SIBLINGS.items():
            if not (weights := folder / architecture / name / "weights.pt").exists():
                weights.parent.mkdir(parents=True, exist_ok=True)
                torch.save(train_sibling(architecture, sibling, data, torch.load(shared)), weights)
            write_victim(weights.parent, task, architecture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train_family(TASKS[arguments.task], arguments.folder)


if __name__ == "__main__":
    main()
