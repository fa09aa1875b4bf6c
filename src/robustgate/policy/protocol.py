"""What the gate asks of a controller.

A victim is pure, batched and differentiable. `observe` turns an observation and the previous
state into a *belief*: whatever the victim's other methods need, as tensors with the batch on
their first axis, alone or in tuples, dicts or dataclasses. An attack calls `observe` many times
on one state; only the rollout calls `advance`, once a step.

Only `Victim` is required. Each further protocol that a victim meets opens more objectives, and
`Capabilities` lists all that a victim can declare about its step.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor
from torch.distributions import Distribution

from robustgate.core.noise import Noise

Observation = Tensor | Mapping[str, Any]
"""Float32, in the sensor's own units and axis order. Pixels are in [0, 1], and text is strings."""


@dataclass(frozen=True)
class Decision:
    """The action sent to the environment, and what an attack can take gradients of."""

    action: Tensor
    logits: Tensor | None = None
    """For discrete actions: one score an action, higher for the preferred."""
    mean: Tensor | None = None
    """For continuous actions: the action before any clipping. Defaults to `action`."""


@runtime_checkable
class Victim(Protocol):
    def observe(self, observation: Observation, state: Any, noise: Noise) -> Any:
        """The belief. Draw any random numbers from `noise`."""

    def act(self, belief: Any, noise: Noise) -> Decision: ...


@runtime_checkable
class Recurrent(Protocol):
    def initial_state(self, batch: int) -> Any: ...

    def advance(self, belief: Any, action: Tensor) -> Any:
        """The state for the next step, once `action` has been taken."""


@runtime_checkable
class ActsInChunks(Protocol):
    """A recurrent victim that reads an observation, plans several actions and plays them out."""

    def reads_observation(self, state: Any) -> Tensor:
        """Return one bool an episode: whether `observe` will use the observation in this state."""


@runtime_checkable
class HasPlan(Protocol):
    def plan_actions(self, belief: Any, noise: Noise) -> Decision:
        """Return all that this reading decides: a decision with a step axis after the batch."""


@runtime_checkable
class PredictsChunks(Protocol):
    def predict_action_chunk(self, belief: Any, noise: Noise) -> Tensor:
        """Return (batch, step, action) from this step on, with the tail that is not played.

        The first action is that of `act`. Under temporal ensembling, each action is the average
        of all the plans so far.
        """


@runtime_checkable
class Remote(Protocol):
    """A victim whose episodes live elsewhere. Its own `observe` is only for trial observations."""

    @property
    def max_batch(self) -> int:
        """The most episodes that it can hold at once."""

    def open_episodes(self, count: int) -> Any:
        """Return the victim for real episodes. Its `keep(state)` ends those not in that state."""

    def refuse_queries(self, what: str) -> str | None:
        """Return why `what` cannot try other observations within an episode, if it cannot."""

    def require_unchanged(self) -> None:
        """Raise if the line to it has ever failed, or another policy now answers."""


@runtime_checkable
class HasValue(Protocol):
    def value(self, belief: Any) -> Tensor:
        """One value an episode."""


@runtime_checkable
class HasCritic(Protocol):
    def q(self, belief: Any, action: Tensor) -> Tensor:
        """The value of a continuous action, given in the environment's units."""


@runtime_checkable
class HasActionValues(Protocol):
    def q_values(self, belief: Any) -> Tensor:
        """The value of every discrete action."""


@runtime_checkable
class WorldModel(Protocol):
    def latent(self, belief: Any) -> Tensor:
        """The vector in which distances between beliefs are measured."""

    def predict(self, belief: Any, action: Tensor, noise: Noise) -> Any:
        """The belief one imagined step later, with no observation."""


@runtime_checkable
class HasPrior(Protocol):
    def posterior(self, belief: Any) -> Distribution: ...

    def prior(self, belief: Any) -> Distribution:
        """What the dynamics expected before the observation came."""


@runtime_checkable
class HasReward(Protocol):
    discount: float

    def reward(self, belief: Any) -> Tensor:
        """The reward for the step that led to this belief."""


@runtime_checkable
class ScoresPlans(Protocol):
    """A world model that values a planner's candidates itself, in place of being rolled out."""

    def score_plans(self, belief: Any, plans: Tensor, noise: Noise) -> Tensor:
        """Return (episode, plan) scores for (episode, plan, step, action) actions in [-1, 1]."""


@dataclass(frozen=True)
class Capabilities:
    """What a victim declares about its step, by the methods and attributes that it has."""

    has_policy: bool
    is_recurrent: bool
    declares_reading: bool
    declares_plan: bool
    declares_chunk: bool
    has_history: bool
    """Whether a reading also enters a later plan, as in Diffusion Policy."""
    has_gradients: bool
    is_seedable: bool
    """Whether all its random numbers come from `noise`, so that its episodes repeat."""
    is_remote: bool
    blank_frame: Tensor | None
    """The row that it reads as zeros, if it normalises single frames."""
    ignores_start: bool
    """Whether its discrete choices are sent as they are, without the action space's `start`."""

    @classmethod
    def of(cls, victim: object) -> Self:
        return cls(
            has_policy=hasattr(victim, "act"),
            is_recurrent=isinstance(victim, Recurrent),
            declares_reading=isinstance(victim, ActsInChunks),
            declares_plan=isinstance(victim, HasPlan),
            declares_chunk=isinstance(victim, PredictsChunks),
            has_history=getattr(victim, "has_history", False),
            has_gradients=getattr(victim, "has_gradients", True),
            is_seedable=getattr(victim, "is_seedable", True),
            is_remote=isinstance(victim, Remote),
            blank_frame=getattr(victim, "blank_frame", None),
            ignores_start=getattr(victim, "ignores_start", False),
        )
