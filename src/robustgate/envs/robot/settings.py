"""The keys of `env: {id: robot}`, and the deploy config that a candidate policy ships with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from robustgate.config.base import FilePath, KeyFault, NonNegative, Positive
from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.description import Description, FallRule
from robustgate.envs.robot.layouts import (
    Deploy,
    configs_among,
    policy_named_in,
    read_deploy,
    require_same_unused,
)
from robustgate.envs.robot.layouts.configs import Config
from robustgate.envs.settings import EnvSpec

if TYPE_CHECKING:
    from robustgate.envs.robot.scene import Scene
    from robustgate.envs.simulator import Simulator

_INSTEAD = {
    "kwargs": "write a robot's settings directly under `env`",
    "flatten": "a robot's terms are joined in the order of `observations`",
    "frame_stack": "give a robot's terms a `history`",
    "action_repeat": "set a robot's `control_dt`",
}
_NEEDED = {
    "control_dt": "The seconds between two decisions.",
    "action_scale": "The radians by which an action of 1 moves a joint's target.",
    "observations": "The terms of the policy's input, in order.",
    "command": "The forward speed, sideways speed and turn to ask for, such as [0.5, 0, 0].",
}


def missing_from(facts: Description) -> list[str]:
    """Return the keys that a robot needs and these facts lack. A tracker needs no command."""
    needed = [key for key in _NEEDED if key != "command" or not facts.motion]
    return [key for key in needed if getattr(facts, key) is None]


class RobotEnv(Description, EnvSpec):
    scene: FilePath
    deploy: FilePath | None = None
    seconds: Annotated[Positive, Field(le=1000)] | None = None
    start_noise: Annotated[NonNegative, Field(le=10)] | None = None
    """Times the usual variation of the start. By default 1, or 0 if `deterministic`."""
    fall: FallRule | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.id != "robot":
            raise KeyFault("id", "write `id: robot`, and name its MJCF file under `scene`")
        for key, instead in _INSTEAD.items():
            if getattr(self, key) != type(self).model_fields[key].get_default(
                call_default_factory=True
            ):
                raise KeyFault(key, instead)
        if self.seconds and self.max_steps:
            raise KeyFault("max_steps", "says the same as `seconds`; give one of them")
        if not self.deploy and (missing := missing_from(self)):
            keys = ", ".join(f"`{each}`" for each in missing)
            raise KeyFault(missing[0], f"with no config under `deploy`, a robot needs {keys}")
        return self

    @property
    def _written(self) -> dict[str, Any]:
        return {x: each for x, each in self if x in Description.model_fields and each is not None}

    def found(self, scene: Scene | None = None) -> Deploy:
        """The deploy config's facts, under those that are written here. Some may be missing."""
        if self.deploy is None:
            deploy = Deploy(Description(**self._written))
        else:
            deploy = read_deploy(self.deploy, self._written, scene or self._loaded_scene())
        usual = {key: _NEEDED[key] for key in missing_from(deploy.facts)}
        return replace(deploy, missing=usual | dict(deploy.missing))

    def described(self, scene: Scene | None = None) -> Deploy:
        """The same, and an error if any is missing."""
        deploy = self.found(scene)
        if deploy.missing:
            lines = "".join(f"\n  set `env.{key}`: {why}" for key, why in deploy.missing.items())
            config = shown(self.deploy) if self.deploy else "env"
            raise GateError(f"{config} does not say all that the robot needs:{lines}")
        return deploy

    def _loaded_scene(self) -> Scene:
        if find_spec("mujoco") is None:
            raise GateError("a robot needs mujoco. Install robustgate with its [mujoco] extra.")
        from robustgate.envs.robot.scene import load_scene

        return load_scene(self.scene)

    def for_candidate(self, released: Path, candidate: Path) -> tuple[Self, str]:
        """Gains and scales belong to the weights, and the command to the task."""
        own = _own_config(self.deploy, released, candidate)
        if self.deploy is None:
            if own is None:
                return self, ""
            return self, f"the candidate's {shown(own)} was not used, since `env` has no `deploy`."
        if own is None:
            return self, f"the candidate has no deploy config, so it runs with {self.deploy.name}."
        scene = self._loaded_scene()
        old, new = (read_deploy(each, self._written, scene) for each in (self.deploy, own))
        if _contents(old) == _contents(new):
            return self, ""
        _require_no_hidden_change(self.deploy, own, self._written, scene)
        env = self.model_copy(update={"deploy": own, "command": old.facts.command})
        return env, f"the candidate runs with the gains and scales of its own {shown(own)}."

    def open(self) -> Simulator:
        scene = self._loaded_scene()
        from robustgate.envs.robot.simulator import Robot

        noise = float(not self.deterministic) if self.start_noise is None else self.start_noise
        deploy, fall = self.described(scene), self.fall or FallRule()
        return Robot(deploy, scene, fall, noise, self.seconds, self.max_steps)


_NEARBY = ("", "params", "config", "configs")


def _contents(deploy: Deploy) -> list[bytes]:
    motion = [deploy.facts.motion.file] if deploy.facts.motion else []
    return [path.read_bytes() for path in (*deploy.files, *motion) if path.is_file()]


def _configs_near(policy: Path) -> dict[Path, Config]:
    folders = [above / each for above in policy.parents[:2] for each in _NEARBY]
    return configs_among(x.resolve() for folder in folders for x in sorted(folder.glob("*.y*ml")))


def _names(config: Config, policy: Path) -> bool:
    return PurePosixPath(policy_named_in(config)).name == policy.name


def _own_config(deploy: Path | None, released: Path, candidate: Path) -> Path | None:
    """One that names it, or lies where the released one does, or is the only one near it."""
    if deploy and deploy.suffix.lower() == ".onnx":
        return next(iter(configs_among([candidate])), None)
    places = [os.path.relpath(deploy, released.parent), deploy.name] if deploy else []
    usual = [path.resolve() for x in places if (path := candidate.parent / x).is_file()][:1]
    # The released policy's neighbours are no more the candidate's than its own.
    old, near = _configs_near(released), _configs_near(candidate)
    named = [x for x, each in near.items() if _names(each, candidate)]
    if released.name == candidate.name:
        named = [x for x in named if x not in old]
    if usual and (usual[0] in named or not named):
        return usual[0]
    found = named or [x for x in near if x not in old]
    if len(found) > 1:
        raise GateError(
            f"the candidate has several deploy configs ({', '.join(map(shown, found))}). Keep one, "
            "or have one name it as its `policy_path`."
        )
    return found[0] if found else None


def _on_its_own(config: Path, written: Mapping[str, object], scene: Scene) -> Deploy:
    """Read it with as few of the victim file's keys as it can be read with."""
    for keys in ((), ("observations",), ("observations", "joints", "motion")):
        with suppress(GateError):
            return read_deploy(config, {x: written[x] for x in keys if x in written}, scene)
    return read_deploy(config, written, scene)


def _require_no_hidden_change(
    deploy: Path, own: Path, written: Mapping[str, object], scene: Scene
) -> None:
    """A key of the victim file would hide a change, and so would one that is not modelled."""
    old, new = (_on_its_own(each, written, scene) for each in (deploy, own))
    require_same_unused(new.unused, old.unused, f"the candidate's {shown(own)} and {shown(deploy)}")
    for key in written:
        is_task = key in ("command", "command_ranges", "motion")
        if not is_task and getattr(old.facts, key) != getattr(new.facts, key):
            raise GateError(
                f"the candidate's {shown(own)} changes `{key}`, and the victim file's `env.{key}` "
                "would hide that. Remove the key, or give the candidate a victim file of its own."
            )
