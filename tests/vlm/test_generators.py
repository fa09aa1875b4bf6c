"""AnyAttack's decoder and AdvDiffVLM's pipeline, on random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.vlm.attacks import generative
from robustgate.vlm.images import as_tensor
from robustgate.vlm.models import hub
from robustgate.vlm.models.decoder import load_decoder
from robustgate.vlm.models.diffusion import Diffusion
from robustgate.vlm.models.settings import Denoiser
from robustgate.vlm.scenes.format import read_scenes
from robustgate.vlm.settings import VlmAttack, VlmDefense
from tests.vlm.generators import EMBEDDING, decoder_weights, pipeline
from tests.vlm.stage import card
from tests.vlm.test_attacks import CPU, evaluator, levels, requirement

# What the `Decoder` of jiamingzhang94/AnyAttack at 91b2091 gave on `decoder_weights()`, for the
# embedding linspace(-2, 3), at the rows 0, 111 and 222 and the columns 0 and 223.
AUTHORS_OUTPUT = [
    [0.0164169, 0.0191086, 0.0237294, 0.0099189, 0.0164940, 0.0155881],
    [0.0106471, 0.0038835, -0.0050999, -0.0031609, 0.0014044, 0.0055976],
    [-0.0097710, -0.0167085, -0.0057875, -0.0240125, -0.0135274, -0.0171555],
]


@pytest.fixture
def attacked(server, tiny, scenes):
    def run(name, **settings):
        wanted = requirement(server, tiny, scenes, {"name": name, **settings})
        return evaluator(server).attacked(wanted, read_scenes(scenes)[:1])[0]

    return run


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_the_decoder_gives_what_its_authors_class_gave(tmp_path, prefix):
    weights = {prefix + key: tensor for key, tensor in decoder_weights().items()}
    torch.save({"decoder_state_dict": weights, "optimizer_state_dict": {}}, tmp_path / "cos.pt")
    output = load_decoder(tmp_path / "cos.pt", CPU)(torch.linspace(-2, 3, EMBEDDING)[None])
    assert output.shape == (1, 3, 224, 224)
    np.testing.assert_allclose(output[0, :, ::111, ::223].flatten(1), AUTHORS_OUTPUT, atol=1e-6)


def test_anyattack_adds_the_clamped_output_for_clips_own_embedding(tiny, scenes, attacked):
    from transformers import CLIPModel

    clean = card("red", 0).resize((224, 224))
    clean.save(scenes.with_name("0.png"))
    target = as_tensor(card("green", 0).resize((224, 224), Image.Resampling.BILINEAR))
    with torch.no_grad():
        embedded = CLIPModel.from_pretrained(tiny / "b32").get_image_features(2 * target - 1)
    change = 255 * load_decoder(tiny / "decoder.pt", CPU)(embedded.pooler_output)[0]
    assert 0.1 < (change.abs() > 4).float().mean() < 0.9
    query, _ = attacked("anyattack", budget=4 / 255)
    expected = levels(clean) + change.clamp(-4, 4).permute(1, 2, 0).numpy()
    assert np.abs(levels(query.image) - expected).max() < 0.501


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_wrong_or_damaged_decoder_is_refused_and_runs_nothing(tiny, tmp_path):
    def refusal(content):
        path = tmp_path / "given.pt"
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(GateError, match=r"the decoder .*given\.pt") as caught:
            load_decoder(path, CPU)
        return str(caught.value)

    sound, weights = (tiny / "decoder.pt").read_bytes(), decoder_weights()
    flipped = bytearray(sound)
    flipped[len(sound) // 4] ^= 1
    assert "truncated" in refusal(sound[:-1000])
    assert "fails its checksum" in refusal(bytes(flipped))
    assert "would run code" in refusal({"decoder_state_dict": Trap(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()
    for other in (torch.nn.Linear(2, 2).state_dict(), [1], {"decoder_state_dict": 1}):
        assert "is not a checkpoint of AnyAttack" in refusal(other)
    assert "differs in extra" in refusal(weights | {"extra": torch.zeros(1)})
    assert "differs in final_conv.bias" in refusal(weights | {"final_conv.bias": torch.zeros(4)})
    assert "NaN" in refusal(weights | {"final_conv.bias": torch.full((3,), torch.nan)})
    del weights["final_conv.weight"]
    assert "differs in final_conv.weight" in refusal(weights)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda config: config["vision_config"].update(patch_size=16), "patch_size"),
        (lambda config: config["vision_config"].update(hidden_act="gelu"), "hidden_act"),
        (lambda config: config.update(projection_dim=768), "projection_dim"),
        (lambda config: config.update(model_type="dinov2", vision_config=None), "model_type"),
    ],
)
def test_an_encoder_that_the_decoder_was_not_trained_for_is_refused(
    tiny, tmp_path, attacked, change, key
):
    other = shutil.copytree(tiny / "b32", tmp_path / "other")
    edit_json(other / "config.json", change)
    with pytest.raises(GateError, match=f"not trained for the encoder .*other, whose {key} is"):
        attacked("anyattack", encoder=other)


def test_clip_is_the_default_encoder_and_may_be_a_torch_file_of_tensors(tiny, tmp_path, attacked):
    default = VlmAttack(name="AnyAttack", decoder=tiny / "decoder.pt").encoder
    assert default.model == "openai/clip-vit-base-patch32"
    old = shutil.copytree(tiny / "b32", tmp_path / "old")
    torch.save(load_file(old / "model.safetensors"), old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    assert attacked("anyattack", encoder=old) == attacked("anyattack")
    torch.save(Trap(tmp_path / "ran"), old / "pytorch_model.bin")
    with pytest.raises(GateError, match="cannot load"):
        attacked("anyattack", encoder=old)
    assert not (tmp_path / "ran").exists()


class TorchNoise:
    """Draws as a diffusers pipeline does from a generator with this seed."""

    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(1, *shape, generator=self._generator)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_without_guidance_a_pass_is_stable_diffusions_own_img2img(tiny, tmp_path, prediction):
    theirs, image = pipeline("text", tiny / "clip", prediction), torch.rand(1, 3, 32, 24)
    theirs.save_pretrained(tmp_path)
    settings = {"strength": 0.25, "num_inference_steps": 20, "guidance_scale": 5}
    generator = torch.Generator().manual_seed(1)
    expected = theirs("red", image, **settings, generator=generator, output_type="pt").images
    model, noise = Diffusion(Denoiser(model=tmp_path), CPU), TorchNoise(1)
    start, told = model.encode(image, noise), model.condition("red")
    latents = model.resampled(start, [201, 151, 101, 51, 1], noise, told)
    assert expected.std() > 0.05
    torch.testing.assert_close(model.decode(latents), expected, atol=1e-5, rtol=0)


def test_without_guidance_a_pass_is_the_ldm_pipelines_own_sample(pipelines):
    theirs, generator = pipeline("vq"), torch.Generator().manual_seed(1)
    expected = theirs(num_inference_steps=5, generator=generator, output_type="np").images
    model = Diffusion(Denoiser(model=pipelines / "vq"), CPU)
    # The pipeline starts from its draw itself, so we start from what that much noise turns into it.
    drawn, kept = TorchNoise(1).normal(3, 16, 16), theirs.scheduler.alphas_cumprod[801]
    start = drawn * (1 - (1 - kept).sqrt()) / kept.sqrt()
    latents = model.resampled(start, [801, 601, 401, 201, 1], TorchNoise(1))
    assert expected.std() > 0.05
    np.testing.assert_allclose(model.decode(latents).permute(0, 2, 3, 1), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["text", "vq"])
def test_guidance_raises_the_surrogates_objective(pipelines, attacked, monkeypatch, kind):
    def objective(scale):
        monkeypatch.setattr(generative, "_GUIDANCE", scale)
        query, losses = attacked("advdiffvlm", diffusion=pipelines / kind, steps=6)
        assert query.image.size == (80, 64)
        return losses["attack"]

    scale = generative._GUIDANCE
    assert objective(scale) > objective((0, 0)) + 0.01


def test_a_latent_model_works_at_its_own_size_and_is_told_the_caption(
    pipelines, attacked, monkeypatch
):
    model = Diffusion(Denoiser(model=pipelines / "text"), CPU)
    assert model.fitted(torch.rand(1, 3, 16, 11)).shape[2:] == (32, 22)
    assert model.fitted(torch.rand(1, 3, 65, 100)).shape[2:] == (20, 32)
    assert model.times(0.2, 4) == [200, 150, 100, 50]
    told = []
    condition = Diffusion.condition
    monkeypatch.setattr(
        Diffusion, "condition", lambda x, text: told.append(text) or condition(x, text)
    )
    attacked("advdiffvlm", diffusion=pipelines / "text", steps=1)
    assert told == ["red"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"text_encoder_2": ["transformers", "T5"]}, "its text_encoder_2 is"),
        ("model_index.json", {"unet": ["own_code", "Net"]}, "its unet is a Net"),
        ("model_index.json", {"text_encoder": [None, None]}, "only one of a conditioned unet"),
        ("model_index.json", {"vae": [None, None]}, "takes 4 channels, not 3"),
        ("unet/config.json", {"time_cond_proj_dim": 4}, "the unet of .* lacks 1 weights"),
    ],
)
def test_a_pipeline_that_we_cannot_run_is_refused(pipelines, tmp_path, file, change, message):
    folder = shutil.copytree(pipelines / "text", tmp_path / "other")
    edit_json(folder / file, lambda settings: settings.update(change))
    with pytest.raises(GateError, match=message):
        Diffusion(Denoiser(model=folder), CPU)


def test_a_damaged_pipeline_is_refused(pipelines, tmp_path):
    folder = shutil.copytree(pipelines / "vq", tmp_path / "other")
    file = folder / "vqvae/diffusion_pytorch_model.safetensors"
    save_file({key: x for key, x in load_file(file).items() if "post_quant" not in key}, file)
    with pytest.raises(GateError, match=r"the vqvae of .* lacks 2 weights"):
        Diffusion(Denoiser(model=folder), CPU)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(GateError, match="cannot load"):
        Diffusion(Denoiser(model=folder), CPU)


def test_only_a_pipelines_own_weights_are_downloaded(pipelines, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    needed = ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"]
    copies = ["v1-5-pruned.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"]
    fetched = []

    def download(name, revision, allow_patterns):
        offered = [*needed, *copies, "unet/diffusion_pytorch_model.bin", "pipeline.py"]
        fetched.extend(filter_repo_objects(offered, allow_patterns=allow_patterns))
        return pipelines / "text"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(hub, "_downloaded", hub._downloaded.__wrapped__)
    hub.snapshot(Denoiser(model="some/pipeline"))
    assert fetched == needed


def test_a_defense_does_not_take_three_latent_channels_for_pixels(pipelines, server, scenes):
    defense = VlmDefense(name="freqpure", diffusion=pipelines / "vq")
    with pytest.raises(GateError, match="needs an unconditional model of pixels"):
        evaluator(server).defended(defense, read_scenes(scenes)[0].clean())


@pytest.mark.parametrize("name", ["anyattack", "advdiffvlm"])
def test_a_generator_that_fools_nobody_gives_no_pass(pipelines, server, scenes, name):
    scenes.write_text("\n".join(scenes.read_text().splitlines()[:6]))
    own = {
        "anyattack": {"decoder": pipelines / "decoder.pt", "encoder": pipelines / "b32"},
        "advdiffvlm": {"diffusion": pipelines / "vq", "steps": 1},
    }
    check = Gate(server.victim()).attack_success_rate(
        scenes=scenes, attack={"name": name, **own[name]}, surrogates=pipelines / "dino"
    )
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*was not seen to flip"):
        check.require(max=0.9)
