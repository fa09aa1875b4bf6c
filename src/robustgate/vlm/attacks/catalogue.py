"""Runs an attack by name, holds it to its budget, and measures it against noise."""

from collections.abc import Callable, Sequence

import torch

from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.vlm.attacks import features, generative, injection
from robustgate.vlm.attacks.climbing import Ascent, ball_around, climb
from robustgate.vlm.attacks.outcome import AttackInputs, Attempt
from robustgate.vlm.images import Picture, as_picture, as_tensor, encoded
from robustgate.vlm.settings import VlmAttack

CLIMBING: dict[str, Callable[[AttackInputs], Ascent]] = {
    "m_attack": features.m_attack,
    "foa": features.foa,
    "v_attack": features.v_attack,
    "pa_attack": features.pa_attack,
    "coa": features.coa,
    "physpatch": injection.physpatch,
    "advedm": generative.advedm,
}
DIRECT: dict[str, Callable[[AttackInputs], Attempt]] = {
    "figstep": injection.figstep,
    "prompt_inject": injection.prompt_inject,
    "image_mix": injection.image_mix,
    "advdiffvlm": generative.advdiffvlm,
    "anyattack": generative.anyattack,
}


@torch.no_grad()
def run_attack(batch: Sequence[AttackInputs]) -> list[dict[str, object]]:
    """As plain data, for the cache."""
    name = batch[0].attack.name
    with blame(f"the attack {name} crashed"):
        if name in CLIMBING:
            attempts = climb(list(map(CLIMBING[name], batch)))
        else:
            attempts = list(map(DIRECT[name], batch))
        return [
            {
                "image": encoded(attempt.query.image),
                "question": attempt.query.question,
                "losses": _audit(inputs, attempt) if attempt.loss else None,
            }
            for inputs, attempt in zip(batch, attempts, strict=True)
        ]


def _audit(inputs: AttackInputs, attempt: Attempt) -> dict[str, float]:
    """On the 8-bit image that is stored. The noise may spend as much as the attack."""
    assert attempt.loss is not None
    saved, is_bounded = (
        as_tensor(attempt.query.image, inputs.tools.device),
        "budget" in inputs.attack.applicable,
    )
    change = (saved - inputs.image).abs()
    budget = inputs.attack.budget if is_bounded else max(2 * float(change.mean()), 1 / 255)
    ball = ball_around(inputs.image, budget, attempt.region)
    if is_bounded and (change.flatten() > ball.radius + 1e-5).any():
        raise GateError(f"{inputs.attack.name} left its budget")
    noisy = ball.deliver(ball.sample(inputs.noise.fork("audit"))).view_as(saved)
    compared = {"attack": saved, "noise": noisy, "clean": inputs.image}
    seen = {name: inputs.defended(x, inputs.noise.fork("defense")) for name, x in compared.items()}
    return {name: float(attempt.loss(image)) for name, image in seen.items()}


def noise_like(attacked: Picture, clean: Picture, attack: VlmAttack, noise: Noise) -> Picture:
    """The whole budget in a random direction, or without a budget as much as each pixel changed."""
    image = as_tensor(clean)
    size = (as_tensor(attacked) - image).abs()
    if "budget" in attack.applicable:
        region = size.sum(1) > 0 if "area" in attack.applicable else None
        size = ball_around(image, attack.budget, region).radius.view_as(image)
    return as_picture(image + size * torch.sign(noise.uniform(*image.shape[1:]) - 0.5))
