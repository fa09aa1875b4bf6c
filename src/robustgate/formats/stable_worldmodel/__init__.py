"""Formats `lewm` and `pldm`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import StrictBool, model_validator

from robustgate.config.base import Count, FilePath, Listed, Number, Positive
from robustgate.core.errors import GateError, shown
from robustgate.formats.base import VictimSpec
from robustgate.formats.candidates import is_copy
from robustgate.formats.files import fetched_beside
from robustgate.formats.keys import WithConfig, require_trust

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


class StableWorldModelSpec(WithConfig):
    USUAL_CONFIG = "config.json"

    config: FilePath | None = None
    trust: StrictBool = False
    action_mean: Annotated[tuple[Number, ...], Listed]
    action_std: Annotated[tuple[Positive, ...], Listed]
    pixel_mean: Annotated[tuple[Number, ...], Listed] = (0.485, 0.456, 0.406)
    pixel_std: Annotated[tuple[Positive, ...], Listed] = (0.229, 0.224, 0.225)
    image_size: Count | None = None
    goal: FilePath | None = None

    @model_validator(mode="after")
    def _is_trusted(self) -> Self:
        require_trust(self.trust, f"a {self.format} checkpoint's config.json names code to run")
        return self

    def with_checkpoint(self, candidate: Path) -> Self:
        spec = super().with_checkpoint(candidate)
        if is_copy(candidate, self.checkpoint):
            return spec
        return spec.noting(
            "The candidate takes `action_mean` and `action_std` from the victim file, which is "
            "right only if it was trained on the same data."
        )

    def complete(self) -> VictimSpec:
        weights = self.checkpoint / "weights.pt" if self.checkpoint.is_dir() else self.checkpoint
        config = self.config or fetched_beside(weights, self.USUAL_CONFIG)
        for path in (weights, config):
            if not path.is_file():
                raise GateError(f"no such file: {shown(path)}")
        return self.model_copy(update={"checkpoint": weights, "config": config})

    def load(self, environment: Environment) -> object:
        from gymnasium import spaces

        from robustgate.formats.stable_worldmodel.loader import GoalJepa, Jepa, read_model

        assert self.config is not None
        model = read_model(self.checkpoint, self.config)
        sensors, size = environment.sensors, spaces.flatdim(environment.actions)
        if len(sensors.parts) > 1 or not sensors.images:
            raise GateError(f"`format: {self.format}` takes one image and nothing else")
        # A model trained with a frame skip takes a block of actions, which here are all the same.
        repeats, trained = self.env.action_repeat, model.action_encoder.input_dim
        lengths = {len(self.action_mean), len(self.action_std)}
        if trained not in (size, size * repeats) or lengths - {1, size}:
            raise GateError(
                f"the model takes {trained} action values a step, and the environment has {size} "
                f"repeated {repeats} times. Check env.action_repeat, action_mean and action_std."
            )
        if self.goal is None and self.planner:
            raise GateError("to plan, this model needs a `goal:` image")
        statistics = self.model_dump(
            include={"action_mean", "action_std", "pixel_mean", "pixel_std"}
        )
        if self.goal is None:
            return Jepa(model, statistics, self.image_size, trained // size)
        victim = GoalJepa(model, statistics, self.image_size, trained // size)
        victim.aim_at(self.goal)
        return victim
