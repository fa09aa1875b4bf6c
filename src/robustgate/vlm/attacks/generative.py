"""Attacks that generate or edit content: AdvDiffVLM, AdvEDM and AnyAttack."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from robustgate.threats.losses import StepLoss
from robustgate.vlm.attacks.climbing import Ascent, Balance, Window, ball_around, mean
from robustgate.vlm.attacks.outcome import AttackInputs, Attempt
from robustgate.vlm.images import resized
from robustgate.vlm.models.encoders import Encoder, Features
from robustgate.vlm.models.helpers import Decoder, Diffusion, encoder_of

_GUIDED_STEPS_A_PASS, _GUIDANCE, _KEPT = 30, (8 / 255, 2 / 255), (0.3, 0.7)
_OBJECT_SHARE, _FUSION, _WHOLE_WEIGHT, _OBJECT_WEIGHT, _REST_WEIGHT = 0.2, 0.5, 0.8, 2.0, 0.3


def advdiffvlm(inputs: AttackInputs) -> Attempt:
    """Denoises the scene while the ensemble steers each estimate. No budget bounds the result."""
    model, attack = inputs.tools.load(Diffusion, inputs.attack.diffusion), inputs.attack
    targets = [encoder(inputs.target).whole for encoder in inputs.encoders]

    def likenesses(image: Tensor) -> list[Tensor]:
        return [x(image).whole @ y for x, y in zip(inputs.encoders, targets, strict=True)]

    clean, balance = model.fitted(inputs.image), Balance()
    # Where the surrogates look, more of the true scene is kept, so that its content survives.
    maps = [x(clean).attention.view(1, 1, x.side, x.side) for x in inputs.encoders]
    looked = torch.stack([resized(heat / heat.max(), clean.shape[2:]) for heat in maps]).mean(0)
    kept, drift = looked.clamp(*_KEPT), torch.zeros_like(clean)

    def balanced(image: Tensor) -> Tensor:
        found = torch.stack(likenesses(image))
        return balance(1 / found.clamp(min=1e-3)) @ found  # its paper favours those that lag

    sizes = iter(torch.linspace(*_GUIDANCE, attack.steps).tolist())

    def steer(estimate: Tensor) -> Tensor:
        image = (estimate.lerp(clean, kept) + drift).clamp(0, 1)
        gradient = StepLoss(balanced).with_gradient(image)[1]
        step = next(sizes) * (gradient / gradient.abs().mean().clamp(min=1e-30)).clamp(-1, 1)
        # Denoising erases much of a step, so most of each is carried to the later estimates.
        drift.add_(step).mul_(0.9)
        return (image + step).clamp(0, 1)

    image = clean
    for done in range(0, attack.steps, _GUIDED_STEPS_A_PASS):
        steps = min(_GUIDED_STEPS_A_PASS, attack.steps - done)
        image = model.restored(image, attack.strength, steps, inputs.noise, steer)
    whole = inputs.image + resized(image - clean, inputs.image.shape[2:])
    return inputs.attempt(whole, lambda x: mean(likenesses(x)))


def _edit_loss(inputs: AttackInputs, encoder: Encoder) -> Callable[[Features, Window], Tensor]:
    """Moves one object's patches to their goal, and holds the others where they are."""
    clean, count = encoder(inputs.image), max(1, round(_OBJECT_SHARE * encoder.side**2))
    if inputs.attack.edit == "add":
        goal = encoder(inputs.target)
        chosen = (-cosine_similarity(clean.patches, goal.patches)).topk(count).indices
        aim = normalize(clean.whole.lerp(goal.whole, _FUSION), dim=0)
    else:
        named = encoder.text(inputs.scene.caption)
        chosen, aim = (encoder.beside_text(clean.patches) @ named).topk(count).indices, -named
    is_object = torch.zeros_like(clean.attention).index_fill(0, chosen, 1)
    if inputs.attack.edit == "remove":
        grid = is_object.view(1, 1, encoder.side, encoder.side)
        goal = encoder(inputs.image * (resized(grid, inputs.image.shape[2:]) < 0.5))
    rest = (1 - is_object) * clean.attention

    def loss(own: Features, window: Window) -> Tensor:
        def held(weights: Tensor, to: Features) -> Tensor:
            alike = cosine_similarity(own.patches, window.of_patches(to.patches))
            return normalize(window.of_patches(weights), 1, 0) @ alike

        whole = _WHOLE_WEIGHT * own.whole @ aim
        return whole + _OBJECT_WEIGHT * held(is_object, goal) + _REST_WEIGHT * held(rest, clean)

    return loss


def advedm(inputs: AttackInputs) -> Ascent:
    encoders = inputs.encoders if inputs.attack.edit == "add" else inputs.text_encoders
    losses = [_edit_loss(inputs, encoder) for encoder in encoders]

    def loss(seen: Sequence[Features], window: Window) -> list[Tensor]:
        return [loss(own, window) for loss, own in zip(losses, seen, strict=True)]

    return Ascent(inputs, encoders, loss)


def anyattack(inputs: AttackInputs) -> Attempt:
    path, budget = inputs.attack.decoder, inputs.attack.budget
    assert path is not None
    encoder = inputs.tools.load(Encoder, encoder_of(path))
    target = encoder.embed(inputs.target)
    offset = budget * resized(inputs.tools.load(Decoder.load, path)(target), inputs.image.shape[2:])
    ball = ball_around(inputs.image, budget)
    image = ball.deliver(ball.project((inputs.image + offset).flatten(1))).view_as(inputs.image)
    return inputs.attempt(image, lambda x: encoder.embed(x)[0] @ target[0])
