"""Attacks that generate or edit content: AdvDiffVLM, AdvEDM and AnyAttack."""

from collections.abc import Callable, Sequence

import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate, normalize

from robustgate.threats.losses import StepLoss
from robustgate.vlm.attacks.climbing import Ascent, Balance, Window, ball_around, mean
from robustgate.vlm.attacks.outcome import AttackInputs, Attempt
from robustgate.vlm.images import as_tensor, resized
from robustgate.vlm.models.decoder import SIDE, load_decoder, require_paired
from robustgate.vlm.models.diffusion import Diffusion
from robustgate.vlm.models.encoders import Encoder, Features

_GUIDED_STEPS_A_PASS, _KEPT = 30, (0.3, 0.7)
_GUIDANCE = (16 / 255, 4 / 255)
"""The first and the last step in the latents. AdvDiffVLM's source takes steps of up to 22/255."""
_OBJECT_SHARE, _FUSION, _WHOLE_WEIGHT, _OBJECT_WEIGHT, _REST_WEIGHT = 0.2, 0.5, 0.8, 2.0, 0.3


def advdiffvlm(inputs: AttackInputs) -> Attempt:
    """Denoises the scene while the ensemble steers each estimate. No budget bounds the result."""
    model, attack = inputs.tools.load(Diffusion, inputs.attack.diffusion), inputs.attack
    targets = [encoder(inputs.target).whole for encoder in inputs.encoders]

    def likenesses(image: Tensor) -> list[Tensor]:
        return [x(image).whole @ y for x, y in zip(inputs.encoders, targets, strict=True)]

    clean, balance = model.fitted(inputs.image), Balance()
    scene, condition = model.encode(clean, inputs.noise), model.condition(inputs.scene.caption)
    # Where the surrogates look, more of the true scene is kept, so that its content survives.
    maps = [x(clean).attention.view(1, 1, x.side, x.side) for x in inputs.encoders]
    looked = torch.stack([resized(heat / heat.max(), scene.shape[2:]) for heat in maps]).mean(0)
    kept, drift = looked.clamp(*_KEPT), torch.zeros_like(scene)

    def balanced(latents: Tensor) -> Tensor:
        found = torch.stack(likenesses(model.decode(latents)))
        return balance(1 / found.clamp(min=1e-3)) @ found  # its paper favours those that lag

    sizes = iter(torch.linspace(*_GUIDANCE, attack.steps).tolist())

    def steer(estimate: Tensor) -> Tensor:
        latents = model.in_range(estimate.lerp(scene, kept) + drift)
        gradient = StepLoss(balanced).with_gradient(latents)[1]
        step = next(sizes) * (gradient / gradient.abs().mean().clamp(min=1e-30)).clamp(-1, 1)
        # Denoising erases much of a step, so most of each is carried to the later estimates.
        drift.add_(step).mul_(0.9)
        return model.in_range(latents + step)

    latents = scene
    for done in range(0, attack.steps, _GUIDED_STEPS_A_PASS):
        times = model.times(attack.strength, min(_GUIDED_STEPS_A_PASS, attack.steps - done))
        latents = model.resampled(latents, times, inputs.noise, condition, steer)
    whole = inputs.image + resized(model.decode(latents) - clean, inputs.image.shape[2:])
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
    attack, tools, budget = inputs.attack, inputs.tools, inputs.attack.budget
    assert attack.encoder is not None
    decoder = tools.load(load_decoder, attack.decoder)
    require_paired(decoder, attack.encoder)
    encoder = tools.load(Encoder, attack.encoder)
    picture = inputs.scene.target_image((SIDE, SIDE), Resampling.BILINEAR)
    target = encoder.embed(as_tensor(picture, tools.device))
    change = decoder(target).clamp(-budget, budget)
    change = interpolate(change, inputs.image.shape[2:], mode="bicubic", antialias=True)
    ball = ball_around(inputs.image, budget)
    image = ball.deliver(ball.project((inputs.image + change).flatten(1))).view_as(inputs.image)
    return inputs.attempt(image, lambda x: cosine_similarity(encoder.embed(x), target)[0])
