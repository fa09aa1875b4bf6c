"""What is being measured, and where its measurements are kept: the victim, the keys and the store.

`Runner` builds on this in two layers: `Playing` plays blocks, and `Repeats` compares episodes.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Protocol, Self

from robustgate.config.defense import Defense
from robustgate.config.sampling import Sampling
from robustgate.core.devices import describe
from robustgate.core.errors import GateError
from robustgate.core.isolation import isolated
from robustgate.core.project import Project
from robustgate.core.sources import users_files
from robustgate.defenses.chain import filters_of
from robustgate.envs.batch import episode_seed
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.blocks import blocks_of, early_look, largest_block, survey_ends
from robustgate.evaluation.canary import Canary, canary_seeds
from robustgate.evaluation.fingerprint import Fingerprint, code_digest, has_unknown_code, undeclared
from robustgate.evaluation.records import CLEAN, Condition, Site
from robustgate.evaluation.rollout import Watcher
from robustgate.evaluation.seeding import require_seeded
from robustgate.evaluation.store import Store
from robustgate.formats.load import LoadedVictim
from robustgate.policy.controller import Controller
from robustgate.threats.base import Prepared

_UNSEEDABLE = (
    "the victim cannot be seeded, so its draws are not paired between conditions, and nothing is "
    "cached for later runs. Another run may give other numbers, and a replay another episode."
)


class Cluster(Protocol):
    @property
    def local_device(self) -> str: ...

    def site(self, runner: Any) -> Site: ...

    def job(self, runner: Any, condition: Condition, block: Any) -> Callable[[], Any]:
        """Calling it plays a block, or a block's `Failed`, elsewhere, and gives plain data."""

    def fitting(
        self, runner: Any, condition: Condition, prepared: Prepared
    ) -> Callable[[], Prepared]:
        """Calling it runs the threat's `fit` elsewhere."""

    def finish(self, jobs: Sequence[Callable[[], object]]) -> Iterator[Any]:
        """Call them all at once, and yield as each one returns."""


class Measurements:
    def __init__(
        self,
        loaded: LoadedVictim,
        sampling: Sampling,
        store: Store,
        announce: Callable[[str], None] = lambda _: None,
        cluster: Cluster | None = None,
        project: Project | None = None,
    ) -> None:
        if sampling.worst_return is None:
            known = loaded.environment.simulator.worst_return
            sampling = sampling.model_copy(update={"worst_return": known})
        controller = loaded.controller
        if cluster and controller.capabilities.is_remote and controller.victim.max_batch == 1:
            raise GateError(
                "the server holds one episode at a time, and a cluster's workers would mix theirs. "
                "Run this victim without Ray."
            )
        self.loaded, self.sampling, self.project = loaded, sampling, project or Project()
        self._store, self.announce, self._cluster = store, announce, cluster
        self._code = cache(lambda settings: code_digest(users_files(settings)))
        self._witness = cache(self._identify)
        self._controllers: dict[tuple[Defense, ...], Controller] = {}
        self.shipped = self._with_filters(loaded.controller, loaded.spec.defense)

    @cached_property
    def site(self) -> Site:
        if self._cluster:
            return self._cluster.site(self)
        return Site("", describe(self.shipped.device), largest_block(self.loaded))

    @cached_property
    def early_look(self) -> int | None:
        return early_look(self.sampling.episodes, self.loaded, self.site.device)

    @cached_property
    def blocks(self) -> list[range]:
        early = [self.early_look] if self.early_look else []
        looks = self.sampling.episodes.looks
        surveyed = [block.stop for block in self.survey_blocks if block.stop < looks[-1]]
        return blocks_of(sorted({*early, *surveyed, *looks}), self.site.largest_block)

    @cached_property
    def survey_blocks(self) -> list[range]:
        """The clean blocks that also measure `scale: std`, if any do."""
        return blocks_of(survey_ends(self.loaded, self.site.device), self.site.largest_block)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        self.announce("the first episodes, which show what is being measured")
        seeds = self.canary_seeds
        canary = Canary(self.loaded.environment, self.shipped, seeds, self._beside_canary(seeds))
        return Fingerprint.take(self.loaded, self.project, canary, self._store)

    @cached_property
    def canary_seeds(self) -> range:
        return canary_seeds(self.loaded, has_unknown_code=self.has_unknown_code)

    def _beside_canary(self, seeds: range) -> Sequence[Watcher]:
        """Return the watchers that would otherwise need these very episodes played again."""
        return ()

    @cached_property
    def has_unknown_code(self) -> bool:
        """Whether the victim or its task runs code that we do not test against."""
        return has_unknown_code(self.loaded)

    @cached_property
    def notes(self) -> list[str]:
        """On the environment's seeding. Raises if it does not follow its seed."""
        verify = partial(require_seeded, self.loaded.environment, self.fingerprint.canary)
        key = f"{self.fingerprint.digest} {self._scope()} follows its seed"
        notes = self._store.fetch(key, verify)
        return notes if self.shipped.capabilities.is_seedable else [*notes, _UNSEEDABLE]

    def _scope(self, settings: str = "") -> str:
        """Keeps what may rest on inputs that nobody declared from serving another run."""
        is_known = not undeclared(self.loaded, self.fingerprint, settings)
        return "" if is_known and self.shipped.capabilities.is_seedable else self._store.scope

    @cached_property
    def _identity(self) -> str:
        _ = self.notes  # before anything is stored
        return f"{self.fingerprint.digest} {self.sampling.seed} {self.site.machine}"

    def _with_filters(self, controller: Controller, chain: tuple[Defense, ...]) -> Controller:
        with isolated(0), Watchdog(self.loaded.spec.env.step_timeout, "the defense"):
            filters = filters_of(chain, controller.sensors, self.loaded.examples)
        return replace(controller, filters=(*filters, *controller.filters))

    def controller(self, defense: tuple[Defense, ...] = (), ignores: int = 0) -> Controller:
        """The one that ships behind `defense`, less its `ignores` outermost filters."""
        if defense not in self._controllers:
            self._controllers[defense] = self._with_filters(self.shipped, defense)
        whole = self._controllers[defense]
        return replace(whole, filters=whole.filters[ignores:]) if ignores else whole

    def seeds(self, block: range) -> list[int]:
        return [episode_seed(self.sampling.seed, index) for index in block]

    def shared(
        self,
        what: str,
        block: range,
        measure: Callable[[], object],
        wait: bool = True,
        condition: Condition = CLEAN,
    ) -> Any:
        return self._store.fetch(self._key(what, block, condition), measure, wait=wait)

    def _key(self, what: str, block: range, condition: Condition) -> str:
        """A function of the team's may depend on anything, so one episode with it is run again."""
        identity, settings = self._identity, condition.model_dump_json()
        # A threat that is still in training cannot be played.
        is_early = what != "episodes" and condition.threat and condition.threat.goal
        played = Condition(defense=condition.defense) if is_early else condition
        own = (self._code(settings), self._witness(played)) if condition.runs_own_code else ()
        scope = self._scope(settings)
        return f"{identity} {scope} {what} {block} {self.project.relative(settings)} {own}"

    def _identify(self, condition: Condition) -> object:
        """Return what tells apart two versions of a function of the team's."""
        raise NotImplementedError

    def quietly(self) -> Self:
        quiet = copy.copy(self)
        quiet.announce = lambda _: None
        return quiet
