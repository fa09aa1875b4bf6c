"""The keys of `env: {id: robot}`."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from robustgate.config.base import FilePath, KeyFault, NonNegative, Positive
from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.candidate import own_config, require_not_overridden
from robustgate.envs.robot.deploy import Deploy, read_deploy
from robustgate.envs.robot.description import Description, FallRule
from robustgate.envs.settings import EnvSpec

if TYPE_CHECKING:
    from robustgate.envs.simulator import Simulator

_NEEDED = ("control_dt", "action_scale", "observations", "command")
_INSTEAD = {
    "kwargs": "write a robot's settings directly under `env`",
    "flatten": "a robot's terms are joined in the order of `observations`",
    "frame_stack": "give a robot's terms a `history`",
    "action_repeat": "set a robot's `control_dt`",
}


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
        if not self.deploy and (missing := [x for x in _NEEDED if getattr(self, x) is None]):
            keys = ", ".join(f"`{each}`" for each in missing)
            raise KeyFault(missing[0], f"with no config under `deploy`, a robot needs {keys}")
        return self

    @property
    def _written(self) -> dict[str, Any]:
        return {x: each for x, each in self if x in Description.model_fields and each is not None}

    def described(self) -> Deploy:
        """The deploy config's facts, under those that are written here."""
        if self.deploy is None:
            return Deploy(Description(**self._written))
        deploy = read_deploy(self.deploy, self._written)
        for key in _NEEDED:
            if getattr(deploy.facts, key) is None:
                raise GateError(f"the deploy config does not say, so set `env.{key}`")
        return deploy

    def for_candidate(self, released: Path, candidate: Path) -> tuple[Self, str]:
        """Gains and scales belong to the weights, and the command to the task."""
        own = own_config(self.deploy, released, candidate)
        if self.deploy is None:
            unused = (
                f"the candidate's {own and shown(own)} was not used, since `env` has no `deploy`."
            )
            return self, unused * bool(own)
        if own is None:
            return self, f"the candidate has no deploy config, so it runs with {self.deploy.name}."
        if own.read_bytes() == self.deploy.read_bytes():
            return self, ""
        require_not_overridden(self.deploy, own, self._written)
        env = self.model_copy(update={"deploy": own, "command": self.described().facts.command})
        return env, f"the candidate runs with the gains and scales of its own {shown(own)}."

    def open(self) -> Simulator:
        if find_spec("mujoco") is None:
            raise GateError("a robot needs mujoco. Install robustgate with its [mujoco] extra.")
        from robustgate.envs.robot.simulator import Robot

        return Robot(self)
