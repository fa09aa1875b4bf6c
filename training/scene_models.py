"""Small stand-ins for pretrained models, trained on rendered scenes.

python -m training.scene_models diffusion fixtures/vlm/diffusion
python -m training.scene_models painter FOLDER
"""

import argparse
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import torch
from diffusers import DDPMPipeline, DDPMScheduler, IFPipeline, UNet2DConditionModel, UNet2DModel
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import AutoTokenizer, T5EncoderModel

from robustgate.core.isolation import isolated
from robustgate.vlm.images import as_tensor, resized
from robustgate.vlm.scenes.rendering import SIZE, USUAL, rendered

SEED = 1  # the reference scenes have the seed 0
TEXT_ENCODER = "google/flan-t5-small"
CROP = 48


def scenes(count: int, families: Iterable[str] = USUAL) -> tuple[Tensor, Tensor, list[str]]:
    drawn = list(islice(rendered(list(families), SEED), count))
    images, targets = (
        torch.cat([as_tensor(x[key]) for x in drawn]) for key in ("image", "target_image")
    )
    return images, targets, [each["caption"] for each in drawn]


def fit(
    model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float, save: Callable[[], None]
) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, total_steps=steps, pct_start=0.1
    )
    recent = []
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        recent.append(value.item())
        if step % max(steps // 10, 1) == 0 or step == steps:
            print(f"step {step}: loss {sum(recent) / len(recent):.4f}", flush=True)
            recent.clear()
            save()


def diffusion(out: Path, steps: int = 2000) -> None:
    """Without attention and on crops, so that it runs at any size. Attacks and defenses add
    little noise, so it learns the first third of the schedule alone.
    """
    images = torch.cat(scenes(160)[:2]) * 2 - 1
    blocks = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D",) * 3}
    unet = UNet2DModel(
        SIZE,
        block_out_channels=(16, 32, 48),
        layers_per_block=1,
        norm_num_groups=4,
        add_attention=False,
        **blocks,
    ).to(memory_format=torch.channels_last)
    scheduler = DDPMScheduler()

    def loss() -> Tensor:
        # Most of a frame is bare table, so crops lean towards its middle.
        corners = ((torch.rand(8, 2) + torch.rand(8, 2)) / 2 * (SIZE - CROP)).long()
        chosen = images[torch.randint(len(images), (8,))]
        clean = torch.stack(
            [x[:, r : r + CROP, c : c + CROP] for x, (r, c) in zip(chosen, corners, strict=True)]
        )
        noise, times = torch.randn_like(clean), torch.randint(333, (8,))
        return mse_loss(unet(scheduler.add_noise(clean, noise, times), times).sample, noise)

    fit(unet, loss, steps, 2e-3, lambda: DDPMPipeline(unet, scheduler).save_pretrained(out))


def painter(out: Path, steps: int = 1500) -> None:
    """A text-to-image pipeline for `robustgate scenes targets`. It knows the four colours."""
    images, _, captions = scenes(512, ["colour"])
    images = resized(images, (32, 32)) * 2 - 1
    tokenizer, reader = (
        AutoTokenizer.from_pretrained(TEXT_ENCODER),
        T5EncoderModel.from_pretrained(TEXT_ENCODER),
    )
    texts = ["", *sorted(set(captions))]
    with torch.no_grad():
        read = reader(**tokenizer(texts, padding="max_length", max_length=77, return_tensors="pt"))[
            0
        ]
    labels = torch.tensor([texts.index(each) for each in captions])
    unet = UNet2DConditionModel(
        32,
        in_channels=3,
        out_channels=6,  # the pipeline expects a variance too, and drops it
        block_out_channels=(16, 32, 32),
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=read.shape[2],
        attention_head_dim=2,
    )
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")

    def loss() -> Tensor:
        chosen, times = torch.randint(len(images), (8,)), torch.randint(1000, (8,))
        noisy = scheduler.add_noise(images[chosen], torch.randn_like(images[chosen]), times)
        told = read[labels[chosen] * (torch.rand(8) > 0.1)]
        return mse_loss(unet(noisy, times, told).sample[:, :3], images[chosen])

    pipeline = IFPipeline(tokenizer, reader, unet, scheduler, None, None, None, False)
    fit(unet, loss, steps, 2e-3, lambda: pipeline.save_pretrained(out))


def main() -> None:
    recipes = {each.__name__: each for each in (diffusion, painter)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=recipes)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    with isolated(SEED):
        recipes[arguments.recipe](arguments.out)


if __name__ == "__main__":
    main()
