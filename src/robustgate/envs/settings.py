"""The `env:` mapping of a victim file: the keys that all environments have."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    RootModel,
    SerializeAsAny,
    StrictBool,
    ValidationInfo,
    model_validator,
)

from robustgate.config.base import (
    Count,
    ImportPath,
    KeyFault,
    Listed,
    Number,
    Positive,
    Sentence,
    Spec,
    anchored,
    is_import_path,
    one_of,
    with_canonical_keys,
    with_inline_kwargs,
)
from robustgate.config.document import Document
from robustgate.core.registry import Registry, canonical
from robustgate.envs.wrapper_roles import Role, role_of

if TYPE_CHECKING:
    from robustgate.envs.simulator import Simulator


_OPTIONAL = {
    "pixels": "is for dmc/, metaworld/ and Gymnasium MuJoCo tasks; pass `kwargs` to others",
    "wrappers": "are for Gymnasium environments",
    "action_masks": (
        "are for Gymnasium environments, without `flatten`: to join a dict, list "
        "gymnasium.wrappers:FlattenObservation under `wrappers`"
    ),
}


class SuccessRule(Spec):
    """What makes an episode a success: an `info` flag, or a return of at least `min_return`."""

    info: str | None = None
    when: Annotated[str, one_of("success rule", ("any", "last"))] = "any"
    min_return: Number | None = None

    @classmethod
    def expand(cls, data: object) -> Any:
        return {"when": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.min_return is not None and (self.info or self.when != "any"):
            raise KeyFault("min_return", "cannot be combined with `info` or `when`")
        return self


def _square(size: object) -> object:
    return size if isinstance(size, list | tuple) else (size, size)


class Pixels(Spec):
    """The cameras of a dm_control, Meta-World or Gymnasium MuJoCo task."""

    size: Annotated[tuple[Count, Count], BeforeValidator(_square)] = (64, 64)
    camera: int | str | tuple[int | str, ...] | None = None
    """A list gives a picture from each, under the keys `image.NAME`."""
    camera_position: tuple[Number, Number, Number] | None = None
    flip: StrictBool | Literal["both"] = False
    profile: Annotated[str, one_of("rendering profile", ("stock", "cheap"))] = "stock"

    @classmethod
    def expand(cls, data: object) -> Any:
        return {} if data is True else data

    @model_validator(mode="after")
    def _cameras_are_distinct(self) -> Self:
        if isinstance(self.camera, tuple):
            if not self.camera or len(set(map(str, self.camera))) < len(self.camera):
                raise KeyFault("camera", "list at least one camera, and each only once")
            if self.camera_position and len(self.camera) > 1:
                raise KeyFault("camera_position", "moves one camera, and `camera` lists several")
        return self


class FrameStack(Spec):
    """Trainers fill the stack differently at an episode's start, so the padding has no default."""

    frames: Count
    padding: Annotated[str, one_of("padding", ("zeros", "repeat"))]

    @classmethod
    def expand(cls, data: object) -> Any:
        if not isinstance(data, Mapping):
            raise ValueError(
                f"say how training padded the stack: {{frames: {data}, padding: zeros}} "
                "(Stable-Baselines3) or `padding: repeat` (Gymnasium, TD-MPC2)"
            )
        return data


def _false_is_none(value: object) -> object:
    return None if value is False else value


def _key_order(value: object) -> Any:
    if not isinstance(value, list | tuple) and canonical(value) not in ("sorted", "emitted", None):
        raise ValueError("give the order used in training: sorted, emitted or a list of keys")
    return canonical(value)


class Wrapper(Spec):
    name: ImportPath
    kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def expand(cls, data: object) -> Any:
        return with_inline_kwargs(data, ["name"]) if isinstance(data, Mapping) else {"name": data}


def _env_id(name: str, info: ValidationInfo) -> str:
    return anchored(name, info) if is_import_path(name) else name.strip()


def _any_number(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class EnvSpec(Spec):
    """A subclass is a kind of environment, which may add keys of its own."""

    TAKES: ClassVar[tuple[str, ...]] = ()
    """Of the keys that only some kinds can honour."""

    id: Annotated[str, AfterValidator(_env_id)]
    wrappers: Annotated[tuple[Wrapper, ...], BeforeValidator(_any_number)] = ()
    kwargs: dict[str, Any] = Field(default_factory=dict)
    instruction: Sentence | None = None
    """What the victim is told to do. It gets this text under the observation key `instruction`."""
    max_steps: Count | None = None
    action_repeat: Count = 1
    step_timeout: Annotated[Positive, Field(le=1e6)] = 600.0
    deterministic: StrictBool = False
    """Whether the task has one start and no chance in it, so that every seed is one episode."""
    success: SuccessRule = SuccessRule()
    pixels: Annotated[Pixels | None, BeforeValidator(_false_is_none)] = None
    state: StrictBool | None = None
    flatten: Annotated[
        Literal["sorted", "emitted"] | Annotated[tuple[str, ...], Listed] | None,
        BeforeValidator(_key_order),
    ] = None
    frame_stack: FrameStack | None = None
    action_masks: StrictBool | None = None
    """Whether the victim is given the environment's `action_masks()`. Unset, a format may say."""

    @classmethod
    def expand(cls, data: object) -> Any:
        return {"id": data} if isinstance(data, str) else data

    @property
    def suite(self) -> str:
        prefix = self.id.partition("/")[0]
        return prefix if prefix in ENVIRONMENTS else "gymnasium"

    @property
    def task(self) -> str:
        return self.id.partition("/")[2]

    @property
    def fixed_steps(self) -> int | None:
        """The length of every episode, in a suite whose episodes never end early."""
        return self.max_steps if self.suite in ("dmc", "metaworld") else None

    @property
    def task_wrappers(self) -> tuple[Wrapper, ...]:
        """Those that are or may be part of the task: all but the policy's own view of it."""
        return tuple(each for each in self.wrappers if role_of(each.name) is not Role.VIEW)

    @property
    def observes_state(self) -> bool:
        return self.pixels is None if self.state is None else self.state

    def for_candidate(self, released: Path, candidate: Path) -> tuple[Self, str]:
        """With any settings that belong to the weights, and a note on where they came from."""
        return self, ""

    def open(self) -> Simulator:
        raise NotImplementedError

    @model_validator(mode="after")
    def _something_to_observe(self) -> Self:
        for key, whose in _OPTIONAL.items():
            if getattr(self, key) and key not in self.TAKES:
                raise KeyFault(key, whose)
        if self.action_masks and self.flatten:
            raise KeyFault("action_masks", _OPTIONAL["action_masks"])
        if not self.observes_state and not self.pixels:
            raise KeyFault("state", "with neither state nor pixels the victim would see nothing")
        return self


class EnvOverrides(EnvSpec):
    """For a format whose checkpoint describes its environment: only what should differ."""

    id: Annotated[str, AfterValidator(_env_id)] = ""

    @model_validator(mode="after")
    def _something_to_observe(self) -> Self:
        return self  # checked once the checkpoint has filled in the rest

    def over(self, trained: dict[str, Any]) -> EnvSpec:
        given = self.model_dump(exclude_unset=True)
        merged = trained | given
        if given.get("pixels") is not None:
            merged["pixels"] = (trained.get("pixels") or {}) | given["pixels"]
        if "max_steps" in trained and "max_steps" not in given:  # the same simulated time
            steps = trained["max_steps"] * trained["action_repeat"]
            merged["max_steps"] = max(1, steps // merged["action_repeat"])
        return env_from(merged)


ENVIRONMENTS = Registry[type[EnvSpec]]("environment")
"""By what an id has before any slash. Gymnasium takes every other id."""


def of_its_kind(data: object, info: ValidationInfo) -> EnvSpec:
    if isinstance(data, EnvSpec):
        return data
    keys = with_canonical_keys(data, ["id"]) if isinstance(data, Mapping) else {"id": data}
    kind = ENVIRONMENTS.get(str(keys.get("id")).strip().partition("/")[0])
    return (kind or ENVIRONMENTS["gymnasium"]).model_validate(data, context=info.context)


AnyEnv = Annotated[SerializeAsAny[EnvSpec], BeforeValidator(of_its_kind)]


def env_from(written: Mapping[str, object]) -> EnvSpec:
    return Document(written).validate(RootModel[AnyEnv], written).root
