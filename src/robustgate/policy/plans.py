"""Finds out when a victim makes a plan, and which actions a client then has in hand."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.policy.controller import BeliefState, Controller, Memory, Timestep
from robustgate.policy.player import Turn
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import differing_rows, take_rows

_GIVE_THE_CHUNK = (
    "Give the victim `predict_action_chunk(belief, noise)`, which returns (batch, step, action) "
    "from the current step on. Under temporal ensembling, that is the average of all plans so far."
)

Known = tuple[np.ndarray, int] | None
"""An episode's last plan, and the place in it of the current step."""


def new_plans(
    turn: Turn | None, actions: np.ndarray, known: Sequence[Known]
) -> list[np.ndarray | None]:
    """Return the plan that each row made at this step, or None where it plays its last one.

    A victim may read an observation only to keep it as history, so a reading that leaves the plan
    as it was makes no new one. A row whose action is not the victim's has that action as its plan.
    """
    plans: list[np.ndarray | None] = [action[None].copy() for action in actions]
    if turn is None:
        return plans
    controller = turn.controller
    is_victims = (controller.for_environment(turn.decision) == actions).reshape(len(actions), -1)
    reading, declared = np.ones(len(actions), bool), controller.capabilities
    if declared.declares_reading:
        reading = controller.victim.reads_observation(turn.memory.state).cpu().numpy()
    chunks = None
    for place, row in enumerate(turn.awake):
        if not is_victims[row].all():
            continue
        last, plans[row] = known[row], None
        if last and not reading[row]:
            continue
        if last and not (last[1] < controller.plan_length and _same(_rest(*last)[0], actions[row])):
            last = None
        if last and not (declared.declares_chunk or declared.declares_plan):
            continue
        if chunks is None:
            assert turn.perceived is not None
            noise = turn.noise.rows(turn.awake)
            action, rows = take_rows((turn.decision.action, turn.rows), turn.awake)
            chunks = _chunks(controller, turn.perceived, action, rows, noise)
        if not (last and (_same(chunks[place], _rest(*last)) or _same(chunks[place], last[0]))):
            plans[row] = chunks[place]
    return plans


def _rest(plan: np.ndarray, place: int) -> np.ndarray:
    """Return the plan from this place on, filled to its length with its last action."""
    return plan[np.minimum(np.arange(len(plan)) + place, len(plan) - 1)]


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """A chunk may shrink as it is played, so the shorter one decides how much is compared."""
    if np.ndim(first):
        first, second = first[: len(second)], second[: len(first)]
    return np.allclose(first, second, rtol=1e-6, atol=1e-9)


def _chunks(
    controller: Controller, perceived: BeliefState, action: Tensor, rows: Tensor, noise: Noise
) -> np.ndarray:
    """Return (batch, step, action) from this step on, as the environment takes actions."""
    declared, victim = controller.capabilities, controller.victim
    if declared.declares_chunk:
        chunks = victim.predict_action_chunk(perceived.belief, noise.fork("act"))
        shape = controller.actions.shape or ()
        if (
            not isinstance(chunks, Tensor)
            or chunks.ndim < 2
            or len(chunks) != len(rows)
            or not chunks.shape[1]
            or chunks.shape[2:].numel() != np.prod(shape)
        ):
            given = tuple(chunks.shape) if isinstance(chunks, Tensor) else type(chunks).__name__
            raise GateError(
                "`predict_action_chunk` must return a tensor of (batch, step, action), for "
                f"{len(rows)} episodes and actions of shape {shape}, and it gave {given}"
            )
        chunks = chunks.reshape(*chunks.shape[:2], *shape)
    elif declared.declares_plan:
        chunks = victim.plan_actions(perceived.belief, noise.fork("act")).action
    else:
        chunks = _played_on(controller, perceived, action, rows, noise)
    flat = controller.for_environment(Decision(chunks.flatten(0, 1)), "the victim's plan")
    return flat.reshape(*chunks.shape[:2], *flat.shape[1:])


def _played_on(
    controller: Controller, perceived: BeliefState, action: Tensor, rows: Tensor, noise: Noise
) -> Tensor:
    """Play the victim on until an observation changes its action, and repeat the one before."""
    if controller.plan_length == 1:
        return action[:, None]
    actions, is_open = [action], np.ones(len(rows), bool)
    memory = other_memory = controller.commit(perceived, action)
    for step in range(1, controller.plan_length):
        now = noise.fork("later").fork(step)
        if (reading := controller.reads(memory)) is not None and not (is_open & ~reading).any():
            break
        *_, probe = controller.probes(rows, now)
        decision, memory = controller.step(rows, memory, now)
        other, other_memory = controller.step(probe, other_memory, now)
        is_open &= ~differing_rows(decision, other, len(rows))
        is_planned = noise.tensor(is_open).view(-1, *[1] * (decision.action.ndim - 1))
        actions.append(decision.action.where(is_planned, actions[-1]))
    return torch.stack(actions, 1)


@torch.no_grad()
def require_plans_known(controller: Controller, rows: Tensor) -> None:
    """Refuse a victim whose later actions cannot be told from what it declares.

    It is played for two steps from `rows`, which hold one episode's first observation.
    """
    declared = controller.capabilities
    if not declared.is_seedable or (controller.plan_length == 1 and not declared.declares_chunk):
        return
    noise = Noise.from_seeds([0], controller.device)
    memory = controller.initial_memory(1)
    for step, seen in enumerate([rows, [*controller.probes(rows, noise)][-1]]):
        if (
            step
            and declared.declares_reading
            and not controller.victim.reads_observation(memory.state).any()
        ):
            return
        perceived = controller.perceive(seen, memory, noise)
        decision, perceived = controller.choose(perceived, noise)
        if declared.declares_chunk or declared.declares_plan:
            chunk = _chunks(controller, perceived, decision.action, seen, noise)[0]
            action = controller.for_environment(decision)[0]
            redrawn = controller.choose(perceived, noise.fork("again"))[0]
            is_drawn = differing_rows(decision, redrawn, 1).any()
            # Without `reads_observation`, a plan may still stand whole while it is played.
            is_first = np.allclose(chunk[0], action, 1e-3, 1e-5)
            if not (
                is_drawn or is_first or (step and not _revises(controller, seen, memory, noise))
            ):
                method = "predict_action_chunk" if declared.declares_chunk else "plan_actions"
                raise GateError(
                    f"`{method}` does not begin with the action that `act` gives, so it is not "
                    f"what the victim would play. {_GIVE_THE_CHUNK}"
                )
        elif step and controller.is_recurrent and _revises(controller, seen, memory, noise):
            raise GateError(
                "the victim revises its plan at every step, so playing it on does not show what "
                f"it had planned. {_GIVE_THE_CHUNK}"
            )
        memory = controller.commit(perceived, decision.action)


def _revises(controller: Controller, rows: Tensor, memory: Memory, noise: Noise) -> bool:
    timestep = Timestep(1, np.arange(len(rows)), rows, memory, memory.filters, noise)
    return bool(controller.responds(timestep).any())
