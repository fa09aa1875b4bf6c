"""Keys that several formats share, and what becomes of their files under a candidate."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    PrivateAttr,
    SerializeAsAny,
    StrictBool,
    model_validator,
)

from robustgate.config.base import (
    FilePath,
    KeyFault,
    Listed,
    Number,
    Positive,
    Spec,
    is_on_hub,
    one_of,
    parse_number,
)
from robustgate.core.registry import canonical
from robustgate.envs.settings import EnvOverrides, EnvSpec
from robustgate.formats.base import VictimSpec
from robustgate.formats.candidates import counterpart, is_copy, own_config

_Output = Annotated[str, one_of("output", ("policy", "q_values"))]


def require_trust(trust: bool, why: str) -> None:
    if not trust:
        raise KeyFault("trust", f"{why}. If you trust its source, add `trust: true`")


def _action_range(value: object) -> object:
    if value is None or canonical(value) == "env":
        return canonical(value)
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("expected the range of the network's output, such as [-1, 1], or `env`")
    low, high = map(parse_number, value)
    if low >= high:
        raise ValueError("the low end comes first")
    return low, high


Clip = StrictBool | Positive | None
"""To the action space, not at all, or to plus or minus a number."""


class ModuleSpec(VictimSpec):
    """The conventions of a plain module. One that is None is derived, or asked for."""

    output: _Output = "policy"
    action_range: Annotated[
        tuple[float, float] | Literal["env"] | None, BeforeValidator(_action_range)
    ] = None
    clip_actions: Clip = None
    first_action: Literal[0, "start"] | None = None
    pixel_range: Literal[1, 255] | None = None


class WithConfig(VictimSpec):
    USUAL_CONFIG: ClassVar[str]

    checkpoint: FilePath

    def _own_config(self) -> Path | None:
        return self.files().get("config")

    def with_checkpoint(self, candidate: Path) -> Self:
        """A config belongs to one training run, so a candidate's own comes first."""
        spec, config = super().with_checkpoint(candidate), self._own_config()
        if config is None or candidate == self.checkpoint:
            return spec
        own = own_config(config, self.checkpoint, candidate, self.USUAL_CONFIG)
        spec = spec.model_copy(update={"config": own})
        if own != config or is_copy(candidate, self.checkpoint):
            return spec
        return spec.noting(
            f"The candidate has no config of its own, and is built with the {config.name} of the "
            "checkpoint that it replaces."
        )


def completed_env(env: EnvSpec, trained: dict[str, object]) -> EnvSpec:
    return env.over(trained) if isinstance(env, EnvOverrides) else env


class WithoutConfig(VictimSpec):
    """The trainer's own settings are assumed for all of `env` but the task."""

    checkpoint: FilePath
    env: SerializeAsAny[EnvOverrides]

    @model_validator(mode="after")
    def _names_its_task(self) -> Self:
        if not self.env.id:
            raise KeyFault("env", "needs an `id`, which the checkpoint does not record")
        return self


class Statistics(Spec):
    mean: Annotated[tuple[Number, ...], Listed]
    std: Annotated[tuple[Positive, ...], Listed]
    clip: Positive = 10.0


def _statistics(value: object) -> object:
    is_plain = value is None or value is False or isinstance(value, str | Path)
    return value if is_plain else Statistics.model_validate(value)


class NormalizedSpec(VictimSpec):
    checkpoint: FilePath
    normalize: Annotated[
        Statistics | Literal[False] | FilePath | None, BeforeValidator(_statistics)
    ] = None
    _needs_statistics: bool = PrivateAttr(False)

    @property
    def needs_statistics(self) -> bool:
        """Whether this is a candidate for a checkpoint that had some."""
        return self._needs_statistics

    def with_checkpoint(self, candidate: Path) -> Self:
        """Statistics belong to one checkpoint, so a candidate brings its own."""
        spec, given, own = super().with_checkpoint(candidate), self.normalize, None
        if not given or candidate == self.checkpoint:
            return spec
        if isinstance(given, Path):
            own = counterpart(given, self.checkpoint, candidate)
            own = own if own.is_file() or is_on_hub(own) else None
        if own is None and is_copy(candidate, self.checkpoint):
            return spec
        if own and own == given:
            return spec.noting(f"The candidate shares {own.name} with the checkpoint it replaces.")
        spec = spec.model_copy(update={"normalize": own})
        spec._needs_statistics = True
        return spec


class NetworkFileSpec(NormalizedSpec, ModuleSpec):
    """A file that holds a whole network, whose conventions nobody wrote down."""

    output_name: str | int | None = None
    input_keys: Annotated[tuple[str, ...], Listed] | None = None
    trust: StrictBool = False


class Sb3Keys(VictimSpec):
    """A Stable-Baselines3 zip, with the statistics and the RL Zoo config of its run."""

    checkpoint: FilePath
    vecnormalize: Literal[False] | FilePath | None = None
    config: Literal[False] | FilePath | None = None
    _replaced: "Sb3Keys | None" = PrivateAttr(None)

    @model_validator(mode="after")
    def _order_is_declared(self) -> Self:
        if (
            self.env.suite == "dmc"
            and self.env.observes_state
            and "flatten" not in self.env.model_fields_set
        ):
            raise KeyFault(
                "env",
                "an MLP policy takes one vector, so set `flatten:` to the key order used in "
                "training: sorted (Gymnasium's wrappers), emitted (dm_control's), a list, or "
                "null for a policy that takes the dict",
            )
        return self

    @property
    def replaced(self) -> "Sb3Keys | None":
        """For a candidate, the victim as its YAML has it."""
        return self._replaced

    def with_checkpoint(self, candidate: Path) -> Self:
        """Statistics belong to one checkpoint, so loading must find the candidate's own."""
        spec = super().with_checkpoint(candidate)
        if candidate != self.checkpoint:
            config = False if self.config is False else None
            spec = spec.model_copy(update={"vecnormalize": None, "config": config})
            spec._replaced = self._replaced or self
        return spec
