"""The keys of each format that robustgate rebuilds or reads itself.

A format's loader imports torch, so it is imported only when a checkpoint is read.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, SerializeAsAny, StrictBool, model_validator

from robustgate.config.base import Count, FilePath, Listed, Number, Positive, Share
from robustgate.core.errors import GateError, shown
from robustgate.core.registry import canonical
from robustgate.envs.settings import EnvOverrides
from robustgate.formats.base import Recognised, SavedFile, VictimSpec
from robustgate.formats.candidates import is_copy
from robustgate.formats.files import fetched_beside
from robustgate.formats.keys import (
    Clip,
    NetworkFileSpec,
    NormalizedSpec,
    Sb3Keys,
    WithConfig,
    WithoutConfig,
    completed_env,
    require_trust,
)
from robustgate.formats.rsl_rl_config import RSL_RL_CONFIG, Config, config_beside
from robustgate.formats.variants import refuse_variants

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment

# An exporter that was given no names numbers its tensors.
_Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]

_ARCHIVES = {
    "torch_export": (
        "a torch.export program",
        ("archive_format", "serialized_exported_program.json"),
    ),
    "torchscript": ("a TorchScript module", ("constants.pkl",)),
}
_RSL_RL_CLASSES = r"(.*[.:])?((ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model)"
_TDMPC2_STEPS = {"dmc": 500, "metaworld": 100}
_TDMPC2_PLANNER = dict(name="mppi", horizon=3, samples=512, elites=64, std=2.0, policy_samples=24)


def _refuse_other_dreamers(checkpoint: Path) -> None:
    from robustgate.formats.dreamerv3.run import recognise

    refuse_variants(checkpoint)
    if found := recognise(checkpoint):
        raise GateError(f"{shown(checkpoint)} is {found.description}. Set `format: dreamerv3`.")


class CleanRlSpec(NormalizedSpec):
    TAKES_TEXT: ClassVar[bool] = False
    WEIGHT_NAMES: ClassVar[str | None] = (
        r"\b(fc_mu|fc_mean|actor_mean\.0|network\.4|actor\.4)\.weight"
    )

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        from robustgate.formats.cleanrl import read_saved

        found = super().recognise(name, file)
        return found and replace(found, env_id=read_saved(file.path).env_id)

    def complete(self) -> VictimSpec:
        from robustgate.formats.cleanrl import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.cleanrl import load

        return load(self, environment)


class DreamerV3Spec(WithConfig):
    TAKES_TEXT: ClassVar[bool] = False
    USUAL_CONFIG = "config.yaml"

    config: FilePath | None = None
    env: SerializeAsAny[EnvOverrides] = EnvOverrides()

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        from robustgate.formats.dreamerv3.run import recognise

        return recognise(file.path)

    def with_checkpoint(self, candidate: Path) -> Self:
        """A save's own config lies some folders above it, wherever this one's is kept."""
        from robustgate.formats.dreamerv3.run import config_for

        if (
            self.config
            and candidate != self.checkpoint
            and (own := config_for(candidate)).is_file()
        ):
            return VictimSpec.with_checkpoint(self, candidate).model_copy(update={"config": own})
        return super().with_checkpoint(candidate)

    def complete(self) -> VictimSpec:
        from robustgate.formats.dreamerv3.run import complete

        refuse_variants(self.checkpoint)
        return complete(self, self.config)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.dreamerv3.agent import load

        assert self.config is not None
        return load(self.checkpoint, self.config, environment)


class DreamerV3TorchSpec(WithoutConfig):
    TAKES_TEXT: ClassVar[bool] = False
    WEIGHT_NAMES: ClassVar[str | None] = r"\b_wm\.dynamics\."

    classes: Count = 32
    discount: Share = 0.997

    def complete(self) -> VictimSpec:
        from robustgate.formats.dreamerv3_torch import complete

        _refuse_other_dreamers(self.checkpoint)
        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.dreamerv3_torch import load

        return load(self.checkpoint, environment, self.classes, self.discount)


class ExportedSpec(NetworkFileSpec):
    TAKES_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _is_trusted(self) -> Self:
        require_trust(self.trust or self.format == "onnx", f"a {self.format} file holds code")
        return self

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        description, endings = _ARCHIVES.get(name, ("", ()))
        if any(member.endswith(endings) for member in file.members):
            return Recognised(name, description, file.path, needs_trust=True)
        return None

    def complete(self) -> VictimSpec:
        from robustgate.formats.exported.torch_files import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.exported.torch_files import load

        return load(self, environment)


class OnnxSpec(ExportedSpec):
    data_file: FilePath | None = None
    state: dict[_Name, _Name] | None = None

    def with_checkpoint(self, candidate: Path) -> Self:
        """Two graphs of one architecture can be the same bytes, with all that differs in here."""
        spec = super().with_checkpoint(candidate)
        return spec if candidate == self.checkpoint else spec.model_copy(update={"data_file": None})

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        found = Recognised(name, "an ONNX graph", file.path)
        return found if file.path.suffix.lower() == ".onnx" else None

    def complete(self) -> VictimSpec:
        from robustgate.formats.exported.onnx_file import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.exported.onnx_file import load

        return load(self, environment, self.state)


class R2DreamerSpec(WithConfig):
    TAKES_TEXT: ClassVar[bool] = False
    # DreamerV3, R2-Dreamer, InfoNCE and DreamerPro come from this one trainer.
    WEIGHT_NAMES: ClassVar[str | None] = r"\brssm\._deter_net\."
    USUAL_CONFIG = ".hydra/config.yaml"

    config: FilePath | None = None
    env: SerializeAsAny[EnvOverrides] = EnvOverrides()

    def complete(self) -> VictimSpec:
        from robustgate.formats.r2dreamer import complete

        _refuse_other_dreamers(self.checkpoint)
        return complete(self, self.config)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.r2dreamer import load

        assert self.config is not None
        return load(self.checkpoint, self.config, environment)


class RslRlSpec(WithConfig):
    TAKES_TEXT: ClassVar[bool] = False
    WEIGHT_NAMES: ClassVar[str | None] = r"\b(model|actor|student)_state_dict\b"
    USUAL_CONFIG = RSL_RL_CONFIG

    config: Literal[False] | FilePath | None = None
    activation: Annotated[str | None, AfterValidator(canonical)] = None
    clip_actions: Clip = None

    def _own_config(self) -> Path | None:
        """One that was only found counts too: without it, a candidate would take the defaults."""
        usual = self.checkpoint.parent / self.USUAL_CONFIG
        return usual if self.config is None and usual.is_file() else super()._own_config()

    def load(self, environment: Environment) -> object:
        from robustgate.formats.rsl_rl import load

        config = Config(self.config)
        return load(self.checkpoint, config, environment, self.activation, self.clip_actions)

    def complete(self) -> VictimSpec:
        from robustgate.formats.rsl_rl import read_weights

        path = config_beside(self.checkpoint) if self.config is None else self.config
        config, part = Config(path), read_weights(self.checkpoint)[1]
        if path and not config.is_rsl_rls:
            raise GateError(
                f"{config.name} is not rsl_rl's. Name that under `config`, or set `config: false`."
            )
        notes, kind = [], config.of(part, "class_name")
        if not (self.activation or config.of(part, "activation")):
            notes.append(
                f"No {RSL_RL_CONFIG} gives the activation, so it is rsl_rl's default, elu."
            )
        if self.clip_actions is None and not path:
            notes.append(
                "Actions are not clipped, as in rsl_rl. Set `clip_actions` if training did."
            )
        if kind and not re.fullmatch(_RSL_RL_CLASSES, str(kind)):
            notes.append(
                f"The run's class {kind} is not rsl_rl's own, and is taken to act as those do."
            )
        return self.model_copy(update={"config": path}).noting(*notes)


class Sb3Spec(Sb3Keys):
    TAKES_TEXT: ClassVar[bool] = False

    @classmethod
    def recognise(cls, name: str, file: SavedFile) -> Recognised | None:
        from robustgate.formats.sb3.loader import recognise

        is_ours = "policy.pth" in file.members or file.path.suffix.lower() == ".zip"
        return recognise(file.path) if is_ours else None

    def complete(self) -> VictimSpec:
        from robustgate.formats.sb3.loader import complete

        return complete(self)

    def load(self, environment: Environment) -> object:
        from robustgate.formats.sb3.loader import load

        return load(self, environment)


class StableWorldModelSpec(WithConfig):
    TAKES_TEXT: ClassVar[bool] = False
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

        from robustgate.formats.stable_worldmodel import GoalJepa, Jepa, read_model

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


class TdMpc2Spec(WithoutConfig):
    TAKES_TEXT: ClassVar[bool] = False
    WEIGHT_NAMES: ClassVar[str | None] = r"(^| )_Qs\."

    discount: Share | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        """Keys under `planner` override TD-MPC2's own MPPI."""
        given = data.get("planner") or {}
        given = {"name": given} if isinstance(given, str) else given
        if isinstance(given, Mapping) and canonical(given.get("name", "mppi")) == "mppi":
            return {**data, "planner": {**_TDMPC2_PLANNER, **given}}
        return data

    def load(self, environment: Environment) -> object:
        from robustgate.formats.tdmpc2 import load

        return load(self.checkpoint, self.env, environment, self._discount())

    def complete(self) -> VictimSpec:
        """Fill in TD-MPC2's own wrappers and planner, which its checkpoints do not record."""
        from robustgate.formats.tdmpc2 import read_weights

        refuse_variants(self.checkpoint)
        weights, suite = read_weights(self.checkpoint), self.env.suite
        trained: dict[str, Any] = {}
        if suite in _TDMPC2_STEPS:
            trained = {"action_repeat": 2, "max_steps": _TDMPC2_STEPS[suite], "flatten": "emitted"}
            if weights.under("_encoder.rgb."):
                stack = {"frames": 3, "padding": "repeat"}
                trained |= {"flatten": None, "pixels": {"size": 64}, "frame_stack": stack}
        outputs = max(
            (name for name in weights.under("_pi.") if name.endswith("bias")), default=None
        )
        actions = weights.shape(outputs)[0] // 2 if outputs else 0
        chosen = self.planner
        if chosen and chosen.name == "mppi" and "iterations" not in chosen.model_fields_set:
            chosen = chosen.model_copy(update={"iterations": 8 if actions >= 20 else 6})
        env, notes = completed_env(self.env, trained), []
        if env.success.min_return is None and "when" not in env.success.model_fields_set:
            env = env.model_copy(
                update={"success": env.success.model_copy(update={"when": "last"})}
            )
            if suite != "dmc":
                notes.append("Success is judged at an episode's last step, as TD-MPC2 does.")
        # Settled here, so that a requirement's own `max_steps` leaves the controller as it ships.
        discount = self.discount if suite in _TDMPC2_STEPS else self._discount()
        update = {"env": env, "planner": chosen, "discount": discount}
        return self.model_copy(update=update).noting(*notes)

    def _discount(self) -> float:
        """From the length of training's episodes, as the original derives it."""
        decisions = _TDMPC2_STEPS.get(self.env.suite) or self.env.max_steps
        if not (self.discount or decisions):
            raise GateError("give the `discount:` of training, or env.max_steps to derive it from")
        return self.discount or min(max(1 - 5 / (decisions or 1), 0.95), 0.995)
