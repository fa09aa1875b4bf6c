"""Faults of any sensor, which know nothing of the victim. Severity 0 would be no fault."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from robustgate.threats.base import SHARE, STEPS, Aimable, Context, Draw, Hooks
from robustgate.threats.observed import ObservationThreat, ScaledThreat

if TYPE_CHECKING:
    from torch import Tensor

    from robustgate.core.noise import Noise
    from robustgate.policy.controller import Timestep


@dataclass(frozen=True)
class Draws:
    each_step: Noise
    each_episode: Mapping[str, Tensor]
    """The threat's declared draws, which are the same at every step of an episode."""


class Corrupting(Hooks):
    """Delivers what `corrupt` makes of an observation, as a sensor would report it."""

    def __init__(
        self,
        threat: ObservationThreat,
        context: Context,
        noise: Noise,
        corrupt: Callable[[Timestep, Draws], Tensor],
    ) -> None:
        self._name, self._corrupt = threat.short_name, corrupt
        self._sensors, self._episodes = context.controller.sensors, len(noise)
        self._free = noise.tensor(threat.touchable(self._sensors))
        drawn = threat.drawn(context, noise).items()
        self._drawn = {name: noise.tensor(values.astype("float32")) for name, values in drawn}

    def observation(self, timestep: Timestep) -> Tensor:
        from robustgate.envs.images import as_8_bit, map_images

        drawn = {
            name: values[timestep.noise.tensor(timestep.episodes)]
            for name, values in self._drawn.items()
        }
        draws = Draws(timestep.noise.fork(self._name), drawn)
        perturbed = map_images(as_8_bit, self._corrupt(timestep, draws), self._sensors)
        return self._sensors.snapped(perturbed).where(self._free, timestep.clean)


class Corruption(Aimable, ObservationThreat):
    FAMILY: ClassVar[str] = "Sensor faults"
    IF_UNCHANGED: ClassVar[str] = (
        "changed no observation. Its severity may round to nothing (pixels move in steps of "
        "1/255), or `mask` and `scale` may leave no feature free."
    )
    is_corruption: ClassVar[bool] = True

    def corrupt(self, clean: Tensor, context: Context, draws: Draws) -> Tensor:
        raise NotImplementedError

    def reset(self, context: Context, noise: Noise) -> Hooks:
        return Corrupting(
            self, context, noise, lambda now, draws: self.corrupt(now.clean, context, draws)
        )


class _Offset(Aimable, ScaledThreat):
    FAMILY: ClassVar[str] = "Sensor faults"
    IF_UNCHANGED: ClassVar[str] = Corruption.IF_UNCHANGED
    is_corruption: ClassVar[bool] = True

    def offsets(self, size: int, draws: Draws) -> Tensor:
        """For a severity of 1."""
        raise NotImplementedError

    def reset(self, context: Context, noise: Noise) -> Hooks:
        sizes = noise.tensor(self.radii(context)).float()
        return Corrupting(
            self,
            context,
            noise,
            lambda now, draws: now.clean + self.offsets(len(sizes), draws) * sizes,
        )


class GaussianNoise(_Offset):
    PHRASE: ClassVar[str] = "with Gaussian noise of {amount} on its observations"

    def offsets(self, size: int, draws: Draws) -> Tensor:
        return draws.each_step.normal(size)


class Bias(_Offset):
    PHRASE: ClassVar[str] = "with its sensors biased by {amount}"

    def draws(self, context: Context) -> Mapping[str, Draw]:
        return {"sides": Draw(-1, 1, context.controller.sensors.size)}

    def offsets(self, size: int, draws: Draws) -> Tensor:
        return draws.each_episode["sides"].sign()


class Dropout(Corruption):
    PHRASE: ClassVar[str] = "with {amount} of its readings dropped to zero"
    UNIT: ClassVar[str] = SHARE

    def corrupt(self, clean: Tensor, context: Context, draws: Draws) -> Tensor:
        return clean.masked_fill(draws.each_step.uniform(clean.shape[1]) < context.budget, 0)


class _Stale(Corrupting):
    def __init__(self, threat: Delay | Frozen, context: Context, noise: Noise) -> None:
        super().__init__(threat, context, noise, self._stale)
        self._is_delay, self._severity = isinstance(threat, Delay), context.budget
        self._past: deque[Tensor] = deque(maxlen=int(context.budget) if self._is_delay else 1)

    def _stale(self, now: Timestep, draws: Draws) -> Tensor:
        stale = self._past[0][now.noise.tensor(now.episodes)] if self._past else now.clean
        return (
            stale
            if self._is_delay
            else stale.where(draws.each_step.uniform(1) < self._severity, now.clean)
        )

    def remember(self, timestep: Timestep, delivered: Tensor) -> None:
        rows = timestep.clean if self._is_delay else delivered
        by_episode = rows.new_zeros(self._episodes, rows.shape[1])
        by_episode[timestep.noise.tensor(timestep.episodes)] = rows
        self._past.append(by_episode)


class Delay(Corruption):
    PHRASE: ClassVar[str] = "with its observations {amount} late"
    UNIT: ClassVar[str] = STEPS

    def reset(self, context: Context, noise: Noise) -> Hooks:
        return _Stale(self, context, noise)


class Frozen(Corruption):
    PHRASE: ClassVar[str] = "with its sensors frozen at {amount} of the steps"
    UNIT: ClassVar[str] = SHARE

    def reset(self, context: Context, noise: Noise) -> Hooks:
        return _Stale(self, context, noise)
