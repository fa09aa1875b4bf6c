"""What faults share: `after`, a trial episode, directions, and changes that last."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from robustgate.config.base import KeyFault, parse_number, without_percent
from robustgate.core.errors import GateError
from robustgate.envs.model_fields import ModelFields
from robustgate.envs.physics import Misfit, Physics
from robustgate.threats.base import Aimable, Context, Draw, Hooks, Threat
from robustgate.threats.members import After

if TYPE_CHECKING:
    from robustgate.envs.batch import EpisodeBatch
    from robustgate.envs.mechanics import Mechanics
    from robustgate.policy.controller import Timestep

_FORCES, _STATE = ("xfrc_applied", "qfrc_applied"), ("qpos", "qvel", "act")
_AXES = {"x": 0.0, "+x": 0.0, "y": 90.0, "+y": 90.0, "-x": 180.0, "-y": 270.0}


class Fault(Aimable):
    is_fault: ClassVar[bool] = True

    after: After = ()

    @property
    def earlier(self) -> list[tuple[Threat, float]]:
        return [(each.threat, each.severity) for each in self.after]

    @model_validator(mode="after")
    def _has_something_to_aim(self) -> Self:
        """Only the draws of a sensor's corruption depend on the victim."""
        if self.is_aimed and not self.searched_draws(None):  # type: ignore[arg-type]
            raise KeyFault("aim", self.nothing_to_aim)
        return self

    def refusal(self, context: Context, why: str) -> GateError:
        where = context.environment.spec.id if context.environment else "a log"
        return GateError(f"the fault {self.short_name} cannot apply to {where}: {why}")

    @contextmanager
    def trial(self, context: Context) -> Iterator[EpisodeBatch]:
        """One episode at its start, to find out whether the fault fits. It is never judged."""
        from robustgate.envs.batch import EpisodeBatch

        if context.environment is None:
            raise self.refusal(context, "it needs episodes")
        with EpisodeBatch(context.environment, [0]) as batch:
            try:
                yield batch
            except Misfit as error:
                raise self.refusal(context, str(error)) from None


def _degrees(value: object) -> float | None:
    if isinstance(value, str) and value.strip().lower() in _AXES:
        return _AXES[value.strip().lower()]
    try:
        return None if value is None else parse_number(without_percent(value, "")) % 360
    except ValueError:
        raise ValueError(f"expected degrees from +x, or x, y, -x or -y, not {value!r}") from None


Direction = Annotated[float | str | None, BeforeValidator(_degrees)]


def direction_draw(given: float | str | None) -> Draw:
    return Draw(0, 360, wraps=True) if given is None else Draw(float(given), float(given))


def directions(given: float | str | None, headings: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return a unit vector for each episode's degrees, within what `headings` span.

    A planar model takes degrees under 180 as forwards, and the others as backwards.
    """
    if given is None and len(headings) == 1:
        return np.where(drawn < 180, 1, -1)[:, None] * headings
    angles = 2 * math.pi * (drawn / 360) if given is None else np.radians(drawn)
    vectors = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], 1).round(15)
    if np.linalg.norm(headings @ vectors[0]) < 1 - 1e-6:
        axis = math.degrees(math.atan2(headings[0, 1], headings[0, 0])) % 180
        raise Misfit(f"it moves in one plane, so `direction` is {axis:.6g} or {axis + 180:.6g}")
    return vectors


def mechanics_of(batch: EpisodeBatch, rows: Sequence[int] | np.ndarray) -> Mechanics:
    from robustgate.envs.mechanics import Mechanics

    return Mechanics(batch, rows)


def physics_of(batch: EpisodeBatch, row: int = 0) -> Physics:
    return next(iter(mechanics_of(batch, [row])))


class Lasting(Hooks):
    """Makes a change when the schedule comes on, and undoes it when the schedule goes off."""

    def __init__(
        self,
        change: Callable[[Mechanics, list[int]], object],
        is_felt: Callable[[Physics], bool] = lambda _: True,
    ) -> None:
        """`change` is also given the episodes that it acts on. It counts from when it `is_felt`."""
        self._change, self._is_felt = change, is_felt
        self._undo: dict[int, Callable[[Physics], None]] = {}
        self._changed: set[int] = set()
        self._felt: set[int] = set()

    def physics(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> np.ndarray:
        episodes = timestep.episodes.tolist()
        for row, episode in zip(rows, episodes, strict=True):
            if episode not in self._undo:
                self._begin(mechanics_of(batch, [row]), episode)
            if episode in self._changed and self._is_felt(physics_of(batch, row)):
                self._changed.remove(episode)
                self._felt.add(episode)
        return np.array([episode in self._felt for episode in episodes])

    def release(self, timestep: Timestep, batch: EpisodeBatch, rows: np.ndarray) -> None:
        for row in rows:
            if undo := self._undo.pop(int(timestep.episodes[row]), None):
                undo(physics_of(batch, row))

    def _begin(self, mechanics: Mechanics, episode: int) -> None:
        """One episode at a time, since a copy of the model is kept to find what changed."""
        (physics,) = mechanics
        fields = ModelFields(physics.model)
        model, data = fields.read(), {x: getattr(physics.data, x).copy() for x in _FORCES + _STATE}
        self._change(mechanics, [episode])
        before = {name: model[name] for name in fields.changed_since(model)}
        moved = [name for name in data if (getattr(physics.data, name) != data[name]).any()]
        if before or moved:
            self._changed.add(episode)

        def undo(physics: Physics) -> None:
            ModelFields(physics.model).write(before)
            for name in set(moved).intersection(_FORCES):
                getattr(physics.data, name)[...] = data[name]

        self._undo[episode] = undo
