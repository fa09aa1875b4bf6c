"""`inference_delay`: each plan arrives later than the observation that it was made from."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np

from robustgate.config.base import one_of
from robustgate.threats.base import THREATS, Context, Hooks
from robustgate.threats.faults.actions import Late

if TYPE_CHECKING:
    from robustgate.core.noise import Noise
    from robustgate.envs.batch import Environment
    from robustgate.policy.controller import Controller, Timestep
    from robustgate.policy.player import Turn

_CLIENTS = ("async", "sync")


class InferenceDelay(Late):
    PHRASE: ClassVar[str] = "with its plans {amount} late"
    IF_UNCHANGED: ClassVar[str] = (
        "changed no action. Its schedule may pick no step at which the victim plans."
    )
    IS_CLIMBED_BY_STEPS: ClassVar[bool] = True

    client: Annotated[str, one_of("client", _CLIENTS)] | None = None
    """`async` acts on while a plan is made, and `sync` waits for it. Unset, both must hold."""

    def alternatives(self, controller: Controller | None = None) -> list[Self]:
        clients = [self.client] if self.client else _CLIENTS
        return [self.model_copy(update={"client": client}) for client in clients]

    @property
    def alternative_name(self) -> str:
        return f"{self.client} client"

    def with_severity_step(self, environment: Environment) -> Self:
        context = Context(0, None, None, environment=environment)  # type: ignore[arg-type]
        with self.trial(context) as batch:
            return self.model_copy(update={"step_ms": round(1000 * self.step_seconds(batch), 9)})

    def reset(self, context: Context, noise: Noise) -> Hooks:
        from robustgate.policy.plans import require_plans_known

        if context.controller.victim is None:
            raise self.refusal(context, "it needs a victim's plans. For actions, use `latency`.")
        with self.trial(context) as batch:
            steps = math.ceil(round(context.budget / 1000 / self.step_seconds(batch), 6))
            if self.client != "sync":
                require_plans_known(context.controller, noise.tensor(batch.observe()))
        if self.client:
            is_sync = [self.client == "sync"] * len(noise)
        else:  # a search tries both clients, and each is then judged alone
            is_sync = (noise.on_host().fork("client").uniform() < 0.5).tolist()
        rest = self.rest_action(context)
        return _Clients([_Client(steps, blocks, rest) for blocks in is_sync])


@dataclass(frozen=True)
class _Plan:
    actions: np.ndarray
    start: int
    """The step that its first action belongs to."""
    arrival: int


@dataclass
class _Client:
    """The program on the robot of one episode, which asks for plans and plays them."""

    delay: int
    is_sync: bool
    held: np.ndarray | None
    """What it sends while it has no plan to play."""
    plans: list[_Plan] = field(default_factory=list)
    """The one that it plays, if any, and those on their way, oldest first."""

    def is_waiting(self, step: int) -> bool:
        """Whether the victim's clock stands, because the plan's first action is not yet played."""
        return bool(self.plans) and step <= self.plans[-1].start

    def request(self, step: int, actions: np.ndarray, is_late: bool) -> None:
        arrival = step + self.delay * is_late
        if self.is_sync:
            self.plans = [_Plan(actions, arrival, arrival)]
        else:
            self.plans.append(_Plan(actions, step, arrival))

    def action(self, step: int, decided: np.ndarray) -> np.ndarray:
        """The newest plan is played through the victim, which may add noise to its actions."""
        while any(plan.arrival <= step for plan in self.plans[1:]):
            del self.plans[0]
        plan = self.plans[0]
        if plan.arrival <= step:
            last = len(plan.actions) - 1
            is_newest = len(self.plans) == 1
            self.held = decided if is_newest else plan.actions[min(step - plan.start, last)]
        elif self.held is None:
            self.held = decided
        return self.held


class _Clients(Hooks):
    def __init__(self, clients: list[_Client]) -> None:
        self._clients = clients

    def paused(self, step: int, episodes: np.ndarray) -> np.ndarray:
        return np.array([self._clients[episode].is_waiting(step) for episode in episodes])

    def dispatch(
        self, timestep: Timestep, turn: Turn | None, actions: np.ndarray, due: np.ndarray
    ) -> np.ndarray:
        from robustgate.policy.plans import new_plans

        step, clients = timestep.step, [self._clients[episode] for episode in timestep.episodes]
        known = [
            (client.plans[-1].actions, step - client.plans[-1].start) if client.plans else None
            for client in clients
        ]
        plans = new_plans(turn, actions, known)
        for client, plan, is_late in zip(clients, plans, due, strict=True):
            if plan is not None and not client.is_waiting(step):
                client.request(step, plan, is_late)
        pairs = zip(clients, actions.copy(), strict=True)
        return np.array([client.action(step, decided) for client, decided in pairs], actions.dtype)


THREATS.update(inference_delay=InferenceDelay)
