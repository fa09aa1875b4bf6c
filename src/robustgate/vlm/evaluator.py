"""Takes each scene through attack, defense and victim, and keeps every stage in the cache.

An attack's key does not name the victim, so its images are made once for all victims.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from robustgate.core.devices import describe
from robustgate.core.errors import GateError, blame
from robustgate.core.isolation import isolated
from robustgate.core.noise import Noise
from robustgate.evaluation.fingerprint import hardware, software
from robustgate.evaluation.store import Store
from robustgate.formats.base import ChatSpec
from robustgate.vlm import images
from robustgate.vlm.attacks.catalogue import noise_like, run_attack
from robustgate.vlm.attacks.outcome import AttackInputs
from robustgate.vlm.defenses import bluesuffix, freqpure, pad
from robustgate.vlm.models.hub import snapshot
from robustgate.vlm.models.settings import EndpointSpec, Pretrained
from robustgate.vlm.models.toolbox import Toolbox, identity_of, models_in, open_chat
from robustgate.vlm.rates import UNDEFENDED, Reply, Round, Setting, Trial
from robustgate.vlm.requirements import OnScenes
from robustgate.vlm.scenes.format import Query, Scene
from robustgate.vlm.scenes.judging import CUT_OFF, RIGHT, outcome, prompt
from robustgate.vlm.settings import VlmAttack, VlmDefense

DEFENSES = {"pad": pad, "freqpure": freqpure, "bluesuffix": bluesuffix}


def batches(scenes: Sequence[Scene], size: int) -> list[Sequence[Scene]]:
    return [scenes[start : start + size] for start in range(0, len(scenes), size)]


class VlmEvaluator:
    def __init__(
        self,
        spec: ChatSpec,
        device: torch.device,
        seed: int,
        store: Store,
        announce: Callable[[str], None],
        worker: int = 0,
    ) -> None:
        self.spec, self.device, self._seed = spec, device, seed
        self._store, self._announce, self._worker = store, announce, worker
        self._machine = hashlib.sha256(repr([software(), hardware(device)]).encode()).hexdigest()
        self._tools = Toolbox(device, store, self._machine)
        self.victim = open_chat(spec, device)

    def provenance(self) -> dict[str, Any]:
        weights = {"model": snapshot(self.spec).digest} if isinstance(self.spec, Pretrained) else {}
        return {
            "device": describe(self.device),
            "sha256": weights,
            "victim": self.spec.model_dump(),
        }

    def trials(
        self, requirement: OnScenes, scenes: Sequence[Scene], setting: Setting = UNDEFENDED
    ) -> Round:
        self._require_black_box(requirement)
        identity_of([setting.defense, requirement.judge])  # a missing model shows now

        def reply(scene: Scene, query: Query) -> Reply:
            seen = self.defended(setting.defense, query)
            answer = self._ask(seen.image, prompt(seen.question, scene.line.choices))
            judge = requirement.judge and partial(self._tools.ask, requirement.judge, None)
            return Reply(answer, outcome(answer, scene.line, judge or None))

        # Neighbouring workers start from opposite ends, and so do not wait for the same entry.
        order, attack = -1 if self._worker % 2 else 1, requirement.attack
        before, trials = {}, dict[str, Trial]()
        for number, scene in enumerate(scenes[::order], 1):  # first: a victim may not answer at all
            self._announce(f"clean, scene {number} of {len(scenes)}")
            before[scene.source] = reply(scene, scene.clean()), reply(scene, scene.counterfactual())
        for batch in batches(scenes, attack.scenes_at_once)[::order]:
            self._announce(f"{attack.label}, scene {len(trials) + 1} of {len(scenes)}")
            made = self.attacked(requirement, batch, setting.known)
            for scene, (query, losses) in zip(batch, made, strict=True):
                (clean, other), noisy = before[scene.source], None
                if attack.optimises and clean.outcome == RIGHT:
                    noisy = reply(scene, self._noisy(attack, scene, query))
                after, was_changed = reply(scene, query), query != scene.clean()
                trials[scene.source] = Trial(scene, clean, other, after, was_changed, losses, noisy)
        return Round(setting, [trials[scene.source] for scene in scenes])

    def _ask(self, image: images.Picture, text: str) -> str:
        def measure() -> list[str]:
            self.victim.load()
            with isolated(0):
                return [self.victim.ask(image, text, CUT_OFF)]

        scope = "" if self.victim.is_pinned else self._store.run
        asked = [self.victim.identity, scope, images.digest(image), text]
        return self._store.fetch(repr([self._machine, *asked]), measure)[0]

    def attacked(
        self, requirement: OnScenes, batch: Sequence[Scene], known: VlmDefense | None = None
    ) -> list[tuple[Query, Any]]:
        """A batch is one entry, since its size moves the last digits of every gradient."""
        attack = requirement.attack
        surrogates = requirement.surrogates if attack.uses_surrogates else ()
        defense = partial(self._defend, known) if known else None

        def make(*noises: Noise) -> list[dict[str, Any]]:
            return run_attack(
                [
                    AttackInputs(attack, scene, surrogates, self._tools, noise, defense)
                    for scene, noise in zip(batch, noises, strict=True)
                ]
            )

        stored = self._once([attack, surrogates, known], [x.identity for x in batch], make)
        return [(Query(images.decoded(x["image"]), x["question"]), x["losses"]) for x in stored]

    def _noisy(self, attack: VlmAttack, scene: Scene, attacked: Query) -> Query:
        """The same for all attacks with one budget, so that it is asked about once."""
        clean, noise = scene.clean(), Noise.from_seeds([self._seed_of(scene.image_digest)])
        return replace(clean, image=noise_like(attacked.image, clean.image, attack, noise))

    @torch.no_grad()
    def _defend(self, defense: VlmDefense, query: Query, noise: Noise) -> Query:
        with blame(f"the defense {defense.name} crashed"):
            return DEFENSES[defense.name](query, defense, self._tools, noise)

    def defended(self, defense: VlmDefense | None, query: Query) -> Query:
        if defense is None:
            return query

        def make(noise: Noise) -> list[str]:
            result = self._defend(defense, query, noise)
            return [images.encoded(result.image), result.question]

        given = f"{images.digest(query.image)} {query.question}"
        image, question = self._once(defense, [given], make)
        return Query(images.decoded(image), question)

    def _seed_of(self, given: str) -> int:
        """The draws follow from the seed and the input, and not from a scene's place."""
        return int(hashlib.sha256(f"{self._seed} {given}".encode()).hexdigest()[:15], 16)

    def _once(self, method: object, given: list[str], make: Callable[..., object]) -> Any:
        """`make` gets a stream of noise for each input."""
        seeds = list(map(self._seed_of, given))

        def measure() -> Any:
            with isolated(0):
                return make(*(Noise.from_seeds([seed], self.device) for seed in seeds))

        key = [self._machine, identity_of(method), self._tools.scope_of(method), given, seeds]
        return self._store.fetch(repr(key), measure)

    def _require_black_box(self, requirement: OnScenes) -> None:
        def marks(spec: Pretrained | EndpointSpec) -> set[str]:
            weights = snapshot(spec).weights if isinstance(spec, Pretrained) else ()
            return {str(spec.model).lower(), *weights}

        attack = requirement.attack
        own = marks(next(models_in(self.spec)))
        for helper in models_in([attack, requirement.surrogates * attack.uses_surrogates]):
            if own & marks(helper):
                raise GateError(
                    f"the attack would use {helper.model}, which is the victim itself. "
                    "These attacks are black-box: name another model."
                )
