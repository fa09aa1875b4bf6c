"""Format `tdmpc2`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from robustgate.config.base import Share
from robustgate.core.errors import GateError
from robustgate.core.registry import canonical
from robustgate.formats.base import VictimSpec
from robustgate.formats.keys import WithoutConfig, completed_env

if TYPE_CHECKING:
    from robustgate.envs.batch import Environment


_DECISIONS = {"dmc": 500, "metaworld": 100}
_TDMPC2_PLANNER = dict(name="mppi", horizon=3, samples=512, elites=64, std=2.0, policy_samples=24)


class TdMpc2Spec(WithoutConfig):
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
        from robustgate.formats.tdmpc2.loader import load

        return load(self.checkpoint, self.env, environment, self._discount())

    def complete(self) -> VictimSpec:
        """Fill in TD-MPC2's own wrappers and planner, which its checkpoints do not record."""
        from robustgate.formats.tdmpc2.loader import read_weights

        weights, suite = read_weights(self.checkpoint), self.env.suite
        trained: dict[str, Any] = {}
        if suite in _DECISIONS:
            trained = {"action_repeat": 2, "max_steps": _DECISIONS[suite], "flatten": "emitted"}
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
        discount = self.discount if suite in _DECISIONS else self._discount()
        update = {"env": env, "planner": chosen, "discount": discount}
        return self.model_copy(update=update).noting(*notes)

    def _discount(self) -> float:
        """From the length of training's episodes, as the original derives it."""
        decisions = _DECISIONS.get(self.env.suite) or self.env.max_steps
        if not (self.discount or decisions):
            raise GateError("give the `discount:` of training, or env.max_steps to derive it from")
        return self.discount or min(max(1 - 5 / (decisions or 1), 0.95), 0.995)
