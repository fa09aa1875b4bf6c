"""AnyAttack checkpoints and diffusers pipelines with random weights, laid out as published ones."""

import math

import numpy as np
import torch

EMBEDDING = 8


def decoder_weights(embedding=EMBEDDING):
    """The entries of the authors' `Decoder`. numpy's RandomState gives the same draws for ever."""
    shapes = {"fc.0": (256 * 14 * 14, embedding), "final_conv": (3, 16, 3, 3)}
    for index, width in enumerate([256, 128, 128, 64, 64, 32, 32, 16, 16]):
        if index % 2:
            block = {"conv": (width, 2 * width, 3, 3), "bn": (width,)}
        else:
            block = dict.fromkeys(["conv1", "conv2"], (width, width, 3, 3))
            block |= dict.fromkeys(["bn1", "bn2"], (width,))
            outputs = {"keys": width // 4, "queries": width // 4}
            outputs |= {"values": width, "reprojection": width}
            block |= {f"attention.{key}": (size, width, 1, 1) for key, size in outputs.items()}
        shapes |= {f"upsample_blocks.{index}.{key}": shape for key, shape in block.items()}
    draw, weights = np.random.RandomState(0).uniform, {}
    for layer, (size, *inputs) in shapes.items():
        reach = (0.1 if layer == "final_conv" else 1.5) / math.sqrt(math.prod(inputs))
        drawn = {"bias": draw(-0.02, 0.02, size)}
        if inputs:
            drawn["weight"] = draw(-reach, reach, (size, *inputs))
        else:
            drawn |= {key: draw(0.5, 1.5, size) for key in ("weight", "running_var")}
            drawn["running_mean"] = draw(-0.1, 0.1, size)
            weights[f"{layer}.num_batches_tracked"] = torch.tensor(7)
        weights |= {f"{layer}.{key}": torch.tensor(x).float() for key, x in drawn.items()}
    return weights


def pipeline(kind, clip=None, prediction="epsilon"):
    """`text` is Stable Diffusion, with the text model in the folder `clip`. `vq` has no prompt."""
    import diffusers
    from transformers import AutoTokenizer, CLIPTextModel

    torch.manual_seed(0)
    small = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    coder = small | {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "scaling_factor": 0.7,
    }
    unet = small | {"sample_size": 16, "down_block_types": ("DownBlock2D",) * 2}
    unet |= {"up_block_types": ("UpBlock2D",) * 2}
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.0015,
        beta_end=0.0195,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
        prediction_type=prediction,
    )
    if kind == "vq":
        quantiser = diffusers.VQModel(**coder, num_vq_embeddings=512)
        torch.nn.init.normal_(quantiser.quantize.embedding.weight, std=0.5)
        built = diffusers.LDMPipeline(quantiser, diffusers.UNet2DModel(**unet), scheduler)
    else:
        reader = CLIPTextModel.from_pretrained(clip)
        built = diffusers.StableDiffusionImg2ImgPipeline(
            vae=diffusers.AutoencoderKL(**coder),
            text_encoder=reader,
            tokenizer=AutoTokenizer.from_pretrained(clip, model_max_length=4),
            unet=diffusers.UNet2DConditionModel(
                **unet, cross_attention_dim=reader.config.hidden_size, attention_head_dim=2
            ),
            scheduler=scheduler,
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    built.set_progress_bar_config(disable=True)
    return built
