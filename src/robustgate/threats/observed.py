"""What the threats to observations share: `mask`, `scale` and `after`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainSerializer, StrictInt, StrictStr

from robustgate.config.base import as_list, parse_number
from robustgate.core.errors import GateError, unknown
from robustgate.core.registry import canonical
from robustgate.threats.base import THREATS, Context, Lab, Prepared, Threat
from robustgate.threats.members import After

if TYPE_CHECKING:
    import numpy as np

    from robustgate.envs.sensors import Sensors


def _scale(value: object) -> object:
    if value is None or (isinstance(value, str) and canonical(value) == "std"):
        return canonical(value)
    if isinstance(value, str | int | float):
        raise ValueError(
            f"expected `std`, a list with one number a feature, or one for each key, not {value!r}"
        )
    by_key = dict(value) if isinstance(value, Mapping) or _is_by_key(value) else None  # type: ignore[call-overload]
    scales = tuple(map(parse_number, as_list(value if by_key is None else by_key.values())))
    if min(scales) < 0:
        raise ValueError("a scale cannot be negative")
    return scales if by_key is None else tuple(zip(map(str, by_key), scales, strict=True))


def _is_by_key(scale: object) -> bool:
    """Such a scale is kept as pairs, which can be hashed."""
    return isinstance(scale, tuple) and bool(scale) and isinstance(scale[0], tuple)


def _mask(value: object) -> object:
    entries = () if value in (None, (), []) else as_list(value)
    if any(isinstance(entry, bool) or not isinstance(entry, int | str) for entry in entries):
        raise ValueError("list the feature numbers or dict keys that the attacker cannot touch")
    return entries


def corruptions() -> dict[str, type[ObservationThreat]]:
    """The registered threats that know nothing of the victim, and so can precede another."""
    observed = {name: each for name, each in THREATS.items() if issubclass(each, ObservationThreat)}
    return {name: each for name, each in observed.items() if each.is_corruption}


def _corruption(name: object) -> object:
    if not isinstance(name, str) or canonical(name) not in corruptions():
        raise ValueError(unknown("corruption", name, corruptions()))
    return canonical(name)


CorruptionName = Annotated[str, BeforeValidator(_corruption)]
Scale = Annotated[
    str | tuple[float, ...] | tuple[tuple[str, float], ...] | None,
    BeforeValidator(_scale, str | tuple[float, ...] | dict[str, float] | None),
    PlainSerializer(lambda scale: dict(scale) if _is_by_key(scale) else scale),
]


class ObservationThreat(Threat):
    IF_UNCHANGED: ClassVar[str] = (
        "changed no observation. The budget may round to nothing (pixels move in steps of 1/255), "
        "`mask` and `scale` may leave no feature free, or the victim's gradients may be zero."
    )

    mask: Annotated[tuple[StrictInt | StrictStr, ...], BeforeValidator(_mask)] = ()
    after: After = ()

    @property
    def applicable(self) -> tuple[str, ...]:
        """In the order that test ids have."""
        return tuple(sorted(super().applicable, key=lambda key: (key != "norm", key != "scale")))

    @property
    def earlier(self) -> list[tuple[Threat, float]]:
        """Those under `after`. A corruption takes our `mask` and `scale`, or else its own."""
        shared = {key: each for key, each in self if key in ("mask", "scale")}

        def built(member: Threat) -> Threat:
            unset = (x for x in type(member).model_fields if x in shared and not getattr(member, x))
            return member.model_copy(update={key: shared[key] for key in unset})

        return [(built(each.threat), each.severity) for each in self.after]

    def touchable(self, sensors: Sensors) -> np.ndarray:
        free = sensors.is_sensed.copy()
        for entry in self.mask:
            if isinstance(entry, str):
                free[sensors.named(entry).span] = False
            elif 0 <= entry < sensors.size:
                free[entry] = False
            else:
                raise GateError(
                    f"{self.short_name}.mask: no feature {entry}; they are 0 to {sensors.size - 1}"
                )
        return free


class ScaledThreat(ObservationThreat):
    """Its budget is a distance, in each feature's own units times `scale`."""

    scale: Scale = None

    def prepare(self, context: Context, lab: Lab) -> Prepared:
        return {"deviations": list(lab.deviations())} if self.scale == "std" else {}

    def radii(self, context: Context) -> np.ndarray:
        """How far each feature may move."""
        sensors, budget = context.controller.sensors, context.budget
        given = (
            context.prepared.get("deviations", [0] * sensors.size)
            if self.scale == "std"
            else self.scale
        )
        radius = budget * _by_feature(given, sensors) * self.touchable(sensors)
        if len(sensors.discrete) == len(sensors.parts):
            raise GateError(
                f"the observation is discrete, so {self.short_name} has no small step to take. "
                "Use the corruptions `dropout`, `delay` or `frozen`, or one of your own."
            )
        for part in sensors.discrete:
            radius[part.span] = 0
        if getattr(self, "norm", "linf") == "linf" and (radius[sensors.is_pixel] > 1).any():
            raise GateError(unlimited_on_pixels(budget))
        for part in sensors.parts:
            in_levels = len(part.shape) > 2 and (part.high == 255).all()
            if in_levels and 0 < radius[part.span].max() < 1:
                raise GateError(
                    f"the observation looks like an image of floats from 0 to 255, so a budget of "
                    f"{budget:.3g} is under one level. Give it in levels, or images as uint8."
                )
        return radius


def _by_feature(given: Any, sensors: Sensors) -> np.ndarray:
    import numpy as np

    scale = np.ones(sensors.size) if given is None else np.zeros(sensors.size)
    if _is_by_key(given):
        for key, size in given:
            if not sensors.is_sensed[span := sensors.named(key).span].all():
                raise GateError(f"scale: {key} comes from no sensor, so nothing moves it")
            scale[span] = size
    elif given is not None:
        if len(given) not in (sensed := sensors.is_sensed.sum(), sensors.size):
            raise GateError(f"`scale` has {len(given)} entries for {sensed} features")
        scale[sensors.is_sensed if len(given) == sensed else slice(None)] = given
    return scale


def unlimited_on_pixels(budget: float) -> str:
    cure = f"did you mean {budget:g}/255?"
    return f"pixels lie in [0, 1], so a budget of {budget:g} is unlimited; {cure}"
