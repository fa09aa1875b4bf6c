"""Spares an attack on pixels the steps that it has already searched under another schedule.

`full` and `first_half` play the same episodes until the half, and the search is most of their cost.
"""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.policy.controller import Controller, Timestep
from robustgate.threats.base import Hooks
from robustgate.threats.bounded import GreedyAttack
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Temporal

_MOST_OPENINGS, _MOST_BYTES = 4, 16 * 2**20
_FROM_THE_START = ("full", "first_half")


@dataclass(frozen=True)
class _Searched:
    given: tuple[int, bytes, int]
    """The step, its episodes and a checksum of what they saw."""
    levels: Tensor
    blind: Tensor | None


def _levels(rows: Tensor) -> Tensor:
    return (rows * PIXEL_LEVELS).round_().to(torch.uint8)


def _values(levels: Tensor) -> Tensor:
    return levels.float().div_(PIXEL_LEVELS)


class _Recalling(Hooks):
    """Follows an opening while all its steps so far were the same, since the victim remembers."""

    def __init__(self, attack: Hooks, opening: list[_Searched]) -> None:
        self._attack, self._opening, self._is_following = attack, opening, True

    def observation(self, timestep: Timestep) -> Tensor:
        if not self._is_following:
            return self._search(timestep)
        step, seen = timestep.step, _levels(timestep.clean).contiguous().numpy()
        given = (step, timestep.episodes.tobytes(), zlib.crc32(seen.data))
        if step < len(self._opening) and (known := self._opening[step]).given == given:
            self.blind = known.blind
            return _values(known.levels)
        found = self._search(timestep)
        levels, has_room = _levels(found), step * seen.nbytes < _MOST_BYTES
        is_exact = torch.equal(_values(levels), found)
        self._is_following = step == len(self._opening) and has_room and is_exact
        if self._is_following:
            self._opening.append(_Searched(given, levels, self.blind))
        return found

    def _search(self, timestep: Timestep) -> Tensor:
        found = self._attack.observation(timestep)
        self.blind = self._attack.blind
        return found


class Openings:
    """Of the last few blocks. They change no number, so they need not outlive the process."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[_Searched]] = {}

    def recalling(
        self, attack: Hooks, threat: ThreatModel, setting: Hashable, controller: Controller
    ) -> Hooks:
        """`setting` is all else that the episodes depend on."""
        if not (
            isinstance(threat.attack, GreedyAttack)
            and threat.temporal.name in _FROM_THE_START
            and not (threat.attack.earlier or threat.attack.carries)
            and controller.sensors.is_pixel.all()
            and controller.device.type == "cpu"
        ):
            return attack
        always = threat.model_copy(update={"temporal": Temporal(name="full")})
        key = (always, setting)
        self._kept[key] = self._kept.pop(key, [])
        if len(self._kept) > _MOST_OPENINGS:
            del self._kept[next(iter(self._kept))]
        return _Recalling(attack, self._kept[key])
