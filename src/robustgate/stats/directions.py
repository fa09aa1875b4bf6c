"""Blows, grouped by their direction."""

from collections.abc import Iterable

SECTOR = 15
"""In degrees. The axes lie in the middle of sectors."""


def sector_of(degrees: float) -> int:
    return round(degrees / SECTOR) * SECTOR % 360


def mildest_by_direction(blows: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of directions in degrees with their levels, return the lowest in each sector.

    Of equal ones, that is the last.
    """
    lowest = {sector_of(blow[0]): blow for blow in sorted(blows, key=lambda blow: -blow[1])}
    return sorted(lowest.values())
