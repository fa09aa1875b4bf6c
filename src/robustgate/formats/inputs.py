"""The key `inputs:`, which joins a task's observation to the features that a policy names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from robustgate.config.base import Listed
from robustgate.core.errors import GateError, unknown

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment
    from robustgate.envs.sensors import Sensor
    from robustgate.policy.protocol import Observation

WHOLE = "observation"
"""The key of an observation that is a single array."""

_SOURCE = re.compile(r"([^\[\]]+?)\s*(?:\[\s*(-?\d+)?\s*(:)?\s*(-?\d+)?\s*\])?")


def _parsed(source: str) -> tuple[str, slice | None]:
    match = _SOURCE.fullmatch(source.strip())
    if not match or (source.rstrip().endswith("]") and not match[3] and (match[4] or not match[2])):
        raise ValueError(
            f"expected a key of the observation, or a part such as state[0:4], not {source!r}"
        )
    key, first, colon, last = match.groups()
    if colon:
        return key, slice(first and int(first), last and int(last))
    return key, slice(int(first), int(first) + 1 or None) if first else None


def _checked(source: str) -> str:
    _parsed(source)
    return source.strip()


Inputs = dict[str, Annotated[tuple[Annotated[str, AfterValidator(_checked)], ...], Listed]]
"""For each of the policy's features, its source, or several whose numbers are joined."""


def sensors_by_key(environment: Environment) -> dict[str, Sensor]:
    """Return what a source may name."""
    from robustgate.envs.sensors import Sensor

    sensors = environment.sensors
    if sensors.is_dict:
        return {str(part.key): part for part in sensors.parts}
    if not sensors.joined:
        return {WHOLE: sensors.parts[0]}
    span = slice(0, sensors.size)
    return {WHOLE: Sensor(None, (sensors.size,), span, False, sensors.low, sensors.high)}


@dataclass(frozen=True)
class Feature:
    """One input of a policy. A picture, a text or a whole array keeps its sensor's shape."""

    sources: tuple[str, ...]
    pieces: tuple[tuple[str, slice | None], ...]
    shape: tuple[int, ...]
    sensor: Sensor | None
    """The sensor that it is, unless it is a part of one or joins several."""

    @property
    def is_image(self) -> bool:
        return bool(self.sensor and self.sensor.is_image)

    @property
    def is_text(self) -> bool:
        return bool(self.sensor and self.sensor.is_text)

    def __str__(self) -> str:
        return " + ".join(self.sources)

    def read(self, observation: Mapping[str, Any]) -> Any:
        import torch

        if self.sensor:
            return observation[self.pieces[0][0]]
        parts = [
            observation[key].reshape(len(observation[key]), -1)[:, part or slice(None)]
            for key, part in self.pieces
        ]
        return torch.cat(parts, 1)


class Wiring:
    """Turns a batch of observations into a policy's features, and keeps their gradients."""

    def __init__(self, inputs: Mapping[str, Sequence[str]], environment: Environment) -> None:
        if environment.spec.frame_stack:
            raise GateError(
                "env.frame_stack does not apply to this format, whose policies keep their own "
                "history. Remove it."
            )
        self._sensors = sensors_by_key(environment)
        self.features = {name: self._feature(name, sources) for name, sources in inputs.items()}

    def _feature(self, name: str, sources: Sequence[str]) -> Feature:
        pieces, size = tuple(map(_parsed, sources)), 0
        for source, (key, part) in zip(sources, pieces, strict=True):
            if (sensor := self._sensors.get(key)) is None:
                raise GateError(f"inputs.{name}: {unknown('observation key', key, self._sensors)}")
            if len(pieces) == 1 and part is None:
                return Feature(tuple(sources), pieces, sensor.shape, sensor)
            if sensor.is_image or sensor.is_text:
                kind = "picture" if sensor.is_image else "text"
                raise GateError(f"inputs.{name}: {key} is a {kind}, which cannot be cut or joined")
            count, part = sensor.low.size, part or slice(None)
            taken = len(range(count)[part])
            if not taken or any(abs(end or 0) > count for end in (part.start, part.stop)):
                raise GateError(f"inputs.{name}: {key} has {count} numbers, so {source} is no part")
            size += taken
        return Feature(tuple(sources), pieces, (size,), None)

    @property
    def unread(self) -> list[str]:
        """Return the keys of the observation that reach no feature."""
        read = {key for feature in self.features.values() for key, _ in feature.pieces}
        return [key for key in self._sensors if key not in read]

    @property
    def note(self) -> str:
        """Return what every result says of it."""
        pairs = ", ".join(f"{name} from {feature}" for name, feature in self.features.items())
        unread = f" It is not given {', '.join(self.unread)}." if self.unread else ""
        return f"The policy reads {pairs}.{unread}"

    def __call__(self, observation: Observation) -> dict[str, Any]:
        by_key = observation if isinstance(observation, Mapping) else {WHOLE: observation}
        return {name: feature.read(by_key) for name, feature in self.features.items()}
