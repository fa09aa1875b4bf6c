"""What a robot is told to do: one velocity, a schedule, or a velocity that is drawn again."""

from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, RootModel, model_validator

from robustgate.config.base import KeyFault, Number, Spec, as_list, in_units, parse_number

Span = float | tuple[float, float]
"""A number, or the range from which one is drawn."""
_STANDS_ABOVE = 0.75


def _span(value: object) -> Span:
    ends = tuple(map(parse_number, as_list(value)))
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise ValueError(f"expected a number or [low, high], not {value!r}")
    return (ends[0], ends[-1]) if ends[0] < ends[-1] else ends[0]


def _velocity(value: object) -> object:
    entries = [tuple(map(parse_number, as_list(entry))) for entry in as_list(value)]
    if len(entries) != 3 or any(len(ends) > 2 or ends[0] > ends[-1] for ends in entries):
        raise ValueError(
            "expected [forward, sideways, turn] in m/s and rad/s, each a number or [low, high], "
            f"not {value!r}"
        )
    return tuple(map(_span, entries))


def ends_of(*spans: Span) -> np.ndarray:
    """Return two rows: the lowest and the highest value of each."""
    return np.array([np.broadcast_to(span, 2) for span in spans], float).T


Velocity = Annotated[tuple[Span, ...], BeforeValidator(_velocity)]
Seconds = Annotated[Span, BeforeValidator(_span), in_units("seconds")]


class Change(Spec):
    """One entry of a schedule. It holds until the next."""

    at: Seconds
    value: Velocity


class Redrawn(Spec):
    """A velocity that is drawn from its ranges again and again, as trainers do."""

    value: Velocity
    every: Seconds
    standing: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The chance that a draw is replaced by zero."""

    @model_validator(mode="after")
    def _can_change(self) -> Self:
        if ends_of(self.every).min() < 0.1:
            raise KeyFault("every", "must be at least 0.1 s")
        if not (self.standing or np.ptp(ends_of(*self.value), axis=0).any()):
            raise KeyFault("value", "has no range to draw from, so give it as the command itself")
        return self


def _command(value: object) -> object:
    if isinstance(value, Mapping | Redrawn):
        return Redrawn.model_validate(value)
    if not any(isinstance(entry, Mapping | Change) for entry in as_list(value)):
        return _velocity(value)
    changes = RootModel[tuple[Change, ...]].model_validate(value).root
    if changes[0].at != 0:
        raise ValueError("a schedule starts with an entry that has `at: 0`")
    if any(ends_of(one.at).max() >= ends_of(other.at).min() for one, other in pairwise(changes)):
        raise ValueError("each entry of a schedule must come later than the one before it")
    return changes


Command = Annotated[tuple[Span, ...] | tuple[Change, ...] | Redrawn, BeforeValidator(_command)]


def changes_of(command: Command) -> tuple[Change, ...]:
    """Return it as a schedule. Of one that is drawn again, that is its first draw."""
    if isinstance(command, Redrawn):
        return (Change(at=0, value=command.value),)
    if isinstance(command[0], Change):
        return command
    return (Change(at=0, value=command),)


def drawn_schedule(command: Command, seconds: float, draws: np.random.Generator) -> np.ndarray:
    """Return a row for each change in one episode: its time, and then its velocity."""
    if not isinstance(command, Redrawn):
        changes = changes_of(command)
        values = [draws.uniform(*ends_of(*change.value)) for change in changes]
        times = [0.0, *(draws.uniform(*ends_of(change.at))[0] for change in changes[1:])]
        return np.column_stack([times, values])
    rows, time = [], 0.0
    while time < seconds:
        value = draws.uniform(*ends_of(*command.value))
        rows.append([time, *value * (draws.uniform() >= command.standing)])
        time += draws.uniform(*ends_of(command.every))[0]
    return np.array(rows)


class RangedCommand:
    """Maps the unit cube to schedules that a command could draw.

    One that is drawn again and again alternates between two velocities.
    """

    def __init__(self, command: Command, seconds: float) -> None:
        """No change may come after `seconds`."""
        self._seconds, self._is_redrawn = seconds, isinstance(command, Redrawn)
        if isinstance(command, Redrawn):  # the fifth number says whether it stands
            rows = [(command.every, *command.value, (0.0, float(command.standing > 0)))] * 2
        else:
            rows = [(change.at, *change.value, 0.0) for change in changes_of(command)]
        self._low, self._high = np.stack([ends_of(*row) for row in rows], 1)
        self._varies = self._low < self._high
        self.axes = int(self._varies.sum())

    def velocities(self) -> np.ndarray:
        return np.stack([self._low, self._high], 1)[:, :, 1:4]

    def at(self, shares: Sequence[float]) -> np.ndarray:
        table = self._low.copy()
        table[self._varies] += (self._high - self._low)[self._varies] * shares
        table = table.round(3).clip(self._low, self._high) + 0.0
        table[table[:, 4] > _STANDS_ABOVE, 1:] = 0
        if not self._is_redrawn:
            return table[:, :4]
        rows, time, turns = [], 0.0, cycle(table)
        while time < self._seconds:
            lasts, *velocity, _ = next(turns)
            rows.append([round(time, 6), *velocity])
            time += lasts
        return np.array(rows)

    def milder(self, shares: Sequence[float], component: int) -> tuple[float, ...]:
        widths = np.where(self._varies, self._high - self._low, 1)
        at_rest = (-self._low / widths).clip(0, 1)[self._varies]
        is_chosen = np.nonzero(self._varies)[1] == 1 + component
        return tuple(np.where(is_chosen, at_rest, shares).tolist())


def as_written(schedule: np.ndarray) -> list:
    """Return a schedule as the value of `env.command`."""
    changes = [{"at": time, "value": velocity} for time, *velocity in schedule.tolist()]
    return changes if len(changes) > 1 else changes[0]["value"]


class Commands:
    """The commands of a batch of episodes, as time goes on."""

    def __init__(
        self, schedules: Sequence[np.ndarray], control_dt: float, ramp: float | None
    ) -> None:
        self._control_dt, self._ramp = control_dt, ramp
        self._schedules = np.full((len(schedules), max(map(len, schedules)), 4), np.inf)
        for padded, schedule in zip(self._schedules, schedules, strict=True):
            padded[: len(schedule)] = schedule
        self._before, self.asked, self.given = (np.zeros((len(schedules), 3)) for _ in range(3))
        """What the task asks for now, and what the policy is told after any ramp."""

    def move_on_to(self, episodes: list[int], decisions: np.ndarray) -> None:
        self._before[episodes] = self.given[episodes]
        self._settle(episodes, decisions)

    def _settle(self, episodes: list[int], decisions: np.ndarray) -> None:
        have_come = self._schedules[episodes, :, 0] <= (decisions[:, None] + 0.5) * self._control_dt
        asked = self._schedules[episodes, have_come.sum(1) - 1, 1:]
        self.asked[episodes] = self.given[episodes] = asked
        if self._ramp is not None:
            most, before = self._ramp * self._control_dt, self._before[episodes]
            self.given[episodes] = before + (asked - before).clip(-most, most)

    def schedule(self, episode: int) -> np.ndarray:
        return self._schedules[episode][np.isfinite(self._schedules[episode, :, 0])]

    def replace(self, episode: int, schedule: np.ndarray, decision: int) -> None:
        missing = max(len(schedule) - self._schedules.shape[1], 0)
        self._schedules = np.pad(
            self._schedules, [(0, 0), (0, missing), (0, 0)], constant_values=np.inf
        )
        self._schedules[episode] = np.inf
        self._schedules[episode, : len(schedule)] = schedule
        self._settle([episode], np.array([decision]))

    def path(self, episode: int, decisions: int, heading: float) -> np.ndarray:
        """Return where a robot that obeyed exactly would be after each decision, from its start."""
        schedule = self._schedules[episode]
        times = (np.arange(decisions) + 0.5) * self._control_dt
        moves = schedule[schedule[:, 0].searchsorted(times, "right") - 1, 1:] * self._control_dt
        steps = (moves[:, 0] + 1j * moves[:, 1]) * np.exp(1j * (heading + moves[:, 2].cumsum()))
        return np.column_stack([steps.real, steps.imag]).cumsum(0)
