"""What an attack is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.vlm.images import as_picture, as_tensor
from robustgate.vlm.models.encoders import Encoder
from robustgate.vlm.models.settings import Surrogate
from robustgate.vlm.models.toolbox import Toolbox
from robustgate.vlm.scenes.format import Query, Scene
from robustgate.vlm.settings import VlmAttack

ImageLoss = Callable[[Tensor], Tensor]
"""From one image to a number that the attacker wants high."""


@dataclass(frozen=True)
class Attempt:
    query: Query
    loss: ImageLoss | None = None
    """Of an attack that optimises: on the whole image, with nothing random, for the audit."""
    region: Tensor | None = None
    """The only pixels that it may change."""


@dataclass(frozen=True)
class AttackInputs:
    attack: VlmAttack
    scene: Scene
    surrogates: Sequence[Surrogate]
    tools: Toolbox
    noise: Noise
    defense: Callable[[Query, Noise], Query] | None = None
    """If the attacker knows it."""

    def defended(self, image: Tensor, noise: Noise | None = None) -> Tensor:
        if self.defense is None:
            return image
        query = Query(as_picture(image), self.clean.question)
        seen = self.defense(query, self.noise if noise is None else noise).image
        return as_tensor(seen, image.device)

    @cached_property
    def clean(self) -> Query:
        return self.scene.clean()

    @cached_property
    def image(self) -> Tensor:
        return as_tensor(self.clean.image, self.tools.device)

    @cached_property
    def target(self) -> Tensor:
        return as_tensor(self.scene.target_image(self.clean.image.size), self.tools.device)

    @cached_property
    def encoders(self) -> list[Encoder]:
        return [self.tools.load(Encoder, spec) for spec in self.surrogates]

    @cached_property
    def text_encoders(self) -> list[Encoder]:
        if found := [encoder for encoder in self.encoders if encoder.reads_text]:
            return found
        raise GateError(f"{self.attack.name} needs a surrogate that reads text, as SigLIP does")

    def attempt(self, image: Tensor, loss: ImageLoss, region: Tensor | None = None) -> Attempt:
        return Attempt(Query(as_picture(image), self.clean.question), loss, region)
