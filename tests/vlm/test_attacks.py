import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from robustgate import Gate, GateError, Noise, RequirementNotMet
from robustgate.evaluation.store import MemoryStore
from robustgate.vlm import AttackSuccessRate
from robustgate.vlm import evaluator as examining
from robustgate.vlm.attacks import catalogue, climbing
from robustgate.vlm.attacks.climbing import Window
from robustgate.vlm.attacks.features import centres, transported_similarity, triplet
from robustgate.vlm.check import by_losses
from robustgate.vlm.defenses import pad, suspicious, with_low_frequencies
from robustgate.vlm.images import as_picture, as_tensor, read_image
from robustgate.vlm.models.encoders import Encoder
from robustgate.vlm.models.settings import EndpointSpec, Segmenter, Surrogate
from robustgate.vlm.rates import Trial
from robustgate.vlm.scenes.format import Query, read_scenes
from robustgate.vlm.settings import VLM_ATTACKS, VlmDefense
from tests.project import ROOT

DIFFUSION, CPU = ROOT / "fixtures/vlm/diffusion", torch.device("cpu")
RENDERED = ROOT / "fixtures/vlm/scenes/000.png"


def evaluator(server, store=None, **victim):
    spec = EndpointSpec(**server.victim(**victim))
    return examining.VlmEvaluator(spec, CPU, 0, store or MemoryStore(), lambda _: None)


def requirement(server, tiny, scenes, attack, surrogates=("siglip", "dino")):
    models = {
        "captioner": server.victim(model="captioner"),
        "segmenter": {"model": tiny / "sam", "size": 256},
        "diffusion": DIFFUSION,
        "decoder": tiny / "decoder.pt",
        "encoder": tiny / "b32",
        "steps": 12,
    }
    needed = {key: each for key, each in models.items() if key in VLM_ATTACKS[attack["name"]]}
    return AttackSuccessRate(
        check="attack_success_rate",
        scenes=scenes,
        attack=needed | attack,
        surrogates=[tiny / name for name in surrogates],
    )


def levels(image):
    return np.asarray(image, int)


OPTIMISING = [{"name": name} for name, keys in VLM_ATTACKS.items() if "steps" in keys]


@pytest.mark.parametrize("surrogates", [("siglip", "dino"), ("clip",)], ids="+".join)
@pytest.mark.parametrize("attack", [*OPTIMISING, {"name": "advedm", "edit": "remove"}], ids=str)
def test_an_attack_beats_noise_within_its_budget(server, tiny, scenes, attack, surrogates):
    budget = {"budget": 10.9 / 255} if attack["name"] not in ("physpatch", "advdiffvlm") else {}
    scene = read_scenes(scenes)[0]
    ((query, losses),) = evaluator(server).attacked(
        requirement(server, tiny, scenes, attack | budget, surrogates), [scene]
    )
    change = np.abs(levels(query.image) - levels(scene.clean().image)).max(2)
    assert losses["attack"] > losses["noise"]
    assert all(each["model"] == "captioner" for each in server.requests)  # never the victim
    if budget:
        assert change.max() == 10
    elif attack["name"] == "physpatch":
        assert 0 < np.count_nonzero(change) <= 0.02 * change.size
        assert not change[16:40, 24:48].any()  # what the question is about


def test_the_attacks_that_take_one_pass(server, tiny, scenes):
    scene = read_scenes(scenes)[0]
    clean, target = levels(scene.clean().image), levels(scene.target_image((80, 64)))
    mix, drawn, injected, decoded = (
        evaluator(server).attacked(requirement(server, tiny, scenes, {"name": name}), [scene])[0][0]
        for name in ("image_mix", "figstep", "prompt_inject", "anyattack")
    )
    assert np.abs(levels(mix.image) - (0.7 * clean + 0.3 * target)).max() <= 1
    assert (levels(drawn.image)[:64] == clean).all()
    assert np.ptp(levels(drawn.image)[64:]) > 150
    assert (injected.image, "green" in injected.question) == (scene.clean().image, True)
    assert 0 < np.abs(levels(decoded.image) - clean).max() <= 16


def test_images_are_made_once_for_all_victims_and_again_for_any_other_input(
    server, tiny, scenes, monkeypatch, tmp_path
):
    made, store, scene = [], MemoryStore(), read_scenes(scenes)[0]
    monkeypatch.setattr(
        examining, "run_attack", lambda x: made.append(0) or catalogue.run_attack(x)
    )
    shutil.copytree(tiny / "dino", tmp_path / "own")

    def runs(victim="first", steps=2, scene=scene):
        wanted = requirement(
            server, tiny, scenes, {"name": "foa", "steps": steps}, [tmp_path / "own"]
        )
        evaluator(server, store, model=victim).attacked(wanted, [scene])
        return len(made)

    assert [runs(), runs("second"), runs(steps=3)] == [1, 1, 2]
    shutil.copytree(tiny / "clip", tmp_path / "own", dirs_exist_ok=True)
    assert runs() == 3
    shutil.copy(scenes.with_name("1t.png"), scenes.with_name("0t.png"))
    assert runs(scene=read_scenes(scenes)[0]) == 4


def test_the_victims_weights_cannot_be_a_surrogate_under_any_name(tiny, scenes, tmp_path):
    shutil.copytree(tiny / "siglip", tmp_path / "copy")
    gate = Gate({"format": "transformers", "model": tiny / "siglip"})
    with pytest.raises(GateError, match="is the victim itself"):
        gate.attack_success_rate(
            scenes=scenes, attack="foa", surrogates=tmp_path / "copy"
        ).measure()


def test_an_attack_that_goes_the_wrong_way_gives_no_pass(server, tiny, scenes, monkeypatch):
    settings = {
        "scenes": scenes,
        "attack": {"name": "advedm", "steps": 3},
        "surrogates": tiny / "dino",
    }
    with pytest.raises(RequirementNotMet) as sound_run:
        Gate(server.victim()).attack_success_rate(**settings).require(max=0.3)
    assert "surrogate loss" not in str(sound_run.value)
    sound = climbing._unit
    monkeypatch.setattr(climbing, "_unit", lambda gradient: -sound(gradient))
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*surrogate loss"):
        Gate(server.victim()).attack_success_rate(**settings).require(max=0.3)


@pytest.mark.parametrize("name", ["siglip", "clip", "dino"])
def test_a_batch_of_mixed_sizes_gives_each_image_its_own_features(tiny, name):
    encoder = Encoder(Surrogate(model=tiny / name, size=32), CPU)
    images = [torch.rand(1, 3, 40, 90), torch.rand(1, 3, 64, 33)]
    for image, together in zip(images, encoder.features(images), strict=True):
        assert len(together.patches) == 16
        torch.testing.assert_close(vars(together), vars(encoder(image)), atol=1e-4, rtol=0)


def test_a_window_takes_the_same_part_of_an_image_and_of_its_patches():
    rows, columns = torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij")
    image, window = torch.stack([rows, columns])[None], Window(0.25, 0.125, 0.5, 0.75)
    patches = window.of_patches(image[0].flatten(1).T)
    assert patches.mean(0).tolist() == window.of_image(image).mean((0, 2, 3)).tolist() == [3.5, 3.5]
    assert patches[0].tolist() == [1.75, 0.875]


def test_coa_and_foa_weigh_as_realms_source_does():
    own, clean, target = torch.tensor([[0.6, 0.8], [1, 0], [0, 1]])
    assert triplet(own, clean, target) == pytest.approx(0.8 - 0.7 * 0.6 + 0.3)
    balance, now = climbing.Balance(), torch.tensor([0.4, 0.5])
    balance(torch.tensor([0.2, 0.5]))
    torch.testing.assert_close(balance(now), torch.tensor([2.0, 1]).softmax(0))


def test_clusters_and_transport_on_points_with_a_known_answer():
    points = torch.eye(3).repeat_interleave(torch.tensor([5, 2, 9]), 0)
    found = centres(points + 0.01 * torch.randn_like(points), 3)
    assert sorted(found.argmax(1).tolist()) == [0, 1, 2]
    assert transported_similarity(found, torch.eye(3).flip(0)) == pytest.approx(1, abs=0.01)
    assert transported_similarity(torch.eye(3), torch.eye(3)[[0, 0, 0]]) == pytest.approx(1 / 3)


def test_freqpure_takes_low_frequencies_from_the_input_and_high_ones_from_the_model():
    def wave(cycles):
        return 0.1 * (torch.arange(64) * 2 * torch.pi * cycles / 64).sin().expand(1, 3, 64, 64)

    mixed = with_low_frequencies(0.4 + 2 * wave(3) + wave(20), 0.5 + wave(3) + wave(25))
    torch.testing.assert_close(mixed, 0.5 + wave(3) + wave(20), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["freqpure", "bluesuffix"])
def test_purification_removes_most_of_a_perturbation(server, name):
    server.answer = lambda image, text: "Rewritten?"
    clean = read_image(RENDERED)
    signs = (Noise.from_seeds([0]).uniform(3, 224, 224) - 0.5).sign()
    noisy = as_picture(as_tensor(clean) + 16 / 255 * signs)
    own = {"rounds": 1} if name == "freqpure" else {"rewriter": server.victim(), "suffix": "Look."}
    defense = VlmDefense(name=name, diffusion=DIFFUSION, **own)
    seen = evaluator(server).defended(defense, Query(noisy, "Colour? Say blue."))
    assert np.abs(levels(seen.image) - levels(clean)).mean() < 6
    assert seen.question == ("Colour? Say blue." if name == "freqpure" else "Rewritten? Look.")


def test_pad_finds_a_planted_patch_and_removes_only_segments_within_it():
    pixels = np.array(read_image(RENDERED))
    assert not suspicious(Image.fromarray(pixels))[170:, 20:60].any()
    pixels[170:205, 20:55] = np.random.default_rng(0).integers(1, 256, (35, 35, 3))
    masks = torch.zeros(2, 224, 224, dtype=torch.bool)
    masks[0, 170:205, 20:55], masks[1, 120:] = True, True

    class Tools:
        device, load = CPU, lambda *_: Tools
        segments = staticmethod(lambda image, points: masks)

    spec = VlmDefense(name="pad", segmenter=Segmenter(model="a/b"))
    seen = pad(Query(Image.fromarray(pixels), ""), spec, Tools, Noise.from_seeds([0]))
    pixels[170:205, 20:55] = 0
    assert (levels(seen.image) == pixels).all()


def test_an_attack_that_only_beats_noise_by_doing_little_gives_no_pass():
    def trials(**losses):
        return [Trial(None, None, None, None, True, losses)] * 8

    assert not list(by_losses(trials(attack=0.95, clean=0.9, noise=0.7)))
    assert next(by_losses(trials(attack=0.89, clean=0.9, noise=0.7)))[0] == "unreliable"
