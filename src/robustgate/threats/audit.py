"""The signs of a weak greedy attack, on per-step losses: returns are too noisy for that."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from robustgate.envs.sensors import Sensors
from robustgate.policy.controller import Timestep
from robustgate.policy.trees import take_rows
from robustgate.threats.base import Context
from robustgate.threats.descent import Problem
from robustgate.threats.losses import Optimiser, Problems, loss_at
from robustgate.threats.objectives import OBJECTIVES, supported_objectives

_RIVAL_QUERIES, _MORE_STEPS = 40, 3
_LEAST_AGAINST_RIVAL, _LEAST_AGAINST_MORE_STEPS, _LEAST_MOVED, _LEAST_SWAY = 0.65, 0.5, 0.1, 0.5
_LEAST_FOR_ONE_STEP = 0.55  # curvature alone costs FGSM a third on sound victims
_UNLIMITED, _SHORT_EFFORT = 100.0, {"steps": 3, "queries": 6}
_MOST_VECTOR_GROUPS, _CELLS_A_SIDE = 512, 3
_PLANNED_AT_ONCE = 8
_ASKED_AGAIN, _LEAST_WHEN_ASKED_AGAIN = 4, 0.65


class Audited(Optimiser, Protocol):
    """What the audit needs of a greedy attack, to build its rivals."""

    name: str
    uses_gradients: ClassVar[bool]
    EFFORT: ClassVar[str | None]

    def recast(self, name: str, **settings: object) -> Any: ...

    def with_effort(self, amount: int, *, same_stride: bool = False) -> Self: ...

    def model_copy(self, *, update: dict[str, Any]) -> Self: ...


@torch.no_grad()
def weakness(attack: Audited, context: Context, states: Timestep) -> str | None:
    """Return the first sign of weakness at those of the states that are read, if there is one."""
    responds = context.controller.responds(states)
    if not responds.any():
        return "the victim reads its observation at none of the states that were sampled."
    read = states if responds.all() else states.rows(np.flatnonzero(responds))
    return next(_signs(attack, context, read), None)


def _signs(attack: Audited, context: Context, states: Timestep) -> Iterator[str]:
    problems = Problems(attack, context)
    problem, noise = problems.at(states), states.noise.fork("audit")
    start, ball = problem.loss(states.clean), problem.ball

    def rise(by: Optimiser) -> Tensor:
        return by.optimise(problem, noise).found.loss - start

    best_found = attack.optimise(problem, noise).found
    own, somewhere = best_found.loss - start, ball.deliver(ball.sample(noise))
    if not (attack.uses_gradients or context.controller.capabilities.is_seedable):
        # The rivals would be misled by the same noise, so none of them can show this.
        anew = (problems.at(states).loss for _ in range(_ASKED_AGAIN))
        losses = [torch.stack([loss(best_found.point), loss(states.clean)]) for loss in anew]
        attacked, clean = torch.stack(losses).mean(0)
        share = _share(attacked - clean, best_found.loss - clean, clean)
        if share < _LEAST_WHEN_ASKED_AGAIN:
            yield (
                f"the victim's sampling noise misleads the search: asked again, it shows "
                f"{share:.0%} of the rise in loss that was found. Attack it with its noise fixed "
                "or turned off, or in process, or at a larger budget."
            )
    estimated = step_by_differences(problem, somewhere if problem.flat_at_centre else ball.centre)
    rivals = {
        "`noise`": problem.loss(somewhere) - start,
        "a step by finite differences": problem.loss(estimated) - start,
    }
    if attack.uses_gradients:
        rivals["`square`"] = rise(attack.recast("square", queries=_RIVAL_QUERIES))
    if not attack.uses_gradients or attack.is_own:
        with suppress(RuntimeError, TypeError):  # the victim may not run under autograd at all
            rivals["`pgd`"] = rise(attack.recast("pgd"))
    share, best = min((_share(own, rival, start), name) for name, rival in rivals.items())
    if share < (_LEAST_FOR_ONE_STEP if attack.name == "fgsm" else _LEAST_AGAINST_RIVAL):
        advice = (
            "Look for rounding, detach() or saturation that hides gradients, and try `pgd` "
            "with `restarts`, or `square`. Give a defense its true gradient."
            if attack.uses_gradients
            else "Raise `queries`, or use `pgd`."
        )
        yield f"{best} reaches a higher loss ({attack.name} gets {share:.0%} of it). {advice}"
    if key := attack.EFFORT:
        longer = attack.with_effort(_MORE_STEPS * getattr(attack, key), same_stride=True)
        if (share := _share(own, rise(longer), start)) < _LEAST_AGAINST_MORE_STEPS:
            yield (
                f"more {key} raise the loss a lot ({getattr(attack, key)} get {share:.0%} of what "
                f"{_MORE_STEPS} times as many do). Raise `{key}`."
            )
    if context.controller.can_act and not _moves_when_unlimited(attack, problems, states):
        yield (
            "even an unlimited budget cannot change the action. Check that `mask` and `scale` "
            "leave free something that the victim reads, and that it reads its observation."
        )
    if context.objective not in OBJECTIVES and "policy" in supported_objectives(context.controller):
        sway = loss_at(states, context.controller, "policy", attack.horizon, attack.eot)
        found = attack.optimise(problem, states.noise.fork("sway")).found.point
        ours, chance = (
            (sway(x) - sway(states.clean)).clamp(min=0).mean() for x in (found, somewhere)
        )
        if ours < _LEAST_SWAY * chance:
            yield (
                f"its objective moves the action {ours / chance:.0%} as far as noise does. The "
                "attack maximises the objective, so check its sign."
            )


def _share(own: Tensor, rival: Tensor, start: Tensor) -> float:
    """The mean share that the attack reached of the higher rise in loss: its own or the rival's."""
    own = own.nan_to_num(0).clamp(min=0)
    best = own.maximum(rival.nan_to_num(0))
    matters = best > 1e-5 * start.abs()  # above the loss's own rounding error
    return float((own / best)[matters].nan_to_num(1).mean()) if matters.any() else 1.0


def _moves_when_unlimited(attack: Audited, problems: Problems, states: Timestep) -> bool:
    """Whether it changes the action or plan in enough of the states."""
    limits, controller, problem = problems.limits, problems.context.controller, problems.at(states)
    reach = torch.where(limits.is_pixel, 1.0, _UNLIMITED * states.clean.abs().amax(0).clamp(min=1))
    free = replace(limits, norm="linf", radius=reach * (limits.radius > 0))
    unlimited, noise = (
        replace(problem, ball=free.around(states.clean)),
        states.noise.fork("unlimited"),
    )
    short = attack.model_copy(update={"norm": "linf", "restarts": 1})
    short = short.with_effort(_SHORT_EFFORT.get(short.EFFORT or "", 0))

    def action(rows: Tensor, part: np.ndarray) -> Tensor:
        these, draws = states.rows(part), noise.rows(part)
        perceived = controller.perceive(take_rows(rows, part), these.memory, draws)
        if controller.planner:
            decision = controller.choose(perceived, draws)[0]
        else:
            decision = controller.plan(perceived, these.clean, draws)
        return decision.action.float().reshape(len(part), -1)

    # A defense may refuse a wild observation and still take a small lie, so both are tried.
    points = [short.optimise(task, noise).found.point for task in (unlimited, problem)]
    count, moved = len(states.clean), 0
    parts = -(-count // _PLANNED_AT_ONCE) if controller.planner else 1
    for part in np.array_split(np.arange(count), parts):
        clean, stayed = action(states.clean, part), np.ones(len(part), bool)
        for point in points:
            stayed &= torch.isclose(action(point, part), clean, 1e-3, 1e-6).all(1).cpu().numpy()
            if moved + (~stayed).sum() >= _LEAST_MOVED * count:
                return True
        moved += int((~stayed).sum())
    return False


def _groups(sensors: Sensors) -> Tensor:
    """Each feature's group: its own in a vector, and a coarse cell of one channel in an image."""
    groups, first = torch.zeros(1, sensors.size, dtype=torch.long), 0
    for part in sensors.parts:
        if part.is_image:
            planes = part.planes_of(groups)
            channel, row, column = map(torch.from_numpy, np.indices(planes.shape[1:]))
            down, across = (
                row * _CELLS_A_SIDE // planes.shape[2],
                column * _CELLS_A_SIDE // planes.shape[3],
            )
            planes[:] = first + (channel * _CELLS_A_SIDE + down) * _CELLS_A_SIDE + across
            groups[:, part.span] = part.flat(planes).clone()
        else:
            size = part.low.size
            groups[:, part.span] = (
                first + torch.arange(size) * min(size, _MOST_VECTOR_GROUPS) // size
            )
        first = int(groups.max()) + 1
    return groups[0]


def step_by_differences(problem: Problem, start: Tensor) -> Tensor:
    """One full step along a gradient that is estimated from the loss alone.

    Random search weakens as observations widen, and this does not, so it shows when a victim's own
    gradient misleads.
    """
    loss, ball = problem.loss, problem.ball
    groups, before = _groups(problem.sensors).to(start.device), loss(start)
    # Each group moves a whole budget, so that a quantiser's steps are felt; and inwards, so that
    # it stays in the ball's box.
    inwards = torch.where(start > ball.centre, -1.0, 1.0)
    slopes = torch.zeros_like(start)
    for group in groups.unique():
        move = inwards * (groups == group)
        probe = (start + move * ball.radius).clamp(ball.lowest, ball.highest)
        slopes += move * (loss(probe) - before).nan_to_num(0)[:, None]
    return ball.deliver(ball.project(ball.centre + ball.ascent(slopes)))
