import json

import pytest
import torch

from tests.vlm.generators import EMBEDDING, decoder_weights, pipeline
from tests.vlm.stage import COLOURS, Server, write_scenes


@pytest.fixture
def server():
    with Server() as running:
        yield running
        running.shutdown()


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path / "scenes")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The real architectures, small and with random weights, in folders."""
    import transformers as library
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("models")
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = size | {"image_size": 48, "patch_size": 8}
    text = size | {"vocab_size": 8, "max_position_embeddings": 4, "intermediate_size": 32}
    text |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    both = {"vision_config": vision | {"intermediate_size": 32}, "text_config": text}
    sam = size | {"image_size": 512, "mlp_dim": 32, "global_attn_indexes": [1]}
    b32 = {"vision_config": both["vision_config"] | {"image_size": 224, "patch_size": 32}}
    built = {
        "siglip": library.SiglipModel(library.SiglipConfig(**both)),
        "clip": library.CLIPModel(library.CLIPConfig(**both)),
        "dino": library.Dinov2Model(library.Dinov2Config(**vision)),
        "sam": library.SamModel(
            library.SamConfig(vision_config=sam, prompt_encoder_config={"image_size": 512})
        ),
        "b32": library.CLIPModel(library.CLIPConfig(**both | b32, projection_dim=EMBEDDING)),
    }
    words = Tokenizer(models.WordLevel({x: n for n, x in enumerate(["?", *COLOURS])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for name, model in built.items():
        model.save_pretrained(folder / name)
        tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
        tokenizer.padding_side = "left"
        tokenizer.save_pretrained(folder / name)
        statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / name / "preprocessor_config.json").write_text(json.dumps(statistics))
    torch.save({"epoch": 19, "decoder_state_dict": decoder_weights()}, folder / "decoder.pt")
    return folder


@pytest.fixture(scope="session")
def pipelines(tiny):
    """The folder `tiny`, with two latent diffusion pipelines as well."""
    for kind in ("text", "vq"):
        pipeline(kind, tiny / "clip").save_pretrained(tiny / kind)
    return tiny
