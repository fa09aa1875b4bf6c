"""A team's own faults: a change to the physics, or to the actions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from robustgate.config.base import ImportPath, with_inline_kwargs
from robustgate.core.errors import blame
from robustgate.core.imports import import_object
from robustgate.threats.base import OWN_KINDS, Context, Draw, Hooks
from robustgate.threats.faults.base import Fault, Lasting
from robustgate.threats.faults.physical import PhysicalFault

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.physics import Physics
    from robustgate.policy.controller import Timestep


class _Own(Fault):
    name: ImportPath
    kind: str
    kwargs: dict[str, Any] = Field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.name)  # `kwargs` has none

    @classmethod
    def expand(cls, data: Any) -> Any:
        return with_inline_kwargs(data, cls.model_fields)

    def bound(self, severity: float) -> Callable[[object, object], Any]:
        """The function, waiting for what it changes and for its random numbers."""
        function = import_object(self.name)

        def call(subject: object, random: object) -> object:
            with blame(f"the fault {self.short_name} crashed"):
                return function(subject, severity, random, **self.kwargs)

        return call


class OwnFault(_Own, PhysicalFault):
    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"seed": Draw(0, 2**32, size=2)}

    def fitted(self, sample: Physics, context: Context, noise: Noise) -> Hooks:
        function, seeds = self.bound(context.budget), self.drawn(context, noise)["seed"].astype(int)

        def change(mechanics: Iterable[Physics], episodes: list[int]) -> None:
            for physics, episode in zip(mechanics, episodes, strict=True):
                function(physics, np.random.default_rng(seeds[episode]))

        return Lasting(change)


class OwnActionFault(_Own):
    def reset(self, context: Context, noise: Noise) -> Hooks:
        return _Acting(self.bound(context.budget), self.short_name)


class _Acting(Hooks):
    def __init__(self, change: Callable[[object, object], Any], name: str) -> None:
        self._change, self._name = change, name

    def action(self, timestep: Timestep, actions: np.ndarray) -> np.ndarray:
        return self._change(actions, timestep.noise.fork(self._name))


OWN_KINDS.update(fault=OwnFault, action_fault=OwnActionFault)
