"""How many episodes a check takes, and what it assumes of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from robustgate.config.base import Count, Index, KeyFault, Number, Spec, parse_number
from robustgate.core.registry import canonical


class Episodes(Spec):
    min: Annotated[Count, Field(ge=2)] = 32
    max: Annotated[Count, Field(ge=2, le=1_000_000)] = 256

    @classmethod
    def expand(cls, data: object) -> Any:
        return data if isinstance(data, Mapping) else {"min": data, "max": data}

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise KeyFault("min", f"{self.min} is above `max`, which is {self.max}")
        return self

    @property
    def looks(self) -> tuple[int, ...]:
        """The episode counts at which a verdict is tried: doubling from `min`, then `max`."""
        counts = [self.min]
        while counts[-1] < self.max:
            counts.append(min(2 * counts[-1], self.max))
        return tuple(counts)


def _floor(value: object) -> object:
    try:
        return "random" if canonical(value) == "random" else parse_number(value)
    except ValueError:
        raise ValueError(f"expected a finite number or `random`, not {value!r}") from None


Floor = Annotated[float | Literal["random"], BeforeValidator(_floor)]


class Sampling(Spec):
    seed: Index = 0
    episodes: Episodes = Episodes()
    confidence: Annotated[Number, Field(gt=0.5, lt=1)] = 0.95
    floor: Floor = 0.0
    worst_return: Number | None = None
    worst_metric: Number | None = None
    """As `worst_return`, for a metric of the team's own."""
    audit: StrictBool = True
