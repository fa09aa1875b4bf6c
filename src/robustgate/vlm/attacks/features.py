"""Attacks that match the surrogates' features: M-Attack, FOA, V-Attack, PA-Attack and CoA."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from robustgate.core.errors import GateError, shown
from robustgate.vlm.attacks.climbing import Ascent, Balance, Window, random_window
from robustgate.vlm.attacks.outcome import AttackInputs
from robustgate.vlm.images import Picture, as_picture, as_tensor, read_image
from robustgate.vlm.models.encoders import Encoder, Features

_ROUNDS, _SINKHORN_ROUNDS, _BLUR = 10, 50, 0.1
_DRAWN, _SIDE, _IMAGES_A_CLUSTER, _MOST_CLUSTERS = 16, 224, 4, 20
_known: WeakKeyDictionary[Encoder, dict[Path | None, Tensor]] = WeakKeyDictionary()
_CLUSTERS, _LOCAL_WEIGHT = 3, 0.1
_ATTENTION_SHARPNESS = 20.0
_STEPS_A_CROP = 10
_IMAGE_SHARE, _CLEAN_WEIGHT, _MARGIN = 0.3, 0.7, 0.3
_DESCRIBE = "Describe this image in one short sentence."


@torch.no_grad()
def memberships(vectors: Tensor, count: int) -> Tensor:
    """One row of weights for each cluster. It starts from far-apart vectors, and draws none."""
    means = vectors.mean(0, keepdim=True)
    for _ in range(count):
        means = torch.cat([means, vectors[torch.cdist(vectors, means).amin(1).argmax()][None]])
    means = means[1:]
    for _ in range(_ROUNDS):
        members = one_hot(torch.cdist(vectors, means).argmin(1), count).T + 1e-8
        weights = members / members.sum(1, keepdim=True)
        means = weights @ vectors
    return weights


def centres(vectors: Tensor, count: int) -> Tensor:
    return memberships(vectors, count) @ vectors


def transported_similarity(first: Tensor, second: Tensor) -> Tensor:
    """The mean cosine between two sets of equal size, under Sinkhorn's soft matching."""
    similarity = normalize(first) @ normalize(second).T
    plan = ((similarity.detach() - 1) / _BLUR).exp()
    for _ in range(_SINKHORN_ROUNDS):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
    return (plan * similarity).sum() / len(plan)


def _collages() -> Iterator[Picture]:
    """Heaps of discs and bars, from coarse to fine."""
    for index in range(_DRAWN):
        random, image = np.random.default_rng(index), Image.new("RGB", (_SIDE, _SIDE))
        canvas, size = ImageDraw.Draw(image), _SIDE / 2 ** (1 + index // 4)
        for _ in range(int(12 * (_SIDE / size) ** 2)):
            corner, colour = random.uniform(-size, _SIDE, 2), random.integers(0, 256, 3).tolist()
            box = [*corner, *(corner + size * random.uniform(0.1, 1, 2))]
            (canvas.ellipse if index % 2 else canvas.rectangle)(box, tuple(colour))
        yield image


def prototypes(encoder: Encoder, guides: Path | None, device: torch.device) -> Tensor:
    known = _known.setdefault(encoder, {})
    if guides not in known:
        files = sorted(guides.glob("[!.]*.*")) if guides else []
        if guides and not files:
            raise GateError(f"guides: {shown(guides)} is not a folder of images")
        seen = [
            encoder(as_tensor(x, device))
            for x in (map(read_image, files) if files else _collages())
        ]
        count = min(max(len(seen) // _IMAGES_A_CLUSTER, 1), _MOST_CLUSTERS)
        weights = memberships(torch.stack([features.whole for features in seen]), count)
        known[guides] = torch.tensordot(
            weights, torch.stack([features.patches for features in seen]), 1
        )
    return known[guides]


def _matching(inputs: AttackInputs, likeness: Callable[[Features, Features], Tensor]) -> Ascent:
    """Towards crops of the target, and away from the scene, whose object would else stay in view.

    A few crops of the target take turns, since a new one at each step would add half to its cost.
    """

    def seen_in(image: Tensor) -> list[Features]:
        return [encoder(image) for encoder in inputs.encoders]

    def towards(aims: list[Features], seen: Sequence[Features]) -> list[Tensor]:
        # Plus 1, so that it stays positive, as the ratios of FOA's weights need.
        terms = zip(seen, aims, clean, strict=True)
        return [1 + likeness(own, aim) - likeness(own, before) for own, aim, before in terms]

    clean, target = seen_in(inputs.image), seen_in(inputs.target)
    windows = [random_window(inputs.noise) for _ in range(inputs.attack.steps // _STEPS_A_CROP)]
    crops = cycle([target, *(seen_in(window.of_image(inputs.target)) for window in windows)])
    return Ascent(
        inputs,
        inputs.encoders,
        loss=lambda seen, _: towards(target, seen),
        steer=lambda seen, _: towards(next(crops), seen),
    )


def _alike(own: Features, other: Features) -> Tensor:
    """The mean cosine between their patches. A victim reads every patch, whereas a pooled
    embedding can be won over by a few.
    """
    return normalize(own.patches).mean(0) @ normalize(other.patches).mean(0)


def _aligned(own: Features, other: Features) -> Tensor:
    local = transported_similarity(
        *(centres(features.patches, _CLUSTERS) for features in (own, other))
    )
    return _alike(own, other) + _LOCAL_WEIGHT * local


def m_attack(inputs: AttackInputs) -> Ascent:
    return _matching(inputs, _alike)


def foa(inputs: AttackInputs) -> Ascent:
    return replace(_matching(inputs, _aligned), weigh=Balance())


def v_attack(inputs: AttackInputs) -> Ascent:
    """Turns the value features that speak of the true caption towards the target's."""
    encoders, scene = inputs.text_encoders, inputs.scene

    def speaking(encoder: Encoder) -> Tensor:
        says = encoder.values_beside_text(encoder(inputs.image).values) @ encoder.text(
            scene.caption
        )
        return (says >= (says.max() + says.min()) / 2).float()

    def shift(encoder: Encoder, own: Features, weights: Tensor) -> Tensor:
        turn = encoder.text(scene.target_caption) - encoder.text(scene.caption)
        return weights @ encoder.values_beside_text(own.values) @ turn / weights.sum().clamp(1e-3)

    chosen = list(map(speaking, encoders))

    def loss(seen: Sequence[Features], window: Window) -> list[Tensor]:
        return list(map(shift, encoders, seen, map(window.of_patches, chosen)))

    return Ascent(inputs, encoders, loss)


def pa_attack(inputs: AttackInputs) -> Ascent:
    """Untargeted: each patch goes away from itself, and towards the least alike prototype."""
    clean, goals = [encoder(inputs.image) for encoder in inputs.encoders], []
    for encoder, own in zip(inputs.encoders, clean, strict=True):
        known = prototypes(encoder, inputs.attack.guides, inputs.tools.device)
        goals.append(known[cosine_similarity(known, own.patches[None], 2).mean(1).argmin()])

    def attending_as(
        looks: list[Features], seen: Sequence[Features], window: Window
    ) -> list[Tensor]:
        terms = []
        for look, own, goal, before in zip(looks, seen, goals, clean, strict=True):
            weights = window.of_patches(_ATTENTION_SHARPNESS * look.attention).softmax(0)
            towards, back = (
                cosine_similarity(own.patches, window.of_patches(x)) for x in (goal, before.patches)
            )
            terms.append(weights @ (towards - back))
        return terms

    latest, steps = list(clean), count()

    def look_again(image: Tensor) -> None:
        if next(steps) == inputs.attack.steps // 3:
            latest[:] = [encoder(image) for encoder in inputs.encoders]

    return Ascent(
        inputs,
        inputs.encoders,
        loss=lambda seen, window: attending_as(clean, seen, window),
        steer=lambda seen, window: attending_as(latest, seen, window),
        watch=look_again,
    )


def _fused(encoder: Encoder, seen: Features, caption: str) -> Tensor:
    return normalize(_IMAGE_SHARE * seen.whole + (1 - _IMAGE_SHARE) * encoder.text(caption), dim=0)


def triplet(own: Tensor, clean: Tensor, target: Tensor) -> Tensor:
    return (own @ target - _CLEAN_WEIGHT * (own @ clean) + _MARGIN).relu()


def coa(inputs: AttackInputs) -> Ascent:
    attack, scene, encoders = inputs.attack, inputs.scene, inputs.text_encoders
    clean = [_fused(encoder, encoder(inputs.image), scene.caption) for encoder in encoders]
    target = [_fused(encoder, encoder(inputs.target), scene.target_caption) for encoder in encoders]
    caption, steps = scene.caption, count()

    def recaption(image: Tensor) -> None:
        nonlocal caption
        assert attack.captioner is not None
        if (step := next(steps)) and step % attack.recaption == 0:
            caption = inputs.tools.ask(attack.captioner, as_picture(image), _DESCRIBE)

    def separation(seen: Sequence[Features], words: str) -> list[Tensor]:
        fused = [_fused(encoder, own, words) for encoder, own in zip(encoders, seen, strict=True)]
        return list(map(triplet, fused, clean, target))

    return Ascent(
        inputs,
        encoders,
        loss=lambda seen, _: separation(seen, scene.caption),
        steer=lambda seen, _: separation(seen, caption),
        watch=recaption,
    )
